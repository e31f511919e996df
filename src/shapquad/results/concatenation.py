"""Join the results of folds or batches, row after row."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from shapquad.data import FrameTable, SparseTable, as_table
from shapquad.errors import listing
from shapquad.memory import require_memory
from shapquad.results import display, matching
from shapquad.results.arithmetic import joint_dependencies
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions
from shapquad.results.origins import origin_fields
from shapquad.results.result import METHODS, Result
from shapquad.results.value_arrays import stacked

Joined = TypeVar("Joined", bound=Explanation | Interactions)

# What must be the same in all results, and how a message shows it.
_SHARED: dict[str, Callable[[Any], object]] = {
    "kinds": lambda result: type(result).__name__,
    "indices": lambda result: (
        repr(result.index) if vars(result.index) else type(result.index).__name__
    ),
    "games": lambda result: result.game,
    "scales": lambda result: result.scale,
    "output=": lambda result: result.output,
    "precisions": lambda result: result.precision,
    "orders": lambda result: getattr(result, "order", None),
    "aggregate=": lambda result: getattr(result, "aggregated", None),
}
_LARGEST_ERROR = re.compile(r"(?<=up to )[\d.e+-]+(?=%)")


def concat(results: Iterable[Joined], *, positions: Iterable[Any] | None = None) -> Joined:
    """The rows of several explanations, or of several `Interactions`, as one result.

    They may come from different models and backgrounds, which `origins` records. Each row keeps
    its label and its base value.

    Args:
        positions: For each result, its rows' positions in the table that was split, such as the
            test sets of `KFold.split`. The rows then come in that table's order.
    """
    if isinstance(results, Result | Mapping):
        raise TypeError(f"concat takes a list of results, not one {type(results).__name__}.")
    parts: list[Any] = list(results)
    if not parts:
        raise ValueError("concat needs at least one result.")
    parts = [_aligned(parts[0], part, place) for place, part in enumerate(parts)]
    first, fields = parts[0], joint_description(parts)
    if isinstance(first, Interactions):
        parts = _with_all_subsets(parts)
    for name in ("base_values", *first._by_row_and_output):
        fields[name] = stacked([getattr(part, name) for part in parts], list(map(len, parts)))
    if any(getattr(part, "feature_values", True) is None for part in parts):
        fields["feature_values"] = None  # which zeros cannot stand for
    labels = [part.row_index for part in parts]
    has_labels = all(own is not None for own in labels)
    fields["row_index"] = labels[0].append(labels[1:]) if has_labels else None
    starts = np.cumsum([0, *(len(part.origins) for part in parts)])
    of_row = np.concatenate([at + p.origin_of_rows for at, p in zip(starts, parts, strict=False)])
    fields |= origin_fields([origin for part in parts for origin in part.origins], of_row)
    whole: Any = replace(parts[0], data=_stacked_data([part.data for part in parts]), **fields)
    return whole if positions is None else whole.take(_order_of(list(positions), parts))


def joint_description(parts: Sequence[Result]) -> dict[str, Any]:
    """What is true of all these results' rows. The accuracy is that of the worst."""

    def shared(name: str, otherwise: Any) -> Any:
        own = {getattr(part, name) for part in parts}
        return own.pop() if len(own) == 1 else otherwise

    bounds: list[Any] = [part.error_bound for part in parts]
    return {
        "classes": shared("classes", None),
        "class_total": shared("class_total", None),
        "class_direction": shared("class_direction", 0),
        "log_rate": shared("log_rate", 0.0),
        "is_scale_named": any(part.is_scale_named for part in parts),
        "inexact_reason": _worst_reasons(parts),
        "error_bound": None if None in bounds else max(bounds),
        "method": max((part.method for part in parts), key=METHODS.index),
        "calls_model": any(part.calls_model for part in parts),
        "dependencies": joint_dependencies(*parts),
    }


def _worst_reasons(parts: Sequence[Result]) -> str | None:
    """Each reason once. Of those that differ only in their largest error, the one with the most."""
    alike: dict[str, list[str]] = {}
    for part in parts:
        for reason in part.inexact_reason.split("; ") if part.inexact_reason else ():
            alike.setdefault(_LARGEST_ERROR.sub("", reason), []).append(reason)
    worst = (
        max(own, key=lambda reason: [*map(float, _LARGEST_ERROR.findall(reason))])
        for own in alike.values()
    )
    return "; ".join(worst) or None


def _aligned(first: Result, part: Result, place: int) -> Result:
    """`part` with its features and outputs in the order of `first`, or a refusal."""

    def refusal(what: str, detail: str) -> ValueError:
        return ValueError(f"Cannot join results 0 and {place}, with different {what}: {detail}.")

    if not isinstance(part, Explanation | Interactions):
        raise TypeError(f"concat joins Explanations or Interactions, not {type(part).__name__}.")
    for what, read in _SHARED.items():
        if read(first) != read(part):
            raise refusal(what, f"{read(first)} and {read(part)}")
    names = [own.output_axis or own.output_names or [] for own in (first, part)]
    if set(names[0]) != set(names[1]) or first.base_values.ndim != part.base_values.ndim:
        described = (
            f"[{listing(own.output_axis)}]" if own.output_axis else display.measure(own)
            for own in (first, part)
        )
        raise refusal("classes or targets", " and ".join(described))
    part = matching.with_outputs_of(first, part)
    if part.feature_names != first.feature_names:
        both = set(first.feature_names) & set(part.feature_names)
        if odd := [n for n in (*first.feature_names, *part.feature_names) if n not in both]:
            raise refusal("features", f"only one has [{listing(odd)}]")
        if isinstance(part, Interactions) or first.feature_columns or part.feature_columns:
            raise refusal("orders of features", "explain tables with their columns in one order")
        part = part.select(features=first.feature_names)
    if first.columns_of_features != part.columns_of_features:
        raise refusal("groups", "give all explainers the same groups=")
    kinds = [type(own.data) for own in (first, part)]
    if kinds[0] is not kinds[1]:
        described = (f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in kinds)
        raise refusal("kinds of data", " and ".join(described).replace("builtins.NoneType", "none"))
    if first.data is not None and as_table(first.data).names != as_table(part.data).names:
        raise refusal("columns", "their names or their order differ in the data")
    return part


def _with_all_subsets(parts: list[Interactions]) -> list[Interactions]:
    """Each model leaves out the subsets that are zero in it."""
    if all(part.subsets == parts[0].subsets for part in parts):
        return parts
    subsets = sorted({s for part in parts for s in part.subsets}, key=lambda s: (len(s), s))
    places = {subset: place for place, subset in enumerate(subsets)}
    n_numbers = len(subsets) * sum(part.base_values.size for part in parts)
    require_memory(2 * 8 * n_numbers, "The interactions of all these rows", "Join fewer rows")

    def widened(part: Interactions, array: Any) -> Any:
        if array is None:
            return None
        wide = np.zeros((len(array), len(subsets), *array.shape[2:]), array.dtype)
        wide[:, [places[subset] for subset in part.subsets]] = array
        return wide

    return [
        replace(
            part,
            subsets=subsets,
            values=widened(part, part.values),
            standard_errors=widened(part, part.standard_errors),
        )
        for part in parts
    ]


def _order_of(positions: list[Any], parts: Sequence[Result]) -> Any:
    given = [np.asarray(own) for own in positions]
    given = [np.flatnonzero(own) if own.dtype == bool else own for own in given]
    if [own.shape for own in given] != [(len(part),) for part in parts]:
        raise ValueError("positions must hold a list for each result, with a number for each row.")
    return np.argsort(np.concatenate(given), kind="stable")


def _stacked_data(parts: list[Any]) -> Any:
    if parts[0] is None:
        return None
    table = as_table(parts[0])
    if isinstance(table, SparseTable):
        from scipy.sparse import vstack

        return vstack(parts, format="csr")
    if not isinstance(table, FrameTable):
        letters = {part.dtype.kind for part in parts}
        is_mixed = len(letters) > 1 and not letters <= set("biuf")
        return np.concatenate(parts, dtype=object if is_mixed else None)
    library = table.frame.implementation
    module = library.to_native_namespace()
    if library.is_polars():
        return module.concat(parts, how="vertical_relaxed")
    if library.is_pyarrow():
        return module.concat_tables(parts, promote_options="permissive")
    return module.concat(_with_merged_categories(parts, module))


def _with_merged_categories(frames: list[Any], pandas: Any) -> list[Any]:
    """pandas would turn categories into objects if their levels differ."""
    if not any(isinstance(kind, pandas.CategoricalDtype) for kind in frames[0].dtypes):
        return frames
    frames = [frame.copy(deep=False) for frame in frames]
    for column, kinds in enumerate(zip(*(frame.dtypes for frame in frames), strict=True)):
        if all(isinstance(kind, pandas.CategoricalDtype) for kind in kinds) and len(set(kinds)) > 1:
            levels = merged_levels([kind.categories.tolist() for kind in kinds])
            is_ordered = all(kind.ordered for kind in kinds)
            for own in frames:
                own.isetitem(column, own.iloc[:, column].array.set_categories(levels, is_ordered))
    return frames


def merged_levels(lists: Sequence[Sequence[Any]]) -> list[Any]:
    """All the levels, in an order that agrees with every list if there is one."""
    from graphlib import CycleError, TopologicalSorter
    from itertools import pairwise

    levels = list(dict.fromkeys(level for own in lists for level in own))
    try:
        if all(list(own) == sorted(own) for own in lists):
            return sorted(levels)
    except TypeError:  # levels of several types
        pass
    sorter: TopologicalSorter[Any] = TopologicalSorter(dict.fromkeys(levels, ()))
    for earlier, later in (pair for own in lists for pair in pairwise(own)):
        sorter.add(later, earlier)
    try:
        return list(sorter.static_order())
    except CycleError:
        return levels
