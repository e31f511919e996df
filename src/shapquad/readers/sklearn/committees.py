"""Estimators that average several members, let them vote, or give each an output of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from shapquad.arrays import Floats, Ints
from shapquad.data import Table, as_table
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.heads import Blockwise, Chain, Majority, OneHot, Shares, WeightedMedian
from shapquad.models.links import Identity, Link, NoResponse, Normalising, OneVersusRest, Sigmoid
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.common.combining import add_readings, apply_head, compose, on_columns
from shapquad.readers.common.containers import as_input
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.methods import (
    in_classes,
    method_of,
    numeric_labels,
    positive_class,
    read_method,
    response_of,
    with_response,
    without_noise,
)
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.common.scores import pair_names, target_class_names
from shapquad.readers.sklearn import forests
from shapquad.readers.sklearn.estimators import (
    ClassOutput,
    class_schema,
    column_inputs,
    input_names,
    n_inputs,
    predicted_class,
)
from shapquad.readers.sklearn.native_categories import categories_of
from shapquad.readers.sklearn.stand_ins import over_members

_AS_ARRAY = partial(as_input, names=None)


def read_bagging(model: Any) -> Reading:
    estimators, columns = model.estimators_, model.estimators_features_
    if all(forests.is_plain_tree(e) and not categories_of(e) for e in estimators):
        return forests.read_mean(model, columns)
    shares = np.full(len(estimators), 1 / len(estimators))
    if not is_classifier(model):
        return _mean(model, "predict", [read_method(e, "predict") for e in estimators], shares)
    members = _read_members(model)

    def read_probabilities() -> Reading:
        each = list(map(_probabilities_or_vote, estimators, members))
        return _mean(model, "predict_proba", each, shares)

    first = members[0]
    if not hasattr(model, "decision_function") or any(
        len(estimator.classes_) < len(model.classes_)
        or member.outputs.link == Identity()
        or member.calls_model
        for estimator, member in zip(estimators, members, strict=True)
    ):
        return read_probabilities()
    link = NoResponse("it averages its members' probabilities, not their scores")
    outputs = class_schema(model, first.outputs.scale, link, first.form.has_output_axis)
    if first.outputs.is_one_vs_one:
        outputs = replace(outputs, names=pair_names(outputs.classes or ()), is_one_vs_one=True)
    scores = replace(_mean(model, "decision_function", members, shares), outputs=outputs)
    return with_response(scores, read_probabilities)


def _probabilities_or_vote(estimator: Any, member: Reading) -> Reading:
    """Bagging counts the label of a member without probabilities as certain."""
    if hasattr(estimator, "predict_proba"):
        return method_of(estimator, member, "predict_proba")
    labels = numeric_labels(estimator)
    labels = labels[1:] if len(labels) == 2 else labels
    return apply_head(read_method(estimator, "predict"), OneHot(labels), len(labels))


def _mean(model: Any, method: str, members: Sequence[Reading], shares: Floats) -> Reading:
    """The weighted mean of the members' raw outputs, which is the model's `method`."""
    own_output: Any
    if hasattr(model, "estimators_features_"):
        own_output = over_members(model, method, members, rows_of=_AS_ARRAY)
        members = _on_arrays(model, members, model.estimators_features_)
    else:
        own_output = over_members(model, method, members)
    if method != "predict_proba":
        first = members[0].form
        weights = [share * np.eye(first.n_outputs) for share in shares]
        total = add_readings(members, weights, has_output_axis=first.has_output_axis)
        return replace(total, own_output=own_output)
    # A mean of forests has both of two classes, as a forest has.
    n_classes = len(model.classes_)
    has_axis = n_classes != 2 or all(m.form.has_output_axis and not m.form.head for m in members)
    # A bagged member whose sample missed a class has outputs only for the others.
    known = [
        e.classes_ if len(e.classes_) < n_classes else range(n_classes) for e in model.estimators_
    ]
    return replace(
        in_classes(members, known, shares, n_classes, has_axis),
        outputs=class_schema(model, "probability", Identity(), has_axis),
        own_output=own_output if has_axis else own_output and ClassOutput(own_output),
    )


def _on_arrays(model: Any, members: Sequence[Reading], columns: Sequence[Ints]) -> list[Reading]:
    """The members on the model's inputs, of which each gets some `columns` as an array."""
    return [
        on_columns(member, own, _array_columns, n_inputs(model), input_names(model))
        for member, own in zip(members, columns, strict=True)
    ]


def _array_columns(table: Table, columns: Ints) -> Table:
    return as_table(as_input(table, None)[:, columns])


def read_voting(model: Any) -> Reading:
    weights = np.ones(len(model.estimators)) if model.weights is None else np.array(model.weights)
    weights = weights[[estimator != "drop" for _, estimator in model.estimators]]
    method = "predict_proba" if getattr(model, "voting", None) == "soft" else "predict"
    members = [read_method(estimator, method) for estimator in model.estimators_]
    if getattr(model, "voting", None) != "hard":
        return _mean(model, method, members, weights / weights.sum())
    winner = compose(members, Majority(weights, len(model.classes_)), 1, has_output_axis=False)
    if (labels := over_members(model, method, members)) is not None:
        positions = partial(np.searchsorted, np.array(model.classes_))
        winner = replace(winner, own_output=Chain(labels, positions))
    return predicted_class(model, winner)


def read_median(model: Any) -> Reading:
    members = [read_method(estimator, "predict") for estimator in model.estimators_]
    placed = _on_arrays(model, members, [np.arange(n_inputs(model))] * len(members))
    head = WeightedMedian(model.estimator_weights_[: len(members)].copy())
    own_output = over_members(model, "predict", members, rows_of=_AS_ARRAY)
    return replace(compose(placed, head, 1, has_output_axis=False), own_output=own_output)


def read_multi_output(model: Any, readings: Sequence[Reading] = ()) -> Reading:
    """`readings` take the place of the members' own."""
    members = readings or _read_members(model)
    total = _side_by_side(members, [np.eye(member.form.n_outputs) for member in members])

    def read_responses() -> Reading:
        return read_multi_output(model, list(map(response_of, model.estimators_, members)))

    if not is_classifier(model):
        total = replace(total, own_output=over_members(model, "predict", members))
        if all(member.exact_response for member in members):
            return replace(total, exact_response=read_responses())
        return with_response(total, read_responses)
    classes = [
        pair_names(estimator.classes_)
        if member.outputs.is_one_vs_one
        else estimator.classes_[-member.form.n_outputs :]
        for estimator, member in zip(model.estimators_, members, strict=True)
    ]
    outputs = replace(total.outputs, names=target_class_names(classes), is_classifier=True)
    return with_response(replace(total, outputs=outputs), read_responses)


def read_one_vs_rest(model: Any) -> Reading:
    members = _read_members(model)
    if len(members) == 1 and len(model.classes_) == 2:
        return _with_classes_of(model, members[0])
    if any(isinstance(member.outputs.link, Normalising) for member in members):
        raise unsupported(
            model,
            "its members have a multiclass objective, and so two scores for each class",
            "Give them a binary objective",
        )
    total = _side_by_side(members, [np.eye(m.form.n_outputs)[:, -1:] for m in members])
    scale, link = total.outputs.scale, total.outputs.link
    if model.multilabel_:
        outputs = replace(class_schema(model, scale, link, has_axis=True), classes=None)
    else:
        if isinstance(link, Sigmoid):
            link = OneVersusRest(link.steepness)
        elif isinstance(link, Link):
            link = NoResponse("it divides its members' probabilities by their sum")
        outputs = class_schema(model, f"one-vs-rest {scale}", link, has_axis=True)
    read_probabilities = partial(_rest_probabilities, model, members)
    return with_response(replace(total, outputs=outputs), read_probabilities)


def _rest_probabilities(model: Any, members: Sequence[Reading]) -> Reading:
    """One-vs-rest's `predict_proba`."""
    if not hasattr(model, "predict_proba"):
        raise unsupported(model, "its members give no probabilities")
    each = [positive_class(r) for r in map(response_of, model.estimators_, members)]
    outputs = class_schema(model, "probability", Identity(), has_axis=True)
    if model.multilabel_:
        total = _side_by_side(each, [np.eye(1)] * len(each))
        outputs = replace(outputs, classes=None)
    else:
        each = list(map(without_noise, each))
        total = compose(each, Shares(if_empty=0.0), len(each), has_output_axis=True)
    return replace(total, outputs=outputs, own_output=over_members(model, "predict_proba", each))


def _with_classes_of(model: Any, member: Reading) -> Reading:
    """The only member of a binary one-vs-rest, which knows the classes as 0 and 1."""
    own, response = member.outputs, member.exact_response
    outputs = class_schema(model, own.scale, own.link, member.form.has_output_axis)
    return replace(
        member,
        outputs=replace(outputs, replaced_by_offset=own.replaced_by_offset),
        exact_response=response and _with_classes_of(model, response),
    )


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


def _read_constant(estimator: Any) -> Reading:
    """One-vs-rest puts this in place of a member whose label is always, or never, present."""
    leaf = TreeEnsemble.constant(float(estimator.y_[0]))
    inputs = column_inputs(estimator, ColumnEncoder(np.zeros(0, np.int64)))
    own_output = partial(_constant, float(estimator.y_[0]))
    return Reading(form=leaf, inputs=replace(inputs, names=None), own_output=own_output)


def _constant(value: float, table: Table) -> Floats:
    return np.full(table.n_rows, value)


@dataclass(frozen=True)
class _Blockwise(Link):
    """Each member's link on its own outputs, which lie between the `cuts`."""

    links: tuple[Link, ...]
    cuts: tuple[int, ...]

    def __call__(self, raw: Floats) -> Floats:
        return Blockwise(self.links, self.cuts)(raw)

    def units(self, n_outputs: int) -> Floats:
        blocks = zip(self.links, np.diff([0, *self.cuts, n_outputs]), strict=True)
        return np.concatenate([link.units(width) for link, width in blocks])
