"""ONNX's TreeEnsembleRegressor and TreeEnsembleClassifier, and their successor TreeEnsemble."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.memory import require_memory
from shapquad.models.trees import LEAF, CategorySets, TreeEnsemble
from shapquad.readers.common.linked_nodes import LinkedNodes
from shapquad.readers.common.refusals import check
from shapquad.readers.onnx.graph import refusal

# TreeEnsemble numbers the modes and the aggregates in these orders.
_MODES = (*(b"BRANCH_" + mode for mode in b"LEQ LT GTE GT EQ NEQ MEMBER".split()), b"LEAF")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(len(_MODES))
_AVERAGE, _SUM = (0, b"AVERAGE"), (1, b"SUM")


class _Nodes(NamedTuple):
    """Splits and leaves in one list, and the leaves' votes in another.

    Attributes:
        members: For each split that asks for equality, the numbers that make it true.
        voter, target, weight: Each vote's leaf, its output and its size.
    """

    roots: Ints
    mode: Ints
    feature: Ints
    threshold: Floats
    if_true: Ints
    if_false: Ints
    is_nan_true: Bools
    members: dict[int, list[float]]
    voter: Ints
    target: Ints
    weight: Floats


@dataclass(frozen=True, eq=False)
class EqualityCodes:
    """Turns the columns that splits compare for equality into positions in a list of numbers."""

    is_coded: Bools
    numbers: Floats

    def __call__(self, columns: Floats) -> Floats:
        cells = columns[:, self.is_coded]
        codes = np.searchsorted(self.numbers, cells).clip(max=len(self.numbers) - 1)
        codes = np.where(self.numbers[codes] == cells, codes, len(self.numbers))
        columns[:, self.is_coded] = np.where(np.isnan(cells), np.nan, codes)
        return columns


def read_trees(
    given: dict[str, Any], n_targets: int, is_binary: bool
) -> tuple[TreeEnsemble, Ints, EqualityCodes | None]:
    """The trees of an operator with these attributes, and the column that each of theirs reads.

    A binary classifier whose leaves vote for a single class has one output, the second class's.
    """
    nodes = _of_tree_ensemble(given) if "tree_roots" in given else _of_older_operator(given)
    aggregate = given.get("aggregate_function", 1)
    if aggregate not in _AVERAGE + _SUM:
        raise refusal("it takes the least or the greatest of its trees, and not their sum")
    target, base = nodes.target, np.array(given.get("base_values", ()), np.float64)
    check((target >= 0) & (target < n_targets), "a leaf adds to an output that does not exist")
    if is_binary and len(set(target.tolist())) == 1:
        n_targets, target, base = 1, np.zeros_like(target), base[:1]
    weight = nodes.weight / (len(nodes.roots) if aggregate in _AVERAGE else 1)
    linked, numbers = _linked(nodes)
    if (tree_output := _only_targets(linked, nodes, target)) is not None:
        value = np.bincount(nodes.voter, weight, len(nodes.mode)).astype(np.float64)
    else:
        require_memory(16 * len(nodes.mode) * n_targets, "These trees", "Use fewer outputs")
        value, tree_output = np.zeros((len(nodes.mode), n_targets)), np.zeros_like(nodes.roots)
        np.add.at(value, (nodes.voter, target), weight)
    base = np.full(n_targets, base if len(base) else 0.0)
    form, features = linked.trees(
        nodes.roots, value, tree_output, base if n_targets > 1 else base[0]
    )
    columns, is_coded = np.divmod(features, 2)
    return form, columns, EqualityCodes(is_coded == 1, numbers) if is_coded.any() else None


def _only_targets(linked: LinkedNodes, nodes: _Nodes, target: Ints) -> Ints | None:
    """The output that each tree adds to, if each adds to only one, as a booster's trees do."""
    of_node, of_tree = np.full(len(nodes.mode), -1), np.zeros_like(nodes.roots)
    of_node[nodes.voter] = target
    reached, tree, _ = linked.by_level(nodes.roots)
    tree, own = tree[of_node[reached] >= 0], of_node[reached][of_node[reached] >= 0]
    of_tree[tree] = own
    is_single = (of_node[nodes.voter] == target).all() and (of_tree[tree] == own).all()
    return of_tree if is_single else None


def _linked(nodes: _Nodes) -> tuple[LinkedNodes, Floats]:
    """Splits as x <= threshold, or as sets of positions in the numbers that are returned.

    A feature is twice its column, plus one where it is read as such a position.
    """
    mode, if_true, if_false = nodes.mode, nodes.if_true, nodes.if_false.copy()
    # The converters write "x in {a, b}" as a chain of equalities that share their true branch.
    members = {at: list(own) for at, own in nodes.members.items()}
    is_nan_true = nodes.is_nan_true.copy()
    for at in sorted(members, reverse=True):
        onward = if_false[at]
        is_same = nodes.feature[onward] == nodes.feature[at] and if_true[onward] == if_true[at]
        if is_same and onward > at and mode[at] == mode[onward] == _EQ:
            members[at] += members[onward]
            if_false[at], is_nan_true[at] = if_false[onward], is_nan_true[[at, onward]].any()
    numbers = np.unique([number for own in nodes.members.values() for number in own])
    is_swapped, is_leaf = np.isin(mode, (_GTE, _GT, _NEQ)), mode == _LEAF
    is_strict = np.isin(mode, (_LT, _GTE))
    linked = LinkedNodes(
        left=np.where(is_leaf, LEAF, np.where(is_swapped, if_false, if_true)),
        right=np.where(is_swapped, if_true, if_false),
        feature=2 * nodes.feature + np.isin(mode, (_EQ, _NEQ, _MEMBER)),
        threshold=np.where(is_strict, np.nextafter(nodes.threshold, -np.inf), nodes.threshold),
        missing_left=(is_nan_true | (mode == _NEQ)) != is_swapped,
        categories=CategorySets.from_codes(
            {at: np.searchsorted(numbers, own) for at, own in members.items()}
        ),
    )
    return linked, numbers


def _of_older_operator(given: dict[str, Any]) -> _Nodes:
    """Nodes are named by their tree and their number in it, and a tree's first node is its root."""
    votes = "class" if "class_ids" in given else "target"
    tree = np.array(given["nodes_treeids"], np.int64)
    keys = (tree << 32) + given["nodes_nodeids"]
    order = np.argsort(keys)

    def positions(trees: Any, numbers: Any, is_used: Any = True) -> Ints:
        wanted = (np.asarray(trees, np.int64) << 32) + numbers
        found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        check((keys[found] == wanted) | np.logical_not(is_used), "it refers to a missing node")
        return found

    mode = np.array([_MODES.index(name) for name in given["nodes_modes"]])
    threshold = np.array(given["nodes_values"], np.float64)
    voter = positions(given[f"{votes}_treeids"], given[f"{votes}_nodeids"])
    return _Nodes(
        np.sort(np.unique(tree, return_index=True)[1]),
        mode,
        _features(given, mode != _LEAF),
        threshold,
        positions(tree, given["nodes_truenodeids"], mode != _LEAF),
        positions(tree, given["nodes_falsenodeids"], mode != _LEAF),
        _is_nan_true(given),
        _equalities(mode, threshold),
        voter,
        np.array(given[f"{votes}_ids"], np.int64),
        np.array(given[f"{votes}_weights"], np.float64),
    )


def _of_tree_ensemble(given: dict[str, Any]) -> _Nodes:
    """Splits and leaves have lists of their own. We put the leaves after the splits."""
    mode, threshold = given["nodes_modes"].astype(np.int64), given["nodes_splits"].astype(float)
    n_splits, n_leaves = len(mode), len(given["leaf_weights"])
    check((mode >= 0) & (mode < _LEAF), "a split has an unknown mode")

    def children(side: str) -> Ints:
        child = np.array(given[f"nodes_{side}nodeids"])
        is_leaf = np.array(given[f"nodes_{side}leafs"]) != 0
        limit = np.where(is_leaf, n_leaves, n_splits)
        check((child >= 0) & (child < limit), "it refers to a missing node")
        return np.pad(child + n_splits * is_leaf, (0, n_leaves))

    listed = np.array(given.get("membership_values", ()), np.float64)  # each set ends in NaN
    runs = np.split(listed, np.flatnonzero(np.isnan(listed)))
    sets = [own[~np.isnan(own)].tolist() for own in runs]
    asking = np.flatnonzero(mode == _MEMBER).tolist()
    roots = np.array(given["tree_roots"], np.int64)
    check((roots >= 0) & (roots < n_splits), "it refers to a missing node")
    return _Nodes(
        roots,
        np.pad(mode, (0, n_leaves), constant_values=_LEAF),
        np.pad(_features(given, True), (0, n_leaves)),
        np.pad(threshold, (0, n_leaves)),
        children("true"),
        children("false"),
        np.pad(_is_nan_true(given), (0, n_leaves)),
        _equalities(mode, threshold) | dict(zip(asking, sets[: len(asking)], strict=True)),
        n_splits + np.arange(n_leaves),
        np.array(given["leaf_targetids"], np.int64),
        given["leaf_weights"].astype(np.float64),
    )


def _features(given: dict[str, Any], is_split: Any) -> Ints:
    feature = np.array(given["nodes_featureids"], np.int64) * is_split
    check((feature >= 0) & (feature < 2**31), "a split reads a column that does not exist")
    return feature


def _is_nan_true(given: dict[str, Any]) -> Bools:
    flags = given.get("nodes_missing_value_tracks_true") or [0] * len(given["nodes_featureids"])
    return np.array(flags) != 0


def _equalities(mode: Ints, threshold: Floats) -> dict[int, list[float]]:
    return {at: [threshold[at]] for at in np.flatnonzero(np.isin(mode, (_EQ, _NEQ))).tolist()}
