"""How LightGBM reads a table: its float widths, zero as a missing value, and category labels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from shapquad.arrays import Ints, Matrix
from shapquad.lazy import cached_property
from shapquad.readers import boosters
from shapquad.readers.encoders import ColumnEncoder, Recoding
from shapquad.readers.lightgbm.nodes import ZERO_BAND, Rule
from shapquad.tables import FrameTable, Table


@dataclass(frozen=True, eq=False)
class LightGBMEncoder:
    """Reads the inputs `sources` as LightGBM's `predict` does.

    Attributes:
        sources, rules: The input and the `Rule` of each column.
        labels: The levels of each category column of the training frame, in the order of those
            columns. LightGBM does not record which they were. None if there was no such frame.
        categorical: The inputs that the model is known to split as categories.
        narrowed_kinds: The kinds of NumPy array that LightGBM rounds to float32.
        frames_become_arrays: Whether it turns polars and PyArrow frames into arrays first.
    """

    sources: Ints
    rules: Ints
    labels: Sequence[Sequence[Hashable]] | None
    categorical: frozenset[int]
    narrowed_kinds: str
    frames_become_arrays: bool

    def __call__(self, table: Table) -> Matrix:
        dtype = np.float32 if self.is_narrowed(table) else np.float64
        columns = ColumnEncoder(self.sources, dtype, 0.0, self.recodings(table))(table)
        columns = columns.astype(np.float64, copy=False)
        if (which := self.rules == Rule.ZERO_IS_MISSING).any():
            columns[which & (np.abs(columns) <= ZERO_BAND)] = np.nan
        if (which := self.rules == Rule.WHOLE_PART).any():
            columns[:, which] = np.trunc(columns[:, which])
        return columns

    def placed_labels(self) -> dict[int, Sequence[Hashable]]:
        """`labels` by input, if the model alone tells which inputs they belong to."""
        if self.labels is None or len(self.labels) != len(self.categorical):
            return {}
        return dict(zip(sorted(self.categorical), self.labels, strict=True))

    def is_narrowed(self, table: Table) -> bool:
        """Whether LightGBM would round this table to float32."""
        if self.frames_become_arrays and _is_other_frame(table):
            return _becomes_integer_array(table)
        if table.names is not None or not isinstance(table.native, np.ndarray):
            return False
        return table.native.dtype.kind in self.narrowed_kinds or table.native.dtype == np.longdouble

    def recodings(self, table: Table) -> dict[int, Recoding]:
        """The recoding of each input that holds labels in this table."""
        if self.labels is None:
            return boosters.by_level_order(table, self.sources)
        if not self.labels or boosters.holds_codes(table):
            return {}
        # LightGBM's own rule gives the levels to the category columns, in order.
        columns = range(table.n_columns)
        with_labels = [column for column in columns if table.is_categorical(column)]
        if len(with_labels) != len(self.labels):
            with_labels = boosters.label_columns(table, columns)
        if not with_labels and _is_frame_of_codes(table):
            return {}
        return {
            column: of_labels if column in with_labels else of_numbers
            for column, (of_labels, of_numbers) in zip(
                self._category_columns(with_labels), self._recodings, strict=True
            )
        }

    @cached_property
    def _recodings(self) -> list[tuple[Recoding, Recoding]]:
        return [
            (boosters.by_label(levels, np.nan), boosters.by_label_if_certain(levels))
            for levels in self.labels or ()
        ]

    def _category_columns(self, with_labels: list[int]) -> list[int]:
        """The inputs that `labels` belongs to, some of which may hold plain numbers here."""
        for columns in (with_labels, sorted(self.categorical.union(with_labels))):
            if len(columns) == len(self._recodings):
                return columns
        raise ValueError(
            f"The model was fitted with {len(self._recodings)} category columns, and LightGBM does "
            f"not record which. This table has categories or text in {len(with_labels)} columns. "
            f"Give the category type to the same columns as in training."
        )


def _is_other_frame(table: Table) -> TypeGuard[FrameTable]:
    return isinstance(table, FrameTable) and not boosters.is_pandas(table)


def _becomes_integer_array(table: FrameTable) -> bool:
    frame = table.frame
    has_fractions = any(kind.is_float() or kind.is_decimal() for kind in frame.schema.dtypes())
    is_whole = all(table.has_number_types()) and not has_fractions
    return is_whole and not frame.null_count().to_numpy().any()


def _is_frame_of_codes(table: Table) -> bool:
    """LightGBM takes a polars or Arrow frame of plain numbers as codes, but not a pandas one."""
    return _is_other_frame(table) and all(table.has_number_types())
