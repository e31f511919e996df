"""Finds a model's inputs among the columns of a table."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from shapquad.arrays import Ints
from shapquad.data.table import Table

_NAMES_IN_A_MESSAGE = 8


def listing(names: Sequence[Hashable]) -> str:
    """The first names, for a message."""
    shown = ", ".join(map(repr, names[:_NAMES_IN_A_MESSAGE]))
    return shown + (", ..." if len(names) > _NAMES_IN_A_MESSAGE else "")


def match_columns(
    table: Table,
    n_inputs: int,
    wanted: tuple[str, ...] | None,
    spell: Callable[[Hashable], str] = str,
    what: str = "data",
) -> Ints:
    """The table's column for each input: by name if both sides have names, else by position."""
    names, n_columns = table.names, table.n_columns
    if wanted is not None and names is not None:
        columns_of: dict[str, list[int]] = {}
        for column, name in enumerate(names):
            columns_of.setdefault(spell(name), []).append(column)
        missing = [name for name in wanted if name not in columns_of]
        if not missing:
            for name in (name for name in wanted if len(columns_of[name]) > 1):
                clash = listing([names[column] for column in columns_of[name]])
                raise ValueError(f"The columns {clash} are all {name!r} to the model.")
            return np.array([columns_of[name][0] for name in wanted], np.intp)
        if names != tuple(range(n_columns)):  # which is how pandas says that it has no names
            raise ValueError(
                f"The {what} is missing columns that the model was fitted on: "
                f"{listing(missing)}. It has {listing(names)}."
            )
    if n_columns != n_inputs:
        raise ValueError(
            f"The {what} has {n_columns} columns, but the model was fitted on {n_inputs}"
            + (f": {listing(wanted)}." if wanted else ".")
        )
    return np.arange(n_columns)
