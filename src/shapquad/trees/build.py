"""Builds the game of a tree ensemble, with two savings for leaves that hold several outputs.

Mirroring: a binary forest's two probabilities add up to 1, so explaining one explains both.

Batching: the loops read one scalar tree for each output, which with its plan can take ten times the
memory of the leaves. Beyond a budget, the outputs go in batches, laid out again for each use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.budgets import KEPT_BYTES, TASK_BYTES
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.core.pair_games import PairCosts, PairGames, RowPairs, SummedPairGames
from shapquad.core.subsets import distinct_subsets, find_subsets
from shapquad.core.threads import in_steps
from shapquad.indices import Index
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.trees.forest import Forest
from shapquad.trees.game import ForestGame
from shapquad.trees.route import distinct_conditions

# Two fractions that were each divided and scaled once miss their total by this many roundings.
_TOLERANCE = 8 * np.finfo(np.float64).eps
# An output that is a smaller share of the total than this would be lost in rounding.
_LEAST_SHARE_OF_TOTAL = 1e-5
# Splits are kept up to KEPT_BYTES plus this share of the leaves' size. With their plans they take
# up to four times as much, which is a call's working memory and one more copy of the leaves.
_SHARE_OF_LEAVES_TO_KEEP = 0.25


def build_game(trees: TreeEnsemble, spec: GameSpec) -> Game:
    return mirrored_if_possible(trees, lambda own: _batched_if_large(own, spec))


def mirrored_if_possible(trees: TreeEnsemble, game_of: Callable[[TreeEnsemble], Game]) -> Game:
    """`game_of(trees)`, from the second output alone if the first mirrors it."""
    half = _last_of_two(trees)
    return game_of(trees) if half is None else MirroredGame(game_of(half[0]), half[1])


def _last_of_two(trees: TreeEnsemble) -> tuple[TreeEnsemble, float] | None:
    """The trees of the second output and the outputs' total, if there are two and it is fixed."""
    if trees.n_outputs != 2 or trees.value.shape[1] != 2:
        return None
    totals = np.where(trees.left == LEAF, trees.value[:, 0] + trees.value[:, 1], np.nan)
    lowest, highest = (f.reduceat(totals, trees.tree_starts[:-1]) for f in (np.fmin, np.fmax))
    if not (highest - lowest <= _TOLERANCE * abs(highest)).all():
        return None
    leaves = np.flatnonzero(trees.left[: trees.tree_starts[1]] == LEAF)  # the first tree will do
    if abs(trees.value[leaves, 0]).max() < _LEAST_SHARE_OF_TOTAL * abs(highest).max():
        return None
    half = trees.leaf_columns(slice(1, None))
    half.base_value = trees.base_value[1:]
    return half, float(trees.base_value.sum() + highest.sum())


def _with_mirror(last: Floats, total: float = 0.0) -> Floats:
    return np.concatenate([total - last, last], axis=-1)


class MirroredGame(Game):
    """A game of one output, with `total` minus that output put in front of it."""

    def __init__(self, last: Game, total: float) -> None:
        self._last, self._total, self.name = last, total, last.name
        self.base_value, self.weighs_pairs = _with_mirror(last.base_value, total), last.weighs_pairs
        self.has_clauses = last.has_clauses
        self.magnitude = np.repeat(last.magnitude + abs(total), 2)
        self.longest_product, self.pair_costs = last.longest_product, last.pair_costs

    def predict(self, rows: Matrix) -> Floats:
        return _with_mirror(self._last.predict(rows), self._total)

    def count_subsets(self, order: int) -> int:
        return self._last.count_subsets(order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return _MirroredSolver(self._last.solver(index, order, n_rows))

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        value, gradient = self._last.gradient(rows, probabilities)
        return _with_mirror(value, self._total), _with_mirror(gradient)

    def pair_games(self, pairs: RowPairs) -> PairGames:
        return SummedPairGames([(self._last.pair_games(pairs), np.array([[-1.0, 1.0]]))])


class _MirroredSolver(Solver):
    def __init__(self, last: Solver) -> None:
        self._last, self.subsets = last, last.subsets

    def solve(self, rows: Matrix) -> Floats:
        return _with_mirror(self._last.solve(rows))

    def count_kept_bytes(self) -> float:
        return self._last.count_kept_bytes()

    def solve_weighted(self, rows: Matrix, pair_weights: Floats) -> Floats:
        both = (-pair_weights[:, :, :1], pair_weights[:, :, 1:])
        return np.concatenate(
            [self._last.solve_weighted(rows, each) for each in in_steps(both)], axis=2
        )


def forest_of(trees: TreeEnsemble, spec: GameSpec, **options: Any) -> Forest:
    """Against a background, values can be far smaller than the leaves, so they need float64."""
    dtype = spec.dtype if spec.background is None else np.float64
    return Forest(trees, spec.players, spec.n_players, dtype=dtype, **options)


def _batched_if_large(trees: TreeEnsemble, spec: GameSpec) -> Game:
    """The trees' game, which keeps all of its splits if the budget allows."""
    numbered = distinct_conditions(trees)
    lay_out = partial(forest_of, spec=spec, numbered=numbered)
    budget = KEPT_BYTES + _SHARE_OF_LEAVES_TO_KEEP * trees.value.nbytes
    forest = lay_out(trees, enough_bytes=budget)
    if forest.width == trees.value.shape[1]:
        return ForestGame(forest, spec.background)
    # Keeping a few of the outputs would cost the whole budget, and save little of the time.
    kept = forest if 2 * forest.width > trees.value.shape[1] else None
    del forest
    return BatchedGame(trees, lay_out, kept, spec.background)


class _OutputBatch(NamedTuple):
    """Some columns of the leaves, as trees of their own, and the outputs that they add to."""

    trees: TreeEnsemble
    outputs: slice
    base_value: Floats
    kept: ForestGame | None


class BatchedGame(Game):
    """The sum of the batches' games. They share outputs only if trees start at different ones."""

    weighs_pairs = has_clauses = True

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
        self.batches: list[_OutputBatch] = []
        self.longest_product, first, used, costs = 0, 0, [], []
        while first < trees.value.shape[1]:
            rest = trees.leaf_columns(slice(first, None))
            forest = kept or lay_out(rest, enough_bytes=TASK_BYTES)
            game = ForestGame(forest, background)
            own = rest.leaf_columns(slice(forest.width))
            outputs = slice(first, first + forest.n_outputs)
            self.batches.append(_OutputBatch(own, outputs, game.base_value, game if kept else None))
            self.base_value[outputs] += game.base_value
            self.magnitude[outputs] += game.magnitude
            self.longest_product = max(self.longest_product or 0, forest.most_players)
            used.append(forest.subsets(1))
            costs.append(game.pair_costs)
            self.name, self.n_players = game.name, forest.n_players
            first, kept = first + forest.width, None
            del forest, game  # before the next is laid out
        self.pair_costs = PairCosts.total(costs)
        self._subsets = {1: distinct_subsets(np.concatenate(used), self.n_players)}

    def game_of(self, batch: _OutputBatch) -> ForestGame:
        return batch.kept or ForestGame(
            self._lay_out(batch.trees), self._background, batch.base_value
        )

    def predict(self, rows: Matrix) -> Floats:
        total = np.tile(self._constant, (len(rows), 1))
        for batch in in_steps(self.batches):
            total[:, batch.outputs] += self.game_of(batch).predict(rows)
        return total

    def subsets(self, order: int) -> Ints:
        """The subsets that any batch lists."""
        if order not in self._subsets:
            found: Ints = np.zeros((0, order), np.int64)
            for batch in self.batches:
                own = self.game_of(batch).forest.subsets(order)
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

    def pair_games(self, pairs: RowPairs) -> PairGames:
        identity = np.eye(len(self._constant))
        return SummedPairGames(
            [(self.game_of(b).pair_games(pairs), identity[b.outputs]) for b in self.batches]
        )


class _BatchedSolver(Solver):
    def __init__(self, game: BatchedGame, index: Index, order: int, n_rows: int) -> None:
        self._game, self._request = game, (index, order, n_rows)
        self.subsets = game.subsets(order)
        self._kept = [b.kept.solver(*self._request) if b.kept else None for b in game.batches]

    def solve(self, rows: Matrix) -> Floats:
        return self._sum(rows, lambda solver, _: solver.solve(rows))

    def solve_weighted(self, rows: Matrix, pair_weights: Floats) -> Floats:
        return self._sum(
            rows, lambda solver, own: solver.solve_weighted(rows, pair_weights[:, :, own])
        )

    def _sum(self, rows: Matrix, solve: Callable[[Solver, slice], Floats]) -> Floats:
        """`solve` takes a batch's solver and its outputs."""
        game = self._game
        total = np.zeros((len(rows), len(self.subsets), len(game.base_value)))

        def add(solver: Solver, outputs: slice) -> None:
            places = find_subsets(self.subsets, solver.subsets, game.n_players)
            total[:, places, outputs] += solve(solver, outputs)

        for batch, kept in in_steps(list(zip(game.batches, self._kept, strict=True))):
            add(kept or game.game_of(batch).solver(*self._request), batch.outputs)
        return total
