"""The sampler. It takes each row in rounds until it is accurate enough, or enumerating is cheaper.

A round has strata, and draws twice from each. A row's way and its random numbers depend on that
row alone. Rows still take their rounds together where they can, since Python's steps hold the GIL.
"""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, in_batches
from shapquad.coalitions.bent_pairs import BentPairs, Request
from shapquad.coalitions.controls import MakeControl
from shapquad.coalitions.enumerating import calls_to_enumerate, enumerate_rows, time_to_enumerate
from shapquad.coalitions.plans import Plan
from shapquad.coalitions.randomness import Streams
from shapquad.coalitions.sampling import Sample
from shapquad.coalitions.stopping import ROUNDING, Pool, joined
from shapquad.coalitions.strata import N_FOLDS, Spreads, Strata
from shapquad.core.pair_games import HALF, LANES
from shapquad.core.scales import Solution
from shapquad.core.threads import finish_step, run_tasks, set_up

_MOST_GROWTH = 4  # a round is at most so many times all before it, whose errors are only rough
_LARGEST_ROUND = 256  # times the first
# Enough for threads to share. Batches affect rounding, so they do not follow the number of threads.
_FEWEST_TASKS = 16


def sample_rows(request: Request, plan: Plan, relative_error: float, seed: int = 0) -> Solution:
    """Each row goes on until it meets this error, or the plan's limit."""
    with set_up():
        controls = plan.controls(request)

    def solve(rows: Ints) -> Solution:
        return _sample_together(rows, request.of_rows(rows), plan, controls, relative_error, seed)

    n_rows, in_memory = len(request.ends), request.pairs_at_once // len(request.evaluator.starts)
    batches = in_batches(n_rows, min(plan.rows_at_once, in_memory, -(-n_rows // _FEWEST_TASKS)))
    solutions = run_tasks(solve, batches, [len(batch) for batch in batches])
    return joined(list(zip(batches, solutions, strict=True)))


def _sample_together(
    positions: Ints, request: Request, plan: Plan, make: MakeControl, goal: float, seed: int
) -> Solution:
    """The request has the rows at these `positions`. Sizes and costs count in first rounds."""
    streams, n_rows = Streams(request.rows, seed, *request.orders), len(positions)
    n_others = len(request.evaluator.starts)
    with set_up():
        pairs = request.pairs(np.arange(n_others)) if plan.sets_up_all else None
        control = make(positions, request, pairs)
    pool, spreads = Pool(request.arrange(control.known)), Spreads()

    def take_round(rows: Ints, size: int) -> None:
        weight = size**plan.power
        for own, strata in _batches(request, plan, rows, plan.strata(request, size, spreads)):
            keys = streams.take(own, 2 * len(strata.shares))
            with set_up():
                found = control.estimates(Sample(request, pairs, own, strata, keys))
            spreads.add(strata, pool.add_twins(own, request.arrange(found), strata.shares, weight))
            finish_step()
        pool.weights[rows] += weight

    exact, most = _cost_of_exact(request, pairs) / plan.first, max(1, int(plan.most / plan.first))
    spent, needed, is_exact = np.zeros(n_rows), np.ones(n_rows), np.zeros(n_rows, bool)
    while True:
        by_sampling = np.maximum(plan.always_exact / plan.first, spent + needed)
        is_exact |= (needed > 0) & (exact <= np.minimum(by_sampling, most - spent))
        largest = np.minimum(np.clip(_MOST_GROWTH * spent, 1, _LARGEST_ROUND), most - spent)
        sizes = np.where((needed > 0) & ~is_exact, np.minimum(needed, largest), 0)
        if not len(rows := np.flatnonzero(sizes)):
            break
        for size in sorted(set(sizes[rows].tolist())):
            take_round(np.flatnonzero(sizes == size), int(size))
        spent += sizes
        needed[:], rows = 0, rows[spent[rows] < most]
        if len(rows):
            errors = pool.solution(rows)[1]
            # The variance falls as 1 / weight.
            missing = pool.weights[rows] * (np.clip(errors / goal, 1, 1e100) ** 2 - 1)
            is_blind = (errors < min(ROUNDING, goal)) & control.is_flat[rows]
            searching = math.ceil(plan.search / plan.first) - spent[rows]
            needed[rows] = np.where(is_blind, searching, np.ceil(missing ** (1 / plan.power)))
    parts: list[tuple[Ints, Solution]] = []
    if len(rows := np.flatnonzero(~is_exact)):
        parts.append((rows, pool.solution(rows)[0]))
    if len(rows := np.flatnonzero(is_exact)):
        values = request.arrange(enumerate_rows(request.of_rows(rows)))
        parts.append((rows, Solution(values, 0.0, method="enumeration")))
    return joined(parts)


def _cost_of_exact(request: Request, pairs: BentPairs | None) -> Floats:
    """For each row, in the plan's unit, beyond setting up these pairs, which sampling takes too."""
    if pairs is None:
        return time_to_enumerate(request)
    counts, evaluator = pairs.movers.counts.reshape(len(request.ends), -1), request.evaluator
    if evaluator.calls_model:
        return calls_to_enumerate(counts)
    return time_to_enumerate(request, counts) - evaluator.costs.pair * counts.shape[1]


def _batches(request: Request, plan: Plan, rows: Ints, strata: Strata) -> list[tuple[Ints, Strata]]:
    """Some rows with all strata, or one with some. They fit the cache, unless a fit needs more."""
    n_blocks, n_strata = -(-strata.size // HALF), len(strata.edges) - 1
    n_bytes = 16 * n_blocks * max(LANES * request.evaluator.starts.shape[1], len(request.read))
    count = min(budgets.CACHE_BYTES // n_bytes, request.pairs_at_once // 2)
    if not plan.sets_up_all:  # the games of the drawn pairs need room too
        count //= 2
    if request.evaluator.calls_model:
        n_bytes = max(n_bytes, 16 * request.n_values, 2 * strata.size * len(request.read))
        count = max(budgets.TASK_BYTES // 2 // n_bytes, 4 * N_FOLDS)
    n_batches = -(-n_strata // max(1, count))
    firsts = [n_strata * number // n_batches for number in range(n_batches + 1)]
    runs = [strata._replace(edges=strata.edges[first : end + 1]) for first, end in pairwise(firsts)]
    return [(rows[own], run) for own in in_batches(len(rows), count // n_strata) for run in runs]
