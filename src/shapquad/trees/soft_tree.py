"""The arithmetic of one split of the soft tree, for numbers and vectors alike.

When each player is present with probability t, a row goes left with some chance p. For a split on
player j with left share w, let z be the product of the shares of j's earlier edges on the path,
and o be 1 if the row obeyed all of those edges, else 0. Then

    s = o * (goes_left - w)         p = w + s * u
    down:  c_left = c * p           c_right = c - c_left      c is the chance of reaching the split
    up:    G = G_right + p * (G_left - G_right)               G is the expected leaf value below it

and the split adds s * du * c * (G_left - G_right) to dF/dt_j. No division depends on the row, and
c and G are convex combinations, so depth does no harm.
"""

from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import Vector, fma

# Added to t, this turns the 0/0 at z = t = 0 into its limit and changes no other quotient.
_TINY = 1e-300


@inlined
def presence(z: float, t: Vector) -> tuple[Vector, Vector]:
    """u, the chance that the player is present given that the row got here, and du/dt.

    u = t / (z (1 - t) + t) and du = z / (z (1 - t) + t)^2.
    """
    scale = 1.0 / (z * (1.0 - t) + (t + _TINY))
    return (t + _TINY) * scale, z * scale * scale


@inlined
def descend(reach: Vector, chance_left: Vector) -> tuple[Vector, Vector]:
    """c_left and c_right, from c and p."""
    reach_left = reach * chance_left
    return reach_left, reach - reach_left


@inlined
def ascend(chance_left: Vector, left: Vector, right: Vector) -> tuple[Vector, Vector]:
    """G and G_left - G_right, from p, G_left and G_right."""
    gap = left - right
    return fma(chance_left, gap, right), gap


@inlined
def partner_factors(z: float, t: float) -> tuple[float, float]:
    """d/dt of log(z (1 - t) + o t), a player's factor in c, for o = 1 and for o = 0.

    A split's term, times this for other players on the path above, is its term in their
    interaction.
    """
    return (1.0 - z) / (z * (1.0 - t) + t), -1.0 / (1.0 - t)
