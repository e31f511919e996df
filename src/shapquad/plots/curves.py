"""The marginal-credit curve, whose area is a feature's Shapley value."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shapquad.plots import style
from shapquad.results import keys, wording
from shapquad.results.feature_values import describe_cells
from shapquad.results.gradients import CreditCurve
from shapquad.results.values import descending

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    keys.require_count("top", top)
    chosen, row_name = style.one_row(curve, row)
    shown = chosen.single_output(output_name)
    areas = shown.areas[0]
    if features is None:
        drawn = descending(np.abs(areas))[:top]
    else:
        found = keys.by_name_or_position(features, shown.feature_names, "feature")
        drawn = np.arange(len(areas))[keys.by_position(found, len(areas), "feature")]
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
    title = f"{wording.index_name(shown.index)} value"
    style.legend(ax, lines, names, title, loc="upper left", bbox_to_anchor=(1, 1))
    ax.set_xlim(0, 1)
    style.y_label(ax, "Marginal credit", shown)
    return style.finish(
        ax,
        shown,
        f"{row_name}: marginal credit",
        "Probability t that each other feature is present",
        f"Dots: {wording.count(len(shown.nodes), 'quadrature node')}, sized by weight. "
        "Their weighted mean is the value.",
    )
