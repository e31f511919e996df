"""Arguments are matched by position. This refuses pandas labels that suggest another order."""

from __future__ import annotations

import sys
from typing import Any

from shapquad.data.table import Table


def row_labels(given: Any, table: Table) -> Any:
    """The pandas index of the rows from which `table` was made, even if a pipeline dropped it."""
    if given is table.native or table.row_index is not None:
        return table.row_index
    rows = given.native if isinstance(given, Table) else given
    # A Series is a column of texts, or else a single row.
    return rows.index if _is_pandas(rows) and len(rows) == table.n_rows else None


def labels_of(given: Any, axis: int) -> Any:
    """The labels along an axis of a pandas object; None for anything else."""
    return given.axes[axis] if _is_pandas(given) else None


def require_same_order(
    what: str, given: Any, labels: Any, axis: int = 0, owner: str = "the data"
) -> None:
    """Raise if `given` is a pandas object whose `axis` contradicts the `labels` of `owner`.

    Aligning would be as unsafe as ignoring them: a Series that was made from an array has the
    labels 0, 1, ... whatever the order of its rows.
    """
    if labels is None or not _is_pandas(given):
        return
    import pandas

    own = given.axes[axis]
    wanted = labels if isinstance(labels, pandas.Index) else pandas.Index(labels)
    if len(own) != len(wanted) or own.equals(wanted) or own.tolist() == wanted.tolist():
        return
    default = pandas.RangeIndex(len(own))
    if set(own) == set(wanted) or not (own.equals(default) or wanted.equals(default)):
        raise ValueError(
            f"The labels of {what} ({own[:3].tolist()}...) are not those of {owner} "
            f"({wanted[:3].tolist()}...) in the same order. Use .reindex() to match them by label, "
            f"or .to_numpy() to match them by position."
        )


def _is_pandas(given: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(given, pandas.Series | pandas.DataFrame)
