"""Gradient boosting, on ordinary trees and on histograms."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.links import Identity, Link, NoResponse, Sigmoid, Softmax
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.models.trees import LEAF, CategorySets, TreeEnsemble, used_columns
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.sklearn.estimators import (
    MethodOutput,
    class_schema,
    column_inputs,
    n_inputs,
    variance_power,
)
from shapquad.readers.sklearn.native_categories import categories_of, output_on_labels
from shapquad.readers.sklearn.nodes import gather, node_values, read_trees

# The raw scale and our link for scikit-learn's link classes, apart from LogLink.
_LINKS: dict[str, tuple[str, Link | NoResponse]] = {
    "IdentityLink": ("prediction", Identity()),
    "LogitLink": ("log-odds", Sigmoid()),
    "HalfLogitLink": ("half log-odds", Sigmoid(2.0)),
    "MultinomialLogit": ("class score", Softmax()),
}
_HISTOGRAM_FIELDS = {
    "left": "left",
    "right": "right",
    "feature": "feature_idx",
    "threshold": "num_threshold",
    "value": "value",
    "cover": "count",
    "missing_left": "missing_go_to_left",
    "is_leaf": "is_leaf",
}


def read_ordinary(model: Any) -> Reading:
    init = model.init_
    is_dummy = type(init) in (DummyClassifier, DummyRegressor) and init.strategy != "stratified"
    if not (is_dummy or init == "zero"):
        raise unsupported(
            model,
            f"it starts from the predictions of a {type(init).__name__}, which depend on the row",
            'Fit it with the default init, or with init="zero"',
        )
    trees = model.estimators_.ravel()
    start = model._raw_predict_init(np.zeros((1, n_inputs(model)))).ravel()
    return read_trees(
        model,
        trees,
        node_values(trees, weights=model.learning_rate)[:, 0, 0],
        "decision_function" if is_classifier(model) else "predict",
        _outputs(model, len(start)),
        allows_nan=False,
        tree_output=np.arange(len(trees)) % len(start),  # each round has a tree for each output
        base_value=start if len(start) > 1 else start[0],
    )


def read_histogram(model: Any) -> Reading:
    trees = [tree for boosting_round in model._predictors for tree in boosting_round]
    arrays = gather([tree.nodes for tree in trees], _HISTOGRAM_FIELDS)
    is_split = arrays.pop("is_leaf") == 0
    arrays["left"] = np.where(is_split, arrays["left"].astype(np.int64), LEAF)
    categories = categories_of(model)
    if categories:
        arrays["categories"] = _category_sets(trees)
        # The trees count the categorical inputs first.
        arrays["feature"] = np.argsort(~model.is_categorical_, kind="stable")[arrays["feature"]]
    sources, arrays["feature"] = used_columns(arrays["feature"], is_split)
    start = model._baseline_prediction.ravel()
    return Reading(
        form=TreeEnsemble(
            **arrays,
            tree_sizes=[len(tree.nodes) for tree in trees],
            n_features=len(sources),
            tree_output=np.arange(len(trees)) % len(start),
            base_value=start if len(start) > 1 else start[0],
            copy=False,
        ),
        inputs=column_inputs(model, ColumnEncoder(sources, categories=categories)),
        outputs=_outputs(model, len(start)),
        own_output=partial(_raw_output, output_on_labels(model, "_raw_predict", categories)),
    )


def _category_sets(trees: list[Any]) -> CategorySets:
    splits = gather([tree.nodes for tree in trees], {"is": "is_categorical", "row": "bitset_idx"})
    nodes = np.flatnonzero(splits["is"])
    bitsets = [tree.raw_left_cat_bitsets for tree in trees]
    first_rows = np.cumsum([0] + [len(rows) for rows in bitsets[:-1]])
    first_row = np.repeat(first_rows, [len(tree.nodes) for tree in trees])
    words = np.concatenate(bitsets)[(first_row + splits["row"])[nodes]]
    return CategorySets(nodes, np.arange(len(nodes) + 1) * words.shape[1], words.ravel())


def _outputs(model: Any, n_outputs: int) -> OutputSchema:
    name = type(model._loss.link).__name__
    if name == "LogLink":
        return OutputSchema.of_log_mean(variance_power(model._loss))
    scale, link = _LINKS.get(name, ("raw score", NoResponse(f"its loss has the link {name}")))
    if is_classifier(model):
        return class_schema(model, scale, link, has_axis=n_outputs > 1)
    return OutputSchema(scale, link)


def _raw_output(raw_predict: MethodOutput, table: Table) -> Floats:
    """No public method gives a regressor's output before the link, or runs on one thread."""
    raw = raw_predict(table, n_threads=1)
    return raw[:, 0] if raw.shape[1] == 1 else raw
