"""Product games whose factors are *phases*: z = exp(i angle) for a present player, and else 1.

The index of a subset T is the mean over t of

    product over all players of (1 + t (z - 1))  *  product over T of (z - 1) / (1 + t (z - 1))

No factor exceeds 1 in modulus. A complex vector is a pair of vectors, real and imaginary.

As 1 + (1 - t) (z - 1) = z conj(1 + t (z - 1)), that term at the *mirror image* 1 - t is its
conjugate at t, times (-1)^|T| and all the z. So a symmetric rule takes only half of its nodes.
"""

import math
from typing import TypeAlias

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import Vector, fma, load, splat, store

Complex: TypeAlias = tuple[Vector, Vector]

# Keeps a mean factor off 0, so that it can be divided out again. Its square is still a float64.
_NEARLY_ZERO = 1e-100
_ROUNDER = 1.5 * 2.0**52  # adding this and taking it away again rounds to a whole number
_PI_REMAINDER = 1.2246467991473532e-16  # pi less its nearest float64
# Taylor's series of sin(h) / h and cos(h) in h^2, highest first. Up to pi / 2 they miss by 2e-17.
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(10, -1, -1))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(10, -1, -1))


@inlined
def get_complex(array: Floats, position: int, lanes: int) -> Complex:
    return load(array, 2 * position * lanes, lanes), load(array, (2 * position + 1) * lanes, lanes)


@inlined
def put_complex(array: Floats, position: int, number: Complex, lanes: int) -> None:
    store(array, 2 * position * lanes, number[0])
    store(array, (2 * position + 1) * lanes, number[1])


@inlined
def times(a: Complex, b: Complex) -> Complex:
    return fma(a[0], b[0], a[1] * b[1] * -1.0), fma(a[0], b[1], a[1] * b[0])


@inlined
def phase_change(angle: Vector) -> Complex:
    """z - 1 = (-2 sin(h)^2, 2 sin(h) cos(h)) for half the angle h.

    This form keeps a small angle's digits. Both parts have the period pi in h.
    """
    half = angle * 0.5
    turns = fma(half, 1 / math.pi, _ROUNDER) - _ROUNDER
    half = fma(turns, -_PI_REMAINDER, fma(turns, -math.pi, half))
    square = half * half
    sine, cosine = fma(square, _SINE[0], _SINE[1]), fma(square, _COSINE[0], _COSINE[1])
    for k in range(2, len(_SINE)):
        sine, cosine = fma(sine, square, _SINE[k]), fma(cosine, square, _COSINE[k])
    sine *= half
    return sine * sine * -2.0, sine * cosine * 2.0


@inlined
def weighted(start: Complex, end: Complex, weight: float, mirror_weight: float) -> Complex:
    """weight * start + mirror_weight * conj(end), with which a node's product begins.

    The game's worth is `start` with no player and `end` with all. Only imaginary parts count, and
    Im(end conj(term)) = -Im(conj(end) term), so this also adds the term at the mirror image.
    """
    real = fma(end[0], mirror_weight, start[0] * weight)
    return real, fma(end[1], -mirror_weight, start[1] * weight)


@inlined
def take_factor(product: Complex, change: Complex, t: float) -> tuple[Complex, Complex]:
    """The product times 1 + t (z - 1), and the player's *ratio*, (z - 1) / (1 + t (z - 1))."""
    mean = fma(change[0], t, 1.0), fma(change[1], t, _NEARLY_ZERO)
    inverse = 1.0 / fma(mean[0], mean[0], mean[1] * mean[1])
    return times(product, mean), times(change, (mean[0] * inverse, mean[1] * inverse * -1.0))


@inlined
def subset_integral(
    ratios: Floats, n_players: int, n_nodes: int, subsets: Ints, subset: int, lanes: int
) -> Vector:
    """The imaginary part of a subset's index.

    `ratios` is (n_players + 1, n_nodes), with the weighted product of all factors last.
    """
    total, order = splat(0.0, lanes), subsets.shape[1]
    for node in range(n_nodes):
        product = get_complex(ratios, n_players * n_nodes + node, lanes)
        if order == 0:
            total += product[1]
            continue
        for member in range(order - 1):
            product = times(
                product, get_complex(ratios, subsets[subset, member] * n_nodes + node, lanes)
            )
        total += times(
            product, get_complex(ratios, subsets[subset, order - 1] * n_nodes + node, lanes)
        )[1]
    return total
