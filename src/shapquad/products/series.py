"""A faster loop for dense centres without a background, where each column is a player.

Most distances y are small, and none may be negative. For the small, *near* ones, the logarithm of
b(t) = 1 - t + t e^-y is a polynomial, the sum of a_k(t) y^k, to within rounding. So the product
over them needs only the sums of each power of y, and a player's value, the integral of the product
times d log b / dt, is one polynomial in its y. Neither takes an exponential, nor any work for each
node. The few *far* players are multiplied in, and divided out, node by node.
"""

from functools import lru_cache
from math import factorial
from typing import NamedTuple

import numpy as np
from numpy import uintp  # as an index, it spares Numba the test for a negative one
from numpy.polynomial import Chebyshev, Polynomial

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import decay, lane_max, lane_sum
from shapquad.jit.vectors import Vector, fma, select, splat
from shapquad.products.blocks import LANES, CentreBlocks, get, lane_sums_fit, put, zero_vectors
from shapquad.products.factors import LOG_LINEAR, add_distance
from shapquad.products.node_counts import RuleChooser, RuleSequence, smallest_rule
from shapquad.quadrature import exact_node_count

# Up to y = NEAR, the polynomials miss log b and its derivative by less than 2^-53 y, for any t.
NEAR, POWERS = 0.3, 10
# Taylor's series of log b has a radius of at least pi, and (NEAR / pi)^20 = 4e-21.
_TAYLOR_TERMS = 20
# The series halves the time if few columns are far from a typical centre, breaks even at a quarter,
# and doubles it if all are. With few columns, its work for each node outweighs what it saves.
_MOST_FAR, _FEWEST_COLUMNS = 0.2, 16


class SeriesScratch(NamedTuple):
    """One thread's working memory. The float arrays are flat, with `LANES` numbers to an entry.

    Attributes:
        far_columns: The columns that are far in some lane.
        far_present, far_losses: Their e^-y and 1 - e^-y, with y = 0 in the near lanes.
        near: Each column's y, or 0 in the far lanes.
        products: For each node, its weight times the product of all b(t).
        sums: (n_columns, n_outputs) the values, lane by lane, until a row is done.
    """

    far_columns: Ints
    far_present: Floats
    far_losses: Floats
    near: Floats
    products: Floats
    sums: Floats


def suits_series(blocks: CentreBlocks, n_players: int, n_centres: int, n_outputs: int) -> bool:
    """Whether the series holds for this term, and is faster than the general loop."""
    n_columns = len(blocks.rates)
    is_valid = len(blocks.tiles) and n_players == n_columns and blocks.kernel != LOG_LINEAR
    if not (is_valid and n_columns >= _FEWEST_COLUMNS and lane_sums_fit(n_columns * n_outputs)):
        return False
    block, lane = divmod(n_centres // 2, LANES)  # the middle centre stands in for a row
    typical = blocks.tiles.reshape(-1, n_columns, LANES)[block, :, lane].copy()
    return _share_of_far_columns(blocks, typical) < _MOST_FAR


def add_series_values(
    blocks: CentreBlocks, rows: Floats, chooser: RuleChooser, out: Floats
) -> None:
    """Add each player's value to `out`, (n_rows, n_outputs, n_columns)."""
    rows, (n_rows, k, d) = np.require(rows, requirements=["C", "W"]), out.shape
    vectors = zero_vectors(d, d, d, exact_node_count(d), k * d)
    scratch = SeriesScratch(np.empty(d, np.int64), *vectors)

    def loop(rules: RuleSequence, position: int, most: int) -> tuple[int, bool]:
        series = series_at(rules.nodes.tobytes())
        return _add_values(blocks, rows, series, scratch, out, rules, position, most)

    chooser.run(loop, n_rows * (len(blocks.output_starts) - 1))


@lru_cache(maxsize=16)
def log_factor_series(n_terms: int) -> tuple[Chebyshev, ...]:
    """The coefficients of y, y^2, ... in log(1 - t + t e^y), as polynomials in t.

    That of y^k is the k-th cumulant of a Bernoulli variable with mean t, over k!. In powers of
    t, the twelfth would lose seven digits to cancellation.
    """
    t = Chebyshev.identity(domain=[0, 1])
    cumulant, terms = t, []
    for k in range(1, n_terms + 1):
        terms.append(cumulant / float(factorial(k)))
        cumulant = t * (1 - t) * cumulant.deriv()
    return tuple(terms)


@lru_cache(maxsize=16)
def series_at(packed_nodes: bytes) -> Floats:
    """(nodes, 2, POWERS): a_k(t) and its derivative, for k from 1.

    The higher powers of Taylor's series are folded into the lower ones, as their remainders by a
    Chebyshev polynomial: that interpolates at its roots, and reaches about four times as far.
    """
    nodes = np.frombuffer(packed_nodes)
    chebyshev = Chebyshev.basis(POWERS, domain=[0, NEAR]).convert(kind=Polynomial)
    series = np.zeros((len(nodes), 2, POWERS))
    for k, unsigned in enumerate(log_factor_series(_TAYLOR_TERMS), 1):
        term = (-1) ** k * unsigned
        folded = (Polynomial.basis(k - 1) % chebyshev).coef.astype(np.float64)
        series[:, 0, : len(folded)] += np.outer(term(nodes), folded)
        series[:, 1, : len(folded)] += np.outer(term.deriv()(nodes), folded)
    return series


@compiled
def _add_values(
    blocks: CentreBlocks,
    rows: Floats,
    series: Floats,
    scratch: SeriesScratch,
    out: Floats,
    rules: RuleSequence,
    position: int,
    most_operations: int,
) -> tuple[int, bool]:
    """The loop for `RuleChooser.run`, with positions that count (row, block)."""
    n_rows, n_outputs, n_columns = out.shape
    n_blocks, operations = len(blocks.output_starts) - 1, 0
    while position < n_rows * n_blocks and operations < most_operations:
        row, block = position // n_blocks, position % n_blocks
        power_sums, n_far = _sum_powers(blocks, block, rows[row], scratch)
        # The spread sums 1 - e^-y, which is at most y - y^2 / 2 + y^3 / 6.
        spread = power_sums[0] - power_sums[1] * 0.5 + power_sums[2] * (1 / 6)
        spread += _take_far_factors(blocks, block, rows[row], n_far, scratch)
        rule = smallest_rule(rules, n_columns - 1, lane_max(spread), 0.0)
        if rule < 0:
            return position, True
        start, end = rules.starts[rule], rules.starts[rule + 1]
        nodes = rules.nodes[start:end]
        _multiply(power_sums, n_far, nodes, rules.weights[start:end], series[start:end], scratch)

        first, last = blocks.output_starts[block], blocks.output_starts[block + 1]
        outputs = blocks.outputs[first:last]
        coefficients = blocks.coefficients[first * LANES : last * LANES]
        _add_far(n_far, nodes, outputs, coefficients, n_outputs, scratch)
        _add_near(n_columns, series[start:end], outputs, coefficients, n_outputs, scratch)
        operations += n_columns * (4 + len(outputs)) + (n_far + 4) * len(nodes)
        position += 1
        if block + 1 == n_blocks:
            _flush_sums(scratch.sums, out[row])
    return position, False


@compiled
def _share_of_far_columns(blocks: CentreBlocks, row: Floats) -> float:
    """How often a column is far from `row` for some centre of a block."""
    n_blocks, n_far = len(blocks.output_starts) - 1, 0
    for block in range(n_blocks):
        for column in range(len(row)):
            n_far += (_distance(blocks, block, row, column) > NEAR) != 0
    return n_far / (n_blocks * len(row))


@inlined
def _distance(blocks: CentreBlocks, block: int, row: Floats, column: int) -> Vector:
    centre = get(blocks.tiles, block * len(row) + column)
    rate, x = blocks.rates[uintp(column)], row[uintp(column)]
    return add_distance(splat(0.0, LANES), blocks.kernel, rate, x, centre)


@inlined
def _sum_powers(
    blocks: CentreBlocks, block: int, row: Floats, scratch: SeriesScratch
) -> tuple[tuple[Vector, ...], int]:
    """Fill `near` and `far_columns`. Returns the sum of each power of y, and how many are far."""
    s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = s9 = s10 = splat(0.0, LANES)
    n_far = 0
    for column in range(len(row)):
        y = _distance(blocks, block, row, column)
        is_far = y > NEAR
        if is_far:
            scratch.far_columns[n_far] = column
            n_far += 1
            y = select(is_far, 0.0, y)
        put(scratch.near, column, y)
        y2 = y * y
        y3, y4 = y2 * y, y2 * y2
        y5 = y3 * y2
        s1, s2, s3, s4, s5 = s1 + y, s2 + y2, s3 + y3, s4 + y4, s5 + y5
        s6, s7, s8 = fma(y3, y3, s6), fma(y4, y3, s7), fma(y4, y4, s8)
        s9, s10 = fma(y5, y4, s9), fma(y5, y5, s10)
    return (s1, s2, s3, s4, s5, s6, s7, s8, s9, s10), n_far


@inlined
def _take_far_factors(
    blocks: CentreBlocks, block: int, row: Floats, n_far: int, scratch: SeriesScratch
) -> Vector:
    """Fill `far_present` and `far_losses`. Returns the sum of the losses."""
    total = splat(0.0, LANES)
    for far in range(n_far):
        y = _distance(blocks, block, row, scratch.far_columns[far])
        present, loss = decay(select(y > NEAR, y, 0.0))
        put(scratch.far_present, far, present)
        put(scratch.far_losses, far, loss)
        total += loss
    return total


@inlined
def _multiply(
    power_sums: tuple[Vector, ...],
    n_far: int,
    nodes: Floats,
    weights: Floats,
    series: Floats,
    scratch: SeriesScratch,
) -> None:
    """Fill `products`. Each step has a loop of its own, so that the nodes' chains overlap."""
    for node in range(len(nodes)):
        distance = splat(0.0, LANES)
        for power in range(POWERS - 1, -1, -1):
            distance = fma(power_sums[power], -series[node, 0, power], distance)
        put(scratch.products, node, distance)
    for node in range(len(nodes)):
        put(scratch.products, node, decay(get(scratch.products, node))[0] * weights[node])
    for far in range(n_far):
        present = get(scratch.far_present, far)
        for node in range(len(nodes)):
            factor = fma(present, nodes[node], 1.0 - nodes[node])
            put(scratch.products, node, get(scratch.products, node) * factor)


@inlined
def _add_far(
    n_far: int,
    nodes: Floats,
    outputs: Ints,
    coefficients: Floats,
    n_outputs: int,
    scratch: SeriesScratch,
) -> None:
    """A far player's value is (e^-y - 1) times the integral of the product over its own b(t)."""
    for far in range(n_far):
        present, integral = get(scratch.far_present, far), splat(0.0, LANES)
        for node in range(len(nodes)):
            integral -= get(scratch.products, node) / fma(present, nodes[node], 1.0 - nodes[node])
        value = integral * get(scratch.far_losses, far)
        _add_to_sums(value, scratch.far_columns[far] * n_outputs, outputs, coefficients, scratch)


@inlined
def _add_near(
    n_columns: int,
    series: Floats,
    outputs: Ints,
    coefficients: Floats,
    n_outputs: int,
    scratch: SeriesScratch,
) -> None:
    """A near player's value is the sum of c_k y^k, where c_k integrates the product times a_k'."""
    c1 = c2 = c3 = c4 = c5 = c6 = c7 = c8 = c9 = c10 = splat(0.0, LANES)
    for node in range(len(series)):
        p, a = get(scratch.products, node), series[node, 1]
        c1, c2, c3, c4 = fma(p, a[0], c1), fma(p, a[1], c2), fma(p, a[2], c3), fma(p, a[3], c4)
        c5, c6, c7, c8 = fma(p, a[4], c5), fma(p, a[5], c6), fma(p, a[6], c7), fma(p, a[7], c8)
        c9, c10 = fma(p, a[8], c9), fma(p, a[9], c10)
    for column in range(n_columns):
        y = get(scratch.near, column)
        high = fma(fma(fma(fma(c10, y, c9), y, c8), y, c7), y, c6)
        value = fma(fma(fma(fma(fma(high, y, c5), y, c4), y, c3), y, c2), y, c1) * y
        _add_to_sums(value, column * n_outputs, outputs, coefficients, scratch)


@inlined
def _add_to_sums(
    value: Vector, start: int, outputs: Ints, coefficients: Floats, scratch: SeriesScratch
) -> None:
    """Add a column's value, times each output's coefficients, to its `sums` from `start` on."""
    for entry in range(len(outputs)):
        at = start + outputs[entry]
        put(scratch.sums, at, fma(get(coefficients, entry), value, get(scratch.sums, at)))


@inlined
def _flush_sums(sums: Floats, out: Floats) -> None:
    """Move a row's `sums` to `out`, (n_outputs, n_columns)."""
    for column in range(out.shape[1]):
        for output in range(len(out)):
            at = column * len(out) + output
            out[output, column] += lane_sum(get(sums, at))
            put(sums, at, splat(0.0, LANES))
