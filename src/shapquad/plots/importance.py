"""Plots of mean absolute values: bars for features or subsets, and a heat map for pairs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.plots import style
from shapquad.results import display
from shapquad.results.comparison import Comparison, comparison
from shapquad.results.concatenation import joint_description
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions
from shapquad.results.selection import require_count
from shapquad.results.strengths import SubsetStrengths, name_subsets, subset_title
from shapquad.results.value_arrays import descending, mean_absolute

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# With more features than this, the cells are too small for their numbers.
_MAX_NUMBERED = 12
# In units of the longest bar. The whisker of a segment of two rows would squeeze all the bars.
_LONGEST_WHISKER = 2.0


def bar(
    result: Explanation | Interactions | SubsetStrengths | Mapping[Any, Explanation],
    *,
    top: int = 15,
    weights: Any = None,
    confidence: float | None = None,
    output_name: Hashable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Rank features, or subsets, by mean absolute value. Several outputs are stacked.

    Args:
        result: One result, or a dictionary of explanations to show side by side.
        weights: The rows' weights, as in `Explanation.importance` and `sq.compare`.
        confidence: A level such as 0.95, which adds a whisker for that interval to each bar.
    """
    require_count("top", top)
    mean = "Mean absolute" if weights is None else "Weighted mean absolute"
    if isinstance(result, Mapping):
        compared = comparison(result, weights, confidence, output_name)
        return _side_by_side(ax, compared, top, mean, _whisker_note(confidence))
    if isinstance(result, Interactions | SubsetStrengths):
        if weights is not None or confidence is not None:
            raise ValueError("weights and confidence are for an Explanation, not for interactions.")
        strengths = _as_strengths(result, output_name)
        names = name_subsets(strengths.subsets[:top], strengths.feature_names)
        ax = _draw(ax, list(map(subset_title, names)), strengths.strengths[:top, None], [])
        return style.finish(ax, strengths, "Strongest interactions", _strength_label(strengths))

    style.require_rows(result, Explanation, Interactions)
    result = result.chosen_outputs(output_name)
    shares = result.row_shares(weights)
    bounds = None if confidence is None else result.importance_with_bounds(shares, confidence)[1:]
    sizes = mean_absolute(result.values, shares).reshape(len(result.feature_names), -1)
    shown, rest = np.split(descending(sizes.sum(axis=1)), [top])
    sizes, outputs = _fit_palette(sizes, result.output_axis or [])
    features = [result.feature_names[feature] for feature in shown]
    ax = _draw(ax, features, sizes[shown], outputs, None if bounds is None else bounds[:, shown])
    others = display.rounded(sizes[rest].sum(), like=sizes[shown[0]].sum())
    return style.finish(
        ax,
        result,
        f"Feature importance over {display.count(len(result), 'row')}",
        f"{mean} {style.value_label(result)}",
        _whisker_note(confidence),
        f"Not shown: {display.count(len(rest), 'feature')}, {others} in all." if len(rest) else "",
    )


def _whisker_note(confidence: float | None) -> str:
    return "" if confidence is None else f"Whiskers: {100 * confidence:g}% confidence intervals."


def _side_by_side(ax: Axes | None, compared: Comparison, top: int, mean: str, note: str) -> Axes:
    """A group of bars for each feature, with one colour for each explanation."""
    shown, names, sizes = compared.shown, compared.feature_names, compared.sizes[:, :, :top]
    if len(shown) > len(style.PALETTE):
        raise ValueError(
            f"The bars of {len(shown)} explanations cannot be told apart. Plot up to "
            f"{len(style.PALETTE)} of them, or make a table with sq.compare."
        )
    ax = style.prepare_rows(ax, names[:top], pitch=0.13 + 0.15 * len(shown))
    height, longest, groups = 0.8 / len(shown), np.nanmax(sizes[:, 0]), []
    reach = min(np.nanmax(sizes), _LONGEST_WHISKER * longest)
    is_cut = np.nanmax(sizes) > reach
    sizes = np.minimum(sizes, reach)
    for at, (own, colour) in enumerate(zip(sizes, style.PALETTE, strict=False)):
        places = np.arange(sizes.shape[2]) - 0.4 + (at + 0.5) * height
        groups.append(ax.barh(places, own[0], 0.92 * height, color=colour))
        _mark_ends(ax, places, own[0], own[1:] if len(own) > 1 else None, longest)
    ax.set_xlim(0, 1.14 * reach or 1)
    style.number_ticks(ax, "x")
    counts = (display.count(len(own), "row").replace(" ", "\xa0") for own in shown.values())
    labels = [f"{label} ({count})" for label, count in zip(shown, counts, strict=True)]
    style.legend(ax, groups, labels)
    parts = list(shown.values())
    about = replace(parts[0], **joint_description(parts))
    if any(own.output_names != about.output_names for own in parts):
        about = replace(about, output_names=None)
    summed = ", summed" if about.output_axis else ""
    return style.finish(
        ax,
        about,
        "Feature importance",
        f"{mean} {style.value_label(about)}{summed}",
        note + " The longest are cut short." * bool(is_cut),
        f"Not shown: {display.count(len(names) - top, 'feature')}." if len(names) > top else "",
    )


def _mark_ends(ax: Axes, places: Floats, ends: Floats, bounds: Floats | None, like: float) -> None:
    """Write each bar's size after it, and after any whisker."""
    if bounds is not None:
        ax.hlines(places, bounds[0], bounds[1], color=style.INK, lw=1.1)
    outermost = ends if bounds is None else np.fmax(ends, bounds[1])
    for place, end, x in zip(places, ends, outermost, strict=True):
        if not np.isnan(end):
            style.write_beside(ax, display.rounded(end, like=like), x, place)


def _fit_palette(sizes: Floats, outputs: list[Hashable]) -> tuple[Floats, list[str]]:
    """Merge the smallest outputs where there are more than colours."""
    if len(outputs) <= len(style.PALETTE):
        return sizes, list(map(str, outputs))
    kept, rest = np.split(descending(sizes.sum(axis=0)), [len(style.PALETTE) - 1])
    merged = np.column_stack([sizes[:, kept], sizes[:, rest].sum(axis=1)])
    return merged, [*(str(outputs[output]) for output in kept), f"{len(rest)} others"]


def _draw(
    ax: Axes | None,
    names: Sequence[object],
    sizes: Floats,
    outputs: list[str],
    bounds: Floats | None = None,
) -> Axes:
    ax = style.prepare_rows(ax, names, pitch=0.29)
    ends = sizes.cumsum(axis=1)
    colours = [*style.PALETTE[:-1], style.NEUTRAL]
    stacks = [
        ax.barh(range(len(names)), size, 0.66, end - size, color=colour)
        for size, end, colour in zip(sizes.T, ends.T, colours, strict=False)
    ]
    _mark_ends(ax, np.arange(len(names), dtype=np.float64), ends[:, -1], bounds, ends.max())
    longest = ends.max() if bounds is None else np.nanmax([*bounds[1], ends.max()])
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
    pairs = _as_strengths(result, output_name)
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
        _strength_label(pairs),
        f"Uncoloured cells are not among the {len(pairs):,} strongest pairs."
        if has_unknown
        else "",
    )


def _as_strengths(
    result: Interactions | SubsetStrengths, output_name: Hashable | None
) -> SubsetStrengths:
    """The strengths to plot: for the named or the obvious output, else summed over all."""
    if not isinstance(result, SubsetStrengths):
        style.require_rows(result, Interactions)
        result = result.chosen_outputs(output_name)
        result = result.strongest(top=None)
    elif output_name is not None and [output_name] != result.output_names:
        raise ValueError(
            "SubsetStrengths are summed over outputs. Plot Interactions to choose one."
        )
    if not len(result):
        raise ValueError("There is nothing to plot: no features interact in this model.")
    return result


def _strength_label(strengths: SubsetStrengths) -> str:
    """The axis label for these strengths."""
    summed = ", summed" if len(strengths.output_names or []) > 1 else ""
    return f"Mean absolute {style.value_label(strengths, 'interaction')}{summed}"
