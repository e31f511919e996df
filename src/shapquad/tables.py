"""One read-only view of the caller's rows, whatever library holds them."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints


class Table(ABC):
    """Rows by columns. `native` is the NumPy array, CSR array or data frame underneath."""

    native: Any
    names: tuple[Hashable, ...] | None = None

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
        return type(self.native), self.native.dtype

    def rows(self, which: slice | Ints) -> Table:
        """The rows at these positions."""
        return type(self)(self.native[which])  # type: ignore[call-arg]

    def select(self, columns: Ints) -> Table:
        """The columns at these distinct positions."""
        return type(self)(self.native[:, columns])  # type: ignore[call-arg]

    @abstractmethod
    def column(self, column: int) -> NDArray[Any]:
        """One column as it is: numbers, or objects for text and categories."""

    @abstractmethod
    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        """A new (n_rows, len(columns)) float array. `columns` may repeat.

        Missing values become NaN, and entries that a sparse matrix does not store become `absent`.
        Text raises a ValueError that names the column.
        """

    def is_categorical(self, column: int) -> bool:
        """Whether the column has its frame library's category type."""
        return False

    def labels(self, column: int) -> tuple[Ints, list[Any]]:
        """Each row's position in a list of distinct labels (-1 if missing), and that list."""
        positions: dict[Any, int] = {}
        codes = [
            -1 if _is_missing(label) else positions.setdefault(label, len(positions))
            for label in self.column(column).tolist()
        ]
        return np.array(codes, dtype=np.intp), list(positions)

    def describe_column(self, column: int) -> str:
        """How messages refer to a column."""
        return f"column {int(column) if self.names is None else self.names[column]!r}"

    def _as_numbers(self, values: NDArray[Any], column: int) -> NDArray[Any]:
        if values.dtype.kind in "biuf":
            return values
        numbers = np.empty(len(values))
        for row, value in enumerate(values):
            if _is_missing(value):
                numbers[row] = np.nan
            elif isinstance(value, str | bytes | complex) or not hasattr(value, "__float__"):
                raise ValueError(
                    f"The model reads {self.describe_column(column)} as numbers, but it holds "
                    f"{value!r}. Convert it as you did for training."
                )
            else:
                numbers[row] = value
        return numbers


class ArrayTable(Table):
    """A two-dimensional NumPy array."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.native = array

    def column(self, column: int) -> NDArray[Any]:
        return self.native[:, column]

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        if self.native.dtype.kind not in "biuf":
            return _numbers_by_column(self, columns, dtype)
        with np.errstate(over="ignore"):
            return self.native[:, columns].astype(dtype, copy=False)


class SparseTable(Table):
    """A SciPy CSR array without duplicate entries."""

    def __init__(self, matrix: Any) -> None:
        self.native = matrix

    def column(self, column: int) -> NDArray[Any]:
        return self.native[:, [column]].toarray()[:, 0]

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        stored = self.native[:, columns].tocoo()
        numbers = np.full(stored.shape, absent, dtype=dtype, order="F")
        with np.errstate(over="ignore"):
            numbers[stored.row, stored.col] = stored.data
        return numbers


class FrameTable(Table):
    """A data frame of pandas, polars, PyArrow or any other library that Narwhals reads."""

    names: tuple[Hashable, ...]

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self.frame = frame
        self.native = frame.to_native()
        self.names = tuple(frame.columns)

    @property
    def row_index(self) -> Any:
        return nw.maybe_get_index(self.frame)

    @property
    def signature(self) -> Hashable:
        return type(self.native), tuple(type(dtype) for dtype in self.frame.schema.dtypes())

    def rows(self, which: slice | Ints) -> Table:
        return FrameTable(self.frame[which, :])

    def select(self, columns: Ints) -> Table:
        return FrameTable(self.frame[:, columns])

    def column(self, column: int) -> NDArray[Any]:
        return self._series(column).to_numpy()

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        return _numbers_by_column(self, columns, dtype)

    def is_categorical(self, column: int) -> bool:
        return self._series(column).dtype in (nw.Categorical, nw.Enum)

    def _series(self, column: int) -> nw.Series[Any]:
        return self.frame.get_column(self.names[column])  # type: ignore[arg-type]


def as_table(data: Any) -> Table:
    """View the caller's data as a table. A one-dimensional input is a single row."""
    if isinstance(data, Table):
        return data
    if not isinstance(data, np.ndarray):
        if is_sparse(data):
            return SparseTable(_canonical_csr(data))
        frame = nw.from_native(data, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            return FrameTable(frame)
    array = np.asarray(data)
    if array.dtype.kind in "US" and isinstance(data, Sequence):
        array = np.array(data, dtype=object)  # NumPy would turn the numbers beside text into text
    if array.ndim not in (1, 2):
        raise ValueError(
            f"Expected a table of rows or a single row, not {type(data).__name__} "
            f"with shape {array.shape}."
        )
    return ArrayTable(np.atleast_2d(array))


def is_sparse(data: object) -> bool:
    """Whether `data` is a SciPy sparse matrix, without paying for SciPy's import."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(data)


def _canonical_csr(matrix: Any) -> Any:
    from scipy.sparse import csr_array

    rows = csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _numbers_by_column(table: Table, columns: Ints, dtype: DTypeLike) -> NDArray[Any]:
    numbers = np.empty((table.n_rows, len(columns)), dtype=dtype, order="F")
    with np.errstate(over="ignore"):
        for position, column in enumerate(columns):
            numbers[:, position] = table._as_numbers(table.column(column), column)
    return numbers


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or value != value
