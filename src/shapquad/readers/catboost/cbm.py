"""The parts of CatBoost's binary format: "CBM1", a size, the core as a FlatBuffer, CTR tables."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from numpy.typing import DTypeLike, NDArray

from shapquad.readers.catboost.flatbuffer import Records
from shapquad.readers.common.refusals import check

MAGIC = b"CBM1"
_CORE_START = 8
_FORMAT = b"FlabuffersModel_v1"  # spelled as CatBoost spells it
_RELEASE = re.compile(rb"Branch: tags\\?/v(\d{1,4}(?:\.\d{1,4}){0,3})")


def saved_by(content: bytes) -> str:
    """The release that trained a model, from its metadata in either format, however damaged."""
    found = _RELEASE.search(content)
    return found[1].decode() if found else ""


class CbmField(IntEnum):
    """The fields of the table that holds the trees, in the order of CatBoost's schema."""

    N_OUTPUTS = 0
    SPLITS = 1
    TREE_SIZES = 2
    TREE_STARTS = 3
    CATEGORICAL_FEATURES = 4
    FLOAT_FEATURES = 5
    ONE_HOT_FEATURES = 6
    CTR_FEATURES = 7
    LEAF_VALUES = 8
    LEAF_WEIGHTS = 9
    STEPS = 10
    NODE_LEAVES = 11
    TEXT_FEATURES = 12
    ESTIMATED_FEATURES = 13
    SCALE = 14
    BIAS = 15
    BIASES = 16
    EMBEDDING_FEATURES = 18


@dataclass(frozen=True, eq=False)
class CbmModel:
    """A model's trees and features, its metadata, and where its CTR tables start."""

    trees: Records
    metadata: dict[bytes, bytes]
    end: int

    @classmethod
    def parse(cls, data: bytes) -> CbmModel:
        check(data.startswith(MAGIC), "it does not start as a .cbm file does")
        end = _CORE_START + int.from_bytes(data[len(MAGIC) : _CORE_START], "little")
        check(end <= len(data), "its trees are cut short")
        root = Records.roots(data, [_CORE_START])
        check(root.strings(0) == [_FORMAT], "its format version is unknown")
        pairs = root.children(2)
        return cls(root.child(1), dict(zip(pairs.strings(0), pairs.strings(1), strict=True)), end)

    def scalar(self, field: CbmField, dtype: DTypeLike, default: float = 0) -> Any:
        return self.trees.scalars(field, dtype, default).item()

    def vector(self, field: CbmField, dtype: DTypeLike) -> NDArray[Any]:
        return self.trees.vectors(field, dtype)[0]

    def records(self, field: CbmField) -> Records:
        return self.trees.children(field)
