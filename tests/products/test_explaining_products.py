"""Kernel and linear models through the public explainer."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR

import shapquad as sq
from tests import twins
from tests.products.product_checks import dropping_worth

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": rng.normal(40, 10, 120),
        "region": rng.choice(list("abcdefghijklmnopqrst"), 120),
        "power": rng.gamma(3, 30, 120),
        "fuel": rng.choice(["petrol", "diesel"], 120),
    }
)
CLAIMS = rng.poisson(FRAME["power"] / 50 + (FRAME["region"] < "g"))
CLASSES = np.array(["none", "one", "more"])[np.minimum(CLAIMS, 2)]
NUMBERS = pd.DataFrame(rng.normal(size=(120, 4)), columns=list("wxyz"))


def pipeline(model, y, sparse_threshold=0.0):
    columns = make_column_transformer(
        (OneHotEncoder(), ["region", "fuel"]),
        (StandardScaler(), ["age", "power"]),
        sparse_threshold=sparse_threshold,
    )
    return make_pipeline(columns, model).fit(FRAME, y)


@pytest.mark.parametrize("sparse_threshold", [0.0, 1.0])
@pytest.mark.parametrize(
    ("model", "y", "method", "output"),
    [
        (SVR(), CLAIMS, "predict", "raw"),
        (SVC(decision_function_shape="ovo"), CLASSES, "decision_function", "raw"),
        (LogisticRegression(), CLASSES, "decision_function", "raw"),
        (PoissonRegressor(alpha=0.01), CLAIMS, "predict", "response"),
    ],
    ids=["SVR", "SVC", "logistic", "Poisson"],
)
def test_pipelines_in_their_raw_columns(model, y, method, output, sparse_threshold):
    fitted = pipeline(model, y, sparse_threshold)
    rows, background = FRAME[:3], FRAME[50:56]
    worth = twins.interventional_worth(getattr(fitted, method), rows, background)
    explainer = pickle.loads(pickle.dumps(sq.Explainer(fitted, background, output=output)))
    result = explainer(rows)
    assert result.exact
    assert result.feature_names == list(FRAME)
    assert_allclose(result.values, twins.values(worth), atol=1e-11)
    assert_allclose(result.base_values, worth[0], atol=1e-11)
    pairs = explainer.interactions(rows, index=sq.Banzhaf())
    if pairs.subsets:
        assert_allclose(pairs.values, twins.values(worth, sq.Banzhaf(), pairs.subsets), atol=1e-11)


def test_exposure_multiplies_a_tariff():
    explainer = sq.Explainer(pipeline(PoissonRegressor(), CLAIMS), FRAME, output="response")
    exposure = np.array([0.5, 2.0])
    scaled = explainer(FRAME[:2], offset=np.log(exposure))
    assert_allclose(scaled.values, explainer(FRAME[:2]).values * exposure[:, None])


@pytest.mark.parametrize("y", [CLAIMS > 1, CLASSES], ids=["binary", "multiclass"])
@pytest.mark.parametrize("model", [LogisticRegression(), SGDClassifier("log_loss", random_state=0)])
def test_probabilities(model, y):
    model.fit(NUMBERS, y)
    result = sq.explain(model, NUMBERS[:5], NUMBERS[5:30], output="response")
    totals = (result.values.sum(axis=1) + result.base_values).reshape(5, -1)
    assert_allclose(totals, model.predict_proba(NUMBERS[:5])[:, -totals.shape[1] :], atol=1e-9)
    worth = twins.interventional_worth(model.predict_proba, NUMBERS[:5], NUMBERS[5:30])
    expected = twins.values(worth)[..., -totals.shape[1] :]
    assert_allclose(result.values.reshape(expected.shape), expected, atol=1e-11)
    assert result.exact


def test_groups_and_frames_in_another_order():
    model = SVR().fit(NUMBERS, CLAIMS)
    worth = dropping_worth(sq.read_model(model).form, NUMBERS[:3].to_numpy(), [0, 1, 0, 2])
    rows = pl.DataFrame({name: NUMBERS[name][:3].to_numpy() for name in "zyxw"})
    result = sq.explain(model, rows, groups={"both": ["w", "y"]})
    positions = [result.feature_names.index(name) for name in ("both", "x", "z")]
    assert result.game == "factor-dropping"
    assert_allclose(result.values[:, positions], twins.values(worth)[..., 0], atol=1e-12)


def test_text():
    words = [f"word{i}" for i in range(400)]
    texts = [" ".join(np.random.default_rng(i).choice(words, 12)) for i in range(80)]
    X = TfidfVectorizer().fit_transform(texts)
    model = SVC().fit(X, np.arange(80) % 2)
    result = sq.explain(model, X[:2], X[10:13], sparse=True)
    assert sparse.issparse(result.values)
    assert result.values.nnz <= 2 * 4 * 12
    assert_allclose(result.values.sum(axis=1) + result.base_values, model.decision_function(X[:2]))


def test_the_bound_is_reported_and_threads_change_nothing():
    X, y = load_breast_cancer(return_X_y=True)
    model = make_pipeline(StandardScaler(), SVC()).fit(X, y)
    exact, default, loose = (
        sq.explain(model, X[:40], tolerance=t, n_jobs=1) for t in (0, None, 1e-3)
    )
    assert exact.error_bound == 0 < default.error_bound < 1e-13
    assert_allclose(default.values, exact.values, atol=1e-13)
    assert 0 < abs(loose.values - exact.values).max() <= loose.error_bound <= 1.0001e-3
    assert_array_equal(sq.explain(model, X[:40], n_jobs=3).values, default.values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(
    "model",
    [
        KernelRidge(),
        KernelRidge(kernel="rbf", gamma=1e-5),
        KernelRidge(kernel="laplacian"),
        KernelRidge(kernel="chi2", gamma=0.01),
        GaussianProcessRegressor(RBF(300.0), optimizer=None, alpha=0.1),
        SVC(),
        Ridge(),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_the_guard_accepts_unscaled_data_of_any_type(model, dtype):
    X, y = load_breast_cancer(return_X_y=True)
    X = (10 * X[:150]).astype(dtype)
    result = sq.explain(model.fit(X, y[:150]), X[:40], X[40:42])
    assert np.isfinite(result.values).all()


@pytest.mark.parametrize("model", [SVR(), Ridge()])
def test_the_guard_catches_a_misreading(model):
    reading = sq.read_model(model.fit(NUMBERS, CLAIMS))
    other = sq.read_model(model.fit(NUMBERS, CLAIMS + 1e-4))
    with pytest.raises(sq.AdditivityError):
        sq.explain(replace(reading, form=other.form), NUMBERS[:3], NUMBERS[3:6])


def test_a_model_with_its_own_kernel():
    def cauchy(row, centres):
        return 1 / (1 + (row - centres) ** 2)

    X = NUMBERS.to_numpy()
    model = sq.ProductModel(X[:9], np.arange(9.0), cauchy, intercept=1)
    explainer, expected = sq.Explainer(model), twins.values(dropping_worth(model, X[9:12]))[..., 0]
    assert_allclose(explainer(X[9:12]).values, expected, atol=1e-13)
    kept = explainer.interactions(X[9:12], order=3, aggregate=True)
    assert_allclose(kept.values.sum(axis=1), expected.sum(axis=1))


def test_centres_in_a_frame_name_the_features():
    model = sq.ProductModel(NUMBERS[:9], np.arange(9.0), gamma=[0.1, 0.2, 0.3, 0.4])
    backwards = NUMBERS[list("zyxw")]
    assert_array_equal(
        sq.explain(model, backwards).values[:, ::-1], sq.explain(model, NUMBERS).values
    )
    with pytest.raises(ValueError, match="feature names"):
        model + sq.ProductModel(backwards[:1], [1.0])


def test_labels_in_another_order_are_refused():
    centres = pd.DataFrame([[0.0, 1.0], [2.0, 3.0]], columns=["a", "b"])
    gamma, coefficients = pd.Series({"a": 1.0, "b": 2.0}), pd.Series([1.0, -1.0])
    model = sq.ProductModel(centres, coefficients, gamma=gamma)
    np.testing.assert_allclose(sq.explain(model, centres[:1]).totals, 1 - np.exp(-12))
    for call in (
        lambda: sq.ProductModel(centres, coefficients, gamma=gamma[::-1]),
        lambda: sq.ProductModel(centres, coefficients[::-1]),
        lambda: sq.product_game(centres, gamma[::-1]),
        lambda: sq.product_game(centres, centres[::-1]),
    ):
        with pytest.raises(ValueError, match="same order"):
            call()


@pytest.mark.parametrize("kind", ["dense", "sparse", "function"])
def test_a_gradient_keeps_a_tiny_factor_that_a_huge_one_makes_up_for(kind):
    rates, row = np.r_[1.0, -1.0, np.full(10, 0.1)], np.r_[40.0, 40.0, np.ones(10)][None]
    zeros = np.zeros_like(row)
    if kind == "function":
        model = sq.ProductModel(zeros, [1.0], lambda x, centres: np.exp(rates * (x - centres)))
        explainer = sq.Explainer(model)
    else:
        model = PoissonRegressor().fit(np.eye(12), np.ones(12))
        model.coef_, model.intercept_ = rates, 0.0
        background = sparse.csr_array(zeros) if kind == "sparse" else zeros
        explainer = sq.Explainer(model, background, output="response")
    found = explainer.gradient(row, 1.0)
    assert_allclose(found.value, np.e, rtol=1e-13)
    assert_allclose(found.values, np.e * (1 - np.exp(-rates * row)), rtol=1e-13)


def _loose_offset(tolerance):
    X = np.random.default_rng(0).normal(size=(60, 30))
    model = PoissonRegressor(alpha=0.01).fit(X, np.exp(0.15 * X.sum(axis=1)))
    return sq.explain(model, X[:20], X[20:30], output="response", tolerance=tolerance, offset=18.0)


def _loose_aggregate(tolerance):
    explainer = sq.Explainer(sq.ProductModel(np.zeros((1, 100)), [1.0]), tolerance=1e3 * tolerance)
    rows = np.ones((12, 100)) * np.geomspace(0.01, 3, 12)[:, None]
    return explainer.interactions(rows, 3, aggregate=True)


@pytest.mark.parametrize("explain", [_loose_offset, _loose_aggregate])
def test_the_error_bound_covers_what_multiplies_the_values(explain):
    rough, exact = explain(1e-4), explain(0)
    assert 1e-4 < abs(rough.values - exact.values).max() <= rough.error_bound
    assert exact.error_bound == 0


def test_a_loss_takes_no_quadrature_whose_error_it_could_multiply():
    X, y = NUMBERS.to_numpy(), np.full(3, 1e7)
    model = SVR(gamma=0.2).fit(X, X[:, 0] * X[:, 1])
    found = sq.explain(model, X[:3], X[3:8], output="log_loss", tolerance=0.1, y=y)
    worth = twins.interventional_worth(lambda rows: (model.predict(rows) - 1e7) ** 2, X[:3], X[3:8])
    assert_allclose(found.values, twins.values(worth), rtol=0, atol=1e-14 * worth.max())
    assert found.error_bound == 0


def test_huge_values_that_cancel_pass_the_guard():
    model = PoissonRegressor().fit(np.eye(2), np.ones(2))
    model.coef_, model.intercept_ = np.array([1.0, -1.0]), 0.1
    found = sq.explain(model, [[25.3, 25.0]], np.zeros((1, 2)), output="response")
    up, down = np.exp([25.3, -25.0])
    expected = np.exp(0.1) * np.array([[(up - 1) * (1 + down), (down - 1) * (1 + up)]]) / 2
    assert_allclose(found.values, expected, rtol=1e-13)
