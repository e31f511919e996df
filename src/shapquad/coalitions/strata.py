"""Orders a large background, so that each short run of it, a *stratum*, holds similar rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, in_batches
from shapquad.core.bending import BentScale
from shapquad.core.game import Background
from shapquad.core.registry import build_game
from shapquad.indices import Shapley

_REFERENCE_ROWS = 8  # enough to tell roughly why a row's output is high or low
_MOST_REASONS = 15  # a background is halved fewer times than this
_SMALLEST_CELL = 4


def main_direction(outputs: Floats) -> Floats:
    """The unit vector along which these (n, k) outputs vary most."""
    centred = outputs - outputs.mean(axis=0)
    return np.linalg.eigh(centred.T @ centred)[1][:, -1]


def similar_rows_together(scale: BentScale) -> Ints:
    """The background's rows, so that neighbours have similar outputs for similar reasons."""
    rows, direction = scale.background.rows, main_direction(scale.starts)
    n_rows, n_outputs = scale.starts.shape
    few = rows[:: -(-n_rows // _REFERENCE_ROWS)]
    reference = Background(few, np.full(few.shape[0], 1 / few.shape[0]))
    game = build_game(scale.form, replace(scale.spec, background=reference))
    solver, reasons, kept = game.solver(Shapley(), 1, n_rows), [], None
    size = budgets.TASK_BYTES // (8 * n_outputs * scale.spec.n_players)
    for batch in in_batches(n_rows, size):
        values = solver.solve(rows[batch]) @ direction
        kept = np.argsort(-values.var(axis=0))[:_MOST_REASONS] if kept is None else kept
        reasons.append(values[:, kept])
    return _kd_order(np.column_stack([scale.starts @ direction, np.concatenate(reasons)]))


def _kd_order(points: Floats) -> Ints:
    """The leaves of a k-d tree in order: each cell is halved along its widest coordinate."""
    order, n_cells = np.arange(len(points)), 1
    while _SMALLEST_CELL * n_cells < len(points):
        cell, own = np.arange(len(points)) * n_cells // len(points), points[order]
        firsts, sizes = np.searchsorted(cell, np.arange(n_cells)), np.bincount(cell)[:, None]
        spread = np.add.reduceat(own**2, firsts) - np.add.reduceat(own, firsts) ** 2 / sizes
        widest = own[np.arange(len(own)), spread.argmax(axis=1)[cell]]
        order, n_cells = order[np.lexsort((widest, cell))], 2 * n_cells
    return order
