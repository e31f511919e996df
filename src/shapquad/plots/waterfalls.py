"""One row's way from the base value to its output."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from shapquad.plots import style
from shapquad.results import wording
from shapquad.results.explanation import Explanation, row_steps, total_name
from shapquad.results.keys import require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def waterfall(
    explanation: Explanation,
    row: int = 0,
    *,
    top: int = 10,
    output_name: Hashable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Step from the base value to the output of the row at position `row`, largest step first."""
    style.require_rows(explanation, Explanation)
    require_count("top", top)
    chosen, row_name = style.one_row(explanation, row)
    shown = chosen.single_output(output_name)
    names, steps, errors = row_steps(shown, top)
    levels = shown.base_values[0] + np.append(0.0, np.cumsum(steps))
    places = range(1, len(steps) + 1)
    ax = style.prepare_rows(ax, ["Base value", *names, total_name(shown)])

    colours = np.where(steps > 0, style.UP, style.DOWN).tolist()
    ax.barh(places, steps, 0.62, levels[:-1], color=colours, zorder=2)
    ax.vlines(levels, np.arange(len(levels)), np.arange(len(levels)) + 1, style.NEUTRAL, lw=0.8)
    ax.axvline(levels[0], color=style.FAINT, lw=1, zorder=0)
    reaches = np.nan_to_num(errors)
    if reaches.any():
        ax.errorbar(levels[1:], places, xerr=errors, fmt="none", ecolor=style.INK, lw=1)
    like = np.abs(steps).max()
    right_ends = np.maximum(levels[:-1], levels[1:] + reaches)
    for step, end, place in zip(steps, right_ends, places, strict=True):
        style.write_beside(ax, style.number(step, like, "+"), end, place)
    for place, level in ((0, levels[0]), (len(levels), levels[-1])):
        ax.plot(level, place, "o", color=style.INK, markersize=5, zorder=3)
        style.write_beside(ax, style.number(level, like), level, place, weight="bold")
        ax.get_yticklabels()[place].set_fontweight("bold")
    low, high = min(levels.min(), (levels[1:] - reaches).min()), right_ends.max()
    span = high - low or 1.0
    ax.set_xlim(low - 0.04 * span, high + 0.2 * span)
    style.number_ticks(ax, "x")
    return style.finish(
        ax,
        shown,
        f"{row_name}: {wording.index_name(shown.index)} values",
        wording.measure(shown),
        "Whiskers: one standard error." if reaches.any() else "",
        "" if shown.index.is_efficient else "This index need not add up to the model's output.",
    )
