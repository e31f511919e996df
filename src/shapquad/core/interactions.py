"""A run's values for subsets of features."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.core.run import Accuracy, Run, Solvers
from shapquad.core.scales import Solution
from shapquad.core.subsets import aggregate, aggregation_gain
from shapquad.core.threads import in_steps
from shapquad.core.values import Gathered
from shapquad.indices import Expansion, Index, NShapley
from shapquad.results.interactions import Interactions
from shapquad.results.selection import require_count
from shapquad.results.strengths import SubsetStrengths

_WAY_OUT = "Explain fewer rows at a time, lower the order, or use strongest_interactions"


def interactions(run: Run, order: int, is_aggregated: bool) -> Interactions:
    _require_order(order, run.n_features)
    index, accuracy = _k_sii(run.index) if is_aggregated else run.index, Accuracy.of(run.model)
    if isinstance(index, Expansion):
        subsets, gathered = _of_all_sizes(run, index, order, accuracy)
        own = None
    else:
        subsets, gathered, own = _of_one_size(run, order, accuracy)
    values, errors = gathered.arrays()
    return Interactions(
        order=order,
        subsets=[subset for each in subsets for subset in zip(*each.T.tolist(), strict=True)],
        values=values,
        standard_errors=errors,
        aggregated=isinstance(index, Expansion),
        feature_values=None if own is None else own.arrays()[0],
        **run.result_fields(accuracy),
    )


def _k_sii(index: Index) -> Index:
    if isinstance(index, Expansion):
        raise ValueError(
            f"aggregate=True gives k-SII, which is defined for sq.Shapley() only. Leave it out: "
            f"sq.{index!r} gives all sizes up to the order by itself."
        )
    if not index.is_efficient:
        raise ValueError("aggregate=True gives k-SII, which is defined for sq.Shapley() only.")
    return NShapley()


def _of_one_size(
    run: Run, order: int, accuracy: Accuracy
) -> tuple[list[Ints], Gathered, Gathered | None]:
    """The subsets, their values and, for the diagonal of a matrix of pairs, the features' own."""
    solvers = run.solvers([1, 2] if order == 2 else [order], _WAY_OUT)
    first, last = solvers.subsets[0], solvers.subsets[-1]
    gathered = Gathered(run, len(last), np.arange(len(last)), _WAY_OUT)
    own = Gathered(run, run.n_features, first[:, 0], _WAY_OUT) if order == 2 else None
    with run.working():
        for rows, solution in run.solve(solvers):
            accuracy.include(solution)
            gathered.add(rows, solution, -1)
            if own is not None:
                own.add(rows, solution, 0)
    return [last], gathered, own


def _of_all_sizes(
    run: Run, index: Expansion, order: int, accuracy: Accuracy
) -> tuple[list[Ints], Gathered]:
    """Sizes with the same measure are solved together, and the measures' parts are added up."""
    sizes_of: dict[Index, list[int]] = {}
    for size in range(order, 0, -1):  # the largest first, as it is the one to be refused
        sizes_of.setdefault(index.measure(size, order), []).insert(0, size)
    parts = {
        measure: replace(run, index=measure).solvers(sizes, _WAY_OUT)
        for measure, sizes in sizes_of.items()
    }
    subsets = [each for solvers in reversed(parts.values()) for each in solvers.subsets]
    width, gain = sum(map(len, subsets)), aggregation_gain(index, order, run.n_features)
    gathered = Gathered(run, width, np.arange(width), _WAY_OUT)

    def arrange(solvers: Solvers, values: list[Floats]) -> list[Floats]:
        placed = zip(solvers.placements, values, strict=True)
        by_size = {place.subsets.shape[1]: place(own) for place, own in placed}
        return [aggregate(index, subsets, by_size, run.n_features)]

    work = [sum(map(len, solvers.subsets)) + 1 for solvers in parts.values()]
    with run.working():
        for chunk in run.chunks(min(solvers.chunk_rows for solvers in parts.values())):
            found = [
                run.model.scale.solve(chunk, solvers.by_order, measure, partial(arrange, solvers))
                for measure, solvers in in_steps(list(parts.items()), work)
            ]
            for solution in [*found, total := _added_up(found)]:
                accuracy.include(solution, gain)
            gathered.add(chunk.rows, total, 0)
    return subsets, gathered


def _added_up(parts: list[Solution]) -> Solution:
    """The first part covers all subsets, and each other one the leading subsets.

    The parts share their random numbers. Under any correlation, the standard error of a sum is at
    most the sum of its terms'.
    """
    first, *others = parts
    [values] = first.values
    for part in others:
        values[:, : part.values[0].shape[1]] += part.values[0]
    sampled = [part.standard_errors[0] for part in parts if part.standard_errors is not None]
    if not (sampled and others):
        return first
    errors = np.zeros_like(values)
    for own in sampled:
        errors[:, : own.shape[1]] += own
    largest = np.maximum(abs(values).max(axis=(1, 2)), np.finfo(float).tiny)
    worst = float((errors.max(axis=(1, 2)) / largest).max())
    return Solution([values], None, [errors], worst, "sampling")


def strongest(run: Run, order: int, top: int) -> SubsetStrengths:
    _require_order(order, run.n_features)
    require_count("top", top)
    index, run = run.index, replace(run, index=run.index.measure(order, order))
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
        index=index,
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
