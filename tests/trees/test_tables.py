"""Tables for pieces of every shape, against their definitions."""

import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapquad as sq
from shapquad.budgets import WORKING_BYTES
from shapquad.core.game import GameSpec
from shapquad.trees import plan, stages
from shapquad.trees.build import build_game
from shapquad.trees.flatten import MOST_BITS
from shapquad.trees.forest import cheapest_cut
from shapquad.trees.lookup import PathDependentTables
from shapquad.trees.patterns import estimate_layouts
from shapquad.trees.stages import MANY_LANES, Problem, run_stages
from tests import twins
from tests.random_trees import random_ensemble, random_rows

INDICES = [sq.Shapley(), sq.Banzhaf(1e-300), sq.Banzhaf(1 - 1e-12), sq.BetaShapley(0.02, 30)]


def from_tables(trees, rows, index, order, rng, keeps_lines=False):
    """Values from tables alone, for pieces that are cut at random, and the stage."""
    n_players = rows.shape[1]
    forest = build_game(trees, GameSpec(np.arange(n_players), n_players, None)).forest
    splits = forest.splits
    cost = np.where(splits["n_bits"] > MOST_BITS, np.inf, rng.random(len(splits)) * splits["size"])
    roots = np.flatnonzero(cheapest_cut(splits, cost) & (splits["most_players"] >= order))
    subsets = list(combinations(range(n_players), order))
    values = np.zeros((len(rows), len(subsets)))
    if not len(roots):
        return values, None
    problem, merges_path = (
        Problem(forest, None, index, order, MANY_LANES),
        splits["depth"][roots] > 0,
    )
    stage = PathDependentTables(problem, forest.cut(roots), 1.0, keeps_lines, merges_path)
    listed = [subsets.index(tuple(subset)) for subset in forest.subsets(order)]
    values[:, listed] = run_stages([stage], rows, len(listed), MANY_LANES)
    return values, (stage, roots)


def enumerated(trees, rows, index, order):
    subsets = list(combinations(range(rows.shape[1]), order))
    return twins.values(twins.path_dependent_worth(trees, rows), index, subsets)


def with_lopsided_covers(trees, rng):
    """Some children get none of their parent's cover, and some next to none."""
    trees.cover[:] = rng.choice([0, 1e-13, 1e-6, 1, 1, 2, 3], len(trees.cover))
    return trees


@pytest.mark.parametrize("order", [1, 2, 3])
@given(
    seed=st.integers(0, 10**6),
    index=st.sampled_from(INDICES),
    n_features=st.sampled_from([3, 6]),
    is_lopsided=st.booleans(),
    keeps_lines=st.booleans(),
)
def test_any_cut_gives_the_enumerated_values(
    order, seed, index, n_features, is_lopsided, keeps_lines
):
    rng, rows = np.random.default_rng(seed), random_rows(seed, 600, n_features)
    trees = random_ensemble(seed, n_features, n_trees=2, depth=6)
    trees = with_lopsided_covers(trees, rng) if is_lopsided else trees
    checked = rng.choice(len(rows), 6)
    found = from_tables(trees, rows, index, order, rng, keeps_lines)[0][checked]
    np.testing.assert_allclose(found, enumerated(trees, rows[checked], index, order), atol=1e-12)


def oblivious(features, rng, scale=1.0):
    node = np.arange(2 ** (len(features) + 1) - 1)
    level = np.minimum(np.log2(node + 1).astype(int), len(features) - 1)
    return sq.TreeEnsemble(
        left=np.where(node < len(node) // 2, 2 * node + 1, -1),
        right=2 * node + 2,
        feature=np.array(features)[level],
        threshold=rng.random(len(features))[level],
        value=scale * rng.normal(size=len(node)),
        cover=rng.integers(0, 4, len(node)),
    )


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e55, 1e280])
@pytest.mark.parametrize("order", [1, 2])
def test_an_oblivious_tree_with_repeated_features_and_empty_leaves(order, scale):
    rng = np.random.default_rng(0)
    trees, rows = oblivious([0, 1, 2, 3, 4, 0, 1, 2, 3, 4], rng, scale), rng.random((5000, 5))
    solver = build_game(trees, GameSpec(np.arange(5), 5, None)).solver(sq.Shapley(), order, 10**5)
    expected = enumerated(trees, rows[-3:], sq.Shapley(), order)
    np.testing.assert_allclose(solver.solve(rows)[-3:, :, 0] / scale, expected / scale, atol=1e-12)
    if scale == 1:  # its fill is slow for its size, so its lines are kept
        [stage] = solver.stages()
        assert (len(stage.pieces), stage.prepared_bytes > 0) == (1, True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-6)])
@pytest.mark.parametrize("depth", [13, 16])  # a few nodes at once, and one
def test_a_deep_oblivious_tree_is_filled_within_one_threads_memory(depth, dtype, tolerance):
    rng = np.random.default_rng(0)
    trees, rows = oblivious(range(depth), rng), rng.random((70, depth))
    spec = GameSpec(np.arange(depth), depth, None, dtype=dtype)
    solver = build_game(trees, spec).solver(sq.Shapley(), 1, 10**5)
    assert [type(stage) for stage in solver.stages()] == [PathDependentTables]
    tracemalloc.start()
    found, peak = solver.solve(rows), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < WORKING_BYTES / 2
    walked = sq.explain(trees, rows[:40]).values
    np.testing.assert_allclose(found[:40, :, 0], walked, rtol=0, atol=tolerance * abs(walked).max())


def test_tables_that_are_slow_to_fill_are_filled_once_or_not_at_all(monkeypatch):
    monkeypatch.setattr(plan, "KEPT_BYTES", 1000)
    rng = np.random.default_rng(0)
    trees, rows = oblivious([0, 1, 2] * 4, rng), rng.random((3, 3))
    game = build_game(trees, GameSpec(np.arange(3), 3, None))
    few, many = (game.solver(sq.Shapley(), 1, n_rows) for n_rows in (1000, 10**6))
    assert all(len(stage.pieces) > 1 for stage in few.stages())  # so not the whole tree's table
    [stage] = many.stages()
    assert (len(stage.pieces), stage.prepared_bytes > 0, stage.is_kept) == (1, True, False)
    expected = enumerated(trees, rows, sq.Shapley(), 1)
    for solver in (few, many):
        np.testing.assert_allclose(solver.solve(rows)[:, :, 0], expected, atol=1e-12)


@given(seed=st.integers(0, 10**6))
def test_the_estimated_layouts_are_exact_for_few_players(seed):
    rng, rows = np.random.default_rng(seed), random_rows(seed, 1, 12)
    _, made = from_tables(random_ensemble(seed, 12, depth=7), rows, sq.Shapley(), 1, rng)
    if made:
        (stage, roots), pieces = made, made[0].pieces
        n_players, n_outer = (each[roots] for each in estimate_layouts(stage.problem.forest.splits))
        players = np.split(pieces.splits["player"], pieces.starts[1:-1])
        assert n_players.tolist() == [len(set(each)) for each in players]
        assert (n_outer <= stage._layouts["n_bits"] - stage._layouts["n_inner"]).all()


@pytest.mark.parametrize("n_rows", [3, 700])
def test_threads_that_share_the_stages_change_no_digit(n_rows, monkeypatch):
    trees, rows = random_ensemble(2, n_trees=30), random_rows(2, n_rows)
    expected = sq.explain(trees, rows).values
    monkeypatch.setattr(plan, "SPLITS_PER_STAGE", 50)
    monkeypatch.setattr(plan, "SET_UP_OF_TABLES", 0)
    monkeypatch.setattr(stages, "_SHIFT_PER_CONDITION", 0)
    monkeypatch.setattr(stages, "_SHIFT_PER_TARGET", 1)
    solver = build_game(trees, GameSpec(np.arange(5), 5, None)).solver(sq.Shapley(), 1, n_rows)
    assert len(stages._shifts(solver.stages(), n_rows, 5)) > 3
    alone, *shared = (sq.explain(trees, rows, n_jobs=n_jobs).values for n_jobs in (1, 2, 7))
    np.testing.assert_allclose(alone, expected, atol=1e-12)
    np.testing.assert_array_equal(shared, [alone, alone])
