"""The subsets of features that interact most over a data set."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data.cells import objects
from shapquad.indices import Index
from shapquad.results import display, export
from shapquad.results.display import PRINTED_ROWS, Described, Printout


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SubsetStrengths(Described):
    """The strongest subsets, strongest first.

    Attributes:
        subsets: Sorted tuples of `order` feature positions.
        strengths: Each subset's mean absolute interaction index over the rows, summed over
            `output_names`.
        n_rows: How many rows the mean is over.
        output_names: The classes or targets that the sum is over, if they have names.
        is_classifier: Whether those are classes.
        method, calls_model: How the numbers were found, as for any `Result`.
    """

    subsets: list[tuple[int, ...]]
    strengths: Floats
    feature_names: list[Hashable]
    order: int
    n_rows: int
    index: Index

    @property
    def subset_names(self) -> list[tuple[Hashable, ...]]:
        """`subsets`, as feature names."""
        return name_subsets(self.subsets, self.feature_names)

    def __len__(self) -> int:
        return len(self.subsets)

    def to_frame(self) -> Any:
        """A frame of "feature_1", "feature_2", ... and "strength"."""
        members = member_columns(self.subsets, self.feature_names, self.order, np.arange(len(self)))
        return export.make_frame([*members, ("strength", self.strengths)])

    def _printout(self) -> Printout:
        shown = name_subsets(self.subsets[:PRINTED_ROWS], self.feature_names)
        return Printout(
            f"SubsetStrengths of {display.count(len(self), 'subset')} of size {self.order}, "
            f"over {display.count(self.n_rows, 'row')}",
            [f"{display.index_name(self.index)}: {display.measure(self)}", *display.notes(self)],
            display.ranking_table("subset", list(map(subset_title, shown)), self.strengths),
        )


def name_subsets(
    subsets: list[tuple[int, ...]], feature_names: list[Hashable]
) -> list[tuple[Hashable, ...]]:
    """Subsets of positions as subsets of names."""
    return [tuple(feature_names[feature] for feature in subset) for subset in subsets]


def subset_title(names: tuple[Hashable, ...]) -> str:
    """Such as "Age & Job"."""
    return " & ".join(map(str, names))


def member_columns(
    subsets: list[tuple[int, ...]], feature_names: list[Hashable], order: int, lines: Ints
) -> list[tuple[str, Any]]:
    """Columns "feature_1" to "feature_<order>" of the subsets at `lines`; None past their end."""
    names = objects([*map(str, feature_names), None])
    padded = [subset + (-1,) * (order - len(subset)) for subset in subsets]
    members = np.array(padded, dtype=np.intp).reshape(len(subsets), order)
    return [(f"feature_{at + 1}", export.Coded(names, members[lines, at])) for at in range(order)]
