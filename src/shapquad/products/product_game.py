"""Product games given by their factors."""

from __future__ import annotations

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats
from shapquad.data.label_order import labels_of, require_same_order
from shapquad.indices import BetaShapley, Index, Shapley, require_index
from shapquad.lazy import load
from shapquad.models.products import finite_numbers
from shapquad.quadrature import WideRule, exact_node_count, wide_gauss_rule, widen

_SHAPLEY = Shapley()
# The time to compute a rule is quadratic in its size, and about a minute at this size.
_MOST_NODES = 25_000


def product_game(
    present: ArrayLike,
    absent: ArrayLike = 1.0,
    *,
    index: Index = _SHAPLEY,
    nodes: int | None = None,
) -> Floats:
    """Each player's value in the game v(S) = prod(present[S]) * prod(absent[not S]).

    Args:
        present, absent: Each player's factor when it is in the coalition and when it is not. They
            broadcast to `(..., d)`, a batch of games with d players. Any finite numbers will do.
        index: `Shapley()`, `BetaShapley(alpha, beta)` or `Banzhaf(p)`.
        nodes: The size of the quadrature rule. By default it is exact, with about d / 2 nodes.

    Returns:
        The values, `(..., d)`. One that is beyond float64's range is infinite.
    """
    require_index(index)
    if nodes is not None and (not isinstance(nodes, Integral) or isinstance(nodes, bool)):
        raise TypeError(f"nodes must be a whole number or None, not {nodes!r}.")
    if nodes is not None and nodes < 1:
        raise ValueError(f"nodes must be at least 1, not {nodes}.")
    factors = finite_numbers("present", present), finite_numbers("absent", absent)
    for axis in range(-min(each.ndim for each in factors), 0):  # those that broadcasting pairs
        require_same_order("absent", absent, labels_of(present, axis), axis, owner="present")
    try:
        o, z = np.broadcast_arrays(*factors)
    except ValueError:
        raise ValueError(
            f"present has shape {factors[0].shape} and absent {factors[1].shape}, which do not "
            f"broadcast together."
        ) from None
    if o.ndim == 0:
        raise ValueError("present must hold one factor for each player, not a single number.")
    if o.size == 0:
        return np.zeros(o.shape)

    n_players = o.shape[-1]
    n_nodes = exact_node_count(int((o != z).sum(axis=-1).max()))  # null players add no degree
    n_nodes = n_nodes if nodes is None else min(int(nodes), n_nodes)
    rule, singletons = _wide_rule(index.measure(1, 1), n_nodes), np.arange(n_players).reshape(-1, 1)
    loop = load("shapquad.products.factor_loop")  # only now, because it imports Numba
    values = loop.game_values(o.reshape(-1, n_players), z.reshape(-1, n_players), rule, singletons)
    if np.isnan(values).any():
        raise ValueError(
            "These values are differences of numbers beyond float64's range. Divide a player's two "
            "factors by a constant, which divides all values by it."
        )
    return values.reshape(o.shape)


def _wide_rule(index: Index, n_nodes: int) -> WideRule:
    if not isinstance(index, Shapley | BetaShapley):
        return widen(index.rule(n_nodes))
    if n_nodes > _MOST_NODES:
        raise ValueError(
            f"This game's rule would have {n_nodes:,} nodes, and the limit is {_MOST_NODES:,}. "
            f"Pass nodes=: for d factors between 0 and 1, 4 sqrt(d) nodes reach rounding error."
        )
    if isinstance(index, Shapley):
        return wide_gauss_rule(n_nodes, 1.0, 1.0)
    return wide_gauss_rule(n_nodes, float(index.alpha), float(index.beta))
