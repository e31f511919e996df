"""Tables for the interventional game, in time that does not grow with the explained rows.

Take a leaf with value v and d players. A row *fails* a player if it disobeys one of that player's
edges. The leaf is reached under the coalition S if the explained row fails no player in S and the
background row fails none outside it. So with N(S), the share of the background that fails only
players in S, the subset T of k players gets

    sum over S that the row does not fail of  v N(S) (-1)^|T - S| M[|S - T|, d - k - |S - T|]

where M[a, b] is the mean of t^a (1 - t)^b under the index. Both N and this are sums over subsets,
which take d 2^d steps for all sets at once.
"""

import numpy as np

from shapquad.arrays import Floats, Ints, Whole
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import count_set_bits, load, store
from shapquad.trees.lookup import WIDTH
from shapquad.trees.splits import MOST_BITS, Splits

# Rows of the scratch array `path`. A player's rank is its turn to appear on the path.
_SPLIT_AT_LEVEL, _RANK_AT_LEVEL, _PLAYER_OF_RANK, _FAILED_IF_CLEAR, _FAILED_IF_SET = range(5)
PATH_ROWS = 5


@compiled
def fill_tables(
    splits: Splits,
    piece_starts: Ints,
    table_starts: Ints,
    subsets: Ints,
    histograms: Floats,
    moments: Floats,
    path: Ints,
    failed: Ints,
    shares: Floats,
    sums: Floats,
    tables: Floats,
) -> None:
    """Add each leaf's values to its piece's `tables[table, pattern, column]`.

    Args:
        splits: Their conditions are the bits of their piece's pattern.
        subsets: (tables, WIDTH, order), the players of each column; -1 for none.
        histograms: (pieces, patterns), the background's weight on each pattern.
        moments: M[a, b] at [a + 1, b + 1].
        path: (PATH_ROWS, levels + MOST_BITS) scratch.
        failed, shares, sums: Scratch, (patterns,), (patterns,) and (patterns, WIDTH).
    """
    n_patterns, order = tables.shape[1], subsets.shape[2]
    n_bits = count_set_bits(n_patterns - 1)
    for piece in range(len(histograms)):
        for leaf in range(2 * piece_starts[piece], 2 * piece_starts[piece + 1]):
            split, leaf_is_right = splits[leaf >> 1], leaf & 1
            depth, n_players = np.int64(split.depth), split.n_players
            rank = path[_RANK_AT_LEVEL, split.earlier - 1] if split.earlier else n_players - 1
            path[_SPLIT_AT_LEVEL, depth], path[_RANK_AT_LEVEL, depth] = leaf >> 1, rank
            path[_PLAYER_OF_RANK, rank] = split.player
            value = split.right_value if leaf_is_right else split.left_value
            if value == 0.0 or n_players < order:
                continue

            # The ranks that each pattern fails.
            for bit in range(MOST_BITS):
                path[_FAILED_IF_CLEAR, bit] = path[_FAILED_IF_SET, bit] = 0
            is_right: Whole = leaf_is_right
            for level in range(depth, -1, -1):
                above = splits[path[_SPLIT_AT_LEVEL, level]]
                when = _FAILED_IF_CLEAR + (np.int64(above.turned) ^ is_right)
                path[when, above.condition] |= 1 << path[_RANK_AT_LEVEL, level]
                is_right = np.int64(above.is_right)
            failed[0] = 0
            for bit in range(n_bits):
                if_clear, if_set = path[_FAILED_IF_CLEAR, bit], path[_FAILED_IF_SET, bit]
                half = np.uint64(1 << bit)
                for pattern in range(half):
                    failed[pattern + half] = failed[pattern] | if_set
                    failed[pattern] |= if_clear

            n_sets = 1 << n_players
            for members in range(n_sets):
                shares[members] = 0.0
            for pattern in range(n_patterns):
                shares[np.uint64(failed[pattern])] += value * histograms[piece, pattern]
            for rank in range(n_players):
                for pair in range(n_sets >> 1):
                    without = pair + (pair >> rank << rank)
                    shares[np.uint64(without + (1 << rank))] += shares[np.uint64(without)]

            for table in range(table_starts[piece], table_starts[piece + 1]):
                for column in range(WIDTH):
                    subset = 0
                    for rank in range(n_players):
                        for member in range(order):
                            is_member = (
                                subsets[table, column, member] == path[_PLAYER_OF_RANK, rank]
                            )
                            subset |= is_member << rank
                    for members in range(n_sets):
                        sums[members, column] = 0.0
                    for members in range(n_sets if count_set_bits(subset) == order else 0):
                        others = count_set_bits(members & ~subset)
                        weight = moments[others + 1, np.uint64(n_players - order - others + 1)]
                        sign = 1 - 2 * (count_set_bits(subset & ~members) & 1)
                        sums[members, column] = sign * weight * shares[members]
                for rank in range(n_players):
                    for pair in range(n_sets >> 1):
                        without = (pair + (pair >> rank << rank)) * WIDTH
                        at = without + (WIDTH << rank)
                        store(sums, at, load(sums, at, WIDTH) + load(sums, without, WIDTH))
                for pattern in range(n_patterns):
                    at, obeyed = (
                        (table * n_patterns + pattern) * WIDTH,
                        n_sets - 1 - failed[pattern],
                    )
                    store(tables, at, load(tables, at, WIDTH) + load(sums, obeyed * WIDTH, WIDTH))
