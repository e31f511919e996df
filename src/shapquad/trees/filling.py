"""Fills a path-dependent table, with its columns as the lanes, in a few steps for each line.

Take a leaf of value v. For each player on its path, let z be the product of the shares of that
player's edges, and o be 1 if the row follows them all. The leaf gives a column's subset

    v * (the product over those players of a z + b o)

where (a, b) is (-1, 1) for a member of the subset and (1 - t, t) for any other player, at each
quadrature node t. It gives nothing if a member is not on its path.

A line is the sum of these over the leaves and nodes. The players of the outer bits have the same
factors in all leaves, so the line is the sum over the nodes of OUTER[outer bits] * INNER[inner
bits], where both are far smaller than the table. INNER is built from the leaves up: a split's
*subtable* has an entry for each setting of only the bits that its subtree reads.
"""

from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Floats, FloatType, Ints, Whole
from shapquad.budgets import CACHE_BYTES
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import (
    Vector,
    add_to,
    fma,
    keep_rolled,
    load,
    select,
    splat,
    store,
    store_rounded,
)
from shapquad.trees.bundles import WIDTH
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.patterns import Layouts
from shapquad.trees.stages import Branches

# A later split on a player divides by its factor so far, which this keeps from being 0. A path has
# at most MOST_BITS / 2 players with two conditions, so leaves up to LARGEST_LEAF cannot overflow.
_TINY, LARGEST_LEAF = 1e-30, 1e60
# A split has a left and a right factor for rows with o = 0, for those that go right, and for those
# that go left.
_N_FACTORS = 6
# A subtable takes only as many nodes at once as keep it within this many vectors, or else one. With
# all their nodes, those of an oblivious tree of depth 16 would take 600 MB.
_VECTORS_PER_SUBTABLE = 2 * CACHE_BYTES // (8 * WIDTH)


class Recipe(NamedTuple):
    """What the tables of some pieces are filled from.

    Attributes:
        branches: How each split reads a pattern.
        z: The pieces' `edge_shares`.
        node_counts, rules: The pieces' `path_rules`.
        subsets: (order, tables, WIDTH), the players of each column; -1 for none.
    """

    splits: Splits
    starts: Ints
    branches: Branches
    z: Floats
    layouts: Layouts
    node_counts: Ints
    rules: Floats
    subsets: Ints


class Scratch(NamedTuple):
    """One thread's working arrays. An *entry* is (nodes at once, WIDTH), and sits at its pattern.

    Attributes:
        stack: The subtables that wait for their parents, each in a slot of 2^n_inner entries.
        outer: OUTER, with the nodes' weights.
        rounded: INNER and OUTER in the lines' float type. In float64 they are those two arrays.
        factors: The current split's _N_FACTORS entries, or a merged player's two.
        reads: The bits that the subtable in each slot reads.
        path: The split at each depth.
        requires: For each split, the bits that must be clear for o to be 1 and, MOST_BITS higher,
            those that must be set.
        n_members: (splits, WIDTH), how many of each column's players are on a split's path.
    """

    stack: Floats
    outer: Floats
    rounded: tuple[Floats, Floats]
    factors: Floats
    reads: Ints
    path: Ints
    requires: Ints
    n_members: Floats

    @classmethod
    def of(cls, recipe: Recipe, n_levels: int, dtype: FloatType) -> "Scratch":
        n_inner, n_splits = recipe.layouts["n_inner"], np.diff(recipe.starts)
        n_nodes = np.clip(_VECTORS_PER_SUBTABLE >> n_inner, 1, recipe.node_counts)
        n_slots = np.minimum(n_levels, n_splits - recipe.layouts["n_merged"]) + 2
        stack = aligned_empty((n_slots * n_nodes << n_inner).max() * WIDTH)
        outer = aligned_empty((n_nodes << recipe.layouts["n_bits"] - n_inner).max() * WIDTH)
        rounded = stack, outer
        if dtype == np.float32:
            inner = aligned_empty((n_nodes << n_inner).max() * WIDTH, dtype=dtype)
            rounded = inner, aligned_empty(len(outer), dtype=dtype)
        return cls(
            stack,
            outer,
            rounded,
            aligned_empty(len(recipe.rules) * _N_FACTORS * WIDTH),
            np.empty(n_levels + 2, np.int64),
            np.empty(n_levels, np.int64),
            np.empty(n_splits.max(), np.int64),
            aligned_empty(n_splits.max() * WIDTH),
        )

    @classmethod
    def empty(cls, dtype: FloatType) -> "Scratch":
        """For tables that are filled already. Its types spare compiling the look-up again."""
        floats, ints, rounded = np.empty(0), np.empty(0, np.int64), aligned_empty(0, dtype=dtype)
        return cls(floats, floats, (rounded, rounded), floats, ints, ints, ints, floats)


@inlined
def _is_member(subsets: Ints, table: int, player: int) -> Vector:
    """1.0 for the table's columns whose subset holds the player, else 0.0."""
    is_member = splat(0.0, WIDTH)
    for place in range(len(subsets)):
        keep_rolled()
        players = load(subsets, (place * subsets.shape[1] + table) * WIDTH, WIDTH)
        is_member = select(players == player, 1.0, is_member)
    return is_member


@inlined
def _factors(is_member: Vector, t: float, z: float) -> tuple[Vector, Vector]:
    """A player's a z + b o, for o = 1 and for o = 0."""
    is_other = 1.0 - is_member
    a, b = is_other * (1.0 - t) - is_member, fma(is_other, t, is_member)
    return fma(a, z, b) + _TINY, a * z


@inlined
def _note_paths(recipe: Recipe, first: int, end: int, table: int, scratch: Scratch) -> None:
    """Fill in `requires` and `n_members` for a piece, from its root down."""
    splits, branches = recipe.splits, recipe.branches
    path, requires = scratch.path, scratch.requires
    for own in range(end - first):
        split = splits[np.uint64(first + own)]
        path[split.depth], required, n_members = own, 0, splat(0.0, WIDTH)
        if split.depth:
            n_members = load(scratch.n_members, path[np.uint64(split.depth - 1)] * WIDTH, WIDTH)
        if split.earlier:
            earlier, child = path[np.uint64(split.earlier - 1)], path[split.earlier]
            branch = branches[np.uint64(first + earlier)]
            is_set = 1 ^ np.int64(branch.left_if_clear) ^ splits[np.uint64(first + child)].is_right
            required = requires[np.uint64(earlier)] | 1 << branch.bit + MOST_BITS * is_set
        else:
            n_members += _is_member(recipe.subsets, table, split.player)
        requires[own] = required
        store(scratch.n_members, own * WIDTH, n_members)


@inlined
def _join(split: Any, branch: Any, required: int, top: Any, sizes: Any, scratch: Scratch) -> Any:
    """Replace a split's children on the stack, which has `top` slots, with its own subtable.

    Its leaves wait in the next two slots. The patterns descend, so it can overwrite a child.
    `sizes` are those of an entry and of a slot. Returns the new `top`.
    """
    (entry, slot), n_subtrees = sizes, np.int64(split.n_subtrees)
    stack, factors, reads = scratch.stack, scratch.factors, scratch.reads
    left, right = top - (n_subtrees > 0), top - 2 if n_subtrees == 2 else top + 1
    reads[np.uint64(top)] = reads[np.uint64(top + 1)] = 0
    left_reads, right_reads, own = reads[np.uint64(left)], reads[np.uint64(right)], top - n_subtrees
    bits_of_o = (required | required >> MOST_BITS) & (1 << MOST_BITS) - 1
    pattern = own_reads = left_reads | right_reads | bits_of_o | 1 << np.int64(branch.bit)
    while True:
        o = (pattern | ~pattern << MOST_BITS) & required == 0
        goes_left = (pattern >> np.int64(branch.bit) ^ branch.left_if_clear) & 1
        case = 2 * o * (1 + goes_left) * entry
        from_left = left * slot + (pattern & left_reads) * entry
        from_right = right * slot + (pattern & right_reads) * entry
        for at in range(0, entry, WIDTH):
            keep_rolled()
            of_left = load(factors, case + at, WIDTH) * load(stack, from_left + at, WIDTH)
            of_right = load(factors, case + entry + at, WIDTH), load(stack, from_right + at, WIDTH)
            store(stack, own * slot + pattern * entry + at, fma(of_right[0], of_right[1], of_left))
        if pattern == 0:
            break
        pattern = (pattern - 1) & own_reads
    reads[np.uint64(own)] = own_reads
    return own + 1


@inlined
def _scale(subtable: Floats, reads: Whole, bit: Whole, entry: Whole, factors: Floats) -> None:
    """Multiply by a merged player's two `_factors`. The subtable then reads its bit too."""
    pattern = others = reads & ~bit
    while True:
        followed, failed = pattern * entry, (pattern | bit) * entry
        source = (pattern | bit & reads) * entry
        for at in range(0, entry, WIDTH):
            keep_rolled()
            old = load(subtable, followed + at, WIDTH), load(subtable, source + at, WIDTH)
            store(subtable, followed + at, old[0] * load(factors, at, WIDTH))
            store(subtable, failed + at, old[1] * load(factors, entry + at, WIDTH))
        if pattern == 0:
            break
        pattern = (pattern - 1) & others


@inlined
def _write(lines: Floats, line: int, values: Vector, adds: bool) -> None:
    if adds:
        add_to(lines, line * WIDTH, values, 1.0)
    else:
        store_rounded(lines, line * WIDTH, values)


@inlined
def _round(numbers: Floats, count: Whole, rounded: Floats) -> None:
    for at in range(0, count, WIDTH):
        keep_rolled()
        store_rounded(rounded, at, load(numbers, at, WIDTH))


@inlined
def _multiply(
    scratch: Scratch, layout: Any, entry: Whole, lines: Floats, first_line: int, adds: bool
) -> None:
    """Write or add the lines from OUTER and INNER, two by two, which halves the loads."""
    (inner, outer), n_inner = scratch.rounded, 1 << layout.n_inner
    n_outer = 1 << layout.n_bits - layout.n_inner
    if np.finfo(lines.dtype).bits == 32:
        _round(scratch.stack, n_inner * entry, inner)
        _round(scratch.outer, n_outer * entry, outer)
    for high in range(0, n_outer, 2):
        next_high = high + (n_outer > 1)
        for low in range(0, n_inner, 2):
            keep_rolled()
            line = beside = below = across = splat(lines.dtype.type(0), WIDTH)
            for at in range(0, entry, WIDTH):
                keep_rolled()
                even = load(inner, low * entry + at, WIDTH)
                odd = load(inner, (low + 1) * entry + at, WIDTH)
                factor = load(outer, high * entry + at, WIDTH)
                line, beside = fma(factor, even, line), fma(factor, odd, beside)
                factor = load(outer, next_high * entry + at, WIDTH)
                below, across = fma(factor, even, below), fma(factor, odd, across)
            to = first_line + high * n_inner + low
            _write(lines, to, line, adds)
            _write(lines, to + 1, beside, adds)
            if n_outer > 1:
                _write(lines, to + n_inner, below, adds)
                _write(lines, to + n_inner + 1, across, adds)


@inlined
def _fill_factors(recipe: Recipe, scratch: Scratch, piece: Any, table: int, nodes: Any) -> None:
    """Leave INNER at the bottom of the stack, and OUTER, for some nodes of a piece's rule."""
    (first, end, layout), (rule, first_node, n_nodes) = piece, nodes
    rules, factors, entry = recipe.rules, scratch.factors, np.int64(n_nodes) * WIDTH
    slot, top = entry << layout.n_inner, np.int64(0)
    for own in range(end - first - 1, layout.n_merged - 1, -1):
        position = np.uint64(first + own)
        split, z = recipe.splits[position], recipe.z[position]
        is_member, share = _is_member(recipe.subsets, table, split.player), split.share
        has_all = load(scratch.n_members, own * WIDTH, WIDTH) == len(recipe.subsets)
        gets_leaves = select(has_all, splat(1.0, WIDTH), 0.0)
        for node in range(n_nodes):
            keep_rolled()
            t, to = rules[rule, 0, first_node + node], np.int64(node) * WIDTH
            left, right = _factors(is_member, t, z * share), _factors(is_member, t, z * (1 - share))
            undo = 1.0 / _factors(is_member, t, z)[0] if split.earlier else splat(1.0, WIDTH)
            store(factors, to, splat(share, WIDTH))
            store(factors, to + entry, splat(1.0 - share, WIDTH))
            store(factors, to + 2 * entry, left[1] * undo)
            store(factors, to + 3 * entry, right[0] * undo)
            store(factors, to + 4 * entry, left[0] * undo)
            store(factors, to + 5 * entry, right[1] * undo)
            store(scratch.stack, top * slot + to, gets_leaves * split.left_value)
            store(scratch.stack, (top + 1) * slot + to, gets_leaves * split.right_value)
        required = scratch.requires[np.uint64(own)]
        top = _join(split, recipe.branches[position], required, top, (entry, slot), scratch)

    for node in range(n_nodes):
        keep_rolled()
        weight = rules[rule, 1, first_node + node]
        store(scratch.outer, np.int64(node) * WIDTH, splat(weight, WIDTH))
    done = np.int64(0)  # the bits of merged players, each taken at its last edge for its whole z
    for own in range(layout.n_merged - 1, -1, -1):
        position = np.uint64(first + own)
        split, bit = recipe.splits[position], 1 << np.int64(recipe.branches[position].bit)
        if done & bit:
            continue
        is_member = _is_member(recipe.subsets, table, split.player)
        for node in range(n_nodes):
            keep_rolled()
            t = rules[rule, 0, first_node + node]
            both = _factors(is_member, t, recipe.z[position] * split.share)
            store(factors, np.int64(node) * WIDTH, both[0])
            store(factors, np.int64(node) * WIDTH + entry, both[1])
        is_outer = bit >> layout.n_inner != 0
        subtable, shift = (scratch.outer, layout.n_inner) if is_outer else (scratch.stack, 0)
        reads = done if is_outer else scratch.reads[0]
        _scale(subtable, reads >> shift, bit >> shift, entry, factors)
        done |= bit
        scratch.reads[0] |= 0 if is_outer else bit


@inlined
def fill_table(
    recipe: Recipe, scratch: Scratch, piece: int, table: int, lines: Floats, first_line: int
) -> None:
    """Write one of a piece's tables to `lines[first_line:]`."""
    at = np.uint64(piece)
    first, end, layout = recipe.starts[at], recipe.starts[at + np.uint64(1)], recipe.layouts[at]
    _note_paths(recipe, first, end, table, scratch)
    n_nodes, at_once = recipe.node_counts[at], _VECTORS_PER_SUBTABLE >> layout.n_inner
    first_node: Any = np.int64(0)  # with a plain 0, the helpers would compile twice
    while first_node < n_nodes:
        end_node = first_node + at_once + (at_once == 0)
        end_node = end_node if end_node < n_nodes else n_nodes
        nodes = np.uint64(n_nodes), np.uint64(first_node), np.uint64(end_node - first_node)
        _fill_factors(recipe, scratch, (first, end, layout), table, nodes)
        entry = (end_node - first_node) * WIDTH
        _multiply(scratch, layout, entry, lines, first_line, first_node > 0)
        first_node = end_node
