"""Line up two results of the same rows: their outputs and their features, by name."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shapquad.arrays import Ints
from shapquad.data import ArrayTable, FrameTable, SparseTable, Table, as_table
from shapquad.errors import listing
from shapquad.results import display
from shapquad.results.feature_data import FeatureData, read_column
from shapquad.results.result import Result

Matched = TypeVar("Matched", bound=Result)


class Union(NamedTuple):
    """The features of two results: the first one's, then those that only the second has.

    Attributes:
        places: The position of each of the second one's features.
        fields: The names, columns, data and row index of a result with all of these features.
    """

    places: Ints
    fields: dict[str, Any]


def with_outputs_of(first: Result, second: Matched) -> Matched:
    """`second`, with its outputs in the order of the first one's."""
    wanted, own = first.output_axis, second.output_axis
    if wanted == own:
        return second
    if wanted is None or own is None or len(wanted) != len(own) or set(wanted) != set(own):
        names = " and ".join(
            "a single one" if n is None else f"[{listing(n)}]" for n in (wanted, own)
        )
        raise ValueError(
            f"Cannot combine explanations with different outputs: {names}. Choose one of each "
            f"with .single_output(name)."
        )
    return second.select(outputs=wanted)


def union_of_features(first: Result, second: Result) -> Union:
    """Match features by name, or refuse if the data or the features' columns are not the same."""
    names = list(dict.fromkeys([*first.feature_names, *second.feature_names]))
    position = {name: place for place, name in enumerate(names)}
    places = np.array([position[name] for name in second.feature_names], np.intp)
    row_index = second.row_index if first.row_index is None else first.row_index
    fields = {"feature_names": names, "row_index": row_index, "data": None, "feature_columns": None}
    if first.data is None or second.data is None:
        return Union(places, fields)

    left, right = as_table(first.data), as_table(second.data)
    own, other = _columns_of(first), _columns_of(second)
    shared = _shared_columns(left, own, right, other)
    if first.data is not second.data or any(ours != theirs for theirs, ours in shared.items()):
        _require_same_cells(left, right, shared, own)
    added = [column for name in names[len(own) :] for column in other[name]]
    moved = {column: left.n_columns + place for place, column in enumerate(added)}
    columns = [*own.values(), *(tuple(map(moved.get, other[name])) for name in names[len(own) :])]
    if any(group != (feature,) for feature, group in enumerate(columns)):
        fields["feature_columns"] = columns
    fields["data"] = _side_by_side(left, right.select(np.array(added))) if added else first.data
    return Union(places, fields)


def require_same_rows(first: Result, second: Result) -> None:
    """Refuse results with different numbers of rows, or different labels for them."""
    if len(first) != len(second):
        raise ValueError(
            f"Only explanations of the same rows can be combined, but one has "
            f"{display.count(len(first), 'row')} and the other {len(second):,}."
        )
    ours, theirs = first.row_index, second.row_index
    if ours is not None and theirs is not None and not ours.equals(theirs):
        raise ValueError(
            f"Only explanations of the same rows, in the same order, can be combined, but the row "
            f"indexes differ: {ours[:3].tolist()}... and {theirs[:3].tolist()}..."
        )


def _columns_of(result: Result) -> dict[Hashable, tuple[int, ...]]:
    return dict(zip(result.feature_names, result.columns_of_features, strict=True))


def _shared_columns(
    left: Table,
    own: dict[Hashable, tuple[int, ...]],
    right: Table,
    other: dict[Hashable, tuple[int, ...]],
) -> dict[int, int]:
    """For each column of `right` that both have, its position in `left`."""
    common = [name for name in own if name in other]
    if left.names is None or right.names is None:
        has_groups = any(len(group) > 1 for group in (*own.values(), *other.values()))
        if own.keys() != other.keys() and (has_groups or not common):
            raise ValueError(
                "These explanations have different features, and an array does not tell which "
                "columns they share. Explain a data frame with both models."
            )
        unlike = [name for name in common if len(own[name]) != len(other[name])]
        shared = {b: a for name in common for a, b in zip(own[name], other[name], strict=False)}
    else:
        position = {name: column for column, name in enumerate(left.names)}
        shared = {at: position[name] for at, name in enumerate(right.names) if name in position}
        unlike = [
            name
            for name, group in other.items()
            if (name in own or any(column in shared for column in group))
            and set(own.get(name, ())) != set(map(shared.get, group))
        ]
    if unlike:
        raise ValueError(
            f"The columns of the feature {unlike[0]!r} are grouped differently in the two "
            f"explanations. Give both explainers the same groups=."
        )
    return shared


def _require_same_cells(
    left: Table, right: Table, shared: dict[int, int], own: dict[Hashable, tuple[int, ...]]
) -> None:
    pairs = [(ours, theirs) for theirs, ours in shared.items()]
    if isinstance(left, SparseTable) and isinstance(right, SparseTable) and pairs:
        # Only the columns that may differ, as a pass over the data for each would be slow.
        ours, theirs = np.array(pairs).T
        unequal = left.native[:, ours] != right.native[:, theirs]
        pairs = [pairs[place] for place in np.unique(unequal.tocoo().col)]
    for ours, theirs in pairs:
        rows = _unequal_rows(read_column(left, ours), read_column(right, theirs))
        if len(rows):
            name = next(name for name, group in own.items() if ours in group)
            raise ValueError(
                f"Only explanations of the same rows can be combined, but the feature {name!r} "
                f"has different data in the row at position {rows[0]}."
            )


def _unequal_rows(first: FeatureData, second: FeatureData) -> Ints:
    if first.labels is not None or second.labels is not None:
        return np.flatnonzero(first.texts() != second.texts())
    ours, theirs = first.numbers, second.numbers
    if np.float32 in (ours.dtype, theirs.dtype):  # one model may have been given a rounded copy
        with np.errstate(over="ignore"):
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    return np.flatnonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))


def _side_by_side(left: Table, right: Table) -> Any:
    if type(left) is not type(right):
        raise ValueError(
            "These explanations have different features, and data of different kinds, which "
            "cannot be joined. Explain the same data frame with both models."
        )
    if isinstance(left, FrameTable) and isinstance(right, FrameTable):
        import narwhals.stable.v2 as nw

        return nw.concat([left.frame, right.frame], how="horizontal").to_native()
    if isinstance(left, ArrayTable):
        are_numbers = all(table.native.dtype.kind in "biuf" for table in (left, right))
        return np.hstack([left.native, right.native], dtype=None if are_numbers else object)
    from scipy.sparse import hstack

    return hstack([left.native, right.native], format="csr")
