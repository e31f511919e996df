"""Terms with a named kernel, whose factors the compiled loops work out themselves."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.backends.products.centres import add_values
from shapquad.backends.products.factors import KERNEL_CODES
from shapquad.backends.products.filling import fill_lone_distances
from shapquad.backends.products.layout import (
    FROM_BACKGROUND,
    LANES,
    NODES_AT_ONCE,
    Blocks,
    Pair,
    Rows,
    Scratch,
)
from shapquad.explainers.products.ladders import FIRST_HEIGHT
from shapquad.explainers.products.request import Request
from shapquad.explainers.products.roster import Roster, as_dense
from shapquad.models.products import Term
from shapquad.tables import is_sparse

# Sparse centres with a larger share of stored entries are faster as a dense array.
_DENSEST_SPARSE = 0.2
# Centres are sorted only within runs of this many, so those of one class stay together, and a
# block adds to few of a multiclass model's outputs.
_SORTED_RUN = 16 * LANES
_CACHE_LINE = 64  # bytes; a vector that straddles two takes twice as long to load or store
_ONE_EMPTY_ROW = Rows(np.zeros(2, np.int64), np.zeros(0, np.int64), np.zeros(0))
_NO_PROBABILITIES = np.zeros((0, 0))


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
        ordered = _similar_together(centres, rates)
        padded = np.append(ordered, np.full(-n_centres % LANES, ordered[-1]))
        coefficients = term.coefficients[padded]
        coefficients[n_centres:] = 0.0
        by_block = _in_blocks(coefficients)
        is_used = by_block.any(axis=2)
        self._blocks = Blocks(
            kernel=KERNEL_CODES[str(term.kernel)],
            rates=rates,
            players=roster.column_members,
            tiles=np.zeros(0) if self._is_sparse else _in_blocks(centres[padded]).ravel(),
            output_starts=np.append(0, np.cumsum(is_used.sum(axis=1))),
            outputs=np.nonzero(is_used)[1].copy(),
            coefficients=by_block[is_used].ravel(),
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
        request: Request,
        rows: Matrix,
        pair_weights: Floats,
        probabilities: Floats | None,
        out: Floats,
        advance: Callable[[float], None],
    ) -> None:
        """See `TermGames.add`."""
        listed = self._as_rows(self._roster.sort(rows))
        others = self._background if request.absence == FROM_BACKGROUND else _ONE_EMPTY_ROW
        pair, scratch = self._working_memory(_longest(listed) + _longest(others), request.order)
        per_row = (len(others.starts) - 1) * (len(self._blocks.output_starts) - 1)
        position, height = 0, FIRST_HEIGHT
        while position < len(out) * per_row:
            reached, needs_rung = add_values(
                self._blocks,
                self._centres,
                self._lone_distances,
                listed,
                others,
                request.absence,
                pair_weights,
                _NO_PROBABILITIES if probabilities is None else probabilities,
                request.ladder(height),
                request.ranks,
                pair,
                scratch,
                out,
                position,
            )
            advance((reached - position) / per_row)
            position, height = reached, height + 3 * needs_rung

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

    def _working_memory(self, most_listed: int, order: int) -> tuple[Pair, Scratch]:
        n_columns = len(self._blocks.rates)
        n_listed = min(most_listed, n_columns)
        n_slots = n_listed + self._longest_centre + 1
        n_marks = n_columns if self._is_sparse else 0
        columns, player_ends, player_slots = np.empty((3, n_listed), np.int64)
        pair = Pair(
            columns=columns,
            row_values=np.empty(n_listed),
            other_values=np.empty(n_listed),
            player_ends=player_ends,
            player_slots=player_slots,
            slot_players=np.zeros(n_slots * LANES, np.int64),
            slot_ends=np.empty(LANES, np.int64),
            place_of_column=np.full(n_marks, -1),
            slot_of_player=np.full(n_marks, -1),
        )
        tile, absent, change, prefixes, integrals, common, saved = _aligned_vectors(
            n_listed if self._is_sparse else 0,
            n_slots,
            n_slots,
            NODES_AT_ONCE * n_slots,
            n_slots,
            1,
            order,
        )
        heads = np.zeros(order + 1, np.int64)
        return pair, Scratch(tile, absent, change, prefixes, integrals, common, heads, saved)


def _similar_together(centres: Matrix, rates: Floats) -> Ints:
    """An order in which neighbours cost about the same, since a block pays for its worst lane."""
    if is_sparse(centres):
        cost = np.diff(centres.indptr)
    else:
        with np.errstate(all="ignore"):
            offsets = centres - centres.mean(axis=0)
            cost = np.einsum("cj,cj,j->c", offsets, offsets, np.abs(rates))
    return np.lexsort((cost, np.arange(len(cost)) // _SORTED_RUN))


def _in_blocks(by_centre: Floats) -> Floats:
    """(n_centres, n) as (n_blocks, n, LANES)."""
    return by_centre.reshape(-1, LANES, by_centre.shape[1]).transpose(0, 2, 1)


def _longest(rows: Rows) -> int:
    return int((rows.starts[1:] - rows.starts[:-1]).max(initial=0))


def _aligned_vectors(*counts: int) -> list[Floats]:
    """Arrays of so many zero vectors each, which start on a cache line."""
    memory = np.zeros(LANES * (sum(counts) + 1))
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    arrays = []
    for count in counts:
        arrays.append(memory[start : start + count * LANES])
        start += count * LANES
    return arrays
