"""A tree's conditions in words: the caller's column names and, where they can be had, labels."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from shapquad.arrays import Bools
from shapquad.data import Table
from shapquad.models.encoders import describe
from shapquad.models.reading import Reading
from shapquad.models.recoding import Categories
from shapquad.models.schemas import Derivation
from shapquad.models.trees import TreeEnsemble


class ConditionWriter:
    """Writes the conditions for one row's `inputs`.

    `has_missing` marks the form's columns in which that row or the background has a missing value.
    """

    def __init__(self, reading: Reading, inputs: Table, has_missing: Bools) -> None:
        assert isinstance(reading.form, TreeEnsemble)
        self._reading, self._form, self._has_missing = reading, reading.form, has_missing
        self._inputs = inputs
        self._names = inputs.names or reading.inputs.names
        encoder = describe(reading.inputs.encode)
        self._n_plain, self._recodings = encoder.count_direct_columns(), encoder.recodings(inputs)
        self._made_names = encoder.column_names()
        self._set_of = {node: at for at, node in enumerate(self._form.categories.nodes.tolist())}
        self._texts: dict[tuple[int, bool], str] = {}

    def condition(self, node: int, is_left: bool) -> str:
        """Such as "Age <= 30.5" or "Job not in {fixed, freelance}"."""
        if (node, is_left) not in self._texts:
            column = int(self._form.feature[node])
            text = self._comparison(node, column, is_left)
            if self._has_missing[column]:  # only then does the route of missing values matter
                takes_missing = self._form.missing_left[node] == is_left
                text = f"({text} or missing)" if takes_missing else f"{text}, not missing"
            self._texts[node, is_left] = text
        return self._texts[node, is_left]

    def _comparison(self, node: int, column: int, is_left: bool) -> str:
        source = int(self._reading.inputs.sources[column])
        name, labels = self._name(source), self._labels(source)
        is_set = node in self._set_of
        if column >= self._n_plain or (source in self._recodings and not labels):
            made = self._made_names[column] if self._made_names else ""
            name = f"encoded({made if name in made else name})"
        threshold = self._form.threshold[node]
        if not is_set and not labels:
            return f"{name} {'<=' if is_left else '>'} {threshold:.10g}"
        codes = self._codes(node) if is_set else [code for code in labels if code <= threshold]
        listed = ", ".join(str(labels.get(code, code)) for code in codes)
        return f"{name} {'in' if is_left else 'not in'} {{{listed}}}"

    def _name(self, source: int) -> str:
        n_inputs = self._reading.inputs.count
        members = (
            self._reading.inputs.combinations[source - n_inputs] if source >= n_inputs else [source]
        )
        if isinstance(members, Derivation):  # its inputs may only be candidates
            return members.name
        return ", ".join(str(self._names[at]) if self._names else f"x{at}" for at in members)

    def _labels(self, source: int) -> dict[float, Hashable]:
        """The label of each of an input's codes, if it has labels."""
        recoding = self._recodings.get(source)
        if isinstance(recoding, Categories):
            return {code: label for label, code in recoding.codes.items()}
        # A model that kept no labels takes the frame's own codes.
        return {} if recoding is None else dict(enumerate(self._inputs.levels(source) or ()))

    def _codes(self, node: int) -> Sequence[float]:
        sets, at = self._form.categories, self._set_of[node]
        words = sets.words[sets.starts[at] : sets.starts[at + 1]].astype("<u4")
        return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist()
