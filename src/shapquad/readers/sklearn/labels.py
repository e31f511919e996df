"""Native categories: trees and histogram boosting recode labels with an inner OrdinalEncoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.readers.encoders import Categories
from shapquad.readers.sklearn.estimators import OwnOutput


class _FloatCodes(dict[Any, float]):
    """Labels that the encoder read as floats, as it does nullable integers. Long ones round."""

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


def categories(model: Any) -> dict[int, Categories]:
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


class OwnOutputOnLabels(OwnOutput):
    """For a model whose inputs `labelled` hold labels. It gets an object array, without names."""

    def __init__(self, model: Any, method: str, labelled: Mapping[int, Categories]) -> None:
        super().__init__(model, method, dense=True)
        self.labelled = list(labelled)
        self.as_floats = {c for c, known in labelled.items() if type(known.codes) is _FloatCodes}
        if getattr(model, "_preprocessor", None) is not None:
            outer = self.model._preprocessor
            for step in (outer, *outer.named_transformers_.values()):
                getattr(step, "__dict__", {}).pop("feature_names_in_", None)  # "drop" has none

    def __call__(self, table: Table) -> Any:
        if not self.labelled:
            return super().__call__(table)
        rows = np.empty((table.n_rows, table.n_columns), object)
        numeric = np.delete(np.arange(table.n_columns), self.labelled)
        rows[:, numeric] = table.numbers(numeric, np.float64)
        for column in self.labelled:
            positions, labels = table.labels(column)
            if column in self.as_floats:
                labels = list(map(_as_float, labels))
            rows[:, column] = np.array([*labels, np.nan], object)[positions]
            rows[_is_none(table, column), column] = None
        return self.call(rows)


def _is_none(table: Table, column: int) -> Any:
    return np.array([label is None for label in table.column(column)], bool)
