"""Reads causalml's causal and uplift trees and forests, whose leaves hold each group's outcome."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.models.links import NoResponse
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.ancestry import classes_from
from shapquad.readers.common.combining import add_readings
from shapquad.readers.common.refusals import no_reader, not_fitted, unsupported
from shapquad.readers.sklearn.estimators import MethodOutput
from shapquad.readers.sklearn.nodes import node_values, read_trees

_CAUSAL = ("CausalTreeRegressor", "CausalRandomForestRegressor")
_UPLIFT_TREE, _UPLIFT_FOREST = "UpliftTreeClassifier", "UpliftRandomForestClassifier"


def read(model: Any) -> Reading:
    """The raw outputs are the outcomes, the control group's first. The response is `predict`."""
    kinds = *_CAUSAL, _UPLIFT_TREE, _UPLIFT_FOREST
    kind = next((name for name in classes_from(model, "causalml") if name in kinds), None)
    if kind is None:
        raise no_reader(model)
    trees = getattr(model, "estimators_", [model])
    if not (trees and hasattr(trees[0], "tree_")):
        if kind in _CAUSAL or not getattr(model, "classes_", None):
            raise not_fitted(model)
        raise unsupported(model, "this release of causalml keeps its trees in another form")
    # A causal forest leaves the groups with the unfitted tree that it makes its own from.
    known = (
        model.classes_ if kind not in _CAUSAL else getattr(model, "_estimator", model)._group2index
    )
    groups = tuple(label.item() if isinstance(label, np.generic) else label for label in known)
    value = node_values(trees, partial(_outcomes, groups))
    if kind not in _CAUSAL:
        np.nan_to_num(value, copy=False)  # a leaf without rows of some group counts as 0
    elif np.isnan(value[np.concatenate([t.tree_.children_left for t in trees]) < 0]).any():
        reason = "some of its leaves have no rows of one group, and so predict NaN"
        instead = "Fit it with a larger min_group_samples"
        raise unsupported(model, reason, instead)
    value /= len(trees)

    predict = MethodOutput(model, "predict")
    for tree in predict.model.estimators_ if kind == "CausalRandomForestRegressor" else ():
        tree._validate_X_predict = _checked_already  # in the guard's own copy
    link = NoResponse("its prediction is a difference of outcomes")
    outcomes = read_trees(
        model if hasattr(model, "n_features_in_") else trees[0],
        trees,
        value,
        partial(_own_outcomes, predict, kind, len(groups)),
        OutputSchema("outcome", link, names=groups),
    )
    if kind == _UPLIFT_TREE:  # the only one that predicts the outcomes themselves
        return replace(outcomes, outputs=OutputSchema("outcome", names=groups))
    n_treatments = len(groups) - 1
    has_axis = n_treatments > 1 or kind == _UPLIFT_FOREST
    differences = np.vstack([-np.ones(n_treatments), np.eye(n_treatments)])
    effects = add_readings([outcomes], [differences], has_output_axis=has_axis)
    names = groups[1:] if has_axis else None
    outputs = OutputSchema("treatment effect", response_scale="treatment effect", names=names)
    return replace(outcomes, exact_response=replace(effects, outputs=outputs))


def _outcomes(groups: tuple[Any, ...], tree: Any) -> Floats:
    """An uplift tree whose sample missed a group gives that group 0."""
    outcomes = np.zeros((tree.tree_.node_count, len(groups)))
    own = [groups.index(label) for label in getattr(tree, "classes_", groups)]
    outcomes[:, own] = tree.tree_.value[:, :, 0]
    return outcomes


def _checked_already(rows: Any, check_input: bool) -> Any:
    """A forest checks the rows, and each tree would spend most of its time doing so again."""
    return rows


def _own_outcomes(predict: MethodOutput, kind: str, n_groups: int, table: Table) -> Floats:
    if kind == _UPLIFT_TREE:
        return predict(table)
    option = "with_outcomes" if kind in _CAUSAL else "full_output"
    return np.asarray(predict(table, **{option: True}))[:, :n_groups]
