"""A polynomial g of a projection, as in a polynomial kernel.

s^q is q! times the coefficient of y^q in exp(y s), and that is a product game, with the factor
exp(y d) for a present player whose move is d. So the game is solved in power series of y, cut off
at the degree p of g. Unlike values at the roots of unity, these keep their digits at any scale:

    log(1 - t + t exp(y d)) = sum over n of a_n(t) d^n y^n
    M(y) = exp(y start + sum over n of a_n(t) y^n (the sum of d^n over the players))

M is the moment generating function of s. Each player of a subset multiplies it by the derivative of
its logarithm, the sum of a_n'(t) d^n y^n. A subset's index is then a sum of *monomials*
d_1^n_1 ... d_r^n_r in its players' moves, with factors that all subsets share. Such a factor is the
mean over t of a_n_1'(t) ... a_n_r'(t) times the mean of g's derivative of order n_1 + ... + n_r.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import uintp  # as an index, it spares Numba the test for a negative one
from numpy.polynomial.polynomial import polyder, polyval

from shapquad.arrays import Floats, Ints
from shapquad.core.subsets import all_subsets
from shapquad.indices import Index
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import fma, splat
from shapquad.products.blocks import LANES, get, put, zero_vectors
from shapquad.products.moves import (
    Loop,
    Movers,
    Profile,
    Projections,
    add_value,
    list_movers,
    move_of,
)
from shapquad.products.series import log_factor_series
from shapquad.products.spec import ValueSpec
from shapquad.quadrature import exact_node_count


class Polynomial(Profile):
    """g(s) = the sum of coefficients[q] s^q."""

    degree: int

    def __init__(self, coefficients: Floats) -> None:
        self._coefficients, self.degree = coefficients, len(coefficients) - 1
        self.nanoseconds = 0.4 * self.degree

    def __call__(self, projections: Floats) -> Floats:
        return np.asarray(polyval(projections, self._coefficients), np.float64)

    def size(self, reach: Floats) -> Floats:
        return Polynomial(abs(self._coefficients))(reach)

    def separated(self, first: Floats, second: Floats) -> list[tuple[Floats, Floats]]:
        """Taylor's series around `first`."""
        return [
            (
                Polynomial(np.asarray(polyder(self._coefficients, n)))(first),
                second**n / math.factorial(n),
            )
            for n in range(self.degree + 1)
        ]

    def loop(self, spec: ValueSpec, most_movers: int) -> Loop:
        p, monomials = self.degree, _monomials(spec.index, spec.order, self.degree)
        derivatives = self._coefficients * [float(math.factorial(q)) for q in range(p + 1)]
        counts = (p + 1) * most_movers, p + 1, p + 1, p + 1, len(monomials.degrees)
        scratch = _Scratch(*zero_vectors(*counts))
        # With a probability for each player, the a_n and their derivatives go with the players.
        ones = monomials._replace(
            logs=np.ones_like(monomials.logs), factors=np.ones_like(monomials.factors)
        )

        def add(pairs: Projections, movers: Movers, probabilities: Floats | None) -> None:
            if probabilities is None:
                _add_values(pairs, movers, derivatives, monomials, np.zeros((2, 0, 0)), scratch)
            else:
                _add_values(pairs, movers, derivatives, ones, _series_at(probabilities, p), scratch)

        return add


class _Monomials(NamedTuple):
    """The monomials of a subset, and the quadrature nodes that weigh them.

    Attributes:
        exponents, degrees: (n_monomials, order) each player's n, and their sum.
        logs: (n_nodes, p + 1) each a_n(t).
        factors: (n_nodes, n_monomials) the node's weight times the product of the a_n'(t).
    """

    exponents: Ints
    degrees: Ints
    logs: Floats
    factors: Floats


class _Scratch(NamedTuple):
    """Flat arrays of vectors.

    Attributes:
        powers, sums: (n_movers, p + 1) the powers of the moves, and their sums over the movers.
        logs, moments: At one node, n times the coefficient of y^n in log M, and that in M.
        factors: Each monomial's.
    """

    powers: Floats
    sums: Floats
    logs: Floats
    moments: Floats
    factors: Floats


def _series_at(t: Floats, degree: int) -> Floats:
    """(2, len(t), degree + 1): each a_n(t), and its derivative."""
    series = np.zeros((2, len(t), degree + 1))
    for n, term in enumerate(log_factor_series(degree), 1):
        series[:, :, n] = term(t), term.deriv()(t)
    return series


@lru_cache(maxsize=64)
def _monomials(index: Index, order: int, degree: int) -> _Monomials:
    """The rule is exact: no term has more than `degree` players, however many the model has."""
    nodes, weights = index.rule(exact_node_count(degree, order))
    exponents = np.diff(all_subsets(degree, order), axis=1, prepend=-1)
    logs, slopes = _series_at(nodes, degree)
    factors = np.ascontiguousarray(weights[:, None] * slopes[:, exponents].prod(axis=2))
    return _Monomials(np.ascontiguousarray(exponents), exponents.sum(axis=1), logs, factors)


@compiled
def _add_values(
    pairs: Projections,
    movers: Movers,
    derivatives: Floats,
    monomials: _Monomials,
    by_player: Floats,
    scratch: _Scratch,
) -> None:
    """`derivatives` are those of g at 0. For a gradient, `by_player` is from `_series_at`."""
    n_blocks, order, width = len(pairs.output_starts) - 1, len(movers.ranks), len(derivatives)
    powers = scratch.powers
    for other in range(len(pairs.weights)):
        n_movers = list_movers(pairs, other, movers)
        for block in range(n_blocks if n_movers >= order else 0):
            for n in range(width):
                put(scratch.sums, n, splat(0.0, LANES))
            for mover in range(n_movers):
                power = move = move_of(pairs, other, block, movers, mover)
                for n in range(1, width):
                    summed = kept = power
                    if by_player.shape[1]:
                        summed = power * by_player[0, movers.players[mover], n]
                        kept = power * by_player[1, movers.players[mover], n]
                    put(scratch.sums, n, get(scratch.sums, n) + summed)
                    put(powers, mover * width + n, kept)
                    power *= move
            _weigh_monomials(pairs, other, block, derivatives, monomials, scratch)
            for subset in range(movers.n_subsets[n_movers]):
                value = splat(0.0, LANES)
                if order == 1:
                    for n in range(1, width):
                        factor = get(scratch.factors, n - 1)
                        value = fma(factor, get(powers, subset * width + n), value)
                else:
                    for monomial in range(len(monomials.degrees)):
                        term = get(scratch.factors, monomial)
                        for member in range(order):
                            first = movers.subsets[uintp(subset), uintp(member)] * width
                            n = monomials.exponents[uintp(monomial), uintp(member)]
                            term *= get(powers, first + n)
                        value += term
                add_value(pairs, block, movers, subset, value)


@inlined
def _weigh_monomials(
    pairs: Projections,
    other: int,
    block: int,
    derivatives: Floats,
    monomials: _Monomials,
    scratch: _Scratch,
) -> None:
    """Fill `scratch.factors`. M' = (log M)' M gives each moment from those before it."""
    width, order = len(derivatives), monomials.exponents.shape[1]
    start = get(pairs.starts, other * (len(pairs.output_starts) - 1) + block)
    for monomial in range(len(monomials.degrees)):
        put(scratch.factors, monomial, splat(0.0, LANES))
    put(scratch.moments, 0, splat(pairs.weights[other], LANES))
    for node in range(len(monomials.logs)):
        for m in range(1, width - order):
            log = get(scratch.sums, m) * (m * monomials.logs[node, m])
            put(scratch.logs, m, log + start if m == 1 else log)
            moment = splat(0.0, LANES)
            for n in range(1, m + 1):
                moment = fma(get(scratch.logs, n), get(scratch.moments, m - n), moment)
            put(scratch.moments, m, moment * (1.0 / m))
        for monomial in range(len(monomials.degrees)):
            total, m = get(scratch.factors, monomial), monomials.degrees[monomial]
            for q in range(m, width):
                if derivatives[q] != 0.0:
                    factor = derivatives[q] * monomials.factors[node, monomial]
                    total = fma(get(scratch.moments, q - m), factor, total)
            put(scratch.factors, monomial, total)
