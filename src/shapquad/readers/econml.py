"""Reads EconML's generalized random forests, and the causal forest of a `CausalForestDML`.

Each leaf holds a vector alpha and a matrix J. A forest averages both over its trees, and predicts
the solution of J theta = alpha. That is a sum only in a `RegressionForest`, whose J is constant.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.models.heads import Affine, Chain
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.ancestry import classes_from
from shapquad.readers.common.combining import add_readings, compose
from shapquad.readers.common.containers import as_dense_numbers
from shapquad.readers.common.refusals import no_reader, not_fitted, unsupported
from shapquad.readers.sklearn.estimators import MethodOutput
from shapquad.readers.sklearn.nodes import node_values, read_trees

# Sums of leaves are off by about 1e-15, so a determinant below this share of its usual size is
# taken for that of a singular matrix.
_SINGULAR = 1e-12
_EFFECT = OutputSchema("treatment effect", response_scale="treatment effect")


def read(model: Any) -> Reading:
    kinds = set(classes_from(model, "econml"))
    if "CausalForestDML" in kinds:
        return _read_final_stage(model)
    if not kinds & {"GRFTree", "BaseGRF", "MultiOutputGRF"}:
        raise no_reader(model)
    if not (hasattr(model, "tree_") or getattr(model, "estimators_", None)):
        raise not_fitted(model)
    if "MultiOutputGRF" in kinds:
        return _side_by_side(model.estimators_, keeps_axis=True)
    if not kinds & {"GRFTree", "RegressionForest"}:
        return _read_solution(model)
    trees = getattr(model, "estimators_", [model])
    value = node_values(trees)[:, : model.n_relevant_outputs_, 0] / len(trees)
    return _read_sums(model, trees, value)


def _read_sums(model: Any, trees: list[Any], value: Floats) -> Reading:
    predict = MethodOutput(model, "predict", as_dense_numbers)
    return read_trees(
        trees[0], trees, value, predict, OutputSchema(), allows_nan=False, dtype=np.float64
    )


def _read_solution(forest: Any) -> Reading:
    trees, size = forest.estimators_, forest.n_outputs_
    entries = node_values(trees, lambda tree: np.hstack([tree.tree_.precond, tree.tree_.jac]))
    # Each sum costs time in every coalition. J is often symmetric, and its last entry constant.
    is_constant = np.ptp(entries, axis=0) == 0
    is_constant[0] = False  # so that there is at least one sum
    first_with: dict[bytes, int] = {}
    copied = np.full(len(is_constant), -1)
    for entry in np.flatnonzero(~is_constant).tolist():
        copied[entry] = first_with.setdefault(entries[:, entry].tobytes(), entry)
    kept = np.array(list(first_with.values()))
    sums = _read_sums(forest, trees, entries[:, kept] / len(trees))
    all_entries = Affine((kept[:, None] == copied).astype(np.float64), entries[0] * is_constant)
    usual_determinant = abs(entries[:, size :: size + 1]).mean(axis=0).prod()
    solve = _Solution(size, forest.n_relevant_outputs_, _SINGULAR * usual_determinant)
    solution = compose([sums], Chain(all_entries, solve), solve.n_kept, has_output_axis=True)
    return replace(solution, own_output=sums.own_output)  # which is the forest's predict


@dataclass(frozen=True)
class _Solution:
    """The first `n_kept` numbers of pinv(J) @ alpha, from alpha followed by the rows of J."""

    size: int
    n_kept: int
    least_determinant: float

    def __call__(self, entries: Floats) -> Floats:
        flat = entries.reshape(-1, entries.shape[-1])
        alpha, matrix = flat[:, : self.size], flat[:, self.size :].reshape(-1, self.size, self.size)
        if self.size == 2:  # one treatment and an intercept, for which LAPACK is far slower
            u, v, a, b, c, d = flat.T
            determinant = a * d - b * c
            with np.errstate(all="ignore"):
                theta = np.column_stack([d * u - b * v, a * v - c * u]) / determinant[:, None]
        else:
            determinant, theta = np.linalg.det(matrix), np.empty_like(alpha)
            regular = abs(determinant) > self.least_determinant
            theta[regular] = np.linalg.solve(matrix[regular], alpha[regular, :, None])[..., 0]
        singular = np.flatnonzero(abs(determinant) <= self.least_determinant)
        if len(singular):
            inverse = np.linalg.pinv(matrix[singular], rcond=_SINGULAR)
            theta[singular] = (inverse @ alpha[singular, :, None])[..., 0]
        return theta[:, : self.n_kept].reshape(*entries.shape[:-1], self.n_kept)


def _side_by_side(forests: list[Any], keeps_axis: bool) -> Reading:
    """One forest for each outcome. The treatments of the first outcome come first."""
    members = list(map(read, forests))
    width = sum(member.form.n_outputs for member in members)
    places = np.split(np.eye(width), len(members))
    return add_readings(members, places, has_output_axis=keeps_axis or width > 1)


def _read_final_stage(model: Any) -> Reading:
    """The raw output is `const_marginal_effect`."""
    if not hasattr(model, "_ortho_learner_model_final"):
        raise not_fitted(model)
    if model.featurizer_ is not None:
        raise unsupported(model, "its forest reads the columns that a featurizer makes")
    reading = _side_by_side(model.model_cate.estimators_, keeps_axis=False)
    names = tuple(map(str, model.cate_feature_names()))
    has_names = names != tuple(f"X{position}" for position in range(len(names)))
    effects = tuple(
        f"{treatment} on {outcome}"
        for outcome in model.cate_output_names()
        for treatment in model.cate_treatment_names() or ()
    )
    is_named = len(effects) == reading.form.n_outputs > 1
    return replace(
        reading,
        inputs=replace(reading.inputs, names=names if has_names else None),
        outputs=replace(_EFFECT, names=effects if is_named else None),
    )
