"""Which labels a CatBoost model knows, although it keeps only their hashes."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Bools
from shapquad.data import Table
from shapquad.models.recoding import LabelTypeError
from shapquad.readers.catboost.ctrs import CtrTable, Projection
from shapquad.readers.catboost.hashing import extend_key, hash_texts
from shapquad.readers.catboost.model_features import ModelFeatures

_TRUTH_TEXTS = ((b"False", b"false", b"FALSE"), (b"True", b"true", b"TRUE"))
_TRUTH_VALUES = {text: b"%d" % value for value, texts in enumerate(_TRUTH_TEXTS) for text in texts}
_WHOLE_NUMBER = re.compile(rb"(-?)0*(\d+)(\.0+)?")
_MOST_DIGITS = 10  # the widest zero-padded spelling of a number that we try
_LABELS_TO_TRY = 256  # a column of the wrong type shows in any few of its unseen labels
# Hashes have 32 bits, so a new label's other spelling can match a known one by accident.
_CHANCE_OF_ACCIDENT = 1e-6


@dataclass(frozen=True, eq=False)
class HashedLabels:
    """The texts that one feature's one-hot splits name, or that a CTR of it alone has counted."""

    one_hots: frozenset[int]
    table: CtrTable | None

    def __contains__(self, label: object) -> bool:
        return bool(self._knows(hash_texts([str(label).encode()]))[0])

    def require_same_kind(
        self,
        labels: Sequence[Any],
        texts: Sequence[bytes],
        hashes: NDArray[np.int32],
        table: Table,
        column: int,
    ) -> None:
        """Raise if `labels` are unseen only because they are spelled as another type spells them.

        `texts` and `hashes` are CatBoost's for the labels: "1" for each of 1, "1" and True.
        """
        if not any(text in _TRUTH_VALUES or _WHOLE_NUMBER.fullmatch(text) for text in texts):
            return
        unseen = np.flatnonzero(~self._knows(hashes)).tolist()
        respelled = ((labels[i], others) for i in unseen if (others := _other_spellings(texts[i])))
        guesses = [
            (label, other)
            for label, others in islice(respelled, _LABELS_TO_TRY)
            for other in others
        ]
        if not guesses:
            return
        matches = np.flatnonzero(self._knows(hash_texts([other for _, other in guesses])))
        if len(matches) and self._chance_of(len(matches), len(guesses)) < _CHANCE_OF_ACCIDENT:
            label, known = guesses[matches[0]]
            label = label.item() if isinstance(label, np.generic) else label
            raise LabelTypeError(
                f"The model was fitted with a label that CatBoost spells {known.decode()!r} in "
                f"{table.describe_column(column)}, which now holds {label!r}, and that would count "
                f"as a new label. Convert the column to the type that it had in training."
            )

    def _knows(self, hashes: NDArray[np.int32]) -> Bools:
        if self.table is None:
            return np.array([label in self.one_hots for label in hashes.tolist()], bool)
        counts = self.table.look_up(extend_key(np.zeros(1, np.uint64), hashes))
        return np.count_nonzero(counts, axis=1) > 0

    def _chance_of(self, n_matches: int, n_guesses: int) -> float:
        """A bound on the chance that so many guesses at labels never seen match a known hash."""
        n_known = len(self.one_hots if self.table is None else self.table.counts)
        log_chance = n_matches * math.log(n_guesses * n_known / 2**32) - math.lgamma(n_matches + 1)
        return math.exp(min(log_chance, 0))


def _other_spellings(text: bytes) -> list[bytes]:
    """The texts that stand for the same number or truth value in another type."""
    if text in _TRUTH_VALUES:
        return [_TRUTH_VALUES[text]]
    if not (found := _WHOLE_NUMBER.fullmatch(text)):
        return []
    if (number := found[1] + found[2]) != text:
        return [number]
    padded = [text.zfill(width) for width in range(len(text) + 1, _MOST_DIGITS + 1)]
    return [text + b".0", *padded, *(_TRUTH_TEXTS[int(text)] if text in (b"0", b"1") else ())]


def known_labels(features: ModelFeatures) -> dict[int, HashedLabels]:
    """The labels that the model knows, for each categorical input."""
    tables = {ctr.projection: ctr.table for ctr in features.ctrs}
    return {
        column: HashedLabels(
            frozenset(label for owner, label in features.one_hots if owner == feature),
            tables.get(Projection((feature,), (), ())),
        )
        for feature, column in features.label_inputs.items()
    }
