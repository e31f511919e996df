"""shap.TreeExplainer's interface, as a thin layer over `Explainer`."""

from __future__ import annotations

import copy
import time
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats
from shapquad.compat.rescaling import RescaledScale
from shapquad.core.features import Features
from shapquad.core.scales import Scale
from shapquad.data import ArrayTable, Table, as_table, is_sparse
from shapquad.errors import AdditivityError, UnsupportedModelError, respelled
from shapquad.explainer import Explainer
from shapquad.lazy import RecentlyUsed
from shapquad.models.links import Identity
from shapquad.models.reading import Reading
from shapquad.models.trees import TreeEnsemble
from shapquad.readers import advice_for, read_model
from shapquad.readers.containers import library_of, read_rows
from shapquad.readers.examples import example_rows
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions
from shapquad.trees import paths

_PATH_DEPENDENT = "tree_path_dependent"
_ROWS_TO_CHECK = 32  # as many as the guard takes from a chunk
_EXPLAINERS_TO_KEEP = 4  # a loop over tree limits must not keep a model for each
_IN_SHAPS_WORDS = respelled(
    {
        ' output="': ' model_output="',
        'columns="transformed"': 'columns="transformed" (an option of sq.explain)',
        "groups=": "groups= (an option of sq.explain)",
        "pass sparse=True": "use sq.explain(model, X, data, sparse=True)",
    }
)


class TreeExplainer:
    """Takes the place of `shap.TreeExplainer`, with the same arguments, shapes and numbers.

    Args:
        model: Any tree model or pipeline that `Explainer` takes.
        data: The background: a table, all of which is used, or a `shap.maskers.Independent`.
        model_output: "raw", "probability", "log_loss", "predict_proba", "predict" or
            "decision_function".
        feature_perturbation: "interventional", "tree_path_dependent", or "auto", which is the first
            if there is `data`. With `data`, "tree_path_dependent" counts its rows as the covers.
        feature_names: Labels for the results of rows that have no column names.
        approximate, link, linearize_link: Ignored, as they are in shap.
        n_jobs: The number of threads; by default, one for each core that the process may use.

    Attributes:
        expected_value: The base value, which no call changes. For a loss, a function of the label.
        model: Its `predict` gives the explained output, and `original_model` is what was passed.
    """

    @_IN_SHAPS_WORDS
    def __init__(
        self,
        model: Any,
        data: Any = None,
        model_output: str = "raw",
        feature_perturbation: str = "auto",
        feature_names: Sequence[Hashable] | None = None,
        approximate: Any = None,
        link: Any = None,
        linearize_link: Any = None,
        *,
        n_jobs: int | None = None,
    ) -> None:
        self._original_model, self.model_output = model, model_output
        self.feature_names = copy.copy(feature_names)
        self.feature_perturbation = _perturbation(feature_perturbation, data is not None)
        self._library, self._n_jobs = library_of(model), n_jobs
        rows = _read_shaps_rows(data)[0] if library_of(data) == "shap" else data
        names = tuple(feature_names) if data is None and feature_names is not None else None
        with advice_for(model), example_rows(rows, names, may_call=False):
            trimmed = _at_best_round(model) if self._library == "xgboost" else model
            self._reading = read_model(trimmed)
        if not isinstance(self._reading.form, TreeEnsemble):
            raise UnsupportedModelError(
                f"This {type(model).__name__} is no sum of trees. Use sq.Explainer, which takes it."
            )
        if feature_names is not None and len(feature_names) != self._reading.inputs.count:
            raise ValueError(f"feature_names must be {self._reading.inputs.count} names.")
        self._output = _output(model, self._reading, model_output)
        response = self._reading.exact_response
        if self._output != "raw" and response is not None and response.form.head:
            raise UnsupportedModelError(
                f"The predictions of this {type(model).__name__} are not a link of one sum of "
                f"trees, so they cannot be rescaled. Use sq.Explainer, which takes it."
            )
        if self._output != "raw" and self.feature_perturbation == _PATH_DEPENDENT:
            raise ValueError(
                f"model_output={model_output!r} needs data and the interventional game. Only "
                f'model_output="raw" goes with feature_perturbation="{_PATH_DEPENDENT}".'
            )
        self._has_both_classes = (
            model_output == "predict_proba" and not self._reading.form.has_output_axis
        )
        # Other explainers are built on demand, so all that they need is read or copied now.
        self._background, self._weights = copy.deepcopy(_read_background(data, self._reading))
        self._all_rounds, self._n_rounds = self._reading, 1
        if self._library == "xgboost":
            self._n_rounds = _booster(model).num_boosted_rounds()
            if _booster(model).attr("best_iteration") is not None:  # a limit may reach past it
                self._all_rounds = read_model(_at_best_round(model, keep_all=True))
        self.data = None if self._background is None else self._background.native
        self._explainers = RecentlyUsed[tuple[Any, ...], Explainer](_EXPLAINERS_TO_KEEP)
        self.expected_value: Any = self.expected_value_at(None)

    @property
    def model(self) -> _Model:
        return _Model(self._original_model, self)

    def expected_value_at(self, tree_limit: int | None) -> Any:
        """The `expected_value` that goes with values computed under `tree_limit`."""
        try:
            explainer = self._explainer(tree_limit, True)
        except AdditivityError:  # calls raise it, unless they say check_additivity=False
            explainer = self._explainer(tree_limit, False)
        if self._output == "log_loss":
            assert self._background is not None
            return _ExpectedLoss(explainer, self._background)
        value = np.asarray(explainer.base_value)
        if self._has_both_classes:
            return np.array([1 - value, value])
        # Programs write expected_value[0] for these, as shap keeps their one output's axis.
        return (
            np.atleast_1d(value) if self._library == "sklearn" and self.data is None else value[()]
        )

    def shap_values(
        self,
        X: Any,
        y: ArrayLike | None = None,
        tree_limit: int | None = None,
        approximate: bool = False,
        check_additivity: bool = True,
    ) -> Any:
        """`(n, d)` or `(n, d, k)` values, without the first axis for a one-dimensional row.

        They are exact whatever `approximate` says.
        """
        # shap returns LightGBM's own contributions, which are sparse for sparse rows.
        sparse = is_sparse(X) and self._library == "lightgbm" and self.data is None
        sparse = sparse and not self._reading.form.has_output_axis
        values = self._explain(X, y, tree_limit, check_additivity, sparse, borrows=True).values
        if sparse:
            from scipy.sparse import csr_matrix

            return csr_matrix(values)
        return values[0] if _is_one_row(X) else values

    def shap_interaction_values(
        self, X: Any, y: ArrayLike | None = None, tree_limit: int | None = None
    ) -> Floats:
        """`(n, d, d)` or `(n, d, d, k)`: each pair halved, and each row summing to a value."""
        matrix = self._interactions(X, tree_limit, True, borrows=True).to_matrix()
        return matrix[0] if _is_one_row(X) else matrix

    def __call__(
        self,
        X: Any,
        y: ArrayLike | None = None,
        interactions: bool = False,
        check_additivity: bool = True,
        approximate: bool = False,
    ) -> Any:
        """A `shap.Explanation` or, if shap is not installed, shapquad's own `Explanation`."""
        started, has_shap = time.perf_counter(), find_spec("shap") is not None
        if interactions and not has_shap:
            raise ImportError(
                "interactions=True returns a shap.Explanation, but shap is not installed. Install "
                "it, or call shap_interaction_values."
            )
        result: Explanation | Interactions = (
            self._interactions(X, None, check_additivity)
            if interactions
            else self._explain(X, y, None, check_additivity)
        )
        # Rows with names of their own keep their own order, which need not be that of the labels.
        if self.feature_names is not None and read_rows(X, self._reading)[0].names is None:
            result = replace(result, feature_names=list(self.feature_names))
        if not has_shap:
            return result
        explanation = result.to_shap()
        explanation.compute_time = time.perf_counter() - started
        if not _is_one_row(X):
            return explanation
        row = explanation[0]
        if np.ndim(row.base_values):  # shap repeats them for each feature, and programs take [0]
            row.base_values = np.tile(row.base_values, (len(row.values), 1))
        return row

    @_IN_SHAPS_WORDS
    def _explain(
        self,
        X: Any,
        y: Any,
        tree_limit: int | None,
        is_checked: bool,
        sparse: bool = False,
        borrows: bool = False,
    ) -> Explanation:
        rows, offset = read_rows(X, self._reading)
        rows = rows.borrowed() if borrows else rows
        y = y if self._output == "log_loss" else None
        if is_checked and tree_limit is not None:  # only the whole model has an output to compare
            first = None if y is None else np.atleast_1d(y)[:_ROWS_TO_CHECK]
            self._explainer(None, True).predict(rows.rows(slice(_ROWS_TO_CHECK)), y=first)
        result = self._explainer(tree_limit, is_checked)(rows, y=y, offset=offset, sparse=sparse)
        if not self._has_both_classes:
            return result
        return replace(
            result,
            values=np.stack([-result.values, result.values], axis=-1),
            base_values=np.stack([1 - result.base_values, result.base_values], axis=-1),
            output_names=list(self._reading.outputs.classes or (0, 1)),
        )

    @_IN_SHAPS_WORDS
    def _interactions(
        self, X: Any, tree_limit: int | None, is_checked: bool, borrows: bool = False
    ) -> Interactions:
        if self._output != "raw":
            raise ValueError('Interaction values need model_output="raw".')
        rows, offset = read_rows(X, self._reading)
        rows = rows.borrowed() if borrows else rows
        explainer = self._explainer(tree_limit, is_checked)
        if self._reading.inputs.count > 1:
            return explainer.interactions(rows, offset=offset)
        # A single feature has no pairs, and its value is the whole matrix.
        fields = vars(explainer(rows, offset=offset))
        shared = {name: fields[name] for name in fields.keys() & Interactions.__dataclass_fields__}
        return Interactions(**shared, order=2, subsets=[(0,)], aggregated=True)

    @_IN_SHAPS_WORDS
    def _predict(self, X: Any, y: Any, model_output: str, tree_limit: int | None) -> Any:
        rows, offset = read_rows(X, self._reading)
        output = _output(self._original_model, self._reading, model_output)
        explainer = self._explainer(tree_limit, False, output)
        outputs = explainer.predict(rows, y=y if output == "log_loss" else None, offset=offset)
        if model_output == "predict_proba" and outputs.ndim == 1:
            outputs = np.column_stack([1 - outputs, outputs])
        return outputs[0] if _is_one_row(X) and outputs.ndim == 1 else outputs

    def _explainer(self, tree_limit: int | None, is_checked: bool, output: str = "") -> Explainer:
        if tree_limit is not None and not isinstance(tree_limit, Integral):
            raise TypeError(f"tree_limit must be a whole number or None, not {tree_limit!r}.")
        key = tree_limit, bool(is_checked), output or self._output
        return self._explainers.get(key, lambda: self._build(*key))

    def _build(self, tree_limit: int | None, is_checked: bool, output: str) -> Explainer:
        reading = self._reading if tree_limit is None else self._limited(tree_limit)
        background, weights, names = self._background, self._weights, None
        if background is not None and self.feature_perturbation == _PATH_DEPENDENT:
            if reading.inputs.names is None and background.n_columns == reading.inputs.count:
                names = background.names
            reading, background, weights = self._recounted(reading), None, None
        return _RescalingExplainer(
            reading,
            background,
            output=output,
            background_weights=weights,
            feature_names=names,
            check_additivity=is_checked,
            n_jobs=self._n_jobs,
        )

    def _limited(self, tree_limit: int) -> Reading:
        """The model's first trees, counted as shap counts them. Below 1, all of them."""
        reading, count = self._all_rounds, tree_limit
        form = reading.form
        assert isinstance(form, TreeEnsemble)
        if self.data is None and self._library == "lightgbm":
            count *= form.n_outputs
        elif self.data is None and self._library == "xgboost" and count > 0:
            count -= count % max(1, form.n_trees // self._n_rounds)
            if not count:
                raise ValueError(f"tree_limit={tree_limit} is less than one round of boosting.")
        if not 0 < count < form.n_trees:
            return reading
        return replace(reading, form=form.first_trees(count), own_output=None)

    def _recounted(self, reading: Reading) -> Reading:
        """The model with the background's rows as its covers."""
        form, table = copy.copy(reading.form), self._background
        assert isinstance(form, TreeEnsemble)
        assert table is not None
        if not table.n_rows:
            raise ValueError("The background has no rows. Give it some, or leave it out.")
        inputs = Features(reading.inputs, None, None).layout(table, "background").inputs(table)
        form.cover = paths.count_rows(form, reading.inputs.encode(inputs), self._weights)
        return replace(reading, form=form)


class _RescalingExplainer(Explainer):
    @staticmethod
    def _bent_scale(*given: Any, relative_error: float) -> Scale:
        return RescaledScale(*given)


class _Model:
    """What programs use of shap's parsed trees."""

    def __init__(self, original_model: Any, explainer: TreeExplainer) -> None:
        self.original_model, self._explainer = original_model, explainer

    @property
    def model_output(self) -> str:
        return self._explainer.model_output

    def predict(
        self, X: Any, y: Any = None, output: str | None = None, tree_limit: int | None = None
    ) -> Any:
        """The output that is explained, or else `output`, which is any `model_output`."""
        return self._explainer._predict(X, y, output or self.model_output, tree_limit)


class _ExpectedLoss:
    """The background's mean loss if its label were `y`; for several labels, one for each."""

    def __init__(self, explainer: Explainer, background: Any) -> None:
        self._explainer, self._background = explainer, background

    def __call__(self, y: ArrayLike) -> Any:
        labels, positions = np.unique(y, return_inverse=True)
        rows = self._background.rows(np.zeros(len(labels), np.intp))
        return self._explainer(rows, y=labels).base_values[positions.reshape(np.shape(y))]


def _perturbation(given: str, has_data: bool) -> str:
    if given not in ("auto", "interventional", _PATH_DEPENDENT):
        raise ValueError(
            f'feature_perturbation must be "auto", "interventional" or "{_PATH_DEPENDENT}", not '
            f"{given!r}."
        )
    if given == "interventional" and not has_data:
        message = f'"interventional" needs data. Without any, "{_PATH_DEPENDENT}" is used.'
        warnings.warn(message, FutureWarning, stacklevel=4)
    return "interventional" if has_data and given != _PATH_DEPENDENT else _PATH_DEPENDENT


def _output(model: Any, reading: Reading, model_output: str) -> str:
    """`Explainer`'s name for what shap calls `model_output`."""
    outputs = {"raw": "raw", "log_loss": "log_loss"}
    if reading.outputs.gives_probabilities:
        outputs |= {"probability": "response", "predict_proba": "response"}
    if reading.outputs.is_outlier_score:  # an isolation forest's predict gives labels
        outputs["decision_function"] = "response"
    elif hasattr(model, "decision_function"):
        outputs["decision_function"] = "raw"
    elif not hasattr(model, "predict_proba"):
        outputs["predict"] = "raw" if isinstance(reading.outputs.link, Identity) else "response"
    if model_output not in list(outputs):
        raise ValueError(
            f"For this {type(model).__name__}, model_output must be one of "
            f"{', '.join(map(repr, outputs))}, not {model_output!r}."
        )
    return outputs[model_output]


def _booster(model: Any) -> Any:
    return model.get_booster() if hasattr(model, "get_booster") else model


def _at_best_round(model: Any, keep_all: bool = False) -> Any:
    """An XGBoost model that is read up to its best round, as shap reads even a plain Booster."""
    import xgboost

    is_booster = isinstance(model, xgboost.Booster)
    if is_booster == keep_all or _booster(model).attr("best_iteration") is None:
        return model
    wrapper = xgboost.XGBModel() if is_booster else copy.copy(model)
    wrapper._Booster = model if is_booster else model.get_booster().copy()
    if keep_all:
        wrapper._Booster.set_attr(best_iteration=None)
    return wrapper


def _is_one_row(X: Any) -> bool:
    if isinstance(X, list | tuple):
        return bool(X) and np.ndim(X[0]) == 0 and not hasattr(X[0], "keys")
    return getattr(X, "ndim", 2) == 1


def _read_background(data: Any, reading: Reading) -> tuple[Table | None, Floats | None]:
    """The rows of a table, masker or `shap.kmeans` summary, and their weights."""
    if data is None:
        return None, None
    if library_of(data) != "shap":
        return read_rows(data, reading)[0], None
    return _read_shaps_rows(data)


def _read_shaps_rows(data: Any) -> tuple[Table, Floats | None]:
    kind = type(data).__name__
    if kind == "DenseData":
        return as_table(data.data), np.asarray(data.weights, np.float64)
    if kind != "Independent":
        raise TypeError(f"data must be a table or a shap.maskers.Independent, not a {kind}.")
    if data.output_dataframe:
        return ArrayTable(data.data, tuple(data.feature_names)), None
    return as_table(data.data), None
