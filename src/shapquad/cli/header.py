"""Find the model's inputs among the columns of a file."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from shapquad.models.reading import Reading
from shapquad.results.keys import listing


def plain(name: str) -> str:
    """A name without what retyping changes: letter case, padding and the form of accents."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


class Header:
    """A file's column names."""

    def __init__(self, names: Sequence[str], reading: Reading) -> None:
        self.names, self._reading = list(names), reading
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            self._exact.setdefault(reading.spell_name(name), []).append(position)
            self._loose.setdefault(plain(name), []).append(position)

    def matches(self, name: str) -> list[int]:
        """The columns of that name or, if there are none, those that are spelled nearly so."""
        return self._exact.get(self._reading.spell_name(name)) or self._loose.get(plain(name), [])

    def find(self, name: str) -> int:
        """The position of the one column of that name."""
        found = self.matches(name)
        if not found:
            raise ValueError(f"There is no column {name!r} among {listing(self.names)}.")
        if len(found) > 1:
            raise ValueError(
                f"Columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. Rename one."
            )
        return found[0]

    def inputs(self, kept: Sequence[int]) -> list[tuple[int, str]]:
        """For each of the model's inputs: its column, and the name to explain it under."""
        wanted, spell = self._reading.input_names, self._reading.spell_name
        if wanted is None:
            return [(column, self.names[column].strip()) for column in self._by_position(kept)]
        columns = {name: self.find(name) for name in wanted if self.matches(name)}
        # Inputs whose names differ only in case must not share a column.
        exact = {column for name, column in columns.items() if name in self._exact}
        missing = [
            name
            for name in wanted
            if name not in columns or (name not in self._exact and columns[name] in exact)
        ]
        if missing:
            raise ValueError(
                f"The model needs the columns {listing(missing)}, which are not among "
                f"{listing(self.names)}."
            )
        return [
            (column, self.names[column] if spell(self.names[column]) == name else name)
            for name, column in columns.items()
        ]

    def _by_position(self, kept: Sequence[int]) -> list[int]:
        # pandas and Dask save a row index under no name in CSV, and under these in Parquet.
        named = [
            column
            for column, name in enumerate(self.names)
            if name.strip() and not name.startswith(("__index_level_", "__null_dask_index__"))
        ]
        others = [column for column in named if column not in kept]
        for columns in (others, named):
            if len(columns) == self._reading.n_inputs:
                return columns
        raise ValueError(
            f"The model has no column names, so it takes its {self._reading.n_inputs} inputs by "
            f"position, but there are {len(others)} columns: "
            f"{listing([self.names[column] for column in others])}. Give it just those it was "
            f"fitted on; columns named with --keep do not count."
        )
