"""Tables over a PyArrow table."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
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
        positions = np.where(positions < 0, positions + self.n_rows, positions)
        try:
            return self.native.take(positions)
        except pa.ArrowNotImplementedError:
            columns = [_computable(values).take(positions) for values in self.native.columns]
            return pa.table(columns, self.native.column_names)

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
    encoded = _computable(values).dictionary_encode().combine_chunks()
    codes = encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()
    return cells.labels_of_codes(codes, lambda used: encoded.dictionary.take(used).to_pylist())


def computable_type(kind: pa.DataType) -> pa.DataType:
    """An equivalent type that Arrow's compute functions accept; they reject its newest types."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), computable_type(kind.value_type), kind.ordered)
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _computable(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same values in a type that Arrow can hash and take rows of."""
    if pa.types.is_run_end_encoded(values.type):
        values = pc.run_end_decode(values)
    kind = computable_type(values.type)
    return values if kind == values.type else values.cast(kind)
