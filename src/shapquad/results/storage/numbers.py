"""An array with a first axis of rows as Parquet columns, and back.

An entry of the record gives the `shape` of one row, whose numbers are counted in C order, and one
of three layouts: `columns`, one for each number; `list`, one column of all of a row's numbers; or
`list` and `positions`, for those of a sparse row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapquad.data import is_sparse
from shapquad.results.value_arrays import folded_rows, unfolded

Entry: TypeAlias = dict[str, Any]
# Adds a column to the file, under this name or a similar one that is free, which it returns.
AddColumn: TypeAlias = Callable[[str, Any], str]

# Databases take about this many columns, and each one adds to the footer of every row group.
_MOST_COLUMNS = 1_000


def write_array(array: Any, name: str, titles: Iterable[str], add: AddColumn) -> Entry:
    """Add the array's columns under `titles` or, if it is wide or sparse, under `name`."""
    n_rows, *shape = array.shape
    entry, width = {"shape": shape, "type": array.dtype.name}, math.prod(shape)
    if is_sparse(array):
        rows = folded_rows(array)
        return entry | {
            "list": add(name, _lists(rows.indptr, rows.data)),
            "positions": add(f"{name}_positions", _lists(rows.indptr, rows.indices)),
        }
    if width > _MOST_COLUMNS:
        return entry | {"list": add(name, _lists(np.arange(n_rows + 1) * width, array.ravel()))}
    columns = zip(titles, array.reshape(n_rows, width).T, strict=True)
    return entry | {"columns": [add(title, column) for title, column in columns]}


def _lists(starts: Any, cells: Any) -> Any:
    return pa.LargeListArray.from_arrays(starts.astype(np.int64), cells)


def read_array(entry: Entry, read: Callable[[str], Any], n_rows: int) -> Any:
    """The reverse of `write_array`. `read` gives a column by its name."""
    shape, dtype = tuple(entry["shape"]), np.dtype(entry["type"])
    width = math.prod(shape)

    def numbers(column: Any, kind: Any = dtype) -> Any:
        if column.null_count or column.type != pa.from_numpy_dtype(kind):
            raise ValueError(f"a column of {kind} holds gaps or another type")
        return column.to_numpy()

    if "columns" in entry:
        if len(entry["columns"]) != width:
            raise ValueError(f"it lists {len(entry['columns'])} columns for the shape {shape}")
        flat = np.empty((width, n_rows), dtype)
        for line, name in zip(flat, entry["columns"], strict=True):
            line[:] = numbers(read(name))
        return flat.T.reshape(n_rows, *shape)
    lists = read(entry["list"])
    cells, lengths = np.array(numbers(pc.list_flatten(lists))), pc.list_value_length(lists)
    if "positions" not in entry:
        return cells.reshape(n_rows, *shape)
    from scipy.sparse import csr_array

    positions = np.array(pc.list_flatten(read(entry["positions"])).to_numpy())
    starts = np.append(0, np.cumsum(lengths.to_numpy()))
    rows = csr_array((cells, positions, starts), (n_rows, width))
    rows.check_format()  # SciPy's compiled loops trust the positions
    return unfolded(rows, shape)
