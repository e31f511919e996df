"""Slow twins, written from the definitions. A coalition is an integer with one bit a player."""

import math
from itertools import combinations

import numpy as np

import shapquad as sq
from shapquad.data import as_table


def coalition_weight(index, size, n_others):
    """The weight of one coalition of `size` out of `n_others` players."""
    if isinstance(index, sq.Banzhaf):
        return index.p**size * (1 - index.p) ** (n_others - size)
    alpha, beta = (index.alpha, index.beta) if isinstance(index, sq.BetaShapley) else (1, 1)
    return math.exp(_log_beta(size + beta, n_others - size + alpha) - _log_beta(beta, alpha))


def _log_beta(a, b):
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def interaction(worth, subset, index):
    """The index of `subset`, from `worth[coalition]`, whose further axes are kept."""
    n_players = len(worth).bit_length() - 1
    members = sum(1 << player for player in subset)
    outside = np.array([c for c in range(len(worth)) if not c & members])
    weights = [
        coalition_weight(index, int(c).bit_count(), n_players - len(subset)) for c in outside
    ]
    return np.tensordot(weights, _difference(worth, subset, outside), axes=1)


def _difference(worth, subset, outside):
    """The discrete derivative by the players of `subset`, at the coalitions `outside`."""
    return sum(
        (-1) ** (len(subset) - size) * worth[outside | sum(1 << player for player in part)]
        for size in range(len(subset) + 1)
        for part in combinations(subset, size)
    )


def values(worth, index=None, subsets=None):
    """(n_rows, n_subsets, ...) from `worth[coalition, row, ...]`; by default Shapley values."""
    if subsets is None:
        subsets = [(player,) for player in range(len(worth).bit_length() - 1)]
    return np.stack([interaction(worth, s, index or sq.Shapley()) for s in subsets], axis=1)


def expansion(worth, order, index):
    """The subsets up to `order` and their (n_rows, n_subsets, ...) values, from the definition."""
    n = len(worth).bit_length() - 1
    subsets = [s for size in range(1, order + 1) for s in combinations(range(n), size)]
    if isinstance(index, sq.ShapleyTaylor):
        return subsets, np.stack([_shapley_taylor(worth, s, order) for s in subsets], axis=1)
    masks = np.array([sum(1 << player for player in subset) for subset in subsets])
    design = (np.arange(len(worth))[:, None] & masks == masks).astype(float)
    gains = (worth - worth[0]).reshape(len(worth), -1)
    if isinstance(index, sq.FaithBanzhaf):
        fit = np.linalg.lstsq(np.column_stack([design, np.ones(len(worth))]), gains)[0][:-1]
    else:  # KernelSHAP's weights, and a Lagrange multiplier for the full coalition
        sizes = [coalition.bit_count() for coalition in range(len(worth))]
        weights = [1 / (math.comb(n, s) * s * (n - s)) if 0 < s < n else 0.0 for s in sizes]
        weighted, ones = design.T * weights, np.ones((1, len(masks)))
        system = np.block([[weighted @ design, ones.T], [ones, np.zeros((1, 1))]])
        fit = np.linalg.solve(system, np.vstack([weighted @ gains, gains[-1]]))[:-1]
    return subsets, fit.reshape(len(subsets), *worth.shape[1:]).swapaxes(0, 1)


def _shapley_taylor(worth, subset, order):
    n, members = len(worth).bit_length() - 1, sum(1 << player for player in subset)
    if len(subset) < order:
        return _difference(worth, subset, 0)
    outside = [c for c in range(len(worth)) if not c & members]
    weights = [order / n / math.comb(n - 1, c.bit_count()) for c in outside]
    return np.tensordot(weights, _difference(worth, subset, np.array(outside)), axes=1)


def goes_left(trees, node, x):
    x = float(x)
    if math.isnan(x):
        return bool(trees.missing_left[node])
    sets = trees.categories
    for position in np.flatnonzero(sets.nodes == node):
        words = sets.words[sets.starts[position] : sets.starts[position + 1]]
        return 0 <= x < 32 * len(words) and bool(int(words[int(x) // 32]) >> int(x) % 32 & 1)
    return x <= trees.threshold[node]


def tree_output(trees, row, is_present=lambda column: np.ones(1)):
    """The expected output, (n_coalitions, n_outputs), if absent columns follow the covers."""
    total = trees.base_value + np.zeros((len(is_present(0)), 1))
    for first, output in zip(trees.tree_starts, trees.tree_output, strict=False):
        pending = [(first, np.ones(len(total)))]
        while pending:
            node, weight = pending.pop()
            if trees.left[node] == -1:
                leaf = trees.value[node]
                total[:, output : output + len(leaf)] += weight[:, None] * leaf
            elif weight.any():
                left, right = first + trees.left[node], first + trees.right[node]
                cover = trees.cover[left] + trees.cover[right]
                share = trees.cover[left] / cover if cover else 0.5
                column = trees.feature[node]
                share = np.where(is_present(column), goes_left(trees, node, row[column]), share)
                pending += [(left, weight * share), (right, weight * (1 - share))]
    return total


def _shaped(reading, outputs):
    return outputs if reading.form.has_output_axis else outputs[..., 0]


def predict(model, X):
    """A tree model's raw output as we read it. `X` has the model's columns in its order."""
    reading = sq.read_model(model)
    rows = reading.encode(as_table(X))
    return _shaped(reading, np.array([tree_output(reading.form, row)[0] for row in rows]))


def path_dependent_worth(model, X, player_of_input=None):
    """worth[coalition, row, ...] of a tree model without a background."""
    reading = sq.read_model(model)
    players = np.arange(reading.n_inputs) if player_of_input is None else player_of_input
    coalitions = np.arange(2 ** (max(players) + 1))

    def is_present(column):
        return coalitions >> (players[reading.sources[column]] if len(reading.sources) else 0) & 1

    rows = reading.encode(as_table(X))
    return _shaped(reading, np.stack([tree_output(reading.form, r, is_present) for r in rows], 1))


def interventional_worth(predict_rows, X, background, weights=None, player_of_input=None):
    """worth[coalition, row, ...] from `predict_rows` on hybrid rows: arrays or pandas frames."""
    n_rows, n_inputs = X.shape
    players = np.arange(n_inputs) if player_of_input is None else np.asarray(player_of_input)
    shape = (2 ** (players.max() + 1), n_rows, len(background))
    coalition, row, other = np.indices(shape).reshape(3, -1)
    donor = np.where(coalition[:, None] >> players & 1, row[:, None], n_rows + other[:, None])
    if isinstance(X, np.ndarray):
        hybrids = np.take_along_axis(np.concatenate([X, background]), donor, axis=0)
    else:
        import pandas as pd

        both = pd.concat([X, background], ignore_index=True)
        hybrids = pd.DataFrame(
            {name: both[name].take(donor[:, j]).reset_index(drop=True) for j, name in enumerate(X)}
        )
    outputs = np.asarray(predict_rows(hybrids), dtype=np.float64)
    return np.average(outputs.reshape(shape + outputs.shape[1:]), axis=2, weights=weights)
