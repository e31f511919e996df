"""The explanation that a report is about, and what its sections share."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.lazy import cached_property
from shapquad.plots import style
from shapquad.plots.report.page import Html
from shapquad.results.explanation import Explanation
from shapquad.results.origins import Origin
from shapquad.results.value_arrays import descending, mean_absolute

# How many outputs get sections of their own. With more, a page is too long to read.
MOST_OUTPUTS = 3
# With fewer rows, a t interval around a mean of absolute values is much too narrow.
FEWEST_ROWS = 30

Part = TypeVar("Part")


class Section(NamedTuple):
    """A part of the page, and the sentences that it adds to the summary."""

    html: Html
    findings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Subject:
    """An explanation for the chosen output, or for all, and how its rows are weighted.

    Attributes:
        weights: As the caller gave them: a column, its name, or None.
        wanted_confidence: The level of the intervals, or None for no intervals.
    """

    explanation: Explanation
    weights: Any
    wanted_confidence: float | None

    @cached_property
    def shares(self) -> Floats | None:
        return self.explanation.row_shares(self.weights)

    @cached_property
    def confidence(self) -> float | None:
        """The level of the intervals, or None if there are too few rows for them."""
        n_rows = len(self.explanation) if self.shares is None else np.count_nonzero(self.shares)
        return self.wanted_confidence if n_rows >= FEWEST_ROWS else None

    @cached_property
    def importance(self) -> Floats:
        """`(1 or 3, d)`: each feature's importance, then the bounds of any interval."""
        return self.explanation.importance_with_bounds(self.shares, self.confidence)

    @cached_property
    def ranked(self) -> Ints:
        """The features, the most important first."""
        return descending(self.importance[0])

    @cached_property
    def totals(self) -> Floats:
        return self.explanation.totals

    @cached_property
    def drawn(self) -> Explanation:
        """The explanation for plots, which leave its accuracy to the top of the page."""
        return self.without_known_caveat(self.explanation)

    @cached_property
    def by_output(self) -> list[Subject]:
        """This subject if it has one output. Otherwise one for each of those that move most."""
        if self.explanation.output_axis is None:
            return [self]
        sizes = mean_absolute(self.explanation.values, self.shares).sum(axis=0)
        return [
            replace(self, explanation=self.explanation.take(outputs=position))
            for position in np.sort(descending(sizes)[:MOST_OUTPUTS])
        ]

    @property
    def output_name(self) -> Hashable | None:
        """The one class or target that is explained, if it has a name."""
        names = self.explanation.output_names
        return names[0] if names and self.explanation.output_axis is None else None

    def number(self, value: float, sign: str = "-") -> str:
        """A number on the explanation's scale, with the decimals that the largest effect needs."""
        return style.number(value, self.importance[0].max() or value, sign)

    def without_known_caveat(self, part: Part) -> Part:
        """A result without its caveat, if that is the one at the top of the page."""
        own: Any = part
        is_known = own.inexact_reason == self.explanation.inexact_reason
        return replace(own, inexact_reason=None) if is_known else part

    def for_same_output(self, part: Part) -> Part:
        """Another result for this subject's class or target, which need not be its default."""
        own: Any = part
        return self.without_known_caveat(own.single_output(self.output_name_in(own)))

    def output_name_in(self, part: Any) -> Hashable | None:
        """`output_name`, unless another result has only one output and no name for it."""
        return self.output_name if part.output_names or part.output_axis else None

    def source_note(self, what: str, origins: Iterable[Origin]) -> str:
        """A sentence if `what` has another model behind it than the explanation has."""
        known = {origin.model_fingerprint for origin in self.explanation.origins}
        others = [own for own in origins if own.model_fingerprint not in {None, *known}]
        if not others or None in known:
            return ""
        names = joined(dict.fromkeys(own.model_name or "unnamed" for own in others))
        return f"{what} is based on a separately fitted model ({names}): see the record at the end."


def joined(words: Iterable[object]) -> str:
    """Such as "Age, Job and Income"."""
    *first, last = map(str, words)
    return f"{', '.join(first)} and {last}" if first else last
