"""The interventional game of a projection model: polynomial kernels and random Fourier features."""

from __future__ import annotations

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, Matrix, in_batches
from shapquad.core.game import Background, Game, Solver
from shapquad.core.pair_games import PairCosts, PairGames, RowPairs
from shapquad.core.subsets import subsets_by_last_member
from shapquad.core.threads import in_steps, run_on_rows
from shapquad.data import is_sparse
from shapquad.data.convert import as_dense
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty
from shapquad.models.products import ProjectionModel
from shapquad.products.blocks import LANES, coefficients_in_blocks, in_blocks, lane_sums_fit
from shapquad.products.cosines import Cosine
from shapquad.products.moves import Movers, Profile, Projections
from shapquad.products.polynomials import Polynomial
from shapquad.products.projection_pairs import ProjectionPairGames
from shapquad.products.spec import FROM_BACKGROUND, ActivePlayers, ValueSpec
from shapquad.products.term_sum import relative_tolerance, require_finite, split_into_tasks


class ProjectionGame(Game):
    """Sparse rows cost only the columns that a row or a batch of the background stores."""

    name = "interventional"

    def __init__(
        self,
        model: ProjectionModel,
        players: ActivePlayers,
        background: Background,
        tolerance: float | None,
    ) -> None:
        self._model, self._players, self._tolerance = model, players, tolerance
        self._profile: Profile = (
            Cosine() if model.polynomial is None else Polynomial(model.polynomial)
        )
        self.longest_product, n_directions = self._profile.degree, len(model.offsets)
        self._is_sparse = is_sparse(model.directions) or is_sparse(background.rows)
        self._others, self._weights = self._sorted(background.rows), background.weights
        # (columns, directions), with the last direction repeated to fill its block.
        padded = np.minimum(np.arange(n_directions + -n_directions % LANES), n_directions - 1)
        by_column = players.sort(model.directions[padded]).T
        self._by_column = by_column.tocsr() if is_sparse(by_column) else by_column.copy()
        self._offsets = model.offsets[padded]
        self._outputs = coefficients_in_blocks(model.coefficients)
        self._tiles = np.zeros(0) if self._is_sparse else in_blocks(self._by_column.T).ravel()

        sizes = abs(model.directions) @ (abs(background.rows).T @ background.weights)
        reach = abs(model.offsets) + np.maximum(sizes, model.typical_sizes)
        self.magnitude = abs(model.intercept) + self._profile.size(reach) @ abs(model.coefficients)
        self.base_value = background.weights @ self.predict(background.rows)
        n_columns = self._columns_per_pair()
        per_coalition = n_directions * (0.05 * n_columns + 0.3 + 0.05 * model.n_outputs)
        in_cube = 0.2 * n_directions * model.n_outputs
        self.pair_costs = PairCosts(1e5 + 5 * n_directions * n_columns, in_cube, per_coalition)

    def predict(self, rows: Matrix) -> Floats:
        model, n_directions = self._model, len(self._model.offsets)
        out = np.empty((rows.shape[0], model.n_outputs))
        # One product a row: a matrix product's rounding would depend on how the rows are chunked.
        for batch in in_batches(len(out), budgets.CACHE_BYTES // (8 * n_directions)):
            own = self._sorted(rows[batch])
            sums = (
                own @ self._by_column if is_sparse(own) else (own[:, None] @ self._by_column)[:, 0]
            )
            with np.errstate(over="ignore", invalid="ignore"):
                terms = self._profile(as_dense(sums)[:, :n_directions] + model.offsets)
                out[batch] = (np.ascontiguousarray(terms)[:, None] @ model.coefficients)[:, 0]
        return require_finite(model.intercept + out)

    def count_subsets(self, order: int) -> int:
        return self._players.count_subsets(order) if order <= (self.longest_product or order) else 0

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        total = float(abs(self._model.coefficients).sum(axis=0).max())
        relative = relative_tolerance(self._tolerance, total)
        spec = ValueSpec(self._players, FROM_BACKGROUND, order, index, relative)
        is_exact = self.longest_product is not None or spec.rules.is_always_exact()
        return _ProjectionSolver(self, spec, 0.0 if is_exact else relative * total)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        value, slopes = (
            self.values(ValueSpec(self._players, FROM_BACKGROUND, order), rows, probabilities)
            for order in in_steps((0, 1))
        )
        return self._model.intercept + value[:, 0], self._players.for_all_players(slopes)

    def pair_games(self, pairs: RowPairs) -> PairGames:
        rows, others = (self._players.sort(each) for each in pairs[:2])
        by_column = self._by_column[:, : len(self._model.offsets)]
        given = self._model, self._profile, by_column, self._players
        return ProjectionPairGames(*given, as_dense(rows), as_dense(others))

    def values(self, spec: ValueSpec, rows: Matrix, probabilities: Floats | None = None) -> Floats:
        """(n_rows, n_subsets, n_outputs). `probabilities` are for a gradient."""
        players, n_subsets = self._players, self.count_subsets(spec.order)
        out = np.zeros((rows.shape[0], n_subsets, self._model.n_outputs))
        if not out.size:
            return out
        subsets = subsets_by_last_member(players.count, spec.order)
        keeps_lanes = lane_sums_fit(out[0].size) and not self._is_sparse

        def add_rows(task: slice) -> None:
            own, loop = self._sorted(rows[task]), self._profile.loop(spec, players.count)
            lists = np.zeros((3, len(players.columns) + 1), np.int64)
            sums = aligned_empty(*out.shape[1:], LANES if keeps_lanes else 1)
            movers = Movers(lists[0], lists[1], lists[2], *subsets, spec.ranks, sums)
            for batch in in_steps(self._batches(spec.order)):
                others = self._others[batch]
                starts = np.ascontiguousarray(as_dense(others @ self._by_column)) + self._offsets
                weights = self._weights[batch]
                for row in in_steps(range(task.start, task.stop)):
                    tiles, of_column, gaps = self._gaps(own, row - task.start, others)
                    pairs = Projections(tiles, of_column, gaps, starts, weights, *self._outputs)
                    sums[:] = 0.0
                    chances = None if probabilities is None else probabilities[row, players.ids]
                    loop(pairs, movers, chances)
                    out[row] += sums.sum(axis=2)

        with np.errstate(over="ignore", invalid="ignore"):
            run_on_rows(add_rows, split_into_tasks(len(out), self._columns_per_pair()))
        return require_finite(out)

    def _sorted(self, rows: Matrix) -> Matrix:
        if not self._is_sparse:
            return as_dense(self._players.sort(rows))
        from scipy.sparse import csr_array

        return csr_array(self._players.sort(rows))

    def _columns_per_pair(self) -> int:
        n_others, n_columns = self._others.shape
        return (
            min(n_columns, 1 + 2 * self._others.nnz // n_others) if self._is_sparse else n_columns
        )

    def _batches(self, order: int) -> list[Ints]:
        """Of the background, such that one row's work and its arrays are of a moderate size."""
        n_columns, n_directions = self._columns_per_pair(), len(self._offsets)
        n_subsets = min(n_columns**order, self.count_subsets(order))
        time = self._profile.nanoseconds * n_directions * (n_columns + n_subsets)
        numbers = n_directions * n_columns if self._is_sparse else n_directions + n_columns
        size = min(int(budgets.STEP_NANOSECONDS / time), budgets.TASK_BYTES // (8 * numbers))
        if self._is_sparse:  # the gaps grow with the square of the batch
            size = min(size, int((budgets.TASK_BYTES / (8 * n_columns)) ** 0.5))
        return in_batches(len(self._weights), size)

    def _gaps(self, rows: Matrix, row: int, others: Matrix) -> tuple[Floats, Ints, Floats]:
        """The first three fields of `Projections`."""
        if not self._is_sparse:
            return self._tiles, self._players.of_column, rows[row] - others
        own = rows[row : row + 1]
        columns = np.union1d(own.indices, others.indices)
        gaps = np.ascontiguousarray(own[:, columns].toarray() - others[:, columns].toarray())
        tiles = in_blocks(as_dense(self._by_column[columns]).T).ravel()
        return tiles, self._players.of_column[columns], gaps


class _ProjectionSolver(Solver):
    def __init__(self, game: ProjectionGame, spec: ValueSpec, bound: float) -> None:
        self._game, self._spec, self._bound = game, spec, bound
        has_values = game.count_subsets(spec.order) > 0
        none = np.zeros((0, spec.order), np.int64)
        self.subsets = spec.players.ids[spec.subsets] if has_values else none

    def solve(self, rows: Matrix) -> Floats:
        return self._game.values(self._spec, rows)

    def error_bound(self, rows: Matrix) -> float:
        return self._bound
