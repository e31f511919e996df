"""Which coalitions Owen's estimator evaluates, and what each counts for.

A player's value is the sum over coalitions S of a(S) v(S), where a(S) is the index's weight
W(s - 1) for a player in S and -W(s) for one outside. A draw picks a quadrature node t and lets each
player join with probability t, which is to pick a size and then any coalition of that size.
Weighting it by a(S) over its chance under all the nodes together makes it count for every player,
without bias.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.indices import Index
from shapquad.quadrature import exact_node_count

FEWEST_DRAWS = 32  # from which a standard error means something
# Listing a size takes away all its variance, which is worth up to twice its share of the draws.
_LISTING_ALLOWANCE = 2


@dataclass(frozen=True, eq=False)
class Design:
    """Units, each a coalition and a background row: first those listed, then those drawn.

    Attributes:
        present: (units, players).
        donors: Each unit's background row.
        is_paired: Whether a unit stands for half the difference between its coalition and the
            complement. A symmetric index gives the other half no weight.
        n_listed: How many units belong to sizes that are listed in full.
        inside, outside: What a unit's worth is multiplied by, for a present and an absent player.
        drawn_inside, drawn_outside: The sums of a(S) over each size that is drawn from, else 0.
    """

    present: Bools
    donors: Ints
    is_paired: bool
    n_listed: int
    inside: Floats
    outside: Floats
    drawn_inside: Floats
    drawn_outside: Floats

    @property
    def coefficients(self) -> Floats:
        """(units, players), whose product with the units' worths estimates the values."""
        return np.where(self.present, self.inside[:, None], self.outside[:, None])


def plan(index: Index, d: int, weights: Floats, n_calls: int, seed: int | None) -> Design:
    """At most `n_calls` evaluations of coalitions of 1 to d - 1 players, over weighted donors."""
    rng = np.random.default_rng(seed)
    inside, outside, chances, is_paired = _sizes(index, d)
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
    sizes, is_drawn = units.sum(axis=1), chances > 0
    return Design(
        units,
        np.concatenate(donors),
        is_paired,
        n_listed,
        inside[sizes] * share,
        outside[sizes] * share,
        inside * is_drawn,
        outside * is_drawn,
    )


def _sizes(index: Index, d: int) -> tuple[Floats, Floats, Floats, bool]:
    """For sizes 0 to d: C(d, s) W(s - 1), -C(d, s) W(s), the chance of a draw, and if it is paired.

    The ends get nothing, as they are always evaluated. Pairs count under their smaller size.
    """
    from scipy.special import gammaln

    others = np.arange(d)
    log_counts = gammaln(d) - gammaln(others + 1) - gammaln(d - others)
    mass, chances = np.zeros(d), np.zeros(d + 1)
    for t, weight in zip(*index.rule(exact_node_count(d)), strict=True):
        binomial = np.exp(log_counts + others * math.log(t) + others[::-1] * math.log1p(-t))
        mass += weight * binomial  # C(d - 1, s) W(s): the rule is exact, so there is no bias
        # Draws go to a node in proportion to its weight times the spread of what they measure.
        chances += weight / math.sqrt(t * (1 - t)) * np.convolve(binomial, [1 - t, t])
    table = np.zeros((3, d + 1))
    inner = others[1:]
    table[:, 1:d] = mass[:-1] * d / inner, -mass[1:] * d / (d - inner), chances[1:d]
    is_paired = bool(np.allclose(mass, mass[::-1], rtol=1e-9, atol=1e-15))
    if is_paired:
        table *= 1 + np.sign(d - 2 * np.arange(d + 1))
    return table[0], table[1], table[2], is_paired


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
            FEWEST_DRAWS, (1 - share) * room / _LISTING_ALLOWANCE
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
