"""The drop-in's probabilities and losses, which are rescaled for each background row as shap's."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from sklearn.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
)

import shapquad as sq
from shapquad.compat import rescaling, slopes
from shapquad.compat.tree_explainer import _RescalingExplainer
from shapquad.core.game import Background
from shapquad.core.responses import response_of
from shapquad.models import links
from shapquad.trees import weighted, weighted_tables
from shapquad.trees.forest import Forest
from tests import extreme_margins, twins
from tests.random_trees import random_ensemble, random_rows

ROWS, BACKGROUND = random_rows(0, 40), random_rows(1, 9)
WEIGHTS = np.arange(1, 10) / 45
NUMBERS, LABELS = np.linspace(-1, 1, 40), np.arange(40) % 2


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


def rescaled_shares(predict, rows, background, weights):
    """Each pair of classes moves by its own sigmoid's chord, times its share at either end."""
    total = 0
    for other, weight in zip(background, weights, strict=True):
        worth = twins.interventional_worth(predict, rows, other[None])
        raw, gaps = twins.values(worth), worth[..., :, None] - worth[..., None, :]
        is_tie = abs(gaps[-1] - gaps[0]) < 1e-6
        start, end = gaps[0] - 1e-5 * is_tie, gaps[-1] + 1e-5 * is_tie
        pulls = (links.Sigmoid()(end) - links.Sigmoid()(start)) / (end - start)
        for shares in map(links.Softmax(), (worth[0], worth[-1])):
            pulls *= shares[:, :, None] + shares[:, None]
        total += weight * np.einsum("nkl,njkl->njk", pulls, raw[..., None] - raw[:, :, None])
    return total


def both_ways(explain, monkeypatch):
    """What `explain` gives pair by pair, and by products. Each time, the other way is removed."""
    found = []
    for fewest_pairs, unused in ((np.inf, "_by_products"), (0, "_pair_by_pair")):
        with monkeypatch.context() as patch:
            patch.setattr(rescaling, "_FEWEST_PAIRS_FOR_TABLES", fewest_pairs)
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
def test_products_give_the_values_of_all_pairs(link, y, bend, offset, monkeypatch):
    model, shift = reading(link, is_classifier=y is LABELS), 0 if offset is None else offset
    output = "response" if y is None else "log_loss"
    explainer = _RescalingExplainer(model, BACKGROUND, output=output, background_weights=WEIGHTS)
    by_pair, by_products = both_ways(lambda: explainer(ROWS, y=y, offset=offset), monkeypatch)
    predict = partial(twins.predict, model)
    expected = rescaled(predict, lambda raw: bend(raw + shift), ROWS, BACKGROUND, WEIGHTS)
    close = partial(np.testing.assert_allclose, rtol=0, atol=1e-8 * abs(expected).max())
    close(by_pair.values, expected)
    close(by_products.values, expected)
    close(by_products.values, by_pair.values)
    close(by_products.totals, bend(predict(ROWS) + shift))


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
    by_pair, by_products = both_ways(lambda: explainer.shap_values(X[:30], y[:30]), monkeypatch)
    np.testing.assert_allclose(by_products, by_pair, rtol=0, atol=1e-8)


@pytest.mark.parametrize("link", [links.SignedSquare(), links.Sigmoid(300.0)])
def test_slopes_that_no_series_fits_are_taken_pair_by_pair(link, monkeypatch):
    monkeypatch.setattr(rescaling, "_FEWEST_PAIRS_FOR_TABLES", 0)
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
    model, y = reading(link, width=3, is_classifier=True, classes=(0, 1, 2)), np.arange(40) % 3
    if isinstance(link, links.Identity):  # the leaves hold probabilities, as a forest's do
        model.form.value, model.form.base_value = links.Softmax()(model.form.value) / 4, np.zeros(3)
    found = _RescalingExplainer(model, BACKGROUND, output="log_loss")(ROWS, y=y)
    shares = link(twins.predict(model, ROWS))[np.arange(40), y]
    np.testing.assert_allclose(found.totals, -np.log(shares), atol=1e-10)


@pytest.mark.parametrize("offset", extreme_margins.OFFSETS)
@pytest.mark.parametrize(("link", "y", "twin"), extreme_margins.BENDS)
def test_slopes_at_ties_and_extreme_margins(link, y, twin, offset):
    def values_of(start, moves):
        slope = (twin(start + sum(moves)) - twin(start)) / sum(moves)
        return [slope * move for move in moves]

    extreme_margins.check(_RescalingExplainer, "stumps", link, y, offset, values_of)


@pytest.mark.parametrize("steepness", [0.1, 1.0, 4.0])
def test_a_softmax_by_products_and_pair_by_pair(steepness, monkeypatch):
    model = reading(links.Softmax(steepness), width=3)
    explainer = _RescalingExplainer(
        model, BACKGROUND, output="response", background_weights=WEIGHTS
    )
    expected = rescaled_shares(
        lambda rows: steepness * twins.predict(model, rows), ROWS, BACKGROUND, WEIGHTS
    )
    for found in both_ways(lambda: explainer(ROWS), monkeypatch):
        np.testing.assert_allclose(found.values, expected, rtol=0, atol=1e-9)


def test_separate_sigmoids_by_products_and_pair_by_pair(monkeypatch):
    model = reading(links.Sigmoid(), width=3)
    explainer = _RescalingExplainer(model, BACKGROUND, output="response")
    by_pair, by_products = both_ways(lambda: explainer(ROWS), monkeypatch)
    np.testing.assert_allclose(by_products.values, by_pair.values, rtol=0, atol=1e-9)


@pytest.mark.parametrize("spread", [0.0, 1.0, 20.0, 300.0])
def test_a_sigmoids_products_are_accurate_even_where_the_slope_is_tiny(spread):
    starts, ends = (spread * np.linspace(-1, 1, count)[:, None] for count in (7, 100))
    model = reading(links.Sigmoid())
    [part] = slopes.factorise_slopes(response_of(model, "response"), starts, ends, None, None).parts
    gap = np.maximum(abs(ends - starts.T), 1e-100) / 2
    expected = np.sinh(gap) / (4 * gap * np.cosh(ends / 2) * np.cosh(starts.T / 2))
    np.testing.assert_allclose(part().of_rows @ part().of_others.T, expected, rtol=2e-9)


def test_a_loss_that_bends_only_at_one_end_of_a_wide_background(monkeypatch):
    monkeypatch.setattr(rescaling, "_FEWEST_PAIRS_FOR_TABLES", 0)
    stumps = sq.TreeEnsemble(
        left=[1, -1, -1] * 2,
        right=[2, -1, -1] * 2,
        tree_sizes=[3, 3],
        feature=[0, 0, 0, 1, 1, 1],
        threshold=[0.5] * 6,
        value=[0, 4, -2e4, 0, 0, -54],
        cover=[1] * 6,
    )
    model = replace(sq.read_model(stumps), link=links.Sigmoid(), is_classifier=True)
    rows, background = np.tile([0.0, 1.0], (20, 1)), np.array([[0.0, 0.0], [1.0, 0.0]])
    found = _RescalingExplainer(model, background, output="log_loss")(rows, y=np.ones(20))
    predict, loss = partial(twins.predict, model), lambda raw: np.logaddexp(0, -raw)
    np.testing.assert_allclose(found.values, rescaled(predict, loss, rows, background, [0.5] * 2))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_forests_loss_is_flat_between_two_rows_that_it_rules_out(n_classes):
    X = np.random.default_rng(0).normal(size=(300, 3))
    y = np.digitize(X[:, 0] * X[:, 1], [0.0, 0.3][: n_classes - 1])
    model = RandomForestClassifier(7, random_state=0).fit(X, y)
    certain = X[model.predict_proba(X)[:, 0] == 0]
    found = sq.TreeExplainer(model, certain[:20], "log_loss").shap_values(certain[20:30], [0] * 10)
    np.testing.assert_array_equal(found, 0)
    explainer, rows, labels = sq.TreeExplainer(model, X[:50], "log_loss"), X[:60], y[60:120]
    totals = explainer.shap_values(rows, labels).sum(axis=1) + explainer.expected_value(labels)
    np.testing.assert_allclose(totals, explainer.model.predict(rows, labels), atol=1e-9)


@pytest.mark.parametrize("cost_of_walking", [1e-9, 0.05, 1e9], ids=["walked", "mixed", "tabulated"])
@pytest.mark.parametrize("seed", range(3))
def test_weighted_tables_give_the_values_of_all_pairs(seed, cost_of_walking, monkeypatch):
    monkeypatch.setattr(weighted, "_COST_OF_WEIGHING", cost_of_walking)
    monkeypatch.setattr(weighted, "TASK_BYTES", 2**14)
    monkeypatch.setattr(weighted, "KEPT_BYTES", seed * 500)
    monkeypatch.setattr(weighted, "_MANY_ROWS", 0)
    for name in ("ROWS_AT_ONCE", "_OTHERS_AT_ONCE"):
        monkeypatch.setattr(weighted_tables, name, 128)
    trees, rng = random_ensemble(seed, width=2 if seed else None), np.random.default_rng(seed)
    rows, others = np.tile(ROWS[:15], (10, 1)), np.tile(BACKGROUND[:5], (30, 1))
    forest = Forest(trees, np.arange(trees.n_features), trees.n_features)
    predict, used = partial(twins.predict, trees), forest.subsets(1)[:, 0]
    worths = (twins.interventional_worth(predict, rows[:15], other[None]) for other in others[:5])
    by_other = np.array([twins.values(each) for each in worths])
    by_other = np.tile(by_other.reshape(5, 15, -1, trees.n_outputs)[:, :, used], (30, 10, 1, 1))
    solver = weighted.WeightedSolver(forest, Background(others, np.ones(150)), sq.Shapley(), 150, 8)

    weights = rng.normal(size=(150, 150, trees.n_outputs))
    expected = np.einsum("nbk,bnjk->njk", weights, by_other)
    np.testing.assert_allclose(solver.solve_weighted(rows, weights), expected, atol=1e-10)
    for n_terms in (2, 11):
        of_rows, of_others = rng.normal(size=(2, 150, n_terms))
        expected = np.einsum("nb,bnj->nj", of_rows @ of_others.T, by_other[..., -1])
        found = solver.solve_products(rows, of_rows, of_others, trees.n_outputs - 1)
        np.testing.assert_allclose(found, expected, atol=1e-10)


def test_trees_without_splits_against_a_large_background():
    model = replace(sq.read_model(random_ensemble(0, depth=0)), link=links.Sigmoid())
    found = _RescalingExplainer(model, random_rows(1, 600), output="response")(ROWS)
    np.testing.assert_array_equal(found.values, 0)


@pytest.mark.parametrize("n_rows", [3, 50])
@pytest.mark.parametrize("model_output", ["probability", "log_loss"])
def test_a_large_background_of_several_classes(model_output, n_rows, monkeypatch):
    X = np.random.default_rng(0).normal(size=(2000, 5))
    y = np.digitize(X[:, 0] * X[:, 1] + X[:, 2], [-0.5, 0.5])
    model = GradientBoostingClassifier(n_estimators=3, random_state=0).fit(X[:200], y[:200])

    def explain(n_jobs):
        explainer = sq.TreeExplainer(model, X, model_output, n_jobs=n_jobs)
        return explainer.shap_values(X[:n_rows], y[:n_rows])

    with monkeypatch.context() as patch:
        patch.delattr("shapquad.trees.game._TreeSolver.solve_weighted")
        tabulated = explain(1)
        np.testing.assert_array_equal(explain(2), tabulated)
    monkeypatch.setattr(rescaling, "_FEWEST_PAIRS_FOR_TABLES", np.inf)
    np.testing.assert_allclose(tabulated, explain(1), rtol=0, atol=1e-10)
