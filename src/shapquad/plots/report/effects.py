"""The sections on features and rows: importance, how each feature acts, and single rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shapquad.arrays import Ints
from shapquad.plots.colouring import CANDIDATES
from shapquad.plots.importance import bar
from shapquad.plots.report import page
from shapquad.plots.report.facts import output_in_words
from shapquad.plots.report.subject import MOST_OUTPUTS, Section, Subject, joined
from shapquad.plots.scatters import beeswarm, dependence
from shapquad.plots.single_row import waterfall
from shapquad.plots.whole_model import partial_dependence
from shapquad.results.explanation import likeliest_classes
from shapquad.results.feature_data import own_columns
from shapquad.results.partial_dependence import PartialDependence
from shapquad.results.selection import Position
from shapquad.results.strengths import subset_title
from shapquad.results.value_arrays import descending

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BARS, _NAMED_FEATURES = 18, 3
_NO_DATA = (
    "This result holds no data, so effects cannot be shown against the features' own values. For "
    "that, write it with the command line's --with-data, or load it with sq.load(path, data=X)."
)


def importance_section(subject: Subject) -> Section:
    explanation, confidence = subject.drawn, subject.confidence
    bars = "Each bar is a feature's importance: how far it moves the output on average, up or down."
    if confidence is not None:
        bars += (
            f" The black line is a {100 * confidence:g}% confidence interval. It shows how much "
            f"the figure could differ for other rows of the same kind, under the same model."
        )
    if (n_outputs := len(explanation.output_axis or [])) > MOST_OUTPUTS:
        bars += (
            f" The other plots are for the {MOST_OUTPUTS} of {n_outputs} outputs that move most."
        )
    dots = (
        "In the plot of effects, each dot is a row. To the right of zero the feature raises that "
        "row's output, and to the left it lowers it."
    )
    if explanation.data is not None:
        dots += " The colour shows whether the row has a low or a high value of the feature."
    plots = [
        bar(explanation, top=_BARS, weights=subject.shares, confidence=confidence),
        *(beeswarm(own.drawn) for own in subject.by_output),
    ]
    html = page.section("Which features matter most", [bars, dots], page.pictures(plots))
    return Section(html, (*_range_of_outputs(subject), _leading_features(subject)))


def _range_of_outputs(subject: Subject) -> Iterator[str]:
    explanation = subject.explanation
    if explanation.output_axis is None and explanation.index.is_efficient:
        totals = subject.totals
        numbers = np.average(totals, weights=subject.shares), totals.min(), totals.max()
        mean, low, high = map(subject.number, numbers)
        spread = "" if low == high else f" on average, and runs from {low} to {high}"
        yield f"The {output_in_words(explanation)} is {mean}{spread}."


def _leading_features(subject: Subject) -> str:
    sizes, names = subject.importance, subject.explanation.feature_names
    leading = [feature for feature in subject.ranked[:_NAMED_FEATURES] if sizes[0, feature] > 0]
    if not leading:
        return "No feature moves the output in these rows."
    size, *bounds = map(subject.number, sizes[:, leading[0]])
    text = f"{names[leading[0]]} matters most. It moves the output by {size} on average"
    if subject.explanation.output_axis is not None:
        text += ", summed over the outputs"
    if subject.confidence is not None:
        text += f" ({100 * subject.confidence:g}% interval: {' to '.join(bounds)})"
    others = [f"{names[own]} ({subject.number(sizes[0, own])})" for own in leading[1:]]
    if others:
        text += f". Next come{'s' * (len(others) == 1)} {joined(others)}"
    return f"{text}."


def scattered_features(subject: Subject, top: int) -> Ints:
    """The `top` most important features that have a column of their own to plot against."""
    return subject.ranked[own_columns(subject.explanation)[subject.ranked] >= 0][:top]


def features_section(
    subject: Subject, curves: Sequence[PartialDependence], top: int, note: str, suffix: str
) -> Section:
    """For one output: each top feature's curve beside its dots, and then the curves of pairs."""
    explanation, names = subject.drawn, subject.explanation.feature_names
    by_names = {tuple(own.feature_names): subject.for_same_output(own) for own in curves}
    scattered = scattered_features(subject, top)
    dotted = [(names[feature],) for feature in scattered]
    ranks: dict[tuple[Hashable, ...], int] = {
        (names[feature],): rank for rank, feature in enumerate(subject.ranked)
    }

    def by_rank(keys: Sequence[tuple[Hashable, ...]]) -> list[tuple[Hashable, ...]]:
        return sorted(dict.fromkeys(keys), key=lambda key: ranks.get(key, len(ranks)))

    curved = by_rank([key for key in by_names if len(key) == 1])[:top]
    curved += [key for key in by_names if len(key) == 2]
    if len(names) > 2 * CANDIDATES and dotted:  # so that no plot goes through all the values again
        kept = np.union1d(scattered, scattered_features(subject, CANDIDATES + 1))
        explanation = explanation.take(features=kept)
    places = {(name,): place for place, name in enumerate(explanation.feature_names)}

    def plots(key: tuple[Hashable, ...]) -> Iterator[Axes]:
        if key in curved:
            yield partial_dependence(by_names[key])
        if key in dotted:
            yield dependence(explanation, Position(places[key]))

    parts = []
    if dotted and curved:
        for key in by_rank([*dotted, *curved]):
            parts.append(page.subsection(subset_title(key), page.pictures(plots(key))))
    else:
        parts.append(page.pictures(plot for key in (*dotted, *curved) for plot in plots(key)))
    paragraphs = [
        "“Partial dependence” answers a what-if question: what would the average output be if "
        "every row had this value of the feature, and all else stayed the same? Where there are "
        "few rows, the model has had little to learn from." * bool(curved),
        "“Effect of” shows the rows as they are, with a dot for each. Where dots with the same "
        "value lie at different heights, other features change the effect. If one feature "
        "accounts for much of that, it gives the colour." * bool(dotted),
        note,
        subject.source_note("Partial dependence", (o for own in curves for o in own.origins)),
    ]
    if explanation.data is None:
        paragraphs.append(_NO_DATA)
    elif not np.array_equal(scattered, subject.ranked[:top]):
        paragraphs.append("Groups of columns have no one value to plot their effect against.")
    return Section(page.section(f"How the top features act{suffix}", paragraphs, *parts))


def rows_section(subject: Subject, rows: Ints | None, relativities: bool) -> Section:
    explanation = subject.drawn
    step = "multiplies it by a factor" if relativities else "raises it (orange) or lowers it (blue)"
    text = f"Each plot starts at the base value, at the top. Each feature in turn {step}."
    if rows is None:
        text += " These rows have the highest, the middle and the lowest output."
        ranked = descending(subject.totals.reshape(len(explanation), -1).max(axis=1))
        rows = ranked[np.unique([0, len(ranked) // 2, len(ranked) - 1])]
    cases: list[tuple[int, Hashable]]
    if (outputs := explanation.output_axis) is None:
        cases = [(row, None) for row in rows]
    elif (classes := likeliest_classes(explanation.take(rows))) is not None:
        text += " Each is shown for its likeliest class."
        cases = [(row, outputs[position]) for row, position in zip(rows, classes, strict=True)]
    else:
        cases = [(row, own.output_name) for row in rows for own in subject.by_output]
    plots = (
        waterfall(explanation, row, output_name=name, relativities=relativities)
        for row, name in cases
    )
    return Section(page.section("Single rows", [text], page.pictures(plots)))
