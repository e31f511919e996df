"""The function from a game's outputs to a scale that is not additive."""

from __future__ import annotations

from dataclasses import dataclass

from shapquad.arrays import Floats
from shapquad.core.responses import Response
from shapquad.models.form import Head


@dataclass(frozen=True, eq=False)
class Bend:
    """response(head(outputs) + offset, y), where the head or the response may be missing."""

    head: Head | None
    response: Response | None
    n_outputs: int

    def __call__(self, outputs: Floats, offset: Floats | None, y: Floats | None) -> Floats:
        """(n, m, n_outputs) from (n, m, k), with an offset and a target for each of the n."""
        raw = outputs if self.head is None else self.head(outputs)
        raw = raw if offset is None else raw + offset[:, None]
        return raw if self.response is None else self.response(raw, y)
