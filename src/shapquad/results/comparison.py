"""The importance of features in several segments or models, side by side."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Floats
from shapquad.results import display
from shapquad.results.explanation import Explanation
from shapquad.results.export import make_frame, name_column, scale_column
from shapquad.results.importance import checked_weights
from shapquad.results.segments import Segments, column_for, own_column
from shapquad.results.selection import pick
from shapquad.results.value_arrays import descending


class Comparison(NamedTuple):
    """Importance in several explanations, with the features in descending order of its mean.

    Attributes:
        shown: The explanations, for the outputs that are compared.
        sizes: `(explanations, 1 or 3, features)`: the importance, then any lower and upper bound.
        shares: Each explanation's weights, scaled to sum to 1, or None.
    """

    shown: dict[Hashable, Explanation]
    feature_names: list[Hashable]
    sizes: Floats
    shares: dict[Hashable, Floats | None]


def compare(
    explanations: Mapping[Any, Explanation],
    *,
    weights: Any = None,
    confidence: float | None = None,
    output_name: Hashable | None = None,
) -> Any:
    """A frame of the features, with a column of importance for each segment or model.

    A feature that a model does not read has 0 there. A segment without weight is left out.

    Args:
        explanations: Maps a name to an explanation, as `Explanation.split` does.
        weights: The rows' weights: a column's name, one column for all explanations (for segments,
            that of the whole result), or a mapping with a column for each.
        confidence: A level such as 0.95, which adds columns such as "old_lower" and "old_upper".
        output_name: The class or target, as in `Explanation.single_output`. Several are summed.
    """
    shown, names, sizes, _ = comparison(explanations, weights, confidence, output_name)
    table = [("feature", name_column(names))]
    for label, own in zip(shown, sizes, strict=True):
        table += zip((str(label), f"{label}_lower", f"{label}_upper"), own, strict=False)
    first = next(iter(shown.values()))
    return make_frame(table + scale_column(first, len(names)), first.data)


def comparison(
    explanations: Mapping[Any, Explanation],
    weights: Any,
    confidence: float | None,
    output_name: Hashable | None,
) -> Comparison:
    """The numbers behind `compare`, or a refusal if the explanations are not comparable."""
    if not isinstance(explanations, Mapping) or not explanations:
        raise TypeError('Pass a dictionary of explanations, such as {"young": a, "old": b}.')
    shown = {}
    for label, own in explanations.items():
        if not isinstance(own, Explanation):
            raise TypeError(f"{label!r} must be an Explanation, not {type(own).__name__}.")
        if not len(own):
            raise ValueError(f"{label!r} has no rows, so its features have no importance.")
        shown[label] = own.chosen_outputs(output_name)
    _require_comparable(shown)
    by_label = _weights_by_label(explanations, weights)
    if weights is not None:
        # A segment without any weight, such as one with no exposure, has no mean to compare.
        by_label = {
            label: checked_weights(column_for(own, by_label[label], "weights"))
            for label, own in shown.items()
            if by_label[label] is not None
        }
        weighted = {k: own for k, own in shown.items() if k not in by_label or by_label[k].any()}
        shown = weighted if weighted and isinstance(explanations, Segments) else shown
    names = list(dict.fromkeys(name for own in shown.values() for name in own.feature_names))
    places = {name: place for place, name in enumerate(names)}
    sizes = np.zeros((len(shown), 1 if confidence is None else 3, len(names)))
    shares = {label: own.row_shares(by_label.get(label)) for label, own in shown.items()}
    for line, (label, own) in zip(sizes, shown.items(), strict=True):
        if own.other_values is not None:  # what was sliced away is unknown, not 0
            line[:] = np.nan
        columns = [places[name] for name in own.feature_names]
        line[:, columns] = own.importance_with_bounds(shares[label], confidence)
    order = descending(np.nanmean(sizes[:, 0], axis=0))
    return Comparison(shown, pick(names, order), sizes[:, :, order], shares)


def _require_comparable(shown: dict[Hashable, Explanation]) -> None:
    def kind(own: Explanation) -> str:
        summed = f", summed over {len(own.output_axis)} outputs" if own.output_axis else ""
        return f"{display.index_name(own.index)} values of the {own.scale}{summed}"

    (first, one), *others = shown.items()
    for label, other in others:
        if kind(other) != kind(one):
            raise ValueError(
                f"Cannot compare {first!r} ({kind(one)}) with {label!r} ({kind(other)}). Explain "
                f"both with the same index= and output=. If only the scales' names differ, give "
                f"them one with .with_scale(name)."
            )


def _weights_by_label(explanations: Mapping[Any, Explanation], weights: Any) -> Mapping[Any, Any]:
    if isinstance(weights, Mapping):
        if lacking := [label for label in explanations if label not in weights]:
            raise ValueError(f"weights has no entry for {lacking[0]!r}.")
        return weights
    if isinstance(explanations, Segments) and not isinstance(weights, str | tuple | int | None):
        n_rows = sum(map(len, explanations.rows.values()))
        whole = checked_weights(own_column(weights, "weights", n_rows, explanations.row_index))
        return _weights_by_label(
            explanations, {k: whole[at] for k, at in explanations.rows.items()}
        )
    return dict.fromkeys(explanations, weights)
