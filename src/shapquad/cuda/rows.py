"""Rows that the caller already holds on the device. The loops read them where they lie."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad import budgets
from shapquad.arrays import Ints, Matrix
from shapquad.cuda import encoding
from shapquad.cuda.launching import DeviceArray, allocate, launch, upload
from shapquad.data import ArrayTable, Table
from shapquad.data.device import DeviceView, current_card, on_card, require_room_on_host
from shapquad.models.encoders import EncodeFunction, describe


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
        return np.ndarray, self.native.dtype  # the guard hands the library a NumPy copy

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
        # The rows are gathered in pieces that even a busy card has room for.
        copy, size = (
            np.empty(view.shape, view.dtype),
            1 + budgets.TASK_BYTES // (8 * self.n_columns),
        )
        for start in range(0, self.n_rows, size):
            end = min(start + size, self.n_rows)
            copy[start:end] = self.rows(np.arange(start, end)).native
        return ArrayTable(copy)

    def encoded_by(self, encoder: EncodeFunction) -> Matrix:
        if (for_floats := describe(encoder).for_floats()) is None:
            raise ValueError(
                "This model recodes or transforms its inputs on the host, as pipelines, committees "
                "and models with category labels do, so it cannot read an array on the GPU. Pass "
                "the rows as a NumPy array or a data frame."
            )
        return DeviceRows(self, encoder, encoding.Recipe.of(for_floats))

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
    encoder: EncodeFunction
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
        if view.card != current_card():  # a loop cannot read another card's memory
            return upload(self.encoder(self.table.snapshot()).T, np.float64)
        recipe = encoding.Recipe._make(
            upload(field) if isinstance(field, np.ndarray) else field for field in self.recipe
        )
        columns, refused = allocate(len(recipe.sources), n_rows), upload([-1], np.int64)
        launch(encoding.encode, n_rows, 1, view.array, recipe, columns, refused)
        if (row := refused.copy_to_host())[0] >= 0:
            self.encoder(self.table.rows(row))  # raises, with the model's own reason
        return columns
