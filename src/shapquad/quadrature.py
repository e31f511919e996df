"""Gauss rules on [0, 1], and a bound on their error for products of straight lines."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints

# Up to this many nodes, NumPy's dense eigensolver takes less time than importing SciPy's.
_MOST_NODES_WITHOUT_SCIPY = 400
# Newton's method starts from eigenvalues, so it ends after one or two steps unless a parameter is
# so small that the first node lies far below their rounding error.
_MOST_NEWTON_STEPS = 12
# With its larger parameter outside this range, a Beta measure is one or two atoms in float64.
_PARAMETER_RANGE = (1e-20, 1e20)
# Smaller parameters are raised to this, which moves no mass that a sum could show.
_SMALLEST_PARAMETER = 1e-120
_SMALLEST_NODE = 1e-150  # below any true node: it only keeps Newton's iterates positive


class Rule(NamedTuple):
    """Nodes t in (0, 1) and weights that sum to 1: the mean of f is sum(weights * f(nodes))."""

    nodes: Floats
    weights: Floats


class WideRule(NamedTuple):
    """A rule whose nodes and weights all have small relative errors, for steep integrands.

    Attributes:
        offsets: Each node minus the nearer end of [0, 1]: t, or else t - 1.
        mantissas, exponents: The weights are mantissa * 2^exponent, which cannot underflow.
    """

    offsets: Floats
    mantissas: Floats
    exponents: Ints


def widen(rule: Rule) -> WideRule:
    return WideRule(rule.nodes - (rule.nodes > 0.5), *np.frexp(rule.weights))


def exact_node_count(n_players: int, order: int = 1) -> int:
    """The fewest Gauss nodes that are exact for a product over `n_players` players.

    The integrand has degree n_players - order, and q nodes are exact up to degree 2q - 1.
    """
    return max(1, (n_players - order + 2) // 2)


@lru_cache(maxsize=512)
def gauss_rule(n_nodes: int, alpha: float = 1.0, beta: float = 1.0) -> Rule:
    """The Gauss rule for the density proportional to t^(beta - 1) (1 - t)^(alpha - 1)."""
    offsets, mantissas, exponents = wide_gauss_rule(n_nodes, alpha, beta)
    nodes = np.minimum(offsets + (offsets < 0), np.nextafter(1, 0))
    rule = Rule(nodes, np.ldexp(mantissas, exponents))
    for array in rule:
        array.flags.writeable = False
    return rule


@lru_cache(maxsize=16)
def wide_gauss_rule(n_nodes: int, alpha: float, beta: float) -> WideRule:
    """`gauss_rule`, before its nodes near 1 and its tiny weights lose digits in float64."""
    larger = max(alpha, beta)
    clipped = min(max(larger, _PARAMETER_RANGE[0]), _PARAMETER_RANGE[1])
    if clipped != larger:
        alpha, beta = alpha / larger * clipped, beta / larger * clipped
    # Float64 is finest near 0, so work with the end that holds more mass there.
    near, far = (max(parameter, _SMALLEST_PARAMETER) for parameter in sorted((alpha, beta)))
    from_near, from_far = _recurrence(n_nodes, near, far), _recurrence(n_nodes, far, near)
    guesses = _eigenvalues(from_near)
    is_near = guesses <= 0.5
    distances, mantissas, exponents = _polish(
        np.where(is_near, guesses, 1 - guesses),
        is_near.astype(np.intp),
        np.stack([from_far, from_near], axis=1),
    )
    offsets = np.where(is_near == (beta <= alpha), distances, -distances)
    ascending = np.lexsort((offsets, offsets < 0))
    mantissas /= np.ldexp(mantissas, exponents).sum()
    rule = WideRule(offsets[ascending], mantissas[ascending], exponents[ascending])
    for array in rule:
        array.flags.writeable = False
    return rule


def certificate(n_nodes: int, tolerance: float, is_complex: bool = False) -> tuple[float, float]:
    """(slope, allowance) such that `n_nodes` Gauss nodes suffice if slope * A + L <= allowance.

    Take factors z + t (o - z) with m = max(|o|, |z|), A >= sum(|o - z| / m) and L >= sum(log m).
    On the ellipse with foci 0 and 1 and axes that add up to rho, their product is at most
    M = exp(slope * A + L), where slope = (rho + 1 / rho) / 4 - 1 / 2. So a polynomial of degree
    2q - 1 comes within 2 M rho^(1 - 2q) / (rho - 1) of it (Bernstein), and the Gauss rule of any
    probability measure errs by at most twice that. This picks the rho that admits the largest A.

    A complex factor can also grow across the ellipse, so its slope is (rho - 1 / rho) / 4.
    """
    log_rho = np.geomspace(1e-4, 50, 256)
    slopes = np.sinh(log_rho) / 2 if is_complex else np.sinh(log_rho / 2) ** 2
    allowances = np.log(tolerance / 4) + np.log(np.expm1(log_rho)) + (2 * n_nodes - 1) * log_rho
    best = np.argmax(allowances / slopes)
    return float(slopes[best]), float(allowances[best])


def _recurrence(n_nodes: int, near: float, far: float) -> Floats:
    """The 2 n_nodes numbers c that define the density t^(near - 1) (1 - t)^(far - 1).

    Its orthonormal polynomials p_k, and those of t times it, r_k, obey
    p_k = c[2k] r_k + c[2k - 1] r_(k-1) and t r_k = c[2k + 1] p_(k+1) + c[2k] p_k.
    Unlike the three-term recurrence this never subtracts from t, so small nodes keep their digits.
    """
    k, total = np.arange(n_nodes), near + far
    squares = np.empty(2 * n_nodes)
    squares[0::2] = (k + near) / (2 * k + total)
    squares[2::2] *= (k[:-1] + total) / (2 * k[:-1] + 1 + total)
    squares[1::2] = (k + far) / (2 * k + total) * (k + 1) / (2 * k + 1 + total)
    return np.sqrt(squares)


def _eigenvalues(recurrence: Floats) -> Floats:
    """The nodes by Golub and Welsch's method, each as accurate as the largest is."""
    even, odd = recurrence[0::2], recurrence[1:-1:2]
    diagonal, beside = even**2 + np.append(0.0, odd**2), even[:-1] * odd
    if len(diagonal) <= _MOST_NODES_WITHOUT_SCIPY:
        return np.linalg.eigvalsh(np.diag(diagonal) + np.diag(beside, -1))
    from scipy.linalg import eigvalsh_tridiagonal

    return eigvalsh_tridiagonal(diagonal, beside, lapack_driver="sterf")


def _polish(points: Floats, side: Ints, recurrences: Floats) -> tuple[Floats, Floats, Ints]:
    """Refine each point to a root of p_n for the recurrence of its side, and find its weight."""
    mantissas, exponents = np.empty(len(points)), np.empty(len(points), np.int64)
    points = np.maximum(points, _SMALLEST_NODE)
    pending = np.arange(len(points))
    for _ in range(_MOST_NEWTON_STEPS):
        steps, mantissas[pending], exponents[pending] = _evaluate(
            points[pending], side[pending], recurrences
        )
        points[pending] = np.maximum(points[pending] - steps, _SMALLEST_NODE)
        # The recurrence's own rounding error grows about as the square root of its length.
        pending = pending[np.abs(steps) > 1e-15 * len(points) ** 0.5 * points[pending]]
        if len(pending) == 0:
            break
    return points, mantissas, exponents


def _evaluate(points: Floats, side: Ints, recurrences: Floats) -> tuple[Floats, Floats, Ints]:
    """Newton's step p_n / p_n', and the weight 1 / sum(p_k^2 for k < n) as mantissa, exponent."""
    nudge = 1e-30 * points  # a tiny imaginary part carries the derivative along
    t = points + 1j * nudge
    p, r = np.ones_like(t), np.zeros_like(t)
    squares, exponents = np.zeros(len(t)), np.zeros(len(t), np.int64)
    odd = np.zeros(len(t))
    for evens, odds in zip(recurrences[0::2], recurrences[1::2], strict=True):
        squares += p.real**2
        halvings = np.frexp(squares)[1] >> 1
        scale = np.ldexp(1.0, -halvings)
        squares *= scale * scale
        exponents -= 2 * halvings
        even = evens[side]
        r = (p - odd * r) * (scale / even)
        odd = odds[side]
        p = (t * r - (even * scale) * p) * (1 / odd)
    return p.real / p.imag * nudge, 1 / squares, exponents
