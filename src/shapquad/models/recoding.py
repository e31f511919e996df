"""Turns an input's labels into a model's category codes, and refuses labels of the wrong type.

The text "7" where training had the number 7 would count as an unseen label, as would every other
label in its column. The model would then predict without the column, and say nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from numbers import Number
from typing import Any, TypeAlias

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.data.cells import is_missing

Recoding: TypeAlias = Callable[[Table, int], Floats]  # gives the codes of one column of a table

# Truth values go with the numbers, since True and 1 are the same label.
_KINDS: dict[str, Any] = {
    "text": str,
    "bytes": bytes,
    "numbers": Number | np.bool_,
    "dates": date | np.datetime64,
}


@dataclass(frozen=True, eq=False)
class Categories:
    """The usual `Recoding`: turns one input's labels into the codes that a model gave them.

    Attributes:
        codes: The code of each label that the model knows.
        unseen: The code of any other label, or None to refuse it.
        missing: The code of a missing value.
    """

    codes: Mapping[Hashable, float]
    unseen: float | None = np.nan
    missing: float = np.nan

    def __call__(self, table: Table, column: int) -> Floats:
        positions, labels = table.labels(column)
        codes = [self.codes.get(label) for label in labels]
        if None in codes:
            require_same_kind(labels, self.codes, table, column)
            if self.unseen is None:
                raise ValueError(
                    f"The model was not fitted with the label {labels[codes.index(None)]!r} in "
                    f"{table.describe_column(column)}, and cannot predict for it. Replace it with "
                    f"a known label or a missing value."
                )
            codes = [self.unseen if code is None else code for code in codes]
        return np.array([*codes, self.missing], np.float64)[positions]


class LabelTypeError(ValueError):
    """A column holds labels of another type than in training."""


def require_same_kind(
    labels: Iterable[Any], known: Collection[Any], table: Table, column: int
) -> None:
    """Raise if one of a column's `labels` is unseen only because it has another type."""
    unseen = [label for label in labels if label not in known]
    if not unseen or not (examples := {_kind(k): k for k in known if not is_missing(k)}):
        return
    # Where training mixed types, only the same spelling in another type gives a label away.
    by_spelling = {str(label): label for label in known} if len(examples) > 1 else {}
    for label in unseen:
        example = by_spelling.get(str(label), examples.get(_kind(label)))
        if example is None or _kind(example) != _kind(label):
            example = next(iter(examples.values())) if example is None else example
            raise LabelTypeError(
                f"The model was fitted with labels such as {_shown(example)} in "
                f"{table.describe_column(column)}, which now holds {_kind(label)}, such as "
                f"{_shown(label)}. Convert the column to the type that it had in training."
            )


def _kind(label: Any) -> str:
    return next((kind for kind, types in _KINDS.items() if isinstance(label, types)), "objects")


def _shown(label: Any) -> str:
    return repr(label.item() if isinstance(label, np.number | np.bool_ | np.character) else label)
