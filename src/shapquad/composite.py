"""A model that is a function of other models' predictions, such as frequency times severity."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import as_table
from shapquad.data.columns import match_columns
from shapquad.explainer import Explainer
from shapquad.models.reading import Reading
from shapquad.readers import functions, register_reader
from shapquad.readers.examples import example_rows
from shapquad.readers.refusals import unsupported


class Composite:
    """function(*predictions), which can be explained like any other model.

    Args:
        function: Takes an array for each model and returns `(n,)` or `(n, k)` numbers. It must
            treat each row on its own.
        models: Fitted models, model files, functions of rows or other composites. Each gives its
            `predict`, or a classifier its `predict_proba` with a column for each class. A model
            file or a `Booster` gives its response, which for two classes is the positive one's
            probability. Models with column names may read different columns.
    """

    def __init__(self, function: Callable[..., Any], *models: Any) -> None:
        if not callable(function):
            raise TypeError(
                f"Composite takes a function first and then the models, as in "
                f"Composite(np.multiply, frequency, severity), not a {type(function).__name__}."
            )
        if not models:
            raise TypeError("Composite needs at least one model after its function.")
        self.function, self.models = function, models

    def predict(self, X: Any) -> Floats:
        """The function's result. Each call reads the models anew, so pass many rows at once."""
        table = as_table(X)
        with example_rows(X, None, may_call=True):
            reading = functions.read(self.function, self.models)
        if reading.own_output is None:  # there is no library to ask about one of the models
            return Explainer(reading, table.rows(slice(1))).predict(table)
        inputs = reading.inputs
        columns = match_columns(table, inputs.count, inputs.names, inputs.spell_name)
        return np.asarray(reading.own_output(table.select(columns)), np.float64)

    def __repr__(self) -> str:
        names = [getattr(self.function, "__name__", type(self.function).__name__)]
        return f"Composite({', '.join(names + [type(model).__name__ for model in self.models])})"


def _read(model: Composite) -> Reading:
    if type(model).predict is not Composite.predict:
        raise unsupported(model, "it replaces the predict method of Composite")
    return functions.read(model.function, model.models)


register_reader(Composite, _read)
