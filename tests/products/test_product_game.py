import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import shapquad as sq
from tests import twins
from tests.products.product_checks import INDICES, exact_index


def exact_values(present, absent, index):
    return [float(exact_index(present, absent, (i,), index)) for i in range(len(present))]


def test_worked_values():
    assert_allclose(sq.product_game([2, 3]), [2, 3], rtol=1e-15)
    assert_allclose(sq.product_game([2, 3, 2]), [19 / 6, 14 / 3, 19 / 6], rtol=1e-15)


factor = st.sampled_from([0.0, 1.0, -1.0, 2.0]) | st.floats(-3, 3)


@given(st.lists(st.tuples(factor, factor), min_size=1, max_size=7), st.sampled_from(INDICES))
def test_agrees_with_enumeration(factors, index):
    o, z = np.array(factors).T
    members = np.arange(2 ** len(o))[:, None] >> np.arange(len(o)) & 1
    worth = np.where(members, o, z).prod(axis=1)[:, None]
    expected = twins.values(worth, index)[0]
    assert_allclose(
        sq.product_game(o, z, index=index), expected, atol=1e-13 * abs(worth).max() + 1e-300
    )


@pytest.mark.parametrize("present", [[-1, 3, 5], [-1, -1, 5], [-1, -1, -1, 5], [0, 1, 4]])
def test_a_factor_that_vanishes_at_a_node(present):
    for index in (sq.Banzhaf(), sq.Shapley()):
        expected = exact_values(present, np.ones(len(present)), index)
        assert_allclose(sq.product_game(present, index=index), expected, atol=1e-14)


def test_null_players_get_exactly_zero():
    assert_array_equal(sq.product_game([1, 7, 2], [1, 7, 1]), [0, 0, 7])
    assert_array_equal(sq.product_game([0, 1e300, 1e300], [0, 1, 1]), [0, 0, 0])


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize(
    ("present", "absent"),
    [
        ([1e300, 2e300, 3e-300, 1e-300], [2e300, 5e299, 1e-300, 0]),
        ([1e-300, 2e-300, 3e300, 1e300], [0, 5e-301, 1e300, 0]),
        ([1.7e308, 1e-300], [-1.7e308, 3e-300]),
        ([5e-324, 1e308, 1e10], [1.5e-323, 0, 1]),
        ([1e-160, 3e-160], [0, 1e-160]),
    ],
)
def test_partial_products_out_of_range(present, absent, index):
    expected = exact_values(present, absent, index)
    assert_allclose(
        sq.product_game(present, absent, index=index), expected, rtol=1e-13, atol=1e-322
    )


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1e12), (1e-9, 2), (1e-18, 1e-18), (1e15, 1)])
def test_measures_that_crowd_at_either_end(alpha, beta):
    index, present, absent = sq.BetaShapley(alpha, beta), [0, 1e-9, 3, 2], [1e20, 1e9, 0, 1]
    expected = exact_values(present, absent, index)
    assert_allclose(sq.product_game(present, absent, index=index), expected, rtol=1e-13)


def test_ten_thousand_players():
    rng = np.random.default_rng(0)
    scales = np.r_[np.full(5000, 2.0**600), np.full(5000, 2.0**-600)]
    o, z = np.exp(rng.normal(0, 0.01, (2, 10_000)))
    values = sq.product_game(o * scales, z * scales)
    assert_array_equal(values, sq.product_game(o, z))
    nodes, weights = np.polynomial.legendre.leggauss(30)  # far more than these mild factors need
    b = z + (nodes[:, None] + 1) / 2 * (o - z)
    assert_allclose(values, (o - z) * ((weights / 2 * b.prod(axis=1)) @ (1 / b)), rtol=1e-11)
    assert_allclose(sq.product_game(np.zeros(10_000)), -1e-4, rtol=1e-11)


@pytest.mark.parametrize("index", [sq.Shapley(), sq.BetaShapley(1500, 2)])
def test_a_product_that_is_out_of_range_at_both_ends_or_where_weights_are(index):
    n, size = 1200, 2.0 if index.is_efficient else 3.0
    present, absent = np.repeat([size, 0.0], n), np.repeat([0.0, size], n)
    alpha, beta = getattr(index, "alpha", 1), getattr(index, "beta", 1)
    with mpmath.workdps(30):
        mean = mpmath.beta(n - 1 + beta, n + alpha) / mpmath.beta(beta, alpha)
        expected = float(mpmath.mpf(size) ** (2 * n) * mean)
    assert 0 < expected < np.inf
    assert sq.product_game(present, absent, index=index)[0] == pytest.approx(
        expected, rel=1e-11, abs=0
    )


def test_a_value_beyond_the_range_is_infinite():
    assert_array_equal(sq.product_game([1e200, 1e200, 1.0]), [np.inf, np.inf, 0])


def test_batches_broadcast_and_inputs_stay():
    rng = np.random.default_rng(1)
    present, absent = rng.normal(size=(2, 3, 5))[..., ::-1], rng.normal(size=(3, 1))
    present.flags.writeable = False
    values = sq.product_game(present, absent)
    for i, j in np.ndindex(2, 3):
        expected = exact_values(present[i, j], np.full(5, absent[j, 0]), sq.Shapley())
        assert_allclose(values[i, j], expected, atol=1e-13)
    assert sq.product_game(np.zeros((0, 4))).shape == (0, 4)
    assert sq.product_game([]).shape == (0,)


def test_nodes_chooses_the_rule():
    present = np.linspace(0.2, 2, 9)
    assert_allclose(sq.product_game(present, nodes=1), sq.product_game(present, index=sq.Banzhaf()))
    assert_array_equal(sq.product_game(present, nodes=10**9), sq.product_game(present))
    assert 1e-9 < abs(sq.product_game(present, nodes=3) - sq.product_game(present)).max() < 1e-2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"present": [1, np.nan]}, ValueError, "present must be finite"),
        ({"present": [1, 2], "absent": np.inf}, ValueError, "absent must be finite"),
        ({"present": ["a"]}, TypeError, "real numbers"),
        ({"present": [1j]}, TypeError, "real numbers"),
        ({"present": 2.0}, ValueError, "each player"),
        ({"present": [1, 2], "absent": [1, 2, 3]}, ValueError, "broadcast"),
        ({"present": [1, 2], "nodes": 0}, ValueError, "at least 1"),
        ({"present": [1, 2], "nodes": 2.5}, TypeError, "whole number"),
        ({"present": [1, 2], "index": "banzhaf"}, TypeError, "index must be"),
        ({"present": np.zeros(10**6)}, ValueError, "Pass nodes="),
        (
            {"present": [-1e200, 1e200, 1e200], "absent": 1e200 * np.array([1, 0, 2])},
            ValueError,
            "range",
        ),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        sq.product_game(**arguments)
