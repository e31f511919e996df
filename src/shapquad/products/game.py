"""The games of a `ProductModel`: sums of one product game for each centre."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Background, Game, Solver
from shapquad.core.threads import (
    in_steps,
    run_on_rows,
    split_rows,
)
from shapquad.indices import Index
from shapquad.models.products import ProductModel, Term
from shapquad.products.custom import CustomKernelGames
from shapquad.products.layout import DROPPED, FROM_BACKGROUND, UNCHANGED
from shapquad.products.named import NamedKernelGames
from shapquad.products.query import Query, TermGames
from shapquad.products.roster import Roster

_ROUNDING = 2.0**-53  # float64's unit roundoff
_ENTRIES_PER_TASK = 2**19  # a task may hold a few dense copies of its rows, 4 MB each


class TermSum:
    """The terms of a model, ready to be run on threads."""

    def __init__(
        self, terms: tuple[Term, ...], roster: Roster, background: Background | None
    ) -> None:
        self.roster = roster
        self.n_outputs = terms[0].coefficients.shape[1]
        self.absence = DROPPED if background is None else FROM_BACKGROUND
        self.total_coefficients = sum(np.abs(term.coefficients).sum(axis=0) for term in terms)
        self._weights = np.ones(1) if background is None else background.weights
        rows = None if background is None else background.rows
        self._terms: list[TermGames] = [
            CustomKernelGames(term, term.kernel, roster, rows)
            if callable(term.kernel)
            else NamedKernelGames(term, roster, rows)
            for term in terms
            if term.coefficients.any()
        ]

    def run(
        self,
        query: Query,
        rows: Matrix,
        pair_weights: Floats | None = None,
        probabilities: Floats | None = None,
    ) -> Floats:
        """(n_rows, n_subsets, n_outputs)."""
        n_rows, n_columns = rows.shape
        out = np.zeros((n_rows, self.n_outputs, self.roster.count_subsets(query.order)))
        own_weights = np.ones(1) if query.absence == UNCHANGED else self._weights
        same_for_all = np.repeat(own_weights[None, :, None], self.n_outputs, axis=2)

        def add_terms(run: slice) -> None:
            weights = same_for_all
            if pair_weights is not None:
                weights = np.array(pair_weights[run], np.float64, order="C")
            chances = None
            if probabilities is not None:
                chances = np.array(
                    probabilities[run][:, self.roster.members], np.float64, order="C"
                )
            for term in in_steps(self._terms):
                term.add(query, rows[run], weights, chances, out[run])

        if self._terms and out.size:
            run_on_rows(add_terms, split_rows(n_rows, 1 + _ENTRIES_PER_TASK // n_columns))
        return require_finite(out).transpose(0, 2, 1)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        """`Game.gradient`, without the intercept."""
        value, slopes = (
            self.run(Query(self.roster, self.absence, order), rows, None, probabilities)
            for order in in_steps((0, 1))
        )
        return value[:, 0], self.roster.for_all_players(slopes)


class ProductSolver(Solver):
    """Gives each block of centres the fewest nodes that keep every value within a tolerance."""

    def __init__(self, terms: TermSum, index: Index, order: int, tolerance: float | None) -> None:
        # A centre's error is at most `relative` times its coefficient.
        total = float(np.max(terms.total_coefficients))
        relative = _ROUNDING if tolerance is None or total == 0 else min(tolerance / total, 1.0)
        self.terms = terms
        self.query = Query(terms.roster, terms.absence, order, index, relative)
        self.subsets = terms.roster.members[self.query.subsets]
        is_exact = self.query.ladder(1).degrees[0] >= len(terms.roster.members) - order
        self._bound = 0.0 if is_exact else relative * total

    def solve(self, rows: Matrix, pair_weights: Floats | None = None) -> Floats:
        return self.terms.run(self.query, rows, pair_weights)

    def error_bound(self, rows: Matrix) -> float:
        return self._bound


class KernelGame(Game):
    """An absent player's factor is 1 or, with a background, that of a background row."""

    def __init__(
        self,
        model: ProductModel,
        roster: Roster,
        background: Background | None,
        tolerance: float | None,
    ) -> None:
        self._terms = TermSum(model.terms, roster, background)
        self._intercept, self._tolerance = model.intercept, tolerance
        self.magnitude = np.abs(model.intercept) + self._terms.total_coefficients
        if background is None:
            self.name = "factor-dropping"
            self.base_value = model.intercept + sum(t.coefficients.sum(axis=0) for t in model.terms)
        else:
            self.name = "interventional"
            outputs = self.predict(background.rows)
            self.base_value = np.einsum("b,bk->k", background.weights, outputs)

    def predict(self, rows: Matrix) -> Floats:
        query = Query(self._terms.roster, UNCHANGED, order=0)
        return self._intercept + self._terms.run(query, rows)[:, 0]

    def count_subsets(self, order: int) -> int:
        return self._terms.roster.count_subsets(order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return ProductSolver(self._terms, index, order, self._tolerance)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        value, slopes = self._terms.gradient(rows, probabilities)
        return self._intercept + value, slopes


def require_finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise ValueError(
            "The model's output overflows float64 on these rows, or on mixtures of them with the "
            "background. Look for extreme values in both."
        )
    return values
