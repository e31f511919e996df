"""Values without a background for dense centres with many columns, each a player.

Most of their distances y are tiny. For those, the logarithm of b(t) = 1 - t + t e^-y is a short
power series, the sum of a_k(t) y^k, to within rounding. So the product over them needs only the
sums of each power of y, and a player's value, the integral of the product times d log b / dt, is
one polynomial in its y. Neither takes an exponential, nor any work for each node. The few *far*
players are multiplied in, and divided out, node by node.
"""

from functools import lru_cache
from math import factorial

import numpy as np
from numpy import uintp  # as an index, it spares Numba the test for a negative one
from numpy.polynomial import Polynomial

from shapquad.arrays import Floats, Ints
from shapquad.backends.compiling import compiled, inlined
from shapquad.backends.products.centres import STEPS_PER_CALL, lowest_rung
from shapquad.backends.products.factors import add_distance, common_factor
from shapquad.backends.products.layout import LANES, Blocks, Ladder, get, put
from shapquad.backends.vector_maths import decay, lane_max, lane_sum
from shapquad.backends.vectors import Vector, fma, load, select, splat

# The series' radius is at least pi, so what is left out is below (NEAR / pi)^POWERS = 1e-17 of y.
NEAR, POWERS = 1 / 16, 10
# Where the vectors of `scratch` start. Then come y, and each far player's e^-y, 1 - e^-y and value.
_SUMS, _COEFFICIENTS, FIRST_COLUMN = 0, POWERS, 2 * POWERS


@lru_cache(maxsize=16)
def series_at(packed_nodes: bytes) -> Floats:
    """(nodes, 2, POWERS): a_k(t) and its derivative, for k from 1.

    a_k is (-1)^k / k! times the k-th cumulant of a coin that comes up with probability t.
    """
    nodes = np.frombuffer(packed_nodes)
    cumulant, series = Polynomial([0, 1]), np.empty((len(nodes), 2, POWERS))
    for power in range(POWERS):
        term = cumulant * ((-1) ** (power + 1) / factorial(power + 1))
        series[:, 0, power], series[:, 1, power] = term(nodes), term.deriv()(nodes)
        cumulant = Polynomial([0, 1, -1]) * cumulant.deriv()
    return series


@compiled
def add_series_values(
    blocks: Blocks,
    rows: Floats,
    pair_weights: Floats,
    ladder: Ladder,
    series: Floats,
    far: Ints,
    scratch: Floats,
    sums: Floats,
    out: Floats,
    position: int,
) -> tuple[int, bool]:
    """As `add_values` does, with positions that count (row, block).

    Args:
        far: (n_columns + 1,) scratch for the columns that are far in some lane.
        scratch: FIRST_COLUMN + 4 * n_columns vectors.
        sums: (n_outputs * n_columns) vectors, zero between rows.
    """
    n_blocks, n_columns = len(blocks.output_starts) - 1, len(blocks.rates)
    first_far, steps = FIRST_COLUMN + n_columns, 0
    while position < len(out) * n_blocks and steps < STEPS_PER_CALL:
        row, block = position // n_blocks, position % n_blocks
        n_far = _sum_powers(blocks, block, rows[row], far, scratch)
        spread = get(scratch, _SUMS)  # 1 - e^-y is at most y
        for place in range(n_far):
            y = _distance(blocks, block, rows[row], far[place])
            present, loss = decay(select(y > NEAR, y, 0.0))
            put(scratch, first_far + 3 * place, present)
            put(scratch, first_far + 3 * place + 1, loss)
            put(scratch, first_far + 3 * place + 2, splat(0.0, LANES))
            spread += loss
        offsets = load(blocks.offsets, block * LANES, LANES)
        rung = lowest_rung(ladder, n_columns - 1, lane_max(spread), lane_max(0.0 - offsets))
        if rung < 0:
            return position, True

        for power in range(POWERS):
            put(scratch, _COEFFICIENTS + power, splat(0.0, LANES))
        for node in range(ladder.starts[rung], ladder.starts[rung + 1]):
            t, distance = ladder.nodes[node], offsets
            for power in range(POWERS):
                distance = fma(get(scratch, _SUMS + power), -series[node, 0, power], distance)
            product = common_factor(distance) * ladder.weights[node]
            for at in range(first_far, first_far + 3 * n_far, 3):
                product *= fma(get(scratch, at), t, 1.0 - t)
            for at in range(first_far, first_far + 3 * n_far, 3):
                others = product / fma(get(scratch, at), t, 1.0 - t)
                put(scratch, at + 2, get(scratch, at + 2) - others * get(scratch, at + 1))
            for at in range(_COEFFICIENTS, _COEFFICIENTS + POWERS):
                slope = series[node, 1, uintp(at - _COEFFICIENTS)]
                put(scratch, at, fma(product, slope, get(scratch, at)))

        _turn_into_values(n_columns, scratch)
        for place in range(n_far):
            at = FIRST_COLUMN + far[place]
            put(scratch, at, get(scratch, at) + get(scratch, first_far + 3 * place + 2))
        for entry in range(blocks.output_starts[block], blocks.output_starts[block + 1]):
            output = blocks.outputs[entry]
            weight = get(blocks.coefficients, entry)
            weight *= pair_weights[row % len(pair_weights), 0, output]
            for column in range(n_columns):
                at = output * n_columns + column
                put(sums, at, fma(weight, get(scratch, FIRST_COLUMN + column), get(sums, at)))
            steps += n_columns
        steps += 4 * n_columns + n_far * (ladder.starts[rung + 1] - ladder.starts[rung])
        position += 1
        for output in range(out.shape[1] if block + 1 == n_blocks else 0):
            for column in range(n_columns):
                out[row, output, column] += lane_sum(get(sums, output * n_columns + column))
                put(sums, output * n_columns + column, splat(0.0, LANES))
    return position, False


@compiled
def share_of_far_columns(blocks: Blocks, row: Floats) -> float:
    """How often a column is far from `row` for some centre of a block."""
    n_blocks, n_far = len(blocks.output_starts) - 1, 0
    for block in range(n_blocks):
        for column in range(len(row)):
            n_far += (_distance(blocks, block, row, column) > NEAR) != 0
    return n_far / (n_blocks * len(row))


@inlined
def _distance(blocks: Blocks, block: int, row: Floats, column: int) -> Vector:
    centre = get(blocks.tiles, block * len(row) + column)
    rate, x = blocks.rates[uintp(column)], row[uintp(column)]
    return add_distance(splat(0.0, LANES), blocks.kernel, rate, x, centre)


@inlined
def _sum_powers(blocks: Blocks, block: int, row: Floats, far: Ints, scratch: Floats) -> int:
    """Store each near y, with 0 for the far ones, and the sums of its powers. Lists far columns."""
    s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = s9 = s10 = splat(0.0, LANES)
    n_far = 0
    for column in range(len(row)):
        y = _distance(blocks, block, row, column)
        is_far = y > NEAR
        far[uintp(n_far)] = column
        n_far += is_far != 0
        y = select(is_far, 0.0, y)
        put(scratch, FIRST_COLUMN + column, y)
        y2 = y * y
        y3, y4 = y2 * y, y2 * y2
        y5 = y3 * y2
        s1, s2, s3, s4, s5 = s1 + y, s2 + y2, s3 + y3, s4 + y4, s5 + y5
        s6, s7, s8 = fma(y3, y3, s6), fma(y4, y3, s7), fma(y4, y4, s8)
        s9, s10 = fma(y5, y4, s9), fma(y5, y5, s10)
    totals = s1, s2, s3, s4, s5, s6, s7, s8, s9, s10
    for power in range(POWERS):
        put(scratch, _SUMS + power, totals[power])
    return n_far


@inlined
def _turn_into_values(n_columns: int, scratch: Floats) -> None:
    """Replace each y by the polynomial in it, which has no constant term."""
    for at in range(FIRST_COLUMN, FIRST_COLUMN + n_columns):
        y, value = get(scratch, at), get(scratch, _COEFFICIENTS + POWERS - 1)
        for power in range(POWERS - 2, -1, -1):
            value = fma(value, y, get(scratch, _COEFFICIENTS + power))
        put(scratch, at, value * y)
