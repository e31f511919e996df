"""The sigmoid of an additive score, as a short sum of product games with complex factors.

For |s| <= R, with h = 2 pi / (R + L) and the frequencies w = (k + 1/2) h up to about L / pi,

    sigmoid(s)  = 1/2          + sum of h sin(w s) / sinh(pi w)
    softplus(s) = const + s/2  - sum of h cos(w s) / (w sinh(pi w))

to within about exp(-L). Against one background row, s is that row's score plus the moves d of the
present players. So exp(i w s) is a product game, with the factor z = exp(i w d) for a present
player and 1 for an absent one. Its index for a subset T is the mean over t of

    product over all players of (1 + t (z - 1))  *  product over T of (z - 1) / (1 + t (z - 1))
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints
from shapquad.core.subsets import subset_ranks, subsets_by_last_member
from shapquad.core.threads import in_steps
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import absolute, lane_max, lane_sum
from shapquad.jit.vectors import Vector, fma, load, splat, store
from shapquad.products.node_counts import RuleChooser
from shapquad.quadrature import certificate

LANES = 8  # background rows in a block
# Keeps a mean factor off 0, so that it can be divided out again. Its square is still a float64.
_NEARLY_ZERO = 1e-100
_NANOSECONDS_PER_FACTOR = 40.0  # for one block at one frequency, with a typical number of nodes


class Series(NamedTuple):
    """The terms Im(coefficient * exp(i (k + 1/2) step s)), and the rules that integrate them.

    Rule r is `nodes[starts[r]:starts[r + 1]]`. It suffices for term k up to `degrees[r]`, and
    beyond that if the factors' spread, the sum of |z - 1|, is at most `spreads[k, r]`.
    """

    step: float
    coefficients: Floats  # (terms, 2), the real and the imaginary part
    starts: Ints
    nodes: Floats
    weights: Floats
    degrees: Ints
    spreads: Floats


@lru_cache(maxsize=64)
def series_of(
    is_softplus: bool, reach: float, error: float, index: Index, order: int, n_players: int
) -> Series:
    """For scores up to `reach` in size, so that no value of this order is off by over `error`.

    A value is a mean of sums of 2^order outputs. Half of the error goes to the series, whose
    aliasing and whose tail are each about exp(-L), and half to the quadrature of its terms.
    """
    digits = math.log(2 ** (order + 3) / error)  # L
    step = 2 * math.pi / (reach + digits)
    frequencies = step * (np.arange(math.ceil(digits / math.pi / step)) + 0.5)
    sizes = step / np.sinh(math.pi * frequencies) / (frequencies if is_softplus else 1.0)
    coefficients = np.outer(sizes, [0.0, -1.0] if is_softplus else [1.0, 0.0])
    # Rounded down to powers of 10, the tolerances need only a few certificates.
    tolerances = 10 ** np.floor(np.log10(error / 2 ** (order + 1) / len(sizes) / sizes))
    distinct, kind = np.unique(tolerances, return_inverse=True)
    # No factor is further than 2 from 1, and the moves add up to at most twice the reach.
    widest = min(2.0 * n_players, 2 * reach * frequencies[-1])
    chooser = RuleChooser(index, float(distinct[0]), n_players, order, has_complex_factors=True)
    rules, _ = chooser.search(widest, 0.0)
    spreads = np.array([[_most_spread(n, t) for n in np.diff(rules.starts)] for t in distinct])
    spreads[:, -1] = np.inf
    integration = rules.starts, rules.nodes, rules.weights, rules.degrees, spreads[kind]
    return Series(step, coefficients, *integration)


@lru_cache(maxsize=4096)
def _most_spread(n_nodes: int, tolerance: float) -> float:
    slope, allowance = certificate(n_nodes, tolerance, is_complex=True)
    return allowance / slope


def in_blocks(by_row: Floats) -> Floats:
    """(rows, columns) as (blocks, columns, LANES). The last row is repeated to fill its block."""
    n_blocks = -(-len(by_row) // LANES)
    rows = np.minimum(np.arange(n_blocks * LANES), len(by_row) - 1)
    blocks = aligned_empty(n_blocks, by_row.shape[1], LANES)
    blocks[:] = by_row[rows].reshape(n_blocks, LANES, -1).transpose(0, 2, 1)
    return blocks


def series_values(
    series: Series, effects: Floats, others: Floats, scores: Floats, weights: Floats, order: int
) -> Floats:
    """The index of the series for one row, for all subsets of this order in lexical order.

    Args:
        effects: What each player adds to the row's score.
        others: The same for the background, `in_blocks`.
        scores, weights: Those of the background's rows.
    """
    n_blocks, n_players, _ = others.shape
    padded = aligned_zeros(2, n_blocks * LANES)
    padded[:, : len(scores)] = scores, weights
    subsets, n_subsets = subsets_by_last_member(n_players, order)
    scratch = _Scratch(
        np.empty(n_players, np.int64),
        aligned_empty(n_players + 1, 4, LANES),
        aligned_empty(n_players + 1, int(np.diff(series.starts).max()), 2, LANES),
    )
    out, ranks = np.zeros(len(subsets)), subset_ranks(n_players, order)
    time = _NANOSECONDS_PER_FACTOR * len(series.coefficients) * (n_players + len(subsets) / 4)
    size = max(1, int(budgets.STEP_NANOSECONDS / time))
    for first in in_steps(range(0, n_blocks, size)):
        end, scores, weights = min(first + size, n_blocks), padded[0], padded[1]
        given = effects, others, scores, weights, subsets, n_subsets, ranks, scratch, out
        _add_values(series, first, end, *given)
    return out


class _Scratch(NamedTuple):
    """For one block. The players who move in it come first, and the background's score last.

    Attributes:
        phases: Each one's z - 1 at this frequency, and the same for its turn to the next.
        ratios: For each node, (z - 1) / (1 + t (z - 1)); and in the last place, the whole product.
    """

    movers: Ints
    phases: Floats
    ratios: Floats


@inlined
def _load(array: Floats, position: int) -> tuple[Vector, Vector]:
    """The complex vector at this position."""
    return load(array, 2 * LANES * position, LANES), load(array, (2 * position + 1) * LANES, LANES)


@inlined
def _store(array: Floats, position: int, number: tuple[Vector, Vector]) -> None:
    store(array, 2 * LANES * position, number[0])
    store(array, (2 * position + 1) * LANES, number[1])


@inlined
def _times(a: tuple[Vector, Vector], b: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    return fma(a[0], b[0], a[1] * b[1] * -1.0), fma(a[0], b[1], a[1] * b[0])


@inlined
def _start_phase(phases: Floats, place: int, lane: int, angle: float) -> None:
    """z = exp(i angle) at the first frequency. Each further one turns it by twice that."""
    half, sine = math.sin(angle / 2), math.sin(angle)
    less_cosine = -2 * half * half  # cos - 1, which keeps a small move's digits
    phases[place, 0, lane], phases[place, 1, lane] = less_cosine, sine
    phases[place, 2, lane], phases[place, 3, lane] = -2 * sine * sine, 2 * sine * (1 + less_cosine)


@compiled
def _add_values(
    series: Series,
    first_block: int,
    end_block: int,
    effects: Floats,
    others: Floats,
    scores: Floats,
    weights: Floats,
    subsets: Ints,
    n_subsets: Ints,
    ranks: Ints,
    scratch: _Scratch,
    out: Floats,
) -> None:
    movers, phases, ratios = scratch
    n_players, order = len(effects), subsets.shape[1]
    for block in range(first_block, end_block):
        n_movers, distance = 0, splat(0.0, LANES)
        for player in range(n_players):
            moves = effects[player] - load(others, (block * n_players + player) * LANES, LANES)
            if np.int64(moves != 0.0):
                for lane in range(LANES):
                    move = effects[player] - others[block, player, lane]
                    _start_phase(phases, n_movers, lane, move * series.step / 2)
                movers[n_movers], n_movers = player, n_movers + 1
                distance += absolute(moves)
        for lane in range(LANES):
            _start_phase(phases, n_movers, lane, scores[block * LANES + lane] * series.step / 2)
        own_weights, longest = load(weights, block * LANES, LANES), lane_max(distance)
        for term in range(len(series.coefficients)):
            spread = _spread(phases, n_movers, longest * series.step * (term + 0.5))
            rule = 0
            while series.degrees[rule] < n_movers - order and series.spreads[term, rule] < spread:
                rule += 1
            first, n_nodes = series.starts[rule], series.starts[rule + 1] - series.starts[rule]
            real, imaginary = series.coefficients[term, 0], series.coefficients[term, 1]
            score = _load(phases, 2 * n_movers)
            start = _times(
                (score[0] + 1.0, score[1]), (own_weights * real, own_weights * imaginary)
            )
            for node in range(n_nodes):
                t, weight = series.nodes[first + node], series.weights[first + node]
                product = start[0] * weight, start[1] * weight
                for mover in range(n_movers):
                    change = _load(phases, 2 * mover)
                    mean = fma(change[0], t, 1.0), fma(change[1], t, _NEARLY_ZERO)
                    product = _times(product, mean)
                    inverse = 1.0 / fma(mean[0], mean[0], mean[1] * mean[1])
                    ratio = _times(change, (mean[0] * inverse, mean[1] * inverse * -1.0))
                    _store(ratios, mover * n_nodes + node, ratio)
                _store(ratios, n_movers * n_nodes + node, product)
            for subset in range(n_subsets[n_movers]):
                total, last = splat(0.0, LANES), subsets[subset, order - 1]
                for node in range(n_nodes):
                    product = _load(ratios, n_movers * n_nodes + node)
                    for member in range(order - 1):
                        ratio = _load(ratios, subsets[subset, member] * n_nodes + node)
                        product = _times(product, ratio)
                    total += _times(product, _load(ratios, last * n_nodes + node))[1]
                rank = 0
                for member in range(order):
                    rank += ranks[member, movers[subsets[subset, member]]]
                out[rank] += lane_sum(total)
            for place in range(n_movers + 1):
                change, turn = _load(phases, 2 * place), _load(phases, 2 * place + 1)
                more = _times((change[0] + 1.0, change[1]), turn)
                _store(phases, 2 * place, (change[0] + more[0], change[1] + more[1]))


@inlined
def _spread(phases: Floats, n_movers: int, arcs: float) -> float:
    """A bound on the sum of |z - 1| in any lane: the `arcs`, or Cauchy and Schwarz's if it is less.

    The latter uses |z - 1|^2 = 2 - 2 Re z.
    """
    squares = splat(0.0, LANES)
    for mover in range(n_movers):
        squares -= _load(phases, 2 * mover)[0]
    return min(arcs, math.sqrt(2 * n_movers * abs(lane_max(squares))))
