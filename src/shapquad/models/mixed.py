"""The form of a model some of whose columns are made from several players.

A hybrid of two rows is then no hybrid of their columns, so its game needs the inputs themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from shapquad.arrays import Bools, Floats, Ints, Matrix
from shapquad.data import Table
from shapquad.models.encoders import EncodeFunction
from shapquad.models.form import Form

# Set while probing looks for those who share the value of one of CatBoost's combinations. Such a
# column then holds a code of its labels alone, and no longer changes with its other members.
encoding_sharers = ContextVar("encoding_sharers", default=False)


@dataclass(frozen=True, eq=False)
class InputRows:
    """Rows as a `MixedForm` takes them: a table of the inputs, and the columns made from it."""

    table: Table
    columns: Matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns.shape

    def __getitem__(self, rows: Any) -> InputRows:
        return InputRows(self.table.rows(rows), self.columns[rows])


class MixedForm(Form):
    """The additive form `inner`, on the columns that `encode` makes.

    Attributes:
        of_input, of_column: The player of each input, and of each column that has only one.
        mixed: For each other column, its players in ascending order.
        check_pairs: Raises if the hybrids of some rows and background rows show a further player.
    """

    def __init__(
        self,
        inner: Form,
        encode: EncodeFunction,
        of_input: Ints,
        of_column: Ints,
        mixed: Mapping[int, tuple[int, ...]],
        check_pairs: Callable[[Table, Table, Floats, Bools], None],
    ) -> None:
        self.inner, self.encode, self.mixed = inner, encode, mixed
        self.of_input, self.of_column, self.check_pairs = of_input, of_column, check_pairs
        self.n_features, self.n_outputs = inner.n_features, inner.n_outputs
        self.has_output_axis = inner.has_output_axis

    def rows_of(self, table: Table) -> Any:
        return InputRows(table, self.encode(table))
