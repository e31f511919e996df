"""For each slot, the integral of the product of the other slots' b(t).

That product is prefix * suffix, which needs no division, so zero factors are no special case. To
halve the work at each node, slots are first multiplied out in fours: with the odds s = t / (1 - t),
b(t) = (1 - t) (z + s o), so a quad is (1 - t)^4 times a quartic in s. Its coefficients are sums of
products of factors, in which nothing cancels.
"""

from numpy import uintp  # as an index, it spares Numba the test for a negative one

from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import Vector, fma, splat
from shapquad.products.layout import LANES, NODES_AT_ONCE, QUAD, Ladder, Scratch, get, put


@inlined
def integrate(ladder: Ladder, rung: int, first: int, n_slots: int, scratch: Scratch) -> Vector:
    """Fill `scratch.integrals` from slot `first` on. Returns the integral of the whole product."""
    n_quads = (n_slots + QUAD - 1) // QUAD
    start, end = ladder.starts[rung], ladder.starts[rung + 1]
    total = splat(0.0, LANES)
    for node in range(start, end, NODES_AT_ONCE):
        n_nodes = end - node if end - node < NODES_AT_ONCE else NODES_AT_ONCE
        for i in range(n_nodes):
            put(scratch.prefixes, i, splat(ladder.weights[node + i], LANES))
            put(scratch.suffixes, i, splat((1 - ladder.nodes[node + i]) ** 3, LANES))
        for quad in range(n_quads):
            _extend_prefixes(quad, ladder, node, n_nodes, scratch)
        for i in range(n_nodes):
            total += get(scratch.prefixes, n_quads * n_nodes + i)
        for quad in range(n_quads - 1, first // QUAD - 1, -1):
            _extend_suffixes(quad, ladder, node, n_nodes, node > start, scratch)
    return total


@inlined
def _extend_prefixes(quad: int, ladder: Ladder, node: int, n_nodes: int, scratch: Scratch) -> None:
    """At each node, store the quad's product, and the next quad's prefix."""
    p0, p1, p2 = _quadratic(QUAD * quad, scratch)
    q0, q1, q2 = _quadratic(QUAD * quad + 2, scratch)
    c0, c1, c2 = p0 * q0, fma(p1, q0, p0 * q1), fma(p2, q0, fma(p1, q1, p0 * q2))
    c3, c4 = fma(p2, q1, p1 * q2), p2 * q2
    for i in range(n_nodes):
        s, at = ladder.odds[uintp(node + i)], quad * n_nodes + i
        quartic = fma(fma(fma(fma(c4, s, c3), s, c2), s, c1), s, c0)
        product = quartic * ladder.fourth_powers[uintp(node + i)]
        put(scratch.products, at, product)
        put(scratch.prefixes, at + n_nodes, get(scratch.prefixes, at) * product)


@inlined
def _extend_suffixes(
    quad: int, ladder: Ladder, node: int, n_nodes: int, adds_on: bool, scratch: Scratch
) -> None:
    """Take the quad into the suffixes, and give its slots these nodes' part of their integrals.

    m_k is the mean of (the other quads) (1 - t)^3 s^k. A slot's integral is the sum of m_k times
    the coefficients of the cubic that its three neighbours make.
    """
    m0 = m1 = m2 = m3 = splat(0.0, LANES)
    for i in range(n_nodes):
        s, at = ladder.odds[uintp(node + i)], quad * n_nodes + i
        suffix = get(scratch.suffixes, i)
        put(scratch.suffixes, i, suffix * get(scratch.products, at))
        others = get(scratch.prefixes, at) * suffix
        m0, m1 = m0 + others, fma(others, s, m1)
        m2 = fma(others, ladder.odds_squared[uintp(node + i)], m2)
        m3 = fma(others, ladder.odds_cubed[uintp(node + i)], m3)
    for half in range(2):
        q0, q1, q2 = _quadratic(QUAD * quad + 2 - 2 * half, scratch)
        low, high = fma(m2, q2, fma(m1, q1, m0 * q0)), fma(m3, q2, fma(m2, q1, m1 * q0))
        for member in range(2):
            slot = QUAD * quad + 2 * half + member
            z, o = _ends(QUAD * quad + 2 * half + 1 - member, scratch)
            integral = fma(high, o, low * z)
            if adds_on:
                integral += get(scratch.integrals, slot)
            put(scratch.integrals, slot, integral)


@inlined
def _ends(slot: int, scratch: Scratch) -> tuple[Vector, Vector]:
    absent = get(scratch.absent, slot)
    return absent, absent + get(scratch.change, slot)


@inlined
def _quadratic(slot: int, scratch: Scratch) -> tuple[Vector, Vector, Vector]:
    """The coefficients of (z + s o) for this slot times that for the next."""
    z0, o0 = _ends(slot, scratch)
    z1, o1 = _ends(slot + 1, scratch)
    return z0 * z1, fma(z0, o1, o0 * z1), o0 * o1
