"""Estimators that average several members, or give each an output of its own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from shapquad.arrays import Floats, Ints
from shapquad.data import Table, as_table
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.links import Identity, Link, NoResponse, Normalising, OneVersusRest, Sigmoid
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.combining import add_readings, on_columns
from shapquad.readers.dispatch import read_model
from shapquad.readers.refusals import unsupported
from shapquad.readers.sklearn import forests
from shapquad.readers.sklearn.estimators import (
    MethodOutput,
    as_input,
    class_schema,
    column_inputs,
    input_names,
    library_class,
    n_inputs,
    pair_names,
    target_class_names,
)
from shapquad.readers.sklearn.native_categories import categories_of

_AS_GIVEN = attrgetter("native")


def read(model: Any) -> Reading:
    name = library_class(model).__name__
    if name.startswith("Bagging"):
        return _read_bagging(model)
    if name.startswith("Voting"):
        return _read_voting(model)
    if name.startswith("MultiOutput"):
        return _read_multi_output(model, _read_members(model))
    return _read_one_vs_rest(model)


def _read_bagging(model: Any) -> Reading:
    estimators, columns = model.estimators_, model.estimators_features_
    if all(forests.is_plain_tree(e) and not categories_of(e) for e in estimators):
        return forests.read_mean(model, estimators, columns)
    members = _averaged_members(model)
    first, names = members[0], input_names(model)
    method, outputs = _averaged_output(model, members)
    identity = np.eye(len(model.classes_) if method == "predict_proba" else first.form.n_outputs)
    # A member whose sample missed a class has outputs only for the others.
    places = [identity[e.classes_] if method == "predict_proba" else identity for e in estimators]
    total = add_readings(
        [
            on_columns(member, inputs, _array_columns, n_inputs(model), names)
            for member, inputs in zip(members, columns, strict=True)
        ],
        [place / len(members) for place in places],
        has_output_axis=first.form.has_output_axis,
    )
    own_output = _own_output(model, method, members, partial(as_input, names=None))
    return replace(total, outputs=outputs, own_output=own_output)


def _array_columns(table: Table, columns: Ints) -> Table:
    return as_table(as_input(table, None)[:, columns])


def _read_voting(model: Any) -> Reading:
    if getattr(model, "voting", None) == "hard":
        raise unsupported(model, "a majority of labels is not a sum", 'Fit it with voting="soft"')
    members = _averaged_members(model)
    method, outputs = _averaged_output(model, members)
    weights = np.ones(len(model.estimators)) if model.weights is None else np.array(model.weights)
    weights = weights[[estimator != "drop" for _, estimator in model.estimators]]
    first = members[0].form
    total = add_readings(
        members,
        [share * np.eye(first.n_outputs) for share in weights / weights.sum()],
        has_output_axis=first.has_output_axis,
    )
    return replace(total, outputs=outputs, own_output=_own_output(model, method, members))


def _averaged_output(model: Any, members: Sequence[Reading]) -> tuple[str, OutputSchema]:
    """The model's method that averages its members' raw outputs, and what that average means."""
    nonlinear = [
        (type(estimator).__name__, member.outputs.scale)
        for estimator, member in zip(model.estimators_, members, strict=True)
        if member.outputs.link != Identity()
        or (
            is_classifier(model)
            and not (member.outputs.is_classifier and member.form.has_output_axis)
        )
    ]
    if not nonlinear and not is_classifier(model):
        return "predict", OutputSchema()
    if not nonlinear:
        return "predict_proba", class_schema(model, "probability", Identity(), has_axis=True)
    if hasattr(model, "decision_function") and all(
        len(estimator.classes_) == len(model.classes_) for estimator in model.estimators_
    ):
        first = members[0]
        link = NoResponse("it averages its members' probabilities, not their scores")
        outputs = class_schema(model, first.outputs.scale, link, first.form.has_output_axis)
        if first.outputs.is_one_vs_one:
            outputs = replace(outputs, names=pair_names(outputs.classes or ()), is_one_vs_one=True)
        return "decision_function", outputs
    name, scale = nonlinear[0]
    averaged = "probabilities" if is_classifier(model) else "predictions"
    raise unsupported(
        model,
        f"it averages {averaged}, and its {name} is additive only on another scale ({scale})",
    )


def _read_multi_output(model: Any, members: Sequence[Reading]) -> Reading:
    total = _side_by_side(members, [np.eye(member.form.n_outputs) for member in members])
    if not is_classifier(model):
        responses = [member.exact_response for member in members if member.exact_response]
        is_exact = len(responses) == len(members)
        return replace(
            total,
            own_output=_own_output(model, "predict", members),
            exact_response=_read_multi_output(model, responses) if is_exact else None,
        )
    classes = [
        pair_names(estimator.classes_)
        if member.outputs.is_one_vs_one
        else estimator.classes_[-member.form.n_outputs :]
        for estimator, member in zip(model.estimators_, members, strict=True)
    ]
    outputs = replace(total.outputs, names=target_class_names(classes), is_classifier=True)
    return replace(total, outputs=outputs, own_output=_own_output(model, "predict_proba", members))


def _read_one_vs_rest(model: Any) -> Reading:
    members = _read_members(model)
    if len(members) == 1 and len(model.classes_) == 2:
        only = members[0]
        outputs = class_schema(
            model, only.outputs.scale, only.outputs.link, only.form.has_output_axis
        )
        return replace(
            only, outputs=replace(outputs, replaced_by_offset=only.outputs.replaced_by_offset)
        )
    if any(isinstance(member.outputs.link, Normalising) for member in members):
        raise unsupported(
            model,
            "its members have a multiclass objective, and so two scores for each class",
            "Give them a binary objective",
        )
    total = _side_by_side(members, [np.eye(m.form.n_outputs)[:, -1:] for m in members])
    total = replace(total, own_output=_own_output(model, "decision_function", members))
    scale, link = total.outputs.scale, total.outputs.link
    if model.multilabel_:
        outputs = class_schema(model, scale, link, has_axis=True)
        return replace(total, outputs=replace(outputs, classes=None))
    if isinstance(link, Sigmoid):
        link = OneVersusRest(link.steepness)
    elif isinstance(link, Link):
        link = NoResponse("it divides its members' probabilities by their sum, which can be 0")
    return replace(total, outputs=class_schema(model, f"one-vs-rest {scale}", link, has_axis=True))


def _side_by_side(members: Sequence[Reading], picks: Sequence[Floats]) -> Reading:
    """The outputs `member's output @ pick` of each member, laid end to end."""
    ends = np.cumsum([pick.shape[1] for pick in picks])
    weights = [
        np.pad(pick, ((0, 0), (end - pick.shape[1], ends[-1] - end)))
        for pick, end in zip(picks, ends, strict=True)
    ]
    links = [member.outputs.link for member in members]
    link: Link | NoResponse
    if refusals := [other for other in links if isinstance(other, NoResponse)]:
        link = refusals[0]
    elif any(isinstance(other, Normalising) for other in links):
        link = NoResponse("one of its targets has several class scores")
    elif all(other == links[0] for other in links):
        link = links[0]
    else:
        link = _Blockwise(tuple(x for x in links if isinstance(x, Link)), tuple(ends[:-1]))
    # The member with the most columns lends its labels, since a constant member has none.
    typical = max(members, key=lambda member: len(member.inputs.sources)).outputs
    outputs = OutputSchema(typical.scale, link, typical.response_scale)
    return replace(add_readings(members, weights, has_output_axis=True), outputs=outputs)


def _read_members(model: Any) -> list[Reading]:
    return [
        _read_constant(each) if type(each).__name__ == "_ConstantPredictor" else read_model(each)
        for each in model.estimators_
    ]


def _averaged_members(model: Any) -> list[Reading]:
    """A log-link linear model's prediction is a form of its own, so it can be averaged too."""
    return [member.exact_response or member for member in _read_members(model)]


def _read_constant(estimator: Any) -> Reading:
    """One-vs-rest puts this in place of a member whose label is always, or never, present."""
    leaf = TreeEnsemble.constant(float(estimator.y_[0]))
    inputs = column_inputs(estimator, ColumnEncoder(np.zeros(0, np.int64)))
    own_output = partial(_constant, float(estimator.y_[0]))
    return Reading(form=leaf, inputs=replace(inputs, names=None), own_output=own_output)


def _constant(value: float, table: Table) -> Floats:
    return np.full(table.n_rows, value)


def _own_output(
    model: Any, method: str, members: Sequence[Reading], rows_of: Callable[[Table], Any] = _AS_GIVEN
) -> MethodOutput | None:
    """The model's own method, over members that answer with their own raw outputs.

    Each member's reader knows how to ask its library, whatever holds the rows.
    """
    if any(member.own_output is None for member in members):
        return None
    shell = copy.copy(model)
    shell.estimators_ = shell.named_estimators_ = []  # the members need no copy
    output = MethodOutput(shell, method, rows_of)
    only_positive = library_class(model).__name__ == "OneVsRestClassifier"
    output.model.estimators_ = [
        _StandIn(member.own_output, getattr(estimator, "classes_", None), only_positive)
        for estimator, member in zip(model.estimators_, members, strict=True)
        if member.own_output
    ]
    return output


@dataclass(frozen=True, eq=False)
class _StandIn:
    """Takes a member's place in the committee, and answers with the member's raw output."""

    own_output: Callable[[Table], Any]
    classes_: Any
    only_positive: bool

    def predict(self, rows: Any) -> Floats:
        raw = np.asarray(self.own_output(as_table(rows)), np.float64)
        return raw[:, -1] if self.only_positive and raw.ndim == 2 else raw

    predict_proba = decision_function = predict


@dataclass(frozen=True)
class _Blockwise(Link):
    """Each member's link on its own outputs, which lie between the `cuts`."""

    links: tuple[Link, ...]
    cuts: tuple[int, ...]

    def __call__(self, raw: Floats) -> Floats:
        blocks = zip(self.links, np.split(raw, self.cuts, axis=-1), strict=True)
        return np.concatenate([link(block) for link, block in blocks], axis=-1)

    def units(self, n_outputs: int) -> Floats:
        blocks = zip(self.links, np.diff([0, *self.cuts, n_outputs]), strict=True)
        return np.concatenate([link.units(width) for link, width in blocks])
