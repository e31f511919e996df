"""The gradient of F, the expected output when each feature takes part with some probability."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats, Matrix
from shapquad.core.run import Run
from shapquad.core.threads import in_steps
from shapquad.data.label_order import require_same_order
from shapquad.results.gradients import CreditCurve, Gradient, Ranking
from shapquad.results.selection import require_count

_WAY_OUT = "Explain fewer rows at a time"
# Takes (n, m, features) probabilities, m points for each row, to F and its gradient at them.
_Evaluate = Callable[[Floats], tuple[Floats, Floats]]


def _chunks(run: Run, n_points: int) -> Iterator[tuple[slice, _Evaluate]]:
    """Each chunk's rows, and the function that evaluates them at `n_points` points a row."""
    model, n_players = run.model, run.model.features.n_players
    if model.is_bent:
        way_out = "" if model.reading.form.head else ' Use output="raw".'
        raise ValueError(
            f"The {model.description['scale']} is not additive, so it has no exact gradient."
            + way_out
        )
    place = run.layout.placement_of(np.arange(n_players)[:, None])

    def evaluate(repeated_rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        by_player = run.layout.of_players(probabilities.reshape(-1, run.n_features))
        value, slopes = model.scale.game.gradient(repeated_rows, by_player)
        shape = (-1, n_points, run.n_features, model.n_outputs)
        return value.reshape(-1, n_points, model.n_outputs), place(slopes).reshape(shape)

    for chunk in run.chunks(max(1, run.chunk_rows(2 * n_players) // n_points)):
        repeated_rows = chunk.encoded[np.repeat(np.arange(chunk.inputs.n_rows), n_points)]
        yield chunk.rows, partial(evaluate, repeated_rows)
        model.scale.check(chunk)


def gradient(run: Run, probabilities: ArrayLike) -> Gradient:
    given, shape = np.array(probabilities, np.float64), (run.n_rows, run.n_features)
    if given.shape not in ((), shape[1:], shape) or not ((given >= 0) & (given <= 1)).all():
        raise ValueError(
            f"probabilities must lie from 0 to 1, and be one number or have the shape "
            f"{shape[1:]} or {shape}. These have the shape {given.shape}."
        )
    require_same_order("probabilities", probabilities, run.layout.feature_names, axis=-1)
    if given.ndim == 2:
        require_same_order("probabilities", probabilities, run.row_index)
    given = np.broadcast_to(given, shape)
    value, values = run.allocate(1, _WAY_OUT), run.allocate(run.n_features, _WAY_OUT)
    with run.working():
        for rows, evaluate in _chunks(run, 1):
            value[rows], slopes = evaluate(given[rows, None])
            values[rows] = slopes[:, 0]
    shaped = run.model.shaped
    return Gradient(
        probabilities=given, value=shaped(value[:, 0]), values=shaped(values), **run.result_fields()
    )


def credit_curve(run: Run, points: int) -> CreditCurve:
    require_count("points", points)
    n_nodes = run.model.scale.game.count_curve_nodes(run.model.features.n_players)
    nodes, weights = run.index.rule(n_nodes)
    t = np.concatenate([np.linspace(0.0, 1.0, points), nodes])
    values = run.allocate(run.n_features * len(t), _WAY_OUT)
    values = values.reshape(run.n_rows, run.n_features, len(t), run.model.n_outputs)
    with run.working():
        for rows, evaluate in _chunks(run, len(t)):
            shape = (rows.stop - rows.start, len(t), run.n_features)
            values[rows] = evaluate(np.broadcast_to(t[:, None], shape))[1].swapaxes(1, 2)
    return CreditCurve(
        t=t[:points],
        values=run.model.shaped(values[:, :, :points]),
        nodes=nodes,
        weights=weights,
        node_values=run.model.shaped(values[:, :, points:]),
        **run.result_fields(),
    )


def rank(run: Run, steps: int, rate: float) -> Ranking:
    """From p = 1/2, repeat g = (grad F(p) + grad F(1 - p)) / 2 and p = clip(p + rate g, 0, 1).

    The score is the mean g. Each output climbs on its own.
    """
    require_count("steps", steps)
    if not (isinstance(rate, Real) and 0 < rate < math.inf):
        raise ValueError(f"rate must be a positive number, not {rate!r}.")
    scores = run.allocate(run.n_features, _WAY_OUT)
    with run.working():
        for rows, evaluate in _chunks(run, 2):
            for output in in_steps(range(run.model.n_outputs)):
                p = np.full((rows.stop - rows.start, run.n_features), 0.5)
                for _ in in_steps(range(steps)):
                    climb = evaluate(np.stack([p, 1.0 - p], axis=1))[1][..., output].mean(axis=1)
                    p = np.clip(p + float(rate) * climb, 0.0, 1.0)
                    scores[rows, :, output] += climb / steps
    return Ranking(values=run.model.shaped(scores), **run.result_fields())
