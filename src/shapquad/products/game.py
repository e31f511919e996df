"""Builds the game of a product form. A kernel model has one product game for each centre."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.core.pair_games import PairCosts, PairGames, RowPairs
from shapquad.indices import Index, Shapley
from shapquad.models.products import (
    LinearModel,
    LogLinearModel,
    ProductForm,
    ProductModel,
    ProjectionModel,
)
from shapquad.products.linear import LinearGame, LogLinearGame
from shapquad.products.node_counts import RuleChooser
from shapquad.products.pair_games import KernelPairGames
from shapquad.products.projection_game import ProjectionGame
from shapquad.products.spec import UNCHANGED, ActivePlayers, ValueSpec
from shapquad.products.term_sum import ProductSolver, TermSum, relative_tolerance
from shapquad.quadrature import exact_node_count


def build_game(form: ProductForm, spec: GameSpec) -> Game:
    players, background = ActivePlayers(spec.players, spec.n_players), spec.background
    if isinstance(form, ProductModel):
        return KernelGame(form, players, background, spec.tolerance)
    if isinstance(form, ProjectionModel):
        if background is None:
            raise ValueError(
                "A model with a polynomial kernel or random Fourier features needs a background: "
                "rows from which an absent feature takes its value. Pass the training rows or a "
                "sample of them, as in sq.explain(model, X, background)."
            )
        return ProjectionGame(form, players, background, spec.tolerance)
    if background is None:
        raise ValueError(
            "A linear or naive Bayes model needs a background: a feature's value is its term less "
            "that term's mean over the background. Pass the training rows or a sample of them, as "
            "in sq.explain(model, X, background)."
        )
    if isinstance(form, LinearModel):
        return LinearGame(form, players, background)
    assert isinstance(form, LogLinearModel)
    return LogLinearGame(form, players, background, spec.tolerance)


class KernelGame(Game):
    """An absent player's factor is 1 or, with a background, that of a background row."""

    def __init__(
        self,
        model: ProductModel,
        players: ActivePlayers,
        background: Background | None,
        tolerance: float | None,
    ) -> None:
        self._terms = TermSum(model.terms, players, background)
        self._intercept, self._tolerance = model.intercept, tolerance
        self.magnitude = np.abs(model.intercept) + self._terms.total_coefficients
        self._model, n_centres = model, sum(len(term.coefficients) for term in model.terms)
        n_factors = n_centres * model.n_features
        self.pair_costs = PairCosts(2e5 + 40 * n_factors, 0.1 * n_centres, 0.05 * n_factors)
        if background is None:
            self.name = "factor-dropping"
            self.base_value = model.intercept + sum(t.coefficients.sum(axis=0) for t in model.terms)
        else:
            self.name = "interventional"
            outputs = self.predict(background.rows)
            self.base_value = np.einsum("b,bk->k", background.weights, outputs)

    def predict(self, rows: Matrix) -> Floats:
        spec = ValueSpec(self._terms.players, UNCHANGED, order=0)
        return self._intercept + self._terms.run(spec, rows)[:, 0]

    def count_subsets(self, order: int) -> int:
        return self._terms.players.count_subsets(order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return ProductSolver(self._terms, index, order, self._tolerance)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        value, slopes = self._terms.gradient(rows, probabilities)
        return self._intercept + value, slopes

    def count_curve_nodes(self, n_players: int) -> int:
        """A built-in kernel's factors lie in [0, 1], so each adds at most 1 to the spread."""
        if any(callable(term.kernel) for term in self._model.terms):
            return exact_node_count(n_players)
        chooser = RuleChooser(Shapley(), relative_tolerance(None, 1.0), n_players)
        return len(chooser.rule_for(n_players, 0.0).nodes)

    def pair_games(self, pairs: RowPairs) -> PairGames:
        return KernelPairGames(self._model, self._terms.players, pairs.rows, pairs.others)
