"""Tables: a small piece of a tree is solved once for each pattern of bits, and then looked up."""

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import lanes_of, load, prefetch, select, splat, store, transpose
from shapquad.trees.routing import Bits

WIDTH = 8  # values in a table's row: one cache line


class Literals(NamedTuple):
    """How routed bits make up each piece's pattern.

    Piece i has the literals `starts[i]:starts[i + 1]`. A literal sets its `pattern_bit` for the
    rows whose routed bit `condition` equals `sets_when`.
    """

    starts: Ints
    condition: Ints
    sets_when: Ints
    pattern_bit: Ints


@inlined
def _find_patterns(literals: Literals, piece: int, bits: Bits, block: int, patterns: Bits) -> None:
    lanes = lanes_of(bits)
    pattern = splat(np.uint16(0), lanes)
    for literal in range(np.uint64(literals.starts[piece]), np.uint64(literals.starts[piece + 1])):
        routed = bits[block, np.uint64(literals.condition[literal])]
        is_set = routed ^ (literals.sets_when[literal] - 1)
        pattern = select(is_set, pattern | literals.pattern_bit[literal], pattern)
    store(patterns, block * lanes, pattern)


@compiled
def look_up(
    literals: Literals,
    table_starts: Ints,
    targets: Ints,
    tables: Floats,
    bits: Bits,
    patterns: Bits,
    out: Floats,
) -> None:
    """Add `tables[table, pattern]` to `out[block, targets[table]]` for each row.

    Piece i has the tables `table_starts[i]:table_starts[i + 1]`. A table that is not full ends in
    targets of -1. `patterns` is uint16 scratch for every row.
    """
    lanes = lanes_of(bits)
    n_blocks, table_size = len(bits), tables.shape[1] * WIDTH
    for piece in range(len(table_starts) - 1):
        for block in range(n_blocks):
            _find_patterns(literals, piece, bits, block, patterns)
        for table in range(table_starts[piece], table_starts[piece + 1]):
            at = table * table_size
            for block in range(n_blocks):
                # Rows read a table in random order, which the processor cannot foresee.
                for line in range(4):
                    prefetch(tables, at + table_size + (4 * block + line) * WIDTH)
                for lane in range(0, lanes, WIDTH):
                    row = np.uint64(block * lanes + lane)
                    values = transpose(
                        (
                            load(tables, at + WIDTH * patterns[row], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(1)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(2)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(3)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(4)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(5)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(6)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(7)], WIDTH),
                        )
                    )
                    for column in range(WIDTH):
                        target = targets[np.uint64(table), column]
                        if target >= 0:
                            to = (block * out.shape[1] + target) * lanes + lane
                            store(out, to, load(out, to, WIDTH) + values[column])


@compiled
def count_patterns(
    literals: Literals, bits: Bits, weights: Floats, patterns: Bits, histograms: Floats
) -> None:
    """Add each row's weight to `histograms[piece, pattern]`."""
    for piece in range(len(histograms)):
        for block in range(len(bits)):
            _find_patterns(literals, piece, bits, block, patterns)
        for row in range(len(weights)):
            histograms[piece, patterns[row]] += weights[row]
