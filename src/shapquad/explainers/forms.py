"""The game for each form of model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from shapquad.arrays import Ints
from shapquad.explainers import products, sums
from shapquad.explainers.game import Background, Game
from shapquad.explainers.workers import Workers
from shapquad.lazy import preload
from shapquad.memory import refusing_if_short
from shapquad.models.sums import FormSum
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.reading import Form


@refusing_if_short
def build_game(
    form: Form,
    players: Ints,
    n_players: int,
    background: Background | None,
    tolerance: float | None,
    workers: Workers,
) -> Game:
    """The game in which `players[c]` owns the form's column c."""
    if isinstance(form, TreeEnsemble):
        preload("shapquad.explainers.trees")  # here, so that `import shapquad` does not load Numba
        from shapquad.explainers import trees

        return trees.build_game(form, players, n_players, background, workers)
    if isinstance(form, FormSum):
        build_part = partial(build_game, workers=workers)
        return build_sum(form, players, n_players, background, tolerance, build_part)
    return products.build_game(form, players, n_players, background, tolerance)


def build_sum(
    form: FormSum,
    players: Ints,
    n_players: int,
    background: Background | None,
    tolerance: float | None,
    build_part: Callable[..., Game],
) -> Game:
    if background is None:
        sums.require_one_game(form)
    if tolerance:  # shared among the parts, so that their errors together stay within it
        tolerance /= max(1.0, sums.error_gain(form.parts, [1.0] * len(form.parts)))
    games = []
    for part in form.parts:
        own = background and Background(sums.rows_of(part, background.rows), background.weights)
        games.append(build_part(part.form, players[part.columns], n_players, own, tolerance))
    return sums.SumGame(form, games, n_players)
