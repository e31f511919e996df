"""One call of an explainer: its solvers, its threads, and the arrays that its chunks go into."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.explainers.engine import Chunk, Engine, Request
from shapquad.explainers.workers import Workers, thread_count
from shapquad.indices import Index
from shapquad.memory import require_memory
from shapquad.models.links import Identity, NoResponse, Sigmoid
from shapquad.readers.reading import Reading

_RESCALED = (
    "the {scale} is not additive, so the raw values are rescaled {how}; they add up, but are not "
    "the {scale}'s own exact values"
)
# A listed subset is a Python tuple, a row of players, and its place in a few sorted copies.
_BYTES_PER_SUBSET = 200
# Copying less into the result takes no longer than starting a thread for it.
_FEWEST_BYTES_TO_COPY = 2**18


@dataclass(frozen=True, eq=False)
class Settings:
    """What all of an explainer's results have in common."""

    fields: dict[str, Any]
    has_output_axis: bool

    @classmethod
    def of(cls, engine: Engine, reading: Reading, output: str) -> Settings:
        response, reasons = engine.response, [engine.reading.inexact_reason]
        scale = reading.scale if output == "raw" else reading.response_scale
        if response is not None:
            has_background = engine.game.name == "interventional"
            how = "for each background row" if has_background else "from the base value"
            scale = response.scale
            reasons.append(_RESCALED.format(scale=scale, how=how))
        is_one_loss = output == "log_loss" and engine.n_outputs == 1
        names = None if is_one_loss else reading.output_names
        # Results show two class outputs as one, which is right only if they are one target's.
        is_two_targets = reading.form.n_outputs == 2 and len(reading.classes or ()) != 2
        fields = {
            "output_names": names,
            "is_classifier": reading.is_classifier and not is_one_loss and not is_two_targets,
            "classes": reading.classes,
            "class_total": _class_total(reading, output),
            "game": engine.game.name,
            "output": output,
            "scale": scale,
            "inexact_reason": "; ".join(filter(None, reasons)) or None,
        }
        return cls(fields, reading.form.has_output_axis and not is_one_loss)

    @property
    def output_names(self) -> list[Hashable] | None:
        """A list of the caller's own."""
        names = self.fields["output_names"]
        return None if names is None else list(names)

    def shaped(self, values: Floats) -> Floats:
        """`values` without their last axis, if the model has no output axis."""
        return values if self.has_output_axis else values[..., 0]


def _class_total(reading: Reading, output: str) -> float | None:
    """What the explained outputs of two classes add up to, if the one mirrors the other."""
    if output == "raw" and isinstance(reading.link, Sigmoid | NoResponse):
        return 0.0
    is_response = output == "response" or (output == "raw" and isinstance(reading.link, Identity))
    return 1.0 if is_response and reading.is_classifier else None


class Call:
    """Runs one request. `plan` comes before `solve`, and `fields` after the chunks are consumed."""

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        request: Request,
        index: Index,
        n_jobs: int | None,
        progress: bool | None,
    ) -> None:
        self.engine, self.settings, self.request, self.index = engine, settings, request, index
        self._n_jobs, self._progress = n_jobs, progress
        self.n_rows, self.n_features = request.table.n_rows, engine.features.count
        self._base_values = np.empty((self.n_rows, engine.n_outputs))
        self.error_bound = 0.0

    def chunks(self, size: int, passes: int) -> Iterator[tuple[Chunk, Workers]]:
        """Chunks of at most `size` rows, with the threads that take each row `passes` times."""
        with Workers(thread_count(self._n_jobs), self.n_rows, self._progress, passes) as workers:
            self._workers = workers
            for chunk in self.engine.chunks(self.request, size):
                self._base_values[chunk.rows] = self.engine.base_values(chunk.offset, chunk.y)
                yield chunk, workers

    def plan(self, orders: Sequence[int], way_out: str = "", keeps_rows: bool = True) -> list[Ints]:
        """Get ready for these orders, and return the subsets of features that each will fill."""
        engine = self.engine
        # The highest order first, which is the one to be refused before any other is listed.
        n_subsets = sum(engine.game.count_subsets(order) for order in reversed(orders))
        if orders[-1] > 1:
            n_kept = self.n_rows if keeps_rows else 1
            require_memory(
                n_subsets * (_BYTES_PER_SUBSET + 8 * n_kept * engine.n_outputs),
                f"Up to {n_subsets:,} interactions of order {orders[-1]} for {n_kept:,} rows",
                way_out,
            )
        self._size = engine.chunk_rows(self.request, n_subsets)
        n_rows = min(self._size, self.n_rows)
        self._solvers = [engine.solver(self.index, order, n_rows) for order in orders]
        self._placements = [self.request.layout.placement(each) for each in self._solvers]
        return [placement.subsets for placement in self._placements]

    def solve(self) -> Iterator[tuple[slice, list[Floats]]]:
        """Each chunk's rows, and its (n, subsets, outputs) values for each order."""
        for chunk, workers in self.chunks(self._size, self.engine.passes(len(self._solvers))):
            values, bound = self.engine.solve(chunk, self._solvers, self.index, workers)
            self.error_bound = max(self.error_bound, bound)
            yield chunk.rows, [p(each) for p, each in zip(self._placements, values, strict=True)]

    def predict(self) -> Floats:
        engine = self.engine
        outputs = np.empty_like(self._base_values)
        for chunk, workers in self.chunks(engine.chunk_rows(self.request, 1), 1):
            raw = engine.game.predict(chunk.encoded, workers)
            engine.check(chunk, raw)
            outputs[chunk.rows] = engine.scaled(raw[:, None], chunk.offset, chunk.y)[:, 0]
        return self.settings.shaped(outputs)

    def allocate(self, width: int, way_out: str) -> Floats:
        """(n, width, outputs) zeros, or a refusal."""
        shape = (self.n_rows, width, self.engine.n_outputs)
        what = f"{width:,} values for each of {self.n_rows:,} rows"
        require_memory(8 * shape[0] * shape[1] * shape[2], what, way_out)
        return np.zeros(shape)

    def gather(
        self,
        chunks: Iterable[tuple[slice, Floats]],
        width: int,
        way_out: str,
        columns: Ints | None = None,
    ) -> Floats:
        """One array of `width` columns from the chunks, which fill `columns` or else all."""
        values = self.allocate(width, way_out)
        fills_all = columns is None or len(columns) == width

        def copy(chunk: Floats, target: Floats, run: slice) -> None:
            target[run, slice(None) if fills_all else columns] = chunk[run]

        for rows, chunk in chunks:
            if fills_all and len(chunk) == self.n_rows and chunk.flags.c_contiguous:
                values = chunk  # the zeros were never touched, so they cost nothing
            else:  # on all threads, because first touching the result's memory is slow
                fewest = 1 + _FEWEST_BYTES_TO_COPY // max(1, values[0].nbytes)
                runs = self._workers.split_rows(len(chunk), len(chunk), fewest)
                self._workers.map(partial(copy, chunk, values[rows]), runs)
        return self.settings.shaped(values)

    def gather_sparse(self, features: Ints) -> Any:
        """The features' values as a CSR array or, with an output axis, a three-axis COO array."""
        from scipy.sparse import coo_array, csr_array, vstack

        n_outputs = self.engine.n_outputs
        width = self.n_features * n_outputs
        columns = (features[:, None] * n_outputs + np.arange(n_outputs)).reshape(-1)
        parts = [csr_array((0, width))]
        for _, [values] in self.solve():
            part = csr_array(values.reshape(len(values), len(columns)))
            indices = columns.astype(np.int32 if width < 2**31 else np.int64)[part.indices]
            parts.append(csr_array((part.data, indices, part.indptr), (len(values), width)))
        stacked = vstack(parts, format="csr")
        if not self.settings.has_output_axis:
            return stacked
        return coo_array(stacked).reshape(self.n_rows, self.n_features, n_outputs)

    def fields(self) -> dict[str, Any]:
        """What every kind of result holds."""
        layout, table = self.request.layout, self.request.table
        return {
            **self.settings.fields,
            "output_names": self.settings.output_names,
            "base_values": self.settings.shaped(self._base_values),
            "data": layout.data(table),
            "feature_names": list(layout.feature_names),
            "feature_columns": layout.feature_columns and list(layout.feature_columns),
            "row_index": copy.deepcopy(self.request.row_index),
            "index": self.index,
            "error_bound": self.error_bound,
        }
