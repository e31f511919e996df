"""The general loop for built-in kernels: any order, with groups, a background or sparse centres.

For each pair of rows and block of centres, `distances` works out the factors and `integrals` the
integral of all factors but one. That integral, times o - z, is the player's value.

For an interaction, all players of the subset but its last are *fixed*: the product is
differentiated by them, which turns their factors into the constants o - z. One pass then gives
every subset that consists of the fixed players and one later player.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import uintp  # as an index, it spares Numba the test for a negative one

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import lane_max, lane_sum
from shapquad.jit.vectors import Vector, fma, splat
from shapquad.products.blocks import (
    LANES,
    CentreBlocks,
    CsrRows,
    get,
    lane_sums_fit,
    put,
    zero_vectors,
)
from shapquad.products.distances import (
    CsrPairs,
    FactorScratch,
    PairColumns,
    allocate_factors,
    blend_factors,
    gather_centres,
    keep_present_factors,
    list_pair,
    mark_pair,
    measure_distances,
    take_factors,
)
from shapquad.products.factors import common_factor
from shapquad.products.integrals import IntegralScratch, allocate_integrals, integrate
from shapquad.products.node_counts import RuleSequence, smallest_rule
from shapquad.products.spec import ValueSpec

# Measuring a player's distances and taking their exponential costs as much as this many nodes.
_OPERATIONS_PER_FACTOR = 6


class CentreScratch(NamedTuple):
    """One thread's working memory.

    Attributes:
        subset: The positions of the fixed factors, and then that of the subset's last factor.
        saved: The z of each fixed factor, to be restored afterwards.
        sums: (n_outputs, n_shared) vectors, the shared factors' values until a pair is done. Empty
            if values go straight to the result.
        lane_values: One vector, stored so that its lanes can be read one by one.
    """

    pair: PairColumns
    factors: FactorScratch
    products: IntegralScratch
    subset: Ints
    saved: Floats
    sums: Floats
    lane_values: Floats


def add_centre_values(
    blocks: CentreBlocks, centres: CsrRows | None, pairs: CsrPairs, spec: ValueSpec, out: Floats
) -> None:
    """Add each subset's index to `out`, (n_rows, n_outputs, n_subsets)."""
    n_rows, n_outputs, _ = out.shape
    pair, factors = allocate_factors(len(blocks.rates), pairs, centres)
    # Summing the lanes last is faster, but rounds differently. So that a row's values do not depend
    # on the other rows, only the model decides whether we do.
    keeps_sums = spec.order == 1 and lane_sums_fit(n_outputs * spec.players.count)
    n_sums = n_outputs * min(len(pair.columns), spec.players.count) if keeps_sums else 0
    products = allocate_integrals(len(factors.absent) // LANES)
    subset = np.zeros(spec.order + 1, np.int64)
    scratch = CentreScratch(pair, factors, products, subset, *zero_vectors(spec.order, n_sums, 1))
    end = n_rows * (len(pairs.others.starts) - 1) * (len(blocks.output_starts) - 1)
    spec.rules.run(partial(_add_values, blocks, centres, pairs, spec.ranks, scratch, out), end)


@compiled
def _add_values(
    blocks: CentreBlocks,
    centres: CsrRows | None,
    pairs: CsrPairs,
    ranks: Ints,
    scratch: CentreScratch,
    out: Floats,
    rules: RuleSequence,
    position: int,
    most_operations: int,
) -> tuple[int, bool]:
    """The loop for `RuleChooser.run`. Where it stops does not change the sums.

    Positions count (row, other row, block) in that order. `ranks` is (order, n_players): a subset's
    position in `out` is the sum of ranks[i, its i-th player].
    """
    pair, factors, absence, order = scratch.pair, scratch.factors, pairs.absence, len(ranks)
    n_blocks, n_others = len(blocks.output_starts) - 1, len(pairs.others.starts) - 1
    end = len(out) * n_others * n_blocks
    operations, needs_more = 0, False
    while position < end and operations < most_operations and not needs_more:
        block, other = position % n_blocks, position // n_blocks % n_others
        row = position // (n_blocks * n_others)
        n_players, n_shared = list_pair(blocks, pairs, row, other, pair)
        if centres is not None:
            mark_pair(blocks, pair, n_players, True)
        while block < n_blocks and operations < most_operations:
            n_factors, tile, offset = n_shared, blocks.tiles, block * len(blocks.rates) * LANES
            if centres is not None:
                n_factors = gather_centres(
                    blocks, centres, block, absence, pair, n_players, n_shared, factors
                )
                tile, offset = factors.tile, 0
                operations += centres.starts[(block + 1) * LANES] - centres.starts[block * LANES]
            common = measure_distances(
                blocks, tile, offset, absence, pair, n_players, centres is not None, factors
            )
            common += get(blocks.offsets, block)
            if len(pairs.probabilities):
                keep_present_factors(n_factors, factors)
            distance, spread = take_factors(n_factors, common, factors)
            if len(pairs.probabilities):
                blend_factors(pairs.probabilities, row, n_shared, pair, factors)
            rule = smallest_rule(rules, n_factors - order, spread, lane_max(0.0 - distance))
            if rule < 0:
                needs_more = True
                break
            scale, counts = common_factor(distance) * pairs.weights[other], (n_shared, n_factors)
            operations += _OPERATIONS_PER_FACTOR * (n_players + 1) + _add_block(
                blocks, block, scale, rules, rule, counts, ranks, scratch, out[row]
            )
            block += 1
            position += 1
        if block == n_blocks:
            _flush_sums(n_shared, scratch, out[row])
        if centres is not None:
            mark_pair(blocks, pair, n_players, False)
    return position, needs_more


@inlined
def _add_block(
    blocks: CentreBlocks,
    block: int,
    scale: Vector,
    rules: RuleSequence,
    rule: int,
    counts: tuple[int, int],
    ranks: Ints,
    scratch: CentreScratch,
    out: Floats,
) -> int:
    """Add every subset's index to `out`, (n_outputs, n_subsets). Returns the operations taken."""
    (n_shared, n_factors), order, operations = counts, len(ranks), 0
    for i in range(order - 1):
        scratch.subset[i] = i
    has_more = n_factors >= order
    while has_more:
        first = _fix_factors(order, n_factors, scratch)
        total = integrate(rules, rule, first, n_factors, scratch.factors, scratch.products)
        operations += n_factors * (rules.starts[rule + 1] - rules.starts[rule])
        for entry in range(blocks.output_starts[block], blocks.output_starts[block + 1]):
            output = blocks.outputs[entry]
            weight = get(blocks.coefficients, entry) * scale
            if order == 0:
                out[output, 0] += lane_sum(weight * total)
            else:
                _add_shared(weight, first, n_shared, ranks, scratch, out, output)
                own = first if first > n_shared else n_shared
                _add_by_lane(weight, own, n_factors, ranks, scratch, out[output])
            operations += n_factors
        has_more = _advance_fixed(order, n_factors, scratch)
    return operations


@inlined
def _fix_factors(order: int, n_factors: int, scratch: CentreScratch) -> int:
    """Make each fixed factor the constant o - z. Returns the position after the last of them."""
    factors, first = scratch.factors, 0 if order else n_factors
    for i in range(order - 1):
        fixed = scratch.subset[i]
        put(scratch.saved, i, get(factors.absent, fixed))
        put(factors.absent, fixed, get(factors.change, fixed))
        put(factors.change, fixed, splat(0.0, LANES))
        first = fixed + 1
    return first


@inlined
def _advance_fixed(order: int, n_factors: int, scratch: CentreScratch) -> bool:
    """Undo `_fix_factors`, and choose the next fixed factors in lexical order if any are left."""
    factors, moving = scratch.factors, -1
    for i in range(order - 1):
        fixed = scratch.subset[i]
        put(factors.change, fixed, get(factors.absent, fixed))
        put(factors.absent, fixed, get(scratch.saved, i))
        if fixed < n_factors - order + i:
            moving = i
    if moving >= 0:
        start = scratch.subset[moving] + 1
        for i in range(moving, order - 1):
            scratch.subset[i] = start + i - moving
    return moving >= 0


@inlined
def _add_shared(
    weight: Vector,
    first: int,
    end: int,
    ranks: Ints,
    scratch: CentreScratch,
    out: Floats,
    output: int,
) -> None:
    """Add the values of shared factors, whose players are ascending and the same in all lanes."""
    if len(scratch.sums):
        for factor in range(end):
            at = output * end + factor
            put(scratch.sums, at, fma(weight, _value(factor, scratch), get(scratch.sums, at)))
        return
    players, last, fixed_rank = scratch.pair.factor_players, len(ranks) - 1, 0
    for i in range(last):
        fixed_rank += ranks[i, players[scratch.subset[i] * LANES]]
    for factor in range(first, end):
        rank = fixed_rank + ranks[last, uintp(players[uintp(factor * LANES)])]
        out[output, uintp(rank)] += lane_sum(weight * _value(factor, scratch))


@inlined
def _flush_sums(n_shared: int, scratch: CentreScratch, out: Floats) -> None:
    """Move `scratch.sums` to `out`, (n_outputs, n_players)."""
    players = scratch.pair.factor_players
    for output in range(len(out) if len(scratch.sums) else 0):
        for factor in range(n_shared):
            at = output * n_shared + factor
            out[output, players[factor * LANES]] += lane_sum(get(scratch.sums, at))
            put(scratch.sums, at, splat(0.0, LANES))


@inlined
def _add_by_lane(
    weight: Vector, first: int, end: int, ranks: Ints, scratch: CentreScratch, out: Floats
) -> None:
    """Add the values of factors that belong to a different player in each lane."""
    order, pair, values = len(ranks), scratch.pair, scratch.lane_values
    for factor in range(first, end):
        put(values, 0, weight * _value(factor, scratch))
        scratch.subset[order - 1] = factor
        for lane in range(LANES):
            if order == 1:  # past its last factor, a lane adds 0 to some earlier player
                out[uintp(pair.factor_players[uintp(factor * LANES + lane)])] += values[lane]
            elif factor < pair.lane_counts[lane]:
                out[_rank(lane, ranks, pair.factor_players, scratch.subset)] += values[lane]


@inlined
def _value(factor: int, scratch: CentreScratch) -> Vector:
    return get(scratch.factors.change, factor) * get(scratch.products.integrals, factor)


@inlined
def _rank(lane: int, ranks: Ints, players: Ints, subset: Ints) -> int:
    """The position in the result of this lane's subset, whose players come in any order."""
    rank = 0
    for i in range(len(ranks)):
        player, n_lower = players[subset[i] * LANES + lane], 0
        for j in range(len(ranks)):
            n_lower += players[subset[j] * LANES + lane] < player
        rank += ranks[n_lower, player]
    return rank
