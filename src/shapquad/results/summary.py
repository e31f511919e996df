"""What the results about a whole model share. They have outputs, but no rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import FrameTable, Table
from shapquad.errors import listing
from shapquad.results import export, selection
from shapquad.results.display import Displayed
from shapquad.results.origins import Origin


def frame_library_of(table: Table) -> str | None:
    """The name of a data frame's library. None for any other table."""
    return table.frame.implementation.value if isinstance(table, FrameTable) else None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Summary(Displayed):
    """Numbers on one scale. Where the model has several outputs, those are their last axis.

    Attributes:
        has_output_axis: Whether there is such an axis.
        library: The frame library that the caller used, which `to_frame` keeps, or None.

    `Result` describes the other fields.
    """

    output_names: list[Hashable] | None = None
    has_output_axis: bool = False
    is_classifier: bool = False
    classes: tuple[Hashable, ...] | None = None
    class_total: float | None = None
    output: str = "raw"
    scale: str = "prediction"
    inexact_reason: str | None = None
    method: str = "formula"
    calls_model: bool = False
    origins: tuple[Origin, ...] = (Origin(),)
    library: str | None = None

    # The fields that hold the output itself, differences between outputs, and sizes.
    _levels: ClassVar[tuple[str, ...]] = ()
    _differences: ClassVar[tuple[str, ...]] = ()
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

    @property
    def model_name(self) -> str | None:
        """The model's class, file or function. `origins` also has its fingerprint."""
        return self.origins[0].model_name

    @property
    def exact(self) -> bool:
        """Whether the numbers are exact, up to float64 rounding."""
        return self.inexact_reason is None

    @property
    def output_axis(self) -> list[Hashable] | None:
        """The names along the output axis (positions, if it has none), or None without one."""
        if not self.has_output_axis:
            return None
        return list(self.output_names or range(next(iter(self._arrays().values())).shape[-1]))

    @property
    def needs_output_name(self) -> bool:
        """Whether there are several outputs, none of which can stand for the others."""
        return len(self.output_axis or []) > (2 if self.is_classifier else 1)

    def single_output(self, output_name: Hashable | None = None) -> Self:
        """The result without an output axis: for the named output, else for the obvious one.

        That is the only output, or a binary classifier's positive class.
        """
        if (names := self.output_axis) is None:
            return self if output_name is None else self._as_class(output_name)
        if output_name is None and self.needs_output_name:
            raise ValueError(
                f"There are several outputs: [{listing(names)}]. Choose one with output_name=."
            )
        at = -1 if output_name is None else selection.by_name([output_name], names, "output")[0]
        arrays = {name: array[..., at][()] for name, array in self._arrays().items()}
        return replace(self, output_names=[names[at]], has_output_axis=False, **arrays)

    def _as_class(self, name: Hashable) -> Self:
        """For the one output that there is, or for the other of two classes."""
        own, total, both = self.output_names or [], self.class_total, list(self.classes or ())
        selection.by_name([name], both if total is not None and len(both) == 2 else own, "output")
        if name in own:
            return self
        arrays = {
            field: (total if field in self._levels else 0.0) - array
            for field, array in self._arrays().items()
            if field not in self._sizes
        }
        return replace(self, output_names=[name], **arrays)

    def _arrays(self) -> dict[str, Any]:
        names = (*self._levels, *self._differences, *self._sizes)
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def _by_output(self, title: str, numbers: Floats) -> list[tuple[str, Floats]]:
        """A frame's column or, with an output axis, one for each output, such as "value_bad"."""
        titles = [f"{title}_{name}" for name in self.output_axis or []] or [title]
        return list(zip(titles, np.reshape(numbers, (-1, len(titles))).T, strict=True))

    def _frame(self, columns: Iterable[tuple[str, Any]]) -> Any:
        module = self.library and import_module(self.library)
        empty = module and (module.table({}) if self.library == "pyarrow" else module.DataFrame())
        return export.make_frame(columns, empty)
