"""A model's features, and the splits that it can make on them.

*Columns* are what splits compare with a border: every float feature, every number that CatBoost
estimates from a text or an embedding, a 0/1 column for every one-hot label, and every CTR. A tree
names a split by its place among all the columns' borders.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.readers.catboost.cbm import CbmField, CbmModel
from shapquad.readers.catboost.ctrs import Ctr, Projection, read_ctrs
from shapquad.readers.common.refusals import check

_NAN_AS_TRUE = 2  # among the treatments of NaN: as is, as false, as true
# Only `drop_unused_features` leaves gaps among the features' numbers, and the guard's rows are
# as wide as the highest one, so a damaged number must not pass for such a gap.
_MAX_DROPPED = 2**18


@dataclass(frozen=True, eq=False)
class ModelFeatures:
    """The features of a model.

    Attributes:
        names: The inputs' names, if it was fitted with any.
        positions: Each input's position in the rows that CatBoost takes.
        float_inputs, label_inputs: The input behind each float and each categorical feature.
        text_inputs: The inputs that hold texts.
        embedding_sizes: The length of the vectors in each input that holds embeddings.
        estimated_inputs: The input behind each estimated column.
        nan_is_above: The float features whose NaN exceeds every border. Other NaN exceeds none.
        one_hots: A categorical feature and a hash for each one-hot column.
        split_column, split_border, split_missing_left: The splits.
    """

    names: tuple[str, ...] | None
    positions: Ints
    float_inputs: dict[int, int]
    label_inputs: dict[int, int]
    text_inputs: list[int]
    embedding_sizes: dict[int, int]
    estimated_inputs: list[int]
    nan_is_above: frozenset[int]
    one_hots: list[tuple[int, int]]
    ctrs: list[Ctr]
    split_column: Ints
    split_border: Floats
    split_missing_left: Bools

    def inputs_of(self, projection: Projection) -> set[int]:
        """All the inputs that a CTR depends on."""
        labels = [*projection.labels, *(feature for feature, _ in projection.equal)]
        return {self.label_inputs[feature] for feature in labels} | {
            self.float_inputs[feature] for feature, _ in projection.above
        }


def read_features(model: CbmModel) -> ModelFeatures:
    floats, labels = (
        model.records(CbmField.FLOAT_FEATURES),
        model.records(CbmField.CATEGORICAL_FEATURES),
    )
    float_numbers, label_numbers = floats.scalars(1, "<i4", -1), labels.scalars(0, "<i4", -1)
    texts, embeddings = map(model.records, (CbmField.TEXT_FEATURES, CbmField.EMBEDDING_FEATURES))
    others = labels, texts, embeddings
    flat = np.concatenate(
        [floats.scalars(2, "<i4", -1), *(r.scalars(1, "<i4", -1) for r in others)]
    )
    for numbers in (float_numbers, label_numbers, np.sort(flat)):
        check(
            (np.diff(numbers, prepend=-1) > 0).all()
            and (numbers < len(numbers) + _MAX_DROPPED).all(),
            "its features are misnumbered",
        )
    names, positions = _inputs(flat, floats.strings(4) + [n for r in others for n in r.strings(2)])
    ends = np.cumsum([len(floats), len(labels), len(texts)])
    float_inputs, label_inputs, text_inputs, embedding_inputs = (
        own.tolist() for own in np.split(np.searchsorted(positions, flat), ends)
    )
    estimated = model.records(CbmField.ESTIMATED_FEATURES)
    sources = {  # by the kind of source, and its number among those of that kind
        (kind, number): source
        for kind, (records, own) in enumerate(
            [(texts, text_inputs), (embeddings, embedding_inputs)]
        )
        for number, source in zip(records.scalars(0, "<i4", -1).tolist(), own, strict=True)
    }
    keys = zip(
        estimated.scalars(4, "i1").tolist(), estimated.scalars(0, "<i4", -1).tolist(), strict=True
    )

    one_hot_records, ctr_records = map(
        model.records, (CbmField.ONE_HOT_FEATURES, CbmField.CTR_FEATURES)
    )
    one_hots = [
        (feature, label_hash)
        for feature, hashes in zip(
            one_hot_records.scalars(0, "<i4", -1).tolist(),
            one_hot_records.vectors(1, "<i4"),
            strict=True,
        )
        for label_hash in hashes.tolist()
    ]
    ctrs = read_ctrs(ctr_records.child(0), model.end) if len(ctr_records) else []
    float_borders = floats.vectors(3, "<f4")
    _check_members(
        ctrs,
        one_hots,
        dict(zip(float_numbers.tolist(), float_borders, strict=True)),
        set(label_numbers[labels.scalars(3, "u1", 1) != 0].tolist()),
    )

    borders = float_borders + estimated.vectors(3, "<f4")
    borders += [np.array([0.5])] * len(one_hots) + ctr_records.vectors(1, "<f4")
    split_column = np.repeat(np.arange(len(borders)), [len(listed) for listed in borders])
    nan_is_above = (floats.scalars(0, "u1") != 0) & (floats.scalars(5, "i1") == _NAN_AS_TRUE)
    return ModelFeatures(
        names=names,
        positions=positions,
        float_inputs=dict(zip(float_numbers.tolist(), float_inputs, strict=True)),
        label_inputs=dict(zip(label_numbers.tolist(), label_inputs, strict=True)),
        text_inputs=text_inputs,
        embedding_sizes=dict(
            zip(embedding_inputs, embeddings.scalars(3, "<i4").tolist(), strict=True)
        ),
        estimated_inputs=[sources[key] for key in keys],
        nan_is_above=frozenset(float_numbers[nan_is_above].tolist()),
        one_hots=one_hots,
        ctrs=ctrs,
        split_column=split_column,
        split_border=np.concatenate([np.zeros(0), *borders]),
        split_missing_left=~np.isin(split_column, np.flatnonzero(nan_is_above)),
    )


def _inputs(flat: Ints, names: list[bytes]) -> tuple[tuple[str, ...] | None, Ints]:
    """The inputs' names and positions. A dropped feature is an input only if none has a name."""
    if not any(names):
        return None, np.arange(flat.max(initial=-1) + 1)
    order = np.argsort(flat)
    return tuple(names[i].decode(errors="replace") or str(flat[i]) for i in order), flat[order]


def _check_members(
    ctrs: list[Ctr],
    one_hots: list[tuple[int, int]],
    float_borders: dict[int, Floats],
    used_labels: set[int],
) -> None:
    """CatBoost takes these references on trust, so the guard needs them checked."""
    known_one_hots = set(one_hots)
    check(
        all(feature in used_labels for feature, _ in one_hots)
        and all(
            labels
            and used_labels.issuperset(labels)
            and known_one_hots.issuperset(equal)
            and all(border in float_borders.get(feature, ()) for feature, border in above)
            for labels, above, equal in {ctr.projection for ctr in ctrs}
        ),
        "a categorical split refers to an unknown feature",
    )
