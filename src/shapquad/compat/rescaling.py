"""shap's values for a probability or a loss, which only `TreeExplainer` gives.

Between an explained row and a background row, the response moves by some slope times the move of
the raw output. Scaling that pair's raw values by the slope makes them add up to the response's
move. The result adds up exactly, but it is not the response's own Shapley value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from shapquad import budgets
from shapquad.arrays import Floats, Matrix
from shapquad.core.bending import BentScale
from shapquad.core.chunks import Chunk
from shapquad.core.game import Background, Solver
from shapquad.core.registry import build_game
from shapquad.core.responses import ClassLoss, Response, SquaredError
from shapquad.core.scales import Arrange, Solution
from shapquad.core.threads import in_steps, run_tasks, set_up
from shapquad.indices import Index
from shapquad.lazy import load
from shapquad.models.links import Normalising, Softmax
from shapquad.models.trees import TreeEnsemble

# About the cube root of float64's epsilon, where a central difference is most accurate.
_SHORTEST_CHORD = 1e-5
# The slopes are interpolated to this share of the largest, which is just above their rounding.
_INTERPOLATION_ERROR = 1e-9
_POINT_COUNTS = (16, 32, 64, 128)  # the last covers log-odds from -18 to 18
# Costs, in units of the time to walk one pair of rows. One term of the series costs
# _PAIRS_PER_ROW * (explained rows + background rows + _ROWS_PER_TERM).
_PAIRS_PER_ROW, _ROWS_PER_TERM = 2, 10_000
# With `PairTables`, a row costs _PAIRS_PER_TABULATED_ROW + background rows / _GAIN_OF_TABLES.
_PAIRS_PER_TABULATED_ROW, _GAIN_OF_TABLES = 200, 10
# With fewer background rows or pairs, adding up weights by pattern saves less than it costs.
_FEWEST_OTHERS_FOR_TABLES, _FEWEST_PAIRS_FOR_TABLES = 500, 20_000
_ROWS_AT_ONCE = 8  # or a multiple, as `PairTables` takes them


class RescaledScale(BentScale):
    """Needs a model that is a link of one sum, and a game whose solver has `solve_weighted`."""

    numbers_per_row = _POINT_COUNTS[1]  # the terms of a usual series
    _tables: tuple[Index, Any] | None = None

    def solve(
        self, chunk: Chunk, solvers: Sequence[Solver], index: Index, arrange: Arrange
    ) -> Solution:
        [solver] = solvers
        with set_up():
            ends = self.game.predict(chunk.encoded)
            self.check(chunk, ends)
        if (coefficients := self._interpolate(chunk, ends)) is None:
            values = self._pair_by_pair(chunk, ends, solver, index)
        else:
            values = self._term_by_term(chunk, coefficients, index)
        return Solution(arrange([values]), None, method="rescaling")

    def _slopes(
        self, starts: Floats, ends: Floats, chunk: Chunk, rows: slice, output: int = 0
    ) -> Floats:
        """(rows, starts, k) for these rows of the chunk."""
        assert self.bend.response is not None
        offset = 0.0 if chunk.offset is None else chunk.offset[rows, None]
        start, end, y = starts[None] + offset, ends[rows, None] + offset, chunk.y
        return _slopes(self.bend.response, start, end, None if y is None else y[rows], output)

    def _pair_by_pair(self, chunk: Chunk, ends: Floats, solver: Solver, index: Index) -> Floats:
        assert self.bend.response is not None
        mixes, n_outputs = self.bend.response.mixes, self.bend.n_outputs
        values = np.empty((len(ends), len(solver.subsets), n_outputs))
        solve = self._weighing(solver, index, len(ends))
        step = max(1, budgets.CHUNK_BYTES // self.starts.nbytes)
        step = step - step % _ROWS_AT_ONCE or min(_ROWS_AT_ONCE, 4 * step)
        for rows in in_steps([slice(first, first + step) for first in range(0, len(ends), step)]):
            for output in in_steps(range(n_outputs if mixes else 1)):
                own = solve(chunk.encoded[rows], self._pair_weights(ends, chunk, rows, output))
                if mixes:
                    values[rows, :, output] = own.sum(axis=2)
                else:
                    values[rows] = own
        return values

    def _weighing(
        self, solver: Solver, index: Index, n_rows: int
    ) -> Callable[[Matrix, Floats], Floats]:
        """The solver's `solve_weighted` or, for a large background, a faster one."""
        form, n_others = self.form, len(self.starts)
        if (
            n_others < _FEWEST_OTHERS_FOR_TABLES
            or n_others * n_rows < _FEWEST_PAIRS_FOR_TABLES
            or not isinstance(form, TreeEnsemble)
            or form.value.shape[1] > 1  # such leaves are a forest's, whose paths are long
        ):
            return solver.solve_weighted
        if self._tables is None or self._tables[0] != index:
            tables = load("shapquad.compat.pair_tables").PairTables
            self._tables = index, tables(form, self.spec, index, solver.subsets)
        return self._tables[1].solve_weighted

    def _pair_weights(self, ends: Floats, chunk: Chunk, rows: slice, output: int) -> Floats:
        """(rows, background, k), made in parts whose temporary arrays stay in the cache."""
        weights = np.empty((len(ends[rows]), *self.starts.shape))
        step = max(1, budgets.CACHE_BYTES // (4 * weights[:, 0].nbytes))

        def fill(first: int) -> None:
            others = slice(first, first + step)
            slopes = self._slopes(self.starts[others], ends, chunk, rows, output)
            np.multiply(slopes, self.background.weights[others, None], out=weights[:, others])

        run_tasks(fill, range(0, len(self.starts), step))
        return weights

    def _interpolate(self, chunk: Chunk, ends: Floats) -> Floats | None:
        """Each row's slope as a Chebyshev series in the start, (n, terms), if that saves time."""
        n_rows, (n_others, n_raw) = len(ends), self.starts.shape
        pairs_per_row = min(n_others, _PAIRS_PER_TABULATED_ROW + n_others / _GAIN_OF_TABLES)
        term = _PAIRS_PER_ROW * (n_rows + n_others + _ROWS_PER_TERM)
        most_terms = n_rows * pairs_per_row / term
        for count in _POINT_COUNTS if n_raw == 1 and np.ptp(self.starts) else ():
            if count / 2 > most_terms:
                break
            step = max(1, budgets.CACHE_BYTES // (32 * count))
            parts = []
            for first in range(0, n_rows, step):
                parts.append(self._series(chunk, ends, slice(first, first + step), count))
                if parts[-1].shape[1] >= count - 2:  # it must die out in its even and its odd terms
                    break
            else:
                n_terms = max(part.shape[1] for part in parts)
                padded = (np.pad(part, ((0, 0), (0, n_terms - part.shape[1]))) for part in parts)
                return np.concatenate(list(padded)) if n_terms <= most_terms else None
        return None

    def _series(self, chunk: Chunk, ends: Floats, rows: slice, count: int) -> Floats:
        """The coefficients that `count` points give for these rows, up to the last that matters."""
        points = chebyshev.chebpts1(count)
        starts = self.starts.min() + np.ptp(self.starts) * (points[:, None] + 1) / 2
        slopes = self._slopes(starts, ends, chunk, rows)[:, :, 0]
        coefficients = slopes @ chebyshev.chebvander(points, count - 1) * (2 / count)
        coefficients[:, 0] /= 2
        limits = _INTERPOLATION_ERROR * abs(slopes).max(axis=1, keepdims=True)
        n_terms = 1 + np.flatnonzero((abs(coefficients) >= limits).any(axis=0)).max(initial=0)
        return coefficients[:, :n_terms].copy()

    def _term_by_term(self, chunk: Chunk, coefficients: Floats, index: Index) -> Floats:
        """Each term is a raw explanation, with the background weighted by its polynomial T.

        Weights must be positive, so a term takes 2 + T, and the first term, T = 1, makes up for it.
        """
        starts, total = self.starts[:, 0], np.zeros(())
        angles = np.arccos(2 * (starts - starts.min()) / np.ptp(starts) - 1)
        coefficients[:, 0] = (coefficients[:, 0] - 2 * coefficients[:, 1:].sum(axis=1)) / 3
        for degree in in_steps(range(coefficients.shape[1])):
            weights = self.background.weights * (2 + np.cos(degree * angles))
            background = Background(self.background.rows, weights / weights.sum())
            game = build_game(self.form, replace(self.spec, background=background))
            values = game.solver(index, 1, len(coefficients)).solve(chunk.encoded)
            total = total + values * (weights.sum() * coefficients[:, degree, None, None])
        return total


def _slopes(response: Response, start: Floats, end: Floats, y: Any, output: int) -> Floats:
    """(..., k) slopes whose products with `end - start` make up the response's move.

    If it mixes, the products add up to the move of `output`. If not, each is its own output's.
    """
    link, is_loss = response.link, isinstance(response, ClassLoss)
    if isinstance(link, Normalising):
        is_class = y > 0 if is_loss else np.arange(start.shape[-1]) == output
        return _slopes_of_share(link, start, end, is_class, is_loss)
    if is_loss and start.shape[-1] > 1:  # the raw outputs are probabilities
        return -y * np.exp(-_log_mean(-response(start, y), -response(end, y)))
    if isinstance(response, SquaredError):
        return (start - y) + (end - y)
    return _chord_slope(lambda raw: response(raw, y), start, end, link.units(end.shape[-1]))


def _slopes_of_share(
    link: Normalising, start: Floats, end: Floats, is_class: Any, is_loss: bool
) -> Floats:
    """For a class's probability p, which comes from log scores g, or for -log p.

    With L the logarithmic mean and primes for the end, p'_k - p_k is the sum over l of
    L(p'_k p_l, p_k p'_l) times (g'_k - g_k) - (g'_l - g_l). For two classes this is the sigmoid's
    chord.
    """
    logs = link.log_shares(start), link.log_shares(end)
    own = [np.where(is_class, each, 0.0).sum(axis=-1, keepdims=True) for each in logs]
    log_pulls = _log_mean(own[1] + logs[0], own[0] + logs[1])
    if is_loss:  # log p' - log p = (p' - p) / L(p', p)
        log_pulls -= _log_mean(*own)
    pulls = np.where(is_class, 0.0, np.exp(log_pulls))
    slopes = is_class * pulls.sum(axis=-1, keepdims=True) - pulls
    is_linear = isinstance(link, Softmax)
    rate = link.log_scores(np.ones(1)) if is_linear else _chord_slope(link.log_scores, start, end)
    return slopes * (-rate if is_loss else rate)


def _chord_slope(
    function: Callable[[Floats], Floats], start: Floats, end: Floats, unit: float | Floats = 1.0
) -> Floats:
    """(f(end) - f(start)) / (end - start) for each element, or f' if the two are close.

    Close is beside their own size or, if that is more, the `unit` over which f bends.
    """
    middle = (start + end) / 2
    shortest = _SHORTEST_CHORD * np.maximum(abs(middle), unit)
    is_close = abs(end - start) < shortest
    start = np.where(is_close, middle - shortest / 2, start)
    end = np.where(is_close, middle + shortest / 2, end)
    return (function(end) - function(start)) / (end - start)


def _log_mean(first: Floats, second: Floats) -> Floats:
    """log((A - B) / (log A - log B)), the logarithmic mean, from log A and log B."""
    gap = np.maximum(abs(first - second), np.finfo(np.float64).tiny)
    return np.maximum(first, second) + np.log(-np.expm1(-gap) / gap)
