"""CatBoost's hashes. A model holds no labels, only these.

A label's hash is the low half of the 64-bit CityHash 1.0 (Pike and Alakuijala) of its text. Texts
of one length take the same steps, so each length is one pass over arrays, whose uint64 arithmetic
wraps as the hash needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Words: TypeAlias = NDArray[np.uint64]

# The multipliers that define the hashes.
_K0 = np.uint64(0xC3A5C85C97CB3127)
_K1 = np.uint64(0xB492B66FBE98F273)
_K2 = np.uint64(0x9AE16A3B2F90404F)
_K3 = np.uint64(0xC949D7C7509E6557)
_PAIR = np.uint64(0x9DDFEA08EB382D69)
_EXTEND = np.uint64(0x4906BA494954CB65)
_BLOCK = 64  # the bytes that one round takes from a long text


def hash_texts(texts: Sequence[bytes]) -> NDArray[np.int32]:
    """The hash of each label's text."""
    by_length: dict[int, list[int]] = {}
    for position, text in enumerate(texts):
        by_length.setdefault(len(text), []).append(position)
    hashes = np.empty(len(texts), np.uint64)
    for length, positions in by_length.items():
        group = _Texts(b"".join([texts[p] for p in positions]), len(positions), length)
        hashes[positions] = _city_hash(group)
    return hashes.astype(np.int32)


def extend_key(keys: Words, parts: NDArray[np.int32]) -> Words:
    """The key of a combination, from the key of its earlier members and one more hash or bit."""
    return _EXTEND * (keys + _EXTEND * parts.astype(np.uint64))


@dataclass(frozen=True)
class _Texts:
    """`count` texts of `length` bytes, end to end."""

    data: bytes
    count: int
    length: int

    def at(self, offset: int, dtype: str = "<u8") -> Words:
        """Each text's number at a byte offset, which counts from the end if negative."""
        view = np.ndarray(self.count, dtype, self.data, offset % self.length, (self.length,))
        return view.astype(np.uint64)


def _city_hash(texts: _Texts) -> Words:
    n, at = texts.length, texts.at
    if n == 0:
        return np.full(texts.count, _K2)
    if n < 4:
        head, tail = at(0, "u1") + (at(n // 2, "u1") << 8), n + (at(-1, "u1") << 2)
        return _fold(head * _K2 ^ tail * _K3) * _K2
    if n <= 8:
        return _mix(n + (at(0, "<u4") << 3), at(-4, "<u4"))
    if n <= 16:
        return _mix(at(0), _rotate(at(-8) + n, n)) ^ at(-8)
    if n <= 32:
        first, second, last = at(0) * _K1, at(8), at(-8) * _K2
        return _mix(
            _rotate(first - second, 43) + _rotate(last, 30) + at(-16) * _K0,
            first + _rotate(second ^ _K3, 20) - last + n,
        )
    if n <= _BLOCK:
        head_sum, head_turns = _digest_half(texts, 8, at(0) + (n + at(-16)) * _K0, at(24))
        tail_sum, tail_turns = _digest_half(texts, -24, at(16) + at(-32), at(-8))
        mixed = _fold((head_sum + tail_turns) * _K2 + (tail_sum + head_turns) * _K0)
        return _fold(mixed * _K0 + head_turns) * _K2
    return _hash_long(texts)


def _digest_half(texts: _Texts, offset: int, seed: Words, salt: Words) -> tuple[Words, Words]:
    partial = seed + texts.at(offset)
    total = partial + texts.at(offset + 8)
    turns = _rotate(seed + salt, 52) + _rotate(seed, 37) + _rotate(partial, 7) + _rotate(total, 31)
    return total + salt, turns


def _hash_long(texts: _Texts) -> Words:
    """The state x, y, z, v, w starts from the last block, then takes in each earlier one."""
    at, length = texts.at, np.full(texts.count, texts.length, np.uint64)
    y = at(-16) ^ _K1
    v = _digest_block(texts, -64, length, y)
    w = _digest_block(texts, -32, length * _K1, np.full(texts.count, _K0))
    z = (at(-56) ^ _K0) + _fold(v[1]) * _K1
    x, y = _rotate(z + at(0), 39) * _K1, _rotate(y, 33) * _K1
    for start in range(0, texts.length - _BLOCK, _BLOCK):
        x = _rotate(x + y + v[0] + at(start + 16), 37) * _K1 ^ w[1]
        y = _rotate(y + v[1] + at(start + 48), 42) * _K1 ^ v[0]
        z = _rotate(z ^ w[0], 33)
        v = _digest_block(texts, start, v[1] * _K1, x + w[0])
        w = _digest_block(texts, start + 32, z + w[1], y)
        x, z = z, x
    return _mix(_mix(v[0], w[0]) + _fold(y) * _K1 + z, _mix(v[1], w[1]) + x)


def _digest_block(texts: _Texts, offset: int, seed: Words, salt: Words) -> tuple[Words, Words]:
    partial, last = seed + texts.at(offset), texts.at(offset + 24)
    total = partial + texts.at(offset + 8) + texts.at(offset + 16)
    return total + last, _rotate(salt + partial + last, 21) + _rotate(total, 44) + partial


def _mix(low: Words, high: Words) -> Words:
    return _fold((high ^ _fold((low ^ high) * _PAIR)) * _PAIR) * _PAIR


def _fold(words: Words) -> Words:
    return words ^ words >> np.uint64(47)


def _rotate(words: Words, bits: int) -> Words:
    return words >> np.uint64(bits) | words << np.uint64(64 - bits)
