"""The public entry points."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shapquad.arrays import Floats, FloatType
from shapquad.core import change, gradients, interactions, values
from shapquad.core.dependencies import Declared
from shapquad.core.features import Features, Groups
from shapquad.core.prepared import PreparedModel, Settings
from shapquad.core.run import Run
from shapquad.core.scales import Scale
from shapquad.core.threads import thread_count, working
from shapquad.data import ArrayTable, Table
from shapquad.data.device import DeviceView, is_on_device, is_table_on_device, require_cuda
from shapquad.data.label_order import require_same_order, row_labels
from shapquad.dependence import curves
from shapquad.dependence.means import Means
from shapquad.indices import Index, Shapley
from shapquad.lazy import load
from shapquad.memory import refusing_if_short
from shapquad.models.reading import Reading
from shapquad.readers import current_examples, example_rows, read_model, read_rows
from shapquad.results.change import Change
from shapquad.results.explanation import Explanation
from shapquad.results.gradients import CreditCurve, Gradient, Ranking
from shapquad.results.interactions import Interactions
from shapquad.results.origins import name_of
from shapquad.results.partial_dependence import HStatistic, PartialDependence
from shapquad.results.strengths import SubsetStrengths

_SHAPLEY = Shapley()


class Explainer:
    """Explains one fitted model. Build it once and call it often, from any number of threads.

    Args:
        model: A fitted model or pipeline, a model file's path, or one of shapquad's own forms.
        background: Rows whose values an absent feature takes; all of them are used. Without any,
            trees follow their training data, and kernel models drop the feature's factor.
        output: "raw" is the scale on which the model is additive, such as a booster's margin.
            "response" is the probability or mean, and "log_loss" each row's loss.
        groups: Maps a name to columns, by name or position, that act as one player.
        background_weights: One weight for each background row.
        columns: "input" explains a pipeline in the caller's columns, "transformed" in those that
            reach its last step.
        feature_names: Names for the columns of a model that has none, in the model's order.
        dependencies: Maps the name of a column that the pipeline's own steps make to the columns
            that it is made from. Those that are left out are found by trying.
        missing: The number that marked a missing value when an XGBoost `Booster` or model file was
            trained. XGBoost's scikit-learn wrappers know their own.
        relative_error: Where a scale that is not additive has to be sampled, the largest standard
            error allowed, as a share of the row's largest value. 0 means exact, or a refusal.
        tolerance: The quadrature error allowed in a kernel model's values. By default it is below
            float64's rounding; 0 takes the exact number of nodes. Trees always do.
        dtype: The type of values and interactions. np.float32 halves their size and speeds up
            trees, with errors of up to 1e-6 of the largest value.
        check_additivity: Whether a sample of rows is checked against the model's own output.
        n_jobs: The number of threads; by default, one for each core that the process may use.
        device: "cpu" or "cuda".
        progress: Whether to show a bar; by default, on long work in a terminal or notebook.

    Attributes:
        background_size: The number of background rows, or None.
        is_additive: Whether the explained scale is a sum over the model's parts.
        may_sample: Whether some rows may be sampled, so that results have `standard_errors`.
    """

    @staticmethod
    def _bent_scale(*given: Any, relative_error: float) -> Scale:
        return load("shapquad.coalitions.scale").CoalitionScale(*given, relative_error)

    @refusing_if_short
    def __init__(
        self,
        model: Any,
        background: Any = None,
        *,
        output: str = "raw",
        groups: Groups | None = None,
        background_weights: ArrayLike | None = None,
        columns: str = "input",
        feature_names: Sequence[Hashable] | None = None,
        dependencies: Declared | None = None,
        missing: float = math.nan,
        relative_error: float = 0.01,
        tolerance: float | None = None,
        dtype: DTypeLike = np.float64,
        check_additivity: bool = True,
        n_jobs: int | None = None,
        device: str = "cpu",
        progress: bool | None = None,
    ) -> None:
        thread_count(n_jobs)
        if device not in ("cpu", "cuda"):
            raise ValueError(f'device must be "cpu" or "cuda", not {device!r}.')
        if device == "cuda":
            require_cuda()
        if tolerance is not None and not _is_from_zero_up(tolerance):
            raise ValueError(f"tolerance must be None or a number from 0 up, not {tolerance!r}.")
        if not _is_from_zero_up(relative_error) or math.isinf(relative_error):
            raise ValueError(f"relative_error must be a number from 0 up, not {relative_error!r}.")
        dtype = _float_type(dtype)
        if columns not in ("input", "transformed"):
            raise ValueError(f'columns must be "input" or "transformed", not {columns!r}.')
        self.n_jobs, self.progress, self.output, self._device = n_jobs, progress, output, device
        model_name = name_of(model)
        self._transform: Callable[[Any], Table] | None = None
        names = given_names = None if feature_names is None else tuple(feature_names)
        if columns == "transformed":
            from shapquad.readers.sklearn.pipelines import split

            with example_rows(background, None, may_call=False):
                self._transform, model, transformed_names = split(model)
            names = names or transformed_names
        sample = (
            background
            if self._transform is None or background is None
            else self._transform(background)
        )
        with example_rows(sample, names, may_call=background is not None):
            reading = read_model(model, missing=missing)
        if names is not None and not len(names) == len(set(names)) == reading.inputs.count:
            raise ValueError(f"feature_names must be {reading.inputs.count} distinct names.")
        if given_names is not None and reading.inputs.names is not None:
            _require_own_names(reading, given_names)
        if names is None and groups is not None and self._transform is None:
            names = _names_to_be_explained(reading)  # which the groups may refer to
        table = None if background is None else self._read(background, reading)[0]
        self.background_size = None if table is None else table.n_rows
        if table is not None:
            labels = row_labels(background, table)
            require_same_order("background_weights", background_weights, labels)
            if names is None and table.n_columns == reading.inputs.count:
                names = table.names
        features = Features(reading.inputs, groups, names)
        self._relative_error = float(relative_error)
        make_scale = partial(self._bent_scale, relative_error=self._relative_error)
        settings = Settings(tolerance, device, check_additivity, dtype, make_scale)
        with working(n_jobs):
            self._model = PreparedModel(
                reading, output, features, dependencies, table, background_weights, settings
            )
        self.model_name = model_name
        self.is_additive = not self._model.is_bent
        # Rows may show that a derived column has too many players for a formula.
        may_call = table is not None and bool(features.derived)
        self.may_sample = (self._model.is_bent or may_call) and relative_error > 0
        self._feature_names = features.layout(_no_rows(reading.inputs.count)).feature_names

    @property
    def model_name(self) -> str:
        """What results call the model: its class, file or function, until you set another name."""
        return self._model.name

    @model_name.setter
    def model_name(self, name: str) -> None:
        self._model.name = name

    @property
    def feature_names(self) -> list[Hashable]:
        """The features in the model's order. Results list them in the order of the data."""
        return list(self._feature_names)

    @property
    def input_names(self) -> list[Hashable] | None:
        """The columns that the model was fitted on, if it knows their names."""
        names = self._model.reading.inputs.names
        return None if names is None else list(names)

    @property
    def reading(self) -> Reading | None:
        """The model as it was read; None if that is not in the caller's columns but transformed."""
        return self._model.reading if self._transform is None else None

    @property
    def output_names(self) -> list[Hashable] | None:
        """Class labels or target names."""
        names = self._model.description["output_names"]
        return None if names is None else list(names)

    @property
    def base_value(self) -> float | Floats:
        """The value of the empty coalition, without an offset."""
        if self.output == "log_loss":
            raise ValueError("A loss has a base value for each target: see a result's base_values.")
        value = self._model.shaped(self._model.scale.base_values(None, None))[0]
        return value.copy() if value.ndim else float(value)

    def __repr__(self) -> str:
        fields = self._model.description
        return (
            f"Explainer({len(self._feature_names)} features, {fields['game']} game, "
            f"explaining the {fields['scale']})"
        )

    def _read(self, X: Any, reading: Reading) -> tuple[Table, Floats | None]:
        return read_rows(X, reading) if self._transform is None else (self._transform(X), None)

    def _run(self, X: Any, index: Index = _SHAPLEY, offset: Any = None, y: Any = None) -> Run:
        if self._device == "cuda" and not self._model.is_bent and is_table_on_device(X):
            if self._transform is not None:
                raise ValueError("A pipeline cannot read an array on the GPU. Pass a NumPy array.")
            X = load("shapquad.cuda.rows").DeviceTable(DeviceView(X))
        table, own_offset = self._read(X, self._model.reading)
        if own_offset is not None:
            if offset is not None:
                raise ValueError(
                    f"This {type(X).__name__} has offsets of its own. Leave offset out."
                )
            offset = own_offset
        if table.n_rows == table.n_columns == 0:  # as an empty list is
            table = _no_rows(self._model.reading.inputs.count)
        labels = row_labels(X, table)
        model = self._model if table.has_cells else self._model.with_shared_combinations()
        run = Run.checked(model, table, labels, index, offset, y, self.n_jobs, self.progress)
        if table.has_cells:
            self._model = run.model  # which knows the dependencies that these rows showed
        return run

    @refusing_if_short
    def __call__(
        self,
        X: Any,
        index: Index = _SHAPLEY,
        *,
        y: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        sparse: bool = False,
    ) -> Explanation:
        """Each feature's value in each row of `X`.

        Args:
            index: How coalitions are weighted.
            y: The true targets, for output="log_loss".
            offset: Each row's `base_margin`, `init_score` or baseline, on the raw scale.
            sparse: Whether `values` is a SciPy sparse array, for very wide data.
        """
        return values.explain(self._run(X, index, offset, y), sparse)

    @refusing_if_short
    def interactions(
        self,
        X: Any,
        order: int = 2,
        index: Index = _SHAPLEY,
        *,
        aggregate: bool = False,
        y: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Interactions:
        """The interaction index of each subset of `order` features that can be non-zero.

        With `aggregate`, the k-SII (n-Shapley) values of all sizes up to `order` instead, which
        add up to the output. `FaithShap`, `ShapleyTaylor` and `FaithBanzhaf` always give all sizes.
        """
        return interactions.interactions(self._run(X, index, offset, y), order, aggregate)

    @refusing_if_short
    def strongest_interactions(
        self,
        X: Any,
        order: int = 2,
        index: Index = _SHAPLEY,
        *,
        top: int = 10,
        y: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> SubsetStrengths:
        """The `top` subsets by mean absolute interaction index. It never holds all rows' values."""
        return interactions.strongest(self._run(X, index, offset, y), order, top)

    @refusing_if_short
    def predict(
        self, X: Any, *, y: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Floats:
        """The output that is explained, `(n,)` or `(n, k)`, from our reading of the model."""
        return values.predict(self._run(X, offset=offset, y=y))

    @refusing_if_short
    def gradient(self, X: Any, probabilities: ArrayLike = 0.5) -> Gradient:
        """The expected output F and its gradient, if features take part with `probabilities`.

        Those are one number, one for each feature, or one for each row and feature.
        """
        return gradients.gradient(self._run(X).with_gradients(), probabilities)

    @refusing_if_short
    def credit_curve(self, X: Any, index: Index = _SHAPLEY, *, points: int = 41) -> CreditCurve:
        """Each feature's marginal credit as everyone's probability runs from 0 to 1."""
        return gradients.credit_curve(self._run(X, index).with_gradients(), points)

    @refusing_if_short
    def rank(self, X: Any, *, steps: int = 100, rate: float = 5.0) -> Ranking:
        """TreeGrad-Ranker's scores: the mean gradient along `steps` steps of gradient ascent.

        `rate` multiplies the gradient, so it suits outputs of about the size of a probability.
        """
        return gradients.rank(self._run(X).with_gradients(), steps, rate)

    @contextmanager
    def _means(self) -> Iterator[Means]:
        means = Means(self._model)
        with working(self.n_jobs, means.rows.n_rows, self.progress):
            yield means

    @refusing_if_short
    def partial_dependence(
        self, feature: Any, grid: Any = None, *, individual: bool | int = False
    ) -> PartialDependence:
        """The mean output over the whole background, with a feature held at each point of a grid.

        Args:
            feature: A feature's name or position, or a pair of them.
            grid: Its values or labels, with None or NaN for a gap, or else the most points to have.
                A pair takes two such grids. By default, every step of a tree model.
            individual: Whether to keep each background row's own curve, or for how many rows.
        """
        with self._means() as means:
            return curves.partial_dependence(means, feature, grid, individual)

    @refusing_if_short
    def partial_dependences(
        self, features: Any = None, grid: Any = None
    ) -> dict[Hashable, PartialDependence]:
        """`partial_dependence` of each of these features, by default all. Trees need one pass.

        `grid` is one grid for all, or a dictionary from some features' names to their grids.
        """
        with self._means() as means:
            return curves.partial_dependences(means, features, grid)

    @refusing_if_short
    def h_statistic(self, feature: Any) -> HStatistic:
        """Friedman's H over the background: for a pair, or for one feature against all others."""
        with self._means() as means:
            return curves.h_statistic(means, feature, may_sample=self._relative_error > 0)

    @refusing_if_short
    def change(
        self, before: Any, after: Any, *, y: Any = None, offset: Any = None, weights: Any = None
    ) -> Change:
        """Why the mean output, or the mean loss, moved from one table to another, by feature.

        `y`, `offset` and the rows' `weights` are each a pair, with one entry for each table.
        """
        offsets, targets = change.both("offset", offset), change.both("y", y)
        first = self._run(before, offset=offsets[0], y=targets[0])
        second = self._run(after, offset=offsets[1], y=targets[1])
        return change.change((first, second), change.both("weights", weights), self._relative_error)


def explain(
    model: Any,
    X: Any,
    background: Any = None,
    *,
    index: Index = _SHAPLEY,
    y: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    sparse: bool = False,
    **options: Any,
) -> Explanation:
    """Build an `Explainer` with these options, and explain `X` with it."""
    with example_rows(X if background is None else background, None, background is not None, X):
        explainer = Explainer(model, background, **options)
    return explainer(X, index, y=y, offset=offset, sparse=sparse)


def run_of(explainer: Explainer, X: Any) -> Run:
    """The checked rows with their prepared model, for an entry point that does its own sums."""
    return explainer._run(X)


def _names_to_be_explained(reading: Reading) -> tuple[Hashable, ...] | None:
    """For a model without names, those of the rows that `explain` was given."""
    rows = current_examples().explained
    if rows is None or reading.inputs.names is not None or is_on_device(rows):
        return None
    table = read_rows(rows, reading)[0]
    return table.names if table.n_columns == reading.inputs.count else None


def _is_from_zero_up(number: object) -> bool:
    return isinstance(number, Real) and float(number) >= 0


def _float_type(dtype: DTypeLike) -> FloatType:
    with suppress(TypeError):
        if (found := np.dtype(dtype).type) in (np.float32, np.float64):
            return found
    raise ValueError(f"dtype must be np.float64 or np.float32, not {dtype!r}.")


def _no_rows(n_columns: int) -> Table:
    return ArrayTable(np.empty((0, n_columns)))


def _require_own_names(reading: Reading, names: tuple[Hashable, ...]) -> None:
    if tuple(map(reading.inputs.spell_name, names)) != reading.inputs.names:
        raise ValueError(
            "feature_names is for a model without column names, but this one was fitted with "
            "other names. Leave it out."
        )
