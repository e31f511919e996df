"""The form that every tree model is read into."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, starts_of
from shapquad.errors import TooLargeError
from shapquad.models.form import Form

_LARGEST = 1e290  # the bound on values and covers, so that no sum of them overflows
LEAF = -1  # what `left` holds at a leaf
CODES_PER_WORD = 32
# Codes travel as float32 in some libraries, which holds whole numbers exactly up to here.
CODE_LIMIT = 2**24
# This is 512 MiB of bit sets. Without a limit, each high code in a model file could claim 2 MiB.
MAX_CATEGORY_WORDS = 2**27
_CHECK_BYTES_PER_NODE = 32  # in the temporary arrays of the checks


@dataclass(frozen=True, eq=False)
class CategorySets:
    """The category codes that go left at each categorical split, as bit sets.

    Split `nodes[i]` owns `words[starts[i]:starts[i + 1]]`, where code c is bit c % 32 of word
    c // 32.
    """

    nodes: Ints
    starts: Ints
    words: NDArray[np.uint32]

    @classmethod
    def from_codes(cls, codes_by_node: Mapping[int, ArrayLike]) -> CategorySets:
        """Pack a list of codes for each node."""
        lists = [_whole_numbers("categories", codes) for codes in codes_by_node.values()]
        return cls.from_runs(
            _whole_numbers("categories", list(codes_by_node)),
            np.array([len(codes) for codes in lists], np.int64),
            np.concatenate([np.zeros(0, np.int64), *lists]),
        )

    @classmethod
    def from_runs(cls, nodes: Ints, n_codes: Ints, codes: Ints) -> CategorySets:
        """Pack `codes`, of which each of the `nodes` in turn owns the next `n_codes`."""
        if ((codes < 0) | (codes >= CODE_LIMIT)).any():
            raise ValueError(f"Category codes must lie between 0 and {CODE_LIMIT - 1}.")
        word, bit = np.divmod(codes, CODES_PER_WORD)
        n_words, is_filled = np.zeros(len(nodes), np.int64), n_codes > 0
        n_words[is_filled] = np.maximum.reduceat(word, starts_of(n_codes)[:-1][is_filled]) + 1
        starts = word_starts(n_words)
        words = np.zeros(starts[-1], np.uint32)
        place = np.repeat(starts[:-1], n_codes) + word
        np.bitwise_or.at(words, place, (1 << bit).astype(np.uint32))
        return cls(nodes, starts, words)

    @classmethod
    def join(cls, sets: Sequence[CategorySets], node_offsets: Iterable[int]) -> CategorySets:
        """The sets of several node arrays, once those are laid end to end."""
        return cls(
            np.concatenate([s.nodes + first for s, first in zip(sets, node_offsets, strict=False)]),
            starts_of(np.concatenate([np.diff(s.starts) for s in sets])),
            np.concatenate([s.words for s in sets]),
        )


NO_CATEGORIES = CategorySets(np.zeros(0, np.int64), np.zeros(1, np.int64), np.zeros(0, np.uint32))


def word_starts(n_words: Ints) -> Ints:
    """`CategorySets.starts` for sets of these sizes, or a refusal before they are allocated."""
    starts = starts_of(n_words)
    if starts[-1] > MAX_CATEGORY_WORDS:
        raise TooLargeError(
            f"The {len(n_words):,} categorical splits would take {starts[-1] >> 18:,} MiB, one bit "
            f"for each split and code up to its highest, and the limit is "
            f"{MAX_CATEGORY_WORDS >> 18} MiB. Number the labels from 0, merge rare ones, or fit "
            f"smaller trees."
        )
    return starts


def used_columns(feature: Ints, is_split: Bools, scratch: Ints | None = None) -> tuple[Ints, Ints]:
    """The distinct inputs that splits read, and `feature` renumbered as positions in that list.

    Encoding only these keeps the cost of a wide table at what the trees read of it. `scratch` is an
    int64 array that may be overwritten and returned, such as `feature` itself.
    """
    read = np.multiply(feature, is_split, out=scratch, dtype=np.int64)  # 0 at leaves
    if read.min(initial=0) < 0 or read.max(initial=0) > len(read):  # too wide a range to count
        sources = np.unique(read[is_split])
        return sources, np.searchsorted(sources, read) * is_split
    counts = np.bincount(read, minlength=1)
    counts[0] -= len(read) - np.count_nonzero(is_split)
    is_read = counts > 0
    return np.flatnonzero(is_read), read if is_read.all() else (np.cumsum(is_read) - is_read)[read]


class TreeEnsemble(Form):
    """A sum of binary trees plus a base value, as flat arrays with one entry for each node.

    A row goes left at a numeric split if x <= threshold, and at a categorical split if the whole
    part of x is a listed code. NaN goes left where `missing_left` says so.

    Args:
        left, right: A node's children, counted from its tree's first node, which is the root.
            `left` is -1 at a leaf. Nodes that the root does not reach are checked, but not used.
        feature, threshold: The column that a split reads, and the number it compares with.
        value: Leaf values, `(n_nodes,)` or, for vector leaves, `(n_nodes, width)`.
        cover: The training weight that reached each node. An absent feature sends the share
            cover[left] / (cover[left] + cover[right]) left, or 1/2 if both are zero.
        tree_sizes: The number of nodes in each tree. By default there is one tree.
        n_features: The number of columns. By default, the highest that a split reads, plus one.
        missing_left: Whether NaN goes left. By default it goes right.
        categories: For each categorical split, its position in the arrays and the codes that go
            left.
        tree_output: The first output that each tree adds its leaves to. By default 0.
        base_value: A number, or one for each output.
        copy: False keeps the node arrays without copying them, if their types allow. They must
            then never be changed, since they are checked only here.

    The model has an output axis if `value` has two axes, `base_value` has one, or a tree adds to
    an output above 0.
    """

    takes_nan_and_infinity = True

    def __init__(
        self,
        *,
        left: ArrayLike,
        right: ArrayLike,
        feature: ArrayLike,
        threshold: ArrayLike,
        value: ArrayLike,
        cover: ArrayLike,
        tree_sizes: ArrayLike | None = None,
        n_features: int | None = None,
        missing_left: ArrayLike | None = None,
        categories: Mapping[int, ArrayLike] | CategorySets | None = None,
        tree_output: ArrayLike | None = None,
        base_value: ArrayLike = 0.0,
        copy: bool = True,
    ) -> None:
        self.left = _whole_numbers("left", left, copy)
        self.right = _whole_numbers("right", right, copy)
        self.feature = _whole_numbers("feature", feature, copy)
        self.threshold: Floats = _array(threshold, np.float64, copy)
        self.cover: Floats = _array(cover, np.float64, copy)
        n_nodes = len(self.left)
        self.missing_left: Bools = (
            np.zeros(n_nodes, bool) if missing_left is None else _array(missing_left, bool, copy)
        )
        values = _array(value, np.float64, copy)
        self.value: Floats = values[:, None] if values.ndim == 1 else values
        sizes = _whole_numbers("tree_sizes", [n_nodes] if tree_sizes is None else tree_sizes)
        self.tree_starts = starts_of(sizes)
        self.tree_output = _whole_numbers(
            "tree_output", np.zeros(len(sizes)) if tree_output is None else tree_output
        )
        if not isinstance(categories, CategorySets):
            categories = CategorySets.from_codes(categories) if categories else NO_CATEGORIES
        self.categories = categories
        self._check_shapes()

        if n_features is None:
            n_features = int(self.feature.max(where=self.left != LEAF, initial=-1)) + 1
        self.n_features = int(n_features)
        base = np.array(base_value, np.float64)
        n_written = int(self.tree_output.max(initial=0)) + self.value.shape[1]
        if base.ndim > 1 or (base.ndim == 1 and len(base) < n_written):
            raise ValueError(
                f"base_value has shape {base.shape}, but the trees add to {n_written} outputs."
            )
        self.has_output_axis = values.ndim == 2 or base.ndim == 1 or n_written > 1
        self.base_value: Floats = base if base.ndim else np.full(n_written, base)
        for starts in self._blocks():
            nodes = slice(starts[0], starts[-1])
            splits = starts[0] + np.flatnonzero(self.left[nodes] != LEAF)
            self._check_links(starts, splits)
            self._check_numbers(nodes, splits)
        if not np.isfinite(self.base_value).all():
            raise ValueError("base_value must be finite.")

    @classmethod
    def constant(cls, base_value: ArrayLike) -> TreeEnsemble:
        """A model that reads no column, as one empty leaf."""
        leaf: Any = dict.fromkeys(("right", "feature", "threshold", "value", "cover"), (0,))
        return cls(left=[LEAF], base_value=base_value, **leaf)

    @property
    def n_trees(self) -> int:
        return len(self.tree_output)

    def first_trees(self, count: int) -> TreeEnsemble:
        """The base value and the first `count` trees. It shares this ensemble's arrays."""
        if not 1 <= count <= self.n_trees:
            raise ValueError(f"count must be from 1 to the {self.n_trees} trees, not {count}.")
        kept, n_nodes, sets = copy.copy(self), self.tree_starts[count], self.categories
        for name in ("left", "right", "feature", "threshold", "value", "cover", "missing_left"):
            setattr(kept, name, getattr(self, name)[:n_nodes])
        kept.tree_starts, kept.tree_output = self.tree_starts[: count + 1], self.tree_output[:count]
        is_kept, sizes = sets.nodes < n_nodes, np.diff(sets.starts)
        kept.categories = CategorySets(
            sets.nodes[is_kept], starts_of(sizes[is_kept]), sets.words[np.repeat(is_kept, sizes)]
        )
        return kept

    @property
    def n_outputs(self) -> int:  # type: ignore[override]
        return len(self.base_value)

    def leaf_columns(self, columns: slice) -> TreeEnsemble:
        """The trees with only these columns of their leaves, and no base value. It shares arrays.

        Its outputs count from the first of the columns.
        """
        kept = copy.copy(self)
        kept.value = self.value[:, columns]
        kept.base_value = np.zeros(self.n_outputs - self.value.shape[1] + kept.value.shape[1])
        return kept

    def __repr__(self) -> str:
        return (
            f"TreeEnsemble({self.n_trees} trees, {len(self.left)} nodes, "
            f"{self.n_features} features, {self.n_outputs} outputs)"
        )

    def _check_shapes(self) -> None:
        n_nodes = len(self.left)
        for name in ("right", "feature", "threshold", "cover", "missing_left"):
            shape = getattr(self, name).shape
            if shape != (n_nodes,):
                raise ValueError(f"{name} has shape {shape}, but left has {n_nodes} nodes.")
        if self.value.ndim != 2 or len(self.value) != n_nodes or self.value.shape[1] == 0:
            raise ValueError(f"value must hold a number or a vector for each of {n_nodes} nodes.")
        if (np.diff(self.tree_starts) < 1).any() or self.tree_starts[-1] != n_nodes:
            raise ValueError(f"tree_sizes must be positive and add up to the {n_nodes} nodes.")
        if len(self.tree_output) != len(self.tree_starts) - 1 or (self.tree_output < 0).any():
            raise ValueError("tree_output must hold one output position, from 0, for each tree.")
        sets = self.categories
        if (
            len(sets.starts) != len(sets.nodes) + 1
            or sets.starts[0] != 0
            or sets.starts[-1] != len(sets.words)
            or (np.diff(sets.starts) < 0).any()
            or ((sets.nodes < 0) | (sets.nodes >= n_nodes)).any()
        ):
            raise ValueError("categories refers to nodes or codes that do not exist.")

    def _blocks(self) -> Iterator[Ints]:
        """Slices of `tree_starts`, each for as many whole trees as fit in the cache."""
        step = max(1, budgets.CACHE_BYTES // _CHECK_BYTES_PER_NODE)
        cuts = np.searchsorted(self.tree_starts, np.arange(0, len(self.left), step))
        for first, end in pairwise(dict.fromkeys([*cuts.tolist(), self.n_trees])):
            yield self.tree_starts[first : end + 1]

    def _check_links(self, starts: Ints, splits: Ints) -> None:
        """If no node has two parents and the root has none, what the root reaches is a tree."""
        n_splits = np.diff(np.searchsorted(splits, starts))
        size, root = np.diff(starts).repeat(n_splits), (starts[:-1] - starts[0]).repeat(n_splits)
        has_parent = np.zeros(starts[-1] - starts[0], bool)
        children = self.left[splits], self.right[splits]
        for child in children:
            self._refuse(
                splits[(child < 1) | (child >= size)],
                "has a child that is out of range, or is the root, which makes a cycle",
            )
            child += root
            has_parent[child] = True
        if np.count_nonzero(has_parent) < 2 * len(splits):
            self._refuse(
                starts[0] + np.flatnonzero(np.bincount(np.concatenate(children)) > 1),
                "has more than one parent, so the arrays hold a cycle or a shared branch",
            )

    def _check_numbers(self, nodes: slice, splits: Ints) -> None:
        feature, cover = self.feature[splits], self.cover[nodes]
        self._refuse(
            splits[(feature < 0) | (feature >= self.n_features)],
            f"splits on a feature that is out of range: there are {self.n_features}",
        )
        if (is_nan := np.isnan(self.threshold[nodes])).any():
            without = splits[is_nan[splits - nodes.start]]
            self._refuse(without[~np.isin(without, self.categories.nodes)], "has a NaN threshold")
        value = self.value[nodes]  # a view, since the values can be most of the model
        if not (value.min() > -_LARGEST and value.max() < _LARGEST):
            is_finite = (value.min(axis=1) > -_LARGEST) & (value.max(axis=1) < _LARGEST)
            is_faulty = (self.left[nodes] == LEAF) & ~is_finite
            self._refuse(nodes.start + np.flatnonzero(is_faulty), "has a huge or non-finite value")
        self._refuse(
            nodes.start + np.flatnonzero(~((cover < _LARGEST) & (cover >= 0))),
            "has a negative, huge or non-finite cover",
        )

    def _refuse(self, faulty_nodes: Ints, fault: str) -> None:
        if len(faulty_nodes):
            node = faulty_nodes[0]
            tree = int(np.searchsorted(self.tree_starts, node, side="right")) - 1
            raise ValueError(f"Node {node - self.tree_starts[tree]} of tree {tree} {fault}.")


def _array(values: Any, dtype: DTypeLike, copy: bool) -> NDArray[Any]:
    """Contiguous, aligned and writable, as the compiled loops take it."""
    if copy:
        return np.array(values, dtype, order="C")
    return np.require(values, dtype, ["C", "A", "W", "E"])


def _whole_numbers(name: str, values: Any, copy: bool = True) -> NDArray[np.int64]:
    given = np.asarray(values)
    if given.ndim == 1 and given.dtype.kind in "iuf":
        with np.errstate(invalid="ignore"):
            whole = _array(given, np.int64, copy)
        if given.dtype.kind == "i" or (whole == given).all():
            return whole
    raise ValueError(f"{name} must be a one-dimensional array of whole numbers.")
