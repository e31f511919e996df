"""Reads LightGBM's boosters, their scikit-learn wrappers and their saved models."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapquad.data import Table
from shapquad.models.form import Form
from shapquad.models.links import Sigmoid, SignedSquare, Softplus
from shapquad.models.reading import Reading
from shapquad.models.schemas import (
    CLASS_SCORES,
    LOG_ODDS,
    RANKING_SCORES,
    InputSchema,
    OutputSchema,
)
from shapquad.readers.common import boosters
from shapquad.readers.common.borrowing import BorrowedBooster
from shapquad.readers.common.refusals import check, faults_reported, not_fitted, unsupported
from shapquad.readers.lightgbm.encoder import LightGBMEncoder
from shapquad.readers.lightgbm.linear_leaves import with_linear_leaves
from shapquad.readers.lightgbm.nodes import ZERO_BAND, ModelText, Treatment, read_trees
from shapquad.releases import installed, is_before, refuse_if_newer

# `model_to_string` does all its work twice if the text exceeds 1 MiB, so we ask for less at a time.
_EXPORT_BYTES = 750_000
# One thread, because a thread pool would hang after a fork.
_ONE_THREAD: dict[str, Any] = {"num_threads": 1}

_NO_MEANS = "linear leaves record no means of their features"

_PLAIN = OutputSchema()
_ROOT = OutputSchema("square root of the prediction", SignedSquare())
_OBJECTIVES = {
    **dict.fromkeys(("regression", "regression_l1", "huber", "fair", "quantile", "mape"), _PLAIN),
    "poisson": OutputSchema.of_log_mean(1),
    "gamma": OutputSchema.of_log_mean(2),
    "tweedie": OutputSchema.of_log_mean(None),
    **dict.fromkeys(("lambdarank", "rank_xendcg"), RANKING_SCORES),
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), LOG_ODDS),
    "multiclass": CLASS_SCORES,
    "cross_entropy_lambda": OutputSchema("raw score", Softplus(), "intensity"),
    "custom": OutputSchema("raw score", response_scale="raw score"),
}


def read(model: Any) -> Reading:
    """Read a `Booster` or a wrapper, with the trees that its `predict` uses."""
    import lightgbm

    booster, classes = model, None
    if isinstance(model, lightgbm.LGBMModel):
        if not model.__sklearn_is_fitted__():
            raise not_fitted(model)
        if getattr(model, "pred_early_stop", False):
            reason = "pred_early_stop makes it use other trees for each row"
            raise unsupported(model, reason, "Explain model.booster_, which uses them all")
        booster = model.booster_
        if isinstance(model, lightgbm.LGBMClassifier):
            classes = np.asarray(model.classes_).tolist()
    elif isinstance(model, lightgbm.CVBooster):
        raise unsupported(model, "it holds a model for each fold", "Explain one of its boosters")
    elif not isinstance(model, lightgbm.Booster):
        raise unsupported(model, "it is neither a Booster nor one of its scikit-learn wrappers")
    if not booster.num_trees():
        raise not_fitted(model)
    subject, release = f"The export of this {type(model).__name__}", installed("lightgbm")
    with faults_reported(subject, "lightgbm", release):
        return _read_text(_export(booster), release, classes, booster is not model, booster)


def saved_by(head: bytes) -> str:
    """The major number of the release that wrote a file, which is all that it records."""
    found = re.search(rb"\nversion=v(\d{1,4})\b", head)
    return found[1].decode() if found else ""


def read_saved(content: bytes, release: str) -> Reading:
    """Read the content of a model file."""
    check(b"\0" not in content, "it holds a null byte")
    text = ModelText.parse(b"\n".join([*content.splitlines(), b""]).decode())
    if "tree_sizes" in text.header:
        check(len(text.header["tree_sizes"].split()) == len(text.trees), "a tree is missing")
    return _read_text(text, release, classes=None, is_wrapper=False, booster=None)


def _export(booster: Any) -> ModelText:
    n_rounds = booster.current_iteration()
    if booster.best_iteration > 0:
        n_rounds = min(n_rounds, booster.best_iteration)
    trees: list[dict[str, str]] = []
    start, step = 0, 1
    while start < n_rounds:
        step = min(step, n_rounds - start)
        export = booster.model_to_string(num_iteration=step, start_iteration=start)
        text = ModelText.parse(export)
        trees += text.trees
        start += step
        tree_bytes = sum(map(int, text.header["tree_sizes"].split()))
        room = _EXPORT_BYTES - (len(export) - tree_bytes)
        # With a long header, repeating it costs more than it saves.
        step = max(room * step // tree_bytes, 1) if 2 * room > _EXPORT_BYTES else n_rounds
    return replace(text, trees=trees)


def _read_text(
    text: ModelText,
    release: str,
    classes: Sequence[Hashable] | None,
    is_wrapper: bool,
    booster: Any,
) -> Reading:
    check(text.trees != [], "it holds no trees")
    names = tuple(text.header["feature_names"].split(" "))
    ranges = text.header["feature_infos"].split(" ")
    check(len(names) == len(ranges) == text.n_inputs, "it has a wrong number of feature names")
    objective = _objective(text, release)
    trees, sources, treatments = read_trees(text)
    form: Form = trees
    if any(int(tree.get("is_linear", 0)) for tree in text.trees):
        form = with_linear_leaves(text, trees, sources, treatments)

    labels = text.labels()
    # A numeric input shows as "[low:high]", a constant one as "none", and any other as its codes.
    categorical = {i: -1 for i, shown in enumerate(ranges) if not shown.startswith(("[", "none"))}
    truncates = treatments == Treatment.WHOLE_PART
    has_band = treatments == Treatment.ZERO_IS_MISSING
    categorical |= dict.fromkeys(sources[truncates].tolist(), -1)
    categorical |= boosters.highest_codes(trees, sources)
    encoder = LightGBMEncoder(
        sources,
        zero_bands=np.where(has_band, ZERO_BAND, -1.0) if has_band.any() else None,
        truncates=truncates if truncates.any() else None,
        labels=labels,
        categorical=categorical,
        numeric=_without_codes(ranges, labels).difference(categorical),
        # A wrapper turns an array of objects into float64 before the booster can round it.
        narrowed_kinds="iu" if is_wrapper or labels else "iuO",
        frames_become_arrays=is_wrapper and is_before("lightgbm", "4.7"),
    )
    has_names = names != tuple(f"Column_{position}" for position in range(len(names)))
    own_score = _OwnScore(text, encoder, booster)
    return Reading(
        form=form,
        inputs=InputSchema(
            count=text.n_inputs,
            encode=encoder,
            sources=sources,
            names=names if has_names else None,
            spell_name=spell_name,
            labels=encoder.placed_labels(),
        ),
        outputs=objective.with_classes(classes, form.n_outputs),
        own_output=None if find_spec("lightgbm") is None else own_score,
        needs_background=None if form is trees else _NO_MEANS,
    )


def _without_codes(ranges: list[str], labels: list[list[Hashable]] | None) -> frozenset[int]:
    """The numeric inputs that cannot be ordered categories, as their bounds are not codes."""
    if not labels:
        return frozenset()
    codes = {str(code) for code in range(-1, max(map(len, labels)))}
    return frozenset(
        column
        for column, shown in enumerate(ranges)
        if shown.startswith("[") and not codes.issuperset(shown[1:-1].split(":"))
    )


def _objective(text: ModelText, release: str) -> OutputSchema:
    """The objective of a header line such as "binary sigmoid:1" or "regression sqrt"."""
    name, *words = text.header.get("objective", "custom").split()
    if name not in _OBJECTIVES:
        refuse_if_newer("lightgbm", release, f"its objective {name!r} is new")
        reason = f"shapquad does not know the link of its objective {name!r}"
        raise unsupported("LightGBM model", reason, "Upgrade shapquad")
    objective, options = _OBJECTIVES[name], dict(word.partition(":")[::2] for word in words)
    if "sqrt" in options and objective is _PLAIN and name != "huber":
        return _ROOT
    if name == "tweedie" and (power := text.footer.partition("\n[tweedie_variance_power: ")[2]):
        return OutputSchema.of_log_mean(float(power.partition("]")[0]))
    steepness = float(options.get("sigmoid", 1))
    check(0 < steepness < np.inf, "its sigmoid parameter is out of range")
    if steepness != 1 and isinstance(objective.link, Sigmoid):
        return replace(objective, scale=f"log-odds / {steepness:g}", link=Sigmoid(steepness))
    return objective


def spell_name(name: Hashable) -> str:
    return str(name).replace(" ", "_")


class _OwnScore:
    """LightGBM's own raw score, for the model as it was read."""

    def __init__(self, text: ModelText, encoder: LightGBMEncoder, booster: Any = None) -> None:
        self.text, self.encoder, self._borrowed = text, encoder, BorrowedBooster(booster)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text.without_statistics(), self.encoder)

    def _load(self) -> Any:
        import lightgbm

        booster = lightgbm.Booster(model_str=self.text.for_prediction())
        booster.pandas_categorical = self.encoder.labels
        return booster

    def __call__(self, table: Table) -> ArrayLike:
        booster, rows = self._borrowed.get(self._load), self._rows(table)
        total = booster.predict(
            rows, num_iteration=self.text.n_rounds, raw_score=True, **_ONE_THREAD
        )
        return total / self.text.n_averaged

    def _rows(self, table: Table) -> Any:
        sources, recodings = self.encoder.sources, self.encoder.recodings(table)
        if self.encoder.is_narrowed(table):
            rows = boosters.coded_rows(table, sources, recodings)
            is_as_given = boosters.is_number_matrix(table) and not recodings
            return rows if is_as_given else rows.astype(object)  # for LightGBM to round
        for with_labels in (boosters.labelled_rows, boosters.relabelled_rows):
            if (frame := with_labels(table, sources, recodings)) is not None:
                return frame
        return boosters.coded_rows(table, sources, recodings)
