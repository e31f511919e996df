"""Readings made from other readings: on other inputs, as a weighted sum, or under a head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.data import Table, is_sparse
from shapquad.models.composition import Composition
from shapquad.models.encoders import ColumnEncoder, EncodeFunction, describe
from shapquad.models.form import Form, Head
from shapquad.models.heads import Affine, Blockwise, Chain
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema, with_inputs
from shapquad.models.sums import FormSum, SumPart
from shapquad.models.trees import CategorySets, TreeEnsemble
from shapquad.readers.common.refusals import unsupported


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
    if inner.count != len(columns):  # it took its inputs from the examples, which are not its own
        raise unsupported("model", "one of its members does not record the columns that it reads")
    renumbered = np.concatenate([columns, count + np.arange(len(inner.combinations))])
    inputs = InputSchema(
        count=count,
        encode=Chain(derive, inner.encode),
        sources=renumbered[inner.sources],
        names=names,
        labels={int(columns[column]): known for column, known in inner.labels.items()},
        combinations=tuple(with_inputs(c, columns[list(c)]) for c in inner.combinations),
        combined={at: with_inputs(c, columns[list(c)]) for at, c in inner.combined.items()},
    )
    return replace(
        reading,
        inputs=inputs,
        own_output=reading.own_output and Chain(derive, reading.own_output),
        exact_response=response and on_columns(response, columns, view, count, names),
    )


def selected(table: Table, columns: Ints) -> Table:
    """The usual `view` for `on_columns`."""
    return table.select(columns)


def add_readings(
    members: Sequence[Reading],
    weights: Sequence[Floats],
    intercept: Floats | float = 0.0,
    *,
    has_output_axis: bool,
) -> Reading:
    """intercept + the sum of `raw output of members[i] @ weights[i]`, for the same inputs.

    Each weight matrix has a row for each output of its member and a column for each output of the
    sum. The sum is additive if all members are. The caller adds the outputs' schema.
    """
    n_outputs = weights[0].shape[1]
    intercept = np.full(n_outputs, intercept, np.float64)
    if any(member.form.head for member in members):
        # Each part costs time in every coalition, so an additive member keeps as few as it can.
        narrowed = [
            (add_readings([member], [weight], has_output_axis=True), np.eye(n_outputs))
            if member.form.head is None and len(weight) > n_outputs
            else (member, weight)
            for member, weight in zip(members, weights, strict=True)
        ]
        head = Affine(np.concatenate([weight for _, weight in narrowed]), intercept)
        return compose([m for m, _ in narrowed], head, n_outputs, has_output_axis=has_output_axis)
    form, inputs = _add_additive(members, weights, intercept, has_output_axis)
    return _made_of(members, form, inputs, Affine(np.concatenate(weights), intercept))


def compose(
    members: Sequence[Reading], head: Head, n_outputs: int, *, has_output_axis: bool
) -> Reading:
    """head(the members' raw outputs, side by side), for readings of the same inputs.

    The members' additive forms become one, with an output for each part, and their own heads come
    before `head`. The caller adds the outputs' schema.
    """
    heads = tuple(member.form.head for member in members)
    ends = np.cumsum([member.form.additive.n_outputs for member in members])
    if len(members) == 1 and _suits_any_parent(members[0].inputs):
        parts, inputs = members[0].form.additive, members[0].inputs
    else:
        places = np.split(np.eye(ends[-1]), ends[:-1])
        parts, inputs = _add_additive(members, places, np.zeros(ends[-1]), True)
    inner = Blockwise(heads, tuple(ends[:-1])) if len(members) > 1 and any(heads) else heads[0]
    form = Composition(parts, Chain(inner, head) if inner else head, n_outputs, has_output_axis)
    return _made_of(members, form, inputs, head)


def apply_head(reading: Reading, head: Head, n_outputs: int | None = None) -> Reading:
    """`compose` for one reading. By default the head keeps the outputs' shape."""
    has_axis = reading.form.has_output_axis if n_outputs is None else n_outputs > 1
    return compose([reading], head, n_outputs or reading.form.n_outputs, has_output_axis=has_axis)


def _made_of(members: Sequence[Reading], form: Form, inputs: InputSchema, head: Head) -> Reading:
    asked = tuple(member.own_output for member in members if member.own_output)
    own_output = _OverMembers(asked, head, form.has_output_axis)
    return Reading(
        form=form,
        inputs=inputs,
        own_output=own_output if len(asked) == len(members) else None,
        precision=min((np.dtype(member.precision) for member in members), key=lambda t: t.itemsize),
        inexact_reason=next((m.inexact_reason for m in members if m.inexact_reason), None),
        calls_model=any(member.calls_model for member in members),
        needs_background=next((m.needs_background for m in members if m.needs_background), None),
    )


@dataclass(frozen=True, eq=False)
class _OverMembers:
    """The head of the members' own outputs. It serves if no library knows the whole model."""

    own_outputs: tuple[Callable[[Table], Any], ...]
    head: Head
    has_output_axis: bool

    def __call__(self, table: Table) -> Floats:
        each = [np.asarray(own_output(table), np.float64) for own_output in self.own_outputs]
        outputs = self.head(np.column_stack(each))
        return outputs if self.has_output_axis else outputs[:, 0]


def _add_additive(
    members: Sequence[Reading], weights: Sequence[Floats], intercept: Floats, has_axis: bool
) -> tuple[Form, InputSchema]:
    inputs, columns = _join_inputs([member.inputs for member in members])
    parts = [
        SumPart(part.form, own_columns[part.columns], part.weights @ weight)
        for member, own_columns, weight in zip(members, columns, weights, strict=True)
        for part in _parts(member.form.additive)
    ]
    return _add_parts(parts, intercept, len(inputs.sources), has_axis), inputs


def _suits_any_parent(inputs: InputSchema) -> bool:
    """False if the encoder takes a DMatrix or a Pool, whose offsets are meant for its booster."""
    return describe(inputs.encode).container_library is None


def _join_inputs(members: Sequence[InputSchema]) -> tuple[InputSchema, list[Ints]]:
    """The members' columns laid side by side, and the positions of each member's among them."""
    if len(members) == 1 and _suits_any_parent(members[0]):
        return members[0], [np.arange(len(members[0].sources))]
    count = members[0].count
    if any(member.count != count for member in members):
        raise ValueError("The members of this model were not fitted on the same columns.")
    orders = {member.names for member in members if member.names}
    if len(orders) > len(set(map(frozenset, orders))):
        raise unsupported("model", "its members record their columns in different orders")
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
        combined={
            int(own[column]): derivation
            for member, own in zip(members, columns, strict=True)
            for column, derivation in member.combined.items()
        },
    ), columns


def _parts(form: Form) -> tuple[SumPart, ...]:
    if isinstance(form, FormSum):
        return form.parts
    return (SumPart(form, np.arange(form.n_features), np.eye(form.n_outputs)),)


def _add_parts(parts: Sequence[SumPart], intercept: Floats, n_columns: int, has_axis: bool) -> Form:
    """All trees become one ensemble, and linear models of the same columns become one model."""
    trees = [part for part in parts if isinstance(part.form, TreeEnsemble)]
    lines: dict[bytes, list[SumPart]] = {}
    others = []
    for part in parts:
        if type(part.form) is LinearModel:
            lines.setdefault(part.columns.tobytes(), []).append(part)
        elif not isinstance(part.form, TreeEnsemble):
            others.append(part)
    if intercept.any() and not (trees or lines):
        leaf = TreeEnsemble.constant(0.0)  # which will hold the intercept
        trees = [SumPart(leaf, np.zeros(0, np.int64), np.zeros((1, len(intercept))))]
    groups: list[tuple[Callable[..., Form], list[SumPart], Ints]] = [
        (_add_lines, group, group[0].columns) for group in lines.values()
    ]
    if trees:
        groups.append((_add_trees, trees, np.concatenate([part.columns for part in trees])))
    for add, group, columns in groups:
        form = add([p.form for p in group], [p.weights for p in group], intercept, has_axis)
        if len(groups) == 1 and not others and np.array_equal(columns, np.arange(n_columns)):
            return form
        others.append(SumPart(form, columns, np.eye(form.n_outputs)))
        intercept = np.zeros_like(intercept)
    return FormSum(tuple(others), n_columns, has_axis)


def _add_lines(
    forms: Sequence[LinearModel], weights: Sequence[Floats], intercept: Floats, has_axis: bool
) -> LinearModel:
    weight = np.concatenate(weights)
    slopes = np.hstack([form.weights for form in forms]) @ weight
    intercept = intercept + np.concatenate([form.intercept for form in forms]) @ weight
    total = LinearModel(slopes if has_axis else slopes[:, 0], intercept)
    total.weight_sizes = np.hstack([form.weight_sizes for form in forms]) @ abs(weight)
    return total


def _add_trees(
    forms: Sequence[Any], weights: Sequence[Floats], intercept: Floats, has_axis: bool
) -> TreeEnsemble:
    def joined(name: str) -> Any:
        return np.concatenate([getattr(form, name) for form in forms])

    first_columns = np.cumsum([0] + [form.n_features for form in forms])
    value, tree_output = _weighted_leaves(forms, weights)
    base_value = intercept + sum(f.base_value @ w for f, w in zip(forms, weights, strict=True))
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
