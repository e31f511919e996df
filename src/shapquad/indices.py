"""Indices: how coalitions are weighted.

Let every player be present independently with probability t. An index is a measure on t, so it
reaches the algorithms only as quadrature nodes and weights. An `Expansion` has such a measure for
each size of subset, and combines their values.
"""

from __future__ import annotations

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

    def measure(self, size: int, order: int) -> Index:
        """What the algorithms take for subsets of this size, if `order` is the largest."""
        return self

    def share(self, size: int, superset_size: int) -> float:
        """The multiple of a superset's value, under its own measure, that a subset receives."""
        return float(size == superset_size)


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


@dataclass(frozen=True)
class Moebius(Index):
    """t is 0, so a subset gets its Moebius coefficient: its effect when all others are absent."""

    def rule(self, n_nodes: int) -> Rule:
        return Rule(np.zeros(1), np.ones(1))

    def log_moments(self, a: Ints, b: Ints) -> Floats:
        return np.where(a == 0, 0.0, -np.inf) + np.zeros(np.shape(b))


class Expansion(Index):
    """An index that gives values to all subsets up to an order, which together stand for the game.

    A subset S gets the sum, over the supersets T of at most `order` players, S included, of
    `share(|S|, |T|)` times the value of T under `measure(|T|, order)`. The shares are those with
    which a game that has no larger interactions gets its Moebius coefficients back.

    As a plain index, it is its own expansion of order 1.
    """

    @abstractmethod
    def measure(self, size: int, order: int) -> Index: ...

    def rule(self, n_nodes: int) -> Rule:
        return self.measure(1, 1).rule(n_nodes)

    def log_moments(self, a: Ints, b: Ints) -> Floats:
        return self.measure(1, 1).log_moments(a, b)

    @property
    def is_efficient(self) -> bool:
        return self.measure(1, 1).is_efficient


@dataclass(frozen=True)
class NShapley(Expansion):
    """k-SII, which `aggregate=True` asks for. Its shares are Bernoulli's numbers, B(1) = -1/2."""

    def measure(self, size: int, order: int) -> Index:
        return Shapley()

    def share(self, size: int, superset_size: int) -> float:
        from scipy.special import bernoulli

        return float(bernoulli(superset_size - size)[-1])


@dataclass(frozen=True)
class FaithShap(Expansion):
    """The least-squares fit of the game by subsets up to the order, under KernelSHAP's weights.

    The fit is exact for the empty and the full coalition, so the values add up to the output.
    """

    def measure(self, size: int, order: int) -> Index:
        return Shapley() if size == 1 else BetaShapley(size, size)

    def share(self, size: int, superset_size: int) -> float:
        """(-1)^j s (s + 1) ... (s + j - 1) / ((2s + j - 1) ... (2s + 2j - 2)) for j more."""
        more = superset_size - size
        rising = math.perm(superset_size - 1, more) / math.perm(2 * superset_size - 2, more)
        return -rising if more % 2 else rising


@dataclass(frozen=True)
class FaithBanzhaf(Expansion):
    """The least-squares fit of the game by subsets up to the order, with equal weights."""

    def measure(self, size: int, order: int) -> Index:
        return Banzhaf()

    def share(self, size: int, superset_size: int) -> float:
        return (-0.5) ** (superset_size - size)


@dataclass(frozen=True)
class ShapleyTaylor(Expansion):
    """Smaller subsets get their Moebius coefficients, and the largest ones share all the rest."""

    def measure(self, size: int, order: int) -> Index:
        if size < order:
            return Moebius()
        return Shapley() if order == 1 else BetaShapley(order, 1)


def require_index(index: object) -> None:
    """Raise unless `index` is an index object."""
    if not isinstance(index, Index):
        raise TypeError(
            f"index must be sq.Shapley(), sq.Banzhaf(p), sq.BetaShapley(alpha, beta), "
            f"sq.FaithShap(), sq.ShapleyTaylor() or sq.FaithBanzhaf(), not {index!r}."
        )


def _require_between(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not low < float(value) < high:
        raise ValueError(f"{name} must be above {low} and below {high}, not {value}.")
