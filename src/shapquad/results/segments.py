"""Sort a result's rows into segments, by a column of its data or by one of the caller's."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from shapquad.arrays import Ints
from shapquad.data import ArrayTable, Table, as_table
from shapquad.data.cells import CodedLabels, are_numbers, objects
from shapquad.data.label_order import require_same_order
from shapquad.results.selection import require_count, unknown_name

MISSING = "missing"
# A column of more numbers than this is an amount, and hardly a list of codes.
_MOST_NUMBERS = 100

Part = TypeVar("Part")


class Segments(dict[Hashable, Part]):
    """Maps each segment's label to its part of a result.

    Attributes:
        rows: Each segment's positions in the whole result, whose labels are `row_index`.
        name: That of the column which the rows were split by, or None.
    """

    def __init__(
        self,
        parts: Mapping[Hashable, Part],
        rows: dict[Hashable, Ints],
        row_index: Any,
        name: Hashable | None,
    ):
        super().__init__(parts)
        self.rows, self.row_index, self.name = rows, row_index, name


def _is_name(given: Any) -> bool:
    return isinstance(given, str | tuple | Integral)


def name_of_column(given: Any) -> Hashable | None:
    """The name that the caller gave in place of a column, or the column's own if it has one."""
    if isinstance(given, Table):
        return given.names[0] if given.names else None
    name = given if _is_name(given) else getattr(given, "name", None)
    return None if name == "" else name  # as polars calls a Series without a name


def column_for(result: Any, given: Any, what: str) -> Table:
    """A table of one column: that with this name in the data or the index, or `given` itself."""
    if not _is_name(given):
        return own_column(given, what, len(result), result.row_index)
    columns: dict[Hashable, int] = {}
    if result.data is not None:
        table = as_table(result.data)
        singles = zip(result.feature_names, result.columns_of_features, strict=True)
        columns = {name: own[0] for name, own in singles if len(own) == 1}
        columns |= {name: column for column, name in enumerate(table.names or ())}
        if given in columns:
            return table.select(np.array([columns[given]]))
    index = result.row_index
    levels = [] if index is None else list(index.names)
    if given in levels:  # as the command line's kept columns are
        return as_table(index.get_level_values(levels.index(given)).to_frame(index=False))
    if result.data is None:
        raise ValueError(
            f"This result holds no data, and so no column {given!r}. Pass {what} as a column, or "
            f"write the file with the command line's --with-data or --keep."
        )
    raise ValueError(
        f"{unknown_name(given, list(columns), 'column')} A result holds only the model's columns. "
        f"Pass any other column itself, as in frame[{given!r}]."
    )


def own_column(given: Any, what: str, n_rows: int, row_index: Any) -> Table:
    """A Series, array or list with an entry for each row, as a table of one column."""
    if isinstance(given, Table) and (given.n_rows, given.n_columns) == (n_rows, 1):
        return given
    if np.ndim(given) != 1 or len(given) != n_rows:
        raise ValueError(
            f"{what} must have one entry for each of the {n_rows:,} rows, not shape "
            f"{np.shape(given)}."
        )
    require_same_order(what, given, row_index, owner="the result's rows")
    if hasattr(given, "to_frame"):
        return as_table(given.to_frame())
    if hasattr(given, "categories"):  # a pandas Categorical, as from pandas.cut
        import pandas

        return as_table(pandas.DataFrame({what: given}))
    cells = given.to_pylist() if hasattr(given, "to_pylist") else given
    return ArrayTable(
        (cells if isinstance(cells, np.ndarray) else objects(cells))[:, None], (what,)
    )


def segment_rows(column: Table, bins: int | Sequence[float] | None) -> dict[Hashable, Ints]:
    """Each segment's rows. Categories keep their order, other labels are sorted, and gaps last."""
    codes, labels = _labels(column) if bins is None else _binned(column, bins)
    order = np.argsort(codes, kind="stable")
    gaps, *parts = np.split(order, np.searchsorted(codes[order], np.arange(len(labels))))
    rows = {label: own for label, own in zip(labels, parts, strict=True) if len(own)}
    return rows | ({None if MISSING in rows else MISSING: gaps} if len(gaps) else {})


def sorted_order(labels: Sequence[Any]) -> list[int]:
    """The labels' positions in ascending order. Labels of several types are sorted as text."""
    try:
        return sorted(range(len(labels)), key=labels.__getitem__)
    except TypeError:
        return sorted(range(len(labels)), key=lambda at: str(labels[at]))


def _labels(column: Table) -> CodedLabels:
    codes, labels = column.labels(0)
    if column.is_categorical(0):
        return codes, labels
    if len(labels) > _MOST_NUMBERS and are_numbers(objects(labels)):
        raise ValueError(
            f"This column has {len(labels):,} different numbers. Pass bins=4 for quartiles, or "
            f"the cuts as in bins=[25, 60]. For a segment of each number, make it a category."
        )
    order = sorted_order(labels)
    return np.append(np.argsort(order), -1).astype(np.intp)[codes], [labels[at] for at in order]


def _binned(column: Table, bins: int | Sequence[float]) -> CodedLabels:
    try:
        numbers = column.numbers(np.array([0]), np.float64)[:, 0]
    except ValueError:
        raise ValueError(
            "bins need a column of numbers. Leave them out for labels. For dates, pass each row's "
            'period, as in X["date"].dt.year.'
        ) from None
    if np.ndim(bins):
        cuts = np.asarray(bins, np.float64)
        if not (cuts.ndim == 1 and len(cuts) and (np.diff(cuts, prepend=-np.inf) > 0).all()):
            raise ValueError(f"bins must be a count, or cuts in ascending order, not {bins!r}.")
    else:
        require_count("bins", bins)
        known, shares = numbers[np.isfinite(numbers)], np.arange(1, bins) / bins  # type: ignore[arg-type]
        cuts = np.unique(np.quantile(known, shares, method="higher")) if len(known) else known
    texts = [f"{cut:.6g}" if abs(cut) < 1e4 else f"{cut:,.0f}" for cut in cuts.tolist()]
    texts = texts if len(set(texts)) == len(texts) else list(map(repr, cuts.tolist()))
    labels = [f"{low} to under {high}" for low, high in pairwise(texts)]
    labels = [f"under {texts[0]}", *labels, f"{texts[-1]} and over"] if texts else ["all"]
    return np.where(np.isnan(numbers), -1, np.searchsorted(cuts, numbers, "right")), labels
