"""From the caller's rows to the columns that a CatBoost model's splits read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.data import Table
from shapquad.data.cells import labels_of_array
from shapquad.models.encoders import ColumnEncoder, Encoder
from shapquad.readers.catboost.ctrs import Ctr, CtrTable, Projection
from shapquad.readers.catboost.hashed_labels import HashedLabels, known_labels
from shapquad.readers.catboost.hashing import Words, extend_key, hash_texts
from shapquad.readers.catboost.library import OwnModel
from shapquad.readers.catboost.pools import RoutedPool

# A column with few distinct values: each row's position in a list of them, and that list.
Coded = tuple[Ints, NDArray[np.int32]]
_BITS = np.array([0, 1], np.int32)


class CatBoostEncoder(Encoder):
    """Computes the float, estimated, one-hot and CTR columns that `used` lists, in ascending order.

    Attributes:
        members: The inputs that share each column's credit.
        combined: For each column that reads several inputs, all of those.
        mixed_inputs: The inputs that some column reads together with another.
        label_inputs: The input behind each categorical feature that is read.
        estimated_inputs: The texts and embeddings that are read.
        numbers: Reads the inputs of the float features that are read.
        labels: `InputSchema.labels`.
    """

    container_library = "catboost"
    # Not the model's own bytes, which change when it is pickled.
    fingerprinted = ("_one_hots", "_ctrs", "_float_inputs", "label_inputs", "estimated_inputs")

    def __init__(self, model: OwnModel, used: Ints) -> None:
        self._model, self._used, features = model, used, model.features
        float_features = list(features.float_inputs)
        first_estimated = len(float_features)
        first_one_hot = first_estimated + len(features.estimated_inputs)
        first_ctr = first_one_hot + len(features.one_hots)
        cuts = np.searchsorted(used, [first_estimated, first_one_hot, first_ctr])
        floats, self._estimated, one_hots, ctrs = np.split(used, cuts)
        estimated = [features.estimated_inputs[c] for c in self._estimated - first_estimated]
        self.estimated_inputs = sorted(set(estimated))
        plain = [float_features[column] for column in floats.tolist()]
        self._n_plain, self._n_columns = len(plain), len(used)
        self._one_hots = [features.one_hots[column] for column in one_hots - first_one_hot]
        self._nan_is_above, self.labels = features.nan_is_above, known_labels(features)
        self.members: list[tuple[int, ...]] = [(features.float_inputs[f],) for f in plain]
        self.members += [(source,) for source in estimated]
        self.members += [(features.label_inputs[feature],) for feature, _ in self._one_hots]

        # CTRs that differ only in their prior share a table, and tables share a projection.
        self._ctrs: dict[Projection, dict[CtrTable, list[tuple[int, Ctr]]]] = {}
        self.combined: dict[int, tuple[int, ...]] = {}
        for column in ctrs - first_ctr:
            ctr = features.ctrs[column]
            if len(inputs := features.inputs_of(ctr.projection)) > 1:
                self.combined[len(self.members)] = tuple(sorted(inputs))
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
        self.mixed_inputs = sorted(set().union(*self.combined.values()))
        number_inputs = np.array(list(self._float_inputs.values()), np.int64)
        self.numbers = ColumnEncoder(number_inputs, np.float32)

    def for_floats(self) -> ColumnEncoder | None:
        return None if self.label_inputs or self.estimated_inputs else self.numbers

    def count_direct_columns(self) -> int:
        return self._n_plain

    def __call__(self, table: Table) -> Matrix:
        if isinstance(table, RoutedPool):
            return table.columns
        numbers = self.numbers(table)
        if not (self.label_inputs or self.estimated_inputs):
            return numbers
        floats, labels = self._floats_and_labels(table, numbers)
        columns = np.empty((table.n_rows, self._n_columns), np.float32, order="F")
        columns[:, : self._n_plain] = numbers[:, : self._n_plain]
        first_one_hot = self._n_plain + len(self._estimated)
        if self.estimated_inputs and table.n_rows:
            rows = self._model.rows_with(table, self.estimated_inputs)
            columns[:, self._n_plain : first_one_hot] = self._model.columns(rows, self._estimated)
        for column, (feature, label_hash) in enumerate(self._one_hots, first_one_hot):
            codes, hashes = labels[feature]
            columns[:, column] = (hashes == label_hash).take(codes)
        for projection, tables in self._ctrs.items():
            codes, keys = _keys(part for _, part in self._key_parts(projection, floats, labels))
            for ctr_table, ctrs in tables.items():
                counts = ctr_table.look_up(keys)
                for column, ctr in ctrs:
                    # The codes are in range; "clip" only spares `take` a buffered copy.
                    ctr.values(counts).take(codes, out=columns[:, column], mode="clip")
        return columns

    def mixed_columns(
        self, table: Table, columns: Collection[int], rows_of: Callable[[int, int], Ints]
    ) -> Iterator[tuple[int, Matrix]]:
        """Each of these CTRs' values, where `rows_of(column, input)` supply each of its inputs."""
        floats, labels = self._floats_and_labels(table, self.numbers(table))
        for projection, tables in self._ctrs.items():
            first, _ = next(iter(tables.values()))[0]  # the others have the same inputs
            if first not in columns:
                continue
            codes, keys = _keys(
                (own.take(rows_of(first, source)), values)
                for source, (own, values) in self._key_parts(projection, floats, labels)
            )
            for ctr_table, ctrs in tables.items():
                counts = ctr_table.look_up(keys)
                yield from ((column, ctr.values(counts).take(codes)) for column, ctr in ctrs)

    def routed(self, pool: Any, names: tuple[Hashable, ...] | None) -> Table:
        """The rows of a Pool that does not give its cells back."""
        features = self._model.features
        if not (features.label_inputs or features.text_inputs or features.embedding_sizes):
            raise TypeError(
                "This Pool has categories or text, but the model was fitted on numbers. Pass the "
                "table that it was made from, with numbers in those columns."
            )
        if not self._model.is_symmetric:
            raise TypeError(
                "A Pool with categories or text no longer holds their values, and only symmetric "
                "trees can be explained without them. Pass the table that it was made from."
            )
        raw, baseline = self._model.raw_values(pool), pool.get_baseline()
        if np.size(baseline):
            raw = raw - np.reshape(baseline, raw.shape)
        return RoutedPool(self._model.columns(pool, self._used), raw, pool.num_col(), names)

    def own_output(self, table: Table) -> Floats:
        """CatBoost's `RawFormulaVal`. The inputs that the model does not read are left blank."""
        if isinstance(table, RoutedPool):
            return table.raw_values
        positions, n_outputs = self._model.features.positions, len(self._model.outputs)
        if not table.n_rows:
            return np.zeros((0, n_outputs) if n_outputs > 1 else 0)
        rows, numeric = self._model.rows_with(table, self.estimated_inputs), self.numbers.sources
        rows[:, positions[numeric]] = table.numbers(numeric, np.float64)
        for column in self.label_inputs.values():
            integers = _lost_integers(table, column)
            labels = table.column(column) if integers is None else integers
            # Among objects, CatBoost takes no integer from 2 ** 63, but its text is the same label.
            rows[:, positions[column]] = labels.astype(str) if labels.dtype == np.uint64 else labels
        return self._model.raw_values(rows)

    def _floats_and_labels(
        self, table: Table, numbers: Matrix
    ) -> tuple[dict[int, NDArray[Any]], dict[int, Coded]]:
        labels = {f: _hashed_labels(table, c, self.labels[c]) for f, c in self.label_inputs.items()}
        return dict(zip(self._float_inputs, numbers.T, strict=True)), labels

    def _key_parts(
        self, projection: Projection, floats: dict[int, NDArray[Any]], labels: dict[int, Coded]
    ) -> Iterator[tuple[int, Coded]]:
        """Each part of a key, with the input that it is made from."""
        for feature in projection.labels:
            yield self.label_inputs[feature], labels[feature]
        for feature, border in projection.above:
            x = floats[feature]
            is_above = ~(x <= border) if feature in self._nan_is_above else x > border
            yield self._float_inputs[feature], (is_above.view(np.uint8), _BITS)
        for feature, label_hash in projection.equal:
            codes, hashes = labels[feature]
            is_equal = (hashes == label_hash).view(np.uint8).take(codes)
            yield self.label_inputs[feature], (is_equal, _BITS)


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


def _lost_integers(table: Table, column: int) -> Ints | None:
    """The labels that a Series or a list has turned into floats, which CatBoost never takes."""
    if not table.is_loose or (values := table.column(column)).dtype.kind != "f":
        return None
    is_exact = abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)  # larger ones were rounded
    return values.astype(np.int64) if (is_exact & (values == np.trunc(values))).all() else None


def _hashed_labels(table: Table, column: int, known: HashedLabels) -> Coded:
    integers = _lost_integers(table, column)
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
