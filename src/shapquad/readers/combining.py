"""Readings made from other readings: on other inputs, or as a weighted sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.data import Table, is_sparse
from shapquad.models.encoders import ColumnEncoder, EncodeFunction
from shapquad.models.form import Form
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema
from shapquad.models.sums import FormSum, SumPart
from shapquad.models.trees import CategorySets, TreeEnsemble


@dataclass(frozen=True, eq=False)
class Chained:
    """Calls `function` on the table that `derive` makes from the given one."""

    derive: Callable[[Table], Table]
    function: Callable[[Table], Any]

    def __call__(self, table: Table) -> Any:
        return self.function(self.derive(table))


def on_columns(
    reading: Reading,
    columns: Ints,
    view: Callable[..., Table],
    count: int,
    names: tuple[str, ...] | None = None,
) -> Reading:
    """The reading of a model that gets some `columns` of `count` inputs, which have these `names`.

    `columns` may repeat. `view(table, columns=columns)` makes the table that the model receives.
    """
    inner, response, derive = reading.inputs, reading.exact_response, partial(view, columns=columns)
    renumbered = np.concatenate([columns, count + np.arange(len(inner.combinations))])
    inputs = InputSchema(
        count=count,
        encode=Chained(derive, inner.encode),
        sources=renumbered[inner.sources],
        names=names,
        labels={int(columns[column]): known for column, known in inner.labels.items()},
        combinations=tuple(tuple(np.unique(columns[list(c)]).tolist()) for c in inner.combinations),
    )
    return replace(
        reading,
        inputs=inputs,
        own_output=reading.own_output and Chained(derive, reading.own_output),
        exact_response=response and on_columns(response, columns, view, count, names),
    )


def add_readings(
    members: Sequence[Reading], weights: Sequence[Floats], *, has_output_axis: bool
) -> Reading:
    """The sum of `output of members[i] @ weights[i]`, for readings of the same inputs.

    Each weight matrix has a row for each output of its member and a column for each output of the
    sum. All trees are joined into one ensemble. The caller adds the outputs' schema and the
    library's own output.
    """
    inputs, columns = _join_inputs([member.inputs for member in members])
    parts = [
        SumPart(part.form, own_columns[part.columns], part.weights @ weight)
        for member, own_columns, weight in zip(members, columns, weights, strict=True)
        for part in _parts(member.form)
    ]
    return Reading(
        form=_add_parts(parts, len(inputs.sources), has_output_axis),
        inputs=inputs,
        precision=min((np.dtype(member.precision) for member in members), key=lambda t: t.itemsize),
        inexact_reason=next((m.inexact_reason for m in members if m.inexact_reason), None),
    )


def _join_inputs(members: Sequence[InputSchema]) -> tuple[InputSchema, list[Ints]]:
    """The members' columns laid side by side, and the positions of each member's among them."""
    count = members[0].count
    if any(member.count != count for member in members):
        raise ValueError("The members of this model were not fitted on the same columns.")
    # Members that combine the same inputs share that player.
    combinations = tuple(dict.fromkeys(c for member in members for c in member.combinations))
    player_of = {combination: count + i for i, combination in enumerate(combinations)}
    encoders, sources, columns, n_columns = [], [], [], 0
    # Linear and kernel members that take the same numbers share one copy of the inputs.
    shared: dict[tuple[bool, bool], Ints] = {}
    for member in members:
        own, encode = n_columns + np.arange(len(member.sources)), member.encode
        if isinstance(encode, ColumnEncoder) and encode.keeps_sparse:
            columns.append(shared.setdefault((encode.allows_nan, encode.allows_negative), own))
        else:
            columns.append(own)
        if columns[-1] is own:
            combined = np.array([player_of[c] for c in member.combinations], np.int64)
            sources.append(np.concatenate([np.arange(count), combined])[member.sources])
            encoders.append(encode)
            n_columns += len(own)
    named = next((member for member in members if member.names), members[0])
    return InputSchema(
        count=count,
        encode=_SideBySide(tuple(encoders)),
        sources=np.concatenate(sources),
        names=named.names,
        spell_name=named.spell_name,
        labels={column: known for member in members for column, known in member.labels.items()},
        combinations=combinations,
    ), columns


def _parts(form: Form) -> tuple[SumPart, ...]:
    if isinstance(form, FormSum):
        return form.parts
    return (SumPart(form, np.arange(form.n_features), np.eye(form.n_outputs)),)


def _add_parts(parts: Sequence[SumPart], n_columns: int, has_axis: bool) -> Form:
    trees = [part for part in parts if isinstance(part.form, TreeEnsemble)]
    others = [part for part in parts if not isinstance(part.form, TreeEnsemble)]
    if trees:
        joined = _add_trees([p.form for p in trees], [p.weights for p in trees], has_axis)
        if not others:
            return joined
        columns = np.concatenate([part.columns for part in trees])
        others.append(SumPart(joined, columns, np.eye(joined.n_outputs)))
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
class _SideBySide:
    """Each member keeps columns of its own, as libraries cast and recode an input differently."""

    encoders: tuple[EncodeFunction, ...]

    def __call__(self, table: Table) -> Matrix:
        blocks = [encode(table) for encode in self.encoders]
        if not any(map(is_sparse, blocks)):
            return np.concatenate(blocks, axis=1)
        from scipy.sparse import csr_array, hstack

        return hstack([csr_array(block) for block in blocks], format="csr", dtype=np.float64)
