"""Probabilities, means and losses, against enumeration of their own games."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import LinearRegression, PoissonRegressor

import shapquad as sq
from shapquad.compat.tree_explainer import _RescalingExplainer
from shapquad.models import links
from shapquad.models.schemas import OutputSchema
from tests import extreme_margins, twins
from tests.random_trees import random_ensemble, random_rows

ROWS, BACKGROUND = random_rows(0, 7), random_rows(1, 4)
WEIGHTS = np.array([1, 2, 3, 4]) / 10
OFFSET = np.linspace(-1, 1, 7)


def reading(link, width=None, **fields):
    return replace(sq.read_model(random_ensemble(5, width=width)), link=link, **fields)


def raw_outputs(model):
    """[coalition, row, background row, ...] on every mixture of `ROWS` with `BACKGROUND`."""
    predict = partial(twins.predict, model)
    return np.stack([twins.interventional_worth(predict, ROWS, b[None]) for b in BACKGROUND], 2)


def assert_enumerates(found, bent, atol):
    """`bent` is the explained function of `raw_outputs`."""
    worth = bent.mean(axis=2)
    np.testing.assert_allclose(found.values, twins.values(worth), atol=atol, strict=True)
    np.testing.assert_allclose(found.totals, worth[-1], atol=atol)
    assert found.exact


@pytest.mark.parametrize(
    "link", [links.Sigmoid(2.0), links.Exp(), links.Softplus(), links.SignedSquare()]
)
@pytest.mark.parametrize("order", [1, 2])
def test_a_response_has_the_values_of_its_own_game(link, order):
    model, rows = reading(link), np.vstack([ROWS[:2], BACKGROUND[0]])
    explainer = sq.Explainer(model, BACKGROUND, output="response", background_weights=WEIGHTS)
    found = explainer.interactions(rows, order)
    worth = twins.interventional_worth(
        lambda X: link(twins.predict(model, X)), rows, BACKGROUND, WEIGHTS
    )
    np.testing.assert_allclose(found.values, twins.values(worth, None, found.subsets), atol=1e-11)
    assert found.exact


@pytest.mark.parametrize(
    "link", [links.Sigmoid(), links.Softmax(), links.Softmax(300.0), links.OneVersusRest()]
)
def test_responses_with_an_offset(link):
    model, offset = reading(link, width=3), OFFSET[:, None] * [1, 0, -2]
    explainer = sq.Explainer(model, BACKGROUND, output="response")
    expected = link(twins.predict(model, ROWS) + offset)
    bent = link(raw_outputs(model) + offset[:, None])
    assert_enumerates(explainer(ROWS, offset=offset), bent, atol=1e-11)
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


@pytest.mark.parametrize(
    "model",
    [
        reading(links.Sigmoid(), is_classifier=True, classes=("a", "b")),
        reading(links.Softmax(), width=3, is_classifier=True, classes=("a", "b", "c")),
        probabilities(),
    ],
)
def test_log_loss(model):
    shares = model.link(raw_outputs(model))
    shares = np.stack([1 - shares, shares], axis=-1) if shares.ndim == 3 else shares
    truth = np.arange(7) % len(model.classes)
    found = sq.explain(model, ROWS, BACKGROUND, output="log_loss", y=np.array(model.classes)[truth])
    own = np.take_along_axis(shares, truth.reshape(1, 7, 1, 1), axis=3)[..., 0]
    assert_enumerates(found, -np.log(own), atol=1e-10)


def test_a_regressions_loss_is_its_squared_error():
    model = reading(links.Identity())
    found = sq.explain(model, ROWS, BACKGROUND, output="log_loss", y=OFFSET)
    assert_enumerates(found, (raw_outputs(model) - OFFSET[:, None]) ** 2, atol=1e-9)


@pytest.mark.parametrize("kind", [sq.Explainer, _RescalingExplainer])
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e12])
@pytest.mark.parametrize(
    ("link", "output"), [(links.Identity(), "log_loss"), (links.SignedSquare(), "response")]
)
def test_squares_are_alike_in_any_unit(link, output, unit, kind):
    """For the square of a sum, the drop-in's rescaled values are the true ones."""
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
    found = kind(model, [[0, 0]], output=output)([[0, 0], [1, 0], [1, 1]], y=y)
    expected = 1.1 * np.array([[0, 0], [7.7, 0], [6.6, -6.6]])  # the last two moves cancel
    np.testing.assert_allclose(found.values / unit**2, expected, atol=1e-9)


@pytest.mark.parametrize("form", ["line", "stumps"])
@pytest.mark.parametrize("offset", extreme_margins.OFFSETS)
@pytest.mark.parametrize(("link", "y", "twin"), extreme_margins.BENDS)
def test_values_at_ties_and_extreme_margins(link, y, twin, offset, form):
    def values_of(start, moves):
        both = twin(start + sum(moves)) - twin(start)
        return [(both + twin(start + a) - twin(start + b)) / 2 for a, b in (moves, moves[::-1])]

    extreme_margins.check(sq.Explainer, form, link, y, offset, values_of)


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


def test_what_cannot_be_explained_is_refused():
    for output in ("response", "log_loss"):
        with pytest.raises(ValueError, match="needs a background"):
            sq.Explainer(reading(links.Sigmoid()), output=output)
    with pytest.raises(sq.UnsupportedModelError, match="it is a label"):
        sq.Explainer(reading(links.NoResponse("it is a label")), output="response")
    with pytest.raises(sq.UnsupportedModelError, match="A loss needs"):
        sq.Explainer(reading(links.Exp()), output="log_loss")
    with pytest.raises(ValueError, match="no exact gradient"):
        sq.Explainer(reading(links.Exp()), BACKGROUND, output="response").gradient(ROWS)
    explainer = sq.Explainer(probabilities(), BACKGROUND, output="log_loss")
    with pytest.raises(ValueError, match="pass y="):
        explainer(ROWS)
    with pytest.raises(ValueError, match="y holds 'z'"):
        explainer(ROWS, y=["z"] * 7)
    labels = reading(links.Sigmoid(), width=2, is_classifier=True)
    with pytest.raises(ValueError, match="from 0 to 1"):
        sq.explain(labels, ROWS, BACKGROUND, output="log_loss", y=2 * np.eye(7, 2) - 1)


def test_targets_may_be_a_frame_of_nullable_columns():
    explainer = sq.Explainer(random_ensemble(5, width=2), BACKGROUND, output="log_loss")
    y = np.eye(7, 2)
    expected = (twins.predict(random_ensemble(5, width=2), ROWS) - y) ** 2
    np.testing.assert_allclose(explainer.predict(ROWS, y=pd.DataFrame(y).astype("Int64")), expected)
    with pytest.raises(ValueError, match="finite numbers"):
        explainer.predict(ROWS, y=pd.DataFrame(y).astype("Int64").shift())
