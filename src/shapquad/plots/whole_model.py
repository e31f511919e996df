"""Plots about the whole model: partial dependence, and what changed between two tables."""

from __future__ import annotations

from collections.abc import Hashable
from datetime import date
from typing import TYPE_CHECKING, Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.plots import style
from shapquad.plots.single_row import waterfall
from shapquad.results import display, selection
from shapquad.results.change import Change
from shapquad.results.feature_data import MISSING
from shapquad.results.partial_dependence import Axis, PartialDependence

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MOST_CURVES = 200  # more individual curves only hide each other
# As shares of a numeric axis: its margin, which the last step runs into since it has no end, and
# the distance from the last number to the missing values.
_MARGIN, _GAP_PLACE = 0.03, 0.13
# The background's histogram has 40 bars, of which the tallest takes a tenth of the plot's height.
_BARS, _BAR_HEIGHT = 40, 0.1


def change(
    result: Change, *, top: int = 10, output_name: Hashable | None = None, ax: Axes | None = None
) -> Axes:
    """Step from the mean before to the mean after, largest part first."""
    style.require_kind(result, Change)
    shown = result.single_output(output_name)
    ax = waterfall(shown.as_row(), top=top, ax=ax)
    names = [label.get_text() for label in ax.get_yticklabels()]
    ax.set_yticks(ax.get_yticks(), ["Before", *names[1:-1], "After"], **style.PLAIN)
    style.set_title(ax, f"What changed, from {shown.n_rows[0]:,} rows to {shown.n_rows[1]:,}")
    ax.set_xlabel(style.wrapped(f"Mean {display.measure(shown)}", 64), **style.PLAIN)
    return ax


def partial_dependence(
    result: PartialDependence,
    *,
    top: int = 25,
    output_name: Hashable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A line along numbers, a dot for each of the `top` commonest labels, or a pair's heat map.

    Missing values stand apart. Individual curves are drawn if the result has them.
    """
    style.require_kind(result, PartialDependence)
    shown = result.single_output(output_name)
    selection.require_count("top", top)
    notes = [f"The mean over {display.count(shown.n_rows, 'background row')}."]
    kept = [_kept_points(axis, top) for axis in shown.axes]
    for axis, own in zip(shown.axes, kept, strict=True):
        if not len(own):
            raise ValueError(f"There is nothing to plot: {axis.name!r} has no finite point.")
        if axis.kind == "labels" and len(own) < len(axis.points):
            which = f"{len(own)} evenly spread" if _has_dates(axis) else f"The {len(own)} commonest"
            notes.append(f"{which} of {len(axis.points):,} labels of {axis.name}.")
        elif axis.kind == "steps" and len(own) < len(axis.points):
            notes.append(f"Steps of {axis.name} beyond the rows' range are not shown.")
    axis, x_label = shown.axes[0], str(shown.axes[0].name)
    if len(shown.axes) == 2:
        ax = _heat_map(shown, kept, ax)
    else:
        curves = np.zeros((0, len(axis.points))) if shown.individual is None else shown.individual
        curves = curves[:: max(1, -(-len(curves) // _MOST_CURVES))]
        notes += [f"Thin lines: {display.count(len(curves), 'single row')}."] * bool(len(curves))
        notes.append("Dashed: their overall mean.")
        if axis.kind == "labels":
            ax, x_label = _dots(shown, kept[0], curves, ax), f"Mean {display.measure(shown)}"
            notes.append("In brackets: the share of the rows.")
        else:
            ax = _line(shown, kept[0], curves, ax)
            notes.append("Grey bars: where the rows are.")
    title = f"Partial dependence on {' and '.join(map(str, shown.feature_names))}"
    return style.finish(ax, shown, title, x_label, " ".join(notes))


def _has_dates(axis: Axis) -> bool:
    return any(isinstance(point, date | np.datetime64) for point in axis.points)


def _kept_points(axis: Axis, top: int) -> Ints:
    """The positions to draw, in order, with at most one gap at the end."""
    is_gap = axis.is_gap
    own = np.flatnonzero(~is_gap)
    if _has_dates(axis):  # most are equally common, so the commonest would be just the earliest
        own = own[np.linspace(0, len(own) - 1, min(top, len(own))).round().astype(np.intp)]
    elif axis.kind == "labels":
        own = np.sort(own[np.argsort(-axis.shares[own], kind="stable")[:top]])
    else:
        numbers, firsts = np.unique(axis.points[own], return_index=True)
        own = own[firsts[np.isfinite(numbers)]]
    if axis.kind == "steps":  # a threshold far beyond the rows would squeeze all the others
        filled = np.flatnonzero(axis.shares[own])
        own = own[filled[0] : filled[-1] + 1]
    return np.append(own, np.flatnonzero(is_gap)[:1])


def _dots(shown: PartialDependence, kept: Ints, curves: Floats, ax: Axes | None) -> Axes:
    axis = shown.axes[0]
    shares = (
        f"{share:.0%}" if share >= 0.01 or not share else "<1%" for share in axis.shares[kept]
    )
    ax = style.prepare_rows(
        ax, [f"{t} ({s})" for t, s in zip(axis.texts[kept], shares, strict=True)]
    )
    places, is_gap = np.arange(len(kept)), axis.is_gap[kept]
    ax.grid(axis="y", color=style.FAINT)
    ax.plot(curves[:, kept].T, places, **_thin(len(curves)))
    ax.axvline(shown.base_value, color=style.MUTED, lw=0.8, ls="--")
    colours = np.where(is_gap, style.UP, style.DOWN).tolist()
    ax.scatter(shown.values[kept], places, 42, colours, zorder=3)
    style.number_ticks(ax, "x")
    return ax


def _line(shown: PartialDependence, kept: Ints, curves: Floats, ax: Axes | None) -> Axes:
    ax, axis = style.prepare(ax, 4.4), shown.axes[0]
    is_gap = axis.is_gap[kept]
    own, x = kept[~is_gap], axis.points[kept[~is_gap]].astype(np.float64)
    low, high, span = _extent(x)
    heights = np.histogram(x, _BARS, (low, low + span), weights=axis.shares[own])[0]
    centres = low + span * (np.arange(_BARS) + 0.5) / _BARS
    options: dict[str, Any] = {"marker": "o", "markersize": 4} if len(own) < 3 else {}
    if axis.kind == "steps" and len(own):
        own, x = np.append(own, own[-1]), np.append(x, high + _MARGIN * span)
        options = {"drawstyle": "steps-post"}
    ax.plot(x, curves[:, own].T, **_thin(len(curves)), **options)
    ax.axhline(shown.base_value, color=style.MUTED, lw=0.8, ls="--")
    ax.plot(x, shown.values[own], color=style.DOWN, lw=2, zorder=3, **options)
    ax.set_xlim(low - _MARGIN * span, high + _MARGIN * span)
    style.number_ticks(ax, "x")
    if is_gap.any():
        place, reach = high + _GAP_PLACE * span, _MARGIN * span
        thin = np.tile(curves[:, kept[-1]], (2, 1))
        ax.plot([place - reach, place + reach], thin, **_thin(len(curves)))
        ax.scatter(place, shown.values[kept[-1]], 42, style.UP, zorder=3)
        ax.axvline(place - 2 * reach, color=style.FAINT, lw=1)
        _add_gap_tick(ax, "x", place, (low, high) if len(x) else None)
        ax.set_xlim(low - reach, place + 2 * reach)
        centres, heights = np.append(centres, place), np.append(heights, axis.shares[kept[-1]])
    bottom, top = ax.get_ylim()
    room = _BAR_HEIGHT * (top - bottom) / (1 - _BAR_HEIGHT)
    heights = room * heights / (heights.max() or 1.0)
    ax.bar(centres, heights, 0.9 * span / _BARS, bottom - room, color=style.NEUTRAL, alpha=0.5)
    ax.set_ylim(bottom - room, top)
    style.y_label(ax, "Mean output", shown)
    return ax


def _extent(numbers: Floats) -> tuple[float, float, float]:
    """The lowest and the highest of these ascending numbers, and a span that is never 0."""
    low, high = (numbers[0], numbers[-1]) if len(numbers) else (0.0, 0.0)
    return low, high, high - low or abs(high) or 1.0


def _thin(n_curves: int) -> dict[str, Any]:
    return {"color": style.PALETTE[5], "lw": 0.6, "alpha": min(0.7, 0.12 + 8 / max(1, n_curves))}


def _add_gap_tick(ax: Axes, side: str, place: float, within: tuple[float, float] | None) -> None:
    """Keep the ticks that lie `within` the numbers, and add one for the missing values."""
    line = ax.xaxis if side == "x" else ax.yaxis
    ticks = [tick for tick in line.get_majorticklocs() if within and within[0] <= tick <= within[1]]
    line.set_ticks([*ticks, place], [*style.tick_texts(ticks), MISSING], **style.PLAIN)


def _heat_map(shown: PartialDependence, kept: list[Ints], ax: Axes | None) -> Axes:
    n_labels = len(kept[1]) * (shown.axes[1].kind == "labels")
    ax = style.prepare(ax, max(5.2, 2.2 + 0.2 * n_labels))
    (x_edges, across), (y_edges, up) = map(_cells, shown.axes, kept)
    padded = np.pad(shown.values, (0, 1), constant_values=np.nan)  # position -1 is a blank cell
    colours = padded[np.ix_(across, up)].T
    mesh = ax.pcolormesh(x_edges, y_edges, colours, cmap=style.low_to_high(), rasterized=True)
    for side, axis, own, edges in zip("xy", shown.axes, kept, (x_edges, y_edges), strict=True):
        line, has_gap = ax.xaxis if side == "x" else ax.yaxis, axis.is_gap[own].any()
        centres = (edges[:-1] + edges[1:]) / 2
        if axis.kind == "labels":
            names = [style.wrapped(text, 24, 1) for text in axis.texts[own]]
            places = np.delete(centres, -2) if len(centres) > len(own) else centres
            line.set_ticks(places, names, **(style.SLANTED if side == "x" else style.PLAIN))
            line.set_inverted(side == "y")
        else:
            style.number_ticks(ax, "x" if side == "x" else "y")
            if has_gap:
                _add_gap_tick(
                    ax, side, centres[-1], (edges[0], edges[-3]) if own[1:].size else None
                )
    ax.set_ylabel(style.wrapped(shown.axes[1].name, 38, 2), **style.PLAIN)
    style.colour_bar(ax, mesh, f"Mean {display.measure(shown)}")
    return ax


def _cells(axis: Axis, kept: Ints) -> tuple[Floats, Ints]:
    """The edges of a heat map's cells, and each cell's point. A blank one sets a gap apart."""
    own = kept[~axis.is_gap[kept]]
    if not len(own):
        return np.array([0.0, 1.0]), kept
    if axis.kind == "labels":
        edges, blank, width = np.arange(len(own) + 1.0), 0.2, 1.0
    else:
        x = axis.points[own].astype(np.float64)
        low, high, span = _extent(x)
        inner = x[1:] if axis.kind == "steps" else (x[:-1] + x[1:]) / 2
        edges = np.concatenate([[low - _MARGIN * span], inner, [high + _MARGIN * span]])
        blank, width = _MARGIN * span, 3 * _MARGIN * span
    if len(own) == len(kept):
        return edges, own
    return np.append(edges, edges[-1] + [blank, blank + width]), np.append(own, [-1, kept[-1]])
