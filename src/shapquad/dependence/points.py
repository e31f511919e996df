"""Tables of points, in the background's own container and column types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.data import ArrayTable, FrameTable, SparseTable, Table
from shapquad.data.cells import is_missing


def table_of_points(background: Table, cells: Mapping[int, NDArray[Any]]) -> Table:
    """Copies of the background's first row, with these equally long arrays in some columns.

    Numbers come as a number array with NaN for a gap, and labels as objects with None.
    """
    first = background.rows(np.zeros(len(next(iter(cells.values()))), np.intp))
    if isinstance(first, FrameTable):
        table: Table = type(first)(_frame_with(first, cells), first.is_loose)
        for column, own in cells.items():
            _require_gaps_kept(table, column, own)
        return table
    if isinstance(first, SparseTable):
        return SparseTable(_sparse_with(first.native, cells))
    kinds = [_narrowed(own, first.native.dtype).dtype for own in cells.values()]
    array = first.native.astype(np.result_type(first.native, *kinds))
    for column, own in cells.items():
        array[:, column] = [np.nan if c is None else c for c in own] if own.dtype == object else own
    return ArrayTable(array, first.names, first.is_loose)


def _narrowed(cells: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Numbers in the column's own type, if that changes none of them."""
    if dtype.kind not in "biuf" or cells.dtype in (dtype, object):
        return cells
    with np.errstate(invalid="ignore", over="ignore"):
        cast = cells.astype(dtype)
    return cast if np.array_equal(cast, cells, equal_nan=True) else cells


def _frame_with(table: FrameTable, cells: Mapping[int, NDArray[Any]]) -> Any:
    library, frame = table.frame.implementation, table.native
    module = library.to_native_namespace()
    if library.is_pandas():
        frame = frame.reset_index(drop=True)
    for column, own in cells.items():
        is_labelled, name = own.dtype == object, table.names[column]
        own = own if is_labelled else _narrowed(own, table.column(column).dtype)
        if library.is_polars():
            kind = frame.dtypes[column] if is_labelled else None
            series = module.Series(name, own.tolist() if kind else own, kind, nan_to_null=True)
            frame = frame.with_columns(series)
        elif library.is_pyarrow():
            kind = frame.schema.types[column] if is_labelled else None
            array = module.array(own.tolist() if is_labelled else own, kind, from_pandas=True)
            frame = frame.set_column(column, name, array)
        elif is_labelled:
            labels = [np.nan if label is None else label for label in own]
            frame.isetitem(column, module.Series(labels, dtype=frame.dtypes.iloc[column]))
        else:
            frame.isetitem(column, own)
    return frame


def _require_gaps_kept(table: Table, column: int, cells: NDArray[Any]) -> None:
    """pandas makes a gap into True in a column of truth values."""
    if cells.dtype == object and (table.labels(column)[0] < 0).sum() != sum(map(is_missing, cells)):
        raise ValueError(
            f"The type of the background's {table.describe_column(column)} cannot hold all of the "
            f"grid's points. Leave out those that are missing or of another type."
        )


def _sparse_with(rows: Any, cells: Mapping[int, NDArray[Any]]) -> Any:
    """A point's 0 is not stored, as in most sparse matrices."""
    from scipy.sparse import coo_array, csr_array

    columns = np.array(list(cells))
    own = coo_array(_narrowed(np.column_stack(list(cells.values())).astype(float), rows.dtype))
    others = rows.tocoo()
    kept = ~np.isin(others.col, columns)
    places = np.append(own.row, others.row[kept]), np.append(columns[own.col], others.col[kept])
    return csr_array((np.append(own.data, others.data[kept]), places), rows.shape)
