"""Chooses, piece by piece, the cheapest way to the same numbers: a walk, or tables.

Costs are nanoseconds, fitted on one AVX-512 core. Only their ratios matter, and a poor fit costs
time but never accuracy.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, runs_within
from shapquad.budgets import CACHE_BYTES, KEPT_BYTES, TASK_BYTES
from shapquad.core.threads import run_tasks
from shapquad.jit.vectors import doubles_per_register
from shapquad.trees.bundles import WIDTH
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.forest import cheapest_cut
from shapquad.trees.lookup import ROWS_PER_FILLING, PathDependentTables
from shapquad.trees.patterns import estimate_layouts
from shapquad.trees.pairs import PairStage
from shapquad.trees.stages import MANY_LANES, MOST_ROWS_PER_TASK, SPLITS_PER_STAGE, Problem, Stage
from shapquad.trees.subset_sums import InterventionalTables
from shapquad.trees.sweep import SweepStage
from shapquad.trees.terms import TERMS_AT_ONCE, most_terms, piece_sizes, subsets_per_split
from shapquad.trees.walk_stages import WalkStage

_SLOWDOWN = 8 / doubles_per_register()  # of walks and look-ups, in narrower registers
_WALK_PER_SPLIT = 0.14  # per split and row
_WALK_PER_NODE = 0.085  # per quadrature node, split and row
_WALK_PER_TERM = 0.1  # per interaction term and row
_WALK_PER_FACTOR = 0.03  # per factor of such a term, quadrature node and row
_PAIR_PER_SPLIT = 0.025  # per split and pair of an explained row and a background row
_PAIR_PER_LEAF = 2.0  # per leaf and pair that reaches it
PAIRS_LEFT_PER_PLAYER = 0.68  # the share of pairs that stay alive past one more player
_LOOK_UP_PER_TABLE = 0.2  # per table and row
_LOOK_UP_PER_TARGET = 0.05  # per target and row, as full tables share a bundle with few others
_FETCH_PER_BYTE = 0.07  # per byte of the tables, for each run of rows
_LOOK_UP_PER_LITERAL = 0.015  # per literal and row
_COUNT_PER_PIECE = 0.9  # per piece and background row
_FILL_PER_PATTERN = 16.0  # per pattern and table, for touching fresh memory and moving it
_FILL_PER_SET = 12.0  # per subset of a leaf's players and table
_SET_UP_PER_SPLIT = 120.0  # per split of a piece with tables
_SET_UP_OF_TABLES = 1e6  # for having any at all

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
_FEWEST_BITS = 3  # lines are written WIDTH at a time
_SPLITS_TO_PRICE_AT_ONCE = CACHE_BYTES // 32  # so that the temporary arrays stay in the cache
_TABLE_BYTES_PER_STAGE = 3 * KEPT_BYTES // 4  # one stage may be in use beside those that are kept

# Builds a stage, on whichever thread is free.
_Builder = Callable[[], Stage]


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
        runs = runs_within(forest.splits["size"][forest.roots], _SPLITS_TO_PRICE_AT_ONCE)
        choose = partial(_choose, problem, n_rows, allow_tables, most_to_walk)
        roots, row_costs, savings = map(
            np.concatenate, zip(*run_tasks(choose, list(runs)), strict=True)
        )
        is_table = (savings > 0) & (savings.sum() > _SET_UP_OF_TABLES)
        builders = [
            *walk_stages(problem, roots[~is_table], walking, row_costs[~is_table]),
            *_table_stages(problem, roots[is_table], n_rows),
        ]
    stages = run_tasks(operator.call, builders)
    kept_bytes = 0.0
    for stage in stages:
        kept_bytes += (own_bytes := stage.prepared_bytes)
        stage.is_kept = own_bytes == 0 or kept_bytes <= KEPT_BYTES
    return stages


def _choose(
    problem: Problem, n_rows: int, allow_tables: bool, most_to_walk: int, trees: slice
) -> tuple[Ints, Floats, Floats]:
    """The roots of these trees' pieces, their walks' costs per row, and what tables would save."""
    forest = problem.forest
    first, last = forest.roots[[trees.start, trees.stop - 1]]
    splits = forest.splits[first : last + forest.splits["size"][last]]
    by_row = _walk_costs(problem, splits)
    cost = n_rows * by_row
    cost[splits["size"] > most_to_walk] *= _COST_OF_MISSING_THE_CACHE if most_to_walk else np.inf
    if problem.order > 1:
        cost[(most_terms(splits, problem.order) > TERMS_AT_ONCE) & (splits["size"] > 1)] = np.inf
    savings = np.zeros(len(splits))
    if allow_tables:
        small = np.flatnonzero(splits["n_bits"] <= MOST_BITS)
        n_players, n_outer = (each[small] for each in estimate_layouts(splits))
        tables = _table_costs(problem, splits.take(small), n_players, n_outer)
        n_fillings = 1 if problem.background is not None else -(-n_rows // ROWS_PER_FILLING)
        total = n_fillings * tables.fill + n_rows * tables.look_up + K['setup'] * piece_sizes(splits)[small]
        pays = (total < cost[small]) & (tables.n_bytes <= _TABLE_BYTES_PER_STAGE)
        small, total = small[pays], total[pays]
        savings[small], cost[small] = cost[small] - total, total
    roots = np.flatnonzero(cheapest_cut(splits, cost) & (splits["most_players"] >= problem.order))
    return first + roots, by_row[roots], savings[roots]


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
        row_costs = _soft_walk_costs(problem, splits) * max(1, problem.n_background)

    def build(run: slice) -> Stage:
        return kind(problem, forest.cut(roots[run]), row_costs[run].sum())

    return [partial(build, run) for run in runs_within(_stage_shares(problem, splits), 1.0)]


def _stage_shares(problem: Problem, roots: Splits) -> Floats:
    """How much of a stage's room for splits and terms each piece takes."""
    by_terms = most_terms(roots, problem.order) / TERMS_AT_ONCE
    return np.maximum(piece_sizes(roots) / SPLITS_PER_STAGE, by_terms)


def _table_stages(problem: Problem, roots: Ints, n_rows) -> list[_Builder]:
    forest = problem.forest
    kind = PathDependentTables if problem.background is None else InterventionalTables
    if problem.background is not None:
        roots = roots[np.argsort(forest.splits["n_bits"][roots], kind="stable")]
    splits = forest.splits.take(roots)
    tables = _table_costs(problem, splits, splits["most_players"]+1, 0)
    n_bytes = tables.n_bytes
    if problem.background is None and (n_rows <= MOST_ROWS_PER_TASK or n_bytes.sum() > KEPT_BYTES):
        n_bytes = 0 * n_bytes
    shares = np.maximum(_stage_shares(problem, splits), n_bytes / _TABLE_BYTES_PER_STAGE)

    def build(run: slice) -> Stage:
        pieces, merges_path = forest.cut(roots[run]), splits["depth"][run] > 0
        return kind(problem, pieces, tables.look_up[run].sum(), n_bytes[run].sum(), merges_path)

    return [partial(build, run) for run in runs_within(shares, 1.0)]


def _soft_walk_costs(problem: Problem, roots: Splits) -> Floats:
    """The cost of the soft walk for one row, for the piece at each root."""
    is_one_node = len(problem.index.rule(2).nodes) == 1
    n_nodes = 1 if is_one_node else np.maximum(1, (roots["most_players"] - problem.order + 2) // 2)
    per_split: float | Floats = _WALK_PER_SPLIT + _WALK_PER_NODE * n_nodes
    if problem.order > 1:
        per_term = _WALK_PER_TERM + _WALK_PER_FACTOR * problem.order * n_nodes
        per_split = (
            per_split + subsets_per_split(roots["most_players"] - 1, problem.order) * per_term
        )
    return piece_sizes(roots) * per_split * (_SLOWDOWN * np.dtype(problem.dtype).itemsize / 8)


def _walk_costs(problem: Problem, trees: Splits) -> Floats:
    """The cost of one row without tables, for the piece at each split of some whole trees."""
    if not problem.walks_pairs:
        return _soft_walk_costs(problem, trees) * max(1, problem.n_background)
    survivors = PAIRS_LEFT_PER_PLAYER ** np.arange(trees["n_players"].max() + 1)
    totals = np.cumsum((2 - trees["n_subtrees"]) * survivors[trees["n_players"]])
    leaves = totals[np.arange(len(trees)) + trees["size"] - 1] - np.append(0.0, totals[:-1])
    return _PAIR_PER_LEAF * problem.n_background * leaves + (
        _PAIR_PER_SPLIT * max(problem.lanes, problem.n_background) * piece_sizes(trees)
    )


class _TableCosts(NamedTuple):
    n_bytes: Floats
    look_up: Floats  # paid for each row
    fill: Floats  # paid once


K = dict(table=.25, bundle=.25, f0=100., fs=15., inner=2.0, line=.3, node=.15, setup=40., big=.03)
def _table_costs(problem: Problem, roots: Splits, n_players, n_outer) -> _TableCosts:
    """The costs of tables for the piece at each root, which must have at most MOST_BITS bits."""
    size, n_bits = roots["size"].astype(np.int64), roots["n_bits"].astype(np.int64)
    n_splits, n_patterns = piece_sizes(roots), 1 << n_bits
    n_targets = np.minimum(
        subsets_per_split(n_players, problem.order + 1), most_terms(roots, problem.order)
    )
    n_tables = np.ceil(n_targets / WIDTH)
    itemsize = np.dtype(problem.dtype).itemsize
    n_nodes = np.maximum(1, (roots["most_players"] - problem.order + 2) // 2)
    wide = (1 + _SLOWDOWN) / 2
    if problem.background is None:
        fill = n_tables * (K['f0'] + K['fs'] * n_splits + _SLOWDOWN * (K['inner'] * n_nodes * (n_patterns >> np.minimum(n_outer, n_bits)) + n_patterns * (K['line'] + K['node'] * n_nodes)))
    else:
        n_sets = 1 << roots["most_players"]
        finding = _LOOK_UP_PER_LITERAL * np.where(roots["depth"] > 0, n_splits, n_bits)
        solving = (size + 1) * n_tables * (_FILL_PER_SET * n_sets + 2 * n_patterns)
        solving += problem.n_background * (_COUNT_PER_PIECE + finding)
        fill = solving + _FILL_PER_PATTERN * n_tables * n_patterns
    n_bytes = n_tables * n_patterns * WIDTH * itemsize
    look_up = wide * (itemsize / 8) ** .4 * (n_tables * (K['table'] + K['big'] * np.maximum(0, n_bits - 6)) + K['bundle'] * n_targets / WIDTH)
    return _TableCosts(n_bytes, look_up, fill)
