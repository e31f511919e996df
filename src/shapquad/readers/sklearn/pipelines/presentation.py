"""Gives fitted transformers a table in the container and types of their training data."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from enum import IntEnum
from importlib.util import find_spec
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data import ArrayTable, FrameTable, SparseTable, Table
from shapquad.data.cells import is_missing
from shapquad.readers.common.containers import as_input
from shapquad.readers.sklearn.pipelines.steps import NUMERIC_ONE_TO_ONE

_NUMERIC = (*NUMERIC_ONE_TO_ONE, "KBinsDiscretizer", "PolynomialFeatures", "SplineTransformer")
_LARGEST_INTEGER = 2.0**63  # int64 holds only smaller numbers


class Need(IntEnum):
    """What the first step to read a raw column wants it to hold."""

    NOTHING = 0
    NUMBERS = 1
    FLOATS = 2  # an imputer will not put its float constant into integers
    LABELS = 3
    UNKNOWN = 4  # the user's own code reads it, and may rely on its dtype


_FOR_NUMBERS = (Need.NUMBERS, Need.FLOATS)


class InputNeeds:
    """What a pipeline's fitted attributes tell of the raw columns that it was trained on.

    Attributes:
        needs: A `Need` for each raw column.
        markers: What stood for a missing label, in columns where that was None or pandas' NA.
        labels: For columns that an encoder reads, its labels; None if a step changes them first.
        unknown_reads: For each step that we cannot see through, the raw columns that reach it.
    """

    def __init__(self, n_inputs: int) -> None:
        self.needs = np.full(n_inputs, Need.NOTHING)
        self.markers: dict[int, Any] = {}
        self.labels: dict[int, list[Any] | None] = {}
        self.unknown_reads: list[Ints] = []

    def add_unknown_step(self, sources: Ints) -> None:
        self.unknown_reads.append(np.unique(sources[sources >= 0]))
        self._add(Need.UNKNOWN, sources)

    def add_step(self, step: Any, kind: str | None, sources: Ints) -> None:
        if kind in _NUMERIC or (kind == "SimpleImputer" and step.strategy in ("mean", "median")):
            self._add(Need.NUMBERS, sources)
        elif kind == "SimpleImputer":
            self._add(Need.FLOATS if step._fit_dtype.kind == "f" else Need.LABELS, sources)
        elif hasattr(step, "categories_"):
            self._add(Need.LABELS, sources)
            for source, labels in zip(sources.tolist(), step.categories_, strict=True):
                self.labels.setdefault(source, labels.tolist())
                last = labels[-1]  # encoders put missing labels last, and NaN after None
                if is_missing(last) and not isinstance(last, float | np.floating):
                    self.markers.setdefault(source, last)
        if getattr(step, "missing_values", np.nan) is None:
            self.markers.update(dict.fromkeys(sources.tolist()))

    def _add(self, need: Need, sources: Ints) -> None:
        raw = sources[sources >= 0]
        if need in (Need.NUMBERS, Need.UNKNOWN):
            self.labels = dict.fromkeys(raw.tolist()) | self.labels
        self.needs[raw[self.needs[raw] == Need.NOTHING]] = need

    def presentations(self, table: Table, names: tuple[str, ...] | None) -> Iterator[Any]:
        """Yield copies of the table to try in turn, since steps with copy=False write to them.

        scikit-learn picks a float width from the container and its column types, and XGBoost's
        thresholds are training values, so another width sends rows another way. The first copy
        therefore keeps both if it can. The others serve where the pipeline's own `predict` fails,
        as when its steps were written for another frame library, which it does not record.
        """
        if isinstance(table, SparseTable) or (names is None and not isinstance(table, FrameTable)):
            if table.native.dtype.kind not in "biuf":
                table.numbers(np.flatnonzero(self.needs == Need.NUMBERS), np.float64)
            yield as_input(table, names).copy()
            return
        library = type(table.native).__module__.partition(".")[0]
        if not find_spec("pandas") or (library == "polars" and not find_spec("pyarrow")):
            rows = as_input(table, names)
            yield rows.copy() if names is None else rows
            return
        is_other_frame = isinstance(table, FrameTable) and library != "pandas" and names is not None
        is_ready = is_other_frame and self._is_spelled_as_in_training(table, library)
        if is_ready:
            yield as_input(table, names)
        for keeps_numbers in (True, False):
            frame = self._as_pandas(table, names, keeps_numbers)
            has_new_names = names is None and any(isinstance(name, str) for name in frame.columns)
            yield frame.to_numpy(copy=True) if has_new_names else frame
        if not self.unknown_reads or names is None:
            return
        if table.is_loose or not isinstance(table, FrameTable):
            # In such rows, a column of only gaps has lost its type. Encoders of text refuse floats.
            frame = self._as_pandas(table, names, False)
            empty = frame.columns[frame.isna().all()]
            yield frame.assign(**{name: np.full(len(frame), np.nan, object) for name in empty})
        if library == "polars" and not is_ready:
            yield as_input(table, names)
        elif library != "polars" and "polars" in sys.modules:
            yield sys.modules["polars"].from_pandas(self._as_pandas(table, names, False))

    def _is_spelled_as_in_training(self, table: Any, library: str) -> bool:
        """Whether the steps can take a polars or PyArrow frame as it is."""
        others = [c for c, is_number in enumerate(table.has_number_types()) if not is_number]
        if np.isin(self.needs[others], _FOR_NUMBERS).any():
            return False
        # PyArrow's conversion to NumPy gives a dictionary column's nulls a label.
        if library == "pyarrow" and any(
            table.is_categorical(c) and _has_missing(table, c) for c in others
        ):
            return False
        # A missing label reaches the steps as NaN if all labels are numbers, and otherwise as None.
        labelled = np.flatnonzero(self.needs == Need.LABELS).tolist()
        types = table.frame.schema.dtypes()
        marker = np.nan if all(types[c].is_numeric() for c in labelled) else None
        return not any(
            self.markers.get(c, np.nan) is not marker and _has_missing(table, c) for c in labelled
        )

    def _as_pandas(self, table: Table, names: tuple[str, ...] | None, keeps_numbers: bool) -> Any:
        import pandas as pd

        from shapquad.data.pandas import PandasTable, deep_copy

        is_pandas = isinstance(table.native, pd.DataFrame)
        if is_pandas:
            frame = deep_copy(table.native)
        elif isinstance(table, FrameTable):
            frame = table.native.to_pandas().copy()
        else:
            frame = pd.DataFrame(table.native, copy=True).infer_objects()
        view = PandasTable(frame)
        for column, dtype in enumerate(view.dtypes):
            need = self.needs.item(column)
            if keeps_numbers and need in _FOR_NUMBERS and dtype.kind in "biuf":
                continue
            values = self._respelled(table, view, column, dtype, is_pandas)
            if values is None:
                continue
            series = pd.Series(values, frame.index, values.dtype, copy=True)
            # A None makes objects of the numbers beside it, which `np.log1p` and its like refuse.
            is_retyped = not keeps_numbers and need != Need.LABELS
            frame.isetitem(column, series.infer_objects() if is_retyped else series)
        if names is not None and view.names != names:
            frame.columns = list(names)
        return frame

    def _respelled(
        self, table: Table, view: Table, column: int, dtype: Any, is_pandas: bool
    ) -> Any:
        """A column as the steps need it, or None if it is so in `view`, the table in pandas."""
        need, is_numpy = self.needs.item(column), isinstance(dtype, np.dtype)
        # scikit-learn reads NumPy's and pandas' dates as numbers. Arrow's get a refusal below.
        is_arrow_for_numbers = need in _FOR_NUMBERS and "[pyarrow]" in dtype.name
        if dtype.kind in "mM" and not is_arrow_for_numbers:
            return None
        if need == Need.UNKNOWN and (is_pandas or dtype.kind != "O"):
            return None
        if need in _FOR_NUMBERS:
            if is_numpy and dtype.kind in ("f" if need == Need.FLOATS else "biuf"):
                return None
            is_single = dtype.kind == "f" and getattr(dtype, "itemsize", 8) == 4
            return table.numbers(np.array([column]), np.float32 if is_single else np.float64)[:, 0]
        if is_numpy and dtype.kind in "biu":
            return None
        marker = self.markers.get(column, np.nan)
        if is_numpy and dtype.kind == "f":
            # A column of only missing values has lost its type, and text encoders refuse floats.
            is_empty = need == Need.LABELS and np.isnan(view.column(column)).all()
            return np.full(view.n_rows, marker, object) if is_empty else None
        if is_numpy and is_pandas:
            return None  # pandas tells None from NaN in objects, and so does the pipeline
        uses_nan = dtype.name in ("category", "str") or dtype.name.startswith("Sparse")
        if uses_nan and column not in self.markers:
            return None
        values = view.column(column)
        if values.dtype.kind != "O":
            return values
        return np.where(sys.modules["pandas"].isna(values), np.array(marker, object), values)


def _has_missing(table: Table, column: int) -> bool:
    return bool((table.labels(column)[0] < 0).any())


def other_types(
    table: Table, names: tuple[str, ...] | None, column_sets: list[Ints]
) -> Iterator[tuple[Ints, Table]]:
    """For each set of columns, those that may have had another type, and the table with that type.

    `X.iloc[0]` and `X.to_numpy()` turn the integer 7 beside a float into 7.0. A step that makes
    text of it then sees another label, and a pipeline does not record its types of training.
    Nothing is yielded if the caller chose the types: for a frame, or an array for steps fitted on
    one.
    """
    everything = np.arange(table.n_columns)
    is_in_doubt = table.is_loose or (isinstance(table, ArrayTable) and names is not None)
    if not (is_in_doubt and all(table.column(c).dtype.kind == "f" for c in everything.tolist())):
        return
    numbers = table.numbers(everything, np.float64)
    is_whole = ((numbers == np.trunc(numbers)) & (abs(numbers) < _LARGEST_INTEGER)).all(axis=0)
    is_binary = ((numbers == 0) | (numbers == 1)).all(axis=0)
    for columns in column_sets:
        if len(whole := columns[is_whole[columns]]):
            yield whole, _replaced(numbers, names, whole, numbers[:, whole].astype(np.int64))
        if len(binary := columns[is_binary[columns]]):
            # As objects, since NumPy would take the logarithm of its own truth values in float16.
            truths = (numbers[:, binary] == 1).astype(object)
            yield binary, _replaced(numbers, names, binary, truths)


def _replaced(numbers: Floats, names: tuple[str, ...] | None, columns: Ints, values: Any) -> Table:
    if names is None or not find_spec("pandas"):
        cells = numbers.astype(object)
        cells[:, columns] = values
        return ArrayTable(cells)
    import pandas as pd

    from shapquad.data.pandas import PandasTable

    by_name = dict(zip(names, numbers.T, strict=True))
    by_name.update(zip((names[column] for column in columns), values.T, strict=True))
    # Loose like the rows that it is compared with, so that both have the same presentations.
    return PandasTable(pd.DataFrame(by_name), is_loose=True)
