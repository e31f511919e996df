"""The one way in which loops are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba

from shapquad.backends.caching import DiskCache

Function = TypeVar("Function", bound=Callable[..., Any])

# No fast-math flag is set, so NaN and infinity keep their meaning and sums keep their order.
# Python allocates every array, so the loops need no reference counts, which are atomic and slow.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def compiled(function: Function) -> Function:
    """Compile a loop that Python calls: on first use, cached on disk, and free of the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    # Without a writable cache directory, each process compiles for itself.
    with suppress(RuntimeError):
        dispatcher._cache = DiskCache(function)
    return dispatcher


def inlined(function: Function) -> Function:
    """Compile a helper that only compiled loops call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
