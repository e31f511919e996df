"""Tables over a polars frame."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints
from shapquad.data import cells
from shapquad.data.table import FrameTable
from shapquad.lazy import cached_property

_FLOATS = frozenset({pl.Float32, pl.Float64})
_CATEGORIES = frozenset({pl.Categorical, pl.Enum})
_NOT_IN_NUMPY = frozenset({"Int128", "UInt128"})  # by name, as older releases lack them


class PolarsTable(FrameTable):
    """A polars DataFrame."""

    @cached_property
    def _types(self) -> tuple[Any, ...]:
        return tuple(map(type, self.native.dtypes))

    @property
    def signature(self) -> Hashable:
        return pl.DataFrame, self._types

    def column(self, column: int) -> NDArray[Any]:
        series = self.native.to_series(column)
        if self._types[column].__name__ in _NOT_IN_NUMPY:
            return cells.objects(series.to_list())
        return series.to_numpy()

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        # One call for the whole frame is faster, unless most of its columns are not wanted.
        if 0 < self.n_columns <= 2 * len(columns) and _FLOATS.issuperset(self._types):
            return cells.cast(self.native.to_numpy()[:, columns], dtype)
        return super().numbers(columns, dtype)

    def is_categorical(self, column: int) -> bool:
        return self._types[column] in _CATEGORIES

    def levels(self, column: int) -> list[Any] | None:
        if not self.is_categorical(column):
            return None
        series = self.native.to_series(column)
        if self._types[column] is pl.Enum:
            return series.dtype.categories.to_list()
        # A Categorical declares nothing: its codes count all labels that the process has met.
        return series.drop_nulls().unique(maintain_order=True).to_list()

    def _list_names(self) -> list[Any]:
        return self.native.columns

    def _copy(self, may_share: bool) -> Any:
        return self.native.clone() if may_share else super()._copy(may_share)

    def _take_rows(self, which: slice | Ints) -> Any:
        return self.native[which]

    def _take_columns(self, columns: list[int]) -> Any:
        return self.native[:, columns]

    def _numbers(self, column: int, dtype: DTypeLike) -> NDArray[Any]:
        series, kind = self.native.to_series(column), self._types[column]
        if kind in _FLOATS:
            return series.to_numpy()
        if kind is pl.Object:
            return self._checked_numbers(series.to_numpy(), lambda _: column)
        if not (kind.is_numeric() or kind is pl.Boolean):
            return self._numbers_from_labels(column, dtype)
        if kind is pl.Decimal:
            series = series.cast(pl.Float64)
        elif series.has_nulls() or kind.__name__ in _NOT_IN_NUMPY:
            series = series.cast(pl.Float32 if dtype == np.float32 else pl.Float64)
        return series.to_numpy()

    def _labels(self, column: int) -> cells.CodedLabels:
        series, kind = self.native.to_series(column), self._types[column]
        if len(series) <= cells.FEW_ROWS or kind is pl.Object or kind.is_nested():
            return cells.labels_of_list(series.to_list())
        if series.null_count() == len(series):
            return np.full(len(series), -1), []
        if kind is pl.String:
            keys = series.cast(pl.Enum(series.drop_nulls().unique())).to_physical()
        else:
            keys = series.to_physical() if kind in _CATEGORIES else series.rank("dense")
        codes = keys.cast(pl.Int64).fill_null(-1).to_numpy()
        row_with_code = np.empty(codes.max() + 2, np.intp)
        row_with_code[codes] = np.arange(len(codes))
        return cells.labels_of_codes(codes, lambda used: series[row_with_code[used]].to_list())
