"""What an explainer works out once, and keeps between calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats
from shapquad.core.bending import Bend
from shapquad.core.chunks import Chunk
from shapquad.core.features import Features
from shapquad.core.game import Background, GameSpec, SubsetList, background_shares
from shapquad.core.guard import Guard
from shapquad.core.registry import build_game
from shapquad.core.responses import response_of
from shapquad.core.scales import AdditiveScale, Scale
from shapquad.data import Table
from shapquad.data.device import on_host
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed, cached_property
from shapquad.memory import require_memory
from shapquad.models.form import Form
from shapquad.models.links import Link, NoResponse
from shapquad.models.reading import Reading

# Each solver may keep tables. Three serve values and interactions, or calls of a few sizes.
_SOLVERS_TO_KEEP = 3
# Makes the scale for a form whose output is bent, from the guard and the form's game.
BentScaleMaker: TypeAlias = Callable[[Form, GameSpec, Guard, Bend], Scale]


class PreparedModel:
    """A model with its features, its background and the scale to explain.

    It pickles without the game and the solvers, which it builds again on first use.

    Attributes:
        reading: The reading whose form is played: the model's own, or that of its exact response.
        response: The function of the raw output that is explained, or None for the output itself.
        is_bent: Whether a response or the form's head makes the explained scale not additive.
        n_outputs, has_output_axis: Those of the explained scale.
        description: The fields that all of the explainer's results have in common.
    """

    def __init__(
        self,
        reading: Reading,
        features: Features,
        background: Table | None,
        weights: ArrayLike | None,
        output: str,
        tolerance: float | None,
        device: str,
        is_guarded: bool,
        make_bent_scale: BentScaleMaker,
    ) -> None:
        if output != "raw" and isinstance(reading.outputs.link, NoResponse):
            reading = reading.exact_response or reading
        self.reading, self.features, self._make_bent_scale = reading, features, make_bent_scale
        self._offset_link: Link | None = None
        if output == "response" and reading.exact_response is not None:
            assert isinstance(reading.outputs.link, Link)
            self.reading, self._offset_link = reading.exact_response, reading.outputs.link
        self.response = None if self._offset_link else response_of(reading, output)
        self.n_outputs = (self.response or reading.form).n_outputs
        is_one_loss = output == "log_loss" and self.n_outputs == 1
        self.has_output_axis = reading.form.has_output_axis and not is_one_loss

        self.is_bent = self.response is not None or self.reading.form.head is not None
        self._label = reading.outputs.scale if output == "raw" else reading.outputs.response_scale
        self._label = self._label if self.response is None else self.response.scale
        if self.is_bent and background is None:
            way_out = "" if reading.form.head else ' Without one, use output="raw".'
            raise ValueError(
                f"This model's {self._label} is not a sum, so explaining it needs a background: "
                f"rows to compare with. Pass the training rows or a sample of them, as in "
                f'sq.explain(model, X, background, output="{output}").{way_out}'
            )

        self._guard = Guard(self.reading, is_guarded)
        self._solvers = RecentlyUsed[tuple[Index, int, int], SubsetList](_SOLVERS_TO_KEEP)
        inputs, encoded = self._read_background(background, weights)
        self._spec = GameSpec(
            features.of_column, features.n_players, encoded, tolerance, device, is_guarded
        )
        if inputs is not None and encoded is not None:
            self.scale.check(Chunk(slice(None), inputs, encoded.rows))
        self.description = self._describe(reading, output, is_one_loss)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scale"}

    @cached_property
    def scale(self) -> Scale:
        form = self.reading.form
        if not self.is_bent:
            return AdditiveScale(build_game(form, self._spec), self._guard, self._offset_link)
        bend = Bend(form.head, self.response, self.n_outputs)
        return self._make_bent_scale(form.additive, self._spec, self._guard, bend)

    def solver(self, index: Index, order: int, n_rows: int) -> SubsetList:
        """A solver for chunks of about `n_rows` rows. Calls of a similar size share one."""
        key = index, order, 1 << max(1, n_rows - 1).bit_length()
        return self._solvers.get(key, lambda: self.scale.solver(*key))

    def shaped(self, values: Floats) -> Floats:
        """`values` without their last axis, if the explained scale has no output axis."""
        return values if self.has_output_axis else values[..., 0]

    def _read_background(
        self, background: Table | None, weights: ArrayLike | None
    ) -> tuple[Table | None, Background | None]:
        """The inputs of the rows that have any weight, and those rows as the game takes them."""
        if background is None:
            if weights is not None:
                raise ValueError("background_weights were given without a background.")
            return None, None
        inputs = self.features.layout(background, "background").inputs(background)
        shares = background_shares(on_host(weights), inputs.n_rows)
        if not shares.all():
            inputs, shares = inputs.rows(np.flatnonzero(shares)), shares[shares > 0]
        if not self.reading.form.reads_sparse:
            n_bytes = 8 * inputs.n_rows * self.reading.form.n_features
            require_memory(2 * n_bytes, "This background", "Use a sample of its rows")
        return inputs, Background(self.reading.inputs.encode(inputs.snapshot()), shares)

    def _describe(self, reading: Reading, output: str, is_one_loss: bool) -> dict[str, Any]:
        outputs = reading.outputs
        # Results show two class outputs as one, which is right only if they are one target's.
        is_two_targets = reading.form.n_outputs == 2 and len(outputs.classes or ()) != 2
        return {
            "output_names": None if is_one_loss else outputs.names,
            "is_classifier": outputs.is_classifier and not is_one_loss and not is_two_targets,
            "classes": outputs.classes,
            "class_total": outputs.class_total(output),
            "log_rate": outputs.log_rate(output),
            "game": self.scale.game.name,
            "output": output,
            "scale": self._label,
            "inexact_reason": self.reading.inexact_reason,
        }
