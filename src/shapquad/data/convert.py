"""Wraps whatever the caller passes in the matching kind of `Table`."""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.data import cells
from shapquad.data.device import is_on_device, on_host
from shapquad.data.table import ArrayTable, FrameTable, SparseTable, Table
from shapquad.errors import listing
from shapquad.releases import require_supported


def as_table(data: Any) -> Table:
    """View the caller's data as a table. A one-dimensional input is a single row."""
    kind: type = type(data)
    return _converter(kind)(data)


def is_sparse(data: object) -> bool:
    """Whether `data` is a SciPy sparse matrix, without paying for SciPy's import."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(data)


def as_dense(matrix: Any) -> NDArray[Any]:
    """An array, from an array or a sparse matrix."""
    return matrix.toarray() if is_sparse(matrix) else matrix


@lru_cache(maxsize=64)
def _converter(kind: type) -> Callable[[Any], Table]:
    def is_from(module: str, *names: str) -> bool:
        library = sys.modules.get(module)  # nothing is of a class that was never imported
        return library is not None and any(issubclass(kind, getattr(library, n)) for n in names)

    if issubclass(kind, Table):
        return lambda table: table
    if is_from("numpy.ma", "MaskedArray"):
        return _from_masked
    if issubclass(kind, np.ndarray | np.void):
        return _from_array
    if is_from("scipy.sparse", "sparray", "spmatrix"):
        return _from_sparse
    if is_from("pandas", "DataFrame"):
        from shapquad.data.pandas import PandasTable

        require_supported("pandas")
        return lambda frame: _with_distinct_names(PandasTable(frame))
    if is_from("pandas", "Series"):
        return _from_series
    if is_from("polars", "DataFrame"):
        from shapquad.data.polars import PolarsTable

        require_supported("polars")
        return PolarsTable
    if is_from("polars", "LazyFrame"):
        return lambda lazy: as_table(lazy.collect())
    if is_from("pyarrow", "Table"):
        from shapquad.data.pyarrow import ArrowTable

        require_supported("pyarrow")
        return lambda table: _with_distinct_names(ArrowTable(table))
    if is_from("pyarrow", "RecordBatch"):
        return lambda batch: as_table(sys.modules["pyarrow"].Table.from_batches([batch]))
    if issubclass(kind, Mapping):
        return _from_mapping
    if issubclass(kind, list | tuple):
        return _from_list
    return _from_other


def _with_distinct_names(table: FrameTable) -> Table:
    names = table.names
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(
            f"The data has duplicate column names: {listing(repeated)}. Rename or drop the copies."
        )
    return table


def _from_array(data: Any, is_loose: bool = False) -> Table:
    array = np.asarray(data)
    if array.dtype.names is not None:
        return _from_columns({name: np.atleast_1d(array[name]) for name in array.dtype.names})
    if array.ndim == 1:
        array = array[None]
    elif array.ndim != 2:
        if type(data).__module__.startswith("shap.maskers"):
            raise TypeError(
                "A masker of shap's is not a table. Pass the background rows themselves, or use "
                "sq.TreeExplainer, which takes shap.maskers.Independent."
            )
        raise ValueError(
            f"Expected a table of rows or a single row, not {type(data).__name__} "
            f"with shape {array.shape}."
        )
    if not array.dtype.isnative:  # the model libraries ignore the byte order
        array = array.astype(array.dtype.newbyteorder("="))
    return ArrayTable(array, is_loose=is_loose)


def _from_masked(array: Any) -> Table:
    if array.dtype.names is not None:
        return _from_columns({name: _unmasked(array[name]) for name in array.dtype.names})
    return _from_array(_unmasked(array))


def _unmasked(array: Any) -> NDArray[Any]:
    """A plain array with missing values for masked ones. Integers stay integers, as objects."""
    if not np.ma.is_masked(array):
        return array.data
    if array.dtype.kind == "f":
        return array.filled(np.nan)
    return np.where(array.mask, np.array(None), _as_objects(np.asarray(array.data)))


def _as_objects(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "mM":  # astype would turn nanoseconds into plain integers
        return cells.objects(list(array.flat)).reshape(array.shape)
    return array.astype(object, copy=False)


def _from_sparse(matrix: Any) -> Table:
    from scipy.sparse import csr_array

    if matrix.ndim > 2 or matrix.dtype.kind not in cells.NUMBER_KINDS:
        raise ValueError(
            f"Expected a sparse table of real numbers, not one of {matrix.dtype} "
            f"with shape {matrix.shape}."
        )
    if hasattr(matrix, "check_format"):  # SciPy's compiled loops trust the indices
        copy.copy(matrix).check_format()
    rows = csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return SparseTable(rows)


def _from_series(series: Any) -> Table:
    """One row, whose index holds the column names unless it is pandas' default."""
    if series.index.equals(sys.modules["pandas"].RangeIndex(len(series))):
        return _from_array(series.to_numpy(), is_loose=True)
    row = series.to_frame().T
    table = as_table(row.infer_objects() if series.dtype == object else row)
    table.is_loose = True
    return table


def _from_mapping(mapping: Mapping[Hashable, Any]) -> Table:
    """Names to single values, which is one row, or names to columns."""
    values = list(mapping.values())
    if any(hasattr(value, "__len__") and not isinstance(value, str | bytes) for value in values):
        return _from_columns({name: _list_to_array(column) for name, column in mapping.items()})
    return _from_records([mapping], list(mapping))


def _from_records(rows: Sequence[Any], names: list[Hashable]) -> Table:
    """Each value keeps its type, as in a data frame: the label 7 beside 0.5 must not become 7.0."""
    values = [row[name] for row in rows for name in names]
    is_uniform = len(set(map(type, values))) == 1 and isinstance(values[0], int | float | np.number)
    array = np.array(values) if is_uniform else cells.objects(values)
    return ArrayTable(array.reshape(len(rows), len(names)), tuple(names))


def _from_columns(columns: Mapping[Any, NDArray[Any]]) -> Table:
    arrays = list(columns.values())
    for name, array in columns.items():
        if array.ndim != 1 or array.shape != arrays[0].shape:
            raise ValueError(
                f"Columns must be one-dimensional and equally long, but column {name!r} has "
                f"shape {array.shape} and the first has shape {arrays[0].shape}."
            )
    if len({array.dtype for array in arrays}) > 1:
        arrays = [_as_objects(array) for array in arrays]
    return ArrayTable(np.stack(arrays).T, tuple(columns))


def _from_list(rows: Sequence[Any]) -> Table:
    if not rows:
        return ArrayTable(np.empty((0, 0)))
    if not any(hasattr(kind, "keys") for kind in set(map(type, rows))):
        array = _list_to_array(rows)
        if array.dtype.kind == "i":  # NumPy turns True into 1 if there are integers beside it
            given = np.array(rows, object)
            array = given if {bool, np.bool_} & set(map(type, given.flat)) else array
        return _from_array(array, is_loose=True)
    # Dictionaries or pandas Series, each of which may have its own order.
    keys = [list(row.keys()) if hasattr(row, "keys") else [] for row in rows]
    names = keys[0]
    for position, own in enumerate(keys):
        if not own or (own != names and Counter(own) != Counter(names)):
            raise ValueError(f"Row {position} does not have the same column names as the others.")
    return _from_records(rows, names)


def _list_to_array(values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            "The rows differ in length, or hold lists. Each needs one value for each column."
        ) from error
    # NumPy turns the numbers beside text into text.
    return np.array(values, object) if array.dtype.kind in "US" else array


def _from_other(data: Any) -> Table:
    """Other libraries' data frames go through Arrow, and the rest through NumPy."""
    if is_on_device(data):
        return _from_array(on_host(data))
    if type(data).__module__.partition(".")[0] in ("xgboost", "lightgbm", "catboost"):
        raise TypeError(
            f"Cannot read rows from this {type(data).__name__} here. Pass the data frame or "
            f"array that it was made from."
        )
    import narwhals.stable.v2 as nw

    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(
            f"This {type(data).__name__} is a lazy frame, which may not fit in memory. Collect it "
            f"first, or use shapquad.distributed for Dask and Spark."
        )
    if not isinstance(frame, nw.DataFrame):
        return _from_array(data)
    return as_table(frame.to_native() if frame is data else frame.to_arrow())
