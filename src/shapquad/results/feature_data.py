"""Read each feature's own values from a result's data, as numbers or as labels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Ints
from shapquad.data import ArrayTable, FrameTable, SparseTable, Table, as_table
from shapquad.data.cells import objects
from shapquad.results.result import Result
from shapquad.results.segments import MISSING as MISSING
from shapquad.results.selection import ALL, Positions

_ROWS_THAT_SHOW_A_TYPE = 100  # The first ones may be gaps.


@dataclass(frozen=True)
class FeatureData:
    """One feature's values in some rows.

    Attributes:
        numbers: The values or, if there are labels, their positions in `labels`. NaN if missing.
        labels: The categories' names, or None for a numeric feature.
        is_ordered: Whether their order is known to mean something. Only plots find that out.
    """

    numbers: NDArray[Any]
    labels: list[str] | None = None
    is_ordered: bool = False

    def texts(self, prefix: str = "") -> NDArray[np.object_]:
        """Each value as text after `prefix`. Every distinct value is formatted only once."""
        if self.labels is not None:
            texts = objects([prefix + label for label in [*self.labels, MISSING]])
            return texts[np.nan_to_num(self.numbers, nan=-1).astype(np.intp)]
        distinct, positions = np.unique(self.numbers, return_inverse=True)
        size = np.abs(distinct.astype(np.float64))
        # Six significant digits, but no exponent for an amount or a timestamp.
        whole = (size >= 1e5) & (size < (1e16 if distinct.dtype.kind == "f" else np.inf))
        template = prefix.replace("%", "%%")
        texts = np.full(len(distinct), prefix + MISSING, dtype=object)
        for part, numbers, style in (
            (whole, np.round(distinct[whole]), "%d"),
            (rest := ~whole & ~np.isnan(size), distinct[rest] + 0, "%.6g"),  # -0 + 0 is 0
        ):
            texts[part] = objects(list(map((template + style).__mod__, numbers.tolist())))
        return texts[positions]


def own_columns(result: Result) -> Ints:
    """Each feature's column in the data; -1 for a group of columns, which has no one value."""
    if result.data is None:
        return np.full(len(result.feature_names), -1)
    if result.feature_columns is None:
        return np.arange(len(result.feature_names))
    return np.array([own[0] if len(own) == 1 else -1 for own in result.feature_columns], np.intp)


def is_numeric_matrix(table: Table) -> bool:
    """Whether the table is a dense or sparse array of numbers, which can be read all at once."""
    return isinstance(table, ArrayTable | SparseTable) and table.native.dtype.kind in "iuf"


def read_feature(result: Result, feature: int, rows: Positions = ALL) -> FeatureData | None:
    """A feature's values in these rows, or None for a group."""
    column = int(own_columns(result)[feature])
    return None if column < 0 else read_column(as_table(result.data), column, rows)


def has_order(table: Table, column: int) -> bool:
    """Whether a column's labels are in an order that means something, as grades and dates are."""
    if not (isinstance(table, FrameTable) and table.is_categorical(column)):
        cells = table.rows(slice(_ROWS_THAT_SHOW_A_TYPE)).column(column)
        # Dates with a time zone, and Python's own, are objects.
        return cells.dtype.kind in "mM" or any(isinstance(cell, date) for cell in cells)
    import narwhals.stable.v2 as nw

    return nw.is_ordered_categorical(table.frame[:, column])


def read_cells(
    result: Result, rows: Ints, features: Ints
) -> Iterator[tuple[int, Ints, FeatureData | None]]:
    """For each distinct feature: it, its places in `features`, and its values in those rows."""
    if not len(features):
        return
    columns = own_columns(result)
    table = None if result.data is None else as_table(result.data)
    # One gather for all cells: 100,000 sparse columns must not cost a pass over the data each.
    gathered = None
    if table is not None and is_numeric_matrix(table):
        gathered = table.native[rows, columns[features]]
    # NumPy sorts 16-bit integers by radix, several times faster.
    order = np.argsort(features.astype(np.min_scalar_type(len(columns))), kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(features[order])) + 1):
        feature = int(features[places[0]])
        if table is None or columns[feature] < 0:
            yield feature, places, None
        elif gathered is not None:
            yield feature, places, FeatureData(gathered[places])
        else:
            yield feature, places, read_column(table, int(columns[feature]), rows[places])


def describe_cells(result: Result, rows: Ints, features: Ints) -> NDArray[np.object_]:
    """Such as "Job = freelance" for each pair of a row and a feature; a group's name alone."""
    texts = np.empty(len(features), dtype=object)
    for feature, places, column in read_cells(result, rows, features):
        name = result.feature_names[feature]
        texts[places] = str(name) if column is None else column.texts(f"{name} = ")
    return texts


def read_column(table: Table, column: int, rows: Positions = ALL) -> FeatureData:
    """One column of a table in these rows."""
    table = table.select(np.array([column])).rows(rows)
    if not table.is_categorical(0):
        values = table.column(0)
        if values.dtype.kind in "iuf":
            return FeatureData(values)
        if values.dtype.kind in "mM":
            return _read_times(values)
    codes, labels = table.labels(0)
    if not table.is_categorical(0) and all(map(_is_number, labels)):
        return FeatureData(np.array([*labels, np.nan], dtype=np.float64)[codes])
    texts = [str(label) for label in labels]
    # Categories keep their declared order, and plain text is sorted.
    ordered = list(dict.fromkeys(texts)) if table.is_categorical(0) else sorted(set(texts))
    places = {text: place for place, text in enumerate(ordered)}
    return FeatureData(np.array([*map(places.__getitem__, texts), np.nan])[codes], ordered)


def _read_times(times: NDArray[Any]) -> FeatureData:
    distinct, codes = np.unique(times, return_inverse=True)
    is_date = times.dtype.kind == "M"
    labels = np.datetime_as_string(distinct, "auto") if is_date else distinct.astype(str)
    return FeatureData(np.where(np.isnat(times), np.nan, codes), labels.tolist())


def _is_number(label: object) -> bool:
    return hasattr(label, "__float__") and not isinstance(label, str | bytes | bool | np.bool_)
