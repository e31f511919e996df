"""Why a mean output moved between two tables."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data.cells import objects
from shapquad.indices import Shapley
from shapquad.results import display
from shapquad.results.display import PRINTED_ROWS, Printout
from shapquad.results.explanation import Explanation, row_steps
from shapquad.results.export import make_frame
from shapquad.results.summary import Summary
from shapquad.results.value_arrays import descending


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Change(Summary):
    """Each feature's part in the change of the mean output, or of the mean loss.

    `values.sum(axis=0) + base_change` is `after - before`, even where rows were sampled.

    Attributes:
        before, after: The two tables' mean outputs. They are never sampled.
        values: `(d,)` or `(d, k)`: how far each feature's mean Shapley value moved.
        standard_errors: Shaped like `values` if anything was sampled, else None.
        base_change: How far the mean base value moved. It is the part that the rows' labels and
            offsets have of their own, and 0 without those.
        base_name: What to call that part: "Labels", "Offsets", "Labels and offsets", or None.
        n_rows: The number of rows in each table.
    """

    before: Any
    after: Any
    values: Floats
    standard_errors: Floats | None = None
    base_change: Any
    base_name: str | None = None
    feature_names: list[Hashable]
    n_rows: tuple[int, int]
    game: str

    _levels = ("before", "after")
    _differences = ("values", "base_change")
    _sizes = ("standard_errors",)

    @property
    def total(self) -> Any:
        """The change of the mean output, `after - before`."""
        return self.after - self.before

    def to_frame(self) -> Any:
        """The parts, largest first: "feature", "value" and, if sampled, "standard_error".

        The labels' and offsets' own part is one of the lines, so "value" adds up to `total`.
        """
        names, values, errors = self._parts()
        order = descending(abs(values).reshape(len(names), -1).sum(axis=1))
        columns = [("feature", objects([str(name) for name in names])[order])]
        columns += self._columns("value", values[order])
        if errors is not None:
            columns += self._columns("standard_error", errors[order])
        return make_frame(columns, self.library)

    def as_row(self, output_name: Hashable | None = None) -> Explanation:
        """One output's parts as the explanation of one row, which leads from before to after."""
        shown = self.single_output(output_name)
        names, values, errors = shown._parts()
        return Explanation(
            values=values[None],
            standard_errors=None if errors is None else errors[None],
            base_values=np.array([shown.before]),
            data=None,
            feature_names=names,
            output_names=shown.output_names,
            is_classifier=shown.is_classifier,
            game=self.game,
            index=Shapley(),
            output=self.output,
            scale=self.scale,
            inexact_reason=self.inexact_reason,
            method=self.method,
        )

    def _parts(self) -> tuple[list[Hashable], Floats, Floats | None]:
        errors = self.standard_errors
        if self.base_name is None:
            return self.feature_names, self.values, errors
        own = np.asarray(self.base_change)[None]
        errors = None if errors is None else np.concatenate([errors, np.zeros_like(own)])
        names = [*self.feature_names, f"({self.base_name})"]
        return names, np.concatenate([self.values, own]), errors

    def _printout(self) -> Printout:
        title = f"Change from {self.n_rows[0]:,} rows to {display.count(self.n_rows[1], 'row')}"
        lines = [f"Shapley, {self.game} game: mean {display.measure(self)}", *display.notes(self)]
        if self.needs_output_name:
            return Printout(title, [*lines, "For the parts, see to_frame() or single_output()"])
        shown = self.single_output()
        names, steps, errors = row_steps(shown.as_row(), PRINTED_ROWS)
        like = np.abs(steps).max(initial=0.0)
        texts = [display.rounded(step, like=like, sign="+") for step in steps]
        for at in np.flatnonzero(~np.isnan(errors)):
            texts[at] += f" \N{PLUS-MINUS SIGN} {display.rounded(errors[at], like=like)}"
        table = [
            ("", "mean"),
            ("Before", display.rounded(shown.before, like=like)),
            *zip(names, texts, strict=True),
            ("After", display.rounded(shown.after, like=like)),
        ]
        return Printout(
            title, lines + [f"Below: {display.measure(shown)}"] * self.has_output_axis, table
        )
