"""Choosing one class or target of a result, whether it has rows or is about a whole model."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from shapquad.errors import listing
from shapquad.results import display
from shapquad.results.origins import Origin, joint_origin
from shapquad.results.selection import by_name
from shapquad.results.value_arrays import times


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WithOutputs(display.Described):
    """Numbers whose last axis may be the model's outputs. `Result` describes the fields."""

    classes: tuple[Hashable, ...] | None = None
    class_total: float | None = None
    output: str = "raw"
    origins: tuple[Origin, ...] = (Origin(),)

    # The arrays that hold the output itself, and those that hold differences between outputs.
    _levels: ClassVar[tuple[str, ...]] = ()
    _differences: ClassVar[tuple[str, ...]] = ()

    @property
    def model_name(self) -> str | None:
        """The model's class, file or function, or None if it is unknown."""
        return joint_origin(self.origins).model_name

    @property
    def output_axis(self) -> list[Hashable] | None:
        """The names along the output axis (positions, if it has none), or None without one."""
        count = self._count_outputs()
        return None if count is None else list(self.output_names or range(count))

    @property
    def output_choices(self) -> list[Hashable]:
        """The names that `single_output` takes."""
        names, both = self.output_axis or self.output_names or [], list(self.classes or ())
        mirrors = self.output_axis is None and self.class_total is not None
        return both if mirrors and len(both) == 2 and names and names[0] in both else names

    @property
    def needs_output_name(self) -> bool:
        """Whether there are several outputs, none of which can stand for the others."""
        return len(self.output_axis or []) > (2 if self.is_classifier else 1)

    def single_output(self, output_name: Hashable | None = None) -> Self:
        """The result without an output axis: for the named output, else for the obvious one.

        That is the only output, or a binary classifier's positive class.
        """
        if (names := self.output_axis) is None:
            return self if output_name is None else self._as_output(output_name)
        if output_name is None and self.needs_output_name:
            raise ValueError(
                f"There are several outputs: [{listing(names)}]. Choose one with output_name=."
            )
        place = -1 if output_name is None else by_name(output_name, names, "output")
        return self._take_outputs(place)

    def _count_outputs(self) -> int | None:
        """The length of the output axis, or None without one."""
        raise NotImplementedError

    def _take_outputs(self, key: Any) -> Self:
        raise NotImplementedError

    def _arrays(self, *names: str) -> dict[str, Any]:
        """Those of these fields that are not None."""
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def _as_output(self, key: Any) -> Self:
        """A result without an output axis, for its own output or for the other of two classes."""
        chosen, choices = key if isinstance(key, list) else [key], self.output_choices
        if chosen == self.output_names:
            return self
        if len(chosen) != 1 or chosen[0] not in choices:
            others = f", which can be shown for [{listing(choices)}]" if choices[1:] else ""
            raise ValueError(
                f"Cannot choose {key!r}: there is only one output "
                f"({display.measure(self)}){others}."
            )
        arrays = {n: self.class_total - own for n, own in self._arrays(*self._levels).items()}
        arrays |= {n: times(own, -1.0) for n, own in self._arrays(*self._differences).items()}
        return replace(self, output_names=[choices[choices.index(chosen[0])]], **arrays)
