"""Takes the caller's rows through a game, one chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats, Matrix
from shapquad.explainers import cuda
from shapquad.explainers.features import Features, Layout
from shapquad.explainers.forms import build_game
from shapquad.explainers.game import Background, Game, Solver, background_shares
from shapquad.explainers.guard import Guard, require_a_meaningful_sum
from shapquad.explainers.responses import response_of
from shapquad.explainers.workers import Workers
from shapquad.indices import Index
from shapquad.lazy import cached_property
from shapquad.memory import require_memory
from shapquad.models.links import Link
from shapquad.models.products import LogLinearModel, ProductForm
from shapquad.models.sums import FormSum
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.reading import Form, Reading
from shapquad.tables import Table, is_sparse
from shapquad.tables.alignment import require_same_order
from shapquad.tables.device import is_on_device, on_host

# A chunk's columns and values are each held in up to four layouts at once, beside the tables.
_BYTES_PER_CHUNK = 24 * 2**20
# Each solver may keep tables. Three serve values and interactions, or calls of a few sizes.
_SOLVERS_TO_KEEP = 3
# A log-link model's values can dwarf their sum, and exp(x) is off by x roundings, up to about 700.
_ROUNDING_OF_A_VALUE = 1e-13


@dataclass(frozen=True, eq=False)
class Request:
    """One call's rows.

    Attributes:
        row_index: The pandas index of the caller's rows, or None.
        inputs: The model's inputs, in its order.
        offset: What is added to each row's raw output, (n, 1 or k), or None.
        y: Each row's target, as the response wants it, or None.
    """

    table: Table
    row_index: Any
    layout: Layout
    inputs: Table
    offset: Floats | None
    y: Floats | None


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some of a request's rows, with `encoded` as the game reads them."""

    rows: slice
    inputs: Table
    encoded: Matrix
    offset: Floats | None
    y: Floats | None


class Engine:
    """A model, its background and the scale to explain. It pickles without what it can rebuild.

    Attributes:
        response: The rescaling that the scale needs, or None if the game itself is on it.
    """

    def __init__(
        self,
        reading: Reading,
        features: Features,
        background: Table | None,
        weights: ArrayLike | None,
        output: str,
        tolerance: float | None,
        is_guarded: bool,
        device: str,
        n_threads: int,
    ) -> None:
        self.device, self._is_guarded = device, is_guarded
        self.reading, self.features, self._tolerance = reading, features, tolerance
        # Where the response is a game of its own, the link only turns offsets into factors.
        self._offset_link: Link | None = None
        if output == "response" and reading.exact_response is not None:
            assert isinstance(reading.link, Link)
            self.reading, self._offset_link = reading.exact_response, reading.link
            self.response = None
        else:
            self.response = response_of(reading, output)
        self._guard = Guard(self.reading, is_guarded)
        self._solvers: dict[tuple[Index, int, int], Solver] = {}
        self._background: Background | None = None
        if background is None and weights is not None:
            raise ValueError("background_weights were given without a background.")
        to_check = None if background is None else self._take_background(background, weights)
        self.game = self._build_game(n_threads)
        if to_check is not None:
            self.check(to_check)

    def _take_background(self, background: Table, weights: ArrayLike | None) -> Chunk:
        inputs = self.features.layout(background, "background").inputs(background)
        shares = background_shares(on_host(weights), inputs.n_rows)
        if not shares.all():
            inputs, shares = inputs.rows(np.flatnonzero(shares)), shares[shares > 0]
        if isinstance(self.reading.form, TreeEnsemble):
            n_bytes = 8 * inputs.n_rows * len(self.reading.sources)
            require_memory(2 * n_bytes, "This background", "Use a sample of its rows")
        self._background = Background(self.reading.encode(inputs.snapshot()), shares)
        return Chunk(slice(None), inputs, self._background.rows, None, None)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_solvers": {}}
        return {name: value for name, value in state.items() if name not in ("game", "_references")}

    @cached_property
    def game(self) -> Game:
        """After unpickling, on one thread, since a cluster's tasks share their machine."""
        return self._build_game(1)

    def _build_game(self, n_threads: int) -> Game:
        players, n_players = self.features.of_column, self.features.n_players
        given = self.reading.form, players, n_players, self._background, self._tolerance
        with Workers(n_threads) as workers:
            if self.device == "cuda":
                return cuda.build_game(*given, workers, self._is_guarded)
            return build_game(*given, workers)

    @property
    def n_outputs(self) -> int:
        return (self.response or self.reading.form).n_outputs

    @cached_property
    def _references(self) -> tuple[Floats, Floats]:
        """The raw outputs from which a response is rescaled, and their weights."""
        if self._background is None:
            return self.game.base_value[None], np.ones(1)
        return self.game.predict(self._background.rows, Workers()), self._background.weights

    def request(self, table: Table, row_index: Any, offset: ArrayLike | None, y: Any) -> Request:
        layout, offset, y = self.features.layout(table), on_host(offset), on_host(y)
        require_same_order("offset", offset, row_index)
        require_same_order("y", y, row_index)
        targets = None if self.response is None else self.response.targets(y, table.n_rows)
        if targets is None and y is not None:
            raise ValueError('y is used only with output="log_loss".')
        inputs = layout.inputs(table)
        return Request(table, row_index, layout, inputs, self._offset(offset, table), targets)

    def _offset(self, offset: ArrayLike | None, table: Table) -> Floats | None:
        if offset is None:
            return None
        given, form = np.asarray(offset, np.float64), self.reading.form
        n_rows, n_outputs = table.n_rows, form.n_outputs
        if given.shape not in ((), (n_rows,), (n_rows, n_outputs)) or not np.isfinite(given).all():
            raise ValueError(
                f"offset must be finite, with one number for each of the {n_rows} rows or shape "
                f"{(n_rows, n_outputs)}, but it has shape {given.shape}."
            )
        by_row = given if given.ndim == 2 else np.broadcast_to(given, n_rows)[:, None]
        if self.reading.offset_replaces_base and isinstance(form, TreeEnsemble):
            return by_row - form.base_value
        return by_row

    def chunk_rows(self, request: Request, numbers_per_row: int) -> int:
        """How many rows to take at once, if each gives `numbers_per_row` for each raw output."""
        n_columns, native = len(self.reading.sources), request.inputs.native
        if is_sparse(native) and isinstance(self.reading.form, ProductForm):  # stays sparse
            n_columns = 2 * native.nnz // max(1, request.table.n_rows)
        if self.response is not None:
            numbers_per_row += 4 * len(self._references[1])  # slopes, and what they are made from
        width = 1 + n_columns + numbers_per_row * self.reading.form.n_outputs
        return max(1, _BYTES_PER_CHUNK // (8 * width))

    def chunks(self, request: Request, size: int) -> Iterator[Chunk]:
        """Near-equal chunks of at most `size` rows."""
        n_rows = request.table.n_rows
        n_chunks = -(-n_rows // size)
        for number in range(n_chunks):
            rows = slice(n_rows * number // n_chunks, n_rows * (number + 1) // n_chunks)
            inputs = request.inputs if n_chunks == 1 else request.inputs.rows(rows)
            offset, y = (None if a is None else a[rows] for a in (request.offset, request.y))
            yield Chunk(rows, inputs, self._encode(inputs), offset, y)

    def _is_on_device(self, inputs: Table) -> bool:
        return self.device == "cuda" and is_on_device(inputs.native)

    def _encode(self, inputs: Table) -> Matrix:
        encode = self.reading.encode
        return cuda.encode(inputs, encode) if self._is_on_device(inputs) else encode(inputs)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        """A solver for chunks of about `n_rows` rows. Calls of a similar size share one."""
        key = index, order, 1 << max(1, n_rows - 1).bit_length()
        solvers = self._solvers
        if key not in solvers:  # replaced whole, so that other threads never see it change
            kept = list(solvers.items())[1 - _SOLVERS_TO_KEEP :]
            self._solvers = solvers = dict([*kept, (key, self.game.solver(*key))])
        return solvers[key]

    def passes(self, n_solvers: int) -> int:
        """How many times `solve` advances each row."""
        if self.response is None:
            return n_solvers
        has_weights = self.response.mixes and self._background is not None
        return 1 + n_solvers * (self.response.n_outputs if has_weights else 1)

    def solve(
        self, chunk: Chunk, solvers: Sequence[Solver], index: Index, workers: Workers
    ) -> tuple[list[Floats], float]:
        """Each solver's (n, subsets, outputs) values on the explained scale, after the guard.

        Also returns a bound on their quadrature error.
        """
        bound = max(solver.error_bound(chunk.encoded) for solver in solvers)
        if self.response is not None:
            raw = self.game.predict(chunk.encoded, workers)
            self.check(chunk, raw)
            rescaled = [self._rescaled(chunk, solver, raw, workers) for solver in solvers]
            return [values for values, _ in rescaled], bound and bound * rescaled[0][1]
        values = [solver.solve(chunk.encoded, workers) for solver in solvers]
        if index.is_efficient and solvers[0].subsets.shape[1] == 1:
            if _has_log_link(self.reading.form):
                require_a_meaningful_sum(values[0], self.game.magnitude)
            self.check(chunk, values=values[0], solver=solvers[0])
        else:
            self.check(chunk)
        if self._offset_link is not None and chunk.offset is not None:
            factors = self._offset_link(chunk.offset)[:, None]
            return [each * factors for each in values], bound and bound * float(factors.max())
        return values, bound

    def _rescaled(
        self, chunk: Chunk, solver: Solver, raw: Floats, workers: Workers
    ) -> tuple[Floats, float]:
        """The values, and at most how many times that magnifies an error in the raw ones."""
        response, (references, weights) = self.response, self._references
        assert response is not None
        offset = 0.0 if chunk.offset is None else chunk.offset[:, None]
        start, end = references[None] + offset, raw[:, None] + offset
        unscaled = solver.solve(chunk.encoded, workers) if self._background is None else None
        parts, gain = [], 0.0
        for output in range(response.n_outputs if response.mixes else 1):
            slopes = response.slopes(start, end, chunk.y, output) * weights[:, None]
            gain = max(gain, float(abs(slopes).sum(axis=(1, 2) if response.mixes else 1).max()))
            if unscaled is None:
                part = solver.solve(chunk.encoded, workers, slopes)
            else:
                part = unscaled * slopes
            parts.append(part.sum(axis=2, keepdims=True) if response.mixes else part)
        return np.concatenate(parts, axis=2), gain

    def check(
        self,
        chunk: Chunk,
        raw: Floats | None = None,
        values: Floats | None = None,
        solver: Solver | None = None,
    ) -> None:
        """Run the guard on the raw outputs, on the sums of `solver`'s values, or on predictions."""
        if (sample := self._guard.sample(chunk.inputs)) is None:
            return
        slack: float | Floats = 0.0
        if values is not None and solver is not None:
            ours = self.game.base_value + values[sample].sum(axis=1)
            slack = _ROUNDING_OF_A_VALUE * abs(values[sample]).sum(axis=1)
            slack += len(solver.subsets) * solver.error_bound(chunk.encoded[sample])
        else:
            ours = (
                self.game.predict(chunk.encoded[sample], Workers()) if raw is None else raw[sample]
            )
        inputs = chunk.inputs
        if self._is_on_device(inputs):  # the model's library gets the sample on the host
            inputs, sample = inputs.rows(sample), np.arange(len(sample))
        self._guard.check(inputs, sample, ours, self.game.magnitude, slack)

    def scaled(self, raw: Floats, offset: Floats | None, y: Floats | None) -> Floats:
        """The explained scale, from (n, m, k) outputs of the game."""
        if offset is not None and self._offset_link is not None:
            return raw * self._offset_link(offset)[:, None]
        shifted = raw if offset is None else raw + offset[:, None]
        return shifted if self.response is None else self.response(shifted, y)

    def base_values(self, offset: Floats | None, y: Floats | None) -> Floats:
        """The value of the empty coalition on the explained scale, (n or 1, outputs)."""
        if self.response is None:
            return self.scaled(self.game.base_value[None, None], offset, y)[:, 0]
        references, weights = self._references
        return np.einsum("b,nbk->nk", weights, self.scaled(references[None], offset, y))


def _has_log_link(form: Form) -> bool:
    forms = [part.form for part in form.parts] if isinstance(form, FormSum) else [form]
    return any(isinstance(each, LogLinearModel) for each in forms)
