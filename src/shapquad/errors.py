"""The errors that callers may want to tell apart. All are a ValueError or a TypeError."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class UnsupportedModelError(TypeError, ValueError):
    """The model cannot be explained exactly. The message says why, and what to do instead."""

    # The message as far as it does not depend on which model the caller holds, if one can sample.
    before_sampling_advice: str | None = None


class AdditivityError(ValueError):
    """An explanation does not add up to the output of the model's own library."""


class TooLargeError(ValueError, MemoryError):
    """The request cannot fit in memory. The message gives its size and the way out."""


class ModelWasEdited(Exception):
    """Tells the guard that the library no longer holds the model that was read."""


@contextmanager
def respelled(options: Mapping[str, str]) -> Iterator[None]:
    """Messages name `Explainer`'s options. This gives them the spelling of another interface."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if len(error.args) == 1 and isinstance(message := error.args[0], str):
            for theirs, ours in options.items():
                message = message.replace(theirs, ours)
            error.args = (message,)
        raise
