"""The subsets of features that interact most over a data set."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from shapquad.arrays import Floats
from shapquad.indices import Index


@dataclass(frozen=True, kw_only=True, eq=False)
class SubsetStrengths:
    """The strongest subsets, strongest first.

    Attributes:
        subsets: Sorted tuples of `order` feature positions.
        strengths: Each subset's mean absolute interaction index over the rows, summed over outputs.
        n_rows: How many rows the mean is over.
    """

    subsets: list[tuple[int, ...]]
    strengths: Floats
    feature_names: list[Hashable]
    order: int
    n_rows: int
    index: Index
    scale: str = "prediction"
    inexact_reason: str | None = None
