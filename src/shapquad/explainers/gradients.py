"""The gradient of F, the expected output when each feature takes part with some probability."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats
from shapquad.explainers.calls import Call
from shapquad.quadrature import exact_node_count
from shapquad.results.gradients import CreditCurve, Gradient, Ranking
from shapquad.tables.alignment import require_same_order

_WAY_OUT = "Explain fewer rows at a time"
# Takes (n, m, features) probabilities, m points for each row, to F and its gradient at them.
_Evaluate = Callable[[Floats], tuple[Floats, Floats]]


def _chunks(call: Call, n_points: int, n_calls: int = 1) -> Iterator[tuple[slice, _Evaluate]]:
    """Each chunk's rows, and the function to call `n_calls` times for `n_points` points a row."""
    engine, layout = call.engine, call.request.layout
    if engine.response is not None:
        raise ValueError(
            f"The {engine.response.scale} is not additive, so it has no exact gradient. "
            f'Use output="raw".'
        )
    n_players = engine.features.n_players
    placement = layout.placement_of(np.arange(n_players)[:, None])
    size = max(1, engine.chunk_rows(call.request, 2 * n_players) // n_points)
    for chunk, workers in call.chunks(size, n_points * n_calls):
        engine.check(chunk)
        n_rows = chunk.inputs.n_rows
        repeated = chunk.encoded[np.repeat(np.arange(n_rows), n_points)]

        def evaluate(probabilities: Floats) -> tuple[Floats, Floats]:
            by_player = layout.of_players(probabilities.reshape(-1, call.n_features))
            value, slopes = engine.game.gradient(repeated, by_player, workers)  # noqa: B023
            shape = (-1, n_points, call.n_features, engine.n_outputs)
            return value.reshape(-1, n_points, engine.n_outputs), placement(slopes).reshape(shape)

        yield chunk.rows, evaluate


def gradient(call: Call, probabilities: ArrayLike) -> Gradient:
    given, shape = np.array(probabilities, np.float64), (call.n_rows, call.n_features)
    if given.shape not in ((), shape[1:], shape) or not ((given >= 0) & (given <= 1)).all():
        raise ValueError(
            f"probabilities must lie from 0 to 1, and be one number or have the shape "
            f"{shape[1:]} or {shape}. These have the shape {given.shape}."
        )
    require_same_order("probabilities", probabilities, call.request.layout.feature_names, axis=-1)
    if given.ndim == 2:
        require_same_order("probabilities", probabilities, call.request.row_index)
    given = np.broadcast_to(given, shape)
    value, values = call.allocate(1, _WAY_OUT), call.allocate(call.n_features, _WAY_OUT)
    for rows, evaluate in _chunks(call, 1):
        value[rows], slopes = evaluate(given[rows, None])
        values[rows] = slopes[:, 0]
    shaped = call.settings.shaped
    return Gradient(
        probabilities=given, value=shaped(value[:, 0]), values=shaped(values), **call.fields()
    )


def credit_curve(call: Call, points: int) -> CreditCurve:
    n_players = call.engine.game.longest_product or call.engine.features.n_players
    nodes, weights = call.index.rule(exact_node_count(n_players))
    t = np.concatenate([np.linspace(0.0, 1.0, points), nodes])
    values = call.allocate(call.n_features * len(t), _WAY_OUT)
    values = values.reshape(call.n_rows, call.n_features, len(t), call.engine.n_outputs)
    for rows, evaluate in _chunks(call, len(t)):
        shape = (rows.stop - rows.start, len(t), call.n_features)
        values[rows] = evaluate(np.broadcast_to(t[:, None], shape))[1].swapaxes(1, 2)
    return CreditCurve(
        t=t[:points],
        values=call.settings.shaped(values[:, :, :points]),
        nodes=nodes,
        weights=weights,
        node_values=call.settings.shaped(values[:, :, points:]),
        **call.fields(),
    )


def rank(call: Call, steps: int, rate: float) -> Ranking:
    """From p = 1/2, repeat g = (grad F(p) + grad F(1 - p)) / 2 and p = clip(p + rate g, 0, 1).

    The score is the mean g. Each output climbs on its own.
    """
    n_outputs = call.engine.n_outputs
    scores = call.allocate(call.n_features, _WAY_OUT)
    for rows, evaluate in _chunks(call, 2, steps * n_outputs):
        for output in range(n_outputs):
            p = np.full((rows.stop - rows.start, call.n_features), 0.5)
            for _ in range(steps):
                climb = evaluate(np.stack([p, 1.0 - p], axis=1))[1][..., output].mean(axis=1)
                p = np.clip(p + rate * climb, 0.0, 1.0)
                scores[rows, :, output] += climb / steps
    return Ranking(values=call.settings.shaped(scores), **call.fields())
