"""Tables out of XGBoost's and CatBoost's containers of rows, and into those that models take."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import ArrayTable, FrameTable, SparseTable, Table, as_table
from shapquad.data.cells import are_numbers
from shapquad.data.convert import as_dense
from shapquad.models.encoders import describe
from shapquad.models.reading import Reading
from shapquad.readers.ancestry import BOOSTERS, library_of


def read_rows(X: Any, reading: Reading) -> tuple[Table, Floats | None]:
    """The rows of a table, `xgboost.DMatrix` or `catboost.Pool`, and their offsets."""
    library = library_of(X)
    if library not in BOOSTERS:
        return as_table(X), None
    # Only the container's own library agrees with it about which entries are missing.
    if describe(reading.inputs.encode).container_library != library:
        raise TypeError(
            f"Cannot read a {type(X).__name__} for this model. Pass the table it was made from."
        )
    table, offset = _from_dmatrix(X) if library == "xgboost" else _from_pool(X, reading)
    return table, np.reshape(offset, (table.n_rows, -1)) if np.size(offset) else None


def _from_dmatrix(matrix: Any) -> tuple[Table, Any]:
    stored = as_table(matrix.get_data())  # missing values are the entries that it leaves out
    assert isinstance(stored, SparseTable)
    names, kinds = matrix.feature_names, matrix.feature_types or ()
    if names is None:
        return stored, matrix.get_base_margin()
    numbers = stored.numbers(np.arange(stored.n_columns), np.float32, absent=np.nan)
    has_labels = "c" in kinds and hasattr(matrix, "get_categories")  # older releases keep none
    levels = matrix.get_categories(export_to_arrow=True) if has_labels else None
    if levels is None or levels.empty():
        return ArrayTable(numbers, tuple(names)), matrix.get_base_margin()
    import pandas as pd

    # The matrix has codes of its own, which the model matches to its codes by their labels.
    frame = pd.DataFrame(numbers, columns=names)
    for name, labels in levels.to_arrow():
        if labels is not None:
            codes = frame[name].fillna(-1).astype(np.int64)
            frame[name] = pd.Categorical.from_codes(codes, labels.to_pylist())
    return as_table(frame), matrix.get_base_margin()


def _from_pool(pool: Any, reading: Reading) -> tuple[Table, Any]:
    if pool.is_quantized():
        raise TypeError(
            "A quantized Pool no longer holds its values. Pass the table that it was made from."
        )
    given = tuple(pool.get_feature_names())
    names = given if all(given) and given != tuple(map(str, range(len(given)))) else None
    encoder: Any = reading.inputs.encode
    if (
        pool.get_cat_feature_indices()
        or pool.get_text_feature_indices()
        or pool.get_embedding_feature_indices()
    ):
        return encoder.routed(pool, names), pool.get_baseline()
    return ArrayTable(pool.get_features(), names), pool.get_baseline()


def as_input(table: Table, names: tuple[str, ...] | None) -> Any:
    """The table as an estimator that was fitted on `names` takes it, with column types kept.

    That is a data frame with exactly these names or, without names, an array or a sparse matrix.
    """
    if names is None:
        if isinstance(table, SparseTable):
            return _with_short_indices(table.native)
        if table.names is None:
            return table.native
        array = table.frame.to_numpy() if isinstance(table, FrameTable) else table.native
        if array.dtype != object:
            return array
        is_numeric = (
            all(table.has_number_types()) if isinstance(table, FrameTable) else are_numbers(array)
        )
        return as_numbers(table) if is_numeric else array
    if isinstance(table, FrameTable):
        renaming = {old: new for old, new in zip(table.names, names, strict=True) if old != new}
        return table.frame.rename(renaming).to_native() if renaming else table.native  # type: ignore[arg-type]
    array = as_dense(table.native)
    # The model was fitted on a frame, so a frame library is there, and most likely loaded.
    if "pandas" in sys.modules or find_spec("pandas"):
        return import_module("pandas").DataFrame(array, columns=list(names)).infer_objects()
    import narwhals.stable.v2 as nw

    columns = {name: array[:, position].tolist() for position, name in enumerate(names)}
    return nw.from_dict(columns, backend="polars").to_native()


def as_numbers(table: Table) -> Any:
    """A table of numbers as a float64 array or a sparse matrix, whatever holds it."""
    if isinstance(table, SparseTable):
        return _with_short_indices(table.native.astype(np.float64))
    return as_dense_numbers(table)


def as_dense_numbers(table: Table) -> Floats:
    """A table of numbers as a float64 array, for a model that refuses sparse matrices."""
    return table.numbers(np.arange(table.n_columns), np.float64)


def _with_short_indices(matrix: Any) -> Any:
    """scikit-learn's trees and support vector machines refuse 64-bit indices."""
    indices, starts = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return type(matrix)((matrix.data, indices, starts), shape=matrix.shape)
