"""Choosing, piece by piece, the cheapest way to the same numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from shapquad.arrays import Floats, Ints, runs_within
from shapquad.core.threads import (
    run_tasks,
)
from shapquad.trees import costs
from shapquad.trees.cutting import choose_pieces
from shapquad.trees.forest import TERMS_AT_ONCE, most_terms, piece_sizes
from shapquad.trees.splits import MOST_BITS, Splits
from shapquad.trees.stages import SPLITS_PER_STAGE, Job, Stage
from shapquad.trees.tabulating import InterventionalTables, PathDependentTables
from shapquad.trees.walking import PairStage, SweepStage, WalkStage

# Sweeping a row takes under half the time in which a block of eight is walked.
_MOST_ROWS_TO_SWEEP = 2
# A larger piece's splits, u and du would no longer stay in the second-level cache between blocks.
_MOST_SPLITS_TO_WALK = 2048
# It counts this many times over. Cutting it costs more than that only where the pieces would each
# repeat a very long path, as in a forest on sparse text.
_COST_OF_MISSING_THE_CACHE = 2.0
# Tables in use, and tables and terms kept for later, each stay well under a call's 256 MB.
_TABLE_BYTES_PER_STAGE = 48 * 2**20
_BYTES_TO_KEEP = 64 * 2**20
# Each thread has a stack. Paths that need more take fewer rows at once, down to one.
MOST_STACK_BYTES = 32 * 2**20
# Shorter patterns share one stage, since their tables cost less than a stage of their own.
_FEWEST_BITS = 4
_SPLITS_TO_PRICE_AT_ONCE = 2**15  # so that the temporary arrays stay in the cache


# Builds a stage, on whichever thread is free.
_Builder = Callable[[], Stage]


def plan(
    job: Job,
    n_rows: int,
    allow_tables: bool = True,
    most_to_walk: int = _MOST_SPLITS_TO_WALK,
) -> list[Stage]:
    """The stages that explain `n_rows` rows at the least cost. A GPU sets `most_to_walk` to 0."""
    forest, walking = job.forest, _way_of_walking(job, n_rows)
    is_few = job.background is None and job.order == 1 and n_rows < costs.FEWEST_ROWS_FOR_TABLES
    if is_few or not len(forest.roots):
        builders = walk_stages(job, forest.roots, walking)
    else:
        runs = runs_within(forest.splits["size"][forest.roots], _SPLITS_TO_PRICE_AT_ONCE)
        choose = partial(_choose, job, n_rows, allow_tables, most_to_walk)
        walked, row_costs, tabulated = map(
            np.concatenate, zip(*run_tasks(choose, list(runs)), strict=True)
        )
        builders = [*walk_stages(job, walked, walking, row_costs), *_table_stages(job, tabulated)]
    stages = run_tasks(operator.call, builders)
    kept_bytes = 0.0
    for stage in stages:
        kept_bytes += (own_bytes := stage.prepared_bytes)
        stage.is_kept = own_bytes == 0 or kept_bytes <= _BYTES_TO_KEEP
    return stages


def _choose(
    job: Job, n_rows: int, allow_tables: bool, most_to_walk: int, trees: slice
) -> tuple[Ints, Floats, Ints]:
    """The roots of these trees' pieces to walk, their costs a row, and those to tabulate."""
    forest = job.forest
    first, last = forest.roots[[trees.start, trees.stop - 1]]
    splits = forest.splits[first : last + forest.splits["size"][last]]
    by_row = costs.walk_costs(job, splits)
    cost = n_rows * by_row
    cost[splits["size"] > most_to_walk] *= _COST_OF_MISSING_THE_CACHE if most_to_walk else np.inf
    if job.order > 1:
        cost[(most_terms(splits, job.order) > TERMS_AT_ONCE) & (splits["size"] > 1)] = np.inf
    is_root, is_table = np.zeros((2, len(splits)), np.bool_)
    if allow_tables:
        small = np.flatnonzero(splits["n_bits"] <= MOST_BITS)
        tables = costs.table_costs(job, splits.take(small))
        total = tables.fill + n_rows * tables.look_up
        is_table[small] = (total < cost[small]) & (tables.n_bytes <= _TABLE_BYTES_PER_STAGE)
        cost[is_table] = total[is_table[small]]
    choose_pieces(splits, cost, is_root)
    is_root &= splits["most_players"] >= job.order
    walked = np.flatnonzero(is_root & ~is_table)
    return first + walked, by_row[walked], first + np.flatnonzero(is_root & is_table)


def _way_of_walking(job: Job, n_rows: int) -> type[Stage]:
    if job.follows_pairs:
        return PairStage
    is_too_deep = job.forest.stack_bytes(job.lanes) > MOST_STACK_BYTES
    can_sweep = job.order == 1 and job.background is None
    return SweepStage if can_sweep and (n_rows <= _MOST_ROWS_TO_SWEEP or is_too_deep) else WalkStage


def walk_stages(
    job: Job, roots: Ints, kind: type[Stage], row_costs: Floats | None = None
) -> list[_Builder]:
    """Stages of one kind for the pieces at `roots`, which by default cost a soft walk each."""
    forest = job.forest
    splits = forest.splits.take(roots)
    if row_costs is None:
        row_costs = costs.soft_walk_costs(job, splits) * max(1, job.n_background)

    def build(run: slice) -> Stage:
        return kind(job, forest.cut(roots[run]), row_costs[run].sum())

    return [partial(build, run) for run in runs_within(_shares(job, splits), 1.0)]


def _shares(job: Job, roots: Splits) -> Floats:
    """How much of a stage's room for splits and terms each piece takes."""
    by_terms = most_terms(roots, job.order) / TERMS_AT_ONCE
    return np.maximum(piece_sizes(roots) / SPLITS_PER_STAGE, by_terms)


def _table_stages(job: Job, roots: Ints) -> list[_Builder]:
    forest = job.forest
    kind = PathDependentTables if job.background is None else InterventionalTables
    splits = forest.splits.take(roots)
    tables = costs.table_costs(job, splits)
    shares = np.maximum(_shares(job, splits), tables.n_bytes / _TABLE_BYTES_PER_STAGE)

    def build(n_bits: int, which: Ints) -> Stage:
        cost, n_bytes = tables.look_up[which].sum(), tables.n_bytes[which].sum()
        return kind(
            job, forest.cut(roots[which]), cost, n_bytes, n_bits, splits["depth"][which] > 0
        )

    builders: list[_Builder] = []
    lengths = np.maximum(splits["n_bits"], _FEWEST_BITS)
    for n_bits in np.unique(lengths).tolist():
        alike = np.flatnonzero(lengths == n_bits)
        builders += [partial(build, n_bits, alike[run]) for run in runs_within(shares[alike], 1.0)]
    return builders
