"""Explain a table one batch of rows at a time, for the command line and for clusters alike."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapquad.data.cells import is_missing
from shapquad.data.pyarrow import ArrowTable
from shapquad.explainer import Explainer
from shapquad.indices import Index
from shapquad.models.reading import Reading
from shapquad.results.flat_columns import Direction, flat_columns
from shapquad.results.keys import ALL, by_name

# A call has a fixed cost of some milliseconds, mostly the check against the model's own library.
_MOST_ROWS = 2**17
_VALUES_PER_BATCH = 2**23  # 64 MiB


@dataclass(frozen=True)
class BatchExplainer:
    """Turns rows into the output's columns, whose names and types do not depend on the rows.

    Attributes:
        keep: The input's columns that go before the others, as they are.
        output_name: The class or target; by default all of them.
        reasons, direction: How many top reasons to add, and which.
        offset: The input's column that holds each row's offset, if any.
    """

    explainer: Explainer
    index: Index
    keep: tuple[Hashable, ...]
    output_name: Hashable | None
    reasons: int
    direction: Direction
    offset: Hashable | None

    @property
    def batch_rows(self) -> int:
        """As many rows as make the fixed cost of a call vanish, in bounded memory."""
        width = len(self.explainer.feature_names) * np.size(self.explainer.base_value)
        return max(1, min(_MOST_ROWS, _VALUES_PER_BATCH // width))

    def needed(self, names: Sequence[Hashable]) -> tuple[list[Hashable], list[Hashable]]:
        """Among a table's columns: the model's, in its order, and all that must be read."""
        others = [*self.keep, *([] if self.offset is None else [self.offset])]
        by_name(others, names, "column")
        reading = self.explainer.reading
        inputs = list(names)
        if reading is not None and reading.input_names is not None:
            wanted = {name: place for place, name in enumerate(reading.input_names)}
            named = [name for name in names if reading.spell_name(name) in wanted]
            named.sort(key=lambda name: wanted[reading.spell_name(name)])
            # If any is missing, the explainer says so, and shows all the columns that there are.
            inputs = named if len(named) >= len(wanted) else inputs
        elif reading is not None and len(names) > reading.n_inputs:
            inputs = [name for name in names if name not in others]
        return inputs, list(dict.fromkeys([*others, *inputs]))

    def __call__(self, inputs: Any, offset: Any = None) -> pa.Table:
        """The columns that follow the kept ones, for a frame of the model's columns."""
        explanation, output = self.explainer(inputs, self.index, offset=offset), None
        chosen = ALL if self.output_name is None else self.output_name
        if not self.index.is_efficient:
            # A class is chosen from the model's outputs just as it is from the base values.
            predicted = self.explainer.predict(inputs, offset=offset)
            output = replace(explanation, base_values=predicted).select(outputs=chosen).base_values
        explanation = explanation.select(outputs=chosen)
        columns = flat_columns(
            explanation,
            output,
            reasons=self.reasons,
            direction=self.direction,
            reserved=map(str, self.keep),
        )
        return pa.table(
            {
                name: pa.array(values, pa.string() if values.dtype == object else None)
                for name, values in columns.items()
            }
        )


def side_by_side(left: pa.Table, right: pa.Table) -> pa.Table:
    """The columns of both tables."""
    return pa.table(left.columns + right.columns, left.column_names + right.column_names)


def rebatch(batches: Iterable[pa.RecordBatch], n_rows: int) -> Iterator[pa.Table]:
    """The same rows in tables of `n_rows` rows, but for the last."""
    held: list[pa.RecordBatch] = []
    room = n_rows
    for batch in batches:
        while len(batch) >= room:
            yield pa.Table.from_batches([*held, batch[:room]])
            batch, held, room = batch[room:], [], n_rows
        if len(batch):
            held.append(batch)
            room -= len(batch)
    if held:
        yield pa.Table.from_batches(held)


def with_categories(inputs: pa.Table, reading: Reading | None) -> pa.Table:
    """Give the category type back to columns whose labels are numbers.

    Neither files nor Spark keep it for them, and boosters would take plain numbers for codes.
    """
    if reading is None:
        return inputs
    _require_no_unplaced_numbers(inputs, reading)
    spelled = [reading.spell_name(name) for name in inputs.column_names]
    names = reading.input_names or spelled
    for column, known in reading.labels.items():
        are_numbers = isinstance(known, Iterable) and any(_is_number(k) for k in known)
        if are_numbers and column < len(names) and names[column] in spelled:
            at = spelled.index(names[column])
            inputs = inputs.set_column(at, inputs.field(at).name, as_categories(inputs[at]))
    return inputs


def _require_no_unplaced_numbers(inputs: pa.Table, reading: Reading) -> None:
    """LightGBM may know labels but not their columns, and takes a table of numbers for codes."""
    unplaced = () if reading.labels else getattr(reading.encode, "labels", None) or ()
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
