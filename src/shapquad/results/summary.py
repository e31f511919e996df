"""What the results about a whole model share. They have outputs, but no rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import FrameTable, Table
from shapquad.results import export
from shapquad.results.output_choice import WithOutputs


def frame_library_of(table: Table) -> str | None:
    """The name of a data frame's library. None for any other table."""
    return table.frame.implementation.value if isinstance(table, FrameTable) else None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Summary(WithOutputs):
    """Numbers on one scale. Where the model has several outputs, those are their last axis.

    Attributes:
        has_output_axis: Whether there is such an axis.
        library: The frame library that the caller used, which `to_frame` keeps, or None.

    `Result` describes the other fields.
    """

    has_output_axis: bool = False
    library: str | None = None

    # The fields that hold sizes, which are the same for either of two classes.
    _sizes: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def described(description: Mapping[str, Any], has_output_axis: bool) -> dict[str, Any]:
        """The fields that an explainer gives to all of its results, as far as they apply."""
        known = {field.name for field in fields(Summary)} - {"inexact_reason", "method"}
        names = description["output_names"]
        return {name: value for name, value in description.items() if name in known} | {
            "output_names": None if names is None else list(names),
            "has_output_axis": has_output_axis,
        }

    def _by_outputs(self) -> dict[str, Any]:
        return self._arrays(*self._levels, *self._differences, *self._sizes)

    def _count_outputs(self) -> int | None:
        return next(iter(self._by_outputs().values())).shape[-1] if self.has_output_axis else None

    def _take_outputs(self, key: int) -> Self:
        arrays = {name: array[..., key][()] for name, array in self._by_outputs().items()}
        chosen = [(self.output_axis or [])[key]]
        return replace(self, output_names=chosen, has_output_axis=False, **arrays)

    def _columns(self, title: str, numbers: Floats) -> list[tuple[str, Floats]]:
        """A frame's column or, with an output axis, one for each output, such as "value_bad"."""
        titles = list(export.titles_by_output([title], self))
        return list(zip(titles, np.reshape(numbers, (-1, len(titles))).T, strict=True))
