"""Which way each row goes at each condition. No other code compares data with a threshold.

Rows are the vector lanes. An array of rows is laid out as (blocks, anything, lanes), and an array
of routed bits as (blocks, conditions), where an element has one bit for each lane.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Bools, Floats, Ints, Matrix
from shapquad.jit.aligned import aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import Vector, lanes_of, load
from shapquad.models.trees import LEAF, TreeEnsemble

CONDITION = np.dtype(
    [
        ("threshold", "f8"),
        ("column", "i4"),
        ("missing_left", "i4"),  # all bits set, or none
        ("first_word", "i4"),  # of its set of codes; -1 for a numeric condition
        ("n_words", "i4"),
    ],
    align=True,
)
Conditions: TypeAlias = NDArray[Any]
Bits: TypeAlias = NDArray[np.unsignedinteger[Any]]

# Testing a word costs a few vector instructions for a whole block. With more words than this, a
# look-up for each row is faster.
_MOST_WORDS_TO_SCAN = 12
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / golden ratio, which spreads the top bits
_RECENT_BITS = 16  # 65,536 remembered conditions cover a boosted model's bins, and stay in cache


def category_words(trees: TreeEnsemble) -> Bits | None:
    """The bit sets of the categorical conditions, or None if there are none."""
    return trees.categories.words if len(trees.categories.nodes) else None


def conditions_of(trees: TreeEnsemble, is_split: Bools) -> Conditions:
    """The condition of each split, in the order of the nodes."""
    nodes, sets = np.flatnonzero(is_split), trees.categories
    conditions = np.zeros(len(nodes), CONDITION)
    conditions["threshold"], conditions["column"] = trees.threshold[nodes], trees.feature[nodes]
    conditions["missing_left"] = -trees.missing_left[nodes].astype(np.int32)
    conditions["first_word"] = -1
    has_split = is_split[sets.nodes]
    positions = np.searchsorted(nodes, sets.nodes[has_split])
    conditions["threshold"][positions] = 0.0
    conditions["first_word"][positions] = sets.starts[:-1][has_split]
    conditions["n_words"][positions] = np.diff(sets.starts)[has_split]
    return conditions


def distinct_conditions(trees: TreeEnsemble) -> tuple[Conditions, Ints]:
    """The conditions, and the position among them of each node that is a split."""
    is_split = trees.left != LEAF
    conditions = conditions_of(trees, is_split)
    of_split, distinct = np.empty((2, len(conditions)), np.int32)
    recent = np.full(2**_RECENT_BITS, -1, np.int32)
    n_distinct = _number_conditions(conditions, trees.categories.words, recent, of_split, distinct)
    distinct = distinct[:n_distinct]
    if len(trees.categories.nodes):  # by column, so that its codes are worked out once
        order = np.argsort(conditions["column"][distinct], kind="stable")
        distinct, of_split[:] = distinct[order], np.argsort(order)[of_split]
    of_node = np.empty(len(is_split), np.int32)
    of_node[is_split] = of_split
    return conditions.take(distinct), of_node


@compiled
def _number_conditions(
    conditions: Conditions, words: Bits, recent: Ints, numbers: Ints, distinct: Ints
) -> int:
    """Give equal conditions one number, so that they are routed once. Returns how many there are.

    `distinct` receives a position for each number. `recent` is a hash table that starts as all -1
    and keeps the last number for each hash. A repeat that it has forgotten costs only time.
    """
    n_distinct = 0
    for position in range(len(conditions)):
        new = conditions[position]
        key = np.float64(new.threshold).view(np.uint64) * _HASH_FACTOR
        key = (key + np.uint64(2 * new.column - new.missing_left)) * _HASH_FACTOR
        for word in range(new.n_words):
            key = (key + words[new.first_word + word]) * _HASH_FACTOR
        slot = key >> np.uint64(64 - _RECENT_BITS)
        is_repeat = False
        if recent[slot] >= 0:
            old = conditions[distinct[recent[slot]]]
            is_repeat = (
                (old.threshold == new.threshold)
                & (old.column == new.column)
                & (old.missing_left == new.missing_left)
                & (old.n_words == new.n_words)
                & ((old.first_word < 0) == (new.first_word < 0))
            )
            for word in range(new.n_words * is_repeat):
                is_repeat &= words[old.first_word + word] == words[new.first_word + word]
        if not is_repeat:
            recent[slot], distinct[n_distinct] = n_distinct, position
            n_distinct += 1
        numbers[position] = recent[slot]
    return n_distinct


@inlined
def is_at_most(condition: Any, x: Vector) -> Any:
    """Whether a vector or a number goes left. The GPU shares this function and the next three."""
    return np.int64(x <= condition.threshold)


@inlined
def with_missing(condition: Any, x: Vector, goes_left: Any) -> Any:
    """`goes_left`, and the missing values if the condition sends them left."""
    return goes_left | (np.int64(x != x) & condition.missing_left)


@inlined
def locate_code(number: float) -> tuple[int, int]:
    """The word and the bit of a category's code. An invalid code lies beyond every set."""
    code = int(number) if 0.0 <= number < 2.0**31 else 2**31
    return code >> 5, 1 << (code & 31)


@inlined
def is_listed(condition: Any, words: Bits, word: int, bit: int) -> Any:
    """1 if a categorical condition's set holds the code at this word and bit, else 0."""
    if word < condition.n_words:
        return np.int64((words[condition.first_word + word] & bit) != 0)
    return np.int64(0)


def to_blocks(rows: Matrix, lanes: int) -> Floats:
    """(n_rows, n_columns) as (blocks, n_columns, lanes), padded with zeros."""
    n_full, n_left = divmod(len(rows), lanes)
    blocks = aligned_zeros(n_full + bool(n_left), rows.shape[1], lanes)
    by_row = blocks.transpose(0, 2, 1)
    if n_full:
        by_row[:n_full] = rows[: n_full * lanes].reshape(n_full, lanes, rows.shape[1])
    if n_left:
        by_row[n_full, :n_left] = rows[n_full * lanes :]
    return blocks


def from_blocks(blocks: Floats, rows: Floats) -> None:
    """The inverse of `to_blocks`, which writes to `rows`."""
    by_row, lanes = blocks.transpose(0, 2, 1), blocks.shape[2]
    n_full, n_left = divmod(len(rows), lanes)
    if n_full:
        rows[: n_full * lanes].reshape(n_full, lanes, rows.shape[1])[:] = by_row[:n_full]
    if n_left:
        rows[n_full * lanes :] = by_row[n_full, :n_left]


def route_blocks(conditions: Conditions, words: Bits | None, columns: Floats) -> Bits:
    """(blocks, conditions): a bit for each row, set if the condition sends that row left."""
    n_blocks, _, lanes = columns.shape
    bits = np.empty((n_blocks, len(conditions)), f"u{lanes // 8}")
    _route(conditions, words, columns, np.empty((2, lanes), np.uint32), bits)
    return bits


@compiled
def _route(
    conditions: Conditions, words: Bits | None, columns: Floats, codes: Bits, bits: Bits
) -> None:
    """Set bit `lane` of `bits[block, condition]` if that row goes left.

    Conditions on one column should be neighbours. `words` is None for a model without categories,
    which then does not compile their code. `codes` is (2, lanes) scratch.
    """
    lanes = lanes_of(bits)
    n_blocks, n_columns, _ = columns.shape
    for block in range(n_blocks):
        decoded, missing = -1, np.int64(0)
        for column in range(n_columns):
            x = load(columns, (block * n_columns + column) * lanes, lanes)
            missing |= np.int64(x != x)
        for position in range(len(conditions)):
            condition = conditions[position]
            x = load(columns, (block * n_columns + condition.column) * lanes, lanes)
            goes_left = is_at_most(condition, x)
            if words is not None and condition.first_word >= 0:
                if decoded != condition.column:
                    decoded = condition.column
                    for lane in range(lanes):
                        codes[0, lane], codes[1, lane] = locate_code(columns[block, decoded, lane])
                goes_left = np.int64(0)
                if condition.n_words <= _MOST_WORDS_TO_SCAN:
                    word_of_row, bit_of_row = load(codes, 0, lanes), load(codes, lanes, lanes)
                    for word in range(condition.n_words):
                        listed = (bit_of_row & words[condition.first_word + word]) != 0
                        goes_left |= np.int64((word_of_row == word) & listed)
                else:
                    for lane in range(lanes):
                        listed = is_listed(condition, words, codes[0, lane], codes[1, lane])
                        goes_left |= listed << lane
            bits[block, position] = with_missing(condition, x, goes_left) if missing else goes_left
