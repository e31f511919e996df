"""Gauss rules on [0, 1]."""

from functools import lru_cache
from typing import NamedTuple

from shapquad.arrays import Floats


class Rule(NamedTuple):
    """Nodes t in (0, 1) and weights that sum to 1: the mean of f is sum(weights * f(nodes))."""

    nodes: Floats
    weights: Floats


def exact_node_count(n_players: int, order: int = 1) -> int:
    """The fewest Gauss nodes that are exact for a product over `n_players` players.

    The integrand has degree n_players - order, and q nodes are exact up to degree 2q - 1.
    """
    return max(1, (n_players - order + 2) // 2)


@lru_cache(maxsize=512)
def gauss_rule(n_nodes: int, alpha: float = 1.0, beta: float = 1.0) -> Rule:
    """The Gauss rule for the density proportional to t^(beta - 1) (1 - t)^(alpha - 1)."""
    from scipy.special import roots_jacobi

    nodes, weights = roots_jacobi(n_nodes, alpha - 1.0, beta - 1.0)
    rule = Rule((nodes + 1.0) / 2.0, weights / weights.sum())
    for array in rule:
        array.flags.writeable = False
    return rule
