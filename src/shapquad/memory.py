"""Refusing at once what cannot fit in memory, before the operating system kills the process."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from shapquad import budgets
from shapquad.errors import TooLargeError
from shapquad.limits import usable_bytes

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

# Asking the operating system takes longer than a one-row explanation, so small requests skip it.
_ALWAYS_FITS = budgets.WORKING_BYTES // 4


def require_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Raise if `what`, which takes `n_bytes`, is more than this process can have."""
    if n_bytes <= _ALWAYS_FITS:
        return
    if n_bytes > (limit := max(0, usable_bytes() - budgets.WORKING_BYTES)):
        raise TooLargeError(
            f"{what} would take {_gigabytes(n_bytes)}, but only {_gigabytes(limit)} of memory "
            f"can be had. {way_out.rstrip('.')}."
        )


def refusing_if_short(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Turn a MemoryError in `function` into a TooLargeError, since estimates can fall short."""

    @functools.wraps(function)
    def refusing(*args: Arguments.args, **options: Arguments.kwargs) -> Returned:
        try:
            return function(*args, **options)
        except TooLargeError:
            raise
        except MemoryError as error:
            raise TooLargeError(
                "This request takes more memory than can be had. Use fewer rows at a time, fewer "
                "threads, a smaller background or a smaller model."
            ) from error

    return refusing


def _gigabytes(n_bytes: float) -> str:
    # Counts of subsets are Python integers, which can be too large for a float.
    return f"{n_bytes / 10**9:,.1f} GB" if n_bytes < 10**21 else "over a trillion GB"
