"""What the loops of projection models share. Their lanes are the model's directions.

Against one background row, a projection is that row's own, its *start*, plus the *moves* of the
present players: the sum over a player's columns of direction * (x - b).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from numpy import uintp  # as an index, it spares Numba the test for a negative one

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import inlined
from shapquad.jit.vector_maths import lane_sum
from shapquad.jit.vectors import Vector, fma, splat
from shapquad.products.blocks import LANES, get, put
from shapquad.products.spec import ValueSpec


class Projections(NamedTuple):
    """One row against some background rows, in the columns in which they may differ.

    Attributes:
        tiles: (n_blocks, n_columns, LANES) the directions, flattened.
        players: Each column's active player, ascending.
        gaps: (n_others, n_columns) the row less each background row.
        starts, weights: (n_others, n_blocks * LANES) the background's projections, and its weights.
        output_starts, outputs, coefficients: As in `CentreBlocks`.
    """

    tiles: Floats
    players: Ints
    gaps: Floats
    starts: Floats
    weights: Floats
    output_starts: Ints
    outputs: Ints
    coefficients: Floats


class Movers(NamedTuple):
    """One thread's list of the players in whose columns the current pair differs.

    Attributes:
        columns, ends: Those columns, and where each mover's end.
        subsets, n_subsets, ranks: From `subsets_by_last_member` and `subset_ranks`.
        sums: (n_subsets, n_outputs, LANES or 1) the row's values, lane by lane if there is room.
    """

    players: Ints
    columns: Ints
    ends: Ints
    subsets: Ints
    n_subsets: Ints
    ranks: Ints
    sums: Floats


# Adds a row's values to `Movers.sums`. For a gradient, it takes each active player's probability.
Loop: TypeAlias = Callable[[Projections, Movers, Floats | None], None]


class Profile(ABC):
    """The function g that a model applies to each of its projections.

    Attributes:
        degree: If g is a polynomial, its degree, which is the most players that can interact.
        nanoseconds: Roughly, for one player or subset, one direction and one background row.
    """

    degree: int | None = None
    nanoseconds: float

    @abstractmethod
    def __call__(self, projections: Floats) -> Floats: ...

    @abstractmethod
    def size(self, reach: Floats) -> Floats:
        """What sets the rounding error in g, if a projection's absolute terms sum to `reach`."""

    @abstractmethod
    def separated(self, first: Floats, second: Floats) -> list[tuple[Floats, Floats]]:
        """Pairs (u(first), v(second)) such that g(first + second) is the sum of their products."""

    @abstractmethod
    def loop(self, spec: ValueSpec, most_movers: int) -> Loop:
        """The loop for these values, with working memory for one thread."""


@inlined
def list_movers(pairs: Projections, other: int, movers: Movers) -> int:
    """Fill `movers` for one background row. Returns how many there are."""
    n_movers, n_columns, previous = 0, 0, -1
    for column in range(len(pairs.players)):
        if pairs.gaps[other, column] != 0.0:
            if pairs.players[column] != previous:
                movers.players[n_movers] = previous = pairs.players[column]
                n_movers += 1
            movers.columns[n_columns] = column
            n_columns += 1
            movers.ends[n_movers] = n_columns
    return n_movers


@inlined
def move_of(pairs: Projections, other: int, block: int, movers: Movers, mover: int) -> Vector:
    move, first = splat(0.0, LANES), block * len(pairs.players)
    place, end = movers.ends[uintp(mover)], movers.ends[uintp(mover + 1)]
    while True:  # each mover has at least one column, and most have just one
        column = movers.columns[uintp(place)]
        move = fma(get(pairs.tiles, first + column), pairs.gaps[uintp(other), uintp(column)], move)
        place += 1
        if place == end:
            return move


@inlined
def add_value(pairs: Projections, block: int, movers: Movers, subset: int, value: Vector) -> None:
    """Add a subset's value in each direction's game, times that direction's coefficients."""
    rank, sums = 0, movers.sums
    for member in range(len(movers.ranks)):
        player = movers.players[uintp(movers.subsets[uintp(subset), uintp(member)])]
        rank += movers.ranks[uintp(member), uintp(player)]
    for entry in range(pairs.output_starts[uintp(block)], pairs.output_starts[uintp(block + 1)]):
        output, coefficient = pairs.outputs[uintp(entry)], get(pairs.coefficients, entry)
        if sums.shape[2] == 1:
            sums[uintp(rank), uintp(output), 0] += lane_sum(value * coefficient)
        else:
            at = rank * sums.shape[1] + output
            put(sums, at, fma(value, coefficient, get(sums, at)))
