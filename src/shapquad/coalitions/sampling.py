"""Unbiased values, from random coalitions of the players who matter.

A *draw* is one background row with some *units*, each a coalition and its complement, whose errors
largely cancel. A block holds 32 units. Their sizes are spread evenly over a distribution that
follows the index's weights. Each coalition then counts for every subset, by its weight over its
chance, so that efficient values add up in every draw.

What is credited is the *residual*: the game less a control variate, and less the straight line
between its ends.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.coalitions.bent_pairs import BentPairs, Request
from shapquad.coalitions.crediting import Weighing, add_credit
from shapquad.coalitions.sizes import pairing_factors, size_chances, size_weights
from shapquad.coalitions.strata import Strata
from shapquad.core.pair_games import HALF, LANES, Blocks
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import fma, load, select, store

NOT_FINITE = (
    "The model's output is NaN or infinite on some mixture of these rows with the "
    "background, so its values are undefined. Look for extreme values in both."
)
# The steps and multipliers of the SplitMix64 generator, which seeds each lane.
_STEP, _FIRST_MIX, _SECOND_MIX = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_LANE_FACTOR = np.uint32(0x915F77F5)  # of a lane's own linear congruential generator
_MOST_LOOPED = 8  # raw outputs, beyond which their multiples are faster as a matrix product
_MOST_TABLED = 64  # players, up to which one table of sizes serves every sample


class Sample:
    """Two draws from each of some strata, for one row, with their worths.

    Attributes:
        others, draws: Each draw's background row, and its position in `pairs`.
        size: The units in each draw. Lanes beyond them hold the empty coalition, and weigh nothing.
    """

    def __init__(
        self, request: Request, pairs: BentPairs | None, strata: Strata, rng: np.random.Generator
    ) -> None:
        """`pairs` has the whole background's, unless only those that are drawn are to be set up."""
        self.strata, self.size, self.others = strata, strata.size, strata.draw(rng)
        self.draws = np.arange(len(self.others)) if pairs is None else self.others
        self.pairs = pairs = pairs or request.pairs(self.others)
        counts, width = pairs.movers.counts[self.draws], pairs.movers.members.shape[1]
        n_read, shape = len(request.read), (len(counts), -(-self.size // HALF))
        tabled = np.arange(n_read + 1) if n_read <= _MOST_TABLED else np.unique(counts)
        tables = _size_tables(request.index, request.orders, tuple(tabled.tolist()))
        self._present = np.zeros((*shape, width), np.int64)
        self._shares = aligned_empty(*shape, LANES)
        self._weights = aligned_empty(shape[0] * shape[1], tables[1].shape[2], LANES)
        seed, scratch = rng.integers(2**64, dtype=np.uint64), np.zeros((2, HALF), np.uint32)
        given = seed, self.size, counts, np.searchsorted(tabled, counts), *tables, scratch
        _draw(*given, self._present, self._shares, self._weights)
        of_block = np.repeat(self.draws, shape[1])
        blocks = Blocks(of_block, pairs.movers.slots, self._present.reshape(-1, width))
        self._raw = pairs.games.in_blocks(blocks).reshape(pairs.starts.shape[1], shape[0], -1)
        self._worths = pairs.worths(self._raw, self.draws)

    def residuals(self, slopes: Floats, groups: Ints) -> tuple[Floats, list[Floats]]:
        """The (outputs, draws, lanes) residuals, and the values of their lines, as in `credit`.

        `slopes` is (groups, outputs, k or 0), the multiple of the raw game that is taken away.
        """
        request, movers, rows = self.pairs.request, self.pairs.movers, self.pairs.rows[self.draws]
        worths, raw_ends = self._worths, np.empty((len(rows), 2, len(self._raw)))
        raw_ends[:, 0], raw_ends[:, 1] = self.pairs.starts[self.draws], request.ends
        ends = np.array(request.bend(raw_ends, rows), np.float64, order="C")
        if slopes.shape[2] > _MOST_LOOPED:
            own, slopes = slopes[groups], slopes[:, :, :0].copy()
            worths = np.subtract(worths, (own @ self._raw.swapaxes(0, 1)).swapaxes(0, 1), order="C")
            ends -= raw_ends @ own.mT
        residuals, values = aligned_empty(*worths.shape), request.zeros(len(rows))
        _take_away(worths, self._raw, slopes, groups, raw_ends, self._shares, ends, residuals)
        if request.orders[0] == 1:
            _share_equally(ends, self.draws, movers.counts, movers.members, values[0])
        return residuals, values

    def credit(self, residuals: Floats, values: list[Floats]) -> list[Floats]:
        """Add each draw's estimate to `values`, which are (draws, subsets, outputs) by order."""
        request, first, own = self.pairs.request, 0, np.arange(len(self._weights))
        for order, out in zip(request.orders, values, strict=True):
            weights = np.ascontiguousarray(self._weights[:, first : (first := first + order + 1)])
            weighing = Weighing(self._present, weights, own.reshape(len(self.draws), -1))
            add_credit(residuals, weighing, self.pairs.movers, self.draws, len(request.read), out)
        return values

    def coalitions(self) -> Bools:
        """(draws, units, slots) who is present in the first coalition of each unit."""
        halves = self._present.astype("<u4")[..., None].view(np.uint8)
        bits = np.unpackbits(halves, axis=3, count=min(self.size, HALF), bitorder="little")
        by_unit = bits.view(bool).swapaxes(2, 3).reshape(len(bits), -1, bits.shape[2])
        return by_unit[:, : self.size]

    def by_unit(self, lanes: Floats) -> Floats:
        """(draws, 2, units, outputs) from (outputs, draws, lanes)."""
        sides = lanes.reshape(*lanes.shape[:2], -1, 2, HALF).transpose(1, 3, 2, 4, 0)
        return sides.reshape(len(sides), 2, -1, len(lanes))[:, :, : self.size].copy()

    def by_lane(self, units: Floats) -> Floats:
        """The inverse of `by_unit`."""
        n_draws, _, _, n_outputs = units.shape
        padded = np.pad(units, ((0, 0), (0, 0), (0, -self.size % HALF), (0, 0)))
        lanes = padded.reshape(n_draws, 2, -1, HALF, n_outputs).transpose(4, 0, 2, 1, 3)
        return np.ascontiguousarray(lanes).reshape(n_outputs, n_draws, -1)


@compiled
def _take_away(
    worths: Floats,
    raw: Floats,
    slopes: Floats,
    groups: Ints,
    raw_ends: Floats,
    shares: Floats,
    ends: Floats,
    residuals: Floats,
) -> None:
    """residual = worth - slopes @ raw - (empty + rise * the share of players who are present).

    The `ends`, which give the empty worth and the rise, lose their multiple of the raw game too.
    """
    n_outputs, n_draws, size = worths.shape
    for draw in range(n_draws):
        for output in range(n_outputs):
            own_slopes, line = slopes[groups[draw], output], (output * n_draws + draw) * size
            for part in range(len(own_slopes)):
                ends[draw, 0, output] -= own_slopes[part] * raw_ends[draw, 0, part]
                ends[draw, 1, output] -= own_slopes[part] * raw_ends[draw, 1, part]
            empty, full = ends[draw, 0, output], ends[draw, 1, output]
            for at in range(0, size, HALF):
                residual = load(worths, line + at, HALF) - empty
                residual = fma(load(shares, draw * size + at, HALF), empty - full, residual)
                for part in range(len(own_slopes)):
                    own = load(raw, (part * n_draws + draw) * size + at, HALF)
                    residual = fma(own, -own_slopes[part], residual)
                store(residuals, line + at, residual)


@compiled
def _share_equally(ends: Floats, pairs: Ints, counts: Ints, members: Ints, values: Floats) -> None:
    """Under any index, a line gives each player who matters an equal share of its rise."""
    for draw, pair in enumerate(pairs):
        for output in range(ends.shape[2]):
            share = (ends[draw, 1, output] - ends[draw, 0, output]) / counts[pair]
            for slot in range(counts[pair]):
                values[draw, members[pair, slot], output] = share


@lru_cache(maxsize=16)
def _size_tables(
    index: Index, orders: tuple[int, ...], counts: tuple[int, ...]
) -> tuple[Floats, Floats]:
    """`_size_table` for each of these ascending numbers of slots, in two arrays."""
    shape = len(counts), counts[-1] + 1
    cumulative, weights = np.ones(shape), np.zeros((*shape, sum(orders) + len(orders)))
    for position, count in enumerate(counts):
        if count > 1:  # or else there is nothing between the ends
            own = position, slice(count + 1)
            cumulative[own], weights[own] = _size_table(index, orders, count)
    return cumulative, weights


@lru_cache(maxsize=4096)
def _size_table(index: Index, orders: tuple[int, ...], n_slots: int) -> tuple[Floats, Floats]:
    """The cumulative chance of each size, and by size a lane's weights for each order and i."""
    chances = size_chances(index, orders, n_slots)
    chances = (chances + chances[::-1]) / 2
    totals = np.concatenate([size_weights(index, order, n_slots) for order in orders])
    weights = totals / (2 * np.where(chances > 0, chances, np.inf))
    return np.cumsum(chances * pairing_factors(n_slots)), weights.T


@inlined
def _random_bits(counter: np.uint64) -> np.uint64:
    """32 bits that are a hash of the counter."""
    bits = counter * _STEP
    bits = (bits ^ bits >> np.uint64(30)) * _FIRST_MIX
    return (bits ^ bits >> np.uint64(27)) * _SECOND_MIX >> np.uint64(32)


@compiled
def _draw(
    counter: np.uint64,
    n_units: int,
    counts: Ints,
    tables: Ints,
    cumulative: Floats,
    by_size: Floats,
    scratch: Ints,
    present: Ints,
    shares: Floats,
    weights: Floats,
) -> None:
    """Fill each block's `present`, each lane's `shares` of the players, and its `weights`.

    A draw has `counts` slots, and the place `tables` in the next two arrays. Each slot in turn
    joins a lane with the chance (players that the lane is still wanting) / (slots left).
    """
    n_draws, n_blocks, _ = present.shape
    part = 1 / n_units
    for draw in range(n_draws):
        n_slots, chances, of_size = counts[draw], cumulative[tables[draw]], by_size[tables[draw]]
        start, size, per_slot = _random_bits(counter) / 2.0**32, 0, 1 / max(n_slots, 1)
        for block in range(n_blocks):
            n_used, at = min(HALF, n_units - block * HALF), draw * n_blocks + block
            own_shares, own_weights = shares[draw, block], weights[at]
            if n_used < HALF:
                own_shares[:], own_weights[:] = 0.0, 0.0
            for lane in range(n_used):
                place = (block * HALF + lane + start) * part
                while size < n_slots // 2 and chances[np.uint64(size)] <= place:
                    size += 1
                counter += np.uint64(1)
                scratch[0, lane], scratch[1, lane] = size, _random_bits(counter)
                own_shares[lane], own_shares[lane + HALF] = size * per_slot, 1 - size * per_slot
                for line in range(len(own_weights)):
                    own_weights[line, lane] = part * of_size[np.uint64(size), line]
                    own_weights[line, lane + HALF] = part * of_size[np.uint64(n_slots - size), line]
            wanting, states = load(scratch, 0, HALF), load(scratch, HALF, HALF)
            used = (1 << n_used) - 1
            for slot in range(n_slots):
                # 31 random bits are compared with wanting * 2^31 / slots left, rounded up.
                step, states = np.uint32(2.0**31 / (n_slots - slot)) + 1, states * _LANE_FACTOR + 1
                joins = states >> 1 < wanting * step
                wanting, lanes = select(joins, wanting - 1, wanting), np.int64(joins) & used
                present[draw, block, slot] = lanes | (lanes ^ used) << HALF
        counter += np.uint64(1)
