"""The soft tree: the formulas of one split, for numbers and vectors alike, and their integrals.

When each player is present with probability t, a row goes left with some chance p. For a split on
player j with left share w, let z be the product of the shares of j's earlier edges on the path,
and o be 1 if the row follows all of those edges, else 0. Then

    s = o * (goes_left - w)         p = w + s * u
    down:  c_left = c * p           c_right = c - c_left      c is the chance of reaching the split
    up:    G = G_right + p * (G_left - G_right)               G is the expected leaf value below it

and the split adds s * du * c * (G_left - G_right) to dF/dt_j, where F is G at the root. s is called
the slope, since it is dp/du. An index is the mean of dF/dt_j over t, by a quadrature rule. No
division depends on the row, and c and G are convex combinations, so deep trees lose no accuracy.
"""

from functools import lru_cache

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from shapquad.arrays import Floats, Ints
from shapquad.indices import Index
from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import Vector, fma
from shapquad.memory import require_memory
from shapquad.quadrature import Rule, exact_node_count

# Added to t, this turns the 0/0 at z = t = 0 into its limit and changes no other quotient.
_TINY = 1e-300
# An interaction divides by t and 1 - t. Shapley's magnification is about 10, and this much still
# leaves 13 digits.
_MOST_MAGNIFICATION = 1000
_NODES_TO_JUDGE_BY = 16
# Powers below this count as 0, so that no product is a subnormal number: those are slow.
_NEGLIGIBLE = 1e-150
SWEEP_LANES = 4  # the nodes that the sweep takes at once: all that a path of eight players needs


@inlined
def presence(z: float, t: Vector) -> tuple[Vector, Vector]:
    """u, the chance that the player is present given that the row got here, and du/dt.

    u = t / (z (1 - t) + t) and du = z / (z (1 - t) + t)^2.
    """
    scale = 1.0 / (z * (1.0 - t) + (t + _TINY))
    return (t + _TINY) * scale, z * scale * scale


@inlined
def descend(reach: Vector, chance_left: Vector) -> tuple[Vector, Vector]:
    """c_left and c_right, from c and p."""
    reach_left = reach * chance_left
    return reach_left, reach - reach_left


@inlined
def ascend(chance_left: Vector, left: Vector, right: Vector) -> tuple[Vector, Vector]:
    """G and G_left - G_right, from p, G_left and G_right."""
    gap = left - right
    return fma(chance_left, gap, right), gap


@inlined
def partner_factors(z: float, t: float) -> tuple[float, float]:
    """d/dt of log(z (1 - t) + o t), a player's factor in c, for o = 1 and for o = 0.

    A split's term in an interaction is its own term times this factor for each other player.
    """
    return (1.0 - z) / (z * (1.0 - t) + t), -1.0 / (1.0 - t)


def magnification(index: Index) -> float:
    """The mean of 1 / min(t, 1 - t), by about which a division by either magnifies rounding."""
    t, weights = index.rule(_NODES_TO_JUDGE_BY)
    return float(abs(weights) @ (1 / np.maximum(np.minimum(t, 1 - t), _NEGLIGIBLE)))


@lru_cache(maxsize=256)
def path_rule(index: Index, n_players: int, order: int) -> Rule:
    """A rule that is exact for paths of up to `n_players`. Its length determines its nodes."""
    step = 1 << max(0, n_players.bit_length() - 5)  # long paths share a few rules, which are costly
    n_players = -(-n_players // step) * step
    rule = index.rule(exact_node_count(n_players, order))
    if order == 1 or magnification(index) <= _MOST_MAGNIFICATION:
        return rule
    # The integrand is a polynomial, so its values at Chebyshev's points, which keep clear of the
    # ends, give those at the rule's nodes.
    degree = max(0, n_players - order)
    points = chebpts1(degree + 1)
    means = rule.weights @ chebvander(2 * rule.nodes - 1, degree)
    return Rule((points + 1) / 2, (2 * chebvander(points, degree) @ means - means[0]) / len(points))


def path_rules(index: Index, n_players: Ints, order: int) -> tuple[Ints, Floats]:
    """The number of nodes for each of these paths, and their rules in one array.

    A rule of q nodes has them at [q, 0] and its weights at [q, 1]. Weights of 0 follow, up to a
    whole number of the sweep's vectors.
    """
    counts, found = np.bincount(n_players), {}
    for players in np.flatnonzero(counts).tolist():
        rule = path_rule(index, players, order)
        counts[players], found[len(rule.nodes)] = len(rule.nodes), rule
    rules = np.zeros((max(found) + 1, 2, max(found) + SWEEP_LANES))
    for count, rule in found.items():
        rules[count, :, :count] = rule
    return counts[n_players], rules


def moments(index: Index, n_players: int) -> Floats:
    """[a + 1, b + 1] is M[a, b], the mean of t^a (1 - t)^b, for a + b below `n_players`.

    The first row and column are 0.
    """
    require_memory(
        24 * n_players**2,
        f"A background for paths of {n_players:,} features",
        "Use fewer players with groups=, or no background",
    )
    t, weights = path_rule(index, n_players, 1)
    powers = np.zeros((2, n_players + 2, len(t)))
    powers[:, 1:] = np.array([t, 1 - t])[:, None] ** np.arange(n_players + 1)[:, None]
    powers[0] *= weights
    powers[powers < _NEGLIGIBLE] = 0.0
    return powers[0] @ powers[1].T
