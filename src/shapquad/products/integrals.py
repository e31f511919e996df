"""For each factor, the integral of the product of all the other factors' b(t).

That product is prefix * suffix, which needs no division, so zero factors are no special case. To
halve the work at each node, factors are first multiplied out in fours. With the odds
s = t / (1 - t), b(t) = (1 - t) (z + s o), so four factors are (1 - t)^4 times a *quartic* in s. Its
coefficients are sums of products of factors, in which nothing cancels.
"""

from typing import NamedTuple

from numpy import uintp  # as an index, it spares Numba the test for a negative one

from shapquad.arrays import Floats
from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import Vector, fma, splat
from shapquad.products.blocks import LANES, get, put, zero_vectors
from shapquad.products.distances import PER_QUARTIC, FactorScratch
from shapquad.products.node_counts import RuleSequence

_NODES_AT_ONCE = 12  # enough for most models in one pass, and a limit on the scratch of the others


class IntegralScratch(NamedTuple):
    """Flat arrays of vectors."""

    products: Floats  # for each quartic and node, the product of its four b(t)
    prefixes: Floats  # for each quartic and node, the product of the quartics before it
    suffixes: Floats  # for each node, the product of the quartics after the current one
    integrals: Floats  # for each factor, the integral of the product of the others


def allocate_integrals(n_factors: int) -> IntegralScratch:
    size = _NODES_AT_ONCE * (n_factors // PER_QUARTIC)
    return IntegralScratch(*zero_vectors(size, size + _NODES_AT_ONCE, _NODES_AT_ONCE, n_factors))


@inlined
def integrate(
    rules: RuleSequence,
    rule: int,
    first: int,
    n_factors: int,
    factors: FactorScratch,
    scratch: IntegralScratch,
) -> Vector:
    """Fill `scratch.integrals` from factor `first` on. Returns the whole product's integral."""
    n_quartics = (n_factors + PER_QUARTIC - 1) // PER_QUARTIC
    start, end = rules.starts[rule], rules.starts[rule + 1]
    total = splat(0.0, LANES)
    for node in range(start, end, _NODES_AT_ONCE):
        n_nodes = end - node if end - node < _NODES_AT_ONCE else _NODES_AT_ONCE
        for i in range(n_nodes):
            put(scratch.prefixes, i, splat(rules.weights[node + i], LANES))
            put(scratch.suffixes, i, splat((1 - rules.nodes[node + i]) ** 3, LANES))
        for quartic in range(n_quartics):
            _extend_prefixes(quartic, rules, node, n_nodes, factors, scratch)
        for i in range(n_nodes):
            total += get(scratch.prefixes, n_quartics * n_nodes + i)
        for quartic in range(n_quartics - 1, first // PER_QUARTIC - 1, -1):
            _extend_suffixes(quartic, rules, node, n_nodes, node > start, factors, scratch)
    return total


@inlined
def _extend_prefixes(
    quartic: int,
    rules: RuleSequence,
    node: int,
    n_nodes: int,
    factors: FactorScratch,
    scratch: IntegralScratch,
) -> None:
    """At each node, store the quartic's product, and the next quartic's prefix."""
    first = PER_QUARTIC * quartic
    p0, p1, p2 = _quadratic(first, factors)
    q0, q1, q2 = _quadratic(first + 2, factors)
    c0, c1, c2 = p0 * q0, fma(p1, q0, p0 * q1), fma(p2, q0, fma(p1, q1, p0 * q2))
    c3, c4 = fma(p2, q1, p1 * q2), p2 * q2
    for i in range(n_nodes):
        s, at = rules.odds[uintp(node + i)], quartic * n_nodes + i
        value = fma(fma(fma(fma(c4, s, c3), s, c2), s, c1), s, c0)
        product = value * rules.fourth_powers[uintp(node + i)]
        put(scratch.products, at, product)
        put(scratch.prefixes, at + n_nodes, get(scratch.prefixes, at) * product)


@inlined
def _extend_suffixes(
    quartic: int,
    rules: RuleSequence,
    node: int,
    n_nodes: int,
    accumulates: bool,
    factors: FactorScratch,
    scratch: IntegralScratch,
) -> None:
    """Take the quartic into the suffixes, and add these nodes to its factors' integrals.

    m_k is the mean of (the other quartics) (1 - t)^3 s^k. A factor's integral is the sum of m_k
    times the coefficients of the cubic that its three neighbours make.
    """
    m0 = m1 = m2 = m3 = splat(0.0, LANES)
    for i in range(n_nodes):
        s, at = rules.odds[uintp(node + i)], quartic * n_nodes + i
        suffix = get(scratch.suffixes, i)
        put(scratch.suffixes, i, suffix * get(scratch.products, at))
        others = get(scratch.prefixes, at) * suffix
        m0, m1 = m0 + others, fma(others, s, m1)
        m2 = fma(others, rules.odds_squared[uintp(node + i)], m2)
        m3 = fma(others, rules.odds_cubed[uintp(node + i)], m3)
    first = PER_QUARTIC * quartic
    for half in range(2):
        q0, q1, q2 = _quadratic(first + 2 - 2 * half, factors)
        low, high = fma(m2, q2, fma(m1, q1, m0 * q0)), fma(m3, q2, fma(m2, q1, m1 * q0))
        for side in range(2):
            factor = first + 2 * half + side
            z, o = _ends(first + 2 * half + 1 - side, factors)
            integral = fma(high, o, low * z)
            if accumulates:
                integral += get(scratch.integrals, factor)
            put(scratch.integrals, factor, integral)


@inlined
def _ends(factor: int, factors: FactorScratch) -> tuple[Vector, Vector]:
    """The factor's z and o."""
    absent = get(factors.absent, factor)
    return absent, absent + get(factors.change, factor)


@inlined
def _quadratic(factor: int, factors: FactorScratch) -> tuple[Vector, Vector, Vector]:
    """The coefficients of (z + s o) for this factor times that for the next."""
    z0, o0 = _ends(factor, factors)
    z1, o1 = _ends(factor + 1, factors)
    return z0 * z1, fma(z0, o1, o0 * z1), o0 * o1
