"""What shap's constructors make under `patch_shap`. It imports shap."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import shap

from shapquad.compat.arguments import OptionError, is_background
from shapquad.compat.tree_explainer import ModelView, TreeExplainer
from shapquad.data import is_sparse
from shapquad.errors import UnsupportedModelError
from shapquad.lazy import RecentlyUsed
from shapquad.readers.ancestry import library_of

SHAPS_CLASS = shap.explainers._tree.TreeExplainer
_shaps_init, _shaps_supports = SHAPS_CLASS.__init__, SHAPS_CLASS.supports_model_with_masker


class PatchedTreeExplainer(TreeExplainer, SHAPS_CLASS):  # type: ignore[misc,valid-type]
    """Ours, with shap's sample of the background. What only shap can do is handed to shap."""

    def __init__(self, model: Any, data: Any = None, *args: Any, **options: Any) -> None:
        masker = data if isinstance(data, shap.maskers.Independent) else None
        if isinstance(data, pd.DataFrame | np.ndarray) or is_sparse(data):
            masker = shap.maskers.Independent(data) if len(data.shape) == 2 else None
        if masker is not None and masker is not data:  # its rows, with the types that it drops
            data = shap.utils.sample(data, masker.max_samples)
        super().__init__(model, data, *args, **options)
        self.masker, self.link, self.linearize_link = masker, shap.links.identity, True
        self.output_names, self.data_missing = None, None
        if masker is not None:
            self.data, self.data_missing = masker.data, pd.isna(masker.data)
        self._shaps_data = data if masker is None else masker
        self._shaps = RecentlyUsed[None, Any](1)

    def _in_shap(self) -> Any:
        """shap's own explainer for the same arguments."""

        def build() -> Any:
            own, given = SHAPS_CLASS.__new__(SHAPS_CLASS), (self._original_model, self._shaps_data)
            _shaps_init(
                own, *given, self.model_output, self.feature_perturbation, self.feature_names
            )
            return own

        return self._shaps.get(None, build)

    @property
    def model(self) -> ModelView:
        return _ParsedModel(self)

    def shap_values(
        self,
        X: Any,
        y: Any = None,
        tree_limit: int | None = None,
        approximate: bool = False,
        check_additivity: bool = True,
        from_call: bool = False,
    ) -> Any:
        given = X, y, tree_limit, approximate, check_additivity
        return self._either("shap_values", approximate, *given)

    def shap_interaction_values(self, X: Any, y: Any = None, tree_limit: int | None = None) -> Any:
        return self._either("shap_interaction_values", False, X, y, tree_limit)

    def __call__(
        self,
        X: Any,
        y: Any = None,
        interactions: bool = False,
        check_additivity: bool = True,
        approximate: bool = False,
    ) -> Any:
        given = X, y, interactions, check_additivity, approximate
        found = self._either("__call__", approximate, *given)
        if not isinstance(X, pd.DataFrame | np.ndarray) or X.ndim != 2:
            return found
        # Clients read the rows and their labels back as they gave them.
        data, names = X, self.feature_names
        if isinstance(X, pd.DataFrame):
            data, names = X.values, list(X.columns)
        return shap.Explanation(
            found.values,
            base_values=found.base_values,
            data=data,
            feature_names=names,
            compute_time=found.compute_time,
        )

    def _either(self, method: str, approximate: bool, X: Any, *args: Any) -> Any:
        """Our method, or shap's for an approximation or a container that only its library opens."""
        if not approximate:
            try:
                return getattr(TreeExplainer, method)(self, X, *args)
            except TypeError:
                if self._library is None or library_of(X) != self._library:
                    raise
        return getattr(self._in_shap(), method)(X, *args)


class _ParsedModel(ModelView):
    """Has shap parse the trees when a client first asks for them."""

    _explainer: PatchedTreeExplainer

    @property
    def original_model(self) -> Any:
        """In shap, a booster's scikit-learn wrapper is taken off."""
        model = super().original_model
        if hasattr(model, "get_booster"):
            return model.get_booster()
        return getattr(model, "booster_", model)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inner_model":  # MLflow looks for that; trees have none
            raise AttributeError(name)
        try:
            parsed = self._explainer._in_shap().model
        except Exception as error:
            raise AttributeError(
                f"{name} is shap's own, but shap cannot read the model."
            ) from error
        return getattr(parsed, name)


def _is_for_shap(model: Any) -> bool:
    """Whether this is a function, or trees in one of shap's own formats."""
    return callable(model) or isinstance(model, dict | list) or library_of(model) == "shap"


def either_supports(model: Any, masker: Any) -> bool:
    """`supports_model_with_masker`. We are asked first, since we read faster."""
    is_plain = masker is None or isinstance(masker, shap.maskers.Independent)
    may_be_ours = is_plain and not _is_for_shap(model)
    is_ours = may_be_ours and TreeExplainer.supports_model_with_masker(model, masker)
    return is_ours or _shaps_supports(model, masker)


def constructor(get_options: Callable[[], dict[str, Any] | None]) -> Callable[..., None]:
    """An `__init__` for shap's class, which turns the object into ours if we take the request.

    Only a model that we do not read, or an option that we do not have, goes to shap. Bad rows and
    a failed guard raise, since shap would answer them with wrong numbers.
    """
    ours, theirs = inspect.signature(TreeExplainer.__init__), inspect.signature(_shaps_init)

    @functools.wraps(_shaps_init)
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        given, options = theirs.bind(self, *args, **keywords).arguments, get_options()
        model, data, refusal = given["model"], given.get("data"), None
        if (
            options is not None
            and type(self) is SHAPS_CLASS  # a subclass relies on shap's insides
            and given.keys() <= ours.parameters.keys()
            and not _is_for_shap(model)
            and is_background(data)
            and not isinstance(data, dict)  # shap's way to give a mean
        ):
            del given["self"]
            try:
                explainer = PatchedTreeExplainer(**given, **options)
            except OptionError:
                pass
            except (TypeError, ValueError) as error:
                is_refusal = isinstance(error, UnsupportedModelError)
                if not is_refusal and TreeExplainer.supports_model_with_masker(model, data):
                    raise
                refusal = str(error)
            else:
                self.__dict__, self.__class__ = vars(explainer), PatchedTreeExplainer
                return
        _shaps_init(self, *args, **keywords)
        if refusal is not None:
            message = f"shapquad leaves this model to shap, whose values may be wrong. {refusal}"
            warnings.warn(message, stacklevel=2)

    __init__.__signature__ = theirs  # type: ignore[attr-defined]  # shap's load reads it
    return __init__
