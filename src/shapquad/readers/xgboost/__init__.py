"""Reads XGBoost's boosters, their scikit-learn wrappers and their saved models."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shapquad.arrays import Floats, Ints
from shapquad.data import FrameTable, Table
from shapquad.errors import UnsupportedModelError
from shapquad.models.links import Exp, NoResponse, Sigmoid, Softmax
from shapquad.models.reading import Reading
from shapquad.models.schemas import OutputSchema
from shapquad.readers import boosters, not_fitted, unsupported
from shapquad.readers.boosters import Objective, check
from shapquad.readers.encoders import Recoding
from shapquad.readers.xgboost import nodes, ubjson
from shapquad.readers.xgboost.encoder import XGBoostEncoder, read_labels
from shapquad.releases import installed, precedes, refuse_if_newer

_EPSILON = np.float32(1e-6)  # XGBoost's kRtEps, by which it keeps base scores off their limits
_MAX_OUTPUTS = 2**20  # a corrupt count must not become an allocation
_ONE_THREAD = {"nthread": 1, "device": "cpu"}  # thread pools and GPUs do not survive a fork
_NO_CATEGORIES: dict[str, Any] = {"enc": [], "feature_segments": [], "sorted_idx": []}
_JSON_RELEASE = re.compile(rb'"version"\s*:\s*\[\s*(\d{1,4})\s*,\s*(\d{1,4})\s*,\s*(\d{1,4})\s*]')
_UBJSON_RELEASE = re.compile(rb"\x07version\[#L\0{7}\x03i(.)i(.)i(.)", re.DOTALL)


def _logit(score: NDArray[np.float32]) -> ArrayLike:
    return -np.log(1 / np.clip(score, _EPSILON, 1 - _EPSILON) - 1)


def _expectile_margins(score: NDArray[np.float32]) -> ArrayLike:
    """Each expectile is the one before, plus epsilon, plus the softplus of its margin."""
    gap = np.maximum(np.diff(score) - _EPSILON, _EPSILON)
    return np.concatenate([score[:1], gap + np.log(-np.expm1(-gap))])


_PLAIN = Objective()
_LOGISTIC = Objective("log-odds", Sigmoid(), "probability", is_classifier=True)
_SOFTMAX = Objective("class score", Softmax(), "probability", is_classifier=True)
_LOG_MEAN = Objective("log of the mean", Exp(), "mean")
_RANKING = Objective("ranking score", response_scale="ranking score")

# Each objective, with the map from its stored base score to a margin.
_OBJECTIVES: dict[str, tuple[Objective, Callable[[NDArray[np.float32]], ArrayLike]]] = {
    "reg:squarederror": (_PLAIN, np.asarray),
    "reg:linear": (_PLAIN, np.asarray),
    "reg:squaredlogerror": (_PLAIN, np.asarray),
    "reg:squaredlog1perror": (Objective("log of 1 + the prediction", Exp(shift=-1)), np.log1p),
    "reg:normal": (_PLAIN, np.asarray),
    "reg:pseudohubererror": (_PLAIN, np.asarray),
    "reg:absoluteerror": (_PLAIN, np.asarray),
    "reg:quantileerror": (_PLAIN, np.asarray),
    "reg:expectileerror": (_PLAIN, _expectile_margins),
    "reg:logistic": (Objective("log-odds", Sigmoid(), "probability"), _logit),
    "reg:gamma": (_LOG_MEAN, np.log),
    "reg:tweedie": (_LOG_MEAN, np.log),
    "count:poisson": (_LOG_MEAN, np.log),
    "survival:cox": (Objective("log hazard ratio", Exp(), "hazard ratio"), np.log),
    "survival:aft": (Objective("log survival time", Exp(), "survival time"), np.log),
    "binary:logistic": (_LOGISTIC, _logit),
    "binary:logitraw": (Objective("log-odds", response_scale="log-odds"), np.asarray),
    "binary:hinge": (
        Objective("margin", NoResponse("binary:hinge predicts a label, not a probability")),
        np.asarray,
    ),
    "multi:softprob": (_SOFTMAX, np.asarray),
    "multi:softmax": (_SOFTMAX, np.asarray),
    "rank:pairwise": (_RANKING, np.asarray),
    "rank:ndcg": (_RANKING, np.asarray),
    "rank:map": (_RANKING, np.asarray),
}
# Since 3.5, XGBoost takes the base score of these to be at least epsilon.
_WITH_LEAST_SCORE = ("count:poisson", "reg:tweedie", "survival:cox")
_WITH_SEVERAL_OUTPUTS = {
    "reg:quantileerror": Objective(
        "quantile before sorting", NoResponse("XGBoost sorts each row's quantiles")
    ),
    "reg:expectileerror": Objective(
        "margin", NoResponse("XGBoost builds each expectile from the margins of those below it")
    ),
}


@dataclass(frozen=True)
class _Predictor:
    """The object whose predictions we explain, which the stored model alone does not settle."""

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
        export = bytes(booster.save_raw("ubj"))
    except xgboost.core.XGBoostError as error:
        raise not_fitted(model) from error
    subject, release = f"The export of this {type(model).__name__}", installed("xgboost")
    with boosters.faults_reported(subject, "xgboost", release):
        document = ubjson.loads(export, "trees")
        predictor = _Predictor(release, is_wrapper, classes is not None, classes, missing)
        reading, own_margin = _read_document(document, export, predictor)
    # A slice is a copy at a tenth of the cost of loading, but XGBoost 3.2's slices lose the labels.
    if len(reading.sources) and not own_margin.encoder.labelled:
        with xgboost.config_context(verbosity=0):
            own_margin.adopt(booster[: booster.num_boosted_rounds()])
    return reading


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
        nodes.check_for_native_loader(trees, reading.n_inputs, reading.form.n_outputs)
    if not has_library:
        return replace(reading, own_output=None)
    try:
        own_margin.load()  # now, so that what only XGBoost finds is reported as a fault of the file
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
    encoder, own_margin = reading.encode, reading.own_output
    if not (isinstance(encoder, XGBoostEncoder) and isinstance(own_margin, _OwnMargin | None)):
        raise ValueError(
            f"A marker for missing values (here {marker:g}) applies only to an XGBoost model that "
            f"is passed by itself. Leave it out, and give the rows as this model takes them."
        )
    with np.errstate(over="ignore"):  # XGBoost compares in float32
        is_same = np.float32(encoder.missing) == np.float32(marker)
    if not (is_same or np.isnan(encoder.missing)):
        raise ValueError(
            f"This XGBoost model takes {encoder.missing:g} as a missing value, which contradicts "
            f"the marker {marker:g}. Leave the marker out, or give the model's."
        )
    encoder = replace(encoder, missing=marker)
    own_output = None if own_margin is None else replace(own_margin, encoder=encoder)
    return replace(reading, encode=encoder, own_output=own_output)


def _writer(document: dict[str, Any]) -> str:
    return ".".join(str(int(part)) for part in document["version"])


def _read_document(
    document: dict[str, Any], export: bytes, predictor: _Predictor
) -> tuple[Reading, _OwnMargin]:
    learner = document["learner"]
    stored, trees = _stored_trees(document)
    n_inputs = int(learner["learner_model_param"]["num_feature"])
    check(0 <= n_inputs < 2**31, "num_feature is out of range")
    objective, base_value = _objective(document, predictor)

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
        (form, sources), has_lowest = nodes.no_trees(base_value), False

    version = tuple(int(part) for part in document["version"])
    labelled = read_labels(stored.get("cats", _NO_CATEGORIES), version, n_inputs)
    kinds = learner.get("feature_types", ())
    categorical = {column: -1 for column, kind in enumerate(kinds) if kind == "c"}
    categorical |= boosters.highest_codes(form, sources)
    encoder = XGBoostEncoder(sources, predictor.missing, labelled, categorical, has_lowest)
    names = tuple(learner.get("feature_names", ()))
    check(len(names) in (0, n_inputs), "it has a wrong number of feature names")
    check([isinstance(name, str) for name in names], "a feature name is not text")
    outputs_described = objective.reading_fields(len(base_value), predictor.classes)
    if len(base_value) > 1 and objective is not _SOFTMAX and outputs_described["classes"]:
        # One yes-or-no question for each output, so no output is a class.
        outputs_described |= {"classes": None, "output_names": tuple(range(len(base_value)))}
    if learner["objective"]["name"] == "reg:normal":
        check(len(base_value) == 2, "it has a wrong number of outputs")
        outputs_described["output_names"] = ("mean", "log variance")
    own_margin = _OwnMargin(export, encoder, n_rounds)
    reading = Reading(
        form=form,
        encode=encoder,
        sources=sources,
        n_inputs=n_inputs,
        input_names=names or None,
        spell_name=_spell_name,
        labels={column: getattr(by, "codes", ()) for column, (by, _) in labelled.items()},
        own_output=own_margin,
        precision=np.float32,
        outputs=OutputSchema(replaced_by_offset=form.base_value),
        **outputs_described,
    )
    return reading, own_margin


def _stored_trees(document: dict[str, Any]) -> tuple[dict[str, Any], ubjson.Columns]:
    """The object that holds the trees, and their columns."""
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
        stored["trees"] = ubjson.as_columns(stored["trees"]) if stored["trees"] else {}
    return stored, stored["trees"]


def _objective(document: dict[str, Any], predictor: _Predictor) -> tuple[Objective, Floats]:
    """The objective, and the margin that the trees add to."""
    learner = document["learner"]
    name, parameters = learner["objective"]["name"], learner["learner_model_param"]
    if name not in _OBJECTIVES:
        refuse_if_newer("xgboost", _writer(document), f"its objective {name!r} is new")
        raise unsupported(
            "XGBoost model",
            f"shapquad does not know the base score and link of its objective {name!r}",
            "Upgrade shapquad",
        )
    counts = int(parameters["num_class"]), int(parameters.get("num_target", 1))
    n_outputs = max(*counts, 1)
    check(0 <= min(counts) <= 1 and n_outputs <= _MAX_OUTPUTS, "it has a wrong number of outputs")
    objective, to_margin = _OBJECTIVES[name]
    score = np.array(parameters["base_score"].strip("[]").split(","), np.float32)
    if not precedes(predictor.release, "3.5"):
        if name in _WITH_LEAST_SCORE:
            score = np.maximum(score, _EPSILON)
        if name == "binary:logitraw" and predictor.is_classifier:
            objective = _LOGISTIC  # earlier releases' `predict_proba` returns the margin
    if to_margin is np.log and not score.all():
        raise unsupported(
            "XGBoost model",
            "its base score is 0, as after a fit on zeros only, so XGBoost gives every row a "
            "margin of minus infinity",
            "Fit it with a positive base_score",
            can_be_sampled=False,
        )
    base_value = np.array(to_margin(np.broadcast_to(score, n_outputs)), np.float64)
    if n_outputs > 1:
        objective = _WITH_SEVERAL_OUTPUTS.get(name, objective)
    return objective, base_value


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
    booster: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.export, self.encoder, self.n_rounds)

    def load(self) -> None:
        """Make a booster of our own, which stays as it is if the caller trains theirs further."""
        import xgboost

        with xgboost.config_context(verbosity=0):
            booster = xgboost.Booster(_ONE_THREAD)
            booster.load_model(bytearray(self.export))
            self.adopt(booster)

    def adopt(self, copy: Any) -> None:
        """Predict with `copy`, which nobody else may hold."""
        copy.set_param(_ONE_THREAD)
        copy.num_features()  # applies the parameters now, before several threads predict
        self.booster = copy

    def __call__(self, table: Table) -> ArrayLike:
        if self.booster is None:
            self.load()
        recodings = self.encoder.recodings(table)
        for rows in self._with_labels(table, recodings):
            # It refuses some containers, unseen levels that no row has, and other integer widths.
            with suppress(AssertionError, ImportError, KeyError, TypeError, ValueError):
                if rows is not None:
                    return self._margin(rows)
        return self._margin(boosters.coded_rows(table, self.encoder.sources, recodings))

    def _with_labels(self, table: Table, recodings: Mapping[int, Recoding]) -> Iterator[Any]:
        """Rows for XGBoost to recode, the closest to the caller's first."""
        sources = self.encoder.sources
        yield boosters.labelled_rows(table, sources, recodings)
        # XGBoost would compare such a marker with these rows' codes, and not with its own.
        if not (recodings and self.encoder.labelled) or self.encoder.missing >= 0:
            return
        is_other_frame = isinstance(table, FrameTable) and not boosters.is_pandas(table)
        columns = {column for column in range(table.n_columns) if table.is_categorical(column)}
        if is_other_frame and columns == recodings.keys():
            yield table.native
        yield boosters.relabelled_rows(table, sources, recodings)

    def _margin(self, rows: Any) -> ArrayLike:
        margin = self.booster.inplace_predict(
            rows,
            iteration_range=(0, self.n_rounds),
            predict_type="margin",
            missing=self.encoder.missing,
            validate_features=False,
            strict_shape=True,
        )
        return margin[:, 0] if margin.shape[1] == 1 else margin
