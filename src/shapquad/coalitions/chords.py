"""The bend's slopes between a background row's raw outputs and an explained row's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.coalitions.bent_pairs import Request
from shapquad.core.bending import BentScale

# The shortest chord, in standard deviations of the background's raw output. On a boosted
# classifier, 1 to 1.6 needed the fewest samples, and 0.5 or 2.3 about a tenth more or worse.
_SHORTEST_CHORD = 1.3
# The least share that the other classes count for. Its inverse bounds the terms that cancel.
_LEAST_REST = 1e-3


class Slopes(NamedTuple):
    """For each chord, a linear map from the k raw outputs to the bent ones:

        output[o] = own[o] * raw[o] + shares[o] * (mixes[o] @ raw)

    Under a link, one mix or none serves all outputs, so the time grows with k and not its square.

    Attributes:
        own, shares: (chords, outputs). `own` is 0 unless each output has a raw one.
        mixes: (chords, 0 or 1 or outputs, k).
    """

    own: Floats
    shares: Floats
    mixes: Floats

    def __call__(self, raw: Floats, chords: Ints) -> Floats:
        """(outputs, n, m) from (k, n, m), along a chord for each of the n."""
        own, shares, mixes = (each[chords] for each in self)
        if not mixes.shape[1]:
            return np.multiply(own.T[:, :, None], raw, order="C")
        mixed = (mixes @ raw.swapaxes(0, 1)).swapaxes(0, 1)
        out = np.multiply(shares.T[:, :, None], mixed, order="C")
        if own.any():
            out += own.T[:, :, None] * raw
        return out

    def are_flat(self, n_rows: int) -> Bools:
        """For each row, whether all of its slopes are 0."""
        by_row = np.hstack([each.reshape(n_rows, -1) for each in (self.own, self.mixes)])
        return np.count_nonzero(by_row, axis=1) == 0


class Chords:
    """From some raw outputs of the background, the `starts`, to those of a request's rows."""

    def __init__(self, scale: BentScale, starts: Floats) -> None:
        self._starts, outputs, weights = starts, scale.starts, scale.background.weights
        self._low, self._high = outputs.min(axis=0), outputs.max(axis=0)
        self._shortest = _SHORTEST_CHORD * np.sqrt(weights @ (outputs - weights @ outputs) ** 2)

    def slopes(self, request: Request) -> Slopes:
        """For each row and start, the latter varying fastest. Each raw output moves on its own.

        Hybrid rows wander beyond the two ends, so a chord has a shortest length. It stays
        among outputs that occur, where the bend is sure to be defined.
        """
        ends = request.ends[:, None]
        middle = (self._starts + ends) / 2
        half = np.maximum(abs(ends - self._starts), self._shortest) / 2
        low = np.maximum(middle - half, np.minimum(self._low, ends))
        high = np.minimum(middle + half, np.maximum(self._high, ends))
        by_row = _slopes_between(request, low, middle, high)
        finite = (np.where(np.isfinite(each), each, 0.0).copy() for each in by_row)
        return Slopes(*(each.reshape(middle[..., 0].size, *each.shape[2:]) for each in finite))


@np.errstate(all="ignore")
def _slopes_between(request: Request, low: Floats, middle: Floats, high: Floats) -> Slopes:
    """All arrays here have two first axes, for the rows and the starts."""
    bend, rows, k = request.evaluator.bend, np.arange(len(middle)), middle.shape[2]
    zeros, response = np.zeros((*middle.shape[:2], bend.n_outputs)), bend.response

    def rise(is_moved: Bools | bool) -> Floats:
        above, below = (np.where(is_moved, end, middle) for end in (high, low))
        return request.bend(above, rows) - request.bend(below, rows)

    if bend.head is None and (response is None or not response.mixes):
        return Slopes(rise(True) / (high - low), zeros, np.zeros((*middle.shape[:2], 0, k)))
    if (link := bend.normalising) is None:
        rises = np.stack([rise(np.arange(k) == part) for part in range(k)], axis=3)
        return Slopes(zeros, zeros + 1, rises / (high - low)[:, :, None])
    # If a class of share q has its score multiplied by e^d, the scores sum to 1 - q + q e^d.
    offset = 0.0 if request.offset is None else request.offset[:, None]
    shares, logs = link(middle + offset), link.log_scores(middle + offset)
    down, up = (link.log_scores(end + offset) - logs for end in (low, high))
    lowest, highest = (np.maximum(1 - shares, _LEAST_REST) + shares * np.exp(d) for d in (down, up))
    if request.y is not None:  # the loss is the logarithm of that sum, less the true class's d
        rises = np.log(highest / lowest) - request.y * (up - down)
        return Slopes(zeros, zeros + 1, (rises / (high - low))[:, :, None])
    # The class gains this much, and then all classes give it back in proportion to their shares.
    own = shares * (np.exp(up) - np.exp(down)) / (lowest * highest * (high - low))
    return Slopes(own, -shares, own[:, :, None])
