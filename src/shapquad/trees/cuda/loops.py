"""GPU loops over trees. `trees.soft_tree` has the formulas and the meaning of their letters.

Each adds to `sums[part, target, row]`, for the rows in `columns[column, row]`.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from shapquad.arrays import FloatType
from shapquad.cuda.launching import DeviceArray
from shapquad.cuda.porting import device_function, fma, for_device
from shapquad.trees import route, soft_tree
from shapquad.trees.bundles import WIDTH

# The CPU's formulas, compiled from the same source for one number a thread.
is_at_most, with_missing = for_device(route.is_at_most), for_device(route.with_missing)
locate_code, is_listed = for_device(route.locate_code), for_device(route.is_listed)
descend, ascend = for_device(soft_tree.descend), for_device(soft_tree.ascend)

# The rows of a rule: the nodes' weights, and the partner factor for o = 0.
_WEIGHT, _IF_FAILED = range(2)
# What is worked out beforehand for each split and node. The partner factor for o = 1 is at
# _IF_FOLLOWED on its left edge, and one further on its right edge.
_U, _DU, _IF_FOLLOWED = range(3)
# The columns of `numbers`: a split's fields in the walk's own float type.
_SHARE, _LEFT_VALUE, _RIGHT_VALUE = range(3)


@device_function
def _goes_left(condition: Any, words: DeviceArray, columns: DeviceArray, row: int) -> int:
    x = columns[condition.column, row]
    if condition.first_word < 0:
        return with_missing(condition, x, is_at_most(condition, x))
    word, bit = locate_code(x)
    return with_missing(condition, x, is_listed(condition, words, word, bit))


def walk_stack_bytes(width: int, n_levels: int, dtype: FloatType) -> int:
    """The local memory of one thread of `walk_loop`: the sum of its local arrays."""
    return np.dtype(dtype).itemsize * (2 * width + n_levels * (2 * width + 1)) + n_levels * (4 + 4)


@cache
def walk_loop(width: int, n_levels: int, has_partners: bool, dtype: FloatType) -> Any:
    """The walk that takes `width` nodes at once, on paths of fewer than `n_levels` splits.

    With both fixed, the loops over nodes unroll: the current c or G stays in registers, and the
    stack lies in local memory, of which only the levels in use are touched. It computes in
    `dtype`, and only compares with thresholds and adds up the splits' terms in float64.
    """

    def walk(
        columns: DeviceArray,
        sums: DeviceArray,
        conditions: DeviceArray,
        words: DeviceArray,
        splits: DeviceArray,
        numbers: DeviceArray,
        piece_starts: DeviceArray,
        rule: DeviceArray,
        constants: DeviceArray,
        term_starts: DeviceArray,
        partner_levels: DeviceArray,
        targets: DeviceArray,
    ) -> None:
        row, part = cuda.grid(2)
        if row >= columns.shape[1]:
            return
        carried = cuda.local.array(width, dtype)  # c on the way down, G on the way up
        terms = cuda.local.array(width, dtype)
        reach = cuda.local.array((n_levels, width), dtype)
        waiting = cuda.local.array((n_levels, width), dtype)  # c_right, and then G_left
        slopes = cuda.local.array(n_levels, dtype)
        followed = cuda.local.array(n_levels, np.int32)  # o for the edge taken into each level
        path = cuda.local.array(n_levels, np.int32)
        followed[0] = 1
        n_groups = rule.shape[1] // width
        for item in range(part, (len(piece_starts) - 1) * n_groups, len(sums)):
            piece, node = item // n_groups, item % n_groups * width
            for i in range(width):
                carried[i] = rule[_WEIGHT, node + i]
            for position in range(piece_starts[piece], piece_starts[piece + 1]):
                split = splits[position]
                depth, o = np.int64(split.depth), followed[split.earlier]
                bit = _goes_left(conditions[split.condition], words, columns, row)
                o_left = o & (bit ^ split.is_swapped)
                share = numbers[position, _SHARE]
                s = dtype(o_left) - share * dtype(o)
                path[depth], slopes[depth], followed[depth + 1] = position, s, o_left
                for i in range(width):
                    reach[depth, i] = carried[i]
                if split.n_subtrees > 0:  # on the way down
                    for i in range(width):
                        chance_left = fma(s, constants[position, _U, node + i], share)
                        carried[i], waiting[depth, i] = descend(carried[i], chance_left)
                    continue

                for i in range(width):
                    carried[i] = numbers[position, _LEFT_VALUE]
                from_right = False
                while depth >= 0:  # on the way up, until a right subtree is due
                    above = path[depth]
                    split, s, share = splits[above], slopes[depth], numbers[above, _SHARE]
                    if split.n_subtrees == 2 and not from_right:
                        followed[depth + 1] = followed[split.earlier] - followed[depth + 1]
                        for i in range(width):
                            carried[i], waiting[depth, i] = waiting[depth, i], carried[i]
                        break
                    total = dtype(0)
                    for i in range(width):
                        left, right = carried[i], numbers[above, _RIGHT_VALUE]
                        if from_right:
                            left, right = waiting[depth, i], carried[i]
                        chance_left = fma(s, constants[above, _U, node + i], share)
                        carried[i], gap = ascend(chance_left, left, right)
                        terms[i] = reach[depth, i] * gap * constants[above, _DU, node + i]
                        total += terms[i]
                    if has_partners:
                        for entry in range(term_starts[above], term_starts[above + 1]):
                            joint = dtype(0)
                            for i in range(width):
                                term = terms[i]
                                for partner in range(partner_levels.shape[1]):
                                    level = partner_levels[entry, partner]
                                    edge = _IF_FOLLOWED + splits[path[level]].is_right
                                    if_followed = constants[path[level - 1], edge, node + i]
                                    if_not = rule[_IF_FAILED, node + i]
                                    term *= if_followed if followed[level] else if_not
                                joint += term
                            sums[part, targets[entry], row] += s * joint
                    else:
                        sums[part, targets[above], row] += s * total
                    from_right = split.is_right != 0
                    depth -= 1

    return cuda.jit(walk)


@cuda.jit
def look_up(
    columns: DeviceArray,
    sums: DeviceArray,
    conditions: DeviceArray,
    words: DeviceArray,
    literals: Any,
    tables: Any,
) -> None:
    """Add each bundle's lines for the row's patterns, as `trees.lookup` does."""
    row, part = cuda.grid(2)
    if row >= columns.shape[1]:
        return
    line = cuda.local.array(WIDTH, np.float64)
    for bundle in range(part, len(tables.targets), len(sums)):
        for column in range(WIDTH):
            line[column] = 0.0
        for table in range(tables.starts[bundle], tables.starts[bundle + 1]):
            piece, pattern = tables.pieces[table], 0
            for literal in range(literals.starts[piece], literals.starts[piece + 1]):
                bit = _goes_left(conditions[literals.condition[literal]], words, columns, row)
                if bit == literals.sets_when[literal]:
                    pattern |= literals.pattern_bit[literal]
            for column in range(WIDTH):
                line[column] += tables.lines[tables.first_lines[table] + pattern, column]
        for column in range(WIDTH):
            sums[part, tables.targets[bundle, column], row] += line[column]


@cuda.jit
def add_leaves(
    columns: DeviceArray,
    sums: DeviceArray,
    conditions: DeviceArray,
    words: DeviceArray,
    splits: DeviceArray,
    roots: DeviceArray,
) -> None:
    """Add the leaf that the row reaches in each tree to that tree's output."""
    row, part = cuda.grid(2)
    if row >= columns.shape[1]:
        return
    for tree in range(part, len(roots), len(sums)):
        position = roots[tree]
        while True:
            split = splits[position]
            side = (
                1 ^ _goes_left(conditions[split.condition], words, columns, row) ^ split.is_swapped
            )
            if side >= split.n_subtrees:
                sums[part, split.output, row] += split.right_value if side else split.left_value
                break
            position += 1 + side * splits[position + 1]["size"]
