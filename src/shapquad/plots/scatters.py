"""Plots with a dot for each row: the beeswarm, and the dependence on one feature."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data import as_table
from shapquad.data.convert import as_dense
from shapquad.plots import style
from shapquad.plots.colouring import modifying_feature
from shapquad.results import display
from shapquad.results.explanation import Explanation
from shapquad.results.feature_data import MISSING, FeatureData, has_order, own_columns, read_feature
from shapquad.results.interactions import Interactions
from shapquad.results.result import Result
from shapquad.results.selection import by_name_or_position, by_position, require_count
from shapquad.results.value_arrays import descending, mean_absolute, take_along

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
# Up to 36 categories get a swarm each. More would not fit, and are merged into 15.
_MOST_SWARMS, _MERGED_SWARMS = 36, 15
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

    Categories are grey, and named above their mean value, unless they are many and have an order,
    as dates do. Missing values are green crosses. Features are ranked on all rows, and beyond
    `max_points` a sample of the rows is drawn.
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
        if column is None or not _has_low_and_high(shown, feature, column):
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


def _has_low_and_high(result: Result, feature: int, column: FeatureData) -> bool:
    """Whether the feature holds numbers, or ordered labels that are too many to name."""
    if column.labels is None:
        return True
    return len(column.labels) > _NAMED_CATEGORIES and _is_ordered(result, feature)


def _is_ordered(result: Result, feature: int) -> bool:
    return has_order(as_table(result.data), int(own_columns(result)[feature]))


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
    explanation: Explanation | Interactions,
    feature: Hashable,
    *,
    color: Hashable | None = True,
    output_name: Hashable | None = None,
    max_points: int = 20_000,
    ax: Axes | None = None,
) -> Axes:
    """A dot for each row: the feature's own value across, and its effect upward.

    Each category has a swarm with its mean marked, and so have missing values.

    Args:
        explanation: With `Interactions`, the effect is that of the pair of `feature` and `color`.
        feature: A name or a position, as in `explanation[:, feature]`. With `Interactions` it may
            also be a pair of them.
        color: Another feature to colour the dots by, or None for no colour. By default, the one
            that best accounts for the dots' vertical spread, if any does.
        max_points: Beyond this, a sample of the rows is drawn. Means are over all rows.
    """
    style.require_rows(explanation, Explanation, Interactions)
    require_count("max_points", max_points)
    shown = explanation.single_output(output_name)
    color, partner = None if color is False else color, None
    if isinstance(shown, Interactions):
        position, partner, values = _pair(shown, feature, color)
        column = _own_values(shown, position)
        is_plain = color is None or own_columns(shown)[partner] < 0
        shade, noun = None if is_plain else partner, "interaction"
    else:
        column = _own_values(shown, position := _position(shown, feature))
        values = as_dense(take_along(shown.values, 1, np.array([position])))[:, 0]
        if color is True:
            shade = modifying_feature(shown, position, column, values)
        else:
            shade = None if color is None else _position(shown, color)
        noun = "value"
    shades = None if shade is None else _own_values(shown, shade)
    name = shown.feature_names[position]
    ax = style.prepare(ax, 4.4)
    ax.axhline(0, color=style.NEUTRAL, lw=0.8, zorder=0)

    # Each row is in one of the named swarms, or (-1) on the number line.
    on_line = column.labels is None and not _has_few_values(column)
    if on_line:
        swarms, names = _off_line(column)
    else:
        swarms, names = _categories(column, _MOST_SWARMS, _MERGED_SWARMS, values)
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
    if shade is None or shades is None:
        alpha = float(np.clip(30 / np.sqrt(len(rows)), 0.2, 0.85))  # fainter in a crowd
        ax.scatter(x, values[rows], color=style.DOWN, alpha=alpha, **dots)
    else:
        own = replace(shades, numbers=shades.numbers[rows])
        _scatter_by(ax, x, values[rows], own, str(shown.feature_names[shade]), dots)
    style.y_label(ax, f"{display.index_name(shown.index)} {noun}", shown)
    if not names:
        style.number_ticks(ax, "x")
    return style.finish(
        ax,
        shown,
        f"Effect of {name}"
        if partner is None
        else f"Interaction of {name} and {shown.feature_names[partner]}",
        f"{name} (black bar: mean)" if names else str(name),
        _sample_note(max_points, len(shown)),
    )


def _position(result: Result, feature: Hashable) -> int:
    names = result.feature_names
    found = by_name_or_position(feature, names, "feature")
    if isinstance(found, list | slice):
        raise TypeError(
            f"Name one feature, not {feature!r}. For a pair, plot explainer.interactions(X)."
        )
    return int(np.arange(len(names))[by_position(found, len(names), "feature")][0])


def _own_values(result: Result, feature: int) -> FeatureData:
    if result.data is None:
        raise ValueError(
            "This result holds no data to plot against. Load its file with sq.load(path, data=X), "
            "or write it with the command line's --with-data."
        )
    if (column := read_feature(result, feature)) is None:
        raise ValueError(
            f"{result.feature_names[feature]!r} is a group of columns, with no one value to plot "
            "against. plots.beeswarm shows its effects."
        )
    return replace(column, is_ordered=_is_ordered(result, feature))


def _pair(pairs: Interactions, feature: Any, color: Hashable | None) -> tuple[int, int, Floats]:
    """The feature's position, its partner's (by default the strongest), and the pair's values."""
    if pairs.order < 2 or (pairs.order > 2 and not pairs.aggregated):
        raise ValueError(f"This plot shows pairs, not subsets of {pairs.order}.")
    is_named = color is not True and color is not None
    if isinstance(feature, tuple | list) and feature not in pairs.feature_names:
        if len(feature) != 2 or is_named:
            raise ValueError("Name a pair of features, or one feature and the other as color=.")
        (feature, color), is_named = feature, True
    first = _position(pairs, feature)
    if is_named:
        second = _position(pairs, color)
    elif own := [at for at, pair in enumerate(pairs.subsets) if len(pair) == 2 and first in pair]:
        second = sum(pairs.subsets[own[mean_absolute(pairs.values[:, own]).argmax()]]) - first
    else:
        raise ValueError(f"There is nothing to plot: {feature!r} interacts with no other feature.")
    return first, second, pairs.of(*(pairs.feature_names[at] for at in (first, second)))


def _has_few_values(column: FeatureData) -> bool:
    return len(np.unique(column.numbers[np.isfinite(column.numbers)])) <= _FEW_NUMBERS


def _off_line(column: FeatureData) -> tuple[Ints, list[str]]:
    """Swarms for the rows that have no place on a number line: missing and infinite values."""
    outside = ~np.isfinite(column.numbers)
    swarms = np.full(len(outside), -1)
    swarms[outside], names = _categories(
        FeatureData(column.numbers[outside]), _MOST_SWARMS, _MERGED_SWARMS
    )
    return swarms, names


def _categories(
    column: FeatureData, limit: int, merged: int, values: Floats | None = None
) -> tuple[Ints, list[str]]:
    """Each row's category, and their names. Missing values come last.

    More than `limit` are merged into `merged`. If they have an order, neighbours are merged.
    Otherwise the commonest stay, and those with the highest and lowest mean of any `values`.
    """
    distinct, codes, counts = np.unique(column.numbers, return_inverse=True, return_counts=True)
    n_known = np.count_nonzero(~np.isnan(distinct))
    names = FeatureData(distinct[:n_known], column.labels).texts().tolist()
    places = np.arange(n_known)
    if n_known > limit and column.is_ordered:
        runs = np.array_split(places, merged)
        names = [" to ".join(dict.fromkeys([names[run[0]], names[run[-1]]])) for run in runs]
        places = np.repeat(np.arange(merged), list(map(len, runs)))
    elif n_known > limit:
        ranked = descending(counts[:n_known]).tolist()
        if values is not None:
            by_mean = descending((np.bincount(codes, values) / counts)[:n_known]).tolist()
            ranked = [*dict.fromkeys([*by_mean[:2], *by_mean[-2:], *ranked])]
        kept = np.sort(ranked[: merged - 1])
        names = [*(names[at] for at in kept), f"{n_known - len(kept):,} others"]
        places = np.full(n_known, len(kept))
        places[kept] = np.arange(len(kept))
    return np.append(places, len(names))[codes], names + [MISSING] * int(n_known < len(distinct))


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
        ax.set_xticks([*ticks, *centres], [*style.tick_texts(ticks.tolist()), *names])
        ax.set_xlim(low - 0.04 * span, end := centres[-1] + 0.075 * span)
        ax.axvspan(high + 0.075 * span, end, color="#F3F3F3", lw=0, zorder=-1)
    return centres, 0.05 * span


def _category_axis(ax: Axes, names: list[str]) -> tuple[Floats, float]:
    """Lay out one swarm for each name. Returns their centres and half width."""
    labels = [style.wrapped(name, 20, 2) for name in names]
    crowded = len(names) * (min(20, max(map(len, labels))) + 1) > 60  # letters across the Axes
    if crowded:  # slanted labels have no room for a second line
        labels = [style.wrapped(name, 24, 1) for name in names]
    look = style.SLANTED if crowded else style.PLAIN
    if len(names) > _MERGED_SWARMS + 1:  # even slanted labels would touch
        look = style.PLAIN | {"rotation": 90, "fontsize": style.SMALL}
    ax.set_xticks(range(len(names)), labels, **look)
    ax.set_xlim(-0.6, len(names) - 0.4)
    return np.arange(len(names), dtype=np.float64), 0.34


def _scatter_by(
    ax: Axes, x: Floats, y: Floats, column: FeatureData, name: str, dots: dict[str, Any]
) -> None:
    """Draw dots coloured by a column, with a legend for categories or a colour bar for numbers."""
    from matplotlib.colors import to_hex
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
    codes, names = _categories(column, len(style.PALETTE) - 1, len(style.PALETTE) - 1)
    palette, has_missing = list(style.PALETTE[: len(names)]), bool(np.isnan(column.numbers).any())
    if column.is_ordered and (n_known := len(names) - has_missing) > 2:
        palette[:n_known] = map(to_hex, style.low_to_high()(np.linspace(0, 1, n_known)))
    if has_missing:
        palette[-1] = style.NEUTRAL
    ax.scatter(x, y, c=np.array(palette)[codes].tolist(), alpha=0.7, **dots)
    handles = [Line2D([], [], marker="o", ls="", color=colour) for colour in palette]
    style.legend(ax, handles, names, title=name)
