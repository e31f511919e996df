"""One self-contained HTML file that explains a model on a data set."""

from __future__ import annotations

import base64
import io
import math
import os
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.data import Table, as_table, is_sparse
from shapquad.errors import AdditivityError, listing
from shapquad.explainer import Explainer
from shapquad.files import whole_file
from shapquad.indices import Index, Shapley
from shapquad.plots import style
from shapquad.plots.importance import bar, interaction_heatmap
from shapquad.plots.scatters import beeswarm, dependence, drawn_rows
from shapquad.plots.single_row import waterfall
from shapquad.results import display, selection
from shapquad.results.explanation import Explanation, likeliest_classes, total_name
from shapquad.results.feature_data import own_columns
from shapquad.results.value_arrays import descending, mean_absolute

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
_MIXED_COLUMNS = 8  # that the facts list
_PAIRS = 1_000
# Pairs are measured on 1,000 rows up to 45 features. With more, on fewer rows, but at least 20.
_PAIR_ROWS, _FEWEST_PAIR_ROWS, _PAIR_VALUES = 1_000, 20, 1_000_000
# On a scale that is not additive: 100 rows up to 10 features, 20 rows at 22, and none beyond.
_BENT_PAIR_ROWS, _BENT_PAIR_VALUES = 100, 4_800
# Should any markup ever slip through, the browser still runs no script and fetches nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 1160px; margin: 2.5rem auto; padding: 0 1.5rem; overflow-wrap: anywhere }
h1 { font-size: 1.9rem; line-height: 1.2 }
h2 { font-size: 1.3rem; margin: 2.5rem 0 .4rem; padding-top: 1rem; border-top: 1px solid #ddd;
  break-after: avoid }
p { max-width: 50rem; margin: .4rem 0; color: #444 }
.caveat { padding: .6rem 1rem; margin: 1rem 0; border-left: 4px solid #D55E00; background: #fdf2e9 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3rem 1.5rem; max-width: 56rem }
dt { color: #595959 }
dd { margin: 0 }
.pictures { display: grid; gap: 1.5rem 2rem; margin-top: 1.2rem; align-items: start;
  grid-template-columns: repeat(auto-fit, minmax(min(100%, 460px), 1fr)) }
img { width: 100%; max-width: 720px; break-inside: avoid }
"""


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
    interaction_rows: int | None = None,
    index: Index = _SHAPLEY,
    y: Any = None,
    offset: Any = None,
    relativities: bool = False,
) -> Path:
    """Explain all of `X` and write one HTML file that works offline. Returns its path.

    `report(explanation, path)` shows a finished explanation, such as a sum, without interactions.

    Args:
        rows: The rows that get a waterfall: positions, a slice or a mask. By default those with
            the highest, the median and the lowest output.
        about: Lines to add or replace at the top, such as {"Model": "scorecard 3.1"}.
        output_name: The class or target. By default a binary classifier's positive class, or up
            to three outputs that the features move most.
        top: How many features get a dependence plot.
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
        )
    elif X is None:
        raise TypeError("A report of an explainer needs the rows to explain: pass X.")
    selection.require_count("top", top)
    if interaction_rows is not None and interaction_rows != 0:
        selection.require_count("interaction_rows", interaction_rows)
    given = explainer if isinstance(explainer, Explanation) else as_table(X)
    n_rows = len(given) if isinstance(given, Explanation) else given.n_rows
    if not n_rows:
        raise ValueError("A report needs at least one row.")
    if rows is not None:
        rows = np.arange(n_rows)[selection.rows_by_position(rows, n_rows, given.row_index)]
        if len(rows) > _MAX_WATERFALLS:
            raise ValueError(
                f"{len(rows):,} rows are chosen, but a report draws at most {_MAX_WATERFALLS} "
                "waterfalls. Explanation.reasons() lists the top reasons of any number of rows."
            )
    with whole_file(path) as draft, style.detached_figures():
        if isinstance(explainer, Explanation):
            explanation = explainer
        else:
            explanation = explainer(given, index, y=y, offset=offset, sparse=is_sparse(X))
        explanation = explanation.chosen_outputs(output_name)
        # Drawn first, because a scale without relativities is refused here.
        cases = [_row_section(explanation, rows, relativities)] if rows is None or len(rows) else []
        parts = [
            *map(_html_caveat, display.caveats(explanation)),
            _html_facts(_facts(explainer, explanation, about or {}).items()),
            *_feature_sections(explanation, top),
        ]
        if isinstance(explainer, Explainer) and isinstance(given, Table) and interaction_rows != 0:
            size = interaction_rows or _affordable_rows(explainer, explanation)
            per_row = {"y": y, "offset": offset}
            parts.append(_interaction_section(explainer, given, size, explanation, per_row))
        parts += cases
        draft.write_text(_html_document(title, parts), encoding="utf-8")
    return Path(path)


def _affordable_rows(explainer: Explainer, explanation: Explanation) -> int:
    """How many rows to measure pairs on, so that wide data does not take far longer than X did."""
    if not explainer.is_additive or explanation.calls_model:
        # Any two features can interact, and each row is costly.
        n_rows = _BENT_PAIR_VALUES // max(1, math.comb(len(explanation.feature_names), 2))
        return min(n_rows, _BENT_PAIR_ROWS) if n_rows >= _FEWEST_PAIR_ROWS else 0
    if explanation.game == "path-dependent":  # only the pairs on a tree's paths cost anything
        return _PAIR_ROWS
    n_pairs = math.comb(int(np.count_nonzero(explanation.mean_absolute_values)), 2)
    return int(np.clip(_PAIR_VALUES // max(n_pairs, 1), _FEWEST_PAIR_ROWS, _PAIR_ROWS))


def _facts(
    explainer: Explainer | Explanation, explanation: Explanation, about: Mapping[str, object]
) -> dict[str, object]:
    from importlib.metadata import version

    facts: dict[str, object] = {
        **({"Model": explainer.model_name} if isinstance(explainer, Explainer) else {}),
        **about,
        "Data": f"{display.count(len(explanation), 'row')}, "
        f"{display.count(len(explanation.feature_names), 'feature')}",
        "Explained": display.measure(explanation),
        "Method": f"{display.index_name(explanation.index)} values of the {explanation.game} game. "
        + _GAMES.get(explanation.game, ""),
        "Computed": display.way(explanation),
    }
    derived = explanation.dependencies or {}
    if mixed := [f"{name} from {listing(own)}" for name, own in derived.items() if len(own) > 1]:
        more = f"; and {len(mixed) - _MIXED_COLUMNS:,} more" * (len(mixed) > _MIXED_COLUMNS)
        facts["Made from several features"] = "; ".join(mixed[:_MIXED_COLUMNS]) + more
    if isinstance(explainer, Explainer) and explainer.background_size is not None:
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
    elif explanation.standard_errors is not None:
        largest = display.rounded(explanation.standard_errors.max())
        facts["Accuracy"] = f"Sampled, with standard errors of up to {largest}"
    return facts | {"Made with": f"shapquad {version('shapquad')}", **about}


def _feature_sections(explanation: Explanation, top: int) -> Iterator[str]:
    swarm_text = (
        "In the beeswarm each dot is a row: to the right of zero the feature raises that row's "
        "output, and to the left it lowers it."
    )
    bar_text = "The bars show how far each feature moves the output on average, either way."
    if (outputs := explanation.output_axis) is None:
        pictures = [bar(explanation, top=18), beeswarm(explanation)]
        yield _html_section("Importance", f"{bar_text} {swarm_text}", pictures)
        yield _dependence_section(explanation, top, "Dependence")
        return
    if len(outputs) > _MAX_OUTPUTS:
        bar_text += f" Below are the {_MAX_OUTPUTS} of {len(outputs)} outputs that move most."
    yield _html_section("Importance", bar_text, [bar(explanation)])
    for position in _leading_outputs(explanation):
        shown = explanation.take(outputs=position)
        yield _html_section(f"Effects: {outputs[position]}", swarm_text, [beeswarm(shown)])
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
    return _html_section(heading, text, pictures)


def _interaction_section(
    explainer: Explainer,
    table: Table,
    n_rows: int,
    explanation: Explanation,
    per_row: dict[str, Any],
) -> str:
    """The strongest pairs in a sample of `n_rows` rows. `per_row` holds y and the offset."""
    heading = "Strongest interactions"
    if not n_rows:
        return _html_section(
            heading,
            "Not computed. This scale is not additive, so the pairs of this many features would "
            "take long. In Python, interaction_rows= asks for them.",
        )
    rows = np.sort(drawn_rows(n_rows, table.n_rows))
    sample = table.rows(rows)
    per_row = {
        name: np.asarray(own)[rows] if np.ndim(own) else own for name, own in per_row.items()
    }
    try:
        pairs = explainer.strongest_interactions(
            sample, 2, explanation.index, top=_PAIRS, **per_row
        )
    except AdditivityError:
        raise
    except ValueError as refusal:
        return _html_section(heading, f"Not computed. {refusal}")
    if not pairs.strengths.any():
        return _html_section(heading, "No two features interact in these rows.")
    if len(pairs.output_names or []) == 1:
        # A binary classifier's pairs are as strong for one class as for the other.
        pairs = replace(pairs, output_names=explanation.output_names)
    text = "How far each pair of features moves the output beyond what the two do apart"
    if sample.n_rows < len(explanation):
        text += f", in a sample of {sample.n_rows:,} of the {len(explanation):,} rows"
    pictures = [bar(pairs, top=12), interaction_heatmap(pairs, top=8)]
    return _html_section(heading, f"{text}.", pictures)


def _row_section(explanation: Explanation, rows: Ints | None, relativities: bool) -> str:
    text = "Each row's way from the base value, feature by feature."
    totals = explanation.totals.reshape(len(explanation), -1)
    if rows is None:
        text += " These rows have the highest, the median and the lowest output."
        ranked = descending(totals.max(axis=1))
        rows = ranked[np.unique([0, len(ranked) // 2, len(ranked) - 1])]
    cases: list[tuple[int, Hashable]]
    if (outputs := explanation.output_axis) is None:
        cases = [(row, None) for row in rows]
    elif (classes := likeliest_classes(explanation)) is not None:
        text += " Each is shown for its likeliest class."
        cases = [(row, outputs[classes[row]]) for row in rows]
    else:
        shown = selection.pick(outputs, _leading_outputs(explanation))
        cases = [(row, name) for row in rows for name in shown]
    pictures = (
        waterfall(explanation, row, output_name=name, relativities=relativities)
        for row, name in cases
    )
    return _html_section("Single rows", text, pictures)


def _html_document(title: str, parts: Iterable[str]) -> str:
    """A whole page around parts that are HTML already."""
    body = "\n".join(parts)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(display.printable(title))}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{display.html_text(title)}</h1>
{body}
</body>
</html>
"""


def _html_section(heading: str, text: str, pictures: Iterable[Axes] = ()) -> str:
    """A heading, a paragraph and a grid of plots. Like all parts of the page, it escapes text."""
    images = "\n".join(map(_html_image, pictures))
    return (
        f"<section><h2>{display.html_text(heading)}</h2><p>{display.html_text(text)}</p>\n"
        f'<div class="pictures">{images}</div></section>'
    )


def _html_facts(items: Iterable[tuple[str, object]]) -> str:
    """A list of terms and what they are."""
    pairs = (
        f"<dt>{display.html_text(term)}</dt><dd>{display.html_text(fact)}</dd>"
        for term, fact in items
    )
    return f"<dl>{''.join(pairs)}</dl>"


def _html_caveat(text: str) -> str:
    """A paragraph that cannot be overlooked."""
    return f'<p class="caveat">{display.html_text(text)}</p>'


def _html_image(ax: Axes) -> str:
    from matplotlib import rc_context

    # Text stays text, so the browser's fonts supply the letters that Matplotlib's font lacks.
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "shapquad", "svg.image_inline": True}
    picture = io.BytesIO()
    with rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        ax.figure.figure.savefig(picture, format="svg", dpi=150, metadata={"Date": None})
    source = base64.b64encode(picture.getvalue()).decode()
    description = escape(ax.get_title("left").replace("\n", " "))
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{source}">'
