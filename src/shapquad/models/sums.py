"""The form of a model that adds up forms of different kinds."""

from __future__ import annotations

from dataclasses import dataclass

from shapquad.arrays import Floats, Ints
from shapquad.models.form import Form


@dataclass(frozen=True, eq=False)
class SumPart:
    """One term of a sum: `form(row[columns]) @ weights`.

    Attributes:
        columns: The sum's column behind each of the form's. Parts may share columns.
        weights: (form.n_outputs, the sum's outputs).
    """

    form: Form
    columns: Ints
    weights: Floats


class FormSum(Form):
    """The sum of `parts`, on rows of `n_features` columns."""

    def __init__(self, parts: tuple[SumPart, ...], n_features: int, has_output_axis: bool) -> None:
        self.parts, self.n_features, self.has_output_axis = parts, n_features, has_output_axis
        self.n_outputs = parts[0].weights.shape[1]
