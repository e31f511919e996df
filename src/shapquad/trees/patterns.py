"""The few bits that decide a small piece's values for a row: the row's *pattern*.

A bit stands for one condition. On the path to a piece, above its first real leaf, all that matters
is whether a row follows all of a player's edges. So those edges can share one bit, which is set if
the row fails the player.
"""

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Ints
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import lanes_of, select, splat, store
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.forest import Pieces
from shapquad.trees.route import Bits
from shapquad.trees.stages import Branches

BLOCKS_AT_ONCE = 2  # which share the work of reading a literal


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


@inlined
def find_patterns(
    literals: Literals, piece: int, bits: Bits, block: int, patterns: Bits, at: int
) -> None:
    """Write those of BLOCKS_AT_ONCE blocks to `patterns[at:]`. The last block stands for more."""
    lanes, next_block = lanes_of(bits), np.uint64(block + (block + 1 < len(bits)))
    first = second = zero = splat(np.uint16(0), lanes)
    for literal in range(np.uint64(literals.starts[piece]), np.uint64(literals.starts[piece + 1])):
        condition, flip = literals.condition[literal], literals.sets_when[literal] - 1
        bit = splat(literals.pattern_bit[literal], zero)
        first |= select(bits[np.uint64(block), condition] ^ flip, bit, zero)
        second |= select(bits[next_block, condition] ^ flip, bit, zero)
    store(patterns, at, first)
    store(patterns, at + lanes, second)
