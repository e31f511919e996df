"""One summary of a result, shown as text in a terminal and as HTML in a notebook."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from shapquad.results.wording import printable

# The rows of a summary's table, and the width of a cell in a terminal.
SUMMARY_ROWS = 10
_CELL_WIDTH = 60


@dataclass
class Summary:
    """A title, lines of text, and a table of names and numbers whose first row is its header."""

    title: str
    lines: list[str]
    table: list[tuple[str, str]] = field(default_factory=list)


class Displayed:
    """Gives both reprs to a class that has a summary."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        summary = self._summary()
        table = [(_shortened(printable(name)), number) for name, number in summary.table]
        left, right = (max((len(row[side]) for row in table), default=0) for side in (0, 1))
        rows = [f"  {name:<{left}}  {number:>{right}}" for name, number in table]
        return "\n".join([summary.title, *map(printable, summary.lines), *rows])

    def _repr_html_(self) -> str:
        summary = self._summary()
        lines = "".join(f"<br>{html_text(line)}" for line in summary.lines)
        # The classes keep the notebook's MathJax away from names with dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{summary.title}</b>{lines}</p>'
            f"{html_table(summary.table)}</div>"
        )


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
