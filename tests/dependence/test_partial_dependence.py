import pickle
from functools import cache

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier, VotingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad import budgets
from tests import twins
from tests.random_trees import chain, random_ensemble, random_rows


def held(X, cells):
    """The rows with each of some columns set to one value."""
    X = X.copy()
    for column, value in cells.items():
        if isinstance(X, np.ndarray):
            X[:, column] = value
        else:
            kind = X[column].dtype
            X[column] = pd.Series(value, X.index, float if kind.kind in "if" else kind)
    return X


def by_definition(predict, X, column, grid, weights=None):
    return np.array([np.average(predict(held(X, {column: x})), 0, weights) for x in grid])


def h_by_definition(predict, X, first, second, weights):
    def centred(columns):
        rows = (predict(held(X, {column: row[column] for column in columns})) for row in X)
        means = np.array([np.average(each, 0, weights) for each in rows])
        return means - np.average(means, 0, weights)

    joint = centred(first + second)
    return np.sqrt(weights @ (joint - centred(first) - centred(second)) ** 2 / (weights @ joint**2))


@cache
def loans():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "my age": rng.integers(18, 70, 150),
            "income": np.where(rng.random(150) < 0.1, np.nan, rng.lognormal(10, 0.5, 150)),
            "job": pd.Categorical(rng.choice([*"cab"], 150), [*"cbaz"], ordered=True),
            "town": pd.Categorical(rng.choice([*"uvw"], 150)),
        }
    )
    score = (X["job"] == "a") * (1 + 2 * (X["town"] == "v") * (X["my age"] > 40))
    return X, score + X["income"].fillna(9e4) / 3e4 + X["my age"] / 50


def numbers(n_rows=60):
    X = np.random.default_rng(1).normal(size=(n_rows, 3))
    return X, X[:, 0] * X[:, 1] + X[:, 2]


@given(st.integers(0, 10_000), st.sampled_from([None, 2]), st.booleans())
def test_trees_agree_with_the_definition(seed, width, is_weighted):
    trees, X = random_ensemble(seed, 3, 3, 4, width), random_rows(seed, 70, 3)
    weights = np.random.default_rng(seed).integers(4, size=70) + np.eye(70)[0]
    weights = weights if is_weighted else None
    explainer = sq.Explainer(trees, X, background_weights=weights)
    grid = [0, 2.5, np.nan, 700, 3]
    for column, curve in enumerate(explainer.partial_dependences(grid=grid).values()):
        expected = by_definition(explainer.predict, X, column, grid, weights)
        np.testing.assert_allclose(curve.values, expected, atol=1e-12)
    pair = explainer.partial_dependence((2, 0), ([1, np.nan], grid), individual=3)
    for at, x in enumerate([1, np.nan]):
        expected = by_definition(explainer.predict, held(X, {2: x}), 0, grid, weights)
        np.testing.assert_allclose(pair.values[at], expected, atol=1e-12)
    first_row = twins.predict(trees, held(X[:1], {2: 1, 0: 2.5}))[0]
    np.testing.assert_allclose(pair.individual[0, 0, 1], first_row, atol=1e-12)


def test_batches_threads_and_depth_change_nothing(monkeypatch):
    trees, X = chain(150, 4), 1.0 * (np.random.default_rng(0).random((700, 4)) > 0.1)
    explainer, grid = sq.Explainer(trees, X, n_jobs=2), np.linspace(0, 1, 200)
    expected = by_definition(explainer.predict, X, 1, [0, 1])[(grid > 0.5) * 1]
    monkeypatch.setattr(budgets, "TASK_BYTES", 1)
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 30_000)
    np.testing.assert_allclose(explainer.partial_dependence(1, grid).values, expected)
    by_hybrids = explainer.partial_dependence(1, [0, 1], individual=True)
    np.testing.assert_allclose(by_hybrids.values, expected[[0, -1]])


def with_ratio(X):
    return X[["my age"]].assign(ratio=X["income"].fillna(0) / X["my age"])


def encoded(*last):
    labels, scaled = (OneHotEncoder(), ["job", "town"]), (StandardScaler(), ["my age", "income"])
    return make_pipeline(make_column_transformer(labels, scaled), *last)


CATBOOST = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
ON_FRAMES = {
    "xgboost": lambda: xgboost.XGBRegressor(n_estimators=5, enable_categorical=True),
    "lightgbm": lambda: lightgbm.LGBMRegressor(n_estimators=5, min_child_samples=3, verbose=-1),
    "catboost": lambda: catboost.CatBoostRegressor(
        15, depth=4, cat_features=["job", "town"], **CATBOOST
    ),
    "pipeline": lambda: encoded(DecisionTreeRegressor(max_depth=5)),
    "mixed": lambda: make_pipeline(
        FunctionTransformer(with_ratio), DecisionTreeRegressor(max_depth=4)
    ),
}


@cache
def fitted(name):
    return ON_FRAMES[name]().fit(*loans())


@pytest.mark.parametrize("name", ON_FRAMES)
def test_default_grids_have_labels_and_gaps_in_raw_columns(name):
    (X, _), model = loans(), fitted(name)
    X, weights = X[:40], np.arange(40) + 1.0
    curves = sq.Explainer(model, X, background_weights=weights).partial_dependences()
    assert list(curves) == list(X)
    assert curves["job"].grid.tolist() == [*"cba"]
    assert np.isnan(curves["income"].grid[-1])
    for column, curve in curves.items():
        some = [0, len(curve.grid) // 2, -2, -1]
        expected = by_definition(model.predict, X, column, curve.grid[some], weights)
        np.testing.assert_allclose(curve.values[some], expected, rtol=1e-5)
        assert curve.to_frame()["share"].sum() == pytest.approx(1)


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "pipeline"])
@pytest.mark.parametrize("column", ["my age", "income"])
def test_the_default_grid_shows_every_step(name, column):
    X, _ = loans()
    explainer = sq.Explainer(fitted(name), X)
    curve = explainer.partial_dependence(column)
    fine = np.linspace(X[column].min(), X[column].max(), 3000).astype(X[column].dtype)
    steps = curve.values[np.searchsorted(curve.grid, fine, "right") - 1]
    np.testing.assert_allclose(explainer.partial_dependence(column, fine).values, steps, atol=1e-12)
    assert curve.axes[0].kind == "steps"
    assert len(explainer.partial_dependence(column, 3).grid) <= 4


@pytest.mark.parametrize(
    ("model", "output", "method"),
    [
        (SVR(), "raw", "predict"),
        (LogisticRegression(), "response", "predict_proba"),
        (RandomForestClassifier(3, max_depth=3), "raw", "predict_proba"),
        (xgboost.XGBClassifier(n_estimators=3), "response", "predict_proba"),
        (
            VotingRegressor([("a", DecisionTreeRegressor()), ("b", GradientBoostingRegressor())]),
            "raw",
            "predict",
        ),
    ],
)
def test_other_models_and_scales(model, output, method):
    X, y = numbers()
    predict = getattr(model.fit(X, np.digitize(y, [-0.5, 0.5])), method)
    for given_model, options in ((model, {"output": output}), (lambda rows: predict(rows), {})):
        curve = sq.Explainer(given_model, X, **options).partial_dependence(1, 5, individual=True)
        expected = by_definition(predict, X, 1, curve.grid)
        np.testing.assert_allclose(curve.values, expected, atol=1e-6)
        own = predict(held(X, {1: curve.grid[2]}))
        np.testing.assert_allclose(curve.individual[:, 2], own, atol=1e-6)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_frames_keep_their_library(convert):
    X, model = loans()[0].astype({"job": str}), fitted("pipeline")
    grid = ["a", "c"], [np.nan, 2e4]
    expected = sq.Explainer(model, X).partial_dependence(("job", "income"), grid, individual=2)
    explainer = sq.Explainer(model, convert(X))
    pair = explainer.partial_dependence(("job", "income"), grid, individual=2)
    np.testing.assert_allclose(pair.values, expected.values)
    np.testing.assert_allclose(pair.individual, expected.individual)
    assert type(pickle.loads(pickle.dumps(pair)).to_frame()) is type(convert(X))
    assert sorted(explainer.partial_dependence("town").grid) == [*"uvw"]


def test_one_column_and_points_that_the_model_refuses():
    X, y = numbers()
    model = make_pipeline(StandardScaler(), SVR()).fit(X[:, :1], y)
    explainer = sq.Explainer(model, X[:, :1])
    np.testing.assert_allclose(explainer.partial_dependence(0, [1]).values, model.predict([[1]]))
    assert explainer.h_statistic(0).value == 0
    with pytest.raises(ValueError, match=r"missing|NaN"):
        explainer.partial_dependence(0, [None])


def test_sparse_rows():
    X, y = numbers()
    X[abs(X) < 0.5] = 0
    for model in (SVR(), DecisionTreeRegressor(max_depth=4)):
        rows = scipy.sparse.csr_matrix(X)
        curve = sq.Explainer(model.fit(rows, y), rows).partial_dependence(0, [-1, 0, 1])
        np.testing.assert_allclose(curve.values, by_definition(model.predict, X, 0, curve.grid))


def test_a_group_is_held_at_combinations():
    (X, _), model = loans(), fitted("xgboost")
    explainer = sq.Explainer(model, X, groups={"who": ["job", "town"]})
    curve = explainer.partial_dependence("who")
    assert len(curve.grid) == 9
    for (job, town), value in zip(curve.grid, curve.values, strict=True):
        assert value == pytest.approx(model.predict(held(X, {"job": job, "town": town})).mean())
    own = explainer.partial_dependence("who", pd.DataFrame({"town": ["u"], "job": ["a"]}))
    assert own.values[0] == pytest.approx(curve.values[0])
    assert own.to_frame()["who"].tolist() == ["a, u"]


@pytest.mark.parametrize("model", [GradientBoostingRegressor(n_estimators=5), SVR()])
def test_h_agrees_with_the_definition(model):
    (X, y), weights = numbers(25), np.arange(25) + 1.0
    explainer = sq.Explainer(model.fit(X, y), X, background_weights=weights)
    for key, first, second in (((0, 1), [0], [1]), (0, [0], [1, 2])):
        h = explainer.h_statistic(key)
        assert float(h) == pytest.approx(h_by_definition(model.predict, X, first, second, weights))
        assert h.exact
        assert f"{h.value:.3f}" in repr(h)
        assert h.to_frame()["h"].tolist() == [h.value]


def test_h_is_zero_for_a_sum_and_says_when_it_is_sampled():
    X, y = numbers(1100)
    h = sq.Explainer(LinearRegression().fit(X, y), X).h_statistic(0)
    assert h.value == 0
    assert "sample" in h.inexact_reason
    stumps = GradientBoostingRegressor(n_estimators=3, max_depth=1).fit(X, y)
    h = sq.Explainer(stumps, X).h_statistic((0, 1))
    assert h.value == 0
    assert h.exact


def test_either_class_can_be_shown():
    X, y = numbers()
    model = LogisticRegression().fit(X, np.where(y > 0, "good", "bad"))
    curve = sq.Explainer(model, X, output="response").partial_dependence("x2")
    np.testing.assert_allclose(curve.single_output("bad").values, 1 - curve.values)
    assert "probability, class good" in repr(curve)
    assert curve.model_name == "LogisticRegression"


@pytest.mark.parametrize(
    ("feature", "grid", "message"),
    [
        ("incme", None, "Did you mean 'income'"),
        (9, None, "position 9"),
        (["job", "job"], None, "only once"),
        (["job", "town", "income"], None, "one feature or a pair"),
        (("job", "town"), ["a", "b", "c"], "two grids"),
        ("job", ["q"], "not among the categories"),
        ("job", [1], "labels such as"),
        ("income", ["high"], "holds numbers"),
        ("income", [], "list of its values"),
        ("income", 0, "positive integer"),
    ],
)
def test_bad_requests_are_named(feature, grid, message):
    with pytest.raises(ValueError, match=message):
        sq.Explainer(fitted("xgboost"), loans()[0]).partial_dependence(feature, grid)


def test_it_needs_a_background_and_an_output():
    with pytest.raises(ValueError, match="background"):
        sq.Explainer(fitted("xgboost")).partial_dependence("job")
    with pytest.raises(ValueError, match="not of its loss"):
        sq.Explainer(fitted("xgboost"), loans()[0], output="log_loss").h_statistic("job")


def test_a_grid_of_dates_with_a_time_zone_spans_them_all():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=91, tz="UTC")})
    curve = sq.Explainer(lambda X: X["day"].dt.month * 1.0, days).partial_dependence("day", 3)
    assert curve.values.tolist() == pytest.approx([1, 2, 3])
