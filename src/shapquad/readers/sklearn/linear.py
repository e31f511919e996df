"""Reads scikit-learn's linear models: regressions, classifiers and generalised linear models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import is_sparse
from shapquad.models.links import Exp, Link, NoResponse, OneVersusRest, Sigmoid, Softmax
from shapquad.models.products import LinearModel, LogLinearModel
from shapquad.models.reading import Reading
from shapquad.readers import unsupported
from shapquad.readers.products import product_reading
from shapquad.readers.sklearn.estimators import (
    OwnOutput,
    class_labels,
    input_names,
    library_class,
    n_inputs,
)

_GENERALISED = ("PoissonRegressor", "GammaRegressor", "TweedieRegressor")


def read(model: Any) -> Reading:
    if not hasattr(model, "coef_"):
        raise unsupported(model, "it has no coefficients that shapquad knows how to read")
    kind = library_class(model).__name__
    coefficients = model.coef_.toarray() if is_sparse(model.coef_) else np.asarray(model.coef_)
    weights = coefficients.reshape(-1, n_inputs(model)).T
    names = input_names(model)
    if hasattr(model, "classes_"):
        return _read_classifier(model, kind, weights)
    if kind == "SGDOneClassSVM":
        return product_reading(
            LinearModel(weights[:, 0], -model.offset_),
            input_names=names,
            own_output=OwnOutput(model, "decision_function"),
            scale="decision function",
            response_scale="decision function",
        )

    form = LinearModel(weights if coefficients.ndim == 2 else weights[:, 0], model.intercept_)
    predict = OwnOutput(model, "predict")
    if kind not in _GENERALISED or type(model._base_loss.link).__name__ == "IdentityLink":
        return product_reading(form, input_names=names, own_output=predict)
    return product_reading(
        form,
        input_names=names,
        own_output=OwnOutput(model, "_linear_predictor"),
        scale="log of the mean",
        link=Exp(),
        response_scale="mean",
        exact_response=product_reading(
            LogLinearModel(form),
            input_names=names,
            own_output=predict,
            scale="mean",
            response_scale="mean",
        ),
    )


def _read_classifier(model: Any, kind: str, weights: Floats) -> Reading:
    classes = class_labels(model)
    is_binary = weights.shape[1] == 1
    link = _classifier_link(model, kind, is_binary)
    return product_reading(
        LinearModel(weights[:, 0] if is_binary else weights, model.intercept_),
        input_names=input_names(model),
        own_output=OwnOutput(model, "decision_function"),
        scale="log-odds" if isinstance(link, Sigmoid | Softmax) else "decision function",
        link=link,
        response_scale="probability",
        output_names=classes[-1:] if is_binary else classes,
        is_classifier=True,
        classes=classes,
    )


def _classifier_link(model: Any, kind: str, is_binary: bool) -> Link | NoResponse:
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
        return _Ramp()
    return NoResponse("the modified Huber loss's class probabilities jump where all scores are low")


@dataclass(frozen=True)
class _Ramp(Link):
    """The modified Huber loss's probability: a straight line from 0 at -1 to 1 at 1."""

    def __call__(self, raw: Floats) -> Floats:
        return (np.clip(raw, -1.0, 1.0) + 1.0) / 2.0
