"""shap.TreeExplainer's interface, as a thin layer over `Explainer`."""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from numbers import Integral
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shapquad.arrays import Floats
from shapquad.compat.arguments import (
    PATH_DEPENDENT,
    ModelOutputs,
    is_background,
    is_one_row,
    perturbation,
    read_background,
    unmasked,
)
from shapquad.compat.rescaling import RescaledScale
from shapquad.compat.trees import TreeLimits, read_trees, recounted, with_parameter
from shapquad.core.guard import ROWS_PER_CHECK
from shapquad.core.scales import Scale
from shapquad.data import is_sparse
from shapquad.errors import AdditivityError, respelled
from shapquad.explainer import Explainer
from shapquad.lazy import RecentlyUsed, load
from shapquad.readers import read_rows
from shapquad.readers.ancestry import BOOSTERS, classes_from, library_of
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions

# For these, shap keeps the axis of a single output, so programs write expected_value[0].
_WITH_AN_AXIS = ("sklearn", "pyspark", "ngboost", "gpboost", "pyod", "causalml", "econml")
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
            "decision_function". For NGBoost, also the number of a parameter.
        feature_perturbation: "interventional", "tree_path_dependent", or "auto", which is the first
            if there is `data`. With `data`, "tree_path_dependent" counts its rows as the covers.
        feature_names: Labels for the results of rows that have no column names.
        approximate, link, linearize_link: Ignored, as they are in shap.
        n_jobs: The number of threads; by default, one for each core that the process may use.
        device: "cpu" or "cuda".
        dtype: The float type of the values, as for `Explainer`.

    Attributes:
        expected_value: The base value, which no call changes. For a loss, a function of the label.
        model: Its `predict` gives the explained output, and `original_model` is what was passed.
    """

    @_IN_SHAPS_WORDS
    def __init__(
        self,
        model: Any,
        data: Any = None,
        model_output: str | int = "raw",
        feature_perturbation: str = "auto",
        feature_names: Sequence[Hashable] | None = None,
        approximate: Any = None,
        link: Any = None,
        linearize_link: Any = None,
        *,
        n_jobs: int | None = None,
        device: str = "cpu",
        dtype: DTypeLike = np.float64,
    ) -> None:
        self._original_model, self.model_output = model, model_output
        self.feature_names = copy.copy(feature_names)
        self.feature_perturbation = perturbation(feature_perturbation, data is not None)
        self._library = library_of(model)
        self._options: dict[str, Any] = {"n_jobs": n_jobs, "device": device, "dtype": dtype}
        names = tuple(feature_names) if data is None and feature_names is not None else None
        reading = read_trees(model, unmasked(data)[0], names)
        if feature_names is not None and len(feature_names) != reading.inputs.count:
            raise ValueError(f"feature_names must be {reading.inputs.count} names.")
        self._reading, self._model_output = with_parameter(model, reading, model_output)
        self._outputs = ModelOutputs(model, self._reading)
        self._output = self._outputs.explained(self._model_output, self.feature_perturbation)
        self._has_both_classes = (
            model_output == "predict_proba" and not self._reading.form.has_output_axis
        )
        is_booster = bool(classes_from(model, *BOOSTERS))
        self._keeps_axis = data is None and not is_booster and classes_from(model, *_WITH_AN_AXIS)
        # Other explainers are built on demand, so all that they need is read or copied now.
        background = read_background(data, self._reading, is_booster)
        self._background, self._weights = copy.deepcopy(background)
        self._limits = TreeLimits(model, self._reading, data is not None)
        self.data = None if self._background is None else self._background.native
        self._explainers = RecentlyUsed[tuple[Any, ...], Explainer](_EXPLAINERS_TO_KEEP)
        self.expected_value: Any = self.expected_value_at(None)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance(explainer, shap.TreeExplainer)` hold without our importing shap."""
        shaps = getattr(sys.modules.get("shap.explainers._tree"), "TreeExplainer", None)
        return shaps if type(self) is TreeExplainer and isinstance(shaps, type) else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """The default would be misled by `__class__`. A Spark model cannot leave its session."""
        stays = {"_original_model": None} if classes_from(self._original_model, "pyspark") else {}
        return _blank, (type(self),), vars(self) | stays

    def save(
        self, out_file: IO[bytes], model_saver: Any = ".save", masker_saver: Any = ".save"
    ) -> None:
        """Write the explainer, background included, for `load` or `shap.Explainer.load`.

        `model_saver` is a function of the model and the file, or False to leave the model out.
        """
        load("shapquad.compat.saving").save(self, out_file, model_saver)

    @staticmethod
    def load(in_file: IO[bytes], model_loader: Any = None, masker_loader: Any = None) -> Any:
        """Read what `save` wrote. It is a pickle, which can run any code, so it must be trusted."""
        return load("shap").Explainer.load(in_file, model_loader, masker_loader)

    @staticmethod
    def supports_model_with_masker(model: Any, masker: Any) -> bool:
        """Whether the model is read as a sum of trees, and `masker` can be its `data`."""
        if not is_background(masker):
            return False
        try:
            read_trees(model, unmasked(masker)[0])
        except (TypeError, ValueError, OSError):
            return False
        return True

    @property
    def model(self) -> ModelView:
        return ModelView(self)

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
        return np.atleast_1d(value) if self._keeps_axis else value[()]

    def shap_values(
        self,
        X: Any,
        y: ArrayLike | None = None,
        tree_limit: int | None = None,
        approximate: bool = False,
        check_additivity: bool = True,
        from_call: bool = False,
    ) -> Any:
        """`(n, d)` or `(n, d, k)` values, without the first axis for a one-dimensional row.

        They are exact whatever `approximate` says. In shap, `from_call` only silences a warning.
        """
        # shap returns LightGBM's own contributions, which are sparse for sparse rows.
        sparse = is_sparse(X) and self._library == "lightgbm" and self.data is None
        sparse = sparse and not self._reading.form.has_output_axis
        values = self._explain(X, y, tree_limit, check_additivity, sparse, borrows=True).values
        if sparse:
            from scipy.sparse import csr_matrix

            return csr_matrix(values)
        return values[0] if is_one_row(X) else values

    def shap_interaction_values(
        self, X: Any, y: ArrayLike | None = None, tree_limit: int | None = None
    ) -> Floats:
        """`(n, d, d)` or `(n, d, d, k)`: each pair halved, and each row summing to a value."""
        matrix = self._interactions(X, tree_limit, True, borrows=True).to_matrix()
        return matrix[0] if is_one_row(X) else matrix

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
        if not is_one_row(X):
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
            first = None if y is None else np.atleast_1d(y)[:ROWS_PER_CHECK]
            self._explainer(None, True).predict(rows.rows(slice(ROWS_PER_CHECK)), y=first)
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
        output = self._outputs[model_output]
        explainer = self._explainer(tree_limit, False, output)
        outputs = explainer.predict(rows, y=y if output == "log_loss" else None, offset=offset)
        if model_output == "predict_proba" and outputs.ndim == 1:
            outputs = np.column_stack([1 - outputs, outputs])
        return outputs[0] if is_one_row(X) and outputs.ndim == 1 else outputs

    def _explainer(self, tree_limit: int | None, is_checked: bool, output: str = "") -> Explainer:
        if tree_limit is not None and not isinstance(tree_limit, Integral):
            raise TypeError(f"tree_limit must be a whole number or None, not {tree_limit!r}.")
        key = tree_limit, bool(is_checked), output or self._output
        return self._explainers.get(key, lambda: self._build(*key))

    def _build(self, tree_limit: int | None, is_checked: bool, output: str) -> Explainer:
        reading = self._reading if tree_limit is None else self._limits.first(tree_limit)
        background, weights, names = self._background, self._weights, None
        if background is not None and self.feature_perturbation == PATH_DEPENDENT:
            if reading.inputs.names is None and background.n_columns == reading.inputs.count:
                names = background.names
            reading, background, weights = recounted(reading, background, weights), None, None
        return _RescalingExplainer(
            reading,
            background,
            output=output,
            background_weights=weights,
            feature_names=names,
            check_additivity=is_checked,
            **self._options,
        )


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class _RescalingExplainer(Explainer):
    @staticmethod
    def _bent_scale(*given: Any, relative_error: float) -> Scale:
        return RescaledScale(*given)


class ModelView:
    """What programs use of shap's parsed trees."""

    def __init__(self, explainer: TreeExplainer) -> None:
        self._explainer = explainer

    @property
    def original_model(self) -> Any:
        return self._explainer._original_model

    @property
    def model_output(self) -> str:
        return self._explainer._model_output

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
