"""LightGBM's text format, and its trees as a `TreeEnsemble`."""

from __future__ import annotations

import json
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Floats, Ints
from shapquad.models.trees import (
    LEAF,
    NO_CATEGORIES,
    CategorySets,
    TreeEnsemble,
    used_columns,
    word_starts,
)
from shapquad.readers.common.refusals import check

ZERO_BAND = float(np.float32(1e-35))  # LightGBM reads any |x| up to this as 0

# The bits of `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _MISSING_SHIFT = 1, 2, 2
_MISSING_NONE, _MISSING_ZERO, _MISSING_NAN = 0, 1, 2

# Fields that a prediction does not depend on.
_STATISTICS = frozenset(
    {"split_gain", "shrinkage", "leaf_weight", "leaf_count"}
    | {"internal_value", "internal_weight", "internal_count"}
)


class Treatment(IntEnum):
    """How a column of the form changes its input, for splits that a threshold cannot express."""

    PLAIN = 0
    ZERO_IS_MISSING = 1
    WHOLE_PART = 2  # so that -0.5 is category 0


@dataclass(frozen=True)
class ModelText:
    """A model's text, cut into fields but with its numbers not yet read."""

    header: dict[str, str]
    trees: list[dict[str, str]]
    footer: str

    @classmethod
    def parse(cls, text: str) -> ModelText:
        body, end, footer = text.partition("\nend of trees\n")
        check(end, "it ends before its last tree does")
        header, *trees = body.split("\nTree=")
        return cls(
            dict(line.partition("=")[::2] for line in header.split("\n")),
            [dict([line.split("=", 1) for line in t.split("\n")[1:] if line]) for t in trees],
            footer,
        )

    @property
    def n_inputs(self) -> int:
        return int(self.header["max_feature_idx"]) + 1

    @property
    def n_outputs(self) -> int:
        return int(self.header["num_tree_per_iteration"])

    @property
    def n_rounds(self) -> int:
        return len(self.trees) // self.n_outputs

    @property
    def n_averaged(self) -> int:
        """What the sum of the trees is divided by: the number of rounds, in a random forest."""
        return max(self.n_rounds, 1) if "average_output" in self.header else 1

    def labels(self) -> list[list[Hashable]] | None:
        """The levels of each category column of the training frame; None without such a frame."""
        _, found, listed = self.footer.rpartition("\npandas_categorical:")
        is_whole = "\nend of parameters\n" in self.footer or "\nparameters:\n" not in self.footer
        check(is_whole, "it ends before its parameters do")
        if not found:  # as the command-line program saves it
            check(self.footer.rstrip().endswith("end of parameters"), "its last lines are missing")
            return None
        levels = json.loads(listed)
        return None if levels is None else [[_hashable(v) for v in column] for column in levels]

    def without_statistics(self) -> ModelText:
        """Only the trees' fields that a prediction may depend on."""
        trees = [{k: v for k, v in tree.items() if k not in _STATISTICS} for tree in self.trees]
        return ModelText(self.header, trees, footer="")

    def for_prediction(self) -> str:
        """Text for LightGBM's loader, which trusts it: what we have checked, and unknown fields.

        Without `tree_sizes` it loads in one thread, and without the parameters it warns of none.
        """
        names = " ".join(map(str, range(self.n_inputs)))
        lines = [
            f"tree\nversion=v4\nnum_class={self.n_outputs}\nnum_tree_per_iteration={self.n_outputs}",
            f"label_index=0\nmax_feature_idx={self.n_inputs - 1}",
            f"feature_names={names}\nfeature_infos={names}",
        ]
        for position, tree in enumerate(self.without_statistics().trees):
            lines.append(f"\nTree={position}")
            lines += [f"{key}={value}" for key, value in tree.items()]
        return "\n".join([*lines, "\nend of trees\n\npandas_categorical:null\n"])


def read_trees(text: ModelText) -> tuple[TreeEnsemble, Ints, Ints]:
    """The trees, and the input and `Treatment` of each of their columns.

    Each tree's splits come first, in LightGBM's order, and then its leaves.
    """
    trees, n_outputs = text.trees, text.n_outputs
    check(n_outputs > 0 and len(trees) % n_outputs == 0, "a round of trees is incomplete")
    n_leaves = _count_in_each(trees, "num_leaves")
    check(n_leaves > 0, "a tree has no leaves")
    leaf_value = field_numbers(trees, "leaf_value", n_leaves, np.float64)
    n_splits, sizes = n_leaves - 1, 2 * n_leaves - 1
    is_split = np.repeat(
        np.resize([True, False], 2 * len(trees)), np.c_[n_splits, n_leaves].ravel()
    )

    def nodes(at_splits: Any, at_leaves: Any = 0) -> NDArray[Any]:
        merged = np.empty(len(is_split), np.result_type(at_splits, at_leaves))
        merged[is_split], merged[~is_split] = at_splits, at_leaves
        return merged

    def children(field: str) -> Ints:
        child = field_numbers(trees, field, n_splits, np.int32)
        first_leaf = np.repeat(n_splits, n_splits)
        check(child < first_leaf, "a split's child does not exist")
        return nodes(np.where(child < 0, first_leaf + ~child, child), LEAF)

    feature = field_numbers(trees, "split_feature", n_splits, np.int32).astype(np.int64)
    check((feature >= 0) & (feature < text.n_inputs), "a split reads a feature that does not exist")
    threshold = field_numbers(trees, "threshold", n_splits, np.float64)
    decision = field_numbers(trees, "decision_type", n_splits, np.int32)
    missing_type, is_categorical = decision >> _MISSING_SHIFT, (decision & _CATEGORICAL) > 0
    check((decision >= 0) & (missing_type <= _MISSING_NAN), "a split has an unknown decision_type")

    # A split that met no missing value in training reads NaN as 0. Categorical ones send it right.
    default_left = (decision & _DEFAULT_LEFT) > 0
    missing_left = np.where(missing_type == _MISSING_NONE, threshold >= 0, default_left)
    treatment = np.where(missing_type == _MISSING_ZERO, Treatment.ZERO_IS_MISSING, Treatment.PLAIN)
    treatment[is_categorical] = Treatment.WHOLE_PART
    columns, column = used_columns(nodes(feature * len(Treatment) + treatment), is_split)
    sources, treatments = np.divmod(columns, len(Treatment))

    # A lone leaf's count may be missing, and is never needed.
    leaf_count = np.ones(len(leaf_value))
    grown = n_leaves * (n_splits > 0)
    leaf_count[np.repeat(grown > 0, n_leaves)] = field_numbers(trees, "leaf_count", grown, np.int32)

    form = TreeEnsemble(
        left=children("left_child"),
        right=children("right_child"),
        feature=column,
        threshold=nodes(_around_zero_band(threshold)),
        value=nodes(0.0, leaf_value / text.n_averaged),
        cover=nodes(field_numbers(trees, "internal_count", n_splits, np.int32), leaf_count),
        tree_sizes=sizes,
        n_features=len(sources),
        missing_left=nodes(missing_left & ~is_categorical, False),
        categories=_category_sets(
            trees,
            nodes=np.flatnonzero(is_split)[is_categorical],
            tree=np.repeat(np.arange(len(trees)), n_splits)[is_categorical],
            position=threshold[is_categorical],
        ),
        tree_output=np.arange(len(trees)) % n_outputs,
        base_value=np.zeros(n_outputs) if n_outputs > 1 else 0.0,
        copy=False,
    )
    return form, sources, treatments


def _around_zero_band(threshold: Floats) -> Floats:
    """Move thresholds to the edge of the band, so that all of it goes where 0 goes."""
    edge = np.where(threshold < 0, np.nextafter(-ZERO_BAND, -np.inf), ZERO_BAND)
    return np.where(np.abs(threshold) <= ZERO_BAND, edge, threshold)


def _category_sets(
    trees: list[dict[str, str]], nodes: Ints, tree: Ints, position: Floats
) -> CategorySets:
    """The sets of the splits `nodes`: each is set number `position` of its `tree`."""
    fault = "a split's categories are out of range"
    n_sets = _count_in_each(trees, "num_cat")
    check(n_sets == np.bincount(tree, minlength=len(trees)), fault)
    if not len(nodes):
        return NO_CATEGORIES
    # LightGBM numbers a tree's sets in the order of its splits.
    check(position == np.arange(len(tree)) - (np.cumsum(n_sets) - n_sets)[tree], fault)
    n_bounds = n_sets + (n_sets > 0)
    bounds = field_numbers(trees, "cat_boundaries", n_bounds, np.int32).astype(np.int64)
    first_bound = (np.cumsum(n_bounds) - n_bounds)[tree] + position.astype(np.int64)
    n_words = bounds[first_bound + 1] - bounds[first_bound]
    check((n_words >= 0) & ((position > 0) | (bounds[first_bound] == 0)), fault)
    n_tree_words = np.bincount(tree, n_words, len(trees)).astype(np.int64)
    words = field_numbers(trees, "cat_threshold", n_tree_words, np.uint32)
    return CategorySets(nodes, word_starts(n_words), words)


def field_numbers(
    trees: list[dict[str, str]], field: str, counts: Ints, dtype: DTypeLike
) -> NDArray[Any]:
    """One field of all trees, end to end. Tree i must hold `counts[i]` numbers, or is skipped."""
    filled = np.flatnonzero(counts)
    if not len(filled):
        return np.zeros(0, dtype)
    lines = [trees[position][field] for position in filled.tolist()]
    found = np.array([line.count(" ") for line in lines]) + 1
    check((found == counts[filled]).all() and all(lines), f"{field} has the wrong length")
    joined = " ".join(lines)
    if dtype is np.float64:
        return np.loadtxt([joined], dtype, comments=None, delimiter=" ", ndmin=1)
    # Older NumPy takes "1e3" or too long a number for an integer, which LightGBM reads otherwise.
    fault = f"{field} holds something other than integers in range"
    check(not joined.encode().translate(None, b"-0123456789 "), fault)
    wide = np.loadtxt([joined], np.int64, comments=None, delimiter=" ", ndmin=1)
    numbers = wide.astype(dtype)
    check(numbers == wide, fault)
    return numbers


def _count_in_each(trees: list[dict[str, str]], field: str) -> Ints:
    return field_numbers(trees, field, np.ones(len(trees), np.int64), np.int32).astype(np.int64)


def _hashable(label: Any) -> Hashable:
    """JSON has turned tuples into lists."""
    return tuple(map(_hashable, label)) if isinstance(label, list) else label
