"""Finds the names that a pipeline's steps give to the columns that they make."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from shapquad.readers.sklearn.estimators import input_names
from shapquad.readers.sklearn.pipelines.steps import (
    BRANCHES,
    every_step,
    members,
    plain_class,
    unwrap,
)

Names: TypeAlias = tuple[str, ...]
# By the id of a step: the number of columns that it returned, and their names if it gave a frame.
Observed: TypeAlias = dict[int, tuple[int, Names | None]]


def output_names(
    steps: Iterable[Any], names: Names | None = None, observed: Observed | None = None
) -> Names | None:
    """What these steps, in a row, call their output columns. None if that is unknown.

    A step that gives no names does no harm if the next one recorded them when it was fitted.
    """
    for step in map(unwrap, steps):
        names = _names_after(step, input_names(step) or names, observed or {})
    return names


def _names_after(step: Any, given: Names | None, observed: Observed) -> Names | None:
    width, names = observed.get(id(step), (None, None))
    if names is None and plain_class(step) == "Pipeline":
        return output_names([member for _, member in members(step)], given, observed)
    names = names or _stated_names(step, given) or _names_of_branches(step, given, observed)
    return names if names and width in (None, len(names)) else None


def _stated_names(step: Any, given: Names | None) -> Names | None:
    for arguments in ((None if given is None else np.array(given, object),), ()):
        try:
            return tuple(map(str, step.get_feature_names_out(*arguments)))
        except Exception:  # anyone's code, which prediction does not need
            continue
    return None


def _names_of_branches(step: Any, given: Names | None, observed: Observed) -> Names | None:
    """A container gives no names if one branch gives none. Here that branch's are numbered."""
    kind, names = plain_class(step), []
    if kind not in BRANCHES:
        return None
    has_prefix = getattr(step, "verbose_feature_names_out", True)
    for name, member, *_ in getattr(step, BRANCHES[kind]):
        own, width = given, observed.get(id(unwrap(member)), (None, None))[0]
        if kind == "ColumnTransformer":
            own = given and tuple(given[at] for at in step._transformer_to_input_indices[name])
            width = step.output_indices_[name].stop - step.output_indices_[name].start
        if member == "drop" or width == 0:
            continue
        own = own if member == "passthrough" else output_names([member], own, observed)
        if own and width in (None, len(own)):
            names += [f"{name}__{each}" if has_prefix else each for each in own]
        elif width is None:
            return None
        else:
            names += [f"{name}__{at}" for at in range(width)]
    return tuple(names)


@contextmanager
def observing(steps: Iterable[Any]) -> Iterator[Observed]:
    """Within the block, these steps and all inside them note what they return."""
    observed: Observed = {}
    own = {id(step): vars(step) for step in every_step(steps) if hasattr(step, "__dict__")}
    before = {key: attributes.get("transform") for key, attributes in own.items()}
    for step in {id(step): step for step in every_step(steps) if id(step) in own}.values():
        if hasattr(step, "transform"):
            vars(step)["transform"] = _Observer(step.transform, id(step), observed)
    try:
        yield observed
    finally:
        for key, attributes in own.items():
            attributes.pop("transform", None)
            if before[key] is not None:
                attributes["transform"] = before[key]


class _Observer:
    def __init__(self, transform: Any, key: int, observed: Observed) -> None:
        self._transform, self._key, self._observed = transform, key, observed

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        made = self._transform(*arguments, **options)
        if len(getattr(made, "shape", ())) == 2:
            names = tuple(getattr(made, "columns", ()))
            is_named = bool(names) and all(isinstance(name, str) for name in names)
            self._observed[self._key] = made.shape[1], names if is_named else None
        return made
