"""Probabilities, means and losses, rescaled for each background row."""

from dataclasses import replace

import mpmath
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import LinearRegression, PoissonRegressor

import shapquad as sq
from shapquad.models import links
from shapquad.models.schemas import OutputSchema
from tests import twins
from tests.random_trees import random_ensemble, random_rows

ROWS, BACKGROUND = random_rows(0, 70), random_rows(1, 4)
WEIGHTS = np.array([1, 2, 3, 4]) / 10
OFFSET = np.linspace(-1, 1, 70)


def reading(link, width=None, **fields):
    return replace(sq.read_model(random_ensemble(5, width=width)), link=link, **fields)


@pytest.mark.parametrize(
    "link", [links.Sigmoid(2.0), links.Exp(), links.Softplus(), links.SignedSquare()]
)
@pytest.mark.parametrize("order", [1, 2])
def test_each_background_rows_values_are_scaled_by_the_links_chord(link, order):
    model, rows = reading(link), np.vstack([ROWS[:2], BACKGROUND[0]])
    explainer = sq.Explainer(model, BACKGROUND, output="response", background_weights=WEIGHTS)
    found = explainer.interactions(rows, order)
    expected = 0
    for other, weight in zip(BACKGROUND, WEIGHTS, strict=True):
        worth = twins.interventional_worth(lambda X: twins.predict(model, X), rows, other[None])
        move = worth[-1] - worth[0]
        chord = (link(worth[-1]) - link(worth[0])) / np.where(move == 0, 1, move)
        expected += weight * chord[:, None] * twins.values(worth, subsets=found.subsets)
    np.testing.assert_allclose(found.values, expected, atol=1e-11)
    assert "rescaled" in found.inexact_reason


@pytest.mark.parametrize("background", [None, BACKGROUND])
@pytest.mark.parametrize(
    "link", [links.Sigmoid(), links.Softmax(), links.Softmax(300.0), links.OneVersusRest()]
)
def test_responses_add_up_with_an_offset(background, link):
    model, offset = reading(link, width=3), OFFSET[:, None] * [1, 0, -2]
    explainer = sq.Explainer(model, background, output="response")
    expected = link(twins.predict(model, ROWS) + offset)
    np.testing.assert_allclose(explainer(ROWS, offset=offset).totals, expected, atol=1e-11)
    np.testing.assert_allclose(explainer.predict(ROWS, offset=offset), expected, atol=1e-12)


def test_a_softmax_of_two_is_the_sigmoid_of_their_gap():
    pair, gap = reading(links.Softmax(), width=2), reading(links.Sigmoid())
    gap.form.value, gap.form.base_value = np.diff(pair.form.value), np.zeros(1)
    gap.form.cover, gap.form.feature = pair.form.cover, pair.form.feature
    gap.form.missing_left, gap.form.categories = pair.form.missing_left, pair.form.categories
    both, one = (sq.explain(model, ROWS, BACKGROUND, output="response") for model in (pair, gap))
    np.testing.assert_allclose(both.values, np.stack([-one.values, one.values], 2), atol=1e-10)


def probabilities():
    model = reading(links.Identity(), width=3, is_classifier=True, classes=("a", "b", "c"))
    model.form.value, model.form.base_value = links.Softmax()(model.form.value) / 4, np.zeros(3)
    return model


@pytest.mark.parametrize("background", [None, BACKGROUND])
@pytest.mark.parametrize(
    "model",
    [
        reading(links.Sigmoid(), is_classifier=True, classes=("a", "b")),
        reading(links.Softmax(), width=3, is_classifier=True, classes=("a", "b", "c")),
        probabilities(),
    ],
)
def test_log_loss_adds_up(model, background):
    shares = model.link(twins.predict(model, ROWS))
    shares = np.column_stack([1 - shares, shares]) if shares.ndim == 1 else shares
    truth = np.arange(70) % len(model.classes)
    found = sq.explain(model, ROWS, background, output="log_loss", y=np.array(model.classes)[truth])
    assert found.values.shape == (70, 5)
    np.testing.assert_allclose(found.totals, -np.log(shares[np.arange(70), truth]), atol=1e-10)


def test_a_regressions_loss_is_its_squared_error():
    model = reading(links.Identity())
    found = sq.explain(model, ROWS, BACKGROUND, output="log_loss", y=OFFSET)
    np.testing.assert_allclose(found.totals, (twins.predict(model, ROWS) - OFFSET) ** 2, atol=1e-9)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e12])
@pytest.mark.parametrize(
    ("link", "output"), [(links.Identity(), "log_loss"), (links.SignedSquare(), "response")]
)
def test_squares_are_rescaled_alike_in_any_unit(link, output, unit):
    stumps = sq.TreeEnsemble(
        left=[1, -1, -1] * 2,
        right=[2, -1, -1] * 2,
        tree_sizes=[3, 3],
        feature=[0] * 3 + [1] * 3,
        threshold=[0.5] * 6,
        value=np.array([0, 0, 1.1, 0, 0, -1.1]) * unit,
        cover=[1] * 6,
        base_value=3.3 * unit,
    )
    model, y = replace(sq.read_model(stumps), link=link), [0] * 3 if output == "log_loss" else None
    found = sq.explain(model, [[0, 0], [1, 0], [1, 1]], [[0, 0]], output=output, y=y)
    expected = 1.1 * np.array([[0, 0], [7.7, 0], [6.6, -6.6]])  # the last two moves cancel
    np.testing.assert_allclose(found.values / unit**2, expected, atol=1e-9)


def _sigmoid(raw):
    return 1 / (1 + mpmath.exp(-raw))


@pytest.mark.parametrize("offset", [-300, -30, 0, 30, 300])
@pytest.mark.parametrize(
    ("link", "y", "twin"),
    [
        (links.Sigmoid(), None, _sigmoid),
        (links.Sigmoid(), 0, lambda raw: -mpmath.log(1 - _sigmoid(raw))),
        (links.Sigmoid(), 1, lambda raw: -mpmath.log(_sigmoid(raw))),
        (links.Exp(), None, mpmath.exp),
        (links.Softplus(), None, lambda raw: mpmath.log(1 + mpmath.exp(raw))),
        (links.SignedSquare(), None, lambda raw: raw * abs(raw)),
        (links.Softmax(), 1, lambda raw: mpmath.log(mpmath.exp(raw) + 2)),
        (links.OneVersusRest(), 0, lambda raw: mpmath.log(1 + 1 / _sigmoid(raw))),
    ],
)
def test_slopes_at_ties_and_extreme_margins(link, y, twin, offset):
    is_first = np.arange(3 if isinstance(link, links.Normalising) else 1) == 0
    weights = np.array([1.0, -1.0])
    linear = LinearRegression().fit(np.eye(2), np.zeros((2, len(is_first))))
    linear.coef_ = np.outer(is_first, weights)
    model = replace(sq.read_model(linear), link=link, is_classifier=y is not None)
    row, others, shares = (
        np.array([3.0, 2.0]),
        np.array([[1, 0], [1 + 2**-30, 0], [0, 7]]),
        [5, 2, 1],
    )
    output = "response" if y is None else "log_loss"
    explainer = sq.Explainer(model, others, output=output, background_weights=shares)
    found = explainer([row], y=None if y is None else [y], offset=[offset * is_first])
    expected = 0
    with mpmath.workdps(400):
        for other, share in zip(others, shares, strict=True):
            start = mpmath.mpf(other @ weights) + offset + mpmath.mpf("1e-50")  # breaks the tie
            end = mpmath.mpf(row @ weights) + offset
            slope = float((twin(end) - twin(start)) / (end - start))
            expected += share / 8 * slope * weights * (row - other)
    rounding = 1e-10 * min(1.0, abs(found.outputs.item()))
    np.testing.assert_allclose(found.values.reshape(2), expected, rtol=1e-6, atol=rounding)


@pytest.mark.parametrize("is_averaged", [False, True])
def test_values_whose_sum_is_only_rounding_are_refused(is_averaged):
    model = VotingRegressor([("log", PoissonRegressor()), ("plain", LinearRegression())])
    member = model.fit(np.eye(2), np.ones(2)).estimators_[0]
    member.coef_ = np.array([1.0, -1.0])
    model = model if is_averaged else member
    explainer = sq.Explainer(model, np.zeros((1, 2)), output="response")
    rows = np.array([[20.3, 20.0], [40.0, 0.0], [0.0, 40.0]])
    np.testing.assert_allclose(explainer(rows).outputs, model.predict(rows), rtol=1e-5, atol=1e-12)
    with pytest.raises(ValueError, match="lost in rounding"):
        explainer([[40.3, 40.0]])
    with pytest.raises(ValueError, match=r"e\+1\d that cancel"):  # the first row's are 1e26
        explainer([[60.0, 0.0], [40.3, 40.0]])


def test_a_saturated_sigmoid_has_no_slope():
    explainer = sq.Explainer(reading(links.Sigmoid()), BACKGROUND, output="response")
    assert not explainer(BACKGROUND, offset=1e13).values.any()


def test_an_additive_response_stays_exact():
    assert sq.explain(probabilities(), ROWS, BACKGROUND, output="response").exact


@pytest.mark.parametrize("replaces", [False, True])
def test_an_offset_enters_the_base_value_only(replaces):
    explainer = sq.Explainer(
        reading(links.Identity(), outputs=OutputSchema(replaced_by_offset=0.25 * replaces))
    )
    plain, shifted = explainer(ROWS), explainer(ROWS, offset=OFFSET)
    np.testing.assert_array_equal(shifted.values, plain.values)
    np.testing.assert_allclose(shifted.base_values, plain.base_values + OFFSET - 0.25 * replaces)


def test_what_cannot_be_rescaled_is_refused():
    with pytest.raises(sq.UnsupportedModelError, match="it is a label"):
        sq.Explainer(reading(links.NoResponse("it is a label")), output="response")
    with pytest.raises(sq.UnsupportedModelError, match="log loss needs"):
        sq.Explainer(reading(links.Exp()), output="log_loss")
    with pytest.raises(ValueError, match="no exact gradient"):
        sq.Explainer(reading(links.Exp()), output="response").gradient(ROWS)
    explainer = sq.Explainer(probabilities(), output="log_loss")
    with pytest.raises(ValueError, match="pass y="):
        explainer(ROWS)
    with pytest.raises(ValueError, match="y holds 'z'"):
        explainer(ROWS, y=["z"] * 70)
    labels = reading(links.Sigmoid(), width=2, is_classifier=True)
    with pytest.raises(ValueError, match="from 0 to 1"):
        sq.explain(labels, ROWS, output="log_loss", y=2 * np.eye(70, 2) - 1)


def test_targets_may_be_a_frame_of_nullable_columns():
    explainer, y = sq.Explainer(random_ensemble(5, width=2), output="log_loss"), np.eye(70, 2)
    expected = (twins.predict(random_ensemble(5, width=2), ROWS) - y) ** 2
    np.testing.assert_allclose(explainer.predict(ROWS, y=pd.DataFrame(y).astype("Int64")), expected)
    with pytest.raises(ValueError, match="finite numbers"):
        explainer.predict(ROWS, y=pd.DataFrame(y).astype("Int64").shift())
