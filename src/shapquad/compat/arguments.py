"""What shap's arguments mean in our terms."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.errors import UnsupportedModelError
from shapquad.models.links import Identity
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema
from shapquad.readers import read_rows
from shapquad.readers.ancestry import library_of

PATH_DEPENDENT = "tree_path_dependent"


class OptionError(ValueError):
    """An option that we do not take. Under `patch_shap`, shap gets the request instead."""


def perturbation(given: str, has_data: bool) -> str:
    """The game that shap plays for this `feature_perturbation`."""
    if given not in ("auto", "interventional", PATH_DEPENDENT):
        raise OptionError(
            f'feature_perturbation must be "auto", "interventional" or "{PATH_DEPENDENT}", not '
            f"{given!r}."
        )
    if given == "interventional" and not has_data:
        message = f'"interventional" needs data. Without any, "{PATH_DEPENDENT}" is used.'
        warnings.warn(message, FutureWarning, stacklevel=4)
    return "interventional" if has_data and given != PATH_DEPENDENT else PATH_DEPENDENT


class ModelOutputs:
    """The values of `model_output` that a model takes, and `Explainer`'s name for each."""

    def __init__(self, model: Any, reading: Reading) -> None:
        outputs, response = reading.outputs, reading.exact_response
        self._model_name = type(model).__name__
        self._has_head = response is not None and response.form.head is not None
        self._names = names = {"raw": "raw", "log_loss": "log_loss"}
        if outputs.gives_probabilities:
            names |= {"probability": "response", "predict_proba": "response"}
        if outputs.is_outlier_score:  # an isolation forest's predict gives labels
            names["decision_function"] = "response"
        elif hasattr(model, "decision_function"):
            names["decision_function"] = "raw"
        elif not hasattr(model, "predict_proba"):
            names["predict"] = "raw" if isinstance(outputs.link, Identity) else "response"

    def __getitem__(self, model_output: Any) -> str:
        if model_output not in list(self._names):
            raise OptionError(
                f"For this {self._model_name}, model_output must be one of "
                f"{', '.join(map(repr, self._names))}, not {model_output!r}."
            )
        return self._names[model_output]

    def explained(self, model_output: Any, game: str) -> str:
        """`self[model_output]`, if it can be explained in this game."""
        output = self[model_output]
        if output != "raw" and self._has_head:
            raise UnsupportedModelError(
                f"The predictions of this {self._model_name} are not a link of one sum of "
                f"trees, so they cannot be rescaled. Use sq.Explainer, which takes it."
            )
        if output != "raw" and game == PATH_DEPENDENT:
            raise OptionError(
                f"model_output={model_output!r} needs data and the interventional game. Only "
                f'model_output="raw" goes with feature_perturbation="{PATH_DEPENDENT}".'
            )
        return output


def is_one_row(X: Any) -> bool:
    if isinstance(X, list | tuple):
        return bool(X) and np.ndim(X[0]) == 0 and not hasattr(X[0], "keys")
    return getattr(X, "ndim", 2) == 1


def is_background(data: Any) -> bool:
    """Whether `data` is None, a table, or a masker that stands for a plain background."""
    if library_of(data) == "shap":
        return type(data).__name__ in ("DenseData", "Independent")
    return not callable(data)


def unmasked(data: Any) -> tuple[Any, Floats | None]:
    """The rows of a table, masker or `shap.kmeans` summary, and their weights."""
    if not is_background(data):
        raise TypeError(
            f"data must be a table or a shap.maskers.Independent, not a {type(data).__name__}."
        )
    if library_of(data) != "shap":
        return data, None
    if type(data).__name__ == "DenseData":
        return data.data, np.asarray(data.weights, np.float64)
    if not data.output_dataframe:
        return data.data, None
    import pandas as pd

    return pd.DataFrame(data.data, columns=data.feature_names).infer_objects(), None


def read_background(
    data: Any, reading: Reading, is_booster: bool
) -> tuple[Table | None, Floats | None]:
    """`unmasked(data)` as a table."""
    rows, weights = unmasked(data)
    if is_booster and library_of(data) == "shap" and getattr(data, "output_dataframe", False):
        rows = _with_categories(rows, reading.inputs)
    return None if rows is None else read_rows(rows, reading)[0], weights


def _with_categories(frame: Any, inputs: InputSchema) -> Any:
    """A masker drops a frame's types, without which a booster cannot tell labels from codes."""
    position = {name: at for at, name in enumerate(inputs.names or ())}
    kinds = {}
    for at, (name, column) in enumerate(frame.items()):
        own = position.get(inputs.spell_name(name), -1) if position else at
        if own not in inputs.labels or column.dtype.kind not in "iuf":
            continue
        if any(value in inputs.labels[own] for value in column.unique().tolist()):
            kinds[name] = "category"
    return frame.astype(kinds)
