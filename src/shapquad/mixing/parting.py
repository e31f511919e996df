"""Parts a form into the terms that read no mixed column, and the rest.

Only the rest has to be explained pair by pair. The two add up to the form plus a constant, which
changes no value.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Ints
from shapquad.models.form import Form
from shapquad.models.products import LinearModel
from shapquad.models.sums import FormSum, SumPart
from shapquad.models.trees import LEAF, TreeEnsemble


class Parts(NamedTuple):
    """Two forms of the same columns, or None for one without terms. The mixed one reads `read`."""

    plain: Form | None
    mixed: Form | None
    read: Ints


def parted(form: Form, is_mixed: Bools) -> Parts:
    """`is_mixed` says of each column whether it is made from several players."""
    columns = np.flatnonzero(is_mixed)
    if not len(columns):
        return Parts(form, None, columns)
    if isinstance(form, TreeEnsemble):
        return _parted_trees(form, is_mixed)
    if isinstance(form, FormSum):
        return _parted_sum(form, is_mixed)
    if isinstance(form, LinearModel):
        mixed = SumPart(LinearModel(form.weights[columns]), columns, np.eye(form.n_outputs))
        plain = LinearModel(form.weights * ~is_mixed[:, None])
        return Parts(plain, FormSum((mixed,), form.n_features, True), columns)
    return Parts(None, form, np.arange(form.n_features))


def _parted_sum(form: FormSum, is_mixed: Bools) -> Parts:
    each = [(part, parted(part.form, is_mixed[part.columns])) for part in form.parts]
    plain = tuple(replace(part, form=own.plain) for part, own in each if own.plain)
    mixed = tuple(replace(part, form=own.mixed) for part, own in each if own.mixed)
    sums = [FormSum(parts, form.n_features, True) if parts else None for parts in (plain, mixed)]
    read = np.concatenate([part.columns[own.read] for part, own in each])
    return Parts(sums[0], sums[1], np.unique(read))


def _parted_trees(trees: TreeEnsemble, is_mixed: Bools) -> Parts:
    """A leaf is mixed if a split on its path is."""
    is_split, sizes = trees.left != LEAF, np.diff(trees.tree_starts)
    splits = np.flatnonzero(is_split)
    mixing = splits[is_mixed[trees.feature[splits]]]
    if not len(mixing):
        return Parts(trees, None, mixing)
    children = np.stack([trees.left, trees.right]) + np.repeat(trees.tree_starts[:-1], sizes)
    parents = np.arange(len(is_split))
    parents[children[:, splits]] = splits
    is_below = _reached(mixing, len(parents), lambda at: children[:, at[is_split[at]]].ravel())
    is_above = _reached(mixing, len(parents), parents.__getitem__)
    # Where a part ends, it gets one of the tree's own leaves. With 0 there, a binary forest's two
    # probabilities would no longer have a fixed total, which halves their work.
    leaves = np.flatnonzero(~is_split)
    filling = np.repeat(leaves[np.searchsorted(leaves, trees.tree_starts[:-1])], sizes)

    def pruned(is_kept: Bools) -> TreeEnsemble:
        part = copy.copy(trees)
        part.left = np.where(is_kept, trees.left, LEAF)
        part.value = trees.value[np.where(is_kept, np.arange(len(is_kept)), filling)]
        return part

    is_kept = is_below | is_above
    return Parts(pruned(~is_below), pruned(is_kept), np.unique(trees.feature[is_split & is_kept]))


def _reached(nodes: Ints, n_nodes: int, step: Callable[[Ints], Ints]) -> Bools:
    """These nodes, and all that any number of steps lead to."""
    is_reached = np.zeros(n_nodes, bool)
    while len(nodes):
        is_reached[nodes] = True
        nodes = step(nodes)
        nodes = nodes[~is_reached[nodes]]
    return is_reached
