"""One value for each row and subset of features."""

from __future__ import annotations

from dataclasses import dataclass

from shapquad.arrays import Floats
from shapquad.results.explanation import Result


@dataclass(frozen=True, kw_only=True, eq=False)
class Interactions(Result):
    """The interaction index of subsets of features in each row.

    Attributes:
        order: The size of the subsets; with `aggregated`, of the largest ones.
        subsets: Sorted tuples of feature positions, by size and then in lexical order. Those that
            the model's structure makes zero may be left out.
        values: `(n, len(subsets))` or `(n, len(subsets), k)`: the whole index, not halved.
        aggregated: Whether these are k-SII (n-Shapley) values, for all sizes from 1 to `order`.
        feature_values: For pairs that are not aggregated, each feature's own value, `(n, d)` or
            `(n, d, k)`, from which `to_matrix` makes its diagonal. Else None.
    """

    order: int
    subsets: list[tuple[int, ...]]
    values: Floats
    aggregated: bool = False
    feature_values: Floats | None = None
