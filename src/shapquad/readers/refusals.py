"""The errors for models that we cannot explain, and the call of `sq.estimate` that they advise."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shapquad.errors import UnsupportedModelError

_OPENING = "For sampled values with standard errors,"
_ANY_FUNCTION = (
    "use sq.estimate(function, X, background), with a function from rows to the numbers to "
    "explain, such as probabilities. Class labels are not such numbers."
)


def refuse_overrides(model: Any, ancestor: type) -> None:
    """Refuse a subclass that predicts in its own way, since we read only what was fitted."""
    subclasses = [
        c
        for c in type(model).__mro__
        # The pipeline reader knows how imbalanced-learn's Pipeline predicts.
        if c not in ancestor.__mro__ and c.__module__ != "imblearn.pipeline"
    ]
    for method in ("predict", "predict_proba", "decision_function", "score_samples"):
        if any(method in vars(subclass) for subclass in subclasses) and hasattr(ancestor, method):
            raise unsupported(
                model,
                f"it replaces the {method} method of {ancestor.__name__}",
                "sq.register_reader adds a reader for it",
            )


def unsupported(
    model: object, reason: str, instead: str = "", *, can_be_sampled: bool = True
) -> UnsupportedModelError:
    """The refusal of a model, given itself or a name for it.

    The model may be a part of the caller's, so `instead` must not refer to a variable, and must
    not lead to explaining some other function than the caller's model.
    """
    name = model if isinstance(model, str) else type(model).__name__
    message = f"Cannot explain this {name} exactly: {reason}." + (instead and f" {instead}.")
    error = UnsupportedModelError(message)
    error.before_sampling_advice = message if can_be_sampled else None
    return error


@contextmanager
def advice_for(model: object) -> Iterator[None]:
    """End a refusal with the way to sample `model`, replacing advice about a model inside it."""
    try:
        yield
    except UnsupportedModelError as error:
        if error.before_sampling_advice is not None:
            error.args = (f"{error.before_sampling_advice} {_sampling_advice(model)}",)
        raise


def no_reader(model: object) -> UnsupportedModelError:
    """The refusal of a kind of model that we do not know."""
    return unsupported(model, "shapquad has no reader for it (sq.register_reader adds one)")


def not_fitted(model: object) -> ValueError:
    """The refusal of a model that has not been fitted."""
    return ValueError(f"This {type(model).__name__} is not fitted yet. Call its fit method first.")


def _sampling_advice(model: Any) -> str:
    """A sentence whose code can be run as it stands, with the caller's `model`."""
    if isinstance(model, str | os.PathLike):
        return f"{_OPENING} load the file with its own library and {_ANY_FUNCTION}"
    if (function := _score_function(model)) is None:
        return f"{_OPENING} {_ANY_FUNCTION}"
    return f"{_OPENING} use sq.estimate({function}, X, background)."


def _score_function(model: Any) -> str | None:
    """Code for the function from a table to the model's scores. None if we cannot be sure."""
    ancestors = {(c.__module__.partition(".")[0], c.__name__) for c in type(model).__mro__}
    if ("lightgbm", "CVBooster") in ancestors:  # `hasattr` is true of it for any name
        return "lambda rows: sum(model.predict(rows)) / len(model.boosters)"
    has_classes = hasattr(model, "classes_")
    # An outlier detector's predict_proba, if it has one, only rescales its decision function.
    for method in ("predict_proba",) * has_classes + ("decision_function", "predict_proba"):
        if hasattr(model, method):
            return f"model.{method}"
    if ("xgboost", "Booster") in ancestors:
        matrix = "xgboost.DMatrix(rows, enable_categorical=True)"
        return f"lambda rows: model.predict({matrix}, output_margin=True)"
    if ancestors & {("lightgbm", "Booster"), ("catboost", "CatBoost")} or _is_regressor(model):
        return "model.predict"
    if has_classes and hasattr(model, "predict"):  # it only votes: 1 for the class that wins
        return "lambda rows: model.predict(rows)[:, None] == model.classes_"
    return "model.score_samples" if hasattr(model, "score_samples") else None


def _is_regressor(model: Any) -> bool:
    try:
        return model.__sklearn_tags__().estimator_type == "regressor"
    except (AttributeError, TypeError):
        return getattr(model, "_estimator_type", None) == "regressor"
