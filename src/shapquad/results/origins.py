"""Which model and background a result's rows were explained with."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.results.fingerprints import fingerprint


@dataclass(frozen=True, eq=False, repr=False)
class Origin:
    """One model with one background.

    Attributes:
        model_name, model_fingerprint: None if they are unknown.
        background_size: The number of background rows, or None without a background.
    """

    model_name: str | None = None
    model_fingerprint: str | None = None
    background_size: int | None = None
    # The fingerprint, or a function that makes it: a large background takes long to go through.
    _background: str | Callable[[], str | None] | None = None

    @property
    def background_fingerprint(self) -> str | None:
        """The fingerprint of the background's rows and weights, or None without a background."""
        if callable(known := self._background):
            known = vars(self)["_background"] = known()
        return known

    def facts(self) -> dict[str, Any]:
        """The four attributes by name, in the order in which `Origin` takes them."""
        names = "model_name", "model_fingerprint", "background_size", "background_fingerprint"
        return {name: getattr(self, name) for name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, tuple(self.facts().values())

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Origin) and self.facts() == other.facts())

    def __hash__(self) -> int:
        return hash((self.model_name, self.model_fingerprint))

    def __repr__(self) -> str:
        return f"Origin({', '.join(f'{name}={fact!r}' for name, fact in self.facts().items())})"


def joint_origin(origins: Sequence[Origin]) -> Origin:
    """One description of all these origins, in any order."""
    if len(origins) == 1:
        return origins[0]
    names = dict.fromkeys(origin.model_name for origin in origins if origin.model_name)
    sizes = {origin.background_size for origin in origins}
    return Origin(
        " and ".join(names) or None,
        _joint_fingerprint(origin.model_fingerprint for origin in origins),
        sizes.pop() if len(sizes) == 1 else None,
        _joint_fingerprint(origin.background_fingerprint for origin in origins),
    )


def _joint_fingerprint(fingerprints: Iterable[str | None]) -> str | None:
    if None in (distinct := set(fingerprints)):
        return None
    return distinct.pop() if len(distinct) == 1 else fingerprint(distinct)


def origin_fields(origins: Sequence[Origin], of_row: Ints) -> dict[str, Any]:
    """A result's `origins` and `row_origins`, without repeats and without those of no row."""
    used = np.flatnonzero(np.bincount(of_row)).tolist() or [0]
    distinct: dict[Origin, int] = {}
    places = np.zeros(len(origins), np.int32)
    for position in used:
        places[position] = distinct.setdefault(origins[position], len(distinct))
    return {
        "origins": tuple(distinct),
        "row_origins": places[of_row] if len(distinct) > 1 else None,
    }


def name_of(model: Any) -> str:
    """What people call a model: its file, its function, or its class with that of what it wraps."""
    if isinstance(model, str | os.PathLike):
        return os.path.basename(model)
    kind = type(model)
    if kind.__module__ == "shapquad.models.reading":
        return type(model.form).__name__
    if kind.__module__ == "shapquad.composite":
        return repr(model)
    if hasattr(model, "__func__") and hasattr(model, "__self__"):
        return f"{name_of(model.__self__)}.{model.__name__}"
    if hasattr(model, "__code__"):
        return str(model.__name__)
    held = getattr(model, "__dict__", {})
    if kind.__name__ == "Booster":  # as both XGBoost and LightGBM call theirs
        return f"{kind.__module__.partition('.')[0]}.Booster"
    if isinstance(steps := held.get("steps"), list) and steps and isinstance(steps[-1], tuple):
        return f"{name_of(steps[-1][-1])} in a {kind.__name__}"
    if "best_estimator_" in held:
        return f"{name_of(held['best_estimator_'])} from a {kind.__name__}"
    return kind.__name__
