"""What was explained and how accurately, in plain words, and the record that an audit needs."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping

import numpy as np

from shapquad.data import is_sparse
from shapquad.errors import listing
from shapquad.plots.report import page
from shapquad.plots.report.page import Html
from shapquad.plots.report.subject import Subject, joined
from shapquad.results import display
from shapquad.results.explanation import Explanation
from shapquad.results.origins import Origin
from shapquad.results.segments import name_of_column

_SCALES = {
    "probability": "It runs from 0 to 1, so an effect of 0.01 is one percentage point.",
    "log-odds": "On this scale 0 is an even chance, and adding 0.69 doubles the odds.",
    "half log-odds": "On this scale 0 is an even chance, and adding 0.35 doubles the odds.",
    "log of the mean": "On this scale, adding 0.69 doubles the prediction.",
    "log loss": "It measures how wrong a prediction is, so lower is better.",
    "squared error": "It measures how wrong a prediction is, so lower is better.",
}
_GAMES = {
    "path-dependent": "An absent feature follows both branches of its splits, in the shares of the "
    "training data.",
    "interventional": "An absent feature takes its value from each background row in turn.",
    "factor-dropping": "An absent feature's factor in the kernel is 1, so the base value is not "
    "the mean prediction.",
}
# The most derived columns, and the most models, that the record lists. More would fill pages.
_MIXED_COLUMNS, _MODELS = 8, 25


def output_in_words(result: display.Described) -> str:
    """Such as 'probability of the class "bad"'."""
    if len(names := result.output_names or []) > 1:
        kind = "classes" if result.is_classifier else "targets"
        return f"{result.scale} of each of {len(names):,} {kind}"
    if not names:
        return result.scale
    return f"{result.scale} {'of the class' if result.is_classifier else 'for'} “{names[0]}”"


def overview(subject: Subject, about: Mapping[str, object]) -> list[Html]:
    """The lines under the title. An accuracy that is less than exact stands out."""
    explanation = subject.explanation
    sizes = (len(explanation), "row"), (len(explanation.feature_names), "feature")
    data = ", ".join(display.count(*size) for size in sizes) + " (the model's inputs)"
    if explanation.other_values is not None:
        data += ". Other features were left out of this report, but count in the outputs"
    facts: dict[str, object] = {
        "Model": _model(explanation),
        "Its output": f"The {output_in_words(explanation)}. {_SCALES.get(explanation.scale, '')}",
        "Data": data,
    }
    if explanation.output == "log_loss":
        facts["Its error"] = facts.pop("Its output")
    if subject.weights is not None:
        by = "" if (name := name_of_column(subject.weights)) is None else f" by {name}"
        facts["Weights"] = f"Importance and average outputs are weighted{by}"
    if explanation.exact:
        return [page.terms(facts | {"Accuracy": _exact_accuracy(explanation), **about})]
    return [page.terms(facts | dict(about)), page.caveat(_inexact_accuracy(subject))]


def _model(explanation: Explanation) -> str:
    name = explanation.model_name or "Not recorded"
    if (count := len({origin.model_fingerprint for origin in explanation.origins})) == 1:
        return name
    return f"{name}. There are {count:,} fitted models, each of which explains its own rows"


def _exact_accuracy(explanation: Explanation) -> str:
    digits = 7 if explanation.precision == "float32" else 16
    bound = explanation.error_bound
    return (
        f"Exact{f' to within {bound:.1g}' if bound else ''}, up to rounding in {digits}-digit "
        f"arithmetic. That is about the effects below, and not about how well the model predicts."
    )


def _inexact_accuracy(subject: Subject) -> str:
    explanation, sentences = subject.explanation, []
    reasons = (explanation.inexact_reason or "").split("; ")
    if (errors := explanation.standard_errors) is not None:
        largest = (errors.tocoo().data if is_sparse(errors) else errors).max(initial=0.0)
        sentences.append(
            f"The effects are estimates. Sampled, with standard errors of up to "
            f"{display.rounded(largest)}: an effect is rarely off by more than twice that. For "
            f"comparison, the most important feature moves the output by "
            f"{subject.number(subject.importance[0].max())} on average."
        )
        reasons = [reason for reason in reasons if "sampl" not in reason]  # which was just said
    if reasons:
        sentences.append(f"Not exact: {'; '.join(reasons).rstrip('.')}.")
    return f"Accuracy: {' '.join(sentences)}"


def how_to_read(subject: Subject) -> Html:
    """The few words that the rest of the page uses."""
    explanation = subject.explanation
    bases, start = explanation.base_values, "a starting point, the base value"
    if explanation.output_axis is None:
        low, high = subject.number(bases.min()), subject.number(bases.max())
        start += f" ({low})" if low == high else f" ({low} to {high})"
    sizes = {origin.background_size for origin in explanation.origins}
    meaning = ""
    if explanation.game == "path-dependent":
        meaning = (
            "The base value is about the average output on the data that the model learned from."
        )
    elif explanation.game == "interventional":
        size = sizes.pop() if len(sizes) == 1 else None
        rows = display.count(size, "row") if size else "rows"
        meaning = (
            f"The base value is the average over the background: {rows} chosen for comparison."
        )
    adding = "A row's effects and its base value add up to its output."
    if not explanation.index.is_efficient:
        adding = "These effects need not add up to the output."
    return page.section(
        "How to read this report",
        [
            f"For each row, the model's output is compared with {start}. The difference is shared "
            f"among the features. A feature's share is its effect, which the plots call its "
            f"{display.index_name(explanation.index)} value. A positive effect raises the output, "
            f"and a negative one lowers it. {adding} {meaning}",
            "Effects show what the model does with a feature. They do not show that the feature "
            "causes the outcome, or that the model is right.",
        ],
    )


def record(explanation: Explanation, others: Iterable[tuple[str, Origin]]) -> Html:
    """The last section. `others` are the origins of the other results, each with its use."""
    facts: dict[str, object] = {
        "Explained": f"{display.measure(explanation)} (output={explanation.output!r})",
        "Method": f"{display.index_name(explanation.index)} values of the {explanation.game} game. "
        + _GAMES.get(explanation.game, ""),
        "Computed": f"{display.way(explanation)}, in {explanation.precision}",
    }
    derived = explanation.dependencies or {}
    if mixed := [f"{name} from {listing(own)}" for name, own in derived.items() if len(own) > 1]:
        more = f"; and {len(mixed) - _MIXED_COLUMNS:,} more" * (len(mixed) > _MIXED_COLUMNS)
        facts["Made from several features"] = "; ".join(mixed[:_MIXED_COLUMNS]) + more
    facts["Report made with"] = f"shapquad {sys.modules['shapquad'].__version__}"

    counts = np.bincount(explanation.origin_of_rows, minlength=len(explanation.origins))
    uses = {
        origin: [f"effects in {display.count(count, 'row')}"]
        for origin, count in zip(explanation.origins[:_MODELS], counts.tolist(), strict=False)
    }
    for use, origin in others:
        uses.setdefault(origin, []).append(use)
    lines = [_origin_line(origin, dict.fromkeys(own)) for origin, own in uses.items()]
    n_hidden = len(explanation.origins) - _MODELS
    return page.section(
        "Record",
        [
            "How these numbers were made. The code under each model and background is its "
            "fingerprint. It changes when they do, so it tells whether two results share them.",
        ],
        page.terms(facts),
        page.table(lines),
        *[page.paragraph(f"{n_hidden:,} more models are not listed.")] * (n_hidden > 0),
    )


def _origin_line(origin: Origin, uses: Iterable[str]) -> dict[str, object]:
    size, fingerprint = origin.background_size, origin.background_fingerprint
    rows = display.count(size, "row") if size else "Rows" if fingerprint else "None"
    return {
        "Used for": joined(uses).capitalize(),
        "Model": page.Fingerprinted(origin.model_name or "Not recorded", origin.model_fingerprint),
        "Background": page.Fingerprinted(rows, fingerprint),
    }
