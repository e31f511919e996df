"""Hand results to shap, whose plots accept only its own Explanation class."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.results.features import read_cells
from shapquad.results.result import Result


def shap_explanation(result: Result, values: Floats, errors: Floats | None = None) -> Any:
    """A shap.Explanation of dense values.

    shap computes with `data` and prints `display_data`, so categories go into the first as codes
    and into the second as text.
    """
    import shap

    shape = len(result), len(result.feature_names)
    data = np.full(shape, np.nan)
    texts: dict[int, Any] = {}
    rows, features = np.indices(shape).reshape(2, -1)
    for feature, _, column in read_cells(result, rows, features):
        if column is None:
            data[:, feature], texts[feature] = 0, "group"
        elif column.labels is None:
            data[:, feature] = column.numbers
        else:
            data[:, feature] = np.nan_to_num(column.numbers, nan=len(column.labels))
            texts[feature] = column.texts()
    display_data = data.astype(object) if texts else None
    for feature, text in texts.items():
        display_data[:, feature] = text  # type: ignore[index]
    outputs = result.output_axis
    return shap.Explanation(
        values,
        base_values=result.base_values.copy(),
        data=data,
        display_data=display_data,
        feature_names=[str(name) for name in result.feature_names],
        output_names=None if outputs is None else [str(name) for name in outputs],
        error_std=errors,
    )
