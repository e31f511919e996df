"""From scikit-learn's arrays of nodes to a `TreeEnsemble`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shapquad import budgets
from shapquad.arrays import Floats, Ints, runs_within, starts_of
from shapquad.data import Table
from shapquad.memory import require_memory
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.models.trees import (
    CODES_PER_WORD,
    LEAF,
    CategorySets,
    TreeEnsemble,
    used_columns,
    word_starts,
)
from shapquad.readers.common.refusals import unsupported
from shapquad.readers.sklearn.estimators import MethodOutput, column_inputs, n_inputs
from shapquad.readers.sklearn.native_categories import categories_of, output_on_labels

_FIELDS = {
    "left": "left_child",
    "right": "right_child",
    "feature": "feature",
    "threshold": "threshold",
    "cover": "weighted_n_node_samples",
    "missing_left": "missing_go_to_left",
}
_NUMERIC, _BITSET, _HASH = range(3)  # a node's `split_kind`
_BYTES_PER_HASH = 16  # in the temporary arrays of `_hashed`
_BYTES_PER_NODE = 48  # of a `TreeEnsemble`, beside its values


def gather(records: Sequence[NDArray[Any]], fields: Mapping[str, str]) -> dict[str, Any]:
    """Fields of the trees' record arrays, laid end to end, under new names."""
    starts, dtype = starts_of(np.array([len(nodes) for nodes in records])), records[0].dtype
    joined = {name: np.empty(starts[-1], dtype[field]) for name, field in fields.items()}
    # As many trees at once as fit in the cache, so that each is fetched from memory once.
    for run in runs_within(np.diff(starts) * dtype.itemsize, budgets.CACHE_BYTES // 4):
        nodes, *others = records[run]
        if others:  # as bytes, since NumPy would match the fields of each tree anew
            nodes = np.frombuffer(b"".join(own.view(np.uint8).data for own in records[run]), dtype)
        for name, field in fields.items():
            joined[name][starts[run.start] : starts[run.stop]] = nodes[field]
    return joined


def node_values(
    trees: Sequence[Any],
    of_tree: Callable[[Any], NDArray[Any]] = lambda tree: tree.tree_.value,
    weights: ArrayLike = 1.0,
) -> Floats:
    """`of_tree` times each tree's weight, laid end to end, without holding two copies of them all.

    By default the shape is (n_nodes, n_targets, n_classes), with one class for a regression.
    """
    n_nodes, shape = sum(tree.tree_.node_count for tree in trees), of_tree(trees[0]).shape[1:]
    n_bytes = n_nodes * (8 * math.prod(shape) + _BYTES_PER_NODE)
    require_memory(n_bytes, "Reading these trees", "Use fewer or smaller trees")
    values, end = np.empty((n_nodes, *shape)), 0
    for own, weight in zip(map(of_tree, trees), np.full(len(trees), weights), strict=True):
        start, end = end, end + len(own)
        np.multiply(own, weight, out=values[start:end])
    return values


def read_trees(
    model: Any,
    trees: Sequence[Any],
    value: Floats,
    method: str | Callable[[Table], Any],
    outputs: OutputSchema,
    *,
    allows_nan: bool = True,
    allows_infinity: bool = False,
    dtype: DTypeLike = np.float32,
    inputs_of_trees: Sequence[Ints] | None = None,
    tree_output: ArrayLike | None = None,
    base_value: ArrayLike = 0.0,
) -> Reading:
    """Read a model whose `method` adds up `value` over the leaves that a row reaches in `trees`.

    Args:
        trees: scikit-learn's, or those of a library that keeps its nodes in the same records.
        value: An array that the reading may keep.
        method: The method's name, or the whole `Reading.own_output`.
        allows_nan, allows_infinity: Whether the model passes such numbers on to its trees.
        dtype: What it rounds the rows to.
        inputs_of_trees: For each tree, the input behind each of its columns, if they differ.
    """
    records = [tree.tree_.__getstate__()["nodes"] for tree in trees]
    sizes = [len(nodes) for nodes in records]
    stored = records[0].dtype.names  # trees that take no NaN may have no route for it
    arrays = gather(records, {name: field for name, field in _FIELDS.items() if field in stored})
    is_split = arrays["left"] != LEAF
    # A forest recodes labels for its trees. AdaBoost's do it themselves, all from the same rows.
    categories = categories_of(model if hasattr(model, "is_categorical_") else trees[0])
    if categories:
        n_codes = {source: len(recoding.codes) for source, recoding in categories.items()}
        arrays["categories"] = _category_sets(model, records, arrays["feature"], n_codes)
    # In place, since a large forest's time goes into touching fresh memory.
    feature = arrays["feature"]
    if inputs_of_trees is not None:
        for size, end, inputs in zip(sizes, accumulate(sizes), inputs_of_trees, strict=False):
            own = feature[end - size : end]
            own[:] = inputs.take(own, mode="clip")  # a leaf's feature is negative
    sources, arrays["feature"] = used_columns(feature, is_split, scratch=feature)
    encoder = ColumnEncoder(
        sources,
        dtype,
        allows_nan=allows_nan and trees[0]._support_missing_values(np.zeros((1, 1))),
        allows_infinity=allows_infinity,
        refuses_sparse_nan=True,
        categories=categories,
    )
    if isinstance(method, str):
        method = (
            output_on_labels(model, method, categories)
            if categories
            else MethodOutput(model, method)
        )
    return Reading(
        form=TreeEnsemble(
            **arrays,
            value=value,
            tree_sizes=sizes,
            n_features=len(sources),
            tree_output=tree_output,
            base_value=base_value,
            copy=False,
        ),
        inputs=column_inputs(model, encoder),
        outputs=outputs,
        own_output=method,
    )


def _category_sets(
    model: Any, records: Sequence[NDArray[Any]], feature: Ints, n_codes: Mapping[int, int]
) -> CategorySets:
    splits = gather(records, {"kind": "split_kind"})["kind"]
    bitsets = np.concatenate([n["left_cat_bitset"][n["split_kind"] > _NUMERIC] for n in records])
    nodes = np.flatnonzero(splits > _NUMERIC)
    kind, feature = splits[nodes], feature[nodes]
    if (kind > _HASH).any():
        raise unsupported(model, "it has a kind of split that shapquad does not know")
    words_of_input = np.zeros(n_inputs(model), np.int64)
    words_of_input[list(n_codes)] = [-(-count // CODES_PER_WORD) for count in n_codes.values()]
    starts = word_starts(words_of_input[feature])
    words = np.zeros(starts[-1], np.uint32)
    for source in np.unique(feature):
        n_words = words_of_input[source]
        listed = np.flatnonzero((feature == source) & (kind == _BITSET))
        for word in range(min(n_words, bitsets.shape[1])):
            words[starts[listed] + word] = bitsets[listed, word]
        hashed = np.flatnonzero((feature == source) & (kind == _HASH))
        step = max(1, budgets.CACHE_BYTES // max(1, n_words * CODES_PER_WORD * _BYTES_PER_HASH))
        for first in range(0, len(hashed), step):
            block = hashed[first : first + step]
            words[starts[block, None] + np.arange(n_words)] = _hashed(bitsets[block, 0], n_words)
    return CategorySets(nodes, starts, words)


def _hashed(seeds: NDArray[np.uint32], n_words: int) -> NDArray[np.uint32]:
    """Bit sets of the codes that go left at random splits: lowbias32(seed XOR code) is odd."""
    mixed = seeds[:, None] ^ np.arange(n_words * CODES_PER_WORD, dtype=np.uint32)
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        mixed ^= mixed >> shift
        mixed *= np.uint32(multiplier)
    mixed ^= mixed >> 16
    return np.packbits((mixed & 1).astype(np.uint8), axis=1, bitorder="little").view("<u4")
