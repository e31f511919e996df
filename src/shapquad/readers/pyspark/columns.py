"""What Spark's feature stages make of a table, in NumPy, so that no JVM is needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import FrameTable, Table
from shapquad.models.recoding import Categories


@dataclass(frozen=True, eq=False)
class Column:
    """One number for each row, made from the input `source`.

    Attributes:
        step: Makes it of the `parent` column's numbers, or else of the input's labels. Without a
            step it is the input's own number.
    """

    source: int
    step: Callable[..., Floats] | None = None
    parent: Column | None = None

    def then(self, step: Callable[[Floats, Table, int], Floats]) -> Column:
        return Column(self.source, step, self)


@dataclass(frozen=True, eq=False)
class StageEncoder:
    """Makes the `columns` that the trees read. The `checked` ones refuse what Spark refuses."""

    columns: tuple[Column, ...]
    checked: tuple[Column, ...]

    def __call__(self, table: Table) -> Floats:
        made: dict[Column, Floats] = {}
        encoded = np.empty((table.n_rows, len(self.columns)), order="F")
        for column in self.checked:
            _numbers(column, table, made)
        for at, column in enumerate(self.columns):
            encoded[:, at] = _numbers(column, table, made)
        return encoded


def _numbers(column: Column, table: Table, made: dict[Column, Floats]) -> Floats:
    if column not in made:
        if column.step is None:
            made[column] = table.numbers(np.array([column.source]), np.float64)[:, 0]
        elif column.parent is None:
            made[column] = column.step(table, column.source)
        else:
            made[column] = column.step(_numbers(column.parent, table, made), table, column.source)
    return made[column]


def label_codes(labels: list[str], keeps_invalid: bool) -> Categories:
    """A StringIndexer's recoding. It spells numbers as text, and gives others the next code."""
    codes: dict[Any, float] = {label: code for code, label in enumerate(labels)}
    numbers = [number_of_label(label) for label in labels]
    if None not in numbers:
        codes |= {float(np.float32(n)): code for code, n in enumerate(numbers) if type(n) is float}
        codes |= {number: code for code, number in enumerate(numbers)}
    return Categories(codes, *(2 * [len(labels)] if keeps_invalid else [np.nan, np.nan]))


def number_of_label(label: str) -> float | None:
    """The number that Spark would spell like this, if any."""
    try:
        number = float(label) if "." in label else int(label)
    except ValueError:
        return None
    return number if "." in label or str(number) == label else None


def refuse_missing(stage: str, x: Floats, table: Table, source: int) -> Floats:
    """Earlier steps have turned whatever the stage takes for invalid into NaN."""
    if np.isnan(x).any():
        raise ValueError(
            f"The pipeline's {stage} makes no prediction for the missing or unseen values in "
            f"{table.describe_column(source)}. Fill them in or drop those rows, or fit the stage "
            f'with handleInvalid="keep".'
        )
    return x


def imputed(marker: float, surrogate: float, x: Floats, table: Table, source: int) -> Floats:
    """An Imputer keeps a column's type, so one of integers gets the surrogate's whole part."""
    filling = np.trunc(surrogate) if holds_integers(table, source) else surrogate
    return np.where(np.isnan(x) | (x == marker), filling, x)


def holds_integers(table: Table, column: int) -> bool:
    if isinstance(table, FrameTable):
        return table.frame.schema.dtypes()[column].is_integer()
    return table.native.dtype.kind in "iu"


def scaled(centre: float, scale: float, shift: float, x: Floats, *_: Any) -> Floats:
    return (x - centre) * scale + shift


def recoded(codes: Mapping[float, int], unseen: float, x: Floats, *_: Any) -> Floats:
    distinct, position = np.unique(x, return_inverse=True)
    return np.array([codes.get(number, unseen) for number in distinct.tolist()], float)[position]


def in_range(n_categories: int, unseen: float, x: Floats, *_: Any) -> Floats:
    return np.where((x >= 0) & (x < n_categories), np.trunc(x), unseen)


def equals(category: int, x: Floats, *_: Any) -> Floats:
    return (x == category).astype(np.float64)


def whole_only(x: Floats, *_: Any) -> Floats:
    """To a categorical split, 1.5 is an unknown category, and not category 1."""
    return np.where(x == np.trunc(x), x, np.nan)
