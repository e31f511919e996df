"""The errors that callers may want to tell apart. All are a ValueError or a TypeError."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

_NAMES_IN_A_MESSAGE = 12


class UnsupportedModelError(TypeError, ValueError):
    """This model or scale cannot be explained. The message says why, and what to do instead."""

    # The message without its advice to have the model called. None if calling is no way out.
    before_calling_advice: str | None = None


class AdditivityError(ValueError):
    """An explanation does not add up to the output of the model's own library."""


class TooLargeError(ValueError, MemoryError):
    """The request would not fit in memory, or take too long. The message says what to do."""


class ModelWasEdited(Exception):
    """Tells the guard that the library no longer holds the model that was read."""


def listing(names: Sequence[Hashable]) -> str:
    """The first few names, quoted, for a message."""
    shown = ", ".join(map(repr, names[:_NAMES_IN_A_MESSAGE]))
    return shown + (", ..." if len(names) > _NAMES_IN_A_MESSAGE else "")


@contextmanager
def respelled(options: Mapping[str, str]) -> Iterator[None]:
    """Rewrite `Explainer`'s options in error messages as another interface spells them."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if len(error.args) == 1 and isinstance(message := error.args[0], str):
            for theirs, ours in options.items():
                message = message.replace(theirs, ours)
            error.args = (message,)
        raise
