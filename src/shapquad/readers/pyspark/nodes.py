"""From the trees in Spark's JVM to a `TreeEnsemble`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.models.trees import LEAF, TreeEnsemble, used_columns

# A long answer from the JVM can wait 40 ms on its socket, so each holds many trees.
_TREES_AT_ONCE = 32


def read_trees(model: Any, kind: str) -> tuple[TreeEnsemble, Ints, Ints]:
    """The trees, the position of each of their columns in the vector, and the categorical ones.

    `kind` is the name of the model's class in Spark.
    """
    is_single = kind.startswith("DecisionTree")
    trees = _export(model._java_obj, is_single)
    nodes, sizes = [node for tree in trees for node in tree], list(map(len, trees))
    left, right, value, statistics = (
        np.array([node[field] for node in nodes])
        for field in ("leftChild", "rightChild", "prediction", "impurityStats")
    )
    if kind.endswith("ClassificationModel") and not kind.startswith("GBT"):
        cover = statistics.sum(axis=1)  # of the classes' weights
        value = statistics / np.where(cover, cover, 1)[:, None]
    else:
        cover = statistics[:, 0]  # the weight, which precedes the sums of the target and its square
    if kind.startswith("GBT"):
        value = value * np.repeat(model.treeWeights, sizes)
    else:
        value = value / len(trees)

    is_split, threshold, categories = left != LEAF, np.zeros(len(nodes)), {}
    for at in np.flatnonzero(is_split).tolist():
        split = nodes[at]["split"]
        listed, n_categories = split["leftCategoriesOrThreshold"], split["numCategories"]
        if n_categories < 0:
            threshold[at] = float(listed[0])
        elif len(listed) <= n_categories // 2:
            categories[at] = listed
        else:  # Spark keeps the shorter list, and any other number goes the other way
            categories[at] = np.setdiff1d(np.arange(n_categories), listed)
            left[at], right[at] = right[at], left[at]
    feature = np.array([node["split"]["featureIndex"] for node in nodes])
    positions, column = used_columns(feature, is_split)
    form = TreeEnsemble(
        left=left,
        right=right,
        feature=column,
        threshold=threshold,
        value=value,
        cover=cover,
        tree_sizes=sizes,
        n_features=len(positions),
        categories=categories,
    )
    return form, positions, np.unique(feature[list(categories)])


def _export(model: Any, is_single: bool) -> list[list[dict[str, Any]]]:
    """Each tree's nodes, as the records that Spark saves.

    A call into the JVM takes far longer than a node does, so trees come over as JSON text.
    """
    from pyspark import SparkContext

    jvm: Any = SparkContext._jvm
    jackson = jvm.com.fasterxml.jackson
    accessor, visibility = jackson.annotation.PropertyAccessor, jackson.annotation.JsonAutoDetect
    mapper = jackson.databind.ObjectMapper()
    mapper.setVisibility(accessor.ALL, visibility.Visibility.NONE)
    mapper.setVisibility(accessor.FIELD, visibility.Visibility.ANY)
    records = getattr(jvm.org.apache.spark.ml.tree, "DecisionTreeModelReadWrite$NodeData$")
    build = getattr(records, "MODULE$").build
    as_java = jvm.scala.jdk.javaapi.CollectionConverters.asJava
    trees, exported = [model] if is_single else list(model.trees()), []
    for first in range(0, len(trees), _TREES_AT_ONCE):
        batch = jvm.java.util.ArrayList()
        for tree in trees[first : first + _TREES_AT_ONCE]:
            batch.add(as_java(build(tree.rootNode(), 0)._1()))
        exported += json.loads(mapper.writeValueAsString(batch))
    return exported
