"""The pair games of a projection model."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.core.pair_games import LANE_BITS, LANES, Blocks, Cube, PairGames
from shapquad.core.threads import finish_step
from shapquad.data.convert import as_dense
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import fma, load, select, splat, store
from shapquad.models.products import ProjectionModel
from shapquad.products.moves import Profile
from shapquad.products.phases import phase_change
from shapquad.products.spec import ActivePlayers


class ProjectionPairGames(PairGames):
    """`by_column` is (columns, directions). Its columns, and the rows', are sorted by player."""

    def __init__(
        self,
        model: ProjectionModel,
        profile: Profile,
        by_column: Matrix,
        players: ActivePlayers,
        rows: Floats,
        others: Floats,
    ) -> None:
        self._model, self._profile, self._by_column = model, profile, by_column
        self._rows, self._others, self._owners = rows, others, players.ids[players.of_column]
        differs = (rows[:, None] != others).reshape(-1, rows.shape[1])
        self.matters = np.zeros((len(differs), players.n_players), bool)
        self.matters[:, players.ids] = np.logical_or.reduceat(differs, players.starts, axis=1)

    def in_blocks(self, blocks: Blocks) -> Floats:
        model = self._model
        out = np.zeros((model.n_outputs, len(blocks.pairs), LANES))
        polynomial = np.zeros(0) if model.polynomial is None else model.polynomial
        for pair in np.unique(blocks.pairs).tolist():
            own = np.flatnonzero(blocks.pairs == pair)
            start, moves = self._moves(pair, blocks.slots[pair])
            given = start, np.ascontiguousarray(moves.T), polynomial, model.coefficients
            _add_outputs(*given, blocks.present, own, out)
            out[:, own] -= (self._profile(start) @ model.coefficients)[:, None, None]
        return out

    def in_cube(self, cube: Cube) -> Floats:
        """The sums over each half of the slots are listed, and matrix products join them."""
        out = np.zeros((self._model.n_outputs, len(cube.pairs), 1 << cube.n_free))
        half = cube.n_free // 2
        for position, pair in enumerate(cube.pairs.tolist()):
            start, moves = self._moves(pair, cube.slots[pair])
            fixed = (cube.fixed >> np.arange(len(moves) - cube.n_free) & 1) @ moves[cube.n_free :]
            low = start + fixed + _all_sums(moves[:half])
            terms = self._profile.separated(low, _all_sums(moves[half : cube.n_free]))
            lows, highs = map(np.hstack, zip(*terms, strict=True))
            for output, weights in enumerate(self._model.coefficients.T):
                joined = highs @ (lows * np.tile(weights, len(terms))).T
                out[output, position] = joined.ravel() - self._profile(start) @ weights
        return out

    def _moves(self, pair: int, slots: Ints) -> tuple[Floats, Floats]:
        """The background row's projections, and (slots, directions) the moves."""
        row, other = self._rows[pair // len(self._others)], self._others[pair % len(self._others)]
        moving = np.flatnonzero(row != other)
        by_column = (row - other)[moving, None] * as_dense(self._by_column[moving])
        moves = np.zeros((max(LANE_BITS, slots.max() + 1), by_column.shape[1]))
        own, firsts = np.unique(self._owners[moving], return_index=True)
        moves[slots[own]] = (
            by_column if len(own) == len(moving) else np.add.reduceat(by_column, firsts)
        )
        finish_step()
        return self._model.offsets + other @ self._by_column, moves


def _all_sums(moves: Floats) -> Floats:
    """(coalitions, directions) for all coalitions of these slots, in binary order."""
    return (np.arange(1 << len(moves))[:, None] >> np.arange(len(moves)) & 1) @ moves


@compiled
def _add_outputs(
    start: Floats,
    moves: Floats,
    polynomial: Floats,
    coefficients: Floats,
    lanes: Ints,
    blocks: Ints,
    out: Floats,
) -> None:
    """Add each direction's term to these blocks. An empty `polynomial` stands for the cosine."""
    n_slots = min(moves.shape[1], lanes.shape[1])
    for block in blocks:
        for direction in range(len(start)):
            projection, term = splat(start[direction], LANES), splat(0.0, LANES)
            for slot in range(n_slots):
                moved = projection + moves[direction, slot]
                projection = select(lanes[block, slot], moved, projection)
            if len(polynomial) == 0:
                term = phase_change(projection)[0] + 1.0
            for power in range(len(polynomial) - 1, -1, -1):
                term = fma(term, projection, polynomial[power])
            for output in range(len(out)):
                at = (output * out.shape[1] + block) * LANES
                store(out, at, fma(term, coefficients[direction, output], load(out, at, LANES)))
