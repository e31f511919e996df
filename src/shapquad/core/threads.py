"""Hands out the work of one call. This is where threads, progress and Ctrl-C are handled.

A call runs inside `with working(...)`. The code within only says how its work divides: `in_steps`
for a loop, and `run_tasks` or `run_on_rows` for threads. Each step or task gets its share of what
its thread was given, and that share counts as done when it ends. Ctrl-C takes effect between
steps, so a step should take under about 0.2 s. Outside `working`, all runs on the caller's thread.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from shapquad.core.progress import Progress
from shapquad.limits import usable_cores

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# The main thread wakes this often, because not every platform lets Ctrl-C interrupt a wait.
_SECONDS_BETWEEN_WAKES = 0.1


class _Stopped(Exception):
    """Unwinds a task after Ctrl-C or another task's error."""


@dataclass(slots=True)
class _Team:
    """The threads of one call. They end with it, so none is left to break a fork."""

    size: int
    progress: Progress
    pool: ThreadPoolExecutor | None = None
    is_stopped: bool = False


@dataclass(slots=True)
class _Assignment:
    """What one thread is working on. `rows_left` is its worth, less what is counted already."""

    team: _Team
    rows_left: float
    may_use_team: bool

    def finish(self, share: float = 1.0) -> None:
        if self.team.is_stopped:
            raise _Stopped
        done = self.rows_left * share
        self.rows_left -= done
        self.team.progress.add(done)


_ALONE = _Assignment(_Team(1, Progress(0, False)), 0.0, False)
_assignment = ContextVar("assignment", default=_ALONE)


def thread_count(n_jobs: int | None) -> int:
    """`n_jobs` as a number: None and -1 are all the cores this process may use, -2 all but one."""
    if n_jobs is not None and not isinstance(n_jobs, Integral):
        raise TypeError(f"n_jobs must be a whole number or None, not {n_jobs!r}.")
    if n_jobs == 0:
        raise ValueError("n_jobs cannot be 0. Use a positive number, or None for all cores.")
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    return max(1, usable_cores() + 1 + (n_jobs or -1))


@contextmanager
def working(
    n_jobs: int | None, n_rows: int = 0, progress: bool | None = False, title: str = "Explaining"
) -> Iterator[None]:
    """The block's tasks run on `n_jobs` threads, and its steps add up to `n_rows` on the bar."""
    team = _Team(thread_count(n_jobs), Progress(n_rows, progress, title))
    token = _assignment.set(_Assignment(team, n_rows, True))
    try:
        yield
    finally:
        _assignment.reset(token)
        team.is_stopped = True
        if team.pool is not None:
            team.pool.shutdown(cancel_futures=True)
        team.progress.close()


def n_threads() -> int:
    """How many threads `run_tasks` may use here. Within a task, that is the task's own."""
    own = _assignment.get()
    return own.team.size if own.may_use_team else 1


def in_steps(items: Sequence[Item], costs: Sequence[float] | None = None) -> Iterator[Item]:
    """Loop over `items`, which share the work by their costs, or else equally."""
    return iter(items) if len(items) == 1 else _in_steps(items, costs)  # small calls have one


def _in_steps(items: Sequence[Item], costs: Sequence[float] | None) -> Iterator[Item]:
    own = _assignment.get()
    costs = [1.0] * len(items) if costs is None else costs
    rows_per_cost = own.rows_left / (sum(costs) or 1.0)
    for item, cost in zip(items, costs, strict=True):
        own.rows_left = rows_per_cost * cost
        yield item
        own.finish()


@contextmanager
def set_up() -> Iterator[None]:
    """The block's steps take no share of the work, so the bar omits them."""
    own = _assignment.get()
    rows_left, own.rows_left = own.rows_left, 0.0
    try:
        yield
    finally:
        own.rows_left = rows_left


def finish_step(share: float = 0.0) -> None:
    """For a loop of unknown length: count this share of the work that is left as done."""
    _assignment.get().finish(share)


def run_tasks(
    task: Callable[[Item], Outcome], items: Sequence[Item], costs: Sequence[float] | None = None
) -> list[Outcome]:
    """`task` of each item, in order. Each thread, the caller's too, takes the next free item.

    With `costs`, the tasks share the work by them. Without, they are set-up, which the bar omits.
    """
    own = _assignment.get()
    if len(items) == 1 and costs is not None:
        outcome = task(items[0])
        own.finish()
        return [outcome]
    rows_per_cost = 0.0
    if costs is not None:
        rows_per_cost, own.rows_left = own.rows_left / (sum(costs) or 1.0), 0.0
    outcomes: list[Any] = [None] * len(items)
    free, n_helpers = deque(range(len(items))), min(n_threads(), len(items)) - 1

    def take_tasks() -> None:
        mine = _Assignment(own.team, 0.0, own.may_use_team and n_helpers < 1)
        token = _assignment.set(mine)
        try:
            while (position := _take(free)) is not None:
                mine.rows_left = 0.0 if costs is None else rows_per_cost * costs[position]
                outcomes[position] = task(items[position])
                mine.finish()
        finally:
            _assignment.reset(token)

    if n_helpers < 1:
        take_tasks()
    else:
        _together(own.team, n_helpers, take_tasks)
    return outcomes


def run_on_rows(task: Callable[[slice], Outcome], batches: Sequence[slice]) -> list[Outcome]:
    """`run_tasks` for batches of rows, which share the work by their lengths."""
    return run_tasks(task, batches, [rows.stop - rows.start for rows in batches])


def split_rows(n_rows: int, at_most: int, multiple: int = 1, n_tasks_each: int = 1) -> list[slice]:
    """Near-equal batches of about `at_most` rows or fewer, with as many tasks for each thread."""
    if 0 < n_rows <= multiple:
        return [slice(0, n_rows)]
    at_once = -(-n_threads() // n_tasks_each)
    n_batches = at_once * max(1, -(-n_rows // (at_most * at_once)))
    size = multiple * max(1, -(-n_rows // (n_batches * multiple)))
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def _take(free: deque[int]) -> int | None:
    try:
        return free.popleft()
    except IndexError:
        return None


def _together(team: _Team, n_helpers: int, work: Callable[[], None]) -> None:
    """Run `work` on this thread and on `n_helpers` others. An error in one stops them all."""

    def guarded() -> None:
        try:
            work()
        except _Stopped:
            pass  # the thread that stopped the work reports why
        except BaseException:
            team.is_stopped = True
            raise

    team.pool = team.pool or ThreadPoolExecutor(team.size - 1, thread_name_prefix="shapquad")
    helpers = []
    try:
        for _ in range(n_helpers):
            helpers.append(team.pool.submit(guarded))
    except RuntimeError as error:  # pools close when the main thread ends, so the caller does all
        if "futures after interpreter shutdown" not in str(error):
            raise
    guarded()
    while wait(helpers, _SECONDS_BETWEEN_WAKES).not_done:
        pass
    for helper in helpers:
        helper.result()
