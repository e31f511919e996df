"""Vector leaves that are too many to lay out at once.

The loops read one scalar tree for each output, which with its plan can take ten times the memory of
the leaves. Beyond a budget, the outputs go in batches that are laid out again for each use.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.core.game import Background, Game, Solver
from shapquad.core.subsets import distinct_subsets, find_subsets
from shapquad.core.threads import (
    in_steps,
)
from shapquad.indices import Index
from shapquad.models.trees import TreeEnsemble
from shapquad.trees.flattening import distinct_conditions
from shapquad.trees.forest import Forest
from shapquad.trees.game import ForestGame

# Splits are kept up to this size plus a share of the leaves' own. With their plans they take up to
# four times as much, which is a call's 256 MB and one more copy of the leaves.
_BYTES_TO_KEEP = 64 * 2**20
_SHARE_OF_LEAVES_TO_KEEP = 0.25
# A batch of this size and its plan leave most of a call's 256 MB to the tables and the chunks.
_BYTES_PER_BATCH = 16 * 2**20


def batched_if_large(
    trees: TreeEnsemble,
    players: Ints,
    n_players: int,
    background: Background | None,
) -> Game:
    """The trees' game, which keeps all of its splits if the budget allows."""
    numbered = distinct_conditions(trees)
    lay_out = partial(Forest, players=players, n_players=n_players, numbered=numbered)
    budget = _BYTES_TO_KEEP + _SHARE_OF_LEAVES_TO_KEEP * trees.value.nbytes
    forest = lay_out(trees, enough_bytes=budget)
    if forest.width == trees.value.shape[1]:
        return ForestGame(forest, background)
    # Keeping a few of the outputs would cost the whole budget, and save little of the time.
    kept = forest if 2 * forest.width > trees.value.shape[1] else None
    del forest
    return BatchedGame(trees, lay_out, kept, background)


class _Batch(NamedTuple):
    """Some columns of the leaves, as trees of their own, and the outputs that they add to."""

    trees: TreeEnsemble
    outputs: slice
    base_value: Floats
    kept: ForestGame | None


class BatchedGame(Game):
    """The sum of the batches' games. They share outputs only if trees start at different ones."""

    def __init__(
        self,
        trees: TreeEnsemble,
        lay_out: Callable[..., Forest],
        kept: Forest | None,
        background: Background | None,
    ) -> None:
        """`kept` is a first batch that is laid out already, with its part of the base value."""
        self._lay_out, self._background = lay_out, background
        self._constant = trees.base_value.copy()
        self._constant[: kept.n_outputs if kept else 0] = 0.0
        self.base_value, self.magnitude = self._constant.copy(), abs(self._constant)
        self.batches: list[_Batch] = []
        self.longest_product, first, used = 0, 0, []
        while first < trees.value.shape[1]:
            rest = trees.leaf_columns(slice(first, None))
            forest = kept or lay_out(rest, enough_bytes=_BYTES_PER_BATCH)
            game = ForestGame(forest, background)
            own, outputs = (
                rest.leaf_columns(slice(forest.width)),
                slice(first, first + forest.n_outputs),
            )
            self.batches.append(_Batch(own, outputs, game.base_value, game if kept else None))
            self.base_value[outputs] += game.base_value
            self.magnitude[outputs] += game.magnitude
            self.longest_product = max(self.longest_product or 0, forest.most_players)
            used.append(forest.subsets(1))
            self.name, self.n_players = game.name, forest.n_players
            first, kept = first + forest.width, None
            del forest, game  # before the next is laid out
        self._subsets = {1: distinct_subsets(np.concatenate(used), self.n_players)}

    def game_of(self, batch: _Batch) -> ForestGame:
        if batch.kept:
            return batch.kept
        forest = self._lay_out(batch.trees)
        return ForestGame(forest, self._background, batch.base_value)

    def predict(self, rows: Matrix) -> Floats:
        total = np.tile(self._constant, (len(rows), 1))
        for batch in in_steps(self.batches):
            total[:, batch.outputs] += self.game_of(batch).predict(rows)
        return total

    def subsets(self, order: int) -> Ints:
        """Those that any batch lists."""
        if order not in self._subsets:
            found: Ints = np.zeros((0, order), np.int64)
            for batch in self.batches:
                own = self.game_of(batch).subsets(order)
                found = distinct_subsets(np.concatenate([found, own]), self.n_players)
            self._subsets[order] = found
        return self._subsets[order]

    def count_subsets(self, order: int) -> int:
        return len(self.subsets(order))

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return _BatchedSolver(self, index, order, n_rows)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        value = np.tile(self._constant, (len(rows), 1))
        gradient = np.zeros((len(rows), self.n_players, len(self._constant)))
        for batch in in_steps(self.batches):
            own = self.game_of(batch).gradient(rows, probabilities)
            value[:, batch.outputs] += own[0]
            gradient[:, :, batch.outputs] += own[1]
        return value, gradient


class _BatchedSolver(Solver):
    def __init__(self, game: BatchedGame, index: Index, order: int, n_rows: int) -> None:
        self._game, self._request = game, (index, order, n_rows)
        self.subsets = game.subsets(order)
        self._kept = [b.kept.solver(*self._request) if b.kept else None for b in game.batches]

    def solve(self, rows: Matrix, pair_weights: Floats | None = None) -> Floats:
        game = self._game
        total = np.zeros((len(rows), len(self.subsets), len(game.base_value)))

        def add(solver: Solver, outputs: slice) -> None:
            places = find_subsets(self.subsets, solver.subsets, game.n_players)
            weights = None if pair_weights is None else pair_weights[:, :, outputs]
            total[:, places, outputs] += solver.solve(rows, weights)

        for batch, kept in in_steps(list(zip(game.batches, self._kept, strict=True))):
            add(kept or game.game_of(batch).solver(*self._request), batch.outputs)
        return total
