"""The errors that callers may want to tell apart. All are a ValueError or a TypeError."""


class UnsupportedModelError(TypeError, ValueError):
    """The model cannot be explained exactly. The message says why, and what to do instead."""


class AdditivityError(ValueError):
    """An explanation does not add up to the output of the model's own library."""


class TooLargeError(ValueError, MemoryError):
    """The request cannot fit in memory. The message gives its size and the way out."""
