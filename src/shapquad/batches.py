"""Explain a table one batch of rows at a time, for the command line and for clusters alike."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapquad import budgets
from shapquad.data import as_table
from shapquad.data.cells import is_missing
from shapquad.data.columns import ColumnMatcher
from shapquad.data.pyarrow import ArrowTable
from shapquad.explainer import Explainer
from shapquad.indices import Index
from shapquad.models.encoders import describe
from shapquad.models.schemas import InputSchema
from shapquad.results.explanation import Direction, Explanation, flat_columns
from shapquad.results.selection import ALL, by_name

# Beside this many rows a call's fixed cost is small, even if it has to probe a pipeline's steps.
_MOST_ROWS = 2**16


def rows_per_batch(numbers_per_row: int) -> int:
    """The rows of a batch. It takes a quarter of the budget, as several are held at once."""
    return max(1, min(_MOST_ROWS, budgets.WORKING_BYTES // (4 * 8 * max(1, numbers_per_row))))


@dataclass(frozen=True)
class BatchExplainer:
    """Turns rows into the output's columns, whose names and types do not depend on the rows.

    Attributes:
        keep: The input's columns that go before the others, as they are.
        output_name: The class or target; by default all of them.
        reasons, direction: How many top reasons to add, and which.
        offset: The input's column that holds each row's offset, if any.
        y: The input's column that holds each row's true target, for a loss.
        convert: Arithmetic to apply to each batch's explanation, such as a change to points.
        relativities: Whether the numbers of a log scale are written as factors.
    """

    explainer: Explainer
    index: Index
    keep: tuple[Hashable, ...]
    output_name: Hashable | None
    reasons: int
    direction: Direction
    offset: Hashable | None
    y: Hashable | None = None
    convert: Callable[[Explanation], Explanation] | None = None
    relativities: bool = False

    @property
    def batch_rows(self) -> int:
        explainer = self.explainer
        if explainer.output == "log_loss":  # which has no one base value
            n_outputs = len(explainer.output_names or [None])
        else:
            n_outputs = np.size(explainer.base_value)
        return rows_per_batch(len(explainer.feature_names) * n_outputs * (1 + explainer.may_sample))

    @property
    def per_row(self) -> list[Hashable]:
        """The columns that the explainer takes beside the model's inputs."""
        return [name for name in (self.offset, self.y) if name is not None]

    def needed(self, names: Sequence[Hashable]) -> tuple[list[Hashable], list[Hashable]]:
        """The names of the model's inputs, in its order, and of all columns that must be read."""
        others = [*self.keep, *self.per_row]
        set_aside, inputs = by_name(others, names, "column"), list(names)
        if (reading := self.explainer.reading) is not None:
            schema = reading.inputs
            columns = ColumnMatcher(names, schema.spell_name).inputs(
                schema.count, schema.names, set_aside
            )
            inputs = [names[column] for column in columns]
        return inputs, list(dict.fromkeys([*others, *inputs]))

    def finished(self, explanation: Explanation) -> Explanation:
        """The explanation of the chosen output, converted."""
        chosen = explanation.select(outputs=ALL if self.output_name is None else self.output_name)
        converted = chosen if self.convert is None else self.convert(chosen)
        if not isinstance(converted, Explanation) or len(converted) != len(chosen):
            raise TypeError("convert must return an Explanation of the rows that it was given.")
        return converted

    def __call__(self, inputs: Any, offset: Any = None, y: Any = None) -> pa.Table:
        """The columns that follow the kept ones, for a frame of the model's columns."""
        return self.explained(inputs, offset, y)[0]

    def explained(self, inputs: Any, offset: Any, y: Any) -> tuple[pa.Table, Explanation]:
        """Those columns, and the explanation that they were made from."""
        inputs = as_table(inputs).borrowed()
        explanation, output = self.explainer(inputs, self.index, offset=offset, y=y), None
        if self.explainer.may_sample and explanation.standard_errors is None:
            # All of this batch is exact, but another may be sampled and needs the same columns.
            explanation = replace(explanation, standard_errors=np.zeros_like(explanation.values))
        if not self.index.is_efficient:
            # The model's outputs are chosen and converted just as the base values are.
            predicted = self.explainer.predict(inputs, offset=offset, y=y)
            output = self.finished(replace(explanation, base_values=predicted)).base_values
        explanation = self.finished(explanation)
        columns = flat_columns(
            explanation,
            output,
            reasons=self.reasons,
            direction=self.direction,
            reserved=map(str, self.keep),
            relativities=self.relativities,
        )
        arrays = [pa.array(c, pa.string() if c.dtype == object else None) for c in columns.values()]
        return pa.table(arrays, list(columns)), explanation


def side_by_side(left: pa.Table, right: pa.Table) -> pa.Table:
    """The columns of both tables."""
    return pa.table(left.columns + right.columns, left.column_names + right.column_names)


def rebatch(batches: Iterable[pa.RecordBatch], n_rows: int, first: int = 0) -> Iterator[pa.Table]:
    """The same rows in tables of `n_rows` rows, but for the last and a smaller `first` one."""
    held: list[pa.RecordBatch] = []
    room = min(n_rows, first or n_rows)
    for batch in batches:
        while len(batch) >= room:
            yield pa.Table.from_batches([*held, batch[:room]])
            batch, held, room = batch[room:], [], n_rows
        if len(batch):
            held.append(batch)
            room -= len(batch)
    if held:
        yield pa.Table.from_batches(held)


def with_categories(inputs: pa.Table, schema: InputSchema) -> pa.Table:
    """Give the category type back to those of a model's inputs whose labels are numbers.

    Neither files nor Spark keep it for them, and boosters would take plain numbers for codes.
    """
    _require_no_unplaced_numbers(inputs, schema)
    for at, known in schema.labels.items():
        if isinstance(known, Iterable) and any(map(_is_number, known)):
            inputs = inputs.set_column(at, inputs.field(at).name, as_categories(inputs[at]))
    return inputs


def _require_no_unplaced_numbers(inputs: pa.Table, schema: InputSchema) -> None:
    """LightGBM may know labels but not their columns, and takes a table of numbers for codes."""
    unplaced = () if schema.labels else describe(schema.encode).unplaced_labels()
    if (
        any(_is_number(k) and k != code for known in unplaced for code, k in enumerate(known))
        and len(inputs)
        and all(ArrowTable(inputs).has_number_types())
        and not any(map(pa.types.is_dictionary, inputs.schema.types))
    ):
        raise ValueError(
            "The model was fitted with categories whose labels are numbers, and LightGBM does not "
            "record their columns. Give the category type to the same columns as in training."
        )


def as_categories(labels: Any) -> Any:
    """A column with the category type. New levels are sorted, as plots show them in that order."""
    if pa.types.is_dictionary(labels.type) or pa.types.is_null(labels.type):
        return labels.dictionary_encode()
    labels = labels.combine_chunks() if isinstance(labels, pa.ChunkedArray) else labels
    levels = labels.unique().drop_null().sort()
    return pa.DictionaryArray.from_arrays(pc.index_in(labels, levels), levels)


def _is_number(label: object) -> bool:
    return isinstance(label, Real) and not is_missing(label)
