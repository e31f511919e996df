"""Terms with a named kernel, whose factors the compiled loops work out themselves."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix, starts_of
from shapquad.core.threads import (
    finish_step,
)
from shapquad.data import is_sparse
from shapquad.data.convert import as_dense
from shapquad.jit.aligned import aligned_zeros
from shapquad.models.products import Term
from shapquad.products.centres import add_values
from shapquad.products.factors import KERNEL_CODES
from shapquad.products.filling import fill_lone_distances
from shapquad.products.ladders import FIRST_HEIGHT
from shapquad.products.layout import (
    DROPPED,
    FROM_BACKGROUND,
    LANES,
    NODES_AT_ONCE,
    QUAD,
    Blocks,
    Ladder,
    Pair,
    Rows,
    Scratch,
)
from shapquad.products.query import Query
from shapquad.products.roster import Roster
from shapquad.products.series import (
    SeriesScratch,
    add_series_values,
    series_at,
    share_of_far_columns,
)
from shapquad.quadrature import exact_node_count

# Sparse centres with a larger share of stored entries are faster as a dense array.
_DENSEST_SPARSE = 0.2
# Sparse centres of a multiclass model are sorted by length within runs of this many.
_SORTED_RUN = 8 * LANES
_MOST_SUMS = 2**17  # vectors in `Scratch.sums`: at most 16 MB
# The series halves the time where few columns are far from a typical centre, breaks even at a
# quarter, and doubles it where all are. With few columns, its work for each node outweighs
# what it saves.
_MOST_FAR, _FEWEST_COLUMNS_FOR_SERIES = 0.2, 16
_ONE_EMPTY_ROW = Rows(np.zeros(2, np.int64), np.zeros(0, np.int64), np.zeros(0))
_NO_PROBABILITIES = np.zeros((0, 0))
# Works from a position on. Returns where it stopped, and whether it wants a higher ladder.
_AddSome = Callable[[Ladder, int], tuple[int, bool]]


class NamedKernelGames:
    """Lays a term out in blocks of centres, and runs the compiled loop over them."""

    def __init__(self, term: Term, roster: Roster, background: Matrix | None) -> None:
        self._roster = roster
        centres, rates = roster.sort(term.centres), term.gamma[roster.columns]
        n_centres, n_columns = centres.shape
        self._is_sparse = (
            is_sparse(centres) and centres.nnz < _DENSEST_SPARSE * n_centres * n_columns
        )
        if not self._is_sparse:
            centres = as_dense(centres)
        ordered = _similar_together(centres, rates, has_classes=not term.coefficients.all())
        padded = np.append(ordered, np.full(-n_centres % LANES, ordered[-1]))
        coefficients = term.coefficients[padded]
        coefficients[n_centres:] = 0.0
        by_block = _in_blocks(coefficients)
        is_used = by_block.any(axis=2)
        self._blocks = Blocks(
            kernel=KERNEL_CODES[str(term.kernel)],
            rates=rates,
            players=roster.column_members,
            tiles=np.zeros(0) if self._is_sparse else _as_tiles(centres[padded]),
            offsets=np.full(n_centres, -term.log_scales)[padded],
            output_starts=starts_of(is_used.sum(axis=1)),
            outputs=np.nonzero(is_used)[1].copy(),
            coefficients=by_block[is_used].ravel(),
        )
        self._suits_series = (
            background is None
            and term.kernel != "log-linear"  # whose distances can be negative
            and not self._is_sparse
            and len(roster.members) == n_columns >= _FEWEST_COLUMNS_FOR_SERIES
            and n_columns * coefficients.shape[1] <= _MOST_SUMS
            and share_of_far_columns(self._blocks, centres[ordered[n_centres // 2]]) < _MOST_FAR
        )
        self._centres, self._lone_distances, self._longest_centre = None, np.zeros(0), 0
        if self._is_sparse:
            self._centres = self._as_rows(centres[padded])
            self._longest_centre = _longest(self._centres)
            self._lone_distances = np.empty(len(self._centres.values))
            fill_lone_distances(self._blocks, self._centres, self._lone_distances)
        self._background = (
            _ONE_EMPTY_ROW if background is None else self._as_rows(roster.sort(background))
        )

    def add(
        self,
        query: Query,
        rows: Matrix,
        pair_weights: Floats,
        probabilities: Floats | None,
        out: Floats,
    ) -> None:
        """See `TermGames.add`."""
        is_plain = query.absence == DROPPED and query.order == 1 and probabilities is None
        if is_plain and self._suits_series:
            add_some = self._by_series(rows, pair_weights, out)
        else:
            add_some = self._by_quads(query, rows, pair_weights, probabilities, out)
        n_others = len(self._background.starts) - 1 if query.absence == FROM_BACKGROUND else 1
        per_row = n_others * (len(self._blocks.output_starts) - 1)
        position, height = 0, FIRST_HEIGHT
        while position < len(out) * per_row:
            reached, needs_rung = add_some(query.ladder(height), position)
            finish_step((reached - position) / (len(out) * per_row - position))
            position, height = reached, height + 3 * needs_rung

    def _by_quads(
        self,
        query: Query,
        rows: Matrix,
        pair_weights: Floats,
        probabilities: Floats | None,
        out: Floats,
    ) -> _AddSome:
        listed = self._as_rows(self._roster.sort(rows))
        others = self._background if query.absence == FROM_BACKGROUND else _ONE_EMPTY_ROW
        pair, scratch = self._working_memory(
            _longest(listed) + _longest(others), query.order, out.shape[1]
        )
        return lambda ladder, position: add_values(
            self._blocks,
            self._centres,
            self._lone_distances,
            listed,
            others,
            query.absence,
            pair_weights,
            _NO_PROBABILITIES if probabilities is None else probabilities,
            ladder,
            query.ranks,
            pair,
            scratch,
            out,
            position,
        )

    def _by_series(self, rows: Matrix, pair_weights: Floats, out: Floats) -> _AddSome:
        dense = np.require(as_dense(self._roster.sort(rows)), requirements=["C", "W"])
        n_outputs, n_columns = out.shape[1:]
        vectors = _aligned_vectors(
            far_present=n_columns,
            far_losses=n_columns,
            near=n_columns,
            products=exact_node_count(n_columns),
            weights=n_outputs,
            sums=n_outputs * n_columns,
        )
        scratch = SeriesScratch(far_columns=np.empty(n_columns, np.int64), **vectors)
        return lambda ladder, position: add_series_values(
            self._blocks,
            dense,
            pair_weights,
            ladder,
            series_at(ladder.nodes.tobytes()),
            scratch,
            out,
            position,
        )

    def _as_rows(self, matrix: Matrix) -> Rows:
        """Against dense centres a row lists every column, and otherwise only its non-zeros."""
        n_rows, n_columns = matrix.shape
        if self._is_sparse:
            from scipy.sparse import csr_array

            stored = csr_array(matrix)
            starts, columns = stored.indptr.astype(np.int64), stored.indices.astype(np.int64)
            return Rows(starts, columns, stored.data.copy())
        columns = np.tile(np.arange(n_columns), n_rows)
        return Rows(np.arange(n_rows + 1) * n_columns, columns, as_dense(matrix).flatten())

    def _working_memory(self, most_listed: int, order: int, n_outputs: int) -> tuple[Pair, Scratch]:
        n_columns = len(self._blocks.rates)
        n_listed = min(most_listed, n_columns)
        n_quads = (n_listed + self._longest_centre) // QUAD + 1
        n_slots = QUAD * n_quads
        n_marks = n_columns if self._is_sparse else 0
        columns, player_ends, player_slots = np.empty((3, n_listed), np.int64)
        pair = Pair(
            columns=columns,
            rates=np.empty(n_listed),
            row_values=np.empty(n_listed),
            other_values=np.empty(n_listed),
            player_ends=player_ends,
            player_slots=player_slots,
            slot_players=np.zeros(n_slots * LANES, np.int64),
            slot_ends=np.empty(LANES, np.int64),
            place_of_column=np.full(n_marks, -1),
            slot_of_player=np.full(n_marks, -1),
        )
        # Summing lanes last is faster, but rounds otherwise, so the rows have no say in the choice.
        keeps_sums = order == 1 and n_outputs * len(self._roster.members) <= _MOST_SUMS
        vectors = _aligned_vectors(
            tile=n_listed + 1 if self._is_sparse else 0,
            absent=n_slots,
            change=n_slots,
            products=NODES_AT_ONCE * n_quads,
            prefixes=NODES_AT_ONCE * (n_quads + 1),
            suffixes=NODES_AT_ONCE,
            integrals=n_slots,
            sums=n_outputs * min(n_listed, len(self._roster.members)) if keeps_sums else 0,
            common=1,
            saved=order,
        )
        return pair, Scratch(heads=np.zeros(order + 1, np.int64), **vectors)


def _similar_together(centres: Matrix, rates: Floats, has_classes: bool) -> Ints:
    """An order in which neighbours cost about the same, since a block pays for its worst lane.

    It also pays for each output that any lane adds to. A multiclass model lists its centres by
    class, and those of one class share their outputs, so they should stay together.
    """
    given = np.arange(centres.shape[0])
    if is_sparse(centres):
        return np.lexsort((np.diff(centres.indptr), given // _SORTED_RUN * has_classes))
    if has_classes:
        return given
    with np.errstate(all="ignore"):
        offsets = centres - centres.mean(axis=0)
        return np.argsort(np.einsum("cj,cj,j->c", offsets, offsets, np.abs(rates)), kind="stable")


def _in_blocks(by_centre: Floats) -> Floats:
    """(n_centres, n) as (n_blocks, n, LANES)."""
    return by_centre.reshape(-1, LANES, by_centre.shape[1]).transpose(0, 2, 1)


def _as_tiles(centres: Floats) -> Floats:
    by_block = _in_blocks(centres)
    tiles = aligned_zeros(centres.size)
    tiles.reshape(by_block.shape)[:] = by_block
    return tiles


def _longest(rows: Rows) -> int:
    return int((rows.starts[1:] - rows.starts[:-1]).max(initial=0))


def _aligned_vectors(**counts: int) -> dict[str, Floats]:
    """Arrays of so many zero vectors each, which start on a cache line."""
    memory, start = aligned_zeros(LANES * sum(counts.values())), 0
    arrays = {}
    for name, count in counts.items():
        arrays[name] = memory[start : start + count * LANES]
        start += count * LANES
    return arrays
