"""Sorted lists of subsets, each a row of ascending players."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain, combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints
from shapquad.indices import Index


def all_subsets(n_players: int, order: int) -> Ints:
    """All subsets of this size, (n_subsets, order), in lexical order."""
    count, flat = (
        math.comb(n_players, order),
        chain.from_iterable(combinations(range(n_players), order)),
    )
    return np.fromiter(flat, np.int64, count * order).reshape(count, order)


@lru_cache(maxsize=32)
def subsets_by_last_member(n_players: int, order: int) -> tuple[Ints, Ints]:
    """All subsets, with those of the first n players first, and how many those are for each n."""
    subsets = all_subsets(n_players, order)
    counts = np.array([math.comb(count, order) for count in range(n_players + 1)])
    return subsets[np.lexsort(subsets.T)] if order else subsets, counts


@lru_cache(maxsize=16)
def subset_ranks(n_players: int, order: int) -> Ints:
    """(order, n_players): a subset's position in `all_subsets` is the sum of ranks[i, member i].

    The subsets that come after it number the sum of C(n - 1 - member i, order - i).
    """
    ranks, later = np.zeros((order, n_players), np.int64), np.ones(n_players, np.int64)
    for place in reversed(range(order)):
        later = np.append(np.cumsum(later[:0:-1])[::-1], 0)  # Pascal's rule
        ranks[place] = -later
    ranks[:1] += math.comb(n_players, order) - 1
    return ranks


def distinct_subsets(subsets: Ints, n_players: int) -> Ints:
    """The distinct rows of `subsets`, in lexical order."""
    keys = _keys(subsets, n_players)
    if (n_keys := n_players ** subsets.shape[1]) > len(keys):
        return subsets[np.unique(keys, return_index=True)[1]]
    examples = np.full(n_keys, -1)  # with so few keys, a table beats sorting
    examples[keys] = np.arange(len(keys))
    return subsets[examples[examples >= 0]]


def find_subsets(listed: Ints, subsets: Ints, n_players: int) -> Ints:
    """The position of each of `subsets` in the sorted list `listed`, which holds them all."""
    listed_keys, keys = _keys(listed, n_players), _keys(subsets, n_players)
    if (n_keys := n_players ** listed.shape[1]) > max(len(keys), n_players):
        return np.searchsorted(listed_keys, keys)
    position = np.empty(n_keys, np.intp)
    position[listed_keys] = np.arange(len(listed))
    return position[keys]


def _keys(subsets: Ints, n_players: int) -> NDArray[Any]:
    """One sortable item for each row: a number if it fits 63 bits, else big-endian bytes."""
    order = subsets.shape[1]
    if order == 1:
        return subsets[:, 0]
    if n_players**order < 2**63:
        return subsets @ np.array([n_players**place for place in reversed(range(order))], np.int64)
    return np.ascontiguousarray(subsets, ">u4").view(f"V{4 * order}")[:, 0]


def regroup(values: Floats, source: Ints, target: Ints, shares: Floats, n_targets: int) -> Floats:
    """(n, n_targets, k): `shares[i]` of `values[:, source[i]]` is added to `target[i]`."""
    from scipy.sparse import csr_array

    n_rows, n_sources, n_outputs = values.shape
    matrix = csr_array((shares, (target, source)), shape=(n_targets, n_sources))
    by_source = values.transpose(1, 0, 2).reshape(n_sources, n_rows * n_outputs)
    return (matrix @ by_source).reshape(n_targets, n_rows, n_outputs).transpose(1, 0, 2)


def aggregation_gain(index: Index, order: int, n_players: int) -> float:
    """At most how many times `aggregate` magnifies an error: the sum of a subset's |shares|."""
    return max(
        sum(
            abs(index.share(size, size + more)) * math.comb(n_players - size, more)
            for more in range(order - size + 1)
        )
        for size in range(1, order + 1)
    )


def aggregate(
    index: Index, subsets: list[Ints], values: Mapping[int, Floats], n_players: int
) -> Floats:
    """What the `values` of some sizes give to all subsets up to the largest of them, end to end.

    `subsets` has a list for each size from 1, and each must hold the subsets of the next one's.
    """
    n_rows, _, n_outputs = next(iter(values.values())).shape
    starts = np.cumsum([0, *map(len, subsets[: max(values)])])
    sums = np.zeros((n_rows, starts[-1], n_outputs))
    for large, own in values.items():
        sums[:, starts[large - 1] : starts[large]] += own
        for small in range(1, large):
            if (share := index.share(small, large)) == 0:
                continue
            choices = np.array(list(combinations(range(large), small)))
            parts = subsets[large - 1][:, choices].reshape(-1, small)
            source = np.repeat(np.arange(own.shape[1]), len(choices))
            target = find_subsets(subsets[small - 1], parts, n_players)
            sums[:, starts[small - 1] : starts[small]] += regroup(
                own, source, target, np.full(len(source), share), len(subsets[small - 1])
            )
    return sums
