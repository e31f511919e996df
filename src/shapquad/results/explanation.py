"""One value for each row and feature, and its named columns for frames, files and clusters."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shapquad.arrays import Floats, Ints
from shapquad.data import as_table, is_sparse
from shapquad.data.cells import objects
from shapquad.data.convert import as_dense
from shapquad.errors import listing
from shapquad.memory import require_memory
from shapquad.results import arithmetic, display, matching
from shapquad.results.display import PRINTED_ROWS, Printout
from shapquad.results.export import (
    ERROR_ENDING,
    Coded,
    columns_by_output,
    distinct_columns,
    frame_library,
    long_entries,
    make_frame,
    name_column,
    scale_column,
    shap_explanation,
    stacked_frames,
)
from shapquad.results.feature_data import describe_cells, read_cells, read_feature
from shapquad.results.importance import checked_weights, interval, shares_of
from shapquad.results.relativities import Units
from shapquad.results.result import Result
from shapquad.results.segments import column_for
from shapquad.results.selection import Positions, pick, require_count
from shapquad.results.value_arrays import (
    descending,
    entries_at,
    largest_per_row,
    mean_absolute,
    placed_sum,
    sum_over_features,
    take_along,
    times,
)

OTHER_FEATURES = "Other features"
NamedArrays: TypeAlias = dict[str, NDArray[Any]]
Direction: TypeAlias = Literal["both", "up", "down"]

_SCORES = {"both": np.absolute, "up": np.positive, "down": np.negative}
# A reason takes about 200 bytes until its frame has it. Each feature costs time in each batch, so a
# batch also has many reasons for each feature.
_REASONS_AT_ONCE, _REASONS_PER_FEATURE = 250_000, 20


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Explanation(Result):
    """Each feature's value in each row.

    Explanations of the same rows add and subtract, with their features matched by name. A number
    multiplies or divides all values, and a number that is added goes to the base value.

    Attributes:
        values: `(n, d)` or `(n, d, k)` floats. On request a SciPy sparse array of that shape.
        standard_errors: Shaped and stored like `values` if any row was sampled, else None. In
            a sum of sampled results they are upper bounds.
        other_values: Shaped like `base_values`, the sum over the features that slicing has left
            out. None if there are none.
    """

    values: Any
    standard_errors: Any = None
    other_values: Floats | None = None

    _by_row_and_output = ("values", "standard_errors", "other_values")
    _differences = ("values", "other_values")
    # So that NumPy and pandas leave `number * explanation` to our operators.
    __array_priority__ = __pandas_priority__ = 10_000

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
        return self.totals if self.index.is_efficient else None

    @property
    def mean_absolute_values(self) -> Floats:
        """Each feature's importance, `(d,)`.

        Several outputs are summed, except that a binary classifier's positive class stands alone.
        """
        return self.importance_with_bounds(None, None)[0]

    def row_shares(self, weights: Any) -> Floats | None:
        """The caller's `weights`, a column or its name, checked and scaled to sum to 1."""
        if weights is None:
            return None
        return shares_of(checked_weights(column_for(self, weights, "weights")))

    def importance_with_bounds(self, shares: Floats | None, confidence: float | None) -> Floats:
        """Each feature's importance and, with `confidence`, its two bounds: `(1 or 3, d)`."""
        values = self.values
        if self.output_axis is not None and not self.needs_output_name:
            values = take_along(values, -1, len(self.output_axis) - 1)
        sizes = mean_absolute(values, shares)
        sizes = sizes.sum(axis=1) if self.needs_output_name else sizes
        if confidence is None:
            return sizes[None]
        return np.vstack([sizes, interval(values, sizes, shares, confidence)])

    def __add__(self, other: Explanation | float) -> Self:
        if isinstance(other, Explanation):
            return self._plus(other)
        number = arithmetic.as_number(other, "added to another explanation or to one number")
        if number == 0:  # with which `sum` starts
            return self
        fields = arithmetic.shifted_fields(self, number)
        return replace(self, base_values=self.base_values + number, **fields)

    def __mul__(self, factor: float) -> Self:
        factor = arithmetic.as_number(factor, "multiplied by one number")
        if factor == 1:
            return self
        arrays = {
            name: times(array, abs(factor) if name == "standard_errors" else factor)
            for name, array in self._arrays("base_values", *self._by_row_and_output).items()
        }
        return replace(self, **arrays, **arithmetic.scaled_fields(self, factor))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, divisor: float) -> Self:
        return self * (1 / arithmetic.as_number(divisor, "divided by one number"))

    def __neg__(self) -> Self:
        return self * -1

    def __sub__(self, other: Explanation | float) -> Self:
        if not isinstance(other, Explanation):
            other = arithmetic.as_number(other, "reduced by another explanation or by one number")
        return self + -other

    def __rsub__(self, number: float) -> Self:
        return -self + number

    def _plus(self, other: Explanation) -> Self:
        other = matching.with_outputs_of(self, other)
        matching.require_same_rows(self, other)
        fields = arithmetic.summed_fields(self, other)
        union = matching.union_of_features(self, other)
        names = union.fields["feature_names"]
        terms = (self, np.arange(len(self.feature_names))), (other, union.places)
        for term, places in terms:
            if term.other_values is not None and len(places) < len(names):
                lacking = pick(names, np.setdiff1d(np.arange(len(names)), places))
                raise ValueError(
                    f"One explanation was sliced by feature, and may have lost its values for "
                    f"[{listing(lacking)}]. Combine the explanations first, and slice afterwards."
                )
        # Samples of one row share their random numbers, so their errors are not independent.
        # Under any correlation, the standard error of a sum is at most the sum of the terms'.
        for name in ("values", "standard_errors"):
            arrays = [(own, at) for term, at in terms if (own := getattr(term, name)) is not None]
            fields[name] = placed_sum(arrays, len(names)) if arrays else None
        others = [term.other_values for term, _ in terms if term.other_values is not None]
        fields["other_values"] = np.sum(others, axis=0) if others else None
        fields["base_values"] = self.base_values + other.base_values
        return replace(self, **fields, **union.fields)

    def importance(self, *, weights: Any = None, confidence: float | None = None) -> Any:
        """A frame of the features and their `mean_absolute_values`, the largest first.

        With an output axis, each output also has a column of its own.

        Args:
            weights: Each row's weight, such as exposure: a column, or the name of one in `data`.
            confidence: A level such as 0.95, which adds the columns "lower" and "upper". They tell
                how far the importance could move with other rows from the same population.
        """
        shares = self.row_shares(weights)
        sizes, *bounds = self.importance_with_bounds(shares, confidence)
        table = [("feature", name_column(self.feature_names)), ("importance", sizes)]
        table += zip(("lower", "upper"), bounds, strict=False)
        if self.output_axis is not None:
            by_output = mean_absolute(self.values, shares)[:, None]
            table += columns_by_output(["importance"], by_output, self)
        table += scale_column(self, len(sizes))
        order = descending(sizes)
        return make_frame(((name, column[order]) for name, column in table), self.data)

    def reasons(
        self,
        top: int = 3,
        *,
        direction: Direction = "both",
        output_name: Hashable | None = None,
        relativities: bool = False,
    ) -> Any:
        """A frame of each row's largest values, each with a text such as "Job = freelance".

        Args:
            direction: "up" or "down" keeps only the features that push the output that way.
            output_name: The class or target. By default a binary classifier's positive class, or
                each row's likeliest class.
            relativities: Whether to show the values of a log scale as factors, exp(value).
        """
        require_count("top", top)
        n_features, frames = max(1, len(self.feature_names)), []
        size = max(_REASONS_AT_ONCE, _REASONS_PER_FEATURE * n_features) // min(top, n_features)
        for first in range(0, max(1, len(self)), size):
            batch = self if len(self) <= size else self.take(slice(first, first + size))
            reasons = reason_columns(batch, top, direction, output_name, relativities).items()
            scale = _scale_column(Units(self, relativities), len(batch))
            frames.append(make_frame([*reasons, *scale], self.data))
        return stacked_frames(frames, self.row_index)

    def to_frame(self, *, long: bool = False, relativities: bool = False) -> Any:
        """The values in the caller's frame library, with the caller's row index.

        Wide, it has a column for each feature (and output), then "base_value", "output" and any
        standard errors. Long, it has a line for each row and feature (and output), with the
        feature's own value. With `relativities`, the numbers of a log scale become factors,
        exp(value), whose product with "base_value" is "output".
        """
        units = Units(self, relativities)
        if long:
            lines = long_columns(self, units)
            labels = None if self.row_index is None else self.row_index[lines["row"]]
            return make_frame(lines.items(), self.data, labels, copy=False)
        library = frame_library(self.data)
        if is_sparse(self.values) and library.is_pandas():
            sparse_array = library.to_native_namespace().arrays.SparseArray
            parts = (
                _value_columns(self, units),
                total_columns(self, units),
                _error_columns(self, units),
            )
            fill = 1.0 if relativities else 0.0  # exp(0) is 1
            wide = [
                (name, sparse_array(own, fill_value=fill)) for part in parts for name, own in part
            ]
            wide += _scale_column(units, len(self))
        else:
            wide = list(flat_columns(self, relativities=relativities).items())
        frame = make_frame(wide, self.data, self.row_index)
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
        values, others = as_dense(self.values), self.other_values
        errors = None if self.standard_errors is None else as_dense(self.standard_errors)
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

    def _printout(self) -> Printout:
        printout = super()._printout()
        if len(self) == 1 and not self.needs_output_name:
            printout.table = self.single_output()._row_table()
        elif len(self):
            sizes = self.mean_absolute_values
            order = descending(sizes)
            names = pick(self.feature_names, order[:PRINTED_ROWS])
            printout.table = display.ranking_table("feature", names, sizes[order])
        if printout.table:
            printout.lines += self._outputs_in_table()
        return printout

    def _row_table(self) -> list[tuple[str, str]]:
        names, steps, _ = row_steps(self, PRINTED_ROWS)
        like = np.abs(steps).max(initial=0.0)
        return [
            (display.row_name(self.row_index), "value"),
            ("Base value", display.rounded(self.base_values[0], like=like)),
            *(
                (name, display.rounded(step, like=like, sign="+"))
                for name, step in zip(names, steps, strict=True)
            ),
            (total_name(self), display.rounded(self.totals[0], like=like)),
        ]


def row_steps(row: Explanation, limit: int) -> tuple[list[str], Floats, Floats]:
    """The steps from the base value to the total of one row and output, the largest first.

    Returns their names, sizes and standard errors (NaN if there are none). Features past the
    first `limit`, and those left out by slicing, make one last step.
    """
    values = as_dense(row.values)[0]
    order = descending(np.abs(values))
    # A step for "1 other feature" would take the room of that feature itself.
    shown, rest = np.split(order, [limit + (len(order) == limit + 1)])
    names = describe_cells(row, np.zeros_like(shown), shown).tolist()
    steps = values[shown]
    errors = np.full(len(shown), np.nan)
    if row.standard_errors is not None:
        errors = as_dense(row.standard_errors)[0, shown]
    if row.other_values is not None:
        names.append(OTHER_FEATURES)
        steps = np.append(steps, values[rest].sum() + row.other_values[0])
    elif len(rest):
        names.append(display.count(len(rest), "other feature"))
        steps = np.append(steps, values[rest].sum())
    return names, steps, np.append(errors, [np.nan] * (len(steps) - len(shown)))


def total_name(explanation: Explanation) -> str:
    """What to call `totals`, which is the model's output only for some indices."""
    return "Base value + sum" if explanation.outputs is None else "Output"


def flat_columns(
    explanation: Explanation,
    output: ArrayLike | None = None,
    *,
    reasons: int = 0,
    direction: Direction = "both",
    reserved: Iterable[str] = (),
    relativities: bool = False,
) -> NamedArrays:
    """One column for each feature, then "base_value", "output", any standard errors and reasons.

    With an output axis there is one of each for every output, named like "Age_bad". A name that
    is taken gets underscores at its end; features have the first claim after `reserved`. Names
    and types depend only on the model, the arguments, and whether there are standard errors.

    Args:
        output: The model's output, shaped like `base_values`. By default `explanation.outputs`;
            where that is None, there is no "output" column.
        reasons: How many of each row's top reasons to add, as in `reason_columns`.
        reserved: The names of columns that the caller will put beside these.
        relativities: Whether to show the numbers of a log scale as factors.
    """
    if is_sparse(explanation.values):
        require_memory(
            8 * math.prod(explanation.shape) * (1 if explanation.standard_errors is None else 2),
            "A dense column for each feature",
            "Use to_frame(long=True) or reasons(), or slice the rows or features first.",
        )
    reserved, units = list(reserved), Units(explanation, relativities)
    columns = distinct_columns(_value_columns(explanation, units), reserved)
    added = [*total_columns(explanation, units, output), *_error_columns(explanation, units)]
    if reasons:
        added += reason_columns(explanation, reasons, direction, None, relativities).items()
    added += _scale_column(units, len(explanation))
    return columns | distinct_columns(added, [*reserved, *columns])


def _value_columns(explanation: Explanation, units: Units) -> Iterator[tuple[str, Floats]]:
    for name, values in columns_by_output(
        explanation.feature_names, explanation.values, explanation
    ):
        yield name, units.values(values)


def _error_columns(explanation: Explanation, units: Units) -> Iterator[tuple[str, Floats]]:
    if explanation.standard_errors is not None:
        both = (
            columns_by_output(explanation.feature_names, array, explanation, ERROR_ENDING)
            for array in (explanation.values, explanation.standard_errors)
        )
        for (name, values), (_, errors) in zip(*both, strict=True):
            yield name, units.errors(values, errors)


def _scale_column(units: Units, n_lines: int) -> list[tuple[str, Any]]:
    return scale_column(units.result, n_lines, units.label(units.result.scale))


def total_columns(
    explanation: Explanation, units: Units, output: ArrayLike | None = None
) -> list[tuple[str, NDArray[Any]]]:
    """The base value and output columns of `flat_columns`, before names are made distinct."""
    totals = {"base_value": explanation.base_values}
    if (output := explanation.outputs if output is None else output) is not None:
        totals["output"] = np.asarray(output, dtype=np.float64)
        if totals["output"].shape != explanation.base_values.shape:
            raise ValueError(
                f"output has shape {np.shape(output)}, not {explanation.base_values.shape}."
            )
    stacked = units.values(np.stack(list(totals.values()), axis=1))
    return list(columns_by_output(totals, stacked, explanation))


def long_columns(explanation: Explanation, units: Units) -> dict[str, Any]:
    """One line for each row, feature and output; for sparse values, for the stored ones."""
    (rows, features, *outputs), values = long_entries(explanation.values)
    numbers, codes = np.full(len(values), np.nan), np.zeros(len(values), np.int32)
    labels: list[str | None] = [None]
    if is_sparse(explanation.values):
        shape = -1, 1
        cells: Iterable[Any] = (each[1:] for each in read_cells(explanation, rows, features))
    else:
        shape, count = (-1, math.prod(explanation.shape[2:])), len(explanation.feature_names)
        cells = ((slice(at, None, count), read_feature(explanation, at)) for at in range(count))
    for places, column in cells:
        if column is not None and column.labels is None:
            numbers.reshape(shape)[places] = column.numbers[:, None]
        elif column is not None:
            codes.reshape(shape)[places] = np.nan_to_num(column.numbers + len(labels))[:, None]
            labels += column.labels or []
    columns = {"row": rows, "feature": Coded(name_column(explanation.feature_names), features)}
    if explanation.output_axis is not None:
        columns["output_name"] = Coded(name_column(explanation.output_axis), outputs[0])
    columns |= {"value": units.values(values), "feature_value": numbers}
    columns["feature_label"] = Coded(objects(labels), codes)
    if explanation.standard_errors is not None:
        errors = entries_at(explanation.standard_errors, (rows, features, *outputs))
        columns["standard_error"] = units.errors(values, errors)
    return columns | dict(_scale_column(units, len(values)))


def likeliest_classes(explanation: Explanation) -> Ints | None:
    """Each row's position on the output axis, or None if the outputs do not rank classes."""
    if not (explanation.is_classifier and explanation.class_direction):
        return None
    return (explanation.class_direction * explanation.totals).argmax(axis=1)


def reason_columns(
    explanation: Explanation,
    top: int = 3,
    direction: Direction = "both",
    output_name: Hashable | None = None,
    relativities: bool = False,
) -> NamedArrays:
    """Each row's `top` reasons: "reason_1" ("Job = freelance"), "reason_1_value", and so on.

    A row with fewer non-zero values in that direction is filled with "" and 0. With an output
    axis, "reasons_for" comes first and names the output: `output_name`, a binary classifier's
    positive class, or each row's likeliest class. Sampled values add "reason_1_standard_error".
    """
    require_count("top", top)
    if direction not in _SCORES:
        raise ValueError(f'direction must be "both", "up" or "down", not {direction!r}.')
    top = min(top, len(explanation.feature_names))
    columns: NamedArrays = {}
    units = Units(explanation, relativities)
    errors, classes = explanation.standard_errors, None
    if explanation.needs_output_name and output_name is None and explanation.index.is_efficient:
        classes = likeliest_classes(explanation)
    if classes is not None:
        columns["reasons_for"] = name_column(explanation.output_axis or [])[classes]
        features: Ints = np.empty((len(classes), top), np.intp)
        values: Floats = np.empty(features.shape)
        for position in np.unique(classes):
            rows = np.flatnonzero(classes == position)
            plane = take_along(take_along(explanation.values, -1, int(position)), 0, rows)
            features[rows], values[rows] = largest_per_row(plane, top, _SCORES[direction])
    else:
        shown = explanation.single_output(output_name)
        errors = shown.standard_errors
        if explanation.output_axis is not None:
            columns["reasons_for"] = name_column(shown.output_names or []).repeat(len(shown))
        features, values = largest_per_row(shown.values, top, _SCORES[direction])
    texts = np.full(features.shape, "", dtype=object)
    found = features >= 0
    cells = np.nonzero(found)[0], features[found]
    texts[found] = describe_cells(explanation, *cells)
    parts = {"": texts, "_value": units.values(values)}
    if errors is not None:
        own = np.zeros(values.shape)
        own[found] = entries_at(errors, cells if classes is None else (*cells, classes[cells[0]]))
        parts[ERROR_ENDING] = units.errors(values, own)
    for place in range(top):
        columns |= {f"reason_{place + 1}{ending}": part[:, place] for ending, part in parts.items()}
    return columns
