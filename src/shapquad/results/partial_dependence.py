"""The mean output along one feature or a pair, and how far that is from a sum."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Bools, Floats
from shapquad.data.cells import is_missing, objects
from shapquad.results import display
from shapquad.results.display import PRINTED_ROWS, Printout
from shapquad.results.export import make_frame, name_column
from shapquad.results.feature_data import MISSING, FeatureData
from shapquad.results.strengths import subset_title
from shapquad.results.summary import Summary


@dataclass(frozen=True, eq=False)
class Axis:
    """One feature's grid.

    Attributes:
        points: Numbers with NaN for a gap, or labels with None. A group's labels are tuples.
        shares: The background's weight at each label, or from each number up to the next.
        kind: With "steps", the output keeps its value from each point up to the next.
    """

    name: Hashable
    points: NDArray[Any]
    shares: Floats
    kind: Literal["steps", "numbers", "labels"]

    @property
    def is_gap(self) -> Bools:
        """Whether each point is a missing value."""
        return np.array([is_missing(point) for point in self.points.tolist()], bool)

    @property
    def texts(self) -> NDArray[np.object_]:
        """Each point in words."""
        if self.kind != "labels":
            return FeatureData(self.points).texts()
        return objects([_text(point) for point in self.points])


def _text(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_text, label))
    if isinstance(label, float):
        return f"{label:.15g}"
    return MISSING if label is None else str(label)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PartialDependence(Summary):
    """The mean output over the background, with a feature or a pair held at each point of a grid.

    Attributes:
        axes: One for each feature.
        values: `(g,)`, or `(g1, g2)` for a pair, and then the outputs if there are several.
        individual: The same for single rows of the background, `(n, g)` and so on, or None.
        base_value: The mean output over the background as it is.
        n_rows: How many of the background's rows have any weight.
    """

    axes: tuple[Axis, ...]
    values: Floats
    individual: Floats | None = None
    base_value: Any
    n_rows: int

    _levels = ("values", "individual", "base_value")

    @property
    def feature_names(self) -> list[Hashable]:
        return [axis.name for axis in self.axes]

    @property
    def grid(self) -> Any:
        """The feature's points or, for a pair, a tuple of both features' points."""
        return self.axes[0].points if len(self.axes) == 1 else tuple(a.points for a in self.axes)

    def to_frame(self) -> Any:
        """A line for each point: the features' values, "value" and, for one feature, "share"."""
        places = np.indices([len(axis.points) for axis in self.axes]).reshape(len(self.axes), -1)
        columns = []
        for axis, at in zip(self.axes, places, strict=True):
            points = axis.points
            if axis.kind == "labels":
                texts = np.where(axis.is_gap, np.array(None), axis.texts)
                is_text = name_column(list(points)).dtype == object
                points = texts if is_text else np.array(list(points))
            columns.append((str(axis.name), points[at]))
        columns += self._columns("value", self.values)
        if len(self.axes) == 1:
            columns.append(("share", self.axes[0].shares))
        return make_frame(columns, self.library)

    def _printout(self) -> Printout:
        sizes = " by ".join(f"{len(axis.points):,}" for axis in self.axes)
        name = display.printable(subset_title(tuple(self.feature_names)))
        lines = [
            f"On {name}: {display.measure(self)}",
            f"The mean over {display.count(self.n_rows, 'background row')}",
        ]
        printout = Printout(f"PartialDependence at {sizes} points", lines)
        if len(self.axes) == 1 and not self.needs_output_name:
            shown = self.single_output()
            values, texts = shown.values, self.axes[0].texts
            at = np.unique(np.linspace(0, len(values) - 1, PRINTED_ROWS).round().astype(int))
            like = np.ptp(values) or None
            printout.table = [(name, "value")]
            for text, value in zip(texts[at], values[at], strict=True):
                printout.table.append((text, display.rounded(value, like=like)))
            if len(at) < len(values) or self.has_output_axis:
                lines.append(f"Below: {len(at)} of the points, {display.measure(shown)}")
        return printout


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class HStatistic(Summary):
    """Friedman's H for a pair of features, or for one feature against all the others.

    Attributes:
        strength: The standard deviation over the background of the interaction, which is the joint
            partial dependence less the two separate ones. It is on the output's scale.
        value: H, which is `strength` over the joint partial dependence's standard deviation. It is
            0 without an interaction. With several outputs, both are arrays.
        n_rows: How many of the background's rows have any weight.
    """

    feature_names: list[Hashable]
    value: Any
    strength: Any
    n_rows: int

    _sizes = ("value", "strength")

    @property
    def squared(self) -> Any:
        """H^2: the share of the joint variance that the interaction has."""
        return self.value**2

    def __float__(self) -> float:
        return float(self.single_output().value)

    def to_frame(self) -> Any:
        """One line: "feature_1", "feature_2" (None for all the others), "h" and "strength"."""
        first, second = [*map(str, self.feature_names), None][:2]
        names = [("feature_1", objects([first])), ("feature_2", objects([second]))]
        numbers = self._columns("h", self.value) + self._columns("strength", self.strength)
        return make_frame(names + numbers, self.library)

    def _printout(self) -> Printout:
        names = subset_title((*self.feature_names, "the other features")[:2])
        table = [("", "H (strength)")] + [
            (str(output), f"{value:.3f} ({display.rounded(strength)})")
            for output, value, strength in zip(
                self.output_axis or ["Interaction"],
                np.ravel(self.value),
                np.ravel(self.strength),
                strict=True,
            )
        ]
        title = f"HStatistic over {display.count(self.n_rows, 'background row')}"
        return Printout(title, [f"{names}: {display.measure(self)}", *display.caveats(self)], table)
