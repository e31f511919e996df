"""What the tests of product games share: exact twins, and a short way to run a game."""

from fractions import Fraction
from itertools import combinations

import mpmath
import numpy as np

import shapquad as sq
from shapquad.core.game import Background, GameSpec
from shapquad.core.threads import working
from shapquad.data import as_table
from shapquad.products.game import build_game

INDICES = [sq.Shapley(), sq.BetaShapley(16, 1), sq.BetaShapley(0.3, 2.5), sq.Banzhaf(0.3)]

FACTORS = {
    "rbf": lambda x, c, gamma: np.exp(-gamma * (x - c) ** 2),
    "laplacian": lambda x, c, gamma: np.exp(-gamma * np.abs(x - c)),
    "chi2": lambda x, c, gamma: np.exp(-gamma * (x - c) ** 2 / np.where(x + c == 0, 1, x + c)),
}


def dense(matrix):
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


def game_of(model, background=None, weights=None, players=None, tolerance=None):
    reading = sq.read_model(model)
    players = np.arange(reading.n_inputs) if players is None else np.asarray(players)
    if background is not None:
        weights = np.ones(background.shape[0]) if weights is None else weights
        background = Background(reading.encode(as_table(background)), weights / weights.sum())
    return build_game(reading.form, GameSpec(players, players.max() + 1, background, tolerance))


def solve(game, X, index=INDICES[0], order=1, n_threads=1):
    """The values, (n_rows, n_subsets, n_outputs), and their subsets."""
    solver = game.solver(index, order, X.shape[0])
    with working(n_threads):
        values = solver.solve(X)
    return values, [tuple(subset) for subset in solver.subsets.tolist()]


def output(model, X, kept=True):
    """A ProductModel's output from its definition, with only the `kept` features' factors."""
    total = model.intercept + np.zeros((X.shape[0], 1))
    for term in model.terms:
        centres = dense(term.centres)
        for row, x in enumerate(dense(X)):
            if callable(term.kernel):
                factors = term.kernel(x, centres)
            else:
                factors = FACTORS[term.kernel](x, centres, term.gamma)
            total[row] += np.where(kept, factors, 1.0).prod(axis=1) @ term.coefficients
    return total


def dropping_worth(model, X, players=None):
    """worth[coalition, row, output] when an absent feature's factor is 1."""
    players = np.arange(model.n_features) if players is None else np.asarray(players)
    return np.stack([output(model, X, c >> players & 1) for c in range(2 ** (players.max() + 1))])


def multilinear(worth, probabilities):
    """The mean of worth[coalition, row, output] at each row's probabilities."""
    members = np.arange(len(worth))[:, None, None] >> np.arange(probabilities.shape[1]) & 1
    chances = np.where(members, probabilities, 1 - probabilities).prod(axis=2)
    return np.einsum("cr,crk->rk", chances, worth)


def all_subsets(n_players, order):
    return list(combinations(range(n_players), order))


def exact_index(present, absent, subset, index, number=Fraction):
    """A subset's index in one product game, in fractions or in `mpmath.mpf`, without quadrature."""
    value, by_size = number(1), [number(1)]
    for player, (o, z) in enumerate(zip(map(number, present), map(number, absent), strict=True)):
        if player in subset:
            value *= o - z
        else:
            by_size = [z * a + o * b for a, b in zip([*by_size, 0], [0, *by_size], strict=True)]
    weights = _size_weights(index, len(by_size) - 1, number)
    return value * sum(weight * total for weight, total in zip(weights, by_size, strict=True))


def _size_weights(index, n, number):
    """The mean of t^s (1 - t)^(n - s), for s from 0 to n."""
    if isinstance(index, sq.Banzhaf):
        p = number(index.p)
        return [p**size * (1 - p) ** (n - size) for size in range(n + 1)]
    alpha, beta = number(getattr(index, "alpha", 1)), number(getattr(index, "beta", 1))
    weights = [number(1)]
    for k in range(n):
        weights[0] *= (alpha + k) / (alpha + beta + k)
    for size in range(n):
        weights.append(weights[-1] * (beta + size) / (alpha + (n - size - 1)))
    return weights


def precise_rbf_index(x, b, centres, coefficients, gamma, subset, index):
    """A subset's index in an RBF model to 40 digits. `b` is a background row, or None."""

    def factors(row, centre):
        return [
            mpmath.exp(-gamma * (mpmath.mpf(v) - c) ** 2) for v, c in zip(row, centre, strict=True)
        ]

    with mpmath.workdps(40):
        return float(
            sum(
                a
                * exact_index(
                    factors(x, c), factors(c if b is None else b, c), subset, index, mpmath.mpf
                )
                for a, c in zip(coefficients.tolist(), centres.tolist(), strict=True)
            )
        )
