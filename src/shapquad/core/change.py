"""Why the mean output moved between two tables: the change in each feature's mean Shapley value.

Those are the Shapley values of one game, in which a coalition is worth how far its mean worth moved
from the one table's rows to the other's.

A formula takes all rows. Where each row needs coalitions, a large table is sampled. The raw values
of all rows, times the bend's slope, are then a control variate, and the rows' outputs another.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.core import threads
from shapquad.core.bending import BentScale
from shapquad.core.chunks import Chunk
from shapquad.core.game import Solver, background_shares
from shapquad.core.run import Accuracy, Run
from shapquad.data.device import on_host
from shapquad.data.label_order import require_same_order
from shapquad.lazy import cached_property
from shapquad.memory import require_memory
from shapquad.results.change import Change
from shapquad.results.summary import frame_library_of

_ALWAYS_WHOLE = 2000  # rows, which take seconds at most on a model of usual size
_FIRST_DRAWS = 500  # enough for a standard error that can be trusted to decide on more
_GROWTH = 4  # of the sample in one round, at most
_SLOPES_PER_ROW = 8  # the bend's slope is averaged over so many of the background's rows


def both(name: str, given: Any) -> tuple[Any, Any]:
    """An argument that the caller gives for each of the two tables, or for neither."""
    if given is None:
        return None, None
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(f"{name} must be a pair, as in {name}=(of_before, of_after).")
    return given[0], given[1]


def change(runs: tuple[Run, Run], weights: tuple[Any, Any], relative_error: float) -> Change:
    if (runs[0].offset is None) != (runs[1].offset is None):
        raise ValueError("Only one of the tables has offsets. Give them for both, or for neither.")
    shares = [_shares(*given) for given in zip(runs, weights, ("before", "after"), strict=True)]
    accuracy, first = Accuracy.of(runs[1].model), runs[0]
    with threads.working(first.n_jobs, first.n_rows + runs[1].n_rows, first.progress):
        steps = threads.in_steps([0, 1], [run.n_rows for run in runs])
        before, after = (
            _MeanValues(runs[at], shares[at], accuracy, relative_error) for at in steps
        )
        # Even a table that is no sample of anything larger is not worth more draws than these.
        most = relative_error**-2 if relative_error else 0.0
        while sampled := [each for each in (before, after) if 0 < each.n_draws < most]:
            error = np.sqrt(before.variance + after.variance).max()
            allowed = relative_error * abs(after.values - before.values).max()
            if error <= allowed:
                break
            growth = min(_GROWTH, max(1.5, (error / allowed) ** 2)) if allowed else _GROWTH
            for each in sampled:
                each.draw(int(np.ceil(min(most, growth * each.n_draws))))

    fields = accuracy.fields(runs[1].model.description["inexact_reason"])
    is_sampled = accuracy.relative_error is not None or bool(before.n_draws or after.n_draws)
    order, shaped = np.argsort(first.layout.place), first.model.shaped
    errors = np.sqrt(before.variance + after.variance)[order]
    if is_sampled:
        counts = [f"{each.n_explained:,} of {each.n_rows:,}" for each in (before, after)]
        what = f"{' and '.join(counts)} rows" if before.n_draws or after.n_draws else "coalitions"
        reasons = [
            runs[1].model.description["inexact_reason"],
            f"sampled from {what}, with standard errors of up to {errors.max():.2g}",
        ]
        fields = {"method": "sampling", "inexact_reason": "; ".join(filter(None, reasons))}
    owners = ["labels"] * (first.y is not None) + ["offsets"] * (first.offset is not None)
    return Change(
        before=shaped(before.output)[()],
        after=shaped(after.output)[()],
        values=shaped((after.values - before.values)[order]),
        standard_errors=shaped(errors) if is_sampled else None,
        base_change=shaped(after.base_value - before.base_value)[()],
        base_name=" and ".join(owners).capitalize() or None,
        feature_names=list(first.layout.feature_names),
        n_rows=(before.n_rows, after.n_rows),
        game=runs[1].model.description["game"],
        method=fields["method"],
        inexact_reason=fields["inexact_reason"],
        library=frame_library_of(first.table),
        **Change.described(runs[1].model.description, first.model.has_output_axis),
    )


def _shares(run: Run, weights: Any, which: str) -> Floats:
    if not run.n_rows:
        raise ValueError(f"The table {which} has no rows, so it has no mean.")
    require_same_order("weights", weights, run.row_index)
    return background_shares(on_host(weights), run.n_rows, "weights", f"the table {which}")


class _MeanValues:
    """One table's weighted means. Features are in the model's order.

    Attributes:
        output, base_value: (outputs,) of all rows.
        values, variance: (features, outputs), the mean values and their sampling variance.
        n_draws: The size of the sample of rows, or 0 if all rows were explained.
    """

    def __init__(self, run: Run, shares: Floats, accuracy: Accuracy, relative_error: float) -> None:
        self._run, self._shares, self._accuracy, self.n_rows = run, shares, accuracy, run.n_rows
        self._shape, model = (run.n_features, run.model.n_outputs), run.model
        self._in_model = np.argsort(run.layout.place)  # each feature of the table's order
        self._gaps = np.empty((run.n_rows, model.n_outputs))  # each output less its base value
        self.output, self.base_value = np.zeros((2, model.n_outputs))
        with threads.set_up():
            for chunk in run.chunks(run.chunk_rows(1)):
                outputs = model.scale.predict(chunk)
                bases = model.scale.base_values(chunk.offset, chunk.y)
                self._gaps[chunk.rows] = outputs - bases
                self.output += shares[chunk.rows] @ outputs
                if chunk.offset is None and chunk.y is None:
                    self.base_value = bases[0]
                else:
                    self.base_value += shares[chunk.rows] @ bases
        self.n_draws = 0
        if model.is_bent and relative_error > 0 and np.count_nonzero(shares) > _ALWAYS_WHOLE:
            self._start_sampling()
        else:
            self._take_all()

    def _take_all(self) -> None:
        run, self.n_draws, self.n_explained = self._run, 0, self.n_rows
        self.values, self.variance = np.zeros((2, *self._shape))
        # Equal rows share their random numbers, so their errors add up as they are.
        errors_of: dict[bytes, Floats] = {}
        solvers = run.solvers([1])
        features = self._in_model[solvers.subsets[0][:, 0]]
        for rows, solution in run.solve(solvers):
            self._accuracy.include(solution)
            self.values[features] += np.einsum("n,nsk->sk", self._shares[rows], solution.values[0])
            for errors in solution.standard_errors or ():
                for share, own in zip(self._shares[rows], errors, strict=True):
                    errors_of[own.tobytes()] = errors_of.get(own.tobytes(), 0.0) + share * own
        self.variance[features] = sum(each**2 for each in errors_of.values())

    def _start_sampling(self) -> None:
        run = self._run
        self._known: dict[int, tuple[Floats, Floats]] = {}  # a row's residuals and their errors
        self._drawn, self._rng = np.zeros(0, np.intp), np.random.default_rng(self._seed())
        self._control, self._chunk_rows = np.zeros(self._shape), run.chunk_rows(2 * run.n_features)
        with threads.set_up():
            for chunk in run.chunks(self._chunk_rows):
                self._control += np.tensordot(self._shares[chunk.rows], self._controls(chunk), 1)
        self.draw(_FIRST_DRAWS)

    def _seed(self) -> Any:
        """Different tables draw independently, so that their variances add. Equal ones cancel."""
        return np.frombuffer((self.output + self._shares @ self._gaps**2).tobytes(), np.uint32)

    @cached_property
    def _raw_solver(self) -> Solver:
        run = self._run
        return run.model.scale.game.solver(run.index, 1, min(run.n_rows, self._chunk_rows))

    def _controls(self, chunk: Chunk) -> Floats:
        """(n, features, outputs): raw values times the bend's slope, where raw values are fast."""
        run, scale = self._run, self._run.model.scale
        assert isinstance(scale, BentScale)
        controls = np.zeros((chunk.inputs.n_rows, *self._shape))
        if not scale.game.has_clauses:
            return controls
        place = run.layout.placement(self._raw_solver)
        raw = place(self._raw_solver.solve(chunk.encoded))
        ends = scale.game.base_value + raw.sum(axis=1)
        controls[:, self._in_model[place.subsets[:, 0]]] = raw @ _slopes(scale, ends, chunk)
        return controls

    def draw(self, count: int) -> None:
        """Enlarge the sample to `count` draws, each of a row with the chance of its weight."""
        if count >= self.n_rows:
            return self._take_all()
        # Residuals and errors are kept, stacked and worked on, in about eight copies.
        n_bytes = 8 * count * self._control.nbytes
        require_memory(n_bytes, f"A sample of {count:,} rows", "Raise relative_error")
        further = self._rng.choice(self.n_rows, count - self.n_draws, p=self._shares)
        self._drawn, self.n_draws = np.append(self._drawn, further), count
        rows, repeats = np.unique(self._drawn, return_counts=True)
        self._explain(np.setdiff1d(rows, list(self._known)))
        residuals, errors = map(np.stack, zip(*(self._known[row] for row in rows), strict=True))
        # The residuals' true mean adds up to a known number. Regressing each on their sum takes out
        # the error that this reveals, and the slopes add up to 1, so the parts then add up too.
        shares, self.n_explained = repeats / count, len(rows)
        mean = np.tensordot(shares, residuals, 1)
        centred = residuals - mean
        sums = centred.sum(axis=1, keepdims=True)
        slopes = np.tensordot(shares, centred * sums, 1)
        sizes = np.tensordot(shares, centred**2, 1)
        # Where the sums are only rounding, those features take the rest that have residuals.
        is_flat = slopes.sum(axis=0) <= 1e-18 * sizes.sum(axis=0)
        slopes = np.where(is_flat, sizes + ~sizes.any(axis=0), slopes)
        slopes /= slopes.sum(axis=0)
        missing = self._shares @ self._gaps - (self._control + mean).sum(axis=0)
        self.values = self._control + mean + slopes * missing
        self.variance = np.tensordot(shares, (centred - slopes * sums) ** 2, 1) / (count - 2)
        # A row's own error does not shrink when the row is drawn again, or an equal row is.
        _, equal = np.unique(errors.reshape(len(rows), -1), axis=0, return_inverse=True)
        together = np.bincount(equal.ravel(), shares)[equal.ravel()]
        self.variance += np.tensordot(shares * (together - 1 / count), errors**2, 1)

    def _explain(self, rows: Ints) -> None:
        whole = self._run
        offset, y = (None if each is None else each[rows] for each in (whole.offset, whole.y))
        run = replace(whole, table=whole.table.rows(rows), row_index=None, offset=offset, y=y)
        residuals, errors = np.zeros((2, len(rows), *self._shape))
        solvers = run.solvers([1])
        features = self._in_model[solvers.subsets[0][:, 0]]
        for own, solution in run.solve(solvers):
            residuals[own, features] = solution.values[0]
            if solution.standard_errors is not None:
                errors[own, features] = solution.standard_errors[0]
        for chunk in run.chunks(self._chunk_rows):
            residuals[chunk.rows] -= self._controls(chunk)
        self._known.update(zip(rows.tolist(), zip(residuals, errors, strict=True), strict=True))


def _slopes(scale: BentScale, ends: Floats, chunk: Chunk) -> Floats:
    """(n, k, outputs): the bend's slope in each raw output, between the background and each row.

    It is the mean of a few chords. Any slope leaves the estimate unbiased.
    """
    starts = scale.starts[np.argsort(scale.starts[:, -1])]
    starts = starts[(2 * np.arange(_SLOPES_PER_ROW) + 1) * len(starts) // (2 * _SLOPES_PER_ROW)]
    middles = (ends[:, None] + starts) / 2
    reaches = np.maximum(abs(ends[:, None] - starts), scale.starts.std(axis=0)) / 2
    slopes = []
    with np.errstate(all="ignore"):
        for along in np.eye(ends.shape[1]):
            moves = reaches * along
            high, low = (
                scale.bend(middles + own, chunk.offset, chunk.y) for own in (moves, -moves)
            )
            slopes.append(((high - low) / (2 * moves.sum(axis=2, keepdims=True))).mean(axis=1))
    return np.nan_to_num(np.stack(slopes, axis=1), posinf=0.0, neginf=0.0)
