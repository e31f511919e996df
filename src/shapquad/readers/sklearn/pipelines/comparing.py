"""Compares what a pipeline's steps made in two runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.data import SparseTable, Table, is_sparse

# The rounding allowed between two runs, as a share of a column's largest number. A float32 matrix
# product may round differently in another batch.
_TOLERANCE = 1e-5


def differing_columns(first: Any, second: Any) -> Ints:
    """Where two matrices of numbers, dense or sparse, differ."""
    if is_sparse(first) or is_sparse(second):
        from scipy.sparse import csr_array

        first, second = csr_array(first), csr_array(second)
        size, gap = (abs(m).max(axis=0).toarray().ravel() for m in (first, first - second))
        return np.flatnonzero(gap > _TOLERANCE * size)
    size = np.abs(first).max(axis=0, initial=0, where=np.isfinite(first))
    is_same = np.isclose(first, second, rtol=0, atol=_TOLERANCE * size, equal_nan=True)
    return np.flatnonzero(~is_same.all(axis=0))


def tables_differ(first: Table, second: Table) -> bool:
    """Whether two tables of one shape differ in a number or a label."""
    if isinstance(first, SparseTable):
        return len(differing_columns(first.native, second.native)) > 0
    columns = np.arange(first.n_columns)
    try:
        numbers = [table.numbers(columns, np.float64) for table in (first, second)]
    except ValueError:  # there is text, so look at each column on its own
        if len(columns) > 1:
            return any(tables_differ(first.select(c), second.select(c)) for c in columns[:, None])
        return _each_label(first) != _each_label(second)
    return len(differing_columns(*numbers)) > 0


def _each_label(column: Table) -> list[Any]:
    positions, labels = column.labels(0)
    return [None if position < 0 else labels[position] for position in positions.tolist()]
