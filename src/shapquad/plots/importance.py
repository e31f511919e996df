"""Plots of mean absolute values: bars for features or subsets, and a heat map for pairs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shapquad.arrays import Floats
from shapquad.plots import style
from shapquad.results import display
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions
from shapquad.results.selection import require_count
from shapquad.results.strengths import SubsetStrengths, name_subsets, subset_title
from shapquad.results.value_arrays import descending, mean_absolute

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# With more features than this, the cells are too small for their numbers.
_MAX_NUMBERED = 12


def bar(
    result: Explanation | Interactions | SubsetStrengths,
    *,
    top: int = 15,
    output_name: Hashable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Rank features, or subsets, by mean absolute value. Several outputs are stacked."""
    require_count("top", top)
    if isinstance(result, Interactions | SubsetStrengths):
        strengths = as_strengths(result, output_name)
        names = name_subsets(strengths.subsets[:top], strengths.feature_names)
        ax = _draw(ax, list(map(subset_title, names)), strengths.strengths[:top, None], [])
        return style.finish(ax, strengths, "Strongest interactions", strength_label(strengths))

    style.require_rows(result, Explanation, Interactions)
    result = style.chosen_outputs(result, output_name)
    sizes = mean_absolute(result.values).reshape(len(result.feature_names), -1)
    shown, rest = np.split(descending(sizes.sum(axis=1)), [top])
    sizes, outputs = _fit_palette(sizes, result.output_axis or [])
    ax = _draw(ax, [result.feature_names[feature] for feature in shown], sizes[shown], outputs)
    others = display.rounded(sizes[rest].sum(), like=sizes[shown[0]].sum())
    return style.finish(
        ax,
        result,
        f"Feature importance over {display.count(len(result), 'row')}",
        f"Mean absolute {style.value_label(result)}",
        f"Not shown: {display.count(len(rest), 'feature')}, {others} in all." if len(rest) else "",
    )


def _fit_palette(sizes: Floats, outputs: list[Hashable]) -> tuple[Floats, list[str]]:
    """Merge the smallest outputs where there are more than colours."""
    if len(outputs) <= len(style.PALETTE):
        return sizes, list(map(str, outputs))
    kept, rest = np.split(descending(sizes.sum(axis=0)), [len(style.PALETTE) - 1])
    merged = np.column_stack([sizes[:, kept], sizes[:, rest].sum(axis=1)])
    return merged, [*(str(outputs[output]) for output in kept), f"{len(rest)} others"]


def _draw(ax: Axes | None, names: Sequence[object], sizes: Floats, outputs: list[str]) -> Axes:
    ax = style.prepare_rows(ax, names, pitch=0.29)
    ends = sizes.cumsum(axis=1)
    colours = [*style.PALETTE[:-1], style.NEUTRAL]
    stacks = [
        ax.barh(range(len(names)), size, 0.66, end - size, color=colour)
        for size, end, colour in zip(sizes.T, ends.T, colours, strict=False)
    ]
    longest = ends.max()
    for place, total in enumerate(ends[:, -1]):
        style.write_beside(ax, display.rounded(total, like=longest), total, place)
    ax.set_xlim(0, 1.14 * longest or 1)
    style.number_ticks(ax, "x")
    if outputs:
        style.legend(ax, stacks, outputs)
    return ax


def interaction_heatmap(
    result: Interactions | SubsetStrengths,
    *,
    top: int = 10,
    output_name: Hashable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean absolute interaction of pairs, among the `top` features of the strongest pairs."""
    require_count("top", top)
    pairs = as_strengths(result, output_name)
    if pairs.order != 2:
        raise ValueError(f"A heat map shows pairs, not subsets of {pairs.order}. Use plots.bar.")
    members = dict.fromkeys(feature for pair in pairs.subsets for feature in pair)
    places = {feature: place for place, feature in enumerate(list(members)[: max(top, 2)])}
    # Interactions leave out only zeros, but SubsetStrengths also the pairs that are merely weak.
    grid = np.full((len(places),) * 2, 0.0 if isinstance(result, Interactions) else np.nan)
    for (first, second), strength in zip(pairs.subsets, pairs.strengths, strict=True):
        if first in places and second in places:
            grid[places[first], places[second]] = grid[places[second], places[first]] = strength
    below = np.tri(len(places), k=-1, dtype=bool)
    has_unknown = np.isnan(grid[below]).any()
    grid = np.where(below, grid, np.nan)[1:, :-1]

    names = [style.wrapped(pairs.feature_names[feature], 24, 2) for feature in places]
    label_inches = 0.055 * min(24, max(map(len, names)))
    ax = style.prepare(ax, max(3.6, 1.5 + label_inches + 0.42 * min(len(grid), 20)))
    strongest = pairs.strengths.max()
    edges = np.arange(len(grid) + 1) - 0.5
    mesh = ax.pcolormesh(
        edges, edges, grid, cmap="Blues", vmin=0, vmax=strongest or 1, edgecolors="white", lw=1
    )
    ax.set_ylim(edges[-1], edges[0])
    ax.set_yticks(range(len(grid)), names[1:], **style.PLAIN)
    ax.set_xticks(range(len(grid)), names[:-1], **style.SLANTED)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if len(places) > _MAX_NUMBERED:
        style.colour_bar(ax, mesh, "")
    else:
        for row, column in np.argwhere(below[1:, :-1]):
            size = grid[row, column]
            text = "·" if np.isnan(size) else display.rounded(size, like=strongest)
            colour = "white" if size > 0.6 * strongest else style.INK
            ax.text(column, row, text, ha="center", va="center", size=8, color=colour)
    return style.finish(
        ax,
        pairs,
        f"Pair interactions over {display.count(pairs.n_rows, 'row')}",
        strength_label(pairs),
        f"Uncoloured cells are not among the {len(pairs):,} strongest pairs."
        if has_unknown
        else "",
    )


def as_strengths(
    result: Interactions | SubsetStrengths, output_name: Hashable | None
) -> SubsetStrengths:
    """The strengths to plot: for the named or the obvious output, else summed over all."""
    if not isinstance(result, SubsetStrengths):
        style.require_rows(result, Interactions)
        result = style.chosen_outputs(result, output_name)
        result = result.strongest(top=None)
    elif output_name is not None and [output_name] != result.output_names:
        raise ValueError(
            "SubsetStrengths are summed over outputs. Plot Interactions to choose one."
        )
    if not len(result):
        raise ValueError("There is nothing to plot: no features interact in this model.")
    return result


def strength_label(strengths: SubsetStrengths) -> str:
    """The axis label for these strengths."""
    summed = ", summed" if len(strengths.output_names or []) > 1 else ""
    return f"Mean absolute {style.value_label(strengths, 'interaction')}{summed}"
