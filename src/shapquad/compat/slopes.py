"""The slope of a response between a background row's raw outputs and an explained row's.

These are called the start and the end. Where the slopes of all pairs are a short sum of products,
of a number for the row and one for the background row, `factorise_slopes` finds them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebpts2, chebvander

from shapquad import budgets
from shapquad.arrays import Floats, in_batches
from shapquad.core.responses import ClassLoss, LinkResponse, Response, SquaredError
from shapquad.core.threads import finish_step
from shapquad.models.links import Identity, Normalising, Sigmoid, Softmax, softplus
from shapquad.quadrature import gauss_rule

_TINY = np.finfo(np.float64).tiny
# About the cube root of float64's epsilon, where a central difference is most accurate.
_SHORTEST_CHORD = 1e-5
_ROUNDED_ZERO = 1e-13  # a smaller probability is what rounding has left of a sum that is 0
# Products match a row's slopes to this share of the largest, which is just above their rounding.
_TOLERANCE = 1e-9
_NODE_COUNTS = range(8, 65, 8)  # the last covers a move of 700 in the log-odds
POINT_COUNTS = (16, 32, 64, 128, 256)  # the last covers log-odds from -36 to 36


class Products(NamedTuple):
    """The slopes `of_rows @ of_others.T` of an output in its own raw output.

    With a `rival`, they apply to its raw output less the rival's, and the rival loses as much.
    """

    of_rows: Floats
    of_others: Floats
    output: int
    rival: int | None = None


class Factorisation(NamedTuple):
    """All slopes, in parts of at most `n_terms` products that are made when they are needed."""

    n_terms: int
    parts: list[Callable[[], Products]]


def factorise_slopes(
    response: Response, starts: Floats, ends: Floats, offset: Floats | None, y: Floats | None
) -> Factorisation | None:
    """The slopes of all pairs, if they take fewer terms than there are rows."""
    link, is_single, found = response.link, ends.shape[1] == 1, None
    is_plain = isinstance(response, LinkResponse) and offset is None
    if is_plain and (isinstance(link, Softmax) or (isinstance(link, Sigmoid) and is_single)):
        found = _by_quadrature(link, starts, ends)
    if found is None and (is_single or not response.mixes) and len(ends) > _NODE_COUNTS[0]:
        found = _by_interpolation(response, starts, ends, offset, y)
    return found if found is not None and found.n_terms < len(ends) else None


def _by_quadrature(link: Sigmoid | Softmax, starts: Floats, ends: Floats) -> Factorisation | None:
    """The logarithmic mean in `_slopes_of_share` is an integral of products, for t from 0 to 1:

    L(p'_k p_l, p_k p'_l) = mean of (p'_k^t p'_l^(1 - t)) (p_l^t p_k^(1 - t))
    """
    if isinstance(link, Softmax):
        before, after = link.log_shares(starts), link.log_shares(ends)
    else:  # the output's own probability, and its complement
        before, after = (-softplus(raw * [-1, 1] * link.steepness) for raw in (starts, ends))
    # The integrand is a multiple of exp(-move * t), and a rule errs most on the largest move.
    move = max(1.0, np.ptp(before, axis=1).max() + np.ptp(after, axis=1).max())
    for t, weights in map(gauss_rule, _NODE_COUNTS):
        if abs(weights @ np.exp(-move * t) * move / -np.expm1(-move) - 1) <= _TOLERANCE:
            break
    else:
        return None

    def products(own: int, rival: int) -> Products:
        of_rows = np.exp(after[:, [own, rival]] @ [t, 1 - t]) * (weights * link.steepness)
        of_others = np.exp(before[:, [rival, own]] @ [t, 1 - t])
        return Products(of_rows, of_others, own, rival if isinstance(link, Softmax) else None)

    classes = combinations(range(before.shape[1]), 2)
    return Factorisation(len(t), [partial(products, *pair) for pair in classes])


def _by_interpolation(
    response: Response, starts: Floats, ends: Floats, offset: Floats | None, y: Floats | None
) -> Factorisation | None:
    """A row's slope is a Chebyshev series in the start, and a few series span those of all rows."""
    lowest, spans = starts.min(axis=0), np.ptp(starts, axis=0)

    def series(count: int) -> Floats | None:
        """(outputs, rows, count) coefficients, if they die out in their even and odd terms."""
        points, parts = chebpts2(count), []  # with both ends, so no bend lies beyond them all
        transform = chebvander(points, count - 1) * (2 / (count - 1))
        transform[[0, -1]] /= 2
        transform[:, [0, -1]] /= 2
        grid = lowest + spans * (points[:, None] + 1) / 2
        for rows in in_batches(len(ends), budgets.CACHE_BYTES // (4 * grid.nbytes)):
            shift = 0.0 if offset is None else offset[rows, None]
            start, end = grid[None] + shift, ends[rows, None] + shift
            slopes = pair_slopes(response, start, end, None if y is None else y[rows], 0)
            parts.append(slopes.transpose(2, 0, 1) @ transform)
            limits = _TOLERANCE * abs(slopes).max(axis=1).T[:, :, None]
            if not (abs(parts[-1][:, :, -2:]) <= limits).all():
                return None
            finish_step()
        return np.concatenate(parts, axis=1)

    def products(output: int, coefficients: Floats, basis: Floats) -> Products:
        points = 2 * (starts[:, output] - lowest[output]) / (spans[output] or 1.0) - 1
        parts = in_batches(len(points), budgets.TASK_BYTES // basis[:, 0].nbytes)
        of_others = [chebvander(points[part], len(basis) - 1) @ basis for part in parts]
        return Products(coefficients @ basis, np.concatenate(of_others), output)

    for count in POINT_COUNTS:
        if (by_output := series(count)) is not None:
            bases = [_basis_of(coefficients) for coefficients in by_output]
            parts = [partial(products, k, by_output[k], basis) for k, basis in enumerate(bases)]
            return Factorisation(max(basis.shape[1] for basis in bases), [*parts])
    return None


def _basis_of(vectors: Floats) -> Floats:
    """Few orthonormal columns whose span holds each row of `vectors`, to within the tolerance."""
    scaled = vectors / np.maximum(abs(vectors).max(axis=1, keepdims=True), _TINY)
    basis = np.linalg.svd(np.linalg.qr(scaled, "r"), full_matrices=False).Vh.T
    is_needed = (abs(scaled @ basis) > _TOLERANCE).any(axis=0)
    return basis[:, : 1 + np.flatnonzero(is_needed).max(initial=0)]


def pair_slopes(response: Response, start: Floats, end: Floats, y: Any, output: Any) -> Floats:
    """(..., k) slopes whose products with `end - start` make up the response's move.

    If it mixes, the products add up to the move of `output`. If not, each is its own output's.
    """
    link, is_loss = response.link, isinstance(response, ClassLoss)
    if isinstance(link, Normalising):
        is_class = y > 0 if is_loss else np.arange(start.shape[-1]) == output
        return _slopes_of_share(link, start, end, is_class, is_loss)
    if is_loss and (start.shape[-1] > 1 or isinstance(link, Identity)):  # raw probabilities
        logs = -response(start, y), -response(end, y)
        sign = y if start.shape[-1] > 1 else 2 * y - 1  # of the true class's probability
        # The loss has a floor, and so is flat between two probabilities of 0.
        return -sign * np.exp(-_log_mean(*logs)) * (np.maximum(*logs) > np.log(_ROUNDED_ZERO))
    if isinstance(response, SquaredError):
        return (start - y) + (end - y)
    return _chord_slope(lambda raw: response(raw, y), start, end, link.units(end.shape[-1]))


def _slopes_of_share(
    link: Normalising, start: Floats, end: Floats, is_class: Any, is_loss: bool
) -> Floats:
    """For a class's probability p, which comes from log scores g, or for -log p.

    With L the logarithmic mean and primes for the end, p'_k - p_k is the sum over l of
    L(p'_k p_l, p_k p'_l) times (g'_k - g_k) - (g'_l - g_l). For two classes this is the sigmoid's
    chord.
    """
    logs = link.log_shares(start), link.log_shares(end)
    own = [np.where(is_class, each, 0.0).sum(axis=-1, keepdims=True) for each in logs]
    log_pulls = _log_mean(own[1] + logs[0], own[0] + logs[1])
    if is_loss:  # log p' - log p = (p' - p) / L(p', p)
        log_pulls -= _log_mean(*own)
    pulls = np.where(is_class, 0.0, np.exp(log_pulls))
    slopes = is_class * pulls.sum(axis=-1, keepdims=True) - pulls
    is_linear = isinstance(link, Softmax)
    rate = link.log_scores(np.ones(1)) if is_linear else _chord_slope(link.log_scores, start, end)
    return slopes * (-rate if is_loss else rate)


def _chord_slope(
    function: Callable[[Floats], Floats], start: Floats, end: Floats, unit: float | Floats = 1.0
) -> Floats:
    """(f(end) - f(start)) / (end - start) for each element, or f' if the two are close.

    Close is beside their own size or, if that is more, the `unit` over which f bends.
    """
    middle = (start + end) / 2
    shortest = _SHORTEST_CHORD * np.maximum(abs(middle), unit)
    is_close = abs(end - start) < shortest
    start = np.where(is_close, middle - shortest / 2, start)
    end = np.where(is_close, middle + shortest / 2, end)
    return (function(end) - function(start)) / (end - start)


def _log_mean(first: Floats, second: Floats) -> Floats:
    """log((A - B) / (log A - log B)), the logarithmic mean, from log A and log B."""
    gap = np.maximum(abs(first - second), _TINY)
    return np.maximum(first, second) + np.log(-np.expm1(-gap) / gap)
