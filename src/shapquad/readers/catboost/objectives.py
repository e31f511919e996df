"""What a CatBoost model's outputs mean, from the loss and the class labels in its metadata."""

from __future__ import annotations

import json
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.models.links import Exp, FunctionLink, Sigmoid, Softmax
from shapquad.models.schemas import OutputSchema
from shapquad.readers.common.refusals import check

# What exp(raw) is, for each loss that works on its logarithm.
_LOG_LINKS = {"LogLinQuantile": "quantile", "Cox": "hazard ratio", "SurvivalAft": "survival time"}
_ONE_LABEL = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll")
_SEVERAL_LABELS = ("MultiLogloss", "MultiCrossEntropy")
# The user's own loss, or none (a sum of unlike models): only its classes mark a classifier.
_UNNAMED = ("PythonUserDefinedPerObject", "")
_RANKING = ("PairLogit", "Yeti", "Query", "Stochastic", "LambdaMart", "GroupQuantile")


def _mean_and_variance(raw: Floats) -> Floats:
    """The second output is the logarithm of a standard deviation, and becomes a variance."""
    return np.stack([raw[..., 0], np.exp(2 * raw[..., 1])], axis=-1)


def read_objective(
    metadata: dict[bytes, bytes], n_outputs: int, is_classifier: bool
) -> tuple[OutputSchema, list[int]]:
    """What the outputs mean, and their positions in CatBoost's prediction.

    `is_classifier` says that the model came as a CatBoostClassifier.
    """
    params = json.loads(metadata.get(b"params", "{}"))
    loss = json.loads(metadata.get(b"loss_function", "{}")) or params.get("loss_function", {})
    name = loss.get("type", "")
    labels = json.loads(metadata.get(b"class_params", metadata.get(b"multiclass_params", "{}")))
    labels = labels or params.get("data_processing_options", {})
    positions = list(range(n_outputs))
    has_classes = is_classifier or labels.get("class_names") or labels.get("class_to_label")
    if name in _ONE_LABEL or (name in _UNNAMED and has_classes):
        # A class that was declared but never met has no output, and CatBoost predicts -inf for it.
        n_classes = max(n_outputs, 2)
        met = [int(position) for position in labels.get("class_to_label", range(n_classes))]
        n_declared = max(labels.get("classes_count", 0), len(labels.get("class_names", ())))
        check(
            len(met) == n_classes and 0 <= min(met) <= max(met) < max(n_declared, n_classes),
            "its classes do not match its outputs",
        )
        link = Softmax() if n_outputs > 1 and name != "MultiClassOneVsAll" else Sigmoid()
        objective = OutputSchema.of_classifier("log-odds", link)
        return objective.with_classes(_classes(labels, met), n_outputs), met[:n_outputs]

    objective = OutputSchema()
    names: tuple[Hashable, ...] = ()
    if name in _SEVERAL_LABELS:
        objective = OutputSchema("log-odds", Sigmoid(), "probability")
        names = _classes(labels, positions)
    elif name in ("Poisson", "Tweedie"):
        power = 1 if name == "Poisson" else float(loss["params"]["variance_power"])
        objective = OutputSchema.of_log_mean(power)
    elif name in _LOG_LINKS:
        objective = OutputSchema(f"log {_LOG_LINKS[name]}", Exp(), _LOG_LINKS[name])
    elif name == "RMSEWithUncertainty":
        objective = OutputSchema(link=FunctionLink(_mean_and_variance))
        names = "mean", "uncertainty"
    elif name == "MultiQuantile":
        names = tuple(float(level) for level in loss["params"]["alpha"].split(","))
    elif name.startswith(_RANKING):
        objective = OutputSchema("score", response_scale="score")
    check(len(names) in (0, n_outputs), "its loss does not match its outputs")
    return replace(objective, names=names or None), positions


def _classes(labels: dict[str, Any], positions: list[int]) -> tuple[Hashable, ...]:
    names = labels.get("class_names")
    if not names:
        return tuple(positions)
    if labels.get("class_label_type") == "Float":
        names = [float(name) for name in names]
    # A binary classifier that met only one label has no name for the other.
    return tuple(names[position] if position < len(names) else None for position in positions)
