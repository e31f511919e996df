"""A run's values for subsets of features."""

from __future__ import annotations

import numpy as np

from shapquad.core.run import Run
from shapquad.core.subsets import aggregate, aggregation_gain
from shapquad.core.values import with_chunk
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
    values, bound = run.allocate(sum(map(len, kept)), way_out), 0.0
    feature_values = run.allocate(run.n_features, way_out) if has_diagonal else None
    with run.working():
        for rows, solution in run.solve(solvers):
            bound, found = max(bound, solution.error_bound), solution.values[-1]
            if feature_values is not None:
                feature_values[rows, subsets[0][:, 0]] = solution.values[0]
            if is_aggregated:
                found = np.concatenate(aggregate(subsets, solution.values, run.n_features), axis=1)
            values = with_chunk(values, rows, found)
    return Interactions(
        order=order,
        subsets=[subset for each in kept for subset in zip(*each.T.tolist(), strict=True)],
        values=run.model.shaped(values),
        aggregated=is_aggregated,
        feature_values=None if feature_values is None else run.model.shaped(feature_values),
        error_bound=bound
        and bound * (aggregation_gain(order, run.n_features) if is_aggregated else 1),
        **run.result_fields(),
    )


def strongest(run: Run, order: int, top: int) -> SubsetStrengths:
    _require_order(order, run.n_features)
    require_count("top", top)
    solvers = run.solvers([order], "Use a lower order, or fewer features with groups=", False)
    [subsets], about = solvers.subsets, run.model.description
    # A binary classifier's two probabilities mirror each other, so one stands for both.
    outputs = slice(1 if about["is_classifier"] and run.model.n_outputs == 2 else 0, None)
    totals = np.zeros(len(subsets))
    with run.working():
        for _, solution in run.solve(solvers):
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
        **{name: about[name] for name in ("scale", "inexact_reason", "is_classifier")},
    )


def _require_order(order: int, n_features: int) -> None:
    require_count("order", order)
    if order > n_features:
        raise ValueError(f"order must be from 1 to the {n_features} features, not {order}.")
