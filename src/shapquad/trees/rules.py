"""An index, as the loops over trees take it."""

from functools import lru_cache

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from shapquad.arrays import Floats
from shapquad.indices import Index
from shapquad.memory import require_memory
from shapquad.quadrature import Rule, exact_node_count

# An interaction divides by t and 1 - t, which magnifies rounding errors by the rule's mean of
# 1 / min(t, 1 - t). That is about 10 for Shapley's. This much still leaves 13 digits.
_MOST_MAGNIFICATION = 1000
_NODES_TO_JUDGE_BY = 16
# Powers below this count as 0, so that no product is a subnormal number: those are slow.
_NEGLIGIBLE = 1e-150


@lru_cache(maxsize=256)
def path_rule(index: Index, n_players: int, order: int) -> Rule:
    """A rule that is exact on paths of up to `n_players` players. Equally long ones are equal."""
    step = 1 << max(0, n_players.bit_length() - 5)  # long paths share a few rules, which are costly
    n_players = -(-n_players // step) * step
    rule = index.rule(exact_node_count(n_players, order))
    t, weights = index.rule(_NODES_TO_JUDGE_BY)
    from_end = np.maximum(np.minimum(t, 1 - t), _NEGLIGIBLE)
    if order == 1 or weights @ (1 / from_end) <= _MOST_MAGNIFICATION:
        return rule
    # The integrand is a polynomial, so its values at Chebyshev's points, which keep clear of the
    # ends, give those at the rule's nodes.
    degree = max(0, n_players - order)
    points = chebpts1(degree + 1)
    means = rule.weights @ chebvander(2 * rule.nodes - 1, degree)
    return Rule((points + 1) / 2, (2 * chebvander(points, degree) @ means - means[0]) / len(points))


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
