"""Reads FLAML's wrappers as the model inside, on the columns that FLAML makes for it.

FLAML puts the categorical columns first, drops constant ones, fills in missing values and splits
dates into parts. Each column that it makes comes from one input, so its own code makes them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.data import ArrayTable, FrameTable, Table, as_table
from shapquad.models.reading import Reading
from shapquad.models.recoding import require_same_kind
from shapquad.readers.common.combining import on_columns
from shapquad.readers.common.containers import as_input, as_numbers
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.examples import current_examples
from shapquad.readers.common.refusals import no_reader, not_fitted, unsupported

_MISSING = "__NAN__"  # the label that FLAML gives to missing and unseen ones
_DATE_PARTS = "year month day hour minute second dayofweek dayofyear quarter"
# The classes whose `_preprocess` treats each column on its own, and needs no fitted state.
_COLUMNWISE = ("BaseEstimator", "SKLearnEstimator", "LGBMEstimator", "CatBoostEstimator")


def read(model: Any) -> Reading:
    from flaml.automl import AutoML
    from flaml.automl.model import BaseEstimator

    if isinstance(model, BaseEstimator):
        return _read_learner(model, BaseEstimator)
    if isinstance(model, AutoML):
        if model.model is None:
            raise not_fitted(model)
        task = model._state.task
        if task.is_nlp() or task.is_ts_forecast():
            raise unsupported(model, f"its task is {task.name}")
        if model.label_transformer and not task.is_classification():
            raise unsupported(model, "it turns the predictions of a regression into labels")
        transformer = model.feature_transformer
        return _read_wrapped(model.model, transformer, transformer, model.label_transformer)
    wrapper = next(c for c in type(model).__mro__ if c.__module__.startswith("flaml."))
    if wrapper.__module__ != "flaml.default.estimator":
        raise no_reader(model)
    if not hasattr(model, "_feature_transformer"):
        raise not_fitted(model)
    inner: Any = object.__new__(wrapper.__bases__[0])  # the same fit, without FLAML's methods
    vars(inner).update(vars(model))
    steps = model._feature_transformer
    return _read_wrapped(inner, steps, steps._dt, model._label_transformer)


def _read_learner(learner: Any, base: Any) -> Reading:
    kind = type(learner)
    owner = next(c for c in kind.__mro__ if "_preprocess" in vars(c))
    if (
        owner.__module__ != base.__module__
        or owner.__name__ not in _COLUMNWISE
        or (kind.predict, kind.predict_proba) != (base.predict, base.predict_proba)
    ):
        raise unsupported(learner, "it changes the rows or the predictions of the model inside")
    if learner.estimator is None:
        raise not_fitted(learner)
    inner = read_model(learner.estimator)
    count, names = inner.inputs.count, inner.inputs.names
    view = _View(partial(kind._preprocess, None), None, {})
    reading = on_columns(inner, np.arange(count), view, count, names)
    return _relabelled(reading, None, spell_name=inner.inputs.spell_name)


def _read_wrapped(model: Any, steps: Any, transformer: Any, label_encoder: Any) -> Reading:
    """`steps` make the model's columns. The first of them is the `transformer`."""
    inner, classes = read_model(model), label_encoder.classes_.tolist() if label_encoder else None
    if not hasattr(transformer, "_cat_columns"):  # there is none, or it was fitted on an array
        return _relabelled(inner, classes)
    labelled, encoder = transformer._cat_columns, getattr(transformer, "_ordinal_encoder", None)
    if labelled and encoder is None:
        raise unsupported(model, "this release of FLAML numbers the labels anew in each batch")
    made, date_of = [*labelled, *transformer._num_columns], _dates_behind_parts(transformer)
    inputs = [name for name in made if name not in date_of]
    position = {name: at for at, name in enumerate(inputs)}
    columns = np.array([position[date_of.get(name, name)] for name in made])
    labels = {
        at: [label for label in known.tolist() if label != _MISSING]
        for at, known in enumerate(encoder.categories_ if encoder else ())
    }
    view = _View(steps.transform, tuple(inputs), labels)
    reading = on_columns(inner, columns, view, len(inputs), tuple(map(str, inputs)))
    spell_name = partial(_name_unless_part, date_of) if date_of else str
    return _relabelled(reading, classes, labels=labels, spell_name=spell_name)


def _dates_behind_parts(transformer: Any) -> dict[Hashable, Hashable]:
    """The date column behind each column such as `year_start` that FLAML makes.

    It lists them just before their date, in a fixed order. If the caller has a column of that name,
    FLAML takes it in place of the part.
    """
    columns, dates, given = (
        transformer._num_columns,
        transformer._datetime_columns,
        current_examples(),
    )
    own, date_of = {*given.columns(), *(given.names or ()), *dates}, {}
    for date in dates:
        at = columns.index(date)
        for name in reversed([f"{part}_{date}" for part in _DATE_PARTS.split()]):
            if at and columns[at - 1] == name:
                at, date_of[name] = at - 1, date
    return {name: date for name, date in date_of.items() if name not in own}


def _name_unless_part(date_of: Mapping[Hashable, Hashable], name: Hashable) -> str:
    """Sees each column of the rows, and refuses one that we took for a part of a date."""
    if name in date_of:
        raise ValueError(
            f"The data has a column {name!r}, which is also what FLAML calls a part of the date "
            f"{date_of[name]!r}, and the explainer was built without knowing that. Use "
            f"sq.explain(model, X), or build the explainer with a background or feature_names=."
        )
    return str(name)


def _relabelled(reading: Reading, classes: list[Hashable] | None, **of_inputs: Any) -> Reading:
    """The reading with the caller's classes, in place of their numbers, and these input fields."""
    outputs, response = reading.outputs, reading.exact_response
    if classes is not None and outputs.classes is not None:
        own = [classes[int(number)] for number in outputs.classes]  # type: ignore[call-overload]
        outputs = outputs.with_classes(own, reading.form.n_outputs)
    return replace(
        reading,
        inputs=replace(reading.inputs, **of_inputs),
        outputs=outputs,
        exact_response=response and _relabelled(response, classes, **of_inputs),
    )


@dataclass(eq=False)
class _View:
    """Applies FLAML's `transform`, which knows only pandas frames and arrays.

    Attributes:
        names: The columns of the frame that it needs, if it needs one.
        labels: Those of each categorical input.
        keeps_numbers: Whether it was seen to leave finite numbers as they are. It takes
            milliseconds, so it is then skipped for such rows.
    """

    transform: Callable[[Any], Any]
    names: tuple[Hashable, ...] | None
    labels: Mapping[int, list[Hashable]]
    keeps_numbers: bool = False
    fingerprinted = ("transform", "names", "labels")

    def __call__(self, table: Table, columns: Ints) -> Table:
        if not table.n_rows:  # which its imputer refuses
            return ArrayTable(np.empty((0, len(columns))))
        is_plain = isinstance(table, FrameTable) and all(table.has_number_types())
        if not is_plain or self.labels or not self.names:
            return self._transformed(table)
        numbers = as_numbers(table)
        if self.keeps_numbers and np.isfinite(numbers).all():
            return ArrayTable(numbers)
        made = self._transformed(table)
        self.keeps_numbers |= bool(numbers.any()) and np.array_equal(as_numbers(made), numbers)
        return made

    def _transformed(self, table: Table) -> Table:
        for column, known in self.labels.items():
            given = [label for label in table.labels(column)[1] if label != _MISSING]
            require_same_kind(given, set(known), table, column)
        if isinstance(table, FrameTable):
            rows = table.frame.to_pandas()
        elif self.names is None:
            return as_table(as_numbers(table))
        else:
            rows = as_input(table, tuple(map(str, self.names)))
        if self.names is not None:
            rows = rows.set_axis(list(self.names), axis=1).reset_index(drop=True)
        return as_table(self.transform(rows))
