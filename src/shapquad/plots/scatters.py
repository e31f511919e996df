"""Plots with a dot for each row: the beeswarm, and the dependence on one feature."""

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
from shapquad.results.selection import by_name_or_position, by_position, require_count
from shapquad.results.value_arrays import descending, take_along

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOTS: dict[str, Any] = {"s": 9, "linewidths": 0, "rasterized": True}
_CROSSES: dict[str, Any] = _DOTS | {"marker": "x", "linewidths": 0.7, "color": style.PALETTE[2]}
# About how many small letters fit across the Axes, to keep categories' names apart.
_LETTERS_ACROSS = 80
_NAMED_CATEGORIES = 8
_CATEGORY_NAME: dict[str, Any] = {"ha": "center", "va": "bottom", "size": 7.5} | style.PLAIN
# The most extreme rows at each end that are always drawn: a sample must not hide the outliers.
_EXTREMES = 25
_MAX_CATEGORIES = 15
# A number with this few distinct values is a flag or a count, and is drawn as categories.
_FEW_NUMBERS = 6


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
        y = place + 0.29 * _swarm_offsets(x)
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
        _sample_note(max_points, len(shown)),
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
            ax.text(means[code], place - 0.31, name, color=style.MUTED, **_CATEGORY_NAME)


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


def _sample_note(limit: int, n_rows: int) -> str:
    """What to tell the reader about `drawn_rows`; empty if it took them all."""
    if n_rows <= limit:
        return ""
    return f"Dots: a sample of {limit:,} of the {n_rows:,} rows, and the extremes."


def _swarm_offsets(values: Floats, n_bins: int = 100) -> Floats:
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


def dependence(
    explanation: Explanation,
    feature: Hashable,
    *,
    color: Hashable | None = None,
    output_name: Hashable | None = None,
    max_points: int = 20_000,
    ax: Axes | None = None,
) -> Axes:
    """A dot for each row: the feature's own value across, and its effect upward.

    Each category has a swarm with its mean marked, and so have missing values.

    Args:
        feature: A name or a position, as in `explanation[:, feature]`.
        color: Another feature to colour the dots by, which shows an interaction.
        max_points: Beyond this, a sample of the rows is drawn. Means are over all rows.
    """
    style.require_rows(explanation, Explanation)
    require_count("max_points", max_points)
    shown = explanation.single_output(output_name)
    position, column = _find(shown, feature)
    shade = None if color is None else _find(shown, color)
    values = as_dense(take_along(shown.values, 1, np.array([position])))[:, 0]
    name = shown.feature_names[position]
    ax = style.prepare(ax, 4.4)
    ax.axhline(0, color=style.NEUTRAL, lw=0.8, zorder=0)

    # Each row is in one of the named swarms, or (-1) on the number line.
    on_line = column.labels is None and not _has_few_values(column)
    swarms, names = _off_line(column) if on_line else _categories(column, _MAX_CATEGORIES)
    rows = _rows_to_draw(max_points, values, column, swarms)
    x = column.numbers[rows].astype(np.float64)
    if on_line:
        centres, reach = _number_axis(ax, column.numbers[swarms < 0].astype(np.float64), names)
    else:
        centres, reach = _category_axis(ax, names)
    for swarm, centre in enumerate(centres):
        inside = swarms[rows] == swarm
        x[inside] = centre + reach * _swarm_offsets(values[rows][inside], 40)
        mean = values[swarms == swarm].mean()
        ax.hlines(mean, centre - reach, centre + reach, style.INK, lw=1.6, zorder=3)

    dots: dict[str, Any] = {"s": 11, "linewidths": 0, "rasterized": True}
    if shade is None:
        alpha = float(np.clip(30 / np.sqrt(len(rows)), 0.2, 0.85))  # fainter in a crowd
        ax.scatter(x, values[rows], color=style.DOWN, alpha=alpha, **dots)
    else:
        own = FeatureData(shade[1].numbers[rows], shade[1].labels)
        _scatter_by(ax, x, values[rows], own, str(shown.feature_names[shade[0]]), dots)
    style.y_label(ax, f"{display.index_name(shown.index)} value", shown)
    if not names:
        style.number_ticks(ax, "x")
    return style.finish(
        ax,
        shown,
        f"Effect of {name}",
        f"{name} (black bar: mean)" if names else str(name),
        _sample_note(max_points, len(shown)),
    )


def _find(explanation: Explanation, feature: Hashable) -> tuple[int, FeatureData]:
    names = explanation.feature_names
    found = by_name_or_position(feature, names, "feature")
    if isinstance(found, list | slice):
        raise TypeError(f"Name one feature, not {feature!r}.")
    position = int(np.arange(len(names))[by_position(found, len(names), "feature")][0])
    if (column := read_feature(explanation, position)) is None:
        raise ValueError(
            f"{names[position]!r} is a group of columns, with no one value to plot against. "
            "plots.beeswarm shows its effects."
        )
    return position, column


def _has_few_values(column: FeatureData) -> bool:
    return len(np.unique(column.numbers[np.isfinite(column.numbers)])) <= _FEW_NUMBERS


def _off_line(column: FeatureData) -> tuple[Ints, list[str]]:
    """Swarms for the rows that have no place on a number line: missing and infinite values."""
    outside = ~np.isfinite(column.numbers)
    swarms = np.full(len(outside), -1)
    swarms[outside], names = _categories(FeatureData(column.numbers[outside]), _MAX_CATEGORIES)
    return swarms, names


def _categories(column: FeatureData, limit: int) -> tuple[Ints, list[str]]:
    """Each row's category, and their names. The rarest share one, and missing values come last."""
    distinct, codes, counts = np.unique(column.numbers, return_inverse=True, return_counts=True)
    known = np.flatnonzero(~np.isnan(distinct))
    kept = known
    if len(known) > limit:
        kept = np.sort(known[descending(counts[known])[: limit - 1]])
    names = FeatureData(distinct[kept], column.labels).texts().tolist()
    places = np.full(len(distinct), len(kept))
    places[kept] = np.arange(len(kept))
    if len(kept) < len(known):
        names.append(f"{len(known) - len(kept):,} others")
    if len(known) < len(distinct):
        places[-1] = len(names)
        names.append(MISSING)
    return places[codes], names


def _rows_to_draw(limit: int, values: Floats, column: FeatureData, swarms: Ints) -> Ints:
    """A sample with the extremes of both axes, in which no swarm is left empty."""
    rows = drawn_rows(limit, len(values), values, column.numbers)
    rare = np.setdiff1d(swarms, swarms[rows])
    return np.concatenate([rows, *(np.flatnonzero(swarms == swarm)[:limit] for swarm in rare)])


def _number_axis(ax: Axes, numbers: Floats, names: list[str]) -> tuple[Floats, float]:
    """Lay out a number line with swarms to its right. Returns their centres and half width."""
    from matplotlib.ticker import MaxNLocator

    low, high = numbers.min(), numbers.max()
    span = high - low or 1.0
    centres = high + span * 0.15 * np.arange(1, len(names) + 1)
    if names:
        whole = bool((numbers == np.round(numbers)).all())
        locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole)
        ticks = np.asarray(locator.tick_values(low, high))
        ticks = ticks[(ticks >= low - 0.04 * span) & (ticks <= high + 0.02 * span)]
        form = "z,.12g" if max(abs(low), abs(high)) >= 1e4 else "z.12g"  # no comma in a year
        ax.set_xticks([*ticks, *centres], [*(format(tick, form) for tick in ticks), *names])
        ax.set_xlim(low - 0.04 * span, centres[-1] + 0.075 * span)
        ax.axvspan(
            high + 0.075 * span, centres[-1] + 0.075 * span, color="#F3F3F3", lw=0, zorder=-1
        )
    return centres, 0.05 * span


def _category_axis(ax: Axes, names: list[str]) -> tuple[Floats, float]:
    """Lay out one swarm for each name. Returns their centres and half width."""
    labels = [style.wrapped(name, 20, 2) for name in names]
    crowded = len(names) * (min(20, max(map(len, labels))) + 1) > 60  # letters across the Axes
    if crowded:  # slanted labels have no room for a second line
        labels = [style.wrapped(name, 24, 1) for name in names]
    ax.set_xticks(range(len(names)), labels, **(style.SLANTED if crowded else style.PLAIN))
    ax.set_xlim(-0.6, len(names) - 0.4)
    return np.arange(len(names), dtype=np.float64), 0.34


def _scatter_by(
    ax: Axes, x: Floats, y: Floats, column: FeatureData, name: str, dots: dict[str, Any]
) -> None:
    """Draw dots coloured by a column, with a legend for categories or a colour bar for numbers."""
    from matplotlib.lines import Line2D

    if column.labels is None and not _has_few_values(column):
        low, high = np.percentile(column.numbers[np.isfinite(column.numbers)], [2, 98])
        if low == high:
            low, high = np.percentile(column.numbers[np.isfinite(column.numbers)], [0, 100])
        colours = style.low_to_high().with_extremes(bad=style.NEUTRAL)
        shades = np.clip(column.numbers, low, high)
        drawn = ax.scatter(x, y, c=shades, cmap=colours, plotnonfinite=True, alpha=0.8, **dots)
        style.colour_bar(ax, drawn, f"{name} (grey: missing)" if np.isnan(shades).any() else name)
        return
    codes, names = _categories(column, len(style.PALETTE) - 1)
    palette = list(style.PALETTE[: len(names)])
    if np.isnan(column.numbers).any():
        palette[-1] = style.NEUTRAL
    ax.scatter(x, y, c=np.array(palette)[codes].tolist(), alpha=0.7, **dots)
    handles = [Line2D([], [], marker="o", ls="", color=colour) for colour in palette]
    style.legend(ax, handles, names, title=name)
