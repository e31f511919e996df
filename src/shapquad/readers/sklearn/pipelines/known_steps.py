"""The last steps of a pipeline, if they are known to work column by column.

They cannot add a dependency, so probing looks at what they receive, and saves their time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.data import Table, is_sparse
from shapquad.data.repeats import cell_codes
from shapquad.readers.sklearn.estimators import input_names
from shapquad.readers.sklearn.pipelines.lineage import CONSTANT, Lineage

_LARGEST_WHOLE = 1e9  # probing takes the difference between far larger neighbours for rounding


@dataclass(frozen=True, eq=False)
class KnownSteps:
    """The steps from position `first` on.

    Attributes:
        n_inputs, names: The columns that they were fitted on.
        sources: The one of those behind each column that they make, or `CONSTANT`.
    """

    first: int
    n_inputs: int
    names: tuple[Any, ...] | None
    sources: Ints

    @classmethod
    def of(cls, steps: list[tuple[str, Any]], first: int, width: int | None) -> KnownSteps | None:
        """None if there are no such steps, or if they may mix columns."""
        if first == len(steps) or not (count := getattr(steps[first][1], "n_features_in_", 0)):
            return None
        sources = Lineage(count).through_steps(steps[first:], np.arange(count), width)
        if not sources.ndim or (sources < CONSTANT).any():
            return None
        return cls(first, count, input_names(steps[first][1]), sources)

    def stand_ins(self, received: Table, columns: Ints) -> Floats | None:
        """For each of these columns that the steps would make, numbers that decide it.

        None if the steps might pick other columns of what they `received` than in training, or if
        it holds Python objects other than text, which take longer to compare than the steps take.
        """
        is_as_fitted = (received.n_columns, received.names) == (self.n_inputs, self.names)
        if not is_as_fitted or is_sparse(received.native):
            return None
        sources = self.sources[columns]
        stand_ins = np.zeros((len(sources), received.n_rows))
        first_row = received.rows(slice(1))
        for source in np.unique(sources[sources != CONSTANT]).tolist():
            first = first_row.column(source)
            if first.dtype == object and not isinstance(first[0], str):
                return None
            stand_ins[sources == source] = _numbers_or_codes(
                received, source, first.dtype.kind in "biuf"
            )
        return stand_ins.T


def _numbers_or_codes(table: Table, column: int, is_number: bool) -> Any:
    if is_number:
        cells = table.column(column)
        is_small = cells.dtype.kind in "iu" and abs(cells.astype(float)).max() <= _LARGEST_WHOLE
        if is_small or cells.dtype.kind in "bf":
            return cells
    return cell_codes(table, column)
