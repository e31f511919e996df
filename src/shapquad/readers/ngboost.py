"""Reads NGBoost, which boosts one sum of trees for each parameter of a distribution."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.models.heads import Chain, OnMatrix
from shapquad.models.links import NoResponse, Sigmoid, Softmax
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers.common.combining import add_readings, apply_head
from shapquad.readers.common.containers import as_dense_numbers
from shapquad.readers.common.refusals import no_reader, not_fitted, unsupported
from shapquad.readers.sklearn.estimators import class_schema
from shapquad.readers.sklearn.forests import is_plain_tree
from shapquad.readers.sklearn.nodes import node_values, read_trees

# What the boosted parameters of NGBoost's own distributions are. Those of others go by number.
_PARAMETERS = {
    **dict.fromkeys(("Normal", "Laplace", "TFixedDf", "Cauchy"), ("loc", "log scale")),
    "T": ("loc", "log scale", "log df"),
    "LogNormal": ("mu", "log sigma"),
    "Gamma": ("log alpha", "log beta"),
    "Weibull": ("log shape", "log scale"),
}
# The distributions whose mean is their first parameter or, with several targets, their first few.
_CENTRED = ("Normal", "NormalFixedVar", "Laplace", "TFixedDf", "TFixedDfFixedVar", "MVN")


def read(model: Any) -> Reading:
    """The raw output is `pred_param`, and the response is `predict` or `predict_proba`."""
    from ngboost import NGBoost

    if not isinstance(model, NGBoost):
        raise no_reader(model)
    if not model.base_models:
        raise not_fitted(model)
    kinds = {
        (type(learner), getattr(learner, "is_categorical_", None) is not None): learner
        for learners in model.base_models
        for learner in learners
    }
    for (_, has_categories), learner in kinds.items():
        if has_categories or not is_plain_tree(learner):
            raise unsupported(model, f"its {type(learner).__name__} is no tree of numeric splits")
    twin, n_parameters = _snapshot(model), len(model.base_models[0])
    kind = model.Dist.__name__ if model.Dist.__module__.startswith("ngboost.") else None
    if kind == "Categorical" and hasattr(model, "classes_"):
        if n_parameters == 1:
            return _read_sums(model, twin, class_schema(model, "log-odds", Sigmoid(), False))
        outputs = class_schema(model, "class score", Softmax(), True)
        return _read_sums(model, twin, outputs, n_zeros=1)  # the first class always scores 0
    if hasattr(model.Dist, "class_probs"):
        raise unsupported(model, f"shapquad does not know its distribution {model.Dist.__name__}")

    link = NoResponse("its prediction is the mean of a distribution")
    outputs = OutputSchema("distribution parameter", link, names=_PARAMETERS.get(kind or ""))
    parameters = _read_sums(model, twin, outputs)
    with np.errstate(all="ignore"):
        shape = np.shape(_mean(twin, np.ones((2, n_parameters)) * model.init_params))[1:]
    n_means = shape[0] if shape else 1
    if kind in _CENTRED:
        weights = np.eye(n_parameters, n_means)
        mean = add_readings([parameters], [weights], has_output_axis=bool(shape))
    else:
        mean = apply_head(parameters, OnMatrix(partial(_mean, twin)), n_means)
    mean = replace(mean, own_output=Chain(as_dense_numbers, twin.predict))
    return replace(parameters, exact_response=mean)


def _read_sums(model: Any, twin: Any, outputs: OutputSchema, n_zeros: int = 0) -> Reading:
    """Parameter k = init[k] - learning_rate * the sum over rounds of scaling * tree k."""
    rounds, n_parameters = model.base_models, len(model.base_models[0])
    trees = [tree for learners in rounds for tree in learners]
    steps = np.repeat(-model.learning_rate * np.array(model.scalings), n_parameters)
    start = np.append(np.zeros(n_zeros), np.ones(n_parameters) * model.init_params)
    return read_trees(
        SimpleNamespace(n_features_in_=model.n_features),
        trees,
        node_values(trees, weights=steps)[:, 0, 0],
        partial(_parameters, twin, n_zeros),
        outputs,
        inputs_of_trees=[np.asarray(own) for own in model.col_idxs for _ in range(n_parameters)],
        tree_output=n_zeros + np.arange(len(trees)) % n_parameters,
        base_value=start if len(start) > 1 else start[0],
    )


@dataclass(frozen=True, eq=False)
class _UncheckedTree:
    """A tree's `predict` without its checks of the rows, which take far longer than it does."""

    nodes: Any

    def predict(self, rows: Floats) -> Floats:
        return self.nodes.predict(np.ascontiguousarray(rows, np.float32)).ravel()


def _snapshot(model: Any) -> Any:
    """A copy for the guard, to which `partial_fit` adds no trees."""
    twin = copy.copy(model)
    twin.base_models = [[_UncheckedTree(tree.tree_) for tree in own] for own in model.base_models]
    twin.scalings, twin.col_idxs = list(model.scalings), list(model.col_idxs)
    return twin


def _parameters(model: Any, n_zeros: int, table: Table) -> Floats:
    columns = np.pad(model.pred_param(as_dense_numbers(table)), ((0, 0), (n_zeros, 0)))
    return columns if columns.shape[1] > 1 else columns[:, 0]


def _mean(model: Any, parameters: Floats) -> Floats:
    return getattr(model, "_dist_class", model.Dist)(parameters.T).predict()
