"""Works out the players' factors for a row, a background row and a block of centres.

Only players that are not null get a factor. The first factors belong to the same players in every
lane, and are called *shared*. If the centres are sparse and absent factors are dropped, each lane
has further factors for the players that only its own centre stores.
"""

from typing import NamedTuple

import numpy as np
from numpy import uintp  # as an index, it spares Numba the test for a negative one

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import inlined
from shapquad.jit.vector_maths import add_halves, lane_max
from shapquad.jit.vectors import Vector, load, splat, store
from shapquad.products.blocks import LANES, CentreBlocks, CsrRows, get, put, zero_vectors
from shapquad.products.factors import add_distance, scaled_factors
from shapquad.products.spec import DROPPED, FROM_BACKGROUND

PER_QUARTIC = 4  # `integrals` multiplies this many factors out as one polynomial
# An exponential is one long chain of instructions, and four registers keep the processor busy.
_TWO_VECTORS = 2 * LANES


class CsrPairs(NamedTuple):
    """Each of `rows` with each of `others`, which are the background or one empty row.

    Attributes:
        weights: One for each of `others`.
        probabilities: (n_rows, n_players) for a gradient, and otherwise empty.
    """

    rows: CsrRows
    others: CsrRows
    absence: int
    weights: Floats
    probabilities: Floats


class PairColumns(NamedTuple):
    """Lists the columns that either row of the current pair stores, and their players.

    Attributes:
        columns, rates, row_values, other_values: Each listed column, its gamma and its two entries.
        player_ends: Where each listed player's columns end.
        player_factors: The position of each listed player's factor, or -1 if it is null.
        factor_players: (n_factors, LANES) the player of each factor.
        lane_counts: The number of factors in each lane.
        place_of_column, factor_of_player: For sparse centres, the inverse maps, or -1.
    """

    rates: Floats
    row_values: Floats
    other_values: Floats
    columns: Ints
    player_ends: Ints
    player_factors: Ints
    factor_players: Ints
    lane_counts: Ints
    place_of_column: Ints
    factor_of_player: Ints


class FactorScratch(NamedTuple):
    """The factors of the current block, as flat arrays of vectors.

    Attributes:
        to_present, to_absent: Each factor's distance when its player is present, and when absent.
        change, absent: Each o - z and z. To save cache, they take over the distances' memory.
        present: For a gradient, each o.
        tile: The listed columns of a block of sparse centres, and a spare last entry.
        common: For sparse centres, the distance over the unlisted columns of null players.
    """

    to_present: Floats
    to_absent: Floats
    change: Floats
    absent: Floats
    present: Floats
    tile: Floats
    common: Floats


def allocate_factors(
    n_columns: int, pairs: CsrPairs, centres: CsrRows | None
) -> tuple[PairColumns, FactorScratch]:
    """One thread's scratch, with room for the longest pair and the longest sparse centre."""
    n_listed = min(pairs.rows.longest() + pairs.others.longest(), n_columns)
    n_own, n_marks, n_tile = 0, 0, 0
    if centres is not None:
        n_own, n_marks, n_tile = centres.longest(), n_columns, n_listed + 1
    n_factors = PER_QUARTIC * ((n_listed + n_own) // PER_QUARTIC + 1)
    floats = [np.empty(n_listed) for _ in range(3)]
    ints = [np.zeros(n, np.int64) for n in (n_listed, n_listed, n_listed, n_factors * LANES, LANES)]
    pair = PairColumns._make([*floats, *ints, *np.full((2, n_marks), -1)])
    n_present = n_factors if len(pairs.probabilities) else 0
    first, second, *rest = zero_vectors(n_factors, n_factors, n_present, n_tile, 1)
    return pair, FactorScratch(first, second, first, second, *rest)


@inlined
def list_pair(
    blocks: CentreBlocks, pairs: CsrPairs, row: int, other: int, pair: PairColumns
) -> tuple[int, int]:
    """Merge two rows' columns into `pair`. Returns how many players and factors it listed."""
    rows, others, absence = pairs.rows, pairs.others, pairs.absence
    at_row, row_end = rows.starts[row], rows.starts[row + 1]
    at_other, other_end = others.starts[other], others.starts[other + 1]
    beyond = len(blocks.players)
    n_columns = n_players = n_factors = 0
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
            pair.player_factors[n_players] = -1
            n_players += 1
            previous = player
        pair.player_ends[n_players - 1] = n_columns
        matters = absence == DROPPED or (absence == FROM_BACKGROUND and x != b)
        if matters and pair.player_factors[n_players - 1] < 0:
            pair.player_factors[n_players - 1] = n_factors
            store(pair.factor_players, n_factors * LANES, splat(player, LANES))
            n_factors += 1
    store(pair.lane_counts, 0, splat(n_factors, LANES))
    return n_players, n_factors


@inlined
def mark_pair(blocks: CentreBlocks, pair: PairColumns, n_players: int, is_listed: bool) -> None:
    """Enter the pair's columns and players in its inverse maps, or take them out again."""
    place = 0
    for listed in range(n_players):
        while place < pair.player_ends[listed]:
            column = pair.columns[place]
            pair.place_of_column[column] = place if is_listed else -1
            factor = pair.player_factors[listed] if is_listed else -1
            pair.factor_of_player[blocks.players[column]] = factor
            place += 1


@inlined
def gather_centres(
    blocks: CentreBlocks,
    centres: CsrRows,
    block: int,
    absence: int,
    pair: PairColumns,
    n_players: int,
    n_shared: int,
    scratch: FactorScratch,
) -> int:
    """Unpack a block of sparse centres into the scratch. Returns the most factors in any lane.

    Entries in listed columns go to the tile. In any other column both rows are 0, so the distance
    is the entry's `from_zero`. That player is null unless absent factors are dropped.
    """
    zeros = splat(0.0, LANES)
    for place in range(pair.player_ends[n_players - 1] if n_players else 0):
        put(scratch.tile, place, zeros)
    longest = 0
    if absence == DROPPED:
        for centre in range(block * LANES, (block + 1) * LANES):
            length = centres.starts[centre + 1] - centres.starts[centre]
            longest = length if length > longest else longest
    for factor in range(n_shared + longest):
        put(scratch.to_present, factor, zeros)
        put(scratch.to_absent, factor, zeros)

    n_factors = n_shared
    for lane in range(LANES):
        centre = block * LANES + lane
        common, end, previous = 0.0, n_shared, -1
        # Whether a column is listed cannot be predicted, so nothing here branches on it.
        for entry in range(uintp(centres.starts[centre]), uintp(centres.starts[centre + 1])):
            column = uintp(centres.columns[entry])
            place = pair.place_of_column[column]
            scratch.tile[place * LANES + lane] = centres.values[entry]  # -1 is the spare entry
            distance = blocks.from_zero[entry] * (place < 0)
            if absence == DROPPED:
                player = blocks.players[column]
                factor = pair.factor_of_player[uintp(player)]
                end += (factor < 0) & (player != previous)
                at = uintp((factor + end * (factor < 0)) * LANES + lane)  # if unlisted, end - 1
                pair.factor_players[at] = previous = player
                scratch.to_present[at] += distance
            else:
                common += distance
        scratch.common[lane] = common
        pair.lane_counts[lane] = end
        n_factors = end if end > n_factors else n_factors
    return n_factors


@inlined
def measure_distances(
    blocks: CentreBlocks,
    tile: Floats,
    offset: int,
    absence: int,
    pair: PairColumns,
    n_players: int,
    is_sparse: bool,
    scratch: FactorScratch,
) -> Vector:
    """Measure each listed player's two distances. Returns their sum over the null players."""
    zeros = splat(0.0, LANES)
    common = get(scratch.common, 0)
    place = 0
    for listed in range(n_players):
        factor = pair.player_factors[listed]
        to_present = to_absent = zeros
        if is_sparse and factor >= 0:
            to_present = get(scratch.to_present, factor)
        while True:  # each player has at least one column, and most have just one
            centre = load(tile, offset + place * LANES, LANES)
            rate, x = pair.rates[uintp(place)], pair.row_values[uintp(place)]
            to_present = add_distance(to_present, blocks.kernel, rate, x, centre)
            if absence == FROM_BACKGROUND:
                b = pair.other_values[uintp(place)]
                to_absent = add_distance(to_absent, blocks.kernel, rate, b, centre)
            place += 1
            if place == pair.player_ends[listed]:
                break
        if factor < 0:
            common += to_present
        else:
            put(scratch.to_present, factor, to_present)
            put(scratch.to_absent, factor, to_absent)
    return common


@inlined
def take_factors(n_factors: int, common: Vector, scratch: FactorScratch) -> tuple[Vector, float]:
    """Turn distances into factors. Returns minus the log scale, and the largest spread.

    Factors of 1 are appended to complete the last quartic.
    """
    n_filled = n_factors + -n_factors % PER_QUARTIC
    for factor in range(n_factors, n_filled):
        put(scratch.to_absent, factor, splat(0.0, LANES))
        put(scratch.to_present, factor, splat(0.0, LANES))
    spread = splat(0.0, LANES)
    for at in range(0, n_filled * LANES, _TWO_VECTORS):
        absent, change, size, nearer = scaled_factors(
            load(scratch.to_present, at, _TWO_VECTORS), load(scratch.to_absent, at, _TWO_VECTORS)
        )
        store(scratch.absent, at, absent)
        store(scratch.change, at, change)
        common += add_halves(nearer)
        spread += add_halves(size)
    return common, lane_max(spread)


@inlined
def keep_present_factors(n_factors: int, scratch: FactorScratch) -> None:
    """Work out each o from the distances, because z + (o - z) would lose a tiny o."""
    for factor in range(n_factors):
        to_present, to_absent = get(scratch.to_present, factor), get(scratch.to_absent, factor)
        put(scratch.present, factor, scaled_factors(to_absent, to_present)[0])


@inlined
def blend_factors(
    probabilities: Floats, row: int, n_shared: int, pair: PairColumns, scratch: FactorScratch
) -> None:
    """Replace each z by b(p) at its player's probability p, so that t = 0 stands for p."""
    for factor in range(n_shared):
        p = probabilities[row, pair.factor_players[factor * LANES]]
        blend = get(scratch.absent, factor) * (1.0 - p) + get(scratch.present, factor) * p
        put(scratch.absent, factor, blend)
    for lane in range(LANES):
        for at in range(n_shared * LANES + lane, pair.lane_counts[lane] * LANES, LANES):
            p = probabilities[row, pair.factor_players[at]]
            scratch.absent[at] = (1.0 - p) * scratch.absent[at] + p * scratch.present[at]
