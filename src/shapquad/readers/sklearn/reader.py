"""Picks the module that reads an estimator. Only that module is imported."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from shapquad.models.reading import Reading
from shapquad.readers.refusals import no_reader, refuse_overrides, unsupported
from shapquad.readers.sklearn.estimators import library_class, require_fitted
from shapquad.releases import newer_release_blamed

# The module here whose `read(model)` takes each class, or each subpackage, of scikit-learn.
_READERS = {
    "forests": (
        "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor "
        "RandomForestClassifier RandomForestRegressor ExtraTreesClassifier ExtraTreesRegressor "
        "AdaBoostClassifier IsolationForest"
    ),
    "boosting": (
        "GradientBoostingClassifier GradientBoostingRegressor "
        "HistGradientBoostingClassifier HistGradientBoostingRegressor"
    ),
    "committees": (
        "BaggingClassifier BaggingRegressor VotingClassifier VotingRegressor "
        "MultiOutputClassifier MultiOutputRegressor OneVsRestClassifier AdaBoostRegressor"
    ),
    "calibration": "CalibratedClassifierCV",
    "stacking": "StackingClassifier StackingRegressor",
    "targets": "TransformedTargetRegressor",
    "wrappers": "FrozenEstimator RFE RFECV SelfTrainingClassifier RANSACRegressor model_selection",
    "pipelines": "Pipeline",
    "kernels": "SVC NuSVC SVR NuSVR OneClassSVM KernelRidge gaussian_process",
    "naive_bayes": "naive_bayes",
    "linear_models": (
        "LinearSVC LinearSVR LinearDiscriminantAnalysis PLSRegression PLSCanonical CCA linear_model"
    ),
}
_READER_OF = {name: reader for reader, names in _READERS.items() for name in names.split()}

_CHAIN = "its later members read the predictions of earlier ones"
_CODED = "it picks a class from its members' votes"
_REFUSALS = {
    "ClassifierChain": _CHAIN,
    "RegressorChain": _CHAIN,
    "OneVsOneClassifier": _CODED,
    "OutputCodeClassifier": _CODED,
}


@newer_release_blamed("sklearn")
def read(model: Any) -> Reading:
    """Read any object that has a scikit-learn ancestor, or refuse it."""
    ancestor = library_class(model)
    if ancestor.__name__ in _REFUSALS:
        raise unsupported(model, _REFUSALS[ancestor.__name__])
    subpackage = ancestor.__module__.split(".")[1]
    reader = _READER_OF.get(ancestor.__name__) or _READER_OF.get(subpackage)
    if reader is None:
        raise no_reader(model)
    refuse_overrides(model, ancestor)
    if ancestor.__name__ != "FixedThresholdClassifier":  # it predicts if its estimator is fitted
        require_fitted(model)
    return import_module(f"{__package__}.{reader}").read(model)
