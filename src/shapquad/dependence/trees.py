"""Takes a background and some points through the loops for trees, in batches of rows."""

from __future__ import annotations

from functools import partial

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, Matrix
from shapquad.core import threads
from shapquad.core.game import Background
from shapquad.dependence import loops
from shapquad.dependence.loops import NO_SET, ROWS_PER_WORD, Nodes, Words
from shapquad.memory import require_memory
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.trees import paths, route

# A task's nodes. With a batch of rows they take milliseconds, and the number of threads does not
# change how the sums are grouped.
_NODES_PER_TASK = 2**13
_MOST_WORDS = 256  # in a batch of rows, so that the rows of a path of depth 6 stay in the cache


class RoutedTrees:
    """A sum of trees with its distinct conditions.

    Attributes:
        condition_of: For each split, its position among those conditions.
    """

    def __init__(self, trees: TreeEnsemble) -> None:
        self._trees, self._words = trees, route.category_words(trees)
        self._conditions, self.condition_of = route.distinct_conditions(trees)
        self._depth = sum(1 for _ in paths.levels(trees, np.arange(trees.n_trees)))

    def left_bits(self, rows: Matrix) -> Words:
        """(conditions, words): bit r % 64 of word r // 64 is set if row r goes left."""
        blocks = route.to_blocks(rows, ROWS_PER_WORD)
        bits = route.route_blocks(self._conditions, self._words, blocks)
        return np.ascontiguousarray(bits.T).view(np.int64)

    def changes(self, background: Background, points: Matrix, held: Ints, n_sets: int) -> Floats:
        """(sets, points, outputs): how the mean output moves if a set is held at a point.

        `held` has each column's set, or NO_SET.
        """
        trees, depth = self._trees, self._depth
        shape = n_sets, trees.n_outputs
        if not depth:
            return np.zeros((n_sets, len(points), trees.n_outputs))
        of_node = np.where(trees.left == LEAF, NO_SET, held.take(trees.feature, mode="clip"))
        links = trees.left, trees.right, of_node, self.condition_of
        nodes = Nodes(*links, trees.value, trees.tree_starts, trees.tree_output)
        gains, lost = np.zeros(trees.value.shape), np.zeros(shape)
        cuts = np.flatnonzero(np.diff(trees.tree_starts[:-1] // _NODES_PER_TASK)) + 1
        tasks = np.split(np.arange(trees.n_trees), cuts)

        def add(bits: Words, weights: Floats, own: Ints) -> Floats:
            own_lost = np.zeros(shape)
            loops.add_gains(nodes, own, depth, bits, weights, gains, own_lost)
            return own_lost

        def hand_out(rows: slice) -> Floats:
            sums = loops.hand_out_gains(nodes, depth, self.left_bits(points[rows]), gains, shape)
            return sums[:, :, : rows.stop - rows.start]

        on_path = (depth + 1) * loops.count_slots(depth, n_sets)
        require_memory(24 * on_path, "These trees' paths", "Take fewer features at a time")
        for rows in threads.in_steps(self._batches(len(background.weights), on_path)):
            task = partial(add, self.left_bits(background.rows[rows]), background.weights[rows])
            lost += sum(threads.run_tasks(task, tasks, [len(own) for own in tasks]))
        sums = np.concatenate(threads.run_tasks(hand_out, self._batches(len(points), depth)), 2)
        return (sums - lost[:, :, None]).swapaxes(1, 2)

    def _batches(self, n_rows: int, scratch: int) -> list[slice]:
        """`scratch` is how many words the loop keeps for each word of rows."""
        words = max(scratch, len(self._conditions), ROWS_PER_WORD * self._trees.n_features)
        size = ROWS_PER_WORD * min(_MOST_WORDS, max(1, budgets.TASK_BYTES // (8 * words)))
        return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]
