"""Reads InterpretML's explainable boosting machines, as sums of tables of binned inputs."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.models.links import Sigmoid, Softmax
from shapquad.models.reading import Reading
from shapquad.models.schemas import InputSchema, OutputSchema
from shapquad.models.tables import TableSum, TableTerm
from shapquad.readers.boosters import spelled_number
from shapquad.readers.combining import Chained
from shapquad.readers.containers import as_input
from shapquad.readers.refusals import no_reader, not_fitted, unsupported

_LINKS = {
    "identity": OutputSchema(),
    "logit": OutputSchema.of_classifier("log-odds", Sigmoid()),
    "vlogit": OutputSchema.of_classifier("log-odds", Sigmoid()),
    "mlogit": OutputSchema.of_classifier("class score", Softmax()),
}
_VARIANCE_POWERS = {"poisson_deviance": 1.0, "gamma_deviance": 2.0, "tweedie_deviance": 1.5}
_FOR_PREDICTING = ("bins_", "intercept_", "term_features_", "term_scores_")
_MISSING_BIN = 0  # and the last bin is that of unseen labels


def read(model: Any) -> Reading:
    if not any(ancestor.__name__ == "EBMModel" for ancestor in type(model).__mro__):
        raise no_reader(model)
    if not hasattr(model, "term_scores_"):
        raise not_fitted(model)
    if not model.term_features_:
        raise unsupported(model, "it has no terms")
    outputs, model = _outputs(model), _snapshot(model)
    intercept = np.array(model.intercept_, np.float64, ndmin=1)
    # An input may have coarser bins in terms of more inputs. Each such binning is a column.
    columns: dict[tuple[int, int], int] = {}
    terms = []
    stored = zip(model.term_features_, model.term_scores_, model.bin_weights_, strict=True)
    for inputs, scores, counts in stored:
        levels = [(source, min(len(model.bins_[source]), len(inputs)) - 1) for source in inputs]
        own = tuple(columns.setdefault(level, len(columns)) for level in levels)
        table = scores.reshape(*counts.shape, len(intercept))
        terms.append(TableTerm(own, table, np.array(counts, np.float64)))
    binnings = tuple((source, model.bins_[source][level]) for source, level in columns)
    names = tuple(model.feature_names_in_)
    has_names = names != tuple(f"feature_{position:04}" for position in range(len(names)))
    return Reading(
        form=TableSum(terms, intercept, len(columns)),
        inputs=InputSchema(
            count=len(names),
            encode=_Binning(binnings),
            sources=np.array([source for source, _ in binnings]),
            names=names if has_names else None,
            labels={source: bins for source, bins in binnings if _holds_text(bins)},
        ),
        outputs=outputs,
        own_output=Chained(partial(as_input, names=None), model._predict_score),
    )


def _snapshot(model: Any) -> Any:
    """A copy that later edits of the terms do not reach, without the large tables of the bags."""
    twin = copy.copy(model)
    vars(twin).update({name: copy.deepcopy(getattr(model, name)) for name in _FOR_PREDICTING})
    vars(twin).update(bagged_scores_=None, standard_deviations_=None, callback=None)
    return twin


def _outputs(model: Any) -> OutputSchema:
    if model.link_ == "log":
        name, _, power = model.objective.partition(":variance_power=")
        return OutputSchema.of_log_mean(spelled_number(power) or _VARIANCE_POWERS.get(name))
    if model.link_ not in _LINKS:
        raise unsupported(model, f"shapquad does not know its link {model.link_!r}")
    classes = model.classes_.tolist() if hasattr(model, "classes_") else None
    return _LINKS[model.link_].with_classes(classes, np.size(model.intercept_))


def _spelled(label: Any) -> str:
    """The text under which the model keeps a label. True, 1, 1.0 and "1" are the same one."""
    if isinstance(label, float | np.floating | bool | np.bool_):
        return str(float(label) + 0.0).removesuffix(".0")
    return str(label)


def _holds_text(bins: Any) -> bool:
    """Whether these are labels, and some would be lost if a file's cells were read as numbers."""
    return isinstance(bins, dict) and any(_spelled(spelled_number(k)) != k for k in bins)


@dataclass(frozen=True, eq=False)
class _Binning:
    """For each column, its input, and either its cuts or the bin of each label."""

    binnings: tuple[tuple[int, Floats | dict[str, int]], ...]

    def __call__(self, table: Table) -> Floats:
        columns = np.empty((table.n_rows, len(self.binnings)), order="F")
        numeric = sorted({source for source, bins in self.binnings if not isinstance(bins, dict)})
        numbers = table.numbers(np.array(numeric, np.intp), np.float64)
        by_source = dict(zip(numeric, numbers.T, strict=True))
        for column, (source, bins) in zip(columns.T, self.binnings, strict=True):
            if isinstance(bins, dict):
                positions, labels = table.labels(source)
                unseen = max(bins.values(), default=0) + 1
                codes = [bins.get(_spelled(label), unseen) for label in labels]
                column[:] = np.array([*codes, _MISSING_BIN])[positions]
            else:
                column[:] = 1 + np.searchsorted(bins, by_source[source], side="right")
                column[np.isnan(by_source[source])] = _MISSING_BIN
        return columns
