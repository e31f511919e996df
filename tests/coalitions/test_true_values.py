"""Exact values on scales that are not additive, against enumeration over the model's own output."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn import ensemble, linear_model, metrics

import shapquad as sq
from shapquad import budgets
from shapquad.coalitions import enumerating
from shapquad.models.composition import Composition
from shapquad.models.products import LinearModel, LogLinearModel
from tests import twins

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 8)).round(1)
SCORE = X[:, 0] * X[:, 1] + X[:, 2] - abs(X[:, 3]) + X[:, 4:].sum(axis=1) / 2
BINARY, THREE, AMOUNT = SCORE > 0, np.digitize(SCORE, [-1.5, 0]), np.exp(SCORE / 2)
ROWS, BACKGROUND, WEIGHTS = X[:3], X[-5:], np.array([1.0, 2.0, 0.5, 3.0, 1.0])
INDICES = [sq.Shapley(), sq.Banzhaf(0.3), sq.BetaShapley(4, 1)]


def boosted(y, **options):
    kind = ensemble.HistGradientBoostingRegressor
    kind = kind if y is AMOUNT else ensemble.HistGradientBoostingClassifier
    return kind(max_iter=15, max_depth=4, **options).fit(X, y)


def response_of(model):
    if not hasattr(model, "predict_proba"):
        return model.predict
    return lambda rows: model.predict_proba(rows)[:, 1 if len(model.classes_) == 2 else slice(None)]


MODELS = {
    "sigmoid": lambda: boosted(BINARY),
    "softmax": lambda: boosted(THREE),
    "log link": lambda: boosted(AMOUNT, loss="gamma"),
    "logistic": lambda: linear_model.LogisticRegression().fit(X, BINARY),
    "multinomial": lambda: linear_model.LogisticRegression().fit(X, THREE),
    "stumps": lambda: ensemble.GradientBoostingClassifier(max_depth=1).fit(X, BINARY),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return MODELS[request.param]()


@pytest.mark.parametrize("index", INDICES)
def test_values_and_interactions_are_those_of_the_responses_own_game(model, index):
    explainer = sq.Explainer(model, BACKGROUND, output="response", background_weights=WEIGHTS)
    worth = twins.interventional_worth(response_of(model), ROWS, BACKGROUND, WEIGHTS)
    result = explainer(ROWS, index)
    np.testing.assert_allclose(result.values, twins.values(worth, index), atol=1e-12)
    np.testing.assert_allclose(result.base_values, worth[0], atol=1e-12)
    assert result.standard_errors is None
    assert result.inexact_reason is None
    assert result.error_bound <= 1e-13
    for order in (2, 3):
        found = explainer.interactions(ROWS, order, index)
        expected = twins.values(worth, index, found.subsets)
        np.testing.assert_allclose(found.values, expected, atol=1e-12)


def test_a_group_is_one_player(model):
    groups, players = {"first": [0, 1, 2], "last": [6, 7]}, [0, 0, 0, 1, 2, 3, 4, 4]
    worth = twins.interventional_worth(response_of(model), ROWS, BACKGROUND, None, players)
    result = sq.explain(model, ROWS, BACKGROUND, output="response", groups=groups)
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-12)


def test_aggregated_interactions_add_up_to_the_response(model):
    found = sq.Explainer(model, BACKGROUND, output="response").interactions(ROWS, aggregate=True)
    totals = found.base_values + found.values.sum(axis=1)
    np.testing.assert_allclose(totals, response_of(model)(ROWS), atol=1e-12)


def test_a_loss_is_the_log_loss_or_the_deviance(model):
    is_classifier = hasattr(model, "classes_")
    y = model.classes_[[0, 1, -1]] if is_classifier else AMOUNT[:3]
    result = sq.explain(model, ROWS, BACKGROUND, output="log_loss", y=y)
    assert result.scale == ("log loss" if is_classifier else "deviance")
    for row, target in enumerate(y):

        def loss(rows, target=target):
            if is_classifier:
                return -np.log(model.predict_proba(rows)[:, list(model.classes_).index(target)])
            means = model.predict(rows)
            return 2 * (np.log(means / target) + target / means - 1)

        worth = twins.interventional_worth(loss, ROWS[[row]], BACKGROUND)
        np.testing.assert_allclose(result.values[[row]], twins.values(worth), atol=1e-11)
        np.testing.assert_allclose(result.base_values[row], worth[0, 0], atol=1e-11)


def tweedie(library):
    if library == "xgboost":
        options = {"objective": "reg:tweedie", "tweedie_variance_power": 1.3}
        return pytest.importorskip(library).XGBRegressor(n_estimators=5, **options)
    if library == "lightgbm":
        options = {"objective": "tweedie", "tweedie_variance_power": 1.3, "verbose": -1}
        return pytest.importorskip(library).LGBMRegressor(n_estimators=5, **options)
    options = {"loss_function": "Tweedie:variance_power=1.3", "allow_writing_files": False}
    return pytest.importorskip(library).CatBoostRegressor(5, verbose=0, **options)


@pytest.mark.parametrize(
    ("make", "power"),
    [
        *((lambda name=name: tweedie(name), 1.3) for name in ("xgboost", "lightgbm", "catboost")),
        *((lambda p=p: linear_model.TweedieRegressor(power=p, link="log"), p) for p in (0, 1.5, 3)),
        (linear_model.PoissonRegressor, 1),
        (linear_model.GammaRegressor, 2),
        (lambda: ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=5), 1),
    ],
)
def test_the_deviance_is_that_of_the_models_own_distribution(make, power):
    model, y = make().fit(X, AMOUNT), np.array([0.0 if power < 2 else 0.1, 1.0, 7.5])
    expected = [
        metrics.mean_tweedie_deviance([target], [mean], power=power)
        for target, mean in zip(y, model.predict(ROWS), strict=True)
    ]
    explainer = sq.Explainer(model, BACKGROUND, output="log_loss")
    np.testing.assert_allclose(explainer(ROWS, y=y).totals, expected, rtol=1e-5, atol=1e-6)
    if power >= 1:
        with pytest.raises(ValueError, match="deviance"):
            explainer(ROWS, y=-y)


@pytest.mark.parametrize("name", ["sigmoid", "logistic"])
def test_an_offset_moves_every_hybrid_rows_score(name):
    model, offset = MODELS[name](), np.array([-2.0, 0.0, 30.0])
    result = sq.explain(model, ROWS, BACKGROUND, output="response", offset=offset)
    for row, own in enumerate(offset):

        def probability(rows, own=own):
            return 1 / (1 + np.exp(-model.decision_function(rows) - own))

        worth = twins.interventional_worth(probability, ROWS[[row]], BACKGROUND)
        np.testing.assert_allclose(result.values[[row]], twins.values(worth), atol=1e-12)


def cube(parts):
    return parts[..., :1] ** 3 - parts[..., -1:]


def product_forms():
    centres, weights = abs(X[:6]), RNG.normal(size=(6, 2))
    sparse = csr_array(centres * (centres > 0.7))
    linear = LinearModel(RNG.normal(size=8) / 3, 0.2)
    return {
        **{name: sq.ProductModel(centres, weights, name, gamma=0.2) for name in ("rbf", "chi2")},
        "sparse": sq.ProductModel(sparse, weights, "laplacian", gamma=0.2),
        "custom": sq.ProductModel(centres, weights, lambda x, c: np.cos(x - c)),
        "linear": linear,
        "log-linear": LogLinearModel(linear),
    }


@pytest.mark.parametrize("form", product_forms().values(), ids=product_forms())
@pytest.mark.parametrize("as_rows", [np.asarray, csr_array])
def test_a_head_over_a_product_form(form, as_rows):
    rows, background = abs(ROWS) * (ROWS > -0.5), abs(BACKGROUND) * (BACKGROUND > -0.5)
    parts = sq.Explainer(form, background)
    worth = twins.interventional_worth(
        lambda hybrids: cube(parts.predict(hybrids).reshape(len(hybrids), -1))[:, 0],
        rows,
        background,
    )
    result = sq.explain(Composition(form, cube, 1, False), as_rows(rows), as_rows(background))
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-11)


@given(st.integers(0, 10_000), st.integers(1, 7), st.sampled_from(INDICES))
def test_random_trees_with_gaps_and_repeated_columns(seed, n_columns, index):
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 4, (80, n_columns)).astype(float)
    data[rng.random(data.shape) < 0.1] = np.nan
    forest = ensemble.ExtraTreesRegressor(3, max_depth=7, random_state=seed)
    forest.fit(data, rng.normal(size=80))
    worth = twins.interventional_worth(lambda r: (forest.predict(r) - 1) ** 2, data[:2], data[-3:])
    result = sq.explain(forest, data[:2], data[-3:], output="log_loss", y=[1, 1], index=index)
    np.testing.assert_allclose(result.values, twins.values(worth, index), atol=1e-12)


def test_more_players_than_one_step_holds_and_a_background_in_batches(monkeypatch):
    model = MODELS["sigmoid"]()
    expected = sq.explain(model, ROWS, X[-70:], output="response").values
    monkeypatch.setattr(enumerating, "_FEWEST_FREE", 6)
    monkeypatch.setattr(enumerating, "_NUMBERS_AT_ONCE", 64)
    monkeypatch.setattr(budgets, "TASK_BYTES", 10_000)
    found = sq.explain(model, ROWS, X[-70:], output="response").values
    np.testing.assert_allclose(found, expected, atol=1e-14)


def test_a_pickled_explainer_gives_the_same_values(model):
    explainer = sq.Explainer(model, BACKGROUND, output="response")
    expected = explainer(ROWS).values
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(explainer))(ROWS).values, expected)


def test_no_rows_and_rows_that_equal_the_background(model):
    explainer = sq.Explainer(model, ROWS[:1], output="response")
    assert explainer(ROWS[:0]).values.shape[:2] == (0, 8)
    assert not explainer(ROWS[:1]).values.any()


@pytest.mark.parametrize("output", ["response", "log_loss"])
def test_a_bent_scale_asks_for_a_background(output):
    with pytest.raises(ValueError, match="needs a background"):
        sq.Explainer(MODELS["sigmoid"](), output=output)


def test_a_head_that_is_undefined_on_a_hybrid_row_is_refused():
    root = Composition(LinearModel([1.0, -1.0]), np.sqrt, 1, False)
    with np.errstate(invalid="ignore"), pytest.raises(ValueError, match="NaN or infinite"):
        sq.explain(root, [[5.0, 4.0]], [[1.0, 0.0]])


@pytest.mark.parametrize("wrong", [-0.1, np.nan, np.inf, "small", None])
def test_relative_error_must_be_a_number_from_0_up(wrong):
    with pytest.raises(ValueError, match="relative_error"):
        sq.Explainer(LinearModel([1.0]), [[0.0]], relative_error=wrong)
