"""The games on trees."""

from __future__ import annotations

from shapquad.arrays import Ints
from shapquad.explainers.game import Background, Game
from shapquad.explainers.trees.batching import batched_if_large
from shapquad.explainers.trees.mirroring import mirrored_if_possible
from shapquad.explainers.workers import Workers
from shapquad.models.trees import TreeEnsemble


def build_game(
    trees: TreeEnsemble,
    players: Ints,
    n_players: int,
    background: Background | None,
    workers: Workers,
) -> Game:
    """The game in which `players[c]` owns the trees' column c."""
    return mirrored_if_possible(
        trees, lambda own: batched_if_large(own, players, n_players, background, workers)
    )
