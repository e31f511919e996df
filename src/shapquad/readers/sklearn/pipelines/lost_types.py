"""What rows of floats may have been before their columns were given one type.

`X.iloc[0]` and `X.to_numpy()` turn the integer 7 beside a float into 7.0. A step that makes text of
it then sees another label, and a fitted pipeline does not record which type it was trained on.
"""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data import ArrayTable, Table, as_table

_LARGEST_INTEGER = 2.0**63  # that int64 holds, exclusive


def other_readings(
    table: Table, names: tuple[str, ...] | None, column_sets: list[Ints]
) -> Iterator[tuple[Ints, Table]]:
    """For each set of columns, those that may have had another type, and the table with that type.

    Nothing for a table whose types the caller chose: a frame, or an array for steps fitted on one.
    """
    everything = np.arange(table.n_columns)
    is_in_doubt = table.is_loose or (isinstance(table, ArrayTable) and names is not None)
    if not (is_in_doubt and all(table.column(c).dtype.kind == "f" for c in everything.tolist())):
        return
    numbers = table.numbers(everything, np.float64)
    is_whole = ((numbers == np.trunc(numbers)) & (abs(numbers) < _LARGEST_INTEGER)).all(axis=0)
    is_binary = ((numbers == 0) | (numbers == 1)).all(axis=0)
    for columns in column_sets:
        if len(whole := columns[is_whole[columns]]):
            yield whole, _replaced(numbers, names, whole, numbers[:, whole].astype(np.int64))
        if len(binary := columns[is_binary[columns]]):
            # As objects, since NumPy would take the logarithm of its own truth values in float16.
            truths = (numbers[:, binary] == 1).astype(object)
            yield binary, _replaced(numbers, names, binary, truths)


def _replaced(numbers: Floats, names: tuple[str, ...] | None, columns: Ints, values: Any) -> Table:
    if names is None or not find_spec("pandas"):
        cells = numbers.astype(object)
        cells[:, columns] = values
        return ArrayTable(cells)
    import pandas as pd

    by_name = dict(zip(names, numbers.T, strict=True))
    by_name.update(zip((names[column] for column in columns), values.T, strict=True))
    return as_table(pd.DataFrame(by_name))
