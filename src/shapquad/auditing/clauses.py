"""The interventional game of each leaf, in exact fractions.

Against one background row, a hybrid reaches a leaf if some players are present and some others are
absent. That is a *clause*. Sets of players and of background rows are the bits of Python integers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from math import factorial, lcm

import numpy as np

from shapquad.arrays import Floats
from shapquad.auditing.leaves import Edge, LeafShares
from shapquad.core.pair_games import LANE_BITS
from shapquad.core.prepared import PreparedModel
from shapquad.core.probing import encode_hybrids
from shapquad.data import Table
from shapquad.data.hybrids import Hybrids
from shapquad.errors import TooLargeError, UnsupportedModelError
from shapquad.lazy import load
from shapquad.models.trees import LEAF, TreeEnsemble

MOST_CLAUSES = 5_000_000  # So many, over all nodes, take about a minute.

# The background rows, for each pair of the players that must be present and those that must not.
Clauses = dict[tuple[int, int], int]


class InterventionalLeaves:
    """One row's `inputs` against the model's background, whose rows have these `weights`."""

    def __init__(self, model: PreparedModel, inputs: Table, weights: Floats) -> None:
        assert isinstance(model.reading.form, TreeEnsemble)
        assert model.background is not None
        assert model.background_inputs is not None
        self._form, self._encode = model.reading.form, model.reading.inputs.encode
        self._routed = load("shapquad.dependence.trees").RoutedTrees(self._form)
        self._hybrids = Hybrids(inputs, model.background_inputs, model.features.of_input)
        self._n_rows, self._n_features = len(weights), model.features.count
        self._everyone, self._n_clauses = (1 << len(weights)) - 1, 0
        self._own = self._routed.left_bits(self._encode(inputs))[:, 0] & 1 == 1
        self._bits = {0: self._routed.left_bits(model.background.rows)}

        mixed, single = model.dependencies.mixed(), model.dependencies.of_column.tolist()
        self._players = [_as_bits(mixed.get(column, [one])) for column, one in enumerate(single)]
        if any(len(players) > LANE_BITS for players in mixed.values()):
            raise UnsupportedModelError(
                f"Cannot audit this model: one of its columns is made from more than {LANE_BITS} "
                f"features. Put some of those in one group, with groups=."
            )
        # The weights as whole numbers, and for each binary digit of those the rows that have it.
        ratios = [Fraction(weight) for weight in weights.tolist()]
        unit = lcm(*(ratio.denominator for ratio in ratios))
        whole = [int(ratio * unit) for ratio in ratios]
        self._total, digits = sum(whole), range(max(whole).bit_length())
        planes = ([weight >> digit & 1 for weight in whole] for digit in digits)
        self._planes = [(d, _packed(own)) for d, own in enumerate(planes) if any(own)]

    def of_tree(self, root: int) -> Iterator[LeafShares]:
        """A tree's leaves from left to right."""
        form = self._form
        pending: list[tuple[int, tuple[Edge, ...], Clauses]] = [
            (root, (), {(0, 0): self._everyone})
        ]
        while pending:
            node, edges, clauses = pending.pop()
            if form.left[node] == LEAF:
                yield self._leaf(node, edges, clauses)
                continue
            left, right = self._split(node, clauses)
            pending.append((root + int(form.right[node]), (*edges, (node, False)), right))
            pending.append((root + int(form.left[node]), (*edges, (node, True)), left))

    def _split(self, node: int, clauses: Clauses) -> tuple[Clauses, Clauses]:
        """A row's clause decides on one more player for as long as its way is open."""
        players = self._players[self._form.feature[node]]
        choices = [0]
        for player in _members(players):
            choices += [choice | 1 << player for choice in choices]
        goes_left = {choice: self._going_left(node, choice, players) for choice in choices}
        sides: tuple[Clauses, Clauses] = defaultdict(int), defaultdict(int)
        undecided = [(*clause, rows) for clause, rows in clauses.items()]
        while undecided:
            present, absent, rows = undecided.pop()
            always = never = rows
            for choice, left in goes_left.items():
                if not (choice & absent or present & players & ~choice):
                    always, never = always & left, never & ~left
            for side, own in zip(sides, (always, never), strict=True):
                if own:
                    side[present, absent] |= own
            if rest := rows & ~(always | never):
                free = players & ~(present | absent)
                player = free & -free
                undecided += [(present | player, absent, rest), (present, absent | player, rest)]
        self._n_clauses += len(sides[0]) + len(sides[1])
        if self._n_clauses > MOST_CLAUSES:
            raise TooLargeError(
                "These trees are too large to audit in fractions against this background. Audit "
                "some of them, as with trees=range(10), or use fewer background rows."
            )
        return sides

    def _going_left(self, node: int, present: int, players: int) -> int:
        """The background rows whose hybrid goes left, with these of the split's players present."""
        condition = self._routed.condition_of[node]
        if present == players:
            return self._everyone if self._own[condition] else 0
        if present not in self._bits:
            donors, is_present = np.arange(self._n_rows), np.zeros(self._n_features, bool)
            is_present[list(_members(present))] = True
            coalitions = np.tile(is_present, (self._n_rows, 1))
            table = self._hybrids.table(np.zeros_like(donors), donors, coalitions)
            self._bits[present] = self._routed.left_bits(encode_hybrids(self._encode, table))
        return int.from_bytes(self._bits[present][condition].astype("<i8").tobytes(), "little")

    def _leaf(self, node: int, edges: tuple[Edge, ...], clauses: Clauses) -> LeafShares:
        """A clause with a present and b absent players gives each present one
        (a - 1)! b! / (a + b)! of its weight, and takes a! (b - 1)! / (a + b)! from each absent one.
        """
        on_path = 0
        for split, _ in edges:
            on_path |= self._players[self._form.feature[split]]
        unit, base, parts = factorial(on_path.bit_count()), 0, dict.fromkeys(_members(on_path), 0)
        for (present, absent), rows in clauses.items():
            weight = sum((rows & plane).bit_count() << digit for digit, plane in self._planes)
            a, b = present.bit_count(), absent.bit_count()
            common = weight * unit * factorial(a) * factorial(b)
            base += 0 if a else weight
            for members, count in ((present, a), (absent, -b)):
                part = count and common // (count * factorial(a + b))
                for player in _members(members):
                    parts[player] += part
        shares = {player: Fraction(part, unit * self._total) for player, part in parts.items()}
        is_reached = all(self._own[self._routed.condition_of[at]] == side for at, side in edges)
        return LeafShares(node, edges, is_reached, Fraction(base, self._total), shares)


def _as_bits(players: tuple[int, ...] | list[int]) -> int:
    return sum(1 << player for player in players)


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def _packed(flags: list[int]) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
