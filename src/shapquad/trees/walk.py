"""The soft tree's gradient, summed over quadrature nodes: one pass down and up for each block.

`soft_tree` has the formulas and the meaning of their letters.
"""

from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, Whole
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import Vector, fma, lanes_of, load, select, splat, store
from shapquad.trees.routing import Bits
from shapquad.trees.soft_tree import ascend, descend, partner_factors, presence
from shapquad.trees.splits import Splits


class Partners(NamedTuple):
    """The interactions that each split adds to.

    Split i has the entries `starts[i]:starts[i + 1]`. An entry names order - 1 other players on
    the path above, each by 1 + the depth of its nearest split, and has a target of its own.
    """

    starts: Ints
    levels: Ints


@inlined
def _obeyed(split: Any, path: Ints, bits: Bits, block: int) -> tuple[int, int]:
    """The masks of o and of o * goes_left."""
    obeyed = path[0, split.earlier]
    return obeyed, obeyed & (bits[block, split.condition] ^ -np.int64(split.turned))


@inlined
def _surprise(share: float, obeyed: int, obeyed_left: int, scale: float, bits: Bits) -> Vector:
    """scale * s, where s = o * (goes_left - w) and the masks hold o and o * goes_left."""
    goes_right = select(obeyed, splat(-share * scale, lanes_of(bits)), 0.0)
    return select(obeyed_left, (1.0 - share) * scale, goes_right)


@inlined
def _above_leaves(
    split: Any, share: float, path: Ints, bits: Bits, block: int
) -> tuple[Vector, float]:
    """Above two leaves G_left - G_right is one number. Returns s times it, and G where u is 0."""
    obeyed, obeyed_left = _obeyed(split, path, bits, block)
    gap = split.left_value - split.right_value
    return _surprise(share, obeyed, obeyed_left, gap, bits), split.right_value + share * gap


@inlined
def _twig(
    twig: Any, s_high: Vector, mean_high: float, stack: Floats, presences: Floats, bits: Bits
) -> tuple[Vector, Vector, Vector]:
    """Down and up a split and its children, which are above leaves. Returns the three totals.

    `s_high` is None if the right child is itself a leaf.
    """
    here, n_nodes, own, share, s, s_low, mean_low = twig
    lanes, low, high = lanes_of(bits), own + np.uint64(1), own + np.uint64(2)
    total = total_low = total_high = splat(0.0, lanes)
    for node in range(n_nodes):
        reach = load(stack, here + node * lanes, lanes)
        chance_left = fma(s, presences[0, node, own], share)
        reach_left, reach_right = descend(reach, chance_left)
        right = splat(mean_high, lanes)
        if s_high is not None:
            right = fma(s_high, presences[0, node, high], right)
            total_high = fma(reach_right, presences[1, node, high], total_high)
        expected, gap = ascend(chance_left, fma(s_low, presences[0, node, low], mean_low), right)
        store(stack, here + node * lanes, expected)
        total = fma(reach * gap, presences[1, node, own], total)
        total_low = fma(reach_left, presences[1, node, low], total_low)
    return total, total_low, total_high


@inlined
def _add(out: Floats, block: int, target: int, surprise: Vector, total: Vector, bits: Bits) -> None:
    lanes = lanes_of(bits)
    at = (block * out.shape[1] + target) * lanes
    store(out, at, fma(surprise, total, load(out, at, lanes)))


@inlined
def _presence(
    presences: Floats, node: int, offset: Whole, z: float, probabilities: Any, at: int, bits: Bits
) -> tuple[Vector, Vector]:
    """u and du: worked out beforehand for a quadrature node, or here for the rows' own t."""
    lanes = lanes_of(bits)
    if probabilities is not None:
        return presence(z, load(probabilities, at, lanes))
    u, du = presences[0, np.uint64(node), offset], presences[1, np.uint64(node), offset]
    return splat(u, lanes), splat(du, lanes)


@inlined
def _credit(
    position: int,
    surprise: Vector,
    total: Vector,
    targets: Ints,
    partners: Any,
    factors: Floats,
    n_nodes: int,
    out: Floats,
    block: int,
    bits: Bits,
) -> None:
    """Add a split's terms, without their factor s in `factors[0]` and summed in `total`."""
    lanes = lanes_of(bits)
    if partners is None:
        _add(out, block, targets[np.uint64(position)], surprise, total, bits)
    else:
        for entry in range(partners.starts[position], partners.starts[position + 1]):
            joint = splat(0.0, lanes)
            for node in range(n_nodes):
                term = load(factors, node * lanes, lanes)
                for partner in range(partners.levels.shape[1]):
                    level = partners.levels[np.uint64(entry), partner]
                    term *= load(factors, (level * n_nodes + node) * lanes, lanes)
                joint += term
            _add(out, block, targets[np.uint64(entry)], surprise, joint, bits)


@compiled
def walk(
    splits: Splits,
    piece_starts: Ints,
    shares: Floats,
    z: Floats,
    targets: Ints,
    partners: Partners | None,
    node_counts: Ints,
    rules: Floats,
    probabilities: Floats | None,
    bits: Bits,
    stack: Floats,
    factors: Floats,
    path: Ints,
    presences: Floats,
    out: Floats,
) -> None:
    """Add each split's term to `out[block, target]`.

    Args:
        piece_starts: Where each tree to walk starts in `splits`, and where the last one ends.
        targets: One for each split or, with `partners`, for each entry.
        node_counts: How many nodes each tree takes. A count q uses the nodes `rules[q, 0]` and
            the weights `rules[q, 1]`.
        probabilities: (blocks, players, lanes), which take the place of a single node. F is then
            added to the last targets of `out`, one for each output, counted from the end.
        stack: (2 * levels, nodes, lanes) scratch. A split has the slot 2 * depth + is_right, which
            holds its c on the way down and its G on the way up.
        factors: (levels, nodes, lanes) scratch for the partner factors, and at 0 for the term.
        path: (3, levels) scratch: o for the edge taken into each level, o for the right edge into
            it, and the split at that level.
        presences: (2, nodes, splits of the largest tree) scratch for u and du.
    """
    lanes = lanes_of(bits)
    n_players = 0 if probabilities is None else probabilities.shape[1]
    for piece in range(len(node_counts)):
        first, end, n_nodes = piece_starts[piece], piece_starts[piece + 1], node_counts[piece]
        slot_size = n_nodes * lanes
        for node in range(n_nodes):
            t = rules[n_nodes, 0, node]
            for offset in range(np.uint64(end - first)):
                u, du = presence(z[np.uint64(first) + offset], t)
                presences[0, node, offset], presences[1, node, offset] = u, du

        for block in range(len(bits)):
            for node in range(n_nodes):
                store(stack, node * lanes, splat(rules[n_nodes, 1, node], lanes))
            path[0, 0] = -1
            position = first
            while position < end:
                split = splits[np.uint64(position)]
                depth, share = np.int64(split.depth), shares[np.uint64(position)]
                path[0, depth] = path[split.is_right, depth]
                obeyed, obeyed_left = _obeyed(split, path, bits, block)
                here = (2 * depth + split.is_right) * slot_size
                local, own_z = np.uint64(position - first), z[np.uint64(position)]
                own_t = (block * n_players + split.player) * lanes
                if partners is not None and depth > 0:
                    parent = path[2, depth - 1]
                    edge = 1.0 - shares[parent] if split.is_right else shares[parent]
                    for node in range(n_nodes):
                        if_obeyed, if_not = partner_factors(
                            z[parent] * edge, rules[n_nodes, 0, node]
                        )
                        factor = select(path[0, depth], if_obeyed, splat(if_not, lanes))
                        store(factors, depth * slot_size + node * lanes, factor)

                # The last two levels take one step, which keeps their c and G in registers.
                low, high = np.uint64(position + 1), np.uint64(position + split.n_subtrees)
                is_twig = partners is None and probabilities is None and split.n_subtrees > 0
                is_twig = is_twig and (splits[low].n_subtrees | splits[high].n_subtrees) == 0
                if split.n_subtrees and not is_twig:  # on the way down
                    path[0, depth + 1], path[1, depth + 1] = obeyed_left, obeyed ^ obeyed_left
                    path[2, depth] = position
                    s = _surprise(share, obeyed, obeyed_left, 1.0, bits)
                    left, has_right = (2 * depth + 2) * slot_size, split.n_subtrees == 2
                    for node in range(n_nodes):
                        u, _ = _presence(presences, node, local, own_z, probabilities, own_t, bits)
                        reach = load(stack, here + node * lanes, lanes)
                        reach_left, reach_right = descend(reach, fma(s, u, share))
                        store(stack, left + node * lanes, reach_left)
                        if has_right:
                            store(stack, left + slot_size + node * lanes, reach_right)
                    position += 1
                    continue

                total = splat(0.0, lanes)
                if is_twig:
                    s = _surprise(share, obeyed, obeyed_left, 1.0, bits)
                    path[0, depth + 1] = obeyed_left
                    s_low, mean_low = _above_leaves(splits[low], shares[low], path, bits, block)
                    twig = here, n_nodes, local, share, s, s_low, mean_low
                    if high == low:
                        total, total_low, _ = _twig(
                            twig, None, split.right_value, stack, presences, bits
                        )
                    else:
                        path[0, depth + 1] = obeyed ^ obeyed_left
                        s_high, mean = _above_leaves(splits[high], shares[high], path, bits, block)
                        total, total_low, total_high = _twig(
                            twig, s_high, mean, stack, presences, bits
                        )
                        _add(out, block, targets[high], s_high, total_high, bits)
                    _add(out, block, targets[low], s_low, total_low, bits)
                else:
                    s, mean = _above_leaves(split, share, path, bits, block)
                    for node in range(n_nodes):
                        u, du = _presence(presences, node, local, own_z, probabilities, own_t, bits)
                        reach = load(stack, here + node * lanes, lanes)
                        store(stack, here + node * lanes, fma(s, u, mean))
                        total = fma(reach, du, total)
                        if partners is not None:
                            store(factors, node * lanes, reach * du)
                _credit(position, s, total, targets, partners, factors, n_nodes, out, block, bits)
                position += 1 + split.n_subtrees

                next_depth = splits[np.uint64(position)].depth if position < end else 0
                while depth > next_depth:  # on the way up
                    depth -= 1
                    above = path[2, np.uint64(depth)]
                    split, share = splits[np.uint64(above)], shares[np.uint64(above)]
                    obeyed = path[0, split.earlier]
                    obeyed_left = obeyed ^ path[1, np.uint64(depth + 1)]
                    here = (2 * depth + split.is_right) * slot_size
                    local, own_z = np.uint64(above - first), z[np.uint64(above)]
                    own_t = (block * n_players + split.player) * lanes
                    s = _surprise(share, obeyed, obeyed_left, 1.0, bits)
                    left, has_right = (2 * depth + 2) * slot_size, split.n_subtrees == 2
                    right_value, total = split.right_value, splat(0.0, lanes)
                    for node in range(n_nodes):
                        u, du = _presence(presences, node, local, own_z, probabilities, own_t, bits)
                        right = splat(right_value, lanes)
                        if has_right:
                            right = load(stack, left + slot_size + node * lanes, lanes)
                        below = load(stack, left + node * lanes, lanes)
                        expected, gaps = ascend(fma(s, u, share), below, right)
                        term = load(stack, here + node * lanes, lanes) * gaps
                        store(stack, here + node * lanes, expected)
                        total = fma(term, du, total)
                        if partners is not None:
                            store(factors, node * lanes, term * du)
                    _credit(above, s, total, targets, partners, factors, n_nodes, out, block, bits)

            if probabilities is not None:
                at = ((block + 1) * out.shape[1] - 1 - splits[first].output) * lanes
                store(out, at, load(out, at, lanes) + load(stack, 0, lanes))
