"""Reads stacking: a final estimator over its members' predictions, and perhaps the inputs too."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from shapquad.arrays import Floats
from shapquad.data import Table, as_table
from shapquad.errors import UnsupportedModelError
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.heads import Chain, OnMatrix, Polyline
from shapquad.models.links import Link, NoResponse
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema, OutputSchema
from shapquad.readers.common.combining import add_readings, apply_head, compose
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.examples import example_rows
from shapquad.readers.common.methods import (
    method_of,
    numeric_labels,
    positive_class,
    read_method,
    response_of,
    without_noise,
)
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.common.scores import pair_names
from shapquad.readers.sklearn.estimators import (
    ClassOutput,
    class_schema,
    predicted_class,
    probability_schema,
)
from shapquad.readers.sklearn.stand_ins import over_members


def read(model: Any) -> Reading:
    if (reading := _read_linear(model)) is not None:
        is_kept = reading.form.head is None or isinstance(reading.outputs.link, NoResponse)
        return reading if is_kept else response_of(model, reading)
    if not is_classifier(model):
        return _read_any(model, "predict")
    if hasattr(model, "predict_proba"):
        return replace(_read_any(model, "predict_proba"), outputs=probability_schema(model))
    if hasattr(model, "decision_function"):
        reading = _read_any(model, "decision_function")
        link = NoResponse("its final estimator gives scores, not probabilities")
        outputs = class_schema(model, "decision function", link, reading.form.has_output_axis)
        shapes = {v for k, v in model.final_estimator_.get_params().items() if k.endswith("_shape")}
        if "ovo" in shapes and reading.form.has_output_axis:
            outputs = replace(outputs, names=pair_names(model.classes_), is_one_vs_one=True)
        return replace(reading, outputs=outputs)
    return predicted_class(model, _read_any(model, "predict"))


def read_method_of_classifier(model: Any, method: str) -> Reading:
    """Its `predict` or `decision_function`."""
    if (reading := _read_linear(model)) is not None:
        return method_of(model, reading, method)
    reading = _read_any(model, method)
    if method != "predict":
        return reading
    labels = numeric_labels(model)  # the final estimator knows the classes by their positions
    return apply_head(reading, Polyline(np.arange(len(labels), dtype=np.float64), labels))


def _read_members(model: Any) -> list[Reading]:
    """The columns that the members give to the final estimator."""
    if isinstance(getattr(model, "_label_encoder", None), list):
        raise unsupported(model, "it was fitted on several targets", "Fit a stack for each")
    members = list(map(read_method, model.estimators_, model.stack_method_))
    is_binary = len(getattr(model, "classes_", ())) == 2
    return [
        positive_class(member) if is_binary and method == "predict_proba" else member
        for member, method in zip(members, model.stack_method_, strict=True)
    ]


def _read_linear(model: Any) -> Reading | None:
    """The final estimator's linear predictor with its link. None if it has no such thing."""
    try:
        with example_rows(None, None, may_call=False):  # `_read_any` calls it, on the parts
            final = read_model(model.final_estimator_)
    except UnsupportedModelError:
        return None
    form, outputs = final.form, final.outputs
    if type(form) is not LinearModel or not isinstance(final.inputs.encode, ColumnEncoder):
        return None
    if outputs.is_one_vs_one or (final.exact_response and not isinstance(outputs.link, Link)):
        return None
    members = _read_members(model)
    own_output = _own_output(model, members, final.own_output)
    *weights, rest = np.split(form.weights, np.cumsum([m.form.n_outputs for m in members]))
    if model.passthrough:
        members.append(Reading.of_plain_numbers(LinearModel(rest)))
        weights.append(np.eye(form.n_outputs))
    if is_classifier(model):
        outputs = class_schema(model, outputs.scale, outputs.link, form.has_output_axis)
    total = add_readings(members, weights, form.intercept, has_output_axis=form.has_output_axis)
    return replace(total, outputs=outputs, own_output=own_output)


def _read_any(model: Any, method: str) -> Reading:
    """One method of any final estimator, of which a copy is called on every coalition."""
    members = [
        without_noise(member) if asked == "predict_proba" else member
        for member, asked in zip(_read_members(model), model.stack_method_, strict=True)
    ]
    final = copy.deepcopy(model.final_estimator_)
    final.set_params(**{name: 1 for name in final.get_params() if name.endswith("n_jobs")})
    call: Callable[[Any], Any] = getattr(final, method)
    call = ClassOutput(call) if method == "predict_proba" else call
    own_output = _own_output(model, members, Chain(attrgetter("native"), call))
    width = sum(member.form.n_outputs for member in members)
    if model.passthrough:
        count = members[0].inputs.count
        members.append(_read_inputs(count, get_tags(final).input_tags.allow_nan))
        width += count
    example = np.asarray(call(np.zeros((2, width))))
    n_outputs = example.size // 2
    reading = compose(members, OnMatrix(call), n_outputs, has_output_axis=example.ndim == 2)
    return replace(reading, outputs=OutputSchema(), own_output=own_output)


def _own_output(model: Any, members: list[Reading], final: Any) -> Chain | None:
    columns = over_members(model, "_transform", members, model.stack_method_)
    return Chain(Chain(columns, _as_table_of_floats), final) if columns else None


def _as_table_of_floats(columns: Any) -> Table:
    return as_table(columns.astype(np.float64))


def _read_inputs(count: int, allows_nan: bool) -> Reading:
    """Each input as a part. A sum cannot hold NaN, so a further part says where one was."""
    form = LinearModel(np.eye(count * (1 + allows_nan)))
    if not allows_nan:
        return Reading.of_plain_numbers(form)
    encode = Chain(ColumnEncoder(np.arange(count), allows_infinity=False), _with_nan_flags)
    inputs = InputSchema(count=count, encode=encode, sources=np.tile(np.arange(count), 2))
    return apply_head(Reading(form=form, inputs=inputs), _with_nan, count)


def _with_nan_flags(numbers: Floats) -> Floats:
    return np.hstack([np.nan_to_num(numbers), np.isnan(numbers)])


def _with_nan(parts: Floats) -> Floats:
    numbers, flags = np.split(parts, 2, axis=-1)
    return np.where(flags > 0.5, np.nan, numbers)
