"""CatBoost's combinations of labels, numbers and one-hot columns, alone and behind other steps."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import shapquad as sq
from tests import twins

catboost = pytest.importorskip("catboost")

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.choice(list("vwxyz"), (600, 3)), columns=list("pqr"))
X["flag"], X["size"] = RNG.choice(["no", "yes"], len(X)), RNG.normal(size=len(X))
Y = (X.p == X.q) * 3.0 + X.r.isin(["v", "w"]) * np.sign(X["size"]) + (X.p < "x") * (X.flag == "no")
ROWS, BACKGROUND = X[:3], X[-6:]


def booster(kind=catboost.CatBoostRegressor):
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1, "model_size_reg": 0}
    return kind(
        iterations=30, max_ctr_complexity=4, cat_features=("p", "q", "r", "flag"), **options
    )


def tidy(frame):
    return frame.assign(p=frame.p.str.upper(), size=frame["size"] * 2)


def passing_on():
    step = make_column_transformer(("passthrough", list(X)), verbose_feature_names_out=False)
    return step.set_output(transform="pandas")


MAKERS = {
    "alone": booster,
    "own step": lambda: make_pipeline(FunctionTransformer(tidy), booster()),
    "known step": lambda: make_pipeline(passing_on(), booster()),
    "vote": lambda: VotingRegressor([("one", booster()), ("two", booster().set_params(depth=3))]),
    "mixing step": lambda: make_pipeline(
        FunctionTransformer(lambda f: f.assign(size=f["size"] + (f.q == "v"))), booster()
    ),
}


@cache
def fitted(name):
    return MAKERS[name]().fit(X, Y)


@pytest.mark.parametrize("name", MAKERS)
def test_raw_values_are_exact_against_a_background(name):
    model = fitted(name)
    combined = [set(own) for own in sq.read_model(fitted("alone")).inputs.combined.values()]
    assert all(any(member in own for own in combined) for member in (3, 4))
    result = sq.explain(model, ROWS, BACKGROUND)
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND)
    assert (result.exact, result.method) == (True, "formula")
    assert_allclose(result.values, twins.values(worth), atol=1e-10)


def test_probabilities_are_exact():
    model = booster(catboost.CatBoostClassifier).fit(X, Y.gt(0.5) * 1)
    result = sq.explain(model, ROWS, BACKGROUND, output="response")
    worth = twins.interventional_worth(lambda r: model.predict_proba(r)[:, 1], ROWS, BACKGROUND)
    assert result.exact
    assert result.dependencies is None
    assert_allclose(result.values, twins.values(worth), atol=1e-10)


@pytest.mark.parametrize("name", ["own step", "known step"])
@pytest.mark.parametrize("n_rows", [1, 50])
def test_without_a_background_steps_leave_catboosts_own_values(name, n_rows):
    model = fitted(name)
    expected = sq.explain(model[-1], model[0].transform(X[:n_rows]))
    result = sq.explain(model, X[:n_rows])
    assert not result.exact
    assert_allclose(result.values, expected.values, atol=1e-12)


def test_a_combination_is_listed_under_all_its_columns():
    model = fitted("own step")
    found = [sq.explain(model, X[:50], other).dependencies for other in (None, BACKGROUND)]
    for dependencies in found:
        assert all(set(name.split(" & ")) == set(own) for name, own in dependencies.items())
        for background in (None, BACKGROUND):
            declared = sq.explain(model, ROWS, background, dependencies=dependencies)
            assert_allclose(declared.values, sq.explain(model, ROWS, background).values, atol=1e-12)


def test_large_backgrounds_and_gradients_share_combinations_and_say_so():
    model = fitted("alone")
    assert not sq.explain(model, ROWS, pd.concat([X, X])).exact
    explainer = sq.Explainer(model, BACKGROUND)
    gradient = explainer.gradient(ROWS, 1.0)
    assert not gradient.exact
    assert_allclose(gradient.value, model.predict(ROWS))
    assert explainer(ROWS).exact


def test_groups_within_and_across_combinations_are_exact():
    groups = {"one": ["p", "size"], "two": ["q", "flag"]}
    own, by_hybrids = (
        sq.explain(fitted(name), ROWS, BACKGROUND, groups=groups)
        for name in ("alone", "known step")
    )
    assert own.exact
    assert_allclose(own.values, by_hybrids.values, atol=1e-10)
