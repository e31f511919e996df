"""From nodes that point at each other, in any order and with shared branches, to trees."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Bools, Floats, Ints, starts_of
from shapquad.models.trees import LEAF, CategorySets, TreeEnsemble, used_columns, word_starts

# Sharing leaves doubles the nodes at most. Sharing whole branches can make them grow exponentially.
_MOST_COPIES = 16


@dataclass(frozen=True, eq=False)
class LinkedNodes:
    """The arrays of a `TreeEnsemble`, except that children are positions in the whole arrays."""

    left: Ints
    right: Ints
    feature: Ints
    threshold: Floats
    missing_left: Bools
    categories: CategorySets

    def trees(
        self, roots: Ints, value: Floats, tree_output: Ints, base_value: ArrayLike
    ) -> tuple[TreeEnsemble, Ints]:
        """The trees below these roots, and the feature behind each of their columns.

        Their covers mean nothing, so only a game with a background may be played on them.
        """
        nodes, tree, is_split = self.by_level(roots)
        order, sizes = np.argsort(tree, kind="stable"), np.bincount(tree)
        place = np.empty_like(order)
        place[order] = np.arange(len(order)) - np.repeat(starts_of(sizes)[:-1], sizes)
        children = np.full((len(order), 2), LEAF)
        children[is_split] = place[len(roots) :].reshape(-1, 2)
        nodes, is_split = nodes[order], is_split[order]
        sources, feature = used_columns(self.feature[nodes], is_split)
        form = TreeEnsemble(
            left=children[order, 0],
            right=children[order, 1],
            feature=feature,
            threshold=self.threshold[nodes],
            value=value[nodes],
            cover=np.ones(len(nodes)),
            tree_sizes=sizes,
            n_features=len(sources),
            missing_left=self.missing_left[nodes],
            categories=self._categories_of(nodes),
            tree_output=tree_output,
            base_value=base_value,
            copy=False,
        )
        return form, sources

    def by_level(self, roots: Ints) -> tuple[Ints, Ints, Bools]:
        """Each node for each path to it, its tree, and whether it is a split.

        After the roots come the two children of each split, in the order of the splits.
        """
        nodes, trees, room = [roots], [np.arange(len(roots))], _MOST_COPIES * len(self.left)
        while (is_split := self.left[nodes[-1]] != LEAF).any():
            splits = nodes[-1][is_split]
            nodes.append(np.column_stack([self.left[splits], self.right[splits]]).ravel())
            trees.append(np.repeat(trees[-1][is_split], 2))
            room -= len(nodes[-1])
            if room < 0 or len(nodes) > len(self.left):
                raise ValueError("its trees have a cycle, or share too many branches")
        reached = np.concatenate(nodes)
        return reached, np.concatenate(trees), self.left[reached] != LEAF

    def _categories_of(self, nodes: Ints) -> CategorySets:
        sets, set_of_node = self.categories, np.full(len(self.left), -1)
        set_of_node[sets.nodes] = np.arange(len(sets.nodes))
        splits = np.flatnonzero(set_of_node[nodes] >= 0)
        own = set_of_node[nodes[splits]]
        n_words = np.diff(sets.starts)[own]
        starts = word_starts(n_words)
        words = np.repeat(sets.starts[own] - starts[:-1], n_words) + np.arange(starts[-1])
        return CategorySets(splits, starts, sets.words[words])
