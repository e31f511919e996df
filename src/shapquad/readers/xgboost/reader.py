"""Reads XGBoost's boosters, their scikit-learn wrappers and their saved models."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Ints
from shapquad.data import Table
from shapquad.errors import UnsupportedModelError
from shapquad.lazy import uninterrupted
from shapquad.models.links import Softmax
from shapquad.models.reading import Reading
from shapquad.models.recoding import Recoding
from shapquad.models.schemas import InputSchema
from shapquad.models.trees import TreeEnsemble
from shapquad.readers.common import boosters
from shapquad.readers.common.borrowing import BorrowedBooster
from shapquad.readers.common.refusals import check, faults_reported, not_fitted, unsupported
from shapquad.readers.xgboost import nodes, ubjson
from shapquad.readers.xgboost.encoder import XGBoostEncoder, read_labels
from shapquad.readers.xgboost.objectives import read_objective
from shapquad.releases import installed, precedes, refuse_if_newer

_ONE_THREAD = {"nthread": 1, "device": "cpu"}  # thread pools and GPUs do not survive a fork
_NO_CATEGORIES: dict[str, Any] = {"enc": [], "feature_segments": [], "sorted_idx": []}
_JSON_RELEASE = re.compile(rb'"version"\s*:\s*\[\s*(\d{1,4})\s*,\s*(\d{1,4})\s*,\s*(\d{1,4})\s*]')
_UBJSON_RELEASE = re.compile(rb"\x07version\[#L\0{7}\x03i(.)i(.)i(.)", re.DOTALL)


@dataclass(frozen=True)
class _Predictor:
    """The settings of the predicting object that the stored model does not record."""

    release: str
    is_wrapper: bool = False
    is_classifier: bool = False
    classes: Sequence[Hashable] | None = None
    missing: float = np.nan


def read(model: Any) -> Reading:
    """Read a `Booster`, or a wrapper with the trees that its `predict` uses."""
    import xgboost

    classes, missing = None, np.nan
    if isinstance(model, xgboost.XGBModel):
        if not model.__sklearn_is_fitted__():
            raise not_fitted(model)
        booster, is_wrapper = model.get_booster(), True
        missing = np.nan if model.missing is None else float(model.missing)
        if isinstance(model, xgboost.XGBClassifier):
            classes = np.asarray(model.classes_).tolist()
    elif isinstance(model, xgboost.Booster):
        booster, is_wrapper = model, False
    else:
        raise unsupported(model, "it is neither a Booster nor one of its scikit-learn wrappers")

    try:
        export = booster.save_raw("ubj")
    except xgboost.core.XGBoostError as error:
        raise not_fitted(model) from error
    subject, release = f"The export of this {type(model).__name__}", installed("xgboost")
    with faults_reported(subject, "xgboost", release):
        document = ubjson.loads(export, "trees")
        predictor = _Predictor(release, is_wrapper, classes is not None, classes, missing)
        # A booster on a GPU would warn that the guard's rows are on the CPU, so it is not borrowed.
        is_on_cpu = '"device":"cpu"' in booster.save_config()
        return _read_document(document, export, predictor, booster if is_on_cpu else None)[0]


def saved_by(content: bytes) -> str:
    """The release that wrote a file, even one that cannot be parsed; or the empty string."""
    if found := _UBJSON_RELEASE.search(content):
        return ".".join(str(ord(number)) for number in found.groups())
    found = _JSON_RELEASE.search(content)
    return b".".join(found.groups()).decode() if found else ""


def read_saved(document: dict[str, Any], content: bytes) -> Reading:
    """Read a model file's `content`, already parsed as `document`."""
    has_library, writer = find_spec("xgboost") is not None, _writer(document)
    # A wrapper marks the files that it saves, and we explain what it predicts once it loads one.
    mark = document["learner"].get("attributes", {}).get("scikit_learn")
    release = import_module("xgboost").__version__ if has_library else writer
    predictor = _Predictor(release, mark is not None, '"classifier"' in (mark or ""))
    reading, own_margin = _read_document(document, content, predictor)
    if trees := _stored_trees(document)[1]:
        if own_margin.n_rounds:  # XGBoost loads the later trees too, so they must be as sound
            _read_document(document, content, _Predictor(release))
        nodes.check_for_native_loader(trees, reading.inputs.count, reading.form.n_outputs)
    if not has_library:
        return replace(reading, own_output=None)
    try:
        own_margin.booster()  # at once, so that an error from XGBoost is blamed on the file
    except ValueError as error:
        if not precedes(release, writer):
            raise
        raise UnsupportedModelError(
            f"This model comes from xgboost {writer}, and the installed {release}, which would "
            f"check its explanations, cannot load it. Upgrade xgboost."
        ) from error
    return reading


def with_missing(reading: Reading, marker: float) -> Reading:
    """The same reading of an XGBoost model, for rows in which `marker` is a missing value."""
    encoder, own_margin = reading.inputs.encode, reading.own_output
    if not (isinstance(encoder, XGBoostEncoder) and isinstance(own_margin, _OwnMargin | None)):
        raise ValueError(
            f"A marker for missing values (here {marker:g}) applies only to an XGBoost model that "
            f"is passed by itself. Leave it out, and give the rows as this model takes them."
        )
    with np.errstate(over="ignore"):  # XGBoost compares in float32
        is_same = np.float32(encoder.marker) == np.float32(marker)
    if not (is_same or np.isnan(encoder.marker)):
        raise ValueError(
            f"This XGBoost model takes {encoder.marker:g} as a missing value, which contradicts "
            f"the marker {marker:g}. Leave the marker out, or give the model's."
        )
    encoder = replace(encoder, marker=marker)
    own_output = None if own_margin is None else replace(own_margin, encoder=encoder)
    return replace(reading, inputs=replace(reading.inputs, encode=encoder), own_output=own_output)


def _writer(document: dict[str, Any]) -> str:
    return ".".join(str(int(part)) for part in document["version"])


def _read_document(
    document: dict[str, Any], export: bytes, predictor: _Predictor, booster: Any = None
) -> tuple[Reading, _OwnMargin]:
    learner = document["learner"]
    stored, trees = _stored_trees(document)
    n_inputs = int(learner["learner_model_param"]["num_feature"])
    check(0 <= n_inputs < 2**31, "num_feature is out of range")
    objective, base_value = read_objective(
        learner, _writer(document), predictor.release, predictor.is_classifier
    )

    outputs = np.asarray(stored["tree_info"], np.int64)
    check((outputs >= 0) & (outputs < len(base_value)), "tree_info is out of range")
    n_stored = len(trees["left_children"].counts) if trees else 0
    n_declared = int(stored["gbtree_model_param"]["num_trees"])
    check(len(outputs) == n_stored == n_declared, "it lists a wrong number of trees")
    round_starts = _round_starts(stored, len(base_value))
    attributes = learner.get("attributes", {})
    best = int(attributes.get("best_iteration", -1)) if predictor.is_wrapper else -1
    n_rounds = best + 1 if 0 <= best < len(round_starts) - 2 else 0
    n_trees = int(round_starts[n_rounds]) if n_rounds else None
    if trees:
        dart = stored.get("weight_drop", learner["gradient_booster"].get("weight_drop", ()))
        weights = np.asarray(dart if len(dart) else np.ones(n_stored), np.float32)[:n_trees]
        used = trees if n_trees is None else nodes.first_trees(trees, n_trees)
        form, sources = nodes.read_trees(
            used, outputs[:n_trees], weights.astype(np.float64), base_value, n_inputs
        )
        has_lowest = bool((trees["split_conditions"].values == -np.inf).any())
    else:
        form = TreeEnsemble.constant(base_value if len(base_value) > 1 else base_value[0])
        sources, has_lowest = np.zeros(0, np.int64), False

    version = tuple(int(part) for part in document["version"])
    labelled = read_labels(stored.get("cats", _NO_CATEGORIES), version, n_inputs)
    kinds = learner.get("feature_types", ())
    categorical = {column: -1 for column, kind in enumerate(kinds) if kind == "c"}
    categorical |= boosters.highest_codes(form, sources)
    encoder = XGBoostEncoder(
        sources,
        np.float32,
        absent=np.nan,
        marker=predictor.missing,
        # No test x <= t can express x < -inf, unless no x is ever -inf.
        floor=float(np.finfo(np.float32).min) if has_lowest else -np.inf,
        labelled=labelled,
        categorical=categorical,
    )
    names = tuple(learner.get("feature_names", ()))
    check(len(names) in (0, n_inputs), "it has a wrong number of feature names")
    check([isinstance(name, str) for name in names], "a feature name is not text")
    meaning = objective.with_classes(predictor.classes, len(base_value))
    if len(base_value) > 1 and meaning.classes and not isinstance(meaning.link, Softmax):
        # Each output answers a yes-or-no question of its own, so none of them is a class.
        meaning = replace(meaning, classes=None, names=tuple(range(len(base_value))))
    own_margin = _OwnMargin(export, encoder, n_rounds, BorrowedBooster(booster))
    return Reading(
        form=form,
        inputs=InputSchema(
            count=n_inputs,
            encode=encoder,
            sources=sources,
            names=names or None,
            spell_name=_spell_name,
            labels={column: getattr(by, "codes", ()) for column, (by, _) in labelled.items()},
        ),
        outputs=replace(meaning, replaced_by_offset=form.base_value),
        own_output=own_margin,
        precision=np.float32,
    ), own_margin


def _stored_trees(document: dict[str, Any]) -> tuple[dict[str, Any], ubjson.RecordFields]:
    """The object that holds the trees, and their fields."""
    booster = document["learner"]["gradient_booster"]
    if booster["name"] not in ("gbtree", "dart"):
        if booster["name"] != "gblinear":
            refuse_if_newer("xgboost", _writer(document), f"its booster {booster['name']!r} is new")
        raise unsupported(
            "XGBoost model",
            f"its booster is {booster['name']!r}, and shapquad reads trees",
            "Fit it with booster='gbtree'",
        )
    stored = (booster["gbtree"] if booster["name"] == "dart" else booster)["model"]
    if isinstance(stored["trees"], list):
        if any("leaf_weights" in tree for tree in stored["trees"]):  # only vector leaves have them
            stored["trees"] = [{"leaf_weights": ()} | tree for tree in stored["trees"]]
        stored["trees"] = ubjson.as_fields(stored["trees"]) if stored["trees"] else {}
    return stored, stored["trees"]


def _round_starts(stored: dict[str, Any], n_outputs: int) -> Ints:
    """The first tree of each round, and the number of trees."""
    n_trees = len(stored["tree_info"])
    per_round = int(stored["gbtree_model_param"].get("num_parallel_tree", 1)) * n_outputs
    check(per_round > 0, "num_parallel_tree is out of range")
    starts = np.asarray(stored.get("iteration_indptr", range(0, n_trees + 1, per_round)), np.int64)
    check(starts[0] == 0 and starts[-1] == n_trees, "iteration_indptr is out of range")
    check(np.diff(starts) > 0, "iteration_indptr is out of order")
    return starts


def _spell_name(name: Hashable) -> str:
    return " ".join(map(str, name)) if isinstance(name, tuple) else str(name)


@dataclass(eq=False)
class _OwnMargin:
    """XGBoost's own margin, over the first `n_rounds` rounds or, if that is 0, over all."""

    export: bytes = field(repr=False)
    encoder: XGBoostEncoder
    n_rounds: int
    borrowed: BorrowedBooster = field(default_factory=lambda: BorrowedBooster(None))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.export, self.encoder, self.n_rounds)

    def booster(self) -> Any:
        # On a new thread, as loading may use its thread's pool, which does not survive a fork.
        return self.borrowed.get(partial(uninterrupted, self._load))

    def _load(self) -> Any:
        import xgboost

        with xgboost.config_context(verbosity=0):
            booster = xgboost.Booster(_ONE_THREAD)
            booster.load_model(bytearray(self.export))
            booster.set_param(_ONE_THREAD)
            booster.num_features()  # applies the parameters now, before several threads predict
        return booster

    def __call__(self, table: Table) -> ArrayLike:
        booster, recodings = self.booster(), self.encoder.recodings(table)
        for rows in self._with_labels(table, recodings):
            # XGBoost refuses some containers, unseen levels in no row, and other integer widths.
            with suppress(AssertionError, ImportError, KeyError, TypeError, ValueError):
                if rows is not None:
                    return self._margin(booster, rows)
        return self._margin(booster, boosters.coded_rows(table, self.encoder.sources, recodings))

    def _with_labels(self, table: Table, recodings: Mapping[int, Recoding]) -> Iterator[Any]:
        """Rows for XGBoost to recode, the closest to the caller's first."""
        sources = self.encoder.sources
        yield boosters.labelled_rows(table, sources, recodings)
        # XGBoost would compare such a marker with these rows' codes, and not with its own.
        if not (recodings and self.encoder.labelled) or self.encoder.marker >= 0:
            return
        columns = {column for column in range(table.n_columns) if table.is_categorical(column)}
        if boosters.is_other_frame(table) and columns == recodings.keys():
            yield table.native
        yield boosters.relabelled_rows(table, sources, recodings)

    def _margin(self, booster: Any, rows: Any) -> ArrayLike:
        margin = booster.inplace_predict(
            rows,
            iteration_range=(0, self.n_rounds),
            predict_type="margin",
            missing=self.encoder.marker,
            validate_features=False,
            strict_shape=True,
        )
        return margin[:, 0] if margin.shape[1] == 1 else margin
