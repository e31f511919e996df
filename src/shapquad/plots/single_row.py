"""Plots of one row: its waterfall, and the curves whose areas are its values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from shapquad.plots import style
from shapquad.results import display, selection
from shapquad.results.explanation import Explanation, row_steps, total_name
from shapquad.results.feature_data import describe_cells
from shapquad.results.gradients import CreditCurve
from shapquad.results.relativities import Units
from shapquad.results.value_arrays import descending

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def waterfall(
    explanation: Explanation,
    row: int = 0,
    *,
    top: int = 10,
    output_name: Hashable | None = None,
    relativities: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Step from the base value to the output of the row at position `row`, largest step first.

    With `relativities`, each step of a log scale is a factor, exp(value), on a logarithmic axis.
    """
    style.require_rows(explanation, Explanation)
    selection.require_count("top", top)
    chosen, row_name = style.one_row(explanation, row)
    shown = chosen.single_output(output_name)
    names, steps, errors = row_steps(shown, top)
    levels = shown.base_values[0] + np.append(0.0, np.cumsum(steps))
    places, units = range(1, len(steps) + 1), Units(shown, relativities)
    # Places are worked out on the result's own scale, and then moved to the one that is drawn.
    drawn, like = units.values(levels), np.abs(steps).max()
    if relativities:
        noun, step_texts = "relativities", list(map(_factor_text, units.values(steps)))
    else:
        noun, step_texts = "values", [style.number(step, like, "+") for step in steps]
    ax = style.prepare_rows(ax, ["Base value", *names, total_name(shown)])

    colours = np.where(np.diff(drawn) > 0, style.UP, style.DOWN).tolist()
    ax.barh(
        places, np.diff(drawn) if relativities else steps, 0.62, drawn[:-1], color=colours, zorder=2
    )
    ax.vlines(drawn, np.arange(len(levels)), np.arange(len(levels)) + 1, style.NEUTRAL, lw=0.8)
    ax.axvline(drawn[0], color=style.FAINT, lw=1, zorder=0)
    whiskers = units.errors(levels[1:], errors)
    if (reaches := np.nan_to_num(whiskers)).any():
        ax.errorbar(drawn[1:], places, xerr=whiskers, fmt="none", ecolor=style.INK, lw=1)
    right_ends = np.maximum(drawn[:-1], drawn[1:] + reaches)
    for text, end, place in zip(step_texts, right_ends, places, strict=True):
        style.write_beside(ax, text, end, place)
    for place, level in ((0, drawn[0]), (len(levels), drawn[-1])):
        ax.plot(level, place, "o", color=style.INK, markersize=5, zorder=3)
        text = style.number(level, level if relativities else like)
        style.write_beside(ax, text, level, place, weight="bold")
        ax.get_yticklabels()[place].set_fontweight("bold")
    low, high = min(drawn.min(), (drawn[1:] - reaches).min()), right_ends.max()
    if relativities:
        low = max(low, drawn.min() / 2)  # a long whisker may reach 0, which has no logarithm
        style.logarithmic_x(ax, *np.exp(_limits(np.log(low), np.log(high))))
    else:
        ax.set_xlim(*_limits(low, high))
        style.number_ticks(ax, "x")
    return style.finish(
        ax,
        shown,
        f"{row_name}: {display.index_name(shown.index)} {noun}",
        display.measure(replace(shown, scale=units.label(shown.scale))),
        "Whiskers: one standard error." if reaches.any() else "",
        "" if shown.index.is_efficient else "This index need not add up to the model's output.",
    )


def _limits(low: float, high: float) -> tuple[float, float]:
    """An axis with room for the numbers to the right of the bars."""
    span = high - low or 1.0
    return low - 0.04 * span, high + 0.2 * span


def _factor_text(factor: float) -> str:
    """Three decimals near 1, and three significant digits for a factor below 0.1."""
    return f"\N{MULTIPLICATION SIGN}{style.number(factor, factor / 10 if factor >= 1 else factor)}"


def credit_curve(
    curve: CreditCurve,
    row: int = 0,
    *,
    features: Sequence[Hashable] | None = None,
    top: int = 5,
    output_name: Hashable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """What `features`, or the `top` ones, add to one row as more of the others are present.

    Dots mark the quadrature nodes, with areas in proportion to their weights.
    """
    style.require_rows(curve, CreditCurve)
    selection.require_count("top", top)
    chosen, row_name = style.one_row(curve, row)
    shown = chosen.single_output(output_name)
    areas = shown.areas[0]
    if features is None:
        drawn = descending(np.abs(areas))[:top]
    else:
        found = selection.by_name_or_position(features, shown.feature_names, "feature")
        drawn = np.arange(len(areas))[selection.by_position(found, len(areas), "feature")]
    ax = style.prepare(ax, 4.4)
    ax.axhline(0, color=style.NEUTRAL, lw=0.8, zorder=0)
    sizes = 48 * shown.weights / shown.weights.max()
    lines = []
    for place, feature in enumerate(drawn):
        lap, shade = divmod(place, len(style.PALETTE))
        colour, credit = style.PALETTE[shade], shown.values[0, feature]
        lines += ax.plot(shown.t, credit, color=colour, lw=1.8, ls=("-", "--", ":")[lap % 3])
        ax.scatter(shown.nodes, shown.node_values[0, feature], sizes, color=colour, lw=0, zorder=3)
        if len(drawn) == 1:
            ax.fill_between(shown.t, credit, color=colour, alpha=0.12, lw=0)
    like = np.abs(areas[drawn]).max(initial=0.0)
    texts = describe_cells(shown, np.zeros_like(drawn), drawn)
    names = [
        f"{style.number(area, like, '+')}  {text}"
        for area, text in zip(areas[drawn], texts, strict=True)
    ]
    title = f"{display.index_name(shown.index)} value"
    style.legend(ax, lines, names, title)
    ax.set_xlim(0, 1)
    style.y_label(ax, "Marginal credit", shown)
    return style.finish(
        ax,
        shown,
        f"{row_name}: marginal credit",
        "Probability t that each other feature is present",
        f"Dots: {display.count(len(shown.nodes), 'quadrature node')}, sized by weight. "
        "Their weighted mean is the value.",
    )
