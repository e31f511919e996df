"""How XGBoost reads a table: float32, a marker for missing values, and category labels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data import Table
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.recoding import Categories, Recoding
from shapquad.readers.common import boosters
from shapquad.readers.common.refusals import check

# Earlier releases measured pandas labels in characters but cut them out of their UTF-8 bytes.
_FIRST_VERSION_WITH_WHOLE_LABELS = (3, 4)
# By their "type", the unsigned labels that UBJSON stores as signed ones.
_UNSIGNED = {12: np.uint16, 14: np.uint32}
_BAD_LABELS = "its category labels are out of range"


@dataclass(frozen=True)
class GarbledLabels:
    """The recoding of an input whose labels XGBoost may have cut in the wrong places.

    Such labels cannot be recovered, but the levels that they came from can be recognised.
    """

    pieces: tuple[bytes, ...]

    def __call__(self, table: Table, column: int) -> Floats:
        if boosters.is_pandas_category(table, column):
            levels = [str(level) for level in table.levels(column) or ()]
            whole = tuple(level.encode() for level in levels)
            cuts = np.cumsum([0, *map(len, levels)])
            if self.pieces in (whole, _cut(b"".join(whole), cuts)):
                return boosters.frame_codes(table, column)
        raise ValueError(
            f"XGBoost before 3.4 does not store labels outside ASCII faithfully, so those of "
            f"{table.describe_column(column)} cannot be matched. Pass a pandas category column "
            f"with exactly the levels of training, or fit the model again with a newer XGBoost."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class XGBoostEncoder(ColumnEncoder):
    """Reads the inputs `sources` as XGBoost's `predict` does.

    Attributes:
        labelled: For each input with stored labels, its recoding when it holds labels, and its
            recoding when it holds plain numbers, which only an array passes as codes.
        categorical: The inputs that were fitted as categories, with or without labels, and the
            highest code that a split lists for each.
    """

    labelled: Mapping[int, tuple[Recoding, Recoding]]
    categorical: Mapping[int, int]
    container_library = "xgboost"

    def recodings(self, table: Table) -> dict[int, Recoding]:
        if boosters.holds_codes(table):
            return {}
        if not self.labelled:
            return boosters.by_level_order(table, self.sources, self.categorical)
        if self.marker >= 0:
            self._require_same_missing_level(table)
        with_labels = set(boosters.label_columns(table, list(self.labelled)))
        return {
            column: of_labels if column in with_labels else of_numbers
            for column, (of_labels, of_numbers) in self.labelled.items()
        }

    def _require_same_missing_level(self, table: Table) -> None:
        """XGBoost compares `missing` with a frame's own codes, before it recodes them."""
        for column, (known, _) in self.labelled.items():
            if not (isinstance(known, Categories) and boosters.is_pandas_category(table, column)):
                continue
            for code, level in enumerate(table.levels(column) or ()):
                if (code == self.marker) != (known.codes.get(level) == self.marker):
                    raise ValueError(
                        f"With missing={self.marker:g}, XGBoost takes the level at that position "
                        f"in {table.describe_column(column)} as missing, and here that is another "
                        f"than in training. Give the column the levels of training, in their order."
                    )


def read_labels(
    stored: dict[str, Any], version: tuple[int, ...], n_inputs: int
) -> dict[int, tuple[Recoding, Recoding]]:
    """The recodings of `XGBoostEncoder.labelled`, from the `cats` object of a saved model."""
    check(len(stored["enc"]) in (0, n_inputs), "it has labels for a wrong number of features")
    labelled: dict[int, tuple[Recoding, Recoding]] = {}
    counts = []
    for column, entry in enumerate(stored["enc"]):
        labels = _labels(entry, version)
        if isinstance(labels, GarbledLabels):
            labelled[column] = labels, labels
        elif labels:
            labelled[column] = boosters.by_label(labels, None), boosters.by_label_if_certain(labels)
        counts.append(len(labels.pieces if isinstance(labels, GarbledLabels) else labels))

    # XGBoost indexes with these two when it recodes.
    order, segments = np.asarray(stored["sorted_idx"]), stored["feature_segments"]
    check(np.array_equal(np.diff(segments), counts) and len(order) == sum(counts), _BAD_LABELS)
    check(np.equal(segments[:1], 0), _BAD_LABELS)
    check((order >= 0) & (order < np.repeat(counts, np.array(counts, int))), _BAD_LABELS)
    return labelled


def _labels(entry: dict[str, Any], version: tuple[int, ...]) -> list[Hashable] | GarbledLabels:
    if "offsets" not in entry:
        values = np.asarray(entry["values"])
        return values.astype(_UNSIGNED.get(entry.get("type", 0), values.dtype)).tolist()
    key = "utf8_bytes" if "utf8_bytes" in entry else "values"  # renamed in 3.5
    text = np.asarray(entry[key], np.int64).astype(np.uint8).tobytes()
    cuts = np.asarray(entry["offsets"], np.int64)
    check(np.diff(cuts, prepend=0, append=len(text)) >= 0, _BAD_LABELS)
    pieces = _cut(text, cuts)
    if text.isascii() or version >= _FIRST_VERSION_WITH_WHOLE_LABELS:
        try:
            return [piece.decode() for piece in pieces]
        except UnicodeDecodeError:
            pass  # fitted with an earlier release, and only saved with this one
    return GarbledLabels(pieces)


def _cut(text: bytes, cuts: Ints) -> tuple[bytes, ...]:
    return tuple(text[start:end] for start, end in pairwise(cuts.tolist()))
