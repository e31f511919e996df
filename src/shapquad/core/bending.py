"""Scales that are not additive. We call the function that leads to such a scale a *bend*."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints
from shapquad.core.chunks import Chunk
from shapquad.core.game import GameSpec
from shapquad.core.guard import Guard
from shapquad.core.registry import build_game
from shapquad.core.responses import Response
from shapquad.core.scales import Scale
from shapquad.core.threads import finish_step
from shapquad.lazy import cached_property
from shapquad.models.form import Form, Head
from shapquad.models.links import Link, Normalising


@dataclass(frozen=True, eq=False)
class Bend:
    """response(head(outputs) + offset, y), where the head or the response may be missing.

    Under an `offset_link`, the outputs are a response already, which the offset multiplies.
    """

    head: Head | None
    response: Response | None
    n_outputs: int
    offset_link: Link | None = None

    def __call__(self, outputs: Floats, offset: Floats | None, y: Floats | None) -> Floats:
        """(n, m, n_outputs) from (n, m, k), with an offset and a target for each of the n."""
        raw = outputs if self.head is None else self.head(outputs)
        if offset is not None:
            link = self.offset_link
            raw = raw + offset[:, None] if link is None else raw * link(offset)[:, None]
        return raw if self.response is None else self.response(raw, y)

    @property
    def normalising(self) -> Normalising | None:
        """The link, if the bend is only its shares of the classes, or their log loss."""
        link = None if self.head is not None or self.response is None else self.response.link
        return link if isinstance(link, Normalising) else None


class BentScale(Scale):
    """A bend of an additive form, against a background. It always runs on the CPU.

    Attributes:
        starts: (n_background, k) the form's outputs for the background's rows.
    """

    def __init__(self, form: Form, spec: GameSpec, guard: Guard, bend: Bend) -> None:
        assert spec.background is not None
        self.form, self.spec, self.bend = form, replace(spec, device="cpu"), bend
        super().__init__(build_game(form, self.spec), guard)
        self.background, self.starts = spec.background, self.game.predict(spec.background.rows)

    def check(self, chunk: Chunk, raw: Floats | None = None) -> None:
        """A head may be steep or jump, so it is allowed all that the parts' rounding does to it."""
        if (head := self.bend.head) is None:
            return super().check(chunk, raw)

        def parts_of(sample: Ints) -> Floats:
            return self.game.predict(chunk.encoded[sample]) if raw is None else raw[sample]

        def slack_of(sample: Ints) -> Floats:
            parts = parts_of(sample)[:, None]
            rounding = self._guard.tolerance * (self.game.magnitude + abs(parts))
            moves = np.eye(parts.shape[2]) * rounding
            with np.errstate(all="ignore"):
                changes = [abs(head(parts + sign * moves) - head(parts)) for sign in (1, -1)]
            return np.nan_to_num(np.fmax(*changes)).sum(axis=1)

        self._guard.check(chunk.inputs, self._head_magnitude, lambda s: head(parts_of(s)), slack_of)

    @cached_property
    def _head_magnitude(self) -> Floats:
        assert self.bend.head is not None
        return abs(self.bend.head(self.starts)).max(axis=0)

    def _outputs(self, raw: Floats, offset: Floats | None, y: Floats | None) -> Floats:
        return self.bend(raw[:, None], offset, y)[:, 0]

    def base_values(self, offset: Floats | None, y: Floats | None) -> Floats:
        """Rows with the same offset and target, as a classifier's mostly are, share the work."""
        if offset is None and y is None:
            return self._plain_base_value
        keys = np.hstack([each.reshape(len(each), -1) for each in (offset, y) if each is not None])
        _, distinct, position = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        step, means = max(1, budgets.CACHE_BYTES // self.starts.nbytes), []
        for rows in np.split(distinct, range(step, len(distinct), step)):
            means.append(self._mean(*(None if a is None else a[rows] for a in (offset, y))))
            finish_step()
        return np.concatenate(means)[position.reshape(-1)]

    @cached_property
    def _plain_base_value(self) -> Floats:
        return self._mean(None, None)

    def _mean(self, offset: Floats | None, y: Floats | None) -> Floats:
        bent = self.bend(self.starts[None], offset, y)
        return np.einsum("b,nbk->nk", self.background.weights, bent)
