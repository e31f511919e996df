"""Reads CalibratedClassifierCV: the mean over its folds of a calibrated score."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from sklearn import calibration

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.models.form import Form
from shapquad.models.heads import Affine, Blockwise, Chain, Polyline, Shares
from shapquad.models.links import Link, NoResponse, OneVersusRest, Sigmoid, Softmax
from shapquad.models.reading import Reading
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.readers.ancestry import library_of
from shapquad.readers.common.combining import add_readings, apply_head
from shapquad.readers.common.dispatch import read_model
from shapquad.readers.common.methods import (
    method_of,
    positive_class,
    read_method,
    with_response,
    without_noise,
)
from shapquad.readers.sklearn.estimators import (
    ClassOutput,
    MethodOutput,
    class_schema,
    probability_schema,
    require_two_classes,
)
from shapquad.readers.sklearn.pipelines.steps import flatten, unwrap
from shapquad.readers.sklearn.stand_ins import stand_in

# From 1.10, scikit-learn prefers probabilities to scores, and takes their clipped logits.
_TAKES_LOGITS = hasattr(calibration, "_get_calibration_logits")
_ADDED_BEFORE_LOGARITHM = 1e-12  # by temperature scaling, up to 1.9
_HARMLESS = 1e-6  # an error in a probability: a float32 model is no better
_ROUNDED_PROBABILITY = 1e-4  # what the floor and the logit of a rounded probability may add up to


def read(model: Any) -> Reading:
    require_two_classes(model)
    classes = np.asarray(model.classes_)
    folds = [_Fold(fold, classes) for fold in model.calibrated_classifiers_]
    members = [fold.probabilities() for fold in folds]
    share = np.eye(members[0].form.n_outputs) / len(folds)
    mean = add_readings(members, [share] * len(folds), has_output_axis=len(classes) > 2)
    own_output = _own_output(model, folds)
    mean = replace(mean, outputs=probability_schema(model), own_output=own_output)
    if len(folds) > 1 or (found := folds[0].log_odds()) is None:
        return mean
    odds, link = found
    if isinstance(link, Link) and odds.own_output and own_output:
        odds = replace(odds, own_output=_Confirmed(odds.own_output, link, own_output))
    scale = "calibrated log-odds" if len(classes) == 2 else "calibrated class score"
    outputs = class_schema(model, scale, link, has_axis=len(classes) > 2)
    return with_response(replace(odds, outputs=outputs), lambda: mean)


class _Fold:
    """One fitted classifier and its calibrators.

    Attributes:
        method: The classifier's method that is calibrated.
        scores: Its reading, with one output if the classifier has two classes.
        floor: The least probability that the calibrators see, or 0 if they take no logarithm.
    """

    def __init__(self, fitted: Any, classes: Any) -> None:
        self.fitted, self._n_classes, estimator = fitted, len(classes), fitted.estimator
        self._places = np.searchsorted(classes, estimator.classes_)
        methods = ("predict_proba", "decision_function")[:: 1 if _TAKES_LOGITS else -1]
        self.method = next(method for method in methods if hasattr(estimator, method))
        self.floor, self._raw = 0.0, None
        if self.method == "decision_function":
            self.scores = read_method(estimator, self.method)
            return
        self._raw = read_model(estimator)
        self.scores = method_of(estimator, self._raw, self.method)
        if len(self._places) == 2:
            self.scores = positive_class(self.scores)
        if _TAKES_LOGITS and fitted.method != "isotonic":
            is_single = library_of(unwrap(flatten(estimator)[1])) == "xgboost"
            self.floor = float(np.finfo(np.float32 if is_single else np.float64).eps)
        elif fitted.method == "temperature":
            self.floor = _ADDED_BEFORE_LOGARITHM

    def probabilities(self) -> Reading:
        """The calibrated ones, with one output if there are two classes."""
        scores, calibrators, n_classes = self.scores, self.fitted.calibrators, self._n_classes
        if self.floor:
            is_softmax = self.fitted.method == "temperature" and n_classes > 2
            scores = apply_head(without_noise(scores), _Logits(self.floor, is_softmax))
        if self.fitted.method == "isotonic":
            curves = tuple(
                Polyline(c.X_thresholds_.astype(np.float64), c.y_thresholds_.astype(np.float64))
                for c in calibrators
            )
            # A multiclass SVC's one-vs-one scores may outnumber the calibrators.
            first = self._scaled(scores, np.ones(len(curves)), 0.0)
            each = apply_head(first, Blockwise(curves, tuple(range(1, len(curves)))))
            if calibrators[0].X_thresholds_.dtype == np.float32:
                each = replace(each, precision=np.float32)
        else:
            odds = self._scaled(scores, *self._line())
            if self.fitted.method == "temperature" and n_classes > 2:
                return apply_head(odds, Softmax())
            each = apply_head(odds, Sigmoid())
        if n_classes == 2:
            return each
        # A fold that missed a class gives it no probability.
        places, shares = np.eye(n_classes)[self._places[: len(calibrators)]], Shares(1 / n_classes)
        head = shares if len(places) == n_classes else Chain(Affine(places), shares)
        return apply_head(each, head, n_classes)

    def log_odds(self) -> tuple[Reading, Link | NoResponse] | None:
        """The additive scale of the calibrated probabilities and its link, if there is one."""
        if self.fitted.method == "isotonic" or len(self._places) != self._n_classes:
            return None
        slopes, intercepts = self._line()
        link: Link | NoResponse = Sigmoid()
        if self._n_classes > 2:
            link = Softmax() if self.fitted.method == "temperature" else OneVersusRest()
        scores = self.scores
        if self.floor:  # the logarithm undoes the classifier's link, if that is of the same kind
            assert self._raw is not None
            scores, own = self._raw, self._raw.outputs.link
            if not isinstance(own, Sigmoid | Softmax) or type(own) is not type(link):
                return None
            if self._floor_matters(scores.form, own.steepness):
                link = NoResponse("scikit-learn limits the probabilities that it calibrates")
            slopes = slopes * own.steepness
        if scores.form.head is not None:
            return None
        return self._scaled(scores, slopes, intercepts), link

    def _line(self) -> tuple[Floats, Floats]:
        """The slopes and intercepts that take the scores, or their logits, to log-odds."""
        calibrators = self.fitted.calibrators
        if self.fitted.method == "sigmoid":
            slopes, intercepts = -np.array([(c.a_, c.b_) for c in calibrators], np.float64).T
            return slopes, intercepts
        # For two classes, temperature scaling takes the softmax of a score and its negative.
        is_doubled = self._n_classes == 2 and not self.floor
        slopes = np.full(self.scores.form.n_outputs, float(calibrators[0].beta_) * (1 + is_doubled))
        return slopes, np.zeros(len(slopes))

    def _scaled(self, scores: Reading, slopes: Floats, intercepts: Floats | float) -> Reading:
        weights = np.eye(scores.form.n_outputs, len(slopes)) * slopes
        return add_readings([scores], [weights], intercepts, has_output_axis=self._n_classes > 2)

    def _floor_matters(self, form: Form, steepness: float) -> bool:
        """Whether a score can reach the floor where the calibrated probability is still moving."""
        slopes, intercepts = self._line()
        edge = -math.log(self.floor)
        if abs(slopes).min() * edge - abs(intercepts).max() > -math.log(_HARMLESS):
            return False
        if not isinstance(form, TreeEnsemble):
            return True
        leaves = np.where(form.left == LEAF, abs(form.value).max(axis=1), 0.0)
        by_tree = np.maximum.reduceat(leaves, form.tree_starts[:-1])
        reach = abs(form.base_value).max() + by_tree.sum()
        # A softmax depends on the gaps between scores. An added floor is felt before it is reached.
        reach = steepness * reach * min(2, form.n_outputs) + math.log(form.n_outputs)
        return bool(reach > edge + (0 if _TAKES_LOGITS else math.log(_HARMLESS)))


@dataclass(frozen=True)
class _Logits:
    """log(p / (1 - p)) or, for a softmax, log(p), with p kept off 0 and 1."""

    floor: float
    is_softmax: bool

    def __call__(self, p: Floats) -> Floats:
        if _TAKES_LOGITS:
            p = p.clip(self.floor, 1 - self.floor)
            return np.log(p if self.is_softmax else p / (1 - p))
        return np.log((p + self.floor) / (1 if self.is_softmax else 1 - p + self.floor))


def _own_output(model: Any, folds: list[_Fold]) -> Callable[[Table], Floats] | None:
    if any(fold.scores.own_output is None for fold in folds):
        return None
    shell = copy.copy(model)
    shell.calibrated_classifiers_, shell.estimator = [], None
    output = MethodOutput(shell, "predict_proba", attrgetter("native"))
    for fold in folds:
        twin, scores = copy.copy(fold.fitted), fold.scores
        if fold.floor:
            scores = without_noise(scores)
        if fold.floor and _TAKES_LOGITS:  # a stand-in answers in float64, which has another floor
            scores = apply_head(scores, partial(np.clip, a_min=fold.floor, a_max=1 - fold.floor))
        twin.estimator = stand_in(twin.estimator, scores, fold.method)
        twin.calibrators, twin.classes = copy.deepcopy((twin.calibrators, twin.classes))
        output.model.calibrated_classifiers_.append(twin)
    return ClassOutput(output)


@dataclass(frozen=True, eq=False)
class _Confirmed:
    """Our log-odds, as scikit-learn gives none. Any error in their probability is added to them,
    so that the guard sees it.
    """

    log_odds: Callable[[Table], Any]
    link: Link
    probabilities: Callable[[Table], Floats]

    def __call__(self, table: Table) -> Floats:
        odds, theirs = self.log_odds(table), self.probabilities(table)
        error = theirs - self.link(odds.reshape(table.n_rows, -1)).reshape(theirs.shape)
        return odds + np.where(abs(error) > _ROUNDED_PROBABILITY, error, 0.0)
