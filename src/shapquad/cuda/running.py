"""Runs a sequence of device loops over batches of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Matrix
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

_SHARE_OF_FREE_MEMORY = 0.25  # of the card's, for a batch's rows and again for its sums


@dataclass(frozen=True, eq=False)
class Step:
    """`loop(columns, sums, *arguments)`, which does `share` of the work on a batch of rows."""

    loop: Any
    arguments: tuple[Any, ...]
    share: float


Steps: TypeAlias = Callable[[int], Iterable[Step]]  # the steps for a batch of that many rows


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
            listed = list(steps(count))
            for step in in_steps(listed, [step.share for step in listed]):
                launch(step.loop, count, n_parts, columns, sums, *step.arguments)
            totals.append(collect(sums))
    return totals[0] if len(totals) == 1 else np.concatenate(totals)


def _columns(rows: Matrix) -> DeviceArray:
    return rows.columns() if isinstance(rows, DeviceRows) else upload(as_dense(rows).T, np.float64)
