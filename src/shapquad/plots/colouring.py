"""Choose the feature to colour a dependence plot by."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.results.explanation import Explanation
from shapquad.results.feature_data import FeatureData, own_columns, read_feature
from shapquad.results.value_arrays import descending

# A sample of this many rows shows any interaction that the eye could see.
_ROWS, CANDIDATES = 3_000, 50
# The spread is what is left around a straight line in each stretch of 15 rows. A candidate is
# judged by the spread's means in a grid: 6 ranges of the plotted feature by 5 of the candidate.
_ROWS_IN_A_STRETCH, _CELLS_ACROSS, _SHADES = 15, 6, 5
# A candidate must account for a tenth of the spread, and for three times what chance would.
_LEAST_SHARE, _TIMES_CHANCE = 0.1, 3.0
# A spread below this share of the effect's variance is thinner than a dot.
_VISIBLE = 1e-3


def modifying_feature(
    explanation: Explanation, feature: int, column: FeatureData, values: Floats
) -> int | None:
    """The feature that best accounts for the vertical spread of the dots, or None if none does.

    Args:
        column, values: The plotted feature's own values, and its effects.
    """
    n_rows = len(values)
    rows = np.sort(np.random.default_rng(0).choice(n_rows, min(n_rows, _ROWS), replace=False))
    across = FeatureData(column.numbers[rows], column.labels)
    spread = _spread(across, values[rows].astype(np.float64))
    if not (total := spread @ spread) > _VISIBLE * len(rows) * values[rows].var():
        return None
    ranked = descending(explanation.mean_absolute_values)
    candidates = ranked[(own_columns(explanation)[ranked] >= 0) & (ranked != feature)]
    strips, best, most = _bins(across, _CELLS_ACROSS), None, _LEAST_SHARE
    for candidate in candidates[:CANDIDATES].tolist():
        other = read_feature(explanation, candidate, rows)
        assert other is not None
        cells = strips * (_SHADES + 2) + _bins(other, _SHADES)
        counts = np.bincount(cells)
        share = (np.bincount(cells, spread) ** 2 / np.maximum(counts, 1)).sum() / total
        by_chance = (np.count_nonzero(counts) - 1) / len(rows)
        if share > _TIMES_CHANCE * by_chance and share - by_chance > most:
            best, most = candidate, share - by_chance
    return best


def _spread(column: FeatureData, values: Floats) -> Floats:
    """What is left of the values after a straight line in each short stretch of the feature."""
    stretches = _bins(column, len(values) if column.labels else len(values) // _ROWS_IN_A_STRETCH)
    counts = np.maximum(np.bincount(stretches), 1)
    x = np.nan_to_num(column.numbers.astype(np.float64), posinf=0, neginf=0)
    x /= np.abs(x).max() or 1.0
    x, y = (own - (np.bincount(stretches, own) / counts)[stretches] for own in (x, values))
    slopes = np.bincount(stretches, x * y) / np.maximum(np.bincount(stretches, x * x), 1e-24)
    return y - slopes[stretches] * x


def _bins(column: FeatureData, count: int) -> Ints:
    """Each row's bin, from 0 to `count + 1`: a common value's own, or a range of ranks."""
    distinct, codes, counts = np.unique(column.numbers, return_inverse=True, return_counts=True)
    if len(distinct) <= count + 1:
        return codes
    if column.labels is not None:
        return np.minimum(np.argsort(descending(counts)), count)[codes]
    middles = (counts.cumsum() - counts / 2) / len(codes)
    return np.where(np.isnan(distinct), count + 1, (middles * count).astype(np.intp))[codes]
