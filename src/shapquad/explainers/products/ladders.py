"""Rules of growing size, from which each block of centres takes the smallest that suffices."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from shapquad.arrays import Floats
from shapquad.backends.products.layout import NODES_AT_ONCE, Ladder
from shapquad.indices import Index
from shapquad.quadrature import Rule, certificate

# Enough for sum(1 - o) up to about 10. Most models need no more, and higher rungs cost time.
FIRST_HEIGHT = 5
_EVERY_DEGREE = np.iinfo(np.int64).max


@lru_cache(maxsize=64)
def ladder(index: Index | None, tolerance: float, most_nodes: int, height: int) -> Ladder:
    """The lowest `height` rungs, ending early at `most_nodes`. None is the one node t = 0.

    A rung is certified to `tolerance`, for products of at most 1; with 0, no rung is.
    """
    rules: list[list[Floats]] = []
    degrees, certificates = [], []
    n_nodes = 0
    while len(rules) < height and n_nodes < most_nodes and _EVERY_DEGREE not in degrees:
        # Growing by a quarter wastes at most that, and keeps long ladders cheap.
        n_nodes = min(n_nodes + max(1, n_nodes // 4), most_nodes)
        n_nodes += -n_nodes % NODES_AT_ONCE
        rule = Rule(np.zeros(1), np.ones(1)) if index is None else index.rule(n_nodes)
        padding = np.zeros(-len(rule.nodes) % NODES_AT_ONCE)
        rules.append([np.concatenate([part, padding]) for part in rule])
        # A rule with fewer nodes than were asked for is the measure itself.
        degrees.append(_EVERY_DEGREE if len(rule.nodes) < n_nodes else 2 * n_nodes - 1)
        certificates.append(certificate(n_nodes, tolerance) if tolerance else (0.0, -np.inf))
    nodes, weights = np.concatenate(rules, axis=1)
    slopes, allowances = np.array(certificates).T.copy()
    starts = np.cumsum([0] + [len(rule[0]) for rule in rules])
    return Ladder(starts, nodes, weights, np.array(degrees), slopes, allowances)
