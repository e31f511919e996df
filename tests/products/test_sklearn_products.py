import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model as lm
from sklearn import svm
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process import kernels as gp
from sklearn.kernel_ridge import KernelRidge

import shapquad as sq
from shapquad.data import as_table
from shapquad.models.links import NoResponse
from tests import twins
from tests.products.product_checks import INDICES, dense, game_of, multilinear, solve

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.random((60, 4)) * (rng.random((60, 4)) < 0.7) * 2
NUMBER = X[:, 0] * X[:, 1] + np.sin(3 * X[:, 2]) + X[:, 3] + 5
TARGETS = {
    "number": NUMBER,
    "column": NUMBER[:, None],
    "two": np.c_[NUMBER, 10 * X[:, 1]],
    "binary": np.where(np.median(NUMBER) < NUMBER, "yes", "no"),
    "four": np.array(list("dbca"))[np.argsort(np.argsort(NUMBER)) // 15],
    "labels": (X[:, :2] > 0.5).astype(int),
}
ROWS, BACKGROUND, WEIGHTS = X[:3] + 0.1 * np.eye(3, 4), X[10:14], np.array([1.0, 2, 3, 4])


def process(kernel, **options):
    return GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None, **options)


ARD = gp.RBF([0.5, 1, 2, 4])
MODELS = [
    (svm.SVC(), "binary"),
    (svm.SVC(), "four"),
    (svm.NuSVC(gamma=2.0), "binary"),
    (svm.NuSVC(gamma="auto", decision_function_shape="ovo"), "four"),
    (svm.SVC(kernel="linear"), "binary"),
    (svm.SVC(kernel="linear"), "four"),
    (svm.SVR(), "number"),
    (svm.SVR(kernel="linear"), "number"),
    (svm.NuSVR(), "number"),
    (svm.OneClassSVM(), "number"),
    (svm.LinearSVC(), "four"),
    (svm.LinearSVC(fit_intercept=False), "binary"),
    (svm.LinearSVR(), "number"),
    (KernelRidge(), "two"),
    (KernelRidge(kernel="rbf"), "column"),
    (KernelRidge(kernel="laplacian", gamma=0.7), "two"),
    (lm.LinearRegression(), "column"),
    (lm.LinearRegression(), "two"),
    (lm.Ridge(), "column"),
    (lm.Lasso(0.01), "number"),
    (lm.Lasso(0.01), "column"),
    (lm.SGDRegressor(random_state=0), "number"),
    (lm.SGDOneClassSVM(random_state=0), "number"),
    (lm.RidgeClassifier(), "binary"),
    (lm.RidgeClassifier(), "labels"),
    (lm.Perceptron(), "four"),
    (lm.LogisticRegression(), "binary"),
    (lm.LogisticRegression(), "four"),
    (lm.TweedieRegressor(power=0), "number"),
]
DENSE_MODELS = [
    (svm.SVR(epsilon=100), "number"),  # no support vectors
    (KernelRidge(kernel="chi2", gamma=0.5), "number"),
    (KernelRidge(kernel=2 * ARD), "number"),
    (lm.BayesianRidge(), "number"),
    (lm.ARDRegression(), "number"),
    (lm.HuberRegressor(), "number"),
    (lm.MultiTaskLasso(0.01), "two"),
    (GaussianProcessRegressor(), "number"),
    (GaussianProcessRegressor(2 * ARD + gp.WhiteKernel(), normalize_y=True), "number"),
    (process(ARD, normalize_y=True), "two"),
    (process(ARD, normalize_y=True), "column"),
    (process(3 * ARD + gp.RBF(0.3) * gp.RBF(2) + 0.5), "two"),
    (process((2 * ARD + gp.WhiteKernel()) ** 0.5 + (gp.RBF() + ARD + 1) ** 3), "number"),
    (process(gp.Matern(0.7, nu=np.inf) * (gp.WhiteKernel() + 2)), "number"),
    (
        process(
            gp.PairwiseKernel(0.4, metric="laplacian") * gp.PairwiseKernel(metric="chi2") * ARD
        ),
        "number",
    ),
    (process(gp.WhiteKernel()), "number"),
    (GaussianProcessClassifier(2 * ARD, optimizer=None), "binary"),
]


def raw_output(model):
    if isinstance(model, GaussianProcessClassifier):
        if not hasattr(model, "latent_mean_and_variance"):
            pytest.skip("needs scikit-learn 1.7")
        return lambda rows: model.latent_mean_and_variance(rows)[0]
    if hasattr(model, "decision_function_shape"):
        model = pickle.loads(pickle.dumps(model)).set_params(decision_function_shape="ovo")
    return getattr(model, "decision_function", model.predict)


def assert_exact(reading, predict, to_matrix=np.asarray):
    worth = twins.interventional_worth(predict, ROWS, BACKGROUND, WEIGHTS)
    assert reading.form.has_output_axis == (worth.ndim == 3)
    tolerance = 1e-9 * max(1, abs(worth).max())
    assert_allclose(reading.own_output(as_table(to_matrix(ROWS))), worth[-1], atol=tolerance)
    worth = worth.reshape(16, 3, -1)
    game = game_of(pickle.loads(pickle.dumps(reading)), to_matrix(BACKGROUND), WEIGHTS)
    rows = reading.encode(as_table(to_matrix(ROWS)))
    assert_allclose(game.base_value, worth[0, 0], atol=tolerance)
    assert_allclose(game.predict(rows), worth[-1], atol=tolerance)
    assert_allclose(solve(game, rows)[0], twins.values(worth), atol=tolerance)
    probabilities = np.linspace(0, 1, 12).reshape(3, 4)
    value = game.gradient(rows, probabilities)[0]
    assert_allclose(value, multilinear(worth, probabilities), atol=tolerance)


@pytest.mark.parametrize(("model", "target"), MODELS + DENSE_MODELS, ids=str)
def test_agrees_with_enumeration(model, target):
    model = clone(model).fit(X, TARGETS[target])
    for to_matrix in (np.asarray, sparse.csr_array):
        assert_exact(sq.read_model(model), raw_output(model), to_matrix)


@pytest.mark.parametrize(("model", "target"), MODELS, ids=str)
def test_models_fitted_on_sparse_rows(model, target):
    model = clone(model).fit(sparse.csr_matrix(X), TARGETS[target])
    for to_matrix in (np.asarray, sparse.csr_array):
        assert_exact(sq.read_model(model), raw_output(model), to_matrix)


def test_sparsified_coefficients():
    model = lm.LogisticRegression().fit(X, TARGETS["binary"]).sparsify()
    assert_exact(sq.read_model(model), model.decision_function)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "model",
    [lm.PoissonRegressor(alpha=0.01), lm.GammaRegressor(alpha=0), lm.TweedieRegressor(power=1.5)],
)
def test_log_links_on_both_scales(model, to_matrix):
    model = clone(model).fit(X, np.exp(NUMBER - 4))
    reading = sq.read_model(model)
    assert_exact(reading, lambda rows: np.log(model.predict(rows)), to_matrix)
    assert_exact(reading.exact_response, model.predict, to_matrix)
    assert_allclose(reading.link(reading.own_output(as_table(ROWS))), model.predict(ROWS))

    players = [1, 0, 1, 2]
    worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND, WEIGHTS, players)
    game = game_of(reading.exact_response, to_matrix(BACKGROUND), WEIGHTS, players)
    for index in INDICES:
        for order in (1, 2, 3):
            values, subsets = solve(game, to_matrix(ROWS), index, order)
            assert_allclose(values[..., 0], twins.values(worth, index, subsets), atol=1e-11)


@pytest.mark.parametrize("n_outliers", [1, 4])
def test_a_log_link_whose_background_predictions_underflow(n_outliers):
    model = lm.PoissonRegressor(alpha=0.01).fit(X, NUMBER)
    background = BACKGROUND.copy()
    background[:n_outliers, 0] = -99_999
    worth = twins.interventional_worth(model.predict, ROWS, background)
    values = solve(game_of(sq.read_model(model).exact_response, background), ROWS)[0]
    assert_allclose(values[..., 0], twins.values(worth), rtol=1e-9)


def test_a_log_link_with_many_large_effects_and_a_huge_intercept():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(5, 200)) + 2000
    model = lm.PoissonRegressor().fit(rows - 2000, np.arange(5))
    model.coef_, model.intercept_ = np.full(200, 0.5), -200_000.0
    game = game_of(sq.read_model(model).exact_response, rows[1:])
    games = sq.product_game(np.exp(0.5 * (rows[0] - rows[1:])))
    expected = model.predict(rows[1:]) @ games / 4
    assert_allclose(solve(game, rows[:1])[0][0, :, 0], expected, rtol=1e-9)
    with pytest.raises(ValueError, match="overflows"):
        solve(game, rows[:1] * 2)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_linear_groups_interactions_and_background_weights(to_matrix):
    linear = lm.LinearRegression().fit(X, TARGETS["two"])
    poisson = lm.PoissonRegressor().fit(X, NUMBER)
    players = [3, 0, 3, 1]  # player 2 has no column
    for reading, model in (
        (sq.read_model(linear), linear),
        (sq.read_model(poisson).exact_response, poisson),
    ):
        game = game_of(reading, to_matrix(BACKGROUND), WEIGHTS, players)
        values, subsets = solve(game, to_matrix(ROWS), n_threads=2)
        assert subsets == [(0,), (1,), (3,)]
        worth = twins.interventional_worth(model.predict, ROWS, BACKGROUND, WEIGHTS, players)
        assert_allclose(values, twins.values(worth.reshape(16, 3, -1), None, subsets), atol=1e-11)
    assert solve(game_of(linear, BACKGROUND), ROWS, order=2)[0].shape == (3, 0, 2)


@pytest.mark.parametrize("target", ["binary", "four"])
@pytest.mark.parametrize(
    "model",
    [
        lm.LogisticRegression(),
        lm.SGDClassifier("log_loss", random_state=0),
        lm.SGDClassifier("modified_huber", random_state=0),
    ],
)
def test_classifier_links(model, target):
    model = clone(model).fit(X, TARGETS[target])
    reading = sq.read_model(model)
    if getattr(model, "loss", "") == "modified_huber" and target == "four":
        assert isinstance(reading.link, NoResponse)
        return
    expected = model.predict_proba(X)[:, -len(reading.output_names) :]
    assert_allclose(reading.link(model.decision_function(X).reshape(60, -1)), expected, atol=1e-12)
    assert reading.classes == tuple(model.classes_)


def test_scores_have_no_response_and_pairs_are_named():
    for model in (svm.LinearSVC(), lm.SGDClassifier(), GaussianProcessClassifier(), svm.SVC()):
        reading = sq.read_model(model.fit(X, TARGETS["binary"]))
        assert isinstance(reading.link, NoResponse)
        assert reading.output_names == ("yes",)
    model = svm.SVC().fit(X, TARGETS["four"])
    assert sq.read_model(model).output_names[:4] == ("a vs b", "a vs c", "a vs d", "b vs c")
    assert model.decision_function_shape == "ovr"


def test_without_a_background_an_absent_factor_is_one():
    model = svm.SVR(gamma=0.5).fit(X, NUMBER)
    factors = np.exp(-0.5 * (ROWS[:, None] - model.support_vectors_) ** 2)
    game = game_of(model)
    assert game.name == "factor-dropping"
    assert_allclose(game.base_value, model.intercept_ + model.dual_coef_.sum())
    assert_allclose(solve(game, ROWS)[0][..., 0], model.dual_coef_[0] @ sq.product_game(factors))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (svm.SVR(kernel="sigmoid"), "sigmoid"),
        (svm.SVR(kernel=np.inner), "inner"),
        (KernelRidge(kernel="cosine"), "cosine"),
        (process(ARD + gp.Matern()), "Matern"),
        (process(2 * gp.RationalQuadratic()), "RationalQuadratic"),
        (process(gp.DotProduct() * gp.RBF()), "DotProduct"),
        (process((ARD + gp.RBF()) ** 1.5), r"\*\* 1.5"),
    ],
)
def test_other_kernels_are_refused_by_name(model, name):
    with pytest.raises(sq.UnsupportedModelError, match=f"{name}.*product over features"):
        sq.read_model(model.fit(X, NUMBER))


def test_other_refusals():
    with pytest.raises(sq.UnsupportedModelError, match="more than two classes"):
        sq.read_model(GaussianProcessClassifier(optimizer=None).fit(X, TARGETS["four"]))
    for model in (GaussianProcessRegressor(), svm.SVC(), KernelRidge(), lm.Ridge()):
        with pytest.raises(ValueError, match="not fitted"):
            sq.read_model(model)
    with pytest.raises(ValueError, match="needs a background"):
        game_of(lm.Ridge().fit(X, NUMBER))


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("entry", "fault"), [(np.nan, "NaN"), (np.inf, "infinity"), (-1, "negative")]
)
def test_entries_that_the_model_refuses(entry, fault, to_matrix):
    reading = sq.read_model(KernelRidge(kernel="chi2", gamma=1).fit(X, NUMBER))
    rows = ROWS.copy()
    rows[1, 2] = entry
    given = to_matrix(rows)
    with pytest.raises(ValueError, match=f"column 2 .*{fault}"):
        reading.encode(as_table(given))
    assert_array_equal(dense(given), rows)


def test_unscaled_columns_raise_no_false_alarm_until_predict_itself_is_noise():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.lognormal(np.log(1e5), 0.5, 200), rng.normal(40, 10, 200)])
    targets, near = rng.normal(size=200), rows[:50] + np.array([0, 1])
    model = KernelRidge(kernel="rbf").fit(rows, targets)
    expected = np.exp(-0.5 * ((near[:, None] - rows) ** 2).sum(axis=2)) @ model.dual_coef_
    np.testing.assert_allclose(sq.explain(model, near).outputs, expected, atol=1e-13)
    with pytest.raises(sq.UnsupportedModelError, match="Centre and scale"):
        sq.Explainer(KernelRidge(kernel="rbf").fit(rows + 1.7e9, targets))


@pytest.mark.parametrize(("alpha", "is_exact"), [(1e-8, False), (1.0, True)])
def test_an_ill_conditioned_process_is_marked_inexact(alpha, is_exact):
    rng = np.random.default_rng(0)
    rows, kernel = rng.normal(size=(200, 3)), 1e4 * gp.RBF(30.0)
    model = GaussianProcessRegressor(kernel, alpha=alpha, optimizer=None).fit(rows, rng.random(200))
    assert sq.explain(model, rows[:5]).exact == is_exact


@pytest.mark.parametrize("factors", [np.ma.array([2.0, 3.0], mask=[0, 1]), [2, 10**400]])
def test_factors_that_are_no_floats_are_refused(factors):
    with pytest.raises(ValueError, match="present must"):
        sq.product_game(factors)
