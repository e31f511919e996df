"""Picks the reader for a model."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from numbers import Real
from typing import Any

from shapquad.errors import UnsupportedModelError
from shapquad.models.form import Form
from shapquad.models.reading import Reading
from shapquad.readers.common.calling import read_or_call
from shapquad.readers.common.refusals import (
    advice_for,
    is_no_reader_for,
    no_reader,
    refuse_overrides,
)
from shapquad.releases import require_supported

# Each of these packages has a module of the same name in `readers`, with a function `read(model)`.
# If that raises `no_reader(model)`, the library of the model's next ancestor is asked.
_LIBRARIES = (
    *("sklearn", "xgboost", "lightgbm", "catboost", "optbinning"),
    *("pyspark", "ngboost", "gpboost", "pyod", "skopt", "causalml", "econml", "flaml"),
    *("sksurv", "interpret", "statsmodels", "glum", "onnx", "onnxruntime"),
)
_registered: dict[type, Callable[[Any], Reading | Form]] = {}


def register_reader(model_type: type, reader: Callable[[Any], Reading | Form]) -> None:
    """Have `reader` read every model of `model_type`, its subclasses included."""
    if not isinstance(model_type, type) or not callable(reader):
        raise TypeError("register_reader takes a class and a function that reads its instances.")
    _registered[model_type] = reader


def has_registered_reader(model: Any) -> bool:
    return any(ancestor in _registered for ancestor in type(model).__mro__)


def read_model(model: Any, *, missing: float = math.nan) -> Reading:
    """Read a fitted model, a model file's path, or any `Form`.

    Args:
        missing: The number that marked a missing value when an XGBoost model was trained. A
            `Booster` and a model file do not record it.
    """
    if not isinstance(missing, Real):
        raise TypeError(f"missing must be a number, not {missing!r}.")
    with advice_for(model):
        reading = read_or_call(model, partial(_read, model))
    if math.isnan(missing):
        return reading
    return import_module("shapquad.readers.xgboost").with_missing(reading, float(missing))


def _read(model: Any) -> Reading:
    if isinstance(model, Reading):
        return model
    if isinstance(model, Form):
        return Reading.of_plain_numbers(model)
    if isinstance(model, str | os.PathLike):
        return import_module("shapquad.readers.common.saved_models").read(model)
    unasked = set(_LIBRARIES)
    for ancestor in type(model).__mro__:
        if ancestor in _registered:
            return read_model(_registered[ancestor](model))
        library = ancestor.__module__.partition(".")[0]
        if library in unasked:
            unasked.remove(library)
            require_supported(library)
            if library != "sklearn":  # there `ancestor` may be a mixin, so its reader checks
                refuse_overrides(model, ancestor)
            try:
                return import_module(f"shapquad.readers.{library}").read(model)
            except UnsupportedModelError as error:
                if not is_no_reader_for(error, model):
                    raise
    raise no_reader(model)
