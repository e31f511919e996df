"""Values in float32 stay within 1e-6 of the largest, whatever the model."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestRegressor, StackingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.core.game import GameSpec
from shapquad.trees.build import build_game
from tests import twins
from tests.random_trees import chain, random_ensemble, random_rows

X = np.random.default_rng(0).normal(size=(300, 4))
Y = X[:, 0] * X[:, 1] + X[:, 2]


def assert_close(found, expected):
    assert found.dtype == np.float32
    assert abs(found - expected).max() <= 1e-6 * abs(expected).max()


def assert_as_in_float64(model, rows, background=None, order=1, index=None, **options):
    narrow, wide = (
        sq.Explainer(model, background, dtype=dtype, **options).interactions(
            rows, order, index or sq.Shapley()
        )
        for dtype in (np.float32, np.float64)
    )
    assert (narrow.precision, wide.precision) == ("float32", "float64")
    assert_close(narrow.values, wide.values)
    np.testing.assert_allclose(narrow.base_values, wide.base_values, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("order", [1, 2])
@given(seed=st.integers(0, 10**6), width=st.integers(1, 3))
def test_walks_and_tables_give_the_enumerated_values(order, seed, width):
    trees, rows = random_ensemble(seed, width=width), random_rows(seed, 70)
    game = build_game(trees, GameSpec(np.arange(5), 5, dtype=np.float32))
    worth = twins.path_dependent_worth(trees, rows)
    np.testing.assert_allclose(game.predict(rows), worth[-1], atol=1e-13)
    for planned_rows in (64, 10**9):
        solver = game.solver(sq.Shapley(), order, planned_rows)
        if len(solver.subsets):
            assert {stage.problem.dtype for stage in solver.stages()} == {np.float32}
            expected = twins.values(worth, subsets=list(map(tuple, solver.subsets)))
            np.testing.assert_allclose(solver.solve(rows), expected, atol=1e-6 * abs(worth).max())


@pytest.mark.parametrize(("depth", "order"), [(30, 1), (30, 4), (100, 1), (100, 2), (300, 1)])
@pytest.mark.parametrize("index", [sq.Shapley(), sq.Banzhaf(0.98), sq.BetaShapley(1e-200, 1)])
def test_at_any_depth(depth, order, index):
    rows = np.random.default_rng(0).random((20, depth)) > 0.05
    assert_as_in_float64(chain(depth), rows * 1.0, order=order, index=index)


@pytest.mark.parametrize("n_rows", [20, 5000])
def test_with_any_number_of_trees(n_rows):
    assert_as_in_float64(random_ensemble(0, n_trees=5000, depth=3), random_rows(0, n_rows))


@pytest.mark.parametrize("background", [None, X[:50]])
@pytest.mark.parametrize(("plus", "times"), [(1e6, 1), (0, 1e-30), (0, 1e30)])
def test_in_any_unit(plus, times, background):
    forest = RandomForestRegressor(3, random_state=0).fit(X, Y)
    for tree in forest:
        tree.tree_.value[:] = plus + times * tree.tree_.value
    assert_as_in_float64(forest, X, background)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("outlier", [1e3, 1e7])
def test_beside_a_huge_leaf_that_no_row_reaches(outlier, order):
    many = np.random.default_rng(0).normal(size=(4000, 6))
    target = np.where(np.arange(4000) < 3, outlier, many.sum(axis=1))
    tree = DecisionTreeRegressor(max_depth=12, random_state=0).fit(many, target)
    assert_as_in_float64(tree, many[100:300], order=order)


def test_ordinary_boosters_stay_in_float32():
    booster = LGBMClassifier(n_estimators=50, verbose=-1).fit(X, Y > 0)
    narrow, wide = (sq.explain(booster, X, dtype=own).values for own in (np.float32, np.float64))
    assert (narrow != wide.astype(np.float32)).any()


def test_in_the_difference_of_two_similar_models():
    trees = [(name, DecisionTreeRegressor(max_depth=5, random_state=0)) for name in "ab"]
    stack = StackingRegressor(trees, LinearRegression(), cv=2).fit(X, Y)
    stack.final_estimator_.coef_[:] = 1, -0.9999
    stack.estimators_[1].tree_.value[:] *= 1.0002
    assert_as_in_float64(stack, X)


def test_trees_without_splits_give_zeros():
    stump = DecisionTreeRegressor().fit(X, np.ones(len(X)))
    assert not sq.explain(stump, X, dtype=np.float32).values.any()


def test_other_models_and_scales_are_rounded():
    assert_as_in_float64(SVR().fit(X, Y), X[:9], order=2)
    booster = LGBMClassifier(n_estimators=5, verbose=-1).fit(X, Y > 0)
    assert_as_in_float64(booster, X[:9], X[:9], output="response")


def test_results_keep_the_type(tmp_path):
    model = LGBMClassifier(n_estimators=5, verbose=-1).fit(X, np.digitize(Y, [-1, 1]))
    explainer = pickle.loads(pickle.dumps(sq.Explainer(model, dtype="float32")))
    result, expected = explainer(X), sq.explain(model, X).values
    result.save(tmp_path / "values.parquet")
    assert_close(sq.load(tmp_path / "values.parquet").values, expected)
    assert_close(explainer(X, sparse=True).values.toarray(), expected)
    assert_close(explainer.interactions(X).to_matrix().sum(axis=2), expected)
    assert explainer(X[:0]).precision == "float32"
    assert "float32" in repr(result)


@pytest.mark.parametrize("times", [1e-60, 1e60])
def test_values_beyond_its_range_are_refused(times):
    with pytest.raises(ValueError, match="do not fit in float32"):
        sq.explain(sq.ProductModel(np.eye(4), times * np.ones(4)), X, dtype=np.float32)
    with pytest.raises(ValueError, match="do not fit in float32"):
        sq.explain(chain(4), X, dtype=np.float32) * times


@pytest.mark.parametrize("dtype", [np.float16, int, "quick"])
def test_other_types_are_refused(dtype):
    with pytest.raises(ValueError, match="dtype must be"):
        sq.Explainer(chain(2), dtype=dtype)
