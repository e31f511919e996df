"""The interventional game of a sum of tables, at the cost of a few look-ups for each term.

A term's worth for a coalition is its table averaged over the absent players' bins, which is a table
again. So are its Moebius coefficients a(T), and the index of a subset S,

    the sum over T containing S of  a(T) * the mean of t^(|T| - |S|).

The averages need only how the background fills each term's cells. A model's own counts tell that
for all of its training rows, which therefore are the background if there is no other.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.core.pair_games import Mixtures, PairCosts, PairGames, RowPairs
from shapquad.indices import Index
from shapquad.models.products import LinearModel
from shapquad.models.tables import TableSum, TableTerm
from shapquad.products.pair_games import mixed_linear_pair_games

# What a term takes for each choice of its players: to set up a pair, and in a block of coalitions.
_NANOSECONDS_PER_CHOICE, _NANOSECONDS_PER_LANE = 60.0, 0.05


def _bins(rows: Matrix) -> Ints:
    """(n_columns, n_rows)."""
    return np.ascontiguousarray(rows.T, np.intp)


def _cells(term: TableTerm, bins: Ints) -> Ints:
    """Each row's position in the flattened table."""
    cells = bins[term.columns[0]]
    for column, size in zip(term.columns[1:], term.counts.shape[1:], strict=True):
        cells = cells * size + bins[column]
    return cells


def _entries(term: TableTerm, table: Floats, cells: Ints) -> Floats:
    """(n_rows, n_outputs) from a table that has the shape of the term's scores."""
    return table.reshape(term.counts.size, -1).take(cells, axis=0)


class _TermGame:
    """One term's game. A *choice* has a bit for each of its `players`.

    Attributes:
        owners: For each of the term's columns, the position of its player among `players`.
        coefficients: The Moebius coefficient of each choice, with only its players' axes.
    """

    def __init__(self, term: TableTerm, of_column: Ints, shares: Floats) -> None:
        own = of_column[list(term.columns)].tolist()
        self.term, self.players = term, sorted(set(own))
        self.owners = [self.players.index(player) for player in own]
        self.coefficients: list[Floats] = []
        for choice in range(1 << len(self.players)):
            is_present = [choice >> owner & 1 for owner in self.owners]
            present = tuple(axis for axis, bit in enumerate(is_present) if bit)
            absent = tuple(axis for axis, bit in enumerate(is_present) if not bit)
            weighted = term.scores * shares.sum(present, keepdims=True)[..., None]
            worth = weighted.sum(absent, keepdims=True)
            smaller = (a for part, a in enumerate(self.coefficients) if part & choice == part)
            self.coefficients.append(worth - sum(smaller))

    def index_table(self, members: tuple[int, ...], moments: Floats) -> Floats:
        """The index of the players at these positions, for each cell."""
        own, table = sum(1 << member for member in members), np.zeros(self.term.scores.shape)
        for choice, coefficient in enumerate(self.coefficients):
            if choice & own == own:
                table += moments[(choice ^ own).bit_count()] * coefficient
        return table


class TableGame(Game):
    name = "interventional"
    longest_product: int

    def __init__(self, form: TableSum, spec: GameSpec) -> None:
        self._form, self._n_players = form, spec.n_players
        shares = _shares_of_cells(form, spec.background)
        self._games = [
            _TermGame(term, spec.players, own) for term, own in zip(form.terms, shares, strict=True)
        ]
        self.base_value = form.intercept + sum(game.coefficients[0].ravel() for game in self._games)
        largest = (abs(term.scores).reshape(-1, form.n_outputs).max(axis=0) for term in form.terms)
        self.magnitude = abs(form.intercept) + sum(largest)
        self.longest_product = max(len(game.players) for game in self._games)
        size = form.n_outputs * sum(len(game.coefficients) for game in self._games)
        self.pair_costs = PairCosts(
            _NANOSECONDS_PER_CHOICE * size, 0.5 * form.n_outputs, _NANOSECONDS_PER_LANE * size
        )

    def predict(self, rows: Matrix) -> Floats:
        bins, total = _bins(rows), np.tile(self._form.intercept, (len(rows), 1))
        for term in self._form.terms:
            total += _entries(term, term.scores, _cells(term, bins))
        return total

    def _subsets(self, order: int) -> list[tuple[int, ...]]:
        return sorted({own for game in self._games for own in combinations(game.players, order)})

    def count_subsets(self, order: int) -> int:
        return len(self._subsets(order))

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        others = np.arange(self.longest_product)
        moments = np.exp(index.log_moments(others, np.zeros_like(others)))
        return _TableSolver(self._games, self._subsets(order), order, moments)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        bins, value = _bins(rows), np.tile(self.base_value, (len(rows), 1))
        slopes = np.zeros((len(rows), self._n_players, self._form.n_outputs))
        for game in self._games:
            term, cells = game.term, _cells(game.term, bins)
            for choice, table in enumerate(game.coefficients[1:], start=1):
                coefficient = _entries(term, np.broadcast_to(table, term.scores.shape), cells)
                members = [player for at, player in enumerate(game.players) if choice >> at & 1]
                value += coefficient * probabilities[:, members].prod(axis=1, keepdims=True)
                for player in members:
                    rest = probabilities[:, [other for other in members if other != player]]
                    slopes[:, player] += coefficient * rest.prod(axis=1, keepdims=True)
        return value, slopes

    def pair_games(self, pairs: RowPairs) -> PairGames:
        """The terms' scores are mixed columns, and the model is their sum."""
        ends = _bins(pairs.others)[:, None, :], _bins(pairs.rows)[:, :, None]
        n_terms, n_outputs, longest = len(self._games), self._form.n_outputs, self.longest_product
        scores = np.zeros((n_terms, n_outputs, 1 << longest, len(pairs.rows), len(pairs.others)))
        members = np.zeros((n_terms, longest), np.int64)
        for number, game in enumerate(self._games):
            members[number, : len(game.players)] = game.players
            for choice in range(len(game.coefficients)):
                axes = zip(game.term.columns, game.owners, strict=True)
                cells = tuple(ends[choice >> owner & 1][column] for column, owner in axes)
                scores[number, :, choice] = np.moveaxis(game.term.scores[cells], -1, 0)
        mixtures = Mixtures(
            columns=np.moveaxis(scores.reshape(n_terms * n_outputs, 1 << longest, -1), 0, -1),
            set_of_column=np.repeat(np.arange(n_terms), n_outputs),
            sizes=np.array([len(game.players) for game in self._games]),
            members=members,
            hybrid_of=np.tile(np.arange(1 << longest), (n_terms, 1)),
        )
        total = LinearModel(np.tile(np.eye(n_outputs), (n_terms, 1)))
        return mixed_linear_pair_games(total, self._n_players, mixtures)


build_game = TableGame


def _shares_of_cells(form: TableSum, background: Background | None) -> list[Floats]:
    if background is None:
        return [term.counts / term.counts.sum() for term in form.terms]
    bins, weights = _bins(background.rows), background.weights
    return [
        np.bincount(_cells(term, bins), weights, term.counts.size)
        .astype(float)
        .reshape(term.counts.shape)
        for term in form.terms
    ]


class _TableSolver(Solver):
    def __init__(
        self, games: list[_TermGame], subsets: list[tuple[int, ...]], order: int, moments: Floats
    ) -> None:
        self.subsets = np.array(subsets, np.int64).reshape(-1, order)
        self._n_outputs = games[0].term.scores.shape[-1]
        place = {subset: at for at, subset in enumerate(subsets)}
        self._tables = {
            game.term: [
                (place[tuple(game.players[at] for at in own)], game.index_table(own, moments))
                for own in combinations(range(len(game.players)), order)
            ]
            for game in games
            if len(game.players) >= order
        }

    def solve(self, rows: Matrix) -> Floats:
        bins, values = _bins(rows), np.zeros((len(self.subsets), len(rows), self._n_outputs))
        for term, tables in self._tables.items():
            cells = _cells(term, bins)
            for place, table in tables:
                values[place] += _entries(term, table, cells)
        return values.transpose(1, 0, 2)
