"""Readings made from other readings: on other inputs, or as a weighted sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.data import Table, is_sparse
from shapquad.models.form import Form
from shapquad.models.reading import Reading
from shapquad.models.schemas import Encoder
from shapquad.models.sums import FormSum, Part
from shapquad.models.trees import CategorySets, TreeEnsemble
from shapquad.readers.products import NumberEncoder


def on_inputs(
    reading: Reading, inputs: Ints, n_inputs: int, view: Callable[[Table, Ints], Table]
) -> Reading:
    """The reading of a model that gets the columns `inputs` of a wider table, without names.

    `inputs` may repeat. `view(table, inputs)` makes the table that the model receives.
    """
    own_output, response = reading.own_output, reading.exact_response
    renumbered = np.concatenate([inputs, n_inputs + np.arange(len(reading.combinations))])
    return replace(
        reading,
        encode=_OnView(reading.encode, view, inputs),
        sources=renumbered[reading.sources],
        n_inputs=n_inputs,
        input_names=None,
        spell_name=str,
        labels={int(inputs[column]): known for column, known in reading.labels.items()},
        own_output=own_output and _OnView(own_output, view, inputs),
        exact_response=response and on_inputs(response, inputs, n_inputs, view),
        combinations=tuple(
            tuple(np.unique(inputs[list(members)]).tolist()) for members in reading.combinations
        ),
    )


def add_readings(
    members: Sequence[Reading], weights: Sequence[Floats], *, has_output_axis: bool
) -> Reading:
    """The sum of `output of members[i] @ weights[i]`, for readings of the same inputs.

    Each weight matrix has a row for each output of its member and a column for each output of the
    sum. All trees are joined into one ensemble. The caller says what the sum means: its scale,
    link, output names and own output.
    """
    n_inputs = members[0].n_inputs
    if any(member.n_inputs != n_inputs for member in members):
        raise ValueError("The members of this model were not fitted on the same columns.")
    # Members that combine the same inputs share that player.
    combinations = tuple(dict.fromkeys(c for member in members for c in member.combinations))
    player_of = {combination: n_inputs + i for i, combination in enumerate(combinations)}
    readers, columns = _share_columns(members)
    sources = np.concatenate(
        [
            np.array([*range(n_inputs), *map(player_of.get, member.combinations)])[member.sources]
            if member.combinations
            else member.sources
            for member in readers
        ]
    )
    parts = [
        Part(part.form, own_columns[part.columns], part.weights @ weight)
        for member, own_columns, weight in zip(members, columns, weights, strict=True)
        for part in _parts(member.form)
    ]
    named = next((member for member in members if member.input_names), members[0])
    return Reading(
        form=_add_parts(parts, len(sources), has_output_axis),
        encode=_SideBySide(tuple(member.encode for member in readers)),
        sources=sources,
        n_inputs=n_inputs,
        input_names=named.input_names,
        spell_name=named.spell_name,
        labels={column: known for member in members for column, known in member.labels.items()},
        precision=min((np.dtype(member.precision) for member in members), key=lambda t: t.itemsize),
        combinations=combinations,
        inexact_reason=next((m.inexact_reason for m in members if m.inexact_reason), None),
    )


def _share_columns(members: Sequence[Reading]) -> tuple[list[Reading], list[Ints]]:
    """The members whose columns are laid side by side, and where each member finds its own.

    Linear and kernel members mostly read their inputs alike, and one copy then serves them all.
    """
    readers: list[Reading] = []
    columns: list[Ints] = []
    shared: dict[NumberEncoder, Ints] = {}
    n_columns = 0
    for member in members:
        own = n_columns + np.arange(len(member.sources))
        encode = member.encode
        columns.append(shared.setdefault(encode, own) if isinstance(encode, NumberEncoder) else own)
        if columns[-1] is own:
            readers.append(member)
            n_columns += len(own)
    return readers, columns


def _parts(form: Form) -> tuple[Part, ...]:
    if isinstance(form, FormSum):
        return form.parts
    return (Part(form, np.arange(form.n_features), np.eye(form.n_outputs)),)


def _add_parts(parts: Sequence[Part], n_columns: int, has_axis: bool) -> Form:
    trees = [part for part in parts if isinstance(part.form, TreeEnsemble)]
    others = [part for part in parts if not isinstance(part.form, TreeEnsemble)]
    if trees:
        joined = _add_trees([p.form for p in trees], [p.weights for p in trees], has_axis)
        if not others:
            return joined
        columns = np.concatenate([part.columns for part in trees])
        others.append(Part(joined, columns, np.eye(joined.n_outputs)))
    return FormSum(tuple(others), n_columns, has_axis)


def _add_trees(forms: Sequence[Any], weights: Sequence[Floats], has_axis: bool) -> TreeEnsemble:
    def joined(name: str) -> Any:
        return np.concatenate([getattr(form, name) for form in forms])

    first_columns = np.cumsum([0] + [form.n_features for form in forms])
    value, tree_output = _weighted_leaves(forms, weights)
    base_value = np.sum([f.base_value @ w for f, w in zip(forms, weights, strict=True)], axis=0)
    return TreeEnsemble(
        left=joined("left"),
        right=joined("right"),
        feature=joined("feature") + np.repeat(first_columns[:-1], [len(f.left) for f in forms]),
        threshold=joined("threshold"),
        value=value if has_axis else value[:, 0],
        cover=joined("cover"),
        tree_sizes=np.concatenate([np.diff(form.tree_starts) for form in forms]),
        n_features=first_columns[-1],
        missing_left=joined("missing_left"),
        categories=CategorySets.join(
            [form.categories for form in forms], np.cumsum([0] + [len(f.left) for f in forms])
        ),
        tree_output=tree_output,
        base_value=base_value if has_axis else base_value[0],
        copy=False,
    )


def _weighted_leaves(
    forms: Sequence[TreeEnsemble], weights: Sequence[Floats]
) -> tuple[Floats, Ints]:
    """The leaves of the sum, as narrow as they can be, and the first output of each tree.

    One member for each of k outputs thus costs k trees with scalar leaves, not k times that.
    """
    # For each member, the weights that apply to the leaves of a tree, by the tree's first output.
    blocks = [
        {first: weight[first : first + form.value.shape[1]] for first in set(form.tree_output)}
        for form, weight in zip(forms, weights, strict=True)
    ]
    width = max((len(_outputs_reached(b)) for member in blocks for b in member.values()), default=1)
    last_start = weights[0].shape[1] - width
    values, tree_outputs = [], []
    for form, member in zip(forms, blocks, strict=True):
        value = np.zeros((len(form.left), width))
        tree_output = np.zeros(form.n_trees, np.int64)
        for first, block in member.items():
            start = min(_outputs_reached(block).start, last_start)
            trees = form.tree_output == first
            leaves = np.repeat(trees, np.diff(form.tree_starts)) & (form.left < 0)
            value[leaves] = form.value[leaves] @ block[:, start : start + width]
            tree_output[trees] = start
        values.append(value)
        tree_outputs.append(tree_output)
    return np.concatenate(values), np.concatenate(tree_outputs)


def _outputs_reached(weights: Floats) -> range:
    reached = np.flatnonzero(weights.any(axis=0))
    return range(reached[0], reached[-1] + 1) if len(reached) else range(1)


@dataclass(frozen=True, eq=False)
class _OnView:
    function: Callable[[Table], Any]
    view: Callable[[Table, Ints], Table]
    inputs: Ints

    def __call__(self, table: Table) -> Any:
        return self.function(self.view(table, self.inputs))


@dataclass(frozen=True, eq=False)
class _SideBySide:
    """Each member keeps columns of its own, as libraries cast and recode an input differently."""

    encoders: tuple[Encoder, ...]

    def __call__(self, table: Table) -> Matrix:
        blocks = [encode(table) for encode in self.encoders]
        if not any(map(is_sparse, blocks)):
            return np.concatenate(blocks, axis=1)
        from scipy.sparse import csr_array, hstack

        return hstack([csr_array(block) for block in blocks], format="csr", dtype=np.float64)
