"""Wide dense kernel models take a power series, which must give the product games' values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapquad as sq
from shapquad.explainers.products import named
from tests import twins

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
    gamma=st.sampled_from([1e-9, 0.06, 0.3, 50.0]),
    index=st.sampled_from(INDICES),
)
def test_near_and_far_columns_agree_with_enumeration(seed, kernel, gamma, index):
    model, rows, factors, coefficients = case(seed, kernel, gamma, 6)
    is_present = np.arange(64)[:, None, None, None] >> np.arange(6) & 1
    worth = np.where(is_present, factors, 1.0).prod(axis=3) @ coefficients
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(named, "_FEWEST_COLUMNS_FOR_SERIES", 1)
        patch.setattr(named, "_MOST_FAR", 2.0)
        patch.delattr(named, "add_values")
        found = sq.explain(model, rows, index=index)
    np.testing.assert_allclose(found.values, twins.values(worth, index), rtol=0, atol=2e-14)


@pytest.mark.parametrize("tolerance", [None, 0])
def test_a_wide_model_takes_it_and_agrees_with_the_exact_rule(tolerance, monkeypatch):
    model, rows, factors, coefficients = case(0, "rbf", 0.05, 400)
    monkeypatch.delattr(named, "add_values")
    found = sq.explain(model, rows, tolerance=tolerance, n_jobs=1).values
    expected = np.einsum("ncd,ck->ndk", sq.product_game(factors), coefficients)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-14)
    again = sq.explain(model, rows, tolerance=tolerance, n_jobs=3).values
    np.testing.assert_array_equal(again, found)
