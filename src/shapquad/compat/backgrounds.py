"""What shap.TreeExplainer takes as a background besides tables: maskers and summaries."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import ArrayTable, Table, as_table
from shapquad.models.reading import Reading
from shapquad.readers.containers import library_of, read_rows


def read_background(data: Any, reading: Reading) -> tuple[Table | None, Floats | None]:
    """The rows of a table, masker or `shap.kmeans` summary, and their weights."""
    if data is None:
        return None, None
    if library_of(data) != "shap":
        return read_rows(data, reading)[0], None
    kind = type(data).__name__
    if kind == "DenseData":
        return as_table(data.data), np.asarray(data.weights, np.float64)
    if kind != "Independent":
        raise TypeError(f"data must be a table or a shap.maskers.Independent, not a {kind}.")
    if data.output_dataframe:
        return ArrayTable(data.data, tuple(data.feature_names)), None
    return as_table(data.data), None
