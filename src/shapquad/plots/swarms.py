"""The beeswarm plot, and how plots choose and spread their dots."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data.convert import as_dense
from shapquad.plots import style
from shapquad.results import display
from shapquad.results.explanation import Explanation
from shapquad.results.feature_data import MISSING, FeatureData, read_feature
from shapquad.results.selection import require_count
from shapquad.results.value_arrays import descending, take_along

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOTS: dict[str, Any] = {"s": 9, "linewidths": 0, "rasterized": True}
_CROSSES: dict[str, Any] = _DOTS | {"marker": "x", "linewidths": 0.7, "color": style.PALETTE[2]}
# About how many small letters fit across the Axes, to keep categories' names apart.
_LETTERS_ACROSS = 80
_NAMED_CATEGORIES = 8
# The most extreme rows at each end that are always drawn: a sample must not hide the outliers.
_EXTREMES = 25


def beeswarm(
    explanation: Explanation,
    *,
    top: int = 12,
    output_name: Hashable | None = None,
    max_points: int = 5_000,
    ax: Axes | None = None,
) -> Axes:
    """A dot for each row and feature, coloured by the rank of the feature's own value.

    Categories are grey, and named above their mean value. Missing values are green crosses.
    Features are ranked on all rows, and beyond `max_points` a sample of the rows is drawn.
    """
    style.require_rows(explanation, Explanation)
    require_count("top", top)
    require_count("max_points", max_points)
    shown = explanation.single_output(output_name)
    features = descending(shown.mean_absolute_values)[:top]
    ax = style.prepare_rows(ax, [shown.feature_names[feature] for feature in features], 0.44)
    ax.axvline(0, color=style.NEUTRAL, lw=0.8, zorder=0)
    coloured, crosses, categories = None, None, []
    for place, feature in enumerate(features):
        values = as_dense(take_along(shown.values, 1, np.array([feature])))[:, 0]
        rows = drawn_rows(max_points, len(values), values)
        x = values[rows]
        y = place + 0.29 * swarm_offsets(x)
        column = read_feature(shown, feature, rows)
        known = np.full(len(x), True) if column is None else ~np.isnan(column.numbers)
        if column is None or column.labels is not None:
            ax.scatter(x[known], y[known], color=style.NEUTRAL, **_DOTS)
            categories += [] if column is None else [(place, column, x)]
        else:
            ranks = _ranks(column.numbers[known])
            colours = {"c": ranks, "cmap": style.low_to_high(), "vmin": 0, "vmax": 1}
            coloured = ax.scatter(x[known], y[known], **(colours | _DOTS))
        if not known.all():
            crosses = ax.scatter(x[~known], y[~known], **_CROSSES)
    style.number_ticks(ax, "x")
    for place, column, x in categories:
        _name_categories(ax, place, column, x)
    if coloured is not None:
        style.colour_bar(ax, coloured, "Feature's own value").set_ticks(
            [0, 1], labels=["low", "high"]
        )
    if crosses is not None:
        corner: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (1, 0), "borderaxespad": 0}
        style.legend(ax, [crosses], [MISSING], markerscale=1.8, handletextpad=0, **corner)
    return style.finish(
        ax,
        shown,
        f"Effects of the top features in {display.count(len(shown), 'row')}",
        style.value_label(shown),
        sample_note(max_points, len(shown)),
    )


def _ranks(numbers: Floats) -> Floats:
    """Each number's rank among the distinct ones, from 0 to 1, so that outliers do no harm."""
    _, positions, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return np.full(len(numbers), 0.5)
    middles = counts.cumsum() - counts / 2
    return ((middles - middles[0]) / np.ptp(middles))[positions]


def _name_categories(ax: Axes, place: int, column: FeatureData, values: Floats) -> None:
    """Name common categories above their mean value, by their total effect, while there is room."""
    known = ~np.isnan(column.numbers)
    codes = column.numbers[known].astype(np.intp)
    counts = np.bincount(codes)
    means = np.bincount(codes, values[known]) / np.maximum(counts, 1)
    common = descending(counts)[: min(_NAMED_CATEGORIES, np.count_nonzero(counts))]
    letter = np.ptp(ax.get_xlim()) / _LETTERS_ACROSS
    taken: list[tuple[float, float]] = []
    for code in common[descending(np.abs(counts * means)[common])]:
        name = style.wrapped((column.labels or [])[code], 20, 1)
        reach = letter * (len(name) + 1) / 2
        if all(abs(means[code] - middle) > reach + other for middle, other in taken):
            taken.append((means[code], reach))
            look: dict[str, Any] = {
                "ha": "center",
                "va": "bottom",
                "size": 7.5,
                "color": style.MUTED,
            }
            ax.text(means[code], place - 0.31, name, **(look | style.PLAIN))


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
