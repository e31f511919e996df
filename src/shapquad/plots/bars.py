"""Features, or subsets of them, by their mean absolute value."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shapquad.arrays import Floats
from shapquad.plots import style
from shapquad.plots.heatmaps import as_strengths, strength_label
from shapquad.results import wording
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions
from shapquad.results.keys import require_count
from shapquad.results.strengths import SubsetStrengths, name_subsets, subset_title
from shapquad.results.values import descending, mean_absolute

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    if output_name is not None or not result.needs_output_name:
        result = result.single_output(output_name)
    sizes = mean_absolute(result.values).reshape(len(result.feature_names), -1)
    shown, rest = np.split(descending(sizes.sum(axis=1)), [top])
    sizes, outputs = _fit_palette(sizes, result.output_axis or [])
    ax = _draw(ax, [result.feature_names[feature] for feature in shown], sizes[shown], outputs)
    others = wording.rounded(sizes[rest].sum(), like=sizes[shown[0]].sum())
    return style.finish(
        ax,
        result,
        f"Feature importance over {wording.count(len(result), 'row')}",
        f"Mean absolute {style.value_label(result)}",
        f"Not shown: {wording.count(len(rest), 'feature')}, {others} in all." if len(rest) else "",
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
        style.write_beside(ax, wording.rounded(total, like=longest), total, place)
    ax.set_xlim(0, 1.14 * longest or 1)
    style.number_ticks(ax, "x")
    if outputs:
        style.legend(ax, stacks, outputs, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
