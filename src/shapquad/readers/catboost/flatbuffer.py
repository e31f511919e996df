"""Reads FlatBuffers, many tables of one type at a time, checking every position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Bools, Ints
from shapquad.lazy import cached_property
from shapquad.readers.common.refusals import check

OFFSET_BYTES = 4  # of an offset, and of the length that precedes a vector


def gather(data: bytes, positions: Ints, dtype: DTypeLike) -> NDArray[Any]:
    """The numbers that start at these byte positions, which must not be negative."""
    n_starts = max(len(data) - np.dtype(dtype).itemsize + 1, 0)
    try:
        return np.ndarray(n_starts, dtype, data, strides=(1,))[positions]
    except IndexError:
        raise ValueError("it points past its own end") from None


def _follow(data: bytes, positions: Ints) -> Ints:
    return positions + gather(data, positions, "<u4")


@dataclass(frozen=True, eq=False)
class Records:
    """FlatBuffer tables of one type. A field goes by its position in the schema."""

    data: bytes
    positions: Ints

    @classmethod
    def roots(cls, data: bytes, starts: list[int]) -> Records:
        """The root tables of the buffers that begin at `starts`."""
        return cls(data, _follow(data, np.array(starts, np.int64)))

    def __len__(self) -> int:
        return len(self.positions)

    def scalars(self, field: int, dtype: DTypeLike, default: float = 0) -> NDArray[Any]:
        """Each table's number."""
        is_stored, positions = self._locate(field)
        values = np.full(len(self), default, dtype)
        values[is_stored] = gather(self.data, positions, dtype)
        return values

    def vectors(self, field: int, dtype: DTypeLike) -> list[NDArray[Any]]:
        """Each table's vector, as a read-only view."""
        dtype = np.dtype(dtype)
        return [
            np.frombuffer(self.data, dtype, length, start)
            for start, length in self._spans(field, dtype.itemsize)
        ]

    def strings(self, field: int) -> list[bytes]:
        """Each table's string."""
        return [self.data[start : start + length] for start, length in self._spans(field, 1)]

    def child(self, field: int) -> Records:
        """Each table's nested table."""
        is_stored, positions = self._locate(field)
        check(is_stored.all(), "a part of it is missing")
        return Records(self.data, _follow(self.data, positions))

    def children(self, field: int) -> Records:
        """The vector of tables that a single table holds."""
        [(start, length)] = self._spans(field, OFFSET_BYTES)
        return Records(self.data, _follow(self.data, start + OFFSET_BYTES * np.arange(length)))

    @cached_property
    def _layouts(self) -> tuple[Ints, Ints]:
        """Each table's layout's start and size. It holds two 16-bit sizes, then fields' offsets."""
        starts = self.positions - gather(self.data, self.positions, "<i4")
        check(starts >= 0, "it points before its own start")
        return starts, gather(self.data, starts, "<u2")

    def _locate(self, field: int) -> tuple[Bools, Ints]:
        """Which tables store the field, and where those have it."""
        (starts, sizes), entry = self._layouts, 4 + 2 * field
        is_listed = entry < sizes
        offsets = gather(self.data, starts + entry * is_listed, "<u2") * is_listed
        is_stored = offsets > 0
        return is_stored, (self.positions + offsets)[is_stored]

    def _spans(self, field: int, item_bytes: int) -> list[tuple[int, int]]:
        """Where each table's vector starts, and its length."""
        is_stored, positions = self._locate(field)
        if not len(positions):
            return [(0, 0)] * len(self)
        heads = _follow(self.data, positions)
        starts, lengths = np.zeros((2, len(self)), np.int64)
        starts[is_stored] = heads + OFFSET_BYTES
        lengths[is_stored] = gather(self.data, heads, "<u4")
        sizes = lengths * item_bytes
        # The bound on the sum keeps tables that share one long vector from filling the memory.
        check(
            (starts + sizes <= len(self.data)).all() and sizes.sum() <= len(self.data),
            "a list runs past its end",
        )
        return list(zip(starts.tolist(), lengths.tolist(), strict=True))
