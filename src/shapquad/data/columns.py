"""The only code that matches a table's columns to a model's inputs."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from shapquad.arrays import Ints
from shapquad.data.table import Table
from shapquad.errors import listing

# pandas and Dask save a row index under these names in Parquet, and under no name in CSV.
_SAVED_INDEX = ("__index_level_", "__null_dask_index__")


class NamesInDoubtfulOrder(tuple[str, ...]):
    """The names in the first table that was seen, for a model that takes its columns by position.

    If another table has another order, nothing tells which of the two is that of training.
    """

    __slots__ = ()


class ColumnMatcher:
    """Finds columns among `names`, and returns their positions.

    Args:
        spell: How the model's library spells a column's name.
        is_lenient: For a file's header. A name that has no exact match may then differ in letter
            case or padding, and a saved row index is never taken for an input.
    """

    def __init__(
        self, names: Sequence[Hashable], spell: Callable[[Hashable], str], is_lenient: bool = False
    ) -> None:
        self._names, self._spell, self._is_lenient = names, spell, is_lenient
        self._exact: dict[str, list[int]] = {}
        self._similar: dict[str, list[int]] = {}
        for column, name in enumerate(names):
            self._exact.setdefault(spell(name), []).append(column)
            if is_lenient:
                self._similar.setdefault(normalised(str(name)), []).append(column)

    def matches(self, name: Hashable) -> list[int]:
        """All columns of that name."""
        return self._exact.get(self._spell(name)) or self._similar.get(normalised(str(name)), [])

    def find(self, name: Hashable) -> int:
        """The one column of that name."""
        if not (found := self.matches(name)):
            raise ValueError(f"There is no column {name!r} among {listing(self._names)}.")
        return self._only(found, name)

    def inputs(
        self,
        count: int,
        wanted: Sequence[str] | None,
        set_aside: Collection[int] = (),
        what: str = "data",
        advice: str = "",
    ) -> list[int]:
        """The column of each input: by name if both sides have names, else by position.

        Args:
            count, wanted: The number of the model's inputs, and their names if it has any.
            set_aside: Columns such as an id, which count by position only if they are needed.
            what, advice: For errors: what to call the table, and how to correct its width.
        """
        if wanted is not None:
            found = self._by_name(wanted)
            if not (missing := [name for name in wanted if not found[name]]):
                columns = [self._only(found[name], name) for name in wanted]
                if isinstance(wanted, NamesInDoubtfulOrder):
                    require_same_positions([wanted[at] for at in np.argsort(columns)], wanted, what)
                return columns
            if not are_default_names(self._names):
                raise ValueError(
                    f"The {what} is missing columns that the model was fitted on: "
                    f"{listing(missing)}. It has {listing(self._names)}."
                )
        columns = [at for at, name in enumerate(self._names) if not self.is_saved_index(name)]
        others = [column for column in columns if column not in set_aside]
        if len(columns) == count:
            return columns
        if len(others) != count:
            names = listing([self._names[column] for column in others])
            detail = f" It has no column names, so it would take {names} by position. {advice}"
            raise _width_error(what, len(others), count, wanted, "" if wanted else detail.rstrip())
        return others

    def _by_name(self, wanted: Sequence[str]) -> dict[str, list[int]]:
        found = {name: self._exact.get(name, []) for name in wanted}
        # Inputs whose names differ only in case must not share a column.
        taken = {column for columns in found.values() for column in columns}
        for name in wanted if self._is_lenient else ():
            found[name] = found[name] or [at for at in self.matches(name) if at not in taken]
        return found

    def _only(self, found: list[int], name: Hashable) -> int:
        if len(found) > 1:
            raise ValueError(
                f"The columns {listing([self._names[column] for column in found[:2]])} (numbers "
                f"{found[0] + 1} and {found[1] + 1}) are both named {name!r} to the model. "
                f"Rename one."
            )
        return found[0]

    def is_saved_index(self, name: Hashable) -> bool:
        return self._is_lenient and (not str(name).strip() or str(name).startswith(_SAVED_INDEX))


def match_columns(
    table: Table,
    n_inputs: int,
    wanted: tuple[str, ...] | None,
    spell: Callable[[Hashable], str] = str,
    what: str = "data",
) -> Ints:
    """`ColumnMatcher.inputs` for a table in memory, which may have no names."""
    if wanted is not None and table.names is not None:
        columns = ColumnMatcher(table.names, spell).inputs(n_inputs, wanted, what=what)
        return np.array(columns, np.intp)
    if table.n_columns != n_inputs:
        raise _width_error(what, table.n_columns, n_inputs, wanted)
    return np.arange(n_inputs)


def require_same_positions(names: Sequence[Hashable], seen: Sequence[Hashable], what: str) -> None:
    """For a model without names, refuse columns that had other positions in an earlier table."""
    moved = [name for name, old in zip(names, seen, strict=False) if name != old]
    if set(moved) & set(seen):
        raise ValueError(
            f"The model has no column names, so columns go by position, but the {what} "
            f"has {listing(moved)} in other places than the background or feature_names. "
            f"Give both in the order that the model was fitted on."
        )


def are_default_names(names: Sequence[Hashable]) -> bool:
    """Whether the names are 0, 1, 2, ..., which pandas gives to columns that have none."""
    return tuple(names) == tuple(range(len(names)))


def normalised(name: str) -> str:
    """A name without what retyping changes: letter case, padding and the form of accents."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def _width_error(
    what: str, n_columns: int, n_inputs: int, wanted: Sequence[str] | None, detail: str = ""
) -> ValueError:
    return ValueError(
        f"The {what} has {n_columns} columns, but the model was fitted on {n_inputs}"
        + (f": {listing(wanted)}." if wanted else f".{detail}")
    )
