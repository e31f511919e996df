"""Work that is left until its first use, and must be safe from Ctrl-C and from `fork`."""

import functools
import importlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar, overload

Key = TypeVar("Key")
Value = TypeVar("Value")


def uninterrupted(work: Callable[..., Value], *args: Any, **options: Any) -> Value:
    """Do `work` where Ctrl-C cannot cut it short, since Numba never recovers from half a set-up.

    Python runs signal handlers on the main thread alone, so that one hands the work to another.
    It raises an interrupt when the work is done, or at once if a second one comes.
    """
    if threading.current_thread() is not threading.main_thread():
        return work(*args, **options)
    with ThreadPoolExecutor(1, thread_name_prefix="shapquad") as pool:
        try:
            outcome = pool.submit(work, *args, **options)
        except RuntimeError:  # the process is ending, or may start no more threads
            return work(*args, **options)
        return outcome.result()


@functools.cache
def load(module: str) -> Any:
    """Import a module whole, even through Ctrl-C. All that loads Numba is first imported so."""
    return uninterrupted(importlib.import_module, module)


class RecentlyUsed(Generic[Key, Value]):
    """Keeps the last few values that were made. Safe to share between threads; pickles empty."""

    def __init__(self, size: int) -> None:
        self._size, self._kept = size, dict[Key, Value]()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._size,)

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        kept = self._kept
        if (value := kept.get(key)) is None:
            value = make()
            # Replaced whole, so that other threads never see it change.
            self._kept = dict([*kept.items(), (key, value)][-self._size :])
        return value


class cached_property(functools.cached_property[Value]):
    """As the standard one is from Python 3.12 on. Two threads may both compute the value.

    In 3.11 all objects of a class share one lock while they compute. A process that is forked
    meanwhile inherits it locked, and hangs.
    """

    @overload
    def __get__(self, instance: None, owner: type[Any] | None = None) -> Any: ...
    @overload
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Value: ...
    def __get__(self, instance: object, owner: type[Any] | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(str(self.attrname), self.func(instance))
