"""The words and number formats that reprs, plots and the report share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from shapquad.indices import Banzhaf, BetaShapley, Index

if TYPE_CHECKING:
    from shapquad.results.result import Result
    from shapquad.results.strengths import SubsetStrengths


def index_name(index: Index) -> str:
    """Such as "Shapley" or "Banzhaf(0.3)"."""
    if isinstance(index, BetaShapley):
        return f"Beta({index.alpha:g}, {index.beta:g}) Shapley"
    if isinstance(index, Banzhaf) and index.p != 0.5:
        return f"Banzhaf({index.p:g})"
    return type(index).__name__


def measure(result: Result | SubsetStrengths) -> str:
    """The scale and the class or target, such as "log-odds, class bad"."""
    names = result.output_names
    if not names:
        return result.scale
    if len(names) == 1:
        return f"{result.scale}, {'class' if result.is_classifier else 'output'} {names[0]}"
    return f"{result.scale}, {len(names):,} {'classes' if result.is_classifier else 'outputs'}"


def caveats(result: Result | SubsetStrengths) -> list[str]:
    """What a reader must be told beside these numbers."""
    return [] if result.inexact_reason is None else [f"Not exact: {result.inexact_reason}"]


def row_name(result: Result) -> str:
    """How to refer to a result's first row: by its index label, if it has one."""
    return "This row" if result.row_index is None else f"Row {result.row_index[0]}"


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
