"""Single values as numbers and as labels, whichever library they came from."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Ints

# Each row's position in a list of labels (-1 if missing), and that list.
CodedLabels: TypeAlias = tuple[Ints, list[Any]]
NUMBER_KINDS = "biuf"
FEW_ROWS = 64  # up to here a Python dictionary beats the set-up of any vectorised call
_PLAIN_TYPES = frozenset({float, int, bool, type(None)})  # NumPy casts None to NaN


class NotANumberError(ValueError):
    """The value at a flat position of an array is no number."""

    def __init__(self, value: object, position: int) -> None:
        super().__init__(reprlib.repr(value.item() if isinstance(value, np.character) else value))
        self.position = position


def is_missing(value: Any) -> bool:
    """Whether a single value is None, NaN, NaT or pandas' NA."""
    if value is None or type(value).__name__ == "NAType":
        return True
    differs = value != value
    return differs is True or differs is np.True_


def as_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Convert an array to a number dtype, with NaN for missing values. Text is never parsed."""
    if values.dtype.kind in NUMBER_KINDS:
        return values
    if values.dtype.kind == "O":
        types = set(map(type, values.flat))
        try:
            if types == {int}:  # by way of float64, a cast to float32 would round twice
                return values.astype(np.int64)
            if all(map(_is_number_type, types - _PLAIN_TYPES)):
                return values.astype(np.float64)
        except OverflowError:
            pass
    numbers = [_as_number(value, position) for position, value in enumerate(values.flat)]
    return np.array(numbers, np.float64).reshape(values.shape)


def are_numbers(values: NDArray[Any]) -> bool:
    """Whether every one of these objects is a number."""
    return all(map(_is_number_type, set(map(type, values.flat))))


def _is_number_type(kind: type) -> bool:
    return kind is not np.timedelta64 and issubclass(kind, Real | Decimal | np.bool_)


def _as_number(value: Any, position: int) -> float:
    if is_missing(value):
        return np.nan
    if not _is_number_type(type(value)) or (type(value) is int and abs(value) > sys.float_info.max):
        raise NotANumberError(value, position)
    return float(value)


def cast(numbers: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Cast in one rounding. What is too large becomes infinite, as in the model libraries."""
    if numbers.dtype == dtype:
        return numbers
    with np.errstate(over="ignore"):
        return numbers.astype(dtype)


def objects(values: Sequence[Any]) -> NDArray[Any]:
    """A one-dimensional array of exactly these objects, even if they are tuples."""
    return np.fromiter(values, object, len(values))


def labels_of_list(values: Sequence[Any]) -> CodedLabels:
    """`Table.labels` for Python objects."""
    positions = dict.fromkeys(values, -1)
    labels = [label for label in positions if type(label) is str or not is_missing(label)]
    positions.update(zip(labels, range(len(labels)), strict=True))
    return np.fromiter(map(positions.__getitem__, values), np.intp, len(values)), labels


def labels_of_array(values: NDArray[Any]) -> CodedLabels:
    """`Table.labels` for a NumPy array."""
    if values.dtype.kind in "mM":  # tolist would turn nanoseconds into plain integers
        distinct, codes = np.unique(values, return_inverse=True)
        return labels_of_codes(codes, lambda used: list(distinct[used]))
    if values.dtype.kind in NUMBER_KINDS and len(values) > FEW_ROWS:
        distinct, codes = np.unique(values, return_inverse=True)
        return labels_of_codes(codes, lambda used: distinct[used].tolist())
    return labels_of_list(values.tolist())


def labels_of_codes(codes: Ints, look_up: Callable[[Ints], list[Any]]) -> CodedLabels:
    """`Table.labels` for codes (-1 if missing) into levels that may be unused, equal or missing."""
    codes = codes.astype(np.intp, copy=False)
    n_levels = int(codes.max(initial=-1)) + 1
    # Both arrays have one extra entry at the end, which the code -1 indexes.
    is_used = np.zeros(n_levels + 1, np.bool_)
    is_used[codes] = True
    used = is_used[:-1].nonzero()[0]
    positions = np.full(n_levels + 1, -1)
    positions[used], labels = labels_of_list(look_up(used))
    return positions[codes], labels
