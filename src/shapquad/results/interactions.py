"""One value for each row and subset of features."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.indices import Expansion
from shapquad.memory import require_memory
from shapquad.results import display, export, selection
from shapquad.results.display import Printout
from shapquad.results.result import Result
from shapquad.results.strengths import SubsetStrengths, member_columns, name_subsets, subset_title
from shapquad.results.value_arrays import descending, mean_absolute, row_blocks


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Interactions(Result):
    """The interaction index of subsets of features in each row.

    Attributes:
        order: The size of the subsets; with `aggregated`, of the largest ones.
        subsets: Sorted tuples of feature positions, by size and then in lexical order. Those that
            the model's structure makes zero may be left out.
        values: `(n, len(subsets))` or `(n, len(subsets), k)`: the whole index, not halved.
        aggregated: Whether all sizes from 1 to `order` have values. Under the Shapley index, these
            are then k-SII (n-Shapley) values.
        feature_values: For pairs that are not aggregated, each feature's own value, `(n, d)` or
            `(n, d, k)`, from which `to_matrix` makes its diagonal. Else None.
        standard_errors: Shaped like `values` if any row was sampled, else None.
    """

    order: int
    subsets: list[tuple[int, ...]]
    values: Floats
    aggregated: bool = False
    feature_values: Floats | None = None
    standard_errors: Floats | None = None

    _differences = ("values", "feature_values")
    _by_row_and_output = (*_differences, "standard_errors")

    @property
    def subset_names(self) -> list[tuple[Hashable, ...]]:
        """`subsets`, as feature names."""
        return name_subsets(self.subsets, self.feature_names)

    def of(self, *features: Hashable) -> Floats:
        """The values of the subset with these names, in any order: `(n,)` or `(n, k)`."""
        subset = tuple(sorted(selection.by_name(list(features), self.feature_names, "feature")))
        smallest = 1 if self.aggregated else self.order
        if not smallest <= len(subset) <= self.order or len(set(subset)) < len(subset):
            size = f"1 to {self.order}" if self.aggregated else self.order
            raise ValueError(f"These subsets have {size} distinct features, not {features}.")
        if subset not in self.subsets:
            return np.zeros(self.base_values.shape, self.values.dtype)
        return self.values[:, self.subsets.index(subset)]

    def strongest(self, top: int | None = 10) -> SubsetStrengths:
        """The `top` subsets of size `order` by mean absolute value.

        Several outputs are summed, except that a binary classifier's positive class stands alone.
        """
        if top is not None:
            selection.require_count("top", top)
        if self.output_axis is not None and not self.needs_output_name:
            return self.single_output().strongest(top)
        sizes = mean_absolute(self.values)
        sizes = sizes if sizes.ndim == 1 else sizes.sum(axis=1)
        full = np.flatnonzero([len(subset) == self.order for subset in self.subsets])
        best = full[descending(sizes[full])[:top]]
        return SubsetStrengths(
            subsets=selection.pick(self.subsets, best),
            strengths=sizes[best],
            feature_names=self.feature_names,
            order=self.order,
            n_rows=len(self),
            index=self.index,
            scale=self.scale,
            inexact_reason=self.inexact_reason,
            method=self.method,
            calls_model=self.calls_model,
            output_names=self.output_axis or self.output_names,
            is_classifier=self.is_classifier,
        )

    def to_matrix(self) -> Floats:
        """Pairs in shap's layout, `(n, d, d)` or `(n, d, d, k)`.

        Each pair's value is halved between its two entries, and the diagonal holds what is left of
        the feature's own value, so that the sum over either feature axis gives those values.
        """
        if self.order != 2 or (self.feature_values is None and not self.aggregated):
            raise ValueError(
                "Only pairs with their features' own values have a matrix. Use "
                "explainer.interactions(X, order=2), or to_frame() for these subsets."
            )
        n_features = len(self.feature_names)
        shape = (len(self), n_features, n_features, *self.values.shape[2:])
        require_memory(
            self.values.itemsize * math.prod(shape),
            f"An interaction matrix of shape {shape}",
            "Slice the rows first, or use values and subsets, which leave out the zeros.",
        )
        matrix = np.zeros(shape, self.values.dtype)
        ends = [(subset[0], subset[-1]) for subset in self.subsets]
        first, last = np.array(ends, dtype=np.intp).reshape(-1, 2).T
        diagonal = np.arange(n_features)
        for block in row_blocks(matrix):
            part, halves = matrix[block], self.values[block] / 2
            part[:, first, last] = halves
            part[:, last, first] += halves  # a single feature gets both halves
            if self.feature_values is not None:
                part[:, diagonal, diagonal] = self.feature_values[block] - part.sum(axis=2)
        return matrix

    def to_frame(self, *, long: bool = False) -> Any:
        """The values in the caller's frame library, with the caller's row index.

        Wide, it has a column such as "Age & Job" for each subset (and output). Long, it has a line
        for each row and subset (and output). Any standard errors follow the values.
        """
        errors = self.standard_errors
        if not long:
            titles = list(map(subset_title, self.subset_names))
            wide = list(export.columns_by_output(titles, self.values, self))
            if errors is not None:
                wide += export.columns_by_output(titles, errors, self, export.ERROR_ENDING)
            wide += export.scale_column(self, len(self))
            return export.make_frame(wide, self.data, self.row_index)
        (rows, subsets, *outputs), values = export.long_entries(self.values)
        lines: list[tuple[str, Any]] = [
            ("row", rows),
            *member_columns(self.subsets, self.feature_names, self.order, subsets),
        ]
        if self.output_axis is not None:
            lines.append(
                ("output_name", export.Coded(export.name_column(self.output_axis), outputs[0]))
            )
        labels = None if self.row_index is None else self.row_index[rows]
        lines.append(("value", values))
        if errors is not None:
            lines.append(("standard_error", errors.flatten()))
        lines += export.scale_column(self, len(rows))
        return export.make_frame(lines, self.data, labels, copy=False)

    def to_shap(self) -> Any:
        """A shap.Explanation of `to_matrix()`. A diagonal of remainders has NaN for its errors."""
        matrix, errors = self.to_matrix(), None
        if self.standard_errors is not None:
            errors = replace(self, values=self.standard_errors).to_matrix()
            if not self.aggregated:
                diagonal = np.arange(len(self.feature_names))
                errors[:, diagonal, diagonal] = np.nan
        return export.shap_explanation(self, matrix, errors)

    def _printout(self) -> Printout:
        printout = super()._printout()
        sizes = f"sizes 1 to {self.order}" if self.aggregated else f"size {self.order}"
        if self.aggregated and not isinstance(self.index, Expansion):
            sizes += " (k-SII)"
        printout.title += f"; {display.count(len(self.subsets), 'subset')} of {sizes}"
        printout.table = self.strongest()._printout().table
        printout.lines += self._outputs_in_table()
        return printout
