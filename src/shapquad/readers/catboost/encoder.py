"""From the caller's rows to the columns that a CatBoost model's splits read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Ints, Matrix
from shapquad.data import Table
from shapquad.data.cells import labels_of_array
from shapquad.models.encoders import ColumnEncoder, Encoder
from shapquad.readers.catboost.ctrs import Ctr, CtrTable, Projection
from shapquad.readers.catboost.hashed_labels import HashedLabels, known_labels
from shapquad.readers.catboost.hashing import Words, extend_key, hash_texts
from shapquad.readers.catboost.model_features import ModelFeatures

# A column with few distinct values: each row's position in a list of them, and that list.
Coded = tuple[Ints, NDArray[np.int32]]
_BITS = np.array([0, 1], np.int32)


class CatBoostEncoder(Encoder):
    """Computes the float, one-hot and CTR columns that `used` lists, in ascending order.

    Attributes:
        members: The inputs that share each column's credit.
        mixed_inputs: The inputs that some column reads together with another.
        label_inputs: The input behind each categorical feature that is read.
        numbers: Reads the inputs of the float features that are read.
        labels: `InputSchema.labels`.
    """

    container_library = "catboost"

    def __init__(self, features: ModelFeatures, used: Ints) -> None:
        float_features = list(features.float_inputs)
        first_one_hot = len(float_features)
        first_ctr = first_one_hot + len(features.one_hots)
        floats, one_hots, ctrs = np.split(used, np.searchsorted(used, [first_one_hot, first_ctr]))
        plain = [float_features[column] for column in floats.tolist()]
        self._n_plain, self._n_columns = len(plain), len(used)
        self._one_hots = [features.one_hots[column] for column in one_hots - first_one_hot]
        self._nan_is_above, self.labels = features.nan_is_above, known_labels(features)
        self.members: list[tuple[int, ...]] = [(features.float_inputs[f],) for f in plain]
        self.members += [(features.label_inputs[feature],) for feature, _ in self._one_hots]

        # CTRs that differ only in their prior share a table, and tables share a projection.
        self._ctrs: dict[Projection, dict[CtrTable, list[tuple[int, Ctr]]]] = {}
        for column in ctrs - first_ctr:
            ctr = features.ctrs[column]
            tables = self._ctrs.setdefault(ctr.projection, {})
            tables.setdefault(ctr.table, []).append((len(self.members), ctr))
            members = {features.label_inputs[feature] for feature in ctr.projection.labels}
            self.members.append(tuple(sorted(members)))

        in_keys = [feature for projection in self._ctrs for feature, _ in projection.above]
        self._float_inputs = {f: features.float_inputs[f] for f in plain + in_keys}
        labels = [feature for feature, _ in self._one_hots]
        labels += [feature for projection in self._ctrs for feature in projection.labels]
        labels += [feature for projection in self._ctrs for feature, _ in projection.equal]
        self.label_inputs = {f: features.label_inputs[f] for f in sorted(set(labels))}
        read_together = [
            inputs for inputs in map(features.inputs_of, self._ctrs) if len(inputs) > 1
        ]
        self.mixed_inputs = sorted(set().union(*read_together))
        number_inputs = np.array(list(self._float_inputs.values()), np.int64)
        self.numbers = ColumnEncoder(number_inputs, np.float32)

    def for_floats(self) -> ColumnEncoder | None:
        return None if self.label_inputs else self.numbers

    def count_direct_columns(self) -> int:
        return self._n_plain

    def __call__(self, table: Table) -> Matrix:
        numbers = self.numbers(table)
        if not self.label_inputs:
            return numbers
        floats = dict(zip(self._float_inputs, numbers.T, strict=True))
        labels = {f: _hashed_labels(table, c, self.labels[c]) for f, c in self.label_inputs.items()}
        columns = np.empty((table.n_rows, self._n_columns), np.float32, order="F")
        columns[:, : self._n_plain] = numbers[:, : self._n_plain]
        for column, (feature, label_hash) in enumerate(self._one_hots, self._n_plain):
            codes, hashes = labels[feature]
            columns[:, column] = (hashes == label_hash).take(codes)
        for projection, tables in self._ctrs.items():
            codes, keys = _keys(self._key_parts(projection, floats, labels))
            for ctr_table, ctrs in tables.items():
                counts = ctr_table.look_up(keys)
                for column, ctr in ctrs:
                    # The codes are in range; "clip" only spares `take` a buffered copy.
                    ctr.values(counts).take(codes, out=columns[:, column], mode="clip")
        return columns

    def _key_parts(
        self, projection: Projection, floats: dict[int, NDArray[Any]], labels: dict[int, Coded]
    ) -> Iterator[Coded]:
        for feature in projection.labels:
            yield labels[feature]
        for feature, border in projection.above:
            x = floats[feature]
            is_above = ~(x <= border) if feature in self._nan_is_above else x > border
            yield is_above.view(np.uint8), _BITS
        for feature, label_hash in projection.equal:
            codes, hashes = labels[feature]
            yield (hashes == label_hash).view(np.uint8).take(codes), _BITS


def _keys(parts: Iterator[Coded]) -> tuple[Ints, Words]:
    """Each row's position in a list of keys, and that list, which is no longer than needed.

    While the parts can combine in fewer ways than there are rows, it lists those ways.
    """
    codes, values = next(parts)
    keys = extend_key(np.zeros(1, np.uint64), values)
    for part_codes, values in parts:
        if len(keys) * len(values) <= len(codes):
            keys = extend_key(keys[:, None], values).ravel()
            codes = codes * len(values) + part_codes
        else:
            keys = extend_key(keys.take(codes), values.take(part_codes))
            codes = np.arange(len(keys))
    return codes, keys


def lost_integers(table: Table, column: int) -> Ints | None:
    """The labels that a Series or a list has turned into floats, which CatBoost never takes."""
    if not table.is_loose or (values := table.column(column)).dtype.kind != "f":
        return None
    is_exact = abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)  # larger ones were rounded
    return values.astype(np.int64) if (is_exact & (values == np.trunc(values))).all() else None


def _hashed_labels(table: Table, column: int, known: HashedLabels) -> Coded:
    integers = lost_integers(table, column)
    codes, labels = table.labels(column) if integers is None else labels_of_array(integers)
    if (codes < 0).any():
        raise ValueError(
            f"CatBoost takes no missing values in the categorical {table.describe_column(column)}. "
            f"Replace them with the label that stood for them in training."
        )
    texts = []
    for label in labels:
        if isinstance(label, str):
            texts.append(label.encode())
        elif isinstance(label, int | np.integer | np.bool_):
            texts.append(b"%d" % int(label))
        elif isinstance(label, bytes):
            texts.append(label)
        else:
            raise ValueError(
                f"CatBoost takes only strings and integers in the categorical "
                f"{table.describe_column(column)}, but it holds {label!r}. Convert it as you did "
                f"for training."
            )
    hashes = hash_texts(texts)
    known.require_same_kind(labels, texts, hashes, table, column)
    return codes.astype(np.intp, copy=False), hashes
