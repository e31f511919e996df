"""Stages that solve their pieces once for each pattern of bits, and look the rows up."""

from __future__ import annotations

from abc import abstractmethod
from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, runs_within, starts_of
from shapquad.core.threads import (
    finish_step,
    n_threads,
    run_tasks,
)
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.trees.forest import Pieces, Terms
from shapquad.trees.lookup import WIDTH, Literals, count_patterns, look_up
from shapquad.trees.routing import Bits
from shapquad.trees.rules import moments
from shapquad.trees.splits import MOST_BITS
from shapquad.trees.stages import Job, Stage, Task, to_blocks
from shapquad.trees.subset_sums import PATH_ROWS, fill_tables
from shapquad.trees.walking import SoftWalk

# One task fills about this many rows of tables, 1 MB, which stays in the second-level cache.
_TABLE_ROWS_PER_TASK = 2**14
_BACKGROUND_ROWS_AT_ONCE = 2048  # as many as a task routes
_ROUTED_BITS = 2**27  # of the background, held at once: 16 MB


def _number_within(group: Ints, key: Ints, n_groups: int) -> tuple[Ints, Ints, Ints]:
    """Number each group's distinct keys from 0.

    Returns each item's number, one item for each distinct key, and each group's count of them.
    """
    combined = group * (int(key.max(initial=0)) + 1) + key
    _, example, distinct = np.unique(combined, return_index=True, return_inverse=True)
    counts = np.bincount(group[example], minlength=n_groups)
    return distinct - starts_of(counts)[group], example, counts


class Tables(NamedTuple):
    """A stage's tables, as `look_up` takes them."""

    starts: Ints
    targets: Ints
    values: Floats


class TableStage(Stage):
    """Pieces whose patterns have `n_bits` bits. Each has a table for every WIDTH of its targets.

    A bit stands for one condition. On the path to a piece, above its first real leaf, all that
    matters is whether a row obeys all of a player's edges, so where `merges_path` is set they
    share a bit, which says that it does not.
    """

    fewest_rows = 2048

    def __init__(
        self, job: Job, pieces: Pieces, cost: float, n_bytes: float, n_bits: int, merges_path: Bools
    ) -> None:
        super().__init__(job, pieces, cost)
        self._n_bytes, self._n_patterns = n_bytes, 1 << n_bits
        self.literals = self._read_patterns(merges_path)

    def _read_patterns(self, merges_path: Bools) -> Literals:
        """List the literals that make up patterns, and have the splits read patterns' bits."""
        piece_of_split = np.repeat(np.arange(len(self.pieces)), np.diff(self.pieces.starts))
        splits, starts = self.pieces.splits, self.pieces.starts
        n_branching = starts_of((splits["n_subtrees"] != 1) | (splits["right_value"] != 0))
        is_merged = (n_branching[1:] == n_branching[starts[piece_of_split]]) & merges_path[
            piece_of_split
        ]
        key = np.where(is_merged, len(self.conditions) + splits["player"], splits["condition"])
        bit, example, _ = _number_within(piece_of_split, key, len(self.pieces))
        is_literal = is_merged.copy()
        is_literal[example] = True
        literals = Literals(
            starts_of(is_literal)[starts],
            splits["condition"][is_literal],
            np.where(is_merged, splits["turned"], 1)[is_literal].astype(np.int8),
            (1 << bit[is_literal]).astype(np.uint16),
        )
        splits["condition"] = bit
        splits["turned"] |= is_merged
        return literals

    @property
    def prepared_bytes(self) -> float:
        return self._n_bytes

    def _prepare(self) -> Tables:
        pieces, forest = self.pieces, self._job.forest
        terms = Terms.of(pieces.splits, self._job.order, forest.n_players)
        targets = forest.targets(pieces.splits, terms)
        piece_of_term = np.repeat(np.arange(len(pieces)), np.diff(terms.starts[pieces.starts]))
        number, _, counts = _number_within(piece_of_term, targets, len(pieces))
        starts = starts_of(-(-counts // WIDTH))
        columns = starts[piece_of_term] * WIDTH + number
        tables = Tables(
            starts,
            np.full((starts[-1], WIDTH), -1, np.int32),
            aligned_empty(starts[-1], self._n_patterns, WIDTH),
        )
        tables.targets.flat[columns] = targets
        runs = list(runs_within(np.diff(starts) * self._n_patterns, _TABLE_ROWS_PER_TASK))
        # Threads that first touch the same huge page wait for each other, so they start apart.
        apart = -(-len(runs) // n_threads())
        runs = [run for first in range(apart) for run in runs[first::apart]]
        self._fill(tables, terms, columns, runs)
        return tables

    @abstractmethod
    def _fill(self, tables: Tables, terms: Terms, columns: Ints, runs: list[slice]) -> None:
        """Fill in the values, a task for each run of pieces. Each term has one of `columns`."""

    def run(self, task: Task, prepared: Tables) -> None:
        patterns = np.empty(len(task.bits) * self._job.lanes, np.uint16)
        look_up(self.literals, *prepared, task.bits, patterns, task.out)


class PathDependentTables(TableStage):
    """Fills its tables by walking the pieces with every pattern as a row."""

    def _fill(self, tables: Tables, terms: Terms, columns: Ints, runs: list[slice]) -> None:
        lanes = self._job.lanes
        patterns = np.arange(max(lanes, self._n_patterns)).reshape(-1, 1, lanes)
        is_set = (patterns >> np.arange(MOST_BITS)[:, None] & 1).astype(np.uint8)
        bits = np.packbits(is_set, axis=2, bitorder="little").view(f"<u{lanes // 8}")[:, :, 0]
        # Each run has an array of its own, so its targets count from its first table.
        for run in runs:
            own = slice(*terms.starts[self.pieces.starts[[run.start, run.stop]]])
            columns[own] -= tables.starts[run.start] * WIDTH
        walk = SoftWalk(self.pieces, terms, columns, self._job.index)

        def fill(run: slice) -> None:
            first, end = tables.starts[[run.start, run.stop]]
            out = aligned_zeros(len(bits), (end - first) * WIDTH, lanes)
            walk(bits, out, run=run)
            by_table = out.reshape(len(bits), end - first, WIDTH, lanes).transpose(1, 0, 3, 2)
            by_table = by_table[:, :, : self._n_patterns]
            tables.values[first:end].reshape(by_table.shape)[:] = by_table

        run_tasks(fill, runs)


class InterventionalTables(TableStage):
    """Fills its tables from the histogram of the background's patterns."""

    def _fill(self, tables: Tables, terms: Terms, columns: Ints, runs: list[slice]) -> None:
        background = self._job.background
        assert background is not None
        histograms = aligned_zeros(len(self.pieces), self._n_patterns)

        def route(start: int) -> tuple[Bits, Floats]:
            others = slice(start, start + _BACKGROUND_ROWS_AT_ONCE)
            blocks = to_blocks(background.rows[others], self._job.lanes)
            return self.route(blocks), background.weights[others]

        def count(routed: list[tuple[Bits, Floats]], run: slice) -> None:
            literals = self.literals._replace(starts=self.literals.starts[run.start :])
            patterns = np.empty(_BACKGROUND_ROWS_AT_ONCE, np.uint16)
            for bits, weights in routed:
                count_patterns(literals, bits, weights, patterns, histograms[run])
                finish_step()

        starts = range(0, len(background.weights), _BACKGROUND_ROWS_AT_ONCE)
        step = max(1, _ROUTED_BITS // (_BACKGROUND_ROWS_AT_ONCE * len(self.conditions)))
        for first in range(0, len(starts), step):
            run_tasks(partial(count, run_tasks(route, starts[first : first + step])), runs)

        subsets = np.full((tables.targets.size, terms.players.shape[1]), -1)
        subsets[columns] = terms.players
        means = moments(self._job.index, int(self.pieces.most_players.max()))

        def fill(run: slice) -> None:
            tables.values[tables.starts[run.start] : tables.starts[run.stop]] = 0.0
            fill_tables(
                self.pieces.splits,
                self.pieces.starts[run.start :],
                tables.starts[run.start :],
                subsets.reshape(-1, WIDTH, subsets.shape[1]),
                histograms[run],
                means,
                np.empty((PATH_ROWS, self.pieces.n_levels + MOST_BITS), np.int64),
                np.empty(self._n_patterns, np.int32),
                np.empty(self._n_patterns),
                aligned_zeros(self._n_patterns, WIDTH),
                tables.values,
            )

        run_tasks(fill, runs)
