"""What the coalitions of each size weigh, and how often a sampler should draw that size."""

from __future__ import annotations

import math

import numpy as np

from shapquad.arrays import Floats
from shapquad.coalitions.crediting import log_weights, signs
from shapquad.indices import Index


def log_counts(n_players: int) -> Floats:
    """The logarithm of C(n, s) for each size s."""
    log_factorials = np.array([math.lgamma(size + 1) for size in range(n_players + 1)])
    return log_factorials[-1] - log_factorials - log_factorials[::-1]


def size_weights(index: Index, order: int, n_players: int) -> Floats:
    """[i, s] is C(n, s) times the factor of v(S), for a subset of which S holds i members."""
    return signs(order) * np.exp(log_counts(n_players) + log_weights(index, order, n_players))


def size_chances(index: Index, orders: tuple[int, ...], n_players: int) -> Floats:
    """A size's chance follows the root mean square of its weights, which gives the least variance.

    A residual is 0 at both ends and largest between them, so the chance also follows the root of
    s (n - s). The empty and the full coalition get none.
    """
    chances, sizes = np.zeros(n_players + 1), np.arange(n_players + 1)
    for order in orders:
        squares = _overlap_chances(order, n_players) * size_weights(index, order, n_players) ** 2
        spread = np.sqrt(squares.sum(axis=0) * sizes * sizes[::-1])[1:-1]
        chances[1:-1] += spread / (spread.sum() or 1.0)
    chances[1:-1] += not chances.any()  # as when there are fewer players than the order
    return chances / chances.sum()


def pairing_factors(n_players: int) -> Floats:
    """A coalition and its complement count under the smaller size, which then stands for both."""
    return 1.0 + np.sign(n_players - 2 * np.arange(n_players + 1))


def _overlap_chances(order: int, n_players: int) -> Floats:
    """[i, s] is the chance that a random coalition of size s holds i of `order` given players."""
    taken, sizes = np.arange(order)[:, None], np.arange(n_players + 1)
    # ways[i, s] = C(s, i) = s / 1 * (s - 1) / 2 * ... has a factor of 0 if i > s.
    ways = np.cumprod(np.vstack([np.ones(len(sizes)), (sizes - taken) / (taken + 1)]), axis=0)
    return ways * ways[::-1, ::-1] / max(1.0, ways[order, n_players])
