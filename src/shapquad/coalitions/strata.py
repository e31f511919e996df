"""Cuts the background into *strata*, from each of which a round takes two draws, its *twins*.

The background's rows lie end to end on the line from 0 to 1, each as long as its weight. A stratum
is an interval of that line, so it can hold many light rows or a part of one. A row may also be
*stretched*: it is then drawn so many times as often, and each draw counts for so much less.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, in_batches
from shapquad.core.bending import Bend, BentScale
from shapquad.core.game import Background
from shapquad.core.registry import build_game
from shapquad.indices import Shapley

FEWEST_STRATA = 96  # in a round. Their twins give a standard error its precision.
N_FOLDS = 4  # into which a fitted control deals the strata
_N_SEGMENTS = 16  # of the line, each with several strata even in the first round
_EVEN_SHARE = 0.3  # of the mean spread is added to each segment's, which is only roughly known
_REFERENCE_ROWS = 8  # enough to tell roughly why a row's output is high or low
_MOST_REASONS = 15  # a background is halved fewer times than this
_SMALLEST_CELL = 4
# A row is an outlier beyond so many mean deviations, so outliers add at most a quarter to the line.
_USUAL_DEVIATIONS = 4.0


class Line(NamedTuple):
    """The background's rows in their order on the line, and where each but the last one ends."""

    order: Ints
    cuts: Floats

    @classmethod
    def of(cls, order: Ints, weights: Floats) -> Line:
        return cls(order, np.cumsum(weights[order])[:-1])

    @classmethod
    def by_outputs(cls, outputs: Floats, weights: Floats) -> Line:
        return cls.of(np.argsort(outputs @ _main_direction(outputs), kind="stable"), weights)

    @classmethod
    def by_reasons(cls, scale: BentScale, stretches: Floats) -> Line:
        return cls.of(_similar_rows_together(scale), scale.background.weights * stretches)

    def rows_at(self, places: Floats) -> Ints:
        return self.order[np.searchsorted(self.cuts, places, "right")]

    def edges_by_row(self) -> Floats:
        """Of strata that each lie within one row. A heavy row makes several."""
        ends = np.concatenate([[0.0], self.cuts, [1.0]])
        return _divided(ends, np.ceil(FEWEST_STRATA * np.diff(ends) - 1e-9).clip(1))


class Strata(NamedTuple):
    """Consecutive strata, and the number of coalitions in each draw, beside their complements."""

    line: Line
    edges: Floats
    size: int

    @property
    def shares(self) -> Floats:
        return self.edges[1:] - self.edges[:-1]

    def draw(self, uniforms: Floats) -> Ints:
        """Two background rows from each stratum, for each line of numbers from 0 to 1."""
        places = self.shares[:, None] * uniforms.reshape(len(uniforms), -1, 2)
        return self.line.rows_at((self.edges[:-1, None] + places).ravel())

    def pieces(self) -> tuple[Ints, Ints, Floats]:
        """The stratum, the background row and the weight of each interval that has one of each."""
        cuts, edges = self.line.cuts, self.edges
        points = np.union1d(edges, cuts[(edges[0] < cuts) & (cuts < edges[-1])])
        lows = points[:-1]
        return np.searchsorted(edges, lows, "right") - 1, self.line.rows_at(lows), np.diff(points)


class Spreads:
    """How far one row's twins have differed so far, in each of some equal segments of the line."""

    def __init__(self) -> None:
        self._seen: list[tuple[Strata, Floats]] = []

    def add(self, strata: Strata, squares: Floats) -> None:
        self._seen.append((strata, squares))

    def edges(self, n_strata: int) -> Floats:
        """A segment gets strata in proportion to its spread, for the least variance (Neyman)."""
        if not self._seen and n_strata % _N_SEGMENTS == 0:
            return np.arange(n_strata + 1) / n_strata
        totals, counts = np.zeros((2, _N_SEGMENTS))
        for (_, edges, size), squares in self._seen:
            segments = ((edges[1:] + edges[:-1]) / 2 * _N_SEGMENTS).astype(np.intp)
            totals += np.bincount(segments, size * squares, _N_SEGMENTS)
            counts += np.bincount(segments, minlength=_N_SEGMENTS)
        spreads = np.sqrt(totals / np.maximum(counts, 1))
        wanted = np.cumsum(spreads + (_EVEN_SHARE * spreads.mean() or 1.0))
        further = np.round((n_strata - _N_SEGMENTS) * wanted / wanted[-1])
        return _divided(np.arange(_N_SEGMENTS + 1) / _N_SEGMENTS, 1 + np.diff(further, prepend=0))


@np.errstate(all="ignore")
def stretch_outliers(bend: Bend, starts: Floats, weights: Floats) -> Floats:
    """Each background row's length on the line, over its weight.

    Under a log link, or for a rare event, a few rows can make up much of the values. A sample that
    missed them would miss their error too, so they are stretched by how far out their response is.
    """
    outputs = starts if bend.head is None else bend.head(starts)
    outputs = outputs if bend.response is None else bend.response.link(outputs)
    deviations = abs(outputs - weights @ outputs).sum(axis=1)
    usual = _USUAL_DEVIATIONS * weights @ deviations + np.finfo(np.float64).tiny
    stretches = np.fmax(1.0, deviations / usual)  # which is 1 for NaN
    return stretches / (weights @ stretches)


def _divided(ends: Floats, counts: Floats) -> Floats:
    """The edges, if the interval between each two ends is cut into so many equal parts."""
    firsts = np.append(0, np.cumsum(counts))
    return np.interp(np.arange(firsts[-1] + 1), firsts, ends)


def _main_direction(outputs: Floats) -> Floats:
    """The unit vector along which these (n, k) outputs vary most."""
    centred = outputs - outputs.mean(axis=0)
    centred /= abs(centred).max() or 1.0  # so that its squares stay finite
    return np.linalg.eigh(centred.T @ centred)[1][:, -1]


def _similar_rows_together(scale: BentScale) -> Ints:
    """The background's rows, so that neighbours have similar outputs for similar reasons."""
    rows, direction = scale.background.rows, _main_direction(scale.starts)
    n_rows, n_outputs = scale.starts.shape
    few = rows[:: -(-n_rows // _REFERENCE_ROWS)]
    reference = Background(few, np.full(few.shape[0], 1 / few.shape[0]))
    game = build_game(scale.form, replace(scale.spec, background=reference))
    solver, reasons, kept = game.solver(Shapley(), 1, n_rows), [], None
    size = budgets.TASK_BYTES // (8 * n_outputs * scale.spec.n_players)
    for batch in in_batches(n_rows, size):
        values = solver.solve(rows[batch]) @ direction
        kept = np.argsort(-values.var(axis=0))[:_MOST_REASONS] if kept is None else kept
        reasons.append(values[:, kept])
    return _kd_order(np.column_stack([scale.starts @ direction, np.concatenate(reasons)]))


def _kd_order(points: Floats) -> Ints:
    """The leaves of a k-d tree in order: each cell is halved along its widest coordinate."""
    order, n_cells = np.arange(len(points)), 1
    while _SMALLEST_CELL * n_cells < len(points):
        cell, own = np.arange(len(points)) * n_cells // len(points), points[order]
        firsts, sizes = np.searchsorted(cell, np.arange(n_cells)), np.bincount(cell)[:, None]
        spread = np.add.reduceat(own**2, firsts) - np.add.reduceat(own, firsts) ** 2 / sizes
        widest = own[np.arange(len(own)), spread.argmax(axis=1)[cell]]
        order, n_cells = order[np.lexsort((widest, cell))], 2 * n_cells
    return order
