"""The walk: one pass down and up each piece, for a block of rows, by `soft_tree`'s formulas.

Three loops share the steps at the top of this file. `_walk_values` and `_walk_interactions` sum
over quadrature nodes, and `_walk_gradient` takes each row's own probabilities in their place.

Their `stack` is (2 * levels, nodes, lanes). A split owns the slot 2 * depth + is_right, which holds
its c on the way down and its G on the way up. The root's c is the node's weight. A block is taken
in *parts* that fit in the registers, and `zero` is a vector of one part's lanes and float type.
"""

from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, Whole
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import (
    Vector,
    add_to,
    doubles_per_register,
    fma,
    keep_rolled,
    lanes_of,
    load,
    select,
    splat,
    store,
    zeros_in_registers,
)
from shapquad.memory import require_memory
from shapquad.trees.flatten import Splits
from shapquad.trees.forest import Pieces
from shapquad.trees.route import Bits
from shapquad.trees.soft_tree import ascend, descend, partner_factors, path_rules, presence
from shapquad.trees.stages import Branches, Problem
from shapquad.trees.terms import SplitTerms

# The rows of the scratch array `path`. For each level, they hold the mask of o for the edge that
# the walk took into it, the same for the right edge into it, and the position of its split.
_TAKEN, _RIGHT, _SPLIT = range(3)
# Added to c in float32, this keeps long products from turning subnormal, which many processors
# take a hundred times as long over. It is far below the rounding of any value.
_LEAST_REACH = 1e-18
# The registers that one vector of a part takes. Wider parts share more scalar work, until their
# vectors no longer fit in the 32 registers of AVX-512, or the 16 of AVX2.
_WIDE, _NARROW = 4, 2
_OF_ONE_SPLIT = _WIDE if doubles_per_register() == 8 else _NARROW


class PieceArrays(NamedTuple):
    """Pieces as the loops take them. Each split has a branch, a left share w, and z."""

    splits: Splits
    starts: Ints
    branches: Branches
    shares: Floats
    z: Floats
    targets: Ints  # one for each term


@inlined
def _enter(split: Any, branch: Any, position: Whole, path: Ints, routed: int) -> tuple[int, int]:
    """Put a split on the path, given its routed bits. Returns the masks of o and o * goes_left."""
    depth = np.int64(split.depth)
    path[_TAKEN, depth] = path[split.is_right, depth]
    o = path[_TAKEN, split.earlier]
    o_left = o & (np.int64(routed) ^ -np.int64(branch.left_if_clear))
    path[_TAKEN, depth + 1], path[_RIGHT, depth + 1] = o_left, o ^ o_left
    path[_SPLIT, depth] = position
    return o, o_left


@inlined
def _recall(split: Any, path: Ints) -> tuple[int, int]:
    """What `_enter` returned for a split that is still on the path."""
    o = path[_TAKEN, split.earlier]
    return o, o ^ path[_RIGHT, split.depth + 1]


@inlined
def _slope(share: float, masks: tuple[int, int], part: int, scale: float, zero: Vector) -> Vector:
    """scale * s, where s = o * (goes_left - w), for the lanes from `part` on."""
    if_right = select(masks[0] >> part, splat(-share * scale, zero), 0.0)
    return select(masks[1] >> part, (1.0 - share) * scale, if_right)


@inlined
def _slots(split: Any, size: int) -> tuple[Whole, Whole, Whole]:
    """Where the slots of a split and of its two children start in the stack."""
    level = 2 * np.int64(split.depth)
    return (level + split.is_right) * size, (level + 2) * size, (level + 3) * size


@inlined
def _step_down(stack: Floats, slots: Any, at: int, has_right: bool, p: Vector) -> None:
    """Pass a split's c on to its subtrees, at this place within their slots."""
    here, left, right = slots
    reach = load(stack, here + at, lanes_of(p))
    if np.finfo(stack.dtype).bits == 32:
        reach += _LEAST_REACH
    reach_left, reach_right = descend(reach, p)
    store(stack, left + at, reach_left)
    if has_right:
        store(stack, right + at, reach_right)


@inlined
def _step_up(stack: Floats, slots: Any, at: int, leaves: Any, p: Vector) -> Vector:
    """Replace a split's c with its G, and return c * (G_left - G_right).

    `leaves` holds the split's n_subtrees, left_value and right_value.
    """
    (here, left, right), (n_subtrees, left_value, right_value) = slots, leaves
    lanes = lanes_of(p)
    expected, gap = ascend(
        p,
        load(stack, left + at, lanes) if n_subtrees else splat(left_value, p),
        load(stack, right + at, lanes) if n_subtrees == 2 else splat(right_value, p),
    )
    reach = load(stack, here + at, lanes)
    store(stack, here + at, expected)
    return reach * gap


@inlined
def _fill_presences(
    z: Floats, first: int, end: int, rules: Floats, n_nodes: int, presences: Floats
) -> None:
    """Write u and du to `presences[:, node, position - first]`. They are the same for all rows."""
    for node in range(n_nodes):
        t = rules[n_nodes, 0, node]
        for own in range(np.uint64(end - first)):
            u, du = presence(z[np.uint64(first) + own], t)
            presences[0, node, own], presences[1, node, own] = u, du


@inlined
def _gap_and_mean(split: Any, share: float) -> tuple[float, float]:
    """Between two leaves, G = mean + u * s * gap, where gap and mean are the same for all rows."""
    gap = split.left_value - split.right_value
    return gap, split.right_value + share * gap


@inlined
def _last_two_levels(
    parent: Any, left: Any, s_right: Vector, mean_right: float, stack: Floats, presences: Floats
) -> tuple[Vector, Vector, Vector]:
    """Down and up a split and its children in one step, which keeps c and G in registers.

    Each child comes as its s * gap and its mean, and `s_right` is None if the right one is a leaf.
    Returns the terms of the split and of each child, still without their slopes.
    """
    (here, lanes, n_nodes, own, share, s), (s_left, mean_left) = parent, left
    own_left, own_right = own + np.uint64(1), own + np.uint64(2)
    total = total_left = total_right = splat(0.0, s)
    for node in range(n_nodes):
        keep_rolled()
        reach = load(stack, here + node * lanes, lanes_of(s))
        p, right = fma(s, presences[0, node, own], share), splat(mean_right, s)
        reach_left, reach_right = descend(reach, p)
        total_left = fma(reach_left, presences[1, node, own_left], total_left)
        if s_right is not None:
            total_right = fma(reach_right, presences[1, node, own_right], total_right)
            right = fma(s_right, presences[0, node, own_right], right)
        expected, gap = ascend(p, fma(s_left, presences[0, node, own_left], mean_left), right)
        store(stack, here + node * lanes, expected)
        total = fma(reach * gap, presences[1, node, own], total)
    return total, total_left, total_right


@compiled
def _walk_values(
    pieces: PieceArrays, node_counts: Ints, rules: Floats, bits: Bits, scratch: Any, out: Floats
) -> None:
    """Add each split's term, summed over the nodes, to `out[block, target]`.

    It takes a split for all parts of a block before it goes on, so they share its scalar work.
    """
    splits, starts, branches, shares, z, targets = pieces
    (stack, path, presences), lanes = scratch, lanes_of(bits)
    zero = zeros_in_registers(_OF_ONE_SPLIT, stack, lanes)
    narrow = zeros_in_registers(_NARROW, stack, lanes)  # for three splits at once
    for piece in range(len(node_counts)):
        first, end, n_nodes = starts[piece], starts[piece + 1], node_counts[piece]
        _fill_presences(z, first, end, rules, n_nodes, presences)
        for block in range(len(bits)):
            for node in range(n_nodes):
                keep_rolled()
                store(stack, node * lanes, splat(stack.dtype.type(rules[n_nodes, 1, node]), lanes))
            position, routed, to = first, bits[block], block * out.shape[1] * lanes
            while position < end:
                at, own = np.uint64(position), np.uint64(position - first)
                split, share, target = splits[at], shares[at], to + targets[at] * lanes
                masks = _enter(split, branches[at], at, path, routed[branches[at].bit])
                slots, n_subtrees = _slots(split, n_nodes * lanes), split.n_subtrees
                low, high = np.uint64(position + 1), np.uint64(position + n_subtrees)
                if n_subtrees == 0:  # above two leaves
                    gap, mean = _gap_and_mean(split, share)
                    for part in range(0, lanes, lanes_of(zero)):
                        keep_rolled()
                        s, total = _slope(share, masks, part, gap, zero), zero
                        for node in range(n_nodes):
                            keep_rolled()
                            here = slots[0] + node * lanes + part
                            reach = load(stack, here, lanes_of(zero))
                            total = fma(reach, presences[1, node, own], total)
                            store(stack, here, fma(s, presences[0, node, own], mean))
                        add_to(out, target + part, s, total)
                elif splits[low].n_subtrees | splits[high].n_subtrees:  # on the way down
                    for part in range(0, lanes, lanes_of(zero)):
                        keep_rolled()
                        s = _slope(share, masks, part, 1.0, zero)
                        for node in range(n_nodes):
                            keep_rolled()
                            p = fma(s, presences[0, node, own], share)
                            _step_down(stack, slots, node * lanes + part, n_subtrees == 2, p)
                    position += 1
                    continue
                else:  # its subtrees, at `low` and `high`, are single splits
                    of_low = _enter(
                        splits[low], branches[low], low, path, routed[branches[low].bit]
                    )
                    branch = branches[high]
                    of_high = _enter(splits[high], branch, high, path, routed[branch.bit])
                    share_low, share_high = shares[low], shares[high]
                    gap_low, mean_low = _gap_and_mean(splits[low], share_low)
                    gap_high, mean_high = _gap_and_mean(splits[high], share_high)
                    to_low, to_high = to + targets[low] * lanes, to + targets[high] * lanes
                    leaf = split.right_value
                    for part in range(0, lanes, lanes_of(narrow)):
                        keep_rolled()
                        slope = _slope(share, masks, part, 1.0, narrow)
                        parent = slots[0] + part, lanes, n_nodes, own, share, slope
                        left = _slope(share_low, of_low, part, gap_low, narrow), mean_low
                        if n_subtrees == 1:
                            terms = _last_two_levels(parent, left, None, leaf, stack, presences)
                        else:
                            right = _slope(share_high, of_high, part, gap_high, narrow)
                            terms = _last_two_levels(
                                parent, left, right, mean_high, stack, presences
                            )
                            add_to(out, to_high + part, right, terms[2])
                        add_to(out, to_low + part, left[0], terms[1])
                        add_to(out, target + part, slope, terms[0])

                position += 1 + n_subtrees
                next_depth = splits[np.uint64(position)].depth if position < end else 0
                depth = np.int64(split.depth)
                while depth > next_depth:  # on the way up
                    depth -= 1
                    at = np.uint64(path[_SPLIT, np.uint64(depth)])
                    split, share, own = splits[at], shares[at], at - np.uint64(first)
                    masks, slots = _recall(split, path), _slots(split, n_nodes * lanes)
                    leaves = 1 + (split.n_subtrees == 2), 0.0, split.right_value  # no left leaf
                    target = to + targets[at] * lanes
                    for part in range(0, lanes, lanes_of(zero)):
                        keep_rolled()
                        s, total = _slope(share, masks, part, 1.0, zero), zero
                        for node in range(n_nodes):
                            keep_rolled()
                            p = fma(s, presences[0, node, own], share)
                            term = _step_up(stack, slots, node * lanes + part, leaves, p)
                            total = fma(term, presences[1, node, own], total)
                        add_to(out, target + part, s, total)


@compiled
def _walk_interactions(
    pieces: PieceArrays, node_counts: Ints, rules: Floats, bits: Bits, scratch: Any, out: Floats
) -> None:
    """Add each term of `SplitTerms`, summed over the nodes, to `out[block, target]`.

    `factors`, (levels, nodes, lanes), holds the partner factor of the edge into each level. Its
    level 0 holds du * c * (G_left - G_right) for the current split. Each part is walked by itself.
    """
    splits, starts, branches, shares, z, targets = pieces
    (stack, path, presences, factors, term_starts, term_levels), width = scratch, lanes_of(bits)
    zero = zeros_in_registers(_WIDE, stack, width)
    lanes = lanes_of(zero)
    for piece in range(len(node_counts)):
        first, end, n_nodes = starts[piece], starts[piece + 1], node_counts[piece]
        _fill_presences(z, first, end, rules, n_nodes, presences)
        for row in range(0, len(bits) * width, lanes):
            block, part = divmod(row, width)
            to = block * out.shape[1] * width + part
            for node in range(n_nodes):
                store(stack, node * lanes, splat(rules[n_nodes, 1, node], zero))
            for position in range(first, end):
                at, own = np.uint64(position), np.uint64(position - first)
                split, share, depth = splits[at], shares[at], np.int64(splits[at].depth)
                masks = _enter(
                    split, branches[at], at, path, np.int64(bits[block, branches[at].bit]) >> part
                )
                if depth > 0:
                    parent = path[_SPLIT, depth - 1]
                    edge = 1.0 - shares[parent] if split.is_right else shares[parent]
                    edge_z = z[parent] * edge
                    for node in range(n_nodes):
                        if_followed, if_not = partner_factors(edge_z, rules[n_nodes, 0, node])
                        factor = select(path[_TAKEN, depth], if_followed, splat(if_not, zero))
                        store(factors, (depth * n_nodes + node) * lanes, factor)
                if split.n_subtrees:  # on the way down
                    s, slots = _slope(share, masks, 0, 1.0, zero), _slots(split, n_nodes * lanes)
                    for node in range(n_nodes):
                        p = fma(s, presences[0, node, own], share)
                        _step_down(stack, slots, node * lanes, split.n_subtrees == 2, p)
                    continue

                next_depth = splits[position + 1].depth if position + 1 < end else 0
                while depth >= next_depth:  # on the way up, from this split on
                    at = np.uint64(path[_SPLIT, np.uint64(depth)])
                    split, share, own = splits[at], shares[at], at - np.uint64(first)
                    s = _slope(share, _recall(split, path), 0, 1.0, zero)
                    slots = _slots(split, n_nodes * lanes)
                    leaves = np.int64(split.n_subtrees), split.left_value, split.right_value
                    for node in range(n_nodes):
                        p = fma(s, presences[0, node, own], share)
                        term = _step_up(stack, slots, node * lanes, leaves, p)
                        store(factors, node * lanes, term * presences[1, node, own])
                    for entry in range(term_starts[at], term_starts[at + np.uint64(1)]):
                        total = zero
                        for node in range(n_nodes):
                            term = load(factors, node * lanes, lanes)
                            for partner in range(term_levels.shape[1]):
                                level = term_levels[np.uint64(entry), partner]
                                term *= load(factors, (level * n_nodes + node) * lanes, lanes)
                            total += term
                        add_to(out, to + targets[np.uint64(entry)] * width, s, total)
                    depth -= 1


@compiled
def _walk_gradient(
    pieces: PieceArrays, probabilities: Floats, bits: Bits, stack: Floats, path: Ints, out: Floats
) -> None:
    """Add dF/dt at `probabilities`, (blocks or 1, players, lanes), to `out[block, target]`.

    F itself is added to the target `-1 - output`, which counts from the end.
    """
    splits, starts, branches, shares, z, targets = pieces
    lanes, n_players = lanes_of(bits), probabilities.shape[1]
    zero = splat(0.0, lanes)
    for piece in range(len(starts) - 1):
        first, end = starts[piece], starts[piece + 1]
        for block in range(len(bits)):
            own = block % len(probabilities) * n_players
            store(stack, 0, splat(1.0, lanes))
            for position in range(first, end):
                at = np.uint64(position)
                split, share, depth = splits[at], shares[at], np.int64(splits[at].depth)
                masks = _enter(split, branches[at], at, path, bits[block, branches[at].bit])
                if split.n_subtrees:  # on the way down
                    t = load(probabilities, (own + split.player) * lanes, lanes)
                    p = fma(_slope(share, masks, 0, 1.0, zero), presence(z[at], t)[0], share)
                    _step_down(stack, _slots(split, lanes), 0, split.n_subtrees == 2, p)
                    continue

                next_depth = splits[position + 1].depth if position + 1 < end else 0
                while depth >= next_depth:  # on the way up, from this split on
                    at = np.uint64(path[_SPLIT, np.uint64(depth)])
                    split, share = splits[at], shares[at]
                    t = load(probabilities, (own + split.player) * lanes, lanes)
                    s = _slope(share, _recall(split, path), 0, 1.0, zero)
                    u, du = presence(z[at], t)
                    leaves = np.int64(split.n_subtrees), split.left_value, split.right_value
                    slots = _slots(split, lanes)
                    term = _step_up(stack, slots, 0, leaves, fma(s, u, share))
                    add_to(out, (block * out.shape[1] + targets[at]) * lanes, s * term, du)
                    depth -= 1
            place = ((block + 1) * out.shape[1] - 1 - splits[first].output) * lanes
            store(out, place, load(out, place, lanes) + load(stack, 0, lanes))


class SoftWalk:
    """All that the walk needs for some pieces, an index and an order, apart from the rows.

    Piece i takes q = `node_counts[i]` nodes, `rules[q, 0]`, with the weights `rules[q, 1]`.
    """

    def __init__(
        self, problem: Problem, pieces: Pieces, branches: Branches, terms: SplitTerms, targets: Ints
    ) -> None:
        self._pieces, self._dtype, order = pieces, problem.dtype, problem.order
        self._partners = (terms.starts, terms.levels) if order > 1 else None
        self.node_counts, self.rules = path_rules(problem.index, pieces.most_players, order)
        self._most_nodes = len(self.rules) - 1
        if problem.is_mirrored:
            self.rules[:, 0] = 1 - self.rules[:, 0]
            self.rules[:, 1] *= (-1) ** order
        self.most_splits = int(np.diff(pieces.starts).max())
        shares = np.ascontiguousarray(pieces.splits["share"])
        z = pieces.edge_shares(shares)
        self.arrays = PieceArrays(pieces.splits, pieces.starts, branches, shares, z, targets)

    def add_values(self, bits: Bits, arrays: PieceArrays, out: Floats) -> None:
        """Add the pieces' values or interactions to `out`."""
        stack, path, factors = self._scratch(out.shape[2])
        scratch = stack, path, np.empty((2, self._most_nodes, self.most_splits), self._dtype)
        given = arrays, self.node_counts, self.rules
        if self._partners is None:
            _walk_values(*given, bits, scratch, out)
        else:
            _walk_interactions(*given, bits, (*scratch, factors, *self._partners), out)

    def add_gradient(
        self, probabilities: Floats, bits: Bits, arrays: PieceArrays, out: Floats
    ) -> None:
        _walk_gradient(arrays, probabilities, bits, *self._scratch(out.shape[2])[:2], out)

    def _scratch(self, lanes: int) -> tuple[Floats, Ints, Floats]:
        n_levels = self._pieces.n_levels
        require_memory(
            24 * n_levels * self._most_nodes * lanes,
            f"Walking a tree of depth {n_levels - 1}",
            "Use fewer players with groups=, or sq.Banzhaf(), which needs a single node",
        )
        slots = aligned_empty(3 * n_levels, self._most_nodes, lanes, dtype=self._dtype)
        path = np.full((3, n_levels), -1, np.int64)  # at the root, o is 1 for all rows
        return slots[n_levels:], path, slots[:n_levels]
