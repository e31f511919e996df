"""The guard's reference: CatBoost's own predictions."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data import Table
from shapquad.lazy import cached_property
from shapquad.readers.catboost.encoder import lost_integers


@dataclass(frozen=True, eq=False)
class OwnOutput:
    """CatBoost's `RawFormulaVal`, from a copy of the model that a refit leaves alone.

    Attributes:
        data: The model, in CatBoost's binary format.
        positions: Each input's position in the rows that CatBoost takes.
        float_inputs, label_inputs: The inputs that the model reads. The others are left at 0.
        outputs: The columns of CatBoost's prediction that the model has trees for.
    """

    data: bytes
    positions: Ints
    float_inputs: Ints
    label_inputs: Ints
    outputs: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _model(self) -> Any:
        from catboost import CatBoost

        return CatBoost().load_model(blob=self.data)

    def __call__(self, table: Table) -> Floats:
        from catboost import CatBoostError

        if not table.n_rows:
            return np.zeros((0, len(self.outputs)) if len(self.outputs) > 1 else 0)
        try:
            raw = self._model.predict(self._rows(table), "RawFormulaVal", thread_count=1)
        except CatBoostError as error:
            raise ValueError(f"CatBoost cannot predict with this model: {error}") from error
        return raw if raw.ndim == 1 else raw[:, self.outputs]

    def _rows(self, table: Table) -> Any:
        """A new array, as CatBoost makes the one that it is given read-only."""
        dtype = object if self._model.get_cat_feature_indices() else np.float64
        rows = np.zeros((table.n_rows, self.positions.max(initial=0) + 1), dtype)
        rows[:, self.positions[self.float_inputs]] = table.numbers(self.float_inputs, np.float64)
        for column in self.label_inputs.tolist():
            integers = lost_integers(table, column)
            labels = table.column(column) if integers is None else integers
            # Among objects, CatBoost takes no integer from 2 ** 63, but its text is the same label.
            is_unsigned = labels.dtype == np.uint64
            rows[:, self.positions[column]] = labels.astype(str) if is_unsigned else labels
        return rows
