"""The look that all plots share. Matplotlib's global settings are never changed."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from shapquad.results import display
from shapquad.results.result import Result
from shapquad.results.strengths import SubsetStrengths

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
UP, DOWN = "#D55E00", "#0072B2"
PALETTE = (DOWN, UP, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
INK, MUTED, NEUTRAL, FAINT = "#222222", "#595959", "#9A9A9A", "#E4E4E4"

# Users' names are text, never TeX: "$" and "_" must come through.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
SLANTED: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} | PLAIN
SMALL = 8.5
WIDTH = 7.5  # inches: fills a slide's half or a page's text width

Shown = TypeVar("Shown", bound=Result)

_detached = ContextVar("detached", default=False)


@contextmanager
def detached_figures() -> Iterator[None]:
    """Make new figures without pyplot, so that they open no window and join no notebook cell."""
    token = _detached.set(True)
    try:
        yield
    finally:
        _detached.reset(token)


def require_matplotlib() -> None:
    """Raise, with the way out, unless Matplotlib is installed."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError('Plots need Matplotlib: pip install "shapquad[plot]"') from error


def require_kind(result: object, *kinds: type) -> None:
    if not isinstance(result, kinds):
        module = type(result).__module__
        advice = " Pass what sq.explain returns. sq.TreeExplainer's results go into shap.plots."
        raise TypeError(
            f"This plot takes shapquad's {' or '.join(kind.__name__ for kind in kinds)}, not "
            f"{module}.{type(result).__name__}." + advice * module.startswith(("shap.", "numpy"))
        )


def require_rows(result: Any, *kinds: type[Result]) -> None:
    """Raise unless `result` is of one of these kinds and has something to show."""
    require_kind(result, *kinds)
    if not len(result) or not result.feature_names:
        raise ValueError("There is nothing to plot: the result has no rows or no features.")


def one_row(result: Shown, row: int) -> tuple[Shown, str]:
    """The row at a position, and its name."""
    chosen = result.take(row)
    if len(chosen) != 1:
        raise ValueError(f"row must be the position of one row, not {row!r}.")
    unlabelled = result.row_index is None and len(result) > 1
    return chosen, f"Row {row}" if unlabelled else display.row_name(chosen.row_index)


def prepare(ax: Axes | None, height: float) -> Axes:
    """Restyle `ax`, or the Axes of a new figure of this height in inches."""
    if ax is None:
        require_matplotlib()
        new_figure: Any
        if _detached.get():
            from matplotlib.figure import Figure as new_figure
        else:
            from matplotlib.pyplot import figure as new_figure
        figure = new_figure(figsize=(WIDTH, height), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.12, h_pad=0.1)
        ax = figure.add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(NEUTRAL)
    ax.tick_params(color=NEUTRAL)
    ax.set_axisbelow(True)
    return ax


def prepare_rows(ax: Axes | None, names: Sequence[object], pitch: float = 0.32) -> Axes:
    """Axes with a named row at y = 0, 1, ... from the top down, at least `pitch` inches apart."""
    labels = [wrapped(name) for name in names]
    lines = max(label.count("\n") + 1 for label in labels)
    ax = prepare(ax, 1.3 + len(labels) * max(pitch, 0.04 + 0.17 * lines))
    ax.set_yticks(range(len(labels)), labels, **PLAIN)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    return ax


def set_title(ax: Axes, title: str) -> None:
    ax.set_title(wrapped(title, 50, 2), loc="left", fontweight="bold", **PLAIN)


def finish(ax: Axes, result: display.Described, title: str, x_label: str, *notes: str) -> Axes:
    """Add the title and x label and, under those, the notes and the result's caveats."""
    set_title(ax, title)
    ax.set_xlabel(wrapped(x_label, 64), **PLAIN)
    lines = [wrapped(note, 76, 6) for note in (*notes, *display.caveats(result)) if note]
    if lines:
        ax.annotate(
            "\n".join(lines),
            (0.5, 0),
            xycoords=ax.xaxis.label,
            xytext=(0, -6),
            textcoords="offset points",
            ha="center",
            va="top",
            fontsize=SMALL,
            color=MUTED,
            **PLAIN,
        )
    return ax


def number(value: float, like: float, sign: str = "-") -> str:
    """A rounded number with the minus sign that Matplotlib's ticks have."""
    return display.rounded(value, like=like, sign=sign).replace("-", "\N{MINUS SIGN}")


def number_ticks(ax: Axes, axis: Literal["x", "y"]) -> None:
    """Keep the ticks of a finished axis apart, and write amounts as 250,000."""
    from matplotlib.ticker import MaxNLocator, ScalarFormatter

    line = ax.xaxis if axis == "x" else ax.yaxis
    if line.get_scale() != "linear":  # the caller's own choice
        return
    low, high = ax.get_xlim() if axis == "x" else ax.get_ylim()
    size = max(abs(low), abs(high))
    # Numbers below 10,000 may be years and get no comma, and a narrow range needs its decimals.
    if 1e4 <= size < 1e12 and high - low > 100:
        n_steps = 6 if size < 1e7 else 3
        line.set_major_formatter(lambda tick, _: number(tick, size))
    else:
        n_steps = 7
        line.set_major_formatter(ScalarFormatter(useOffset=False))
    line.set_major_locator(MaxNLocator(n_steps, steps=[1, 2, 2.5, 5, 10]))


def tick_texts(ticks: Sequence[float]) -> list[str]:
    """Labels for numbers on an axis that also has other ticks. Years get no comma."""
    largest = max(map(abs, ticks), default=0)
    form = ",.12g" if largest >= 1e4 else ".12g"
    exact = (tick if abs(tick) > 1e-12 * largest else 0.0 for tick in ticks)  # 0 may be rounded
    return [format(tick, form).replace("-", "\N{MINUS SIGN}") for tick in exact]


def logarithmic_x(ax: Axes, low: float, high: float) -> None:
    """Make the x axis logarithmic between these limits, with plain numbers at its ticks."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    ax.set_xscale("log")
    ax.set_xlim(low, high)
    # Within one decade, powers of ten would leave the axis almost without ticks.
    multiples = (1.0, 2.0, 5.0) if high < 300 * low else (1.0,)
    evenly = MaxNLocator(5, steps=[1, 2, 2.5, 5, 10])
    ax.xaxis.set_major_locator(evenly if high < 10 * low else LogLocator(subs=multiples))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(lambda tick, _: f"{tick:,.10g}")


def y_label(ax: Axes, label: str, result: display.Described) -> None:
    """Label the y axis, with the scale and class on a line of their own."""
    ax.set_ylabel(f"{label}\n({wrapped(display.measure(result), 38, 2)})", **PLAIN)
    number_ticks(ax, "y")


def value_label(result: Result | SubsetStrengths, noun: str = "value") -> str:
    """Such as "Shapley value (log-odds, class bad)"."""
    return f"{display.index_name(result.index)} {noun} ({display.measure(result)})"


def write_beside(ax: Axes, text: str, x: float, y: float, **options: Any) -> None:
    """Write a number just to the right of a point."""
    ax.annotate(text, (x, y), (5, 0), textcoords="offset points", size=9, va="center", **options)


def legend(
    ax: Axes, handles: Sequence[Any], names: Sequence[str], title: str = "", **options: Any
) -> None:
    """A frameless legend, by default to the right of `ax`, whose names stay plain text."""
    options = {"loc": "upper left", "bbox_to_anchor": (1, 1)} | options
    options |= {"frameon": False, "fontsize": 9, "alignment": "left"}
    # Named afterwards, because Matplotlib may drop a label that starts with an underscore.
    box = ax.legend(handles, ["name"] * len(handles), **options)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=wrapped(name, 28), **PLAIN)
    box.set_title(wrapped(title, 24))
    box.get_title().set(**PLAIN)


def colour_bar(ax: Axes, mappable: Any, label: str) -> Any:
    """A slim colour bar to the right of `ax`, inside its own space in the figure."""
    bar = ax.figure.colorbar(mappable, cax=ax.inset_axes((1.03, 0.2, 0.022, 0.6)))
    bar.outline.set_visible(False)
    bar.ax.tick_params(length=0, labelsize=9)
    bar.set_label(wrapped(label, 36, 2), fontsize=9, **PLAIN)
    return bar


def low_to_high() -> Any:
    """The colour map for features' own values: plasma, less the end that fades into white."""
    from matplotlib import colormaps, colors

    return colors.ListedColormap(colormaps["plasma"](np.linspace(0.02, 0.86, 256)))


def wrapped(name: object, width: int = 32, max_lines: int = 4) -> str:
    """A name on a few lines. Past those it loses its middle: names often differ at the end."""
    text = display.printable(name)
    lines = textwrap.wrap(text, width)
    if len(lines) > max_lines:
        start = text[: width // 2] if max_lines == 1 else ""
        lines[max_lines - 1 :] = [f"{start}…{text[len(start) + 1 - width :]}"]
    return "\n".join(lines)
