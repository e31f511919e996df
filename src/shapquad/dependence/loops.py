"""Partial dependence of a sum of trees, for any number of disjoint sets of columns at once.

Hold one set at a point. A leaf then adds its value times the share of the background that fails
no condition but that set's, if the point meets the set's conditions on the leaf's path. Those are
the conditions down to the set's last edge, so one pass over the background gives each edge a
*gain*, and one pass over the points hands out the gains.

Rows are bits, 64 to a word. `bits[condition]` holds the rows that go left.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import count_set_bits, load, select, splat, store
from shapquad.models.trees import LEAF

Words: TypeAlias = NDArray[np.int64]
ROWS_PER_WORD = 64
_HALF = ROWS_PER_WORD // 2  # so many lanes of sums fit in the registers of AVX2 too
NO_SET = -1


class Nodes(NamedTuple):
    """A `TreeEnsemble`'s arrays. For a split, `held` is the set that has its column, or NO_SET."""

    left: Ints
    right: Ints
    held: Ints
    condition: Ints
    value: Floats
    tree_starts: Ints
    tree_output: Ints


def add_gains(
    nodes: Nodes, trees: Ints, depth: int, bits: Words, weights: Floats, gains: Floats, lost: Floats
) -> None:
    """Add what these background rows give to `gains[node]`, for the edge into that node.

    `lost[set, output]` gets the part of the mean output that the set's gains replace.
    """
    n_rows, n_words = len(weights), bits.shape[1]
    padded = np.zeros(n_words * ROWS_PER_WORD)
    padded[:n_rows] = weights
    n_slots = count_slots(depth, len(lost))
    rows = np.empty((depth + 1, n_slots, n_words), np.int64)
    rows[0, 0] = np.packbits(np.arange(len(padded)) < n_rows, bitorder="little").view("<i8")
    slots = np.empty((depth + 1, n_slots, 2), np.int64)
    common_weight = weights[0] if (weights == weights[0]).all() else 0.0
    scratch = np.empty((depth + 2, 4), np.int64), slots, rows, np.empty(_HALF)
    _add_gains(nodes, trees, bits, padded, common_weight, *scratch, gains, lost)


def count_slots(depth: int, n_sets: int) -> int:
    """A path keeps the rows that fail nothing, and those that fail only each of its sets."""
    return 1 + min(depth, n_sets)


@compiled
def _add_gains(
    nodes: Nodes,
    trees: Ints,
    bits: Words,
    weights: Floats,
    common_weight: float,
    pending: Ints,
    slots: Ints,
    rows: Words,
    lanes: Floats,
    gains: Floats,
    lost: Floats,
) -> None:
    """`slots[depth, slot]` holds a set and its last edge or, for slot 0, the number of slots."""
    slots[0, 0, 0] = 1
    for tree in trees:
        root, output = nodes.tree_starts[tree], nodes.tree_output[tree]
        n_pending = _push_children(nodes, root, root, 0, pending, 0)
        while n_pending:
            n_pending -= 1
            node, parent = pending[n_pending, 0], pending[n_pending, 1]
            depth, flip = pending[n_pending, 2], pending[n_pending, 3]
            held, goes_left = nodes.held[parent], bits[nodes.condition[parent]]
            n_slots, own = slots[depth - 1, 0, 0], 0
            for slot in range(n_slots):
                for field in range(2):
                    slots[depth, slot, field] = slots[depth - 1, slot, field]
                if slot and slots[depth, slot, 0] == held:
                    own = slot
                else:
                    _narrow(rows[depth - 1, slot], goes_left, flip, rows[depth, slot])
            if held != NO_SET:
                source, own, n_slots = own, own or n_slots, n_slots + (own == 0)
                _copy(rows[depth - 1, source], rows[depth, own])
                slots[depth, own, 0], slots[depth, own, 1], slots[depth, 0, 0] = held, node, n_slots
            n_pending = _push_children(nodes, root, node, depth, pending, n_pending)
            if nodes.left[node] != LEAF or n_slots == 1:
                continue
            reached = _weigh(rows[depth, 0], weights, common_weight, lanes)
            for slot in range(1, n_slots):
                share = _weigh(rows[depth, slot], weights, common_weight, lanes)
                for column in range(gains.shape[1]):
                    gains[slots[depth, slot, 1], column] += share * nodes.value[node, column]
                    lost[slots[depth, slot, 0], output + column] += (
                        reached * nodes.value[node, column]
                    )


def hand_out_gains(
    nodes: Nodes, depth: int, bits: Words, gains: Floats, shape: tuple[int, int]
) -> Floats:
    """(sets, outputs, points): the sum of the gains of each set's edges that each point follows."""
    n_words = bits.shape[1]
    sums = np.zeros((*shape, n_words * ROWS_PER_WORD))
    points = np.full((depth + 1, n_words), -1, np.int64)
    scratch = np.empty((depth + 2, 4), np.int64), np.empty(depth + 1, np.int64), points
    _hand_out_gains(nodes, bits, gains, *scratch, sums)
    return sums


@compiled
def _hand_out_gains(
    nodes: Nodes, bits: Words, gains: Floats, pending: Ints, path: Ints, points: Words, sums: Floats
) -> None:
    """`path[depth]` is the set of the edge there, and `points[depth]` those that come that far."""
    for tree in range(len(nodes.tree_output)):
        root, output = nodes.tree_starts[tree], nodes.tree_output[tree]
        n_pending = _push_children(nodes, root, root, 0, pending, 0)
        while n_pending:
            n_pending -= 1
            node, parent = pending[n_pending, 0], pending[n_pending, 1]
            depth, flip = pending[n_pending, 2], pending[n_pending, 3]
            n_pending = _push_children(nodes, root, node, depth, pending, n_pending)
            held = path[depth] = nodes.held[parent]
            if held == NO_SET:
                continue
            earlier = depth - 1
            while earlier and path[earlier] != held:
                earlier -= 1
            _narrow(points[earlier], bits[nodes.condition[parent]], flip, points[depth])
            for column in range(gains.shape[1]):
                if gains[node, column] != 0.0:
                    first = (held * sums.shape[1] + output + column) * sums.shape[2]
                    _add_to_points(points[depth], gains[node, column], sums, first)


@inlined
def _push_children(nodes: Any, root: int, node: int, depth: int, pending: Ints, top: int) -> int:
    """Push each child with its parent, its depth, and the word that turns `bits` into its rows."""
    if nodes.left[node] == LEAF:
        return top
    for side in range(2):
        pending[top + side, 0] = root + (nodes.right[node] if side else nodes.left[node])
        pending[top + side, 1], pending[top + side, 2] = node, depth + 1
        pending[top + side, 3] = -side
    return top + 2


@inlined
def _narrow(rows: Words, goes_left: Words, flip: int, out: Words) -> None:
    for word in range(len(out)):
        out[word] = rows[word] & (goes_left[word] ^ flip)


@inlined
def _copy(rows: Words, out: Words) -> None:
    for word in range(len(out)):
        out[word] = rows[word]


@inlined
def _weigh(rows: Words, weights: Floats, common_weight: float, lanes: Floats) -> float:
    if common_weight:
        count = 0
        for word in range(len(rows)):
            count += count_set_bits(rows[word])
        return count * common_weight
    sums = splat(0.0, _HALF)
    for word in range(len(rows)):
        if rows[word]:
            for half in range(2):
                own = load(weights, (2 * word + half) * _HALF, _HALF)
                sums += select(rows[word] >> (half * _HALF), own, 0.0)
    store(lanes, 0, sums)
    total = 0.0
    for lane in range(_HALF):
        total += lanes[lane]
    return total


@inlined
def _add_to_points(points: Words, gain: float, sums: Floats, first: int) -> None:
    for word in range(len(points)):
        if points[word]:
            for half in range(2):
                at = first + (2 * word + half) * _HALF
                added = select(points[word] >> (half * _HALF), splat(gain, _HALF), 0.0)
                store(sums, at, load(sums, at, _HALF) + added)
