"""Hand results to shap, whose plots accept only its own Explanation class."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import as_table
from shapquad.results.feature_data import is_numeric_matrix, own_columns, read_column
from shapquad.results.result import Result


def shap_explanation(
    result: Result, values: Floats, errors: Floats | None = None, *further_groups: str
) -> Any:
    """A shap.Explanation of dense values, for the result's features and any further groups.

    shap computes with `data` and prints `display_data`, so categories go into the first as codes
    and into the second as text.
    """
    import shap

    data, texts = _data_and_texts(result, len(further_groups))
    display_data = None
    if texts:
        display_data = data.astype(object)
        for feature, text in texts.items():
            display_data[:, feature] = text
    outputs = result.output_axis
    return shap.Explanation(
        values,
        base_values=result.base_values.copy(),
        data=data,
        display_data=display_data,
        feature_names=[str(name) for name in (*result.feature_names, *further_groups)],
        output_names=None if outputs is None else [str(name) for name in outputs],
        error_std=errors,
    )


def _data_and_texts(result: Result, n_further: int) -> tuple[Floats, dict[int, Any]]:
    """A number for each row and feature, and the text to show for features that are no numbers."""
    columns = np.pad(own_columns(result), (0, n_further), constant_values=-1)
    data = np.zeros((len(result), len(columns)))
    texts: dict[int, Any] = dict.fromkeys(np.flatnonzero(columns < 0).tolist(), "group")
    features = np.flatnonzero(columns >= 0)
    if not len(features):
        return data, texts
    table = as_table(result.data)
    if is_numeric_matrix(table):
        data[:, features] = table.numbers(columns[features], np.float64)
        return data, texts
    for feature in features.tolist():
        column = read_column(table, columns[feature])
        if column.labels is None:
            data[:, feature] = column.numbers
        else:
            data[:, feature] = np.nan_to_num(column.numbers, nan=len(column.labels))
            texts[feature] = column.texts()
    return data, texts
