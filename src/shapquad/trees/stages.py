"""Takes rows through stages. A stage is a group of pieces, routed together and solved one way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, FloatType, Ints, Matrix
from shapquad.budgets import STEP_NANOSECONDS, TASK_BYTES
from shapquad.core.game import Background
from shapquad.core.threads import in_steps, n_threads, run_tasks, split_rows
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_zeros
from shapquad.lazy import cached_property
from shapquad.trees.forest import Forest, Pieces
from shapquad.trees.route import Bits, from_blocks, route_blocks, to_blocks
from shapquad.trees.soft_tree import moments
from shapquad.trees.terms import SplitTerms, count_terms

# Which of a row's bits decides a split, and whether the row goes left when that bit is clear.
BRANCH = np.dtype([("bit", "u4"), ("left_if_clear", "u4")])
Branches: TypeAlias = NDArray[Any]

FEW_LANES, MANY_LANES = 8, 64  # the rows in a block: the bits of the narrowest and the widest mask
MOST_ROWS_PER_TASK = 2048  # unless a stage's `fewest_rows` are more
# A task holds one bit for each of its rows and each condition of a stage.
SPLITS_PER_STAGE = 8 * TASK_BYTES // MOST_ROWS_PER_TASK
# Boosters repeat a few thousand conditions, which are routed once for all stages.
_MOST_CONDITIONS_TO_SHARE = 2**13
_LEAST_NANOSECONDS_TO_SHARE = 5e5  # a shorter task is not worth a thread
# A shift costs at least so many nanoseconds a row, which is 30 times what routing and sums add.
_SHIFT_PER_CONDITION, _SHIFT_PER_TARGET = 1.2, 30.0


@dataclass(frozen=True, eq=False)
class Problem:
    """What the stages of one plan compute together.

    Attributes:
        lanes: The rows in a block.
        dtype: The float type of walks and tables. Their terms are always added up in float64.
        walks_pairs: Whether pieces without tables go to the pair walk and not to the soft walk.
        is_mirrored: Whether the soft walk's lanes are the background's rows, as those are more.
    """

    forest: Forest
    background: Background | None
    index: Index
    order: int
    lanes: int
    dtype: FloatType = np.float64
    walks_pairs: bool = False
    is_mirrored: bool = False

    @property
    def n_background(self) -> int:
        return 0 if self.background is None else len(self.background.weights)

    @property
    def n_targets(self) -> int:
        """The sums of a row: one for each subset and output."""
        return len(self.forest.subsets(self.order)) * self.forest.n_outputs

    @cached_property
    def moments(self) -> Floats:
        return moments(self.index, self.forest.most_players)


class RoutedRows(NamedTuple):
    """A run of rows that one thread takes through one stage.

    Attributes:
        bits: (blocks, conditions), the routed rows.
        out: (blocks, targets, lanes), which the stage adds to.
        per_row: These rows' part of the extra array that was given to `run_stages`, if any.
    """

    bits: Bits
    out: Floats
    n_rows: int
    per_row: Floats | None

    def in_parts(self, at_most: float) -> Iterator[RoutedRows]:
        """Parts made of whole blocks, with about `at_most` rows or fewer."""
        lanes = self.out.shape[2]
        for run in in_steps(split_rows(self.n_rows, max(lanes, int(at_most)), lanes)):
            blocks, n_rows = slice(run.start // lanes, -(-run.stop // lanes)), run.stop - run.start
            per_row = None if self.per_row is None else self.per_row[run]
            yield RoutedRows(self.bits[blocks], self.out[blocks], n_rows, per_row)


class Stage(ABC):
    """Pieces and the conditions that they read.

    Attributes:
        conditions: Those that are routed for this stage: all of the forest's, or only its own.
        branches: How each split of the pieces reads the routed bits.
        cost: About how many nanoseconds a row takes.
        fewest_rows: In a task with fewer, fetching the pieces or tables takes noticeable time.
        is_kept: Whether what `prepare` makes is kept for the next chunk or call.
    """

    is_kept = True
    fewest_rows = 256
    _prepared: Any = None

    def __init__(self, problem: Problem, pieces: Pieces, cost: float) -> None:
        self.problem, self.pieces, self.cost, forest = problem, pieces, cost, problem.forest
        self.conditions, bit = forest.conditions, pieces.splits["condition"]
        if len(self.conditions) > _MOST_CONDITIONS_TO_SHARE:
            is_used = np.zeros(len(forest.conditions), np.bool_)
            is_used[bit] = True
            used, position = np.flatnonzero(is_used), np.empty(len(is_used), np.uint32)
            position[used] = np.arange(len(used))
            self.conditions, bit = forest.conditions.take(used), position[bit]
        self.branches = np.empty(len(bit), BRANCH)
        self.branches["bit"], self.branches["left_if_clear"] = bit, pieces.splits["is_swapped"]

    def route(self, rows: Matrix, lanes: int) -> Bits:
        columns = to_blocks(rows, lanes)
        return route_blocks(self.conditions, self.problem.forest.words, columns)

    def terms(self) -> tuple[SplitTerms, Ints]:
        """The terms of the pieces' splits, and their targets."""
        forest, splits = self.problem.forest, self.pieces.splits
        terms = SplitTerms.of(splits, self.problem.order, forest.n_players)
        return terms, forest.targets(splits, terms)

    @property
    def prepared_bytes(self) -> float:
        """About the size of what `prepare` makes, apart from what is no larger than the trees."""
        order = self.problem.order
        return 0 if order == 1 else 8 * order * count_terms(self.pieces.splits, order).sum()

    def prepare(self) -> Any:
        """What `run` needs that does not depend on the rows."""
        prepared = self._prepare() if self._prepared is None else self._prepared
        self._prepared = prepared if self.is_kept else None
        return prepared

    def _prepare(self) -> Any:
        return None

    @abstractmethod
    def run(self, rows: RoutedRows, prepared: Any) -> None:
        """Add the pieces' values to `rows.out`."""


_Ready: TypeAlias = list[tuple[Stage, Any]]  # stages, each with what it prepared


def run_stages(
    stages: Sequence[Stage], rows: Matrix, n_targets: int, lanes: int, per_row: Floats | None = None
) -> Floats:
    """The sum over the stages, (n_rows, n_targets).

    A task takes a run of rows through a *shift* of stages, so the run stays in its thread's cache.
    Several shifts let threads share even a few rows, each with a sum of its own. The shifts do not
    depend on the number of threads, and so neither does the rounding.
    """
    if not stages:
        return np.zeros((len(rows), n_targets))
    shifts = _shifts([stage for stage in stages if stage.is_kept], len(rows), n_targets)
    sums = [np.empty((len(rows), n_targets)) for _ in range(max(1, len(shifts)))]
    unfinished: dict[tuple[int, int], tuple[Floats, Floats]] = {}

    def take_through(ready: list[_Ready], is_last: bool, task: tuple[int, slice]) -> None:
        (shift, run), routed = task, None
        extra = None if per_row is None else per_row[run]
        if (shift, run.start) in unfinished:
            columns, out = unfinished.pop((shift, run.start))
        else:
            columns = to_blocks(rows[run], lanes)
            out = aligned_zeros(len(columns), n_targets, lanes)
        for stage, prepared in in_steps(ready[shift], [stage.cost for stage, _ in ready[shift]]):
            if stage.conditions is not routed:
                routed = stage.conditions
                bits = route_blocks(routed, stage.problem.forest.words, columns)
            stage.run(RoutedRows(bits, out, run.stop - run.start, extra), prepared)
        if is_last:
            from_blocks(out, sums[shift][run])
        else:
            unfinished[shift, run.start] = columns, out

    # What is not kept is prepared for one stage at a time, which bounds its memory.
    rounds = [[[stage]] for stage in stages if not stage.is_kept] + ([shifts] if shifts else [])
    costs = [[sum(stage.cost for stage in shift) for shift in each] for each in rounds]
    runs = _runs(stages, costs, len(rows), lanes)
    for turn in in_steps(range(len(rounds)), list(map(sum, costs))):
        ready = _prepared(rounds[turn])
        tasks = [(shift, run) for run in runs for shift in range(len(ready))]
        shares = [costs[turn][shift] * (run.stop - run.start) for shift, run in tasks]
        run_tasks(partial(take_through, ready, turn == len(rounds) - 1), tasks, shares)
        del ready
    for other in sums[1:]:
        sums[0] += other
    return sums[0]


def _runs(
    stages: Sequence[Stage], costs: list[list[float]], n_rows: int, lanes: int
) -> list[slice]:
    """The rows of each task. `costs` are those of each round's shifts."""
    if n_rows <= lanes:
        return [slice(0, n_rows)] if n_rows else []
    rows_per_nanosecond = 1 / sum(map(sum, costs))
    at_most = min(MOST_ROWS_PER_TASK, int(STEP_NANOSECONDS * rows_per_nanosecond))
    at_most = max(at_most, *(stage.fewest_rows for stage in stages))
    fewest = min(at_most // 2, int(_LEAST_NANOSECONDS_TO_SHARE * rows_per_nanosecond))
    n_full_shifts = int(min(sum(own) / max(own) for own in costs))
    return split_rows(n_rows, at_most, lanes * max(1, fewest // lanes), n_full_shifts)


def _shifts(stages: list[Stage], n_rows: int, n_targets: int) -> list[list[Stage]]:
    """As many runs of stages, of about equal cost, as are worth their own sums and routing."""
    if len(stages) < 2:
        return [stages] if stages else []
    costs = np.array([stage.cost for stage in stages])
    n_routed = min(len(stages[0].problem.forest.conditions), _MOST_CONDITIONS_TO_SHARE)
    least_cost = _SHIFT_PER_CONDITION * n_routed + _SHIFT_PER_TARGET * n_targets
    n_shifts = max(1, int(min(costs.sum() / least_cost, TASK_BYTES / (8 * n_rows * n_targets + 1))))
    shift_of = ((np.cumsum(costs) - costs / 2) / costs.sum() * n_shifts).astype(int)
    firsts = np.flatnonzero(np.diff(shift_of, prepend=-1)).tolist()
    return [stages[first:end] for first, end in pairwise([*firsts, len(stages)])]


def _prepared(shifts: list[list[Stage]]) -> list[_Ready]:
    """A stage may prepare on all the threads. If there are enough stages, each takes one."""
    if len(shifts) >= n_threads() > 1:
        return run_tasks(lambda shift: [(stage, stage.prepare()) for stage in shift], shifts)
    return [[(stage, stage.prepare()) for stage in shift] for shift in shifts]
