"""Readers turn a library's model into a `Reading`. Each is imported on first use."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from numbers import Real
from typing import Any

import numpy as np

from shapquad.errors import UnsupportedModelError
from shapquad.models.form import Form
from shapquad.models.products import ProductForm
from shapquad.models.reading import Reading
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.encoders import ColumnEncoder
from shapquad.readers.products import product_reading
from shapquad.readers.sampling_advice import sampling_advice
from shapquad.releases import require_supported

# Each of these packages has a package of the same name here, with a function `read(model)`.
_LIBRARIES = ("xgboost", "lightgbm", "catboost", "sklearn")
_registered: dict[type, Callable[[Any], Reading | Form]] = {}


def register_reader(model_type: type, reader: Callable[[Any], Reading | Form]) -> None:
    """Have `reader` read every model of `model_type`, its subclasses included."""
    if not isinstance(model_type, type) or not callable(reader):
        raise TypeError("register_reader takes a class and a function that reads its instances.")
    _registered[model_type] = reader


def read_model(model: Any, *, missing: float = math.nan) -> Reading:
    """Read a fitted model, a model file's path, or one of our own forms.

    Args:
        missing: The number that marked a missing value when an XGBoost model was trained. A
            `Booster` and a model file do not record it.
    """
    if not isinstance(missing, Real):
        raise TypeError(f"missing must be a number, not {missing!r}.")
    with advice_for(model):
        reading = _read(model)
    if math.isnan(missing):
        return reading
    return import_module("shapquad.readers.xgboost").with_missing(reading, float(missing))


def _read(model: Any) -> Reading:
    if isinstance(model, Reading):
        return model
    if isinstance(model, TreeEnsemble):
        inputs = np.arange(model.n_features)
        return Reading(
            form=model, encode=ColumnEncoder(inputs), sources=inputs, n_inputs=len(inputs)
        )
    if isinstance(model, ProductForm):
        return product_reading(model)
    if isinstance(model, str | os.PathLike):
        return import_module("shapquad.readers.files").read(model)
    for ancestor in type(model).__mro__:
        if ancestor in _registered:
            return read_model(_registered[ancestor](model))
        library = ancestor.__module__.partition(".")[0]
        if library in _LIBRARIES:
            require_supported(library)
            if library != "sklearn":  # whose nearest class may be a mixin, so its reader checks
                refuse_overrides(model, ancestor)
            return import_module(f"shapquad.readers.{library}").read(model)
    raise no_reader(model)


def refuse_overrides(model: Any, ancestor: type) -> None:
    """We read what was fitted, which says nothing of what a subclass of `ancestor` does with it."""
    subclasses = [
        c
        for c in type(model).__mro__
        # The pipeline reader knows how imbalanced-learn's Pipeline predicts.
        if c not in ancestor.__mro__ and c.__module__ != "imblearn.pipeline"
    ]
    for method in ("predict", "predict_proba", "decision_function", "score_samples"):
        if any(method in vars(subclass) for subclass in subclasses) and hasattr(ancestor, method):
            raise unsupported(
                model,
                f"it replaces the {method} method of {ancestor.__name__}",
                "sq.register_reader adds a reader for it",
            )


def unsupported(
    model: object, reason: str, instead: str = "", *, can_be_sampled: bool = True
) -> UnsupportedModelError:
    """The refusal of a model, given itself or a name for it.

    The model may be a part of the caller's, so `instead` must not refer to a variable, and must
    not lead to explaining some other function than the caller's model.
    """
    name = model if isinstance(model, str) else type(model).__name__
    message = f"Cannot explain this {name} exactly: {reason}." + (instead and f" {instead}.")
    error = UnsupportedModelError(message)
    error.before_sampling_advice = message if can_be_sampled else None
    return error


@contextmanager
def advice_for(model: object) -> Iterator[None]:
    """End a refusal with the way to sample `model`. The outermost model has the last word."""
    try:
        yield
    except UnsupportedModelError as error:
        if error.before_sampling_advice is not None:
            error.args = (f"{error.before_sampling_advice} {sampling_advice(model)}",)
        raise


def no_reader(model: object) -> UnsupportedModelError:
    """The refusal of a kind of model that we do not know."""
    return unsupported(model, "shapquad has no reader for it (sq.register_reader adds one)")


def not_fitted(model: object) -> ValueError:
    """The refusal of a model that has not been fitted."""
    return ValueError(f"This {type(model).__name__} is not fitted yet. Call its fit method first.")
