"""Unbiased values, from random coalitions of the players who matter.

A block holds 32 coalitions and their complements, whose errors largely cancel. Their sizes are
spread evenly over a distribution that follows the index's weights. Each coalition then counts for
every subset, by its weight over its chance, so that efficient values add up in every block.

What is sampled is the *residual*: the game less a multiple of the raw game, whose values are known
exactly, and less the straight line between its ends, which every player shares equally.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.coalitions.bent_pairs import BentPairs
from shapquad.coalitions.crediting import Weighing, add_credit
from shapquad.coalitions.sizes import log_counts, pairing_factors, size_chances, size_weights
from shapquad.core.pair_games import LANE_BITS, LANE_MASKS, LANES, Blocks
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import count_set_bits, fma, load, store

_HALF = LANES // 2
# The steps and multipliers of the SplitMix64 generator.
_STEP, _FIRST_MIX, _SECOND_MIX = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def sample_residuals(
    pairs: BentPairs, slopes: Floats, draws: Ints, n_blocks: int, rng: np.random.Generator
) -> list[Floats]:
    """An independent estimate for each of the pairs `draws`, (draws, subsets, outputs) by order.

    Args:
        slopes: (n_pairs, outputs, k) the multiple of the raw game that is taken away.
        n_blocks: For each draw.
    """
    request, movers, of_block = pairs.request, pairs.movers, np.repeat(draws, n_blocks)
    distinct, kind = np.unique(movers.counts[of_block], return_inverse=True)
    width = movers.members.shape[1] + 1
    tables = [_size_table(request.index, request.orders, count) for count in distinct.tolist()]
    cumulative, by_size = (
        np.ones((len(tables), width)),
        np.zeros((len(tables), len(tables[0][1]), width)),
    )
    for position, (own_cumulative, own_weights) in enumerate(tables):
        cumulative[position, : len(own_cumulative)] = own_cumulative
        by_size[position, :, : own_weights.shape[1]] = own_weights / n_blocks
    present, shares = np.zeros((len(kind), width - 1), np.int64), np.empty((len(kind), LANES))
    weights = np.empty((len(kind), by_size.shape[1], LANES))
    seed, sizes = rng.integers(2**64, dtype=np.uint64), np.empty(_HALF, np.uint64)
    _draw(seed, distinct, kind, cumulative, by_size, LANE_MASKS, sizes, present, shares, weights)

    gains = pairs.games.in_blocks(Blocks(of_block, movers.slots, present))
    raw = gains.reshape(len(gains), len(draws), -1)
    worths, slopes = pairs.worths(raw, draws), slopes[draws]
    ends = np.stack([pairs.starts[draws], request.ends[pairs.rows[draws]]], axis=1)
    at_ends = request.bend(ends, pairs.rows[draws]) - np.einsum("dok,dek->deo", slopes, ends)
    empty, rise = at_ends[:, 0], at_ends[:, 1] - at_ends[:, 0]
    residuals = aligned_empty(*worths.shape)
    _take_away(worths, raw, slopes, empty.copy(), rise, shares, residuals)

    values, first = request.zeros(len(draws)), 0
    by_draw, own = present.reshape(len(draws), n_blocks, -1), np.arange(len(kind))
    for order, out in zip(request.orders, values, strict=True):
        of_order = np.ascontiguousarray(weights[:, first : (first := first + order + 1)])
        weighing = Weighing(by_draw, of_order, own.reshape(-1, n_blocks))
        add_credit(residuals, weighing, movers, draws, len(request.read), out)
        if order == 1:
            equal_shares = rise / np.maximum(movers.counts[draws], 1)[:, None]
            out += (movers.slots[draws][:, request.read] >= 0)[:, :, None] * equal_shares[:, None]
    return values


@compiled
def _take_away(
    worths: Floats,
    raw: Floats,
    slopes: Floats,
    empty: Floats,
    rise: Floats,
    shares: Floats,
    residuals: Floats,
) -> None:
    """residual = worth - slopes @ raw - (empty + rise * the share of players who are present)."""
    n_outputs, n_draws, size = worths.shape
    for line in range(n_outputs * n_draws):
        output, draw = line // n_draws, line % n_draws
        for at in range(0, size, LANES):
            residual = load(worths, line * size + at, LANES) - empty[draw, output]
            residual = fma(load(shares, draw * size + at, LANES), -rise[draw, output], residual)
            for part in range(len(raw)):
                own = load(raw, (part * n_draws + draw) * size + at, LANES)
                residual = fma(own, -slopes[draw, output, part], residual)
            store(residuals, line * size + at, residual)


@lru_cache(maxsize=4096)
def _size_table(index: Index, orders: tuple[int, ...], n_slots: int) -> tuple[Floats, Floats]:
    """The cumulative chance of each size, and a lane's weights by size for each order and i.

    Six players or fewer are not sampled: their block holds each coalition equally often.
    """
    if n_slots <= LANE_BITS:
        chances = np.exp(log_counts(n_slots)) / 2**n_slots
    else:
        chances = size_chances(index, orders, n_slots)
        chances = (chances + chances[::-1]) / 2
    totals = np.concatenate([size_weights(index, order, n_slots) for order in orders])
    weights = totals / (LANES * np.where(chances > 0, chances, np.inf))
    return np.cumsum(chances * pairing_factors(n_slots)), weights


@inlined
def _random_bits(counter: np.uint64) -> np.uint64:
    """32 bits that are a hash of the counter."""
    bits = counter * _STEP
    bits = (bits ^ bits >> np.uint64(30)) * _FIRST_MIX
    return (bits ^ bits >> np.uint64(27)) * _SECOND_MIX >> np.uint64(32)


@compiled
def _draw(
    seed: np.uint64,
    slot_counts: Ints,
    kind: Ints,
    cumulative: Floats,
    by_size: Floats,
    lane_masks: Ints,
    wanting: Ints,
    present: Ints,
    shares: Floats,
    weights: Floats,
) -> None:
    """Fill each block's `present`, each lane's `shares` of the players, and its `weights`.

    A block's `kind` is its position in `slot_counts` and in the two tables. Each slot in turn joins
    a lane with the chance (players that the lane is still `wanting`) / (slots left).
    """
    counter = seed
    for block in range(len(kind)):
        n_slots, size = slot_counts[kind[block]], 0
        start = _random_bits(counter) / 2.0**32
        counter += np.uint64(1)
        for lane in range(_HALF):
            while size < n_slots // 2 and cumulative[kind[block], size] <= (lane + start) / _HALF:
                size += 1
            wanting[lane], sizes = size, (size, n_slots - size)
            if n_slots <= LANE_BITS:
                everyone = (1 << n_slots) - 1
                sizes = count_set_bits(lane & everyone), count_set_bits((lane + _HALF) & everyone)
            for side in range(2):
                shares[block, lane + side * _HALF] = sizes[side] / max(n_slots, 1)
                for line in range(by_size.shape[1]):
                    weights[block, line, lane + side * _HALF] = by_size[
                        kind[block], line, sizes[side]
                    ]
        for slot in range(n_slots):
            lanes, n_left = np.uint64(0), np.uint64(n_slots - slot)
            for lane in range(np.uint64(_HALF)):
                place = _random_bits(counter + lane) * n_left >> np.uint64(32)
                joins = np.uint64(place < wanting[lane])
                wanting[lane] -= joins
                lanes |= joins << lane
            counter += np.uint64(_HALF)
            sampled = np.int64(lanes | ~lanes << np.uint64(_HALF))
            present[block, slot] = lane_masks[slot] if n_slots <= LANE_BITS else sampled
