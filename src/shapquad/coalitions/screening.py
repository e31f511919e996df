"""A control variate of screened interaction terms, for a game with many draws for each player.

A term is a set T of players. Its *parity* is the product over T of +1 for a present player and -1
for an absent one. Every game is a sum of parities, and a model's game mostly needs few. A parity's
index is known: 2^r times the mean of (2t - 1)^(|T| - r) for each subset of r members of T.

The draws are split into folds. A fold is compared with terms that were chosen and fitted without
it, so the estimate has no bias however the fit errs, and the residuals measure its error.
"""

from __future__ import annotations

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Floats, in_batches
from shapquad.coalitions.design import Design
from shapquad.core.subsets import subset_ranks
from shapquad.core.threads import finish_step
from shapquad.indices import Index

_MOST_TERMS = 640  # beside the single players. A fit takes time in their square.
_MOST_UNITS = 4096  # that a fit learns from, which is plenty for so many terms
# More folds leave each fit more of the draws, which matters while those are few.
_FOLDS = ((400, 8), (2 * _MOST_UNITS, 5), (math.inf, 2))
_STAGES = (0.2, 0.5, 1.0, 1.0)
# Beyond so many games in a row, each has a quicker search, or else it would dwarf the model's work.
_FEW_GAMES, _QUICK_FOLDS, _QUICK_STAGES = 4, 3, (0.4, 1.0)
_MOST_PARTNERS = 32  # the strongest players, by whom a term may grow
_MOST_PARENTS = 64  # the strongest terms, which may grow
_LARGEST_TERM = 9
_HEREDITY = 0.5  # a term's prior variance is the product of its players' strengths to this power
# The candidates' prior variances add up to this many times the noise. That is far more than they
# can hold, because a few of them hold nearly all of it. On boosted trees, 8 to 40 did best.
_OPTIMISM = 20
# In a large coalition most parities are 1, so they look alike. Screening tells them apart by taking
# this share of the coalition's mean sign off each sign. All of it would silence such coalitions.
_CENTRING = 0.7
_LEAST_NOISE = 1e-12  # of the game's mean square, which keeps an exact fit's equations solvable
_TINY = 1e-300


class Effort(NamedTuple):
    """How hard to search. `stages` has the share of the terms that each pass may keep."""

    n_terms: int
    n_folds: int
    stages: tuple[float, ...]


def effort_for(n_units: int, n_games: int, is_screened: bool) -> Effort:
    """For one of so many games of a row. Unless it `is_screened`, it has only single players."""
    n_folds = next(count for limit, count in _FOLDS if n_units <= limit)
    if not is_screened:
        return Effort(0, n_folds, ())
    n_terms = _MOST_TERMS // math.isqrt(n_games)
    if n_games <= _FEW_GAMES:
        return Effort(n_terms, n_folds, _STAGES)
    return Effort(n_terms, min(n_folds, _QUICK_FOLDS), _QUICK_STAGES)


class ScreenedControl(NamedTuple):
    """The control's exact index, (subsets, outputs), and the (units, outputs) that it leaves."""

    values: Floats
    residuals: Floats


def screened_control(
    design: Design, worths: Floats, index: Index, order: int, effort: Effort
) -> ScreenedControl:
    """For the (units, outputs) worths of a game that is 0 at both ends."""
    (n_units, d), n_listed = design.present.shape, design.n_listed
    values, residuals = np.zeros((math.comb(d, order), worths.shape[1])), worths.copy()
    if not (size := abs(worths).max()):
        return ScreenedControl(values, residuals)
    # A paired unit holds the odd part of the game for an odd order, and else the even part.
    parity = order % 2 if design.is_paired else None
    # Draws come donor by donor, so a fold takes every k-th. Listed units serve every fit.
    fold_of = np.where(np.arange(n_units) < n_listed, -1, np.arange(n_units) % effort.n_folds)
    for fold in np.unique(fold_of[n_listed:]):
        others, own = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
        others = others[:: -(-len(others) // max(_MOST_UNITS, 4 * d))]
        room = min(effort.n_terms, len(others) - d)
        counts = [math.ceil(stage * room) for stage in effort.stages if room > 0]
        terms, factors = _search(design.present[others], worths[others] / size, parity, counts)
        share, factors = len(own) / (n_units - n_listed), factors * size
        values += share * _index_of(terms, factors, index, order)
        for units, weight in ((own, 1.0), (np.arange(n_listed), share)):
            for batch in in_batches(len(units), budgets.TASK_BYTES // (8 * len(factors))):
                columns = _columns(design.present[units[batch]], terms, parity)
                residuals[units[batch]] -= weight * (columns @ factors)
        finish_step()
    return ScreenedControl(values, residuals)


def _parities(present: Bools, terms: Bools) -> Floats:
    absent = (~present).astype(np.float32) @ terms.T.astype(np.float32)
    return 1 - 2 * (absent.astype(np.int16) & 1)


def _columns(present: Bools, terms: Bools, parity: int | None) -> Floats:
    """Each parity less the straight line between its ends.

    The term without players would be 0, so it stands for the bump (2s / d - 1)^2 - 1, which takes
    up what all pairs of players have in common.
    """
    line, sizes = 2 * present.mean(axis=1, keepdims=True) - 1, terms.sum(axis=1)
    if parity == 1:
        return _parities(present, terms) - line
    columns = _parities(present, terms) - np.where(sizes % 2, line, 1.0)
    columns[:, sizes == 0] = line**2 - 1
    return columns


def _index_of(terms: Bools, factors: Floats, index: Index, order: int) -> Floats:
    """(subsets, outputs) for the sum of `_columns` times their factors."""
    sizes, d = terms.sum(axis=1), terms.shape[1]
    nodes, weights = index.rule(_LARGEST_TERM)
    moments = 2.0**order * weights @ (2 * nodes[:, None] - 1) ** np.arange(_LARGEST_TERM + 1)
    values, ranks = np.zeros((math.comb(d, order), factors.shape[1])), subset_ranks(d, order)
    for size in np.unique(sizes[sizes >= order]).tolist():
        members = np.nonzero(terms[sizes == size])[1].reshape(-1, size)
        subsets = members[:, np.array(list(combinations(range(size), order)))]
        places = ranks[np.arange(order), subsets].sum(axis=2)
        np.add.at(values, places, moments[size - order] * factors[sizes == size, None])
    if order <= 2:  # the bump is 2 / d^2 times the sum of all pairs' columns
        bump = 2 / d**2 * factors[sizes == 0].sum(axis=0)
        values += bump * (d - 1) ** (2 - order) * moments[2 - order]
    if order == 1:
        values -= 2 / d * factors[sizes % 2 == 1].sum(axis=0)
    return values


def _search(
    present: Bools, worths: Floats, parity: int | None, counts: list[int]
) -> tuple[Bools, Floats]:
    """(terms, players) and their (terms, outputs) factors, by sparse Bayesian regression.

    Each term has a prior variance. A pass sets it to w^2 / g + doubt / 2, where w and doubt are its
    factor's posterior mean and variance, and g = 1 - doubt / prior is how far the draws settle it.
    The pass then adds the terms that the residuals speak for, and keeps its count of them.
    """
    d = present.shape[1]
    terms = np.eye(d + 1, d, -1, dtype=bool)  # the bump, which is even, and the single players
    terms = terms if parity is None else terms[terms.sum(axis=1) == parity]
    n_kept, total = len(terms), (worths**2).sum(axis=1).mean() or 1.0
    priors, noise = np.full(n_kept, total), total / d
    for count in (*(counts or [0]), None):
        columns = _columns(present, terms, parity)
        equations = columns.T @ columns + np.diag(noise / priors)
        if count is None:
            break
        inverse = np.linalg.inv(equations)
        factors = inverse @ (columns.T @ worths)
        residuals, doubts = worths - columns @ factors, noise * abs(np.diag(inverse))
        settled = (1 - doubts / priors).clip(1e-6, 1.0)
        freedom = max(1.0, len(worths) - settled.sum())
        noise = max((residuals**2).sum() / freedom, _LEAST_NOISE * total)
        priors = np.maximum((factors**2).sum(axis=1) / settled + doubts / 2, _LEAST_NOISE * noise)
        if count and noise > _LEAST_NOISE * total:
            new, hopes = _grown(present, terms, priors, residuals, noise, parity, count)
            terms, priors = np.vstack([terms, new]), np.append(priors, hopes)
            kept = np.append(np.arange(n_kept), n_kept + np.argsort(-priors[n_kept:])[:count])
            terms, priors = terms[kept], priors[kept]
    return terms, np.linalg.solve(equations, columns.T @ worths)


def _grown(
    present: Bools,
    terms: Bools,
    priors: Floats,
    residuals: Floats,
    noise: float,
    parity: int | None,
    count: int,
) -> tuple[Bools, Floats]:
    """About `count` new terms, and the mean square that each one's factor is expected to have.

    A candidate is a term in which two players have joined or left, or one if any parity will do.
    Players who are strong already are the likeliest to interact.
    """
    n, d = present.shape
    # Several outputs are screened along the direction in which their residuals are largest.
    leftover = residuals @ np.linalg.eigh(residuals.T @ residuals)[1][:, -1]
    leftover = (leftover / math.sqrt(noise)).astype(np.float32)
    signs = np.where(present, np.float32(1), np.float32(-1))
    signs -= np.float32(_CENTRING) * signs.mean(axis=1, keepdims=True)
    strengths = priors @ terms
    if not strengths.any():  # no term has players yet, so the residuals must tell who interacts
        strengths = (((signs.T * leftover) @ signs).astype(np.float64) ** 2).sum(axis=0)
    strengths = strengths + strengths.mean() * 1e-6 + _TINY
    logs = _HEREDITY * np.log(strengths / strengths.sum())
    partners = np.argsort(-strengths)[:_MOST_PARTNERS]
    steps = np.arange(d) == partners[:, None]
    if parity is None:
        steps = np.vstack([steps, np.zeros(d, bool)])
    able = np.flatnonzero(terms.sum(axis=1) <= _LARGEST_TERM - 2)
    parents = terms[able[np.argsort(-priors[able])[: min(_MOST_PARENTS, 4 + count // 4)]]]
    first, second = np.triu_indices(len(steps), 1)
    by_player = np.ascontiguousarray(signs.T)
    moves = np.vstack([by_player[partners], np.ones((len(steps) - len(partners), n), np.float32)])
    products = np.stack([by_player[parent].prod(axis=0) for parent in parents])
    norms = np.sqrt(((products * (signs**2).mean(axis=1)) ** 2).mean(axis=1, keepdims=True))
    weighted = products * leftover / norms
    means = (weighted @ (moves[first] * moves[second]).T).astype(np.float64) / n
    changes = np.where(parents, -logs, logs) @ steps.T
    likely = np.exp((parents @ logs)[:, None] + changes[:, first] + changes[:, second])
    is_new = ~(parents @ steps.T)
    is_larger = is_new[:, first] & is_new[:, second]
    likely = _OPTIMISM * np.minimum(likely / (likely[is_larger].sum() or likely.sum()), 1.0)
    # With prior variance p and a measurement m of variance 1 / n, in units of the noise, the
    # posterior mean square is (k m)^2 + k / n, where k = p / (p + 1 / n).
    trust = likely / (likely + 1 / n)
    hopes = ((trust * means) ** 2 + trust / n).ravel()
    wanted = min(len(hopes), 4 * count + 4 * len(terms))  # as many are repeats
    best = np.argpartition(-hopes, wanted - 1)[:wanted]
    best = best[np.argsort(-hopes[best])]
    parent, pair = np.divmod(best, len(first))
    found = parents[parent] ^ steps[first[pair]] ^ steps[second[pair]]
    keys = np.packbits(np.vstack([terms, found]), axis=1)
    firsts = np.unique(keys.view(f"V{keys.shape[1]}")[:, 0], return_index=True)[1] - len(terms)
    new = np.sort(firsts[firsts >= 0])[:count]
    return found[new], noise * np.maximum(hopes[best[new]], _LEAST_NOISE)
