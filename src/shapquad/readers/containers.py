"""Rows in the boosters' own containers, which also hold offsets and mark missing values."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import ArrayTable, SparseTable, Table, as_table
from shapquad.models.encoders import describe
from shapquad.models.reading import Reading

_BOOSTERS = ("xgboost", "lightgbm", "catboost")


def library_of(thing: object) -> str | None:
    """The library that an object's class comes from, or derives from, if it is one we know."""
    packages = (ancestor.__module__.partition(".")[0] for ancestor in type(thing).__mro__)
    return next(
        (package for package in packages if package in (*_BOOSTERS, "sklearn", "shap")), None
    )


def read_rows(X: Any, reading: Reading) -> tuple[Table, Floats | None]:
    """The rows of a table, `xgboost.DMatrix` or `catboost.Pool`, and their offsets."""
    library = library_of(X)
    if library not in _BOOSTERS:
        return as_table(X), None
    # Only the container's own library agrees with it about which entries are missing.
    if describe(reading.inputs.encode).container_library != library:
        raise TypeError(
            f"Cannot read a {type(X).__name__} for this model. Pass the table it was made from."
        )
    table, offset = _from_dmatrix(X) if library == "xgboost" else _from_pool(X)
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


def _from_pool(pool: Any) -> tuple[Table, Any]:
    others = pool.get_cat_feature_indices, pool.get_text_feature_indices
    if pool.is_quantized() or any(len(indices()) for indices in others):
        raise TypeError(
            "A Pool that is quantized, or has categories or text, no longer holds their values. "
            "Pass the table that it was made from."
        )
    names = tuple(pool.get_feature_names())
    has_names = all(names) and names != tuple(map(str, range(len(names))))
    return ArrayTable(pool.get_features(), names if has_names else None), pool.get_baseline()
