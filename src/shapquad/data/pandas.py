"""Tables over a pandas frame.

Columns are reached through `_mgr` and `_get_column_array`: the public ways build a Series, which
takes 10 to 20 microseconds a column instead of 0.5. They are the fallback if these two go.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints
from shapquad.data import cells
from shapquad.data.table import FrameTable
from shapquad.lazy import cached_property

# What using a private of pandas raises once it is gone, or takes other arguments.
_CHANGED = (AttributeError, TypeError)
_ALWAYS_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


class PandasTable(FrameTable):
    """A pandas DataFrame."""

    @property
    def row_index(self) -> Any:
        return self.native.index

    @cached_property
    def dtypes(self) -> list[Any]:
        try:
            return self.native._mgr.get_dtypes().tolist()
        except _CHANGED:
            return self.native.dtypes.tolist()

    @cached_property
    def _dtype_classes(self) -> tuple[type, ...]:
        return tuple(map(type, self.dtypes))

    @property
    def signature(self) -> Hashable:
        types: tuple[Any, ...] = self._dtype_classes
        if pd.ArrowDtype in types or pd.SparseDtype in types:  # one class for many types
            types += tuple(d for d in self.dtypes if isinstance(d, pd.ArrowDtype | pd.SparseDtype))
        return pd.DataFrame, types

    def may_have_categories(self) -> bool:
        return not {pd.CategoricalDtype, pd.ArrowDtype}.isdisjoint(self._dtype_classes)

    def has_number_types(self) -> list[bool]:
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in self.dtypes):
            return [True] * len(self.dtypes)
        return super().has_number_types()

    def column(self, column: int) -> NDArray[Any]:
        values = self._array(column)
        if _is_arrow_dictionary(values.dtype):
            from shapquad.data.pyarrow import to_numpy

            return to_numpy(values.__arrow_array__())
        array = np.asarray(values)
        if array.dtype.kind == "O" and getattr(values.dtype, "na_value", None) is pd.NA:
            return np.where(values.isna(), np.array(None), array)
        return array

    def numbers(self, columns: Ints, dtype: DTypeLike, absent: float = 0.0) -> NDArray[Any]:
        try:
            return self._numbers_from_blocks(columns, dtype)
        except _CHANGED:  # an error that the data caused is raised again
            return super().numbers(columns, dtype)

    def _array(self, column: int) -> Any:
        """A column as pandas holds it: a NumPy array, or else an extension array."""
        try:
            return self.native._get_column_array(column)
        except _CHANGED:
            series = self.native.iloc[:, column]
            is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind not in "mM"
            return series.to_numpy() if is_plain else series.array

    def _numbers_from_blocks(self, columns: Ints, dtype: DTypeLike) -> NDArray[Any]:
        manager = self.native._mgr
        blocks = manager.blocks
        if len(blocks) == 1 and _is_numpy_numbers(blocks[0].values):
            return cells.cast(self.native.to_numpy()[:, columns], dtype)
        # Column c is line blklocs[c] of the array in block blknos[c].
        places = zip(
            manager.blknos[columns].tolist(), manager.blklocs[columns].tolist(), strict=True
        )
        arrays = [
            values[line]
            if _is_numpy_numbers(values := blocks[block].values)
            else self._numbers(columns[position], dtype)
            for position, (block, line) in enumerate(places)
        ]
        return self._side_by_side(arrays, dtype)

    def is_categorical(self, column: int) -> bool:
        dtype = self.dtypes[column]
        return isinstance(dtype, pd.CategoricalDtype) or _is_arrow_dictionary(dtype)

    def levels(self, column: int) -> list[Any] | None:
        values = self._array(column)
        if _is_arrow_dictionary(values.dtype):
            return values.__arrow_array__().combine_chunks().dictionary.to_pylist()
        return values.categories.tolist() if isinstance(values, pd.Categorical) else None

    def _list_names(self) -> list[Any]:
        return self.native.columns.tolist()

    def _take_rows(self, which: slice | Ints) -> Any:
        return self.native.iloc[which]

    def _copy(self, may_share: bool) -> Any:
        is_shared = may_share and (_ALWAYS_COPIES_ON_WRITE or pd.options.mode.copy_on_write is True)
        frame = self.native.copy(deep=False) if is_shared else deep_copy(self.native)
        if not (is_shared or isinstance(frame.index, pd.RangeIndex)):  # even a deep copy shares it
            frame.index = frame.index.copy(deep=True)
        return frame

    def _take_columns(self, columns: list[int]) -> Any:
        return self.native.take(columns, axis=1)

    def _numbers(self, column: int, dtype: DTypeLike) -> NDArray[Any]:
        values = self._array(column)
        if isinstance(values, np.ndarray | pd.arrays.SparseArray):
            return self._checked_numbers(np.asarray(values), lambda _: column)
        if values.dtype.kind in cells.NUMBER_KINDS:
            with np.errstate(over="ignore"):
                return values.to_numpy(dtype=dtype, na_value=np.nan)
        return self._numbers_from_labels(column, dtype)

    def _labels(self, column: int) -> cells.CodedLabels:
        values = self._array(column)
        if isinstance(values, pd.Categorical):
            levels = values.categories.array
            if len(values) == 1 and (code := values.codes[0]) >= 0:
                label = levels[code]
                return cells.labels_of_list([label.item() if _is_numpy_number(label) else label])
            return cells.labels_of_codes(values.codes, lambda used: levels[used].tolist())
        if isinstance(values.dtype, pd.ArrowDtype):
            from shapquad.data.pyarrow import labels_of_arrow

            return labels_of_arrow(values.__arrow_array__())
        if isinstance(values, np.ndarray | pd.arrays.SparseArray):
            return cells.labels_of_array(np.asarray(values))
        if len(values) <= cells.FEW_ROWS:
            return cells.labels_of_list(values.tolist())
        codes, distinct = values.factorize()
        return cells.labels_of_codes(codes, lambda used: distinct[used].tolist())


def deep_copy(frame: Any) -> Any:
    """`frame.copy()`, without its merging of blocks, which takes longer than explaining a row."""
    with suppress(*_CHANGED):
        if len(frame._mgr.blocks) > 1:
            copied = frame.copy(deep=False)
            copied._mgr = copied._mgr.apply("copy", deep=True)
            return copied
    return frame.copy()


def _is_numpy_numbers(values: Any) -> bool:
    return type(values) is np.ndarray and values.dtype.kind in cells.NUMBER_KINDS


def _is_numpy_number(label: Any) -> bool:
    return isinstance(label, np.number | np.bool_)


def _is_arrow_dictionary(dtype: Any) -> bool:
    return isinstance(dtype, pd.ArrowDtype) and hasattr(dtype.pyarrow_dtype, "index_type")
