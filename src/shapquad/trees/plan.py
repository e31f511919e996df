"""Chooses, piece by piece, the cheapest way to the same numbers: a walk, or tables."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, runs_within
from shapquad.budgets import CACHE_BYTES, KEPT_BYTES, TASK_BYTES
from shapquad.core.threads import run_tasks
from shapquad.trees.costs import (
    FETCH_PER_BYTE,
    PAIR_WALK_SET_UP,
    SET_UP_OF_TABLES,
    soft_walk_costs,
    storing_costs,
    table_costs,
    walk_costs,
)
from shapquad.trees.filling import LARGEST_LEAF
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.forest import cheapest_cut
from shapquad.trees.lookup import PathDependentTables, rows_per_filling
from shapquad.trees.pairs import PairStage
from shapquad.trees.patterns import estimate_layouts
from shapquad.trees.stages import MANY_LANES, SPLITS_PER_STAGE, Problem, Stage
from shapquad.trees.subset_sums import InterventionalTables
from shapquad.trees.sweep import SweepStage
from shapquad.trees.terms import TERMS_AT_ONCE, most_terms, piece_sizes
from shapquad.trees.walk_stages import WalkStage

# With fewer rows and no background, tables never pay, so they are not even priced.
_FEWEST_ROWS_FOR_TABLES = 64
# Sweeping a row takes under half the time in which a block of eight is walked.
_MOST_ROWS_TO_SWEEP = 2
# A larger piece's splits, u and du would no longer stay in the second-level cache between blocks.
_MOST_SPLITS_TO_WALK = CACHE_BYTES // 512
# Cost multiplier for such a piece. Cutting it costs more than that only where the parts would each
# repeat a very long path, as in a forest on sparse text.
_COST_OF_MISSING_THE_CACHE = 2.0
# Each thread has a stack. Paths that need more take fewer rows at once, down to one.
MOST_STACK_BYTES = 2 * TASK_BYTES
# Walks and tables each take a second to compile, so a plan has both only to save this much.
_LEAST_SHARE_TO_SAVE = 0.05
_SPLITS_TO_PRICE_AT_ONCE = CACHE_BYTES // 32  # so that the temporary arrays stay in the cache
# So many mostly stay in the third-level cache, from where fetching them beats filling them again.
_TABLE_BYTES_NEAR_THE_CORE = 40 * 2**20
_TABLE_BYTES_PER_STAGE = 3 * KEPT_BYTES // 4  # one stage may be in use beside those that are kept

# Builds a stage, on whichever thread is free.
_Builder = Callable[[], Stage]


class _Choice(NamedTuple):
    """Pieces, what tables would save for each in all, its walk's cost a row, and `TableCosts`."""

    roots: Ints
    savings: Floats
    walk: Floats
    n_bytes: Floats
    fill: Floats
    look_up: Floats

    def take(self, which: Ints) -> "_Choice":
        return _Choice._make(field[which] for field in self)


def plan_stages(
    problem: Problem,
    n_rows: int,
    allow_tables: bool = True,
    most_to_walk: int = _MOST_SPLITS_TO_WALK,
) -> list[Stage]:
    """The stages that explain `n_rows` rows at the least cost. A GPU sets `most_to_walk` to 0."""
    forest, walking = problem.forest, _way_of_walking(problem, n_rows)
    is_few = problem.background is None and problem.order == 1 and n_rows < _FEWEST_ROWS_FOR_TABLES
    if is_few or not len(forest.roots):
        builders = walk_stages(problem, forest.roots, walking)
    else:
        allow_tables &= problem.lanes == MANY_LANES
        allow_tables &= problem.background is not None or forest.magnitude.max() < LARGEST_LEAF
        runs = runs_within(forest.splits["size"][forest.roots], _SPLITS_TO_PRICE_AT_ONCE)
        choose = partial(_choose, problem, n_rows, allow_tables, most_to_walk)
        chosen = _Choice(*map(np.concatenate, zip(*run_tasks(choose, list(runs)), strict=True)))
        is_table = _takes_tables(chosen, n_rows)
        builders = [
            *walk_stages(problem, chosen.roots[~is_table], walking, chosen.walk[~is_table]),
            *_table_stages(problem, chosen.take(np.flatnonzero(is_table)), n_rows),
        ]
    stages = run_tasks(operator.call, builders)
    kept_bytes = 0.0
    for stage in stages:
        kept_bytes += (own_bytes := stage.prepared_bytes)
        stage.is_kept = own_bytes == 0 or kept_bytes <= KEPT_BYTES
    return stages


def _choose(
    problem: Problem, n_rows: int, allow_tables: bool, most_to_walk: int, trees: slice
) -> _Choice:
    """The cheapest pieces of some trees."""
    forest = problem.forest
    first, last = forest.roots[[trees.start, trees.stop - 1]]
    splits = forest.splits[first : last + forest.splits["size"][last]]
    by_row = walk_costs(problem, splits)
    walks = (n_rows + PAIR_WALK_SET_UP * problem.walks_pairs) * by_row
    walks[splits["size"] > most_to_walk] *= _COST_OF_MISSING_THE_CACHE if most_to_walk else np.inf
    if problem.order > 1:
        walks[(most_terms(splits, problem.order) > TERMS_AT_ONCE) & (splits["size"] > 1)] = np.inf

    small = np.flatnonzero((splits["n_bits"] <= MOST_BITS) & allow_tables)
    layouts = (each[small] for each in estimate_layouts(splits))
    n_bytes, set_up, fill, look_up = table_costs(problem, splits.take(small), *layouts)
    n_tasks = _count_filling_tasks(problem, n_rows)
    refill = np.minimum((n_tasks - 1) * fill, storing_costs(n_bytes, n_tasks))
    tables = np.full(len(splits), np.inf)
    tables[small] = set_up + fill + refill + n_rows * look_up
    tables[small[n_bytes > _TABLE_BYTES_PER_STAGE]] = np.inf

    is_root = cheapest_cut(splits, np.minimum(walks, tables))
    roots = np.flatnonzero(is_root & (splits["most_players"] >= problem.order))
    place = np.searchsorted(small, roots)  # of a root that is small, and otherwise never read
    of_tables = (np.append(each, 0.0)[place] for each in (n_bytes, fill, look_up))
    savings = np.where(tables[roots] < np.inf, walks[roots], 0.0) - tables[roots]
    return _Choice(first + roots, savings, by_row[roots], *of_tables)


def _count_filling_tasks(problem: Problem, n_rows: int) -> int:
    """How often a table is filled if its lines are not stored. Those of a background always are."""
    return 1 if problem.background is not None else -(-n_rows // rows_per_filling(problem))


def _pays_to_store(chosen: _Choice, n_tasks: int) -> bool:
    """Path-dependent lines that fit in KEPT_BYTES serve later calls too, and others one chunk."""
    n_bytes, fill = chosen.n_bytes.sum(), chosen.fill.sum()
    if n_bytes <= KEPT_BYTES:
        is_near = n_tasks > 1 and n_bytes <= _TABLE_BYTES_NEAR_THE_CORE
        return bool(is_near or fill >= 2 * FETCH_PER_BYTE * n_bytes)
    return bool((n_tasks - 1) * fill >= storing_costs(n_bytes, n_tasks))


def _takes_tables(chosen: _Choice, n_rows: int) -> Bools:
    """The pieces for which tables pay, or else all or none, if mixing the two ways saves little."""
    is_table = chosen.savings > 0
    by_tables, by_walks = chosen.savings[is_table].sum(), -chosen.savings[~is_table].sum()
    least = _LEAST_SHARE_TO_SAVE * max(0.0, n_rows * chosen.walk.sum() - by_tables)
    if by_tables < least + SET_UP_OF_TABLES:
        return np.zeros_like(is_table)
    return is_table | (by_walks < least)


def _way_of_walking(problem: Problem, n_rows: int) -> type[Stage]:
    if problem.walks_pairs:
        return PairStage
    is_too_deep = problem.forest.stack_bytes(problem.lanes) > MOST_STACK_BYTES
    can_sweep = problem.order == 1 and problem.background is None
    return SweepStage if can_sweep and (n_rows <= _MOST_ROWS_TO_SWEEP or is_too_deep) else WalkStage


def walk_stages(
    problem: Problem, roots: Ints, kind: type[Stage], row_costs: Floats | None = None
) -> list[_Builder]:
    """Stages of one kind for the pieces at `roots`, which by default cost a soft walk each."""
    forest = problem.forest
    splits = forest.splits.take(roots)
    if row_costs is None:
        row_costs = soft_walk_costs(problem, splits)

    def build(run: slice) -> Stage:
        return kind(problem, forest.cut(roots[run]), row_costs[run].sum())

    return [partial(build, run) for run in runs_within(_stage_shares(problem, splits), 1.0)]


def _stage_shares(problem: Problem, roots: Splits) -> Floats:
    """How much of a stage's room for splits and terms each piece takes."""
    by_terms = most_terms(roots, problem.order) / TERMS_AT_ONCE
    return np.maximum(piece_sizes(roots) / SPLITS_PER_STAGE, by_terms)


def _table_stages(problem: Problem, chosen: _Choice, n_rows: int) -> list[_Builder]:
    forest = problem.forest
    kind = PathDependentTables if problem.background is None else InterventionalTables
    if problem.background is not None:
        chosen = chosen.take(np.argsort(forest.splits["n_bits"][chosen.roots], kind="stable"))
    elif not _pays_to_store(chosen, _count_filling_tasks(problem, n_rows)):
        chosen = chosen._replace(n_bytes=0 * chosen.n_bytes)  # so each task fills its own
    splits = forest.splits.take(chosen.roots)
    shares = np.maximum(_stage_shares(problem, splits), chosen.n_bytes / _TABLE_BYTES_PER_STAGE)

    def build(run: slice) -> Stage:
        pieces, merges_path = forest.cut(chosen.roots[run]), splits["depth"][run] > 0
        sums = chosen.look_up[run].sum(), chosen.n_bytes[run].sum()
        return kind(problem, pieces, *sums, merges_path)

    return [partial(build, run) for run in _equal_runs(shares)]


def _equal_runs(shares: Floats) -> Iterator[slice]:
    """Runs whose shares add up to about 1 or less: a power of two of them, for threads to share."""
    if (total := shares.sum()) <= 1:
        return iter([slice(0, None)] if len(shares) else [])
    return runs_within(shares, min(1.0, total / 2 ** math.ceil(math.log2(total)) + shares.max()))
