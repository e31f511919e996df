"""Samples each row in rounds until it is accurate enough, unless enumerating it is faster.

A round has strata, and draws twice from each. A draw is a background row with random coalitions.
A row's way and its random numbers depend on that row alone.
"""

from __future__ import annotations

import hashlib
import math
from functools import partial

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, Matrix, in_batches
from shapquad.coalitions.bent_pairs import NANOSECONDS_TO_BEND, BentPairs, Request
from shapquad.coalitions.controls import Control, ControlByGroup, ControlByRow
from shapquad.coalitions.enumerating import enumerate_rows, time_to_enumerate
from shapquad.coalitions.sampling import sample_residuals
from shapquad.coalitions.stopping import ROUNDING, Pool, solution_of
from shapquad.coalitions.strata import main_direction, similar_rows_together
from shapquad.core.bending import BentScale
from shapquad.core.pair_games import LANES
from shapquad.core.scales import Solution
from shapquad.core.threads import finish_step, in_steps, run_tasks
from shapquad.data.convert import as_dense
from shapquad.data.hybrids import spelled
from shapquad.models.mixed import InputRows

# A round has at least so many strata, whose twin draws give a standard error its precision.
_FEWEST_STRATA = 96
MOST_ROWS_TO_VISIT = 256  # a round visits each row of a background this small, and else a sample
_N_SEGMENTS = 16  # of a larger background, each with several strata even in the first round
_EVEN_SHARE = 0.3  # of the mean spread is added to each segment's, which is only roughly known
_LARGEST_ROUND = 256  # times the first
# A row that has taken a minute, in nanoseconds, keeps the standard errors that it has reached.
_LONGEST_ROW = 6e10
# A step, such as a vote, can be flat in nearly every draw. Draws that all agree then say nothing of
# the error, so the row goes on for so many nanoseconds to find the rare ones that cross the step.
_LONGEST_SEARCH = 1e8
_COST_OF_CONTROL = 0.1  # as a share of sampling


class Sampler:
    """What the rows of one scale share: the strata of its background, and its control variate."""

    def __init__(self, scale: BentScale, relative_error: float) -> None:
        self._relative_error, weights = relative_error, scale.background.weights
        self._visits_all = len(weights) <= MOST_ROWS_TO_VISIT
        self._control: Control
        if self._visits_all and scale.game.weighs_pairs:
            self._control = ControlByRow(scale)
        else:
            self._control = ControlByGroup(scale, scale.starts @ main_direction(scale.starts))
        if self._visits_all:  # a stratum is one row, and a heavy row makes several
            counts = np.ceil(_FEWEST_STRATA * weights - 1e-9).astype(np.intp).clip(1)
            self._others: Ints = np.repeat(np.arange(len(weights)), counts)
            self._shares = np.repeat(weights / counts, counts)
        else:  # a stratum is a run of similar rows
            self._others = similar_rows_together(scale)
            self._cumulative_weights = np.cumsum(weights[self._others])[:-1]

    def solve(self, request: Request) -> Solution:
        rows = range(len(request.ends))
        slopes = np.stack(run_tasks(partial(self._control.slopes, request), rows))

        def solve_row(row: int) -> tuple[list[Floats], list[Floats], float | None]:
            own = [each[row : row + 1] for each in known]
            return self._solve_row(request.of_rows(np.array([row])), slopes[row], own)

        for is_control in in_steps([True, False], [_COST_OF_CONTROL, 1.0]):
            if is_control:
                known = self._control.values(request, slopes)
            else:
                found = run_tasks(solve_row, rows, [1.0] * len(rows))
        return solution_of(found)

    def _solve_row(
        self, request: Request, slopes: Floats, known: list[Floats]
    ) -> tuple[list[Floats], list[Floats], float | None]:
        """One row's arranged values, their standard errors and, if it was sampled, the worst.

        `known` holds the exact values of its control variate, which has these slopes.
        """
        scale, costs = request.scale, request.scale.game.pair_costs
        pool, rng = Pool([each[0] for each in request.arrange(known)]), _generator_of(request.rows)
        per_block = LANES * (costs.in_block + 2 * NANOSECONDS_TO_BEND * scale.form.n_outputs)
        if self._visits_all:
            pairs = request.pairs(np.arange(len(scale.starts)))
            exact_time = time_to_enumerate(request, pairs.movers.counts)
            exact_time -= costs.pair * len(scale.starts)  # which both ways take
            round_time = 2 * len(self._shares) * per_block
            visit = partial(self._visit_all, pairs, slopes[self._control.group_of], rng, pool)
        else:
            exact_time = time_to_enumerate(request)
            round_time = 2 * _FEWEST_STRATA * (costs.pair + per_block)
            noise = np.zeros((2, _N_SEGMENTS))
            visit = partial(self._visit_some, request, slopes, known[0][0], noise, rng, pool)
        size = n_needed = 1
        while exact_time > round_time * (pool.size + n_needed):
            visit(size)
            pool.size += size
            ratio = pool.relative_error / self._relative_error
            n_needed = 0
            if ratio > 1:  # variance ~ 1 / size
                n_needed = math.ceil(pool.size * (min(ratio, 1e100) ** 2 - 1))
            elif pool.relative_error < ROUNDING and not slopes.any():
                n_needed = math.ceil(_LONGEST_SEARCH / round_time) - pool.size
            if n_needed <= 0 or pool.size * round_time > _LONGEST_ROW:
                return pool.values, pool.standard_errors, pool.relative_error
            size = min(n_needed, 4 * pool.size, _LARGEST_ROUND)
        values = [each[0] for each in request.arrange(enumerate_rows(request))]
        return values, [np.zeros_like(each) for each in values], None

    def _visit_all(
        self, pairs: BentPairs, slopes: Floats, rng: np.random.Generator, pool: Pool, size: int
    ) -> None:
        """A round over a small background. A larger round has more coalitions in each draw."""
        for strata in _batches_of_strata(pairs.request, len(self._shares), size):
            draws = np.repeat(self._others[strata], 2)
            found = sample_residuals(pairs, slopes, draws, size, rng)
            pool.add_twins(pairs.request.arrange(found), self._shares[strata], size)
            finish_step()

    def _visit_some(
        self,
        request: Request,
        slopes: Floats,
        known: Floats,
        noise: Floats,
        rng: np.random.Generator,
        pool: Pool,
        size: int,
    ) -> None:
        """A round over a large background. A larger round has more and finer strata.

        Each segment of the background gets strata in proportion to the spread that its draws have
        had so far, which gives the least variance (Neyman). `noise` keeps count of that: the sum of
        the twins' squared differences, and their number.
        """
        spreads = np.sqrt(noise[0] / np.maximum(noise[1], 1))
        wanted = spreads + (_EVEN_SHARE * spreads.mean() or 1.0)
        counts = np.ceil(size * _FEWEST_STRATA * wanted / wanted.sum() - 1e-9).astype(np.intp)
        segments = np.repeat(np.arange(_N_SEGMENTS), counts)
        widths = 1 / (_N_SEGMENTS * counts[segments])
        lows = np.cumsum(widths) - widths
        for strata in _batches_of_strata(request, len(segments), 1):
            places = lows[strata, None] + widths[strata, None] * rng.random((len(strata), 2))
            others = self._others[
                np.searchsorted(self._cumulative_weights, places.ravel(), "right")
            ]
            own = slopes[self._control.group_of[others]]
            found = sample_residuals(request.pairs(others), own, np.arange(len(others)), 1, rng)
            if request.index.is_efficient and request.orders[0] == 1:
                _make_add_up(request, known, found[0])
            squares = pool.add_twins(request.arrange(found), widths[strata], size)
            noise += [np.bincount(segments[strata], each, _N_SEGMENTS) for each in (squares, None)]
            finish_step()


def _make_add_up(request: Request, known: Floats, draws: Floats) -> None:
    """A draw adds up to its own background row's gap, and should to the mean gap.

    The difference has mean 0, so sharing it out by the size of the `known` values adds no bias.
    """
    total = request.gaps[0] - known.sum(axis=0)
    sizes = abs(known).sum(axis=1, keepdims=True)
    shares = sizes / sizes.sum() if sizes.any() else np.full_like(sizes, 1 / len(sizes))
    draws += shares * (total - draws.sum(axis=1))[:, None]


def _batches_of_strata(request: Request, n_strata: int, n_blocks: int) -> list[Ints]:
    in_cache = budgets.CACHE_BYTES // (2 * 8 * n_blocks * LANES * request.scale.form.n_outputs)
    return in_batches(n_strata, min(in_cache, request.pairs_at_once // 2))


def _generator_of(row: Matrix) -> np.random.Generator:
    """Seeded by the row's own numbers, so that the errors of different rows are independent."""
    if isinstance(row, InputRows):  # the user's code may round differently in another batch
        cells = spelled(row.table)
    else:
        numbers = as_dense(row).astype(np.float64) + 0.0  # which turns -0 into 0
        numbers[np.isnan(numbers)] = np.nan  # of which there are many bit patterns
        cells = numbers.tobytes()
    return np.random.default_rng(int.from_bytes(hashlib.sha256(cells).digest()))
