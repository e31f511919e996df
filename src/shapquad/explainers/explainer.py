"""The public entry points."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats
from shapquad.explainers import cuda, gradients
from shapquad.explainers.calls import Call, Settings
from shapquad.explainers.engine import Engine
from shapquad.explainers.features import Features, Groups
from shapquad.explainers.subsets import aggregate as aggregate_orders
from shapquad.explainers.subsets import aggregation_gain
from shapquad.explainers.workers import thread_count
from shapquad.indices import Index, Shapley, require_index
from shapquad.readers import read_model
from shapquad.readers.containers import read_rows
from shapquad.readers.reading import Reading
from shapquad.results.explanation import Explanation
from shapquad.results.gradients import CreditCurve, Gradient, Ranking
from shapquad.results.interactions import Interactions
from shapquad.results.keys import require_count
from shapquad.results.strengths import SubsetStrengths
from shapquad.tables import ArrayTable, Table
from shapquad.tables.alignment import require_same_order, row_labels
from shapquad.tables.device import is_on_device, is_table_on_device, require_cuda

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
        missing: The number that marked a missing value when an XGBoost `Booster` or model file was
            trained. XGBoost's scikit-learn wrappers know their own.
        tolerance: The quadrature error allowed in a kernel model's values. By default it is below
            float64's rounding; 0 takes the exact number of nodes. Trees always do.
        check_additivity: Whether a sample of rows is checked against the model's own output.
        n_jobs: The number of threads; by default, one for each core that the process may use.
        device: "cpu" or "cuda".
        progress: Whether to show a bar; by default, on long work in a terminal or notebook.

    Attributes:
        model_name: The model's class, or the name of its file.
        background_size: The number of background rows, or None.
    """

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
        missing: float = math.nan,
        tolerance: float | None = None,
        check_additivity: bool = True,
        n_jobs: int | None = None,
        device: str = "cpu",
        progress: bool | None = None,
    ) -> None:
        n_threads = thread_count(n_jobs)
        if device not in ("cpu", "cuda"):
            raise ValueError(f'device must be "cpu" or "cuda", not {device!r}.')
        if device == "cuda":
            require_cuda()
        if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
            raise ValueError(f"tolerance must be None or a number from 0 up, not {tolerance!r}.")
        if columns not in ("input", "transformed"):
            raise ValueError(f'columns must be "input" or "transformed", not {columns!r}.')
        self.n_jobs, self.progress, self.output = n_jobs, progress, output
        is_file = isinstance(model, str | os.PathLike)
        self.model_name: str = os.path.basename(model) if is_file else type(model).__name__
        self._transform: Callable[[Any], Table] | None = None
        names = given_names = None if feature_names is None else tuple(feature_names)
        if columns == "transformed":
            from shapquad.readers.sklearn.pipelines import split

            self._transform, model, transformed_names = split(model)
            names = names or transformed_names
        reading = read_model(model, missing=missing)
        if names is not None and not len(names) == len(set(names)) == reading.n_inputs:
            raise ValueError(f"feature_names must be {reading.n_inputs} distinct names.")
        if given_names is not None and reading.input_names is not None:
            _require_own_names(reading, given_names)
        table = None if background is None else self._read(background, reading)[0]
        self.background_size = None if table is None else table.n_rows
        if table is not None:
            labels = row_labels(background, table)
            require_same_order("background_weights", background_weights, labels)
            if names is None and table.n_columns == reading.n_inputs:
                names = table.names
        features = Features(reading, groups, names)
        self._engine = Engine(
            reading,
            features,
            table,
            background_weights,
            output,
            tolerance,
            check_additivity,
            device,
            n_threads,
        )
        self._settings = Settings.of(self._engine, reading, output)
        self._feature_names = features.layout(_no_rows(reading.n_inputs)).feature_names

    @property
    def feature_names(self) -> list[Hashable]:
        """The features in the model's order. Results list them in the order of the data."""
        return list(self._feature_names)

    @property
    def input_names(self) -> list[Hashable] | None:
        """The columns that the model was fitted on, if it knows their names."""
        names = self._engine.reading.input_names
        return None if names is None else list(names)

    @property
    def reading(self) -> Reading | None:
        """The model as it was read; None if that is not in the caller's columns but transformed."""
        return self._engine.reading if self._transform is None else None

    @property
    def output_names(self) -> list[Hashable] | None:
        """Class labels or target names."""
        return self._settings.output_names

    @property
    def base_value(self) -> float | Floats:
        """The value of the empty coalition, without an offset."""
        if self.output == "log_loss":
            raise ValueError("A loss has a base value for each target: see a result's base_values.")
        value = self._settings.shaped(self._engine.base_values(None, None))[0]
        return value.copy() if value.ndim else float(value)

    def __repr__(self) -> str:
        fields = self._settings.fields
        return (
            f"Explainer({len(self._feature_names)} features, {fields['game']} game, "
            f"explaining the {fields['scale']})"
        )

    def _read(self, X: Any, reading: Reading) -> tuple[Table, Floats | None]:
        return read_rows(X, reading) if self._transform is None else (self._transform(X), None)

    def _call(self, X: Any, index: Index, offset: Any = None, y: Any = None) -> Call:
        require_index(index)
        if self._engine.device == "cuda" and is_table_on_device(X):
            if self._transform is not None:
                raise ValueError("A pipeline cannot read an array on the GPU. Pass a NumPy array.")
            X = cuda.as_device_table(X)
        table, own_offset = self._read(X, self._engine.reading)
        if own_offset is not None:
            if offset is not None:
                raise ValueError(
                    f"This {type(X).__name__} has offsets of its own. Leave offset out."
                )
            offset = own_offset
        if table.n_rows == table.n_columns == 0:  # as an empty list is
            table = _no_rows(self._engine.reading.n_inputs)
        request = self._engine.request(table, row_labels(X, table), offset, y)
        return Call(self._engine, self._settings, request, index, self.n_jobs, self.progress)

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
        call = self._call(X, index, offset, y)
        features = call.plan([1])[0][:, 0]
        if sparse:
            values = call.gather_sparse(features)
        else:
            way_out = "Explain fewer rows at a time, or pass sparse=True"
            chunks = ((rows, values) for rows, [values] in call.solve())
            values = call.gather(chunks, call.n_features, way_out, features)
        return Explanation(values=values, **call.fields())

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
        add up to the output.
        """
        call = self._call(X, index, offset, y)
        _require_order(order, call.n_features)
        if aggregate and not index.is_efficient:
            raise ValueError("aggregate=True gives k-SII, which is defined for sq.Shapley() only.")
        has_diagonal = order == 2 and not aggregate
        way_out = "Explain fewer rows at a time, lower the order, or use strongest_interactions"
        lists = call.plan(range(1, order + 1) if aggregate or has_diagonal else [order], way_out)
        feature_values = call.allocate(call.n_features, way_out) if has_diagonal else None

        def chunks() -> Iterator[tuple[slice, Floats]]:
            for rows, values in call.solve():
                if feature_values is not None:
                    feature_values[rows, lists[0][:, 0]] = values[0]
                if aggregate:
                    values = [np.concatenate(aggregate_orders(lists, values, call.n_features), 1)]
                yield rows, values[-1]

        kept = lists if aggregate else lists[-1:]
        values = call.gather(chunks(), sum(map(len, kept)), way_out)
        if aggregate and call.error_bound:
            call.error_bound *= aggregation_gain(order, call.n_features)
        return Interactions(
            order=order,
            subsets=[subset for each in kept for subset in zip(*each.T.tolist(), strict=True)],
            values=values,
            aggregated=aggregate,
            feature_values=None
            if feature_values is None
            else self._settings.shaped(feature_values),
            **call.fields(),
        )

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
        call = self._call(X, index, offset, y)
        _require_order(order, call.n_features)
        require_count("top", top)
        [subsets] = call.plan([order], "Use a lower order, or fewer features with groups=", False)
        fields, totals = call.fields(), np.zeros(len(subsets))
        # A binary classifier's two probabilities mirror each other, so one stands for both.
        is_binary = fields["is_classifier"] and self._engine.n_outputs == 2
        outputs = slice(1 if is_binary else 0, None)
        for _, [values] in call.solve():
            totals += abs(values[:, :, outputs]).sum(axis=(0, 2))
        strongest = np.argsort(-totals, kind="stable")[:top]
        shared = ("feature_names", "index", "scale", "inexact_reason", "is_classifier")
        return SubsetStrengths(
            subsets=[tuple(subset) for subset in subsets[strongest].tolist()],
            strengths=totals[strongest] / max(1, call.n_rows),
            order=order,
            n_rows=call.n_rows,
            output_names=fields["output_names"] and fields["output_names"][outputs],
            **{name: fields[name] for name in shared},
        )

    def predict(
        self, X: Any, *, y: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Floats:
        """The output that is explained, `(n,)` or `(n, k)`, from our reading of the model."""
        return self._call(X, _SHAPLEY, offset, y).predict()

    def gradient(self, X: Any, probabilities: ArrayLike = 0.5) -> Gradient:
        """The expected output F and its gradient, if features take part with `probabilities`.

        Those are one number, one for each feature, or one for each row and feature.
        """
        return gradients.gradient(self._call(X, _SHAPLEY), probabilities)

    def credit_curve(self, X: Any, index: Index = _SHAPLEY, *, points: int = 41) -> CreditCurve:
        """Each feature's marginal credit as everyone's probability runs from 0 to 1."""
        require_count("points", points)
        return gradients.credit_curve(self._call(X, index), points)

    def rank(self, X: Any, *, steps: int = 100, rate: float = 5.0) -> Ranking:
        """TreeGrad-Ranker's scores: the mean gradient along `steps` steps of gradient ascent.

        `rate` multiplies the gradient, so it suits outputs of about the size of a probability.
        """
        require_count("steps", steps)
        if not (isinstance(rate, Real) and 0 < rate < math.inf):
            raise ValueError(f"rate must be a positive number, not {rate!r}.")
        return gradients.rank(self._call(X, _SHAPLEY), steps, float(rate))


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
    has_groups = options.get("groups") is not None
    if has_groups and options.get("columns", "input") == "input" and not is_on_device(X):
        model = read_model(model)
        table = read_rows(X, model)[0]
        if model.input_names is None and table.n_columns == model.n_inputs:
            options.setdefault("feature_names", table.names)  # which the groups may refer to
    return Explainer(model, background, **options)(X, index, y=y, offset=offset, sparse=sparse)


def _no_rows(n_columns: int) -> Table:
    return ArrayTable(np.empty((0, n_columns)))


def _require_own_names(reading: Reading, names: tuple[Hashable, ...]) -> None:
    if tuple(map(reading.spell_name, names)) != reading.input_names:
        raise ValueError(
            "feature_names is for a model without column names, but this one was fitted with "
            "other names. Leave it out."
        )


def _require_order(order: int, n_features: int) -> None:
    require_count("order", order)
    if order > n_features:
        raise ValueError(f"order must be from 1 to the {n_features} features, not {order}.")
