"""Wrappers whose members are not all trees. tests/test_matrix.py feeds them every kind of input."""

import pickle
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import ensemble as en
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.releases import is_before
from tests import twins
from tests.readers.sklearn_checks import TARGETS, X

ROWS, BACKGROUND = X[:3] + 0.1, X[20:26]
TREE = DecisionTreeRegressor(max_depth=3, random_state=0)
BAG = {"n_estimators": 3, "bootstrap_features": True, "random_state": 0}
INNER = en.VotingRegressor([("tree", TREE), ("svr", make_pipeline(StandardScaler(), SVR()))])
NESTED = en.VotingRegressor(
    [
        ("line", LinearRegression()),
        ("bag", en.BaggingRegressor(INNER, **BAG)),
        ("tree", TREE),
        ("tariff", PoissonRegressor()),
        ("ridge", KernelRidge(kernel="laplacian")),
    ],
    weights=[1, 2, -1, 3, 0],
)


def fit(model, target, rows=X):
    return clone(model).fit(rows, TARGETS[target])


def total(result):
    return result.base_values + result.values.sum(axis=1)


@pytest.mark.skipif(is_before("sklearn", "1.7"), reason="Bagging cannot fit this member")
def test_a_nested_sum_with_weights_groups_and_triples():
    model, weights = fit(NESTED, "positive"), np.arange(1.0, 7)
    kinds = [type(part.form) for part in sq.read_model(model).form.parts]
    assert kinds.count(sq.TreeEnsemble) == 1
    explainer = sq.Explainer(model, BACKGROUND, background_weights=weights)
    explainer = pickle.loads(pickle.dumps(explainer))
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND, weights)
    assert_allclose(explainer(ROWS).values, twins.values(worth), atol=1e-11)
    assert_allclose(explainer.predict(ROWS), model.predict(ROWS), atol=1e-11)
    triples = explainer.interactions(ROWS, 3)
    assert list(triples.subsets) == list(combinations(range(4), 3))
    assert_allclose(triples.values, twins.values(worth, subsets=triples.subsets), atol=1e-11)

    grouped = sq.explain(model, ROWS, BACKGROUND, groups={"ends": [0, 3]})
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND, None, [0, 1, 2, 0])
    assert_allclose(grouped.values, twins.values(worth), atol=1e-11)


def test_the_gradient_is_banzhaf_s_value():
    model = fit(MultiOutputRegressor(INNER), "two reals")
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND)
    gradient = sq.Explainer(model, BACKGROUND).gradient(ROWS, 0.3)
    assert_allclose(gradient.values, twins.values(worth, sq.Banzhaf(0.3)), atol=1e-11)


def test_without_a_background_kernel_members_drop_their_factors():
    model = fit(MultiOutputRegressor(SVR()), "two reals")
    result, members = sq.explain(model, ROWS), [sq.explain(m, ROWS) for m in model.estimators_]
    assert result.game == "factor-dropping"
    assert_allclose(result.values, np.stack([m.values for m in members], axis=-1), atol=1e-13)


@pytest.mark.filterwarnings("ignore:Label not")
def test_a_label_that_never_occurs_is_no_mix_of_kinds():
    model = fit(OneVsRestClassifier(SVC()), "tags")
    result = sq.explain(model, ROWS)
    assert result.game == "factor-dropping"
    assert_allclose(total(result), model.decision_function(ROWS), atol=1e-11)


def test_a_mix_of_kinds_asks_for_a_background():
    with pytest.raises(ValueError, match="trees and linear or kernel models, so it needs a back"):
        sq.explain(fit(INNER, "real"), ROWS)


def test_the_parts_share_the_tolerance():
    wide = np.random.default_rng(0).normal(size=(150, 60))
    model = fit(en.BaggingRegressor(SVR(), n_estimators=4, random_state=0), "real", wide)
    rough, exact = (sq.explain(model, wide[:3], tolerance=t) for t in (1e-3, 0))
    assert exact.error_bound == 0
    assert 0 < abs(rough.values - exact.values).max() <= rough.error_bound <= 1e-3 * (1 + 1e-12)


def test_rescaled_probabilities_are_each_member_s_own():
    model = clone(MultiOutputClassifier(LogisticRegression())).fit(X, TARGETS["tags"][:, :2])
    result = sq.explain(model, ROWS, BACKGROUND, output="response")
    for output, member in enumerate(model.estimators_):
        own = sq.explain(member, ROWS, BACKGROUND, output="response")
        assert_allclose(result.values[..., output], own.values, atol=1e-13)


def test_several_tariffs_split_exactly_with_an_exposure():
    model = MultiOutputRegressor(PoissonRegressor()).fit(X, np.exp(TARGETS["two reals"] / 4))
    exposure = np.array([0.5, 1, 2])
    result = sq.explain(model, ROWS, BACKGROUND, output="response", offset=np.log(exposure))
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND)
    assert result.exact
    assert_allclose(result.values, twins.values(worth) * exposure[:, None, None], atol=1e-11)


def test_one_vs_one_scores_are_named_as_pairs():
    member = SVC(decision_function_shape="ovo")
    bag = fit(en.BaggingClassifier(member, **BAG), "three")
    result = sq.explain(bag, ROWS, BACKGROUND)
    assert result.output_names == ["a vs b", "a vs c", "b vs c"]
    assert_allclose(total(result), bag.decision_function(ROWS), atol=1e-11)
    names = sq.Explainer(fit(MultiOutputClassifier(member), "two labels")).output_names
    assert names == ["y0=0 vs 1", "y0=0 vs 2", "y0=1 vs 2", "y1=1"]


def test_members_share_one_sparse_copy_of_wide_rows():
    rows = sparse.random_array((150, 20_000), density=0.001, format="csr", rng=0)
    model = fit(OneVsRestClassifier(LogisticRegression()), "three", rows)
    assert sq.read_model(model).form.n_features == 20_000
    result = sq.explain(model, rows[:3], rows[3:9])
    assert_allclose(total(result), model.decision_function(rows[:3]), atol=1e-11)
