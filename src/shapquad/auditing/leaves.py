"""TreeSHAP's polynomial form in exact fractions: the path-dependent game of each leaf."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from math import factorial
from typing import NamedTuple

from shapquad.arrays import Ints, Matrix
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.trees import paths

Edge = tuple[int, bool]  # a split, and whether the path goes left there
# For each player on a path: the share z of the weight that follows the path while the player is
# absent, and whether the row meets all the player's conditions.
Factors = dict[int, tuple[Fraction, bool]]


class LeafShares(NamedTuple):
    """A leaf with its path, and the shares of its value for the base value and for each player."""

    node: int
    edges: tuple[Edge, ...]
    is_reached: bool
    base: Fraction
    shares: dict[int, Fraction]


class PathDependentLeaves:
    """One encoded row, where `players` owns the form's columns."""

    def __init__(self, form: TreeEnsemble, players: Ints, row: Matrix) -> None:
        self._form, self._players, self._goes_left = form, players, paths.goes_left(form, row)

    def of_tree(self, root: int) -> Iterator[LeafShares]:
        """A tree's leaves from left to right."""
        form = self._form
        pending: list[tuple[int, tuple[Edge, ...], Factors]] = [(root, (), {})]
        while pending:
            node, edges, factors = pending.pop()
            if form.left[node] == LEAF:
                is_reached = all(is_met for _, is_met in factors.values())
                yield LeafShares(node, edges, is_reached, *_leaf_shares(factors))
                continue
            left, right = root + int(form.left[node]), root + int(form.right[node])
            total = Fraction(form.cover[left]) + Fraction(form.cover[right])
            player = int(self._players[form.feature[node]])
            z, is_met = factors.get(player, (Fraction(1), True))
            for child, is_left in ((right, False), (left, True)):
                share = Fraction(form.cover[child]) / total if total else Fraction(1, 2)
                factor = z * share, is_met and bool(self._goes_left[node]) == is_left
                pending.append((child, (*edges, (node, is_left)), {**factors, player: factor}))


def _leaf_shares(factors: Factors) -> tuple[Fraction, dict[int, Fraction]]:
    """The shares of a leaf's value that go to the base value, and to each player.

    With o = 1 for a player whose conditions are met and else 0, P(y) is the product of z + o y over
    the d players. A player gets (o - z) * the sum over k of k! (d - 1 - k)! / d! times the
    coefficient of y^k in P / (z + o y).

    Fractions would spend their time on common divisors, so P is `scale` times a polynomial of
    integers: a met player's factor is (n + m y) / m, where z = n / m.
    """
    d, scale, polynomial = len(factors), Fraction(1), [1]
    for z, is_met in factors.values():
        n, m = z.as_integer_ratio()
        scale *= Fraction(1, m) if is_met else z
        if is_met:
            shifted = zip([*polynomial, 0], [0, *polynomial], strict=True)
            polynomial = [n * same + m * lower for same, lower in shifted]
    unit = scale / factorial(d)
    # With e[k] = k! (d - k)! P[k] and u[k] = k! (d - 1 - k)! Q[k], the product P = (n + m y) Q
    # reads e[k] = n (d - k) u[k] + m k u[k - 1]. So dividing needs no product of two long numbers.
    weighted = [each * factorial(k) * factorial(d - k) for k, each in enumerate(polynomial)]
    # An unmet player's factor is the constant z, which cancels against o - z: all get the same.
    unmet_part = -unit * sum(each // (d - k) for k, each in enumerate(weighted[:d]))
    parts = dict.fromkeys(factors, unmet_part)
    for player, (z, is_met) in factors.items():
        if is_met:
            n, m = z.as_integer_ratio()
            term = total = 0
            for k in range(len(weighted) - 1, 0, -1):
                term = (weighted[k] - n * (d - k) * term) // (m * k)
                total += term
            parts[player] = unit * ((m - n) * total)
    return scale * polynomial[0], parts
