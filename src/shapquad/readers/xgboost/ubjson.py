"""Reads Universal Binary JSON (ubjson.org), the format in which XGBoost exports a model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Ints

_INTEGERS = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8"}
_NUMBERS = {mark: np.dtype(code) for mark, code in (_INTEGERS | {b"d": ">f4", b"D": ">f8"}).items()}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}
# XGBoost lists a few numbers for each tree this way, which is worth a short cut.
_SMALL_INTEGER = re.compile(rb"i.|I..", re.DOTALL)
_SMALL_INTEGERS = re.compile(rb"(?:i.|I..)++", re.DOTALL)
_MAX_DEPTH = 32  # models nest 8 deep, and Python's stack is finite
_PARAMETER_DIGITS = 18  # the most that always fit in 64 bits

_INTEGER_SIZE = np.zeros(256, np.int64)  # by marker; 0 if it marks no integer
_INTEGER_SIZE[[ord(mark) for mark in _INTEGERS]] = [_NUMBERS[mark].itemsize for mark in _INTEGERS]


@dataclass(frozen=True, eq=False)
class RecordField:
    """One field of many records: their numbers end to end, and how many each record holds."""

    values: NDArray[Any]
    counts: Ints


# The fields of nested objects are listed with their parent's. Strings are read as whole numbers.
RecordFields: TypeAlias = dict[str, RecordField]


def loads(data: bytes, records_at: str) -> Any:
    """Parse a document. Typed arrays become NumPy arrays.

    The array under the key `records_at` becomes `RecordFields`, if its records are alike.
    """
    parser = _Parser(data, records_at.encode())
    document = parser.value(depth=0)
    if parser.at != len(data):
        raise ValueError(f"byte {parser.at} follows the end of the document")
    return document


def as_fields(records: Sequence[dict[str, Any]]) -> RecordFields:
    """The fields of records that were parsed one by one."""
    fields: RecordFields = {}
    for key in records[0]:
        found = [record[key] for record in records]
        if isinstance(found[0], dict):
            fields |= as_fields(found)
        else:
            arrays = [np.atleast_1d(int(f) if isinstance(f, str) else f) for f in found]
            counts = np.array([len(array) for array in arrays])
            filled = [array for array in arrays if len(array)] or [np.zeros(0, np.int64)]
            fields[key] = RecordField(np.concatenate(filled), counts)
            if fields[key].values.ndim != 1 or fields[key].values.dtype.kind not in "biuf":
                raise ValueError(f"{key} does not hold numbers")
    return fields


class _Parser:
    def __init__(self, data: bytes, records_at: bytes) -> None:
        self.data, self.at, self.records_at = data, 0, records_at

    def value(self, depth: int, key: bytes = b"") -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        mark = self._take(1)
        if mark in _INTEGERS:
            return self._integer(mark)
        if mark in _NUMBERS:
            return self._numbers(mark, 1).item()
        if mark in _CONSTANTS:
            return _CONSTANTS[mark]
        if mark == b"S":
            return self._take(self._length()).decode()
        if mark == b"{":
            return self._object(depth + 1)
        if mark == b"[":
            return self._array(depth + 1, key)
        raise ValueError(f"byte {self.at - 1} starts no value")

    def _object(self, depth: int) -> dict[str, Any]:
        members = {}
        while not self._skip(b"}"):
            key = self._take(self._length())
            if key.decode() in members:
                raise ValueError(f"the key {key.decode()!r} is repeated")
            members[key.decode()] = self.value(depth, key)
        return members

    def _array(self, depth: int, key: bytes) -> Any:
        if self._skip(b"$"):
            mark = self._take(1)
            if mark not in _NUMBERS or not self._skip(b"#"):
                raise ValueError(f"the array at byte {self.at} has no type or no length")
            return self._numbers(mark, self._length())
        if not self._skip(b"#"):
            items = []
            while not self._skip(b"]"):
                items.append(self.value(depth))
            return items
        count = self._length()
        if key == self.records_at:
            self.records_at = b"\xff"  # one attempt, so that time stays linear in the size
            try:
                fields, self.at = _Lockstep(self.data).records(self.at, count)
                return fields
            except _UnlikeError:
                pass
        run = _SMALL_INTEGERS.match(self.data, self.at, self.at + 3 * min(count, len(self.data)))
        numbers = _SMALL_INTEGER.findall(run[0])[:count] if run else []
        self.at += sum(map(len, numbers))
        leading = [int.from_bytes(number[1:], signed=True) for number in numbers]
        return leading + [self.value(depth) for _ in range(count - len(leading))]

    def _numbers(self, mark: bytes, count: int) -> NDArray[Any]:
        return np.frombuffer(self._take(count * _NUMBERS[mark].itemsize), _NUMBERS[mark])

    def _integer(self, mark: bytes) -> int:
        return int.from_bytes(self._take(_NUMBERS[mark].itemsize), signed=mark != b"U")

    def _length(self) -> int:
        mark = self._take(1)
        if mark not in _INTEGERS or (length := self._integer(mark)) < 0:
            raise ValueError(f"there is no length before byte {self.at}")
        return length

    def _skip(self, mark: bytes) -> bool:
        found = self.data.startswith(mark, self.at)
        self.at += found
        return found

    def _take(self, size: int) -> bytes:
        if self.at + size > len(self.data):
            raise ValueError("it ends too early")
        self.at += size
        return self.data[self.at - size : self.at]


class _UnlikeError(Exception):
    """The records cannot be read in lockstep. One by one, they parse or show their fault."""


class _Lockstep:
    """Reads all records of an array at once, with one cursor for each.

    Thousands of trees have the same keys in the same order, so a step costs a few NumPy calls for
    all of them. The records are found by searching for their first key, and that guess is proven
    when each ends where the next begins. Lengths must have 64 bits, as XGBoost writes them.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at: Ints = np.zeros(0, np.int64)

    def records(self, start: int, count: int) -> tuple[RecordFields, int]:
        """The fields of `count` records from byte `start`, and the byte after them."""
        opening = re.compile(re.escape(b"{" + self._key(start + 1)))
        matches = islice(opening.finditer(self.data, start), count)
        self.at = starts = np.array([match.start() for match in matches], np.int64)
        _require(len(starts) == count > 0 and starts[0] == start)
        fields = self._object(depth=0)
        _require((self.at[:-1] == starts[1:]).all())
        return fields, int(self.at[-1])

    def _object(self, depth: int) -> RecordFields:
        _require(depth < _MAX_DEPTH)
        self._expect(b"{")
        fields: RecordFields = {}
        while self._ahead(1) != b"}":
            key = self._key(int(self.at[0]))
            self._expect(key)
            if self._ahead(1) == b"{":
                found = self._object(depth + 1)
            else:
                found = {key[9:].decode(): self._field()}
            _require(fields.keys().isdisjoint(found))
            fields |= found
        self._expect(b"}")
        return fields

    def _field(self) -> RecordField:
        ones = np.ones(len(self.at), np.int64)
        if self._ahead(1) == b"S":
            self._expect(b"SL")
            sizes = self._lengths()
            _require(0 < sizes.min() <= sizes.max() <= _PARAMETER_DIGITS)
            digits = self._digits(sizes, zero=ord("0"))
            _require(0 <= digits.min() <= digits.max() <= 9)
            return RecordField(digits @ _place_values(10, digits), ones)
        if self._ahead(1) in _INTEGERS:
            sizes = _INTEGER_SIZE[self._next("u1")]
            _require(sizes.all())
            digits = self._digits(sizes, zero=0)
            _require((digits[np.arange(len(sizes)), -sizes] < 128).all())  # no sign bit
            return RecordField(digits @ _place_values(256, digits), ones)
        mark = self._ahead(3)[2:]
        _require(mark in _NUMBERS)
        self._expect(b"[$" + mark + b"#L")
        counts = self._lengths()
        starts = self._advance(counts * _NUMBERS[mark].itemsize)
        _require((self.at[:-1] <= starts[1:]).all())  # overlaps could add up to any size
        values = np.frombuffer(self._join(starts.tolist(), self.at.tolist()), _NUMBERS[mark])
        return RecordField(values, counts)

    def _join(self, starts: Iterable[int], ends: Iterable[int]) -> bytes:
        data = self.data
        return b"".join([data[start:end] for start, end in zip(starts, ends, strict=True)])

    def _digits(self, sizes: Ints, zero: int) -> Ints:
        """The next `sizes` bytes less `zero`, as rows that are padded with leading zeros."""
        starts = self._advance(sizes)
        positions = self.at[:, None] + np.arange(-sizes.max(), 0)
        digits = np.frombuffer(self.data, np.uint8)[positions].astype(np.int64) - zero
        return digits * (positions >= starts[:, None])

    def _lengths(self) -> Ints:
        lengths = self._next(">i8").astype(np.int64)
        _require(0 <= lengths.min() <= lengths.max() <= len(self.data))
        return lengths

    def _expect(self, text: bytes) -> None:
        _require(self._next(f"V{len(text)}").tobytes() == text * len(self.at))

    def _next(self, dtype: str) -> NDArray[Any]:
        size = np.dtype(dtype).itemsize
        starts = self._advance(size)
        at_every_byte = np.ndarray(len(self.data) - size + 1, dtype, self.data, strides=(1,))
        return at_every_byte[starts]

    def _advance(self, sizes: Ints | int) -> Ints:
        starts, self.at = self.at, self.at + sizes
        _require(self.at.max() <= len(self.data))
        return starts

    def _ahead(self, size: int) -> bytes:
        """What the first record holds next."""
        return self.data[self.at[0] : self.at[0] + size]

    def _key(self, start: int) -> bytes:
        """The key at `start` as it is written: L, 8 bytes of length, and the text."""
        length = int.from_bytes(self.data[start + 1 : start + 9])
        _require(self.data.startswith(b"L", start) and length < 256)
        return self.data[start : start + 9 + length]


def _place_values(base: int, digits: Ints) -> Ints:
    return base ** np.arange(digits.shape[1], dtype=np.int64)[::-1]


def _require(condition: object) -> None:
    if not condition:
        raise _UnlikeError
