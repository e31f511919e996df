"""Choosing, piece by piece, the cheapest way to the same numbers.

Costs are nanoseconds, fitted on one AVX-512 core. Only their ratios matter, and a poor fit costs
time but never accuracy.
"""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.backends.trees.cutting import choose_pieces
from shapquad.backends.trees.lookup import MOST_BITS, WIDTH
from shapquad.backends.trees.splits import Splits
from shapquad.explainers.trees.forest import subsets_per_split
from shapquad.explainers.trees.stages import SPLITS_PER_STAGE, Job, Stage, runs_within
from shapquad.explainers.trees.tabulating import (
    InterventionalTables,
    PathDependentTables,
    TableStage,
)
from shapquad.explainers.trees.walking import PAIR_LANES, PairStage, SweepStage, WalkStage

_WALK_PER_SPLIT = 0.15  # and row
_WALK_PER_NODE = 0.11  # and split and row
_WALK_PER_TERM = 0.1  # of an interaction, and row
_WALK_PER_FACTOR = 0.03  # of a term, and node and row
_PAIRS_PER_SPLIT = 1.0  # and row and background row, at the root
_PAIRS_LEFT_PER_PLAYER = 0.72  # the share of pairs that outlive one more player on the path
_LOOK_UP_PER_TABLE = 0.7  # and row
_LOOK_UP_PER_LITERAL = 0.04  # and row
_COUNT_PER_PIECE = 0.8  # and background row
_FILL_PER_PATTERN = 12.0  # and table: fresh memory, and moving it
_FILL_PER_SET = 12.0  # of a leaf's players, and table
_SET_UP_PER_SPLIT = 100.0  # in a piece with tables

# Sweeping a row takes about a third of the time in which a block of eight is walked.
_MOST_ROWS_TO_SWEEP = 2
# A larger piece's splits, u and du would no longer stay in the second-level cache between blocks.
_MOST_SPLITS_TO_WALK = 2048
# Tables in use and tables kept for later each stay well under the 256 MB that a call may add.
_TABLE_BYTES_PER_STAGE = 48 * 2**20
_TABLE_BYTES_TO_KEEP = 64 * 2**20
_TABLE_ROW_BYTES = 8 * WIDTH


def plan(job: Job, n_rows: int, allow_tables: bool = True) -> list[Stage]:
    """The stages that explain `n_rows` rows at the least cost."""
    forest = job.forest
    if n_rows <= _MOST_ROWS_TO_SWEEP and job.order == 1 and job.background is None:
        return walk_stages(job, forest.roots, SweepStage)
    is_root, is_table = np.empty((2, len(forest.splits)), np.bool_)
    for trees in runs_within(forest.splits["size"][forest.roots], SPLITS_PER_STAGE):
        last = forest.roots[trees.stop - 1]
        run = slice(forest.roots[trees.start], last + forest.splits["size"][last])
        splits = forest.splits[run]
        costs = _Costs(job, splits)
        walking = np.where(splits["size"] > _MOST_SPLITS_TO_WALK, np.inf, n_rows * costs.walk)
        tabulating = costs.fill + n_rows * costs.look_up if allow_tables else np.inf
        is_table[run] = tabulating < walking
        choose_pieces(splits, np.minimum(walking, tabulating), is_root[run])
    is_root &= forest.splits["most_players"] >= job.order
    walked, tabulated = np.flatnonzero(is_root & ~is_table), np.flatnonzero(is_root & is_table)
    return [*walk_stages(job, walked), *_table_stages(job, tabulated)]


def walk_stages(job: Job, roots: Ints, kind: type[Stage] | None = None) -> list[Stage]:
    """Stages that walk the pieces at `roots`."""
    forest = job.forest
    kind = kind or (PairStage if _follows_pairs(job) else WalkStage)
    costs = _Costs(job, forest.splits.take(roots))
    # A stage's terms are held at once, and a block must pass through it in a short time.
    sizes = forest.piece_sizes(roots) * np.maximum(1, costs.terms_per_split / 8)
    return [
        kind(job, forest.cut(roots[run]), costs.walk[run].sum())
        for run in runs_within(sizes, SPLITS_PER_STAGE)
    ]


def _table_stages(job: Job, roots: Ints) -> list[TableStage]:
    forest = job.forest
    kind = PathDependentTables if job.background is None else InterventionalTables
    costs = _Costs(job, forest.splits.take(roots))
    shares = np.maximum(
        forest.piece_sizes(roots) / SPLITS_PER_STAGE, costs.table_bytes / _TABLE_BYTES_PER_STAGE
    )
    stages: list[TableStage] = []
    for n_bits in np.unique(costs.n_bits).tolist():
        alike = np.flatnonzero(costs.n_bits == n_bits)
        for run in runs_within(shares[alike], 1.0):
            which = alike[run]
            pieces, cost = forest.cut(roots[which]), costs.look_up[which].sum()
            stages.append(kind(job, pieces, cost, n_bits, costs.merges_path[which]))
    kept_bytes = 0
    for stage in stages:
        kept_bytes += stage.table_bytes
        stage.keeps_tables = kept_bytes <= _TABLE_BYTES_TO_KEEP
    return stages


def _follows_pairs(job: Job) -> bool:
    return job.background is not None and job.lanes == PAIR_LANES


class _Costs:
    """What the piece rooted at each of some splits would cost.

    Attributes:
        walk: For each row, without tables.
        look_up: For each row, with tables.
        fill: Once, for the tables; infinite if they would be too large.
    """

    def __init__(self, job: Job, roots: Splits) -> None:
        order = job.order
        size, depth = roots["size"].astype(np.float64), roots["depth"].astype(np.float64)
        n_splits, most_players = size + depth, roots["most_players"].astype(np.int64)
        n_background = 0 if job.background is None else len(job.background.weights)
        is_one_node = len(job.index.rule(2).nodes) == 1
        n_nodes = 1 if is_one_node else np.maximum(1, (most_players - order + 2) // 2)
        self.terms_per_split = subsets_per_split(most_players - 1, order)
        per_split = _WALK_PER_SPLIT + _WALK_PER_NODE * n_nodes
        if order > 1:
            per_term = _WALK_PER_TERM + _WALK_PER_FACTOR * order * n_nodes
            per_split = per_split + self.terms_per_split * per_term
        soft_walk = n_splits * per_split
        self.walk: Floats = soft_walk * max(1, n_background)
        if _follows_pairs(job):
            on_path = (1 - _PAIRS_LEFT_PER_PLAYER ** (roots["n_players"] - 1.0)) * 3
            below = size * _PAIRS_LEFT_PER_PLAYER ** ((most_players + roots["n_players"]) / 2 - 1)
            self.walk = _PAIRS_PER_SPLIT * n_background * (below + on_path / 8) + n_splits

        by_player = roots["path_bits"] + roots["size"]
        self.merges_path = (roots["depth"] > 0) | (by_player < roots["n_conditions"])
        self.n_bits = np.where(self.merges_path, by_player, roots["n_conditions"])
        n_patterns = 2.0 ** np.minimum(self.n_bits, MOST_BITS)
        n_players = np.minimum(self.n_bits, roots["n_players"] - 1 + roots["size"])
        n_targets = np.minimum(
            subsets_per_split(np.minimum(n_players, MOST_BITS), order + 1),
            n_splits * self.terms_per_split,
        )
        n_tables = np.ceil(n_targets / WIDTH)
        self.table_bytes = n_tables * n_patterns * _TABLE_ROW_BYTES
        finding = _LOOK_UP_PER_LITERAL * np.where(self.merges_path, n_splits, self.n_bits)
        self.look_up: Floats = _LOOK_UP_PER_TABLE * n_tables + finding
        if job.background is None:
            solving = np.maximum(n_patterns, job.lanes) * soft_walk
        else:
            n_sets = 2.0 ** np.minimum(most_players, MOST_BITS)
            solving = (size + 1) * n_tables * (_FILL_PER_SET * n_sets + 2 * n_patterns)
            solving += n_background * (_COUNT_PER_PIECE + finding)
        fill = solving + _FILL_PER_PATTERN * n_tables * n_patterns + _SET_UP_PER_SPLIT * n_splits
        fits = (self.n_bits <= MOST_BITS) & (self.table_bytes <= _TABLE_BYTES_PER_STAGE)
        self.fill: Floats = np.where(fits, fill, np.inf)
