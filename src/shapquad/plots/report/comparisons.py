"""The sections that compare: segments, two tables of rows, and features together or apart."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shapquad.plots import style
from shapquad.plots.importance import bar, interaction_heatmap
from shapquad.plots.report import page
from shapquad.plots.report.facts import output_in_words
from shapquad.plots.report.subject import FEWEST_ROWS, Section, Subject, joined
from shapquad.plots.whole_model import change as change_plot
from shapquad.results import display
from shapquad.results.change import Change
from shapquad.results.comparison import Comparison, comparison
from shapquad.results.explanation import Explanation, row_steps
from shapquad.results.feature_data import read_column
from shapquad.results.interactions import Interactions
from shapquad.results.partial_dependence import HStatistic
from shapquad.results.segments import Segments, column_for, name_of_column, segment_rows
from shapquad.results.strengths import SubsetStrengths, subset_title
from shapquad.results.value_arrays import descending

_MOST_SEGMENTS = 25  # A table leaves out the smaller ones.
_FEATURES_IN_TABLE, _FEATURES_IN_PLOT = 3, 8


def segments_of(subject: Subject, given: Any) -> Mapping[Hashable, Explanation]:
    """The caller's dictionary, or the segments of a column. Many numbers are cut in quartiles."""
    if isinstance(given, Mapping):
        return given
    explanation = subject.explanation
    column = column_for(explanation, given, "segments")
    cells = read_column(column, 0)
    has_many_numbers = cells.labels is None and len(np.unique(cells.numbers)) > len(style.PALETTE)
    rows = segment_rows(column, 4 if has_many_numbers else None)
    parts = {label: explanation.take(rows[label]) for label in _largest(rows)}
    return Segments(parts, rows, explanation.row_index, name_of_column(given))


def _largest(segments: Mapping[Hashable, Any]) -> list[Hashable]:
    labels, counts = list(segments), np.array([len(own) for own in segments.values()])
    return [labels[at] for at in np.sort(descending(counts)[:_MOST_SEGMENTS])]


def segments_section(subject: Subject, segments: Mapping[Hashable, Explanation]) -> Section:
    """A line and a colour of bars for each segment, or for each of several models."""
    compared = comparison(segments, subject.weights, None, subject.output_name)
    shown = {label: compared.shown[label] for label in _largest(compared.shown)}
    heading, n_given = "Side by side", len(segments)
    if isinstance(segments, Segments):
        heading = "Segments" if segments.name is None else f"Segments by {segments.name}"
        n_given = len(segments.rows)
    text = (
        "Each line gives the average output and the importance for its own rows. A feature that "
        "matters much more in one line than in the others deserves a closer look."
    )
    if len(shown) < n_given:
        text += f" Of {n_given:,}, these are the {len(shown)} largest that have any weight."
    means = {
        label: float(np.average(own.totals, weights=compared.shares[label]))
        for label, own in shown.items()
        if own.output_axis is None and own.index.is_efficient
    }
    lines = [_segment_line(subject, compared, label, means.get(label)) for label in shown]
    parts = [page.table(lines, ["Rows", "Average output"])]

    # A handful of rows would often be the highest or the lowest just by chance.
    large = [label for label, own in shown.items() if len(own) >= FEWEST_ROWS]
    if 0 < len(large) < len(shown):
        text += f" Those with fewer than {FEWEST_ROWS} rows say little, and are only in the table."
    if len(plotted := large or list(shown)) <= len(style.PALETTE):
        plot = bar(
            {label: subject.without_known_caveat(shown[label]) for label in plotted},
            top=_FEATURES_IN_PLOT,
            weights=None if subject.weights is None else compared.shares,
            confidence=subject.confidence if large else None,
        )
        style.set_title(plot, f"{heading}: importance")
        parts.append(page.pictures([plot]))
    findings = _extremes(subject, heading, {at: means[at] for at in plotted if at in means})
    return Section(page.section(heading, [text], *parts), tuple(findings))


def _segment_line(
    subject: Subject, compared: Comparison, label: Hashable, mean: float | None
) -> dict[str, object]:
    sizes = compared.sizes[list(compared.shown).index(label), 0]
    leading = [at for at in descending(sizes)[:_FEATURES_IN_TABLE] if sizes[at] > 0]
    return {
        "Name": str(label),
        "Rows": f"{len(compared.shown[label]):,}",
        **({} if mean is None else {"Average output": subject.number(mean)}),
        "Most important features": ", ".join(
            f"{compared.feature_names[at]} ({subject.number(sizes[at])})" for at in leading
        ),
    }


def _extremes(subject: Subject, heading: str, means: dict[Hashable, float]) -> Iterator[str]:
    if len(set(map(subject.number, means.values()))) > 1:
        low, *_, high = (
            f"“{label}” ({subject.number(means[label])})"
            for label in sorted(means, key=means.__getitem__)
        )
        yield f"{heading}: the average output is highest for {high} and lowest for {low}."


def change_section(subject: Subject, change: Change) -> Section:
    shown = [own.for_same_output(change) for own in subject.by_output]
    text = (
        f"Why the average differs between {display.count(change.n_rows[0], 'row')} before and "
        f"{change.n_rows[1]:,} after. Each bar is the part of the difference that is due to one "
        f"feature, and the parts add up to the whole."
    )
    if change.base_name is not None:
        text += f" “({change.base_name})” is the part that is due to those, and to no feature."
    paragraphs = [text, subject.source_note("This section", change.origins)]
    html = page.section("What changed", paragraphs, page.pictures(map(change_plot, shown)))
    return Section(html, tuple(map(_change_in_words, shown)))


def _change_in_words(change: Change) -> str:
    names, steps, _ = row_steps(change.as_row(), 1)
    size, start = abs(steps[0]), f"From before to after, the average {output_in_words(change)}"
    if not size:
        return f"{start} did not change."
    before, after = (style.number(own, size) for own in (change.before, change.after))
    return (
        f"{start} went from {before} to {after}. The largest part of that is due to {names[0]} "
        f"({style.number(steps[0], size, '+')})."
    )


def interactions_section(
    subject: Subject, results: Sequence[Interactions | SubsetStrengths | HStatistic], note: str
) -> Section:
    """Bars and a heat map for each result on subsets, and one table of Friedman's H."""
    paragraphs, parts, findings = [note], [], []
    for result in results:
        if isinstance(result, HStatistic):
            continue
        if isinstance(result, Interactions):
            result = result.chosen_outputs(subject.output_name_in(result)).strongest(top=None)
        if result.order < 2:
            raise ValueError("interactions must be of order 2 or higher.")
        if not result.strengths.any():
            kind = "two" if result.order == 2 else str(result.order)
            findings.append(f"No {kind} features interact in the rows that were examined.")
            paragraphs.append(findings[-1])
            continue
        strengths = subject.without_known_caveat(result)
        summed = " (summed over the outputs)" * (len(strengths.output_names or []) > 1)
        maps = [interaction_heatmap(strengths, top=8)] if strengths.order == 2 else []
        parts.append(page.pictures([bar(strengths, top=12), *maps]))
        findings.append(
            f"{joined(strengths.subset_names[0])} interact most: together they move the "
            f"{strengths.scale} by {display.rounded(strengths.strengths[0])} on average, beyond "
            f"what they do apart{summed}."
        )
    has_bars = bool(parts)
    if statistics := [result for result in results if isinstance(result, HStatistic)]:
        parts.append(_h_table(subject, statistics))
    origins = (origin for result in results for origin in getattr(result, "origins", ()))
    paragraphs = [
        "Features interact if the effect of one depends on the value of another. Together they "
        "then move the output by more, or less, than the sum of what they do apart."
        + (" The bars show the average size of that extra effect." if has_bars else ""),
        *paragraphs,
        subject.source_note("This section", origins),
    ]
    return Section(page.section("Features that act together", paragraphs, *parts), tuple(findings))


def _h_table(subject: Subject, statistics: Sequence[HStatistic]) -> page.Html:
    shown = [own.for_same_output(result) for result in statistics for own in subject.by_output]
    lines = [
        {
            "Features": subset_title((*own.feature_names, "all the others")[:2]),
            "H": f"{own.value:.2f}",
            "Strength": display.rounded(own.strength),
            "Measured on": "; ".join(
                [display.measure(own), own.inexact_reason or display.count(own.n_rows, "row")]
            ),
        }
        for own in shown
    ]
    text = (
        "H compares the interaction with all that the features do together. It is 0 if "
        "they do not interact, and about 1 if they do nothing else. Read it beside the strength, "
        "which is the interaction's typical size: H can be high for features that hardly matter."
    )
    return page.subsection(
        "Friedman's H", page.paragraph(text), page.table(lines, ["H", "Strength"])
    )
