"""Finds the rows of a table that repeat others in some columns.

Cells are alike only if no code could tell them apart. So 0.0 differs from -0.0, and None from NaN.
"""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Ints
from shapquad.data.table import SparseTable, Table


def distinct_rows(table: Table, columns: Ints) -> tuple[Ints, Ints]:
    """The first row of each kind, in the table's order, and each row's position among those.

    Sparse rows always count as distinct.
    """
    each, kinds = np.arange(table.n_rows), np.zeros(table.n_rows, np.intp)
    if table.n_rows < 2 or isinstance(table, SparseTable):
        return each, each
    shared: Ints = each  # the rows that are still of one kind with another
    for column in columns.tolist():
        codes = cell_codes(table.select(np.array([column])).rows(shared), 0)
        _, kinds, counts = np.unique(kinds * (codes.max() + 1) + codes, False, True, True)
        is_shared = counts[kinds] > 1
        if not is_shared.any():
            return each, each
        shared, kinds = shared[is_shared], kinds[is_shared]
    _, firsts, kinds = np.unique(kinds, True, True)
    first_alike = each.copy()
    first_alike[shared] = shared[firsts[kinds]]
    return np.unique(first_alike, return_inverse=True)


def without_repeats(table: Table, columns: Ints) -> Table:
    firsts = distinct_rows(table, columns)[0]
    return table.rows(firsts) if len(firsts) < table.n_rows else table


def cell_codes(table: Table, column: int) -> Ints:
    """Numbers from 0 that are equal only where the cells are alike. Lists never are."""
    # Text is slow to make into an array, so one cell is looked at first.
    if not isinstance(table.rows(slice(1)).column(column)[0], str):
        cells = table.column(column)
        if cells.dtype.kind in "biufmM" and cells.itemsize <= 8:
            return np.unique(cells.view(f"u{cells.itemsize}"), return_inverse=True)[1]
    try:
        codes, labels = table.labels(column)
    except ValueError:
        return np.arange(table.n_rows)
    codes, are_texts = codes.astype(np.intp) + 1, all(isinstance(own, str) for own in labels)
    if len(doubtful := np.flatnonzero((codes == 0) | (not are_texts))):
        spellings = [repr(cell) for cell in table.rows(doubtful).column(column).tolist()]
        keys = np.unique(spellings, return_inverse=True)[1] * (len(labels) + 1) + codes[doubtful]
        codes[doubtful] = len(labels) + 1 + np.unique(keys, return_inverse=True)[1]
    return codes
