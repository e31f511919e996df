"""The form of one feature's share of trees whose leaves are linear models."""

from __future__ import annotations

from shapquad.arrays import Ints
from shapquad.models.form import Form
from shapquad.models.trees import TreeEnsemble


class VaryingSlope(Form):
    """x * slope(row), where x is the last of `columns`, and counts as 0 if it is NaN.

    Attributes:
        gated: Trees that give the slope if their last column is 1, and nothing if it is 0.
        columns: The row's column behind each of theirs, with x in the place of that last one.
    """

    takes_nan_and_infinity = True

    def __init__(self, gated: TreeEnsemble, columns: Ints, n_features: int) -> None:
        self.gated, self.columns, self.n_features = gated, columns, n_features
        self.n_outputs, self.has_output_axis = gated.n_outputs, gated.has_output_axis
