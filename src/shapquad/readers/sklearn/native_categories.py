"""Native categories: trees and histogram boosting recode labels with an inner OrdinalEncoder."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.models.recoding import Categories
from shapquad.readers.common.containers import as_dense_numbers
from shapquad.readers.sklearn.estimators import MethodOutput


class _FloatCodes(dict[Any, float]):
    """The codes of labels that were read as floats, which rounds long nullable integers."""

    def get(self, label: Any, default: Any = None) -> Any:
        return super().get(_as_float(label), default)


def _as_float(label: Any) -> Any:
    return float(label) if isinstance(label, int | np.integer) else label


class _OrdinalCategories(Categories):
    """Unseen labels count as missing. None is a label like any other if training had it."""

    def __call__(self, table: Table, column: int) -> Floats:
        codes = super().__call__(table, column)
        if None in self.codes:
            codes[_is_none(table, column)] = self.codes[None]
        return codes


def categories_of(model: Any) -> dict[int, Categories]:
    """The recoding of each input that the model treats as categorical."""
    if getattr(model, "is_categorical_", None) is None:
        return {}
    _, encoder, _ = model._preprocessor.transformers_[0]
    inputs = np.flatnonzero(model.is_categorical_).tolist()
    return {
        source: _OrdinalCategories(_codes(labels))
        for source, labels in zip(inputs, encoder.categories_, strict=True)
    }


def _codes(labels: Any) -> dict[Any, float]:
    codes: dict[Any, float] = {label: code for code, label in enumerate(labels) if label == label}
    return _FloatCodes(codes) if labels.dtype.kind == "f" else codes


def output_on_labels(model: Any, method: str, labelled: Mapping[int, Categories]) -> MethodOutput:
    """The method of a model that takes no sparse rows, and whose inputs `labelled` hold labels."""
    rows_of = partial(_as_objects, labelled) if labelled else as_dense_numbers
    output = MethodOutput(model, method, rows_of)
    if (outer := getattr(output.model, "_preprocessor", None)) is not None:
        for step in (outer, *outer.named_transformers_.values()):
            getattr(step, "__dict__", {}).pop("feature_names_in_", None)  # "drop" has none
    return output


def _as_objects(labelled: Mapping[int, Categories], table: Table) -> Any:
    rows = np.empty((table.n_rows, table.n_columns), object)
    numeric = np.delete(np.arange(table.n_columns), list(labelled))
    rows[:, numeric] = table.numbers(numeric, np.float64)
    for column, known in labelled.items():
        positions, labels = table.labels(column)
        if isinstance(known.codes, _FloatCodes):
            labels = list(map(_as_float, labels))
        rows[:, column] = np.array([*labels, np.nan], object)[positions]
        rows[_is_none(table, column), column] = None
    return rows


def _is_none(table: Table, column: int) -> Any:
    return np.array([label is None for label in table.column(column)], bool)
