"""Reads InterpretML's explainable boosting machines, as sums of tables of binned inputs."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.models.heads import Chain
from shapquad.models.reading import Reading
from shapquad.models.schemas import CLASS_SCORES, LOG_ODDS, InputSchema, OutputSchema
from shapquad.models.tables import TableSum, TableTerm
from shapquad.readers.ancestry import classes_from
from shapquad.readers.common.boosters import spelled_number
from shapquad.readers.common.containers import as_input
from shapquad.readers.common.examples import current_examples
from shapquad.readers.common.refusals import no_reader, not_fitted, unsupported

_LINKS = {
    "identity": OutputSchema(),
    "logit": LOG_ODDS,
    "vlogit": LOG_ODDS,
    "mlogit": CLASS_SCORES,
}
_VARIANCE_POWERS = {"poisson_deviance": 1.0, "gamma_deviance": 2.0, "tweedie_deviance": 1.5}
_FOR_PREDICTING = ("bins_", "intercept_", "term_features_", "term_scores_")
_MISSING_BIN = 0  # and the last bin is that of unseen labels


def read(model: Any) -> Reading:
    if "EBMModel" not in classes_from(model, "interpret"):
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
    # A private model's counts are noisy. A merged one, which has no settings, has estimates.
    is_estimate = hasattr(model, "noise_scale_binning_") or not hasattr(model, "objective")
    has_counts = not is_estimate and all(term.counts.sum() > 0 for term in terms)
    return Reading(
        form=TableSum(terms, intercept, len(columns)),
        inputs=InputSchema(
            count=len(model.bins_),
            encode=_Binning(binnings),
            sources=np.array([source for source, _ in binnings]),
            names=_names(model),
            labels={source: bins for source, bins in binnings if _holds_text(bins)},
        ),
        outputs=outputs,
        own_output=Chain(partial(as_input, names=None), model._predict_score),
        needs_background=None if has_counts else "it has no true counts of its training rows",
    )


def _names(model: Any) -> tuple[str, ...] | None:
    """None if the columns go by position, as they do if `feature_names` only relabelled them."""
    names, given = tuple(model.feature_names_in_), current_examples().columns()
    if getattr(model, "feature_names", None) is not None and given and not set(names) & set(given):
        return None
    return None if names == tuple(f"feature_{at:04}" for at in range(len(names))) else names


def _snapshot(model: Any) -> Any:
    """A copy that later edits of the terms do not reach, without the large tables of the bags."""
    twin = copy.copy(model)
    vars(twin).update({name: copy.deepcopy(getattr(model, name)) for name in _FOR_PREDICTING})
    vars(twin).update(bagged_scores_=None, standard_deviations_=None, callback=None)
    return twin


def _outputs(model: Any) -> OutputSchema:
    if model.link_ == "log":
        name, _, power = getattr(model, "objective", "").partition(":variance_power=")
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
        try:
            numbers = table.numbers(np.array(numeric, np.intp), np.float64)
            by_source = dict(zip(numeric, numbers.T, strict=True))
        except ValueError:  # the model also takes text that spells numbers
            by_source = {}
        for column, (source, bins) in zip(columns.T, self.binnings, strict=True):
            if source in by_source:
                column[:] = _bins_of_numbers(bins, by_source[source])
            else:
                positions, labels = table.labels(source)
                column[:] = np.append(_bins_of_labels(bins, labels), _MISSING_BIN)[positions]
        return columns


def _bins_of_numbers(cuts: Any, numbers: Floats) -> Any:
    return np.where(np.isnan(numbers), _MISSING_BIN, 1 + np.searchsorted(cuts, numbers, "right"))


def _bins_of_labels(bins: Floats | dict[str, int], labels: list[Any]) -> Any:
    if isinstance(bins, dict):
        unseen = max(bins.values(), default=0) + 1
        return [bins.get(_spelled(label), unseen) for label in labels]
    numbers = [spelled_number(_spelled(label)) for label in labels]
    is_text = [number is None for number in numbers]
    return np.where(is_text, len(bins) + 2, _bins_of_numbers(bins, np.array(numbers, np.float64)))
