"""The interface of all tables, and what tables over arrays and over data frames implement."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints, Matrix
from shapquad.data import cells

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw

_MOST_CELLS_TO_COPY = 10**6  # 8 MB of numbers, which take about a millisecond


class Table(ABC):
    """Rows by columns.

    Attributes:
        native: The NumPy array, CSR array or data frame underneath.
        is_loose: Whether we made `native` from a Series or from lists. Its types then say nothing
            of the columns: 7.0 may be the integer 7, and a number a category's label.
        is_borrowed: Whether a result may hold `native` itself in place of a snapshot.
        has_cells: Whether its cells can be read, and so mixed with another table's.
    """

    native: Any
    is_loose = is_borrowed = False
    has_cells = True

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


class FrameTable(Table):
    """A data frame.

    Each library has a subclass that calls it directly: wrapping a pandas frame in Narwhals takes
    50 microseconds, half of what a one-row explanation has in all.
    """

    def __init__(self, native: Any, is_loose: bool = False) -> None:
        self.native, self.is_loose = native, is_loose
        self._names: tuple[Hashable, ...] | None = None

    @property
    def names(self) -> tuple[Hashable, ...]:
        if self._names is None:
            self._names = tuple(self._list_names())
        return self._names

    @property
    def frame(self) -> nw.DataFrame[Any]:
        """The frame behind Narwhals' common interface."""
        import narwhals.stable.v2 as nw

        return nw.from_native(self.native, eager_only=True)

    def may_have_categories(self) -> bool:
        """False if the library can tell at once that no column `is_categorical`."""
        return True

    def has_number_types(self) -> list[bool]:
        """For each column, whether its type is one of numbers or of truth values."""
        import narwhals.stable.v2 as nw

        return [kind.is_numeric() or kind == nw.Boolean for kind in self.frame.schema.dtypes()]

    def rows(self, which: slice | Ints) -> Table:
        if isinstance(which, slice):
            everything = range(self.n_rows)
            if everything[which] == everything:
                return self
            if which.step not in (None, 1):
                which = np.arange(self.n_rows)[which]
        return type(self)(self._take_rows(which), self.is_loose)

    def select(self, columns: Ints) -> Table:
        positions = np.asarray(columns).tolist()
        if positions == list(range(self.n_columns)):
            return self
        if not positions:  # not every library keeps the row count of a frame without columns
            return ArrayTable(np.empty((self.n_rows, 0)), ())
        return type(self)(self._take_columns(positions), self.is_loose)

    def snapshot(self) -> Table:
        # Copy-on-write guards against edits of the frame, but not of a NumPy buffer that it was
        # built on without a copy. So a frame is really copied while that costs little.
        is_large = self.n_rows * self.n_columns > _MOST_CELLS_TO_COPY
        return type(self)(self._copy(may_share=is_large), self.is_loose)

    def _copy(self, may_share: bool) -> Any:
        """A copy of the frame. With `may_share`, a library with copy-on-write may use it."""
        return self._take_rows(np.arange(self.n_rows))

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        positions = np.asarray(columns).tolist()
        return self._side_by_side([self._numbers(column, dtype) for column in positions], dtype)

    def _side_by_side(self, columns: list[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            return np.array(columns, dtype).reshape(len(columns), self.n_rows).T

    def _numbers_from_labels(self, column: int, dtype: DTypeLike) -> NDArray[Any]:
        """Convert a column of categories or of non-numbers, checking each distinct value once."""
        codes, labels = self.labels(column)
        numbers = self._checked_numbers(cells.objects(labels), lambda _: column)
        return np.append(cells.cast(numbers, dtype), np.nan)[codes]

    @abstractmethod
    def _list_names(self) -> list[Any]: ...

    @abstractmethod
    def _take_rows(self, which: slice | Ints) -> Any: ...

    @abstractmethod
    def _take_columns(self, columns: list[int]) -> Any: ...

    @abstractmethod
    def _numbers(self, column: int, dtype: DTypeLike) -> NDArray[Any]:
        """One column with a number dtype, not rounded other than to `dtype`."""


def needs_cells() -> TypeError:
    """The error for reading or mixing the cells of a table that does not have them."""
    return TypeError(
        "This needs the rows' values, which a Pool with categories or text does not give back. "
        "Pass the table that it was made from."
    )
