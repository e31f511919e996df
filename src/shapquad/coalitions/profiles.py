"""Functions of the background's columns, from which a fitted control variate is made."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.coalitions.fit import Profiles
from shapquad.data.hybrids import Hybrids
from shapquad.results.feature_data import FeatureData, read_column

_MOST_PROFILES_PER_COLUMN = 6


def profiles_of(hybrids: Hybrids, players: Ints, weights: Floats, at_most: int) -> Profiles:
    """Up to `at_most` functions of these players' columns in the background."""
    columns = hybrids.varying_columns(players)
    count = min(_MOST_PROFILES_PER_COLUMN, at_most // max(1, len(columns)))
    columns = columns if count else columns[:0]
    parts = [_profiles(read_column(hybrids.background, int(at)), count) for at in columns]
    values = np.hstack([np.zeros((len(weights), 0)), *parts])
    owners = np.repeat(hybrids.players[columns], [part.shape[1] for part in parts])
    return Profiles(values - weights @ values, np.searchsorted(players, owners))


def _profiles(column: FeatureData, count: int) -> Floats:
    """Indicators of the commonest values or, for many numbers, ramps between their quantiles."""
    levels, codes, sizes = np.unique(column.numbers, return_inverse=True, return_counts=True)
    if column.labels is not None or len(levels) <= count + 1:
        commonest = np.argsort(-sizes, kind="stable")[: min(count, len(levels) - 1)]
        return (codes[:, None] == commonest).astype(np.float64)
    ranks = (np.cumsum(sizes) - sizes / 2)[codes] / len(codes)  # missing values come last
    is_finite = np.isfinite(column.numbers)
    numbers = column.numbers.astype(np.float64)
    numbers[~is_finite] = np.median(numbers[is_finite]) if is_finite.any() else 0.0
    numbers /= max(abs(numbers).max(), np.finfo(np.float64).tiny)
    # The number itself serves smooth models, and the ramps serve steps and skewed columns.
    scaled = (numbers - numbers.mean()) / (2 * numbers.std() or 1.0)
    ramps = np.clip(ranks[:, None] * (count - 1) - np.arange(count - 1), 0.0, 1.0)
    return np.column_stack([scaled, ramps])
