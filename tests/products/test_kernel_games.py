import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import shapquad as sq
from tests import twins
from tests.products.product_checks import (
    FACTORS,
    INDICES,
    all_subsets,
    dense,
    dropping_worth,
    game_of,
    multilinear,
    output,
    precise_rbf_index,
    solve,
)


def wavy(row, centres):
    """Negative, zero and above 1."""
    return 1.5 * np.cos(2 * (row - centres)) * (row < 1.2)


def draw_rows(rng, n, d, share=0.5):
    return rng.integers(1, 4, (n, d)) / 2 * (rng.random((n, d)) < share)


@st.composite
def cases(draw):
    """A model, rows, a background or None, its weights, each column's player, and the worths."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    d = draw(st.integers(1, 9))
    players = rng.integers(0, 5, d) if d > 5 or draw(st.booleans()) else np.arange(d)
    kernel = draw(st.sampled_from([*FACTORS, wavy]))
    n_centres, shape = draw(st.sampled_from([1, 16, 37])), draw(st.sampled_from([(), (3,)]))
    is_sparse = draw(st.booleans())
    centres = draw_rows(rng, n_centres, d)
    if is_sparse:  # a few full centres among empty ones, or the sparse loop would not be used
        centres = sparse.csr_array(centres * (rng.random((n_centres, 1)) < 0.3))
    coefficients = rng.normal(size=(n_centres, *shape)) * (rng.random((n_centres, *shape)) < 0.8)
    gamma = None if callable(kernel) else rng.choice([0, 0.3, 2.0], d)
    model = sq.ProductModel(centres, coefficients, kernel, gamma=gamma, intercept=0.7)
    X, background, weights = draw_rows(rng, 3, d), None, None
    if draw(st.booleans()):
        background, weights = draw_rows(rng, 3, d), rng.random(3) + 0.1
        worth = twins.interventional_worth(
            lambda rows: output(model, rows), X, background, weights, players
        )
        background = sparse.csr_array(background) if draw(st.booleans()) else background
    else:
        worth = dropping_worth(model, X, players)
    X = sparse.csr_array(X) if draw(st.booleans()) else X
    return game_of(model, background, weights, players), X, players, worth


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@given(case=cases(), index=st.sampled_from(INDICES))
def test_indices_agree_with_enumeration(case, index, order):
    game, X, players, worth = case
    values, subsets = solve(game, X, index, order)
    assert subsets == [s for s in all_subsets(players.max() + 1, order) if set(s) <= set(players)]
    assert game.count_subsets(order) == len(subsets)
    if subsets:
        assert_allclose(values, twins.values(worth, index, subsets), atol=1e-11)
    assert_allclose(game.base_value, worth[0, 0], atol=1e-11)
    assert_allclose(game.predict(X), worth[-1], atol=1e-11)


@given(cases(), st.integers(0, 100))
def test_gradient(case, seed):
    game, X, players, worth = case
    probabilities = np.random.default_rng(seed).choice([0, 1, 0.2, 0.7], (3, players.max() + 1))
    value, gradient = game.gradient(X, probabilities)
    assert_allclose(value, multilinear(worth, probabilities), atol=1e-11)
    for player in range(players.max() + 1):
        is_player = np.arange(players.max() + 1) == player
        high, low = (multilinear(worth, np.where(is_player, p, probabilities)) for p in (1, 0))
        assert_allclose(gradient[:, player], high - low, atol=1e-11)


@pytest.mark.parametrize("kernel", ["rbf", wavy])
def test_background_weights(kernel):
    rng = np.random.default_rng(0)
    model = sq.ProductModel(rng.random((20, 4)), rng.normal(size=(20, 2)), kernel)
    X, background, weights = rng.random((5, 4)), rng.random((3, 4)), np.array([0.1, 0.2, 0.7])
    singly = np.stack([solve(game_of(model, b[None]), X)[0] for b in background])
    values = solve(game_of(model, background, weights), X, n_threads=2)[0]
    assert_allclose(values, np.einsum("b,brjk->rjk", weights, singly), atol=1e-12)


def test_a_sum_of_models():
    rng = np.random.default_rng(1)
    first = sq.ProductModel(rng.random((5, 3)), rng.normal(size=5), "laplacian", intercept=1)
    second = sq.ProductModel(rng.random((7, 3)), rng.normal(size=7), wavy, intercept=2)
    X = rng.random((2, 3))
    expected = twins.values(dropping_worth(first, X) + dropping_worth(second, X))
    game = pickle.loads(pickle.dumps(game_of(first + second)))
    assert_allclose(solve(game, X)[0], expected, atol=1e-13)
    assert_allclose(game.predict(X), output(first, X) + output(second, X))


@pytest.mark.parametrize("index", [sq.Shapley(), sq.BetaShapley(16, 0.5)])
@pytest.mark.parametrize("has_background", [False, True])
@pytest.mark.parametrize(
    ("gamma", "outlier"),
    [(0.02, 0), (0.3, 0), (1e4, 0), (0.02, 1e3), (0.02, 1e200)],
    ids=["usual", "narrow", "underflow", "zero factors", "overflowing distance"],
)
def test_the_bound_holds(gamma, outlier, has_background, index):
    rng = np.random.default_rng(2)
    d = 60
    centres, coefficients = rng.normal(size=(2, d)), np.array([2.0, -1.0])
    x, b = rng.normal(size=(2, d))
    b[::3] = centres[0, ::3]
    x[:4] += outlier
    model = sq.ProductModel(centres, coefficients, gamma=gamma)
    b, background = (b, b[None]) if has_background else (None, None)
    for subset in ((0,), (d - 1,), (3, 40)):
        expected = precise_rbf_index(x, b, centres, coefficients, gamma, subset, index)
        for tolerance in (1e-3, 1e-8, None, 0):
            game = game_of(model, background, tolerance=tolerance)
            values, subsets = solve(game, x[None], index, len(subset))
            bound = game.solver(index, len(subset), 1).error_bound(x[None])
            assert bound == pytest.approx(3 * 2.0**-53 if tolerance is None else tolerance, abs=0)
            assert abs(values[0, subsets.index(subset), 0] - expected) <= bound + 2e-15


def test_a_looser_tolerance_takes_fewer_nodes():
    rng = np.random.default_rng(3)
    centres, coefficients, X = (
        rng.normal(size=(9, 80)),
        rng.normal(size=9),
        rng.normal(size=(2, 80)),
    )
    for model in (
        sq.ProductModel(centres, coefficients, gamma=0.05),
        sq.ProductModel(centres, coefficients, lambda x, c: FACTORS["rbf"](x, c, 0.05)),
    ):
        exact, default, loose = (solve(game_of(model, tolerance=t), X)[0] for t in (0, None, 1e-2))
        assert abs(default - exact).max() < 1e-15
        assert 1e-13 < abs(loose - exact).max() < 1e-2


def test_exact_rules_report_no_error():
    wide, narrow = (game_of(sq.ProductModel(np.ones((1, d)), [1.0])) for d in (50, 2))
    assert wide.solver(sq.Banzhaf(), 1, 1).error_bound(np.zeros((1, 50))) == 0
    assert narrow.solver(sq.Shapley(), 1, 1).error_bound(np.zeros((1, 2))) == 0


def test_five_thousand_features_that_all_underflow():
    values = solve(game_of(sq.ProductModel(np.zeros((1, 5000)), [1.0])), np.full((1, 5000), 50.0))[
        0
    ]
    assert_allclose(values, -1 / 5000, rtol=1e-11)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_bits_do_not_depend_on_threads_chunks_or_pauses(to_matrix):
    rng = np.random.default_rng(4)
    X = draw_rows(rng, 700, 300, 0.15) * rng.choice([1, 30], (700, 1), p=[0.9, 0.1])
    model = sq.ProductModel(to_matrix(X[:600]), rng.normal(size=(600, 2)), gamma=0.01)
    game, rows = game_of(model, to_matrix(X[-6:])), to_matrix(X[600:660])
    values = solve(game, rows)[0]
    assert_array_equal(solve(game, rows, n_threads=3)[0], values)
    assert_array_equal(solve(game, rows[57:])[0], values[57:])


@pytest.mark.parametrize("has_background", [False, True])
def test_sparse_and_dense_centres_agree(has_background):
    rng = np.random.default_rng(5)
    X = sparse.csr_array(draw_rows(rng, 60, 120, 0.1))
    coefficients, players = rng.normal(size=(50, 2)), rng.integers(0, 70, 120)
    games = [
        game_of(
            sq.ProductModel(centres, coefficients, gamma=0.2),
            X[57:] if has_background else None,
            players=players,
        )
        for centres in (X[:50], dense(X[:50]))
    ]
    for order in (1, 2):
        assert_allclose(*(solve(game, X[48:53], order=order)[0] for game in games), atol=1e-13)


def test_text_sized_input_is_never_dense():
    rng = np.random.default_rng(6)
    n, d = 2000, 100_000
    where = np.repeat(np.arange(n), 30), rng.zipf(1.3, 30 * n) % d
    X = sparse.csr_array((np.full(30 * n, 0.1), where), shape=(n, d))
    model = sq.ProductModel(X, rng.normal(size=n))
    solve(game_of(model), X[:1])  # compiles
    tracemalloc.start()
    game = game_of(model)
    values = solve(game, X[:3])[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # dense centres would take 1,600 MB
    squares = (X * X).sum(axis=1)
    kernel = np.exp(2 * dense(X[:3] @ X.T) - squares[:3, None] - squares)
    assert_allclose(
        values.sum(axis=1) + game.base_value, kernel @ model.terms[0].coefficients, atol=1e-10
    )


@pytest.mark.parametrize("kernel", ["rbf", wavy])
def test_no_rows_and_no_centres(kernel):
    X = np.ones((2, 3))
    assert solve(game_of(sq.ProductModel(X, [1, 2], kernel)), X[:0])[0].shape == (0, 3, 1)
    constant = game_of(sq.ProductModel(X[:0], [], kernel, intercept=4), X)
    assert_array_equal(solve(constant, X)[0], np.zeros((2, 3, 1)))
    assert_array_equal(constant.base_value, [4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"centres": [1.0, 2.0]}, "centres must have shape"),
        ({"centres": [[1, np.nan], [0, 0]]}, "centres must be finite"),
        ({"coefficients": [1.0]}, "each of the 2 centres"),
        ({"coefficients": [1.0, np.inf]}, "coefficients must be finite"),
        ({"kernel": "poly"}, "kernel must be one of"),
        ({"gamma": [1, 2, 3]}, "each of the 2 features"),
        ({"gamma": -1}, "negative"),
        ({"kernel": wavy, "gamma": 2}, "named kernels"),
        ({"intercept": [1, 2]}, "each of the 1 outputs"),
        ({"kernel": "chi2", "centres": -np.eye(2)}, "negative"),
        ({"kernel": lambda x, c: (x - c).sum(axis=1)}, "one factor for each centre and feature"),
        ({"kernel": lambda x, c: c * np.nan}, "factors must be finite"),
        ({"kernel": lambda x, c: c + 1e200}, "overflows"),
    ],
)
def test_bad_models(changes, message):
    arguments = {"centres": np.eye(2), "coefficients": [1.0, 2.0]} | changes
    with pytest.raises(ValueError, match=message):
        solve(game_of(sq.ProductModel(**arguments)), np.ones((1, 2)))
