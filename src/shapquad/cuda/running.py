"""Runs a sequence of device loops over batches of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Solver
from shapquad.core.threads import in_steps
from shapquad.cuda.launching import (
    DeviceArray,
    collect,
    count_parts,
    launch,
    room_beside_stacks,
    upload,
    zero_sums,
)
from shapquad.cuda.rows import DeviceRows
from shapquad.data.convert import as_dense
from shapquad.errors import AdditivityError

_SHARE_OF_FREE_MEMORY = 0.25  # of the card's, for a batch's rows and again for its sums
# The devices round differently. The CPU's own sums are held to the same by the guard.
_TOLERANCE = 1e-9
ROWS_TO_CHECK = 2  # as many as the CPU solves without setting up blocks


def refusal(what: str) -> ValueError:
    return ValueError(f'device="cuda" does not cover {what}. Use device="cpu".')


@dataclass(frozen=True, eq=False)
class Step:
    """`loop(columns, sums, *arguments)`, which does `share` of the work on a batch of rows."""

    loop: Any
    arguments: tuple[Any, ...]
    share: float


Steps: TypeAlias = Callable[[slice], Iterable[Step]]  # the steps for one batch of rows


def run_steps(
    steps: Steps, n_items: int, rows: Matrix, n_targets: int, stack_bytes: int = 0
) -> Floats:
    """The sum over the steps, (n_rows, n_targets).

    A step has up to `n_items` parts to share, and takes up to `stack_bytes` for each thread.
    """
    n_rows, n_columns = rows.shape
    if n_rows * n_targets * n_items == 0:
        return np.zeros((n_rows, n_targets))
    totals = []
    with room_beside_stacks(stack_bytes) as free:
        room = _SHARE_OF_FREE_MEMORY * free
        # Sparse rows pass through the host as a dense array. The sums stay on the card.
        for_rows = int(min(room, budgets.WORKING_BYTES // 4))
        for_sums = int(min(room, 4 * budgets.WORKING_BYTES))
        size = max(1, for_rows // (8 * (n_columns + n_targets)))
        for start in in_steps(range(0, n_rows, size)):
            batch = slice(start, min(start + size, n_rows))
            columns, count = _columns(rows if size >= n_rows else rows[batch]), batch.stop - start
            parts_that_fit = for_sums // (8 * n_targets * count)
            n_parts = count_parts(count, min(n_items, parts_that_fit))
            sums = zero_sums(n_parts, n_targets, count)
            listed = list(steps(batch))
            for step in in_steps(listed, [step.share for step in listed]):
                launch(step.loop, count, n_parts, columns, sums, *step.arguments)
            totals.append(collect(sums))
    return totals[0] if len(totals) == 1 else np.concatenate(totals)


def _columns(rows: Matrix) -> DeviceArray:
    return rows.columns() if isinstance(rows, DeviceRows) else upload(as_dense(rows).T, np.float64)


class DeviceSolver(Solver):
    """Solves on the device what `on_cpu` solves.

    Adding up says nothing of interactions or of other indices than Shapley's, so as part of the
    guard, the first and the last row of its first chunk are also compared with `on_cpu`.
    """

    def __init__(
        self,
        run: Callable[[Matrix, Floats | None], Floats],
        on_cpu: Solver,
        magnitude: Floats,
        is_guarded: bool,
    ) -> None:
        self._run, self._on_cpu, self._magnitude = run, on_cpu, magnitude
        self.subsets, self._is_due = on_cpu.subsets, is_guarded

    def solve(self, rows: Matrix, pair_weights: Floats | None = None) -> Floats:
        shape = (rows.shape[0], len(self.subsets), len(self._magnitude))
        values = self._run(rows, pair_weights).reshape(shape)
        if self._is_due and values.size:
            sample = np.linspace(0, len(values) - 1, ROWS_TO_CHECK).astype(np.int64)
            weights = None if pair_weights is None else pair_weights[sample]
            self._compare(values[sample], rows[sample], weights)
            self._is_due = False
        return values

    def error_bound(self, rows: Matrix) -> float:
        return self._on_cpu.error_bound(rows)

    def _compare(self, values: Floats, rows: Matrix, pair_weights: Floats | None) -> None:
        expected = self._on_cpu.solve(rows, pair_weights)
        # Each device may take its own rule, within the bound.
        slack = 2 * self.error_bound(rows)
        if pair_weights is not None:
            slack *= abs(pair_weights).sum(axis=1).max()
        gaps = abs(values - expected)
        if not (gaps <= _TOLERANCE * (self._magnitude + abs(expected).max()) + slack).all():
            raise AdditivityError(
                f"The GPU's values differ from the CPU's by up to {gaps.max():.3g}. Use "
                f'device="cpu", and please report it, with the card and numba-cuda\'s version.'
            )
