"""Transforms a single row without running the steps, which take milliseconds for any one call.

This is for pipelines that only select, impute, scale and encode labels. What those steps make of a
cell does not depend on the row's other cells, as long as they compute in float64. A number goes
through the scalers' operations, in their order, and so is rounded as they round it. A label, a
whole number or a gap gives what it gave in an earlier row. Any other row goes through the steps.
The guard always runs them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from shapquad.arrays import Floats, Ints
from shapquad.data import ArrayTable, SparseTable, Table
from shapquad.data.cells import is_missing
from shapquad.data.convert import as_dense
from shapquad.lazy import RecentlyUsed
from shapquad.readers.sklearn.pipelines.lineage import Lineage
from shapquad.readers.sklearn.pipelines.steps import (
    LABEL_ENCODERS,
    every_step,
    only_selects,
    plain_class,
)

_CONTAINERS = ("ColumnTransformer", "Pipeline")
# These are all taken as float64. The width in which a narrower number is scaled can depend on the
# gaps in other columns.
_WIDE_NUMBERS = frozenset({float, int, np.float64, np.int64, np.int32})
_LARGEST_EXACT = 2**53  # float64 holds every integer up to here
_MOST_COLUMNS = 200  # going through more cells takes longer than a scaler takes for an array
_NUMBERS_TO_KEEP = 2**17  # for each raw column, which is 1 MB
_NUMBERS_PER_ENTRY = 32  # what an entry takes beside its numbers
_KINDS_TO_KEEP = 4  # of row: a missing value can change its column's type


def works_cell_by_cell(steps: list[Any]) -> bool:
    """Whether `LoneRows` can stand in for these fitted steps.

    Even NumPy's functions will not do: `np.reciprocal` gives 0 for the integer 2, and 0.5 if a gap
    in another column makes it a float.
    """
    inside = list(every_step(steps))
    # A frozen step can be in two places, and the lineage knows the columns of only one.
    return len(set(map(id, inside))) == len(inside) and all(
        plain_class(step) in (*_CONTAINERS, *_SCALERS, *LABEL_ENCODERS, "SimpleImputer")
        or _passes_columns_on(step)
        for step in inside
    )


class LoneRows:
    """`sources` holds the raw column behind each column that the `steps` make."""

    def __init__(self, steps: list[Any], lineage: Lineage, sources: Ints) -> None:
        n_inputs = len(lineage.needs.needs)
        self._sources, self._operations = sources, list[tuple[np.ufunc, Ints, Floats]]()
        is_only_scaled, is_read = np.ones(n_inputs, bool), np.zeros(n_inputs, bool)
        for step in every_step(steps):
            # The lineage skips a branch that makes no columns.
            if (read := lineage.reads.get(id(step))) is None:
                continue
            is_read[read] |= plain_class(step) not in _CONTAINERS
            if (operations := _operations_of(step, step is steps[-1])) is None:
                is_only_scaled[read] = False
            else:
                self._operations += [(ufunc, read, operand) for ufunc, operand in operations]
        self._is_only_scaled = is_only_scaled.tolist()
        self._columns = np.flatnonzero(is_read).tolist()  # the others may hold anything
        self._places: dict[int, Ints] = {}  # of what is made of a raw column
        self._seen = RecentlyUsed[Hashable, "_Seen"](_KINDS_TO_KEEP)

    def __call__(self, row: Table, transform: Callable[[Table], Table]) -> Table:
        """What `transform` makes of a row."""
        if isinstance(row, SparseTable) or len(self._columns) > _MOST_COLUMNS:
            return transform(row)
        numbers, keys, types = np.zeros(len(self._is_only_scaled)), dict[int, Any](), []
        for column in self._columns:
            types.append(type(cell := _cell(row, column)))
            if self._is_only_scaled[column] and _is_plain_number(cell):
                numbers[column] = cell
            elif isinstance(cell, np.number) and type(cell) not in _WIDE_NUMBERS:
                return transform(row)
            elif is_missing(cell):
                keys[column] = type(cell)
            elif _is_likely_to_recur(cell):
                keys[column] = type(cell), cell
            else:
                return transform(row)
        for ufunc, read, operand in self._operations:
            numbers[read] = ufunc(numbers[read], operand)
        # The types of all columns together decide the type of what the steps make.
        kind: Any = row.signature, isinstance(row, ArrayTable) and tuple(types)
        seen = self._seen.get(kind, _Seen)
        if (recalled := self._recall(seen, numbers, keys)) is not None:
            return SparseTable(csr_array(recalled)) if seen.is_sparse else ArrayTable(recalled)
        made = transform(row)
        self._note(seen, numbers, keys, made)
        return made

    def _recall(self, seen: _Seen, numbers: Floats, keys: dict[int, Any]) -> Floats | None:
        if not seen.is_confirmed or seen.is_refuted:
            return None
        made = numbers[self._sources]
        for column, key in keys.items():
            if (known := seen.made_of.get(column, {}).get(key)) is None:
                return None
            made[self._places[column]] = known
        return made[None]

    def _note(self, seen: _Seen, numbers: Floats, keys: dict[int, Any], made: Table) -> None:
        """Keep what the steps made of each cell, and give up if the operations did not give it."""
        is_sparse, native = isinstance(made, SparseTable), made.native
        # `__call__` would give back neither a sparse matrix's stored zeros nor a frame.
        is_plain = native.data.all() if is_sparse else type(native) is np.ndarray and not made.names
        if not (is_plain and native.dtype == np.float64):
            seen.is_refuted = True
            return
        values = np.array(as_dense(native)[0])
        by_operations = ~np.isin(self._sources, list(keys))
        if (values != numbers[self._sources])[by_operations].any():
            seen.is_refuted = True
            return
        for column, key in keys.items():
            if column not in self._places:
                self._places[column] = np.flatnonzero(self._sources == column)
            places, known = self._places[column], seen.made_of.setdefault(column, {})
            if len(known) * (len(places) + _NUMBERS_PER_ENTRY) < _NUMBERS_TO_KEEP:
                known[key] = values[places]
        seen.is_sparse, seen.is_confirmed = is_sparse, True


class _Seen:
    """What the steps have made of rows of one kind.

    Attributes:
        made_of: For each raw column, what they made of each label, whole number or gap.
        is_confirmed, is_refuted: Whether some row came out as the operations give it, and whether
            some row did not.
    """

    def __init__(self) -> None:
        self.made_of: dict[int, dict[Hashable, Floats]] = {}
        self.is_sparse = self.is_confirmed = self.is_refuted = False


def _cell(row: Table, column: int) -> Any:
    if row.is_categorical(column):  # `column` would convert all of its levels
        return next(iter(row.labels(column)[1]), None)
    return row.column(column)[0]


def _is_likely_to_recur(cell: Any) -> bool:
    if isinstance(cell, float):
        return cell.is_integer()
    return isinstance(cell, str | int | np.integer | np.bool_)


def _is_plain_number(cell: Any) -> bool:
    return type(cell) in _WIDE_NUMBERS and -_LARGEST_EXACT < cell < _LARGEST_EXACT


def _passes_columns_on(step: Any) -> bool:
    return only_selects(step) or (plain_class(step) == "FunctionTransformer" and step.func is None)


def _operations_of(step: Any, is_last: bool) -> list[tuple[np.ufunc, Floats]] | None:
    """What the step itself does to finite numbers. None if unknown, or if it may copy a column."""
    kind = plain_class(step)
    if kind == "ColumnTransformer":
        read = [column for own in step._transformer_to_input_indices.values() for column in own]
        # Scalers round a sparse matrix in another way.
        is_plain = not step.transformer_weights and (is_last or not step.sparse_output_)
        return [] if is_plain and len(set(read)) == len(read) else None
    if kind == "SimpleImputer":
        return [] if is_missing(step.missing_values) and not step.add_indicator else None
    if kind == "Pipeline" or _passes_columns_on(step):
        return []
    if kind not in _SCALERS or getattr(step, "clip", False):
        return None
    return [(ufunc, operand) for ufunc, operand in _SCALERS[kind](step) if operand is not None]


_SCALERS: dict[str | None, Callable[[Any], list[tuple[np.ufunc, Any]]]] = {
    "StandardScaler": lambda s: [
        (np.subtract, s.mean_ if s.with_mean else None),
        (np.divide, s.scale_ if s.with_std else None),
    ],
    "RobustScaler": lambda s: [(np.subtract, s.center_), (np.divide, s.scale_)],
    "MaxAbsScaler": lambda s: [(np.divide, s.scale_)],
    "MinMaxScaler": lambda s: [(np.multiply, s.scale_), (np.add, s.min_)],
}
