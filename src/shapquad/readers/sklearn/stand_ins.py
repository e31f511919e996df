"""Lets the guard run an ensemble's own code, over members that answer through their readings.

Each member's reader knows how to ask its library, whatever holds the rows.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from shapquad.arrays import Floats
from shapquad.data import Table, as_table
from shapquad.models.reading import Reading
from shapquad.readers.sklearn.estimators import MethodOutput

_AS_GIVEN = attrgetter("native")


class _StandIn(ClassifierMixin, BaseEstimator):
    """Its subclasses have one method each, as scikit-learn picks among those that it finds."""

    def __init__(self, own_output: Any, classes: Any) -> None:
        self.own_output, self.classes, self.classes_ = own_output, classes, classes

    def _answer(self, rows: Any) -> Floats:
        return np.array(self.own_output(as_table(rows)), np.float64)


class _Predictions(_StandIn):
    def predict(self, rows: Any) -> Any:
        answer = self._answer(rows)
        return answer if self.classes_ is None else answer.astype(self.classes_.dtype)


class _Scores(_StandIn):
    def decision_function(self, rows: Any) -> Floats:
        return self._answer(rows)


class _Probabilities(_StandIn):
    def predict_proba(self, rows: Any) -> Floats:
        answer = self._answer(rows)
        return np.column_stack([1 - answer, answer]) if answer.ndim == 1 else answer


_STAND_INS = {
    "predict": _Predictions,
    "decision_function": _Scores,
    "predict_proba": _Probabilities,
}


def stand_in(estimator: Any, member: Reading, method: str) -> Any:
    """Takes the estimator's place, and answers `method` with the member's raw output."""
    classes = np.array(getattr(estimator, "classes_", ()))
    return _STAND_INS[method](member.own_output, classes if classes.size else None)


def over_members(
    model: Any,
    method: str,
    members: Sequence[Reading],
    asked: Sequence[str] | None = None,
    rows_of: Callable[[Table], Any] = _AS_GIVEN,
) -> MethodOutput | None:
    """The model's own `method`, which calls that of its members, or else those `asked`."""
    if any(member.own_output is None for member in members):
        return None
    shell = copy.copy(model)
    shell.estimators_ = shell.named_estimators_ = shell.final_estimator_ = []  # they need no copy
    output = MethodOutput(shell, method, rows_of)
    asked = asked or [method] * len(members)
    output.model.estimators_ = list(map(stand_in, model.estimators_, members, asked))
    return output
