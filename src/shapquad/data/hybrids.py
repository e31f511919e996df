"""Hybrids of explained rows and background rows, in the caller's own container."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Ints, in_batches
from shapquad.data import FrameTable, SparseTable, Table, as_table, is_sparse
from shapquad.data.cells import is_missing
from shapquad.data.stacking import stack
from shapquad.lazy import cached_property

# Set while probing against a background, which only asks whether a column changes. An encoder may
# then return cheaper numbers that determine the column. They are comparable only within one table.
encoding_stand_ins = ContextVar("encoding_stand_ins", default=False)


class Hybrids:
    """The explained rows, with the background's below them. Both have the same columns.

    Args:
        players: Each column's player.
        original: What the caller passed as rows, whose sparse format is kept.
    """

    def __init__(self, rows: Table, background: Table, players: Ints, original: Any = None) -> None:
        self._n_rows, self.players = rows.n_rows, players
        self._pool = as_table(stack(rows, background))
        self._sparse_type = type(original) if is_sparse(original) else None
        self.background = self._pool.rows(slice(rows.n_rows, None))

    @property
    def width(self) -> int:
        """About how many numbers a row takes."""
        if isinstance(self._pool, SparseTable):
            return 1 + 4 * self._pool.native.nnz // self._pool.n_rows
        return self._pool.n_columns

    def whole(self, positions: Ints) -> Any:
        """Rows as they are. The background's follow the explained ones."""
        nobody = np.zeros((len(positions), 0), np.bool_)
        return self.mix(positions, positions - self._n_rows, np.zeros(0, np.intp), nobody)

    def mix(self, rows: Ints, donors: Ints, players: Ints, present: Bools) -> Any:
        """Each donor, with the row's values for those of `players` that are `present`."""
        slots = np.full(max(self._pool.n_columns, len(players)), len(players))
        slots[players] = np.arange(len(players))
        slots, donors = slots[self.players], donors + self._n_rows
        is_own, native = np.pad(present, ((0, 0), (0, 1))), self._pool.native
        if isinstance(self._pool, SparseTable):
            mixed = _mix_sparse(native[rows].tocoo(), native[donors].tocoo(), is_own, slots)
            return mixed if self._sparse_type is None else self._sparse_type(mixed)
        if not isinstance(self._pool, FrameTable):
            return np.where(is_own.take(slots, axis=1), native[rows], native[donors])
        by_slot = np.ascontiguousarray(is_own.T)
        if self._pool.frame.implementation.is_pandas():
            return _mix_pandas(self._blocks, rows, donors, by_slot[slots], native.columns)
        return _gather(self._pool, [np.where(by_slot[slot], rows, donors) for slot in slots])

    @cached_property
    def _blocks(self) -> list[tuple[list[int], Any]]:
        """A pandas pool as positions and their cells, since pandas takes long for each array.

        NumPy's numbers are one (columns, rows) array for each type. Other columns stay Series.
        """
        native, by_type, blocks = self._pool.native, dict[Any, list[int]](), []
        for column, kind in enumerate(native.dtypes):
            if isinstance(kind, np.dtype) and kind.kind in "biuf":
                by_type.setdefault(kind, []).append(column)
            else:
                blocks.append(([column], native.iloc[:, column]))
        return blocks + [(at, native.take(at, axis=1).to_numpy().T) for at in by_type.values()]

    def table(self, rows: Ints, donors: Ints, present: Bools) -> Table:
        """`mix` as a table, where `present` has a column for every player."""
        return as_table(self.mix(rows, donors, np.arange(present.shape[1]), present))

    def movers(self, row: int) -> Ints:
        """The players in which a row differs from some background row. Others are worth 0."""
        varies, constant, differs = self._differences
        if isinstance(self._pool, SparseTable):
            native = self._pool.native
            own = native.indices[native.indptr[row] : native.indptr[row + 1]]
        else:
            own = constant[differs[row]]
        return np.unique(self.players[np.concatenate([varies, own])])

    def varying_columns(self, players: Ints) -> Ints:
        """The columns of these players that are not the same in all the background's rows."""
        varies = self._differences[0]
        return varies[np.isin(self.players[varies], players)]

    def matters(self, rows: Ints, donors: Ints, players: Ints) -> Bools:
        """(n, players) whether a row and its donor differ in each of these ascending players."""
        columns = np.flatnonzero(np.isin(self.players, players))
        slots, matters = np.searchsorted(players, self.players[columns]), []
        for batch in in_batches(len(rows), budgets.TASK_BYTES // (8 * max(1, len(columns)))):
            differs = self.differences(rows[batch], donors[batch], columns, counts_none=True)
            pairs, places = np.nonzero(differs)
            matters.append(np.zeros((len(batch), len(players)), bool))
            matters[-1][pairs, slots[places]] = True
        return np.concatenate(matters)

    @cached_property
    def _differences(self) -> tuple[Ints, Ints, Bools]:
        """The columns that vary in the background, the others, and where rows differ in those."""
        if isinstance(self._pool, SparseTable):
            varies = np.unique(self.background.native.indices).astype(np.intp)
            return varies, np.zeros(0, np.intp), np.zeros((self._n_rows, 0), np.bool_)
        is_other = self._codes != self._codes[-1]
        is_varying = is_other[self._n_rows :].any(axis=0)
        by_row = is_other[: self._n_rows, ~is_varying]
        return np.flatnonzero(is_varying), np.flatnonzero(~is_varying), by_row

    def differences(
        self, rows: Ints, donors: Ints, columns: Ints | None = None, counts_none: bool = False
    ) -> Bools:
        """(n, columns) whether each row and its donor hold different cells, by default in all.

        With `counts_none`, None differs from NaN, as it does to some models.
        """
        donors = donors + self._n_rows
        columns = np.arange(self._pool.n_columns) if columns is None else columns
        if not isinstance(self._pool, SparseTable):
            mine, theirs = (self._codes[at][:, columns] for at in (rows, donors))
            return mine != theirs if counts_none else mine.clip(-1) != theirs.clip(-1)
        # Some models tell a stored 0 from an absent entry, so those differ too.
        own, other = (self._pool.native[at][:, columns].tocoo() for at in (rows, donors))
        differs, cells = np.zeros(own.shape, bool), np.zeros(own.shape, own.dtype)
        differs[own.row, own.col], cells[own.row, own.col] = True, own.data
        at = other.row, other.col
        is_equal = (cells[at] == other.data) | (np.isnan(cells[at]) & np.isnan(other.data))
        differs[at] = ~(differs[at] & is_equal)
        return differs

    @cached_property
    def _codes(self) -> Ints:
        """Equal within a column where its cells are. A missing label is -1, or -2 if it is None."""
        codes = np.empty((self._pool.n_rows, self._pool.n_columns), np.intp)
        for column in range(self._pool.n_columns):
            cells = self._pool.column(column)
            if cells.dtype.kind in "iuf":
                codes[:, column] = np.unique(cells, return_inverse=True)[1]
            else:
                codes[:, column] = self._pool.labels(column)[0]
                missing = np.flatnonzero(codes[:, column] < 0)
                codes[missing, column] = [-2 if cell is None else -1 for cell in cells[missing]]
        return codes


def spelled(row: Table) -> bytes:
    """The cells of a table's one row, the same whatever types its batch gave the columns."""

    def word(cell: Any) -> float | str:
        if is_missing(cell):
            return ""
        return float(cell) if isinstance(cell, Real) else str(cell)

    if isinstance(row, SparseTable):
        cells = list(zip(row.native.indices.tolist(), row.native.data.tolist(), strict=True))
    else:
        cells = [(column, row.column(column).tolist()[0]) for column in range(row.n_columns)]
    words = sorted((column, word(cell)) for column, cell in cells)
    return repr([(column, own) for column, own in words if own != 0]).encode()


def _mix_sparse(own: Any, other: Any, is_own: Bools, slots: Ints) -> Any:
    """Stored entries stay stored and others absent, since some models tell them apart."""
    from scipy.sparse import csr_array

    keep = is_own[own.row, slots[own.col]], ~is_own[other.row, slots[other.col]]
    data, rows, columns = (
        np.concatenate([getattr(own, name)[keep[0]], getattr(other, name)[keep[1]]])
        for name in ("data", "row", "col")
    )
    return csr_array((data, (rows, columns)), own.shape)


def _gather(pool: FrameTable, positions: list[Ints]) -> Any:
    """A polars or PyArrow frame whose column j holds the pool's cells at `positions[j]`."""
    native, library = pool.native, pool.frame.implementation
    module = library.to_native_namespace()
    if library.is_polars():
        return module.DataFrame([c.gather(at) for c, at in zip(native, positions, strict=True)])
    columns = [column.take(at) for column, at in zip(native.columns, positions, strict=True)]
    return module.Table.from_arrays(columns, schema=native.schema)


def _mix_pandas(
    blocks: list[tuple[list[int], Any]], rows: Ints, donors: Ints, is_own: Bools, names: Any
) -> Any:
    """`is_own` is (columns, hybrids)."""
    pd, parts, to_own = sys.modules["pandas"], [], rows - donors
    for columns, cells in blocks:
        if isinstance(cells, np.ndarray):
            # Arithmetic picks the row, since a mask would cost a mispredicted branch for each cell.
            mixed = np.empty((len(columns), len(rows)), cells.dtype)
            for column, source, line in zip(columns, cells, mixed, strict=True):
                # No position wraps, but in its default mode `take` would fill a buffer first.
                source.take(donors + is_own[column] * to_own, out=line, mode="wrap")
            parts.append(pd.DataFrame(mixed.T, columns=columns, copy=False))
        else:
            mixed = cells.array.take(donors + is_own[columns[0]] * to_own)
            parts.append(pd.Series(mixed, dtype=cells.dtype, name=columns[0], copy=False))
    is_whole = len(parts) == 1 and parts[0].ndim == 2
    frame = parts[0] if is_whole else pd.concat(parts, axis=1).sort_index(axis=1)
    frame.columns = names
    return frame
