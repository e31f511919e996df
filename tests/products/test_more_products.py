"""Polynomial kernels, kernel maps and naive Bayes, against enumeration with the real library."""

import pickle
from fractions import Fraction
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn import naive_bayes as nb
from sklearn.base import clone
from sklearn.decomposition import PCA, KernelPCA
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct, WhiteKernel
from sklearn.kernel_approximation import (
    AdditiveChi2Sampler,
    Nystroem,
    RBFSampler,
    SkewedChi2Sampler,
)
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

import shapquad as sq
from shapquad import budgets
from shapquad.coalitions import rounds
from shapquad.coalitions import scale as coalition_scale
from tests import twins

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 3, size=(70, 7)) * (RNG.random((70, 7)) < 0.7)
NUMBER = X[:, 0] * X[:, 1] - X[:, 2] + np.sin(X[:, 3:].sum(axis=1))
BIT, THREE = np.median(NUMBER) < NUMBER, np.argsort(np.argsort(NUMBER)) * 3 // len(X)
TWO = np.column_stack([NUMBER, X[:, 4] ** 2])
ROWS, BACKGROUND, WEIGHTS = X[:3], X[2:7], np.arange(1.0, 6)
GROUPS, PLAYERS = {"g": [0, 3, 6]}, [0, 1, 2, 0, 3, 4, 0]


def process(kernel):
    return GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None, normalize_y=True)


def features(**options):
    return RBFSampler(n_components=37, random_state=0, **{"gamma": 0.2} | options)


def landmarks(kernel, **options):
    return Nystroem(kernel, n_components=19, random_state=0, **options)


MODELS = {
    "SVR": (SVR(kernel="poly"), NUMBER),
    "SVR of degree 0": (SVR(kernel="poly", degree=0), NUMBER),
    "SVR of degree 1": (SVR(kernel="poly", degree=1, coef0=2.0), NUMBER),
    "SVC": (SVC(kernel="poly", degree=4, coef0=-0.5), BIT),
    "SVC of three": (SVC(kernel="poly", degree=2, decision_function_shape="ovo"), THREE),
    "ridge": (KernelRidge(kernel="polynomial", degree=5.0, gamma=0.05), TWO),
    "process": (process(0.1 * DotProduct(2.0) ** 2 * DotProduct() + WhiteKernel()), NUMBER),
    "linear process": (process(DotProduct()), NUMBER),
    "process with RBF": (process(DotProduct() ** 2 + RBF(2.0)), TWO),
    "PCA and SVR": (make_pipeline(PCA(4), SVR(kernel="poly")), NUMBER),
    "features": (make_pipeline(StandardScaler(), features(), Ridge()), TWO),
    "fast features": (make_pipeline(features(gamma=500.0), LogisticRegression()), THREE),
    "features between": (make_pipeline(PCA(4), features(), PCA(9), Ridge()), NUMBER),
    "skewed": (make_pipeline(SkewedChi2Sampler(random_state=0), Ridge()), NUMBER),
    "additive": (make_pipeline(AdditiveChi2Sampler(), Ridge()), NUMBER),
    "Nystroem": (make_pipeline(landmarks("rbf"), StandardScaler(), LogisticRegression()), BIT),
    "Nystroem chi2": (make_pipeline(landmarks("chi2"), Ridge()), TWO),
    "Nystroem poly": (make_pipeline(landmarks("poly", degree=2, coef0=0.3), Ridge()), NUMBER),
    "Nystroem laplacian": (make_pipeline(landmarks("laplacian"), Ridge()), NUMBER),
    "KernelPCA": (make_pipeline(KernelPCA(9, kernel="rbf"), Ridge()), NUMBER),
    "KernelPCA poly": (make_pipeline(KernelPCA(9, kernel="poly"), Ridge()), TWO),
    **{
        f"{type(model).__name__} of {len(set(y))}": (model, y)
        for model in (
            nb.GaussianNB(),
            nb.BernoulliNB(binarize=1.0),
            nb.MultinomialNB(),
            nb.ComplementNB(norm=True),
            nb.CategoricalNB(),
        )
        for y in (BIT, THREE)
    },
}


def fitted(name, rows=X):
    model, y = MODELS[name]
    return clone(model).fit(rows, y)


def raw_output(model):
    if not hasattr(model, "predict_joint_log_proba"):
        return getattr(model, "decision_function", model.predict)
    if len(model.classes_) == 2:
        return lambda rows: model.predict_joint_log_proba(rows) @ [-1, 1]
    return model.predict_joint_log_proba


def assert_close(found, expected, size):
    assert_allclose(found, expected, rtol=0, atol=1e-11 * max(1.0, abs(size).max()))


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_values_and_interactions(name, is_grouped):
    model, players = fitted(name), PLAYERS if is_grouped else None
    options = {"groups": GROUPS} if is_grouped else {}
    explainer = sq.Explainer(model, BACKGROUND, background_weights=WEIGHTS, **options)
    worth = twins.interventional_worth(raw_output(model), ROWS, BACKGROUND, WEIGHTS, players)
    found = pickle.loads(pickle.dumps(explainer))(ROWS)
    assert (found.method, found.calls_model, found.exact) == ("formula", False, True)
    assert_close(found.values, twins.values(worth), worth)
    assert_close(found.base_values, worth[0], worth)
    for order, index in ((2, sq.Shapley()), (3, sq.BetaShapley(4, 1)), (4, sq.Banzhaf(0.3))):
        subsets = list(combinations(found.feature_names, order))
        pairs = explainer.interactions(ROWS, order, index)
        positions = list(combinations(range(len(found.feature_names)), order))
        expected = twins.values(worth, index, positions)
        assert_close(np.stack([pairs.of(*each) for each in subsets], axis=1), expected, worth)


@pytest.mark.parametrize("name", ["ridge", "features"])
def test_gradients(name):
    model, p = fitted(name), np.array([0.0, 1.0, 0.2, 0.5, 0.9, 0.4, 0.7])
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND)
    present = np.arange(len(worth))[:, None] >> np.arange(7) & 1

    def extension(chances):
        return np.tensordot(np.where(present, chances, 1 - chances).prod(axis=1), worth, 1)

    explainer = sq.Explainer(model, BACKGROUND)
    slopes = [extension(np.where(j, 1, p)) - extension(np.where(j, 0, p)) for j in np.eye(7)]
    found = explainer.gradient(ROWS, p)
    assert_close(found.value, extension(p), worth)
    assert_close(found.values, np.stack(slopes, axis=1), worth)
    assert_close(explainer.credit_curve(ROWS).areas, twins.values(worth), worth)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (make_pipeline(features(), LogisticRegression(C=30)), BIT),
        (make_pipeline(features(), PoissonRegressor(alpha=0.01)), NUMBER**2),
        (make_pipeline(landmarks("poly"), LogisticRegression(max_iter=999)), THREE),
        (nb.GaussianNB(), BIT),
        (nb.CategoricalNB(), THREE),
        (nb.BernoulliNB(), BIT),
    ],
)
def test_responses(monkeypatch, model, y):
    model.fit(X, y)
    predict = getattr(model, "predict_proba", model.predict)
    worth = twins.interventional_worth(predict, ROWS, BACKGROUND)
    expected = twins.values(worth[..., 1] if y is BIT else worth)
    found = sq.explain(model, ROWS, BACKGROUND, output="response")
    assert (found.exact, found.calls_model) == (True, False)
    assert_close(found.values, expected, worth)
    grouped = sq.explain(model, ROWS, BACKGROUND, output="response", groups=GROUPS)
    worth = twins.interventional_worth(predict, ROWS, BACKGROUND, None, PLAYERS)
    assert_close(grouped.values, twins.values(worth[..., 1] if y is BIT else worth), worth)

    monkeypatch.setattr(coalition_scale, "_ALWAYS_EXACT", 0)
    monkeypatch.setattr(rounds, "time_to_enumerate", lambda *given: np.inf)
    sampled = sq.explain(model, ROWS, BACKGROUND, output="response")
    assert abs(sampled.values - expected).max() < 0.05 * abs(expected).max()


@pytest.mark.parametrize("name", ["SVC of three", "fast features", "BernoulliNB of 2"])
def test_sparse_rows_and_small_batches(monkeypatch, name):
    expected = sq.explain(fitted(name), ROWS, BACKGROUND, groups=GROUPS).values
    model = fitted(name, csr_array(X))
    monkeypatch.setattr(budgets, "STEP_NANOSECONDS", 1.0)
    for to_matrix in (csr_array, np.asarray):
        found = sq.explain(model, to_matrix(ROWS), to_matrix(BACKGROUND), groups=GROUPS)
        assert_allclose(found.values, expected, atol=1e-7)


def test_wide_models_are_exact_without_calls():
    wide = np.random.default_rng(1).normal(size=(40, 150))
    y = wide[:, :9].sum(axis=1) > 0
    model = make_pipeline(features(gamma=0.01), LogisticRegression()).fit(wide, y)
    found = sq.explain(model, wide[:2], wide[2:5])
    exact = sq.explain(model, wide[:2], wide[2:5], tolerance=0)
    assert_allclose(found.values, exact.values, atol=1e-13)
    assert_allclose(found.outputs, model.decision_function(wide[:2]), atol=1e-12)
    rough = sq.explain(model, wide[:2], wide[2:5], tolerance=1e-3)
    assert abs(rough.values - exact.values).max() <= rough.error_bound
    bayes = nb.GaussianNB().fit(wide, y)
    found = sq.explain(bayes, wide[:2], wide[2:5], output="response")
    assert (found.method, found.exact) == ("formula", True)
    assert_allclose(found.outputs, bayes.predict_proba(wide[:2])[:, 1], atol=1e-10)


@pytest.mark.parametrize(("degree", "origin"), [(3, 1e6), (12, 0.0), (12, 1e4)])
def test_small_values_keep_their_digits_beside_a_huge_output(degree, origin):
    model = KernelRidge(kernel="poly", degree=degree, gamma=1.0).fit(X[:1, :4] + 1, [1.0])
    model.X_fit_, model.dual_coef_ = np.array([[1.0, -2.0, 3.0, 0.5]]), np.ones(1)
    row, other = origin + np.array([[[1.0, 2.0, -1.0, 3.0]], [[0.5, 0.5, 1.0, 1.0]]])
    hybrids = np.where(np.arange(16)[:, None] >> np.arange(4) & 1, row, other)
    worth = [Fraction(s + 1) ** degree for s in (hybrids @ model.X_fit_[0]).tolist()]
    gains = np.array([[float(each - worth[0])] for each in worth])
    assert_allclose(sq.explain(model, row, other).values, twins.values(gains), rtol=1e-11)


def test_nystroem_without_a_background_drops_factors():
    model = make_pipeline(landmarks("rbf", gamma=0.1), Ridge()).fit(X, NUMBER)
    factors = np.exp(-0.1 * (model[0].components_ - ROWS[:, None]) ** 2)
    expected = model[1].coef_ @ model[0].normalization_ @ sq.product_game(factors)
    assert_allclose(sq.explain(model, ROWS).values, expected, atol=1e-11)


def test_a_constant_column_of_gaussian_bayes_earns_nothing():
    model = nb.GaussianNB().fit(np.column_stack([X, np.full(len(X), 1e3)]), BIT)
    rows, others = (np.column_stack([a, np.full(len(a), c)]) for a, c in ((ROWS, 999), (X, 1e3)))
    assert_allclose(sq.explain(model, rows, others).values[:, -1], 0.0, atol=1e-9)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, csr_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bernoulli_bayes_compares_in_the_rows_own_type(container, dtype):
    rows = container((X.round() / 10).astype(np.float32).astype(dtype))
    model = nb.BernoulliNB(binarize=0.1).fit(rows, BIT)
    assert_allclose(sq.explain(model, rows, rows).outputs, raw_output(model)(rows), atol=1e-10)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_refusals():
    for name in ("SVR", "features", "process with RBF", "GaussianNB of 3"):
        with pytest.raises(ValueError, match="needs a background"):
            sq.explain(fitted(name), ROWS)
    for degree in (2.5, 13):
        with pytest.raises(sq.UnsupportedModelError, match=f"degree {degree}"):
            sq.read_model(KernelRidge(kernel="poly", degree=degree, gamma=0.01).fit(X, NUMBER))
    with pytest.raises(sq.UnsupportedModelError, match="can be infinite"):
        sq.read_model(nb.GaussianNB(priors=[0.0, 1.0]).fit(X, BIT))
    with pytest.raises(ValueError, match="categories 0 to 2"):
        sq.explain(fitted("CategoricalNB of 2"), ROWS + 3, BACKGROUND)
    with pytest.raises(ValueError, match="skewedness"):
        sq.explain(fitted("skewed"), ROWS - 1, BACKGROUND)
    with pytest.raises(ValueError, match="overflows"):
        sq.explain(fitted("SVR"), ROWS * 1e200, BACKGROUND)
    unread = make_pipeline(landmarks("cosine"), Ridge()).fit(X, NUMBER)
    worth = twins.interventional_worth(unread.predict, ROWS, BACKGROUND)
    assert_allclose(sq.explain(unread, ROWS, BACKGROUND).values, twins.values(worth), atol=1e-8)
