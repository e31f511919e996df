"""What a support vector classifier makes of its scores for pairs of classes.

The pairs i < j are in lexical order, and a positive score favours i.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.models.heads import Affine, Chain, Winner
from shapquad.models.links import Sigmoid
from shapquad.models.reading import Reading
from shapquad.readers.common.combining import apply_head
from shapquad.readers.common.methods import numeric_labels
from shapquad.readers.sklearn.estimators import ClassOutput, MethodOutput, probability_schema

# These three are libsvm's. Its iteration stops early, so only the same steps give the same numbers.
_LEAST_PAIR_PROBABILITY, _FEWEST_ITERATIONS_ALLOWED, _STOPPING_ERROR = 1e-7, 100, 0.005


def probabilities_of_machine(model: Any, scores: Reading, own_output: MethodOutput) -> Reading:
    """`predict_proba`, from the reading of the pairs' scores."""
    n_classes = len(model.classes_)
    # r_ij = 1 / (1 + exp(A score + B)). For two classes scikit-learn reverses libsvm's score.
    slopes = np.array(model._probA) * (1.0 if n_classes == 2 else -1.0)
    head = _Coupling(slopes, -np.array(model._probB), n_classes)
    outputs = probability_schema(model)
    return replace(
        apply_head(scores, head, len(outputs.names or ())),
        outputs=outputs,
        own_output=ClassOutput(own_output),
    )


def method_of_machine(model: Any, scores: Reading, method: str) -> Reading:
    """`predict` or `decision_function` for more than two classes."""
    if method == "decision_function" and model.decision_function_shape == "ovo":
        return scores
    n_classes = len(model.classes_)
    first, second = np.eye(n_classes)[np.transpose(np.triu_indices(n_classes, 1))].swapaxes(0, 1)
    tally = Affine(first - second, second.sum(axis=0))
    if method == "decision_function":
        return apply_head(scores, _Votes(tally, breaks_ties=True), n_classes)
    winner = Winner(numeric_labels(model))
    return apply_head(scores, Chain(_Votes(tally, model.break_ties), winner), 1)


@dataclass(frozen=True, eq=False)
class _Votes:
    """The pairs that each class wins, plus s / (3 (|s| + 1)) for the sum s of its scores."""

    tally: Affine
    breaks_ties: bool

    def __call__(self, scores: Floats) -> Floats:
        if not self.breaks_ties:
            return self.tally((scores > 0).astype(np.float64))
        sums = scores @ self.tally.weights
        return self.tally((scores >= 0).astype(np.float64)) + sums / (3 * (abs(sums) + 1))


@dataclass(frozen=True, eq=False)
class _Coupling:
    """The class probabilities p that minimise p'Qp, from the probabilities r of the pairs.

    Q_ii is the sum over j of r_ji^2, and Q_ij = -r_ij r_ji. Two classes give only the second's.
    """

    slopes: Floats
    intercepts: Floats
    n_classes: int

    def __call__(self, scores: Floats) -> Floats:
        k, wins = self.n_classes, Sigmoid()(scores * self.slopes + self.intercepts)
        wins = wins.clip(_LEAST_PAIR_PROBABILITY, 1 - _LEAST_PAIR_PROBABILITY)
        by_pair = np.moveaxis(wins, -1, 0).reshape(len(self.slopes), -1)
        q = np.zeros((k, k, by_pair.shape[1]))
        for (i, j), r in zip(combinations(range(k), 2), by_pair, strict=True):
            q[i, i] += (1 - r) ** 2
            q[j, j] += r**2
            q[i, j] = q[j, i] = -r * (1 - r)
        p = _minimise(q)[1 if k == 2 else 0 :]
        return np.moveaxis(p.reshape(len(p), *scores.shape[:-1]), 0, -1)


def _minimise(q: Floats) -> Floats:
    """Coordinate descent for each of (k, k, n) matrices, which stops for each on its own."""
    k, _, n = q.shape
    found, p, active = np.empty((k, n)), np.full((k, n), 1 / k), np.arange(n)
    for _ in range(max(_FEWEST_ITERATIONS_ALLOWED, k)):
        qp = np.einsum("ijn,jn->in", q, p)
        pqp = np.einsum("in,in->n", p, qp)
        goes_on = abs(qp - pqp).max(axis=0) >= _STOPPING_ERROR / k
        if not goes_on.all():
            found[:, active] = p
            active, q, p, qp, pqp = (a.compress(goes_on, axis=-1) for a in (active, q, p, qp, pqp))
        if not len(active):
            break
        for i in range(k):
            step = (pqp - qp[i]) / q[i, i]
            p[i] += step
            pqp = (pqp + step * (step * q[i, i] + 2 * qp[i])) / (1 + step) ** 2
            qp = (qp + step * q[i]) / (1 + step)
            p /= 1 + step
    found[:, active] = p
    return found
