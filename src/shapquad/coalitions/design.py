"""Which coalitions a called game evaluates, and what each counts for.

An index is a sum over coalitions S of a(S) v(S), as in `crediting`. Sizes that have few coalitions
are listed in full. A draw picks one of the other sizes, and then any coalition of that size.
Weighting it by a(S) over its chance makes it count for every subset, without bias.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, islice

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.coalitions.crediting import Movers, Weighing, add_credit
from shapquad.coalitions.sizes import pairing_factors, size_chances, size_weights
from shapquad.core.pair_games import LANES
from shapquad.indices import Index
from shapquad.lazy import cached_property

_FEWEST_DRAWS = 32  # from which a standard error means something
# Listing a size takes away all its variance, which is worth up to twice its share of the draws.
_LISTING_ALLOWANCE = 2


@dataclass(frozen=True, eq=False)
class Design:
    """Units, each a coalition and a background row: first those listed, then those drawn.

    Attributes:
        present: (units, players).
        donors: Each unit's background row.
        is_paired: Whether a unit stands for its coalition and the complement. A symmetric index
            weighs only half their difference at an odd order, and half their sum at an even one.
        n_listed: How many units belong to sizes that are listed in full.
        shares: The part of its size that each unit stands for.
        is_drawn: For each size.
        totals: For each order, the sums of a(S) over each size, as `size_weights` gives them.
    """

    present: Bools
    donors: Ints
    is_paired: bool
    n_listed: int
    shares: Floats
    is_drawn: Bools
    totals: dict[int, Floats]

    def factors(self, order: int) -> Floats:
        """[i, unit] multiplies a unit's worth, for a subset of which it holds i members."""
        return self.totals[order][:, self.present.sum(axis=1)] * self.shares

    def credit(self, worths: Floats, order: int, power: int = 1) -> Floats:
        """(subsets, k): the sum over the units of (factor times worth)^power."""
        d, padding = self.present.shape[1], -len(worths) % LANES
        factors = np.hstack([self.factors(order) ** power, np.zeros((order + 1, padding))])
        by_block = np.ascontiguousarray(factors.reshape(order + 1, -1, LANES).transpose(1, 0, 2))
        lanes = np.zeros((worths.shape[1], 1, factors.shape[1]))
        lanes[:, 0, : len(worths)] = worths.T**power
        weighing = Weighing(self._blocks, by_block, np.arange(len(by_block))[None])
        out = np.zeros((1, math.comb(d, order), len(lanes)))
        everyone = Movers.of(np.ones((1, d), bool), np.arange(d))
        add_credit(lanes, weighing, everyone, np.zeros(1, np.intp), d, out)
        return out[0]

    @cached_property
    def _blocks(self) -> Ints:
        """(1, blocks, players) the lanes in which each player is present."""
        padded = np.pad(self.present.T, ((0, 0), (0, -len(self.present) % LANES)))
        words = np.ascontiguousarray(np.packbits(padded, axis=1, bitorder="little")).view("<i8")
        return np.ascontiguousarray(words.T)[None]


def plan(
    index: Index,
    orders: tuple[int, ...],
    d: int,
    weights: Floats,
    n_calls: int,
    rng: np.random.Generator,
    is_screened: bool = False,
) -> Design:
    """At most `n_calls` evaluations of coalitions of 1 to d - 1 players, over weighted donors."""
    totals, chances, is_paired = _sizes(index, orders, d)
    # Screened terms fit small and large coalitions best, so what they leave lies in between.
    chances = chances * np.sqrt(np.arange(d + 1) * np.arange(d, -1, -1)) ** is_screened
    counts = {size: _count(d, size, is_paired) for size in np.flatnonzero(chances).tolist()}
    n_units = n_calls // (2 if is_paired else 1)
    listed = _sizes_to_list(counts, chances, len(weights), n_units)

    donors: list[Ints] = [np.zeros(0, np.intp)]
    present, shares = [np.zeros((0, d), np.bool_)], [np.zeros(0)]
    for size in listed:
        # In lexical order, the first half of the middle size holds one of each pair.
        members = np.array(list(islice(combinations(range(d), size), counts[size])))
        coalitions = np.zeros((len(members), d), np.bool_)
        np.put_along_axis(coalitions, members, True, axis=1)
        present.append(np.tile(coalitions, (len(weights), 1)))
        donors.append(np.repeat(np.arange(len(weights)), len(members)))
        shares.append(weights[donors[-1]] / len(members))
    n_listed = sum(map(len, donors))

    chances[listed] = 0.0
    if chances.any():
        n_drawn, chances = n_units - n_listed, chances / chances.sum()
        sizes = rng.choice(d + 1, n_drawn, p=chances)
        present.append(rng.permuted(np.arange(d) < sizes[:, None], axis=1))
        donors.append(_deal(weights, n_drawn, rng))
        shares.append(1 / (n_drawn * chances[sizes]))
    units, share = np.concatenate(present), np.concatenate(shares)
    return Design(units, np.concatenate(donors), is_paired, n_listed, share, chances > 0, totals)


@lru_cache(maxsize=256)
def _sizes(index: Index, orders: tuple[int, ...], d: int) -> tuple[dict[int, Floats], Floats, bool]:
    """Each order's weights by size, the chance of each size, and whether units are paired."""
    moments = index.log_moments(np.arange(d + 1), d - np.arange(d + 1))
    is_paired = bool(np.allclose(moments, moments[::-1], rtol=0, atol=1e-9))
    factors = pairing_factors(d) if is_paired else np.ones(d + 1)
    totals = {order: factors * size_weights(index, order, d) for order in orders}
    return totals, factors * size_chances(index, orders, d), is_paired


def _count(d: int, size: int, is_paired: bool) -> int:
    """The units of a size for one donor. Beyond any budget, it is only a lower bound."""
    fewer = min(size, d - size, 64)
    return min(math.comb(d, fewer), 2**64) // (2 if is_paired and 2 * size == d else 1)


def _sizes_to_list(counts: dict[int, int], chances: Floats, n_donors: int, room: int) -> list[int]:
    if n_donors * sum(counts.values()) <= room:
        return list(counts)
    listed, chance_left = [], chances.sum()
    for size in sorted(counts, key=lambda size: math.log(counts[size]) - math.log(chances[size])):
        cost, share = n_donors * counts[size], chances[size] / chance_left
        # The other sizes keep at least half their draws.
        if cost > _LISTING_ALLOWANCE * share * room or room - cost < max(
            _FEWEST_DRAWS, (1 - share) * room / _LISTING_ALLOWANCE
        ):
            break
        listed.append(size)
        room, chance_left = room - cost, chance_left - chances[size]
    return listed


def _deal(weights: Floats, n_draws: int, rng: np.random.Generator) -> Ints:
    """Systematic sampling: each donor gets its share of the draws, rounded at random."""
    order = rng.permutation(len(weights))
    points = (np.arange(n_draws) + rng.random()) / n_draws
    return order[np.searchsorted(np.cumsum(weights[order])[:-1], points, side="right")]
