"""Running pieces over rows. A stage is some pieces that are routed together and solved one way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.backends.alignment import aligned_zeros
from shapquad.backends.trees import pairs
from shapquad.backends.trees.routing import Bits, Conditions, route
from shapquad.explainers.game import Background
from shapquad.explainers.trees.forest import Forest, Pieces
from shapquad.explainers.trees.rules import moments
from shapquad.explainers.workers import Workers
from shapquad.indices import Index
from shapquad.lazy import cached_property

# A task's bits take 4 bytes for each condition and 32 rows: at most 16 MB with these two limits.
SPLITS_PER_STAGE = 2**16
_MOST_ROWS_PER_TASK = 2048
# Tasks this long make a thread switch negligible, and still let Ctrl-C through promptly.
_NANOSECONDS_PER_TASK = 5e7


def to_blocks(rows: Matrix, lanes: int) -> Floats:
    """(n_rows, n_columns) as (blocks, n_columns, lanes), padded with zeros."""
    n_full, n_left = divmod(len(rows), lanes)
    blocks = aligned_zeros(n_full + bool(n_left), rows.shape[1], lanes)
    by_row = blocks.transpose(0, 2, 1)
    if n_full:
        by_row[:n_full] = rows[: n_full * lanes].reshape(n_full, lanes, rows.shape[1])
    if n_left:
        by_row[n_full, :n_left] = rows[n_full * lanes :]
    return blocks


def route_blocks(conditions: Conditions, words: Bits | None, columns: Floats) -> Bits:
    """(blocks, conditions): a bit for each row of `to_blocks`, set if it goes left."""
    n_blocks, _, lanes = columns.shape
    bits = np.empty((n_blocks, len(conditions)), f"u{lanes // 8}")
    route(conditions, words, columns, np.empty((2, lanes), np.uint32), bits)
    return bits


@dataclass(frozen=True, eq=False)
class Job:
    """What some stages compute together, and how many rows make a block."""

    forest: Forest
    background: Background | None
    index: Index
    order: int
    lanes: int

    @property
    def n_background(self) -> int:
        return 0 if self.background is None else len(self.background.weights)

    @cached_property
    def moments(self) -> Floats:
        return moments(self.index, self.forest.most_players)

    @property
    def follows_pairs(self) -> bool:
        """Whether pieces without tables go to the pair walk, which has blocks of its own width."""
        return self.background is not None and self.lanes == pairs.LANES


@dataclass(frozen=True, eq=False)
class Task:
    """A run of rows that one thread takes through one stage.

    Attributes:
        bits: (blocks, conditions), the routed rows.
        out: (blocks, targets, lanes), which the stage adds to.
        by_row: The call's pair weights or probabilities for these rows, if it has any.
        advance: Reports a finished share of the task, and raises after Ctrl-C.
    """

    bits: Bits
    out: Floats
    n_rows: int
    by_row: Floats | None
    advance: Callable[[float], None]


class Stage(ABC):
    """Pieces with a list of conditions of their own.

    Attributes:
        cost: About how many nanoseconds a row takes.
        is_kept: Whether what `prepare` makes is kept for the next chunk or call.
    """

    is_kept = True
    _prepared: Any = None

    def __init__(self, job: Job, pieces: Pieces, cost: float) -> None:
        self._job, self.pieces, self.cost, forest = job, pieces, cost, job.forest
        is_used, read = np.zeros(len(forest.conditions), np.bool_), pieces.splits["condition"]
        is_used[read] = True
        used = np.flatnonzero(is_used)
        if forest.words is not None:  # so that a column's codes are worked out once
            used = used[np.argsort(forest.conditions["column"][used], kind="stable")]
        self.conditions = forest.conditions.take(used)
        position = np.empty(len(is_used), np.uint32)
        position[used] = np.arange(len(used))
        read[:] = position[read]

    def route(self, columns: Floats) -> Bits:
        """The bits of blocks of rows."""
        return route_blocks(self.conditions, self._job.forest.words, columns)

    def rows_per_task(self, n_targets: int) -> int:
        """The most rows that one thread should take at once."""
        return max(
            self._job.lanes, int(min(_MOST_ROWS_PER_TASK, _NANOSECONDS_PER_TASK / self.cost))
        )

    @property
    def prepared_bytes(self) -> float:
        """What keeping would take."""
        return 0

    def prepare(self, workers: Workers) -> Any:
        """What `run` needs that does not depend on the rows."""
        prepared = self._prepare(workers) if self._prepared is None else self._prepared
        self._prepared = prepared if self.is_kept else None
        return prepared

    def _prepare(self, workers: Workers) -> Any:
        return None

    @abstractmethod
    def run(self, task: Task, prepared: Any) -> None:
        """Add the pieces' values to `task.out`, and advance by 1 in all."""


def run_stages(
    stages: Sequence[Stage],
    rows: Matrix,
    n_targets: int,
    lanes: int,
    workers: Workers,
    by_row: Floats | None = None,
) -> Floats:
    """The sum over the stages, (n_rows, n_targets).

    Each row meets the pieces in one fixed order, so its bits do not depend on the threads.
    """
    n_rows = len(rows)
    columns = to_blocks(rows, lanes)
    out = aligned_zeros(len(columns), n_targets, lanes)
    total_cost = sum(stage.cost for stage in stages)

    def blocks_of(run: slice) -> slice:
        return slice(run.start // lanes, -(-run.stop // lanes))

    def run_task(stage: Stage, prepared: Any, run: slice) -> None:
        blocks, size = blocks_of(run), run.stop - run.start
        task = Task(
            stage.route(columns[blocks]),
            out[blocks],
            size,
            None if by_row is None else by_row[run],
            lambda part: workers.advance(part * size * stage.cost / total_cost),
        )
        stage.run(task, prepared)

    for stage in stages:
        runs = workers.split_rows(n_rows, stage.rows_per_task(n_targets), lanes)
        workers.map(partial(run_task, stage, stage.prepare(workers)), runs)
    if not stages:
        workers.advance(n_rows)

    result = np.empty((len(out), lanes, n_targets))

    def unblock(run: slice) -> None:
        result[blocks_of(run)] = out[blocks_of(run)].transpose(0, 2, 1)

    workers.map(unblock, workers.split_rows(n_rows, _MOST_ROWS_PER_TASK, lanes))
    return result.reshape(len(out) * lanes, n_targets)[:n_rows]
