"""The few bits that decide a small piece's values for a row: the row's *pattern*.

A bit stands for one condition. On the path to a piece, above its first real leaf, all that matters
is whether a row follows all of a player's edges. So those edges can share one bit, which is set if
the row fails the player.

Patterns are found for a *batch* of rows at once. Each of their bits is first worked out as a
*plane*, which holds that bit of all the rows. Transposing the planes' bits then gives the patterns.
"""

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Ints
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import Vector, keep_rolled, lanes_of, load, lowest_set_bit, splat, store, zeros_in_registers
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.forest import Pieces
from shapquad.trees.route import Bits
from shapquad.trees.stages import Branches

PLANE_WORDS = 32  # of MOST_BITS bits each, which makes a plane one cache line
BATCH_ROWS = MOST_BITS * PLANE_WORDS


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
) -> tuple[Literals, Branches]:
    """The literals, and how each split reads a pattern. `branches` say how it reads routed bits."""
    fields: list[Ints] = [np.empty(len(branches), kind) for kind in ("u4", "i1", "u2")]
    literals, of_patterns = Literals(np.zeros_like(pieces.starts), *fields), branches.copy()
    keys = np.empty(MOST_BITS + 1, np.int64)
    _list_literals(pieces.splits, pieces.starts, merges_path, keys, literals, of_patterns)
    return literals, of_patterns


@compiled
def _list_literals(
    splits: Splits,
    starts: Ints,
    merges_path: Bools,
    keys: Ints,
    literals: Literals,
    branches: Branches,
) -> None:
    """Also turns `branches` into those of patterns. `keys` is scratch for what each bit means."""
    n_literals = 0
    for piece in range(len(merges_path)):
        n_bits, is_merged = 0, merges_path[piece]
        for position in range(starts[piece], starts[piece + 1]):
            split, branch = splits[position], branches[position]
            is_merged &= (split.n_subtrees == 1) & (split.right_value == 0)
            keys[n_bits], bit = -1 - split.player if is_merged else branch.bit, 0
            while keys[bit] != keys[n_bits]:
                bit += 1
            literals.condition[n_literals], literals.pattern_bit[n_literals] = branch.bit, 1 << bit
            literals.sets_when[n_literals] = split.is_swapped if is_merged else 1
            # Each merged edge can set its shared bit. Any other bit needs only one of its splits.
            n_literals += is_merged | (bit == n_bits)
            n_bits += bit == n_bits
            branch.bit, branch.left_if_clear = bit, split.is_swapped | is_merged
        literals.starts[piece + 1] = n_literals


def planes_of(bits: Bits) -> Bits:
    """Routed bits as (conditions, batches * PLANE_WORDS). The rows that pad a batch go right."""
    n_blocks, n_conditions = bits.shape
    n_batches = -(-n_blocks * 8 * bits.itemsize // BATCH_ROWS)
    planes = aligned_empty(n_conditions, n_batches * PLANE_WORDS, dtype=np.uint16)
    blocks = planes.view(bits.dtype)
    blocks[:, :n_blocks], blocks[:, n_blocks:] = bits.T, 0
    return planes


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
        routed = load(planes, condition * planes.shape[1] + batch * PLANE_WORDS, PLANE_WORDS)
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
