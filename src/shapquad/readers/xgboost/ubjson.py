"""Reads Universal Binary JSON (ubjson.org), the format in which XGBoost exports a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Ints
from shapquad.lazy import cached_property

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


class RecordField:
    """One field of many records: their numbers end to end, and how many each record holds.

    The numbers may be given as a function that fetches them, since most fields are never read.
    """

    def __init__(self, values: NDArray[Any] | Callable[[], NDArray[Any]], counts: Ints) -> None:
        self._values, self.counts = values, counts

    @cached_property
    def values(self) -> NDArray[Any]:
        return self._values() if callable(self._values) else self._values


# The fields of nested objects are listed with their parent's. Strings are read as whole numbers.
RecordFields: TypeAlias = dict[str, RecordField]


def loads(data: bytes | bytearray, records_at: str) -> Any:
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
    def __init__(self, data: bytes | bytearray, records_at: bytes) -> None:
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
            except (_UnlikeError, IndexError):  # the second for a cursor beyond the end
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
        return bytes(self.data[self.at - size : self.at])


class _UnlikeError(Exception):
    """The records cannot be read in lockstep. One by one, they parse or show their fault."""


class _Lockstep:
    """Reads all records of an array at once, with one cursor for each.

    Thousands of trees have the same keys in the same order, so a step costs a few NumPy calls for
    all of them. The records are found by searching for their first key, and that guess is proven
    when each ends where the next begins. Lengths must have 64 bits, as XGBoost writes them.
    """

    def __init__(self, data: bytes | bytearray) -> None:
        self.data = data
        self.at: Ints = np.zeros(0, np.int64)

    def records(self, start: int, count: int) -> tuple[RecordFields, int]:
        """The fields of `count` records from byte `start`, and the byte after them."""
        opening, starts = b"{" + self._key(start + 1), [start]
        while len(starts) < count:
            starts.append(self.data.find(opening, starts[-1] + 1))
            _require(starts[-1] > 0)
        _require(count > 0)
        self.at = np.array(starts)
        fields = self._object(depth=0)
        # Cursors only go forward, so this also shows that no two fields overlap.
        _require(self.at[:-1].tolist() == starts[1:])
        return fields, int(self.at[-1])

    def _object(self, depth: int) -> RecordFields:
        _require(depth < _MAX_DEPTH)
        self._expect(b"{")
        fields: RecordFields = {}
        while not self.data.startswith(b"}", self.at.item(0)):
            key = self._key(self.at.item(0))
            after = self.at.item(0) + len(key)
            if self.data.startswith(b"{", after):
                self._expect(key)
                found = self._object(depth + 1)
            else:
                found = {key[9:].decode(): self._field(key, bytes(self.data[after : after + 3]))}
            _require(fields.keys().isdisjoint(found))
            fields |= found
        self._expect(b"}")
        return fields

    def _field(self, key: bytes, opening: bytes) -> RecordField:
        """The value of `key`, which starts with `opening` in the first record."""
        if opening.startswith(b"["):
            _require((mark := opening[2:]) in _NUMBERS)
            self._expect(key + b"[$" + mark + b"#L")
            counts = self._lengths()
            starts = self._advance(counts * _NUMBERS[mark].itemsize)
            return RecordField(partial(self._joined, starts, self.at, _NUMBERS[mark]), counts)
        if opening.startswith(b"S"):
            self._expect(key + b"SL")
            sizes = self._lengths()
            _require(0 < sizes.min() <= sizes.max() <= _PARAMETER_DIGITS)
            base, digits = 10, self._digits(sizes, zero=ord("0"))
            _require(digits.max() <= 9)
        else:
            self._expect(key)
            sizes = _INTEGER_SIZE[self._next("u1", 1)]
            _require(sizes.all())
            base, digits = 256, self._digits(sizes, zero=0)
            _require((digits[np.arange(len(sizes)), -sizes] < 128).all())  # no sign bit
        return RecordField(partial(_whole_numbers, base, digits), np.ones(len(sizes), np.int64))

    def _joined(self, starts: Ints, ends: Ints, dtype: np.dtype[Any]) -> NDArray[Any]:
        data, is_filled = memoryview(self.data), starts < ends
        bounds = zip(starts[is_filled].tolist(), ends[is_filled].tolist(), strict=True)
        return np.frombuffer(b"".join([data[start:end] for start, end in bounds]), dtype)

    def _digits(self, sizes: Ints, zero: int) -> Ints:
        """The next `sizes` bytes less `zero` modulo 256, as rows padded with leading zeros."""
        starts = self._advance(sizes)
        positions = self.at + np.arange(-sizes.max(), 0)[:, None]
        return ((np.frombuffer(self.data, np.uint8)[positions] - zero) * (positions >= starts)).T

    def _lengths(self) -> Ints:
        lengths = self._next(">u8", 8)
        _require(lengths.max() <= len(self.data))
        return lengths.astype(np.int64)

    def _expect(self, text: bytes) -> None:
        _require(self._next(f"V{len(text)}", len(text)).tobytes() == text * len(self.at))

    def _next(self, dtype: str, size: int) -> NDArray[Any]:
        _require(size <= len(self.data))
        at_every_byte = np.ndarray(len(self.data) - size + 1, dtype, self.data, strides=(1,))
        return at_every_byte[self._advance(size)]

    def _advance(self, sizes: Ints | int) -> Ints:
        starts, self.at = self.at, self.at + sizes
        return starts

    def _key(self, start: int) -> bytes:
        """The key at `start` as it is written: L, 8 bytes of length, and the text."""
        length = int.from_bytes(self.data[start + 1 : start + 9])
        _require(self.data.startswith(b"L", start) and length < 256)
        return bytes(self.data[start : start + 9 + length])


def _whole_numbers(base: int, digits: Ints) -> Ints:
    return digits @ base ** np.arange(digits.shape[1], dtype=np.int64)[::-1]


def _require(condition: object) -> None:
    if not condition:
        raise _UnlikeError
