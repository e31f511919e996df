"""What a report asks of an explainer beyond the values, at a cost that suits any size of data."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from shapquad.data import Table
from shapquad.errors import AdditivityError
from shapquad.explainer import Explainer, run_of
from shapquad.plots.report.effects import scattered_features
from shapquad.plots.report.subject import Subject
from shapquad.plots.scatters import drawn_rows
from shapquad.results.partial_dependence import PartialDependence
from shapquad.results.selection import Position
from shapquad.results.strengths import SubsetStrengths

# Enough pairs to fill the heat map of the strongest ten features, unless there are very many.
_PAIRS = 1_000
# Pairs are measured on 1,000 rows up to 45 features. With more, on fewer rows, but at least 20.
_PAIR_ROWS, _FEWEST_PAIR_ROWS, _PAIR_VALUES = 1_000, 20, 1_000_000
# On a scale that is not additive: 100 rows up to 10 features, 20 rows at 22, and none beyond.
_BENT_PAIR_ROWS, _BENT_PAIR_VALUES = 100, 4_800
# How many of the explained rows serve as a background. A kernel model gets fewer than trees do,
# since each point of its curves costs a prediction of every row.
_TREE_CURVE_ROWS, _KERNEL_CURVE_ROWS = 2_000, 200
# On a scale that is not additive, each point of a curve costs a prediction of every background row.
_BENT_CURVE_POINTS = 50


def curves_of(
    explainer: Explainer, table: Table, subject: Subject, top: int
) -> tuple[list[PartialDependence], str]:
    """The top features' partial dependence, and what the reader must be told about it."""
    if explainer.output == "log_loss":  # a loss has no partial dependence
        return [], ""
    try:
        if explainer.background_size is None:
            return _curves_over_own_rows(explainer, table, subject, top)
        leading = {feature for own in subject.by_output for feature in own.ranked[:top].tolist()}
        # Results list the features in the order of the data, which may also spell them its own way.
        in_model = np.argsort(run_of(explainer, table.rows(slice(1))).layout.place)
        grid = None if explainer.is_additive else _BENT_CURVE_POINTS
        found = explainer.partial_dependences([Position(in_model[at]) for at in leading], grid)
        return _named(found, [subject.explanation.feature_names[at] for at in leading]), ""
    except AdditivityError:
        raise
    except ValueError as refusal:
        return [], f"Partial dependence was not computed. {refusal}"


def _curves_over_own_rows(
    explainer: Explainer, table: Table, subject: Subject, top: int
) -> tuple[list[PartialDependence], str]:
    explanation, shares = subject.explanation, subject.shares
    leading = {at for own in subject.by_output for at in scattered_features(own, top).tolist()}
    if not leading:
        return [], ""
    weighted = np.arange(len(explanation)) if shares is None else np.flatnonzero(shares)
    size = _TREE_CURVE_ROWS if explanation.game == "path-dependent" else _KERNEL_CURVE_ROWS
    rows = weighted[np.sort(drawn_rows(size, len(weighted)))]
    run = run_of(explainer, table.rows(rows))
    stand_in = Explainer(
        run.model.reading,
        run.table,
        output=explainer.output,
        background_weights=None if shares is None else shares[rows],
        check_additivity=False,  # the caller's explainer has already checked this reading
        n_jobs=explainer.n_jobs,
        progress=False,
    )
    stand_in.model_name = explainer.model_name
    # It has no groups, so its features are the model's inputs.
    of_input = run.layout.place[run.model.features.of_input]
    inputs = [Position(np.flatnonzero(of_input == at)[0]) for at in leading]
    names = [explanation.feature_names[at] for at in leading]
    which = "all" if len(rows) == len(weighted) else f"a sample of {len(rows):,}"
    note = f"Partial dependence averages over {which} of the explained rows, as its background."
    return _named(stand_in.partial_dependences(inputs), names), note


def _named(curves: dict[Any, PartialDependence], names: list[Any]) -> list[PartialDependence]:
    return [
        replace(curve, axes=(replace(curve.axes[0], name=name),))
        for curve, name in zip(curves.values(), names, strict=True)
    ]


def pairs_of(
    explainer: Explainer,
    table: Table,
    subject: Subject,
    n_rows: int | None,
    per_row: dict[str, Any],
) -> tuple[list[SubsetStrengths], str]:
    """The strongest pairs in a sample of the rows, and a note. `per_row` holds y and the offset."""
    if not (n_rows := n_rows or _affordable_rows(explainer, subject)):
        return [], (
            "Not computed. This scale is not additive, so the pairs of this many features would "
            "take long. In Python, interaction_rows= asks for them."
        )
    rows = np.sort(drawn_rows(n_rows, table.n_rows))
    per_row = {
        name: np.asarray(own)[rows] if np.ndim(own) else own for name, own in per_row.items()
    }
    try:
        pairs = explainer.strongest_interactions(
            table.rows(rows), 2, subject.explanation.index, top=_PAIRS, **per_row
        )
    except AdditivityError:
        raise
    except ValueError as refusal:
        return [], f"Not computed. {refusal}"
    if len(pairs.output_names or []) == 1:
        # A binary classifier's pairs are as strong for one class as for the other.
        pairs = replace(pairs, output_names=subject.explanation.output_names)
    note = f"Pairs were measured in a sample of {len(rows):,} of the {table.n_rows:,} rows"
    note += ", without weights." if subject.weights is not None else "."
    return [pairs], note if len(rows) < table.n_rows or subject.weights is not None else ""


def _affordable_rows(explainer: Explainer, subject: Subject) -> int:
    """How many rows to measure pairs on, so that wide data does not take far longer than X did."""
    explanation = subject.explanation
    if not explainer.is_additive or explanation.calls_model:
        # Any two features can interact, and each row is costly.
        n_rows = _BENT_PAIR_VALUES // max(1, math.comb(len(explanation.feature_names), 2))
        return min(n_rows, _BENT_PAIR_ROWS) if n_rows >= _FEWEST_PAIR_ROWS else 0
    if explanation.game == "path-dependent":  # only the pairs on a tree's paths cost anything
        return _PAIR_ROWS
    n_pairs = math.comb(int(np.count_nonzero(subject.importance[0])), 2)
    return int(np.clip(_PAIR_VALUES // max(n_pairs, 1), _FEWEST_PAIR_ROWS, _PAIR_ROWS))
