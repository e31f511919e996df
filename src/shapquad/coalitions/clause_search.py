"""Fits a tree of clauses to the sampled worths of one pair's game, by forward selection.

`core.clauses` describes such trees, and gives their exact values. The fit starts from one clause
for each player. A pass ranks all ways to split a branch by a player, tries the best, and keeps
those that lower the error by more than chance would. All values are then fitted again together.

A clause is a column of bits, so the products of two columns are counts of bits, and trying one adds
a column to a Cholesky factor. A coalition and its complement share noise, so their difference (the
*odd* part) and their sum (the *even* part) are each weighted by their own precision.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints, Whole
from shapquad.core.clauses import CLAUSE, Clauses
from shapquad.core.pair_games import HALF, LANES
from shapquad.jit.aligned import aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import lane_max, lane_sum
from shapquad.jit.vectors import (
    add_where,
    count_set_bits,
    fma,
    load,
    lowest_set_bit,
    select,
    splat,
    store,
)

# These were chosen on boosted trees and an RBF kernel of 30 columns, at 500 to 5,000 calls.
_PARTNERS = 32  # the strongest players, by whom a branch may be split
_HEREDITY = 0.2  # a split's rank grows with this power of its player's strength
_FEWEST_PASSES, _MOST_PASSES, _CLAUSES_PER_PASS = 3, 8, 25
_TRIES = 4  # for each clause that a pass may add
_LEAST_GAIN = 6.0  # in chi-square, which one useless clause in 70 reaches
_NEW_PRIOR = 4.0  # the prior variance of a new clause's value, in units of the noise
_CLAUSES_PER_UNIT = 0.6  # beside the single players
_FIRST_NOISE = 0.2  # the share of the odd part that single players are at first thought to miss
_LEAST_NOISE = 1e-10  # of the game's mean square, which keeps an exact fit's equations solvable
_STEP = 8  # the numbers of a factor's row that are updated at once

# For each clause: its value's prior variance, 1 / its pivot, and the worths' part along it.
_TERM = np.dtype([*((name, "f8") for name in ("prior", "scale", "part", "value")), ("slot", "i8")])


class Worths(NamedTuple):
    """Blocks whose lanes hold coalitions and their complements. Each pair's first is the full one.

    Attributes:
        starts: Pair i has the blocks from `starts[i]` to `starts[i + 1]`.
        counts, members: As in `Movers`.
        present: (slots, blocks) the lanes in which each slot is present.
        known: The lanes of each block that the fit may learn from.
        worths: (blocks * LANES,) of games that are 0 at both ends.
    """

    starts: Ints
    counts: Ints
    members: Ints
    present: Ints
    known: Ints
    worths: Floats


class _Scratch(NamedTuple):
    terms: NDArray[Any]
    lanes: Ints  # that reach each branch
    overlaps: NDArray[np.float32]  # of two clauses: on the same lanes, and on complements
    factor: Floats  # above its diagonal
    column: Floats
    targets: Floats  # the weighted worths
    residuals: NDArray[np.float32]  # also weighted
    strengths: Floats
    partners: Ints
    heredity: NDArray[np.float32]
    bits: NDArray[np.uint32]  # which partners are present in each lane
    ranks: NDArray[np.float32]  # of each branch's split by each partner
    best: NDArray[np.float32]  # of each branch's ranks


def fit_clauses(given: Worths, weights: Floats, most: int) -> tuple[Clauses, Floats]:
    """Fit up to `most` clauses to each pair that has enough known lanes.

    Returns the sum of the fits times these weights, as one tree, and each lane's fitted worth.
    """
    n_passes = min(_FEWEST_PASSES + most // _CLAUSES_PER_PASS, _MOST_PASSES)
    size, n_blocks = max(most, int(given.counts.max())), int(np.diff(given.starts).max())
    width, single = size + -size % _STEP, np.float32
    scratch = _Scratch(
        np.zeros(size, _TERM),
        np.full((2 * size + 1, n_blocks), -1),
        np.zeros((size, size, 2), single),
        aligned_zeros(size, width),
        aligned_zeros(width),
        aligned_zeros(n_blocks * LANES),
        np.zeros(n_blocks * LANES, single),
        np.zeros(size),
        np.zeros(_PARTNERS, np.int64),
        np.zeros(_PARTNERS, single),
        np.zeros(n_blocks * LANES, np.uint32),
        np.zeros((2 * size + 1, _PARTNERS), single),
        np.zeros(2 * size + 1, single),
    )
    clauses, fitted = np.zeros(size * len(weights), CLAUSE), aligned_zeros(len(given.worths))
    return clauses[: _fit(given, weights, most, n_passes, scratch, clauses, fitted)], fitted


@compiled
def _fit(
    given: Worths,
    weights: Floats,
    most: int,
    n_passes: int,
    scratch: _Scratch,
    clauses: Clauses,
    all_fitted: Floats,
) -> int:
    terms, n_clauses = scratch.terms, 0
    for pair in range(len(weights)):
        first, end, d = given.starts[pair], given.starts[pair + 1], given.counts[pair]
        known, worths = given.known[first:end], given.worths[first * LANES : end * LANES]
        fitted, n_units = all_fitted[first * LANES : end * LANES], 0
        for lanes in known:
            n_units += count_set_bits(lanes) // 2
        odd, even = _squares(known, worths, fitted)
        if n_units < d or odd + even == 0:
            continue
        total, n_terms = (odd + even) / (2 * n_units), d
        room = max(0, min(most - d, int(_CLAUSES_PER_UNIT * (n_units - d))))
        n_growing = min(n_passes, room // 2)
        for slot in range(d):
            _split(np.int64(0), given.present[slot, first:end], known, slot, scratch.lanes)
            _count_overlaps(slot, known, scratch)
            terms[slot].slot, terms[slot].prior = slot, 4 * total / d
        for turn in range(n_growing + 2):
            # As in generalised cross-validation, a close fit's residuals understate the noise.
            freedom = (
                n_units * (1 - n_terms / (2 * n_units)) ** 2 if turn else n_units / _FIRST_NOISE
            )
            noise = max(odd / freedom, _LEAST_NOISE * total)
            # Single players cannot fit the even part, so the first pass leaves it out.
            by_odd, by_even = 1 / noise, (turn > 0) / max(even / freedom, noise)
            same, crossed = (by_even + by_odd) / 2, (by_even - by_odd) / 2
            _weigh(known, worths, fitted, same, crossed, np.sqrt(noise), scratch)
            for term in range(n_terms):
                _add_column(term, len(known), same, crossed, scratch)
            if 0 < turn <= n_growing and noise > _LEAST_NOISE * total:
                n_branches, goal = 2 * n_terms + 1, d + room * turn // n_growing
                _choose_partners(given.present, first, len(known), d, n_terms, total, scratch)
                _rank_splits(n_branches, known, scratch)
                for _ in range(_TRIES * (goal - n_terms)):
                    branch, slot = _take_best_split(n_branches, scratch)
                    if n_terms == goal or branch == 0:
                        break
                    present = given.present[slot, first:end]
                    if _split(branch, present, known, n_terms, scratch.lanes):
                        terms[n_terms].slot, terms[n_terms].prior = slot, _NEW_PRIOR * noise
                        _count_overlaps(n_terms, known, scratch)
                        _add_column(n_terms, len(known), same, crossed, scratch)
                        clauses[n_clauses + n_terms].branch = 2 * n_clauses + branch
                        n_terms += terms[n_terms].part ** 2 > _LEAST_GAIN
            _solve(n_terms, d, turn > 0, fitted, scratch)
            odd, even = _squares(known, worths, fitted)
        for term in range(n_terms):
            clause = clauses[n_clauses + term]
            clause.value = weights[pair] * terms[term].value
            clause.branch = clause.branch * (term >= d)  # single players hang on branch 0
            clause.player = given.members[pair, terms[term].slot]
        n_clauses += n_terms
    return n_clauses


@inlined
def _squares(known: Ints, worths: Floats, fitted: Floats) -> tuple[float, float]:
    """The sums of squares of the residuals' odd and even parts."""
    odd = even = splat(0.0, HALF)
    for block in range(len(known)):
        at = block * LANES
        own = load(worths, at, HALF) - load(fitted, at, HALF)
        other = load(worths, at + HALF, HALF) - load(fitted, at + HALF, HALF)
        own, other = select(known[block], own, 0.0), select(known[block], other, 0.0)
        odd, even = fma(own - other, own - other, odd), fma(own + other, own + other, even)
    return lane_sum(odd) / 2, lane_sum(even) / 2


@inlined
def _weigh(
    known: Ints,
    worths: Floats,
    fitted: Floats,
    same: float,
    crossed: float,
    spread: float,
    scratch: _Scratch,
) -> None:
    """A lane counts with the weight `same`, and its complement with the weight `crossed`."""
    for at in range(np.uint64(len(worths))):
        lane, other = np.int64(at), np.uint64(np.int64(at) ^ HALF)
        is_known = known[np.uint64(lane >> 6)] >> (lane & 63) & 1
        scratch.targets[at] = target = is_known * (same * worths[at] + crossed * worths[other])
        scratch.residuals[at] = spread * (target - same * fitted[at] - crossed * fitted[other])


@inlined
def _split(branch: Whole, present: Ints, known: Ints, term: int, lanes: Ints) -> bool:
    """Make a term's two branches. One is empty if its player was asked about already."""
    inside = outside = 0
    for block in range(len(present)):
        lanes[2 * term + 1, block] = lanes[branch, block] & present[block]
        lanes[2 * term + 2, block] = lanes[branch, block] & ~present[block]
        inside |= lanes[2 * term + 1, block] & known[block]
        outside |= lanes[2 * term + 2, block] & known[block]
    return (inside != 0) & (outside != 0)


@inlined
def _count_overlaps(term: int, known: Ints, scratch: _Scratch) -> None:
    own = scratch.lanes[2 * term + 1]
    for earlier in range(term + 1):
        other, same, crossed = scratch.lanes[2 * earlier + 1], 0, 0
        for block in range(len(known)):
            lanes = own[block] & known[block]
            swapped = lanes << HALF | np.int64(np.uint64(lanes) >> np.uint64(HALF))
            same += count_set_bits(lanes & other[block])
            crossed += count_set_bits(swapped & other[block])
        scratch.overlaps[term, earlier, 0], scratch.overlaps[term, earlier, 1] = same, crossed


@inlined
def _add_column(term: int, n_blocks: int, same: float, crossed: float, scratch: _Scratch) -> None:
    """Extend the Cholesky factor of the ridge regression. Its error falls by `part` squared."""
    terms, column, factor, total = scratch.terms, scratch.column, scratch.factor, splat(0.0, LANES)
    for block in range(n_blocks):
        lanes = scratch.lanes[2 * term + 1, block]
        total = add_where(lanes, total, load(scratch.targets, block * LANES, LANES))
    overlaps = scratch.overlaps[term]
    for earlier in range(term + 1):
        column[earlier] = same * overlaps[earlier, 0] + crossed * overlaps[earlier, 1]
    pivot, part = column[term], lane_sum(total)
    for earlier in range(term):
        factor[earlier, term] = entry = column[earlier] * terms[earlier].scale
        pivot, part = pivot - entry * entry, part - entry * terms[earlier].part
        for at in range(earlier & -_STEP, term, _STEP):
            above = load(factor, earlier * factor.shape[1] + at, _STEP)
            store(column, at, fma(above, -entry, load(column, at, _STEP)))
    terms[term].scale = 1 / np.sqrt(max(pivot, 0.0) + 1 / terms[term].prior)
    terms[term].part = part * terms[term].scale


@inlined
def _solve(n_terms: int, d: int, adapts: bool, fitted: Floats, scratch: _Scratch) -> None:
    """Find the values and the fitted worths. A prior that adapts becomes the value's mean square.

    The single players then give up the worth of the full coalition, which must be 0.
    """
    terms, rise = scratch.terms, 0.0
    for term in range(n_terms - 1, -1, -1):
        own, part = terms[term], terms[term].part
        for later in range(term + 1, n_terms):
            part -= scratch.factor[term, np.uint64(later)] * terms[np.uint64(later)].value
        own.value = part * own.scale
        own.prior = own.value**2 + own.scale**2 if adapts else own.prior
        rise += own.value * (scratch.lanes[2 * term + 1, 0] & 1)
    for slot in range(d):
        terms[slot].value -= rise / d
    for block in range(len(fitted) // LANES):
        total = splat(0.0, LANES)
        for term in range(n_terms):
            total = add_where(scratch.lanes[2 * term + 1, block], total, terms[term].value)
        store(fitted, block * LANES, total)


@inlined
def _choose_partners(
    present: Ints, first: int, n_blocks: int, d: int, n_terms: int, total: float, scratch: _Scratch
) -> None:
    """A player's strength is the sum of the squared values of the clauses that ask about it."""
    strengths, bits = scratch.strengths, scratch.bits
    for term in range(n_terms):
        own = scratch.terms[term]
        strengths[own.slot] = strengths[own.slot] * (term >= d) + own.value**2 / total
    for partner in range(_PARTNERS):
        slot = _highest(strengths, d)
        scratch.partners[partner] = slot
        scratch.heredity[partner], strengths[slot] = max(strengths[slot], 0.0) ** _HEREDITY, -1.0
    for block in range(n_blocks):
        own_bits = splat(np.uint32(0), LANES)
        for partner in range(_PARTNERS):
            lanes = present[scratch.partners[partner], first + block]
            own_bits = select(lanes, own_bits | 1 << partner, own_bits)
        store(bits, block * LANES, own_bits)


@inlined
def _rank_splits(n_branches: int, known: Ints, scratch: _Scratch) -> None:
    """As in a regression tree: the squared difference that a split makes, over its variance."""
    for branch in range(1, n_branches):
        sums = counts = splat(np.float32(0), _PARTNERS)
        total, count = np.float32(0), 0
        for block in range(len(known)):
            lanes = scratch.lanes[branch, block] & known[block]
            while lanes:
                at = np.uint64(block * LANES + lowest_set_bit(lanes))
                bits, residual = scratch.bits[at], scratch.residuals[at]
                sums, counts = select(bits, sums + residual, sums), select(bits, counts + 1, counts)
                lanes, total, count = lanes & (lanes - 1), total + residual, count + 1
        shares = counts / max(count, 1)
        gaps, heredity = sums - shares * total, load(scratch.heredity, 0, _PARTNERS)
        ranks = heredity * gaps * gaps / (counts - shares * counts + 2)  # 2 damps tiny branches
        store(scratch.ranks, branch * _PARTNERS, ranks)
        scratch.best[branch] = lane_max(ranks)


@inlined
def _take_best_split(n_branches: int, scratch: _Scratch) -> tuple[int, int]:
    """Its branch and slot. The branch is 0 if no split is left."""
    branch = _highest(scratch.best, n_branches)
    partner = _highest(scratch.ranks[branch], np.int64(_PARTNERS))
    scratch.ranks[branch, partner] = 0.0
    scratch.best[branch] = lane_max(load(scratch.ranks, branch * _PARTNERS, _PARTNERS))
    return branch, scratch.partners[partner]


@inlined
def _highest(numbers: NDArray[Any], count: Whole) -> int:
    position, highest = 0, numbers[0]
    for at in range(count):
        if numbers[at] > highest:
            position, highest = at, numbers[at]
    return position
