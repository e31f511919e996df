"""Fingerprints of models and tables, which are the same in every process and after pickling.

They tell a mix-up or a refit. They are no defence against forgery.
"""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import hashlib
import sys
import sysconfig
import types
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats
from shapquad.data import SparseTable, Table, is_sparse

_DIGITS = 32
_PLAIN = frozenset({type(None), bool, int, float, complex, str, range, slice, type(...)})
# SHA-256 of all nodes would add a tenth to the time of reading a model. So each block of 64-bit
# words is first reduced to one, and enough blocks are taken at once to fill a fast cache.
_BLOCK_WORDS, _BLOCKS_AT_ONCE = 512, 64
# What these hold changes with every use, and is no part of a model.
_BOOKKEEPING = frozenset({"_thread", "threading", "logging"})


def fingerprint(*parts: Any) -> str | None:
    """The fingerprint of all that these objects hold, or None if some of it cannot be seen."""
    try:
        return _Digest().of(parts)
    except Exception:  # a connection or a native handle, or whatever the user's __getstate__ raises
        return None


def table_fingerprint(table: Table, weights: Floats) -> str | None:
    """The fingerprint of weighted rows, which is the same in any kind of array or data frame."""
    if isinstance(table, SparseTable):
        return fingerprint(table.native, weights)
    return fingerprint([_cells(table, column) for column in range(table.n_columns)], weights)


def _cells(table: Table, column: int) -> Any:
    with suppress(ValueError):
        numbers = table.numbers(np.array([column]), np.float64)[:, 0]
        return np.where(np.isnan(numbers), np.nan, numbers + 0.0)  # one kind of NaN and of zero
    try:
        codes, labels = table.labels(column)
    except ValueError:  # cells that hold lists
        return table.column(column)
    texts = np.array(list(map(str, labels)), object)
    distinct, places = np.unique(texts, return_inverse=True)
    return distinct.tolist(), np.append(places, -1).astype(np.int64)[codes]


class _Digest:
    """Walks objects as pickle does, but whether two equal parts are one object makes no difference.

    Of our own classes it takes the attributes that `fingerprinted` names, or else a dataclass's
    fields. That leaves out caches.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}

    def of(self, part: Any) -> str:
        if known := self._known.get(id(part)):
            return known[1]
        kind = type(part)
        self._known[id(part)] = part, "cycle"  # kept, so that its id is not given out again
        if kind is np.ndarray and not (part.dtype.hasobject or part.dtype.names):
            content = _array_bytes(part)
        elif kind is bytes or kind is bytearray:
            content = part
        else:
            texts = [repr(p) if type(p) in _PLAIN else self.of(p) for p in self._parts(part)]
            content = ",".join(texts).encode(errors="backslashreplace")
        digest = hashlib.sha256(content).hexdigest()[:_DIGITS]
        self._known[id(part)] = part, digest
        return digest

    def _parts(self, part: Any) -> Any:
        kind: type = type(part)
        if kind is tuple or kind is list:
            return part
        if kind is dict:
            return [each for item in part.items() for each in item]
        if (names := _attributes_of(kind)) is not None:
            return [kind.__name__, *(getattr(part, name) for name in names)]
        if isinstance(part, np.generic | np.dtype):
            return [str(part)]
        if kind is np.ndarray:  # field by field, as the padding between fields is arbitrary
            names = part.dtype.names
            return [part[name] for name in names] if names else [*part.shape, *part.flat]
        if isinstance(part, set | frozenset):
            return sorted(self.of((member,)) for member in part)
        if isinstance(part, types.FunctionType | types.CodeType | types.ModuleType | type):
            return _parts_of_code(part)
        if is_sparse(part):
            rows = part.tocsr().sorted_indices()
            return [
                rows.shape,
                rows.data,
                *(a.astype(np.int64) for a in (rows.indices, rows.indptr)),
            ]
        if kind.__module__ in _BOOKKEEPING:
            return []
        if kind.__name__ in ("KDTree", "BallTree") and kind.__module__.startswith("sklearn."):
            # Their state also counts the queries so far.
            return [np.asarray(part.data), np.asarray(part.sample_weight)]
        reduce: Any = copyreg.dispatch_table.get(kind)
        reduced = reduce(part) if reduce else part.__reduce_ex__(4)
        if isinstance(reduced, str):  # the name of a global
            return [reduced]
        _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict:  # attributes may be set in any order
            state = {name: state[name] for name in sorted(state, key=str)}
        return [kind, arguments, state, list(items or ()), list(pairs or ())]


def _parts_of_code(code: Any) -> list[Any]:
    """A library's class or function counts by its name, and the user's own by what it does."""
    if isinstance(code, types.ModuleType):
        return [code.__name__]
    if isinstance(code, types.CodeType):
        return [code.co_code, code.co_consts, code.co_names]
    is_own = not _is_library(code.__module__)
    if isinstance(code, type):
        members = sorted(vars(code).items()) if is_own else []
        return [code.__qualname__, *(own for _, own in members if type(own) is types.FunctionType)]
    parts = [code.__qualname__, *(cell.cell_contents for cell in code.__closure__ or ())]
    if is_own:
        used = [code.__globals__.get(name) for name in _names_in(code.__code__)]
        parts += [code.__code__, code.__defaults__, code.__kwdefaults__, used]
    return parts


def _names_in(code: types.CodeType) -> list[str]:
    inner = (own for own in code.co_consts if isinstance(own, types.CodeType))
    loaded = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return [*loaded, *(name for own in inner for name in _names_in(own))]


@cache
def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package == "shapquad" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return "-packages" in file or file.startswith(sysconfig.get_path("platlib"))


@cache
def _attributes_of(kind: type) -> tuple[str, ...] | None:
    """Only for our own classes, since others may learn attributes that are no fields."""
    if not kind.__module__.startswith("shapquad."):
        return None
    if hasattr(kind, "fingerprinted") or not dataclasses.is_dataclass(kind):
        return getattr(kind, "fingerprinted", None)
    return tuple(field.name for field in dataclasses.fields(kind))


def _array_bytes(array: NDArray[Any]) -> bytes:
    """Bytes that stand for an array: its own if they are few, else one word for each block.

    A block's word is the sum of key * word modulo 2^64, for fixed odd keys. A change in the top
    bits alone would often cancel, so a float's top half is first mixed into its bottom half.
    """
    heading = f"{array.dtype.kind}{array.itemsize}{array.shape}".encode()
    if array.nbytes < 2 * 8 * _BLOCK_WORDS:
        return heading + array.tobytes()
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    n_whole = len(content) - len(content) % (8 * _BLOCK_WORDS)
    blocks = content[:n_whole].view("<u8").reshape(-1, _BLOCK_WORDS)
    sums = np.empty(len(blocks), "<u8")
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        words = blocks[start : start + _BLOCKS_AT_ONCE]
        if array.dtype.kind != "i" or array.itemsize != 8:
            tops = words >> 32
            words = np.bitwise_xor(tops, words, out=tops)
        np.einsum("bw,w->b", words, _keys(), out=sums[start : start + _BLOCKS_AT_ONCE])
    return heading + sums.tobytes() + content[n_whole:].tobytes()


@cache
def _keys() -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(b"shapquad").digest(8 * _BLOCK_WORDS), "<u8") | 1
