"""An array with a first axis of rows as Parquet columns, and back.

An entry of the record gives the `shape` of one row, whose numbers are counted in C order, and one
of three layouts: `columns`, one for each number; `list`, one column of all of a row's numbers; or
`list` and `positions`, for those of a sparse row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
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


class StoredColumns:
    """An open Parquet file's columns, which are read only when they are asked for."""

    def __init__(self, file: Any) -> None:
        self._file, self._names = file, frozenset(file.schema_arrow.names)
        self.n_rows, self.unread = file.metadata.num_rows, set(self._names)

    def whole(self, name: str) -> Any:
        return self._file.read(self._asked([name]), use_threads=False).column(name)

    def in_groups(self, names: list[str]) -> Iterator[tuple[slice, list[Any]]]:
        """Each row group's rows, and its part of these columns."""
        names, first = self._asked(names), 0
        for group in range(self._file.num_row_groups if names else 0):
            table = self._file.read_row_group(group, names)
            yield slice(first, first + len(table)), list(map(table.column, names))
            first += len(table)
        if names and first != self.n_rows:
            raise ValueError(f"its row groups hold {first:,} of its {self.n_rows:,} rows")

    def _asked(self, names: list[str]) -> list[str]:
        if missing := [name for name in names if name not in self._names]:
            raise KeyError(missing[0])
        self.unread.difference_update(names)
        return names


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


def read_array(entry: Entry, stored: StoredColumns) -> Any:
    """The reverse of `write_array`."""
    shape, dtype, n_rows = tuple(entry["shape"]), np.dtype(entry["type"]), stored.n_rows
    width = math.prod(shape)

    def numbers(column: Any) -> Any:
        if column.null_count or column.type != pa.from_numpy_dtype(dtype):
            raise ValueError(f"a column of {dtype} holds gaps or another type")
        return column.to_numpy()

    if "columns" in entry:
        if len(entry["columns"]) != width:
            raise ValueError(f"it lists {len(entry['columns'])} columns for the shape {shape}")
        flat = np.empty((width, n_rows), dtype)
        for rows, columns in stored.in_groups(entry["columns"]):
            for line, column in zip(flat, columns, strict=True):
                line[rows] = numbers(column)
        return flat.T.reshape(n_rows, *shape)
    if "positions" not in entry:
        array = np.empty((n_rows, *shape), dtype)
        for rows, (lists,) in stored.in_groups([entry["list"]]):
            array[rows] = numbers(pc.list_flatten(lists)).reshape(array[rows].shape)
        return array
    from scipy.sparse import csr_array

    lists = stored.whole(entry["list"])
    cells = np.array(numbers(pc.list_flatten(lists)))
    positions = np.array(pc.list_flatten(stored.whole(entry["positions"])).to_numpy())
    starts = np.append(0, np.cumsum(pc.list_value_length(lists).to_numpy()))
    folded = csr_array((cells, positions, starts), (n_rows, width))
    folded.check_format()  # SciPy's compiled loops trust the positions
    return unfolded(folded, shape)
