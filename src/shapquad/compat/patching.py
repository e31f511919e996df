"""Switches shap's own classes over to us, and back."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sized
from typing import Any, Self

from shapquad.core.threads import thread_count
from shapquad.lazy import load
from shapquad.limits import usable_cores

# joblib's workers on this machine, which therefore have shapquad. Threads share our patch.
_LOCAL_PROCESSES = ("LokyBackend", "MultiprocessingBackend")

_lock = threading.RLock()
_in_force: list[Patch] = []  # the last one's options apply
_originals: list[tuple[type, str, Any]] = []


class Patch:
    """One call of `patch_shap`. Leaving a `with` block ends this one, and no other."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    def __enter__(self) -> Self:
        with _lock:
            if not _in_force:
                _install()
            if self not in _in_force:
                _in_force.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _end([self])

    def __repr__(self) -> str:
        return f"<shapquad's patch of shap, {'in force' if self in _in_force else 'ended'}>"


def patch_shap(*, n_jobs: int | None = None, device: str = "cpu") -> Patch:
    """Have `shap.TreeExplainer` and `shap.Explainer` use shapquad for the tree models it reads.

    It lasts until `unpatch_shap` or, in a `with` statement, until the block ends. It applies to all
    threads and to the tasks of joblib's local workers, however and whenever shap was imported.
    Other models, and options that only shap has, stay with shap.

    Args:
        n_jobs, device: As for `TreeExplainer`.
    """
    thread_count(n_jobs)
    if device not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "cuda", not {device!r}.')
    return Patch({"n_jobs": n_jobs, "device": device}).__enter__()


def unpatch_shap() -> None:
    """End every `patch_shap`. Explainers that exist keep using shapquad."""
    _end(_in_force)


def _end(patches: list[Patch]) -> None:
    with _lock:
        _in_force[:] = [patch for patch in _in_force if patch not in patches]
        while _originals and not _in_force:
            setattr(*_originals.pop())


def _options() -> dict[str, Any] | None:
    return next((patch.options for patch in _in_force[-1:]), None)


def _install() -> None:
    """Change the classes in place, since their clients may have imported them already.

    `shap.Explainer` picks trees by `supports_model_with_masker`, and then runs `__init__`.
    """
    patched = load("shapquad.compat.patched")
    from joblib import Parallel  # which comes with shap

    replacements = [
        (patched.SHAPS_CLASS, "__init__", patched.constructor(_options)),
        (patched.SHAPS_CLASS, "supports_model_with_masker", staticmethod(patched.either_supports)),
        (Parallel, "__call__", _patching_workers(Parallel.__call__)),
    ]
    for kind, name, replacement in replacements:
        _originals.append((kind, name, vars(kind)[name]))
        setattr(kind, name, replacement)


def _patching_workers(run: Callable[..., Any]) -> Callable[..., Any]:
    """`Parallel.__call__`, whose tasks take the patch along. probatus explains in such tasks."""

    @functools.wraps(run)
    def run_patched(parallel: Any, iterable: Iterable[Any]) -> Any:
        options, backend = _options(), type(getattr(parallel, "_backend", None)).__name__
        if options is None or backend not in _LOCAL_PROCESSES:
            return run(parallel, iterable)
        if options["n_jobs"] is None:  # the workers share the cores
            n_workers = thread_count(parallel.n_jobs or 1)
            options = options | {"n_jobs": max(1, usable_cores() // n_workers)}
        task = functools.partial(_run_task, options, os.getpid())
        tasks = ((task, (function, *args), keywords) for function, args, keywords in iterable)
        return run(parallel, list(tasks) if isinstance(iterable, Sized) else tasks)

    return run_patched


def _run_task(
    options: dict[str, Any], parent: int, function: Any, /, *args: Any, **keywords: Any
) -> Any:
    """Unpickling a task has imported its modules. Without shap among them, it is left alone."""
    if os.getpid() == parent or "shap" not in sys.modules:
        return function(*args, **keywords)
    with Patch(options):
        return function(*args, **keywords)
