"""The rows of a Pool with categories or texts, which does not give its cells back."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.data import Table
from shapquad.data.table import needs_cells


class RoutedPool(Table):
    """What one model makes of a Pool's rows. A result's `data` shows all its cells as missing.

    Attributes:
        columns: The form's columns.
        raw_values: CatBoost's predictions, without the Pool's baseline.
    """

    has_cells = False

    def __init__(
        self, columns: Matrix, raw_values: Floats, width: int, names: tuple[Hashable, ...] | None
    ) -> None:
        self.columns, self.raw_values, self._names = columns, raw_values, names
        self.native = np.broadcast_to(np.nan, (len(raw_values), width))

    @property
    def names(self) -> tuple[Hashable, ...] | None:
        return self._names

    def rows(self, which: slice | Ints) -> Table:
        return RoutedPool(self.columns[which], self.raw_values[which], self.n_columns, self.names)

    def select(self, columns: Ints) -> Table:
        names = self.names and tuple(self.names[column] for column in columns)
        return RoutedPool(self.columns, self.raw_values, len(columns), names)

    def column(self, column: int) -> NoReturn:
        raise needs_cells()

    def numbers(self, columns: Ints, dtype: Any, absent: float = 0.0) -> NoReturn:
        raise needs_cells()
