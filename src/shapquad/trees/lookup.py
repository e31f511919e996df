"""Tables: a small piece is solved once for each pattern of bits, and the rows are looked up."""

from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, runs_within, starts_of
from shapquad.budgets import CACHE_BYTES
from shapquad.core.threads import run_tasks
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import (
    add_to,
    keep_rolled,
    lanes_of,
    load_rows,
    prefetch,
    row_sums,
    store_rounded,
    transpose,
    zeros_in_registers,
)
from shapquad.trees.bundles import MOST_TABLES, WIDTH, Bundles, bundles_of
from shapquad.trees.flatten import MOST_BITS
from shapquad.trees.forest import Pieces
from shapquad.trees.patterns import BATCH_ROWS, PLANE_WORDS, Literals, find_patterns, literals_of, place_of, planes_of
from shapquad.trees.route import Bits
from shapquad.trees.stages import MANY_LANES, MOST_ROWS_PER_TASK, Problem, RoutedRows, Stage
from shapquad.trees.terms import SplitTerms
from shapquad.trees.walk import SoftWalk


class PatternTables(NamedTuple):
    """A stage's tables, bundle after bundle. A table has a line of WIDTH values for each pattern.

    Attributes:
        starts: Bundle i has the tables `starts[i]:starts[i + 1]`.
        targets: (bundles, WIDTH), with -1 for a column that is not used.
        pieces: Each table's piece.
        first_lines: Where each table starts among the `lines`, and where the last one ends.
    """

    starts: Ints
    targets: Ints
    places: Ints
    pieces: Ints
    first_lines: Ints
    lines: Floats


class Filling(NamedTuple):
    """What is to be filled in. `first_lines` has the tables piece by piece, as `bundles` does."""

    terms: SplitTerms
    bundles: Bundles
    first_lines: Ints
    lines: Floats


class TableStage(Stage):
    """Pieces with tables. Their patterns have `n_bits` bits, which ascend from piece to piece."""

    fewest_rows = MOST_ROWS_PER_TASK

    def __init__(
        self,
        problem: Problem,
        pieces: Pieces,
        cost: float,
        n_bytes: float,
        n_bits: Ints,
        merges_path: Bools,
    ) -> None:
        super().__init__(problem, pieces, cost)
        self._n_bytes, self._n_patterns = n_bytes, 1 << n_bits.astype(np.int64)
        self.literals, self._pattern_branches = literals_of(pieces, self.branches, merges_path)

    @property
    def prepared_bytes(self) -> float:
        return self._n_bytes

    def _prepare(self) -> PatternTables:
        terms, targets = self.terms()
        term_starts = terms.starts[self.pieces.starts]
        bundles = bundles_of(term_starts, targets, self.problem.forest.n_outputs)
        n_tables = np.diff(bundles.first_tables)
        pieces = np.repeat(np.arange(len(n_tables)), n_tables)[bundles.members]
        first_lines, by_piece = starts_of(self._n_patterns[pieces]), np.empty_like(pieces)
        by_piece[bundles.members] = first_lines[:-1]
        lines = aligned_empty(first_lines[-1], WIDTH, dtype=self.problem.dtype)

        # The pieces of a run have equally many patterns, and its scratch stays in the cache.
        n_bytes, runs = 8 * WIDTH * n_tables * np.maximum(self._n_patterns, MANY_LANES), []
        firsts = np.flatnonzero(np.diff(self._n_patterns, prepend=0)).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(n_bytes)], strict=True):
            alike = runs_within(n_bytes[first:end], CACHE_BYTES / 2)
            runs += [slice(first + run.start, first + run.stop) for run in alike]
        self._fill(Filling(terms, bundles, by_piece, lines), runs)
        return PatternTables(bundles.starts, bundles.targets, np.maximum(bundles.targets, 0) * MANY_LANES, pieces, first_lines, lines)

    @abstractmethod
    def _fill(self, filling: Filling, runs: list[slice]) -> None:
        """Fill in the lines, a task for each run of pieces."""

    def run(self, rows: RoutedRows, prepared: PatternTables) -> None:
        patterns = aligned_empty(MOST_TABLES, BATCH_ROWS, dtype=np.uint16)
        _look_up(self.literals, prepared, planes_of(rows.bits), patterns, rows.out)


class PathDependentTables(TableStage):
    """Fills its tables by walking the pieces with every pattern as a row, always in float64."""

    def _fill(self, filling: Filling, runs: list[slice]) -> None:
        (terms, bundles, first_lines, lines), lanes = filling, MANY_LANES
        patterns = np.arange(max(lanes, self._n_patterns[-1])).reshape(-1, 1, lanes)
        is_set = (patterns >> np.arange(MOST_BITS)[:, None] & 1).astype(np.uint8)
        bits = np.packbits(is_set, axis=2, bitorder="little").view(f"<u{lanes // 8}")[:, :, 0]
        # Each run has an array of its own, so its targets count from its first table.
        firsts = np.array([*(run.start for run in runs), len(self.pieces)])
        n_terms = np.diff(terms.starts[self.pieces.starts[firsts]])
        columns = bundles.columns - WIDTH * np.repeat(bundles.first_tables[firsts[:-1]], n_terms)
        problem = replace(self.problem, dtype=np.float64)
        walk = SoftWalk(problem, self.pieces, self._pattern_branches, terms, columns)

        def fill(run: slice) -> None:
            first, end = bundles.first_tables[run.start], bundles.first_tables[run.stop]
            n_patterns = self._n_patterns[run.start]
            own = bits[: -(-n_patterns // lanes)]
            out = aligned_zeros(len(own), (end - first) * WIDTH, lanes)
            walk.add_values(own, walk.arrays, out, run)
            _write_lines(out, n_patterns, first_lines[first:end], np.arange(lanes), lines)

        run_tasks(fill, runs)


@compiled
def _write_lines(
    values: Floats, n_patterns: int, first_lines: Ints, columns: Ints, lines: Floats
) -> None:
    """Turn `values`, (blocks, tables * WIDTH, lanes), into lines. `columns` counts from 0."""
    _, n_columns, lanes = values.shape
    for table in range(len(first_lines)):
        for pattern in range(0, n_patterns, WIDTH):
            at = (pattern // lanes * n_columns + table * WIDTH) * lanes + pattern % lanes
            square = transpose(load_rows(values, at // WIDTH, columns, 0, lanes // WIDTH, WIDTH, WIDTH))
            for line in range(WIDTH):
                store_rounded(lines, (first_lines[table] + pattern + line) * WIDTH, square[line])


@inlined
def _lines_of(tables: PatternTables, table: int, patterns: Bits, at: int) -> tuple[Floats, ...]:
    """A table's lines for the rows from the one at `at` on: as many as fill one register."""
    first = tables.first_lines[np.uint64(table)]
    count = lanes_of(zeros_in_registers(1, tables.lines, WIDTH))
    return load_rows(tables.lines, first, patterns, at, PLANE_WORDS, count, WIDTH)


@compiled
def _look_up(
    literals: Literals, tables: PatternTables, planes: Bits, patterns: Bits, out: Floats
) -> None:
    """Add each table's line for each row to `out[block, targets]`. `patterns` is scratch."""
    n_rows, block_size = len(out) * MANY_LANES, out.shape[1] * MANY_LANES
    step = lanes_of(zeros_in_registers(1, tables.lines, WIDTH))
    for bundle in range(len(tables.targets)):
        first, end = tables.starts[bundle], tables.starts[bundle + 1]
        # Rows read a table in random order, which the processor cannot foresee. So each step also
        # fetches a little of the next bundle's tables.
        next_end = tables.starts[bundle + 2] if bundle + 1 < len(tables.targets) else end
        ahead, last = tables.first_lines[end] * WIDTH, tables.first_lines[next_end] * WIDTH
        stride = int((last - ahead) * step / (2 * n_rows)) + 1
        places = tables.places[bundle]
        for start in range(0, n_rows, BATCH_ROWS):
            for table in range(first, end):
                piece, at = tables.pieces[np.uint64(table)], (table - first) * BATCH_ROWS
                find_patterns(literals, piece, planes, start // BATCH_ROWS, patterns, at)
            for row in range(start, min(start + BATCH_ROWS, n_rows), step):
                keep_rolled()
                prefetch(tables.lines, ahead)
                prefetch(tables.lines, ahead + stride)
                ahead, at = ahead + 2 * stride, place_of(row)
                sums = _lines_of(tables, first, patterns, at)
                for table in range(first + 1, end):
                    keep_rolled()
                    at += BATCH_ROWS
                    sums = row_sums(sums, _lines_of(tables, table, patterns, at))
                sums, to = transpose(sums), row // MANY_LANES * block_size + row % MANY_LANES
                for column in range(WIDTH):
                    add_to(out, to + places[column], sums[column])
