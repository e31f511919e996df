"""A feature's value in the explanation against its own value in the data."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data.convert import as_dense
from shapquad.plots import style
from shapquad.plots.swarms import drawn_rows, sample_note, swarm_offsets
from shapquad.results import display, selection
from shapquad.results.explanation import Explanation
from shapquad.results.feature_data import MISSING, FeatureData, read_feature
from shapquad.results.value_arrays import descending, take_along

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_CATEGORIES = 15
# A number with this few distinct values is a flag or a count, and is drawn as categories.
_FEW_NUMBERS = 6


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
    selection.require_count("max_points", max_points)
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
        x[inside] = centre + reach * swarm_offsets(values[rows][inside], 40)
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
        sample_note(max_points, len(shown)),
    )


def _find(explanation: Explanation, feature: Hashable) -> tuple[int, FeatureData]:
    names = explanation.feature_names
    found = selection.by_name_or_position(feature, names, "feature")
    if isinstance(found, list | slice):
        raise TypeError(f"Name one feature, not {feature!r}.")
    position = int(np.arange(len(names))[selection.by_position(found, len(names), "feature")][0])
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
    style.legend(ax, handles, names, title=name, loc="upper left", bbox_to_anchor=(1, 1))
