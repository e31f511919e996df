"""Picks the function of a model that is called when we cannot read it, and names its outputs."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import combinations
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.models.links import Identity
from shapquad.models.schemas import DECISION_FUNCTION, PREDICTED_CLASS, PROBABILITIES, OutputSchema
from shapquad.readers.ancestry import library_of

_METHODS = ("predict_proba", "decision_function", "predict", "score_samples")
_PREDICTING_LABELS = ("classifier", "clusterer", "outlier_detector", "density_estimator")
# The objectives under which a `Booster` predicts probabilities, and those under which it picks.
_GIVING_PROBABILITIES = ("binary:logistic", "multi:softprob", "binary", "multiclass")
_GIVING_LABELS = ("multi:softmax", "binary:hinge")
_ROUNDED_TOTAL = 1e-3  # how far from 1 the sum of half-precision probabilities may be


@dataclass(frozen=True, eq=False)
class Scorer:
    """A function from rows to the numbers to explain.

    Attributes:
        owner: The model, which may record its inputs and classes.
        method: What the function gives, as the name of the usual method for that, or "wins" for
            a classifier that gives only labels.
        may_give_labels: Whether nothing rules out that integers from it are labels.
    """

    function: Callable[[Any], Any]
    name: str
    owner: Any
    method: str = "predict"
    may_give_labels: bool = False

    def describe(self, sample: Floats) -> tuple[OutputSchema, bool]:
        """What outputs like this sample mean, and whether only the second of two is kept."""
        width, classes = sample[0].size, classes_of(self.owner)
        if self.method == "predict":
            return OutputSchema(), False
        is_score = self.method in ("decision_function", "score_samples")
        if is_score and classes is None:
            scale = self.method.replace("_", " ").removesuffix(" samples")
            return OutputSchema(scale, Identity(), scale, is_outlier_score=True), False
        outputs = DECISION_FUNCTION if is_score else PROBABILITIES
        outputs = PREDICTED_CLASS if self.method == "wins" else outputs
        if classes and isinstance(classes[0], tuple):
            each = classes if sum(map(len, classes)) == width else [own[-1:] for own in classes]
            names = target_class_names(each)
            return replace(outputs, names=names if len(names) == width else None), False
        classes = classes or tuple(range(max(2, width)))
        is_pairwise = getattr(self.owner, "decision_function_shape", None) == "ovo"
        if is_score and is_pairwise and len(classes) > 2:
            pairs = pair_names(classes)
            return replace(outputs, names=pairs, classes=classes, is_one_vs_one=True), False
        if width != len(classes) and (width, len(classes)) != (1, 2):
            raise ValueError(
                f"{self.name} returns {width} numbers for a row, but the model has "
                f"{len(classes)} classes."
            )
        if width > 1 and not is_score and (abs(sample.sum(axis=1) - 1) > _ROUNDED_TOTAL).any():
            return replace(outputs, names=classes), False  # a row can have several labels
        is_mirrored = width == 2 and not is_score
        return outputs.with_classes(classes, 1 if is_mirrored else width), is_mirrored


def scorer_of(model: Any, method: str | None = None) -> Scorer | None:
    """The model's scores, and never its labels unless a model around it asks for that `method`.

    It is None if there is no such function.
    """
    if isinstance(model, str | os.PathLike):  # of the files, only ONNX ones can be run as they are
        model = import_module("shapquad.readers.common.saved_models").onnx_model_in(model)
    if model is None or isinstance(model, type):
        return None
    ancestors = {(c.__module__.partition(".")[0], c.__name__) for c in type(model).__mro__}
    if ("onnx", "ModelProto") in ancestors:
        runner = import_module("shapquad.readers.onnx").runner_of(model)
        method = "predict_proba" if runner and runner.classes_ else "predict"
        return runner and Scorer(runner.predict, "the ONNX model", runner, method)
    if ("lightgbm", "CVBooster") in ancestors:  # `hasattr` is true of it for any name
        folds = model.boosters
        return _of_booster(partial(_mean_of_folds, folds), model, folds[0]) if folds else None
    if ("lightgbm", "Booster") in ancestors:
        return _of_booster(model.predict, model, model)
    if ("xgboost", "Booster") in ancestors:
        return _of_booster(partial(_xgboost_scores, model), model, model)
    if not any(hasattr(model, name) for name in _METHODS):
        return _of_function(model) if callable(model) else None
    kind, is_classifier = _estimator_type(model), classes_of(model) is not None
    gives_labels = is_classifier or kind in _PREDICTING_LABELS
    # An outlier detector's predict_proba, if it has one, only rescales its decision function.
    wanted = ["predict_proba"] * is_classifier + ["decision_function", "predict_proba"]
    wanted = ["predict"] if kind == "regressor" else wanted + ["predict"] * (not gives_labels)
    for name in [method] if method else [*wanted, "score_samples"]:
        if hasattr(model, name):
            is_unsure = name == "predict" and kind != "regressor" and not is_classifier
            return Scorer(getattr(model, name), _title(model, name), model, name, is_unsure)
    if is_classifier and method is None and hasattr(model, "predict"):
        return Scorer(partial(_wins, model), _title(model, "predict"), model, "wins")
    return None


def _of_function(function: Any) -> Scorer | None:
    """A model's own method, such as `model.predict_proba`, keeps what the model knows."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if owner is None or name not in _METHODS:
        return Scorer(function, name or type(function).__name__, function)
    if name == "predict" and (classes_of(owner) or _estimator_type(owner) in _PREDICTING_LABELS):
        raise ValueError(
            f"{_title(owner, name)} returns labels, which are not amounts to share among "
            f"features. Pass the model itself, or a function that returns its scores."
        )
    return Scorer(function, _title(owner, name), owner, name)


def _of_booster(function: Callable[[Any], Any], model: Any, booster: Any) -> Scorer:
    objective = _objective(booster)
    method = "predict_proba" if objective in _GIVING_PROBABILITIES else "predict"
    method = "decision_function" if objective in _GIVING_LABELS else method
    return Scorer(function, _title(model, "predict"), booster, method)


def _objective(booster: Any) -> str:
    if library_of(booster) == "xgboost":
        return json.loads(booster.save_config())["learner"]["objective"]["name"]
    found = re.search(r"\nobjective=(\w+)", booster.model_to_string(num_iteration=1))
    return found[1] if found else ""


def _xgboost_scores(booster: Any, rows: Any) -> Any:
    matrix = sys.modules["xgboost"].DMatrix(rows, enable_categorical=True)
    return booster.predict(matrix, output_margin=_objective(booster) in _GIVING_LABELS)


def _mean_of_folds(boosters: list[Any], rows: Any) -> Any:
    return np.mean([booster.predict(rows) for booster in boosters], axis=0)


def _wins(model: Any, rows: Any) -> Any:
    """For each class, whether it is the predicted one."""
    return np.reshape(model.predict(rows), (-1, 1)) == np.asarray(model.classes_)


def _title(model: Any, method: str) -> str:
    return f"{type(model).__name__}.{method}"


def classes_of(model: Any) -> tuple[Any, ...] | None:
    """A classifier's labels or, if it has several targets, a tuple of labels for each."""
    classes = getattr(model, "classes_", None)
    if classes is None or not len(classes):  # CatBoost's regressors have an empty list
        return None
    if np.ndim(next(iter(classes))):
        return tuple(tuple(np.asarray(own).tolist()) for own in classes)
    if library_of(model) == "catboost" and not hasattr(model, "predict_proba"):
        return None  # its general class predicts raw scores
    return tuple(np.asarray(classes).tolist())


def _estimator_type(model: Any) -> str | None:
    with suppress(AttributeError, TypeError):
        if kind := model.__sklearn_tags__().estimator_type:
            return kind
    return getattr(model, "_estimator_type", None)


def pair_names(classes: Iterable[Any]) -> tuple[str, ...]:
    """Names for a support vector classifier's one-vs-one scores."""
    return tuple(f"{first} vs {second}" for first, second in combinations(classes, 2))


def target_class_names(classes_by_target: Iterable[Iterable[Hashable]]) -> tuple[str, ...]:
    """Names for the classes of several targets, laid end to end: "y0=no", "y0=yes", "y1=low"."""
    return tuple(
        f"y{target}={label}"
        for target, classes in enumerate(classes_by_target)
        for label in classes
    )
