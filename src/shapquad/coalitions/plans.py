"""What the sampler does differently for a model that we read and for one that we call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from shapquad import budgets
from shapquad.coalitions.bent_pairs import NANOSECONDS_TO_BEND, Evaluator, Request
from shapquad.coalitions.controls import Control, GroupControls, PairControls
from shapquad.coalitions.fitting import fitted_controls
from shapquad.coalitions.strata import (
    FEWEST_STRATA,
    N_FOLDS,
    Line,
    Spreads,
    Strata,
    main_direction,
    similar_rows_together,
)
from shapquad.core.bending import BentScale
from shapquad.core.pair_games import HALF, LANES
from shapquad.memory import require_memory

_MOST_ROWS_TO_VISIT = 256  # a round visits each row of a background this small, and else a sample
_MOST_NANOSECONDS, _NANOSECONDS_OF_SEARCH = 6e10, 1e8
MOST_CALLS, _CALLS_OF_SEARCH = 2**20, 2**15
_FIRST_CALLS, _ALWAYS_EXACT_CALLS = 4096, 2**15
_FITTED_POWER = 1.7  # a larger round also has a better fit
_LARGEST_DRAW = 2**12  # units, so that a batch can hold several strata of each fold

_Controls = Callable[[Request], Callable[[int], Control]]


@dataclass(frozen=True, eq=False)
class Plan:
    """How rows are sampled. Costs are for one row, in nanoseconds or else in calls of the model.

    Attributes:
        controls: From a request to a function that makes the control variate of each of its rows.
        strata: Those of a round that has so many times the first one's coalitions.
        sets_up_all: Whether a row is paired with the whole background once, or draw by draw.
        first: The cost of the first round.
        most: A row that has cost so much keeps the standard errors that it has reached.
        search: A step, such as a vote, can be flat in nearly every draw. Draws that all agree say
            nothing of the error, so the row spends this to find the rare ones that cross the step.
        always_exact: A row is enumerated if that costs no more than this, or than sampling would.
        power: A round's variance falls with this power of its size.
        batch_bytes: For each array of the strata that are sampled together.
    """

    controls: _Controls
    strata: Callable[[Request, int, Spreads], Strata]
    sets_up_all: bool
    first: float
    most: float = _MOST_NANOSECONDS
    search: float = _NANOSECONDS_OF_SEARCH
    always_exact: float = 0.0
    power: float = 1.0
    batch_bytes: int = budgets.CACHE_BYTES


def plan_for_read_model(scale: BentScale) -> Plan:
    """Coalitions are cheap beside setting up a pair, so each draw fills its blocks."""
    weights, costs = scale.background.weights, scale.game.pair_costs
    visits_all = len(weights) <= _MOST_ROWS_TO_VISIT
    controls: _Controls
    if visits_all and (scale.game.has_clauses or scale.game.weighs_pairs):
        controls = PairControls(scale)
    else:
        controls = GroupControls(scale, is_background_sampled=not visits_all)
    per_block = LANES * (costs.in_block + 2 * NANOSECONDS_TO_BEND * scale.form.n_outputs)
    if visits_all:
        line = Line.of(np.arange(len(weights)), weights)
        first = Strata(line, line.edges_by_row(), HALF)
        return Plan(controls, partial(_longer, first), True, 2 * len(first.shares) * per_block)
    finer = partial(_finer, Line.of(similar_rows_together(scale), weights))
    return Plan(controls, finer, False, 2 * FEWEST_STRATA * (costs.pair + per_block))


def plan_for_calls(evaluator: Evaluator, n_calls: int | None = None) -> Plan:
    """With `n_calls`, there is one round of so many.

    A fit learns from one batch of one round, so batches are large.
    """
    scores = evaluator.starts @ main_direction(evaluator.starts)
    line, first = (
        Line.of(np.argsort(scores, kind="stable"), evaluator.weights),
        n_calls or _FIRST_CALLS,
    )
    require_memory(
        16 * first // _LARGEST_DRAW, f"A sample of {first:,} coalitions", "Lower n_calls"
    )
    limits = (first, 0, 0) if n_calls else (MOST_CALLS, _CALLS_OF_SEARCH, _ALWAYS_EXACT_CALLS)
    strata = partial(_within_calls, line, first)
    return Plan(
        fitted_controls, strata, True, first, *limits, _FITTED_POWER, budgets.TASK_BYTES // 2
    )


def _longer(first: Strata, request: Request, size: int, spreads: Spreads) -> Strata:
    """A larger round over a small background has more coalitions in each draw."""
    return first._replace(size=size * first.size)


def _finer(line: Line, request: Request, size: int, spreads: Spreads) -> Strata:
    """A larger round over a large background has more and finer strata."""
    return Strata(line, spreads.edges(size * FEWEST_STRATA), HALF)


def _within_calls(line: Line, first: int, request: Request, size: int, spreads: Spreads) -> Strata:
    """Each background row gets a stratum in each fold, if the calls and a batch's memory allow.

    One more unit in each of a stratum's twins is four calls.
    """
    n_fours, in_batch = size * first // 4, budgets.TASK_BYTES // (32 * len(request.read))
    wanted = max(FEWEST_STRATA, min(N_FOLDS * len(line.order), in_batch))
    n_units = min(max(1, n_fours // wanted), _LARGEST_DRAW)
    return Strata(line, spreads.edges(n_fours // n_units), n_units)
