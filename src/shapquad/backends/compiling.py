"""The one way in which loops are compiled."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
from numba.core.compiler_lock import global_compiler_lock

from shapquad.backends.caching import DiskCache

Function = TypeVar("Function", bound=Callable[..., Any])

# No fast-math flag is set, so NaN and infinity keep their meaning and sums keep their order.
# Python allocates every array, so the loops need no reference counts, which are atomic and slow.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

if hasattr(os, "register_at_fork"):  # a child would inherit the lock from a thread that it lacks
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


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
