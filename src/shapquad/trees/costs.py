"""What a piece of a tree costs, by each way of solving it.

Costs are nanoseconds, fitted on one AVX-512 core. Only their ratios matter, and a poor fit costs
time but never accuracy.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats
from shapquad.trees.forest import most_terms, piece_sizes, subsets_per_split
from shapquad.trees.lookup import WIDTH
from shapquad.trees.splits import Splits
from shapquad.trees.stages import Job

_WALK_PER_SPLIT = 0.15  # and row
_WALK_PER_NODE = 0.11  # and split and row
_WALK_PER_TERM = 0.1  # of an interaction, and row
_WALK_PER_FACTOR = 0.03  # of a term, and node and row
_PAIR_PER_SPLIT = 0.025  # and pair of an explained row and a background row
_PAIR_PER_LEAF = 2.0  # and pair that reaches it
_PAIRS_LEFT_PER_PLAYER = 0.68  # the share of pairs that outlive one more player on the path
_LOOK_UP_PER_TABLE = 0.9  # and row
_LOOK_UP_PER_LITERAL = 0.04  # and row
_COUNT_PER_PIECE = 0.9  # and background row
_FILL_PER_PATTERN = 45.0  # and table: fresh memory, and moving it
_FILL_PER_SET = 12.0  # of a leaf's players, and table
_SET_UP_PER_SPLIT = 120.0  # in a piece with tables

# With fewer rows and no background, tables never pay, so nobody waits for them to be priced.
FEWEST_ROWS_FOR_TABLES = 64


class TableCosts(NamedTuple):
    """The tables of the piece rooted at each of some splits.

    Attributes:
        look_up: For each row.
        fill: Once.
    """

    n_bytes: Floats
    look_up: Floats
    fill: Floats


def soft_walk_costs(job: Job, roots: Splits) -> Floats:
    """Walking the soft tree of each piece for one row."""
    is_one_node = len(job.index.rule(2).nodes) == 1
    n_nodes = 1 if is_one_node else np.maximum(1, (roots["most_players"] - job.order + 2) // 2)
    per_split: float | Floats = _WALK_PER_SPLIT + _WALK_PER_NODE * n_nodes
    if job.order > 1:
        per_term = _WALK_PER_TERM + _WALK_PER_FACTOR * job.order * n_nodes
        per_split = per_split + subsets_per_split(roots["most_players"] - 1, job.order) * per_term
    return piece_sizes(roots).astype(np.float64) * per_split


def walk_costs(job: Job, trees: Splits) -> Floats:
    """Solving the piece at each split of some whole trees for one row, without tables."""
    if not job.follows_pairs:
        return soft_walk_costs(job, trees) * max(1, job.n_background)
    survivors = _PAIRS_LEFT_PER_PLAYER ** np.arange(trees["n_players"].max() + 1)
    totals = np.cumsum((2 - trees["n_subtrees"]) * survivors[trees["n_players"]])
    leaves = totals[np.arange(len(trees)) + trees["size"] - 1] - np.append(0.0, totals[:-1])
    return _PAIR_PER_LEAF * job.n_background * leaves + (
        _PAIR_PER_SPLIT * max(job.lanes, job.n_background) * piece_sizes(trees)
    )


def table_costs(job: Job, roots: Splits) -> TableCosts:
    """Solving each piece by tables. Its pattern must have at most MOST_BITS bits."""
    size, n_bits = roots["size"].astype(np.int64), roots["n_bits"].astype(np.int64)
    n_splits, n_patterns = piece_sizes(roots), 1 << n_bits
    n_players = np.minimum(n_bits, roots["n_players"] - 1 + size)
    n_targets = np.minimum(
        subsets_per_split(n_players, job.order + 1), most_terms(roots, job.order)
    )
    n_tables = np.ceil(n_targets / WIDTH)
    finding = _LOOK_UP_PER_LITERAL * np.where(roots["depth"] > 0, n_splits, n_bits)
    if job.background is None:
        solving = np.maximum(n_patterns, job.lanes) * soft_walk_costs(job, roots)
    else:
        n_sets = 1 << roots["most_players"]
        solving = (size + 1) * n_tables * (_FILL_PER_SET * n_sets + 2 * n_patterns)
        solving += job.n_background * (_COUNT_PER_PIECE + finding)
    fill = solving + _FILL_PER_PATTERN * n_tables * n_patterns + _SET_UP_PER_SPLIT * n_splits
    look_up = _LOOK_UP_PER_TABLE * n_tables + finding
    return TableCosts(n_tables * n_patterns * WIDTH * 8, look_up, fill)
