"""An additive score under a sigmoid is exact at any width."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.special import expit
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression

import shapquad as sq
from shapquad import budgets
from shapquad.products.blocks import in_blocks
from shapquad.products.fourier import series_of, series_values
from tests import twins

INDICES = [sq.Shapley(), sq.Banzhaf(), sq.Banzhaf(0.9), sq.BetaShapley(16, 1)]


def logistic(weights, intercept=0.0):
    model = LogisticRegression()
    model.coef_, model.intercept_ = np.atleast_2d(weights), np.array([intercept])
    model.classes_, model.n_features_in_ = np.arange(2), len(weights)
    return model


@given(
    st.integers(0, 10_000),
    st.integers(1, 8),
    st.sampled_from([1e-6, 0.3, 3.0, 40.0]),
    st.sampled_from(INDICES),
    st.sampled_from([None, 1e-5]),
)
def test_the_error_is_within_its_bound(seed, n_columns, size, index, tolerance):
    rng = np.random.default_rng(seed)
    model = logistic(size * rng.normal(size=n_columns), 3 * rng.normal())
    X, order = rng.normal(size=(12, n_columns)).round(), rng.integers(1, min(3, n_columns) + 1)
    for output, y, bend in (
        ("response", None, expit),
        ("log_loss", [1, 1], lambda score: np.logaddexp(0, -score)),
    ):
        scores = twins.interventional_worth(model.decision_function, X[:2], X[2:3])
        explainer = sq.Explainer(model, X[2:3], output=output, tolerance=tolerance)
        found = explainer.interactions(X[:2], int(order), index, y=y)
        errors = abs(found.values - twins.values(bend(scores), index, found.subsets))
        assert errors.max() <= found.error_bound + 1e-13 * size
        assert found.error_bound <= (tolerance or 1e-13)


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_moves_whose_half_angle_has_a_cosine_of_zero(index, order):
    """Each player's factor is then 0 at t = 1/2. Of neighbouring floats, some hit that exactly."""
    n_players, weights = order, np.full(11, 1 / 11)  # so Shapley's only node is t = 1/2
    series = series_of(False, 200.0, 1e-13, index, order, n_players)
    subsets = list(combinations(range(n_players), order))
    for term in (3, 5, 8, 12):
        moves = np.pi / (series.step * (term + 0.5)) * (1 + 2.0**-52 * np.arange(-5, 6))
        others = -np.outer(moves, np.ones(n_players))
        scores, row = 0.3 - moves * n_players / 2, np.zeros(n_players)
        found = series_values(series, row, in_blocks(others), scores, weights, order)
        worth = 0.0
        for other, score, weight in zip(others, scores, weights, strict=True):
            sums = twins.interventional_worth(partial(np.sum, axis=1), row[None], other[None])
            worth += weight * expit(sums - other.sum() + score)
        np.testing.assert_allclose(
            found, twins.values(worth, index, subsets)[0], rtol=0, atol=1e-12
        )


@pytest.mark.parametrize("n_columns", [60, 700])
def test_a_wide_model_against_a_sum_over_coalition_sizes(n_columns):
    """One strong column among equal ones, whose coalitions differ only in their size."""
    strong, weak, intercept = 2.5, 9 / n_columns, -6.0
    model = logistic(np.append(strong, np.full(n_columns - 1, weak)), intercept)
    explainer = sq.Explainer(model, np.zeros((1, n_columns)), output="response", relative_error=0)
    sizes = np.arange(n_columns)
    gains = expit(intercept + weak * sizes + strong) - expit(intercept + weak * sizes)
    result, banzhaf = (explainer(np.ones((1, n_columns)), i) for i in INDICES[:2])
    assert result.values[0, 0] == pytest.approx(gains.mean(), abs=1e-13)
    expected = gains @ binom.pmf(sizes, n_columns - 1, 0.5)
    assert banzhaf.values[0, 0] == pytest.approx(expected, abs=1e-13)
    total = model.predict_proba(np.ones((1, n_columns)))[0, 1]
    assert result.totals[0] == pytest.approx(total, abs=1e-12)
    assert result.standard_errors is None


def test_sparse_rows_and_a_background_in_batches_change_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 200)) * (rng.random((30, 200)) < 0.05)
    model, weights = logistic(rng.normal(size=200)), rng.random(27)
    expected = sq.explain(model, X[:3], X[3:], output="response", background_weights=weights)
    np.testing.assert_allclose(expected.totals, model.predict_proba(X[:3])[:, 1], atol=1e-12)
    monkeypatch.setattr(budgets, "TASK_BYTES", 8 * 200 * 10)
    rows, background = csr_array(X[:3]), csr_array(X[3:])
    found = sq.explain(model, rows, background, output="response", background_weights=weights)
    np.testing.assert_allclose(found.values, expected.values, atol=1e-13)


@pytest.mark.parametrize("n_columns", [5, 40])
def test_a_row_with_enormous_log_odds_goes_another_way_and_leaves_the_others_alone(n_columns):
    rng = np.random.default_rng(0)
    X, model = rng.normal(size=(10, n_columns)), logistic(rng.normal(size=n_columns))
    X[1, 0] = 1e9
    explainer = sq.Explainer(model, X[3:], output="response")
    result = explainer(X[:3])
    np.testing.assert_allclose(result.totals, model.predict_proba(X[:3])[:, 1], atol=1e-12)
    np.testing.assert_array_equal(result.values[[0, 2]], explainer(X[[0, 2]]).values)
    assert (result.standard_errors is None) == (n_columns == 5)


def test_a_background_with_extreme_rows_against_enumeration():
    rng = np.random.default_rng(0)
    model, X = logistic(rng.normal(size=5)), rng.normal(size=(2, 5))
    background = rng.normal(size=(6, 5)) * np.array([1, 200, 1, 40, 1, 1])[:, None]
    found = sq.explain(model, X, background, output="response")
    worth = twins.interventional_worth(lambda rows: model.predict_proba(rows)[:, 1], X, background)
    np.testing.assert_allclose(found.values, twins.values(worth), atol=1e-11)
