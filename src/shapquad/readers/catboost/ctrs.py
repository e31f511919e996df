"""CTRs: the statistics of the target that CatBoost looks up for a label or a combination."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shapquad.readers.catboost.flatbuffer import OFFSET_BYTES, Records, gather
from shapquad.readers.catboost.hashing import Words
from shapquad.readers.common.refusals import check

_SLOT = np.dtype([("key", "<u8"), ("entry", "<u4")])
_EMPTY = np.uint64(2**64 - 1)  # the key of a free slot
_ABOVE = np.dtype([("feature", "<i4"), ("border", "<f4")])
_EQUAL = np.dtype([("feature", "<i4"), ("hash", "<i4")])


class CtrKind(IntEnum):
    """What a CTR counts, in the order of CatBoost's schema."""

    BORDERS = 0
    BUCKETS = 1
    BINARIZED_MEAN = 2
    FLOAT_MEAN = 3
    COUNTER = 4
    FREQUENCY = 5


BY_CLASS = (CtrKind.BORDERS, CtrKind.BUCKETS)
MEANS = (CtrKind.BINARIZED_MEAN, CtrKind.FLOAT_MEAN)


class Projection(NamedTuple):
    """What a CTR's key is made of. Features are numbered within their type."""

    labels: tuple[int, ...]  # categorical features
    above: tuple[tuple[int, float], ...]  # whether a float feature exceeds a border
    equal: tuple[tuple[int, int], ...]  # whether a categorical feature has a hash


@dataclass(frozen=True, eq=False)
class CtrTable:
    """A hash table with linear probing, from a key to a row of `counts`."""

    kind: int
    slots: NDArray[Any]
    counts: NDArray[np.int32]
    denominator: int

    def look_up(self, keys: Words) -> NDArray[np.int32]:
        """The counts of each key: zeros for one that training never met."""
        found = np.zeros((len(keys), self.counts.shape[1]), np.int32)
        pending, probe = np.arange(len(keys)), keys.view(np.int64)
        while len(pending):
            slots = self.slots.take(probe & (len(self.slots) - 1))
            is_filled = slots["key"] != _EMPTY
            is_match = is_filled & (slots["key"] == keys[pending])
            found[pending[is_match]] = self.counts.take(slots["entry"][is_match], axis=0)
            goes_on = is_filled ^ is_match
            pending, probe = pending[goes_on], probe[goes_on] + 1
        return found


class Ctr(NamedTuple):
    """((hits + prior_hits) / (total + prior_total) + shift) * scale, in float32."""

    projection: Projection
    table: CtrTable
    target_border: int
    prior_hits: float
    prior_total: float
    shift: float
    scale: float

    def values(self, counts: NDArray[np.int32]) -> NDArray[np.floating[Any]]:
        """The statistic, from rows of its table."""
        hits, total = (np.asarray(part, np.float32) for part in self._hits_and_total(counts.T))
        with np.errstate(all="ignore"):
            return ((hits + self.prior_hits) / (total + self.prior_total) + self.shift) * self.scale

    def _hits_and_total(self, counts: NDArray[np.int32]) -> tuple[ArrayLike, ArrayLike]:
        if self.table.kind == CtrKind.BORDERS:
            return sum(counts[self.target_border + 1 :]), sum(counts)
        if self.table.kind == CtrKind.BUCKETS:
            return counts[self.target_border], sum(counts)
        if self.table.kind in MEANS:
            return counts[0].view(np.float32), counts[1]
        return counts[0], self.table.denominator


def read_ctrs(records: Records, tables_start: int) -> list[Ctr]:
    """The CTRs that `records` define, with the tables that follow the model's trees."""
    tables = _read_tables(records.data, tables_start)
    ctrs = []
    for identity, *settings in zip(
        read_identities(records.child(0)),
        records.scalars(1, "<i4").tolist(),
        *(
            records.scalars(field, "<f4", default).tolist()
            for field, default in ((2, 0), (3, 1), (4, 0), (5, 1))
        ),
        strict=True,
    ):
        check(identity in tables, "a CTR has no table")
        ctr = Ctr(identity[0], tables[identity], *settings)
        if ctr.table.kind in BY_CLASS:
            n_targets = ctr.table.counts.shape[1] - (ctr.table.kind == CtrKind.BORDERS)
            check(0 <= ctr.target_border < n_targets, "a CTR counts an unknown class")
        ctrs.append(ctr)
    return ctrs


def read_identities(records: Records) -> list[tuple[Projection, int, int]]:
    """What ties a CTR to its table: projection, kind and the target that was counted."""
    members = records.child(0)
    projections = [
        Projection(*(tuple(part.tolist()) for part in parts))
        for parts in zip(
            members.vectors(0, "<i4"),
            members.vectors(1, _ABOVE),
            members.vectors(2, _EQUAL),
            strict=True,
        )
    ]
    kinds, targets = records.scalars(1, "i1").tolist(), records.scalars(2, "<i4").tolist()
    return list(zip(projections, kinds, targets, strict=True))


def _read_tables(data: bytes, start: int) -> dict[tuple[Projection, int, int], CtrTable]:
    """The tables are a count, and then for each its size and a buffer of its own."""
    starts, position = [], start + OFFSET_BYTES
    for _ in range(_size_at(data, start)):
        starts.append(position + OFFSET_BYTES)
        position = starts[-1] + _size_at(data, position)
    check(position <= len(data), "its CTR tables are cut short")
    records = Records.roots(data, starts)
    tables = {}
    for identity, slot_bytes, count_bytes, denominator, n_classes in zip(
        read_identities(records.child(0)),
        records.vectors(1, "u1"),
        records.vectors(2, "u1"),
        records.scalars(3, "<i4").tolist(),
        records.scalars(4, "<i4").tolist(),
        strict=True,
    ):
        kind = identity[1]
        check(0 <= kind < len(CtrKind), f"it has a CTR of the unknown type {kind}")
        width = n_classes if kind in BY_CLASS else 2 if kind in MEANS else 1
        n_slots, spare_bytes = divmod(len(slot_bytes), _SLOT.itemsize)
        check(
            n_slots.bit_count() == 1
            and not spare_bytes
            and 0 < width <= len(data)
            and len(count_bytes) % (4 * width) == 0,
            "a CTR table has the wrong size",
        )
        slots, counts = slot_bytes.view(_SLOT), count_bytes.view("<i4").reshape(-1, width)
        is_free = slots["key"] == _EMPTY
        # Only a free slot ends the search for an unseen key.
        check(
            is_free.any() and (is_free | (slots["entry"] < len(counts))).all(),
            "a CTR table points past its own end",
        )
        tables[identity] = CtrTable(kind, slots, counts, denominator)
    return tables


def _size_at(data: bytes, position: int) -> int:
    return int(gather(data, np.array([position]), "<u4")[0])
