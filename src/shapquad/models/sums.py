"""The form of a model that adds up members which are not all trees."""

from __future__ import annotations

from dataclasses import dataclass

from shapquad.arrays import Floats, Ints
from shapquad.models.products import ProductForm
from shapquad.models.trees import TreeEnsemble


@dataclass(frozen=True, eq=False)
class Part:
    """One term of a sum: `form(row[columns]) @ weights`.

    Attributes:
        columns: The sum's column behind each of the form's. Parts may share columns.
        weights: (form.n_outputs, the sum's outputs), with at most one non-zero in each row.
    """

    form: TreeEnsemble | ProductForm
    columns: Ints
    weights: Floats

    def __post_init__(self) -> None:
        if ((self.weights != 0).sum(axis=1) > 1).any():
            raise ValueError("Each output of a part can add to only one output of the sum.")


@dataclass(frozen=True, eq=False)
class FormSum:
    """The sum of `parts`, on rows of `n_features` columns."""

    parts: tuple[Part, ...]
    n_features: int
    has_output_axis: bool

    @property
    def n_outputs(self) -> int:
        return self.parts[0].weights.shape[1]
