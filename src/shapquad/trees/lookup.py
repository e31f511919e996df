"""Tables: a small piece is solved once for each pattern of bits, and the rows are looked up."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, runs_within, starts_of
from shapquad.budgets import CACHE_BYTES, TASK_BYTES
from shapquad.core.threads import run_tasks
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import (
    add_to,
    keep_rolled,
    lanes_of,
    load_rows,
    prefetch,
    row_sums,
    transpose,
    zeros_in_registers,
)
from shapquad.trees.bundles import MOST_TABLES, WIDTH, Bundles, bundles_of
from shapquad.trees.filling import Recipe, Scratch, fill_table
from shapquad.trees.forest import Pieces
from shapquad.trees.patterns import (
    BATCH_ROWS,
    PLANE_WORDS,
    Literals,
    find_patterns,
    literals_of,
    place_of,
    planes_of,
)
from shapquad.trees.route import Bits
from shapquad.trees.soft_tree import path_rules
from shapquad.trees.stages import MANY_LANES, MOST_ROWS_PER_TASK, Problem, RoutedRows, Stage

_Filling: TypeAlias = tuple[Recipe, Scratch] | None
_LINES_PER_TASK = 2**14  # of tables that are kept, which take about a millisecond to fill


def rows_per_filling(problem: Problem) -> int:
    """The rows of a task that fills its tables as it goes. More rows share that work.

    Their sums should stay near the cache, and their routed bits within a task's budget.
    """
    by_sums = 4 * CACHE_BYTES // (8 * problem.n_targets + 1)
    by_bits = 8 * TASK_BYTES // len(problem.forest.conditions)
    return max(MOST_ROWS_PER_TASK, min(4 * MOST_ROWS_PER_TASK, by_sums, by_bits))


class PatternTables(NamedTuple):
    """A stage's tables, bundle after bundle. A table has a line of WIDTH values for each pattern.

    Attributes:
        starts: Bundle i has the tables `starts[i]:starts[i + 1]`.
        targets: (bundles, WIDTH). A column that is not used holds zeros, and has the target 0.
        pieces: Each table's piece.
        first_lines: Where each table starts among the `lines`, and then how many lines there are.
    """

    starts: Ints
    targets: Ints
    pieces: Ints
    first_lines: Ints
    lines: Floats


class TableStage(Stage):
    """Pieces with tables, which take about `n_bytes`. `merges_path` is true below a tree's root."""

    fewest_rows = MOST_ROWS_PER_TASK

    def __init__(
        self, problem: Problem, pieces: Pieces, cost: float, n_bytes: float, merges_path: Bools
    ) -> None:
        super().__init__(problem, pieces, cost)
        self._n_bytes = n_bytes
        self.literals, self._pattern_branches, self._layouts = literals_of(
            pieces, self.branches, merges_path
        )

    @property
    def prepared_bytes(self) -> float:
        return self._n_bytes + super().prepared_bytes

    def _lay_out(self) -> tuple[Bundles, Ints]:
        """The bundles, and (order, tables, WIDTH) the players of each column, or -1."""
        terms, targets = self.terms()
        term_starts = terms.starts[self.pieces.starts]
        bundles = bundles_of(term_starts, targets, self.problem.forest.n_outputs)
        subsets = np.full((self.problem.order, len(bundles.pieces), WIDTH), -1)
        subsets.reshape(len(subsets), -1)[:, bundles.columns] = terms.players.T
        return bundles, subsets

    def run(self, rows: RoutedRows, prepared: Any) -> None:
        self._look_up(prepared, planes_of(rows.bits), rows.out, None)

    def _look_up(self, tables: PatternTables, planes: Bits, out: Floats, filling: _Filling) -> None:
        patterns = aligned_empty(MOST_TABLES, BATCH_ROWS, dtype=np.uint16)
        _look_up(self.literals, tables, filling, planes, patterns, out)


class PathDependentTables(TableStage):
    """Unless it keeps its lines, it fills each bundle in the cache, just before it is read."""

    def __init__(
        self, problem: Problem, pieces: Pieces, cost: float, n_bytes: float, merges_path: Bools
    ) -> None:
        """`n_bytes` is 0 if the lines are not to be kept."""
        super().__init__(problem, pieces, cost, n_bytes, merges_path)
        if not n_bytes:
            self.fewest_rows = rows_per_filling(problem)

    def _prepare(self) -> tuple[PatternTables, Recipe]:
        (bundles, subsets), pieces, problem = self._lay_out(), self.pieces, self.problem
        z = pieces.edge_shares(np.ascontiguousarray(pieces.splits["share"]))
        rules = path_rules(problem.index, pieces.most_players, problem.order)
        # Outer bits may count as inner, and the two factors are smallest if they are equal.
        layouts = self._layouts.copy()
        layouts["n_inner"] = np.maximum(layouts["n_inner"], layouts["n_bits"] // 2)
        given = self._pattern_branches, z, layouts, *rules, subsets
        recipe = Recipe(pieces.splits, pieces.starts, *given)
        first_lines = starts_of(1 << self._layouts["n_bits"][bundles.pieces])
        n_lines = np.diff(first_lines[bundles.starts])
        if not self._n_bytes:  # the bundles take turns in the lines that each task brings
            first_lines[:-1] -= np.repeat(first_lines[bundles.starts[:-1]], np.diff(bundles.starts))
            first_lines[-1] = n_lines.max()
        lines = aligned_empty(first_lines[-1] if self._n_bytes else 0, WIDTH, dtype=problem.dtype)
        tables = PatternTables(bundles.starts, bundles.targets, bundles.pieces, first_lines, lines)

        def fill(run: slice) -> None:
            some = tables._replace(starts=tables.starts[run.start : run.stop + 1])
            no_rows = np.empty((0, 0, 0), np.uint16), np.empty((0, 0, MANY_LANES))
            self._look_up(
                some, *no_rows, (recipe, Scratch.of(recipe, pieces.n_levels, problem.dtype))
            )

        if self._n_bytes:
            run_tasks(fill, list(runs_within(n_lines, _LINES_PER_TASK)))
        return tables, recipe

    def run(self, rows: RoutedRows, prepared: tuple[PatternTables, Recipe]) -> None:
        (tables, recipe), dtype = prepared, self.problem.dtype
        if self._n_bytes:
            scratch = Scratch.empty(dtype)
        else:
            tables = tables._replace(
                lines=aligned_empty(tables.first_lines[-1], WIDTH, dtype=dtype)
            )
            scratch = Scratch.of(recipe, self.pieces.n_levels, dtype)
        self._look_up(tables, planes_of(rows.bits), rows.out, (recipe, scratch))


@inlined
def _lines_of(tables: PatternTables, table: int, patterns: Bits, at: int) -> tuple[Floats, ...]:
    """A table's lines for the rows from the one at `at` on, one for each lane of a register."""
    first = tables.first_lines[np.uint64(table)]
    count = lanes_of(zeros_in_registers(1, tables.lines, WIDTH))
    return load_rows(tables.lines, first, patterns, at, PLANE_WORDS, count, WIDTH)


@compiled
def _look_up(
    literals: Literals,
    tables: PatternTables,
    filling: _Filling,
    planes: Bits,
    patterns: Bits,
    out: Floats,
) -> None:
    """Add each table's line for each row to `out[block, targets]`. `patterns` is scratch.

    With a `filling` whose scratch is not empty, each bundle's tables are first filled.
    """
    n_rows, block_size = len(out) * MANY_LANES, out.shape[1] * MANY_LANES
    step = lanes_of(zeros_in_registers(1, tables.lines, WIDTH))
    for bundle in range(len(tables.starts) - 1):
        first, end = tables.starts[bundle], tables.starts[bundle + 1]
        if filling is not None:
            for table in range(first, end if len(filling[1].stack) else first):
                piece, first_line = tables.pieces[table], tables.first_lines[table]
                fill_table(filling[0], filling[1], piece, table, tables.lines, first_line)
        # Rows read a table in random order, which the processor cannot foresee. So each step also
        # fetches a little of the next bundle's tables.
        next_end = tables.starts[bundle + 2] if bundle + 2 < len(tables.starts) else end
        ahead, last = tables.first_lines[end] * WIDTH, tables.first_lines[next_end] * WIDTH
        stride = int((last - ahead) * step / (2 * n_rows + 1)) + 1
        targets = tables.targets[bundle]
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
                    add_to(out, to + targets[column] * MANY_LANES, sums[column], 1.0)
