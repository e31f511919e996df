"""Check what the caller gives, and put the report's sections in order."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.data import as_table, is_sparse
from shapquad.explainer import Explainer
from shapquad.files import whole_file
from shapquad.indices import Index, Shapley
from shapquad.plots import style
from shapquad.plots.report import comparisons, computing, effects, facts, page
from shapquad.plots.report.subject import Subject
from shapquad.results import selection
from shapquad.results.change import Change
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions
from shapquad.results.partial_dependence import HStatistic, PartialDependence
from shapquad.results.segments import Segments
from shapquad.results.strengths import SubsetStrengths

_SHAPLEY = Shapley()
_MOST_WATERFALLS = 200  # With more, a page is too long to read.


def report(
    explainer: Explainer | Explanation,
    X: Any = None,
    path: str | os.PathLike[str] = "report.html",
    *,
    rows: Any = None,
    title: str = "Model explanation",
    about: Mapping[str, object] | None = None,
    output_name: Hashable | None = None,
    top: int = 6,
    weights: Any = None,
    confidence: float | None = 0.95,
    segments: Any = None,
    partial_dependence: Any = None,
    interactions: Any = None,
    change: Change | None = None,
    interaction_rows: int | None = None,
    index: Index = _SHAPLEY,
    y: Any = None,
    offset: Any = None,
    relativities: bool = False,
) -> Path:
    """Write one HTML file that works offline, and return its path.

    `report(explainer, X, path)` explains all of `X`, and computes partial dependence and pairs.
    `report(explanation, path)` shows a finished result, such as points, folds or a loaded file.

    Args:
        rows: The rows that get a waterfall: positions, a slice or a mask. By default those with
            the highest, the median and the lowest output.
        about: Lines to add or replace at the top, such as {"Model": "scorecard 3.1"}.
        output_name: The class or target. By default a binary classifier's positive class, or up
            to three outputs that the features move most.
        top: How many features get plots of their own.
        weights, confidence: As in `Explanation.importance`. Intervals need 30 rows.
        segments: A column or its name, a dictionary as from `split`, or a list of names and
            dictionaries. A column of many numbers is cut in quartiles.
        partial_dependence: A `PartialDependence`, or a list or dictionary of them, in place of any
            that an explainer would compute. An empty list leaves it out.
        interactions: Likewise, any of `Interactions`, `SubsetStrengths` and `HStatistic`.
        change: What `explainer.change` returned.
        interaction_rows: The size of the seeded sample on which pairs are measured; 0 for none.
            By default 1,000, or fewer where pairs are many and costly. On a scale that is not
            additive at most 100, and none beyond 22 features.
        index, y, offset: As in a call of the explainer.
        relativities: Whether the waterfalls show the values of a log scale as factors.
    """
    style.require_matplotlib()
    if isinstance(explainer, Explanation):
        if isinstance(X, str | os.PathLike):
            X, path = None, X
        if interaction_rows or index is not _SHAPLEY or any(a is not None for a in (X, y, offset)):
            raise ValueError(
                "A report of an explanation computes nothing, so it takes no X, index, y, offset "
                "or interaction_rows."
            )
    elif not isinstance(explainer, Explainer):
        raise TypeError(
            f"Expected sq.Explainer(model) or an Explanation, not {type(explainer).__name__}."
            + " Pass those as interactions=." * isinstance(explainer, Interactions)
            + " Read a stored result with sq.load(path)." * isinstance(explainer, str | os.PathLike)
        )
    elif X is None or isinstance(X, str | os.PathLike):
        raise TypeError("A report of an explainer needs the rows: report(explainer, X, path).")
    selection.require_count("top", top)
    if interaction_rows is not None and interaction_rows != 0:
        selection.require_count("interaction_rows", interaction_rows)
    curves = _results("partial_dependence", partial_dependence, PartialDependence)
    pairs = _results("interactions", interactions, Interactions, SubsetStrengths, HStatistic)
    changes = _results("change", change, Change)
    given: Any = explainer if isinstance(explainer, Explanation) else as_table(X)
    n_rows = len(given) if isinstance(given, Explanation) else given.n_rows
    rows = _chosen_rows(rows, n_rows, given.row_index)

    with whole_file(path) as draft, style.detached_figures():
        if isinstance(explainer, Explainer):
            explanation = explainer(given, index, y=y, offset=offset, sparse=is_sparse(X))
        else:
            explanation = explainer
        style.require_rows(explanation, Explanation)
        subject = Subject(explanation.chosen_outputs(output_name), weights, confidence)
        # These come first, so that unsuitable arguments are refused before the long work.
        has_rows = rows is None or len(rows)
        single_rows = [effects.rows_section(subject, rows, relativities)] if has_rows else []
        ways = _segmentations(segments, len(explanation))
        splits = [comparisons.segments_of(subject, own) for own in ways]
        compared = [comparisons.segments_section(subject, own) for own in splits]
        compared += [comparisons.change_section(subject, own) for own in changes]

        curves_note = pairs_note = ""
        if isinstance(explainer, Explainer) and partial_dependence is None:
            curves, curves_note = computing.curves_of(explainer, given, subject, top)
            curves_note += " It leaves out the rows' offsets." * bool(curves and offset is not None)
        if isinstance(explainer, Explainer) and interactions is None and interaction_rows != 0:
            per_row = {"y": y, "offset": offset}
            pairs, pairs_note = computing.pairs_of(
                explainer, given, subject, interaction_rows, per_row
            )
        sections = [effects.importance_section(subject)]
        for own in subject.by_output:
            suffix = "" if own is subject else f": {own.output_name}"
            sections.append(effects.features_section(own, curves, top, curves_note, suffix))
        if pairs or pairs_note:
            sections.append(comparisons.interactions_section(subject, pairs, pairs_note))
        sections += compared + single_rows

        uses = {
            "partial dependence": curves,
            "interactions": [own for own in pairs if not isinstance(own, SubsetStrengths)],
            "what changed": changes,
            "comparison": [
                own for split in splits if not isinstance(split, Segments) for own in split.values()
            ],
        }
        others = [(use, origin) for use in uses for own in uses[use] for origin in own.origins]
        findings = [finding for section in sections for finding in section.findings]
        parts = [
            *facts.overview(subject, about or {}),
            page.section("In brief", [], page.bullets(findings)),
            facts.how_to_read(subject),
            *(section.html for section in sections),
            facts.record(subject.explanation, others),
        ]
        draft.write_text(page.document(title, parts), encoding="utf-8")
    return Path(path)


def _results(name: str, given: Any, *kinds: type) -> list[Any]:
    """An argument that is one result, a list or dictionary of them, or None, as a list."""
    if isinstance(given, Mapping):
        given = list(given.values())
    results = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    for result in results:
        if not isinstance(result, kinds):
            raise TypeError(
                f"{name} takes an explainer's {' or '.join(kind.__name__ for kind in kinds)}, not "
                f"{type(result).__name__}."
            )
    return results


def _segmentations(given: Any, n_rows: int) -> list[Any]:
    """A list with a label for each row is one column. Any other holds several ways to split."""
    if not isinstance(given, list):
        return [] if given is None else [given]
    is_column = len(given) == n_rows and all(np.isscalar(own) or own is None for own in given)
    return [given] if is_column else given


def _chosen_rows(rows: Any, n_rows: int, row_index: Any) -> Ints | None:
    if not n_rows:
        raise ValueError("A report needs at least one row.")
    if rows is None:
        return None
    chosen = np.arange(n_rows)[selection.rows_by_position(rows, n_rows, row_index)]
    if len(chosen) > _MOST_WATERFALLS:
        raise ValueError(
            f"{len(chosen):,} rows are chosen, but a report draws at most {_MOST_WATERFALLS} "
            "waterfalls. Explanation.reasons() lists the top reasons of any number of rows."
        )
    return chosen
