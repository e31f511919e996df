"""The few array operations that results need, for dense and sparse values alike."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, fits_float32
from shapquad.data import is_sparse
from shapquad.data.convert import as_dense
from shapquad.results.selection import Positions

# Up to here, repeated argmax beats sorting each row.
_FEW = 16


def take_along(values: Any, axis: int, where: Positions | int) -> Any:
    """Index one axis; an integer drops it."""
    key = (slice(None),) * (axis % values.ndim) + (where,)
    if not is_sparse(values):
        return values[key]
    folded = folded_rows(values)
    columns = np.arange(folded.shape[1]).reshape(values.shape[1:])
    if axis == 0:
        folded = folded[where]
    else:
        columns = columns[key[1:]]
        folded = folded[:, columns.ravel()]
    return unfolded(folded, columns.shape)


def folded_rows(values: Any) -> Any:
    """SciPy indexes CSR quickly, but CSR has two axes only: fold the outputs into the columns."""
    return values.reshape(values.shape[0], math.prod(values.shape[1:])).tocsr()


def entries_at(values: Any, coordinates: tuple[Ints, ...]) -> Floats:
    """The entries at these coordinates, which are one flat array for each axis."""
    if not is_sparse(values):
        return values[coordinates]
    columns = np.ravel_multi_index(coordinates[1:], values.shape[1:])
    return folded_rows(values)[coordinates[0], columns] if len(columns) else np.zeros(0)


def times(values: Any, factor: float) -> Any:
    """`factor * values`, without any -0.0."""
    if values.dtype == np.float32 and factor and values.size:
        largest = abs(factor) * max(float(values.max()), -float(values.min()))
        if not (fits_float32(largest) and fits_float32(abs(factor))):
            raise ValueError(
                f"Multiplied by {factor:g}, these values do not fit in float32. Explain them with "
                f"dtype=np.float64."
            )
    return values * factor if is_sparse(values) else values * factor + 0.0


def placed_sum(terms: list[tuple[Any, Ints]], n_features: int) -> Any:
    """The sum of arrays, each given with its features' places. It is sparse if all of them are.

    It has the narrowest of their float types, as it is no more precise than that.
    """
    dtype = min(
        (np.result_type(own.dtype, np.float32) for own, _ in terms), key=lambda t: t.itemsize
    )
    n_rows, _, *outputs = terms[0][0].shape
    shape = (n_rows, n_features, *outputs)
    if not all(is_sparse(values) for values, _ in terms):
        total = np.zeros(shape, dtype)
        for values, places in terms:
            total[:, places] += values.toarray() if is_sparse(values) else values
        return total
    from scipy.sparse import csr_array

    width = math.prod(outputs)
    folded = csr_array((n_rows, n_features * width))
    for values, places in terms:
        stored = folded_rows(values).tocoo()
        columns = places[stored.col // width] * width + stored.col % width
        folded = folded + csr_array((stored.data, (stored.row, columns)), folded.shape)
    folded = folded.astype(dtype, copy=False)
    return unfolded(folded, shape[1:])


def stacked(arrays: list[Any], lengths: list[int]) -> Any:
    """Arrays row after row, with zeros for any that is None. It is sparse if all the others are."""
    if not (given := [array for array in arrays if array is not None]):
        return None
    shape, dtype = given[0].shape[1:], np.result_type(*(array.dtype for array in given))
    if not all(map(is_sparse, given)):
        whole = np.zeros((sum(lengths), *shape), dtype)
        for array, stop, length in zip(arrays, np.cumsum(lengths), lengths, strict=True):
            if array is not None:
                whole[stop - length : stop] = as_dense(array)
        return whole
    from scipy.sparse import csr_array, vstack

    parts = [
        csr_array((length, math.prod(shape)), dtype=dtype) if array is None else folded_rows(array)
        for array, length in zip(arrays, lengths, strict=True)
    ]
    return unfolded(vstack(parts, format="csr"), shape)


def unfolded(folded: Any, shape: tuple[int, ...]) -> Any:
    """The reverse of `folded_rows`, for rows of this shape."""
    return folded.tocoo().reshape(folded.shape[0], *shape) if shape[1:] else folded


def mean_absolute(values: Any, shares: Floats | None = None) -> Floats:
    """The mean of |values| over the rows, weighted by any `shares`; zeros if there are no rows."""
    total = np.zeros(values.shape[1:])
    if is_sparse(values):
        stored = values.tocoo()
        weights = 1.0 if shares is None else shares[stored.coords[0]]
        np.add.at(total, stored.coords[1:], np.abs(stored.data) * weights)
    else:
        for block in row_blocks(values):
            sizes = np.abs(values[block])
            if shares is None:
                total += sizes.sum(axis=0, dtype=np.float64)
            else:
                total += np.tensordot(shares[block], sizes, 1)
    return total / max(values.shape[0], 1) if shares is None else total


def sum_over_features(values: Any) -> Floats:
    """The sum over axis 1."""
    if not is_sparse(values):
        return np.einsum("nd...->n...", values, dtype=np.float64)
    stored = values.tocoo()
    total = np.zeros((values.shape[0], *values.shape[2:]))
    np.add.at(total, (stored.coords[0], *stored.coords[2:]), stored.data)
    return total


def descending(sizes: Floats | Ints) -> Ints:
    """Positions from the largest size down; ties keep their order."""
    return np.argsort(-sizes, kind="stable")


def largest_per_row(values: Any, top: int, score: np.ufunc) -> tuple[Ints, Floats]:
    """Each row's `top` columns by `score(value)` and their values, both `(n, top)`.

    Only positive scores count. Places left over hold column -1 and value 0.
    """
    columns = np.full((values.shape[0], top), -1)
    chosen = np.zeros(columns.shape)
    if is_sparse(values):
        stored = values.tocoo()
        order = np.lexsort((stored.col, -score(stored.data), stored.row))
        rows = stored.row[order]
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        kept = places < top
        columns[rows[kept], places[kept]] = stored.col[order[kept]]
        chosen[rows[kept], places[kept]] = stored.data[order[kept]]
    else:
        width = min(top, values.shape[1])
        for block in row_blocks(values):
            columns[block, :width] = best = _best_columns(score(values[block], order="C"), width)
            chosen[block, :width] = np.take_along_axis(values[block], best, axis=1)
    counts = score(chosen) > 0
    return np.where(counts, columns, -1), np.where(counts, chosen, 0.0)


def _best_columns(scores: Floats, top: int) -> Ints:
    if top > _FEW:
        return descending(scores)[:, :top]
    best = np.empty((len(scores), top), dtype=np.intp)
    for place in range(top):
        best[:, place] = scores.argmax(axis=1)
        scores[np.arange(len(scores)), best[:, place]] = -np.inf
    return best


def row_blocks(values: Floats) -> list[slice]:
    """Slices of rows, each of which fits in the cache together with one temporary copy."""
    step = max(1, budgets.CACHE_BYTES // (2 * 8 * max(1, math.prod(values.shape[1:]))))
    return [slice(start, start + step) for start in range(0, len(values), step)]
