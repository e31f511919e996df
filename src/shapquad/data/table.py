"""What every table offers, and what tables of all libraries share."""

from __future__ import annotations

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
    """

    native: Any
    is_loose = False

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
        """The same rows, out of reach of whatever the caller does to `native` later."""
        return self.rows(np.arange(self.n_rows))

    def encoded_by(self, encoder: Callable[[Table], Matrix]) -> Matrix:
        """`encoder(self)`. A table on a GPU puts that off until its rows are needed there."""
        return encoder(self)

    def is_categorical(self, column: int) -> bool:
        """Whether the column has its frame library's category type."""
        return False

    def levels(self, column: int) -> list[Any] | None:
        """A category column's declared levels in order, used or not. None for other columns."""
        return None

    def labels(self, column: int) -> cells.Labels:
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

    def _labels(self, column: int) -> cells.Labels:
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
