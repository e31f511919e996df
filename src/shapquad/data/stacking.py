"""Puts two tables one below the other, in one container and in types that suit both."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.data import FrameTable, SparseTable, Table, as_table, is_sparse
from shapquad.data.cells import is_missing
from shapquad.data.table import needs_cells


def in_container_of(like: Table, table: Table) -> Table:
    """The table as a frame or sparse matrix `like` this one, in types that suit both."""
    return as_table(stack(like, table)).rows(slice(like.n_rows, None))


def stack(rows: Table, background: Table) -> Any:
    """One container: the rows' if they are sparse or a frame, else the background's."""
    tables = rows, background
    if not (rows.has_cells and background.has_cells):
        raise needs_cells()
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
    try:
        return _stack_frames(rows, background, like)
    except Exception as error:  # polars' and PyArrow's errors have no other ancestor
        if type(rows) is type(background) or isinstance(error, MemoryError):
            raise
        raise ValueError(
            f"The rows and the background are different kinds of table, and "
            f"{_column_at_fault(rows, background, like)} has types in them that cannot be joined, "
            f"as pandas' intervals and text cannot. Pass both as the same kind of data frame, "
            f"with the types of training."
        ) from error


def _column_at_fault(rows: Table, background: Table, like: FrameTable) -> str:
    """How messages refer to the first column that cannot be stacked on its own."""
    for column in range(like.n_columns):
        parts: list[Any] = [table.select(np.array([column])) for table in (rows, background, like)]
        try:
            _stack_frames(*parts)
        except Exception:
            return like.describe_column(column)
    return "a column"


def _stack_frames(rows: Table, background: Table, like: FrameTable) -> Any:
    library, tables = like.frame.implementation, (rows, background)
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
        named = {str(j): _with_gaps_of(like, j, own) for j, own in enumerate(cells)}
        table = as_table(module.table(named) if library.is_pyarrow() else module.DataFrame(named))
    if library.is_pandas():
        return table.native
    assert isinstance(table, FrameTable)
    return table.frame.rename(
        dict(zip(table.frame.columns, like.frame.columns, strict=True))
    ).to_native()


def _with_gaps_of(like: FrameTable, column: int, cells: Any) -> Any:
    """A column of objects, with its gaps in a form that this column of `like` can be joined to."""
    if cells.dtype != object:
        return cells
    if not like.frame.implementation.is_pandas():  # the others take no NaN among texts
        return [None if is_missing(cell) else cell for cell in cells]
    kind, pd = like.native.dtypes.iloc[column], sys.modules["pandas"]
    if kind.kind in "biuf" and getattr(kind, "na_value", None) is pd.NA and pd.isna(cells).any():
        return pd.array(cells.tolist(), kind if pd.isna(cells).all() else None)
    return cells.tolist()


def _as_whole(cells: NDArray[Any], kind: Any, like: FrameTable, column: int) -> Any:
    """Floats as the integers or truth values of this column of `like`, if they can be.

    Integers get 64 bits, since arithmetic that suits floats could overflow a narrower type.
    """
    import narwhals.stable.v2 as nw

    if cells.dtype.kind != "f" or not (kind.is_integer() or kind == nw.Boolean):
        return cells
    is_nan = np.isnan(cells)
    wide = bool if kind == nw.Boolean else np.uint64 if kind == nw.UInt64 else np.int64
    with np.errstate(invalid="ignore"):
        whole = cells.astype(wide)
    if not ((whole == cells) | is_nan).all():
        return cells
    if not is_nan.any():
        return whole
    with_none = np.where(is_nan, np.array(None), whole)
    if not like.frame.implementation.is_pandas():
        return with_none
    pd = sys.modules["pandas"]
    shared = pd.concat([pd.Series(whole), like.native.iloc[:1, column]]).dtype
    # A NumPy type has no missing value, so pandas too would hold such a column as floats.
    return cells if isinstance(shared, np.dtype) else pd.array(with_none, shared)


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
