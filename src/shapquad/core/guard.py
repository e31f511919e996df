"""The check that what we explain is what the model's own library computes."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from shapquad.arrays import Floats, FloatType, Ints
from shapquad.data import Table
from shapquad.errors import AdditivityError, ModelWasEdited
from shapquad.models.reading import Reading, may_borrow

# A library's predict has a fixed cost of several one-row explanations, and little more for these.
ROWS_PER_CHECK = 32
# Small calls are always checked at first. After ROWS_PER_CHECK rows of the same input type have
# passed, one call in this many is checked.
_CALLS_BETWEEN_CHECKS = 100
# Room for rounding, in epsilons of the library's float type, times the game's magnitude. In
# float64 the floor applies: libraries take short cuts there, such as expanding squared distances.
_EPSILONS = 16
_LEAST_TOLERANCE = 1e-9


class Guard:
    """Compares a bounded sample of rows. Races on its counters only change which rows those are."""

    def __init__(self, reading: Reading, is_on: bool, dtype: FloatType = np.float64) -> None:
        """`dtype` is the float type in which we may have computed."""
        self._own_output = reading.own_output if is_on else None
        epsilon = max(float(np.finfo(each).eps) for each in (reading.precision, dtype))
        self.tolerance = max(_LEAST_TOLERANCE, _EPSILONS * epsilon)
        self._passed: dict[Hashable, int] = {}
        self._calls_since_check = 0

    def check(
        self,
        inputs: Table,
        magnitude: Floats,
        outputs_of: Callable[[Ints], Floats],
        slack_of: Callable[[Ints], Floats | float] = lambda sample: 0.0,
    ) -> None:
        """If a check is due, raise unless our raw outputs for a sample of rows are the library's.

        `outputs_of` and `slack_of` give ours, and any further error that they may have, for the
        rows at some positions. `magnitude` is the game's.
        """
        if self._own_output is None or not self._is_due(inputs):
            return
        count = min(inputs.n_rows, ROWS_PER_CHECK)
        sample = np.arange(count) * (inputs.n_rows - 1) // max(1, count - 1)
        ours, rows = outputs_of(sample), inputs.rows(sample)
        allowed = self.tolerance * (magnitude + abs(ours)) + slack_of(sample)
        if not self._agrees_if_borrowed(rows, ours, allowed):
            try:
                fault = self._fault(rows, ours, allowed)
            except ModelWasEdited:
                return
            if fault is not None:
                self._refuse(fault)
        self._passed[inputs.signature] = self._passed.get(inputs.signature, 0) + count
        self._calls_since_check = 0

    def _agrees_if_borrowed(self, rows: Table, ours: Floats, allowed: Floats) -> bool:
        """The first try, which may ask the caller's model and so spares copying it.

        That model may have been edited since we read it, so only agreement counts.
        """
        token = may_borrow.set(True)
        try:
            return self._fault(rows, ours, allowed) is None
        except Exception:
            return False
        finally:
            may_borrow.reset(token)

    def _fault(self, rows: Table, ours: Floats, allowed: Floats) -> str | None:
        """How the library's outputs differ from ours, or None if they do not."""
        assert self._own_output is not None
        theirs = np.asarray(self._own_output(rows), np.float64).reshape(len(ours), -1)
        if theirs.shape != ours.shape:
            return f"the model has {theirs.shape[1]} outputs, but we read {ours.shape[1]}"
        is_off = ~(abs(ours - theirs) <= allowed)
        if not is_off.any():
            return None
        row, output = np.argwhere(is_off)[0]
        return (
            f"{is_off.any(axis=1).sum()} of {len(ours)} checked rows differ, for one "
            f"{ours[row, output]:.9g} against the model's {theirs[row, output]:.9g}"
        )

    def _refuse(self, fault: str) -> None:
        self._passed.clear()  # so that trying again fails again
        raise AdditivityError(
            f"The explanation does not add up to the model's own raw output: {fault}. The model "
            f"does something that shapquad does not read, as an overridden predict or a newer "
            f"release of its library may. Please report that, with the library's version."
        )

    def _is_due(self, inputs: Table) -> bool:
        self._calls_since_check += 1
        return inputs.n_rows > 0 and (
            inputs.n_rows >= ROWS_PER_CHECK
            or self._calls_since_check >= _CALLS_BETWEEN_CHECKS
            or self._passed.get(inputs.signature, 0) < ROWS_PER_CHECK
        )
