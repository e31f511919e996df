"""A fit's clauses are the game that it reports, and it learns from the known lanes alone."""

import numpy as np
import pytest

from shapquad.coalitions.clause_search import Worths, fit_clauses
from shapquad.core.clauses import ClausePairGames
from shapquad.core.pair_games import Blocks

N_BLOCKS = 12


def sample_of(n_players):
    """Coalitions by block and lane, their worths, and the blocks' words."""
    first = np.random.default_rng(0).random((N_BLOCKS, 32, n_players)) < 0.5
    first[0, 0] = True
    z = np.concatenate([first, ~first], axis=1)
    worths = 3.0 * z[..., :3].all(axis=2) - (z[..., 1] & ~z[..., 3] & z[..., -1]) - 3 * z[..., 4]
    words = np.packbits(z.transpose(2, 0, 1).copy(), axis=2, bitorder="little").view("<i8")[..., 0]
    return worths, np.ascontiguousarray(words)


def fit(worths, words):
    """The last block is held out."""
    d, known = len(words), np.append(np.full(N_BLOCKS - 1, -1), 0)
    layout = np.array([0, N_BLOCKS]), np.array([d]), np.arange(d)[None]
    return fit_clauses(Worths(*layout, words, known, worths.ravel()), np.ones(1), 100)


@pytest.mark.parametrize("n_players", [6, 40])
@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_the_clauses_give_the_fitted_worths(n_players, noise):
    worths, words = sample_of(n_players)
    clauses, fitted = fit(worths + np.random.default_rng(1).normal(0, noise, worths.shape), words)
    game = ClausePairGames(clauses, np.array([0, len(clauses)]), np.ones((1, n_players), bool), 1)
    slots = np.arange(n_players, dtype=np.int32)[None]
    gains = game.in_blocks(Blocks(np.zeros(N_BLOCKS, int), slots, words.T.copy()))
    np.testing.assert_allclose(gains.ravel(), fitted, atol=1e-12)
    assert abs(fitted[0]) < 1e-12
    assert (fitted[-64:] - worths[-1]).std() < noise + 1e-3


def test_lanes_that_are_held_out_change_nothing():
    worths, words = sample_of(10)
    worths = np.sin(worths + np.arange(64))
    clauses, _ = fit(worths, words)
    worths[-1], words[:, -1] = 9.0, 5
    for name in ("value", "branch", "player"):
        np.testing.assert_array_equal(fit(worths, words)[0][name], clauses[name])
