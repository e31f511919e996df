"""Results made from the gradient of F, the expected output when players take part at random."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints
from shapquad.data.cells import objects
from shapquad.results import display
from shapquad.results.display import PRINTED_ROWS, Printout
from shapquad.results.feature_data import describe_cells
from shapquad.results.result import Result
from shapquad.results.value_arrays import descending


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CreditCurve(Result):
    """Each feature's marginal credit dF/dt_i while all features take part with probability t.

    The area under a feature's curve is its Shapley value.

    Attributes:
        t: `(m,)` probabilities at which the curve is traced.
        values: `(n, d, m)` or `(n, d, m, k)`.
        nodes: `(q,)` nodes of the index's quadrature rule.
        weights: `(q,)` their weights.
        node_values: The curve at the nodes, `(n, d, q)` or `(n, d, q, k)`.
    """

    t: Floats
    values: Floats
    nodes: Floats
    weights: Floats
    node_values: Floats

    _by_row_and_output = _differences = ("values", "node_values")

    @property
    def areas(self) -> Floats:
        """The index's value of each feature, `(n, d)` or `(n, d, k)`: the rule's weighted sum."""
        return np.tensordot(self.node_values, self.weights, axes=(2, 0))

    def _printout(self) -> Printout:
        return _with_first_row(super()._printout(), self, "areas")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Gradient(Result):
    """F and its gradient where each feature takes part with a probability of its own.

    Attributes:
        probabilities: `(n, d)`.
        value: F, `(n,)` or `(n, k)`.
        values: dF/dt_i, `(n, d)` or `(n, d, k)`.
    """

    probabilities: Floats
    value: Floats
    values: Floats

    _by_row = ("probabilities",)
    _by_row_and_output = ("value", "values")
    _levels = ("base_values", "value")

    def _method(self) -> str:
        return "Gradient of the expected output"

    def _printout(self) -> Printout:
        return _with_first_row(super()._printout(), self, "values")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Ranking(Result):
    """TreeGrad-Ranker's score for each row and feature.

    Attributes:
        values: `(n, d)` or `(n, d, k)`.
    """

    values: Floats

    @property
    def order(self) -> Ints:
        """Each row's feature positions from the highest score down, shaped like `values`."""
        return np.argsort(-self.values, axis=1, kind="stable")

    @property
    def ordered_names(self) -> NDArray[np.object_]:
        """`order`, as feature names."""
        return objects(self.feature_names)[self.order]

    def _method(self) -> str:
        return "TreeGrad-Ranker"

    def _printout(self) -> Printout:
        return _with_first_row(super()._printout(), self, "values", np.positive)


def _with_first_row(
    printout: Printout, result: Result, field: str, score: np.ufunc = np.absolute
) -> Printout:
    """Add a table of the first row's features that score highest in this field."""
    if len(result) and not result.needs_output_name:
        row = result[0].single_output()
        values = getattr(row, field)[0]
        shown = descending(score(values))[:PRINTED_ROWS]
        like = np.abs(values).max(initial=0.0)
        names = describe_cells(row, np.zeros_like(shown), shown)
        numbers = [display.rounded(value, like=like, sign="+") for value in values[shown]]
        printout.lines += result._outputs_in_table()
        printout.table = [("First row", field), *zip(names, numbers, strict=True)]
    return printout
