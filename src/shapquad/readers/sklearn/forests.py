"""Single trees and the ensembles that average them: forests, AdaBoost and isolation forests."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.tree import BaseDecisionTree

from shapquad.arrays import Floats, Ints
from shapquad.data import Table
from shapquad.models.links import Exp, Sigmoid, Softmax
from shapquad.models.reading import Reading
from shapquad.models.schemas import PROBABILITIES, OutputSchema
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.common.scores import target_class_names
from shapquad.readers.sklearn.estimators import (
    ONE_CLASS_OUTPUT,
    class_labels,
    class_schema,
    library_class,
    require_two_classes,
)
from shapquad.readers.sklearn.nodes import node_values, read_trees


def is_plain_tree(model: Any) -> bool:
    """Whether this is one of scikit-learn's own tree classes, and no subclass."""
    return isinstance(model, BaseDecisionTree) and type(model) is library_class(model)


def read_mean(model: Any, inputs_of_trees: Sequence[Ints] | None = None) -> Reading:
    """Read a model that averages its trees' predictions or class probabilities."""
    trees = getattr(model, "estimators_", [model])
    method, outputs = "predict_proba", PROBABILITIES
    if not is_classifier(model):
        value = node_values(trees)[:, :, 0]
        value = value[:, 0] if value.shape[1] == 1 else value
        method, outputs = "predict", OutputSchema()
    elif trees[0].n_outputs_ == 1:
        value = node_values(trees, lambda tree: _class_shares(tree, len(model.classes_)))
        outputs = outputs.with_classes(class_labels(model), len(model.classes_))
    else:
        is_class = np.arange(max(model.n_classes_)) < np.array(model.n_classes_)[:, None]
        value = node_values(trees, lambda tree: tree.tree_.value[:, is_class])
        outputs = replace(outputs, names=target_class_names(model.classes_))
    value /= len(trees)
    return read_trees(model, trees, value, method, outputs, inputs_of_trees=inputs_of_trees)


def _class_shares(tree: Any, n_classes: int) -> Floats:
    shares = tree.tree_.value[:, 0]
    if shares.shape[1] == n_classes:
        return shares
    widened = np.zeros((len(shares), n_classes))  # a bagged tree whose sample missed a class
    widened[:, tree.classes_] = shares
    return widened


def read_adaboost(model: Any) -> Reading:
    """A tree votes 1 for its leaf's class and -1 / (k - 1) for each of the other k - 1."""
    trees, n_classes = model.estimators_, len(model.classes_)
    if not all(map(is_plain_tree, trees)):
        raise unsupported(
            model,
            f"it adds up the labels that each {type(trees[0]).__name__} predicts, and only a "
            f"single tree's label is a sum over leaves",
            "Boost a DecisionTreeClassifier",
        )
    require_two_classes(model)
    ballots = np.where(np.eye(n_classes), 1, -1 / (n_classes - 1))
    shares = model.estimator_weights_[: len(trees)] / model.estimator_weights_.sum()
    votes = node_values(trees, lambda tree: ballots[tree.tree_.value[:, 0].argmax(axis=1)], shares)
    is_binary = n_classes == 2
    link = Sigmoid() if is_binary else Softmax(1 / (n_classes - 1))
    outputs = class_schema(model, "weighted vote", link, has_axis=not is_binary)
    value = votes[:, 1] - votes[:, 0] if is_binary else votes
    return read_trees(model, trees, value, "decision_function", outputs, allows_nan=False)


def read_isolation_forest(model: Any) -> Reading:
    """score_samples = -2 ** (-h / c(max_samples)), for the mean path length h."""
    trees = model.estimators_
    depth = np.concatenate([tree.tree_.compute_node_depths() for tree in trees]) - 1
    n_samples = np.concatenate([tree.tree_.n_node_samples for tree in trees])
    usual_length = float(_search_length(model.max_samples_))
    is_subsampled = trees[0].n_features_in_ < model.n_features_in_
    if usual_length:
        link = Exp(-math.log(2) / usual_length, -1.0, -model.offset_)
    else:  # trees of one row give every row the same score
        link = Exp(0.0, -0.5, -model.offset_)
    reading = read_trees(
        model,
        trees,
        (depth + _search_length(n_samples)) / len(trees),
        "score_samples",
        replace(ONE_CLASS_OUTPUT, scale="mean path length", link=link),
        allows_infinity=True,
        inputs_of_trees=model.estimators_features_ if is_subsampled else None,
    )
    assert reading.own_output
    return replace(reading, own_output=partial(_path_length, reading.own_output, usual_length))


def _search_length(n_rows: ArrayLike) -> Floats:
    """c(n), the mean length of an unsuccessful search in a binary tree of n rows."""
    n = np.asarray(n_rows, np.float64)
    return np.where(n > 2, 2 * (np.log(np.maximum(n - 1, 1)) + np.euler_gamma - (n - 1) / n), n - 1)


def _path_length(
    score_samples: Callable[[Table], Any], usual_length: float, table: Table
) -> Floats:
    return -usual_length * np.log2(-score_samples(table))
