"""Rules of growing size, from which each block of centres takes the smallest that suffices."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from shapquad.indices import Banzhaf, Index
from shapquad.products.layout import Ladder
from shapquad.quadrature import Rule, certificate

# Enough for sum(1 - o) up to 3. Most models need no more, and higher rungs cost time.
FIRST_HEIGHT = 9
_EVERY_DEGREE = np.iinfo(np.int64).max


@lru_cache(maxsize=64)
def ladder(index: Index | None, tolerance: float, most_nodes: int, height: int) -> Ladder:
    """The lowest `height` rungs, ending early at `most_nodes`. None is the one node t = 0.

    A rung is certified to `tolerance`, for products of at most 1; with 0, no rung is.
    """
    rules, degrees, certificates = [], [], []
    n_nodes = 0
    for _ in range(height):
        # Growing by a sixth wastes at most that, and keeps long ladders cheap.
        n_nodes = min(n_nodes + max(1, n_nodes // 6), most_nodes)
        rule = Rule(np.zeros(1), np.ones(1)) if index is None else index.rule(n_nodes)
        rules.append(rule)
        is_the_measure = index is None or isinstance(index, Banzhaf)
        degrees.append(_EVERY_DEGREE if is_the_measure else 2 * n_nodes - 1)
        certificates.append(certificate(n_nodes, tolerance) if tolerance else (0.0, -np.inf))
        if is_the_measure or n_nodes == most_nodes:
            break
    nodes, weights = np.concatenate(rules, axis=1)
    slopes, allowances = np.array(certificates).T.copy()
    odds = nodes / (1 - nodes)
    return Ladder(
        starts=np.cumsum([0] + [len(rule.nodes) for rule in rules]),
        nodes=nodes,
        odds=odds,
        odds_squared=odds**2,
        odds_cubed=odds**3,
        fourth_powers=(1 - nodes) ** 4,
        weights=weights,
        degrees=np.array(degrees),
        slopes=slopes,
        allowances=allowances,
    )
