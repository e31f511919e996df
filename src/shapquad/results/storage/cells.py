"""A result's data and row index as Parquet columns, and back with their types.

Parquet forgets unused categories and their order, and has no column of mixed types. So each
column's entry in the record says what it takes to restore it.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Hashable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapquad.data import FrameTable, as_table, is_sparse
from shapquad.data.cells import is_missing, objects
from shapquad.data.pyarrow import computable_type
from shapquad.results.feature_data import has_order
from shapquad.results.storage.labels import from_json, to_json
from shapquad.results.storage.numbers import (
    AddColumn,
    Entry,
    StoredColumns,
    read_array,
    write_array,
)
from shapquad.results.storage.record import UnreadableError

_ENDING = "_data"
_ARROW_TYPES = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_ARROW_TIME_UNITS = ("[s]", "[ms]", "[us]", "[ns]")
_UNCHANGED_TYPES = (*_ARROW_TYPES.values(), pa.float32(), pa.string())


def write_data(data: Any, titles: Sequence[Hashable], add: AddColumn) -> Entry:
    """Add the data's columns. `titles` stand in for the names that an array lacks."""
    table = as_table(data)
    names = [f"{name}{_ENDING}" for name in table.names or titles]
    if not isinstance(table, FrameTable):
        if is_sparse(data) or data.dtype.kind in "biuf":
            return {"library": "numpy", "array": write_array(data, "data", names, add)}
        entry, parts = {"library": "numpy", "type": data.dtype.str}, map(_of_numpy, data.T)
    elif (library := table.frame.implementation).is_pandas():
        entry = {"library": "pandas", "axis_names": to_json(list(data.columns.names))}
        entry["names_are_objects"] = to_json(data.columns.dtype == object)
        parts = (_of_pandas(column) for _, column in data.items())  # type: ignore[assignment]
    else:
        entry = {"library": "polars" if library.is_polars() else "pyarrow"}
        parts = (_of_frame(table, at) for at in range(table.n_columns))  # type: ignore[assignment]
    columns = [
        own | {"column": add(n, cells)} for n, (cells, own) in zip(names, parts, strict=True)
    ]
    return entry | {"names": to_json(list(table.names or ())), "columns": columns}


def read_data(entry: Entry, columns: StoredColumns, row_index: Any) -> Any:
    """The reverse of `write_data`."""
    if "array" in entry:
        return read_array(entry["array"], columns)
    names, library = from_json(entry["names"]), entry["library"]
    stored = ((columns.whole(own["column"]), own) for own in entry["columns"])
    if library == "numpy":
        array = np.empty((columns.n_rows, len(entry["columns"])), entry["type"])
        for line, column in zip(array.T, stored, strict=True):
            line[:] = _to_numpy(*column)
        return array
    if library == "pandas":
        pandas = _library("pandas")
        series = {at: _to_pandas(*column) for at, column in enumerate(stored)}
        frame = pandas.DataFrame(series, copy=False)
        frame.columns = pandas.Index(names).set_names(from_json(entry["axis_names"]))
        if entry.get("names_are_objects"):  # pandas 3 would infer a type of text
            frame.columns = frame.columns.astype(object)
        return frame if row_index is None else frame.set_axis(row_index)
    if library == "polars":
        return _library("polars").DataFrame(
            {name: _to_polars(*column) for name, column in zip(names, stored, strict=True)}
        )
    table = pa.table([_to_arrow(*column) for column in stored], names)
    if library == "pyarrow" or not find_spec("pandas"):
        return table
    frame = table.to_pandas()  # the command line's, which belongs to no library
    return frame if row_index is None else frame.set_axis(row_index)


def write_row_index(index: Any, add: AddColumn) -> Entry:
    """Add a column for each level of a pandas index, unless it is a range."""
    entry = {"names": to_json(list(index.names))}
    if isinstance(index, _library("pandas").RangeIndex):
        return entry | {"range": [index.start, index.stop, index.step]}
    columns = []
    for level, name in enumerate(index.names):
        cells, own = _of_pandas(index.get_level_values(level))
        columns.append(own | {"column": add("row_index" if name is None else str(name), cells)})
    return entry | {"columns": columns}


def read_row_index(entry: Entry, columns: StoredColumns) -> Any:
    """The reverse of `write_row_index`. None without pandas, which alone has such labels."""
    if not find_spec("pandas"):
        return None
    pandas, names = _library("pandas"), from_json(entry["names"])
    if "range" in entry:
        return pandas.RangeIndex(*entry["range"], name=names[0])
    series = [_to_pandas(columns.whole(own["column"]), own) for own in entry["columns"]]
    levels = [pandas.Index(own, dtype=own.dtype, tupleize_cols=False) for own in series]
    if len(levels) == 1:
        return levels[0].rename(names[0])
    return pandas.MultiIndex.from_arrays(levels, names=names)


def _library(name: str) -> Any:
    if not find_spec(name):
        raise UnreadableError(f"holds a {name} data frame. To load it: pip install {name}")
    return import_module(name)


def _of_numpy(cells: Any) -> tuple[Any, Entry]:
    if cells.dtype.kind in "biuf" or cells.dtype.name.endswith(_ARROW_TIME_UNITS):
        return _of_arrow(pa.array(cells))
    return _of_objects(list(cells) if cells.dtype.kind in "mM" else cells.tolist())


def _of_objects(cells: list[Any]) -> tuple[Any, Entry]:
    """Objects of one plain type, with one kind of gap, keep it. Otherwise each is JSON text."""
    is_gap = np.fromiter(map(is_missing, cells), bool, len(cells))
    gaps = {type(cells[row]): cells[row] for row in np.flatnonzero(is_gap).tolist()}
    present = objects(cells)[~is_gap]
    kinds = set(map(type, present)) or {str}
    if len(gaps) < 2 and len(kinds) == 1 and (kind := _ARROW_TYPES.get(kinds.pop())):
        try:
            column = pa.array(objects(cells), kind, mask=is_gap)
            return column, {"cells": "objects", "gap": to_json(next(iter(gaps.values()), None))}
        except (OverflowError, UnicodeError):
            pass
    texts = [json.dumps(to_json(cell)) for cell in cells]
    return pa.array(texts, pa.large_string()), {"cells": "json"}


def _of_arrow(column: Any) -> tuple[Any, Entry]:
    """Parquet changes some types, such as the unit of times, so the entry holds the real one."""
    if column.type in _UNCHANGED_TYPES or pa.types.is_integer(column.type):
        return column, {"cells": "arrow"}
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    schema = base64.b64encode(pa.schema([("", column.type)]).serialize()).decode()
    return column.cast(computable_type(column.type)), {"cells": "arrow", "schema": schema}


def _of_categories(codes: Any, levels: list[Any], is_ordered: bool) -> tuple[Any, Entry]:
    """The column holds the labels themselves. A code of -1 is a gap."""
    entry = {"cells": "categories", "levels": to_json(levels), "ordered": bool(is_ordered)}
    return _stored_levels(entry).take(pa.array(codes, mask=codes < 0)), entry


def _stored_levels(entry: Entry) -> Any:
    return _of_objects(from_json(entry["levels"]))[0]


def _of_pandas(column: Any) -> tuple[Any, Entry]:
    pandas, dtype = _library("pandas"), column.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        levels = dtype.categories
        cells, entry = _of_categories(column.array.codes, levels.tolist(), dtype.ordered)
        return cells, entry | {"type": str(levels.dtype)}
    if isinstance(dtype, pandas.ArrowDtype):
        table: Any = as_table(pa.table([column.array.__arrow_array__()], ["cells"]))
        cells, entry = _of_frame(table, 0)
        return cells, entry | {"type": "arrow"}
    if isinstance(dtype, pandas.SparseDtype):
        cells, entry = _of_pandas(pandas.Series(np.asarray(column), dtype=dtype.subtype))
        return cells, entry | {"sparse_fill": to_json(dtype.fill_value)}
    if isinstance(dtype, np.dtype):
        cells, entry = _of_numpy(column.to_numpy())
    elif dtype.kind in "biufM" or isinstance(dtype, pandas.StringDtype):
        cells, entry = _of_arrow(pa.array(column.array))
    else:
        cells, entry = _of_objects(column.tolist())
    return cells, entry | {"type": str(dtype)}


def _of_frame(table: FrameTable, at: int) -> tuple[Any, Entry]:
    """A column of a polars frame or a PyArrow table."""
    column = table.frame[:, at]
    if table.is_categorical(at):
        codes, labels = table.labels(at)
        levels = [own for own in dict.fromkeys(table.levels(at) or ()) if not is_missing(own)]
        places = {level: place for place, level in enumerate(levels)}
        codes = np.array([*map(places.__getitem__, labels), -1])[codes]
        cells, entry = _of_categories(codes, levels, has_order(table, at))
        return cells, entry | {"schema": _of_arrow(column.to_arrow()[:0])[1]["schema"]}
    if str(column.dtype) in ("Object", "Int128", "UInt128"):  # of polars, and not of Arrow
        cells, entry = _of_objects(column.to_list())
        return cells, entry | {"type": str(column.dtype)}
    return _of_arrow(column.to_arrow())


def _arrow_type(entry: Entry) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(entry["schema"]))).types[0]


def _codes(column: Any, entry: Entry) -> Any:
    levels = _stored_levels(entry)
    codes = pc.index_in(column.cast(levels.type), levels).combine_chunks()
    if codes.null_count != column.null_count:
        raise ValueError(f"the column {entry['column']!r} holds a label that is no category")
    return codes


def _to_arrow(column: Any, entry: Entry) -> Any:
    if "schema" not in entry:
        return column
    kind = _arrow_type(entry)
    if entry["cells"] != "categories":
        return column.cast(kind)
    levels = pa.array(from_json(entry["levels"]), computable_type(kind.value_type))
    codes = _codes(column, entry)
    # Batches with few labels each may have more together than their type of code can count.
    if len(levels) <= np.iinfo(kind.index_type.to_pandas_dtype()).max:
        codes = codes.cast(kind.index_type)
    return pa.DictionaryArray.from_arrays(codes, levels, ordered=entry["ordered"])


def _to_numpy(column: Any, entry: Entry) -> Any:
    if entry["cells"] == "arrow":
        return np.array(_to_arrow(column, entry).to_numpy())
    if entry["cells"] == "json":
        return objects([from_json(json.loads(text)) for text in column.to_pylist()])
    gap = from_json(entry["gap"])
    return objects([gap if cell is None else cell for cell in column.to_pylist()])


def _to_pandas(column: Any, entry: Entry) -> Any:
    pandas = _library("pandas")
    if "type" not in entry:
        return _to_arrow(column, entry).to_pandas()
    if entry["type"] == "arrow":
        return pandas.Series(pandas.arrays.ArrowExtensionArray(_to_arrow(column, entry)))
    # Before pandas 3, "str" is NumPy's text of a fixed length.
    dtype = pandas.api.types.pandas_dtype(entry["type"])
    dtype = np.dtype(object) if dtype.kind == "U" else dtype
    if entry["cells"] == "categories":
        levels = pandas.Index(objects(from_json(entry["levels"])), dtype=dtype, tupleize_cols=False)
        codes = _codes(column, entry).fill_null(-1).to_numpy()
        return pandas.Series(pandas.Categorical.from_codes(codes, levels, entry["ordered"]))
    if entry["cells"] == "arrow" and hasattr(dtype, "__from_arrow__"):
        return pandas.Series(dtype.__from_arrow__(_to_arrow(column, entry)))
    series = pandas.Series(_to_numpy(column, entry), dtype=dtype)
    if "sparse_fill" in entry:
        return series.astype(pandas.SparseDtype(dtype, from_json(entry["sparse_fill"])))
    return series


def _to_polars(column: Any, entry: Entry) -> Any:
    polars = _library("polars")
    if entry["cells"] == "categories":
        kind = polars.Enum(entry["levels"]) if entry["ordered"] else polars.Categorical
        return polars.Series(column).cast(kind)
    if entry["cells"] == "arrow":
        return polars.Series(_to_arrow(column, entry))
    kind = polars.Object if entry["type"] == "Object" else getattr(polars, entry["type"])
    return polars.Series(_to_numpy(column, entry).tolist(), dtype=kind)
