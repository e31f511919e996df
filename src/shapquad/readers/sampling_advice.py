"""The call of `sq.estimate` that suits a model which we refuse."""

from __future__ import annotations

import os
from typing import Any

_OPENING = "For sampled values with standard errors,"
_ANY_FUNCTION = (
    "use sq.estimate(function, X, background), with a function from rows to the numbers to "
    "explain, such as probabilities. Class labels are not such numbers."
)


def sampling_advice(model: Any) -> str:
    """A sentence whose code can be run as it stands, with the caller's `model`."""
    if isinstance(model, str | os.PathLike):
        return f"{_OPENING} load the file with its own library and {_ANY_FUNCTION}"
    if (function := _score_function(model)) is None:
        return f"{_OPENING} {_ANY_FUNCTION}"
    return f"{_OPENING} use sq.estimate({function}, X, background)."


def _score_function(model: Any) -> str | None:
    """Code for the function from a table to the model's scores. None if we cannot be sure."""
    ancestors = {(c.__module__.partition(".")[0], c.__name__) for c in type(model).__mro__}
    if ("lightgbm", "CVBooster") in ancestors:  # which claims to have every method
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
