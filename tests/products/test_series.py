"""Dense centres with small distances take a series, which must give the product games' values."""

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import PoissonRegressor

import shapquad as sq
from shapquad.products import series, term_sum
from shapquad.products.series import NEAR, series_at
from tests import twins
from tests.products.product_checks import precise_rbf_index

DISTANCES = {
    "rbf": lambda x, c: (x - c) ** 2,
    "laplacian": lambda x, c: abs(x - c),
    "chi2": lambda x, c: (x - c) ** 2 / (x + c),
}
INDICES = [sq.Shapley(), sq.Banzhaf(0.3), sq.Banzhaf(1 - 1e-15), sq.BetaShapley(0.1, 16)]


def case(seed, kernel, gamma, n_columns):
    """A model with two outputs, rows with one outlier, and their factors (row, centre, column)."""
    rng = np.random.default_rng(seed)
    centres, rows = rng.uniform(0.5, 1.5, (21, n_columns)), rng.uniform(0.5, 1.5, (3, n_columns))
    rows[1, 2], rows[2] = 1e5, centres[0]
    coefficients = rng.normal(size=(21, 2))
    factors = np.exp(-gamma * DISTANCES[kernel](rows[:, None], centres))
    return sq.ProductModel(centres, coefficients, kernel, gamma=gamma), rows, factors, coefficients


@given(
    seed=st.integers(0, 10**6),
    kernel=st.sampled_from(sorted(DISTANCES)),
    gamma=st.sampled_from([1e-9, 0.3, 2.0, 50.0]),
    index=st.sampled_from(INDICES),
)
def test_near_and_far_columns_agree_with_enumeration(seed, kernel, gamma, index):
    model, rows, factors, coefficients = case(seed, kernel, gamma, 6)
    is_present = np.arange(64)[:, None, None, None] >> np.arange(6) & 1
    worth = np.where(is_present, factors, 1.0).prod(axis=3) @ coefficients
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(series, "_FEWEST_COLUMNS", 1)
        patch.setattr(series, "_MOST_FAR", 2.0)
        patch.delattr(term_sum, "add_centre_values")
        found = sq.explain(model, rows, index=index)
    np.testing.assert_allclose(found.values, twins.values(worth, index), rtol=0, atol=2e-14)


@pytest.mark.parametrize("tolerance", [None, 0])
def test_a_wide_model_takes_it_and_agrees_with_the_exact_rule(tolerance, monkeypatch):
    model, rows, factors, coefficients = case(0, "rbf", 0.05, 400)
    monkeypatch.delattr(term_sum, "add_centre_values")
    found = sq.explain(model, rows, tolerance=tolerance, n_jobs=1).values
    expected = np.einsum("ncd,ck->ndk", sq.product_game(factors), coefficients)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-14)
    again = sq.explain(model, rows, tolerance=tolerance, n_jobs=3).values
    np.testing.assert_array_equal(again, found)


def test_the_polynomials_reach_rounding_error():
    """Their coefficients are rounded too, which doubles the 2^-53 y that they leave out."""
    nodes = np.r_[1e-300, np.linspace(0.025, 0.975, 39), 1 - 1e-16]
    with mpmath.workdps(40):
        for t, both in zip(nodes.tolist(), series_at(nodes.tobytes()).tolist(), strict=True):
            for y in np.linspace(1e-9, NEAR, 21).tolist():
                change = mpmath.expm1(-y)
                exact = mpmath.log1p(t * change), change / (1 + t * change)
                for coefficients, wanted in zip(both, exact, strict=True):
                    found = sum(a * mpmath.mpf(y) ** k for k, a in enumerate(coefficients, 1))
                    assert abs(found - wanted) < 2.0**-52 * y


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("distance", [1e-12, 0.01, NEAR * 0.999, NEAR * 1.001, 1e6])
def test_values_keep_their_digits_at_any_distance(distance, index, monkeypatch):
    centres, coefficients, row = np.zeros((1, 60)), np.ones(1), np.sqrt(np.linspace(0.9, 1, 60))
    monkeypatch.delattr(term_sum, "add_centre_values")
    model = sq.ProductModel(centres, coefficients, gamma=distance)
    found = sq.explain(model, row[None], index=index, tolerance=0).values[0, -1]
    wanted = precise_rbf_index(row, None, centres, coefficients, distance, (59,), index)
    assert found == pytest.approx(wanted, rel=1e-14, abs=1e-100)


@pytest.mark.parametrize("index", INDICES[:2])
def test_a_wide_log_link_model_whose_factors_exceed_1(index):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 120))
    X[:, 0] = np.arange(400) % 10 == 9
    model = PoissonRegressor(alpha=0.01).fit(X, rng.poisson(np.exp(4 * X[:, 0])))
    rows, background = X[9:40:10], X[:30]
    games = sq.product_game(np.exp((rows[:, None] - background) * model.coef_), index=index)
    expected = np.einsum("nbd,b->nd", games, model.predict(background)) / 30
    found = sq.explain(model, rows, background, output="response", index=index)
    np.testing.assert_allclose(found.values, expected, rtol=0, atol=1e-12)
