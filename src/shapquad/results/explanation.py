"""One value for each row and feature."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from shapquad.arrays import Floats
from shapquad.indices import Index


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What was explained, and how.

    Attributes:
        base_values: The value of the empty coalition plus any offset, `(n,)` or `(n, k)`.
        data: The explained columns as the caller gave them: an array, CSR array or data frame.
        feature_names: One name for each feature: a column's own, a group's, or "x0", "x1", ...
        feature_columns: The positions in `data` of each feature's columns, or None if feature j
            is column j.
        output_names: Class labels or target names. Without an output axis, the one class or
            target that is explained, or None.
        is_classifier: Whether `output_names` are class labels.
        row_index: The pandas index of the rows, or None.
        game: "path-dependent", "interventional" or "factor-dropping".
        index: The index that weighs the coalitions.
        output: "raw", "response" or "log_loss".
        scale: What the explained output is, in words: "log-odds", "probability", ...
        inexact_reason: Why the numbers are not the stated game's exact values, or None.
        error_bound: A proven bound on the quadrature error of any value; 0 for an exact rule.
    """

    base_values: Floats
    data: Any
    feature_names: list[Hashable]
    feature_columns: list[tuple[int, ...]] | None = None
    output_names: list[Hashable] | None = None
    is_classifier: bool = False
    row_index: Any = None
    game: str
    index: Index
    output: str = "raw"
    scale: str = "prediction"
    inexact_reason: str | None = None
    error_bound: float = 0.0

    @property
    def exact(self) -> bool:
        """Whether the numbers are the stated game's exact values, up to float64 rounding."""
        return self.inexact_reason is None


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation(Result):
    """Each feature's value in each row.

    Attributes:
        values: `(n, d)` or `(n, d, k)` float64. On request a SciPy sparse array of that shape.
        standard_errors: Shaped like `values` if those are sampled, else None.
    """

    values: Any
    standard_errors: Floats | None = None
