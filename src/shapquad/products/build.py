"""Games of product-kernel, log-linear and linear models."""

from __future__ import annotations

from shapquad.core.game import Game, GameSpec
from shapquad.models.products import LinearModel, LogLinearModel, ProductForm, ProductModel
from shapquad.products.game import KernelGame
from shapquad.products.linear import LinearGame, LogLinearGame
from shapquad.products.roster import Roster


def build_game(form: ProductForm, spec: GameSpec) -> Game:
    roster, background = Roster(spec.players, spec.n_players), spec.background
    if isinstance(form, ProductModel):
        return KernelGame(form, roster, background, spec.tolerance)
    if background is None:
        raise ValueError(
            "A linear model needs a background: a feature's value is its coefficient times its "
            "distance from the background. Pass the training rows or a sample of them, as in "
            "sq.explain(model, X, background)."
        )
    if isinstance(form, LinearModel):
        return LinearGame(form, roster, background)
    assert isinstance(form, LogLinearModel)
    return LogLinearGame(form, roster, background, spec.tolerance)
