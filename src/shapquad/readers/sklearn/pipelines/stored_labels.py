"""Finds the lists of text that fitted steps keep, among which are their encoders' labels.

A step may refuse labels that it does not know, so one row can be probed only with these. They are
guesses: a wrong one costs a trial, and decides nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

_DEEPEST = 8  # a library's encoder, inside its own wrappers, holds lists of dictionaries of lists
_MOST_ITEMS = 1000  # of one container, so that a vocabulary or a copy of the data costs little


def stored_labels(steps: Iterable[Any]) -> list[tuple[str, ...]]:
    """Each distinct collection of two or more texts in these steps' attributes."""
    return list(dict.fromkeys(_texts_in(list(steps), _DEEPEST, {})))


def _texts_in(holder: Any, depth: int, seen: dict[int, Any]) -> Iterator[tuple[str, ...]]:
    if not depth or id(holder) in seen:
        return
    seen[id(holder)] = holder  # which keeps its id from being used again
    groups: list[Iterable[Any]]
    if isinstance(holder, dict):
        groups = [holder, holder.values()]
    elif isinstance(holder, list | tuple | set | frozenset):
        groups = [holder]
    elif isinstance(holder, np.ndarray):
        groups = [holder.flat] if holder.dtype.kind in "OU" else []
    elif type(holder).__module__.startswith("pandas") and getattr(holder, "ndim", 0) == 1:
        groups = [holder, getattr(holder, "index", ())]
    else:
        is_step = hasattr(holder, "transform") and hasattr(holder, "fit")
        groups = [[each] for each in getattr(holder, "__dict__", {}).values()] if is_step else []
    for group in groups:
        items = list(islice(group, _MOST_ITEMS))
        if len(texts := {str(item) for item in items if isinstance(item, str)}) > 1:
            yield tuple(sorted(texts))
        for item in items:
            if not isinstance(item, str | int | float):
                yield from _texts_in(item, depth - 1, seen)
