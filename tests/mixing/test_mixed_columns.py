"""Steps that mix columns are explained in the raw columns, as enumeration over `predict` is."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import ensemble, linear_model
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVR

import shapquad as sq
from shapquad import budgets
from shapquad.trees import forks
from tests import twins

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.gamma(4, size=(400, 7)).round(1) + 0.1, columns=list("abcdefg"))
X["job"] = RNG.choice(["fixed", "freelance", "none"], len(X))
Y = X.a / X.b + (X.c > X.d) * X.e / 3 + (X.job == "none") * X.f / 4 - X.g / 5
ROWS, BACKGROUND, WEIGHTS = X[:3], X[-5:], np.array([1.0, 2.0, 0.5, 3.0, 1.0])
INDICES = [sq.Shapley(), sq.Banzhaf(0.3), sq.BetaShapley(4, 1)]


def engineer(frame):
    return frame.assign(
        job=frame.job.map({"fixed": 0.5, "freelance": -1.0}).fillna(2.0),
        ratio=frame.a / frame.b,
        gap=frame.b - frame.c,
        bonus=(frame.c > frame.d) * frame.e,
        idle=(frame.job == "none") * frame.f,
    )


def engineered(model, y=Y, step=engineer):
    return make_pipeline(FunctionTransformer(step), model).fit(X, y)


def trees():
    return ensemble.GradientBoostingRegressor(n_estimators=25, max_depth=4, random_state=0)


MODELS = {
    "boosting": lambda: engineered(trees()),
    "two targets": lambda: engineered(ensemble.ExtraTreesRegressor(3), np.c_[Y, X.g]),
    "linear": lambda: engineered(linear_model.Ridge(), np.c_[Y, X.g]),
    "sum": lambda: engineered(
        ensemble.VotingRegressor([("trees", trees()), ("line", linear_model.Ridge())])
    ),
    "kernel": lambda: engineered(SVR()),
    "components": lambda: engineered(make_pipeline(PCA(3), trees())),
}


@pytest.mark.parametrize("name", MODELS)
def test_raw_values_and_interactions(name):
    model = MODELS[name]()
    explainer = sq.Explainer(model, BACKGROUND, background_weights=WEIGHTS)
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND, WEIGHTS)
    for index in INDICES:
        result = explainer(ROWS, index)
        np.testing.assert_allclose(result.values, twins.values(worth, index), atol=1e-10)
        found = explainer.interactions(ROWS, 2 + (index == INDICES[1]), index)
        expected = twins.values(worth, index, found.subsets)
        np.testing.assert_allclose(found.values, expected, atol=1e-10)
    is_called = name in ("kernel", "components")
    assert result.exact
    assert (result.method, result.calls_model) == (
        "enumeration" if is_called else "formula",
        is_called,
    )
    again = pickle.loads(pickle.dumps(explainer))(ROWS, INDICES[-1])
    np.testing.assert_allclose(again.values, result.values, atol=1e-13)


@pytest.mark.parametrize(
    "classifier",
    [
        ensemble.HistGradientBoostingClassifier(max_iter=10),
        ensemble.RandomForestClassifier(5, max_depth=5),
        linear_model.LogisticRegression(max_iter=1000),
        CalibratedClassifierCV(ensemble.GradientBoostingClassifier(n_estimators=5), cv=3),
    ],
)
def test_probabilities(classifier):
    model = engineered(classifier, Y.gt(1))
    worth = twins.interventional_worth(lambda r: model.predict_proba(r)[:, 1], ROWS, BACKGROUND)
    result = sq.explain(model, ROWS, BACKGROUND, output="response").single_output(True)
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-10)


def test_a_log_link_with_an_offset():
    model, offset = engineered(linear_model.GammaRegressor(), np.exp(Y / 3)), np.arange(3.0)
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND) * np.exp(offset)
    result = sq.explain(model, ROWS, BACKGROUND, output="response", offset=offset)
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-10)


@given(st.integers(0, 10_000))
def test_random_functions_of_up_to_six_columns(seed):
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 4, (60, 7)).astype(float)
    factors = rng.normal(size=(7, 5)) * (rng.random((7, 5)) < rng.uniform(0.2, 0.7))
    factors[0] = 0

    def step(rows):
        return np.column_stack([rows, np.sin((rows[:, :, None] * factors).sum(axis=1))])

    forest = ensemble.ExtraTreesRegressor(2, max_depth=5, random_state=seed)
    model = make_pipeline(FunctionTransformer(step), forest).fit(data, rng.normal(size=60))
    result = sq.explain(model, data[:2], data[-3:])
    worth = twins.interventional_worth(model.predict, data[:2], data[-3:])
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-12)


def test_small_batches_and_little_room_for_clauses(monkeypatch):
    model = MODELS["boosting"]()
    expected = sq.explain(model, X[:4], X[-90:]).values
    monkeypatch.setattr(budgets, "TASK_BYTES", 60_000)
    monkeypatch.setattr(forks, "count_forks", lambda forest: 0)
    np.testing.assert_allclose(sq.explain(model, X[:4], X[-90:]).values, expected, atol=1e-13)


def test_a_wide_model_is_exact():
    """A chain of differences, in which a column's value comes from its two neighbours alone."""
    data = RNG.normal(size=(300, 80))

    def step(rows):
        return abs(np.diff(rows, axis=1))

    model = make_pipeline(FunctionTransformer(step), linear_model.Ridge()).fit(
        data, data[:, 0] ** 2
    )
    result, expected = sq.explain(model, data[:2], data[-4:]), np.zeros((2, 80))
    for left, weight in enumerate(model[-1].coef_):
        both = data[:, left : left + 2]
        worth = twins.interventional_worth(lambda rows: step(rows)[:, 0], both[:2], both[-4:])
        expected[:, left : left + 2] += weight * twins.values(worth)
    assert result.method == "formula"
    np.testing.assert_allclose(result.values, expected, atol=1e-12)


def test_the_result_lists_dependencies_that_can_be_declared():
    model = MODELS["linear"]()
    result = sq.explain(model, ROWS, X[-100:])
    assert result.dependencies == {name: (name,) for name in X} | {
        "ratio": ("a", "b"),
        "gap": ("b", "c"),
        "bonus": ("c", "d", "e"),
        "idle": ("f", "job"),
    }
    declared = sq.explain(model, ROWS, X[-100:], dependencies=result.dependencies)
    np.testing.assert_array_equal(declared.values, result.values)
    with pytest.raises(sq.AdditivityError, match=r"'ratio'.*'a'.*also changes with 'b'"):
        sq.explain(model, ROWS, BACKGROUND, dependencies={"ratio": "a"})
    with pytest.raises(ValueError, match=r"names 'rate'.*'ratio'"):
        sq.Explainer(model, BACKGROUND, dependencies={"rate": "a"})
    with pytest.raises(ValueError, match="'ratio' names 'z'"):
        sq.Explainer(model, BACKGROUND, dependencies={"ratio": ["a", "z"]})


@pytest.mark.parametrize(
    "rare", [lambda f: f.b * (1 + (f.a > 90)), lambda f: f.b.mask(f.a > 90, f.c)]
)
def test_a_dependency_of_three_rows_in_a_thousand_is_found_with_those_rows(rare):
    def step(frame):
        return frame.drop(columns="job").assign(b=rare(frame))

    model, rows = engineered(linear_model.Ridge(), step=step), X.sample(1000, replace=True)
    explainer = sq.Explainer(model, BACKGROUND)
    assert explainer(rows).dependencies["b"] == ("b",)
    special = [500, 777, 998]
    rows.iloc[special, 0] = 100.0
    result = explainer(rows)
    worth = twins.interventional_worth(model.predict, rows.iloc[special], BACKGROUND)
    assert "a" in result.dependencies["b"]
    np.testing.assert_allclose(result.values[special], twins.values(worth), atol=1e-10)


@pytest.mark.parametrize("seed", range(4))
def test_a_rule_that_fires_only_on_hybrids_of_one_rare_row(seed):
    def step(rows):
        a, b, c, d = rows.T
        return np.column_stack([a, b, c + 30 * ((d == 77) & (b == 3) & (a > 0)), d])

    rng = np.random.default_rng(seed)
    data = np.column_stack([rng.normal(size=250), rng.integers(0, 5, (250, 3))])
    model = make_pipeline(FunctionTransformer(step), linear_model.Ridge()).fit(data, data[:, 2])
    data[150, [1, 3]] = 0, 77
    result = sq.explain(model, data[:200], data[200:])
    worth = twins.interventional_worth(model.predict, data[[150]], data[200:])
    np.testing.assert_allclose(result.values[[150]], twins.values(worth), atol=1e-10)


def test_without_a_background_a_group_must_hold_a_columns_features():
    model = MODELS["boosting"]()
    with pytest.raises(sq.UnsupportedModelError, match=r"several features.*background.*groups="):
        sq.explain(model, X[:50])
    groups = {"money": list("abcde"), "work": ["f", "job"]}
    players = np.array([0, 0, 0, 0, 0, 1, 2, 1, 0, 0, 0, 1])
    worth = twins.path_dependent_worth(model[-1], engineer(X[:1]), players)
    result = sq.explain(model, X[:50], groups=groups)
    np.testing.assert_allclose(result.values[:1], twins.values(worth), atol=1e-12)
    with pytest.raises(sq.UnsupportedModelError, match=r"too alike.*dependencies=\{'idle'"):
        sq.explain(model, X[:1], groups=groups)
    for declared in (result.dependencies, {"idle": ["job", "f"]}):
        alone = sq.explain(model, X[:1], groups=groups, dependencies=declared)
        np.testing.assert_allclose(alone.values, twins.values(worth), atol=1e-12)


def test_wide_probabilities_are_sampled_with_honest_errors():
    data = RNG.normal(size=(500, 19))

    def step(rows):
        return np.column_stack([rows, rows[:, :4] * rows[:, 4:8]])

    model = make_pipeline(FunctionTransformer(step), linear_model.LogisticRegression())
    model.fit(data, step(data).sum(axis=1) + 4 * RNG.normal(size=500) > 0)
    sampled, exact = (
        sq.explain(model, data[:30], data[-20:], output="response", relative_error=error)
        for error in (0.01, 0)
    )
    assert (sampled.method, exact.method) == ("sampling", "enumeration")
    assert (abs(sampled.values - exact.values) <= 1.96 * sampled.standard_errors).mean() > 0.93


def test_a_mixture_that_the_model_refuses_says_so():
    def step(frame):
        if (frame.a > frame.total).any():
            raise ValueError("a exceeds the total")
        return frame.assign(share=frame.a / frame.total)

    data = pd.DataFrame({"a": X.a, "total": X.a + X.b / 10, "c": X.c})
    model = make_pipeline(FunctionTransformer(step), trees()).fit(data, Y)
    with pytest.raises(ValueError, match=r"(?s)exceeds the total.*mixture.*groups="):
        sq.explain(model, data[:3], data[-20:])
    result = sq.explain(model, data[:3], data[-20:], groups={"both": ["a", "total"]})
    np.testing.assert_allclose(result.outputs, model.predict(data[:3]))


def test_the_guard_sees_credit_on_the_wrong_column():
    form = sq.read_model(linear_model.LinearRegression().fit(X[["a", "b"]].to_numpy(), Y)).form

    def encode(table):
        return table.numbers(np.array([1, 0]), np.float64)

    wrong = sq.Reading(form=form, n_inputs=2, encode=encode, sources=np.arange(2))
    with pytest.raises(sq.AdditivityError, match="credit would go to the wrong"):
        sq.explain(wrong, ROWS[["a", "b"]], BACKGROUND[["a", "b"]])
