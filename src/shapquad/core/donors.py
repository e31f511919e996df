"""Makes up rows to swap inputs with, for when the explained rows are too few or too alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from datetime import date, timedelta
from enum import Enum, auto
from functools import partial
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from shapquad.arrays import Floats
from shapquad.data import ArrayTable, FrameTable, Table, as_table
from shapquad.data.cells import is_missing, objects
from shapquad.data.convert import as_dense

_N_DONORS = 64
_UNKNOWN_LABEL = "?"
_LONGEST_SHIFT = 3 * 366 * 24 * 3600  # in seconds: every part of a date can change


class _Change(Enum):
    GENTLE = auto()  # numbers are scaled, dates shifted, and categories get other levels
    HARSH = auto()  # numbers become 0, or cross far thresholds
    KNOWN = auto()  # text becomes other labels that the steps seem to know
    UNKNOWN = auto()  # text becomes a label that no step knows
    MISSING = auto()  # labels are left out


def made_up_donors(
    rows: Table, columns: list[int], likely_labels: Sequence[Sequence[str]]
) -> Iterator[Callable[[], Table | None]]:
    """Makers of copies of these rows with other cells in these columns, or of None if no cell is.

    Any of them may be impossible in its container, or refused by the model.
    """
    copies, rng = rows.rows(np.arange(_N_DONORS) % rows.n_rows), np.random.default_rng(0)
    for change in _Change:
        if change is _Change.KNOWN:
            yield partial(_with_known_labels, copies, columns, likely_labels, rng)
        elif isinstance(copies, FrameTable):
            yield partial(_changed_frame, copies, columns, change, rng)
        else:
            yield partial(_changed_array, copies, columns, change, rng)


def _with_known_labels(
    rows: Table, columns: list[int], lists: Sequence[Sequence[str]], rng: np.random.Generator
) -> Table | None:
    """A column takes its labels from the shortest list that holds the one in its first row."""
    drawn = {}
    for column in columns if lists else ():
        own = rows.column(column)[0]
        is_text = isinstance(own, str) and not rows.is_categorical(column)
        if is_text and (fitting := [each for each in lists if own in each]):
            drawn[column] = _drawn_from(min(fitting, key=len), rng)
    if not drawn:
        return None
    if not isinstance(rows, FrameTable):
        cells = rows.native.astype(object)
        for column, new in drawn.items():
            cells[:, column] = new
        return ArrayTable(cells, rows.names, rows.is_loose)
    frame, everywhere = nw.maybe_reset_index(rows.frame), list(range(_N_DONORS))
    changed = [frame[:, column].scatter(everywhere, new) for column, new in drawn.items()]
    return as_table(frame.with_columns(changed).to_native())


def _drawn_from(labels: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    """One label for each donor, with as many different ones as there can be."""
    order = rng.permutation(max(_N_DONORS, len(labels)))[:_N_DONORS]
    return [labels[at % len(labels)] for at in order]


def _other_numbers(numbers: Floats, change: _Change, rng: np.random.Generator) -> Floats:
    numbers, count = np.nan_to_num(numbers), len(numbers)
    if change is _Change.GENTLE:
        return np.where(numbers == 0, 1.0, numbers) * 4 ** rng.uniform(-1, 1, count)
    return (numbers + rng.integers(3, size=count)) * rng.choice([0, 1, 30], count)


def _other_dates(dates: list[Any], rng: np.random.Generator) -> list[Any]:
    shifts = rng.integers(-_LONGEST_SHIFT, _LONGEST_SHIFT, len(dates)).tolist()
    return [
        own if is_missing(own) else own + timedelta(seconds=shift)
        for own, shift in zip(dates, shifts, strict=True)
    ]


def _changed_array(
    rows: Table, columns: list[int], change: _Change, rng: np.random.Generator
) -> Table | None:
    cells, is_changed = as_dense(rows.native).copy(), False
    for column in (cells[:, at] for at in columns):
        known = [cell for cell in column.tolist() if not is_missing(cell)]
        is_numeric = all(isinstance(cell, Real | np.bool_) for cell in known)
        if is_numeric and change in (_Change.GENTLE, _Change.HARSH):
            column[:] = _other_numbers(column.astype(np.float64), change, rng)
        elif known and change is _Change.GENTLE and all(isinstance(cell, date) for cell in known):
            column[:] = objects(_other_dates(column.tolist(), rng))
        elif change is _Change.UNKNOWN and cells.dtype.kind in "OU" and not (known and is_numeric):
            column[:] = _UNKNOWN_LABEL
        elif change is _Change.MISSING and cells.dtype.kind == "O" and not is_numeric:
            column[:] = np.nan
        else:
            continue
        is_changed = True
    return ArrayTable(cells, rows.names, rows.is_loose) if is_changed else None


def _changed_frame(
    rows: FrameTable, columns: list[int], change: _Change, rng: np.random.Generator
) -> Table | None:
    frame, changed = nw.maybe_reset_index(rows.frame), []
    schema, everywhere = list(frame.schema.items()), list(range(rows.n_rows))
    for position in columns:
        name, kind = schema[position]
        cells: list[Any]
        if kind.is_numeric() or kind == nw.Boolean:
            if change in (_Change.GENTLE, _Change.HARSH):
                own = rows.numbers(np.array([position]), np.float64)[:, 0]
                numbers = _other_numbers(own, change, rng)
                if not kind.is_float():  # whole numbers must fit even the narrowest type
                    highest = 1 if kind == nw.Boolean else max(127, *own)
                    numbers = numbers.round().clip(min(0, *own), highest)
                series = nw.new_series(name, numbers, backend=frame.implementation)
                changed.append(series.cast(kind))
            continue
        if change is _Change.GENTLE and kind in (nw.Date, nw.Datetime):
            cells = _other_dates(frame.get_column(name).to_list(), rng)
        elif change is _Change.GENTLE and (levels := rows.levels(position)):
            cells = _drawn_from(levels, rng)
        elif change is _Change.UNKNOWN and kind in (nw.String, nw.Object):
            cells = [_UNKNOWN_LABEL] * _N_DONORS
        elif change is _Change.MISSING:
            cells = [None] * _N_DONORS
        else:
            continue
        changed.append(frame.get_column(name).scatter(everywhere, cells))
    return as_table(frame.with_columns(changed).to_native()) if changed else None
