"""One HTML file that explains a model on a data set."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.data import Table, as_table, is_sparse
from shapquad.errors import AdditivityError
from shapquad.explainer import Explainer
from shapquad.files import whole_file
from shapquad.indices import Index, Shapley
from shapquad.plots import page, style
from shapquad.plots.dependences import dependence
from shapquad.plots.importance import bar, interaction_heatmap
from shapquad.plots.single_row import waterfall
from shapquad.plots.swarms import beeswarm, drawn_rows
from shapquad.results import display, selection
from shapquad.results.explanation import Explanation, total_name
from shapquad.results.feature_data import own_columns
from shapquad.results.value_arrays import descending, mean_absolute

_SHAPLEY = Shapley()
_GAMES = {
    "path-dependent": "An absent feature follows both branches of its splits, in the shares of the "
    "training data.",
    "interventional": "An absent feature takes its value from each background row in turn.",
    "factor-dropping": "An absent feature's factor in the kernel is 1, so the base value is not "
    "the mean prediction.",
}
# Past these, a page is too long to read.
_MAX_OUTPUTS = 3
_MAX_WATERFALLS = 200
# Enough pairs to fill the heat map of the strongest ten features, unless there are very many.
_PAIRS = 1_000
# Pairs are measured on 1,000 rows up to 45 features. With more, on fewer rows, but at least 20.
_PAIR_ROWS, _FEWEST_PAIR_ROWS, _PAIR_VALUES = 1_000, 20, 1_000_000


def report(
    explainer: Explainer,
    X: Any,
    path: str | os.PathLike[str] = "report.html",
    *,
    rows: Any = None,
    title: str = "Model explanation",
    about: Mapping[str, object] | None = None,
    output_name: Hashable | None = None,
    top: int = 6,
    interaction_rows: int | None = None,
    index: Index = _SHAPLEY,
    y: Any = None,
    offset: Any = None,
) -> Path:
    """Explain all of `X` and write one HTML file that works offline. Returns its path.

    Args:
        rows: The rows that get a waterfall: positions, a slice or a mask. By default those with
            the highest, the median and the lowest output.
        about: Lines to add or replace at the top, such as {"Model": "scorecard 3.1"}.
        output_name: The class or target. By default a binary classifier's positive class, or up
            to three outputs that the features move most.
        top: How many features get a dependence plot.
        interaction_rows: The size of the seeded sample on which pairs are measured; 0 for none.
            By default 1,000, or fewer where pairs are many and costly.
        index, y, offset: As in a call of the explainer.
    """
    style.require_matplotlib()
    if not isinstance(explainer, Explainer):
        raise TypeError(f"Expected sq.Explainer(model), not {type(explainer).__name__}.")
    selection.require_count("top", top)
    if interaction_rows is not None and interaction_rows != 0:
        selection.require_count("interaction_rows", interaction_rows)
    table = as_table(X)
    if not table.n_rows:
        raise ValueError("A report needs at least one row.")
    if rows is not None:
        rows = np.arange(table.n_rows)[
            selection.rows_by_position(rows, table.n_rows, table.row_index)
        ]
        if len(rows) > _MAX_WATERFALLS:
            raise ValueError(
                f"{len(rows):,} rows are chosen, but a report draws at most {_MAX_WATERFALLS} "
                "waterfalls. Explanation.reasons() lists the top reasons of any number of rows."
            )
    with whole_file(path) as draft, style.detached_figures():
        explanation = explainer(table, index, y=y, offset=offset, sparse=is_sparse(X))
        if output_name is not None or not explanation.needs_output_name:
            explanation = explanation.single_output(output_name)
        parts = [
            *map(page.caveat, display.caveats(explanation)),
            page.facts(_facts(explainer, explanation, about or {}).items()),
            *_feature_sections(explanation, top),
        ]
        if interaction_rows is None:
            interaction_rows = _affordable_rows(explanation)
        if interaction_rows:
            sample = np.sort(drawn_rows(interaction_rows, table.n_rows))
            per_row = {
                name: np.asarray(given)[sample] if np.ndim(given) else given
                for name, given in (("y", y), ("offset", offset))
            }
            parts.append(_interaction_section(explainer, table.rows(sample), explanation, per_row))
        if rows is None or len(rows):
            parts.append(_row_section(explanation, rows))
        draft.write_text(page.document(title, parts), encoding="utf-8")
    return Path(path)


def _affordable_rows(explanation: Explanation) -> int:
    """How many rows to measure pairs on, so that wide data does not take far longer than X did."""
    if explanation.game == "path-dependent":  # only the pairs on a tree's paths cost anything
        return _PAIR_ROWS
    n_pairs = math.comb(int(np.count_nonzero(explanation.mean_absolute_values)), 2)
    return int(np.clip(_PAIR_VALUES // max(n_pairs, 1), _FEWEST_PAIR_ROWS, _PAIR_ROWS))


def _facts(
    explainer: Explainer, explanation: Explanation, about: Mapping[str, object]
) -> dict[str, object]:
    from importlib.metadata import version

    facts: dict[str, object] = {
        "Model": explainer.model_name,
        **about,
        "Data": f"{display.count(len(explanation), 'row')}, "
        f"{display.count(len(explanation.feature_names), 'feature')}",
        "Explained": display.measure(explanation),
        "Method": f"{display.index_name(explanation.index)} values of the {explanation.game} game. "
        + _GAMES.get(explanation.game, ""),
    }
    if explainer.background_size is not None:
        facts["Background"] = display.count(explainer.background_size, "row")
    if explanation.output_axis is None:
        like = explanation.mean_absolute_values.max(initial=0.0)
        for term, numbers in (
            ("Base value", explanation.base_values),
            (total_name(explanation), explanation.totals),
        ):
            low, mean, high = (
                display.rounded(number, like=like)
                for number in (numbers.min(), numbers.mean(), numbers.max())
            )
            facts[term] = mean if low == high else f"{low} to {high}, mean {mean}"
    if explanation.exact:
        bound = explanation.error_bound
        facts["Accuracy"] = f"Exact to within {bound:.1g}" if bound else "Exact, up to rounding"
    return facts | {"Made with": f"shapquad {version('shapquad')}", **about}


def _feature_sections(explanation: Explanation, top: int) -> Iterator[str]:
    swarm_text = (
        "In the beeswarm each dot is a row: to the right of zero the feature raises that row's "
        "output, and to the left it lowers it."
    )
    bar_text = "The bars show how far each feature moves the output on average, either way."
    if (outputs := explanation.output_axis) is None:
        pictures = [bar(explanation, top=18), beeswarm(explanation)]
        yield page.section("Importance", f"{bar_text} {swarm_text}", pictures)
        yield _dependence_section(explanation, top, "Dependence")
        return
    if len(outputs) > _MAX_OUTPUTS:
        bar_text += f" Below are the {_MAX_OUTPUTS} of {len(outputs)} outputs that move most."
    yield page.section("Importance", bar_text, [bar(explanation)])
    for position in _leading_outputs(explanation):
        shown = explanation.take(outputs=position)
        yield page.section(f"Effects: {outputs[position]}", swarm_text, [beeswarm(shown)])
        yield _dependence_section(shown, top, f"Dependence: {outputs[position]}")


def _leading_outputs(explanation: Explanation) -> Ints:
    return np.sort(descending(mean_absolute(explanation.values).sum(axis=0))[:_MAX_OUTPUTS])


def _dependence_section(explanation: Explanation, top: int, heading: str) -> str:
    ranked = descending(explanation.mean_absolute_values)
    features = ranked[own_columns(explanation)[ranked] >= 0][:top]
    text = (
        "How the effect of each top feature changes with its own value. A vertical spread at one "
        "value means that other features modify the effect."
    )
    if not np.array_equal(features, ranked[:top]):
        text += " Groups of columns have no one value, and are left out."
    singles = (explanation.take(features=feature) for feature in features)
    pictures = (dependence(single, single.feature_names[0]) for single in singles)
    return page.section(heading, text, pictures)


def _interaction_section(
    explainer: Explainer, sample: Table, explanation: Explanation, per_row: dict[str, Any]
) -> str:
    heading = "Strongest interactions"
    try:
        pairs = explainer.strongest_interactions(
            sample, 2, explanation.index, top=_PAIRS, **per_row
        )
    except AdditivityError:
        raise
    except ValueError as refusal:
        return page.section(heading, f"Not computed. {refusal}")
    if not pairs.strengths.any():
        return page.section(heading, "No two features interact in these rows.")
    if len(pairs.output_names or []) == 1:
        # A binary classifier's pairs are as strong for one class as for the other.
        pairs = replace(pairs, output_names=explanation.output_names)
    text = "How far each pair of features moves the output beyond what the two do apart"
    if sample.n_rows < len(explanation):
        text += f", in a sample of {sample.n_rows:,} of the {len(explanation):,} rows"
    pictures = [bar(pairs, top=12), interaction_heatmap(pairs, top=8)]
    return page.section(heading, f"{text}.", pictures)


def _row_section(explanation: Explanation, rows: Ints | None) -> str:
    text = "Each row's way from the base value, feature by feature."
    totals = explanation.totals.reshape(len(explanation), -1)
    if rows is None:
        text += " These rows have the highest, the median and the lowest output."
        ranked = descending(totals.max(axis=1))
        rows = ranked[np.unique([0, len(ranked) // 2, len(ranked) - 1])]
    cases: list[tuple[int, Hashable]]
    if (outputs := explanation.output_axis) is None:
        cases = [(row, None) for row in rows]
    elif explanation.is_classifier:
        text += " Each is shown for its highest class."
        cases = [(row, outputs[totals[row].argmax()]) for row in rows]
    else:
        shown = selection.pick(outputs, _leading_outputs(explanation))
        cases = [(row, name) for row in rows for name in shown]
    pictures = (waterfall(explanation, row, output_name=name) for row, name in cases)
    return page.section("Single rows", text, pictures)
