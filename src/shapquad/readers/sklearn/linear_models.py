"""Reads scikit-learn's linear models: regressions, classifiers and generalised linear models."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data.convert import as_dense
from shapquad.models.heads import Chain, Shares
from shapquad.models.links import FunctionLink, Link, NoResponse, OneVersusRest, Sigmoid, Softmax
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.common.combining import apply_head
from shapquad.readers.common.generalised import with_exact_mean
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.sklearn.estimators import (
    ONE_CLASS_OUTPUT,
    MethodOutput,
    class_schema,
    library_class,
    n_inputs,
    numeric_reading,
    probability_schema,
    variance_power,
)

_GENERALISED = ("PoissonRegressor", "GammaRegressor", "TweedieRegressor")
_PARTIAL_LEAST_SQUARES = ("PLSRegression", "PLSCanonical", "CCA")


def read(model: Any) -> Reading:
    if not hasattr(model, "coef_"):
        raise unsupported(model, "it has no coefficients that shapquad knows how to read")
    kind = library_class(model).__name__
    coefficients = np.asarray(as_dense(model.coef_))
    weights = coefficients.reshape(-1, n_inputs(model)).T
    if hasattr(model, "classes_"):
        return _read_classifier(model, kind, weights)
    if kind == "SGDOneClassSVM":
        form = LinearModel(weights[:, 0], -model.offset_)
        return numeric_reading(
            model, form, MethodOutput(model, "decision_function"), ONE_CLASS_OUTPUT
        )

    has_axis, intercept = coefficients.ndim == 2, model.intercept_
    if kind in _PARTIAL_LEAST_SQUARES:  # their intercept is that of centred columns
        has_axis, intercept = not model._predict_1d, intercept - model._x_mean @ weights
    form = LinearModel(weights if has_axis else weights[:, 0], intercept)
    predict = MethodOutput(model, "predict")
    if kind not in _GENERALISED or type(model._base_loss.link).__name__ == "IdentityLink":
        return numeric_reading(model, form, predict)
    log_mean = OutputSchema.of_log_mean(variance_power(model._base_loss))
    linear_predictor = MethodOutput(model, "_linear_predictor")
    return with_exact_mean(numeric_reading(model, form, linear_predictor, log_mean), predict)


def _read_classifier(model: Any, kind: str, weights: Floats) -> Reading:
    is_binary = weights.shape[1] == 1
    link = _classifier_link(model, kind, is_binary)
    scale = "log-odds" if isinstance(link, Sigmoid | Softmax) else "decision function"
    form = LinearModel(weights[:, 0] if is_binary else weights, model.intercept_)
    outputs = class_schema(model, scale, link, has_axis=not is_binary)
    scores = numeric_reading(model, form, MethodOutput(model, "decision_function"), outputs)
    if isinstance(link, Link) or not hasattr(model, "predict_proba"):
        return scores
    # The modified Huber loss of several classes, which are equally likely where all scores are low.
    shares = apply_head(scores, Chain(_ramp, Shares(1 / form.n_outputs)))
    own_output = MethodOutput(model, "predict_proba")
    response = replace(shares, outputs=probability_schema(model), own_output=own_output)
    return replace(scores, exact_response=response)


def _classifier_link(model: Any, kind: str, is_binary: bool) -> Link | NoResponse:
    if kind == "LinearDiscriminantAnalysis":
        return Sigmoid() if is_binary else Softmax()
    if kind.startswith("LogisticRegression"):
        # Up to scikit-learn 1.7, `multi_class` and the solver chose between two forms.
        scheme = getattr(model, "multi_class", "auto")
        if is_binary:
            return Sigmoid(2.0 if scheme == "multinomial" else 1.0)
        is_one_vs_rest = scheme == "ovr" or model.solver == "liblinear"
        return OneVersusRest() if is_one_vs_rest else Softmax()
    if not hasattr(model, "predict_proba"):
        return NoResponse(f"this {kind} gives scores, not probabilities")
    if model.loss == "log_loss":
        return Sigmoid() if is_binary else OneVersusRest()
    if is_binary:
        return FunctionLink(_ramp)
    return NoResponse("the modified Huber loss's class probabilities jump where all scores are low")


def _ramp(raw: Floats) -> Floats:
    """The modified Huber loss's probability: a straight line from 0 at -1 to 1 at 1."""
    return (np.clip(raw, -1.0, 1.0) + 1.0) / 2.0
