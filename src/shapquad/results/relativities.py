"""Read values on a log scale as factors: exp(base + a + b) = exp(base) * exp(a) * exp(b)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shapquad.arrays import Floats
from shapquad.results.result import Result

_LARGEST_EXPONENT = 700.0  # exp overflows a little later
# No price or odds is e^100, so a scale that reaches 100 holds something else, such as points.
_LARGEST_PLAUSIBLE_EXPONENT = 100.0


@dataclass(frozen=True)
class Units:
    """How a table or a plot shows a result's numbers: as they are, or as relativities."""

    result: Result
    are_relativities: bool

    def __post_init__(self) -> None:
        if self.are_relativities and self.result.log_rate == 0:
            raise ValueError(
                f"Relativities are exp(value), so they need a log scale, which "
                f"{self.result.scale!r} is not. Explain a log-link or logistic model with "
                f'output="raw".'
            )

    @property
    def rate(self) -> float:
        return self.result.log_rate or 1.0

    def label(self, scale: str) -> str:
        """What the shown numbers are, if the result's are `scale`."""
        factor = "" if self.rate == 1 else f"{self.rate:g} * "
        return f"exp({factor}{scale})" if self.are_relativities else scale

    def values(self, values: Floats) -> Floats:
        """Values, base values or outputs as they are shown."""
        if not self.are_relativities:
            return values
        is_known = self.result.log_rate is not None
        largest = abs(self.rate) * np.abs(values).max(initial=0.0)
        if largest > (_LARGEST_EXPONENT if is_known else _LARGEST_PLAUSIBLE_EXPONENT):
            raise ValueError(
                f"Relativities are exp(value), and exp({largest:,.0f}) is too large to be one."
                + ("" if is_known else f" {self.result.scale!r} does not look like a log scale.")
            )
        return np.exp(self.rate * values)

    def errors(self, values: Floats, errors: Floats) -> Floats:
        """The standard errors of the shown values. To first order, exp(v + e) = exp(v) (1 + e)."""
        return self.values(values) * abs(self.rate) * errors if self.are_relativities else errors
