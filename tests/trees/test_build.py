"""Outputs that are taken in batches have the same values, in a fraction of the memory."""

import pickle
import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import shapquad as sq
from shapquad.core.game import Background, GameSpec
from shapquad.core.progress import Progress
from shapquad.core.threads import working
from shapquad.trees import build
from shapquad.trees.build import build_game
from tests import twins
from tests.random_trees import random_ensemble, random_rows

ROWS, OTHERS, WEIGHTS = random_rows(0, 4), random_rows(1, 3), np.array([0.2, 0.3, 0.5])


def uneven_trees(is_staggered):
    """Seven columns of leaves, of which one is constant and one varies in a single tree."""
    trees = random_ensemble(3, n_trees=3, width=7)
    trees.value[:, 5], trees.value[trees.tree_starts[1] :, 6] = 2.0, 0.0
    trees.tree_output = np.array([0, 2, 1]) * is_staggered
    trees.base_value = np.arange(7.0 + 2 * is_staggered)
    return trees


def game_of(trees, background):
    return build_game(trees, GameSpec(np.arange(5), 5, background))


@pytest.mark.parametrize("is_staggered", [False, True])
@pytest.mark.parametrize("keeps_some", [False, True])
@pytest.mark.parametrize("background", [None, Background(OTHERS, WEIGHTS)], ids=["none", "some"])
def test_batches_give_the_enumerated_values(background, keeps_some, is_staggered, monkeypatch):
    trees = uneven_trees(is_staggered)
    whole = game_of(trees, background)
    column_bytes = whole.forest.splits.nbytes / 6
    monkeypatch.setattr(build, "_SHARE_OF_LEAVES_TO_KEEP", 0)
    monkeypatch.setattr(build, "KEPT_BYTES", 4 * column_bytes if keeps_some else 1)
    monkeypatch.setattr(build, "TASK_BYTES", 1 if keeps_some else 1.5 * column_bytes)
    game = game_of(trees, background)
    assert len(game.batches) > 1
    assert bool(game.batches[0].kept) == keeps_some

    if background is None:
        worth = twins.path_dependent_worth(trees, ROWS)
    else:
        worth = twins.interventional_worth(lambda X: twins.predict(trees, X), ROWS, OTHERS, WEIGHTS)
    np.testing.assert_allclose(game.base_value, worth[0, 0], atol=1e-12)
    np.testing.assert_allclose(game.predict(ROWS), worth[-1], atol=1e-12)
    for order, n_rows in [(1, 1), (1, 10**9), (2, 64), (3, 64)]:
        subsets = list(combinations(range(5), order))
        expected, solver = (
            twins.values(worth, sq.Shapley(), subsets),
            game.solver(sq.Shapley(), order, n_rows),
        )
        found = np.zeros_like(expected)
        found[:, [subsets.index(tuple(s)) for s in solver.subsets]] = solver.solve(ROWS)
        np.testing.assert_allclose(found, expected, atol=1e-12)
        assert game.count_subsets(order) == whole.count_subsets(order)

    rng = np.random.default_rng(0)
    at = rng.random(ROWS.shape)
    for found, expected in zip(*(g.gradient(ROWS, at) for g in (game, whole)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
    if background is not None:
        weights = rng.random((len(ROWS), len(OTHERS), trees.n_outputs))
        both = (g.solver(sq.Shapley(), 1, 4).solve_weighted(ROWS, weights) for g in (game, whole))
        np.testing.assert_allclose(*both, atol=1e-12)
    assert game.longest_product == whole.longest_product
    np.testing.assert_allclose(game.magnitude, whole.magnitude, rtol=0.5)


@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize("is_classifier", [False, True])
def test_many_outputs_take_less_than_one_more_copy_of_the_forest(
    is_classifier, has_background, monkeypatch
):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 8))
    if is_classifier:  # whose large leaves hold most of the classes
        model = RandomForestClassifier(120, min_samples_leaf=10, random_state=0)
        model.fit(X, rng.integers(48, size=len(X)))
    else:
        model = RandomForestRegressor(4, random_state=0).fit(X, rng.normal(size=(len(X), 48)))
    size, background = len(pickle.dumps(model)), X[5:8] if has_background else None
    trees = sq.read_model(model).form
    expected = sq.explain(trees, X[:3], background).values
    # The fixed allowances shrink with the forest, which stands for one 200 times its size.
    for name in ("KEPT_BYTES", "TASK_BYTES"):
        monkeypatch.setattr(build, name, getattr(build, name) // 200)
    sq.explain(trees, X[:3], background)  # so that no compilation is counted
    tracemalloc.start()
    found = sq.explain(trees, X[:3], background, n_jobs=1).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, expected, atol=1e-13)
    assert peak < size


def test_batches_count_each_row_once_in_the_progress(monkeypatch):
    for name in ("KEPT_BYTES", "TASK_BYTES"):
        monkeypatch.setattr(build, name, 1)
    game, done = game_of(uneven_trees(False), None), []
    monkeypatch.setattr(Progress, "add", lambda self, n_rows: done.append(n_rows))
    with working(1, 4):
        game.solver(sq.Shapley(), 1, 4).solve(ROWS)
    assert sum(done) == pytest.approx(4)
    assert max(done) < 4
