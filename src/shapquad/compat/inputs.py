"""What shap.TreeExplainer takes besides tables: maskers, and the boosters' own containers."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.tables import ArrayTable, SparseTable, Table, as_table


def library_of(thing: object) -> str | None:
    """The library that an object's class comes from, or derives from, if it is one we know."""
    packages = (ancestor.__module__.partition(".")[0] for ancestor in type(thing).__mro__)
    known = ("xgboost", "lightgbm", "catboost", "sklearn", "shap")
    return next((package for package in packages if package in known), None)


def read_background(data: Any, library: str | None) -> tuple[Table | None, Floats | None]:
    """The rows of a table, masker or `shap.kmeans` summary, and their weights."""
    if data is None:
        return None, None
    if library_of(data) != "shap":
        return read_rows(data, library)[0], None
    kind = type(data).__name__
    if kind == "DenseData":
        return as_table(data.data), np.asarray(data.weights, np.float64)
    if kind != "Independent":
        raise TypeError(f"data must be a table or a shap.maskers.Independent, not a {kind}.")
    if data.output_dataframe:
        return ArrayTable(data.data, tuple(data.feature_names)), None
    return as_table(data.data), None


def read_rows(X: Any, library: str | None) -> tuple[Table, Floats | None]:
    """The rows of a table, `xgboost.DMatrix` or `catboost.Pool`, and their offsets."""
    source = library_of(X)
    if source not in ("xgboost", "lightgbm", "catboost"):
        return as_table(X), None
    if source != library or source == "lightgbm":
        raise TypeError(
            f"Cannot read a {type(X).__name__} for this model. Pass the table it was made from."
        )
    table, offset = _from_dmatrix(X) if source == "xgboost" else _from_pool(X)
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
