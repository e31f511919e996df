"""A run's values for each feature, and its outputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints
from shapquad.core import threads
from shapquad.core.run import Run
from shapquad.results.explanation import Explanation


def explain(run: Run, is_sparse: bool) -> Explanation:
    solvers, bound = run.solvers([1]), 0.0
    features = solvers.subsets[0][:, 0]
    if is_sparse:
        parts = []
    else:
        values = run.allocate(run.n_features, "Explain fewer rows at a time, or pass sparse=True")
    with run.working():
        for rows, solution in run.solve(solvers):
            bound = max(bound, solution.error_bound)
            if is_sparse:
                parts.append(_as_sparse(solution.values[0], features, run.n_features))
            else:
                values = with_chunk(values, rows, solution.values[0], features)
    return Explanation(
        values=_stacked(run, parts) if is_sparse else run.model.shaped(values),
        error_bound=bound,
        **run.result_fields(),
    )


def predict(run: Run) -> Floats:
    outputs = np.empty((run.n_rows, run.model.n_outputs))
    with run.working():
        for chunk in run.chunks(run.chunk_rows(1)):
            outputs[chunk.rows] = run.model.scale.predict(chunk)
    return run.model.shaped(outputs)


def with_chunk(values: Floats, rows: slice, chunk: Floats, columns: Ints | None = None) -> Floats:
    """`values` with `chunk` in these rows and columns. A chunk that is all of it is not copied."""
    fills_all = chunk.shape[1] == values.shape[1]
    if fills_all and len(chunk) == len(values) and chunk.flags.c_contiguous:
        return chunk

    def copy(batch: slice) -> None:
        values[rows][batch, slice(None) if fills_all else columns] = chunk[batch]

    # On all threads, because first touching the result's memory is slow. Copying a quarter of the
    # cache takes no longer than starting a thread.
    fewest = 1 + budgets.CACHE_BYTES // (4 * max(1, values[0].nbytes))
    threads.run_tasks(copy, threads.split_rows(len(chunk), len(chunk), fewest))
    return values


def _as_sparse(values: Floats, features: Ints, n_features: int) -> Any:
    """A CSR array of (n, features, k) values, with a column for each feature and output."""
    from scipy.sparse import csr_array

    n_rows, _, n_outputs = values.shape
    width = n_features * n_outputs
    columns = (features[:, None] * n_outputs + np.arange(n_outputs)).reshape(-1)
    part = csr_array(values.reshape(n_rows, len(columns)))
    indices = columns.astype(np.int32 if width < 2**31 else np.int64)[part.indices]
    return csr_array((part.data, indices, part.indptr), (n_rows, width))


def _stacked(run: Run, parts: list[Any]) -> Any:
    """One CSR array or, with an output axis, a three-axis COO array."""
    from scipy.sparse import coo_array, csr_array, vstack

    shape = run.n_rows, run.n_features, run.model.n_outputs
    stacked = vstack([csr_array((0, shape[1] * shape[2])), *parts], format="csr")
    return coo_array(stacked).reshape(shape) if run.model.has_output_axis else stacked
