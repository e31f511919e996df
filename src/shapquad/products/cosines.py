"""The cosine of a projection, as in random Fourier features.

cos(start + moves) is the imaginary part of i exp(i start) times a product game of `phases`.
"""

import math

import numpy as np

from shapquad.arrays import Floats
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import absolute, lane_max
from shapquad.jit.vectors import Vector, select, splat
from shapquad.products.blocks import LANES, get, zero_vectors
from shapquad.products.moves import (
    Loop,
    Movers,
    Profile,
    Projections,
    add_value,
    list_movers,
    move_of,
)
from shapquad.products.node_counts import RuleSequence, smallest_rule
from shapquad.products.phases import (
    Complex,
    get_complex,
    phase_change,
    put_complex,
    subset_integral,
    take_factor,
    weighted,
)
from shapquad.products.spec import ValueSpec

_NODES_AT_ONCE = 6  # so that the ratios of a few dozen players stay in the first-level cache
_LOG_TWO = math.log(2)  # each member of a subset contributes |z - 1|, which is at most 2


class Cosine(Profile):
    nanoseconds = 10.0

    def __call__(self, projections: Floats) -> Floats:
        return np.cos(projections)

    def size(self, reach: Floats) -> Floats:
        return 1.0 + reach

    def separated(self, first: Floats, second: Floats) -> list[tuple[Floats, Floats]]:
        return [(np.cos(first), np.cos(second)), (-np.sin(first), np.sin(second))]

    def loop(self, spec: ValueSpec, most_movers: int) -> Loop:
        changes, ratios = zero_vectors(2 * most_movers, 2 * (most_movers + 1) * _NODES_AT_ONCE)
        chooser, zeros = spec.complex_rules, np.zeros(spec.players.count)

        def add(pairs: Projections, movers: Movers, probabilities: Floats | None) -> None:
            spread, given = 0.0, zeros if probabilities is None else probabilities
            # The loop stops before a pair whose spread no rule covers, and returns that spread.
            other = 0
            while other < len(pairs.weights):
                rules, _ = chooser.search(spread, spec.order * _LOG_TWO)
                other, spread = _add_values(pairs, movers, given, rules, changes, ratios, other)

        return add


@inlined
def _turned_by_i(angle: Vector, weight: float) -> Complex:
    """weight * i exp(i angle), whose imaginary part is weight * cos(angle)."""
    less_cosine, sine = phase_change(angle)
    return sine * -weight, (less_cosine + 1.0) * weight


@compiled
def _add_values(
    pairs: Projections,
    movers: Movers,
    probabilities: Floats,
    rules: RuleSequence,
    changes: Floats,
    ratios: Floats,
    first_other: int,
) -> tuple[int, float]:
    """A player's t is the node plus its probability. One of the two is always 0."""
    n_blocks, order = len(pairs.output_starts) - 1, len(movers.ranks)
    for other in range(first_other, len(pairs.weights)):
        n_movers, widest = list_movers(pairs, other, movers), splat(0.0, LANES)
        for block in range(n_blocks):
            spread = splat(0.0, LANES)
            for mover in range(n_movers):  # |z - 1| is at most the angle, and at most 2
                angle = absolute(move_of(pairs, other, block, movers, mover))
                spread += select(angle < 2.0, angle, 2.0)
            widest = select(spread < widest, widest, spread)
        rule = smallest_rule(rules, n_movers - order, lane_max(widest), order * _LOG_TWO)
        if rule < 0:
            return other, 1.01 * lane_max(widest)  # with room for Python's own rounding
        for block in range(n_blocks):
            angle = get(pairs.starts, other * n_blocks + block)
            start = _turned_by_i(angle, pairs.weights[other])
            for mover in range(n_movers):
                move = move_of(pairs, other, block, movers, mover)
                put_complex(changes, mover, phase_change(move), LANES)
                angle += move
            end = _turned_by_i(angle, pairs.weights[other])
            for first in range(rules.starts[rule], rules.starts[rule + 1], _NODES_AT_ONCE):
                n_nodes = min(_NODES_AT_ONCE, rules.starts[rule + 1] - first)
                for node in range(n_nodes):
                    at = first + node
                    product = weighted(start, end, rules.weights[at], rules.mirror_weights[at])
                    for mover in range(n_movers):
                        t = rules.nodes[at] + probabilities[movers.players[mover]]
                        product, ratio = take_factor(product, get_complex(changes, mover, LANES), t)
                        put_complex(ratios, mover * n_nodes + node, ratio, LANES)
                    put_complex(ratios, n_movers * n_nodes + node, product, LANES)
                for subset in range(movers.n_subsets[n_movers]):
                    value = subset_integral(
                        ratios, n_movers, n_nodes, movers.subsets, subset, LANES
                    )
                    add_value(pairs, block, movers, subset, value)
    return len(pairs.weights), 0.0
