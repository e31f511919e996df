"""The rows of a Pool with categories or texts, which does not give its cells back."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.data import Table
from shapquad.models.encoders import encoding_hybrids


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
        raise _needs_cells()

    def numbers(self, columns: Ints, dtype: Any, absent: float = 0.0) -> NoReturn:
        raise _needs_cells()


def refuse_hybrids_of_pools(table: Table) -> None:
    """Mixing the rows of two such Pools gives an array with nothing but missing cells."""
    cells = table.native
    is_array = encoding_hybrids.get() and isinstance(cells, np.ndarray) and cells.size
    if is_array and cells.dtype == np.float64 and np.isnan(cells).all():
        raise _needs_cells()


def _needs_cells() -> TypeError:
    return TypeError(
        "This needs the rows' values, which a Pool with categories or text does not give back. "
        "Pass the table that it was made from."
    )
