"""What the sampler does differently for a model that we read and for one that we call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from shapquad import budgets
from shapquad.coalitions.bent_pairs import NANOSECONDS_TO_BEND, Evaluator, Request
from shapquad.coalitions.chords import Chords
from shapquad.coalitions.controls import GroupControls, MakeControl, control_by_pair
from shapquad.coalitions.fitting import fitted_controls
from shapquad.coalitions.strata import (
    FEWEST_STRATA,
    N_FOLDS,
    Line,
    Spreads,
    Strata,
    stretch_outliers,
)
from shapquad.core.bending import BentScale
from shapquad.core.pair_games import HALF, LANES
from shapquad.memory import require_memory

_MOST_ROWS_TO_VISIT = 256  # a round visits each row of a background this small, and else a sample
_MOST_NANOSECONDS, _NANOSECONDS_OF_SEARCH = 6e10, 1e8
MOST_CALLS, _CALLS_OF_SEARCH = 2**20, 2**15
_FIRST_CALLS, _ALWAYS_EXACT_CALLS = 4096, 2**15
_FINER_POWER = 1.25  # a larger round also has finer strata
_FITTED_POWER = 1.7  # a larger round also has a better fit
_LARGEST_DRAW = 2**12  # units, so that a batch can hold several strata of each fold


@dataclass(frozen=True, eq=False)
class Plan:
    """How rows are sampled. Costs are for one row, in nanoseconds or else in calls of the model.

    Attributes:
        controls: Prepares the control variates of a request's rows.
        strata: Those of a round that has so many times the first one's coalitions.
        sets_up_all: Whether a row is paired with the whole background once, or draw by draw.
        first: The cost of the first round.
        most: A row that has cost so much keeps the standard errors that it has reached.
        search: A step, such as a vote, can be flat in nearly every draw. Draws that all agree say
            nothing of the error, so the row spends this to find the rare ones that cross the step.
        always_exact: A row is enumerated if that costs no more than this, or than sampling would.
        power: A round's variance falls with this power of its size.
        rows_at_once: The most rows that take their rounds together. Their strata must be alike.
    """

    controls: Callable[[Request], MakeControl]
    strata: Callable[[Request, int, Spreads], Strata]
    sets_up_all: bool
    first: float
    most: float = _MOST_NANOSECONDS
    search: float = _NANOSECONDS_OF_SEARCH
    always_exact: float = 0.0
    power: float = 1.0
    rows_at_once: int = 1


def plan_for_read_model(scale: BentScale) -> Plan:
    """Coalitions are cheap beside setting up a pair, so each draw fills its blocks."""
    weights, costs = scale.background.weights, scale.game.pair_costs
    per_block = LANES * (costs.in_block + 2 * NANOSECONDS_TO_BEND * scale.form.n_outputs)
    if len(weights) > _MOST_ROWS_TO_VISIT:
        stretches = stretch_outliers(scale.bend, scale.starts, weights)
        cost = 2 * FEWEST_STRATA * (costs.pair + per_block)
        strata = partial(_finer, Line.by_reasons(scale, stretches))
        return Plan(GroupControls(scale, stretches), strata, False, cost, power=_FINER_POWER)
    line = Line.of(np.arange(len(weights)), weights)
    by_row = Strata(line, line.edges_by_row(), HALF)
    controls: Callable[[Request], MakeControl]
    if scale.game.has_clauses or scale.game.weighs_pairs:
        controls = partial(_always, partial(control_by_pair, Chords(scale, scale.starts)))
    else:
        controls = GroupControls(scale)
    cost = 2 * len(by_row.shares) * per_block
    at_once = int(budgets.STEP_NANOSECONDS / 8 / cost)  # later rounds take several times the first
    return Plan(controls, partial(_longer, by_row), True, cost, rows_at_once=at_once)


def plan_for_calls(evaluator: Evaluator, n_calls: int | None = None) -> Plan:
    """With `n_calls`, there is one round of so many."""
    first = n_calls or _FIRST_CALLS
    require_memory(16 * first // _LARGEST_DRAW, f"A sample of {first:,} calls", "Lower n_calls")
    starts, weights = evaluator.starts, evaluator.weights
    stretches = stretch_outliers(evaluator.bend, starts, weights)
    strata = partial(_within_calls, Line.by_outputs(starts, weights * stretches), first)
    controls = partial(fitted_controls, stretches)
    plan = partial(Plan, controls, strata, True, first, power=_FITTED_POWER)
    if n_calls:
        return plan(most=n_calls)
    return plan(most=MOST_CALLS, search=_CALLS_OF_SEARCH, always_exact=_ALWAYS_EXACT_CALLS)


def _always(make: MakeControl, request: Request) -> MakeControl:
    return make


def _longer(first: Strata, request: Request, size: int, spreads: Spreads) -> Strata:
    """A larger round over a small background has more coalitions in each draw."""
    return first._replace(size=size * first.size)


def _finer(line: Line, request: Request, size: int, spreads: Spreads) -> Strata:
    """A larger round over a large background has more and finer strata."""
    return Strata(line, spreads.edges(size * FEWEST_STRATA), HALF)


def _within_calls(line: Line, first: int, request: Request, size: int, spreads: Spreads) -> Strata:
    """Each background row gets a stratum in each fold, if the calls and a batch's memory allow.

    A unit takes two calls and a stratum has two draws, so the calls are spent in fours.
    """
    n_fours, in_batch = size * first // 4, budgets.TASK_BYTES // (32 * len(request.read))
    wanted = max(FEWEST_STRATA, min(N_FOLDS * len(line.order), in_batch))
    n_units = min(max(1, n_fours // wanted), _LARGEST_DRAW)
    return Strata(line, spreads.edges(n_fours // n_units), n_units)
