"""The few bits that decide a small piece's values for a row: the row's *pattern*.

A bit stands for one condition. On the path to a piece, above its first real leaf, all that matters
is whether a row follows all of a player's edges. So those edges are *merged* into one bit, which is
set if the row fails the player. That bit is *outer* if the rest of the piece has no split on the
player. All other bits are *inner*.

Patterns are found for a *batch* of rows at once. Each of their bits is first worked out as a
*plane*, which holds that bit of all the rows. Transposing the planes' bits then gives the patterns.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Bools, Ints, Whole
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import (
    Vector,
    count_set_bits,
    keep_rolled,
    lanes_of,
    load,
    lowest_set_bit,
    splat,
    store,
    zeros_in_registers,
)
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.forest import Pieces
from shapquad.trees.route import Bits
from shapquad.trees.stages import Branches

PLANE_WORDS = 32  # of MOST_BITS bits each, which makes a plane one cache line
BATCH_ROWS = MOST_BITS * PLANE_WORDS
# A piece's first `n_merged` splits are merged edges, and its lowest `n_inner` bits are inner.
LAYOUT = np.dtype([("n_merged", "i8"), ("n_inner", "i8"), ("n_bits", "i8")])
Layouts: TypeAlias = NDArray[Any]


class Literals(NamedTuple):
    """How routed bits make up each piece's pattern.

    Piece i has the literals `starts[i]:starts[i + 1]`. A literal sets its `pattern_bit` for the
    rows whose routed bit `condition` equals `sets_when`.
    """

    starts: Ints
    condition: Ints
    sets_when: Ints
    pattern_bit: Ints


def literals_of(
    pieces: Pieces, branches: Branches, merges_path: Bools
) -> tuple[Literals, Branches, Layouts]:
    """The literals, how each split reads a pattern, and each piece's layout.

    `branches` say how each split reads the routed bits.
    """
    fields: list[Ints] = [np.empty(len(branches), kind) for kind in ("u4", "i1", "u2")]
    literals, of_patterns = Literals(np.zeros_like(pieces.starts), *fields), branches.copy()
    keys, layouts = np.empty(MOST_BITS + 1, np.int64), np.empty(len(pieces), LAYOUT)
    _list_literals(pieces.splits, pieces.starts, merges_path, keys, literals, of_patterns, layouts)
    return literals, of_patterns, layouts


@compiled
def _list_literals(
    splits: Splits,
    starts: Ints,
    merges_path: Bools,
    keys: Ints,
    literals: Literals,
    branches: Branches,
    layouts: Layouts,
) -> None:
    """Also turns `branches` into those of patterns. `keys` is scratch for what each bit means."""
    n_literals = np.uint64(0)
    for piece in range(len(merges_path)):
        first, layout = np.uint64(starts[piece]), layouts[piece]
        body, end = first, np.uint64(starts[piece + 1])
        while merges_path[piece] & (splits[body].n_subtrees == 1) & (splits[body].right_value == 0):
            body += np.uint64(1)
        # A bit's key is its condition, or -1 - player if it is merged. The inner bits come first.
        n_bits = np.uint64(0)
        for position in range(end - body):
            split, branch = splits[body + position], branches[body + position]
            bit = _bit_of(branch.bit, keys, n_bits)
            literals.condition[n_literals], literals.pattern_bit[n_literals] = branch.bit, 1 << bit
            literals.sets_when[n_literals] = 1
            n_literals += np.uint64(bit == n_bits)  # a bit needs only one of its splits
            n_bits += np.uint64(bit == n_bits)
            branch.bit = bit
            if 0 < split.earlier <= body - first:
                n_bits += np.uint64(_bit_of(-1 - split.player, keys, n_bits) == n_bits)
        layout.n_merged, layout.n_inner = body - first, n_bits
        for position in range(first, body):
            split, branch = splits[position], branches[position]
            bit = _bit_of(-1 - split.player, keys, n_bits)
            literals.condition[n_literals], literals.pattern_bit[n_literals] = branch.bit, 1 << bit
            literals.sets_when[n_literals] = split.is_swapped
            n_literals += np.uint64(1)
            n_bits += np.uint64(bit == n_bits)
            branch.bit, branch.left_if_clear = bit, 1
        layout.n_bits, literals.starts[piece + 1] = n_bits, n_literals


@inlined
def _bit_of(key: int, keys: Ints, n_bits: Whole) -> Whole:
    """The first of `n_bits` bits that has this key, or else the next one, which is given it."""
    keys[n_bits], bit = key, np.uint64(0)
    while keys[bit] != key:
        bit += np.uint64(1)
    return bit


def estimate_layouts(splits: Splits) -> tuple[Ints, Ints]:
    """About how many players and outer bits the piece at each split of some whole trees has."""
    n_players, n_outer = counts = np.empty((2, len(splits)), np.int64)
    _estimate_layouts(splits, np.empty(len(splits), np.int64), *counts)
    return n_players, n_outer


@compiled
def _estimate_layouts(splits: Splits, above: Ints, n_players: Ints, n_outer: Ints) -> None:
    """The arrays first hold sets of players, as a bit for each player modulo 64."""
    below, unmerged = n_players, n_outer
    for position in range(len(splits)):
        split, at = splits[position], np.uint64(position - splits[position].to_parent)
        above[position] = unmerged[position] = 0
        below[position], has_parent = 1 << (split.player & 63), split.depth > 0
        above[position] = (above[at] | below[at]) * has_parent
        inherits_leaf = ((unmerged[at] != 0) | (splits[at].right_value != 0)) & (
            split.is_right == 0
        )
        unmerged[position] = (unmerged[at] | below[at]) * (inherits_leaf & has_parent)
    for position in range(len(splits) - 1, -1, -1):
        below[np.uint64(position - splits[position].to_parent)] |= below[position]
        outer = above[position] & ~(unmerged[position] | below[position])
        n_players[position] = count_set_bits(above[position] | below[position])
        n_outer[position] = count_set_bits(outer)


def planes_of(bits: Bits) -> Bits:
    """Routed bits as (batches, conditions, PLANE_WORDS). The rows that pad a batch go right."""
    n_batches = -(-8 * bits.itemsize * len(bits) // BATCH_ROWS)
    planes = aligned_empty(n_batches, bits.shape[1], PLANE_WORDS, dtype=np.uint16)
    _gather_blocks(bits, planes.view(bits.dtype))
    return planes


@compiled
def _gather_blocks(bits: Bits, planes: Bits) -> None:
    n_batches, n_conditions, per_batch = planes.shape
    for block in range(np.uint64(n_batches * per_batch)):
        batch, place = divmod(block, np.uint64(per_batch))
        for condition in range(np.uint64(n_conditions)):
            keep_rolled()
            planes[batch, condition, place] = (
                bits[block, condition] if block < len(bits) else np.uint64(0)
            )


@inlined
def place_of(row: int) -> int:
    """Where the pattern of a batch's row is: in the word of its bit, and in that bit's plane."""
    return (row & (MOST_BITS - 1)) * PLANE_WORDS + (row & (BATCH_ROWS - 1)) // MOST_BITS


@inlined
def _swap_bits(patterns: Bits, at: int, step: int, zero: Vector) -> None:
    """Swap the high `step` bits of each group in one plane with the low ones `step` planes on."""
    other, low_bits = at + step * PLANE_WORDS, 0xFFFF // ((1 << step) + 1)  # such as 0x3333
    first, second = load(patterns, at, lanes_of(zero)), load(patterns, other, lanes_of(zero))
    differences = (first >> step ^ second) & low_bits
    store(patterns, at, first ^ differences << step)
    store(patterns, other, second ^ differences)


@inlined
def find_patterns(
    literals: Literals, piece: int, planes: Bits, batch: int, patterns: Bits, at: int
) -> None:
    """Write the pattern of each row of a batch to `patterns[at + place_of(row)]`."""
    zero, used = zeros_in_registers(1, patterns, PLANE_WORDS), 0
    for plane in range(MOST_BITS):
        store(patterns, at + plane * PLANE_WORDS, splat(np.uint16(0), PLANE_WORDS))
    first, end = literals.starts[np.uint64(piece)], literals.starts[np.uint64(piece + 1)]
    for literal in range(np.uint64(first), np.uint64(end)):
        keep_rolled()
        bit, condition = literals.pattern_bit[literal], literals.condition[literal]
        routed = load(planes, (batch * planes.shape[1] + condition) * PLANE_WORDS, PLANE_WORDS)
        to, sets = at + lowest_set_bit(bit) * PLANE_WORDS, routed ^ literals.sets_when[literal] - 1
        store(patterns, to, load(patterns, to, PLANE_WORDS) | sets)
        used |= bit
    for part in range(at, at + PLANE_WORDS, lanes_of(zero)):
        keep_rolled()
        for byte in range(1 + (used > 255)):  # most patterns have only one
            keep_rolled()
            for step in (1, 2, 4):
                for pair in range(4):
                    plane = 8 * byte + pair + (pair & -step)
                    _swap_bits(patterns, part + plane * PLANE_WORDS, step, zero)
        for plane in range(8):
            _swap_bits(patterns, part + plane * PLANE_WORDS, 8, zero)
