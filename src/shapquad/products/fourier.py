"""The sigmoid of an additive score, as a short sum of product games with complex factors.

For |s| <= R, with h = 2 pi / (R + L) and the frequencies w = (k + 1/2) h up to about L / pi,

    sigmoid(s)  = 1/2          + sum of h sin(w s) / sinh(pi w)
    softplus(s) = const + s/2  - sum of h cos(w s) / (w sinh(pi w))

to within about exp(-L). Against one background row, s is that row's score plus the moves d of the
present players. So exp(i w s) is a product game, with the factor z = exp(i w d) for a present
player and 1 for an absent one, as in `phases`. The lanes are background rows.

Write C + i S = exp(i w d / 2) and u = 2 t - 1, so that 1 + t (z - 1) = (C + i S) (C + i u S).
With m for the score halfway between the two rows, the index of a subset T is the mean over t of

    exp(i w m)  *  product over all players of (C + i u S)  *  product over T of 2 i S / (C + i u S)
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
from shapquad.jit.vectors import Vector, fma, keep_rolled, load, splat
from shapquad.products import blocks
from shapquad.products.node_counts import RuleChooser
from shapquad.products.phases import (
    Complex,
    get_complex,
    phase_change,
    put_complex,
    subset_integral,
    times,
)
from shapquad.quadrature import certificate

# Background rows in a block. More gain nothing, and a small background would leave them empty.
LANES = min(8, blocks.LANES)
_NANOSECONDS_PER_FACTOR = 5.0 * LANES  # for one block at one frequency, with typical nodes
# Keeps C + i u S off 0, so that it can be divided out again. This is far below C's rounding error,
# and yet a product with such a factor for each of 14 members of a subset does not underflow.
_NEARLY_ZERO = 1e-20


class Series(NamedTuple):
    """The terms Im(coefficient * exp(i (k + 1/2) step s)), and the rules that integrate them.

    The rules are a `RuleSequence`'s. Rule r suffices for term k up to `degrees[r]`, and beyond
    that if the factors' spread, the sum of |z - 1|, is at most `spreads[k, r]`.
    """

    step: float
    coefficients: Floats  # (terms, 2), the real and the imaginary part
    starts: Ints
    nodes: Floats
    weights: Floats
    mirror_weights: Floats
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
    node_counts = (rules.degrees // 2 + 1).tolist()  # with the mirror images
    spreads = np.array([[_most_spread(n, t) for n in node_counts] for t in distinct])
    spreads[:, -1] = np.inf
    integration = rules.starts, rules.nodes, rules.weights, rules.mirror_weights, rules.degrees
    return Series(step, coefficients, *integration, spreads[kind])


@lru_cache(maxsize=4096)
def _most_spread(n_nodes: int, tolerance: float) -> float:
    slope, allowance = certificate(n_nodes, tolerance, is_complex=True)
    return allowance / slope


def series_values(
    series: Series, effects: Floats, others: Floats, scores: Floats, weights: Floats, order: int
) -> Floats:
    """The index of the series for one row, for all subsets of this order in lexical order.

    Args:
        effects: What each player adds to the row's score.
        others: The same for the background, from `blocks.in_blocks`, whose blocks may be wider.
        scores, weights: Those of the background's rows.
    """
    n_blocks, n_players = -(-len(scores) // LANES), len(effects)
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
    """For one block: the players who move in it, and then the halfway score.

    Attributes:
        phases: Each one's C - 1 and S at this frequency, and the same for its turn to the next.
        ratios: For each node, 2 i S / (C + i u S); and after the players, the whole product.
    """

    movers: Ints
    phases: Floats
    ratios: Floats


@inlined
def _start_phase(phases: Floats, place: int, angle: Vector) -> None:
    """z = exp(i angle) at the first frequency. Each further one turns it by twice that."""
    less_cosine, sine = phase_change(angle)
    put_complex(phases, 2 * place, (less_cosine, sine), LANES)
    put_complex(
        phases, 2 * place + 1, (sine * sine * -2.0, sine * (less_cosine + 1.0) * 2.0), LANES
    )


@inlined
def _phase(phases: Floats, place: int) -> Complex:
    less_cosine, sine = get_complex(phases, 2 * place, LANES)
    return less_cosine + 1.0, sine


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
        n_movers, halfway, width = 0, load(scores, block * LANES, LANES), others.shape[2]
        offset = block * LANES // width * n_players * width + block * LANES % width
        for player in range(n_players):
            moves = effects[player] - load(others, offset + player * width, LANES)
            if np.int64(moves != 0.0):
                _start_phase(phases, n_movers, moves * (series.step / 4))
                movers[n_movers], n_movers = player, n_movers + 1
                halfway = fma(moves, 0.5, halfway)
        _start_phase(phases, n_movers, halfway * (series.step / 2))
        own_weights = load(weights, block * LANES, LANES)
        for term in range(len(series.coefficients)):
            sines = splat(0.0, LANES)
            for mover in range(n_movers):
                sines += absolute(_phase(phases, mover)[1])
            spread = 2 * lane_max(sines)  # as |z - 1| = 2 |S|
            rule = 0
            while series.degrees[rule] < n_movers - order and series.spreads[term, rule] < spread:
                rule += 1
            first, n_nodes = series.starts[rule], series.starts[rule + 1] - series.starts[rule]
            real, imaginary = series.coefficients[term, 0], series.coefficients[term, 1]
            middle = times(_phase(phases, n_movers), (own_weights * real, own_weights * imaginary))
            for node in range(n_nodes):  # its mirror image begins with the conjugate
                keep_rolled()
                weight, mirror = series.weights[first + node], series.mirror_weights[first + node]
                product = middle[0] * (weight + mirror), middle[1] * (weight - mirror)
                put_complex(ratios, n_movers * n_nodes + node, product, LANES)
            for mover in range(n_movers):
                cosine, sine = _phase(phases, mover)
                for node in range(n_nodes):
                    keep_rolled()
                    at, t = n_movers * n_nodes + node, series.nodes[np.uint64(first + node)]
                    shrunk = fma(sine, 2 * t - 1, _NEARLY_ZERO)  # u S
                    product = times(get_complex(ratios, at, LANES), (cosine, shrunk))
                    put_complex(ratios, at, product, LANES)
                    scale = (sine + sine) / fma(shrunk, shrunk, cosine * cosine)
                    ratio = shrunk * scale, cosine * scale
                    put_complex(ratios, mover * n_nodes + node, ratio, LANES)
            for subset in range(n_subsets[n_movers]):
                total = subset_integral(ratios, n_movers, n_nodes, subsets, subset, LANES)
                rank = 0
                for member in range(order):
                    rank += ranks[member, movers[subsets[subset, member]]]
                out[rank] += lane_sum(total)
            for place in range(n_movers + 1):
                change = get_complex(phases, 2 * place, LANES)
                more = times(_phase(phases, place), get_complex(phases, 2 * place + 1, LANES))
                put_complex(phases, 2 * place, (change[0] + more[0], change[1] + more[1]), LANES)
