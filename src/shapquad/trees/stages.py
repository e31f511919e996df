"""Running pieces over rows. A stage is some pieces that are routed together and solved one way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Background
from shapquad.core.threads import (
    in_steps,
    run_on_rows,
    split_rows,
)
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_zeros
from shapquad.lazy import cached_property
from shapquad.trees import pairs
from shapquad.trees.forest import Forest, Pieces
from shapquad.trees.routing import Bits, Conditions, route
from shapquad.trees.rules import moments

# A task's bits take 4 bytes for each condition and 32 rows: at most 16 MB with these two limits.
SPLITS_PER_STAGE = 2**16
_MOST_ROWS_PER_TASK = 2048
# Boosters repeat a few thousand conditions, which are routed once for all stages.
_MOST_CONDITIONS_TO_SHARE = 2**13
# Tasks this long make a thread switch negligible, and still let Ctrl-C through promptly.
NANOSECONDS_PER_TASK = 5e7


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


def _from_blocks(blocks: Floats, rows: Floats) -> None:
    """Fill `rows` from what `to_blocks` makes of them."""
    by_row, lanes = blocks.transpose(0, 2, 1), blocks.shape[2]
    n_full, n_left = divmod(len(rows), lanes)
    if n_full:
        rows[: n_full * lanes].reshape(n_full, lanes, rows.shape[1])[:] = by_row[:n_full]
    if n_left:
        rows[n_full * lanes :] = by_row[n_full, :n_left]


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


class Task(NamedTuple):
    """A run of rows that one thread takes through one stage.

    Attributes:
        bits: (blocks, conditions), the routed rows.
        out: (blocks, targets, lanes), which the stage adds to.
        by_row: The call's pair weights or probabilities for these rows, if it has any.
    """

    bits: Bits
    out: Floats
    n_rows: int
    by_row: Floats | None

    def in_parts(self, at_most: float) -> Iterator[Task]:
        """Tasks of whole blocks, with about `at_most` rows or fewer."""
        lanes = self.out.shape[2]
        for run in in_steps(split_rows(self.n_rows, max(lanes, int(at_most)), lanes)):
            blocks, n_rows = slice(run.start // lanes, -(-run.stop // lanes)), run.stop - run.start
            by_row = None if self.by_row is None else self.by_row[run]
            yield Task(self.bits[blocks], self.out[blocks], n_rows, by_row)


class Stage(ABC):
    """Pieces and the conditions that they read.

    Attributes:
        cost: About how many nanoseconds a row takes.
        fewest_rows: With fewer in a task, fetching the pieces or tables takes a share of the time.
        is_kept: Whether what `prepare` makes is kept for the next chunk or call.
    """

    is_kept = True
    fewest_rows = 256
    _prepared: Any = None

    def __init__(self, job: Job, pieces: Pieces, cost: float) -> None:
        self._job, self.pieces, self.cost, forest = job, pieces, cost, job.forest
        self.conditions = forest.conditions
        if len(self.conditions) <= _MOST_CONDITIONS_TO_SHARE:
            return
        is_used, read = np.zeros(len(forest.conditions), np.bool_), pieces.splits["condition"]
        is_used[read] = True
        used = np.flatnonzero(is_used)
        self.conditions = forest.conditions.take(used)
        position = np.empty(len(is_used), np.uint32)
        position[used] = np.arange(len(used))
        read[:] = position[read]

    def route(self, columns: Floats) -> Bits:
        """The bits of blocks of rows."""
        return route_blocks(self.conditions, self._job.forest.words, columns)

    @property
    def prepared_bytes(self) -> float:
        """At most what keeping would take."""
        return 0

    def prepare(self) -> Any:
        """What `run` needs that does not depend on the rows."""
        prepared = self._prepare() if self._prepared is None else self._prepared
        self._prepared = prepared if self.is_kept else None
        return prepared

    def _prepare(self) -> Any:
        return None

    @abstractmethod
    def run(self, task: Task, prepared: Any) -> None:
        """Add the pieces' values to `task.out`."""


def run_stages(
    stages: Sequence[Stage],
    rows: Matrix,
    n_targets: int,
    lanes: int,
    by_row: Floats | None = None,
) -> Floats:
    """The sum over the stages, (n_rows, n_targets).

    A thread takes a run of rows through all the stages that are ready, so the run stays in its
    cache and it waits for nobody. Each row meets the pieces in one fixed order, so its bits do not
    depend on the threads.
    """
    if not stages:
        return np.zeros((len(rows), n_targets))
    result = np.empty((len(rows), n_targets))
    total_cost = sum(stage.cost for stage in stages)
    unfinished: dict[int, tuple[Floats, Floats]] = {}

    def take_through(ready: list[tuple[Stage, Any]], is_last: bool, run: slice) -> None:
        n_rows, routed = run.stop - run.start, None
        if run.start in unfinished:
            columns, out = unfinished.pop(run.start)
        else:
            columns = to_blocks(rows[run], lanes)
            out = aligned_zeros(len(columns), n_targets, lanes)
        for stage, prepared in in_steps(ready, [stage.cost for stage, _ in ready]):
            if stage.conditions is not routed:
                routed, bits = stage.conditions, stage.route(columns)
            stage.run(Task(bits, out, n_rows, None if by_row is None else by_row[run]), prepared)
        if is_last:
            _from_blocks(out, result[run])
        else:
            unfinished[run.start] = columns, out

    fewest = sum(stage.cost * stage.fewest_rows for stage in stages)
    at_most = min(_MOST_ROWS_PER_TASK, int(max(fewest, NANOSECONDS_PER_TASK) / total_cost))
    runs = split_rows(len(rows), at_most, lanes)
    # What is not kept is prepared for one stage at a time, which bounds its memory.
    rounds = [[stage] for stage in stages if not stage.is_kept]
    if kept := [stage for stage in stages if stage.is_kept]:
        rounds.append(kept)
    for together in in_steps(rounds, [sum(stage.cost for stage in each) for each in rounds]):
        ready = [(stage, stage.prepare()) for stage in together]
        run_on_rows(partial(take_through, ready, together is rounds[-1]), runs)
        del ready
    return result
