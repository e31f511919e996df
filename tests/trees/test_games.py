"""Each way of solving trees, against enumeration."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapquad as sq
from shapquad.core.game import Background, GameSpec
from shapquad.trees import flatten, forest, plan, stages, walk_stages
from shapquad.trees.build import build_game
from tests import twins
from tests.random_trees import chain, random_ensemble, random_rows

seeds = st.integers(0, 10**6)
indices = st.one_of(
    st.just(sq.Shapley()),
    st.builds(sq.Banzhaf, st.floats(0.05, 0.95)),
    st.builds(sq.BetaShapley, st.floats(0.2, 20), st.floats(0.2, 20)),
)
WEIGHTS = np.array([0.2, 0.3, 0.5])


def worth_of(trees, rows, background, players=None):
    if background is None:
        return twins.path_dependent_worth(trees, rows, players)
    return twins.interventional_worth(
        lambda hybrids: twins.predict(trees, hybrids), rows, background, WEIGHTS, players
    )


@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize("order", [1, 2, 3])
@given(seed=seeds, index=indices, width=st.integers(1, 3))
def test_every_plan_gives_the_enumerated_values(has_background, order, seed, index, width):
    players = np.array([0, 1, 2, 3, 1])
    trees, rows = random_ensemble(seed, n_trees=2, width=width), random_rows(seed, 70)
    background = random_rows(seed + 1, 3) if has_background else None
    game = build_game(
        trees, GameSpec(players, 4, Background(background, WEIGHTS) if has_background else None)
    )
    worth = worth_of(trees, rows[-2:], background, players)
    subsets = list(combinations(range(4), order))
    expected = twins.values(worth, index, subsets)
    np.testing.assert_allclose(game.base_value, worth[0, 0], atol=1e-13)
    np.testing.assert_allclose(game.predict(rows)[-2:], worth[-1], atol=1e-13)
    for planned_rows in (1, 64, 10**4, 10**9):  # from walking everything to the largest tables
        solver = game.solver(index, order, planned_rows)
        found = np.zeros_like(expected)
        listed = [subsets.index(tuple(subset)) for subset in solver.subsets]
        found[:, listed] = solver.solve(rows)[-2:]
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("has_background", "n_rows", "kind"),
    [
        (False, 1, "SweepStage"),
        (False, 64, "WalkStage"),
        (False, 10**9, "PathDependentTables"),
        (True, 1, "PairStage"),
        (True, 10**9, "InterventionalTables"),
    ],
)
def test_those_plans_do_take_each_route(has_background, n_rows, kind):
    background = Background(random_rows(1, 3), WEIGHTS) if has_background else None
    game = build_game(random_ensemble(1), GameSpec(np.arange(5), 5, background))
    planned = game.solver(sq.Shapley(), 1, n_rows).stages()
    assert kind in {type(stage).__name__ for stage in planned}


@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize("width", [1, 3])
def test_many_stages_and_dropped_tables_change_nothing(has_background, width, monkeypatch):
    trees, rows = random_ensemble(2, n_trees=12, width=width), random_rows(2, 9000)
    background = random_rows(3, 40) if has_background else None
    expected = sq.explain(trees, rows[:40], background).values
    monkeypatch.setattr(plan, "SPLITS_PER_STAGE", 50)
    monkeypatch.setattr(plan, "SET_UP_OF_TABLES", 0)
    monkeypatch.setattr(
        "shapquad.trees.game.plan_stages", partial(plan.plan_stages, most_to_walk=5)
    )
    monkeypatch.setattr(plan, "KEPT_BYTES", 20_000)
    monkeypatch.setattr(plan, "_SPLITS_TO_PRICE_AT_ONCE", 30)
    monkeypatch.setattr(flatten, "_NODES_PER_TASK", 40)
    monkeypatch.setattr(stages, "_MOST_CONDITIONS_TO_SHARE", 0)
    explainer = sq.Explainer(trees, background, n_jobs=3)
    for n_rows in (40, 9000, 9000):
        np.testing.assert_allclose(explainer(rows[:n_rows]).values[:40], expected, atol=1e-12)


@pytest.mark.parametrize("n_rows", [3, 5000])
def test_all_of_a_large_weighted_background_counts(n_rows):
    trees, rows = random_ensemble(4), random_rows(4, n_rows)
    distinct = random_rows(5, 3)
    picks = np.repeat([0, 1, 2], [2400, 90, 10])  # the last rows matter most
    weights = WEIGHTS[picks] / np.bincount(picks)[picks]
    found = sq.explain(trees, rows, distinct[picks], background_weights=7 * weights)
    np.testing.assert_allclose(
        found.values[:3], twins.values(worth_of(trees, rows[:3], distinct)), atol=1e-12
    )


@pytest.mark.parametrize("n_rows", [1, 40])
def test_pairs_against_a_large_background_are_the_mean_of_those_against_its_rows(
    n_rows, monkeypatch
):
    monkeypatch.setattr(plan, "SET_UP_OF_TABLES", np.inf)
    monkeypatch.setattr(walk_stages, "CACHE_BYTES", 1)  # so that the background comes in parts
    trees, rows, distinct = random_ensemble(4, width=2), random_rows(4, n_rows), random_rows(5, 3)
    picks = np.repeat([0, 1, 2], [200, 90, 11])
    weights = WEIGHTS[picks] / np.bincount(picks)[picks]
    found = sq.Explainer(trees, distinct[picks], background_weights=weights).interactions(rows)
    expected = twins.values(worth_of(trees, rows, distinct), subsets=found.subsets)
    np.testing.assert_allclose(found.values, expected, atol=1e-12)


@pytest.mark.parametrize("has_background", [False, True])
@given(seed=seeds, n_rows=st.sampled_from([2, 9]))
def test_gradient_is_the_multilinear_extensions(has_background, seed, n_rows):
    trees, rows = random_ensemble(seed, n_trees=2, width=2), random_rows(seed, n_rows)
    background = random_rows(seed + 1, 3) if has_background else None
    p = np.random.default_rng(seed).choice([0, 1, 0.1, 0.45, 0.8], size=(n_rows, 5))
    worth = worth_of(trees, rows, background)
    is_member = np.arange(32)[:, None, None] >> np.arange(5) & 1

    def extension(p):
        return np.einsum("cn,cnk->nk", np.where(is_member, p, 1 - p).prod(axis=2), worth)

    slopes = [
        extension(np.where(own, 1, p)) - extension(np.where(own, 0, p)) for own in np.eye(5) > 0
    ]
    weights = WEIGHTS if has_background else None
    found = sq.Explainer(trees, background, background_weights=weights).gradient(rows, p)
    np.testing.assert_allclose(found.value, extension(p), atol=1e-12)
    np.testing.assert_allclose(found.values, np.stack(slopes, axis=1), atol=1e-12)


@pytest.mark.parametrize("has_background", [False, True])
def test_a_deep_path_over_few_features_is_enumerated(has_background):
    trees = chain(250, n_features=6)
    rows = np.array([[1.0] * 6, [1, 1, 1, 0, 1, 1]])
    background = np.array([[1.0] * 6, [1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]])
    background = background if has_background else None
    found = sq.explain(
        trees, rows, background, background_weights=WEIGHTS if has_background else None
    )
    np.testing.assert_allclose(
        found.values, twins.values(worth_of(trees, rows, background)), atol=1e-12
    )


def test_a_deep_path_with_a_background_is_a_sum_of_product_games():
    depth = 300
    trees, rng = chain(depth), np.random.default_rng(0)
    row, other = np.ones((2, depth))
    row[rng.choice(depth, 9)], other[rng.choice(depth, 40)] = 0, 0
    expected = np.zeros(depth)
    for leaf in range(depth + 1):  # it leaves the path at split `leaf`, or never
        wanted = (np.arange(depth) < leaf)[: leaf + 1]
        present, absent = ((values[: leaf + 1] == wanted) * 1.0 for values in (row, other))
        value = trees.value[min(2 * leaf + 1, 2 * depth), 0]
        expected[: leaf + 1] += value * sq.product_game(present, absent)
    np.testing.assert_allclose(sq.explain(trees, row, other).values[0], expected, atol=1e-12)


@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(
    "index",
    [
        *map(sq.Banzhaf, [5e-324, 1e-100, 1e-3, 1 - 1e-12]),
        *(sq.BetaShapley(*pair) for pair in [(1e-200, 1), (1, 1e-9), (1e-3, 1e-3), (0.02, 30)]),
    ],
)
@pytest.mark.parametrize("n_rows", [1, 4])  # fewer and more than the background's
def test_indices_at_the_ends_of_their_range(index, order, has_background, n_rows):
    trees, rows = random_ensemble(0), random_rows(0, n_rows)
    background, weights = (random_rows(1, 3), WEIGHTS) if has_background else (None, None)
    explainer = sq.Explainer(trees, background, background_weights=weights)
    found = explainer.interactions(rows, order, index)
    expected = twins.values(worth_of(trees, rows, background), index, found.subsets)
    np.testing.assert_allclose(found.values, expected, atol=1e-11)


def test_terms_listed_a_few_at_a_time_and_not_kept_change_nothing(monkeypatch):
    trees, rows = random_ensemble(2, depth=8), random_rows(2, 3)
    monkeypatch.setattr(forest, "TERMS_AT_ONCE", 20)
    monkeypatch.setattr(plan, "TERMS_AT_ONCE", 20)
    monkeypatch.setattr(plan, "KEPT_BYTES", 500)
    explainer, subsets = sq.Explainer(trees), list(combinations(range(5), 3))
    for _ in range(2):
        found = explainer.interactions(rows, 3)
        assert found.subsets == subsets
        expected = twins.values(worth_of(trees, rows, None), subsets=subsets)
        np.testing.assert_allclose(found.values, expected, atol=1e-12)


def test_a_path_of_thousands_of_features_takes_many_rows():
    trees = chain(2500)
    rows = 1 - np.eye(2500)[[5, 900, 2499] * 4]
    for background in (None, rows[:2]):
        found = sq.explain(trees, rows, background)
        np.testing.assert_allclose(found.totals, trees.value[[11, 1801, 4999] * 4, 0], atol=1e-11)
        np.testing.assert_allclose(
            found.values[2], sq.explain(trees, rows[2], background).values[0]
        )


@pytest.mark.parametrize("has_background", [False, True])
def test_small_subtrees_on_a_long_path_do_not_each_get_a_copy_of_it(has_background):
    rng, nodes = np.random.default_rng(0), np.arange(4 * 2500 + 1)
    trees = sq.TreeEnsemble(
        left=np.where((nodes % 4 < 2) & (nodes < nodes[-1]), nodes + 1, -1),
        right=nodes + np.where(nodes % 4, 2, 4),
        feature=rng.integers(3, size=len(nodes)),
        threshold=np.where(nodes % 4, 0.5, nodes / len(nodes)),
        value=rng.normal(size=len(nodes)),
        cover=np.where(nodes % 4, 1, 2000),
    )
    rows = rng.random((64, 3))
    background = rows[-3:] if has_background else None
    game = build_game(
        trees,
        GameSpec(np.arange(3), 3, Background(background, WEIGHTS) if has_background else None),
    )
    solver = game.solver(sq.Shapley(), 1, len(rows))
    assert sum(len(stage.pieces.splits) for stage in solver.stages()) < 2 * len(nodes)
    expected = twins.values(worth_of(trees, rows[:1], background))
    np.testing.assert_allclose(solver.solve(rows)[:1, :, 0], expected, atol=1e-12)


def test_depth_has_no_recursion_limit():
    trees, row = chain(20_000, n_features=4), np.ones((1, 4))
    for background in (None, np.eye(4)):
        found = sq.explain(trees, row, background)
        np.testing.assert_allclose(found.totals, trees.value[-1], atol=1e-12)


def test_trees_without_a_split_give_zeros():
    stump = {"right": [-1], "feature": [0], "threshold": [0], "value": [3], "cover": [1]}
    explainer = sq.Explainer(sq.TreeEnsemble(left=[-1], n_features=2, base_value=1, **stump))
    found = explainer(np.ones((3, 2)))
    assert found.values.tolist() == [[0, 0]] * 3
    assert found.base_values.tolist() == explainer.predict(np.ones((3, 2))).tolist() == [4] * 3
    assert explainer.interactions(np.ones((3, 2))).subsets == []


def test_outputs_that_mirror_each_other_are_enumerated():
    trees, rows = random_ensemble(6, width=2), random_rows(6, 3)
    trees.value[:, 1] = 1 - trees.value[:, 0]
    for background in (None, rows[::-1]):
        weights = None if background is None else WEIGHTS
        explainer = sq.Explainer(trees, background, background_weights=weights)
        worth = worth_of(trees, rows, background)
        np.testing.assert_allclose(explainer(rows).values, twins.values(worth), atol=1e-12)
        np.testing.assert_allclose(explainer.predict(rows), worth[-1], atol=1e-12)
        np.testing.assert_allclose(explainer.gradient(rows, 0.0).value, worth[0], atol=1e-12)
        assert type(explainer._model.scale.game).__name__ == "MirroredGame"
    losses = sq.explain(trees, rows, rows[::-1], output="log_loss", y=np.eye(3, 2))
    np.testing.assert_allclose(losses.totals, (worth[-1] - np.eye(3, 2)) ** 2, atol=1e-9)
    singly = [
        twins.interventional_worth(lambda X: twins.predict(trees, X), rows, other[None])
        for other in rows
    ]
    squares = ((np.array(singly) - np.eye(3, 2)) ** 2).mean(axis=0)
    np.testing.assert_allclose(losses.values, twins.values(squares), atol=1e-9)


def test_an_output_is_not_mirrored_from_a_constant_that_dwarfs_it():
    trees, rows = random_ensemble(6, width=2), random_rows(6, 3)
    expected = twins.values(worth_of(trees, rows, None))[:, :, 0]
    trees.value[:, 1] = 1e17
    np.testing.assert_allclose(sq.explain(trees, rows).values[:, :, 0], expected, atol=1e-12)
