"""One value for each row and feature."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import as_table, is_sparse
from shapquad.memory import require_memory
from shapquad.results import flat_columns as columns
from shapquad.results import frames, wording
from shapquad.results.display import SUMMARY_ROWS, Summary
from shapquad.results.feature_values import describe_cells
from shapquad.results.keys import Positions, pick
from shapquad.results.result import Result
from shapquad.results.shap_export import shap_explanation
from shapquad.results.values import dense, descending, mean_absolute, sum_over_features

OTHER_FEATURES = "Other features"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Explanation(Result):
    """Each feature's value in each row.

    Attributes:
        values: `(n, d)` or `(n, d, k)` float64. On request a SciPy sparse array of that shape.
        standard_errors: Shaped like `values` if those are sampled, else None.
        other_values: Shaped like `base_values`, the sum over the features that slicing has left
            out. None if there are none.
    """

    values: Any
    standard_errors: Floats | None = None
    other_values: Floats | None = None

    _by_row_and_output = ("values", "standard_errors", "other_values")
    _differences = ("values", "other_values")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        return self.values.shape

    @property
    def totals(self) -> Floats:
        """The base value plus all features' values, those left out by slicing included."""
        others = 0.0 if self.other_values is None else self.other_values
        return self.base_values + sum_over_features(self.values) + others

    @property
    def outputs(self) -> Floats | None:
        """The model's output for each row; None where the values need not add up to it."""
        return self.totals if self.index.is_efficient and self.standard_errors is None else None

    @property
    def mean_absolute_values(self) -> Floats:
        """Each feature's importance, `(d,)`.

        Several outputs are summed, except that a binary classifier's positive class stands alone.
        """
        sizes = mean_absolute(self.values)
        if self.output_axis is None:
            return sizes
        return sizes.sum(axis=1) if self.needs_output_name else sizes[:, -1]

    def importance(self) -> Any:
        """A frame of the features and their `mean_absolute_values`, the largest first.

        With an output axis, each output also has a column of its own.
        """
        sizes = self.mean_absolute_values
        table = [("feature", frames.name_column(self.feature_names)), ("importance", sizes)]
        if self.output_axis is not None:
            by_output = mean_absolute(self.values)[:, None]
            table += columns.columns_by_output(["importance"], by_output, self)
        order = descending(sizes)
        return frames.make_frame(((name, column[order]) for name, column in table), self.data)

    def reasons(
        self,
        top: int = 3,
        *,
        direction: columns.Direction = "both",
        output_name: Hashable | None = None,
    ) -> Any:
        """A frame of each row's largest values, each with a text such as "Job = freelance".

        Args:
            direction: "up" or "down" keeps only the features that push the output that way.
            output_name: The class or target. By default a binary classifier's positive class, or
                each row's highest class.
        """
        reasons = columns.reason_columns(self, top, direction, output_name)
        return frames.make_frame(reasons.items(), self.data, self.row_index)

    def to_frame(self, *, long: bool = False) -> Any:
        """The values in the caller's frame library, with the caller's row index.

        Wide, it has a column for each feature (and output), then "base_value" and "output". Long,
        it has a line for each row and feature (and output), with the feature's own value.
        """
        if long:
            lines = columns.long_columns(self)
            labels = None if self.row_index is None else self.row_index[lines["row"]]
            return frames.make_frame(lines.items(), self.data, labels)
        library = frames.frame_library(self.data)
        if is_sparse(self.values) and library.is_pandas():
            sparse_array = library.to_native_namespace().arrays.SparseArray
            own = columns.columns_by_output(self.feature_names, self.values, self)
            wide = [
                (name, sparse_array(values, fill_value=0.0))
                for name, values in itertools.chain(own, columns.total_columns(self))
            ]
        else:
            wide = list(columns.flat_columns(self).items())
        frame = frames.make_frame(wide, self.data, self.row_index)
        if library.is_pandas_like() and self.output_axis is None:
            # pandas also takes integers and tuples as names.
            frame.columns = [*self.feature_names, *frame.columns[len(self.feature_names) :]]
        return frame

    def to_shap(self) -> Any:
        """A dense shap.Explanation, for shap's plots. Slice it as usual: `.to_shap()[0]`.

        Features that slicing has left out make one last feature, so that each row still adds up.
        """
        # The values twice, and the data as numbers and as Python objects (4 words each).
        require_memory(
            8 * (2 * math.prod(self.shape) + 5 * math.prod(self.shape[:2])),
            "A shap.Explanation, which is dense,",
            "Slice the rows or features first.",
        )
        # Copies, because some of shap's plots write to the values.
        values, errors, others = dense(self.values), self.standard_errors, self.other_values
        if others is None:
            return shap_explanation(self, values.copy(), None if errors is None else errors.copy())
        if errors is not None:  # the left-out features' errors are not independent
            errors = np.concatenate([errors, np.full_like(others, np.nan)[:, None]], axis=1)
        values = np.concatenate([values, others[:, None]], axis=1)
        return shap_explanation(self, values, errors, OTHER_FEATURES)

    def _take_features(self, features: Positions) -> Self:
        positions = np.arange(len(self.feature_names))[features]
        if len(np.unique(positions)) < len(positions):
            raise ValueError("A feature can be chosen only once.")
        arrays = self._sliced(("values", "standard_errors"), 1, features)
        others = self.other_values
        if len(positions) < len(self.feature_names):
            left_out = sum_over_features(self.values) - sum_over_features(arrays["values"])
            others = left_out if others is None else others + left_out
        kept, groups = positions, None
        if self.feature_columns is not None:
            groups = pick(self.feature_columns, positions)
            kept = np.array(sorted({column for group in groups for column in group}), np.intp)
            groups = [tuple(np.searchsorted(kept, group).tolist()) for group in groups]
        return replace(
            self,
            data=None if self.data is None else as_table(self.data).select(kept).native,
            feature_names=pick(self.feature_names, positions),
            feature_columns=groups,
            other_values=others,
            **arrays,
        )

    def _summary(self) -> Summary:
        summary = super()._summary()
        if len(self) == 1 and not self.needs_output_name:
            summary.table = self.single_output()._row_table()
        elif len(self):
            sizes = self.mean_absolute_values
            summary.table = [("feature", "mean |value|")] + [
                (
                    str(self.feature_names[feature]),
                    wording.rounded(sizes[feature], like=sizes.max()),
                )
                for feature in descending(sizes)[:SUMMARY_ROWS]
            ]
            if len(sizes) > SUMMARY_ROWS:
                summary.table.append((f"... and {len(sizes) - SUMMARY_ROWS:,} more", ""))
        if summary.table:
            summary.lines += self._outputs_in_table()
        return summary

    def _row_table(self) -> list[tuple[str, str]]:
        names, steps, _ = row_steps(self, SUMMARY_ROWS)
        like = np.abs(steps).max(initial=0.0)
        return [
            (wording.row_name(self), "value"),
            ("Base value", wording.rounded(self.base_values[0], like=like)),
            *(
                (name, wording.rounded(step, like=like, sign="+"))
                for name, step in zip(names, steps, strict=True)
            ),
            (total_name(self), wording.rounded(self.totals[0], like=like)),
        ]


def row_steps(row: Explanation, limit: int) -> tuple[list[str], Floats, Floats]:
    """The steps from the base value to the total of one row and output, the largest first.

    Returns their names, sizes and standard errors (NaN if there are none). Features past the
    first `limit`, and those left out by slicing, make one last step.
    """
    values = dense(row.values)[0]
    order = descending(np.abs(values))
    # A step for "1 other feature" would take the room of that feature itself.
    shown, rest = np.split(order, [limit + (len(order) == limit + 1)])
    names = describe_cells(row, np.zeros_like(shown), shown).tolist()
    steps = values[shown]
    errors = np.full(len(shown), np.nan)
    if row.standard_errors is not None:
        errors = row.standard_errors[0, shown]
    if row.other_values is not None:
        names.append(OTHER_FEATURES)
        steps = np.append(steps, values[rest].sum() + row.other_values[0])
    elif len(rest):
        names.append(wording.count(len(rest), "other feature"))
        steps = np.append(steps, values[rest].sum())
    return names, steps, np.append(errors, [np.nan] * (len(steps) - len(shown)))


def total_name(explanation: Explanation) -> str:
    """What to call `totals`, which is the model's output only for some indices."""
    return "Base value + sum" if explanation.outputs is None else "Output"
