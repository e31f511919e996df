"""How LightGBM reads a table: its float widths, zero as a missing value, and category labels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from shapquad.data import FrameTable, Table
from shapquad.lazy import cached_property
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.recoding import LabelTypeError, Recoding
from shapquad.readers.common import boosters

_NAMES_TO_SHOW = 8  # in a message, which must stay readable


@dataclass(frozen=True, eq=False, kw_only=True)
class LightGBMEncoder(ColumnEncoder):
    """Reads the inputs `sources` as LightGBM's `predict` does.

    Attributes:
        labels: The levels of each category column of the training frame, in the order of those
            columns. LightGBM does not record which they were. None if there was no such frame.
        categorical: The inputs that the model is known to split as categories, and the highest
            code that a split lists for each.
        numeric: The inputs whose range in training shows that they held no category's codes.
        narrowed_kinds: The kinds of NumPy array that LightGBM rounds to float32.
        frames_become_arrays: Whether it turns polars and PyArrow frames into arrays first.
    """

    labels: Sequence[Sequence[Hashable]] | None
    categorical: Mapping[int, int]
    numeric: frozenset[int]
    narrowed_kinds: str
    frames_become_arrays: bool

    def cast_for(self, table: Table) -> DTypeLike:
        return np.float32 if self.is_narrowed(table) else self.dtype

    def unplaced_labels(self) -> Sequence[Sequence[Hashable]]:
        return self.labels or ()

    def placed_labels(self) -> dict[int, Sequence[Hashable]]:
        """`labels` by input, if the model alone tells which inputs they belong to."""
        if self.labels is None or len(self.labels) != len(self.categorical):
            return {}
        return dict(zip(sorted(self.categorical), self.labels, strict=True))

    def is_narrowed(self, table: Table) -> bool:
        """Whether LightGBM would round this table to float32."""
        if self.frames_become_arrays and boosters.is_other_frame(table):
            return _becomes_integer_array(table)
        if table.names is not None or not isinstance(table.native, np.ndarray):
            return False
        return table.native.dtype.kind in self.narrowed_kinds or table.native.dtype == np.longdouble

    def recodings(self, table: Table) -> dict[int, Recoding]:
        if self.labels is None:
            return boosters.by_level_order(table, self.sources, self.categorical)
        if not self.labels or boosters.holds_codes(table):
            return {}
        # LightGBM's own rule gives the levels to the category columns, in order.
        columns = [column for column in range(table.n_columns) if column not in self.numeric]
        with_labels = [column for column in columns if table.is_categorical(column)]
        if len(with_labels) != len(self.labels):
            with_labels = boosters.label_columns(table, columns)
        if not with_labels and _is_frame_of_codes(table):
            self._require_codes(table)
            return {}
        return {
            column: of_labels if column in with_labels else of_numbers
            for column, (of_labels, of_numbers) in zip(
                self._category_columns(table, with_labels), self._recodings, strict=True
            )
        }

    @cached_property
    def _recodings(self) -> list[tuple[Recoding, Recoding]]:
        return [
            (boosters.by_label(levels, np.nan), boosters.by_label_if_certain(levels))
            for levels in self.labels or ()
        ]

    @cached_property
    def _numbers_of_labels(self) -> dict[int, dict[float, Hashable]]:
        """For each categorical input, the numbers that spell a label but are not its code."""

        def spelled(levels: Sequence[Hashable]) -> dict[float, Hashable]:
            numbers = enumerate(map(boosters.spelled_number, levels))
            return {n: levels[code] for code, n in numbers if n is not None and n != code}

        if placed := self.placed_labels():
            return {column: spelled(levels) for column, levels in placed.items()}
        # Any list may belong to any input, so only a number beyond all codes must be a label.
        n_codes = max(map(len, self.labels or ()))
        every = [item for levels in self.labels or () for item in spelled(levels).items()]
        beyond = {n: label for n, label in every if n >= n_codes}
        return dict.fromkeys(self.categorical, beyond)

    def _require_codes(self, table: Table) -> None:
        """Refuse a frame of numbers that holds labels, since LightGBM would read them as codes."""
        placed = self.placed_labels()
        for column, labels in self._numbers_of_labels.items():
            has_text = any(isinstance(label, str) for label in placed.get(column, ())[:1])
            for number in table.labels(column)[1] if labels or has_text else ():
                if number in labels or (has_text and isinstance(number, bool)):
                    example = labels[number] if number in labels else placed[column][0]
                    raise LabelTypeError(
                        f"The model was fitted with labels such as {example!r} in "
                        f"{table.describe_column(column)}, which now holds {number!r} without a "
                        f"category type, and LightGBM takes a frame of numbers for codes. Give the "
                        f"column the labels of training and that type, or pass codes in an array."
                    )

    def _category_columns(self, table: Table, with_labels: list[int]) -> list[int]:
        """The inputs that `labels` belongs to, some of which may hold plain numbers here."""
        for columns in (with_labels, sorted({*self.categorical, *with_labels})):
            if len(columns) == len(self._recodings):
                return columns
        doubtful = [column for column in with_labels if column not in self.categorical]
        named = ", ".join(map(table.describe_column, (doubtful or with_labels)[:_NAMES_TO_SHOW]))
        raise ValueError(
            f"The model was fitted with {len(self._recodings)} category columns, and LightGBM does "
            f"not record which. This table has categories or text in {len(with_labels)} columns"
            f"{named and f' (see {named})'}. Give each column the type that it had in training."
        )


def _becomes_integer_array(table: FrameTable) -> bool:
    frame = table.frame
    has_fractions = any(kind.is_float() or kind.is_decimal() for kind in frame.schema.dtypes())
    is_whole = all(table.has_number_types()) and not has_fractions
    return is_whole and not frame.null_count().to_numpy().any()


def _is_frame_of_codes(table: Table) -> bool:
    """LightGBM takes a polars or Arrow frame of plain numbers as codes, but not a pandas one."""
    return boosters.is_other_frame(table) and all(table.has_number_types())
