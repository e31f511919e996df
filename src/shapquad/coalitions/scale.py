"""The true values of a scale that is not additive, such as a probability behind a sigmoid.

Its game is the mean over the background of the games of pairs of rows. Those are enumerated if few
players matter, and sampled if not. Each row's way and its random numbers depend on that row alone.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, Matrix
from shapquad.coalitions.bent_pairs import BendOfRows, BentPairs, Wanted
from shapquad.coalitions.controls import Control, ControlByGroup, ControlByRow
from shapquad.coalitions.crediting import Movers
from shapquad.coalitions.enumerating import enumerate_pairs
from shapquad.coalitions.sampling import sample_residuals
from shapquad.coalitions.stopping import Pool
from shapquad.core.bending import Bend
from shapquad.core.chunks import Chunk
from shapquad.core.game import Background, GameSpec, Solver
from shapquad.core.guard import Guard
from shapquad.core.pair_games import LANE_BITS, LANES
from shapquad.core.registry import build_game
from shapquad.core.scales import Arrange, Scale, Solution
from shapquad.core.subsets import all_subsets
from shapquad.core.threads import finish_step, in_steps, run_tasks
from shapquad.data.convert import as_dense
from shapquad.errors import TooLargeError
from shapquad.indices import Index, Shapley
from shapquad.lazy import cached_property
from shapquad.models.form import Form

# Times are rough nanoseconds. They come from counts and never from a clock, so that a row always
# goes the same way.
_BEND_PER_PART = 3.0
_ALWAYS_EXACT = 3e7  # if no row of a model can take longer, none is sampled
_LONGEST_EXACT = 1.2e11  # for one row, beyond which relative_error=0 is refused
_LONGEST_SAMPLED = 1e10  # for one row, after which it keeps the errors that it has reached
# A round has at least so many strata, whose twins give a standard error its degrees of freedom.
_FEWEST_STRATA = 96
_MOST_ROWS_TO_VISIT = 256  # a round visits each row of a background this small, and else a sample
_LARGEST_ROUND = 256  # times the first


class _AllSubsets(Solver):
    """Under a bend any players can interact. `BentScale.solve` does the work for all orders at once."""

    def __init__(self, read: Ints, order: int) -> None:
        self.subsets = read[all_subsets(len(read), order)]

    def solve(self, rows: Matrix, pair_weights: Floats | None = None) -> Floats:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Request:
    """A chunk's rows, their raw outputs, and what is to be made of them."""

    rows: Matrix
    ends: Floats
    bend: BendOfRows
    wanted: Wanted
    arrange: Arrange


class BentScale(Scale):
    def __init__(
        self, form: Form, spec: GameSpec, guard: Guard, bend: Bend, relative_error: float
    ) -> None:
        assert spec.background is not None
        self._form, self._spec = form, replace(spec, device="cpu")
        super().__init__(build_game(form, self._spec), guard)
        self._bend, self._relative_error, self._background = bend, relative_error, spec.background
        self._starts, self._n_others = (
            self.game.predict(spec.background.rows),
            len(spec.background.weights),
        )
        self._read = np.unique(spec.players)
        self._visits_all = self._n_others <= _MOST_ROWS_TO_VISIT
        self.numbers_per_row = bend.n_outputs * min(self._n_others, _MOST_ROWS_TO_VISIT)

    def count_subsets(self, order: int) -> int:
        return math.comb(len(self._read), order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return _AllSubsets(self._read, order)

    def check(self, chunk: Chunk, raw: Floats | None = None) -> None:
        """A head may be steep or jump, so it is allowed all that the parts' rounding can do to it."""
        if (head := self._bend.head) is None:
            return super().check(chunk, raw)

        def parts_of(sample: Ints) -> Floats:
            return self.game.predict(chunk.encoded[sample]) if raw is None else raw[sample]

        def slack_of(sample: Ints) -> Floats:
            parts = parts_of(sample)[:, None]
            moves = (
                np.eye(parts.shape[2]) * self._guard.tolerance * (self.game.magnitude + abs(parts))
            )
            with np.errstate(all="ignore"):
                changes = [abs(head(parts + sign * moves) - head(parts)) for sign in (1, -1)]
            return np.nan_to_num(np.fmax(*changes)).sum(axis=1)

        self._guard.check(chunk.inputs, self._head_magnitude, lambda s: head(parts_of(s)), slack_of)

    @cached_property
    def _head_magnitude(self) -> Floats:
        assert self._bend.head is not None
        return abs(self._bend.head(self._starts)).max(keepdims=True)[0]

    def _outputs(self, raw: Floats, offset: Floats | None, y: Floats | None) -> Floats:
        return self._bend(raw[:, None], offset, y)[:, 0]

    def base_values(self, offset: Floats | None, y: Floats | None) -> Floats:
        n_rows = max(1, *(0 if each is None else len(each) for each in (offset, y)))
        step, means = max(1, budgets.CACHE_BYTES // self._starts.nbytes), []
        for first in range(0, n_rows, step):
            own = [None if each is None else each[first : first + step] for each in (offset, y)]
            bent = self._bend(self._starts[None], *own)
            means.append(np.einsum("b,nbk->nk", self._background.weights, bent))
        return np.concatenate(means)

    def solve(
        self, chunk: Chunk, solvers: Sequence[Solver], index: Index, arrange: Arrange
    ) -> Solution:
        def bend(outputs: Floats, rows: Ints) -> Floats:
            return self._bend(
                outputs, *(None if a is None else a[rows] for a in (chunk.offset, chunk.y))
            )

        orders = tuple(solver.subsets.shape[1] for solver in solvers)
        wanted = Wanted(index, orders, self._read, self._bend.n_outputs)
        for is_predicting in in_steps([True, False], [0.0, 1.0]):
            if is_predicting:
                request = _Request(
                    chunk.encoded, self.game.predict(chunk.encoded), bend, wanted, arrange
                )
                self.check(chunk, request.ends)
            elif self._relative_error == 0 or self._longest_row(wanted) <= _ALWAYS_EXACT:
                solution = Solution(arrange(self._enumerate_all(request)), 0.0)
            else:
                solution = self._sample_all(request)
        if not all(np.isfinite(values).all() for values in solution.values):
            raise ValueError(
                "The model's output is NaN or infinite on some mixture of these rows with the "
                "background, so its values are undefined. Look for extreme values in both."
            )
        return solution

    def _pairs(self, request: _Request, rows: Ints, others: Ints) -> BentPairs:
        games = self.game.pair_games(request.rows[rows], self._background.rows[others])
        starts = np.tile(self._starts[others], (len(rows), 1))
        movers = Movers.of(games.matters, self._read)
        return BentPairs(games, movers, request.bend, starts, np.repeat(rows, len(others)))

    def _time_to_enumerate(self, counts: Ints, wanted: Wanted) -> float:
        """For pairs with so many players who matter."""
        costs, n_players = self.game.pair_costs, np.clip(counts, LANE_BITS, 1000)
        crediting = 0.03 * wanted.n_outputs * n_players ** max(wanted.orders)
        each = costs.in_cube + _BEND_PER_PART * self._form.n_outputs + crediting
        return float((costs.pair + each * 2.0**n_players).sum())

    def _longest_row(self, wanted: Wanted) -> float:
        return self._n_others * self._time_to_enumerate(np.array([len(self._read)]), wanted)

    def _pairs_at_once(self, wanted: Wanted) -> int:
        """As many as fit in a task's memory, and take a part of a step to set up."""
        width = 2 * self._spec.n_players + self._form.n_features
        width += wanted.n_outputs * sum(map(self.count_subsets, wanted.orders))
        by_time = budgets.STEP_NANOSECONDS / 8 / self.game.pair_costs.pair
        return max(1, int(min(max(LANES, by_time), budgets.TASK_BYTES / (16 * width))))

    def _batches_of_others(self, wanted: Wanted) -> list[Ints]:
        return np.array_split(
            np.arange(self._n_others), -(-self._n_others // self._pairs_at_once(wanted))
        )

    def _enumerate_all(self, request: _Request) -> list[Floats]:
        wanted, n_rows = request.wanted, len(request.ends)
        if (longest := self._longest_row(wanted)) > _LONGEST_EXACT:
            run_tasks(partial(self._require_few_players, request), range(n_rows))
        size = min(
            self._pairs_at_once(wanted) // self._n_others, int(budgets.STEP_NANOSECONDS / longest)
        )
        batches = np.array_split(np.arange(n_rows), -(-n_rows // max(1, size)))
        found = run_tasks(partial(self._enumerate, request), batches, list(map(len, batches)))
        return [np.concatenate(of_order) for of_order in zip(*found, strict=True)]

    def _require_few_players(self, request: _Request, row: int) -> None:
        time = 0.0
        for others in self._batches_of_others(request.wanted):
            counts = self._pairs(request, np.array([row]), others).movers.counts
            if (time := time + self._time_to_enumerate(counts, request.wanted)) > _LONGEST_EXACT:
                hours = time * self._n_others / (others[-1] + 1) / 3.6e12
                raise TooLargeError(
                    f"Exact values take every coalition of the features that matter, and one row has "
                    f"up to {counts.max():,} of those: 2^{counts.max()} coalitions for a background row, "
                    f"and roughly {hours:.2g} hours in all. Use relative_error=0.01 to sample, or "
                    f"fewer features with groups=."
                )

    def _enumerate(self, request: _Request, rows: Ints) -> list[Floats]:
        """The exact values of these rows."""
        values = request.wanted.zeros(len(rows))
        for others in in_steps(self._batches_of_others(request.wanted)):
            found = enumerate_pairs(self._pairs(request, rows, others), request.wanted)
            for total, by_pair in zip(values, found, strict=True):
                by_row = by_pair.reshape(len(rows), len(others), *total.shape[1:])
                total += np.einsum("b,nbso->nso", self._background.weights[others], by_row)
        return values

    @cached_property
    def _direction(self) -> Floats:
        """The one in which the background's raw outputs vary most."""
        centred = self._starts - self._starts.mean(axis=0)
        return np.linalg.eigh(centred.T @ centred)[1][:, -1]

    @cached_property
    def _ordered(self) -> Ints:
        """The background's rows, so that neighbours have similar outputs for similar reasons."""
        rows, step = (
            self._background.rows,
            budgets.TASK_BYTES // (8 * self._starts.shape[1] * len(self._read)) + 1,
        )
        few = Background(rows[:: -(-self._n_others // 8)], np.ones(1))
        few = replace(few, weights=np.full(few.rows.shape[0], 1 / few.rows.shape[0]))
        solver = build_game(self._form, replace(self._spec, background=few)).solver(
            Shapley(), 1, self._n_others
        )
        reasons = np.concatenate(
            [
                solver.solve(rows[at : at + step]) @ self._direction
                for at in range(0, self._n_others, step)
            ]
        )
        points = np.column_stack(
            [self._starts @ self._direction, reasons[:, np.argsort(-reasons.var(axis=0))[:15]]]
        )
        order, n_cells = np.arange(len(points)), 1
        while 4 * n_cells < len(points):
            cell = np.arange(len(points)) * n_cells // len(points)
            firsts, own = np.searchsorted(cell, np.arange(n_cells)), points[order]
            spread = (
                np.add.reduceat(own**2, firsts)
                - np.add.reduceat(own, firsts) ** 2 / np.bincount(cell)[:, None]
            )
            order, n_cells = (
                order[np.lexsort((own[np.arange(len(own)), spread.argmax(axis=1)[cell]], cell))],
                2 * n_cells,
            )
        return order

    @cached_property
    def _control(self) -> Control:
        if self._visits_all and self.game.weighs_pairs:
            return ControlByRow(self.game, self._background, self._starts)
        return ControlByGroup(
            self._form,
            self._spec,
            self._starts,
            np.argsort(self._starts @ self._direction, kind="stable"),
        )

    @cached_property
    def _strata(self) -> tuple[Ints, Floats]:
        """For a small background, each stratum's row and share. A heavy row makes several."""
        weights = self._background.weights
        counts = np.ceil(_FEWEST_STRATA * weights - 1e-9).astype(np.intp).clip(1)
        return np.repeat(np.arange(len(weights)), counts), np.repeat(weights / counts, counts)

    @cached_property
    def _cumulative_weights(self) -> Floats:
        return np.cumsum(self._background.weights[self._ordered])[:-1]

    def _sample_all(self, request: _Request) -> Solution:
        control, rows = self._control, range(len(request.ends))
        slopes = np.stack(
            run_tasks(lambda row: control.slopes(request.bend, row, request.ends[row]), rows)
        )
        for is_control in in_steps([True, False], [0.1, 0.9]):
            if is_control:
                known = control.values(request.rows, slopes, request.wanted)
            else:
                found = run_tasks(
                    partial(self._solve_row, request, slopes, known), rows, [1.0] * len(rows)
                )
        values, errors, relative_errors = zip(*found, strict=True)
        values, errors = (
            [np.stack(each) for each in zip(*part, strict=True)] for part in (values, errors)
        )
        sampled = [error for error in relative_errors if error is not None]
        return Solution(values, None, errors, max(sampled)) if sampled else Solution(values, 0.0)

    def _solve_row(
        self, request: _Request, slopes: Floats, known: list[Floats], row: int
    ) -> tuple[list[Floats], list[Floats], float | None]:
        """One row's arranged values, their standard errors and, if it was sampled, the worst."""
        wanted, rows, costs = request.wanted, np.array([row]), self.game.pair_costs
        own = [each[row : row + 1] for each in known]
        pool, rng = (
            Pool([each[0] for each in request.arrange(own)]),
            _generator_of(request.rows[rows]),
        )
        per_block = LANES * (costs.in_block + 2 * _BEND_PER_PART * self._form.n_outputs)
        if self._visits_all:
            pairs = self._pairs(request, rows, np.arange(self._n_others))
            exact_time = self._time_to_enumerate(pairs.movers.counts, wanted)
            round_time = 2 * len(self._strata[0]) * per_block
            sample = partial(
                self._visit_all, request, pairs, slopes[row][self._control.group_of], rng, pool
            )
        else:
            exact_time = self._longest_row(wanted)
            round_time = 2 * _FEWEST_STRATA * (costs.pair + per_block)
            sample = partial(self._visit_some, request, row, slopes[row], own[0][0], rng, pool)
        size = n_needed = 1
        while (
            exact_time
            > round_time * (pool.size + n_needed) + costs.pair * self._n_others * self._visits_all
        ):
            sample(size)
            pool.size += size
            ratio = pool.relative_error / self._relative_error
            if not ratio > 1 or pool.size * round_time > _LONGEST_SAMPLED:
                return pool.values, pool.standard_errors, pool.relative_error
            # The variance falls as 1 / size. A little more than that asks for saves further rounds.
            n_needed = math.ceil(pool.size * (1.1 * ratio**2 - 1))
            size = min(n_needed, 4 * pool.size, _LARGEST_ROUND)
            finish_step()
        values = [each[0] for each in request.arrange(self._enumerate(request, rows))]
        return values, [np.zeros_like(each) for each in values], None

    def _visit_all(
        self,
        request: _Request,
        pairs: BentPairs,
        slopes: Floats,
        rng: np.random.Generator,
        pool: Pool,
        n_blocks: int,
    ) -> None:
        """A round in which each stratum is one background row."""
        others, shares = self._strata
        end = request.ends[pairs.rows[0]]
        for strata in self._batches_of_strata(len(others), n_blocks, request.wanted):
            draws = np.repeat(others[strata], 2)
            found = sample_residuals(pairs, request.wanted, slopes, end, draws, n_blocks, rng)
            pool.add_twins(request.arrange(found), shares[strata], n_blocks)
            finish_step()

    def _visit_some(
        self,
        request: _Request,
        row: int,
        slopes: Floats,
        known: Floats,
        rng: np.random.Generator,
        pool: Pool,
        size: int,
    ) -> None:
        """A round in which each stratum is an equal share of the ordered background's weight."""
        wanted, rows, end = request.wanted, np.array([row]), request.ends[row]
        for strata in self._batches_of_strata(n_strata := size * _FEWEST_STRATA, 1, wanted):
            places = (np.repeat(strata, 2) + rng.random(2 * len(strata))) / n_strata
            others = self._ordered[np.searchsorted(self._cumulative_weights, places, "right")]
            pairs, own = self._pairs(request, rows, others), slopes[self._control.group_of[others]]
            draws = np.arange(len(others))
            found = sample_residuals(pairs, wanted, own, end, draws, 1, rng)
            if wanted.index.is_efficient and wanted.orders[0] == 1:
                self._make_add_up(request, row, known, found[0])
            pool.add_twins(request.arrange(found), np.full(len(strata), 1 / n_strata), size)
            finish_step()

    def _make_add_up(self, request: _Request, row: int, known: Floats, draws: Floats) -> None:
        """A draw adds up to its own background row's gap, and should to the mean gap.

        The difference has mean 0, so sharing it out by the size of the `known` values adds no bias.
        """
        rows = np.array([row])
        base = self._background.weights @ request.bend(self._starts[None], rows)[0]
        total = request.bend(request.ends[rows, None], rows)[0, 0] - base - known.sum(axis=0)
        sizes = abs(known).sum(axis=1, keepdims=True)
        shares = sizes / sizes.sum() if sizes.any() else np.full_like(sizes, 1 / len(sizes))
        draws += shares * (total - draws.sum(axis=1))[:, None]

    def _batches_of_strata(self, n_strata: int, n_blocks: int, wanted: Wanted) -> list[Ints]:
        in_cache = budgets.CACHE_BYTES // (2 * 8 * n_blocks * LANES * self._form.n_outputs)
        size = max(1, min(in_cache, self._pairs_at_once(wanted) // 2))
        return np.array_split(np.arange(n_strata), -(-n_strata // size))


def _generator_of(row: Matrix) -> np.random.Generator:
    """Seeded by the row's own numbers, so that the errors of different rows are independent."""
    numbers = (
        np.nan_to_num(as_dense(row).astype(np.float64), nan=math.pi) + 0.0
    )  # one NaN, and one 0
    return np.random.default_rng(int.from_bytes(hashlib.sha256(numbers.tobytes()).digest()))
