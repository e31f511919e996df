"""TreeSHAP's polynomial form in exact fractions. It shares no arithmetic with the fast path."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from fractions import Fraction
from math import factorial

import numpy as np

from shapquad.arrays import Bools, Ints
from shapquad.auditing.conditions import ConditionWriter
from shapquad.core.features import Features, Groups
from shapquad.data import as_table
from shapquad.errors import TooLargeError, UnsupportedModelError, listing, respelled
from shapquad.models.reading import Reading
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.readers import read_model
from shapquad.readers.examples import example_rows
from shapquad.results import selection
from shapquad.results.audit import Audit, AuditLeaf
from shapquad.trees import paths

# The sums' denominators grow with every leaf, so adding up takes time quadratic in the leaves.
MOST_LEAVES = 50_000
# A leaf at depth d takes d^2 operations on long integers. This admits a chain of 330 splits.
MOST_SQUARED_DEPTHS = 12_500_000

Edge = tuple[int, bool]  # a split, and whether the path goes left there
# For each player on a path: the share z of the weight that follows the path while the player is
# absent, and whether the row meets all the player's conditions.
Factors = dict[int, tuple[Fraction, bool]]


@respelled({'columns="transformed"': 'columns="transformed" (an option of sq.explain)'})
def audit(
    model: object,
    row: object,
    *,
    groups: Groups | None = None,
    output_name: Hashable | None = None,
    trees: Iterable[int] | None = None,
) -> Audit:
    """One row's path-dependent Shapley values on the raw scale, leaf by leaf, in exact fractions.

    Args:
        model: Any tree model or pipeline that `Explainer` takes.
        row: One row, or a table with one row.
        groups: Maps a name to columns, by name or position, that act as one player.
        output_name: The class or target. By default the only one, or the positive class of two.
        trees: The positions of the trees to audit. By default all, with the model's intercept.
    """
    with example_rows(row, None, may_call=False):
        reading = read_model(model)
    form, table = reading.form, as_table(row)
    if not isinstance(form, TreeEnsemble):
        raise UnsupportedModelError(
            f"An audit goes leaf by leaf, and this {type(model).__name__} is not all trees. Use "
            f"sq.explain."
        )
    if table.n_rows != 1:
        raise ValueError(f"An audit takes one row, not {table.n_rows:,}.")
    output, name = _choose_output(reading, output_name)
    chosen = _choose_trees(form, output, trees)
    _require_small(form, chosen)

    features = Features(reading.inputs, groups, table.names)
    for derivation in features.derived.values():
        raise UnsupportedModelError(
            f"Cannot audit this model: its column {derivation.name!r} may be made from several "
            f"features. Put those in one group, with groups=."
        )
    layout = features.layout(table)
    inputs = layout.inputs(table)
    encoded = reading.inputs.encode(inputs)
    row_goes_left = paths.goes_left(form, encoded)
    writer = ConditionWriter(reading, inputs, encoded[0])
    # A player is one feature or, in CatBoost, a combination whose features share its part.
    sharers = [[feature] for feature in range(features.count)] + features.combinations

    leaves = []
    for tree in chosen.tolist():
        root = int(form.tree_starts[tree])
        for node, edges, factors in _walk(form, root, features.of_column, row_goes_left):
            value = Fraction(form.value[node, output - form.tree_output[tree]])
            base, by_player = _leaf_parts(value, factors)
            parts: dict[Hashable, Fraction] = {}
            for player, part in by_player.items():
                for feature in sharers[player]:
                    owner = layout.feature_names[layout.place[feature]]
                    parts[owner] = parts.get(owner, 0) + part / len(sharers[player])
            conditions = tuple(writer.condition(*edge) for edge in edges)
            is_reached = all(is_met for _, is_met in factors.values())
            leaves.append(AuditLeaf(tree, node - root, conditions, is_reached, value, base, parts))
    return Audit(
        leaves=leaves,
        intercept=Fraction(form.base_value[output] if trees is None else 0),
        feature_names=list(layout.feature_names),
        data=layout.data(table),
        output_name=name,
        scale=reading.outputs.scale,
        inexact_reason=reading.inexact_reason,
    )


def _walk(
    form: TreeEnsemble, root: int, players: Ints, row_goes_left: Bools
) -> Iterator[tuple[int, tuple[Edge, ...], Factors]]:
    """A tree's leaves from left to right, each with its path and its players' factors."""
    pending: list[tuple[int, tuple[Edge, ...], Factors]] = [(root, (), {})]
    while pending:
        node, edges, factors = pending.pop()
        if form.left[node] == LEAF:
            yield node, edges, factors
            continue
        left, right = root + int(form.left[node]), root + int(form.right[node])
        total = Fraction(form.cover[left]) + Fraction(form.cover[right])
        player = int(players[form.feature[node]])
        z, is_met = factors.get(player, (Fraction(1), True))
        for child, is_left in ((right, False), (left, True)):
            share = Fraction(form.cover[child]) / total if total else Fraction(1, 2)
            factor = z * share, is_met and bool(row_goes_left[node]) == is_left
            pending.append((child, (*edges, (node, is_left)), {**factors, player: factor}))


def _leaf_parts(value: Fraction, factors: Factors) -> tuple[Fraction, dict[int, Fraction]]:
    """A leaf's part of the base value, and of each player's value.

    With o = 1 for a player whose conditions are met and else 0, P(y) is the product of z + o y over
    the d players. A player gets value * (o - z) * the sum over k of k! (d - 1 - k)! / d! times the
    coefficient of y^k in P / (z + o y).

    Fractions would spend their time on common divisors, so P is `scale` times a polynomial of
    integers: a met player's factor is (n + m y) / m, where z = n / m.
    """
    d, scale, polynomial = len(factors), value, [1]
    for z, is_met in factors.values():
        n, m = z.as_integer_ratio()
        scale *= Fraction(1, m) if is_met else z
        if is_met:
            shifted = zip([*polynomial, 0], [0, *polynomial], strict=True)
            polynomial = [n * same + m * lower for same, lower in shifted]
    unit = scale / factorial(d)
    # With e[k] = k! (d - k)! P[k] and u[k] = k! (d - 1 - k)! Q[k], the product P = (n + m y) Q
    # reads e[k] = n (d - k) u[k] + m k u[k - 1]. So dividing needs no product of two long numbers.
    weighted = [each * factorial(k) * factorial(d - k) for k, each in enumerate(polynomial)]
    # An unmet player's factor is the constant z, which cancels against o - z: all get the same.
    unmet_part = -unit * sum(each // (d - k) for k, each in enumerate(weighted[:d]))
    parts = dict.fromkeys(factors, unmet_part)
    for player, (z, is_met) in factors.items():
        if is_met:
            n, m = z.as_integer_ratio()
            term = total = 0
            for k in range(len(weighted) - 1, 0, -1):
                term = (weighted[k] - n * (d - k) * term) // (m * k)
                total += term
            parts[player] = unit * ((m - n) * total)
    return scale * polynomial[0], parts


def _choose_output(reading: Reading, wanted: Hashable | None) -> tuple[int, Hashable | None]:
    """The output's position, and its name if it needs one."""
    names = list(reading.outputs.names or range(reading.form.n_outputs))
    if wanted is not None and wanted in names:
        return names.index(wanted), wanted
    if wanted is None and len(names) <= (2 if reading.outputs.is_classifier else 1):
        return len(names) - 1, names[-1] if reading.outputs.names else None
    raise ValueError(
        f"output_name must be one of the model's outputs ({listing(names)}), not {wanted!r}."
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
