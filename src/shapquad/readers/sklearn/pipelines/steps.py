"""What a pipeline's steps are: their real classes, their members, and the columns they make."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.feature_selection import SelectorMixin

from shapquad.arrays import Ints
from shapquad.readers.sklearn.wrappers import THRESHOLDED, wrapped

_LIBRARY_MODULES = ("sklearn.", "imblearn.pipeline")
NUMERIC_ONE_TO_ONE = (
    "Binarizer",
    "MaxAbsScaler",
    "MinMaxScaler",
    "PowerTransformer",
    "QuantileTransformer",
    "RobustScaler",
    "StandardScaler",
)
LABEL_ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
# The steps that run others side by side, and the attribute that lists those.
BRANCHES = {"ColumnTransformer": "transformers_", "FeatureUnion": "transformer_list"}
_ELEMENTWISE = (np.around, np.clip, np.nan_to_num, np.round)  # beside the ufuncs


def plain_class(step: Any) -> str | None:
    """The name of the scikit-learn class that `step` behaves as, or None if it has its own code.

    A subclass counts as its parent only if it replaces none of the parent's methods.
    """
    lineage = type(step).__mro__
    parent = next((c for c in lineage if c.__module__.startswith(_LIBRARY_MODULES)), None)
    if parent is None:
        return None
    for owner in (step, *(c for c in lineage if c not in parent.__mro__)):
        for name, member in vars(owner).items():
            is_code = inspect.isfunction(member) or inspect.ismethod(member)
            # Descriptors too, since `available_if` makes one of a method.
            is_code |= owner is not step and hasattr(member, "__get__")
            is_generated = name.startswith("__") or name.endswith("_request")
            if is_code and not is_generated and hasattr(parent, name):
                return None
    return parent.__name__


def unwrap(model: Any, kept: tuple[str, ...] = ()) -> Any:
    """The model behind any search wrappers and `FrozenEstimator`s, up to a class that is `kept`."""
    while plain_class(model) not in (None, *kept) and (inner := wrapped(model)) is not None:
        model = inner
    return model


def active_steps(pipeline: Any) -> list[tuple[str, Any]]:
    """The named steps that run at prediction. imbalanced-learn's Pipeline leaves out samplers."""
    return [(name, step) for _, name, step in pipeline._iter()]


def members(step: Any) -> list[tuple[str, Any]]:
    """The named, fitted steps directly inside this one."""
    kind = plain_class(step)
    named = getattr(step, BRANCHES[kind]) if kind in BRANCHES else []
    named = active_steps(step) if kind == "Pipeline" else named
    return [(entry[0], unwrap(entry[1])) for entry in named if not isinstance(entry[1], str)]


def every_step(steps: Iterable[Any]) -> Iterator[Any]:
    """These steps and all that are inside them, without their wrappers."""
    for step in map(unwrap, steps):
        yield step
        yield from every_step(member for _, member in members(step))


def flatten(model: Any, keeps_thresholds: bool = False) -> tuple[list[tuple[str, Any]], Any]:
    """A model's named transformers, and the final estimator that they feed."""
    transformers: list[tuple[str, Any]] = []
    kept = THRESHOLDED if keeps_thresholds else ()
    while plain_class(pipeline := unwrap(model, kept)) == "Pipeline":
        steps = active_steps(pipeline)
        if not steps or steps[-1][1] is not pipeline.steps[-1][1]:
            raise ValueError(
                "This Pipeline ends without a model. Pass the pipeline whose last step predicts."
            )
        transformers += steps[:-1]
        model = steps[-1][1]
    return transformers, model


def origins(step: Any, kind: str | None) -> Ints | None:
    """The input position behind each output of a step of this plain class. None if unknown."""
    if not hasattr(step, "n_features_in_"):
        return None
    if only_selects(step):
        return step.get_support(indices=True)
    rule = _ORIGINS.get(kind or "")
    return rule(step) if rule else None


def only_selects(step: Any) -> bool:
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


_ORIGINS: dict[str, Callable[[Any], Ints | None]] = {
    **dict.fromkeys(NUMERIC_ONE_TO_ONE, _repeated),
    "AdditiveChi2Sampler": lambda s: np.tile(_repeated(s), 2 * s.sample_steps - 1),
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
