"""The base class of all forms. A form is a model as plain arrays, whichever library fitted it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from shapquad.arrays import Floats

# Takes (..., k) numbers to (..., n_outputs), each line on its own. It must leave them as they are.
Head: TypeAlias = Callable[[Floats], Floats]


class Form:
    """A function from rows of `n_features` numbers to `n_outputs` numbers.

    `read_model` takes any subclass as a model of plain numbers. An entry in `core.registry` gives
    it a game.

    Attributes:
        has_output_axis: Whether results keep an axis for the outputs, even if there is only one.
        feature_names: The names of its columns, if it knows them.
        reads_sparse: Whether its games take sparse rows as they are.
        takes_nan_and_infinity, takes_negative: Whether it is defined for such numbers.
        head: If the form is no sum itself, the function that it applies to `additive`'s outputs.
    """

    n_features: int
    n_outputs: int
    has_output_axis: bool
    feature_names: tuple[str, ...] | None = None
    reads_sparse = False
    takes_nan_and_infinity = False
    takes_negative = True
    head: Head | None = None

    @property
    def additive(self) -> Form:
        """The form that has a game."""
        return self
