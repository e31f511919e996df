"""Reads XGBoost's boosters, their scikit-learn wrappers and their saved models."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shapquad.arrays import Floats, Ints
from shapquad.models.links import Exp, NoResponse, Sigmoid, Softmax
from shapquad.readers import boosters, not_fitted, unsupported
from shapquad.readers.boosters import Objective, check
from shapquad.readers.reading import Reading
from shapquad.readers.xgboost import nodes, ubjson
from shapquad.readers.xgboost.encoder import XGBoostEncoder, read_labels
from shapquad.tables import Table

_EPSILON = np.float32(1e-6)  # XGBoost's kRtEps, by which it keeps base scores off their limits
_MAX_OUTPUTS = 2**20  # a corrupt count must not become an allocation
_ONE_THREAD = {"nthread": 1, "device": "cpu"}  # thread pools and GPUs do not survive a fork
_NO_CATEGORIES: dict[str, Any] = {"enc": [], "feature_segments": [], "sorted_idx": []}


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
_WITH_SEVERAL_OUTPUTS = {
    "reg:quantileerror": Objective(
        "quantile before sorting", NoResponse("XGBoost sorts each row's quantiles")
    ),
    "reg:expectileerror": Objective(
        "margin", NoResponse("XGBoost builds each expectile from the margins of those below it")
    ),
}


def read(model: Any) -> Reading:
    """Read a `Booster`, or a wrapper with the trees that its `predict` uses."""
    import xgboost

    classes, missing = None, np.nan
    if isinstance(model, xgboost.XGBModel):
        if not model.__sklearn_is_fitted__():
            raise not_fitted(model)
        booster, stops_at_best = model.get_booster(), True
        missing = np.nan if model.missing is None else float(model.missing)
        if isinstance(model, xgboost.XGBClassifier):
            classes = np.asarray(model.classes_).tolist()
    elif isinstance(model, xgboost.Booster):
        booster, stops_at_best = model, False
    else:
        raise unsupported(model, "it is neither a Booster nor one of its scikit-learn wrappers")

    try:
        export = bytes(booster.save_raw("ubj"))
    except xgboost.core.XGBoostError as error:
        raise not_fitted(model) from error
    with boosters.faults_reported(f"The export of this {type(model).__name__}"):
        document = ubjson.loads(export, "trees")
        reading, own_margin = _read_document(document, export, stops_at_best, missing, classes)
    # A slice is a copy at a tenth of the cost of loading, but XGBoost 3.2's slices lose the labels.
    if len(reading.sources) and not own_margin.encoder.labelled:
        with xgboost.config_context(verbosity=0):
            own_margin.adopt(booster[: booster.num_boosted_rounds()])
    return reading


def read_saved(document: dict[str, Any], content: bytes) -> Reading:
    """Read a model file's `content`, already parsed as `document`."""
    # A wrapper marks the files that it saves, and predicts with its best round when it loads one.
    stops_at_best = "scikit_learn" in document["learner"].get("attributes", {})
    reading, own_margin = _read_document(document, content, stops_at_best, np.nan, None)
    if trees := _stored_trees(document["learner"])[1]:
        if own_margin.n_rounds:  # XGBoost loads the later trees too, so they must be as sound
            _read_document(document, content, False, np.nan, None)
        nodes.check_for_native_loader(trees, reading.n_inputs, reading.form.n_outputs)
    if find_spec("xgboost") is None:
        return replace(reading, own_output=None)
    own_margin.load()  # now, so that what only XGBoost finds is reported as a fault of the file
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


def _read_document(
    document: dict[str, Any],
    export: bytes,
    stops_at_best: bool,
    missing: float,
    classes: Sequence[Hashable] | None,
) -> tuple[Reading, _OwnMargin]:
    learner = document["learner"]
    stored, trees = _stored_trees(learner)
    n_inputs = int(learner["learner_model_param"]["num_feature"])
    check(0 <= n_inputs < 2**31, "num_feature is out of range")
    objective, base_value = _objective(learner)

    outputs = np.asarray(stored["tree_info"], np.int64)
    check((outputs >= 0) & (outputs < len(base_value)), "tree_info is out of range")
    n_stored = len(trees["left_children"].counts) if trees else 0
    n_declared = int(stored["gbtree_model_param"]["num_trees"])
    check(len(outputs) == n_stored == n_declared, "it lists a wrong number of trees")
    round_starts = _round_starts(stored, len(base_value))
    best = int(learner.get("attributes", {}).get("best_iteration", -1)) if stops_at_best else -1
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
    categorical = frozenset(column for column, kind in enumerate(kinds) if kind == "c")
    encoder = XGBoostEncoder(sources, missing, labelled, categorical, has_lowest)
    names = tuple(learner.get("feature_names", ()))
    check(len(names) in (0, n_inputs), "it has a wrong number of feature names")
    check([isinstance(name, str) for name in names], "a feature name is not text")
    outputs_described = objective.reading_fields(len(base_value), classes)
    if len(base_value) > 1 and objective is not _SOFTMAX and outputs_described["classes"]:
        # One yes-or-no question for each output, so no output is a class.
        outputs_described |= {"classes": None, "output_names": tuple(range(len(base_value)))}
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
        offset_replaces_base=True,
        **outputs_described,
    )
    return reading, own_margin


def _stored_trees(learner: dict[str, Any]) -> tuple[dict[str, Any], ubjson.Columns]:
    """The object that holds the trees, and their columns."""
    booster = learner["gradient_booster"]
    if booster["name"] not in ("gbtree", "dart"):
        raise unsupported(
            "XGBoost model",
            f"its booster is {booster['name']!r}, and shapquad reads trees",
            "Fit it with booster='gbtree'",
        )
    stored = (booster["gbtree"] if booster["name"] == "dart" else booster)["model"]
    if isinstance(stored["trees"], list):
        stored["trees"] = ubjson.as_columns(stored["trees"]) if stored["trees"] else {}
    return stored, stored["trees"]


def _objective(learner: dict[str, Any]) -> tuple[Objective, Floats]:
    """The objective, and the margin that the trees add to."""
    name, parameters = learner["objective"]["name"], learner["learner_model_param"]
    if name not in _OBJECTIVES:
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
        from xgboost.core import XGBoostError

        if self.booster is None:
            self.load()
        sources, recodings = self.encoder.sources, self.encoder.recodings(table)
        frame = boosters.labelled_rows(table, sources, recodings)
        if frame is not None:
            try:
                return self._margin(frame)
            except (XGBoostError, TypeError):
                pass  # it also refuses unseen levels that no row has, and integers of another width
        return self._margin(boosters.coded_rows(table, sources, recodings))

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
