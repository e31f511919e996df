"""Games of product-kernel, log-linear and linear models."""

from __future__ import annotations

from shapquad.arrays import Ints
from shapquad.explainers.game import Background, Game
from shapquad.lazy import preload
from shapquad.models.products import LinearModel, ProductForm, ProductModel


def build_game(
    form: ProductForm,
    players: Ints,
    n_players: int,
    background: Background | None,
    tolerance: float | None,
) -> Game:
    """The game in which `players[c]` owns the form's column c.

    `tolerance` bounds the quadrature error in each value: None is below float64 rounding, and 0
    takes the exact node count.
    """
    # Imported here, so that `import shapquad` does not load Numba.
    preload("shapquad.explainers.products.kernels")
    preload("shapquad.explainers.products.linear")
    from shapquad.explainers.products.kernels import KernelGame
    from shapquad.explainers.products.linear import LinearGame, LogLinearGame
    from shapquad.explainers.products.roster import Roster

    roster = Roster(players, n_players)
    if isinstance(form, ProductModel):
        return KernelGame(form, roster, background, tolerance)
    if background is None:
        raise ValueError(
            "A linear model needs a background: a feature's value is its coefficient times its "
            "distance from the background. Pass the training rows or a sample of them, as in "
            "sq.explain(model, X, background)."
        )
    if isinstance(form, LinearModel):
        return LinearGame(form, roster, background)
    return LogLinearGame(form, roster, background, tolerance)
