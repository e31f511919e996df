"""One row's values, leaf by leaf, in exact fractions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from shapquad.data.cells import objects
from shapquad.lazy import cached_property
from shapquad.results import display, export
from shapquad.results.origins import Origin

_SHOWN_LEAVES = 20
_SHOWN_FEATURES = 8
_CONDITIONS_WIDTH = 60
_LONGEST_TERM = 10**6  # a fraction with longer terms reads better as a decimal


@dataclass(frozen=True, repr=False)
class AuditLeaf:
    """One line of an audit.

    Attributes:
        tree, node: The tree's position in the model, and the leaf's among the tree's nodes.
        conditions: Those on the path from the root.
        is_reached: Whether the row meets them all.
        value: What the leaf adds to the output of a row that reaches it.
        base: Its part of the base value.
        parts: Its part of the value of each feature on its path. Other features get none.
    """

    tree: int
    node: int
    conditions: tuple[str, ...]
    is_reached: bool
    value: Fraction
    base: Fraction
    parts: dict[Hashable, Fraction]

    def __repr__(self) -> str:
        parts = "".join(f", {name}: {_short(part)}" for name, part in self.parts.items())
        return display.printable(
            f"AuditLeaf(tree {self.tree}, {_path(self)}; value {_short(self.value)}, "
            f"base {_short(self.base)}{parts})"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Audit:
    """How each leaf adds to one row's base value and to its features' values.

    Attributes:
        leaves: Tree by tree, from left to right.
        intercept: What the model adds to its trees.
        feature_names: In the order of the row's columns.
        data: The row, as a table.
        output_name: The class or target, or None.
        scale: What the output is, in words.
        inexact_reason: Why these are not the exact values of the row's columns, or None.
        game, dependencies, origins: As for any `Result`.
    """

    leaves: list[AuditLeaf]
    intercept: Fraction
    feature_names: list[Hashable]
    data: Any
    output_name: Hashable | None
    scale: str
    inexact_reason: str | None
    game: str = "path-dependent"
    dependencies: dict[str, tuple[Hashable, ...]] | None = None
    origins: tuple[Origin, ...] = (Origin(),)

    @cached_property
    def base_value(self) -> Fraction:
        """The intercept plus every leaf's base part."""
        return self.intercept + _sum([leaf.base for leaf in self.leaves])

    @cached_property
    def values(self) -> dict[Hashable, Fraction]:
        """Each feature's Shapley value: the sum of its parts."""
        parts: dict[Hashable, list[Fraction]] = {name: [] for name in self.feature_names}
        for leaf in self.leaves:
            for name, part in leaf.parts.items():
                parts[name].append(part)
        return {name: _sum(listed) for name, listed in parts.items()}

    @cached_property
    def output(self) -> Fraction:
        """The intercept plus the leaves that the row reaches. It equals base value plus values."""
        return self.intercept + _sum([leaf.value for leaf in self.leaves if leaf.is_reached])

    def to_frame(self, *, fractions: bool = False) -> Any:
        """The table in the caller's frame library: the leaves, the intercept and their sum.

        Features that no leaf depends on are left out. With `fractions`, the numbers are exact text
        such as "73/3", which `fractions.Fraction` reads.
        """
        names = self._used_features()
        trees, paths, reached, *numbers = zip(*self._lines(self.leaves, names), strict=True)
        titles = ["value", "base", *map(str, names)]
        columns = [
            objects([_exact(each) for each in column]) if fractions else np.array(column, float)
            for column in numbers
        ]
        leading = {
            "tree": np.array(trees),
            "conditions": objects(paths),
            "reached": np.array(reached),
        }
        return export.make_frame([*leading.items(), *zip(titles, columns, strict=True)], self.data)

    def __repr__(self) -> str:
        used = self._used_features()
        largest = sorted(used, key=lambda name: -abs(float(self.values[name])))[:_SHOWN_FEATURES]
        names = [name for name in used if name in largest]
        table = [["Tree", "Conditions", "Reached", "Value", "Base", *map(str, names)]]
        for tree, path, reached, *numbers in self._lines(self.leaves[:_SHOWN_LEAVES], names):
            if len(path) > _CONDITIONS_WIDTH:
                path = "... " + path[4 - _CONDITIONS_WIDTH :].split(" and ", 1)[-1]
            lead = ["", path, ""] if tree < 0 else [str(tree), path, "yes" if reached else ""]
            table.append([*lead, *map(_short, numbers)])
        if (n_hidden := len(self.leaves) - _SHOWN_LEAVES) > 0:
            hidden = ["", f"... and {n_hidden:,} more", *[""] * (len(table[0]) - 2)]
            table.insert(1 + _SHOWN_LEAVES, hidden)
        output = "" if self.output_name is None else f", output {self.output_name}"
        lines = [f"Audit of one row: Shapley, {self.game} game: {self.scale}{output}"]
        if self.inexact_reason is not None:
            lines.append(f"Not exact: {self.inexact_reason}")
        if len(names) < len(used):
            lines.append(f"The {len(names)} largest of {len(used):,} features; see to_frame()")
        return "\n".join([*map(display.printable, lines), *_aligned(table)])

    def _used_features(self) -> list[Hashable]:
        used = {name for leaf in self.leaves for name in leaf.parts}
        return [name for name in self.feature_names if name in used]

    def _lines(self, leaves: list[AuditLeaf], names: list[Hashable]) -> list[tuple[Any, ...]]:
        """(tree, conditions, reached, value, base, *parts). Lines that are no leaf have tree -1."""
        zero = Fraction(0)
        lines: list[tuple[Any, ...]] = []
        for leaf in leaves:
            parts = (leaf.parts.get(name, zero) for name in names)
            lines.append((leaf.tree, _path(leaf), leaf.is_reached, leaf.value, leaf.base, *parts))
        if self.intercept:
            zeros = [zero] * len(names)
            lines.append((-1, "Intercept", True, self.intercept, self.intercept, *zeros))
        sums = (self.values[name] for name in names)
        return [*lines, (-1, "Sum", False, self.output, self.base_value, *sums)]


def _sum(terms: Sequence[Fraction]) -> Fraction:
    """Neighbours first: their denominators are alike, and only the last few sums are long."""
    while len(terms) > 1:
        terms = [sum(terms[at : at + 2], Fraction(0)) for at in range(0, len(terms), 2)]
    return terms[0] if terms else Fraction(0)


def _path(leaf: AuditLeaf) -> str:
    return " and ".join(leaf.conditions) or "always"


def _short(number: Fraction) -> str:
    is_short = max(abs(number.numerator), number.denominator) < _LONGEST_TERM
    return str(number) if is_short else f"{float(number):.6g}"


def _exact(number: Fraction) -> str:
    from decimal import Decimal  # str() refuses integers of more than 4,300 digits

    terms = number.as_integer_ratio()[: 1 if number.denominator == 1 else 2]
    return "/".join(str(Decimal(term)) for term in terms)


def _aligned(table: list[list[str]]) -> Iterable[str]:
    """Conditions go to the left of their column, and all else to the right."""
    cells = [[display.printable(cell) for cell in line] for line in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        padded = (f"{cell:{'<' if at == 1 else '>'}{widths[at]}}" for at, cell in enumerate(line))
        yield "  ".join(padded).rstrip()
