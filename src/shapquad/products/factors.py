"""The arithmetic of one factor, for every device.

Each function is plain Python over `+ - * /`, comparisons, `fma`, `select`, `absolute` and `decay`,
so it holds for one number as it does for a vector.

A built-in kernel's factor is exp(-distance). A player has the factor o if present and z if absent.
Both are divided by the larger one, whose logarithm is summed separately. So every factor is in
[0, 1], a player takes one exponential, and a partial product underflows only if the whole one does.
"""

from shapquad.jit.compiling import inlined
from shapquad.jit.vector_maths import LEAST_DECAY, absolute, decay
from shapquad.jit.vectors import Vector, fma, select

RBF, LAPLACIAN, CHI2, LOG_LINEAR = range(4)
KERNEL_CODES = {"rbf": RBF, "laplacian": LAPLACIAN, "chi2": CHI2, "log-linear": LOG_LINEAR}


@inlined
def add_distance(total: Vector, kernel: int, rate: float, x: float, centre: Vector) -> Vector:
    """`total` plus one column's distance, which is -log of its factor."""
    gap = centre - x
    if kernel == RBF:
        return fma(gap * rate, gap, total)
    if kernel == LAPLACIAN:
        return fma(absolute(gap), rate, total)
    if kernel == CHI2:
        both = centre + x
        return fma(gap * rate, gap / select(both > 0.0, both, 1.0), total)
    return fma(gap, rate, total)


@inlined
def scaled_factors(to_present: Vector, to_absent: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """From a player's distances: z / m, (o - z) / m, |o - z| / m and -log m, for m = max(o, z)."""
    ratio, size = decay(absolute(to_present - to_absent))
    rises = to_present < to_absent
    return (
        select(rises, ratio, 1.0),
        select(rises, size, 0.0 - size),
        size,
        select(rises, to_present, to_absent),
    )


@inlined
def common_factor(distance: Vector) -> Vector:
    """exp(-distance), which is not finite if it overflows."""
    return decay(select(distance < LEAST_DECAY, LEAST_DECAY, distance))[0]


@inlined
def expected_factor(absent: Vector, change: Vector, t: float) -> Vector:
    """b(t) = z + t (o - z): the mean factor of a player who is present with probability t."""
    return absent + t * change
