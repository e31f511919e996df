"""Heads: the functions that a `Composition` applies to its parts.

Each takes (..., k) numbers to (..., n_outputs), and leaves its input as it is. They run on every
coalition, so they work on whole columns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.models.form import Head

# A sum of leaves is off by about 1e-15, depending on its order. Closer scores than this are a tie.
TIE = 1e-11


@dataclass(frozen=True, eq=False)
class Chain:
    """outer(inner(x)), which can be pickled. It also joins encoders and libraries' methods."""

    inner: Callable[[Any], Any]
    outer: Callable[[Any], Any]

    def __call__(self, given: Any) -> Any:
        return self.outer(self.inner(given))


@dataclass(frozen=True)
class Blockwise:
    """Each head on its own parts, which lie between the `cuts`. None passes its parts on."""

    heads: tuple[Head | None, ...]
    cuts: tuple[int, ...]

    def __call__(self, parts: Floats) -> Floats:
        blocks = zip(self.heads, np.split(parts, self.cuts, axis=-1), strict=True)
        return np.concatenate([head(own) if head else own for head, own in blocks], axis=-1)


@dataclass(frozen=True, eq=False)
class Affine:
    """parts @ weights + intercept."""

    weights: Floats
    intercept: Floats | float = 0.0

    def __call__(self, parts: Floats) -> Floats:
        outputs = parts * self.weights[0] if len(self.weights) == 1 else parts @ self.weights
        outputs += self.intercept
        return outputs


@dataclass(frozen=True, eq=False)
class OnMatrix:
    """Calls other people's code, which takes an (n, k) matrix and may write to it."""

    function: Callable[[Floats], Any]

    def __call__(self, parts: Floats) -> Floats:
        matrix = np.array(parts, order="C").reshape(-1, parts.shape[-1])
        return np.asarray(self.function(matrix), np.float64).reshape(*parts.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Polyline:
    """Straight lines through the points (knots, heights), and level beyond the first and last."""

    knots: Floats
    heights: Floats

    def __call__(self, parts: Floats) -> Floats:
        return np.interp(parts, self.knots, self.heights)


@dataclass(frozen=True, eq=False)
class Winner:
    """`labels[c]` for the first class c with the highest score.

    A single score is that of the second of two classes, which wins above `threshold`.
    """

    labels: Floats
    threshold: float = 0.0

    def __call__(self, scores: Floats) -> Floats:
        if scores.shape[-1] < len(self.labels):
            return np.where(scores > self.threshold + TIE, self.labels[1], self.labels[0])
        is_best = scores >= scores.max(axis=-1, keepdims=True) - TIE
        return self.labels[is_best.argmax(axis=-1, keepdims=True)]


@dataclass(frozen=True, eq=False)
class OneHot:
    """For each of the `labels`, 1 if the only part is that label."""

    labels: Floats

    def __call__(self, label: Floats) -> Floats:
        return (label == self.labels).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Majority:
    """The first class with the most weight, where each part is the class that a member picks."""

    weights: Floats
    n_classes: int

    def __call__(self, picks: Floats) -> Floats:
        # The weights are added in scikit-learn's order, so that close tallies end as they do there.
        tallies = np.zeros((self.n_classes, *picks.shape[:-1]))
        for member, weight in enumerate(self.weights):
            for label in range(self.n_classes):
                tallies[label] += weight * (picks[..., member] == label)
        return tallies.argmax(axis=0)[..., None].astype(np.float64)


@dataclass(frozen=True, eq=False)
class WeightedMedian:
    """The lowest part such that the parts up to it have at least half of the weight."""

    weights: Floats

    def __call__(self, parts: Floats) -> Floats:
        order = np.argsort(parts, axis=-1)
        below = np.cumsum(self.weights[order], axis=-1)
        middle = (below >= 0.5 * below[..., -1:]).argmax(axis=-1, keepdims=True)
        return np.take_along_axis(parts, np.take_along_axis(order, middle, axis=-1), axis=-1)


@dataclass(frozen=True)
class Shares:
    """Each part divided by their sum. If that is 0, every output is `if_empty`."""

    if_empty: float

    def __call__(self, parts: Floats) -> Floats:
        total = parts.sum(axis=-1, keepdims=True)
        return np.divide(parts, total, out=np.full_like(parts, self.if_empty), where=total != 0)
