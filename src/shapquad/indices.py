"""Indices: how coalitions are weighted.

Let every player be present independently with probability t. An index is a measure on t, so it
reaches the algorithms only as quadrature nodes and weights.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.quadrature import Rule, gauss_rule


class Index(ABC):
    """A probability measure on the participation probability t."""

    @abstractmethod
    def rule(self, n_nodes: int) -> Rule:
        """At most `n_nodes` nodes that integrate polynomials of degree 2 * n_nodes - 1 exactly."""

    @abstractmethod
    def log_moments(self, a: Ints, b: Ints) -> Floats:
        """The logarithm of the mean of t^a (1 - t)^b: a coalition's weight, with a in and b out."""

    @property
    def is_efficient(self) -> bool:
        """Whether a row's values add up to its output minus the base value."""
        return False


@dataclass(frozen=True)
class Shapley(Index):
    """The Shapley value: t is uniform."""

    def rule(self, n_nodes: int) -> Rule:
        return gauss_rule(n_nodes)

    def log_moments(self, a: Ints, b: Ints) -> Floats:
        return BetaShapley(1, 1).log_moments(a, b)

    @property
    def is_efficient(self) -> bool:
        return True


@dataclass(frozen=True)
class BetaShapley(Index):
    """t has density proportional to t^(beta - 1) (1 - t)^(alpha - 1).

    (1, 1) is the Shapley value, and (16, 1) favours small coalitions.
    """

    alpha: float
    beta: float

    def __post_init__(self) -> None:
        _require_between("alpha", self.alpha, 0, math.inf)
        _require_between("beta", self.beta, 0, math.inf)

    def rule(self, n_nodes: int) -> Rule:
        return gauss_rule(n_nodes, float(self.alpha), float(self.beta))

    def log_moments(self, a: Ints, b: Ints) -> Floats:
        def log_rising(start: float, counts: Ints) -> Floats:
            """log(start (start + 1) ...), as a sum that stays accurate for any start."""
            logs = np.log(start + np.arange(counts.max(initial=0), dtype=np.float64))
            return np.append(0.0, np.cumsum(logs))[counts]

        both = log_rising(self.alpha + self.beta, a + b)
        return log_rising(self.beta, a) + log_rising(self.alpha, b) - both

    @property
    def is_efficient(self) -> bool:
        return self.alpha == self.beta == 1


@dataclass(frozen=True)
class Banzhaf(Index):
    """The weighted Banzhaf value: every other player is present with probability `p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        _require_between("p", self.p, 0, 1)

    def rule(self, n_nodes: int) -> Rule:
        return Rule(np.array([float(self.p)]), np.ones(1))

    def log_moments(self, a: Ints, b: Ints) -> Floats:
        return a * math.log(self.p) + b * math.log1p(-self.p)


def require_index(index: object) -> None:
    """Raise unless `index` is an index object."""
    if not isinstance(index, Index):
        raise TypeError(
            f"index must be sq.Shapley(), sq.Banzhaf(p) or sq.BetaShapley(alpha, beta), "
            f"not {index!r}."
        )


def _require_between(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not low < float(value) < high:
        raise ValueError(f"{name} must be above {low} and below {high}, not {value}.")
