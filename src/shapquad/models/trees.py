"""The one form of every tree model."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shapquad.arrays import Bools, Floats, Ints

LEAF = -1  # what `left` holds at a leaf
CODES_PER_WORD = 32
# Codes travel as float32 in some libraries, which holds whole numbers exactly up to here.
CODE_LIMIT = 2**24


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
        codes = np.concatenate([np.zeros(0, np.int64), *lists])
        if ((codes < 0) | (codes >= CODE_LIMIT)).any():
            raise ValueError(f"Category codes must lie between 0 and {CODE_LIMIT - 1}.")
        owner = np.repeat(np.arange(len(lists)), [len(listed) for listed in lists])
        word, bit = np.divmod(codes, CODES_PER_WORD)
        n_words = np.zeros(len(lists), np.int64)
        np.maximum.at(n_words, owner, word + 1)
        starts = _starts(n_words)
        words = np.zeros(starts[-1], np.uint32)
        np.bitwise_or.at(words, starts[owner] + word, (1 << bit).astype(np.uint32))
        return cls(_whole_numbers("categories", list(codes_by_node)), starts, words)

    @classmethod
    def join(cls, sets: Sequence[CategorySets], node_offsets: Iterable[int]) -> CategorySets:
        """The sets of several node arrays, once those are laid end to end."""
        return cls(
            np.concatenate([s.nodes + first for s, first in zip(sets, node_offsets, strict=False)]),
            _starts(np.concatenate([np.diff(s.starts) for s in sets])),
            np.concatenate([s.words for s in sets]),
        )


class TreeEnsemble:
    """A sum of binary trees plus a base value, as flat arrays with one entry for each node.

    A row goes left at a numeric split if x <= threshold, and at a categorical split if the whole
    part of x is a listed code. NaN goes left where `missing_left` says so.

    Args:
        left, right: A node's children, counted from its tree's first node, which is the root.
            `left` is -1 at a leaf. Nodes that the root does not reach are ignored.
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

    The model has an output axis if `value` has two axes, `base_value` has one, or a tree adds to
    an output above 0.
    """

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
    ) -> None:
        self.left = _whole_numbers("left", left)
        self.right = _whole_numbers("right", right)
        self.feature = _whole_numbers("feature", feature)
        self.threshold: Floats = np.array(threshold, np.float64)
        self.cover: Floats = np.array(cover, np.float64)
        n_nodes = len(self.left)
        self.missing_left: Bools = (
            np.zeros(n_nodes, np.bool_) if missing_left is None else np.array(missing_left, bool)
        )
        values = np.array(value, np.float64, order="C")
        self.value: Floats = values[:, None] if values.ndim == 1 else values
        sizes = _whole_numbers("tree_sizes", [n_nodes] if tree_sizes is None else tree_sizes)
        self.tree_starts = _starts(sizes)
        self.tree_output = _whole_numbers(
            "tree_output", np.zeros(len(sizes)) if tree_output is None else tree_output
        )
        if not isinstance(categories, CategorySets):
            categories = CategorySets.from_codes(categories or {})
        self.categories = categories
        self._check_shapes()

        is_split = self.left != LEAF
        highest = int(self.feature.max(where=is_split, initial=-1))
        self.n_features = highest + 1 if n_features is None else int(n_features)
        base = np.array(base_value, np.float64)
        n_written = int(self.tree_output.max(initial=0)) + self.value.shape[1]
        if base.ndim > 1 or (base.ndim == 1 and len(base) < n_written):
            raise ValueError(
                f"base_value has shape {base.shape}, but the trees add to {n_written} outputs."
            )
        self.has_output_axis = values.ndim == 2 or base.ndim == 1 or n_written > 1
        self.base_value: Floats = base if base.ndim else np.full(n_written, base)
        self._check_links(is_split)
        self._check_numbers(is_split)

    @property
    def n_trees(self) -> int:
        return len(self.tree_output)

    @property
    def n_outputs(self) -> int:
        return len(self.base_value)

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
            sets.nodes[is_kept], _starts(sizes[is_kept]), sets.words[np.repeat(is_kept, sizes)]
        )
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

    def _check_links(self, is_split: Bools) -> None:
        """If no node has two parents and the root has none, what the root reaches is a tree."""
        sizes = np.diff(self.tree_starts)
        first, size = np.repeat(self.tree_starts[:-1], sizes), np.repeat(sizes, sizes)
        for child in (self.left, self.right):
            self._refuse(
                is_split & ((child < 1) | (child >= size)),
                "has a child that is out of range, or is the root, which makes a cycle",
            )
        children = np.concatenate([(child + first)[is_split] for child in (self.left, self.right)])
        self._refuse(
            np.bincount(children, minlength=len(first)) > 1,
            "has more than one parent, so the arrays hold a cycle or a shared branch",
        )

    def _check_numbers(self, is_split: Bools) -> None:
        is_numeric = is_split.copy()
        is_numeric[self.categories.nodes] = False
        self._refuse(
            is_split & ((self.feature < 0) | (self.feature >= self.n_features)),
            f"splits on a feature that is out of range: there are {self.n_features}",
        )
        self._refuse(is_numeric & np.isnan(self.threshold), "has a NaN threshold")
        self._refuse(~is_split & ~np.isfinite(self.value).all(axis=1), "has a non-finite value")
        self._refuse(
            ~(np.isfinite(self.cover) & (self.cover >= 0)), "has a negative or non-finite cover"
        )
        if not np.isfinite(self.base_value).all():
            raise ValueError("base_value must be finite.")

    def _refuse(self, faulty: Bools, fault: str) -> None:
        if faulty.any():
            node = int(faulty.argmax())
            tree = int(np.searchsorted(self.tree_starts, node, side="right")) - 1
            raise ValueError(f"Node {node - self.tree_starts[tree]} of tree {tree} {fault}.")


def _whole_numbers(name: str, values: Any) -> NDArray[np.int64]:
    given = np.asarray(values)
    if given.ndim == 1 and given.dtype.kind in "iuf":
        with np.errstate(invalid="ignore"):
            whole = given.astype(np.int64)
        if given.dtype.kind == "i" or (whole == given).all():
            return whole
    raise ValueError(f"{name} must be a one-dimensional array of whole numbers.")


def _starts(sizes: Ints) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
