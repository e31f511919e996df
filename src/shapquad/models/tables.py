"""The form of a model that adds up entries of tables, as an explainable boosting machine does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from shapquad.arrays import Floats
from shapquad.models.form import Form


@dataclass(frozen=True, eq=False)
class TableTerm:
    """`scores[row[columns]]`, where each of the columns holds the number of a bin.

    Attributes:
        scores: An axis for each of the columns, and a last one for the outputs.
        counts: The training weight in each cell, without that last axis.
    """

    columns: tuple[int, ...]
    scores: Floats
    counts: Floats


class TableSum(Form):
    """`intercept` plus the sum of the terms."""

    def __init__(self, terms: Sequence[TableTerm], intercept: Floats, n_features: int) -> None:
        self.terms, self.intercept, self.n_features = tuple(terms), intercept, n_features
        self.n_outputs, self.has_output_axis = len(intercept), len(intercept) > 1
