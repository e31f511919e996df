"""Exact values at any width, for the sigmoid or the log loss of a score without interactions.

Such a score is its base value plus an *effect* for each player, which is that player's raw value.
`products.fourier` does the rest.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, Matrix, in_batches
from shapquad.coalitions.bent_pairs import Request
from shapquad.core.bending import BentScale
from shapquad.core.responses import SigmoidLoss
from shapquad.core.scales import Solution
from shapquad.core.threads import in_steps, run_tasks, set_up
from shapquad.indices import Shapley
from shapquad.lazy import RecentlyUsed
from shapquad.models.links import Sigmoid
from shapquad.products.blocks import in_blocks
from shapquad.products.fourier import series_of, series_values

_DEFAULT_ERROR = 1e-13  # about the rounding error of the series' sum
_LARGEST_ERROR = 1e-3  # up to which the bound on the series' error holds
_REACH_STEP = 4.0  # rows share a series if their scores stay within the same multiple of this
# The number of terms grows with the reach. Log-odds beyond this come from columns in wrong units.
_USUAL_EXTENT = 16.0  # of a row's effects. Up to twice this, the accuracy sets most of the terms.
_LONGEST_REACH = 2000.0
# Beyond these log-odds, values are about 1e-7 at most, and the series gives 8 digits or fewer.
_SATURATED = 16.0


def has_additive_score(scale: BentScale) -> bool:
    bend, longest = scale.bend, scale.game.longest_product
    is_sigmoid = bend.response is not None and isinstance(bend.response.link, Sigmoid)
    return is_sigmoid and bend.head is None and longest is not None and longest <= 1


class AdditiveScores:
    """Takes the background in batches whose effects fit in memory, and keeps the latest."""

    def __init__(self, scale: BentScale, read: Ints) -> None:
        response, (n_others, n_outputs) = scale.bend.response, scale.starts.shape
        assert response is not None
        assert isinstance(response.link, Sigmoid)
        self._scale, self._read, self._steepness = scale, read, response.link.steepness
        self._is_loss = isinstance(response, SigmoidLoss)
        self._error = min(scale.spec.tolerance or _DEFAULT_ERROR, _LARGEST_ERROR)
        self._solver = scale.game.solver(Shapley(), 1, n_others)
        size = budgets.TASK_BYTES // (8 * n_outputs * max(1, len(read)))
        rows, self._kept = scale.background.rows, RecentlyUsed[int, Floats](1)
        by_batch = [_extents(self._effects(rows[batch])) for batch in in_batches(n_others, size)]
        extents = np.concatenate(by_batch)
        # A series grows with the reach of its batch, so rows that reach much further go apart.
        bands = np.log2(np.maximum(1.0, extents.max(axis=(1, 2)) / _USUAL_EXTENT)).astype(int)
        members = [np.flatnonzero(bands == band) for band in np.unique(bands)]
        self._batches = [own[batch] for own in members for batch in in_batches(len(own), size)]
        self._others_extents = np.stack([extents[batch].max(axis=0) for batch in self._batches])

    def _effects(self, rows: Matrix) -> Floats:
        """(n, outputs, players) on the scale of the log-odds."""
        effects = np.zeros((rows.shape[0], self._scale.form.n_outputs, len(self._read)))
        places = np.searchsorted(self._read, self._solver.subsets[:, 0])
        with set_up():
            effects[:, :, places] = self._steepness * self._solver.solve(rows).transpose(0, 2, 1)
        return effects

    def _others(self, batch: int) -> Floats:
        rows = self._scale.background.rows
        return self._kept.get(batch, lambda: self._effects(rows[self._batches[batch]]))

    def _reaches(self, request: Request, effects: Floats) -> Floats:
        """(batches, n, outputs) a bound on the size of the log-odds of any hybrid row."""
        base = self._scale.game.base_value + (0.0 if request.offset is None else request.offset)
        extents = _extents(effects) + self._others_extents[:, None]
        odds = self._steepness * base
        return np.maximum(extents[..., 0] + odds, extents[..., 1] - odds)

    def accept(self, request: Request, can_enumerate: bool) -> tuple[Bools, Floats]:
        """Which rows the series suits, and the effects of those, for `solve`."""
        effects = self._effects(request.rows)
        suits = self._reaches(request, effects).max(axis=(0, 2)) <= _LONGEST_REACH
        if can_enumerate:
            suits &= ~self._is_saturated(request)
        return suits, effects[suits]

    def _is_saturated(self, request: Request) -> Bools:
        """For each row, whether it and the whole background lie far out in one tail.

        The series' error is absolute, so it can then be larger than the values.
        """
        starts, ends = self._scale.starts, request.ends
        offset = 0.0 if request.offset is None else request.offset
        lowest = self._steepness * (np.minimum(ends, starts.min(axis=0)) + offset)
        highest = self._steepness * (np.maximum(ends, starts.max(axis=0)) + offset)
        return ((lowest > _SATURATED) | (highest < -_SATURATED)).any(axis=1)

    def solve(self, effects: Floats, request: Request) -> Solution:
        n_rows = len(request.ends)
        reaches, values = self._reaches(request, effects), request.zeros(n_rows)
        offsets = np.zeros_like(request.ends) + (0.0 if request.offset is None else request.offset)

        def add_row(output: int, others: Floats, number: int, row: int) -> None:
            batch = self._batches[number]
            reach = _REACH_STEP * math.ceil(reaches[number, row, output] / _REACH_STEP)
            scores = self._steepness * (self._scale.starts[batch, output] + offsets[row, output])
            given = effects[row, output], others, scores, self._scale.background.weights[batch]
            for order, out in in_steps(list(zip(request.orders, values, strict=True))):
                problem = request.index, order, len(self._read)
                series = series_of(self._is_loss, reach, self._error, *problem)
                out[row, :, output] += series_values(series, *given, order)

        for number in in_steps(range(len(self._batches)), list(map(len, self._batches))):
            for output in in_steps(range(effects.shape[1])):
                task = partial(add_row, output, in_blocks(self._others(number)[:, output]), number)
                run_tasks(task, range(n_rows), [1.0] * n_rows)
        if request.y is not None and request.orders[0] == 1:  # the loss's linear part, (1/2 - y) s
            values[0] += (0.5 - request.y) * effects.transpose(0, 2, 1)
        return Solution(request.arrange(values), self._error)


def _extents(effects: Floats) -> Floats:
    """The sum of the positive effects and that of the negative ones' sizes, along a last axis."""
    return np.stack([np.maximum(sign * effects, 0.0).sum(axis=-1) for sign in (1, -1)], axis=-1)
