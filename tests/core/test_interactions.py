"""What is built on the interaction indices and on the gradient."""

from itertools import combinations

import numpy as np
import pytest

import shapquad as sq
from shapquad import budgets
from shapquad.core.subsets import distinct_subsets, find_subsets
from tests import twins
from tests.random_trees import chain, random_ensemble, random_rows

TREES, ROWS = random_ensemble(3, width=2), random_rows(3, 6)
WORTH = twins.path_dependent_worth(TREES, ROWS)
BERNOULLI = [1, -1 / 2, 1 / 6, 0, -1 / 30]


@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_aggregated_values_are_k_sii_and_add_up(order):
    found = sq.Explainer(TREES).interactions(ROWS, order, aggregate=True)
    every = [s for size in range(1, order + 1) for s in combinations(range(5), size)]
    for place, subset in enumerate(found.subsets):
        expected = sum(
            BERNOULLI[len(larger) - len(subset)] * twins.interaction(WORTH, larger, sq.Shapley())
            for larger in every
            if set(subset) <= set(larger)
        )
        np.testing.assert_allclose(found.values[:, place], expected, atol=1e-12)
    np.testing.assert_allclose(found.base_values + found.values.sum(axis=1), WORTH[-1], atol=1e-12)


def test_only_subsets_that_share_a_path_are_stored():
    stumps = random_ensemble(0, n_features=1000, n_trees=30, depth=2)
    found = sq.Explainer(stumps).interactions(random_rows(0, 2, 1000))
    assert 0 < len(found.subsets) <= 60
    assert found.subsets == sorted(found.subsets)


def test_strongest_subsets_are_found_chunk_by_chunk(monkeypatch):
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 500)
    subsets = list(combinations(range(5), 3))
    strengths = abs(twins.values(WORTH, subsets=subsets)).mean(axis=0).sum(axis=1)
    found = sq.Explainer(TREES).strongest_interactions(ROWS, 3, top=4)
    assert found.subsets == [subsets[place] for place in np.argsort(-strengths)[:4]]
    np.testing.assert_allclose(found.strengths, np.sort(strengths)[::-1][:4])


def test_requests_too_large_for_memory_are_refused_with_their_size():
    explainer = sq.Explainer(chain(200))
    with pytest.raises(sq.TooLargeError, match=r"GB.*lower order"):
        explainer.interactions(np.ones(200), order=9)
    with pytest.raises(sq.TooLargeError, match="of order 100"):
        explainer.interactions(np.ones(200), order=100, aggregate=True)
    many = np.broadcast_to(np.ones(200), (2 * 10**7, 200))
    with pytest.raises(sq.TooLargeError, match=r"GB.*strongest_interactions"):
        explainer.interactions(many)


def test_subsets_too_long_for_one_number_are_still_sorted_and_found():
    subsets = np.sort(np.random.default_rng(0).integers(70_000, size=(50, 5)), axis=1)
    listed = distinct_subsets(np.concatenate([subsets, subsets]), 70_000)
    assert listed.tolist() == sorted(subsets.tolist())
    assert (listed[find_subsets(listed, subsets, 70_000)] == subsets).all()


@pytest.mark.parametrize("index", [sq.Shapley(), sq.BetaShapley(4, 1)])
def test_the_credit_curve_traces_banzhaf_values_and_its_area_is_the_index(index):
    curve = sq.Explainer(TREES).credit_curve(ROWS, index, points=5)
    np.testing.assert_allclose(curve.areas, twins.values(WORTH, index), atol=1e-12)
    np.testing.assert_allclose(
        curve.values[:, :, 1], twins.values(WORTH, sq.Banzhaf(0.25)), atol=1e-12
    )


def test_ranking_follows_its_definition():
    explainer = sq.Explainer(TREES)
    found = explainer.rank(ROWS, steps=4, rate=0.7)
    for output in range(2):
        p, climbs = np.full((6, 5), 0.5), []
        for _ in range(4):
            both = explainer.gradient(ROWS, p).values + explainer.gradient(ROWS, 1 - p).values
            climbs.append(both[..., output] / 2)
            p = np.clip(p + 0.7 * climbs[-1], 0, 1)
        np.testing.assert_allclose(found.values[..., output], np.mean(climbs, axis=0), atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.interactions(ROWS, 6), "from 1 to the 5 features"),
        (lambda e: e.interactions(ROWS, 2.0), "positive integer"),
        (lambda e: e.interactions(ROWS, 2, sq.Banzhaf(), aggregate=True), "k-SII"),
        (lambda e: e(ROWS, "banzhaf"), "index must be"),
        (lambda e: e(ROWS, y=[1] * 6), "only with"),
        (lambda e: e(ROWS, offset=[1, 2]), "offset must be"),
        (lambda e: e.gradient(ROWS, 1.5), "from 0 to 1"),
        (lambda e: e.rank(ROWS, rate=0), "rate must be"),
        (lambda e: sq.Banzhaf(1), "p must be"),
        (lambda e: sq.BetaShapley(1, float("nan")), "beta must be"),
        (lambda e: sq.Explainer(TREES, output="margin"), "output must be"),
        (lambda e: sq.Explainer(TREES, n_jobs=0), "n_jobs"),
        (lambda e: sq.Explainer(TREES, ROWS[:0]), "no rows"),
        (lambda e: sq.Explainer(TREES, ROWS, background_weights=[-1] * 6), "not negative"),
        (lambda e: sq.Explainer(TREES, background_weights=[1]), "without a background"),
        (lambda e: sq.explain(TREES, ROWS, bakground=ROWS), "bakground"),
        (lambda e: sq.Explainer(object()), "no reader"),
    ],
)
def test_faulty_requests_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(sq.Explainer(TREES))
