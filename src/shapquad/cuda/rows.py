"""Rows that the caller already holds on the device. The kernels read them where they lie."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints, Matrix
from shapquad.cuda import encoding
from shapquad.cuda.launching import DeviceArray, allocate, launch, upload
from shapquad.data import ArrayTable, Table
from shapquad.data.device import DeviceView, current_card, on_card, require_room_on_host
from shapquad.models.schemas import Encoder
from shapquad.readers.catboost.encoder import Encoder as CatBoostEncoder
from shapquad.readers.encoders import CheckingEncoder, ColumnEncoder
from shapquad.readers.lightgbm.encoder import LightGBMEncoder
from shapquad.readers.lightgbm.nodes import ZERO_BAND, Rule
from shapquad.readers.products import NumberEncoder
from shapquad.readers.xgboost.encoder import XGBoostEncoder

_LARGEST = float(np.finfo(np.float64).max)
# Rows with gaps between their numbers are gathered in pieces that even a busy card has room for.
_BYTES_TO_GATHER = 16 * 2**20


class DeviceTable(Table):
    """A float array with the CUDA array interface. A slice of its rows stays on the device."""

    native: DeviceView

    def __init__(self, view: DeviceView) -> None:
        self.native = view
        if view.dtype not in (np.float32, np.float64):
            raise TypeError(
                f"An array on the GPU must be float32 or float64, not {view.dtype}. Convert it to "
                f"float64, or pass it as a NumPy array."
            )

    @property
    def signature(self) -> Hashable:
        return np.ndarray, self.native.dtype  # which is how the model's library gets its rows

    def rows(self, which: slice | Ints) -> Table:
        if isinstance(which, slice):
            return DeviceTable(self.native[which])
        view = self.native
        with on_card(view.card):
            taken = allocate(len(which), self.n_columns)
            launch(encoding.take_rows, len(which), 1, view.array, upload(which, np.int64), taken)
            return ArrayTable(taken.copy_to_host().astype(view.dtype, copy=False))

    def snapshot(self) -> Table:
        """A copy on the host, for which only the table's own numbers are sent."""
        view = self.native
        if view.span == view.n_bytes:
            return ArrayTable(view.copy_to_host())
        require_room_on_host(view.n_bytes)
        copy, size = np.empty(view.shape, view.dtype), 1 + _BYTES_TO_GATHER // (8 * self.n_columns)
        for start in range(0, self.n_rows, size):
            end = min(start + size, self.n_rows)
            copy[start:end] = self.rows(np.arange(start, end)).native
        return ArrayTable(copy)

    def encoded_by(self, encoder: Encoder) -> Matrix:
        return DeviceRows(self, encoder, recipe_of(encoder, self.n_columns))

    def select(self, columns: Ints) -> Table:
        return self.snapshot().select(columns)

    def column(self, column: int) -> NDArray[Any]:
        return self.snapshot().column(column)

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        return self.snapshot().numbers(columns, dtype, absent)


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
        """The form's columns, (n_columns, n_rows), on this thread's card."""
        view, n_rows = self.table.native, self.table.n_rows
        if view.card != current_card():  # whose kernels cannot read another card's memory
            return upload(self.encoder(self.table.snapshot()).T, np.float64)
        recipe = encoding.Recipe._make(
            upload(field) if isinstance(field, np.ndarray) else field for field in self.recipe
        )
        columns, refused = allocate(len(recipe.sources), n_rows), upload([-1], np.int64)
        launch(encoding.encode, n_rows, 1, view.array, recipe, columns, refused)
        if (row := refused.copy_to_host())[0] >= 0:
            self.encoder(self.table.rows(row))  # raises, with the model's own reason
        return columns


def recipe_of(encoder: Encoder, n_inputs: int) -> encoding.Recipe:
    """What the encoder does to an array of floats. It is on the host, so it suits any card."""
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
        np.asarray(sources, np.int64),
        np.full(len(sources), zero_bands, np.float64),
        np.full(len(sources), truncates, np.int8),
        narrows,
        **steps,
    )
