"""Hybrids of explained rows and background rows, in the caller's own container."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad import budgets
from shapquad.arrays import Bools, Ints, in_batches
from shapquad.data import FrameTable, SparseTable, Table, as_table, is_sparse
from shapquad.data.cells import is_missing
from shapquad.lazy import cached_property

# Set while probing against a background. A column may then hold any numbers from which its own
# follow, if those are cheaper to make. They are comparable only within one table.
encoding_stand_ins = ContextVar("encoding_stand_ins", default=False)


class Hybrids:
    """The explained rows, with the background's below them. Both have the same columns.

    Args:
        players: Each column's player.
        original: What the caller passed as rows, whose sparse format is kept.
    """

    def __init__(self, rows: Table, background: Table, players: Ints, original: Any = None) -> None:
        self._n_rows, self.players = rows.n_rows, players
        self._pool = as_table(_stack(rows, background))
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
            return np.where(is_own[:, slots], native[rows], native[donors])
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
            pairs, places = np.nonzero(self.differences(rows[batch], donors[batch], columns))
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

    def differences(self, rows: Ints, donors: Ints, columns: Ints | None = None) -> Bools:
        """(n, columns) whether each row and its donor hold different cells, by default in all."""
        donors = donors + self._n_rows
        columns = np.arange(self._pool.n_columns) if columns is None else columns
        if not isinstance(self._pool, SparseTable):
            return (self._codes[rows] != self._codes[donors])[:, columns]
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
        """Equal within a column where its cells are."""
        codes = np.empty((self._pool.n_rows, self._pool.n_columns), np.intp)
        for column in range(self._pool.n_columns):
            cells = self._pool.column(column)
            if cells.dtype.kind in "iuf":
                codes[:, column] = np.unique(cells, return_inverse=True)[1]
            else:
                codes[:, column] = self._pool.labels(column)[0]
        return codes


def in_container_of(like: Table, table: Table) -> Table:
    """The table as a frame or sparse matrix `like` this one, in types that suit both."""
    return as_table(_stack(like, table)).rows(slice(like.n_rows, None))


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
    pd, parts = sys.modules["pandas"], []
    for columns, cells in blocks:
        if isinstance(cells, np.ndarray):
            mixed = cells.take(donors, axis=1)
            np.copyto(mixed, cells.take(rows, axis=1), where=is_own[columns])
            parts.append(pd.DataFrame(mixed.T, columns=columns, copy=False))
        else:
            mixed = cells.array.take(np.where(is_own[columns[0]], rows, donors))
            parts.append(pd.Series(mixed, dtype=cells.dtype, name=columns[0], copy=False))
    return pd.concat(parts, axis=1).sort_index(axis=1).set_axis(names, axis=1)


def _stack(rows: Table, background: Table) -> Any:
    """One container: the rows' if they are sparse or a frame, else the background's."""
    tables = rows, background
    typed = [table for table in tables if isinstance(table, FrameTable | SparseTable)]
    like = min(typed, key=lambda table: table.is_loose, default=None)
    if like is None:
        is_text = {table.native.dtype.kind in "US" for table in tables}
        return np.concatenate(
            [t.native for t in tables], dtype=object if len(is_text) > 1 else None
        )
    if not isinstance(like, FrameTable):
        from scipy.sparse import csr_array, vstack

        everything = np.arange(rows.n_columns)
        parts = [t.native if is_sparse(t.native) else t.numbers(everything, float) for t in tables]
        return vstack([csr_array(part) for part in parts], format="csr")
    library = like.frame.implementation
    module, frames = library.to_native_namespace(), [_as_frame(table, like) for table in tables]
    if library.is_polars():
        # Text beside a category type becomes that type.
        labelled = {
            name: kind
            for frame in reversed(frames)
            for name, kind in frame.schema.items()
            if kind in (module.Categorical, module.Enum)
        }
        return module.concat([frame.cast(labelled) for frame in frames], how="vertical_relaxed")
    if library.is_pyarrow():
        return module.concat_tables(frames, promote_options="permissive").combine_chunks()
    if all(map(len, frames)) and _have_the_same_plain_columns(*frames):  # many times faster
        return module.concat(frames, ignore_index=True).set_axis(like.native.columns, axis=1)
    columns = [_stack_series(*(f.iloc[:, j] for f in frames)) for j in range(rows.n_columns)]
    return module.concat(columns, axis=1).set_axis(like.native.columns, axis=1)


def _have_the_same_plain_columns(first: Any, second: Any) -> bool:
    """Whether two pandas frames agree in names and types, and have no categories to unite."""
    kinds = set(zip(first.dtypes, second.dtypes, strict=True))
    return first.columns.equals(second.columns) and all(
        own.name != "category" and own == other for own, other in kinds
    )


def _as_frame(table: Table, like: FrameTable) -> Any:
    """The table in the library of `like`, under its column names."""
    library = like.frame.implementation
    module = library.to_native_namespace()
    has_lost_types = table is not like and (table.is_loose or not isinstance(table, FrameTable))
    if has_lost_types or type(table) is not type(like):
        cells = [table.column(column) for column in range(table.n_columns)]
        if has_lost_types:
            kinds = like.frame.schema.dtypes()
            cells = [_as_whole(own, kinds[j], like, j) for j, own in enumerate(cells)]
        named = {str(j): c.tolist() if c.dtype == object else c for j, c in enumerate(cells)}
        table = as_table(module.table(named) if library.is_pyarrow() else module.DataFrame(named))
    if library.is_pandas():
        return table.native
    assert isinstance(table, FrameTable)
    return table.frame.rename(
        dict(zip(table.frame.columns, like.frame.columns, strict=True))
    ).to_native()


def _as_whole(cells: NDArray[Any], kind: Any, like: FrameTable, column: int) -> Any:
    """Floats as the integers or truth values of this column of `like`, if they can be.

    Integers get 64 bits, since arithmetic that suits floats could overflow a narrower type.
    """
    import narwhals.stable.v2 as nw

    if cells.dtype.kind != "f" or not (kind.is_integer() or kind == nw.Boolean):
        return cells
    is_gap = np.isnan(cells)
    wide = bool if kind == nw.Boolean else np.uint64 if kind == nw.UInt64 else np.int64
    with np.errstate(invalid="ignore"):
        whole = cells.astype(wide)
    if not ((whole == cells) | is_gap).all():
        return cells
    if not is_gap.any():
        return whole
    with_gaps = np.where(is_gap, np.array(None), whole)
    if not like.frame.implementation.is_pandas():
        return with_gaps
    pd = sys.modules["pandas"]
    shared = pd.concat([pd.Series(whole), like.native.iloc[:1, column]]).dtype
    # A NumPy type has no gaps, so pandas too would hold such a column as floats.
    return cells if isinstance(shared, np.dtype) else pd.array(with_gaps, shared)


def _stack_series(*parts: Any) -> Any:
    """Two pandas columns as one. A category type is kept, with any further labels at its end."""
    pd = sys.modules["pandas"]
    kinds = [part.dtype for part in parts if isinstance(part.dtype, pd.CategoricalDtype)]
    if not kinds:
        return pd.concat([part for part in parts if len(part)], ignore_index=True)
    labels = pd.concat([part.astype(object) for part in parts], ignore_index=True)
    levels = kinds[0].categories
    if further := [label for label in labels.dropna().unique() if label not in levels]:
        levels = levels.append(pd.Index(further))
    return labels.astype(pd.CategoricalDtype(levels, kinds[0].ordered))
