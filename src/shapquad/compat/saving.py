"""Writes an explainer so that `shap.Explainer.load` reads it back. It imports shap."""

from __future__ import annotations

import copy
import pickle
from typing import IO, Any

import cloudpickle
import shap

from shapquad.compat.tree_explainer import TreeExplainer


def save(explainer: TreeExplainer, stream: IO[bytes], model_saver: Any) -> None:
    """Write a class, the explainer, and what a callable `model_saver` makes of the model."""
    model, has_saver = explainer._original_model, callable(model_saver)
    if has_saver or not model_saver:
        explainer = copy.copy(explainer)
        explainer._original_model = None
    pickle.dump(SavedExplainer, stream)
    cloudpickle.dump((explainer, has_saver), stream)
    if has_saver:
        model_saver(model, stream)


class SavedExplainer(shap.TreeExplainer):
    """Starts each file. shap asks this class for its constructor's arguments, and then calls it."""

    def __new__(cls, explainer: TreeExplainer) -> Any:
        return explainer

    def __init__(self, explainer: TreeExplainer) -> None:
        """Never runs, but shap passes only the arguments that it names."""

    @classmethod
    def load(
        cls,
        in_file: IO[bytes],
        model_loader: Any = None,
        masker_loader: Any = None,
        instantiate: bool = False,
    ) -> dict[str, TreeExplainer]:
        explainer, has_saver = pickle.load(in_file)
        if has_saver and model_loader is None:
            raise ValueError("This explainer was saved with a model_saver. Pass a model_loader.")
        if model_loader is not None and explainer._original_model is None:
            explainer._original_model = model_loader(in_file)
        return {"explainer": explainer}
