"""What all results share: how they were made, and slicing by row and output."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data import as_table
from shapquad.errors import listing
from shapquad.indices import Index
from shapquad.results import display, selection
from shapquad.results.display import Printout
from shapquad.results.origins import joint_origin, origin_fields
from shapquad.results.output_choice import WithOutputs
from shapquad.results.segments import Segments, column_for, name_of_column, segment_rows
from shapquad.results.selection import ALL, Positions
from shapquad.results.value_arrays import take_along

# Results that were pickled before they had `class_total` get it from their scale when they open.
_STORED_CLASS_TOTALS = {"probability": 1.0} | dict.fromkeys(
    ("log-odds", "half log-odds", "decision function", "latent mean", "margin", "weighted vote"),
    0.0,
)
# The same for `log_rate`. Any other scale is unknown.
_STORED_LOG_RATES = {"log-odds": 1.0, "half log-odds": 2.0, "log of the mean": 1.0} | dict.fromkeys(
    ("probability", "log loss", "squared error"), 0.0
)
METHODS = ("formula", "enumeration", "sampling", "rescaling")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(WithOutputs):
    """What was explained, and how.

    `result[rows, features, outputs]` is a result of the same kind. Rows go by position; features
    and outputs by name or position. Only the output axis is ever dropped, by choosing one output.

    Attributes:
        base_values: The value of the empty coalition plus any offset, `(n,)` or `(n, k)`.
        data: The explained columns as the caller gave them: an array, CSR array or data frame.
        feature_names: One name for each feature: a column's own, a group's, or "x0", "x1", ...
        feature_columns: The positions in `data` of each feature's columns, or None if feature j
            is column j.
        output_names: Class labels or target names. Without an output axis, the one class or
            target that is explained, or None.
        is_classifier: Whether `output_names` are class labels.
        classes: A classifier's labels; None once outputs have been chosen. With two classes
            and no output axis, either can be chosen, as one's values are minus the other's.
        class_total: What the outputs for those two classes add up to: 1 for probabilities, and 0
            for scores.
        class_direction: 1 if a likelier class has a higher output, -1 if a lower one, as after
            a change of sign, and 0 if neither holds, as in a difference of two models.
        row_index: The pandas index of the rows, or None.
        game: "path-dependent", "interventional" or "factor-dropping".
        index: The index that weighs the coalitions.
        output: "raw", "response" or "log_loss"; "mixed" for a sum of different ones.
        scale: What the explained output is, in words: "log-odds", "probability", ...
        is_scale_named: Whether the caller chose those words. Tables then show them too.
        log_rate: The factor that turns the output into the natural logarithm of the odds or the
            mean, usually 1. It is 0 if the scale is not logarithmic, and None if that is unknown.
        inexact_reason: Why the numbers are not the stated game's exact values, or None.
        error_bound: A proven bound on the quadrature error of any value; 0 for an exact rule.
            None if there is none, as for sampled values.
        method: How the values were found: the last of `METHODS` that any row took.
        calls_model: Whether the model, or a part of it, was called on every coalition.
        dependencies: For each column that the user's own steps make, the features that it was
            taken to depend on. None if there are no such steps.
        origins: The models and backgrounds behind the rows. There are several after `concat`.
        row_origins: Each row's position in `origins`, or None if there is only one.
    """

    base_values: Floats
    data: Any
    feature_names: list[Hashable]
    feature_columns: list[tuple[int, ...]] | None = None
    class_direction: int = 1
    row_index: Any = None
    game: str
    index: Index
    is_scale_named: bool = False
    log_rate: float | None = None
    error_bound: float | None = 0.0
    dependencies: dict[str, tuple[Hashable, ...]] | None = None
    row_origins: Ints | None = None

    # The arrays whose first axis is the rows, and those among them whose last is the outputs.
    _by_row: ClassVar[tuple[str, ...]] = ()
    _by_row_and_output: ClassVar[tuple[str, ...]] = ("values",)
    _levels: ClassVar[tuple[str, ...]] = ("base_values",)
    _differences: ClassVar[tuple[str, ...]] = ("values",)

    @classmethod
    def of_fields(cls, fields: dict[str, Any]) -> Self:
        """`cls(**fields)`, in a fraction of its time. Other fields keep the class's defaults."""
        result = object.__new__(cls)
        vars(result).update(fields)
        return result

    @property
    def precision(self) -> str:
        """The float type of the values: "float64" or "float32"."""
        return vars(self)["values"].dtype.name

    @property
    def model_fingerprint(self) -> str | None:
        """A text that changes when the model does, or None if the model cannot be looked into."""
        return joint_origin(self.origins).model_fingerprint

    @property
    def background_fingerprint(self) -> str | None:
        """A text that changes when the background or its weights do, or None without one."""
        return joint_origin(self.origins).background_fingerprint

    @property
    def origin_of_rows(self) -> Ints:
        """`row_origins`, with zeros in place of None."""
        return np.zeros(len(self), np.int32) if self.row_origins is None else self.row_origins

    @property
    def columns_of_features(self) -> list[tuple[int, ...]]:
        """`feature_columns`, with a list in place of None."""
        return self.feature_columns or [(at,) for at in range(len(self.feature_names))]

    def __setstate__(self, state: dict[str, Any]) -> None:
        by_scale = {"class_total": _STORED_CLASS_TOTALS, "log_rate": _STORED_LOG_RATES}
        vars(self).update({name: known.get(state["scale"]) for name, known in by_scale.items()})
        if state.get("standard_errors") is not None and "method" not in state:
            vars(self).update(method="sampling", calls_model=True)
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self.base_values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        values = vars(self)["values"]
        if not isinstance(values, np.ndarray):
            raise TypeError("These values are sparse. Use .values, or .values.toarray().")
        return np.array(values, dtype=dtype, copy=copy)

    def __getitem__(self, key: Any) -> Self:
        if isinstance(key, str) or (isinstance(key, list) and key and isinstance(key[0], str)):
            return self.select(features=key)
        parts = list(key) if isinstance(key, tuple) else [key]
        for place, part in enumerate(parts):
            if part is Ellipsis:
                parts[place : place + 1] = [ALL] * (4 - len(parts))
                break
        if len(parts) > 3:
            raise TypeError("A result has at most three axes: [rows, features, outputs].")
        rows, features, outputs = parts + [ALL] * (3 - len(parts))
        features = selection.by_name_or_position(features, self.feature_names, "feature")
        if self.output_axis is None:
            if len(self.output_choices) == 2:  # refuses a label that could be meant as a position
                selection.by_name_or_position(outputs, self.output_choices, "output")
            return self.select(outputs=outputs).take(rows, features)
        outputs = selection.by_name_or_position(outputs, self.output_axis, "output")
        return self.take(rows, features, outputs)

    def select(self, *, features: Any = ALL, outputs: Any = ALL) -> Self:
        """Choose features and outputs (classes) by name only, even if the names are integers."""
        if not _is_all(features):
            features = selection.by_name(features, self.feature_names, "feature")
        if not _is_all(outputs) and self.output_axis is not None:
            outputs = selection.by_name(outputs, self.output_axis, "output")
        elif not _is_all(outputs):
            return self._as_output(outputs).take(ALL, features)
        return self.take(ALL, features, outputs)

    def take(self, rows: Any = ALL, features: Any = ALL, outputs: Any = ALL) -> Self:
        """Choose rows, features and outputs by position only."""
        result = self
        if not _is_all(rows):
            result = result._take_rows(rows)
        if not _is_all(outputs):
            result = result._take_outputs(outputs)
        if not _is_all(features):
            positions = selection.by_position(features, len(self.feature_names), "feature")
            result = result._take_features(positions)
        return result

    def reindex(self, labels: Any) -> Self:
        """The rows with these pandas labels, in this order. `reindex(X.index)` undoes a shuffle."""
        if self.row_index is None:
            raise ValueError(
                "These rows have no pandas index. To put folds in order, pass positions= to concat."
            )
        if not self.row_index.is_unique:
            repeated = self.row_index[self.row_index.duplicated()][:1].tolist()[0]
            raise ValueError(
                f"Several rows have the label {repeated!r}. To put folds in order, pass positions= "
                f"to concat."
            )
        rows = self.row_index.get_indexer(labels)
        if (rows < 0).any():
            raise ValueError(f"No row has the label {list(labels)[rows.argmin()]!r}.")
        return self.take(rows)

    def split(self, by: Any, bins: int | Sequence[float] | None = None) -> Segments[Self]:
        """A dictionary from each segment's label to its rows, for `sq.compare` and `plots.bar`.

        Args:
            by: The name of one of the explained columns, or a column with a label for each row.
            bins: For numbers, how many segments of near-equal size to make, or where to cut.
        """
        rows = segment_rows(column_for(self, by, "by"), bins)
        parts = {label: self.take(own) for label, own in rows.items()}
        return Segments(parts, rows, self.row_index, name_of_column(by))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write an `Explanation` or `Interactions` to a Parquet file, which `sq.load` reads."""
        return import_module("shapquad.results.storage").save(self, path)

    def with_scale(self, name: str) -> Self:
        """The same numbers, on a scale that tables, plots and reports call `name`."""
        if not isinstance(name, str):
            raise TypeError(f'A scale\'s name is text, such as "points", not {name!r}.')
        if not name.strip():
            raise ValueError("A scale's name cannot be blank.")
        return replace(self, scale=name, is_scale_named=True)

    def chosen_outputs(self, output_name: Hashable | None) -> Self:
        """The result for the named or the obvious output, or else with all of its outputs."""
        keeps_all = output_name is None and self.needs_output_name
        return self if keeps_all else self.single_output(output_name)

    def _count_outputs(self) -> int | None:
        return None if self.base_values.ndim == 1 else self.base_values.shape[1]

    def _take_rows(self, key: Any) -> Self:
        rows = selection.rows_by_position(key, len(self), self.row_index)
        of_rows = self.row_origins
        return replace(
            self,
            data=None if self.data is None else as_table(self.data).rows(rows).native,
            row_index=None if self.row_index is None else self.row_index[rows],
            **({} if of_rows is None else origin_fields(self.origins, of_rows[rows])),
            **self._sliced(("base_values", *self._by_row, *self._by_row_and_output), 0, rows),
        )

    def _take_outputs(self, key: Any) -> Self:
        if (names := self.output_axis) is None:
            raise ValueError("This result has no output axis to choose from.")
        outputs = selection.by_position(key, len(names), "output")
        if not (chosen := selection.pick(names, outputs)):
            raise ValueError("Choose at least one output.")
        is_one = not isinstance(outputs, slice) and np.ndim(key) == 0
        where = int(key) % len(names) if is_one else outputs
        arrays = self._sliced(("base_values", *self._by_row_and_output), -1, where)
        return replace(self, output_names=chosen, classes=None, **arrays)

    def _take_features(self, features: Positions) -> Self:
        raise TypeError(f"{type(self).__name__} can be sliced by row and output, not by feature.")

    def _sliced(self, names: tuple[str, ...], axis: int, where: Positions | int) -> dict[str, Any]:
        return {name: take_along(own, axis, where) for name, own in self._arrays(*names).items()}

    def _method(self) -> str:
        return display.index_name(self.index)

    def _outputs_in_table(self) -> list[str]:
        if self.output_axis is None:
            return []
        if self.needs_output_name:
            return ["Below: summed over the outputs"]
        return [f"Below: {display.measure(self[:0].single_output())}"]

    def _printout(self) -> Printout:
        sizes = [display.count(len(self), "row"), display.count(len(self.feature_names), "feature")]
        sizes += ["in float32"] * (self.precision == "float32")
        lines = [f"{self._method()}, {self.game} game: {display.measure(self)}"]
        if self.output_axis is not None:
            lines.append(f"Outputs: [{listing(self.output_axis)}]")
        if len(self.origins) > 1:
            lines.append(f"Joined from {len(self.origins):,} explainers")
        return Printout(f"{type(self).__name__} of {', '.join(sizes)}", lines + display.notes(self))


def _is_all(key: Any) -> bool:
    return isinstance(key, slice) and key == ALL
