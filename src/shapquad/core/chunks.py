"""Some rows of a call, ready for the game."""

from __future__ import annotations

from dataclasses import dataclass

from shapquad.arrays import Floats, Matrix
from shapquad.data import Table


@dataclass(frozen=True, eq=False)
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
