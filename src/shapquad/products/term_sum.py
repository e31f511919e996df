"""Adds up the product games of a model's terms, with the loop that suits each term."""

from __future__ import annotations

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Background, Solver
from shapquad.core.threads import in_steps, run_on_rows, split_rows
from shapquad.data.convert import as_dense
from shapquad.indices import Index
from shapquad.models.products import Term
from shapquad.products.blocks import CsrRows, as_csr_rows, lay_out_centres
from shapquad.products.centres import add_centre_values
from shapquad.products.custom_kernel import CustomKernelTerm
from shapquad.products.distances import CsrPairs
from shapquad.products.series import add_series_values, suits_series
from shapquad.products.spec import DROPPED, FROM_BACKGROUND, ActivePlayers, ValueSpec

_ROUNDING = 2.0**-53  # float64's unit roundoff
_ONE_EMPTY_ROW = CsrRows(np.zeros(2, np.int64), np.zeros(0, np.int64), np.zeros(0))


class TermSum:
    """The terms of a model, ready to be run on threads."""

    def __init__(
        self, terms: tuple[Term, ...], players: ActivePlayers, background: Background | None
    ) -> None:
        self.players = players
        self.n_outputs = terms[0].coefficients.shape[1]
        self.absence = DROPPED if background is None else FROM_BACKGROUND
        self.total_coefficients = sum(np.abs(term.coefficients).sum(axis=0) for term in terms)
        self._weights = np.ones(1) if background is None else background.weights.copy()
        rows = None if background is None else background.rows
        self._terms = [
            CustomKernelTerm(term, term.kernel, players, rows)
            if callable(term.kernel)
            else _BuiltInKernelTerm(term, players, rows)
            for term in terms
            if term.coefficients.any()
        ]

    def run(self, spec: ValueSpec, rows: Matrix, probabilities: Floats | None = None) -> Floats:
        """The values, (n_rows, n_subsets, n_outputs). `probabilities` are for a gradient."""
        n_rows, n_columns = rows.shape
        out = np.zeros((n_rows, self.n_outputs, self.players.count_subsets(spec.order)))
        weights = self._weights if spec.absence == FROM_BACKGROUND else np.ones(1)

        def add_terms(task: slice) -> None:
            chances = None
            if probabilities is not None:
                chances = np.array(probabilities[task][:, self.players.ids], np.float64, order="C")
            for term in in_steps(self._terms):
                term.add(spec, rows[task], weights, chances, out[task])

        if self._terms and out.size:
            run_on_rows(add_terms, split_into_tasks(n_rows, n_columns))
        return require_finite(out).transpose(0, 2, 1)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        """`Game.gradient`, without the intercept."""
        value, slopes = (
            self.run(ValueSpec(self.players, self.absence, order), rows, probabilities)
            for order in in_steps((0, 1))
        )
        return value[:, 0], self.players.for_all_players(slopes)


class _BuiltInKernelTerm:
    """A term whose kernel the compiled loops evaluate themselves."""

    def __init__(self, term: Term, players: ActivePlayers, background: Matrix | None) -> None:
        self._blocks, self._sparse_centres = lay_out_centres(term, players)
        self._is_sparse, self._others = self._sparse_centres is not None, _ONE_EMPTY_ROW
        self._suits_series = False
        if background is None:
            self._suits_series = suits_series(self._blocks, players.count, *term.coefficients.shape)
        else:
            self._others = as_csr_rows(players.sort(background), self._is_sparse)

    def add(
        self,
        spec: ValueSpec,
        rows: Matrix,
        weights: Floats,
        probabilities: Floats | None,
        out: Floats,
    ) -> None:
        """Add the term's values to `out`, (n_rows, n_outputs, n_subsets).

        `weights` are the background's, or a single 1 if it takes no part. `probabilities` is
        (n_rows, n_active). A row's values do not depend on the other rows.
        """
        rows = spec.players.sort(rows)
        is_plain = spec.absence == DROPPED and spec.order == 1 and probabilities is None
        if is_plain and self._suits_series:
            add_series_values(self._blocks, as_dense(rows), spec.rules, out)
            return
        others = self._others if spec.absence == FROM_BACKGROUND else _ONE_EMPTY_ROW
        chances = np.zeros((0, 0)) if probabilities is None else probabilities
        pairs = CsrPairs(as_csr_rows(rows, self._is_sparse), others, spec.absence, weights, chances)
        add_centre_values(self._blocks, self._sparse_centres, pairs, spec, out)


class ProductSolver(Solver):
    """Gives each block of centres the fewest nodes that keep every value within a tolerance."""

    def __init__(self, terms: TermSum, index: Index, order: int, tolerance: float | None) -> None:
        # A centre's error is at most `relative` times its coefficient.
        total = float(np.max(terms.total_coefficients))
        relative = relative_tolerance(tolerance, total)
        self._terms = terms
        self.spec = ValueSpec(terms.players, terms.absence, order, index, relative)
        self.subsets = terms.players.ids[self.spec.subsets]
        self._bound = 0.0 if self.spec.rules.is_always_exact() else relative * total

    def solve(self, rows: Matrix) -> Floats:
        return self._terms.run(self.spec, rows)

    def error_bound(self, rows: Matrix) -> float:
        return self._bound


def relative_tolerance(tolerance: float | None, total_coefficients: float) -> float:
    """The quadrature error that is allowed for each unit of coefficient."""
    if tolerance is None or total_coefficients == 0:
        return _ROUNDING
    return min(tolerance / total_coefficients, 1.0)


def split_into_tasks(n_rows: int, numbers_per_row: int) -> list[slice]:
    """Batches of rows, small enough that a task can hold four dense copies of its batch."""
    return split_rows(n_rows, 1 + budgets.TASK_BYTES // (4 * 8 * numbers_per_row))


def require_finite(values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise ValueError(
            "The model's output overflows float64 on these rows, or on mixtures of them with the "
            "background. Look for extreme values in both."
        )
    return values
