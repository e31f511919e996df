"""Integrates product games whose factors are any finite numbers, with nodes as the lanes.

Every number is a mantissa with 1 <= |m| < 2 and an integer exponent, so no product leaves the
range. Zero is a mantissa with a hugely negative exponent: it wipes out any product that it is in,
and dividing by it takes it out again exactly. So a subset's index is the integral of
(product of all b(t)) * (product over the subset of (o - z) / b(t)), also where some b(t) is 0.
"""

from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.core.threads import finish_step
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import (
    EXPONENT_BIAS,
    MANTISSA_BITS,
    absolute,
    from_bits,
    lane_sum,
    to_bits,
)
from shapquad.jit.vectors import Vector, fma, load, select, splat, store
from shapquad.products.node_counts import operations_per_call
from shapquad.quadrature import WideRule

NODE_LANES = 8

_EXPONENT_MASK = 2 * EXPONENT_BIAS + 1
_SIGN_AND_MANTISSA = ~(_EXPONENT_MASK << MANTISSA_BITS)
_BITS_OF_ONE = EXPONENT_BIAS << MANTISSA_BITS
# Even 2^25 huge factors cannot make up for this exponent, and 2^25 zeros still fit in 64 bits.
_EXPONENT_OF_ZERO = -(2**37)
# A product of this many mantissas, or of their quotients, is well within float64's range.
_MANTISSAS_BETWEEN_SPLITS = 256
# The largest power of two whose inverse is a normal number too.
_WIDEST = EXPONENT_BIAS - 1


def game_values(present: Floats, absent: Floats, rule: WideRule, subsets: Ints) -> Floats:
    """The index of `subsets` in each game, (n_games, n_subsets)."""
    n_games, n_players = present.shape
    present, absent = (np.require(each, requirements=["C", "W"]) for each in (present, absent))
    padding = np.zeros(-len(rule[0]) % NODE_LANES, np.int64)
    offsets, mantissas, exponents = (np.append(part, padding) for part in rule)
    scratch = np.empty(n_players * NODE_LANES), np.empty(n_players * NODE_LANES, np.int64)
    per_node = n_players + subsets.size
    nodes_per_call = NODE_LANES * max(1, operations_per_call() // (per_node * NODE_LANES))
    games_per_call = max(1, nodes_per_call // len(offsets))
    values = np.zeros((n_games, len(subsets)))
    for game in range(0, n_games, games_per_call):
        for node in range(0, len(offsets), nodes_per_call):
            games, some = slice(game, game + games_per_call), slice(node, node + nodes_per_call)
            part: tuple[Any, Any, Any] = offsets[some], mantissas[some], exponents[some]
            _add_values(present[games], absent[games], *part, subsets, *scratch, values[games])
            finish_step()
    return values


@compiled
def _add_values(
    present: Floats,
    absent: Floats,
    offsets: Floats,
    weight_mantissas: Floats,
    weight_exponents: Ints,
    subsets: Ints,
    mantissas: Floats,
    exponents: Ints,
    out: Floats,
) -> None:
    """Add each subset's index in each game to `out`, (n_games, n_subsets).

    The factors are (n_games, n_players), and the `WideRule` is padded to a multiple of
    `NODE_LANES`. `mantissas` and `exponents` are scratch for n_players * NODE_LANES numbers.
    """
    n_games, n_players = present.shape
    for game in range(n_games):
        for node in range(0, len(offsets), NODE_LANES):
            offset = load(offsets, node, NODE_LANES)
            product, power = _split(load(weight_mantissas, node, NODE_LANES))
            power += load(weight_exponents, node, NODE_LANES)
            for player in range(n_players):
                o, z, shift = _near_one(present[game, player], absent[game, player])
                # Start from the nearer end, so that a factor that vanishes there stays accurate.
                factor, factor_power = _split(fma(offset, o - z, select(offset < 0.0, o, z)))
                change, change_power = _split(o - z)
                store(mantissas, player * NODE_LANES, change / factor)
                store(exponents, player * NODE_LANES, change_power - factor_power)
                product, power = _times(product, power, factor, factor_power + shift, player)
            for subset in range(len(subsets)):
                value, value_power = product, power
                for i in range(subsets.shape[1]):
                    at = subsets[subset, i] * NODE_LANES
                    ratio = load(mantissas, at, NODE_LANES)
                    ratio_power = load(exponents, at, NODE_LANES)
                    value, value_power = _times(value, value_power, ratio, ratio_power, i)
                out[game, subset] += lane_sum(_join(value, value_power))


@inlined
def _split(x: Vector) -> tuple[Vector, Vector]:
    """x as mantissa and exponent. Subnormal numbers count as zero."""
    bits = to_bits(x)
    biased = (bits >> MANTISSA_BITS) & _EXPONENT_MASK
    mantissa = from_bits((bits & _SIGN_AND_MANTISSA) + _BITS_OF_ONE)
    return mantissa, select(biased == 0, _EXPONENT_OF_ZERO, biased - EXPONENT_BIAS)


@inlined
def _times(
    mantissa: Vector, power: Vector, other: Vector, other_power: Vector, count: int
) -> tuple[Vector, Vector]:
    """The product of two numbers, the second of which is factor number `count`."""
    mantissa, power = mantissa * other, power + other_power
    if (count + 1) % _MANTISSAS_BETWEEN_SPLITS == 0:
        mantissa, carried = _split(mantissa)
        power += carried
    return mantissa, power


@inlined
def _clip(power: Vector) -> Vector:
    return select(power < -_WIDEST, -_WIDEST, select(power > _WIDEST, _WIDEST, power))


@inlined
def _two_to(power: Vector) -> Vector:
    return from_bits((power + EXPONENT_BIAS) << MANTISSA_BITS)


@inlined
def _join(mantissa: Vector, power: Vector) -> Vector:
    """mantissa * 2^power, in two steps so as to reach subnormal numbers, zero and infinity."""
    first = _clip(power)
    return mantissa * _two_to(_clip(power - first)) * _two_to(first)


@inlined
def _near_one(present: float, absent: float) -> tuple[Vector, Vector, Vector]:
    """The two factors over 2^shift, which brings the larger one near 1, and that shift."""
    o, z = splat(present, NODE_LANES), splat(absent, NODE_LANES)
    shift = _clip(_split(select(absolute(o) > absolute(z), o, z))[1])
    scale = _two_to(0 - shift)
    return o * scale, z * scale, shift
