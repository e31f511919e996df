"""A new kind of model needs only a form, its game, and one entry in the registry."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.core import registry
from shapquad.core.game import Game, Solver
from shapquad.models.form import Form
from shapquad.models.sums import FormSum, SumPart
from shapquad.readers.common import dispatch
from tests import twins

X = np.random.default_rng(0).normal(size=(40, 3))
Y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2]
ROWS, BACKGROUND = X[:4], X[4:9]


class Sines(Form):
    """The sum over columns j of weights[j] * sin(x[j])."""

    n_outputs, has_output_axis = 1, False

    def __init__(self, weights):
        self.weights, self.n_features = np.asarray(weights, float), len(weights)

    def predict(self, rows):
        return np.sin(rows) @ self.weights


class SinesGame(Game):
    """The game is additive, so each player earns its own terms, less their background mean."""

    name, longest_product = "interventional", 1

    def __init__(self, form, spec):
        self.form, self.n_players = form, spec.n_players
        self.owners = np.eye(spec.n_players)[spec.players]
        self.means = spec.background.weights @ np.sin(spec.background.rows)
        self.base_value = np.array([self.means @ form.weights])
        self.magnitude = np.array([abs(form.weights).sum()])

    def gains(self, rows):
        return (((np.sin(rows) - self.means) * self.form.weights) @ self.owners)[:, :, None]

    def predict(self, rows):
        return self.form.predict(rows)[:, None]

    def count_subsets(self, order):
        return self.n_players if order == 1 else 0

    def solver(self, index, order, n_rows):
        return SinesSolver(self, order)

    def gradient(self, rows, probabilities):
        gains = self.gains(rows)
        return self.base_value + (probabilities[:, :, None] * gains).sum(axis=1), gains


class SinesSolver(Solver):
    def __init__(self, game, order):
        self.game = game
        subsets = list(combinations(range(game.count_subsets(order)), order))
        self.subsets = np.array(subsets, np.int64).reshape(-1, order)

    def solve(self, rows):
        return self.game.gains(rows)[:, : len(self.subsets)]


build_game = SinesGame


class SineRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.form_, self.n_features_in_ = Sines(np.linalg.lstsq(np.sin(X), y)[0]), X.shape[1]
        return self

    def predict(self, X):
        return self.form_.predict(X)


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(registry.GAMES, ("Sines", "cpu"), __name__)
    monkeypatch.setattr(dispatch, "_registered", {})
    sq.register_reader(SineRegressor, lambda model: model.form_)


def assert_enumerated(model, predict):
    worth = twins.interventional_worth(predict, ROWS, BACKGROUND)
    explanation = sq.explain(model, ROWS, BACKGROUND)
    assert_allclose(explanation.values, twins.values(worth), atol=1e-12)


def test_a_registered_form_is_a_model_of_plain_numbers(registered):
    form = Sines([1.0, -2.0, 0.5])
    assert_enumerated(form, form.predict)
    with pytest.raises(ValueError, match=r"column 1 .*NaN"):
        sq.explain(form, [[0.0, np.nan, 0.0]], BACKGROUND)


def test_it_can_be_part_of_a_sum(registered):
    first, second = Sines([1.0, -2.0]), Sines([3.0, 0.5])
    parts = (
        SumPart(first, np.array([0, 1]), np.array([[1.0]])),
        SumPart(second, np.array([2, 1]), np.array([[-0.5]])),
    )
    assert_enumerated(
        FormSum(parts, 3, has_output_axis=False),
        lambda rows: first.predict(rows[:, :2]) - 0.5 * second.predict(rows[:, [2, 1]]),
    )


def test_it_can_vote_with_other_kinds_of_model_in_a_pipeline(registered):
    members = SineRegressor(), DecisionTreeRegressor(max_depth=3), Ridge()
    committee = VotingRegressor([(type(m).__name__, m) for m in members], weights=[3, 2, 1])
    model = make_pipeline(StandardScaler(), committee).fit(X, Y)
    assert_enumerated(model, model.predict)


def test_a_form_without_a_game_is_refused():
    with pytest.raises(sq.UnsupportedModelError, match="Sines has no game"):
        sq.explain(Sines([1.0, 2.0, 3.0]), ROWS, BACKGROUND)
