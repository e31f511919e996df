"""Lays out the columns of tables, so that several tables can be added up column by column.

A table has WIDTH columns, each for one target. Adding a row of a table to a running sum takes one
instruction, but handing the sum's columns to their targets takes several times as long. So tables
that have at most WIDTH targets between them form a *bundle*, which has one layout and one sum.

In the code, `own` has each table's targets and `shared` each bundle's, WIDTH to a row and filled up
with -1. `moved` has the column of its bundle that each of a table's targets is moved to.
"""

from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Ints, Whole, starts_of
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import count_set_bits, keep_rolled, load, lowest_set_bit, splat

WIDTH = 8  # in float64, one cache line
MOST_TABLES = 8  # in a bundle. More would save little, and overflow the first-level cache.
# A table may join one of the last so many bundles, of which it compares this many at once.
_MOST_BUNDLES_TO_SEARCH, _BUNDLES_AT_ONCE = 4096, 64
# The search tells targets apart modulo this prime, which keeps its index to a few megabytes.
_MOST_TARGETS_TO_INDEX = 1021
# Full tables seldom share a bundle. So the last of a piece's tables takes at least this many of its
# targets, which saves a third of the bundles of deep trees.
_FEWEST_IN_LAST_TABLE = WIDTH // 2


class Bundles(NamedTuple):
    """The tables of some pieces, numbered bundle after bundle.

    Attributes:
        starts: Bundle i has the tables `starts[i]:starts[i + 1]`.
        targets: (bundles, WIDTH). The last columns may be unused, and then have the target 0.
        pieces: Each table's piece.
        columns: For each term, WIDTH * its table + its column.
    """

    starts: Ints
    targets: Ints
    pieces: Ints
    columns: Ints


def bundles_of(term_starts: Ints, targets: Ints, n_outputs: int) -> Bundles:
    """For pieces of which the i-th has the terms `term_starts[i]:term_starts[i + 1]`."""
    n_pieces, columns = len(term_starts) - 1, np.empty(len(targets), np.int64)
    first_tables, last_column = np.zeros(n_pieces + 1, np.int64), np.full(targets.max() + 1, -1)
    own: Ints = np.full(len(targets) + WIDTH * n_pieces + 1, -1)
    _list_tables(term_starts, targets, last_column, first_tables, columns, own)
    own = own[: first_tables[-1] * WIDTH].reshape(-1, WIDTH)

    # Tables with many targets go first, since the small ones fit into their gaps.
    n_own = np.bincount(np.flatnonzero(own >= 0) // WIDTH)
    order = _stable_order(own[:, 0] % n_outputs * WIDTH + WIDTH - n_own)
    shared, moved = np.full_like(own, -1), np.empty_like(own)
    bundle_of, counts = np.zeros((2, len(own)), np.int64)
    n_places = min(_MOST_BUNDLES_TO_SEARCH, len(own)) + _BUNDLES_AT_ONCE
    index = np.zeros((min(len(last_column), _MOST_TARGETS_TO_INDEX) + 1, n_places), np.uint8)
    n_bundles = _bundle(own, n_own, order, index, counts, shared, moved, bundle_of)
    members = _stable_order(bundle_of)
    moved[members] += WIDTH * np.arange(len(members))[:, None]
    pieces = np.repeat(np.arange(n_pieces), np.diff(first_tables))[members]
    starts, shared = starts_of(counts[:n_bundles]), np.maximum(shared[:n_bundles], 0)
    return Bundles(starts, shared, pieces, moved.ravel()[columns])


def _stable_order(keys: Ints) -> Ints:
    """NumPy sorts keys of up to 16 bits in linear time."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")


@compiled
def _list_tables(
    term_starts: Ints,
    targets: Ints,
    last_column: Ints,
    first_tables: Ints,
    columns: Ints,
    own: Ints,
) -> None:
    """Give each piece's distinct targets a column, and note each column's target in `own`.

    They come in the order of the path, so pieces that share a path get the same first table.
    """
    for piece in range(len(term_starts) - 1):
        first = end = first_tables[piece] * WIDTH
        terms = range(np.uint64(term_starts[piece]), np.uint64(term_starts[piece + 1]))
        for term in terms:
            target = np.uint64(targets[term])
            is_new = last_column[target] < first
            own[np.uint64(end)] = targets[term] if is_new else -1
            last_column[target] = end if is_new else last_column[target]
            end += is_new
        first_tables[piece + 1], n_last = (end + WIDTH - 1) // WIDTH, (end - 1) % WIDTH + 1
        if end - first > WIDTH and n_last < _FEWEST_IN_LAST_TABLE:
            for column in range(end - 1, end - 1 - _FEWEST_IN_LAST_TABLE, -1):
                moved = column + _FEWEST_IN_LAST_TABLE - n_last
                own[moved], own[column], last_column[own[moved]] = own[column], -1, moved
        for term in terms:
            columns[term] = last_column[np.uint64(targets[term])]


@inlined
def _join(own: Ints, table: int, n_own: int, shared: Ints, bundle: int, moved: Ints) -> bool:
    """Add a table's targets to a bundle's if there is room, and note the columns that they get."""
    targets = load(shared, bundle * WIDTH, WIDTH)
    n_targets = count_set_bits(targets > -1)
    for column in range(np.uint64(n_own)):
        matches = np.int64(targets == own[table, column])
        moved[table, column] = lowest_set_bit(matches | 1 << n_targets)
        n_targets += matches == 0
    for column in range(np.uint64(n_own if n_targets <= WIDTH else 0)):
        shared[bundle, moved[table, column]] = own[table, column]
    return n_targets <= WIDTH


@inlined
def _search(own: Ints, table: int, n_own: int, index: Ints, n_places: int) -> int:
    """The place in the index of the bundle that a table widens least, or -1 if it fits in none."""
    found, least_growth, size = -1, n_own + 1, index.shape[1]
    for first in range((n_places - 1) & -_BUNDLES_AT_ONCE, -1, -_BUNDLES_AT_ONCE):
        growth = splat(np.uint8(n_own), _BUNDLES_AT_ONCE)
        for column in range(n_own):
            keep_rolled()
            growth -= load(index, _row_of(own[table, column]) * size + first, _BUNDLES_AT_ONCE)
        fits = growth < load(index, first, _BUNDLES_AT_ONCE)
        while fits & (growth < least_growth):
            found = first + lowest_set_bit(fits & (growth < least_growth))
            least_growth -= 1
        if least_growth == 0:
            break
    return found


@inlined
def _row_of(target: int) -> Whole:
    return 1 + np.int64(np.uint32(target) % np.uint32(_MOST_TARGETS_TO_INDEX))


@compiled
def _bundle(
    own: Ints,
    n_own: Ints,
    order: Ints,
    index: Ints,
    counts: Ints,
    shared: Ints,
    moved: Ints,
    bundle_of: Ints,
) -> int:
    """Put each table in the bundle that it widens least, or in a new one. Returns their number.

    Each of the last bundles has a place in the rows of `index`. The first row holds 1 more than
    its unused columns, or 0 once it is full of tables. A target's row holds 1 if it has the target.
    """
    n_bundles: Any = np.int64(0)  # with a plain 0, the helpers would compile twice
    for table in order:
        place = _search(own, table, n_own[table], index, min(n_bundles, _MOST_BUNDLES_TO_SEARCH))
        chosen = n_bundles - 1 - (n_bundles - 1 - place) % _MOST_BUNDLES_TO_SEARCH
        chosen = chosen if place >= 0 else n_bundles
        while not _join(own, table, n_own[table], shared, chosen, moved):
            chosen = n_bundles  # the bundle only had other targets of the same rows
        place = chosen % _MOST_BUNDLES_TO_SEARCH
        if chosen == n_bundles and chosen != place:  # it takes the place of an old bundle
            for target in shared[chosen - _MOST_BUNDLES_TO_SEARCH]:
                index[_row_of(max(target, 0)), place] = 0
        n_bundles += chosen == n_bundles
        bundle_of[table], room = chosen, WIDTH + 1
        for target in shared[chosen]:
            if target >= 0:
                index[_row_of(target), place], room = 1, room - 1
        counts[chosen] += 1
        index[0, place] = room if counts[chosen] < MOST_TABLES else 0
    return n_bundles
