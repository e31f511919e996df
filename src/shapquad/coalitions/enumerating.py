"""Exact values, from every coalition of the players who matter."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, in_batches
from shapquad.coalitions.bent_pairs import NANOSECONDS_TO_BEND, BentPairs, Request
from shapquad.coalitions.crediting import Weighing, add_credit, log_weights, signs
from shapquad.core.pair_games import LANE_BITS, LANE_MASKS, LANES, Cube
from shapquad.core.threads import in_steps, run_tasks
from shapquad.errors import TooLargeError
from shapquad.indices import Index

# The worths of one step, of which the bend makes a few copies, stay in the cache.
_NUMBERS_AT_ONCE = budgets.CACHE_BYTES // 32
# Unless a pair's players do not fit then: a smaller cube would cost more in setting up.
_FEWEST_FREE = 11
_LONGEST_ROW = 1.2e11  # two minutes, in nanoseconds, beyond which exact values are refused
_MOST_COUNTED = 900.0  # players, since 2^900 is finite


def time_to_enumerate(request: Request, counts: Ints | None = None) -> Any:
    """Each row's, if (rows, pairs) `counts` of players matter, or else the most for any row."""
    evaluator = request.evaluator
    if counts is None:
        return len(evaluator.starts) * time_to_enumerate(request, np.array([len(request.read)]))
    costs, n_players = evaluator.costs, np.clip(counts, LANE_BITS, _MOST_COUNTED)
    crediting = 0.03 * evaluator.bend.n_outputs * n_players ** max(request.orders)
    each = costs.in_cube + NANOSECONDS_TO_BEND * evaluator.starts.shape[1] + crediting
    return (costs.pair + each * 2.0**n_players).sum(axis=-1)


def calls_to_enumerate(counts: Ints) -> Any:
    """Each row's, if (rows, pairs) `counts` of players matter. The ends need no calls."""
    return (2.0 ** np.clip(counts, 1, _MOST_COUNTED) - 2).sum(axis=-1)


def enumerate_rows(request: Request) -> list[Floats]:
    """The rows' exact values, (n, subsets, outputs) for each order."""
    n_rows, longest = len(request.ends), time_to_enumerate(request)
    in_memory = request.pairs_at_once // len(request.evaluator.starts)
    batches = in_batches(n_rows, min(in_memory, int(budgets.STEP_NANOSECONDS / longest)))
    sizes = [len(batch) for batch in batches]
    found = run_tasks(lambda rows: _mean_over_background(request.of_rows(rows)), batches, sizes)
    return [np.concatenate(of_order) for of_order in zip(*found, strict=True)]


def require_few_players(request: Request) -> None:
    """Refuse promptly if enumerating a row would take too long."""
    if time_to_enumerate(request) > _LONGEST_ROW:
        rows = in_batches(len(request.ends), 1)
        run_tasks(lambda row: _require_few_players(request.of_rows(row)), rows)


def _require_few_players(request: Request) -> None:
    time, n_others = 0.0, len(request.evaluator.starts)
    for others in in_batches(n_others, request.pairs_at_once):
        counts = request.pairs(others).movers.counts
        if (time := time + time_to_enumerate(request, counts)) > _LONGEST_ROW:
            hours = time * n_others / (others[-1] + 1) / 3.6e12
            raise TooLargeError(
                f"Exact values take every coalition of the features that matter, and one row has "
                f"up to {counts.max():,} of those: 2^{counts.max()} coalitions for a background "
                f"row, and roughly {hours:.2g} hours in all. Use relative_error=0.01 to sample, or "
                f"fewer features with groups=."
            )


def _mean_over_background(request: Request) -> list[Floats]:
    weights, n_rows = request.evaluator.weights, len(request.ends)
    values = request.zeros(n_rows)
    for others in in_steps(in_batches(len(weights), request.pairs_at_once)):
        for total, by_pair in zip(values, _enumerate_pairs(request.pairs(others)), strict=True):
            by_row = by_pair.reshape(n_rows, len(others), *total.shape[1:])
            total += np.einsum("b,nbso->nso", weights[others], by_row)
    return values


def _enumerate_pairs(pairs: BentPairs) -> list[Floats]:
    """(n_pairs, subsets, outputs) for each order."""
    request, movers, n_raw = pairs.request, pairs.movers, pairs.starts.shape[1]
    counts = movers.counts
    most_free = max(_FEWEST_FREE, (_NUMBERS_AT_ONCE // n_raw).bit_length() - 1)
    batches = []
    for n_slots in np.unique(counts[counts > 0]).tolist():
        alike = np.flatnonzero(counts == n_slots)
        size = max(1, _NUMBERS_AT_ONCE // n_raw >> max(n_slots, LANE_BITS))
        batches += [(n_slots, alike[at : at + size]) for at in range(0, len(alike), size)]
    values = request.zeros(len(counts))
    for n_slots, batch in in_steps(batches, [len(batch) * 2.0**n for n, batch in batches]):
        n_free, found = max(LANE_BITS, min(n_slots, most_free)), request.zeros(len(batch))
        for fixed in in_steps(range(1 << max(0, n_slots - n_free))):
            worths = pairs.worths(
                pairs.games.in_cube(Cube(batch, movers.slots, n_free, fixed)), batch
            )
            for order, out in zip(request.orders, found, strict=True):
                weighing = _cube_weighing(request.index, order, n_slots, n_free, fixed)
                add_credit(worths, weighing, movers, batch, len(request.read), out)
        for whole, part in zip(values, found, strict=True):
            whole[batch] = part
    return values


@lru_cache(maxsize=64)
def _cube_weighing(index: Index, order: int, n_slots: int, n_free: int, fixed: int) -> Weighing:
    """A block's weights depend only on how many of the slots beyond its lanes' own are present."""
    n_bits = n_free - LANE_BITS
    beyond: Ints = np.arange(1 << n_bits) | fixed << n_bits
    present = -(beyond[:, None] >> np.arange(max(0, n_slots - LANE_BITS)) & 1)
    present = np.hstack([np.tile(LANE_MASKS, (len(beyond), 1)), present])
    counts = np.bitwise_count(beyond).astype(np.int64)
    return Weighing(present[None], _lane_weights(index, order, n_slots), counts[None])


@lru_cache(maxsize=256)
def _lane_weights(index: Index, order: int, n_slots: int) -> Floats:
    lanes = np.arange(LANES)
    sizes = np.bitwise_count(lanes) + np.arange(max(0, n_slots - LANE_BITS) + 1)[:, None]
    by_size = signs(order) * np.exp(log_weights(index, order, n_slots))
    weights = by_size[:, np.minimum(sizes, n_slots)] * (lanes < 2**n_slots)
    return np.ascontiguousarray(weights.transpose(1, 0, 2))
