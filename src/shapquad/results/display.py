"""The words and number formats of reprs, plots and reports, and a result as text or HTML."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from shapquad.arrays import Floats
from shapquad.indices import Banzhaf, BetaShapley, Index

# The rows of a printout's table, and the width of a cell in a terminal.
PRINTED_ROWS = 10
_CELL_WIDTH = 60
_WAYS = {
    "formula": "By a formula",
    "enumeration": "By enumerating coalitions",
    "sampling": "By sampling coalitions",
    "rescaling": "By rescaling the raw values",
}


def index_name(index: Index) -> str:
    """Such as "Shapley" or "Banzhaf(0.3)"."""
    if isinstance(index, BetaShapley):
        return f"Beta({index.alpha:g}, {index.beta:g}) Shapley"
    if isinstance(index, Banzhaf) and index.p != 0.5:
        return f"Banzhaf({index.p:g})"
    return type(index).__name__


def measure(result: Described) -> str:
    """The scale and the class or target, such as "log-odds, class bad"."""
    names = result.output_names
    if not names:
        return result.scale
    if len(names) == 1:
        return f"{result.scale}, {'class' if result.is_classifier else 'output'} {names[0]}"
    return f"{result.scale}, {len(names):,} {'classes' if result.is_classifier else 'outputs'}"


def caveats(result: Described) -> list[str]:
    """What a reader must be told beside these numbers."""
    return [] if result.inexact_reason is None else [f"Not exact: {result.inexact_reason}"]


def way(result: Described) -> str:
    """How the numbers were found, such as "By sampling coalitions, with calls to the model"."""
    return _WAYS[result.method] + ", with calls to the model" * result.calls_model


def notes(result: Described) -> list[str]:
    """A printout's last lines: the way, unless it is the usual formula, and the caveats."""
    is_usual = result.method == "formula" and not result.calls_model
    return [way(result)] * (not is_usual) + caveats(result)


def row_name(row_index: Any) -> str:
    """How to refer to a result's first row: by its index label, if it has one."""
    if row_index is None:
        return "This row"
    label = row_index[0]
    return f"Row {', '.join(map(str, label)) if isinstance(label, tuple) else label}"


def count(number: int, noun: str) -> str:
    """Such as "1 row" or "4,454 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rounded(value: float, *, like: float | None = None, sign: str = "-") -> str:
    """`value` with the decimals that give `like` (or itself) three significant digits."""
    size = abs(value if like is None else like)
    # Outside this range, plain decimals grow too long to read.
    if not 1e-5 <= size < 1e12:
        return f"{value:{sign}z.3g}"
    return f"{value:{sign}z,.{max(0, 2 - math.floor(math.log10(size)))}f}"


def printable(name: object) -> str:
    """A name or label as one line of text, with control characters spelled out."""
    return "".join(
        letter if letter.isprintable() or letter == "\xa0" else ascii(letter)[1:-1]
        for letter in str(name)
    )


@dataclass
class Printout:
    """A title, lines of text, and a table of names and numbers whose first row is its header."""

    title: str
    lines: list[str]
    table: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Described:
    """What every kind of result says about its numbers, as text or HTML. See `Result`."""

    scale: str = "prediction"
    output_names: list[Hashable] | None = None
    is_classifier: bool = False
    inexact_reason: str | None = None
    method: str = "formula"
    calls_model: bool = False

    @property
    def exact(self) -> bool:
        """Whether the numbers are the stated game's exact values, up to rounding."""
        return self.inexact_reason is None

    def _printout(self) -> Printout:
        raise NotImplementedError

    def __repr__(self) -> str:
        printout = self._printout()
        table = [(_shortened(printable(name)), number) for name, number in printout.table]
        left, right = (max((len(row[side]) for row in table), default=0) for side in (0, 1))
        rows = [f"  {name:<{left}}  {number:>{right}}" for name, number in table]
        return "\n".join([printout.title, *map(printable, printout.lines), *rows])

    def _repr_html_(self) -> str:
        printout = self._printout()
        lines = "".join(f"<br>{html_text(line)}" for line in printout.lines)
        # The classes keep the notebook's MathJax away from names with dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{printout.title}</b>{lines}</p>'
            f"{html_table(printout.table)}</div>"
        )


def ranking_table(heading: str, names: Sequence[object], sizes: Floats) -> list[tuple[str, str]]:
    """A printout's table of the first few names and their sizes, which are in descending order."""
    shown = zip(names[:PRINTED_ROWS], sizes, strict=False)
    table = [(str(name), rounded(size, like=sizes[0])) for name, size in shown]
    if len(sizes) > PRINTED_ROWS:
        table.append((f"... and {len(sizes) - PRINTED_ROWS:,} more", ""))
    return [(heading, "mean |value|"), *table]


def html_text(text: object) -> str:
    """Any name or label as HTML that shows just that text."""
    return escape(printable(text)).replace("$", "<span>$</span>")


def html_table(rows: Sequence[tuple[str, str]]) -> str:
    """Names on the left and numbers on the right, under a header row."""
    cells = "".join(
        f'<tr><{tag} style="text-align:left">{html_text(name)}</{tag}>'
        f'<{tag} style="text-align:right">{html_text(number)}</{tag}></tr>'
        for position, (name, number) in enumerate(rows)
        for tag in ["td" if position else "th"]
    )
    return f"<table>{cells}</table>" if rows else ""


def _shortened(text: str) -> str:
    half = _CELL_WIDTH // 2
    return text if len(text) <= _CELL_WIDTH else f"{text[: half - 3]}...{text[-half:]}"
