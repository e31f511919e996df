"""From a row, a background row and a block of centres to the players' factors."""

from numpy import uintp  # as an index, it spares Numba the test for a negative one

from shapquad.arrays import Floats
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import add_halves, lane_max
from shapquad.jit.vectors import Vector, load, splat, store
from shapquad.products.factors import add_distance, scaled_factors
from shapquad.products.layout import (
    DROPPED,
    FROM_BACKGROUND,
    LANES,
    QUAD,
    Blocks,
    Pair,
    Rows,
    Scratch,
    get,
    put,
)

_TWO_SLOTS = 2 * LANES  # an exponential is one long chain, and four at once keep the processor busy
_FARTHEST = 1e300  # has the factor 0 as infinity does, but can be multiplied by 0


@inlined
def list_pair(
    blocks: Blocks, rows: Rows, row: int, others: Rows, other: int, absence: int, pair: Pair
) -> tuple[int, int]:
    """Merge the two rows' columns into `pair`. Returns the number of listed players and slots."""
    at_row, row_end = rows.starts[row], rows.starts[row + 1]
    at_other, other_end = others.starts[other], others.starts[other + 1]
    beyond = len(blocks.players)
    n_columns = n_players = n_slots = 0
    previous = -1
    while at_row < row_end or at_other < other_end:
        in_row = rows.columns[at_row] if at_row < row_end else beyond
        in_other = others.columns[at_other] if at_other < other_end else beyond
        column = in_row if in_row < in_other else in_other
        x = rows.values[at_row] if in_row == column else 0.0
        b = others.values[at_other] if in_other == column else 0.0
        at_row += in_row == column
        at_other += in_other == column
        pair.columns[n_columns] = column
        pair.rates[n_columns] = blocks.rates[column]
        pair.row_values[n_columns] = x
        pair.other_values[n_columns] = b
        n_columns += 1

        player = blocks.players[column]
        if player != previous:
            pair.player_slots[n_players] = -1
            n_players += 1
            previous = player
        pair.player_ends[n_players - 1] = n_columns
        matters = absence == DROPPED or (absence == FROM_BACKGROUND and x != b)
        if matters and pair.player_slots[n_players - 1] < 0:
            pair.player_slots[n_players - 1] = n_slots
            store(pair.slot_players, n_slots * LANES, splat(player, LANES))
            n_slots += 1
    store(pair.slot_ends, 0, splat(n_slots, LANES))
    return n_players, n_slots


@inlined
def mark_pair(blocks: Blocks, pair: Pair, n_players: int, is_listed: bool) -> None:
    """Enter the pair's columns and players in its inverse maps, or take them out again."""
    place = 0
    for listed in range(n_players):
        while place < pair.player_ends[listed]:
            column = pair.columns[place]
            pair.place_of_column[column] = place if is_listed else -1
            slot = pair.player_slots[listed] if is_listed else -1
            pair.slot_of_player[blocks.players[column]] = slot
            place += 1


@inlined
def gather_centres(
    blocks: Blocks,
    centres: Rows,
    lone_distances: Floats,
    block: int,
    absence: int,
    pair: Pair,
    n_players: int,
    n_shared: int,
    scratch: Scratch,
) -> int:
    """Spread a block of sparse centres over the scratch. Returns the most slots in any lane.

    Entries in listed columns go to the tile. In any other column both rows are 0, so the distance
    is the entry's `lone_distances`, and it counts for the player only if factors are dropped.
    """
    zeros = splat(0.0, LANES)
    for place in range(pair.player_ends[n_players - 1] if n_players else 0):
        store(scratch.tile, place * LANES, zeros)
    longest = 0
    if absence == DROPPED:
        for centre in range(block * LANES, (block + 1) * LANES):
            length = centres.starts[centre + 1] - centres.starts[centre]
            longest = length if length > longest else longest
    for slot in range(n_shared + longest):
        store(scratch.change, slot * LANES, zeros)
        store(scratch.absent, slot * LANES, zeros)

    n_slots = n_shared
    for lane in range(LANES):
        centre = block * LANES + lane
        common, end, previous = 0.0, n_shared, -1
        # Whether a column is listed cannot be predicted, so nothing here branches on it.
        for entry in range(uintp(centres.starts[centre]), uintp(centres.starts[centre + 1])):
            column = uintp(centres.columns[entry])
            place = pair.place_of_column[column]
            scratch.tile[place * LANES + lane] = centres.values[entry]  # -1 is the spare entry
            distance = lone_distances[entry] * (place < 0)
            if absence == DROPPED:
                player = blocks.players[column]
                slot = pair.slot_of_player[uintp(player)]
                end += (slot < 0) & (player != previous)
                at = uintp((slot + end * (slot < 0)) * LANES + lane)  # `slot`, or else end - 1
                pair.slot_players[at] = previous = player
                scratch.change[at] += distance
            else:
                common += distance
        scratch.common[lane] = common
        pair.slot_ends[lane] = end
        n_slots = end if end > n_slots else n_slots
    return n_slots


@inlined
def measure_distances(
    blocks: Blocks,
    tile: Floats,
    offset: int,
    absence: int,
    pair: Pair,
    n_players: int,
    adds_on: bool,
    scratch: Scratch,
) -> Vector:
    """Write each listed player's two distances to its slot. Returns the sum for null players."""
    zeros = splat(0.0, LANES)
    common = load(scratch.common, 0, LANES)
    place = 0
    for listed in range(n_players):
        slot = pair.player_slots[listed]
        to_present = to_absent = zeros
        if adds_on and slot >= 0:
            to_present = load(scratch.change, slot * LANES, LANES)
        while True:  # a player has a column, and seldom more
            centre = load(tile, offset + place * LANES, LANES)
            rate, x = pair.rates[uintp(place)], pair.row_values[uintp(place)]
            to_present = add_distance(to_present, blocks.kernel, rate, x, centre)
            if absence == FROM_BACKGROUND:
                b = pair.other_values[uintp(place)]
                to_absent = add_distance(to_absent, blocks.kernel, rate, b, centre)
            place += 1
            if place == pair.player_ends[listed]:
                break
        if slot < 0:
            common += to_present
        else:
            store(scratch.change, slot * LANES, to_present)
            store(scratch.absent, slot * LANES, to_absent)
    return common


@inlined
def take_factors(n_slots: int, common: Vector, scratch: Scratch) -> tuple[Vector, float]:
    """Turn distances into factors. Returns -L, the distance of what was divided out, and max A.

    The last quad is filled up with factors of 1.
    """
    n_filled = n_slots + -n_slots % QUAD
    for slot in range(n_slots, n_filled):
        store(scratch.absent, slot * LANES, splat(0.0, LANES))
        store(scratch.change, slot * LANES, splat(0.0, LANES))
    spread = splat(0.0, LANES)
    for at in range(0, n_filled * LANES, _TWO_SLOTS):
        absent, change, size, nearer = scaled_factors(
            load(scratch.change, at, _TWO_SLOTS), load(scratch.absent, at, _TWO_SLOTS)
        )
        store(scratch.absent, at, absent)
        store(scratch.change, at, change)
        common += add_halves(nearer)
        spread += add_halves(size)
    return common, lane_max(spread)


@inlined
def keep_present_factors(n_slots: int, scratch: Scratch) -> None:
    """From the distances, put each o into `scratch.integrals`: z + (o - z) loses a tiny one."""
    for slot in range(n_slots):
        to_present, to_absent = get(scratch.change, slot), get(scratch.absent, slot)
        put(scratch.integrals, slot, scaled_factors(to_absent, to_present)[0])


@inlined
def blend_factors(probabilities: Floats, row: int, pair: Pair, scratch: Scratch) -> None:
    """Move each z to b(p), its player's own probability, so that t = 0 stands for that point."""
    for lane in range(LANES):
        for at in range(lane, pair.slot_ends[lane] * LANES, LANES):
            p = probabilities[row, pair.slot_players[at]]
            scratch.absent[at] = (1.0 - p) * scratch.absent[at] + p * scratch.integrals[at]


@compiled
def fill_lone_distances(blocks: Blocks, centres: Rows, distances: Floats) -> None:
    """The distance of each stored entry of the centres from 0."""
    zero = splat(0.0, 8)
    for entry in range(len(distances)):
        rate = blocks.rates[centres.columns[entry]]
        value = splat(centres.values[entry], 8)
        distance = lane_max(add_distance(zero, blocks.kernel, rate, 0.0, value))
        distances[entry] = distance if distance < _FARTHEST else _FARTHEST
