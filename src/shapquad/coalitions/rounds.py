"""The sampler. It takes each row in rounds until it is accurate enough, or enumerating is cheaper.

A round has strata, and draws twice from each. A row's way and its random numbers depend on that
row alone.
"""

from __future__ import annotations

import hashlib
import math
from itertools import pairwise

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Matrix
from shapquad.coalitions.bent_pairs import BentPairs, Request
from shapquad.coalitions.controls import MakeControl
from shapquad.coalitions.enumerating import calls_to_enumerate, enumerate_rows, time_to_enumerate
from shapquad.coalitions.plans import Plan
from shapquad.coalitions.sampling import Sample
from shapquad.coalitions.stopping import ROUNDING, Pool, solution_of
from shapquad.coalitions.strata import N_FOLDS, Spreads, Strata
from shapquad.core.pair_games import HALF, LANES
from shapquad.core.scales import Solution
from shapquad.core.threads import finish_step, run_tasks, set_up
from shapquad.data.convert import as_dense
from shapquad.data.hybrids import spelled
from shapquad.models.mixed import InputRows

_MOST_GROWTH = 4  # a round is at most so many times all before it, whose errors are only rough
_LARGEST_ROUND = 256  # times the first


def sample_rows(request: Request, plan: Plan, relative_error: float, seed: int = 0) -> Solution:
    """Each row goes on until it meets this error, or the plan's limit."""
    with set_up():
        controls = plan.controls(request)

    def solve(row: int) -> tuple[list[Floats], list[Floats], float | None]:
        own = request.of_rows(np.array([row]))
        if (pool := _sample_row(row, own, plan, controls, relative_error, seed)) is not None:
            return pool.values, pool.standard_errors, pool.relative_error
        values = [each[0] for each in own.arrange(enumerate_rows(own))]
        return values, [np.zeros_like(each) for each in values], None

    return solution_of(run_tasks(solve, range(len(request.ends)), [1.0] * len(request.ends)))


def _sample_row(
    row: int, request: Request, plan: Plan, make: MakeControl, relative_error: float, seed: int
) -> Pool | None:
    """None if the row is better enumerated. Sizes and costs count in first rounds."""
    rng = _generator_of(request.rows, seed, *request.orders)
    n_others = len(request.evaluator.starts)
    with set_up():
        pairs = request.pairs(np.arange(n_others)) if plan.sets_up_all else None
        control = make(row, request, pairs)
    pool, spreads = Pool([each[0] for each in request.arrange(control.known)]), Spreads()
    exact, most = _cost_of_exact(request, pairs) / plan.first, max(1, int(plan.most / plan.first))
    spent, size, n_needed = 0, 1, 1
    while exact > min(max(plan.always_exact / plan.first, spent + n_needed), most - spent):
        weight = size**plan.power
        for strata in _batches(request, plan.strata(request, size, spreads)):
            with set_up():
                found = control.estimates(Sample(request, pairs, strata, rng))
            spreads.add(strata, pool.add_twins(request.arrange(found), strata.shares, weight))
            finish_step()
        spent, pool.weight = spent + size, pool.weight + weight
        if spent >= most:
            return pool
        error, n_needed = pool.relative_error, 0
        if error > relative_error:  # the variance falls as 1 / weight
            missing = pool.weight * (min(error / relative_error, 1e100) ** 2 - 1)
            n_needed = math.ceil(missing ** (1 / plan.power))
        elif error < ROUNDING and control.is_flat:
            n_needed = math.ceil(plan.search / plan.first) - spent
        if n_needed <= 0:
            return pool
        size = min(n_needed, _MOST_GROWTH * spent, _LARGEST_ROUND, most - spent)
    return None


def _cost_of_exact(request: Request, pairs: BentPairs | None) -> float:
    """In the plan's unit, beyond setting up these pairs, which sampling takes too."""
    if pairs is None:
        return time_to_enumerate(request)
    counts, evaluator = pairs.movers.counts, request.evaluator
    if evaluator.calls_model:
        return calls_to_enumerate(counts)
    return time_to_enumerate(request, counts) - evaluator.costs.pair * len(counts)


def _batches(request: Request, strata: Strata) -> list[Strata]:
    """Near-equal runs of the strata, which stay in the cache unless a fit is to learn from them."""
    n_blocks, n_strata = -(-strata.size // HALF), len(strata.edges) - 1
    n_bytes = 16 * n_blocks * max(LANES * request.evaluator.starts.shape[1], len(request.read))
    count = min(budgets.CACHE_BYTES // n_bytes, request.pairs_at_once // 2)
    if request.evaluator.calls_model:
        n_bytes = max(n_bytes, 16 * request.n_values, 2 * strata.size * len(request.read))
        count = max(budgets.TASK_BYTES // 2 // n_bytes, 4 * N_FOLDS)
    n_batches = -(-n_strata // max(1, count))
    firsts = [n_strata * number // n_batches for number in range(n_batches + 1)]
    return [strata._replace(edges=strata.edges[first : end + 1]) for first, end in pairwise(firsts)]


def _generator_of(row: Matrix, *seeds: int) -> np.random.Generator:
    """Seeded by the row's own numbers, so that the errors of different rows are independent."""
    if isinstance(row, InputRows):  # the user's code may round differently in another batch
        cells = spelled(row.table)
    else:
        numbers = as_dense(row).astype(np.float64) + 0.0  # which turns -0 into 0
        numbers[np.isnan(numbers)] = np.nan  # of which there are many bit patterns
        cells = numbers.tobytes()
    return np.random.default_rng([*seeds, int.from_bytes(hashlib.sha256(cells).digest())])
