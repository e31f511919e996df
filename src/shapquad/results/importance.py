"""Mean absolute values over weighted rows, and their confidence intervals."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table, is_sparse
from shapquad.results.value_arrays import row_blocks


def checked_weights(column: Table) -> Floats:
    """The rows' weights from a table of one column."""
    try:
        weights = column.numbers(np.array([0]), np.float64)[:, 0]
    except ValueError:
        try:  # the command line keeps a CSV file's columns as text
            weights = np.array(list(map(float, column.column(0).astype(str))))
        except ValueError:
            raise ValueError("weights must be numbers.") from None
    if len(faulty := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"weights must be finite and not negative, but the one at position {faulty[0]} is "
            f"{weights[faulty[0]]}."
        )
    return weights


def shares_of(weights: Floats) -> Floats | None:
    """The weights, scaled to sum to 1."""
    if not len(weights):
        return None
    if not weights.any():
        raise ValueError("The weights of these rows are all zero, so they have no mean.")
    scaled = weights / weights.max()  # so that the sum cannot overflow
    return scaled / scaled.sum()


def interval(values: Any, means: Floats, shares: Floats | None, confidence: float) -> Floats:
    """(2, d) bounds on `means`, the mean over the rows of x = |values| summed over any outputs.

    The rows are taken for an independent sample. With shares w and m = 1 / sum(w^2) effective rows,
    the mean's variance is m / (m - 1) * sum(w^2 (x - mean)^2), with m - 1 degrees of freedom.
    """
    from scipy.special import stdtrit

    if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise ValueError(f"confidence must be between 0 and 1, such as 0.95, not {confidence!r}.")
    n_rows = values.shape[0]
    squares = np.full(n_rows, 1 / max(n_rows, 1) ** 2) if shares is None else shares**2
    if np.count_nonzero(squares) < 2 or (effective := 1 / squares.sum()) <= 1:
        return np.full((2, len(means)), np.nan)
    if is_sparse(values):
        from scipy.sparse import csr_array

        stored = values.tocoo()
        sizes = csr_array((np.abs(stored.data), stored.coords[:2]), values.shape[:2], np.float64)
        spread = squares @ sizes.power(2) - 2 * means * (squares @ sizes) + means**2 / effective
    else:
        spread = np.zeros(len(means))
        for block in row_blocks(values):
            sizes = np.atleast_3d(np.abs(values[block])).sum(axis=2)
            spread += squares[block] @ (sizes - means) ** 2
    error = np.sqrt(np.maximum(spread, 0) * effective / (effective - 1))
    reach = stdtrit(effective - 1, (1 + confidence) / 2) * error
    return np.stack([np.maximum(means - reach, 0), means + reach])
