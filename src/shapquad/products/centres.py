"""Integrates the product games of a named kernel's centres, a block at a time."""

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import lane_max, lane_sum
from shapquad.jit.vectors import Vector, load, splat, store
from shapquad.products.crediting import credit_own, credit_shared, empty_sums
from shapquad.products.factors import common_factor
from shapquad.products.filling import (
    blend_factors,
    gather_centres,
    keep_present_factors,
    list_pair,
    mark_pair,
    measure_distances,
    take_factors,
)
from shapquad.products.integrating import integrate
from shapquad.products.layout import LANES, Blocks, Ladder, Pair, Rows, Scratch

# Steps over one slot at one node between returns to Python: about 50 ms with AVX-512.
STEPS_PER_CALL = 30_000_000
# Measuring a player and taking its exponential costs as much as this many nodes.
_STEPS_PER_FACTOR = 6


@compiled
def add_values(
    blocks: Blocks,
    centres: Rows | None,
    lone_distances: Floats,
    rows: Rows,
    others: Rows,
    absence: int,
    pair_weights: Floats,
    probabilities: Floats,
    ladder: Ladder,
    ranks: Ints,
    pair: Pair,
    scratch: Scratch,
    out: Floats,
    position: int,
) -> tuple[int, bool]:
    """Add each subset's index to `out`, (n_rows, n_outputs, n_subsets), from `position` on.

    Positions count (row, other row, block) in that order. Returns the position at which it stopped,
    and whether that was for want of a higher rung. Where it stops does not change the sums.

    Args:
        centres, lone_distances: For sparse centres, see `gather_centres`. Else None and unused.
        others: The background, or one empty row.
        pair_weights: (n_rows or 1, n_others, n_outputs).
        probabilities: (n_rows, n_players) for `blend_factors`, or empty.
        ranks: (order, n_players): a subset's position in `out` is the sum of ranks[i, member i].
            Order 0 has one subset, whose index is the mean of the product itself.
    """
    order = len(ranks)
    n_blocks, n_others = len(blocks.output_starts) - 1, len(others.starts) - 1
    end = len(out) * n_others * n_blocks
    steps, needs_rung = 0, False
    while position < end and steps < STEPS_PER_CALL and not needs_rung:
        block, other = position % n_blocks, position // n_blocks % n_others
        row = position // (n_blocks * n_others)
        weights = pair_weights[row % len(pair_weights), other]
        n_players, n_shared = list_pair(blocks, rows, row, others, other, absence, pair)
        if centres is not None:
            mark_pair(blocks, pair, n_players, True)
        while block < n_blocks and steps < STEPS_PER_CALL:
            n_slots, tile, offset = n_shared, blocks.tiles, block * len(blocks.rates) * LANES
            if centres is not None:
                n_slots = gather_centres(
                    blocks,
                    centres,
                    lone_distances,
                    block,
                    absence,
                    pair,
                    n_players,
                    n_shared,
                    scratch,
                )
                tile, offset = scratch.tile, 0
                steps += centres.starts[(block + 1) * LANES] - centres.starts[block * LANES]
            common = measure_distances(
                blocks, tile, offset, absence, pair, n_players, centres is not None, scratch
            )
            common += load(blocks.offsets, block * LANES, LANES)
            if len(probabilities):
                keep_present_factors(n_slots, scratch)
            distance, spread = take_factors(n_slots, common, scratch)
            if len(probabilities):
                blend_factors(probabilities, row, pair, scratch)
            rung = lowest_rung(ladder, n_slots - order, spread, lane_max(0.0 - distance))
            if rung < 0:
                needs_rung = True
                break
            scale = common_factor(distance)
            steps += _STEPS_PER_FACTOR * (n_players + 1) + _add_block(
                blocks,
                block,
                scale,
                weights,
                ladder,
                rung,
                n_shared,
                n_slots,
                ranks,
                pair,
                scratch,
                out[row],
            )
            block += 1
            position += 1
        if block == n_blocks:
            empty_sums(n_shared, pair, scratch, out[row])
        if centres is not None:
            mark_pair(blocks, pair, n_players, False)
    return position, needs_rung


@inlined
def lowest_rung(ladder: Ladder, degree: int, spread: float, log_scale: float) -> int:
    """The first rung that is exact or certified, or -1. Small products get no looser rule."""
    excess = log_scale if log_scale > 0.0 else 0.0
    for rung in range(len(ladder.degrees)):
        is_certified = ladder.slopes[rung] * spread + excess <= ladder.allowances[rung]
        if is_certified or degree <= ladder.degrees[rung]:
            return rung
    return -1


@inlined
def _add_block(
    blocks: Blocks,
    block: int,
    scale: Vector,
    weights: Floats,
    ladder: Ladder,
    rung: int,
    n_shared: int,
    n_slots: int,
    ranks: Ints,
    pair: Pair,
    scratch: Scratch,
    out: Floats,
) -> int:
    """Add the index of every subset of slots to `out`, (n_outputs, n_subsets). Returns the steps.

    One pass gives all subsets that share their heads, and end in any later slot.
    """
    order, steps = len(ranks), 0
    for member in range(order - 1):
        scratch.heads[member] = member
    has_heads = n_slots >= order
    while has_heads:
        first = _hold_heads(order, n_slots, scratch)
        total = integrate(ladder, rung, first, n_slots, scratch)
        steps += n_slots * (ladder.starts[rung + 1] - ladder.starts[rung])
        for entry in range(blocks.output_starts[block], blocks.output_starts[block + 1]):
            output = blocks.outputs[entry]
            weight = load(blocks.coefficients, entry * LANES, LANES) * weights[output] * scale
            if order == 0:
                out[output, 0] += lane_sum(weight * total)
            else:
                credit_shared(weight, first, n_shared, ranks, pair, scratch, out, output)
                own = first if first > n_shared else n_shared
                credit_own(weight, own, n_slots, ranks, pair, scratch, out[output])
            steps += n_slots
        has_heads = _next_heads(order, n_slots, scratch)
    return steps


@inlined
def _hold_heads(order: int, n_slots: int, scratch: Scratch) -> int:
    """Differentiate by each head: its factor becomes the constant o - z. Returns the next slot."""
    first = 0 if order else n_slots
    for member in range(order - 1):
        at = scratch.heads[member] * LANES
        store(scratch.saved, member * LANES, load(scratch.absent, at, LANES))
        store(scratch.absent, at, load(scratch.change, at, LANES))
        store(scratch.change, at, splat(0.0, LANES))
        first = scratch.heads[member] + 1
    return first


@inlined
def _next_heads(order: int, n_slots: int, scratch: Scratch) -> bool:
    """Undo `_hold_heads`, and step to the next heads in lexical order if there are any."""
    moving = -1
    for member in range(order - 1):
        at = scratch.heads[member] * LANES
        store(scratch.change, at, load(scratch.absent, at, LANES))
        store(scratch.absent, at, load(scratch.saved, member * LANES, LANES))
        if scratch.heads[member] < n_slots - order + member:
            moving = member
    if moving >= 0:
        start = scratch.heads[moving] + 1
        for member in range(moving, order - 1):
            scratch.heads[member] = start + member - moving
    return moving >= 0
