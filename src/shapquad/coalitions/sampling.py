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
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.coalitions.bent_pairs import BentPairs, Request
from shapquad.coalitions.chords import Slopes
from shapquad.coalitions.crediting import Weighing, add_credit
from shapquad.coalitions.randomness import random_bits
from shapquad.coalitions.sizes import pairing_factors, size_chances, size_weights
from shapquad.coalitions.strata import Strata
from shapquad.core.pair_games import HALF, LANES, Blocks
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled
from shapquad.jit.vector_maths import lane_sum
from shapquad.jit.vectors import fma, keep_rolled, load, select, splat, store

NOT_FINITE = (
    "The model's output is NaN or infinite on some mixture of these rows with the "
    "background, so its values are undefined. Look for extreme values in both."
)
_LANE_FACTOR = np.uint32(0x915F77F5)  # of a lane's own linear congruential generator
_MOST_TABLED = 64  # players, up to which one table of sizes serves every sample
_AT_ONCE = 8  # units whose sums stay in the registers of any processor
_UNITS = np.arange(HALF, dtype=np.float64)  # the number of each unit in its block
_LARGEST_MULTIPLE = 100.0  # of a chord's slope. More would rest on one or two coalitions.
_EVEN_WEIGHT = 0.05  # holds a multiple near 1 if the control has hardly any odd part to fit


class Residuals(NamedTuple):
    """What is left of each draw's game without its control.

    Attributes:
        lanes: (outputs, draws, lanes) less the straight line between its ends.
        rises: (outputs, draws) of that line, from the empty coalition to the full one.
        multiples: (draws, outputs) how many times the control was taken away.
    """

    lanes: Floats
    rises: Floats
    multiples: Floats


class Sample:
    """For each of some rows, two draws from each of some strata, with their worths.

    Attributes:
        rows, others, draws: Each draw's explained row, background row, and position in `pairs`.
        size: The units in each draw. Lanes beyond them hold the empty coalition, and weigh nothing.
    """

    def __init__(
        self, request: Request, pairs: BentPairs | None, rows: Ints, strata: Strata, keys: Ints
    ) -> None:
        """`keys` is (rows, draws) random bits.

        `pairs` are those of all rows with the whole background. If there are none, there is one
        row, and only the pairs that it draws are set up.
        """
        self.strata, self.size, self.others = strata, strata.size, strata.draw(keys / 2.0**64)
        self.rows = np.repeat(rows, keys.shape[1])
        if pairs is None:
            distinct, self.draws = np.unique(self.others, return_inverse=True)
            pairs = request.pairs(distinct)
        else:
            self.draws = self.rows * len(request.evaluator.starts) + self.others
        self.pairs = pairs
        counts, width = pairs.movers.counts[self.draws], pairs.movers.members.shape[1]
        n_read, shape = len(request.read), (len(counts), -(-self.size // HALF))
        tabled = np.arange(n_read + 1) if n_read <= _MOST_TABLED else np.unique(counts)
        tables = _size_tables(request.index, request.orders, tuple(tabled.tolist()))
        self._present = np.zeros((*shape, width), np.int64)
        self._shares = aligned_empty(*shape, HALF)
        self._weights = aligned_empty(shape[0] * shape[1], tables[1].shape[2], LANES)
        given = keys.ravel(), self.size, counts, np.searchsorted(tabled, counts), *tables
        _draw(*given, np.zeros((2, HALF), np.uint32), self._present, self._shares, self._weights)
        of_block = np.repeat(self.draws, shape[1])
        blocks = Blocks(of_block, pairs.movers.slots, self._present.reshape(-1, width))
        self._raw = pairs.games.in_blocks(blocks).reshape(pairs.starts.shape[1], shape[0], -1)
        self._worths = pairs.worths(self._raw, self.draws)

    def residuals(
        self, slopes: Slopes | None = None, chords: Ints | None = None, refits: bool = False
    ) -> Residuals:
        """The control is the raw game, times the slopes of a chord for each draw.

        If it `refits`, each draw takes the multiple of that which suits its twin.
        The worths are overwritten, so a sample gives its residuals once.
        """
        request, lanes = self.pairs.request, self._worths
        raw_ends = np.stack([self.pairs.starts[self.draws], request.ends[self.rows]], axis=1)
        ends = np.array(request.bend(raw_ends, self.rows).transpose(2, 0, 1), np.float64, order="C")
        control, multiples = lanes, np.zeros(lanes.shape[:2])
        if slopes is not None and chords is not None:
            control, multiples = slopes(self._raw, chords), multiples + 1
            control_ends = slopes(raw_ends.transpose(2, 0, 1), chords)
            if refits:
                _fit_multiples(lanes, ends, control, control_ends, self._shares, multiples)
            ends -= multiples[:, :, None] * control_ends
        _take_away(lanes, ends, control, multiples, self._shares)
        return Residuals(lanes, ends[:, :, 1] - ends[:, :, 0], multiples.T)

    def credit(self, lanes: Floats, rises: Floats, values: list[Floats]) -> list[Floats]:
        """Add each draw's estimate to `values`, which are (draws, subsets, outputs) by order.

        Under any index, the line gives each player who matters an equal share of its rise.
        """
        request, movers, own = self.pairs.request, self.pairs.movers, np.arange(len(self._weights))
        end, shares = 0, rises / np.maximum(movers.counts[self.draws], 1)
        for order, out in zip(request.orders, values, strict=True):
            first, end = end, end + order + 1
            weights = np.ascontiguousarray(self._weights[:, first:end])
            weighing = Weighing(self._present, weights, own.reshape(len(self.draws), -1))
            given = weighing, movers, self.draws, len(request.read), out
            add_credit(lanes, *given, shares if order == 1 else None)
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
def _fit_multiples(
    worths: Floats, ends: Floats, control: Floats, control_ends: Floats, shares: Floats, out: Floats
) -> None:
    """The multiple of the control that best fits a draw's worths goes to its twin, so adds no bias.

    Without their lines, both have an *odd* part, a coalition less its complement, and an *even*
    part, the sum of the two. Values depend mostly on the odd part, so that is what is fitted:

        multiple = 1 + sum((worth's odd - odd) * odd) / sum(odd^2 + _EVEN_WEIGHT * even^2)

    Twins then have the covariance cov(multiple, the control's sampling error)^2. On boosted and
    linear models, that was mostly below 2% of their variance.
    """
    n_outputs, n_draws, size = worths.shape
    for output in range(n_outputs):
        for draw in range(n_draws):
            line, rise = output * n_draws + draw, ends[output, draw, 1] - ends[output, draw, 0]
            empty, full = control_ends[output, draw, 0], control_ends[output, draw, 1]
            products = squares = splat(0.0, _AT_ONCE)
            for unit in range(0, size // 2, _AT_ONCE):
                at = line * size + unit + (unit & -HALF)
                # A line's odd part is its rise times (2 * share - 1), and so this takes it away.
                lean = fma(load(shares, draw * size // 2 + unit, _AT_ONCE), -2.0, 1.0)
                first, second = load(control, at, _AT_ONCE), load(control, at + HALF, _AT_ONCE)
                odd, even = fma(lean, full - empty, first - second), first + second - (empty + full)
                target = load(worths, at, _AT_ONCE) - load(worths, at + HALF, _AT_ONCE)
                products = fma(fma(lean, rise, target) - odd, odd, products)
                squares = fma(even * _EVEN_WEIGHT, even, fma(odd, odd, squares))
            multiple = 1 + lane_sum(products) / lane_sum(squares)
            if multiple < _LARGEST_MULTIPLE:  # and not NaN, as for a flat control
                out[output, draw ^ 1] = multiple if multiple > 0 else 0.0


@compiled
def _take_away(
    worths: Floats, ends: Floats, control: Floats, multiples: Floats, shares: Floats
) -> None:
    """worth -= multiple * control + empty + (full - empty) * the share who are present."""
    n_outputs, n_draws, size = worths.shape
    for output in range(n_outputs):
        for draw in range(n_draws):
            empty, full = ends[output, draw, 0], ends[output, draw, 1]
            line, multiple = (output * n_draws + draw) * size, multiples[output, draw]
            for unit in range(0, size // 2, _AT_ONCE):
                at = line + unit + (unit & -HALF)
                gain = load(shares, draw * size // 2 + unit, _AT_ONCE) * (full - empty)
                first = fma(load(control, at, _AT_ONCE), multiple, empty + gain)
                second = fma(load(control, at + HALF, _AT_ONCE), multiple, full - gain)
                store(worths, at, load(worths, at, _AT_ONCE) - first)
                store(worths, at + HALF, load(worths, at + HALF, _AT_ONCE) - second)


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


@compiled
def _draw(
    keys: Ints,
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
    """Fill each block's `present`, each unit's first `shares` of the players, and the `weights`.

    A draw has `counts` slots, and the place `tables` in the next two arrays. Each slot in turn
    joins a lane with the chance (players that the lane is still wanting) / (slots left).
    """
    n_draws, n_blocks, _ = present.shape
    for draw in range(n_draws):
        n_slots, table, counter = counts[draw], tables[draw], keys[draw]
        start = random_bits(counter) / 2.0**64
        for block in range(n_blocks):
            n_used, at = n_units - block * HALF, draw * n_blocks + block
            places = (load(_UNITS, 0, HALF) + (block * HALF + start)) * (1 / n_units)
            sizes = splat(0.0, HALF)
            for size in range(n_slots // 2):
                keep_rolled()
                sizes += select(cumulative[table, size] <= places, splat(1.0, HALF), 0.0)
            store(shares, at * HALF, sizes)  # for now, so that each lane can read its own
            for lane in range(HALF):
                keep_rolled()
                counter += np.uint64(1)
                scratch[0, lane], scratch[1, lane] = shares[draw, block, lane], random_bits(counter)
            store(shares, at * HALF, sizes * (1 / (n_slots + (n_slots == 0))))
            for line in range(weights.shape[1]):
                for lane in range(HALF):
                    keep_rolled()
                    own, part = scratch[0, lane], (lane < n_used) * (1 / n_units)
                    weights[at, line, lane] = part * by_size[table, own, line]
                    weights[at, line, lane + HALF] = (
                        part * by_size[table, np.uint64(n_slots - own), line]
                    )
            wanting, states = load(scratch, 0, HALF), load(scratch, HALF, HALF)
            used = (1 << (n_used if n_used < HALF else HALF)) - 1
            for slot in range(n_slots):
                # 31 random bits are compared with wanting * 2^31 / slots left, rounded up.
                step, states = np.uint32(2.0**31 / (n_slots - slot)) + 1, states * _LANE_FACTOR + 1
                joins = states >> 1 < wanting * step
                wanting, lanes = select(joins, wanting - 1, wanting), np.int64(joins) & used
                present[draw, block, slot] = lanes | (lanes ^ used) << HALF
