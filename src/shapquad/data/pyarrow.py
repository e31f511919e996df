"""Tables over a PyArrow table."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints
from shapquad.data import cells
from shapquad.data.table import FrameTable


class ArrowTable(FrameTable):
    """A PyArrow Table."""

    @property
    def signature(self) -> Hashable:
        return pa.Table, tuple(kind.id for kind in self.native.schema.types)

    def column(self, column: int) -> NDArray[Any]:
        return to_numpy(self.native.column(int(column)))

    def is_categorical(self, column: int) -> bool:
        return pa.types.is_dictionary(self.native.field(int(column)).type)

    def levels(self, column: int) -> list[Any] | None:
        if not self.is_categorical(column):
            return None
        return self.native.column(int(column)).combine_chunks().dictionary.to_pylist()

    def _list_names(self) -> list[Any]:
        return self.native.column_names

    def _take_rows(self, which: slice | Ints) -> Any:
        if isinstance(which, slice):
            return self.native[which]
        positions = np.asarray(which, np.intp)
        return self.native.take(np.where(positions < 0, positions + self.n_rows, positions))

    def _take_columns(self, columns: list[int]) -> Any:
        return self.native.select(columns)

    def _numbers(self, column: int, dtype: DTypeLike) -> NDArray[Any]:
        values = self.native.column(column)
        kind = values.type
        if pa.types.is_floating(kind):
            return values.to_numpy()
        if not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            return self._numbers_from_labels(column, dtype)
        if values.null_count:
            values = values.cast(pa.from_numpy_dtype(np.dtype(dtype)), safe=False)
        return values.to_numpy()

    def _labels(self, column: int) -> cells.CodedLabels:
        return labels_of_arrow(self.native.column(int(column)))


def to_numpy(values: pa.ChunkedArray) -> NDArray[Any]:
    """`Table.column` for a chunked array."""
    if pa.types.is_dictionary(values.type):  # its own to_numpy gives nulls a label
        values = values.cast(values.type.value_type)
    return values.to_numpy()


def labels_of_arrow(values: pa.ChunkedArray) -> cells.CodedLabels:
    """`Table.labels` for a chunked array."""
    if len(values) <= cells.FEW_ROWS:
        return cells.labels_of_list(values.to_pylist())
    if pa.types.is_decimal(kind := values.type) and kind.bit_width < 128:  # which have no hashing
        values = values.cast(pa.decimal128(kind.precision, kind.scale))
    encoded = values.dictionary_encode().combine_chunks()
    codes = encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()
    return cells.labels_of_codes(codes, lambda used: encoded.dictionary.take(used).to_pylist())
