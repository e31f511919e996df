"""What an explainer works out once, and keeps between calls."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats, FloatType
from shapquad.core.bending import Bend
from shapquad.core.chunks import Chunk
from shapquad.core.dependencies import Declared, Dependencies
from shapquad.core.features import ColumnLayout, Features
from shapquad.core.game import Background, GameSpec, SubsetList, background_shares, size_class
from shapquad.core.guard import ROWS_PER_CHECK, Guard
from shapquad.core.pair_games import LANE_BITS
from shapquad.core.registry import build_game
from shapquad.core.responses import response_of
from shapquad.core.scales import AdditiveScale, Scale
from shapquad.data import Table
from shapquad.data.device import on_host
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed, cached_property
from shapquad.memory import require_memory
from shapquad.models.encoders import ColumnEncoder, describe
from shapquad.models.form import Form
from shapquad.models.links import Link, NoResponse
from shapquad.models.mixed import InputRows, MixedForm
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema
from shapquad.results.fingerprints import fingerprint, table_fingerprint
from shapquad.results.origins import Origin

# Each solver may keep tables. Three serve values and interactions, or calls of a few sizes.
_SOLVERS_TO_KEEP = 3
# Exact combinations take about 20 microseconds for each pair of rows and 300 trees, while shared
# ones take no time in the background's size.
_MOST_ROWS_FOR_EXACT_COMBINATIONS = 1000
# Makes the scale for a form whose output is bent, from the guard and the form's game.
BentScaleMaker: TypeAlias = Callable[[Form, GameSpec, Guard, Bend], Scale]


class PreparedModel:
    """A model with its features, its background and the scale to explain.

    It pickles without the game and the solvers, which it builds again on first use.

    Attributes:
        reading: The reading whose form is played: the model's own, or that of its exact response.
        response: The function of the raw output that is explained, or None for the output itself.
        is_bent: Whether values come from coalitions: the scale is no sum, or the model is called.
        encode: Makes the rows that the game takes from a table of the inputs.
        n_outputs, has_output_axis: Those of the explained scale.
        dtype: The type of the values in its results.
        description: The fields that all of the explainer's results have in common.
        background_inputs, background: The background's rows that have any weight, as a table of
            the inputs and as the form's columns. Both are None without a background.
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
        dtype: FloatType,
        declared: Declared | None,
        make_bent_scale: BentScaleMaker,
    ) -> None:
        # Before any call, which may leave traces in the model.
        schema = reading.inputs
        of_model = fingerprint(reading.form, schema.encode, schema.names, reading.outputs)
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

        self._is_curved = self.response is not None or self.reading.form.head is not None
        self._label = reading.outputs.scale if output == "raw" else reading.outputs.response_scale
        self._label = self._label if self.response is None else self.response.scale
        if reading.needs_background and background is None:
            raise ValueError(
                f"This model needs a background, since {reading.needs_background}. Pass the "
                f"training rows or a sample of them, as in sq.explain(model, X, background)."
            )
        if self._is_curved and background is None:
            way_out = "" if reading.form.head else ' Without one, use output="raw".'
            raise ValueError(
                f"This model's {self._label} is not a sum, so explaining it needs a background: "
                f"rows to compare with. Pass the training rows or a sample of them, as in "
                f'sq.explain(model, X, background, output="{output}").{way_out}'
            )
        self.description = self._describe(reading, output, is_one_loss)

        self._guard, self.dtype = Guard(self.reading, is_guarded, dtype), dtype
        schema, encoder = self.reading.inputs, describe(self.reading.inputs.encode)
        self._may_share = not (self._is_curved or features.derived)
        is_costly = background is None or device == "cuda" or _is_costly_to_mix(schema, background)
        shares_combinations = background is None or (self._may_share and is_costly)
        self.dependencies = Dependencies(schema, features, declared, shares_combinations)
        # Our own encoders of a booster's or a plain model's columns cannot mix up their sources.
        is_plain = isinstance(encoder, ColumnEncoder) or encoder.container_library is not None
        self._hybrids_are_due = is_guarded and not is_plain
        inputs, encoded = self._read_background(background, weights)
        self.background_inputs, self.background = inputs, encoded
        origin = Origin(model_fingerprint=of_model)
        if inputs is not None and encoded is not None:
            of_rows = partial(table_fingerprint, inputs, encoded.weights)
            origin = Origin(None, of_model, inputs.n_rows, of_rows)
        self.description["origins"] = (origin,)
        self._others = inputs if schema.combinations or schema.combined or not is_plain else None
        self._plain_spec = GameSpec(
            features.of_column, features.n_players, encoded, tolerance, device, is_guarded
        )
        if inputs is not None:
            self.dependencies = self.dependencies.found_in(inputs, inputs)
        self._set_up_game()
        if inputs is not None and self._spec.background is not None:
            self.scale.check(Chunk(slice(None), inputs, self._spec.background.rows))

    @property
    def name(self) -> str:
        """What results call the model."""
        return self.description["origins"][0].model_name

    @name.setter
    def name(self, name: str) -> None:
        named = replace(self.description["origins"][0], model_name=str(name))
        self.description = self.description | {"origins": (named,)}

    def _set_up_game(self) -> None:
        """Sets all that follows from the dependencies."""
        spec, self.encode = self._plain_spec, self.reading.inputs.encode
        self._form, players = self.reading.form.additive, self.dependencies.of_column
        self.features, self.is_bent = self.dependencies.features(), self._is_curved
        self._spec = replace(spec, players=players, n_players=self.features.n_players)
        self._solvers = RecentlyUsed[tuple[Index, int, int], SubsetList](_SOLVERS_TO_KEEP)
        vars(self).pop("scale", None)
        if spec.background is None:
            self.dependencies.require_single_players()
        elif mixed := self.dependencies.mixed():
            assert self._others is not None
            given = self.features.of_input, players, mixed, self.dependencies.check_pairs
            self._form = MixedForm(self._form, self.encode, *given)
            self.is_bent |= max(map(len, mixed.values())) > LANE_BITS  # each coalition is called
            background = replace(
                spec.background, rows=InputRows(self._others, spec.background.rows)
            )
            read = np.unique(np.concatenate([players, *mixed.values()]))
            self._spec = replace(spec, players=read, background=background, device="cpu")
            self.encode = self._form.rows_of
        if self.scale.game.calls_model and not self.is_bent:  # as for a kernel on mixed columns
            self.is_bent = True
            del self.scale
        self.description = self.description | {
            "game": self.scale.game.name,
            "calls_model": self.scale.game.calls_model or self.reading.calls_model,
        }
        is_exact = self.dependencies.makes_combinations_exact
        self.description["inexact_reason"] = None if is_exact else self.reading.inexact_reason

    def with_shared_combinations(self) -> PreparedModel:
        """This model or a copy, for what exact combinations lack: gradients, and rows of a Pool."""
        if not (self._may_share and self.dependencies.makes_combinations_exact):
            return self
        model = copy.copy(self)
        model.dependencies = Dependencies(self.reading.inputs, self.features, None, True)
        model._set_up_game()
        return model

    def checked_on(self, layout: ColumnLayout, table: Table) -> PreparedModel:
        """This model, or a copy with further dependencies that these rows show."""
        if not (self.features.derived or self._hybrids_are_due) or not table.n_rows:
            return self
        rows, model = layout.inputs(table), self
        dependencies = self.dependencies.found_in(rows, self._others)
        if dependencies.claims != self.dependencies.claims:
            model = copy.copy(self)
            model.dependencies = dependencies
            model._set_up_game()
        else:
            self.dependencies = dependencies
        model._check_hybrids(rows)
        return model

    def _check_hybrids(self, rows: Table) -> None:
        """Adding up cannot show credit on the wrong feature, so the first rows are also mixed."""
        donors = rows if self._others is None else self._others
        if not self._hybrids_are_due or (donors is rows and rows.n_rows == 1):
            return
        sample = rows.rows(np.linspace(0, rows.n_rows - 1, ROWS_PER_CHECK).astype(np.intp))
        if (hybrids := self.dependencies.check(sample, donors)) is not None:
            self.scale.check(Chunk(slice(None), hybrids, self.encode(hybrids)))
        self._hybrids_are_due = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scale"}

    @cached_property
    def scale(self) -> Scale:
        if not self.is_bent:
            game = build_game(self._form, replace(self._spec, dtype=self.dtype))
            return AdditiveScale(game, self._guard, self._offset_link)
        bend = Bend(self.reading.form.head, self.response, self.n_outputs, self._offset_link)
        return self._make_bent_scale(self._form, self._spec, self._guard, bend)

    def solver(self, index: Index, order: int, n_rows: int) -> SubsetList:
        """A solver for chunks of about `n_rows` rows. Calls of a similar size share one."""
        key = index, order, size_class(n_rows)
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
        inputs = inputs.snapshot()
        return inputs, Background(self.reading.inputs.encode(inputs), shares)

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
            "output": output,
            "scale": self._label,
        }


def _is_costly_to_mix(schema: InputSchema, background: Table) -> bool:
    """Whether the raw values of CatBoost's combinations cannot be had exactly, or not in time."""
    widest = max((len(own.inputs) for own in schema.combined.values()), default=0)
    is_large = widest > LANE_BITS or background.n_rows > _MOST_ROWS_FOR_EXACT_COMBINATIONS
    return is_large or not background.has_cells
