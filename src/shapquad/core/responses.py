"""Responses and losses that are not additive: raw values, rescaled for each background row.

Between an explained row and a background row the response moves by some slope times the move of
the raw output. Scaling that pair's raw values by the slope makes them add up to the response's
move. The result adds up exactly, but it is not the response's own Shapley value.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.errors import UnsupportedModelError
from shapquad.models.links import Identity, Link, NoResponse, Normalising, Sigmoid
from shapquad.models.reading import Reading

# About the cube root of float64's epsilon, where a central difference is most accurate.
_SHORTEST_CHORD = 1e-5
# A forest can be certain and wrong. This is the floor that scikit-learn's log_loss puts under it.
_LEAST_PROBABILITY = float(np.finfo(np.float64).eps)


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
    gap = np.maximum(abs(first - second), np.finfo(np.float64).tiny)
    return np.maximum(first, second) + np.log(-np.expm1(-gap) / gap)


class Response(ABC):
    """A function of the raw outputs (..., k) and, for a loss, of each row's target `y`.

    Attributes:
        n_outputs: How many outputs it has.
        mixes: Whether one of them depends on several raw outputs.
        scale: What it is, in words.
    """

    n_outputs: int
    mixes: bool
    scale: str

    @abstractmethod
    def __call__(self, raw: Floats, y: Any) -> Floats: ...

    @abstractmethod
    def slopes(self, start: Floats, end: Floats, y: Any, output: int) -> Floats:
        """(..., k) slopes whose products with `end - start` make up the response's move.

        If it mixes, the products add up to the move of `output`. If not, each is its own output's.
        """

    def targets(self, y: Any, n_rows: int) -> Floats | None:
        """The caller's `y` as (n_rows, 1, ...) numbers, to broadcast over the background."""
        return None


class _EachOutput(Response):
    mixes = False

    def __init__(self, link: Link, reading: Reading) -> None:
        self._link, self.n_outputs = link, reading.form.n_outputs
        self.scale = reading.response_scale

    def __call__(self, raw: Floats, y: Any) -> Floats:
        return self._link(raw)

    def slopes(self, start: Floats, end: Floats, y: Any, output: int) -> Floats:
        unit = self._link.units(end.shape[-1])
        return _chord_slope(lambda raw: self(raw, y), start, end, unit)


class _Shares(Response):
    """Class probabilities p that sum to 1, from log scores g.

    With L the logarithmic mean and primes for the end, p'_k - p_k is the sum over l of
    L(p'_k p_l, p_k p'_l) times (g'_k - g_k) - (g'_l - g_l). For two classes this is the sigmoid's
    chord.
    """

    mixes = True

    def __init__(self, link: Normalising, reading: Reading) -> None:
        self._link, self.n_outputs = link, reading.form.n_outputs
        self.scale = reading.response_scale

    def __call__(self, raw: Floats, y: Any) -> Floats:
        return self._link(raw)

    def slopes(self, start: Floats, end: Floats, y: Any, output: int) -> Floats:
        return self._slopes(start, end, np.arange(start.shape[-1]) == output, of_logarithm=False)

    def _slopes(self, start: Floats, end: Floats, is_class: Any, of_logarithm: bool) -> Floats:
        logs = self._link.log_shares(start), self._link.log_shares(end)
        own = [np.where(is_class, each, 0.0).sum(axis=-1, keepdims=True) for each in logs]
        log_pulls = _log_mean(own[1] + logs[0], own[0] + logs[1])
        if of_logarithm:  # log p' - log p = (p' - p) / L(p', p)
            log_pulls -= _log_mean(*own)
        pulls = np.where(is_class, 0.0, np.exp(log_pulls))
        slopes = is_class * pulls.sum(axis=-1, keepdims=True) - pulls
        return slopes * _chord_slope(self._link.log_scores, start, end)


class _Loss(Response):
    """Reads `y`: class labels, or one number for each output."""

    _reading: Reading

    def targets(self, y: Any, n_rows: int) -> Floats:
        if y is None:
            raise ValueError('output="log_loss" needs the true targets: pass y=.')
        given, reading = np.asarray(y), self._reading
        n_outputs = reading.form.n_outputs
        if given.size == n_rows and reading.is_classifier and (self.mixes or n_outputs == 1):
            classes = reading.classes or tuple(range(max(2, n_outputs)))
            position = {label: place for place, label in enumerate(classes)}
            labels = given.reshape(-1).tolist()
            for label in set(labels) - set(position):
                raise ValueError(f"y holds {label!r}, but the model's classes are {list(classes)}.")
            places = np.array([position[label] for label in labels]).reshape(n_rows, 1, 1)
            return (places == np.arange(len(classes))[-n_outputs:]).astype(np.float64)
        if self.mixes or given.size != n_rows * n_outputs or given.shape[:1] not in ((), (n_rows,)):
            raise ValueError(f"y has shape {given.shape}, but needs a target for {n_rows} rows.")
        if given.dtype == object:  # as a frame of nullable columns gives
            given = np.array(given.tolist())
        if given.dtype.kind not in "biuf" or not np.isfinite(given).all():
            raise ValueError("y must hold finite numbers.")
        if isinstance(reading.link, Sigmoid) and ((given < 0) | (given > 1)).any():
            raise ValueError("y must lie from 0 to 1 for a log loss.")
        return given.astype(np.float64).reshape(n_rows, 1, n_outputs)


class _OwnLoss(_Loss, _EachOutput):
    """Each output's own loss: a sigmoid's log loss, or a regression's squared error."""

    def __init__(self, link: Link, reading: Reading) -> None:
        super().__init__(link, reading)
        self._reading = reading
        self.scale = "log loss" if isinstance(link, Sigmoid) else "squared error"

    def __call__(self, raw: Floats, y: Any) -> Floats:
        if not isinstance(self._link, Sigmoid):
            return (raw - y) ** 2
        odds = self._link.steepness * raw
        return y * np.logaddexp(0.0, -odds) + (1 - y) * np.logaddexp(0.0, odds)

    def slopes(self, start: Floats, end: Floats, y: Any, output: int) -> Floats:
        if isinstance(self._link, Sigmoid):
            return super().slopes(start, end, y, output)
        return (start - y) + (end - y)


class _SharesLoss(_Loss, _Shares):
    """Minus the logarithm of the true class's share."""

    def __init__(self, link: Normalising, reading: Reading) -> None:
        super().__init__(link, reading)
        self._reading, self.n_outputs, self.scale = reading, 1, "log loss"

    def __call__(self, raw: Floats, y: Any) -> Floats:
        return -(y * self._link.log_shares(raw)).sum(axis=-1, keepdims=True)

    def slopes(self, start: Floats, end: Floats, y: Any, output: int) -> Floats:
        return -self._slopes(start, end, y > 0, of_logarithm=True)


class _ProbabilityLoss(_Loss):
    """Minus the logarithm of the true class's raw output, which is a probability."""

    n_outputs, mixes, scale = 1, True, "log loss"

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def __call__(self, raw: Floats, y: Any) -> Floats:
        return -np.log(np.maximum((y * raw).sum(axis=-1, keepdims=True), _LEAST_PROBABILITY))

    def slopes(self, start: Floats, end: Floats, y: Any, output: int) -> Floats:
        return -y * np.exp(-_log_mean(-self(start, y), -self(end, y)))


def response_of(reading: Reading, output: str) -> Response | None:
    """How `output` follows from the raw output, or None if it is the raw output."""
    if output not in ("raw", "response", "log_loss"):
        raise ValueError(f'output must be "raw", "response" or "log_loss", not {output!r}.')
    link = reading.link
    if output == "raw" or (output == "response" and isinstance(link, Identity)):
        return None
    if isinstance(link, NoResponse):
        raise UnsupportedModelError(
            f'Cannot explain this scale: {link.reason.rstrip(".")}. Use output="raw".'
        )
    if isinstance(link, Normalising):
        return _Shares(link, reading) if output == "response" else _SharesLoss(link, reading)
    if output == "response":
        return _EachOutput(link, reading)
    if isinstance(link, Sigmoid) or (isinstance(link, Identity) and not reading.is_classifier):
        return _OwnLoss(link, reading)
    if isinstance(link, Identity) and len(reading.classes or ()) == reading.form.n_outputs:
        return _ProbabilityLoss(reading)
    raise UnsupportedModelError(
        "A log loss needs a classifier of one target that gives probabilities, or a "
        'regression without a link. Use output="raw".'
    )
