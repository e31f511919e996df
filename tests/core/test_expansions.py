"""Faith-Shap, Shapley-Taylor and Faith-Banzhaf, against their definitions."""

import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor, VotingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVR

import shapquad as sq
from shapquad.coalitions import plans, rounds
from shapquad.coalitions import scale as coalition_scale
from tests import twins

INDICES = [sq.FaithShap(), sq.ShapleyTaylor(), sq.FaithBanzhaf()]
WIDE = np.random.default_rng(0).normal(size=(120, 11))
X = WIDE[:, :6]
Y = X[:, 0] * X[:, 1] + X[:, 2] * (X[:, 3] > 0) + X[:, 4] - X[:, 5]
ROWS, BACKGROUND = X[:3], X[10:15]
FOREST = RandomForestRegressor(3, max_depth=7, random_state=0)
BOOSTED = GradientBoostingClassifier(n_estimators=8, max_depth=4, random_state=0)
MODELS = {
    "trees": FOREST,
    "kernel": SVR(),
    "polynomial": SVR(kernel="poly", coef0=1.0),
    "sum": VotingRegressor([("a", FOREST), ("b", SVR()), ("c", Ridge())]),
    "mixed": make_pipeline(PolynomialFeatures(3), Ridge()),
    "called": KNeighborsRegressor(),
    "enumerated response": BOOSTED,
    "series response": LogisticRegression(),
}


@cache
def explainer_and_worth(name):
    if "response" in name:
        model = MODELS[name].fit(X, Y > 0)
        worth = twins.interventional_worth(lambda r: model.predict_proba(r)[:, 1], ROWS, BACKGROUND)
        return sq.Explainer(model, BACKGROUND, output="response"), worth
    if name == "path-dependent":
        return sq.Explainer(FOREST.fit(X, Y)), twins.path_dependent_worth(FOREST, ROWS)
    model = MODELS[name].fit(X, Y)
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND)
    return sq.Explainer(model, BACKGROUND), worth


def on_subsets(found, subsets):
    return np.stack([found.of(*(f"x{j}" for j in subset)) for subset in subsets], axis=1)


@pytest.mark.parametrize("index", INDICES, ids=repr)
@pytest.mark.parametrize("name", [*MODELS, "path-dependent"])
def test_values_follow_the_definition(name, index):
    explainer, worth = explainer_and_worth(name)
    for order in (1, 2, 3, 5):
        subsets, expected = twins.expansion(worth, order, index)
        found = explainer.interactions(ROWS, order, index)
        assert found.exact
        assert_allclose(on_subsets(found, subsets), expected, atol=1e-10)
        if index.is_efficient:
            assert_allclose(found.base_values + found.values.sum(axis=1), worth[-1], atol=1e-10)
    assert_allclose(explainer(ROWS, index).values, twins.expansion(worth, 1, index)[1], atol=1e-10)


@pytest.mark.parametrize("index", INDICES, ids=repr)
def test_dropped_factors_follow_the_definition(index):
    """This many columns take the short cut for dense kernels at order 1."""
    centres, row = np.split(np.random.default_rng(1).normal(size=(21, 16)), [20])
    centres[:, 6:] = row[:, 6:]  # whose players are null
    factors = np.exp(-0.02 * (centres - row)[:, :6] ** 2)
    present = np.arange(64)[:, None, None] >> np.arange(6) & 1
    worth = np.where(present, factors, 1.0).prod(axis=2).sum(axis=1, keepdims=True)
    subsets, expected = twins.expansion(worth, 3, index)
    found = sq.Explainer(sq.ProductModel(centres, np.ones(20), gamma=0.02)).interactions(
        row, 3, index
    )
    assert_allclose(on_subsets(found, subsets), expected, atol=1e-11)


@pytest.mark.parametrize("index", INDICES, ids=repr)
@pytest.mark.parametrize("is_called", [False, True])
def test_sampled_values_lie_within_their_errors(monkeypatch, is_called, index):
    monkeypatch.setattr(coalition_scale, "_ALWAYS_EXACT", 0)
    monkeypatch.setattr(rounds, "time_to_enumerate", lambda *given: np.inf)
    monkeypatch.setattr(rounds, "calls_to_enumerate", lambda *given: np.inf)
    monkeypatch.setattr(plans, "MOST_CALLS", 4096)
    model = GradientBoostingClassifier(n_estimators=20, max_depth=4, random_state=0)
    model.fit(WIDE, WIDE.sum(axis=1) + Y > 0)

    def probability(rows):
        return model.predict_proba(rows)[:, 1]

    given, options = (probability, {}) if is_called else (model, {"output": "response"})
    explainer = sq.Explainer(given, WIDE[10:15], relative_error=0.05, **options)
    found = explainer.interactions(WIDE[:2], 3, index)
    worth = twins.interventional_worth(probability, WIDE[:2], WIDE[10:15])
    subsets, expected = twins.expansion(worth, 3, index)
    assert (found.method, found.subsets) == ("sampling", subsets)
    assert (abs(found.values - expected) <= 3 * found.standard_errors + 1e-9).mean() > 0.93


@pytest.mark.parametrize("index", INDICES, ids=repr)
def test_results(index):
    explainer, worth = explainer_and_worth("trees")
    found = pickle.loads(pickle.dumps(explainer.interactions(ROWS, 2, index)))
    assert (found.index, repr(index)) == (index, f"{type(index).__name__}()")
    assert "sizes 1 to 2" in repr(found)
    assert "k-SII" not in repr(found)
    assert_allclose(found.to_matrix().sum(axis=(1, 2)), found.values.sum(axis=1))
    best = explainer.strongest_interactions(ROWS, 2, index, top=3)
    assert (best.index, best.subsets) == (index, found.strongest(3).subsets)
    assert_allclose(best.strengths, found.strongest(3).strengths)
    assert_allclose(explainer.credit_curve(ROWS, index).areas, twins.expansion(worth, 1, index)[1])
    plain = sq.Shapley() if index.is_efficient else sq.Banzhaf()
    assert_allclose(sq.product_game(X[0], index=index), sq.product_game(X[0], index=plain))
    with pytest.raises(ValueError, match="all sizes up to the order by itself"):
        explainer.interactions(ROWS, 2, index, aggregate=True)
