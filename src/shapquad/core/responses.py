"""The scales beyond the raw output: a link's response, and the losses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.errors import UnsupportedModelError
from shapquad.models.links import Exp, Identity, Link, NoResponse, Normalising, Sigmoid, softplus
from shapquad.models.reading import Reading

# A forest can be certain and wrong. This is the floor that scikit-learn's log_loss puts under it.
_LEAST_PROBABILITY = float(np.finfo(np.float64).eps)


class Response(ABC):
    """A function of the raw outputs (..., k) and, for a loss, of each row's target `y`.

    Attributes:
        n_outputs: How many outputs it has.
        mixes: Whether one of them depends on several raw outputs.
        scale: What it is, in words.
    """

    scale: str

    def __init__(self, link: Link, reading: Reading) -> None:
        self.link, self.n_outputs = link, reading.form.n_outputs
        self.mixes = isinstance(link, Normalising)

    @abstractmethod
    def __call__(self, raw: Floats, y: Any) -> Floats: ...

    def targets(self, y: Any, n_rows: int) -> Floats | None:
        """The caller's `y` as (n_rows, 1, ...) numbers, to broadcast over the background."""
        return None


class LinkResponse(Response):
    def __init__(self, link: Link, reading: Reading) -> None:
        super().__init__(link, reading)
        self.scale = reading.outputs.response_scale

    def __call__(self, raw: Floats, y: Any) -> Floats:
        return self.link(raw)


class Loss(Response):
    """Reads `y`: class labels, or one number for each raw output."""

    def __init__(self, link: Link, reading: Reading) -> None:
        super().__init__(link, reading)
        self._outputs, self._n_raw = reading.outputs, reading.form.n_outputs

    def targets(self, y: Any, n_rows: int) -> Floats:
        if y is None:
            raise ValueError('output="log_loss" needs the true targets: pass y=.')
        given, n_raw = np.asarray(y), self._n_raw
        if given.size == n_rows and self._outputs.is_classifier and (self.mixes or n_raw == 1):
            classes = self._outputs.classes or tuple(range(max(2, n_raw)))
            position = {label: place for place, label in enumerate(classes)}
            labels = given.reshape(-1).tolist()
            for label in set(labels) - set(position):
                raise ValueError(f"y holds {label!r}, but the model's classes are {list(classes)}.")
            places = np.array([position[label] for label in labels]).reshape(n_rows, 1, 1)
            return (places == np.arange(len(classes))[-n_raw:]).astype(np.float64)
        if self.mixes or given.size != n_rows * n_raw or given.shape[:1] not in ((), (n_rows,)):
            raise ValueError(f"y has shape {given.shape}, but needs a target for {n_rows} rows.")
        if given.dtype == object:  # as a frame of nullable columns gives
            given = np.array(given.tolist())
        if given.dtype.kind not in "biuf" or not np.isfinite(given).all():
            raise ValueError("y must hold finite numbers.")
        self._require_possible(given)
        return given.astype(np.float64).reshape(n_rows, 1, n_raw)

    def _require_possible(self, y: Floats) -> None:
        """Raise if the loss is not defined for some of these numbers."""


class SquaredError(Loss):
    scale = "squared error"

    def __call__(self, raw: Floats, y: Any) -> Floats:
        return (raw - y) ** 2


class Deviance(Loss):
    """The unit deviance of a Tweedie distribution with power p, whose mean is m = exp(raw).

    It is 2 (y (y^(1-p) - m^(1-p)) / (1 - p) - (y^(2-p) - m^(2-p)) / (2 - p)), or its limit.
    """

    scale = "deviance"

    def __init__(self, link: Exp, reading: Reading) -> None:
        super().__init__(link, reading)
        assert link.variance_power is not None
        self._power = link.variance_power

    def __call__(self, raw: Floats, y: Any) -> Floats:
        def rise(exponent: float, log_y: Floats) -> Floats:
            """(y^exponent - m^exponent) / exponent, which tends to log(y / m)."""
            if exponent == 0:
                return log_y - raw
            return (np.exp(exponent * log_y) - np.exp(exponent * raw)) / exponent

        log_y = np.log(np.where(y > 0, y, 1.0))
        first = y * rise(1 - self._power, np.where((y > 0) | (self._power >= 1), log_y, -np.inf))
        return 2 * (first - rise(2 - self._power, np.where(y > 0, log_y, -np.inf)))

    def _require_possible(self, y: Floats) -> None:
        if self._power >= 2 and (y <= 0).any():
            raise ValueError("y must be positive for this model's deviance.")
        if self._power >= 1 and (y < 0).any():
            raise ValueError("y cannot be negative for this model's deviance.")


class SigmoidLoss(Loss):
    """Each output's own log loss, which is softplus(s) - y s for the log-odds s."""

    link: Sigmoid
    scale = "log loss"

    def __call__(self, raw: Floats, y: Any) -> Floats:
        odds = self.link.steepness * raw
        return (np.maximum(odds, 0.0) - y * odds) + softplus(-abs(odds))

    def _require_possible(self, y: Floats) -> None:
        if ((y < 0) | (y > 1)).any():
            raise ValueError("y must lie from 0 to 1 for a log loss.")


class ClassLoss(Loss):
    """Minus the logarithm of the true class's probability."""

    scale = "log loss"

    def __init__(self, link: Link, reading: Reading) -> None:
        super().__init__(link, reading)
        self.n_outputs, self.mixes = 1, True

    def __call__(self, raw: Floats, y: Any) -> Floats:
        if isinstance(self.link, Normalising):
            return -(y * self.link.log_shares(raw)).sum(axis=-1, keepdims=True)
        own = y * (shares := self.link(raw))
        own = own + (1 - y) * (1 - shares) if self._n_raw == 1 else own.sum(axis=-1, keepdims=True)
        return -np.log(np.maximum(own, _LEAST_PROBABILITY))


def response_of(reading: Reading, output: str) -> Response | None:
    """How `output` follows from the raw output, or None if it is the raw output."""
    if output not in ("raw", "response", "log_loss"):
        raise ValueError(
            f'output must be "raw", "response" (the probability or mean) or "log_loss", not '
            f"{output!r}."
        )
    outputs, link = reading.outputs, reading.outputs.link
    if output == "raw" or (output == "response" and isinstance(link, Identity)):
        return None
    if isinstance(link, NoResponse):
        raise UnsupportedModelError(
            f'Cannot explain this scale: {link.reason.rstrip(".")}. Use output="raw".'
        )
    if output == "response":
        return LinkResponse(link, reading)
    if isinstance(link, Sigmoid):
        return SigmoidLoss(link, reading)
    if isinstance(link, Exp) and link.variance_power is not None:
        return Deviance(link, reading)
    if isinstance(link, Identity) and not outputs.is_classifier:
        return SquaredError(link, reading)
    has_one_target = len(outputs.classes or ()) == max(2, reading.form.n_outputs)
    if isinstance(link, Normalising) or (outputs.is_classifier and has_one_target):
        return ClassLoss(link, reading)
    raise UnsupportedModelError(
        "A loss needs a classifier of one target that gives probabilities, a regression without a "
        'link, or a Poisson, gamma or Tweedie regression. Use output="raw".'
    )
