"""The features that the caller names, and the grid of points along each."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints
from shapquad.data import Table, as_table, cells
from shapquad.dependence.means import Means
from shapquad.dependence.steps import is_split_by_category, step_starts
from shapquad.errors import listing
from shapquad.models.encoders import describe
from shapquad.models.recoding import require_same_kind
from shapquad.results import selection
from shapquad.results.feature_data import has_order
from shapquad.results.partial_dependence import Axis
from shapquad.results.segments import sorted_order


class Held(NamedTuple):
    """A feature that is held at a point: one input, or a group of them."""

    name: Hashable
    inputs: Ints


class Limits(NamedTuple):
    """The most points of a default grid: for steps, for labels, and along a smooth curve."""

    steps: float
    labels: int
    quantiles: int


def all_features(means: Means) -> list[Held]:
    """In the model's order, named as in the background."""
    features = means.model.features
    layout = features.layout(means.rows, "background")
    order = np.argsort(features.of_input, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(features.of_input[order])) + 1)
    return [
        Held(layout.feature_names[at], own) for at, own in zip(layout.place, members, strict=True)
    ]


def named_features(means: Means, key: Any) -> list[Held]:
    """One feature or several, each by its name or its position among the model's features."""
    known = all_features(means)
    names = [each.name for each in known]
    position = {name: at for at, name in enumerate(names)}
    # The model may spell a name in its own way, as LightGBM does one with a space.
    position = {means.model.features.name_of(at): at for at in range(len(names))} | position
    is_list = _is_list(key) and not (isinstance(key, tuple) and key in names)
    keys, chosen = list(key) if is_list else [key], []
    for each in keys:
        if not isinstance(each, Hashable):
            raise TypeError(f"Choose a feature by its name or position, not {each!r:.80}.")
        if each in position and not isinstance(each, selection.Position):
            chosen.append(position[each])
        elif isinstance(each, Integral):
            chosen += np.ravel(selection.by_position(each, len(names), "feature")).tolist()
        else:
            chosen += selection.by_name([each], names, "feature")  # which says what is wrong
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"A feature can be chosen only once, but these are [{listing(keys)}].")
    return [known[at] for at in chosen]


@dataclass(frozen=True, eq=False)
class Grid:
    """An axis of a result, and the cells of each of its inputs at its points."""

    axis: Axis
    cells: dict[int, NDArray[Any]]

    def __len__(self) -> int:
        return len(self.axis.points)


def grid_of(means: Means, held: Held, given: Any, limits: Limits) -> Grid:
    """`given` is the caller's points, or the most points to have, or None."""
    if isinstance(given, Integral):
        selection.require_count("A grid's number of points", given)
        given, limits = None, Limits(int(given), int(given), int(given))
    if len(held.inputs) > 1:
        return _group_grid(means, held, given, limits.quantiles)
    source = int(held.inputs[0])
    values = means.rows.column(source)
    if _holds_labels(means, source, values):
        return _label_grid(means, held, given, limits.labels)
    return _number_grid(means, held, cells.as_numbers(values), given, limits)


def _holds_labels(means: Means, source: int, values: NDArray[Any]) -> bool:
    schema, rows = means.model.reading.inputs, means.rows
    if rows.is_categorical(source) or source in schema.labels:
        return True
    if source in describe(schema.encode).recodings(rows) or is_split_by_category(means, source):
        return True
    if values.dtype != object:
        return values.dtype.kind not in "iuf"
    labels = cells.objects(rows.labels(source)[1])
    return not cells.are_numbers(labels) or any(isinstance(each, bool) for each in labels)


def _number_grid(
    means: Means, held: Held, values: NDArray[Any], given: Any, limits: Limits
) -> Grid:
    source, is_finite, is_step = int(held.inputs[0]), np.isfinite(values), False
    seen, weights = _distinct(values[is_finite], means.weights[is_finite])
    gap_weight = means.weights[np.isnan(values)].sum()
    if given is not None:
        points = _as_numbers(_listed(given, held.name), held.name)
    else:
        steps = step_starts(means, source, seen) if len(seen) else None
        if steps is not None and len(steps) <= limits.steps:
            points, is_step = steps, True
        else:
            points = seen[_quantiles(weights, limits.quantiles)]
        points = np.append(points, np.nan) if gap_weight or not len(points) else points
    # A row counts for the last point at or below its value, or else for the lowest point.
    order = np.argsort(points, kind="stable")[: np.count_nonzero(~np.isnan(points))]
    shares = np.where(np.isnan(points), gap_weight, 0.0)
    if len(order):
        places = (np.searchsorted(points[order], seen, "right") - 1).clip(0)
        shares[order] = np.bincount(places, weights, len(order))
    return Grid(
        Axis(held.name, points, shares, "steps" if is_step else "numbers"), {source: points}
    )


def _distinct(values: NDArray[Any], weights: Floats) -> tuple[NDArray[Any], Floats]:
    """The distinct values in ascending order, and their weights."""
    if len(weights) and (weights == weights[0]).all():  # sorting alone is several times faster
        distinct, counts = np.unique(values, return_counts=True)
        return distinct, counts * weights[0]
    distinct, positions = np.unique(values, return_inverse=True)
    return distinct, np.bincount(positions, weights).astype(np.float64)


def _quantiles(weights: Floats, count: int) -> Ints:
    """The positions of at most `count` evenly spaced quantiles, the first and the last included."""
    if len(weights) <= count:
        return np.arange(len(weights))
    ends = np.cumsum(weights)
    return np.unique(np.searchsorted(ends[:-1], np.linspace(0, ends[-1], count)))


def _commonest(weights: Floats, count: int) -> Ints:
    return np.sort(np.argsort(-weights, kind="stable")[:count])


def _label_grid(means: Means, held: Held, given: Any, most: int) -> Grid:
    source, rows = int(held.inputs[0]), means.rows
    codes, labels = rows.labels(source)
    gap_weight, *weights = np.bincount(codes + 1, means.weights, len(labels) + 1)
    share_of = dict(zip(labels, weights, strict=True)) | {None: gap_weight}
    if given is not None:
        chosen = _checked_labels(rows, source, _listed(given, held.name))
    else:
        levels = rows.levels(source)
        chosen = [each for each in levels if each in share_of] if levels else _sorted(labels)
        choose = _quantiles if has_order(rows, source) else _commonest
        chosen = selection.pick(chosen, choose(np.array([share_of[c] for c in chosen]), most))
        chosen += [None] * bool(gap_weight)
    shares = np.array([share_of.get(label, 0.0) for label in chosen])
    axis = Axis(held.name, cells.objects(chosen), shares, "labels")
    return Grid(axis, {source: _as_cells(rows, source, chosen, held.name)})


def _sorted(labels: list[Any]) -> list[Any]:
    return [labels[at] for at in sorted_order(labels)]


def _checked_labels(rows: Table, source: int, given: list[Any]) -> list[Any]:
    labels = [None if cells.is_missing(label) else label for label in given]
    present, levels = [label for label in labels if label is not None], rows.levels(source)
    require_same_kind(present, set(levels or rows.labels(source)[1]), rows, source)
    for label in present if levels else ():
        if label not in (levels or ()):
            raise ValueError(
                f"The grid holds {label!r}, which is not among the categories of "
                f"{rows.describe_column(source)}: {listing(levels or ())}."
            )
    return labels


def _as_cells(rows: Table, source: int, labels: list[Any], name: Hashable) -> NDArray[Any]:
    """Labels as `table_of_points` takes them for this column."""
    if rows.is_categorical(source) or rows.column(source).dtype.kind not in "biuf":
        return cells.objects(labels)
    return _as_numbers(labels, name)


def _group_grid(means: Means, held: Held, given: Any, most: int) -> Grid:
    """Each point is a tuple with a value for each of the group's inputs."""
    rows, inputs = means.rows, held.inputs.tolist()
    codes, labels = zip(*map(rows.labels, inputs), strict=True)
    distinct, positions = np.unique(np.column_stack(codes), axis=0, return_inverse=True)
    weights = np.bincount(positions.ravel(), means.weights).astype(np.float64)
    seen = [
        tuple(None if code < 0 else own[code] for own, code in zip(labels, line, strict=True))
        for line in distinct.tolist()
    ]
    points = _sorted(selection.pick(seen, _commonest(weights, most)))
    if given is not None:
        points = _group_points(rows, held, given)
    share_of = dict(zip(seen, weights, strict=True))
    shares = np.array([share_of.get(point, 0.0) for point in points])
    by_input = {
        source: _as_cells(rows, source, list(own), held.name)
        for source, own in zip(inputs, zip(*points, strict=True), strict=True)
    }
    return Grid(Axis(held.name, cells.objects(points), shares, "labels"), by_input)


def _group_points(rows: Table, held: Held, given: Any) -> list[tuple[Any, ...]]:
    table, members = as_table(given), rows.select(held.inputs).names
    if members and table.names and set(members) <= set(table.names):
        table = table.select(np.array([table.names.index(name) for name in members]))
    elif (members and table.names) or table.n_columns != len(held.inputs) or not table.n_rows:
        raise ValueError(
            f"The grid of the group {held.name!r} must be rows with a value for each of its "
            f"columns: {listing(members or held.inputs.tolist())}."
        )
    columns = [
        _checked_labels(rows, source, table.column(at).tolist())
        for at, source in enumerate(held.inputs.tolist())
    ]
    return list(zip(*columns, strict=True))


def _is_list(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)


def _listed(given: Any, name: Hashable) -> list[Any]:
    points = list(given) if _is_list(given) and getattr(given, "ndim", 1) == 1 else []
    if not points or any(map(_is_list, {type(point): point for point in points}.values())):
        raise ValueError(
            f"The grid of {name!r} must be a list of its values, or a number of points, not "
            f"{given!r:.80}."
        )
    return points


def _as_numbers(points: list[Any], name: Hashable) -> NDArray[Any]:
    try:
        return cells.as_numbers(cells.objects(points))
    except cells.NotANumberError as error:
        raise ValueError(
            f"The feature {name!r} holds numbers, but its grid holds {error}."
        ) from None
