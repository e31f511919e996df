"""A game whose coalitions go through the user's code is sampled as `estimate` samples it."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import shapquad as sq
from shapquad.coalitions import plans
from shapquad.coalitions import scale as coalition_scale
from shapquad.coalitions.crediting import Movers
from shapquad.coalitions.randomness import Streams
from shapquad.core.pair_games import Blocks
from shapquad.data import as_table
from shapquad.data.hybrids import Hybrids
from shapquad.mixing.calling import CalledPairGames
from shapquad.models.mixed import InputRows
from tests import twins

X = np.random.default_rng(0).normal(size=(400, 12))
MIXING = np.random.default_rng(1).normal(size=(12, 3)) * 0.8 ** np.arange(12)[:, None]
ROWS, OFFSET, LABELS = X[:3], np.array([-1.0, 0.0, 2.0]), np.array([0, 1, 1])


def mixed(rows):
    return np.tanh(np.asarray(rows) @ MIXING)


@pytest.fixture(scope="module")
def model():
    trees = GradientBoostingClassifier(n_estimators=10, random_state=0)
    return make_pipeline(FunctionTransformer(mixed), trees).fit(X, mixed(X).prod(axis=1) > 0)


@pytest.fixture
def always_sample(monkeypatch):
    monkeypatch.setattr(coalition_scale, "_ALWAYS_EXACT", 0)
    monkeypatch.setattr(plans, "_ALWAYS_EXACT_CALLS", 0)
    monkeypatch.setattr(plans, "_FIRST_CALLS", 1200)
    monkeypatch.setattr(plans, "MOST_CALLS", 2400)


def assert_covered(result, exact):
    assert result.method == "sampling"
    assert result.calls_model
    scores = abs(result.values - exact) / result.standard_errors
    assert (scores <= 1.96).mean() >= 0.86
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.35


@pytest.mark.parametrize("n_background", [2, 20])
@pytest.mark.parametrize("index", [sq.Shapley(), sq.Banzhaf(), sq.BetaShapley(4, 1)])
def test_values_and_pairs_are_covered(model, always_sample, n_background, index):
    background, weights = X[-n_background:], 1.0 + np.arange(n_background) % 2
    worth = twins.interventional_worth(model.decision_function, ROWS, background, weights)
    explainer = sq.Explainer(model, background, background_weights=weights)
    assert_covered(explainer(ROWS, index), twins.values(worth, index))
    pairs = explainer.interactions(ROWS, index=index)
    assert_covered(pairs, twins.values(worth, index, [tuple(s) for s in pairs.subsets]))


def test_a_loss_with_offsets_and_groups(model, always_sample):
    options = {"output": "log_loss", "groups": {"both": [0, 5]}}
    given = {"y": LABELS, "offset": OFFSET}
    sampled = sq.Explainer(model, X[-4:], **options)(ROWS, **given)
    exact = sq.Explainer(model, X[-4:], relative_error=0, **options)(ROWS, **given)
    assert_covered(sampled, exact.values)
    odds = model.decision_function(ROWS) + OFFSET
    np.testing.assert_allclose(sampled.totals, np.logaddexp(0, odds) - LABELS * odds, atol=1e-9)


def test_aggregated_pairs_know_their_errors(model, always_sample):
    sampled, exact = (
        sq.Explainer(model, X[-4:], relative_error=error).interactions(ROWS, aggregate=True)
        for error in (0.01, 0)
    )
    assert_covered(sampled, exact.values)


def test_a_row_depends_on_itself_alone(model, always_sample):
    together = sq.explain(model, ROWS, X[-20:], n_jobs=2)
    alone = sq.explain(model, ROWS[2:], X[-20:], n_jobs=1)
    np.testing.assert_allclose(together.values[2:], alone.values, atol=1e-12)


def test_a_cheap_row_is_enumerated(model):
    result = sq.explain(model, ROWS, X[-6:])
    assert result.method == "enumeration"
    worth = twins.interventional_worth(model.decision_function, ROWS, X[-6:])
    np.testing.assert_allclose(result.values, twins.values(worth), atol=1e-12)


@pytest.mark.parametrize("n_calls", [100, 1000, 10_000])
def test_no_hybrid_is_predicted_twice(n_calls):
    """Each background row differs from the row in a few columns of its own."""
    background, seen = X[-10:] * (abs(X[-10:]) > 0.7), []

    def predict(rows):
        seen.extend(map(bytes, rows))
        return mixed(rows)

    sq.estimate(predict, np.full((1, 12), 9.0) * (np.arange(12) < 1), background, n_calls=n_calls)
    hybrids = [row for row in seen[11:] if np.count_nonzero(np.frombuffer(row)[1:])]
    assert len(set(hybrids)) == len(hybrids) <= n_calls


def test_a_few_strong_interactions_are_found():
    def worth(present):
        return present[:, :5].all(axis=1) - 2.0 * (present[:, 4:7].all(axis=1) & ~present[:, 9])

    exact = np.zeros(30)
    exact[:5] += 1 / 5
    exact[4:7] -= 2 / 12
    exact[9] += 2 / 4
    np.testing.assert_allclose(
        sq.estimate_game(worth, 30, n_calls=1500).values[0], exact, atol=1e-4
    )


@pytest.mark.parametrize("n_calls", [200, 3000])
@pytest.mark.parametrize("n_background", [1, 3, 60])
def test_the_fitted_control_adds_no_bias(n_background, n_calls):
    """Its own values must be those of the very game that it takes from the worths."""
    background = X[-n_background:] * (abs(X[-n_background:]) > 0.1)
    row, weights = X[:1] * (np.arange(12) > 0), 1.0 + np.arange(n_background) % 3
    options = {"n_calls": n_calls // 2 + 50 * n_background, "background_weights": weights}
    results = [sq.estimate(mixed, row, background, seed=seed, **options) for seed in range(12)]
    exact = twins.values(twins.interventional_worth(mixed, row, background, weights))
    errors = np.array([result.values - exact for result in results])
    spreads = np.sqrt(np.mean([result.standard_errors**2 for result in results], axis=0) / 12)
    assert np.sqrt(np.mean((errors.mean(axis=0) / (spreads + 1e-12)) ** 2)) < 1.6
    np.testing.assert_allclose(results[0].totals, mixed(row), atol=1e-9)


def test_blocks_of_a_called_game_are_its_hybrids():
    rng, pairs = np.random.default_rng(0), np.array([0, 1, 1])
    background = np.where(rng.random((2, 12)) < 0.3, X[0], X[-2:])
    hybrids, everyone = Hybrids(as_table(X[:1]), as_table(background), np.arange(12)), np.arange(12)
    rows, donors = np.zeros(2, int), np.arange(2)
    matters, ends = hybrids.matters(rows, donors, everyone), (mixed(background), mixed(X[rows]))
    games = CalledPairGames(hybrids, rows, donors, everyone, matters, *ends, mixed)
    slots, present = Movers.of(matters, everyone).slots, rng.integers(-(2**63), 2**63, (3, 12))
    gains = games.in_blocks(Blocks(pairs, slots, present))
    for block, pair in enumerate(pairs):
        is_own = present[block, slots[pair]] >> np.arange(64)[:, None] & 1
        expected = mixed(np.where(is_own, X[0], background[pair])) - ends[0][pair]
        np.testing.assert_allclose(gains[:, block].T, expected, atol=1e-14)


def test_estimate_adds_an_offset_to_the_base_values():
    result = sq.estimate(mixed, ROWS, X[-3:], offset=OFFSET, n_calls=100)
    np.testing.assert_allclose(result.totals, mixed(ROWS) + OFFSET[:, None], atol=1e-9)
    with pytest.raises(ValueError, match="offset must be finite"):
        sq.estimate(mixed, ROWS, X[-3:], offset=[1.0, 2.0])


def test_a_rows_random_numbers_do_not_depend_on_its_container():
    row = np.array([[0.0, 2.0, np.nan]])
    tables = row, row.astype(np.float32), scipy.sparse.csr_array(row), row + 1
    draws = [Streams(InputRows(as_table(each), row)).take([0], 1).item() for each in tables]
    assert draws[0] == draws[1] == draws[2] != draws[3]
