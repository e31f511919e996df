"""Links: how a model turns its raw, additive output into a probability or a mean."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats


def softplus(x: Floats) -> Floats:
    """log(1 + exp(x)), several times as fast as `np.logaddexp`."""
    return np.maximum(x, 0.0) + np.log1p(np.exp(-abs(x)))


class Link(ABC):
    """A map from raw outputs (..., k) to responses (..., k)."""

    @abstractmethod
    def __call__(self, raw: Floats) -> Floats: ...

    def units(self, n_outputs: int) -> Floats:
        """For each raw output, about how far it must move for the link to bend."""
        return np.ones(n_outputs)


@dataclass(frozen=True)
class Identity(Link):
    """The raw output is the response already."""

    def __call__(self, raw: Floats) -> Floats:
        return raw


@dataclass(frozen=True)
class Sigmoid(Link):
    """1 / (1 + exp(-steepness * raw)), for each output on its own."""

    steepness: float = 1.0

    def __call__(self, raw: Floats) -> Floats:
        odds = raw * -self.steepness  # in place from here on, as this runs for every coalition
        with np.errstate(over="ignore"):
            np.exp(odds, out=odds)
        odds += 1.0
        return np.reciprocal(odds, out=odds)


@dataclass(frozen=True)
class Exp(Link):
    """scale * exp(rate * raw) + shift.

    Attributes:
        variance_power: If the response is the mean of a Tweedie distribution, its power: 1 is
            Poisson's and 2 the gamma distribution. The loss is then that distribution's deviance.
    """

    rate: float = 1.0
    scale: float = 1.0
    shift: float = 0.0
    variance_power: float | None = None

    def __call__(self, raw: Floats) -> Floats:
        if (self.rate, self.scale, self.shift) == (1, 1, 0):
            return np.exp(raw)
        return self.scale * np.exp(self.rate * raw) + self.shift


@dataclass(frozen=True)
class Softplus(Link):
    """log(1 + exp(raw))."""

    def __call__(self, raw: Floats) -> Floats:
        return softplus(raw)


@dataclass(frozen=True)
class SignedSquare(Link):
    """raw * |raw|, which undoes a square root of the target."""

    def __call__(self, raw: Floats) -> Floats:
        return raw * np.abs(raw)

    def units(self, n_outputs: int) -> Floats:
        """A square has no natural unit. This tiny one keeps its chord's slope at 0 above zero."""
        return np.full(n_outputs, 1e-100)


@dataclass(frozen=True)
class FunctionLink(Link):
    """Any function that treats each output on its own, such as a library's inverse of a link."""

    function: Callable[[Floats], Any]

    def __call__(self, raw: Floats) -> Floats:
        return np.asarray(self.function(raw), np.float64)


class Normalising(Link):
    """Gives each output a positive score, and scales the scores to sum to 1.

    These are the only links under which one raw output moves another's response.
    """

    @abstractmethod
    def log_scores(self, raw: Floats) -> Floats:
        """The logarithm of each output's score, from that output alone."""

    def log_shares(self, raw: Floats) -> Floats:
        logs = self._below_highest(raw)
        return logs - np.log(np.exp(logs).sum(axis=-1, keepdims=True))

    def __call__(self, raw: Floats) -> Floats:
        scores = np.exp(self._below_highest(raw))
        return np.divide(scores, scores.sum(axis=-1, keepdims=True), out=scores)

    def _below_highest(self, raw: Floats) -> Floats:
        logs = self.log_scores(raw)
        return logs - logs.max(axis=-1, keepdims=True)


@dataclass(frozen=True)
class Softmax(Normalising):
    """exp(steepness * raw), scaled to sum to 1 over the outputs."""

    steepness: float = 1.0

    def log_scores(self, raw: Floats) -> Floats:
        return self.steepness * raw


@dataclass(frozen=True)
class OneVersusRest(Normalising):
    """Each output's sigmoid, scaled to sum to 1 over the outputs."""

    steepness: float = 1.0

    def log_scores(self, raw: Floats) -> Floats:
        return -softplus(-self.steepness * raw)


@dataclass(frozen=True)
class NoResponse:
    """Stands in for the link of a model whose response we cannot explain, and says why."""

    reason: str
