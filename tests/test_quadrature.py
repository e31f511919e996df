import subprocess
import sys

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapquad as sq
from shapquad.quadrature import certificate, exact_node_count, gauss_rule, wide_gauss_rule
from tests.products.product_checks import exact_index


def moment(k, m, alpha, beta):
    """The mean of t^k (1 - t)^m."""
    with mpmath.workdps(400):
        a, b = mpmath.mpf(alpha), mpmath.mpf(beta)
        return mpmath.rf(b, k) * mpmath.rf(a, m) / mpmath.rf(a + b, k + m)


def assert_exact(n, alpha, beta):
    nodes, weights = gauss_rule(n, alpha, beta)
    assert len(nodes) == n
    assert (nodes > 0).all()
    assert (nodes < 1).all()
    assert (np.diff(nodes) >= 0).all()
    assert (weights >= 0).all()
    for k, m in ((0, 0), (1, 0), (2 * n - 1, 0), (0, 2 * n - 1), (n, n - 1)):
        mean = weights @ (nodes**k * (1 - nodes) ** m)
        assert mean == pytest.approx(float(moment(k, m, alpha, beta)), rel=0, abs=3e-15 * (n + 1))


@pytest.mark.parametrize("n", [1, 2, 3, 10, 41])
@pytest.mark.parametrize("alpha", [1e-300, 1e-30, 1e-9, 0.5, 1.0, 16.0, 1e6, 1e25, 1e308])
def test_rules_are_exact_for_extreme_parameters(n, alpha):
    for beta in (1e-200, 1e-17, 0.5, 1.0, 1e4, 1e19, alpha):
        assert_exact(n, alpha, beta)


@given(st.integers(1, 60), st.floats(-6, 6), st.floats(-6, 6))
def test_rules_are_exact(n, log_alpha, log_beta):
    assert_exact(n, 10**log_alpha, 10**log_beta)


@pytest.mark.parametrize(("n", "alpha", "beta"), [(5001, 1.0, 1.0), (700, 2000.0, 0.25)])
def test_even_weights_that_underflow_have_small_relative_errors(n, alpha, beta):
    _, mantissas, exponents = wide_gauss_rule(n, alpha, beta)
    nodes = gauss_rule(n, alpha, beta).nodes
    for k, m in ((2 * n - 1, 0), (0, 2 * n - 1), (n, n - 1), (3, 0)):
        logs = np.log(mantissas) + exponents * np.log(2) + k * np.log(nodes) + m * np.log1p(-nodes)
        expected = float(mpmath.log(moment(k, m, alpha, beta)))
        assert np.logaddexp.reduce(logs) == pytest.approx(expected, rel=1e-14, abs=2e-12)


def test_small_rules_do_not_import_scipy():
    program = (
        "import sys; from shapquad.quadrature import gauss_rule; gauss_rule(150, 2.0, 3.0); "
        "assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_exact_node_count():
    assert [exact_node_count(d) for d in (0, 1, 2, 3, 751, 5000)] == [1, 1, 1, 2, 376, 2500]
    assert exact_node_count(5, order=2) == 2


@pytest.mark.parametrize("index", [sq.Shapley(), sq.BetaShapley(16, 1), sq.BetaShapley(0.1, 0.1)])
@pytest.mark.parametrize(("n", "tolerance"), [(2, 1e-2), (4, 1e-4), (6, 1e-8), (9, 1e-6)])
def test_the_certificate_holds_at_its_limit(index, n, tolerance):
    slope, allowance = certificate(n, tolerance)
    spread, d = allowance / slope, 60
    whole = int(spread)
    even = np.full(d, 1 - spread / d)
    zeros = np.r_[np.zeros(whole), 1 - (spread - whole), np.ones(d - whole - 1)]
    nodes, weights = index.rule(n)
    errors = []
    for o, z in ((even, np.ones(d)), (np.ones(d), even), (zeros, np.ones(d))):
        integral = weights @ (z + nodes[:, None] * (o - z)).prod(axis=1)
        errors.append(abs(integral - exact_index(o, z, (), index)))
    assert 0 < max(errors) <= tolerance
