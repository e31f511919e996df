"""Threads, progress and Ctrl-C for one call."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Self, TypeVar

from shapquad.limits import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# Work that ends sooner than this needs no bar, and never pays for importing tqdm.
_SECONDS_BEFORE_BAR = 1.0
# The main thread wakes this often, because not every platform lets Ctrl-C interrupt a wait.
_SECONDS_BETWEEN_WAKES = 0.1


class _Stopped(Exception):
    """Unwinds a task after Ctrl-C or another task's error."""


def _take(free: deque[int]) -> int | None:
    try:
        return free.popleft()
    except IndexError:
        return None


def thread_count(n_jobs: int | None) -> int:
    """`n_jobs` as a number: None and -1 are all the cores this process may use, -2 all but one."""
    if n_jobs is not None and not isinstance(n_jobs, Integral):
        raise TypeError(f"n_jobs must be a whole number or None, not {n_jobs!r}.")
    if n_jobs == 0:
        raise ValueError("n_jobs cannot be 0. Use a positive number, or None for all cores.")
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    return max(1, usable_cores() + 1 + (n_jobs or -1))


class Workers:
    """Runs tasks on threads that live for one `with` block, so none is left to break a fork.

    A task calls `advance` after each compiled call, and should keep those under about 0.2 s: that
    is where it moves the bar and where it stops after Ctrl-C.
    """

    def __init__(
        self,
        n_threads: int = 1,
        total_rows: int = 0,
        progress: bool | None = False,
        passes: int = 1,
    ) -> None:
        """A row is done once it has been advanced `passes` times."""
        self.n_threads, self._passes = n_threads, passes
        self._total_rows = total_rows
        self._rows_done = 0.0
        self._stopped = False
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None
        self._bar: Any = None
        self._progress = progress
        self._show_bar_at = time.monotonic() + (0.0 if progress else _SECONDS_BEFORE_BAR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stopped = True
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        if self._bar is not None:
            self._bar.close()

    def map(self, task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`task` of each item, in order. Each thread, the caller's too, takes the next one."""
        n_others = min(self.n_threads, len(items)) - 1
        if n_others < 1:
            return [task(item) for item in items]
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self.n_threads - 1, thread_name_prefix="shapquad")
        results: list[Any] = [None] * len(items)
        free = deque(range(len(items)))

        def work() -> None:
            try:
                while (position := _take(free)) is not None:
                    results[position] = task(items[position])
            except _Stopped:
                pass  # the thread that stopped the work reports why
            except BaseException:
                self._stopped = True
                free.clear()
                raise

        others = []
        try:
            for _ in range(n_others):
                others.append(self._pool.submit(work))
        except RuntimeError as error:  # pools close when the main thread ends: the caller does all
            if "futures after interpreter shutdown" not in str(error):
                raise
        work()
        while wait(others, _SECONDS_BETWEEN_WAKES).not_done:
            pass
        for other in others:
            other.result()
        return results

    def split_rows(self, n_rows: int, at_most: int, multiple: int = 1) -> list[slice]:
        """Near-equal runs of about `at_most` rows or fewer, as many for each thread."""
        n_runs = self.n_threads * max(1, -(-n_rows // (at_most * self.n_threads)))
        size = multiple * max(1, -(-n_rows // (n_runs * multiple)))
        return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]

    @contextmanager
    def in_passes(self, passes: int) -> Iterator[None]:
        """Within this block, a row must be advanced `passes` times as often to count as much."""
        self._passes *= passes
        try:
            yield
        finally:
            self._passes //= passes

    def advance(self, rows: float) -> None:
        """Count work worth `rows` whole rows as done."""
        if self._stopped:
            raise _Stopped
        if self._progress is False:
            return
        with self._lock:
            self._rows_done += rows / self._passes
            if self._bar is None and time.monotonic() >= self._show_bar_at:
                self._open_bar()
            if self._bar is not None:
                self._bar.update(min(round(self._rows_done), self._total_rows) - self._bar.n)

    def _open_bar(self) -> None:
        in_terminal = sys.stderr is not None and sys.stderr.isatty()
        if self._progress or in_terminal or "ipykernel" in sys.modules:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._total_rows, desc="Explaining", unit=" rows")
        else:
            self._progress = False
