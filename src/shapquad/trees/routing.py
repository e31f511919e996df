"""Which way each row goes at each condition: the only place that compares data."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import Vector, lanes_of, load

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
RECENT_BITS = 16  # 65,536 remembered conditions cover a boosted model's bins, and stay in cache


@compiled
def number_conditions(
    conditions: Conditions, words: Bits, recent: Ints, numbers: Ints, distinct: Ints
) -> int:
    """Give equal conditions one number, so that they are routed once. Returns how many there are.

    `distinct` receives a position for each number. `recent`, 2^RECENT_BITS times -1, remembers
    the last number for each hash: a repeat that it has forgotten costs only time.
    """
    n_distinct = 0
    for position in range(len(conditions)):
        new = conditions[position]
        key = np.float64(new.threshold).view(np.uint64) * _HASH_FACTOR
        key = (key + np.uint64(2 * new.column - new.missing_left)) * _HASH_FACTOR
        for word in range(new.n_words):
            key = (key + words[new.first_word + word]) * _HASH_FACTOR
        slot = key >> np.uint64(64 - RECENT_BITS)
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
    """A numeric condition's mask, for a vector or a number. All devices share these four rules."""
    return np.int64(x <= condition.threshold)


@inlined
def with_missing(condition: Any, x: Vector, goes_left: Any) -> Any:
    """`goes_left`, and the missing values if the condition sends them left."""
    return goes_left | (np.int64(x != x) & condition.missing_left)


@inlined
def locate_code(number: float) -> tuple[int, int]:
    """The word and the bit of a category's code. What is no code lies beyond every set."""
    code = int(number) if 0.0 <= number < 2.0**31 else 2**31
    return code >> 5, 1 << (code & 31)


@inlined
def is_listed(condition: Any, words: Bits, word: int, bit: int) -> Any:
    """1 if a categorical condition's set holds the code at this word and bit, else 0."""
    if word < condition.n_words:
        return np.int64((words[condition.first_word + word] & bit) != 0)
    return np.int64(0)


@compiled
def route(
    conditions: Conditions, words: Bits | None, columns: Floats, codes: Bits, bits: Bits
) -> None:
    """Set bit `lane` of `bits[block, condition]` if that row goes left.

    Conditions on one column should be neighbours. `words` is None for a model without categories,
    which then does not compile their code. `codes` is (2, lanes) scratch.
    """
    lanes = lanes_of(bits)
    n_blocks, n_columns, _ = columns.shape
    for block in range(n_blocks):
        decoded = -1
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
            bits[block, position] = with_missing(condition, x, goes_left)
