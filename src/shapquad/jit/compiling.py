"""Compiles every loop with the same options, and runs their formulas in NumPy too.

Each use of Numba's internals is optional, so a release of Numba that lacks one still works.
"""

import os
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import numba
import numpy as np

from shapquad.lazy import uninterrupted

Function = TypeVar("Function", bound=Callable[..., Any])


def internal(name: str) -> Any:
    """The object "module:attribute" in `numba.core`, or None if this release has none."""
    with suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(f"numba.core.{name}")
    return None


def _known(**options: bool) -> dict[str, bool]:
    """The given undocumented options, without those that this release of Numba lacks."""
    return {name: on for name, on in options.items() if internal(f"cpu:CPUTargetOptions.{name}")}


# No fast-math flag is set, so NaN and infinity keep their meaning and sums keep their order.
# Python allocates every array, so the loops need no reference counts, which are atomic and slow.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", **_known(no_cfunc_wrapper=True, _nrt=False)}
with suppress(ImportError):
    from shapquad.jit.pipeline import LeanCompiler

    _OPTIONS["pipeline_class"] = LeanCompiler
_HELPER_OPTIONS = {**_OPTIONS, **_known(forceinline=True, no_cpython_wrapper=True)}

# A process forked during a compilation would inherit a lock that none of its threads can release,
# so `fork` waits for the compiler. Windows has no `fork`.
with suppress(AttributeError):
    _lock = internal("compiler_lock:global_compiler_lock")
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compiled(function: Function) -> Function:
    """Compile a loop that Python calls: on first use, cached on disk, and free of the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    # Without our cache each process compiles for itself, because Numba's would go stale.
    with suppress(Exception):
        from shapquad.jit.caching import DiskCache

        dispatcher._cache = DiskCache(function, needs_runtime="_nrt" not in _OPTIONS)
    # Shield both from Ctrl-C: the private method loads Numba's extensions, then calls `compile`.
    for name in ("_compile_for_args", "compile"):
        with suppress(AttributeError):
            setattr(dispatcher, name, partial(uninterrupted, getattr(dispatcher, name)))
    return dispatcher


def inlined(function: Function) -> Function:
    """Compile a helper that only compiled loops call."""
    return numba.njit(**_HELPER_OPTIONS)(function)


def with_primitives(formula: Any, **primitives: Any) -> Any:
    """An `inlined` formula as plain Python, in which these functions replace the vector ones.

    The formula must call no other compiled function.
    """
    source = formula.py_func
    return FunctionType(source.__code__, source.__globals__ | primitives)


def in_numpy(formula: Any) -> Any:
    """An `inlined` formula as a function of NumPy arrays or plain numbers."""
    return with_primitives(formula, fma=lambda a, b, c: a * b + c, select=np.where, absolute=np.abs)
