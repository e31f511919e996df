"""Which class a step really is, and the chain of steps that a model runs to predict."""

from __future__ import annotations

import inspect
from typing import Any

from shapquad.readers.sklearn.wrappers import wrapped

_LIBRARY_MODULES = ("sklearn.", "imblearn.pipeline")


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


def unwrap(model: Any) -> Any:
    """The model behind any search wrappers and `FrozenEstimator`s."""
    while plain_class(model) and (inner := wrapped(model)) is not None:
        model = inner
    return model


def active_steps(pipeline: Any) -> list[tuple[str, Any]]:
    """The named steps that run at prediction. imbalanced-learn's Pipeline leaves out samplers."""
    return [(name, step) for _, name, step in pipeline._iter()]


def flatten(model: Any) -> tuple[list[tuple[str, Any]], Any]:
    """A model's named transformers, and the final estimator that they feed."""
    transformers: list[tuple[str, Any]] = []
    while plain_class(pipeline := unwrap(model)) == "Pipeline":
        steps = active_steps(pipeline)
        if not steps or steps[-1][1] is not pipeline.steps[-1][1]:
            raise ValueError(
                "This Pipeline ends without a model. Pass the pipeline whose last step predicts."
            )
        transformers += steps[:-1]
        model = steps[-1][1]
    return transformers, model
