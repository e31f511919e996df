"""A run's values for each feature, and its outputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, fits_float32
from shapquad.core import threads
from shapquad.core.run import Accuracy, Run
from shapquad.core.scales import Solution
from shapquad.results.explanation import Explanation

_MOST_RUNS = 4  # of neighbouring columns to copy as slices, since each is a pass over the rows


def explain(run: Run, is_sparse: bool) -> Explanation:
    solvers, accuracy = run.solvers([1]), Accuracy.of(run.model)
    way_out = "Explain fewer rows at a time, or pass sparse=True"
    gathered = Gathered(run, run.n_features, solvers.subsets[0][:, 0], way_out, is_sparse)
    with run.working():
        for rows, solution in run.solve(solvers):
            accuracy.include(solution)
            gathered.add(rows, solution, 0)
    fields = run.result_fields(accuracy)
    fields["values"], fields["standard_errors"] = gathered.arrays()
    return Explanation.of_fields(fields)


def predict(run: Run) -> Floats:
    outputs = np.empty((run.n_rows, run.model.n_outputs))
    with run.working():
        for chunk in run.chunks(run.chunk_rows(1)):
            outputs[chunk.rows] = run.model.scale.predict(chunk)
    return run.model.shaped(outputs)


class Gathered:
    """One array of a result, and its standard errors if it has any, put together from the chunks.

    It has `width` columns, of which the chunks fill `columns`.
    """

    def __init__(
        self, run: Run, width: int, columns: Ints, way_out: str, is_sparse: bool = False
    ) -> None:
        self._make: Callable[[], Any] = partial(
            _Sparse if is_sparse else _Dense, run, width, columns, way_out
        )
        self._values, self._errors, self._dtype = self._make(), None, run.model.dtype

    def add(self, rows: slice, solution: Solution, position: int) -> None:
        """Take the solution's array at this position."""
        if self._dtype == np.float32:
            _require_float32_range(solution.values[position])
        self._values.add(rows, solution.values[position])
        if solution.standard_errors is not None:
            self._errors = self._errors or self._make()
            self._errors.add(rows, solution.standard_errors[position])

    def arrays(self) -> tuple[Any, Any]:
        """The values and the standard errors, shaped for a result."""
        return self._values.whole(), self._errors and self._errors.whole()


def _require_float32_range(values: Floats) -> None:
    largest = max(values.max(initial=0.0), -values.min(initial=0.0))
    if not fits_float32(largest):
        raise ValueError(f"Values of {largest:.1e} do not fit in float32. Use dtype=np.float64.")


class _Dense:
    def __init__(self, run: Run, width: int, columns: Ints, way_out: str) -> None:
        self._array, self._shaped = run.allocate(width, way_out), run.model.shaped
        self._columns = slice(None) if len(columns) == width else columns

    def add(self, rows: slice, chunk: Floats) -> None:
        if chunk.shape == self._array.shape and chunk.flags.c_contiguous:
            self._array = chunk.astype(self._array.dtype, copy=False)
            return
        if chunk.nbytes < budgets.CACHE_BYTES // 4:
            self._array[rows, self._columns] = chunk
            return
        runs = _runs_of_neighbours(self._columns)

        def copy(batch: slice) -> None:
            for own, columns in runs:
                self._array[rows][batch, columns] = chunk[batch, own]

        # On all threads, because first touching the result's memory is slow. Copying a quarter of
        # the cache takes no longer than starting a thread.
        fewest = 1 + budgets.CACHE_BYTES // (4 * max(1, self._array[0].nbytes))
        threads.run_tasks(copy, threads.split_rows(len(chunk), len(chunk), fewest))

    def whole(self) -> Floats:
        return self._shaped(self._array)


def _runs_of_neighbours(columns: slice | Ints) -> list[tuple[slice, slice | Ints]]:
    """Parts of a chunk, and which of the ascending `columns` they go to. Slices copy fastest."""
    if not isinstance(columns, slice):
        cuts = [0, *(np.flatnonzero(np.diff(columns) > 1) + 1).tolist(), len(columns)]
        if len(cuts) <= _MOST_RUNS + 1:
            return [(slice(a, b), slice(columns[a], columns[b - 1] + 1)) for a, b in pairwise(cuts)]
    return [(slice(None), columns)]


class _Sparse:
    """A CSR array or, with an output axis, a three-axis COO array."""

    def __init__(self, run: Run, width: int, columns: Ints, way_out: str) -> None:
        n_outputs, self._has_output_axis = run.model.n_outputs, run.model.has_output_axis
        self._shape, self._width = (run.n_rows, width, n_outputs), width * n_outputs
        flat = (columns[:, None] * n_outputs + np.arange(n_outputs)).reshape(-1)
        self._columns = flat.astype(np.int32 if self._width < 2**31 else np.int64)
        self._parts: list[Any] = []
        self._n_rows, self._dtype = 0, run.model.dtype

    def add(self, rows: slice, chunk: Floats) -> None:
        from scipy.sparse import csr_array

        part = csr_array(chunk.reshape(len(chunk), len(self._columns)), dtype=self._dtype)
        stored = part.data, self._columns[part.indices], part.indptr
        skipped = csr_array((rows.start - self._n_rows, self._width), dtype=self._dtype)
        self._parts += [skipped, csr_array(stored, (len(chunk), self._width))]
        self._n_rows = rows.stop

    def whole(self) -> Any:
        from scipy.sparse import coo_array, csr_array, vstack

        rest = csr_array((self._shape[0] - self._n_rows, self._width), dtype=self._dtype)
        stacked = vstack([*self._parts, rest], format="csr")
        return coo_array(stacked).reshape(self._shape) if self._has_output_axis else stacked
