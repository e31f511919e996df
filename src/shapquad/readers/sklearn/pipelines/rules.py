"""For scikit-learn's column-by-column transformers: the input column behind each output column."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin

from shapquad.arrays import Ints

NUMERIC_ONE_TO_ONE = (
    "Binarizer",
    "MaxAbsScaler",
    "MinMaxScaler",
    "PowerTransformer",
    "QuantileTransformer",
    "RobustScaler",
    "StandardScaler",
)
_ELEMENTWISE = (np.around, np.clip, np.nan_to_num, np.round)  # beside the ufuncs


def origins(step: Any, kind: str | None) -> Ints | None:
    """The input position behind each output of a step of this plain class. None if unknown."""
    if not hasattr(step, "n_features_in_"):
        return None
    if _only_selects(step):
        return step.get_support(indices=True)
    rule = _RULES.get(kind or "")
    return rule(step) if rule else None


def _only_selects(step: Any) -> bool:
    """True of users' own selectors too, which supply the mask and inherit the selecting."""
    return isinstance(step, SelectorMixin) and all(
        name not in vars(step) and getattr(type(step), name) is getattr(SelectorMixin, name)
        for name in ("transform", "_transform")
    )


def _repeated(step: Any, counts: Any = 1) -> Ints:
    return np.repeat(np.arange(step.n_features_in_), counts)


def _imputer(step: Any) -> Ints:
    # A column that was empty in training has NaN as its statistic, and is dropped.
    kept = np.flatnonzero([step.keep_empty_features or s == s for s in step.statistics_])
    return np.concatenate([kept, step.indicator_.features_]) if step.add_indicator else kept


def _one_hot(step: Any) -> Ints:
    counts = np.array([len(labels) for labels in step.categories_])
    for column, pooled in enumerate(getattr(step, "infrequent_categories_", ())):
        if pooled is not None:
            counts[column] -= len(pooled) - 1
    if step.drop_idx_ is not None:
        counts -= [dropped is not None for dropped in step.drop_idx_]
    return _repeated(step, counts)


def is_elementwise(function: Any) -> bool:
    """Whether a FunctionTransformer's function is known to map each number on its own."""
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    return function is None or is_ufunc or any(function is known for known in _ELEMENTWISE)


_RULES: dict[str, Callable[[Any], Ints | None]] = {
    **dict.fromkeys(NUMERIC_ONE_TO_ONE, _repeated),
    "FunctionTransformer": lambda s: _repeated(s) if is_elementwise(s.func) else None,
    "KBinsDiscretizer": lambda s: _repeated(s, 1 if s.encode == "ordinal" else s.n_bins_),
    "MissingIndicator": lambda s: s.features_,
    "OneHotEncoder": _one_hot,
    "OrdinalEncoder": _repeated,
    "SimpleImputer": _imputer,
    "SplineTransformer": lambda s: _repeated(s, s.n_features_out_ // s.n_features_in_),
    "TargetEncoder": lambda s: _repeated(
        s, len(s.classes_) if s.target_type_ == "multiclass" else 1
    ),
}
