"""A run's values for subsets of features."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats
from shapquad.core.run import Accuracy, Run
from shapquad.core.subsets import aggregate, aggregation_gain
from shapquad.core.values import Gathered
from shapquad.results.interactions import Interactions
from shapquad.results.selection import require_count
from shapquad.results.strengths import SubsetStrengths


def interactions(run: Run, order: int, is_aggregated: bool) -> Interactions:
    _require_order(order, run.n_features)
    if is_aggregated and not run.index.is_efficient:
        raise ValueError("aggregate=True gives k-SII, which is defined for sq.Shapley() only.")
    has_diagonal = order == 2 and not is_aggregated  # which is made from the features' own values
    way_out = "Explain fewer rows at a time, lower the order, or use strongest_interactions"
    solvers = run.solvers(range(1 if is_aggregated or has_diagonal else order, order + 1), way_out)
    subsets = solvers.subsets
    kept = subsets if is_aggregated else subsets[-1:]
    width = sum(map(len, kept))
    gathered, accuracy = Gathered(run, width, np.arange(width), way_out), Accuracy.of(run.model)
    own = Gathered(run, run.n_features, subsets[0][:, 0], way_out) if has_diagonal else None
    gain = aggregation_gain(order, run.n_features) if is_aggregated else 1.0

    def combine(values: list[Floats]) -> list[Floats]:
        if not is_aggregated:
            return values
        return [np.concatenate(aggregate(subsets, values, run.n_features), axis=1)]

    with run.working():
        for rows, solution in run.solve(solvers, combine):
            accuracy.include(solution, gain)
            gathered.add(rows, solution, -1)
            if own is not None:
                own.add(rows, solution, 0)
    values, errors = gathered.arrays()
    return Interactions(
        order=order,
        subsets=[subset for each in kept for subset in zip(*each.T.tolist(), strict=True)],
        values=values,
        standard_errors=errors,
        aggregated=is_aggregated,
        feature_values=None if own is None else own.arrays()[0],
        **run.result_fields(accuracy),
    )


def strongest(run: Run, order: int, top: int) -> SubsetStrengths:
    _require_order(order, run.n_features)
    require_count("top", top)
    solvers = run.solvers([order], "Use a lower order, or fewer features with groups=", False)
    [subsets], about = solvers.subsets, run.model.description
    # A binary classifier's two probabilities mirror each other, so one stands for both.
    outputs = slice(1 if about["is_classifier"] and run.model.n_outputs == 2 else 0, None)
    totals, accuracy = np.zeros(len(subsets)), Accuracy.of(run.model)
    with run.working():
        for _, solution in run.solve(solvers):
            accuracy.include(solution)
            totals += abs(solution.values[0][:, :, outputs]).sum(axis=(0, 2))
    best = np.argsort(-totals, kind="stable")[:top]
    return SubsetStrengths(
        subsets=[tuple(subset) for subset in subsets[best].tolist()],
        strengths=totals[best] / max(1, run.n_rows),
        feature_names=list(run.layout.feature_names),
        order=order,
        n_rows=run.n_rows,
        index=run.index,
        output_names=about["output_names"] and list(about["output_names"][outputs]),
        scale=about["scale"],
        is_classifier=about["is_classifier"],
        inexact_reason=accuracy.fields(about["inexact_reason"])["inexact_reason"],
        method=accuracy.method,
        calls_model=about["calls_model"],
    )


def _require_order(order: int, n_features: int) -> None:
    require_count("order", order)
    if order > n_features:
        raise ValueError(f"order must be from 1 to the {n_features} features, not {order}.")
