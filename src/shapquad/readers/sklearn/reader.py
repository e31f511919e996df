"""Picks the function that reads an estimator. Only its module is imported."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from shapquad.models.reading import Reading
from shapquad.readers.common.refusals import no_reader, refuse_overrides, unsupported
from shapquad.readers.sklearn.estimators import library_class, require_fitted
from shapquad.releases import newer_release_blamed

# The function here that reads each class, or each subpackage, of scikit-learn.
_READERS = {
    "forests.read_mean": (
        "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier ExtraTreeRegressor "
        "RandomForestClassifier RandomForestRegressor ExtraTreesClassifier ExtraTreesRegressor"
    ),
    "forests.read_adaboost": "AdaBoostClassifier",
    "forests.read_isolation_forest": "IsolationForest",
    "boosting.read_ordinary": "GradientBoostingClassifier GradientBoostingRegressor",
    "boosting.read_histogram": "HistGradientBoostingClassifier HistGradientBoostingRegressor",
    "committees.read_bagging": "BaggingClassifier BaggingRegressor",
    "committees.read_voting": "VotingClassifier VotingRegressor",
    "committees.read_median": "AdaBoostRegressor",
    "committees.read_multi_output": "MultiOutputClassifier MultiOutputRegressor",
    "committees.read_one_vs_rest": "OneVsRestClassifier",
    "calibration.read": "CalibratedClassifierCV",
    "stacking.read": "StackingClassifier StackingRegressor",
    "targets.read": "TransformedTargetRegressor",
    "wrappers.read": (
        "FrozenEstimator RFE RFECV SelfTrainingClassifier RANSACRegressor model_selection"
    ),
    "pipelines.read": "Pipeline",
    "kernels.read_support_vector_machine": "SVC NuSVC SVR NuSVR OneClassSVM",
    "kernels.read_kernel_ridge": "KernelRidge",
    "kernels.read_process_regressor": "GaussianProcessRegressor",
    "kernels.read_process_classifier": "GaussianProcessClassifier",
    "naive_bayes.read": "naive_bayes",
    "linear_models.read": (
        "LinearSVC LinearSVR LinearDiscriminantAnalysis PLSRegression PLSCanonical CCA linear_model"
    ),
}
_READER_OF = {name: reader for reader, names in _READERS.items() for name in names.split()}

_CHAIN = "its later members read the predictions of earlier ones"
_VOTES = "it picks a class from its members' votes"
_REFUSALS = {
    "ClassifierChain": _CHAIN,
    "RegressorChain": _CHAIN,
    "OneVsOneClassifier": _VOTES,
    "OutputCodeClassifier": _VOTES,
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
    module, function = reader.split(".")
    return getattr(import_module(f"{__package__}.{module}"), function)(model)
