"""The game for each form of model."""

from __future__ import annotations

from shapquad.arrays import Ints
from shapquad.explainers import products
from shapquad.explainers.game import Background, Game
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.reading import Form


def build_game(
    form: Form,
    players: Ints,
    n_players: int,
    background: Background | None,
    tolerance: float | None,
) -> Game:
    """The game in which `players[c]` owns the form's column c."""
    if isinstance(form, TreeEnsemble):
        from shapquad.explainers import trees  # here, so that `import shapquad` does not load Numba

        return trees.build_game(form, players, n_players, background)
    return products.build_game(form, players, n_players, background, tolerance)
