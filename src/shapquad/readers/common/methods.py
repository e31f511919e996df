"""Readings of what one of a model's methods returns, for a model that is a member of another.

The raw output of such a reading is the method's result, so a caller ignores its link. A binary
classifier's probabilities may be one output or two, and its labels must be numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.errors import UnsupportedModelError
from shapquad.models.heads import Winner
from shapquad.models.links import Identity, NoResponse
from shapquad.models.reading import Reading
from shapquad.readers.ancestry import classes_from, library_of
from shapquad.readers.common.calling import read_or_call
from shapquad.readers.common.combining import add_readings, apply_head
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.common.scores import classes_of

# Coarser than the rounding of a sum of leaves, and finer than anything that the guard notices.
_DECIMALS_OF_A_PROBABILITY = 12


def read_method(model: Any, method: str) -> Reading:
    """Read "predict", "predict_proba" or "decision_function" of a model."""
    return read_or_call(model, partial(_read_method, model, method), method)


def _read_method(model: Any, method: str) -> Reading:
    if method == "decision_function" and classes_from(model, "flaml"):
        raise unsupported(model, "its decision_function skips the steps that FLAML has fitted")
    if library_of(model) == "sklearn" and method != "predict_proba":
        special = import_module("shapquad.readers.sklearn.special_methods").read(model, method)
        if special is not None:
            return special
    return method_of(model, read_model(model), method)


def method_of(model: Any, reading: Reading, method: str) -> Reading:
    """A method that follows from the model's own reading."""
    outputs, is_catboost = reading.outputs, library_of(model) == "catboost"
    if method == "predict" and classes_of(model) is None:
        if outputs.is_outlier_score:
            raise unsupported(model, "its predict gives labels for outliers, and not a score")
        # CatBoost's predict undoes the logarithm for only some of its losses.
        default = getattr(model, "_get_default_prediction_type", lambda: "RawFormulaVal")
        is_raw = is_catboost and default() == "RawFormulaVal"
        return reading if is_raw else response_of(model, reading)
    if not outputs.is_classifier or len(outputs.classes or ()) != len(model.classes_):
        raise unsupported(model, f"its {method} is not that of a classifier of one target")
    if method == "predict_proba":
        return response_of(model, reading)
    is_probability = outputs.link == Identity()
    if method == "predict":
        if is_catboost and model.get_probability_threshold() != 0.5:
            raise unsupported(model, "its labels follow a probability threshold of its own")
        return apply_head(reading, Winner(numeric_labels(model), 0.5 * is_probability), 1)
    if is_probability or outputs.is_one_vs_one:
        raise unsupported(model, "its decision_function is not a sum of its members' raw outputs")
    return reading


def response_of(model: Any, reading: Reading) -> Reading:
    """The reading whose raw output is this one's response."""
    link = reading.outputs.link
    if reading.exact_response is not None:
        return reading.exact_response
    if isinstance(link, NoResponse):
        raise unsupported(model, f"its predictions are needed, but {link.reason}")
    if link == Identity():
        return reading
    outputs = replace(
        reading.outputs,
        link=Identity(),
        scale=reading.outputs.response_scale,
        replaced_by_offset=0.0,
    )
    return replace(apply_head(reading, link), outputs=outputs)


def with_response(reading: Reading, read_response: Callable[[], Reading]) -> Reading:
    """Add the response that no link gives. The raw output is of use even if that is refused."""
    if isinstance(reading.outputs.link, NoResponse):
        with suppress(UnsupportedModelError):
            response = read_response()
            if np.array_equal(response.inputs.sources, reading.inputs.sources):
                return replace(reading, exact_response=response)
    return reading


def positive_class(probabilities: Reading) -> Reading:
    """The last of a classifier's probabilities, without an output axis."""
    if not probabilities.form.has_output_axis:
        return probabilities
    last = np.eye(probabilities.form.n_outputs)[:, -1:]
    return add_readings([probabilities], [last], has_output_axis=False)


def in_classes(
    members: Sequence[Reading],
    classes: Sequence[Any],
    shares: Sequence[float] | Floats,
    n_classes: int,
    has_output_axis: bool,
) -> Reading:
    """The weighted sum of probabilities, where each member knows some of the `classes`, by number.

    Without an output axis, the sum is that of the last class.
    """
    places = np.eye(n_classes)[:, 0 if has_output_axis else -1 :]
    weights, intercept = [], np.zeros(places.shape[1])
    for member, own, share in zip(members, classes, shares, strict=True):
        weight = share * places[np.asarray(own, np.intp)]
        if member.form.n_outputs < len(weight):  # the first of two classes has 1 - p
            weight, intercept = weight[1:] - weight[:1], intercept + weight[0]
        weights.append(weight)
    return add_readings(members, weights, intercept, has_output_axis=has_output_axis)


def without_noise(probabilities: Reading) -> Reading:
    """Rounds probabilities that are sums, so that a forest's 0 and 1 are exactly that.

    It is for a head that magnifies the last digits, as a logarithm or a threshold does.
    """
    if probabilities.form.head is not None:
        return probabilities
    return apply_head(probabilities, _rounded)


def _rounded(probabilities: Floats) -> Floats:
    return probabilities.round(_DECIMALS_OF_A_PROBABILITY)


def numeric_labels(model: Any) -> Floats:
    labels = np.asarray(model.classes_)
    if labels.dtype.kind not in "biuf":
        raise unsupported(model, "its predict gives labels that are not numbers")
    return labels.astype(np.float64)
