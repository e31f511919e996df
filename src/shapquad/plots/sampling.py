"""Choose the rows to draw as dots, where there are more than a picture can show."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Ints

# The most extreme rows at each end that are always drawn: a sample must not hide the outliers.
_EXTREMES = 25


def drawn_rows(limit: int, n_rows: int, *coordinates: Floats) -> Ints:
    """All rows or a seeded sample of `limit`, plus the extremes of each coordinate, shuffled."""
    rng = np.random.default_rng(0)
    if n_rows <= limit:
        return rng.permutation(n_rows)
    rows = [rng.choice(n_rows, limit, replace=False)]
    count = min(_EXTREMES, n_rows - 1)
    for values in coordinates:  # NaN sorts last for either sign
        rows += [np.argpartition(sign * values, count)[:count] for sign in (1.0, -1.0)]
    return rng.permutation(np.unique(np.concatenate(rows)))


def sample_note(limit: int, n_rows: int) -> str:
    """What to tell the reader about `drawn_rows`; empty if it took them all."""
    if n_rows <= limit:
        return ""
    return f"Dots: a sample of {limit:,} of the {n_rows:,} rows, and the extremes."


def swarm_offsets(values: Floats, n_bins: int = 100) -> Floats:
    """Offsets in [-1, 1] that spread dots as widely as their density, given in random order."""
    span = np.ptp(values) if len(values) else 0.0
    if not 0 < span < np.inf:
        bins = np.zeros(len(values), dtype=np.intp)
    else:
        bins = np.rint(n_bins * (values - values.min()) / span).astype(np.intp)
    order = np.argsort(bins, kind="stable")
    places = np.empty(len(values))
    places[order] = np.arange(len(values)) - np.searchsorted(bins[order], bins[order])
    counts = np.bincount(bins, minlength=1)
    # The square root keeps thin tails readable beside a spike, and 30 keeps a few dots together.
    widths = np.sqrt(counts / counts.max(initial=30))
    return (2 * (places + 0.5) / counts[bins] - 1) * widths[bins]
