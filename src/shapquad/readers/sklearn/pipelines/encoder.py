"""Encodes a pipeline's raw rows, and checks that custom steps treat each row on its own.

`x - x.mean()` or a rank depends on the other rows. A row then has no output of its own to explain,
and the guard cannot always tell, as it asks the pipeline about the very batch that was explained.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from shapquad.arrays import Ints, Matrix
from shapquad.data import ArrayTable, FrameTable, Table, as_table
from shapquad.data.cells import objects
from shapquad.data.convert import as_dense
from shapquad.data.hybrids import encoding_stand_ins
from shapquad.errors import UnsupportedModelError
from shapquad.models.encoders import ColumnEncoder, EncodeFunction, Encoder, encoding_hybrids
from shapquad.models.mixed import encoding_sharers
from shapquad.readers.sklearn.pipelines.comparing import differing_columns
from shapquad.readers.sklearn.pipelines.stored_labels import stored_labels
from shapquad.readers.sklearn.pipelines.transform import Transform

_ROWS_IN_A_PROBE = 1024  # enough to meet the rare rows that a clip at a quantile changes
# Only the first few one-row calls are checked: a probe doubles their cost, and a single row
# cannot be changed by others.
_LONE_ROWS_TO_CHECK = 32
# Each row that `_high_rows` picks costs a run of the pipeline, and a few cover most columns.
_HIGH_ROWS_TO_CHECK, _ROWS_TO_PICK_FROM = 3, 64


@dataclass(eq=False)
class PipelineEncoder(Encoder):
    """Transforms and encodes a table. With custom steps, it repeats some rows in other batches.

    Attributes:
        sources: The raw column behind each encoded one.
        sharers: For each of CatBoost's combined columns, the transformed ones that share its value.
        n_lone_rows: How many tables of one row have passed.
    """

    transform: Transform
    encode: EncodeFunction
    sources: Ints
    sharers: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    n_lone_rows: int = 0
    _has_seen_a_batch: bool = False
    _stored_labels: list[tuple[str, ...]] | None = None

    fingerprinted = ("transform", "encode")

    def __call__(self, table: Table) -> Matrix:
        if self.sharers and encoding_sharers.get():
            return self._with_codes_of_sharers(self.transform.of_inputs(table))
        if encoding_stand_ins.get() and (stand_ins := self._stand_ins(table)) is not None:
            return stand_ins
        if encoding_hybrids.get():
            return self.encode(self.transform.of_inputs(table))
        encoded = self.encode(self.transform.of_callers_rows(table))
        is_due = table.n_rows != 1 or self.n_lone_rows < _LONE_ROWS_TO_CHECK
        if is_due and self.transform.custom_steps:
            self._check(table, encoded)
            self.n_lone_rows += table.n_rows == 1
        return encoded

    def _stand_ins(self, table: Table) -> Matrix | None:
        known = self.transform.known_steps
        if known is None or not isinstance(self.encode, ColumnEncoder):
            return None
        try:
            return known.stand_ins(self.transform.before_known_steps(table), self.encode.sources)
        except Exception:
            return None  # all the steps together will do, or will report the fault

    def _with_codes_of_sharers(self, made: Table) -> Matrix:
        encoded = as_dense(self.encode(made)).astype(np.float64)
        labels = {member: made.labels(member) for member in set().union(*self.sharers.values())}
        for column, members in self.sharers.items():
            encoded[:, column] = 0
            for codes, known in map(labels.__getitem__, members):
                encoded[:, column] = encoded[:, column] * (len(known) + 1) + codes + 1
        return encoded

    def column_names(self) -> list[str]:
        if self.transform.custom_steps or not isinstance(self.encode, ColumnEncoder):
            return []
        names = self.transform.output_names
        # A ColumnTransformer puts its step's name and two underscores first.
        return [names[column].split("__", 1)[-1] for column in self.encode.sources] if names else []

    def likely_labels(self) -> list[tuple[str, ...]]:
        if self._stored_labels is None:
            self._stored_labels = stored_labels(self.transform.steps)
        return self._stored_labels

    def _check(self, table: Table, encoded: Matrix) -> None:
        runs = _runs(table.n_rows)
        if table.n_rows > 1 and not self._has_seen_a_batch:
            runs += _high_rows(as_dense(encoded[:_ROWS_TO_PICK_FROM]))
        for rows in runs:
            try:
                with np.errstate(all="ignore"):
                    probe = table.rows(rows) if table.n_rows > 1 else _with_companion(table)
                    made = self.transform.of_inputs(probe)
            except Exception:
                continue  # a step may fail on one row, as `squeeze` does, and still be row-wise
            expected = encoded[rows]
            try:
                again = self.encode(made.rows(slice(expected.shape[0])))
            except ValueError as error:  # such as the NaN of one row's standard deviation
                raise self._refusal("a column") from error
            if len(differing := differing_columns(expected, again)):
                source = self.sources[differing[0]]
                is_raw = source < table.n_columns  # and no combination of several
                raise self._refusal(table.describe_column(source) if is_raw else "a column")
        self._has_seen_a_batch |= table.n_rows > 1

    def _refusal(self, column: str) -> UnsupportedModelError:
        """Calling the pipeline is no way out, since that also runs it on batches of rows."""
        steps = " or ".join(self.transform.custom_steps)
        return UnsupportedModelError(
            f"Cannot explain this Pipeline: what its step {steps} "
            f"makes of {column} depends on the other rows in the batch, or on chance, so a row has "
            f"no output of its own. Learn means, ranks and the like in fit, as StandardScaler and "
            f'QuantileTransformer do, or pass columns="transformed" to explain this batch as the '
            f"last step receives it."
        )


def _runs(n_rows: int) -> list[slice]:
    """The first row on its own, and some rows from each half."""
    ends = sorted({0, min(1, n_rows), (n_rows + 1) // 2, n_rows})
    return [slice(start, min(end, start + _ROWS_IN_A_PROBE)) for start, end in pairwise(ends)]


def _high_rows(encoded: Matrix) -> list[slice]:
    """A few single rows that, between them, are above the lowest value in most columns.

    Codes that a step counts out within its batch, as `cat.codes` does, are 0 for a row on its own.
    """
    is_high, rows = encoded > np.fmin.reduce(encoded), list[slice]()
    while is_high.any() and len(rows) < _HIGH_ROWS_TO_CHECK:
        row = int(is_high.sum(axis=1).argmax())
        is_high, rows = is_high & ~is_high[row], [*rows, slice(row, row + 1)]
    return rows


def _with_companion(row: Table) -> Table:
    """A lone row, followed by a copy with other numbers."""
    twice = row.rows(np.zeros(2, np.int64))
    if isinstance(twice, FrameTable):
        frame = nw.maybe_reset_index(twice.frame)
        numeric = [frame.get_column(n) for n, kind in frame.schema.items() if kind.is_numeric()]
        changed = [column.scatter(1, _another(column.item(0))) for column in numeric]
        return as_table(frame.with_columns(changed).to_native())
    if isinstance(twice, ArrayTable):
        cells = twice.native.copy()
        cells[1] = objects([_another(cell) for cell in cells[1]])
        return ArrayTable(cells)
    return twice


def _another(cell: Any) -> Any:
    """A number next to this one that fits its type, even int8. Other cells stay as they are."""
    if isinstance(cell, bool) or not isinstance(cell, int | float | np.integer | np.floating):
        return cell
    return cell + 1 if cell < np.iinfo(np.int8).max else cell - 1
