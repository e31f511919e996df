"""What the tables over data frames share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints
from shapquad.data import cells
from shapquad.data.table import ArrayTable, Table

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw

_MOST_CELLS_TO_COPY = 10**6  # 8 MB of numbers, which take about a millisecond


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
