"""Rows that the caller already holds on the device. Only the guard's samples leave it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints, Matrix
from shapquad.backends.cuda import encoding
from shapquad.backends.cuda.launching import DeviceArray, allocate, launch, upload
from shapquad.readers.catboost.encoder import Encoder as CatBoostEncoder
from shapquad.readers.encoders import CheckingEncoder, ColumnEncoder
from shapquad.readers.lightgbm.encoder import LightGBMEncoder
from shapquad.readers.lightgbm.nodes import ZERO_BAND, Rule
from shapquad.readers.products import NumberEncoder
from shapquad.readers.reading import Encoder
from shapquad.readers.xgboost.encoder import XGBoostEncoder
from shapquad.tables import ArrayTable, Table, as_table
from shapquad.tables.device import device_view

_LARGEST = float(np.finfo(np.float64).max)


class DeviceTable(Table):
    """A float array with the CUDA array interface. A slice of its rows stays on the device."""

    def __init__(self, array: Any) -> None:
        self.native, self.view = array, device_view(array)
        if self.view.dtype not in (np.float32, np.float64):
            raise TypeError(
                f"An array on the GPU must be float32 or float64, not {self.view.dtype}. Convert "
                f"it, or pass it as a NumPy array."
            )

    @property
    def signature(self) -> Hashable:
        return np.ndarray, self.view.dtype  # which is how the model's library gets its rows

    def rows(self, which: slice | Ints) -> Table:
        if isinstance(which, slice):
            return DeviceTable(self.native[which])
        taken = allocate(len(which), self.n_columns)
        launch(encoding.take_rows, len(which), 1, self.view, upload(which, np.int64), taken)
        return ArrayTable(taken.copy_to_host().astype(self.view.dtype))

    def select(self, columns: Ints) -> Table:
        return as_table(self.native).select(columns)

    def column(self, column: int) -> NDArray[Any]:
        return as_table(self.native).column(column)

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        return as_table(self.native).numbers(columns, dtype, absent)


@dataclass(frozen=True, eq=False)
class DeviceRows:
    """Stands for `encoder(table)`. Indexing it with positions gives those rows on the host."""

    table: DeviceTable
    encoder: Encoder
    recipe: encoding.Recipe

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and inputs."""
        return self.table.n_rows, self.table.n_columns

    def __getitem__(self, which: slice | Ints) -> Matrix:
        rows = self.table.rows(which)
        if isinstance(rows, DeviceTable):
            return DeviceRows(rows, self.encoder, self.recipe)
        return self.encoder(rows)

    def columns(self) -> DeviceArray:
        """The form's columns, (n_columns, n_rows)."""
        recipe, n_rows = self.recipe, self.table.n_rows
        columns, refused = allocate(len(recipe.sources), n_rows), upload([-1], np.int64)
        launch(encoding.encode, n_rows, 1, self.table.view, recipe, columns, refused)
        if (row := refused.copy_to_host())[0] >= 0:
            self.encoder(self.table.rows(row))  # raises, with the model's own reason
        return columns


def recipe_of(encoder: Encoder, n_inputs: int) -> encoding.Recipe:
    """What the encoder does to an array of floats."""
    steps: dict[str, Any] = {}
    zero_bands: Any = -1.0
    truncates: Any = False
    if isinstance(encoder, CheckingEncoder):
        bound = np.inf if encoder.allow_infinity else _LARGEST
        steps = {"allows_nan": bool(encoder.allow_nan), "least": -bound, "most": bound}
        encoder = encoder.encoder
    if isinstance(encoder, ColumnEncoder) and not encoder.categories:
        sources, narrows = encoder.sources, np.dtype(encoder.dtype) == np.float32
    elif isinstance(encoder, XGBoostEncoder):
        sources, narrows = encoder.sources, True
        floor = float(np.finfo(np.float32).min) if encoder.has_lowest_threshold else -np.inf
        steps = {"marker": float(np.float32(encoder.missing)), "floor": floor}
    elif isinstance(encoder, LightGBMEncoder):
        sources, narrows = encoder.sources, False
        zero_bands = np.where(encoder.rules == Rule.ZERO_IS_MISSING, ZERO_BAND, -1.0)
        truncates = encoder.rules == Rule.WHOLE_PART
    elif isinstance(encoder, CatBoostEncoder) and not encoder.label_inputs:
        sources, narrows = np.array(list(encoder.float_inputs.values())), True
    elif isinstance(encoder, NumberEncoder):
        sources, narrows = np.arange(n_inputs), False
        least = 0.0 if encoder.refuses_negative else -_LARGEST
        steps = {"allows_nan": False, "least": least, "most": _LARGEST}
    else:
        raise ValueError(
            "This model recodes or transforms its inputs on the host, as pipelines, committees and "
            "models with category labels do, so it cannot read an array on the GPU. Pass the rows "
            "as a NumPy array or a data frame."
        )
    return encoding.Recipe(
        upload(sources, np.int64),
        upload(np.full(len(sources), zero_bands, np.float64)),
        upload(np.full(len(sources), truncates, np.int8)),
        narrows,
        **steps,
    )
