"""Sampled values are unbiased, know their errors, and depend on their own row alone."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    VotingClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import shapquad as sq
from shapquad import budgets
from shapquad.coalitions import rounds
from shapquad.coalitions import scale as coalition_scale
from shapquad.coalitions.bent_pairs import Evaluator, Request
from shapquad.coalitions.chords import Slopes, _slopes_between
from shapquad.core.bending import Bend
from shapquad.core.responses import response_of
from shapquad.errors import TooLargeError
from shapquad.models.links import OneVersusRest, Sigmoid, Softmax
from shapquad.models.products import LinearModel
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema

CANCER, IS_BENIGN = load_breast_cancer(return_X_y=True)
NARROW = CANCER[:, :12]


def boosted(X, y):
    return HistGradientBoostingClassifier(max_iter=40, max_depth=4).fit(X, y)


@pytest.fixture(scope="module")
def narrow_model():
    return boosted(NARROW, IS_BENIGN)


@pytest.fixture(scope="module")
def wide_model():
    return boosted(CANCER, IS_BENIGN)


@pytest.fixture
def always_sample(monkeypatch):
    """Models that are narrow enough for exact values are then sampled all the same."""
    monkeypatch.setattr(coalition_scale, "_ALWAYS_EXACT", 0)
    monkeypatch.setattr(coalition_scale, "_MOST_ROWS_FOR_SERIES", 0)
    monkeypatch.setattr(rounds, "time_to_enumerate", lambda *given: np.inf)


def assert_honest(sampled, exact):
    """95% intervals cover, are not needlessly wide, and the errors have no common direction."""
    errors, spreads = sampled.values - exact.values, sampled.standard_errors
    is_random = spreads > 1e-12
    assert is_random.mean() > 0.5
    assert abs(errors[~is_random]).max(initial=0) < 1e-9
    scores = errors[is_random] / spreads[is_random]
    assert 0.93 <= (abs(scores) <= 1.96).mean() <= 0.985
    toward_larger = np.sign(exact.values[is_random]) * scores
    assert abs(toward_larger.mean()) < max(0.1, 4 / np.sqrt(len(scores)))


@pytest.mark.parametrize("n_background", [20, 400])
@pytest.mark.parametrize("index", [sq.Shapley(), sq.Banzhaf()])
def test_intervals_cover_on_real_data(narrow_model, always_sample, n_background, index):
    rows, given = NARROW[:160], (narrow_model, NARROW[-n_background:])
    options = {"output": "response", "background_weights": 1 + np.arange(n_background) % 3}
    sampled = sq.Explainer(*given, **options)(rows, index)
    assert_honest(sampled, sq.Explainer(*given, relative_error=0, **options)(rows, index))
    assert (sampled.standard_errors.max(axis=1) <= 0.01 * abs(sampled.values).max(axis=1)).all()
    assert sampled.error_bound is None
    assert "sampled" in sampled.inexact_reason
    if index.is_efficient:
        expected = narrow_model.predict_proba(rows)[:, 1]
        np.testing.assert_allclose(sampled.totals, expected, atol=1e-12)


def test_intervals_cover_on_thirty_columns(always_sample):
    X = scale(CANCER)
    given = LogisticRegression().fit(X, IS_BENIGN), X[:100], X[-30:]
    exact = sq.explain(*given, output="response", relative_error=0)
    assert_honest(sq.explain(*given, output="response"), exact)


@pytest.mark.parametrize("output", ["response", "log_loss"])
def test_intervals_cover_under_a_softmax(always_sample, output):
    X, y = load_wine(return_X_y=True)
    given = boosted(X, y), X, X[::12]
    options = {"output": output, "y": y if output == "log_loss" else None}
    assert_honest(sq.explain(*given, **options), sq.explain(*given, relative_error=0, **options))


@pytest.mark.parametrize("n_background", [10, 300])
def test_intervals_cover_for_many_classes(always_sample, n_background):
    X = np.random.default_rng(0).normal(size=(600, 8))
    model = LogisticRegression().fit(X, (X.sum(axis=1) + X[:, 0]).argsort().argsort() // 60)
    given = model, X[:12], X[-n_background:]
    sampled = sq.explain(*given, output="response", relative_error=0.03)
    assert_honest(sampled, sq.explain(*given, output="response", relative_error=0))
    np.testing.assert_allclose(sampled.totals, model.predict_proba(X[:12]), atol=1e-12)
    np.testing.assert_allclose(sampled.values.sum(axis=2), 0, atol=1e-12)


def test_a_rare_class_keeps_its_own_precision(always_sample):
    X = np.random.default_rng(0).normal(size=(600, 8))
    model = LogisticRegression().fit(X, np.arange(600) % 4)
    model.intercept_[0] -= 25
    sampled = sq.explain(model, X[:5], X[-20:], output="response")
    assert sampled.standard_errors[..., 0].max() < 0.05 * abs(sampled.values[..., 0]).max()


@pytest.mark.parametrize("link", [Sigmoid(2.0), Softmax(0.5), OneVersusRest()])
@pytest.mark.parametrize("output", ["response", "log_loss"])
def test_slopes_are_those_of_moving_one_raw_output(link, output):
    rng = np.random.default_rng(0)
    form = LinearModel(np.eye(4))
    reading = Reading(form=form, inputs=InputSchema.of_plain_numbers(form), link=link)
    response = response_of(reading, output)
    bend, offset = Bend(None, response, response.n_outputs), rng.normal(size=(2, 4))
    y = np.eye(4)[:2, None] if output == "log_loss" else None
    evaluator = Evaluator(None, None, None, bend, None, 0, False)
    request = Request(evaluator, None, None, offset, y, None, None, None, None)
    low, middle, high = np.sort(rng.normal(size=(3, 2, 3, 4)), axis=0)
    slopes = Slopes(*(np.concatenate(each) for each in _slopes_between(request, low, middle, high)))
    for moved in np.eye(4, dtype=bool):
        above, below = (bend(np.where(moved, end, middle), offset, y) for end in (high, low))
        found = slopes(((high - low) * moved).reshape(6, 4, 1).swapaxes(0, 1), np.arange(6))
        np.testing.assert_allclose(found[..., 0].T, (above - below).reshape(6, -1), atol=1e-14)


@pytest.mark.parametrize("n_classes", [2, 6])
def test_refitted_slopes_add_no_bias(always_sample, n_classes):
    """Rows that the trees cannot tell apart have the same values and independent errors."""
    X = np.random.default_rng(0).normal(size=(900, 8))
    score = X.sum(axis=1) + 2 * X[:, 0] * X[:, 1]
    model = boosted(X, score.argsort().argsort() * n_classes // len(X))
    rows = X[0] + 1e-12 * np.arange(300)[:, None]
    exact = sq.explain(model, rows[:1], X[-5:], output="response", relative_error=0).values
    sampled = sq.explain(model, rows, X[-5:], output="response", relative_error=1.0)
    errors, spreads = sampled.values - exact, sampled.standard_errors
    assert (abs(errors.mean(axis=0)) <= 4 * errors.std(axis=0) / np.sqrt(len(rows))).all()
    assert 0.85 < np.sqrt((errors**2).mean() / (spreads**2).mean()) < 1.1


def test_the_values_of_pairs_need_not_fit_in_memory(wide_model, monkeypatch):
    given = wide_model, CANCER[:2], CANCER[-50:]
    expected = sq.explain(*given, output="response")
    monkeypatch.setattr(budgets, "TASK_BYTES", 16_000)
    np.testing.assert_allclose(
        sq.explain(*given, output="response").values, expected.values, atol=1e-13
    )


@pytest.mark.parametrize("aggregate", [False, True])
def test_intervals_cover_for_interactions(narrow_model, always_sample, aggregate):
    sampled, exact = (
        sq.Explainer(
            narrow_model, NARROW[-20:], output="response", relative_error=error
        ).interactions(NARROW[:60], aggregate=aggregate)
        for error in (0.03, 0)
    )
    assert_honest(sampled, exact)
    if aggregate:
        np.testing.assert_allclose(sampled.values.sum(axis=1), exact.values.sum(axis=1), atol=1e-12)


@pytest.mark.parametrize("n_background", [50, 400])
def test_a_row_depends_on_neither_its_neighbours_nor_the_threads(wide_model, n_background):
    def explain(rows, n_jobs):
        background = CANCER[-n_background:]
        return sq.explain(wide_model, rows, background, output="response", n_jobs=n_jobs)

    batch = explain(CANCER[:70], 2)
    assert batch.standard_errors.any(axis=1).all()
    np.testing.assert_array_equal(explain(CANCER[:70], 1).values, batch.values)
    for rows in ([17], [69, 3]):
        alone = explain(CANCER[rows], 1)
        np.testing.assert_allclose(alone.values, batch.values[rows], rtol=0, atol=1e-13)
        np.testing.assert_allclose(alone.standard_errors, batch.standard_errors[rows], atol=1e-13)


@pytest.mark.parametrize("output", ["response", "log_loss"])
@pytest.mark.parametrize("n_background", [3, 300])
def test_rows_that_are_sampled_together_keep_their_own_offsets_and_targets(
    always_sample, output, n_background
):
    rng = np.random.default_rng(0)
    X, y, offset = rng.normal(size=(400, 7)), np.arange(400) % 3, rng.normal(size=(400, 3))
    model = LogisticRegression().fit(X + np.eye(3, 7)[y], y)
    explainer = sq.Explainer(model, X[-n_background:], output=output, relative_error=0.05)

    def explain(rows):
        targets = y[rows] if output == "log_loss" else None
        return explainer.interactions(X[rows], offset=offset[rows], y=targets)

    batch, rows = explain(np.arange(50)), [49, 1, 22]
    alone = explain(rows)
    np.testing.assert_allclose(alone.values, batch.values[rows], rtol=0, atol=1e-13)
    np.testing.assert_allclose(alone.standard_errors, batch.standard_errors[rows], atol=1e-13)


def test_a_smaller_relative_error_is_met(wide_model):
    result = sq.explain(
        wide_model, CANCER[:5], CANCER[-50:], output="response", relative_error=1e-3
    )
    assert (result.standard_errors.max(axis=1) <= 1e-3 * abs(result.values).max(axis=1)).all()


def test_an_unused_column_gets_exactly_nothing():
    X = np.column_stack([CANCER, np.zeros(len(CANCER))])
    result = sq.explain(boosted(X, IS_BENIGN), X[:5] + 1e-3, X[-300:], output="response")
    assert result.standard_errors.any()
    assert not result.values[:, -1].any()
    assert not result.standard_errors[:, -1].any()


def test_exact_values_of_many_players_are_refused_with_their_cost():
    X = np.random.default_rng(0).normal(size=(2000, 60))
    model = boosted(X, X.sum(axis=1) > 0)
    with pytest.raises(TooLargeError, match=r"2\^\d+ coalitions.*hours.*relative_error=0.01"):
        sq.explain(model, X[:3], X[-100:], output="response", relative_error=0)


def test_a_vote_that_rarely_changes_is_not_taken_for_constant(always_sample):
    """The first round mostly meets no positive vote, and so has twins that all agree."""
    X = np.random.default_rng(0).normal(size=(2000, 7))
    vote = VotingClassifier([("only", LogisticRegression())]).fit(X, X.sum(axis=1) > 7.5)
    negatives = X[~vote.predict(X)]
    rows = negatives[abs(negatives).max(axis=1) < 1.2][:6]
    exact = sq.explain(vote, rows, negatives, relative_error=0)
    sampled = sq.explain(vote, rows, negatives, relative_error=0.05)
    can_change = exact.values.any(axis=1)
    assert 0 < can_change.sum() < len(rows)
    assert (sampled.standard_errors.any(axis=1) == can_change).all()
    assert abs(sampled.values - exact.values).max() < 0.2 * abs(exact.values).max()


def test_intervals_cover_for_rare_events_against_a_large_background(always_sample):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 8))
    score = X[:, 0] * X[:, 1] + X[:, 2:].sum(axis=1) / 2 + rng.normal(size=len(X))
    given = boosted(X, score > np.quantile(score, 0.988)), X[:120], X[-3000:]
    exact = sq.explain(*given, output="response", relative_error=0)
    assert_honest(sq.explain(*given, output="response"), exact)


@pytest.mark.parametrize("output", ["response", "log_loss"])
def test_intervals_cover_if_one_row_of_a_large_background_has_a_huge_mean(always_sample, output):
    """Drawn only by its weight, that row would be missing from most samples and their errors."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 8))
    X[-1] = 2.5
    y = rng.poisson(np.exp(X.sum(axis=1) / 2.5))
    model = HistGradientBoostingRegressor(
        loss="poisson", max_iter=30, max_depth=4, learning_rate=0.2
    ).fit(X, y)
    given = model, X[:100], X[100:]
    options = {"output": output, "y": y[:100] if output == "log_loss" else None}
    options["background_weights"] = 3 - np.arange(1400) % 3
    exact = sq.explain(*given, relative_error=0, **options)
    sampled = sq.explain(*given, relative_error=0.03, **options)
    assert_honest(sampled, exact)
    np.testing.assert_allclose(sampled.totals, exact.totals, rtol=1e-9, atol=1e-11)
