"""What each way of solving a piece costs.

Costs are nanoseconds, fitted on one core with and without AVX-512. Only their ratios matter, and a
poor fit costs time but never accuracy.
"""

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.jit.vectors import doubles_per_register
from shapquad.trees.bundles import MOST_TABLES, WIDTH
from shapquad.trees.flatten import Splits
from shapquad.trees.stages import MOST_ROWS_PER_TASK, Problem
from shapquad.trees.terms import most_terms, piece_sizes, subsets_per_split

# How much longer narrower registers make a walk, and the work on tables.
_WALK_SLOWDOWN, _TABLE_SLOWDOWN = (1.0, 1.0) if doubles_per_register() == 8 else (1.85, 1.4)
# The share of the time that float32 leaves of a walk, and of a look-up.
_WALK_IN_FLOAT32, _LOOK_UP_IN_FLOAT32 = 0.6, 0.8

_WALK_PER_SPLIT = 0.13  # per split and row
_WALK_PER_NODE = 0.08  # per quadrature node, split and row
_WALK_PER_TERM = 0.1  # per interaction term and row
_WALK_PER_FACTOR = 0.03  # per factor of such a term, quadrature node and row
_PAIR_PER_SPLIT = 0.025  # per split and pair of an explained row and a background row
_PAIR_PER_LEAF = 2.0  # per leaf and pair that reaches it
PAIR_WALK_SET_UP = 8  # the pair walk takes this many rows' time even for a single row
_PAIRS_LEFT_PER_PLAYER = 0.68  # the share of pairs that stay alive past one more player

_LOOK_UP_PER_TABLE = 0.3  # per table and row
_LOOK_UP_PER_BUNDLE = 0.8  # per bundle and row
# Rows spread over all settings of the inner bits, so with more than a few they miss the cache.
_LOOK_UP_PER_INNER_BIT, _FREE_INNER_BITS = 0.1, 4
_SET_UP_PER_TABLE, _SET_UP_PER_SPLIT = 250.0, 30.0  # for cutting pieces and bundling their tables
SET_UP_OF_TABLES = 5e5  # for having any at all
# Filling a path-dependent table costs this per split, and per node and entry of a subtable or line.
_FILL_PER_SPLIT, _FILL_PER_ENTRY, _FILL_PER_LINE = 20.0, 3.0, 0.33
# Filling with a background costs this per piece and background row, per line, and per leaf and
# subset of its players.
_COUNT_PER_PIECE, _SUM_PER_LINE, _SUM_PER_SET = 1.0, 16.0, 12.0
FETCH_PER_BYTE = 0.07  # of tables that are kept, for each task
_WRITE_PER_BYTE = 0.3  # of tables in memory that is new to the process


def soft_walk_costs(problem: Problem, roots: Splits) -> Floats:
    """The cost of the soft walk for one row, for the piece at each root."""
    n_nodes = _node_counts(problem, roots)
    per_split = _WALK_PER_SPLIT + _WALK_PER_NODE * n_nodes.astype(np.float64)
    if problem.order > 1:
        per_term = _WALK_PER_TERM + _WALK_PER_FACTOR * problem.order * n_nodes
        per_split += subsets_per_split(roots["most_players"] - 1, problem.order) * per_term
    slowdown = _WALK_SLOWDOWN * (_WALK_IN_FLOAT32 if problem.dtype == np.float32 else 1.0)
    return piece_sizes(roots) * per_split * (slowdown * max(1, problem.n_background))


def walk_costs(problem: Problem, trees: Splits) -> Floats:
    """The cost of one row without tables, for the piece at each split of some whole trees."""
    if not problem.walks_pairs:
        return soft_walk_costs(problem, trees)
    survivors = _PAIRS_LEFT_PER_PLAYER ** np.arange(trees["n_players"].max() + 1)
    totals = np.cumsum((2 - trees["n_subtrees"]) * survivors[trees["n_players"]])
    leaves = totals[np.arange(len(trees)) + trees["size"] - 1] - np.append(0.0, totals[:-1])
    return _PAIR_PER_LEAF * problem.n_background * leaves + (
        _PAIR_PER_SPLIT * max(problem.lanes, problem.n_background) * piece_sizes(trees)
    )


def _node_counts(problem: Problem, roots: Splits) -> Ints:
    most = 1 if len(problem.index.rule(2).nodes) == 1 else None
    return np.clip((roots["most_players"] - (problem.order - 2)) >> 1, 1, most)


class TableCosts(NamedTuple):
    """For each piece, the size of its tables, and what is paid once, per filling and per row."""

    n_bytes: Floats
    set_up: Floats
    fill: Floats
    look_up: Floats


def storing_costs(n_bytes: Floats, n_tasks: int) -> Floats:
    """The cost of writing path-dependent tables to memory, and fetching them for each task."""
    return n_bytes * (_WRITE_PER_BYTE + 2 * FETCH_PER_BYTE * n_tasks)


def table_costs(problem: Problem, roots: Splits, n_players: Ints, n_outer: Ints) -> TableCosts:
    """For pieces of at most MOST_BITS bits, with so many players and outer bits."""
    size, n_bits, n_splits = roots["size"], roots["n_bits"].astype(np.int64), piece_sizes(roots)
    n_players = np.maximum(n_players, roots["most_players"])  # the estimate may be too low
    n_targets = subsets_per_split(n_players, problem.order + 1)
    if problem.order > 1:
        n_targets = np.minimum(n_targets, most_terms(roots, problem.order))
    n_tables, n_lines = np.ceil(np.maximum(n_targets, 1) / WIDTH), 1 << n_bits
    # The more columns a table uses, the fewer others fit in its bundle.
    fullness = np.square(np.square(n_targets / (WIDTH * n_tables)))
    per_table = _LOOK_UP_PER_TABLE + _LOOK_UP_PER_BUNDLE * np.maximum(fullness, 1 / MOST_TABLES)
    is_float32 = problem.dtype == np.float32
    look_up = n_tables * per_table * (_TABLE_SLOWDOWN * (_LOOK_UP_IN_FLOAT32 if is_float32 else 1))
    itemsize = np.dtype(problem.dtype).itemsize
    n_bytes = n_tables * n_lines * (WIDTH * itemsize)
    set_up = _SET_UP_PER_TABLE * n_tables + _SET_UP_PER_SPLIT * n_splits
    if problem.background is None:
        n_inner = n_bits - n_outer
        # Where splits share bits, as in an oblivious tree, each further bit of a player about
        # doubles the subtables below it.
        repeats = np.maximum(size - n_inner, 0) * ((1 << np.maximum(n_bits - n_players, 0)) - 1)
        n_entries = (1 << n_inner) + size * n_inner / 2 + repeats
        per_node = _FILL_PER_ENTRY * n_entries + _FILL_PER_LINE * n_lines
        fill = _FILL_PER_SPLIT * n_splits + _node_counts(problem, roots) * per_node
        look_up += _LOOK_UP_PER_INNER_BIT * n_tables * np.maximum(n_inner - _FREE_INNER_BITS, 0)
        return TableCosts(n_bytes, set_up, fill * n_tables * _TABLE_SLOWDOWN, look_up)
    per_leaf = _SUM_PER_SET * (1 << roots["most_players"]) + 2 * n_lines
    fill = n_tables * ((size + 1) * per_leaf + _SUM_PER_LINE * n_lines)
    look_up += FETCH_PER_BYTE * n_bytes / MOST_ROWS_PER_TASK
    return TableCosts(n_bytes, set_up, fill + problem.n_background * _COUNT_PER_PIECE, look_up)
