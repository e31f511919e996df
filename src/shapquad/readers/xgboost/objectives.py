"""What an XGBoost model's outputs mean, and the margin that its trees add to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shapquad.arrays import Floats
from shapquad.models.links import Exp, NoResponse, Sigmoid
from shapquad.models.schemas import CLASS_SCORES, LOG_ODDS, RANKING_SCORES, OutputSchema
from shapquad.readers.common.refusals import check, unsupported
from shapquad.releases import precedes, refuse_if_newer

_EPSILON = np.float32(1e-6)  # XGBoost's kRtEps, by which it keeps base scores off their limits
_MAX_OUTPUTS = 2**20  # a corrupt count must not become an allocation


def _logit(score: NDArray[np.float32]) -> ArrayLike:
    return -np.log(1 / np.clip(score, _EPSILON, 1 - _EPSILON) - 1)


def _expectile_margins(score: NDArray[np.float32]) -> ArrayLike:
    """Each expectile is the one before, plus epsilon, plus the softplus of its margin."""
    gap = np.maximum(np.diff(score) - _EPSILON, _EPSILON)
    return np.concatenate([score[:1], gap + np.log(-np.expm1(-gap))])


_PLAIN = OutputSchema()
_PLAIN_LOSSES = ["linear"] + [
    f"{loss}error" for loss in ("squared", "squaredlog", "pseudohuber", "absolute", "quantile")
]

# Each objective, with the map from its stored base score to a margin.
OBJECTIVES: dict[str, tuple[OutputSchema, Callable[[NDArray[np.float32]], ArrayLike]]] = {
    **{f"reg:{loss}": (_PLAIN, np.asarray) for loss in _PLAIN_LOSSES},
    "reg:squaredlog1perror": (OutputSchema("log of 1 + the prediction", Exp(shift=-1)), np.log1p),
    "reg:normal": (OutputSchema(names=("mean", "log variance")), np.asarray),
    "reg:expectileerror": (_PLAIN, _expectile_margins),
    "reg:logistic": (OutputSchema("log-odds", Sigmoid(), "probability"), _logit),
    "reg:gamma": (OutputSchema.of_log_mean(2), np.log),
    "reg:tweedie": (OutputSchema.of_log_mean(None), np.log),
    "count:poisson": (OutputSchema.of_log_mean(1), np.log),
    "survival:cox": (OutputSchema("log hazard ratio", Exp(), "hazard ratio"), np.log),
    "survival:aft": (OutputSchema("log survival time", Exp(), "survival time"), np.log),
    "binary:logistic": (LOG_ODDS, _logit),
    "binary:logitraw": (OutputSchema("log-odds", response_scale="log-odds"), np.asarray),
    "binary:hinge": (
        OutputSchema("margin", NoResponse("binary:hinge predicts a label, not a probability")),
        np.asarray,
    ),
    "multi:softprob": (CLASS_SCORES, np.asarray),
    "multi:softmax": (CLASS_SCORES, np.asarray),
    "rank:pairwise": (RANKING_SCORES, np.asarray),
    "rank:ndcg": (RANKING_SCORES, np.asarray),
    "rank:map": (RANKING_SCORES, np.asarray),
}
# Since 3.5, XGBoost takes the base score of these to be at least epsilon.
_WITH_LEAST_SCORE = ("count:poisson", "reg:tweedie", "survival:cox")
_WITH_SEVERAL_OUTPUTS = {
    "reg:quantileerror": OutputSchema(
        "quantile before sorting", NoResponse("XGBoost sorts each row's quantiles")
    ),
    "reg:expectileerror": OutputSchema(
        "margin", NoResponse("XGBoost builds each expectile from the margins of those below it")
    ),
}


def read_objective(
    learner: dict[str, Any], writer: str, release: str, is_classifier: bool
) -> tuple[OutputSchema, Floats]:
    """The outputs, still without their classes, and the base margin.

    The release `writer` saved the model, and `release` predicts with it. `is_classifier` says that
    the model came as an XGBClassifier.
    """
    name, parameters = learner["objective"]["name"], learner["learner_model_param"]
    if name not in OBJECTIVES:
        refuse_if_newer("xgboost", writer, f"its objective {name!r} is new")
        raise unsupported(
            "XGBoost model",
            f"shapquad does not know the base score and link of its objective {name!r}",
            "Upgrade shapquad",
        )
    counts = int(parameters["num_class"]), int(parameters.get("num_target", 1))
    n_outputs = max(*counts, 1)
    check(0 <= min(counts) <= 1 and n_outputs <= _MAX_OUTPUTS, "it has a wrong number of outputs")
    objective, to_margin = OBJECTIVES[name]
    if tweedie := learner["objective"].get("tweedie_regression_param"):
        objective = OutputSchema.of_log_mean(float(tweedie["tweedie_variance_power"]))
    score = np.array(parameters["base_score"].strip("[]").split(","), np.float32)
    if not precedes(release, "3.5"):
        if name in _WITH_LEAST_SCORE:
            score = np.maximum(score, _EPSILON)
        if name == "binary:logitraw" and is_classifier:
            objective = LOG_ODDS  # earlier releases' `predict_proba` returns the margin
    if to_margin is np.log and not score.all():
        raise unsupported(
            "XGBoost model",
            "its base score is 0, as after a fit on zeros only, so XGBoost gives every row a "
            "margin of minus infinity",
            "Fit it with a positive base_score",
            can_be_called=False,
        )
    base_value = np.array(to_margin(np.broadcast_to(score, n_outputs)), np.float64)
    if n_outputs > 1:
        objective = _WITH_SEVERAL_OUTPUTS.get(name, objective)
    check(len(objective.names or base_value) == n_outputs, "it has a wrong number of outputs")
    return objective, base_value
