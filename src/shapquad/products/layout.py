"""The arrays that the loops over centres read."""

from typing import NamedTuple

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import Vector, doubles_per_register, load, store

# Centres in a block, one to a lane. With more than two registers each, the loops' vectors spill.
LANES = 2 * doubles_per_register()
NODES_AT_ONCE = 12  # enough for most models in one pass, and a limit on the scratch of the others
QUAD = 4  # slots that are multiplied out as one polynomial

# What an absent player's factor is: 1, that of a background row, or the same as when present.
DROPPED, FROM_BACKGROUND, UNCHANGED = range(3)


@inlined
def get(vectors: Floats, position: int) -> Vector:
    """An entry of a flat array with `LANES` numbers to an entry."""
    return load(vectors, position * LANES, LANES)


@inlined
def put(vectors: Floats, position: int, vector: Vector) -> None:
    store(vectors, position * LANES, vector)


class Rows(NamedTuple):
    """Row i holds `values[starts[i]:starts[i + 1]]` in the same stretch of ascending `columns`."""

    starts: Ints
    columns: Ints
    values: Floats


class Blocks(NamedTuple):
    """One term of a model, in blocks of `LANES` centres.

    Attributes:
        kernel: One of `factors.KERNEL_CODES`.
        rates: Each column's gamma.
        players: Each column's player, ascending and numbered from 0 without gaps.
        tiles: (n_blocks, n_columns, LANES) the centres, flattened. Empty if they are sparse.
        offsets: A distance that each centre has from every row, on top of its columns'.
        output_starts: Block i adds to `outputs[output_starts[i]:output_starts[i + 1]]`.
        coefficients: (len(outputs), LANES), flattened.
    """

    kernel: int
    rates: Floats
    players: Ints
    tiles: Floats
    offsets: Floats
    output_starts: Ints
    outputs: Ints
    coefficients: Floats


class Ladder(NamedTuple):
    """Rules of growing size. Rung i is `nodes[starts[i]:starts[i + 1]]`, with its `weights`.

    A rung is exact up to its degree, and else accurate if slope * A + L <= allowance, as
    `quadrature.certificate` defines them.
    """

    starts: Ints
    nodes: Floats
    odds: Floats  # t / (1 - t)
    odds_squared: Floats
    odds_cubed: Floats
    fourth_powers: Floats  # (1 - t)^4
    weights: Floats
    degrees: Ints
    slopes: Floats
    allowances: Floats


class Pair(NamedTuple):
    """The columns that a row or its background row stores, and the players that they make up.

    A *slot* holds one player that is not null. All lanes share the first slots. With sparse
    centres and dropped factors, each lane has further slots for the players that only its centre
    stores.

    Attributes:
        columns, rates, row_values, other_values: The listed columns, with their gammas and the two
            rows' entries.
        player_ends: Where each listed player's columns end.
        player_slots: Each listed player's slot, or -1 if it is null.
        slot_players: (n_slots, LANES) the player in each slot.
        slot_ends: The number of slots in each lane.
        place_of_column, slot_of_player: For sparse centres, the inverse maps, or -1.
    """

    columns: Ints
    rates: Floats
    row_values: Floats
    other_values: Floats
    player_ends: Ints
    player_slots: Ints
    slot_players: Ints
    slot_ends: Ints
    place_of_column: Ints
    slot_of_player: Ints


class Scratch(NamedTuple):
    """One thread's working memory. The float arrays are flat, with `LANES` numbers to an entry.

    Attributes:
        tile: The listed columns of a block of sparse centres, and a spare last entry.
        absent, change: Each slot's z and o - z. Before that, its distances when absent and present.
        products, prefixes: For each quad and node, its product and that of the quads before it.
        suffixes: For each node, the product of the quads after the current one.
        integrals: For each slot, the integral of the product over the other slots. Before that,
            for a gradient, its o.
        sums: (n_outputs, n_slots) the shared slots' values, lane by lane, until a pair is done.
            Empty if they go straight to the result.
        common: The distance over the columns that belong to no slot.
        heads: All members of a subset but its last, as slots. `saved` keeps their z.
    """

    tile: Floats
    absent: Floats
    change: Floats
    products: Floats
    prefixes: Floats
    suffixes: Floats
    integrals: Floats
    sums: Floats
    common: Floats
    heads: Ints
    saved: Floats
