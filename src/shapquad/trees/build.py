"""The games on trees."""

from __future__ import annotations

from shapquad.core.game import Game, GameSpec
from shapquad.models.trees import TreeEnsemble
from shapquad.trees.batching import batched_if_large
from shapquad.trees.mirroring import mirrored_if_possible


def build_game(trees: TreeEnsemble, spec: GameSpec) -> Game:
    given = spec.players, spec.n_players, spec.background
    return mirrored_if_possible(trees, lambda own: batched_if_large(own, *given))
