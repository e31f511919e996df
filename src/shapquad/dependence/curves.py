"""Partial dependence on grids, and Friedman's H statistic."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints, in_batches
from shapquad.core import threads
from shapquad.data import Table
from shapquad.dependence.axes import Grid, Held, Limits, all_features, grid_of, named_features
from shapquad.dependence.means import Means
from shapquad.dependence.points import table_of_points
from shapquad.results.partial_dependence import HStatistic, PartialDependence
from shapquad.results.selection import by_name, require_count

_FOR_ONE = Limits(steps=math.inf, labels=256, quantiles=50)
# A pair has the square of these. By formula a point is cheap, and a booster has up to 256 bins.
_FOR_PAIR_BY_FORMULA = Limits(steps=300, labels=256, quantiles=256)
_FOR_PAIR = Limits(steps=20, labels=20, quantiles=20)
# Without a formula, H takes n^2 predictions for each function. Beyond so many it is taken at some
# of the rows, though never at fewer than the second number.
_MOST_HYBRIDS_FOR_H, _FEWEST_ROWS_FOR_H = 1_000_000, 200
_ROUNDING = 1e-12  # a function that varies by less than this share of its size is flat


def partial_dependence(means: Means, key: Any, grid: Any, individual: Any) -> PartialDependence:
    held = _one_or_two(means, key)
    inputs = np.concatenate([each.inputs for each in held])
    if len(held) == 1:
        grids = [grid_of(means, held[0], grid, _FOR_ONE)]
    else:
        limits = _FOR_PAIR_BY_FORMULA if means.has_formula(inputs) else _FOR_PAIR
        given = [grid] * 2 if grid is None or isinstance(grid, Integral) else grid
        if not hasattr(given, "__len__") or isinstance(given, str | dict) or len(given) != 2:
            raise ValueError("A pair's grid must be two grids, one for each of its features.")
        grids = [grid_of(means, *both, limits) for both in zip(held, given, strict=True)]
    rows = _individual_rows(means, individual)
    points, shape = _all_combinations(means, grids), [len(each) for each in grids]
    if rows is None:
        return _result(means, grids, means.at(points, inputs))
    for is_mean in threads.in_steps([False, True], [len(rows), len(means.weights)]):
        if not is_mean:
            curves = means.curves(points, inputs, rows)
        elif len(rows) == len(means.weights):
            values = np.tensordot(means.weights, curves, 1)
        else:
            values = means.at(points, inputs)
    return _result(means, grids, values, means.model.shaped(curves.reshape(len(rows), *shape, -1)))


def partial_dependences(means: Means, key: Any, grid: Any) -> dict[Hashable, PartialDependence]:
    held = all_features(means) if key is None else named_features(means, key)
    names = [each.name for each in held]
    given = grid if isinstance(grid, Mapping) else dict.fromkeys(names, grid)
    by_name(list(given), names, "feature")
    grids = [grid_of(means, each, given.get(each.name), _FOR_ONE) for each in held]
    values: dict[int, Floats] = {}
    together = [at for at, each in enumerate(held) if means.has_formula(each.inputs)]
    apart = sorted(set(range(len(held))) - set(together))
    if together:  # one table holds all their points, and one pass serves them all
        longest = max(len(grids[at]) for at in together)
        cells = {i: np.resize(c, longest) for at in together for i, c in grids[at].cells.items()}
        with threads.set_up():
            points = table_of_points(means.rows, cells)
            found = means.by_formula(points, [held[at].inputs for at in together])
        values = {at: own[: len(grids[at])].copy() for at, own in zip(together, found, strict=True)}
    for at in threads.in_steps(apart, [len(grids[at]) for at in apart]):
        values[at] = means.at(_all_combinations(means, [grids[at]]), held[at].inputs)
    return {each.name: _result(means, [grids[at]], values[at]) for at, each in enumerate(held)}


def h_statistic(means: Means, key: Any, may_sample: bool) -> HStatistic:
    """H^2 = the variance of PD(a, b) - PD(a) - PD(b), over the variance of PD(a, b).

    Each is taken at the background's rows. For one feature a, b is all the other inputs.
    """
    held = _one_or_two(means, key)
    first, n_rows = held[0].inputs, len(means.weights)
    second = held[1].inputs if held[1:] else np.setdiff1d(np.arange(means.rows.n_columns), first)
    sets = [first, second, np.concatenate([first, second])][: len(held) + 1]
    rows, weights, reason = means.rows, means.weights, None
    count = max(_FEWEST_ROWS_FOR_H, _MOST_HYBRIDS_FOR_H // n_rows)
    if may_sample and count < n_rows and not all(map(means.has_formula, sets)):
        chosen, repeats = np.unique(_draw(weights, count), return_counts=True)
        rows, weights = rows.rows(chosen), repeats / count
        reason = f"taken at a sample of {len(chosen):,} of the background's {n_rows:,} rows"
    found = [means.at(rows, inputs) for inputs in threads.in_steps(sets)]
    if len(held) == 1:
        batches = in_batches(rows.n_rows, means.rows_per_step)
        found.append(np.concatenate([means.outputs(rows.rows(batch)) for batch in batches]))
    alone, other, joint = found

    def spread(function: Floats) -> Floats:
        size = np.sqrt(weights @ (function - weights @ function) ** 2)
        return np.where(size > _ROUNDING * abs(joint).max(axis=0), size, 0.0)

    strength, total = spread(joint - alone - other), spread(joint)
    value = np.divide(strength, total, out=np.zeros_like(total), where=total > 0)
    return HStatistic(
        feature_names=[each.name for each in held],
        value=means.model.shaped(value)[()],
        strength=means.model.shaped(strength)[()],
        n_rows=n_rows,
        inexact_reason=reason,
        library=means.library,
        **HStatistic.described(means.model.description, means.model.has_output_axis),
    )


def _one_or_two(means: Means, key: Any) -> list[Held]:
    held = named_features(means, key)
    if len(held) not in (1, 2):
        raise ValueError(
            f"Choose one feature or a pair, not {len(held)}. For a curve of each of many features, "
            f"use partial_dependences."
        )
    return held


def _draw(weights: Floats, count: int) -> Ints:
    """One row at random from each of `count` equal slices of the weight. It is always the same."""
    places = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    return np.searchsorted(np.cumsum(weights)[:-1], places, "right")


def _individual_rows(means: Means, individual: Any) -> Ints | None:
    if isinstance(individual, bool | np.bool_):
        return np.arange(len(means.weights)) if individual else None
    require_count("individual, unless it is True or False,", individual)
    n_rows = len(means.weights)
    return np.linspace(0, n_rows - 1, min(individual, n_rows)).round().astype(np.intp)


def _all_combinations(means: Means, grids: list[Grid]) -> Table:
    places = np.indices([len(grid) for grid in grids]).reshape(len(grids), -1)
    cells = {
        source: own[at]
        for grid, at in zip(grids, places, strict=True)
        for source, own in grid.cells.items()
    }
    return table_of_points(means.rows, cells)


def _result(
    means: Means, grids: list[Grid], values: Floats, individual: Floats | None = None
) -> PartialDependence:
    model = means.model
    return PartialDependence(
        axes=tuple(grid.axis for grid in grids),
        values=model.shaped(values.reshape(*map(len, grids), -1)),
        individual=individual,
        base_value=model.shaped(model.scale.base_values(None, None))[0].copy(),
        n_rows=len(means.weights),
        library=means.library,
        **PartialDependence.described(model.description, model.has_output_axis),
    )
