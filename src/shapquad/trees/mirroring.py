"""A binary forest's two probabilities add up to 1, so explaining one explains both."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Game, Solver
from shapquad.core.threads import (
    in_steps,
)
from shapquad.indices import Index
from shapquad.models.trees import LEAF, TreeEnsemble

# Two fractions that were each divided and scaled once miss their total by this many roundings.
_TOLERANCE = 8 * np.finfo(np.float64).eps
# An output that is smaller still beside the total would drown in the total's rounding errors.
_LEAST_SHARE_OF_TOTAL = 1e-5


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
        self.base_value = _with_mirror(last.base_value, total)
        self.magnitude = np.repeat(last.magnitude + abs(total), 2)
        self.longest_product = last.longest_product

    def predict(self, rows: Matrix) -> Floats:
        return _with_mirror(self._last.predict(rows), self._total)

    def count_subsets(self, order: int) -> int:
        return self._last.count_subsets(order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return _MirroredSolver(self._last.solver(index, order, n_rows))

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        value, gradient = self._last.gradient(rows, probabilities)
        return _with_mirror(value, self._total), _with_mirror(gradient)


class _MirroredSolver(Solver):
    def __init__(self, last: Solver) -> None:
        self._last, self.subsets = last, last.subsets

    def solve(self, rows: Matrix, pair_weights: Floats | None = None) -> Floats:
        if pair_weights is None:
            return _with_mirror(self._last.solve(rows))
        both = (-pair_weights[:, :, :1], pair_weights[:, :, 1:])
        return np.concatenate([self._last.solve(rows, each) for each in in_steps(both)], axis=2)
