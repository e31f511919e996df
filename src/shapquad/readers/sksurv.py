"""Reads scikit-survival's trees, forests, boosting and linear models: risk scores and curves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from shapquad.arrays import Floats, Ints
from shapquad.models.heads import Chain
from shapquad.models.links import Exp
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.common.combining import apply_head
from shapquad.readers.common.containers import as_dense_numbers
from shapquad.readers.common.generalised import with_exact_mean
from shapquad.readers.common.refusals import no_reader, refuse_overrides, unsupported
from shapquad.readers.sklearn import pipelines
from shapquad.readers.sklearn.estimators import numeric_reading, require_fitted, snapshot
from shapquad.readers.sklearn.nodes import node_values, read_trees

_RISK = OutputSchema("risk score", response_scale="risk score")
_LOG_TIME = OutputSchema("log of the time", Exp(), "time")
_AVERAGES = ("SurvivalTree", "ExtraSurvivalTree", "RandomSurvivalForest", "ExtraSurvivalTrees")
_BOOSTING = "GradientBoostingSurvivalAnalysis"
_COMPONENTWISE = "ComponentwiseGradientBoostingSurvivalAnalysis"
_PROPORTIONAL = (_BOOSTING, _COMPONENTWISE, "CoxPHSurvivalAnalysis", "CoxnetSurvivalAnalysis")
_HAZARD, _SURVIVAL = 0, 1  # positions on the last axis of a tree's values


def read(model: Any) -> Reading:
    """What `predict` gives or, if that is a time, its logarithm."""
    kind = _kind(model, (*_AVERAGES, *_PROPORTIONAL, "IPCRidge", "FastSurvivalSVM"))
    if kind in _AVERAGES:
        return _read_mean(model, _risks, _RISK, _risk)
    is_time = (
        kind == "IPCRidge"
        or getattr(model, "loss", "coxph") != "coxph"
        or getattr(model, "rank_ratio", 1) < 1
    )
    outputs, ask = (_LOG_TIME, _log_time) if is_time else (_RISK, _risk)
    if kind != _BOOSTING:
        form = LinearModel(*_line(model, kind))
        return with_exact_mean(numeric_reading(model, form, _asking(model, [], ask), outputs))
    trees = list(model.estimators_.ravel())
    rates = model.learning_rate * getattr(model, "_scale", np.ones(len(trees)))[: len(trees)]
    value = node_values(trees, weights=rates)[:, 0, 0]
    start = model._raw_predict_init(np.zeros((1, model.n_features_in_))).item()
    own_output = _asking(model, trees, ask)
    return read_trees(model, trees, value, own_output, outputs, allows_nan=False, base_value=start)


def read_curve(model: Any, times: Floats) -> Reading:
    """`predict_survival_function` at a time, or at each of a list of them."""
    if isinstance(model, Pipeline):
        return pipelines.read(model, partial(read_curve, times=times))
    kind, scale = _kind(model, _AVERAGES + _PROPORTIONAL), "survival probability"
    names = tuple(int(t) if t.is_integer() else t for t in times.ravel().tolist())
    outputs = OutputSchema(scale, response_scale=scale, names=names, takes_offset=False)
    ask = partial(_curve, times)
    if kind in _AVERAGES:
        if model.low_memory:
            reason = "low_memory=True keeps no curves"
            raise unsupported(model, reason, "Fit it with low_memory=False", can_be_called=False)
        steps = _steps(model.unique_times_, times)
        return _read_mean(model, lambda tree: tree.tree_.value[:, steps, _SURVIVAL], outputs, ask)
    if kind == "CoxnetSurvivalAnalysis":
        baseline = model._get_baseline_model(None).baseline_survival_
    else:  # the getter says why a model of times has no baseline
        getter = getattr(model, "_get_baseline_model", lambda: model._baseline_model)
        baseline = getter().baseline_survival_
    head = _Proportional(np.ravel(baseline.y[_steps(baseline.x, times)]))
    curve = apply_head(read(model), head, times.size)
    curve.form.has_output_axis = times.ndim == 1
    trees = list(model.estimators_.ravel()) if kind == _BOOSTING else []
    return replace(curve, outputs=outputs, own_output=_asking(model, trees, ask))


def _kind(model: Any, known: tuple[str, ...]) -> str:
    """The name of the model's class in the library."""
    own = [c for c in type(model).__mro__ if c.__module__.startswith("sksurv.")]
    if not own or own[0].__name__ not in known:
        raise no_reader(model)
    refuse_overrides(model, own[0])
    require_fitted(model)
    return own[0].__name__


def _read_mean(
    model: Any, of_tree: Callable[[Any], Floats], outputs: OutputSchema, ask: Callable[..., Any]
) -> Reading:
    trees = getattr(model, "estimators_", [model])
    value = node_values(trees, of_tree) / len(trees)
    return read_trees(model, trees, value, _asking(model, trees, ask), outputs)


def _risks(tree: Any) -> Floats:
    """Each node's cumulative hazard, summed over the times of the events."""
    value = tree.tree_.value
    return value[:, 0, 0] if tree.low_memory else value[:, :, _HAZARD] @ (1.0 * tree.is_event_time_)


def _line(model: Any, kind: str) -> tuple[Floats, float]:
    """The weights and the intercept."""
    weights, intercept = model.coef_, getattr(model, "intercept_", 0.0)
    if kind == _COMPONENTWISE:
        return weights[1:], weights[0]
    if kind == "CoxnetSurvivalAnalysis":  # it predicts with the last penalty of its path
        return weights[:, -1], -model.offset_[-1]
    return (-weights, -intercept) if getattr(model, "rank_ratio", 0) == 1 else (weights, intercept)


def _steps(known: Floats, times: Floats) -> Ints:
    """The step of a curve that holds each time. The first one reaches back to 0."""
    if times.min() < 0 or times.max() > known[-1]:
        raise ValueError(
            f"times must lie from 0 to {known[-1]:g}, the last time that the model was fitted on."
        )
    return np.maximum(np.searchsorted(known, times, side="right") - 1, 0)


@dataclass(frozen=True, eq=False)
class _Proportional:
    """Under proportional hazards, S(t) = baseline(t) ^ exp(risk)."""

    baseline: Floats

    def __call__(self, risk: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return self.baseline ** np.exp(risk)


def _asking(model: Any, trees: list[Any], ask: Callable[[Any, Floats], Any]) -> Chain:
    twin = snapshot(model, trees)
    vars(twin).pop("feature_names_in_", None)
    return Chain(as_dense_numbers, partial(ask, twin))


def _risk(model: Any, rows: Floats) -> Floats:
    return model.predict(rows)


def _log_time(model: Any, rows: Floats) -> Floats:
    return np.log(model.predict(rows))


def _curve(times: Floats, model: Any, rows: Floats) -> Floats:
    return np.array([curve(times) for curve in model.predict_survival_function(rows)])
