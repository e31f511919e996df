"""The interface of all tables, and the tables over a NumPy array or a SciPy sparse matrix."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints, Matrix
from shapquad.data import cells


class Table(ABC):
    """Rows by columns.

    Attributes:
        native: The NumPy array, CSR array or data frame underneath.
        is_loose: Whether we made `native` from a Series or from lists. Its types then say nothing
            of the columns: 7.0 may be the integer 7, and a number a category's label.
        is_borrowed: Whether a result may hold `native` itself in place of a snapshot.
    """

    native: Any
    is_loose = is_borrowed = False

    @property
    def names(self) -> tuple[Hashable, ...] | None:
        """The columns' names, which are distinct, or None."""
        return None

    @property
    def n_rows(self) -> int:
        return self.native.shape[0]

    @property
    def n_columns(self) -> int:
        return self.native.shape[1]

    @property
    def row_index(self) -> Any:
        """The pandas index, or None."""
        return None

    @property
    def signature(self) -> Hashable:
        """Equal for tables of the same library and column types, which are read the same way."""
        return self.native.__class__, self.native.dtype, self.is_loose

    @abstractmethod
    def rows(self, which: slice | Ints) -> Table:
        """The rows at these positions."""

    @abstractmethod
    def select(self, columns: Ints) -> Table:
        """The columns at these distinct positions."""

    @abstractmethod
    def column(self, column: int) -> NDArray[Any]:
        """One column as it is: numbers, dates, or objects for text. It may be a view."""

    @abstractmethod
    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        """A new (n_rows, len(columns)) float array. `columns` may repeat.

        Missing values become NaN, and entries that a sparse matrix does not store become `absent`.
        A category gives its label. Text and dates raise a ValueError that names the column.
        """

    def snapshot(self) -> Table:
        """A copy of the rows, which the caller's later edits of `native` do not change."""
        return self.rows(np.arange(self.n_rows))

    def borrowed(self) -> Table:
        """The same table, for a result that is dropped before the caller can edit the rows."""
        table = copy.copy(self)
        table.is_borrowed = True
        return table

    def encoded_by(self, encoder: Callable[[Table], Matrix]) -> Matrix:
        """`encoder(self)`. A table on a GPU delays the encoding until its rows are needed."""
        return encoder(self)

    def is_categorical(self, column: int) -> bool:
        """Whether the column has its frame library's category type."""
        return False

    def levels(self, column: int) -> list[Any] | None:
        """A category column's declared levels in order, used or not. None for other columns."""
        return None

    def labels(self, column: int) -> cells.CodedLabels:
        """Each row's position in a list of the labels that occur (-1 if missing), and that list."""
        try:
            return self._labels(column)
        except (TypeError, NotImplementedError) as error:
            raise ValueError(
                f"The model reads {self.describe_column(column)} as labels, but its values are "
                f"not single labels ({error})."
            ) from error

    def describe_column(self, column: int) -> str:
        """How messages refer to a column."""
        return f"column {int(column) if self.names is None else self.names[column]!r}"

    def _labels(self, column: int) -> cells.CodedLabels:
        return cells.labels_of_array(self.column(column))

    def _checked_numbers(
        self, values: NDArray[Any], column_of: Callable[[int], int]
    ) -> NDArray[Any]:
        """`values` with a number dtype. `column_of` finds the column of a flat position."""
        try:
            return cells.as_numbers(values)
        except cells.NotANumberError as error:
            raise ValueError(
                f"The model reads {self.describe_column(column_of(error.position))} as numbers, "
                f"but it holds {error}. Convert it to numbers as it was for training."
            ) from None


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
