"""Which labels a CatBoost model knows, although it keeps only their hashes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shapquad.readers.catboost.ctrs import CtrTable, Projection
from shapquad.readers.catboost.features import Features
from shapquad.readers.catboost.hashing import extend_key, hash_texts


@dataclass(frozen=True, eq=False)
class HashedLabels:
    """The texts that one feature's one-hot splits name, or that a CTR of it alone has counted."""

    one_hots: frozenset[int]
    table: CtrTable | None

    def __contains__(self, label: object) -> bool:
        hashes = hash_texts([str(label).encode()])
        if self.table is None:
            return int(hashes[0]) in self.one_hots
        return bool(self.table.look_up(extend_key(np.zeros(1, np.uint64), hashes)).any())


def known_labels(features: Features) -> dict[int, HashedLabels]:
    """`Reading.labels`."""
    tables = {ctr.projection: ctr.table for ctr in features.ctrs}
    return {
        column: HashedLabels(
            frozenset(label for owner, label in features.one_hots if owner == feature),
            tables.get(Projection((feature,), (), ())),
        )
        for feature, column in features.label_inputs.items()
    }
