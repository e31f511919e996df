"""Lays out the columns of tables, so that several tables can be added up column by column.

A table has WIDTH columns, each for one target. Adding a row of a table to a running sum takes one
instruction, but handing the sum's columns to their targets takes several times as long. So tables
that have at most WIDTH targets between them form a *bundle*, which has one layout and one sum.
"""

from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Ints, starts_of
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import count_set_bits

WIDTH = 8  # in float64, one cache line
MOST_TABLES = 8  # in a bundle. More would save little, and overflow the first-level cache.
# A table may join one of the last so many bundles. On boosted trees that makes a bundle of every
# four tables, and the search takes a tenth of the time of filling them.
_MOST_BUNDLES_TO_SEARCH = 1024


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
    own: Ints = np.full(len(targets) + WIDTH * n_pieces, -1)
    _list_tables(term_starts, targets, last_column, first_tables, columns, own)
    own = own[: first_tables[-1] * WIDTH].reshape(-1, WIDTH)

    # Tables with many targets go first, since the small ones fit into their gaps.
    n_unused, outputs = np.bincount(np.flatnonzero(own < 0) // WIDTH, None, len(own)), own[:, 0]
    order = np.argsort(outputs % n_outputs * WIDTH + n_unused, kind="stable")
    shared, moved = np.full_like(own, -1), np.empty_like(own)
    bundle_of, signatures, counts = np.zeros((3, len(own)), np.int64)
    n_bundles = _bundle(own, order, n_outputs, signatures, counts, shared, moved, bundle_of)
    members = np.argsort(bundle_of, kind="stable")
    moved[members] += WIDTH * np.arange(len(members))[:, None]
    pieces = np.repeat(np.arange(n_pieces), np.diff(first_tables))[members]
    starts, shared = starts_of(counts[:n_bundles]), np.maximum(shared[:n_bundles], 0)
    return Bundles(starts, shared, pieces, moved.ravel()[columns])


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
        for term in range(term_starts[piece], term_starts[piece + 1]):
            if last_column[targets[term]] < first:
                last_column[targets[term]], own[end] = end, targets[term]
                end += 1
            columns[term] = last_column[targets[term]]
        first_tables[piece + 1] = (end + WIDTH - 1) // WIDTH


@inlined
def _join(own: Ints, table: int, shared: Ints, bundle: int, moved: Ints) -> bool:
    """Add a table's targets to a bundle's if there is room, and note the columns that they get."""
    n_before = 0
    while n_before < WIDTH and shared[bundle, n_before] >= 0:
        n_before += 1
    n_after, n_own = n_before, 0
    while n_own < WIDTH and own[table, n_own] >= 0:
        place = 0
        while place < n_before and shared[bundle, place] != own[table, n_own]:
            place += 1
        moved[table, n_own] = place if place < n_before else n_after
        n_after, n_own = n_after + (place == n_before), n_own + 1
    for column in range(n_own if n_after <= WIDTH else 0):
        shared[bundle, moved[table, column]] = own[table, column]
    return n_after <= WIDTH


@compiled
def _bundle(
    own: Ints,
    order: Ints,
    n_outputs: int,
    signatures: Ints,
    counts: Ints,
    shared: Ints,
    moved: Ints,
    bundle_of: Ints,
) -> int:
    """Put each table in the bundle that it widens least, or in a new one. Returns their number.

    A signature has a bit for each subset, modulo 64, which is enough to find a likely bundle.
    """
    n_bundles: Any = np.int64(0)  # with a plain 0, `_join` would compile twice
    first, output = 0, 0
    for table in order:
        signature = 0
        for column in range(WIDTH):
            signature |= (own[table, column] >= 0) << (own[table, column] // n_outputs & 63)
        if own[table, 0] % n_outputs != output:
            first, output = n_bundles, own[table, 0] % n_outputs
        if n_bundles - first > _MOST_BUNDLES_TO_SEARCH:
            first += 1
        best = none = (WIDTH + 1) << 32  # the growth, and then how far back the bundle is
        for bundle in range(np.uint64(first), np.uint64(n_bundles)):
            together = count_set_bits(signatures[bundle] | signature)
            growth = together - count_set_bits(signatures[bundle])
            rank = (growth << 32) + n_bundles - np.int64(bundle) if together <= WIDTH else none
            best = rank if rank < best else best
        chosen = n_bundles - (best & 0xFFFFFFFF)
        while not _join(own, table, shared, chosen, moved):
            chosen = n_bundles
        n_bundles += chosen == n_bundles
        bundle_of[table] = chosen
        counts[chosen] += 1
        signatures[chosen] |= signature if counts[chosen] < MOST_TABLES else -1
    return n_bundles
