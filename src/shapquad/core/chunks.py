"""Some rows of a call, ready for the game."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats, Matrix
from shapquad.data import Table


@dataclass(eq=False, slots=True)
class Chunk:
    """Consecutive rows of a call.

    Attributes:
        rows: Their positions in the call.
        inputs: The model's inputs, in its order.
        encoded: The form's columns.
        offset: What is added to each row's raw output, (n, 1 or k), or None.
        y: Each row's target, as the scale wants it, or None.
    """

    rows: slice
    inputs: Table
    encoded: Matrix
    offset: Floats | None = None
    y: Floats | None = None


def read_offset(offset: ArrayLike, n_rows: int, n_outputs: int) -> Floats:
    """The caller's offset, checked, as (n_rows, 1 or n_outputs)."""
    given = np.asarray(offset, np.float64)
    if given.shape not in ((), (n_rows,), (n_rows, n_outputs)) or not np.isfinite(given).all():
        raise ValueError(
            f"offset must be finite, with one number for each of the {n_rows} rows or shape "
            f"{(n_rows, n_outputs)}, but it has shape {given.shape}."
        )
    return given if given.ndim == 2 else np.broadcast_to(given, n_rows)[:, None]
