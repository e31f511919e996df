"""Exact values, from every coalition of the players who matter."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints
from shapquad.coalitions.bent_pairs import BentPairs, Wanted
from shapquad.coalitions.crediting import Weighing, add_credit, log_weights, signs
from shapquad.core.pair_games import LANE_BITS, LANE_MASKS, LANES, Cube
from shapquad.core.threads import in_steps
from shapquad.indices import Index

# The worths of one step, of which the bend makes a few copies, stay in the cache.
_NUMBERS_AT_ONCE = budgets.CACHE_BYTES // 32
# Unless a pair's players do not fit then: a smaller cube would cost more in setting up.
_FEWEST_FREE = 11


def enumerate_pairs(pairs: BentPairs, wanted: Wanted) -> list[Floats]:
    """(n_pairs, subsets, outputs) for each order."""
    counts, n_raw = pairs.movers.counts, pairs.starts.shape[1]
    most_free = max(_FEWEST_FREE, (_NUMBERS_AT_ONCE // n_raw).bit_length() - 1)
    batches = []
    for n_slots in np.unique(counts[counts > 0]).tolist():
        alike = np.flatnonzero(counts == n_slots)
        size = max(1, _NUMBERS_AT_ONCE // n_raw >> max(n_slots, LANE_BITS))
        batches += [(n_slots, alike[at : at + size]) for at in range(0, len(alike), size)]
    values = wanted.zeros(len(counts))
    for n_slots, batch in in_steps(batches, [len(batch) * 2.0**n for n, batch in batches]):
        n_free, found = max(LANE_BITS, min(n_slots, most_free)), wanted.zeros(len(batch))
        for fixed in in_steps(range(1 << max(0, n_slots - n_free))):
            cube = Cube(batch, pairs.movers.slots, n_free, fixed)
            worths = pairs.worths(pairs.games.in_cube(cube), batch)
            for order, out in zip(wanted.orders, found, strict=True):
                weighing = cube_weighing(wanted.index, order, n_slots, n_free, fixed)
                add_credit(worths, weighing, pairs.movers, batch, len(wanted.read), out)
        for whole, part in zip(values, found, strict=True):
            whole[batch] = part
    return values


@lru_cache(maxsize=64)
def cube_weighing(index: Index, order: int, n_slots: int, n_free: int, fixed: int) -> Weighing:
    """A block's weights depend only on how many of the slots beyond its lanes' own are present."""
    n_bits = n_free - LANE_BITS
    beyond: Ints = np.arange(1 << n_bits) | fixed << n_bits
    present = -(beyond[:, None] >> np.arange(max(0, n_slots - LANE_BITS)) & 1)
    present = np.hstack([np.tile(LANE_MASKS, (len(beyond), 1)), present])
    counts = np.bitwise_count(beyond).astype(np.int64)
    return Weighing(present[None], _lane_weights(index, order, n_slots), counts[None])


@lru_cache(maxsize=256)
def _lane_weights(index: Index, order: int, n_slots: int) -> Floats:
    lanes = np.arange(LANES)
    sizes = np.bitwise_count(lanes) + np.arange(max(0, n_slots - LANE_BITS) + 1)[:, None]
    by_size = signs(order) * np.exp(log_weights(index, order, n_slots))
    weights = by_size[:, np.minimum(sizes, n_slots)] * (lanes < 2**n_slots)
    return np.ascontiguousarray(weights.transpose(1, 0, 2))
