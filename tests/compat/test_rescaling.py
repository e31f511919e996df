"""The drop-in's probabilities and losses, which are rescaled for each background row as shap's."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

import shapquad as sq
from shapquad.compat import pair_tables, rescaling
from shapquad.compat.tree_explainer import _RescalingExplainer
from shapquad.core.game import Background, GameSpec
from shapquad.models import links
from tests import extreme_margins, twins
from tests.random_trees import random_ensemble, random_rows

ROWS, BACKGROUND = random_rows(0, 12), random_rows(1, 9)
WEIGHTS = np.arange(1, 10) / 45
NUMBERS, LABELS = np.linspace(-1, 1, 12), np.arange(12) % 2


def reading(link, width=None, **fields):
    return replace(sq.read_model(random_ensemble(5, width=width)), link=link, **fields)


def rescaled(predict, bend, rows, background, weights):
    """Each background row's raw values, times the chord of `bend` from its output to the row's."""
    total = 0
    for other, weight in zip(background, weights, strict=True):
        worth = twins.interventional_worth(predict, rows, other[None])
        is_tie = abs(worth[-1] - worth[0]) < 1e-6  # then the chord is the tangent
        start, end = worth[0] - 1e-5 * is_tie, worth[-1] + 1e-5 * is_tie
        total += weight * ((bend(end) - bend(start)) / (end - start))[:, None] * twins.values(worth)
    return total


def both_ways(explain, monkeypatch):
    """What `explain` gives pair by pair, and term by term. Each time, the other way is removed."""
    found = []
    for pairs_per_row, unused in ((1e9, "_term_by_term"), (1e-9, "_pair_by_pair")):
        with monkeypatch.context() as patch:
            patch.setattr(rescaling, "_PAIRS_PER_ROW", pairs_per_row)
            patch.delattr(rescaling.RescaledScale, unused)
            found.append(explain())
    return found


@pytest.mark.parametrize(
    "link", [links.Sigmoid(2.0), links.Exp(), links.Softplus(), links.SignedSquare()]
)
def test_each_background_rows_values_are_scaled_by_the_links_chord(link):
    model, rows = reading(link), np.vstack([ROWS[:2], BACKGROUND[0]])
    found = _RescalingExplainer(model, BACKGROUND, output="response", background_weights=WEIGHTS)
    expected = rescaled(partial(twins.predict, model), link, rows, BACKGROUND, WEIGHTS)
    np.testing.assert_allclose(found(rows).values, expected, atol=1e-11)


@pytest.mark.parametrize("offset", [None, 2 * NUMBERS], ids=["plain", "offset"])
@pytest.mark.parametrize(
    ("link", "y", "bend"),
    [
        (links.Sigmoid(), None, lambda raw: 1 / (1 + np.exp(-raw))),
        (links.Exp(), None, np.exp),
        (links.Sigmoid(), LABELS, lambda raw: np.logaddexp(0, raw) - LABELS * raw),
        (links.Identity(), NUMBERS, lambda raw: (raw - NUMBERS) ** 2),
    ],
    ids=["probability", "mean", "log loss", "squared error"],
)
def test_the_chebyshev_series_gives_the_values_of_all_pairs(link, y, bend, offset, monkeypatch):
    model, shift = reading(link, is_classifier=y is LABELS), 0 if offset is None else offset
    output = "response" if y is None else "log_loss"
    explainer = _RescalingExplainer(model, BACKGROUND, output=output, background_weights=WEIGHTS)
    by_pair, by_term = both_ways(lambda: explainer(ROWS, y=y, offset=offset), monkeypatch)
    predict = partial(twins.predict, model)
    expected = rescaled(predict, lambda raw: bend(raw + shift), ROWS, BACKGROUND, WEIGHTS)
    close = partial(np.testing.assert_allclose, rtol=0, atol=1e-8 * abs(expected).max())
    close(by_pair.values, expected)
    close(by_term.values, expected)
    close(by_term.values, by_pair.values)
    close(by_term.totals, bend(predict(ROWS) + shift))


@pytest.mark.parametrize(
    ("kind", "model_output"),
    [
        (GradientBoostingClassifier, "probability"),
        (GradientBoostingClassifier, "predict_proba"),
        (GradientBoostingClassifier, "log_loss"),
        (GradientBoostingRegressor, "log_loss"),
    ],
)
def test_the_drop_in_gives_the_same_either_way(kind, model_output, monkeypatch):
    X = np.random.default_rng(0).normal(size=(90, 4))
    y = (X[:, 0] * X[:, 1] + X[:, 2] > 0) * 1
    model = kind(n_estimators=8, learning_rate=0.5, random_state=0).fit(X, y)
    explainer = sq.TreeExplainer(model, X[30:], model_output=model_output)
    by_pair, by_term = both_ways(lambda: explainer.shap_values(X[:30], y[:30]), monkeypatch)
    np.testing.assert_allclose(by_term, by_pair, rtol=0, atol=1e-8)


@pytest.mark.parametrize("link", [links.SignedSquare(), links.Sigmoid(300.0)])
def test_slopes_that_no_series_fits_are_taken_pair_by_pair(link, monkeypatch):
    monkeypatch.setattr(rescaling, "_PAIRS_PER_ROW", 1e-9)
    model, offset = reading(link), -twins.predict(reading(link), BACKGROUND).mean()
    found = _RescalingExplainer(model, BACKGROUND, output="response")(ROWS, offset=offset)
    expected = rescaled(
        lambda rows: twins.predict(model, rows) + offset, link, ROWS, BACKGROUND, [1 / 9] * 9
    )
    np.testing.assert_allclose(found.values, expected, atol=1e-11)


@pytest.mark.parametrize(
    "link", [links.Sigmoid(), links.Softmax(), links.Softmax(300.0), links.OneVersusRest()]
)
def test_several_outputs_add_up_with_an_offset(link):
    model, offset = reading(link, width=3), NUMBERS[:, None] * [1, 0, -2]
    found = _RescalingExplainer(model, BACKGROUND, output="response")(ROWS, offset=offset)
    np.testing.assert_allclose(found.totals, link(twins.predict(model, ROWS) + offset), atol=1e-11)


@pytest.mark.parametrize("link", [links.Softmax(), links.Identity()])
def test_the_log_loss_of_several_classes_adds_up(link):
    model, y = reading(link, width=3, is_classifier=True, classes=(0, 1, 2)), np.arange(12) % 3
    if isinstance(link, links.Identity):  # the leaves hold probabilities, as a forest's do
        model.form.value, model.form.base_value = links.Softmax()(model.form.value) / 4, np.zeros(3)
    found = _RescalingExplainer(model, BACKGROUND, output="log_loss")(ROWS, y=y)
    shares = link(twins.predict(model, ROWS))[np.arange(12), y]
    np.testing.assert_allclose(found.totals, -np.log(shares), atol=1e-10)


@pytest.mark.parametrize("offset", extreme_margins.OFFSETS)
@pytest.mark.parametrize(("link", "y", "twin"), extreme_margins.BENDS)
def test_slopes_at_ties_and_extreme_margins(link, y, twin, offset):
    def values_of(start, moves):
        slope = (twin(start + sum(moves)) - twin(start)) / sum(moves)
        return [slope * move for move in moves]

    extreme_margins.check(_RescalingExplainer, "stumps", link, y, offset, values_of)


@pytest.mark.parametrize("most_bits", [0, 3, 14], ids=["walked", "mixed", "tabulated"])
@pytest.mark.parametrize("seed", range(3))
def test_adding_up_weights_by_pattern_gives_the_values_of_all_pairs(seed, most_bits, monkeypatch):
    for name, value in {"_MOST_BITS": most_bits, "_MOST_OTHERS": 64, "_WALK_PER_LEAF": 1e6}.items():
        monkeypatch.setattr(pair_tables, name, value)
    monkeypatch.setattr(pair_tables, "_PIECES_PER_TASK", 3)
    monkeypatch.setattr(pair_tables, "KEPT_BYTES", seed * 10**6)
    trees, background = random_ensemble(seed), np.tile(BACKGROUND[:5], (14, 1))
    weights = np.random.default_rng(seed).normal(size=(len(ROWS), 70, 1))
    players = np.arange(trees.n_features)
    spec = GameSpec(players, len(players), Background(background, np.full(70, 1 / 70)))
    tables = pair_tables.PairTables(trees, spec, sq.Shapley(), players[:, None])
    worths = (
        twins.interventional_worth(partial(twins.predict, trees), ROWS, other[None])
        for other in background[:5]
    )
    expected = sum(weights[:, b::5].sum(axis=1) * twins.values(w) for b, w in enumerate(worths))
    for _ in range(2):  # the second time with what was kept
        found = tables.solve_weighted(ROWS, weights)[:, :, 0]
        np.testing.assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize("model_output", ["probability", "log_loss"])
def test_a_large_background_of_several_classes(model_output, monkeypatch):
    X = np.random.default_rng(0).normal(size=(2000, 5))
    y = np.digitize(X[:, 0] * X[:, 1] + X[:, 2], [-0.5, 0.5])
    model = GradientBoostingClassifier(n_estimators=3, random_state=0).fit(X[:200], y[:200])
    with monkeypatch.context() as patch:
        patch.delattr("shapquad.trees.game._TreeSolver.solve_weighted")
        tabulated = sq.TreeExplainer(model, X, model_output).shap_values(X[:11], y[:11])
    monkeypatch.setattr(rescaling, "_FEWEST_OTHERS_FOR_TABLES", np.inf)
    walked = sq.TreeExplainer(model, X, model_output).shap_values(X[:11], y[:11])
    np.testing.assert_allclose(tabulated, walked, atol=1e-12)
