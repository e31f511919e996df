"""What an explainer works out once, and keeps between calls."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats, FloatType
from shapquad.core.bending import Bend
from shapquad.core.chunks import Chunk
from shapquad.core.dependencies import Declared, Dependencies
from shapquad.core.features import ColumnLayout, Features
from shapquad.core.game import Background, GameSpec, SubsetList, background_shares, size_class
from shapquad.core.guard import ROWS_PER_CHECK, Guard
from shapquad.core.outputs import ExplainedOutput
from shapquad.core.pair_games import LANE_BITS
from shapquad.core.registry import build_game
from shapquad.core.scales import AdditiveScale, Scale
from shapquad.data import Table
from shapquad.data.device import on_host
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed, cached_property
from shapquad.memory import require_memory
from shapquad.models.encoders import ColumnEncoder, describe
from shapquad.models.form import Form
from shapquad.models.mixed import InputRows, MixedForm
from shapquad.models.reading import Reading
from shapquad.results.fingerprints import fingerprint, table_fingerprint
from shapquad.results.origins import Origin

# Each solver may keep tables. Three serve values and interactions, or calls of a few sizes.
_SOLVERS_TO_KEEP = 3
# CatBoost's combinations take 20 to 70 microseconds for each pair of rows if they are exact, while
# shared ones take no time in the background's size.
_MOST_ROWS_FOR_EXACT_COMBINATIONS = 1000


class Settings(NamedTuple):
    """The explainer's options that decide how a game is played. `GameSpec` describes most.

    Attributes:
        make_bent_scale: Makes the scale of an output whose values come from coalitions.
    """

    tolerance: float | None
    device: str
    is_guarded: bool
    dtype: FloatType
    make_bent_scale: Callable[[Form, GameSpec, Guard, Bend], Scale]


class PreparedModel:
    """A model with its features, its background and the scale to explain.

    The game follows from the `dependencies`. Rows may show further ones, and then get a copy of the
    model with another game. It pickles without the game and the solvers, which it builds again.

    Attributes:
        reading, response, n_outputs, has_output_axis: As in `ExplainedOutput`.
        is_bent: Whether values come from coalitions: the scale is no sum, or the model is called.
        encode: Makes the rows that the game takes from a table of the inputs.
        dtype: The type of the values in its results.
        description: The fields that all of the explainer's results have in common.
        last_solvers: What the last run chose, which the next is likely to choose again.
        background_inputs, background: The background's rows that have any weight, as a table of
            the inputs and as the form's columns. Both are None without a background.
    """

    def __init__(
        self,
        reading: Reading,
        output: str,
        features: Features,
        declared: Declared | None,
        background: Table | None,
        weights: ArrayLike | None,
        settings: Settings,
    ) -> None:
        # Before any call, which may leave traces in the model.
        schema = reading.inputs
        of_model = fingerprint(reading.form, schema.encode, schema.names, reading.outputs)
        self._output = explained = ExplainedOutput(reading, output)
        if background is None:
            explained.require_no_need_of_background()
        self.reading, self.response = explained.reading, explained.response
        self.n_outputs, self.has_output_axis = explained.n_outputs, explained.has_output_axis
        self.features, self._settings, self.dtype = features, settings, settings.dtype
        self._guard = Guard(self.reading, settings.is_guarded, settings.dtype)
        self._hybrids_are_due = settings.is_guarded and not self._has_plain_encoder()

        # A share of a combination's value has a meaning only on a sum of CatBoost's own columns.
        self._may_share = not (explained.is_curved or features.derived)
        shares = background is None or (self._may_share and not self._is_quick_to_mix(background))
        self.dependencies = Dependencies(self.reading.inputs, features, declared, shares)
        inputs, self.background = self._read_background(background, weights)
        self.background_inputs, origin = inputs, Origin(model_fingerprint=of_model)
        if inputs is not None and self.background is not None:
            of_rows = partial(table_fingerprint, inputs, self.background.weights)
            origin = Origin(None, of_model, inputs.n_rows, of_rows)
            self.dependencies = self.dependencies.found_in(inputs, inputs)
        self.description: dict[str, Any] = explained.description | {"origins": (origin,)}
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

    def checked_on(self, layout: ColumnLayout, table: Table) -> PreparedModel:
        """This model, or a copy with further dependencies that these rows show."""
        if not (self.features.derived or self._hybrids_are_due) or not table.n_rows:
            return self
        rows, model = layout.inputs(table), self
        dependencies = self.dependencies.found_in(rows, self.background_inputs)
        if dependencies.claims == self.dependencies.claims:
            self.dependencies = dependencies
        else:
            model = self._with(dependencies)
        model._check_hybrids(rows)
        return model

    def with_shared_combinations(self) -> PreparedModel:
        """This model or a copy, for what exact combinations lack: gradients, and rows of a Pool."""
        if not (self._may_share and self.dependencies.makes_combinations_exact):
            return self
        return self._with(Dependencies(self.reading.inputs, self.features, None, True))

    def _is_quick_to_mix(self, background: Table) -> bool:
        """Whether a formula gives the exact values of CatBoost's combinations, and in good time."""
        widest = max((len(own.inputs) for own in self.reading.inputs.combined.values()), default=0)
        is_small = widest <= LANE_BITS and background.n_rows <= _MOST_ROWS_FOR_EXACT_COMBINATIONS
        return is_small and background.has_cells and self._settings.device == "cpu"

    def _has_plain_encoder(self) -> bool:
        """Our own encoders of a booster's or a plain model's columns cannot mix up sources."""
        encoder = describe(self.reading.inputs.encode)
        return isinstance(encoder, ColumnEncoder) or encoder.container_library is not None

    def _with(self, dependencies: Dependencies) -> PreparedModel:
        model = copy.copy(self)  # without the scale, as in `__getstate__`
        model.dependencies = dependencies
        model._set_up_game()
        return model

    def _set_up_game(self) -> None:
        """Sets all that follows from the dependencies."""
        settings, dependencies = self._settings, self.dependencies
        self.features, self.is_bent = dependencies.features(), self._output.is_curved
        self._form, self.encode = self.reading.form.additive, self.reading.inputs.encode
        given = settings.tolerance, settings.device, settings.is_guarded
        players, n_players = dependencies.of_column, self.features.n_players
        self._spec = GameSpec(players, n_players, self.background, *given)
        self._solvers = RecentlyUsed[tuple[Index, int, int], SubsetList](_SOLVERS_TO_KEEP)
        self.last_solvers = RecentlyUsed[Hashable, Any](1)
        if self.background is None:
            dependencies.require_single_players()
        elif mixed := dependencies.mixed():
            self._mix(mixed)
        if self.scale.game.calls_model and not self.is_bent:  # as for a kernel on mixed columns
            self.is_bent = True
            del self.scale
        is_exact = dependencies.makes_combinations_exact
        self.description = self.description | {
            "game": self.scale.game.name,
            "calls_model": self.scale.game.calls_model or self.reading.calls_model,
            "inexact_reason": None if is_exact else self.reading.inexact_reason,
        }

    def _mix(self, mixed: dict[int, tuple[int, ...]]) -> None:
        """Changes to the game whose rows keep their inputs, for columns of several players."""
        inputs, encoded, players = self.background_inputs, self.background, self._spec.players
        assert inputs is not None
        assert encoded is not None
        given = self.features.of_input, players, mixed, self.dependencies.check_pairs
        form = MixedForm(self._form, self.encode, *given)
        self._form, self.encode = form, form.rows_of
        self.is_bent |= max(map(len, mixed.values())) > LANE_BITS  # each coalition is called
        background = replace(encoded, rows=InputRows(inputs, encoded.rows))
        read = np.unique(np.concatenate([players, *mixed.values()]))
        self._spec = replace(self._spec, players=read, background=background, device="cpu")

    def _check_hybrids(self, rows: Table) -> None:
        """Adding up cannot show credit on the wrong feature, so the first rows are also mixed."""
        donors = rows if self.background_inputs is None else self.background_inputs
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
        form, spec, guard, output = self._form, self._spec, self._guard, self._output
        if self.is_bent:
            return self._settings.make_bent_scale(form, spec, guard, output.bend)
        game = build_game(form, replace(spec, dtype=self.dtype))
        return AdditiveScale(game, guard, output.offset_link)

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
