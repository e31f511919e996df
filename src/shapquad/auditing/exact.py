"""One row's values, leaf by leaf. It shares no arithmetic with the fast path."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Ints
from shapquad.auditing.clauses import InterventionalLeaves
from shapquad.auditing.conditions import ConditionWriter
from shapquad.auditing.leaves import PathDependentLeaves
from shapquad.core import values
from shapquad.core.dependencies import Declared
from shapquad.core.features import Groups
from shapquad.core.game import background_shares
from shapquad.data.device import on_host
from shapquad.errors import TooLargeError, UnsupportedModelError, listing, respelled
from shapquad.explainer import Explainer, run_of
from shapquad.models.reading import Reading
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.readers import example_rows, read_model
from shapquad.results import selection
from shapquad.results.audit import Audit, AuditLeaf
from shapquad.results.origins import name_of
from shapquad.trees import paths

# The sums' denominators grow with every leaf, so adding up takes time quadratic in the leaves.
MOST_LEAVES = 50_000
# A leaf at depth d takes d^2 operations on long integers. This admits a chain of 330 splits.
MOST_SQUARED_DEPTHS = 12_500_000


@respelled({'columns="transformed"': 'columns="transformed" (an option of sq.explain)'})
def audit(
    model: object,
    row: object,
    background: Any = None,
    *,
    background_weights: ArrayLike | None = None,
    groups: Groups | None = None,
    dependencies: Declared | None = None,
    output_name: Hashable | None = None,
    trees: Iterable[int] | None = None,
) -> Audit:
    """One row's Shapley values on the raw scale, leaf by leaf, in exact fractions.

    Args:
        model: Any tree model or pipeline that `Explainer` takes.
        row: One row, or a table with one row.
        background, background_weights, groups, dependencies: As for `Explainer`.
        output_name: The class or target. By default the only one, or the positive class of two.
        trees: The positions of the trees to audit. By default all, with the model's intercept.
    """
    with example_rows(row if background is None else background, None, False, row):
        reading = read_model(model)
        if not isinstance(form := reading.form, TreeEnsemble):
            raise UnsupportedModelError(
                f"An audit goes leaf by leaf, and this {type(model).__name__} is not all trees. "
                f"Use sq.explain."
            )
        output, name, total = _choose_output(reading, output_name)
        chosen = _choose_trees(form, output, trees)
        _require_small(form, chosen)
        options: dict[str, Any] = {"groups": groups, "dependencies": dependencies}
        explainer = Explainer(reading, background, background_weights=background_weights, **options)
    explainer.model_name = name_of(model)
    run = run_of(explainer, row)  # which finds the dependencies, just as an explanation does
    if run.n_rows != 1:
        raise ValueError(f"An audit takes one row, not {run.n_rows:,}.")
    if run.offset is not None:
        raise ValueError("An audit takes no offset. Pass the row as a data frame or an array.")
    # For their checks: of our reading against the model's own output, and of the dependencies on
    # every pair of this row and a background row.
    values.predict(run)
    if run.model.dependencies.mixed() and not run.model.is_bent:
        values.explain(run, False)

    prepared, layout, features = run.model, run.layout, run.model.features
    inputs = layout.inputs(run.table)
    encoded = reading.inputs.encode(inputs)
    has_missing = np.isnan(encoded[0])
    game: PathDependentLeaves | InterventionalLeaves
    if prepared.background is None:
        game = PathDependentLeaves(form, prepared.dependencies.of_column, encoded)
    else:
        # The caller's own weights, since scaling them to a sum of 1 has rounded them.
        given, n_rows = on_host(background_weights), explainer.background_size or 0
        weights = np.ones(n_rows) if given is None else np.asarray(given, np.float64)
        game = InterventionalLeaves(prepared, inputs, weights[background_shares(given, n_rows) > 0])
        has_missing |= np.isnan(prepared.background.rows).any(axis=0)
    writer = ConditionWriter(reading, inputs, has_missing)
    # A player is one feature or, in CatBoost, a combination whose features share its part.
    sharers = [[feature] for feature in range(features.count)] + features.combinations

    # The other of two classes has the output `total` - f, where the trees give f.
    leaves, sign = [], 1 if total is None else -1
    intercept = Fraction(total or 0) + sign * Fraction(form.base_value[output])
    for tree in chosen.tolist():
        root = int(form.tree_starts[tree])
        for node, edges, is_reached, base, shares in game.of_tree(root):
            value = sign * Fraction(form.value[node, output - form.tree_output[tree]])
            parts: dict[Hashable, Fraction] = {}
            for player, share in shares.items():
                for feature in sharers[player]:
                    owner = layout.feature_names[layout.place[feature]]
                    parts[owner] = parts.get(owner, 0) + value * share / len(sharers[player])
            conditions = tuple(writer.condition(*edge) for edge in edges)
            leaves.append(
                AuditLeaf(tree, node - root, conditions, is_reached, value, value * base, parts)
            )
    description: dict[str, Any] = prepared.description
    return Audit(
        leaves=leaves,
        intercept=intercept if trees is None else Fraction(0),
        feature_names=list(layout.feature_names),
        data=layout.data(run.table),
        output_name=name,
        dependencies=prepared.dependencies.by_name(layout),
        **{key: description[key] for key in ("scale", "inexact_reason", "game", "origins")},
    )


def _choose_output(
    reading: Reading, wanted: Hashable | None
) -> tuple[int, Hashable | None, float | None]:
    """The output's position, and its name if it needs one.

    A binary booster has trees only for its positive class. If the other is wanted, the last item
    is what the two classes' outputs add up to. Otherwise it is None.
    """
    outputs = reading.outputs
    names = choices = list(outputs.names or range(reading.form.n_outputs))
    if wanted is not None and wanted in names:
        return names.index(wanted), wanted, None
    if wanted is None and len(names) <= (2 if outputs.is_classifier else 1):
        return len(names) - 1, names[-1] if outputs.names else None, None
    total = outputs.class_total("raw")
    if len(names) == 1 and len(outputs.classes or ()) == 2 and total is not None:
        choices = list(outputs.classes or ())
        if wanted in choices:
            return 0, wanted, total
    raise ValueError(
        f"output_name must be one of the model's outputs ({listing(choices)}), not {wanted!r}."
    )


def _choose_trees(form: TreeEnsemble, output: int, wanted: Iterable[int] | None) -> Ints:
    """Those of the wanted trees that add to the output."""
    chosen = np.arange(form.n_trees)
    if wanted is not None:
        chosen = np.unique(chosen[selection.by_position(list(wanted), form.n_trees, "tree")])
    first = form.tree_output[chosen]
    return chosen[(first <= output) & (output < first + form.value.shape[1])]


def _require_small(form: TreeEnsemble, chosen: Ints) -> None:
    n_leaves, squared_depths = len(chosen), 0
    for depth, (splits, *children) in enumerate(paths.levels(form, chosen), 1):
        n_leaves += len(splits)
        squared_depths += depth**2 * int((form.left[np.concatenate(children)] == LEAF).sum())
        if n_leaves > MOST_LEAVES or squared_depths > MOST_SQUARED_DEPTHS:
            raise TooLargeError(
                f"These trees are too large to audit in fractions. The limit is {MOST_LEAVES:,} "
                f"leaves whose squared depths add up to {MOST_SQUARED_DEPTHS:,}. Audit some of "
                f"them, as with trees=range(10), or use sq.explain."
            )
