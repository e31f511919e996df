"""The check that what we explain is what the model's own library computes."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.errors import AdditivityError, ModelWasEdited
from shapquad.readers.reading import Reading
from shapquad.tables import Table

# A library's predict has a fixed cost of several one-row explanations, and little more for these.
_ROWS_PER_CHECK = 32
# Small calls are all checked until this many rows of their kind have passed, then one in so many.
_ROWS_TO_TRUST = 32
_CALLS_BETWEEN_CHECKS = 100
# Room for rounding, in epsilons of the library's float type, times the game's magnitude. In
# float64 the floor applies: libraries take short cuts there, such as expanding squared distances.
_EPSILONS = 16
_LEAST_TOLERANCE = 1e-9
# Values that are this many times their sum leave it only about four of float64's digits.
_MOST_CANCELLATION = 1e11


def require_a_meaningful_sum(values: Floats, magnitude: Floats) -> None:
    """Refuse (n, features, k) values whose sum, which results show as the output, is rounding."""
    sizes, sums = abs(values).sum(axis=1), abs(values.sum(axis=1))
    is_lost = sizes / _MOST_CANCELLATION > magnitude + sums
    if is_lost.any():
        row, output = np.argwhere(is_lost)[0]
        raise ValueError(
            f"Under the log link, a row has values of up to "
            f"{abs(values[row, :, output]).max():.1e} that cancel, so their sum is lost in "
            f"rounding. Look for extreme or collinear columns in the rows and the background, or "
            f"explain the logarithm of the mean."
        )


class Guard:
    """Compares a bounded sample of rows. Races on its counters only change which rows those are."""

    def __init__(self, reading: Reading, is_on: bool) -> None:
        self._own_output = reading.own_output if is_on else None
        self._tolerance = max(_LEAST_TOLERANCE, _EPSILONS * float(np.finfo(reading.precision).eps))
        self._passed: dict[Hashable, int] = {}
        self._calls_since_check = 0

    def sample(self, table: Table) -> Ints | None:
        """The rows of a chunk to check, if it is due."""
        if self._own_output is None or table.n_rows == 0:
            return None
        self._calls_since_check += 1
        if (
            table.n_rows < _ROWS_PER_CHECK
            and self._calls_since_check < _CALLS_BETWEEN_CHECKS
            and self._passed.get(table.signature, 0) >= _ROWS_TO_TRUST
        ):
            return None
        count = min(table.n_rows, _ROWS_PER_CHECK)
        return np.arange(count) * (table.n_rows - 1) // max(1, count - 1)

    def check(
        self, table: Table, sample: Ints, ours: Floats, magnitude: Floats, slack: float | Floats
    ) -> None:
        """Raise unless `ours`, (len(sample), k), is the library's raw output for those rows."""
        assert self._own_output is not None
        rows = table if len(sample) == table.n_rows else table.rows(sample)
        try:
            theirs = np.asarray(self._own_output(rows), np.float64).reshape(len(sample), -1)
        except ModelWasEdited:
            return
        if theirs.shape != ours.shape:
            fault = f"the model has {theirs.shape[1]} outputs, but we read {ours.shape[1]}"
        else:
            allowed = self._tolerance * (magnitude + abs(ours)) + slack
            is_off = ~(abs(ours - theirs) <= allowed)
            if not is_off.any():
                self._passed[table.signature] = self._passed.get(table.signature, 0) + len(sample)
                self._calls_since_check = 0
                return
            row, output = np.argwhere(is_off)[0]
            fault = (
                f"{is_off.any(axis=1).sum()} of {len(sample)} checked rows differ, for one "
                f"{ours[row, output]:.9g} against the model's {theirs[row, output]:.9g}"
            )
        self._passed.clear()  # so that trying again fails again
        raise AdditivityError(
            f"The explanation does not add up to the model's own raw output: {fault}. If the model "
            f"was trained further since this explainer was built, build a new one. Otherwise it "
            f"does something that shapquad does not read, as an overridden predict or a newer "
            f"release of its library may. Please report that, with the library's version."
        )
