"""Tables over a NumPy array or a SciPy sparse matrix."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints
from shapquad.data import cells
from shapquad.data.table import Table


class ArrayTable(Table):
    """A two-dimensional NumPy array. It has names if it was made from records or a dictionary."""

    def __init__(
        self, array: NDArray[Any], names: tuple[Hashable, ...] | None = None, is_loose: bool = False
    ) -> None:
        self.native, self.is_loose = array, is_loose
        self._names = names

    @property
    def names(self) -> tuple[Hashable, ...] | None:
        return self._names

    def rows(self, which: slice | Ints) -> Table:
        return ArrayTable(self.native[which], self._names, self.is_loose)

    def select(self, columns: Ints) -> Table:
        names = self._names and tuple(self._names[column] for column in columns)
        return ArrayTable(self.native[:, columns], names, self.is_loose)

    def snapshot(self) -> Table:
        return ArrayTable(self.native.copy("K"), self._names, self.is_loose)

    def column(self, column: int) -> NDArray[Any]:
        return self.native[:, column]

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        values = self.native[:, columns]
        if values.dtype.kind not in cells.NUMBER_KINDS:
            values = self._checked_numbers(values, lambda flat: columns[flat % len(columns)])
        return cells.cast(values, dtype)


class SparseTable(Table):
    """A SciPy CSR array of numbers, without duplicate entries."""

    def __init__(self, matrix: Any) -> None:
        self.native = matrix

    def rows(self, which: slice | Ints) -> Table:
        return SparseTable(self.native[which])

    def select(self, columns: Ints) -> Table:
        selected = self.native[:, columns]
        selected.sort_indices()
        return SparseTable(selected)

    def column(self, column: int) -> NDArray[Any]:
        return self.native[:, [column]].toarray()[:, 0]

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        stored = self.native[:, columns]
        rows = np.repeat(np.arange(stored.shape[0]), np.diff(stored.indptr))
        numbers = np.full(stored.shape, absent, dtype=dtype, order="F")
        numbers[rows, stored.indices] = cells.cast(stored.data, dtype)
        return numbers
