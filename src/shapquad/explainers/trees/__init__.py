"""The games on trees."""

from __future__ import annotations

from shapquad.arrays import Ints
from shapquad.explainers.game import Background, Game
from shapquad.explainers.trees.game import TreeGame
from shapquad.explainers.trees.mirroring import MirroredGame, last_of_two
from shapquad.models.trees import TreeEnsemble


def build_game(
    trees: TreeEnsemble, players: Ints, n_players: int, background: Background | None
) -> Game:
    """The game in which `players[c]` owns the trees' column c."""
    if (half := last_of_two(trees)) is not None:
        return MirroredGame(TreeGame(half[0], players, n_players, background), half[1])
    return TreeGame(trees, players, n_players, background)
