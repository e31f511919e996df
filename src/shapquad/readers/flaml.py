"""Reads FLAML's wrappers as the model inside, on the columns that FLAML makes for it.

FLAML puts the categorical columns first, drops constant ones, fills gaps and takes dates apart.
Each column that it makes comes from one input, so its own code makes them.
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
from shapquad.readers.combining import on_columns
from shapquad.readers.containers import as_input, as_numbers
from shapquad.readers.dispatch import read_model
from shapquad.readers.examples import examples
from shapquad.readers.refusals import no_reader, not_fitted, unsupported

_GAP = "__NAN__"  # the label that FLAML gives to missing and unseen ones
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
    made, dates = [*labelled, *transformer._num_columns], transformer._datetime_columns
    date_of = {f"{part}_{date}": date for date in dates for part in _DATE_PARTS.split()}
    for name in examples.get().columns():  # FLAML keeps the caller's own column of such a name
        date_of.pop(str(name), None)
    inputs = [name for name in made if name not in date_of]
    position = {name: at for at, name in enumerate(inputs)}
    columns = np.array([position[date_of.get(name, name)] for name in made])
    labels = {
        at: [label for label in known.tolist() if label != _GAP]
        for at, known in enumerate(encoder.categories_ if encoder else ())
    }
    view = _View(steps.transform, tuple(inputs), labels)
    reading = on_columns(inner, columns, view, len(inputs), tuple(map(str, inputs)))
    return _relabelled(reading, classes, labels=labels)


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
        keeps_numbers: Whether it was seen to leave numbers without gaps as they are. It takes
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
            given = [label for label in table.labels(column)[1] if label != _GAP]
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
