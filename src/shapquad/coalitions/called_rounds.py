"""Samples the rows of a called game in rounds, until each is accurate enough or has had its calls.

A row's rounds depend on that row alone. All rows take a round together, so that they share its fit.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from shapquad.arrays import Floats
from shapquad.coalitions.bent_pairs import Request
from shapquad.coalitions.called import N_REPLICAS, CalledGames, CalledSampler, Estimate
from shapquad.coalitions.stopping import ROUNDING, Pool, solution_of
from shapquad.core.pair_games import RowPairs
from shapquad.core.scales import Solution
from shapquad.core.threads import finish_step, run_tasks, set_up
from shapquad.mixing.calling import CalledPairGames

MOST_CALLS = 2**20  # for one row, which then keeps the standard errors that it has reached
_FIRST_ROUND = 4096  # calls. Each later round has as many as all before it.
_LARGEST_SHARED_ROUND = 8192  # a fit over all donors takes memory in its calls, and gains little
# A row is enumerated if that takes no more calls than this, or than so many times its next round.
_ALWAYS_EXACT, _WORTH_OF_EXACTNESS = 2**15, 4
# A step, such as a vote, can be flat in nearly every draw. Draws that all agree then say nothing of
# the error, so the row takes so many calls to find the rare ones that cross the step.
_LONGEST_SEARCH = 2**15


@dataclass(eq=False)
class _Row:
    request: Request
    pool: Pool
    is_exact: bool = False


def solve_called(request: Request, relative_error: float) -> Solution:
    weights = request.scale.background.weights
    sampler = CalledSampler(request.index, request.orders, weights, seed=0)
    nothing = [each[0] for each in request.arrange(request.zeros(1))]
    rows = [
        _Row(request.of_rows(at), Pool(nothing)) for at in np.arange(len(request.ends))[:, None]
    ]
    active, round_ = rows, 0
    while active:
        run_tasks(partial(_take_round, sampler, round_), active)
        left = [row for row in active if not _is_done(row, relative_error)]
        finish_step(1 - len(left) / len(active))
        active, round_ = left, round_ + 1
    return solution_of(
        [
            (r.pool.values, r.pool.standard_errors, None if r.is_exact else r.pool.relative_error)
            for r in rows
        ]
    )


def _is_done(row: _Row, relative_error: float) -> bool:
    error, n_calls = row.pool.relative_error, row.pool.size
    is_searching = error < ROUNDING and n_calls < _LONGEST_SEARCH
    return row.is_exact or n_calls >= MOST_CALLS or not (error > relative_error or is_searching)


def _take_round(sampler: CalledSampler, round_: int, row: _Row) -> None:
    request, scale, spent = row.request, row.request.scale, row.pool.size
    pairs = scale.game.pair_games(RowPairs(request.rows, scale.background.rows))
    assert isinstance(pairs, CalledPairGames)
    games = CalledGames(pairs, request.read, partial(_bend, request))
    n_calls = min(max(_FIRST_ROUND, spent), MOST_CALLS - spent)
    exact_calls = games.costs.sum()
    if exact_calls <= min(max(_ALWAYS_EXACT, _WORTH_OF_EXACTNESS * n_calls), MOST_CALLS - spent):
        nothing = [np.zeros_like(each[0]) for each in request.arrange(request.zeros(1))]
        row.pool, row.is_exact, n_calls = Pool(nothing), True, max(1, int(exact_calls))
    elif sampler.calls_by_donor(games, n_calls) is None:
        n_calls = min(n_calls, _LARGEST_SHARED_ROUND)
    with set_up():
        found = sampler.solve(games, n_calls, round_)
    values = [each[0] for each in request.arrange([part.values[None] for part in found])]
    errors = request.arrange([_errors(part) for part in found])
    row.pool.add(values, [(each**2).mean(axis=0) for each in errors], n_calls)


def _bend(request: Request, raw: Floats) -> Floats:
    """The request's one row has the same offset and target in every pair."""
    return request.bend(raw, np.zeros(len(raw), np.intp))


def _errors(estimate: Estimate) -> Floats:
    """Replicas whose mean square is the variance, from which sums of subsets get theirs."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (N_REPLICAS, len(estimate.values), 1))
    replicas = np.where((estimate.replicas**2).any(axis=0), estimate.replicas, signs)
    return replicas / np.sqrt((replicas**2).mean(axis=0)) * np.sqrt(estimate.variances)
