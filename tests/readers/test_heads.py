"""Models that are a head over parts, against enumeration over their own predictions."""

import operator
import pickle

import numpy as np
import polars as pl
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import ensemble as en
from sklearn import linear_model as lm
from sklearn import preprocessing as pp
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV as Calibrated
from sklearn.compose import TransformedTargetRegressor as Transformed
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR, LinearSVC
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import shapquad as sq
from shapquad.models.links import Sigmoid
from shapquad.releases import is_before
from tests import twins
from tests.readers.sklearn_checks import FRAME, TARGETS, flat

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS, BACKGROUND = FRAME[:2] + 0.05, FRAME[20:25]
SMALL = {"n_estimators": 4, "random_state": 0}
FOREST = en.RandomForestClassifier(**SMALL)  # with pure leaves, so it has ties and certainties
BOOSTED = en.GradientBoostingClassifier(learning_rate=0.5, **SMALL)
XGB = XGBClassifier(max_depth=3, n_jobs=1, **SMALL)
LGBM = LGBMClassifier(verbose=-1, n_jobs=1, **SMALL)
LOGISTIC = lm.LogisticRegression()
MACHINE = SVC(probability=True, random_state=0)
TREE = DecisionTreeRegressor(max_depth=4, random_state=0)
TREES = en.GradientBoostingRegressor(**SMALL)
COUNTS = LGBMRegressor(objective="poisson", verbose=-1, n_jobs=1, **SMALL)
METHODS = ["sigmoid", "isotonic"] + ["temperature"] * (not is_before("sklearn", "1.8"))


def fit(model, target, rows=FRAME):
    return clone(model).fit(rows, TARGETS[target])


def named(*members):
    return [(f"m{position}", member) for position, member in enumerate(members)]


def scaled(model):
    return make_pipeline(pp.StandardScaler(), model)


def name(value):
    return value if isinstance(value, str) else type(value).__name__


def own_function(model):
    if not (hasattr(model, "fit") and is_classifier(model)):
        return model.predict

    def function(rows):
        if hasattr(model, "predict_proba"):
            each = model.predict_proba(rows)
        else:
            each = 1.0 * (model.predict(rows)[:, None] == model.classes_)
        return each[:, 1] if each.shape[1] == 2 else each

    return function


def check(model, function=None, rows=ROWS, background=BACKGROUND, output="response"):
    """The values are those of enumeration, and the guard passes many more rows."""
    function, reading = function or own_function(model), sq.read_model(model)
    explainer = sq.Explainer(model, background, output=output)
    atol = 1e-8 if reading.precision == np.float64 else 2e-5
    expected = twins.values(twins.interventional_worth(function, rows, background))
    assert abs(expected).max() > 0
    assert_allclose(explainer(rows).values, expected, rtol=0, atol=atol)
    if rows is ROWS:
        assert_allclose(explainer.predict(FRAME[:60]), function(FRAME[:60]), rtol=0, atol=atol)
    return explainer


@pytest.mark.parametrize("target", ["binary", "three"])
@pytest.mark.parametrize("ensemble", [True, False])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("member", [FOREST, XGB, LOGISTIC, scaled(SVC())], ids=name)
def test_calibration(member, method, ensemble, target):
    target = {"binary": "bit", "three": "three codes"}[target] if member is XGB else target
    check(fit(Calibrated(member, method=method, cv=2, ensemble=ensemble), target))


@pytest.mark.parametrize("method", [m for m in METHODS if m != "isotonic"])
@pytest.mark.parametrize("member", [BOOSTED, LGBM, scaled(SVC())], ids=name)
def test_one_calibrator_of_a_score_stays_additive(member, method):
    inner = fit(member, "binary")
    model = fit(Calibrated(FrozenEstimator(inner), method=method), "binary")
    check(model)
    assert sq.read_model(model).link == Sigmoid()
    result, own = sq.explain(model, ROWS), sq.explain(inner, ROWS)
    assert_allclose(Sigmoid()(result.outputs), model.predict_proba(ROWS)[:, 1])
    assert_allclose(result.values, own.values * result.values.sum() / own.values.sum(), atol=1e-12)


def test_calibration_of_scores_beyond_the_limit_on_probabilities():
    inner = fit(LOGISTIC, "binary")
    inner.coef_ *= 40
    model = fit(Calibrated(FrozenEstimator(inner)), "binary")
    rows = FRAME[:40][inner.decision_function(FRAME[:40]) < -40]
    result = sq.explain(model, rows, BACKGROUND, output="response")
    assert_allclose(result.outputs, model.predict_proba(rows)[:, 1], atol=1e-9)
    assert sq.explain(model, rows, BACKGROUND).scale == "calibrated log-odds"


@pytest.mark.parametrize("method", METHODS[:2])
def test_a_fold_that_missed_a_class(method):
    labels = np.where(np.arange(150) >= 140, "a0", TARGETS["three"])
    folds = [(np.arange(75), np.arange(75, 150)), (np.arange(75, 150), np.arange(150))]
    check(Calibrated(BOOSTED, method=method, cv=folds).fit(FRAME, labels))


CLASSIFIERS = {
    "machine": MACHINE,
    "linear machine": SVC(kernel="linear", probability=True, random_state=0),
    "huber": lm.SGDClassifier(loss="modified_huber", alpha=0.1, random_state=0),
    "soft": en.VotingClassifier(
        named(FOREST, XGB, "drop", scaled(MACHINE), LOGISTIC),
        voting="soft",
        weights=[1, 2, 9, 3, 4],
    ),
    "hard": en.VotingClassifier(
        named(FOREST, LGBM, scaled(SVC()), RFE(LinearSVC())), weights=[0.1, 0.2, 0.3, 0.2]
    ),
    "hard nested": en.VotingClassifier(
        named(
            en.VotingClassifier(named(FOREST, BOOSTED)),
            en.BaggingClassifier(BOOSTED, **SMALL),
            SVC(break_ties=True),
            en.StackingClassifier(named(FOREST), FOREST, cv=2),
            en.StackingClassifier(named(BOOSTED), cv=2),
        )
    ),
    "bagged boosters": en.BaggingClassifier(XGB, max_features=3, **SMALL),
    "bagged logistic": en.BaggingClassifier(LOGISTIC, bootstrap_features=True, **SMALL),
    "bagged votes": en.BaggingClassifier(SVC(), **SMALL),
    "rest machines": OneVsRestClassifier(MACHINE),
    "rest calibrated": OneVsRestClassifier(Calibrated(LOGISTIC, cv=2)),
    "stack": en.StackingClassifier(named(FOREST, "drop", XGB, SVC()), cv=2),
    "stack of forests": en.StackingClassifier(named(FOREST, FOREST), cv=2, passthrough=True),
    "stack of scores": en.StackingClassifier(
        named(BOOSTED, scaled(SVC()), LOGISTIC), cv=2, stack_method="decision_function"
    ),
    "stack of labels": en.StackingClassifier(named(FOREST, LGBM), cv=2, stack_method="predict"),
    "stack under a forest": en.StackingClassifier(
        named(FOREST, LOGISTIC), FOREST, cv=2, passthrough=True
    ),
    "stack under neighbours": en.StackingClassifier(named(LOGISTIC), KNeighborsClassifier(), cv=2),
    "nest": scaled(
        Calibrated(
            en.StackingClassifier(
                named(GridSearchCV(scaled(LOGISTIC), {}, cv=2), Calibrated(LGBM, cv=2)),
                LOGISTIC,
                cv=2,
            ),
            cv=2,
        )
    ),
}


@pytest.mark.parametrize("target", ["binary", "three"])
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_classifiers(kind, target):
    model = fit(CLASSIFIERS[kind], target)
    explainer = check(model)
    assert explainer.output_names == list(model.classes_[1 if target == "binary" else 0 :])
    twin = pickle.loads(pickle.dumps(explainer))
    assert_allclose(twin.predict(pl.from_pandas(ROWS)), explainer.predict(ROWS), atol=1e-12)


def test_one_vs_rest_forests_that_all_say_no():
    model = fit(OneVsRestClassifier(clone(FOREST).set_params(n_estimators=2)), "three")
    check(model, lambda rows: np.nan_to_num(model.predict_proba(rows)))


def test_several_targets_with_several_classes():
    model = fit(MultiOutputClassifier(LOGISTIC), "two labels")
    check(model, lambda rows: flat(model.predict_proba(rows))[:, [0, 1, 2, 4]])


@pytest.mark.parametrize(
    "member",
    [
        FixedThresholdClassifier(FOREST, threshold=0.25),
        FixedThresholdClassifier(scaled(SVC()), threshold=0.4, pos_label=0),
        scaled(TunedThresholdClassifierCV(scaled(LOGISTIC), cv=2, thresholds=7)),
    ],
)
def test_a_vote_follows_the_member_s_threshold(member):
    check(fit(en.VotingClassifier(named(member)), "bit"))


@pytest.mark.parametrize("final", [lm.RidgeClassifier(), SVC()], ids=name)
def test_a_stack_without_probabilities_gives_its_scores(final):
    model = fit(en.StackingClassifier(named(LOGISTIC, FOREST), final, cv=2), "three")
    check(model, model.decision_function, output="raw")


def test_the_drop_in_leaves_heads_to_the_explainer():
    model = fit(en.BaggingClassifier(BOOSTED, **SMALL), "binary")
    with pytest.raises(sq.UnsupportedModelError, match=r"sq\.Explainer"):
        sq.TreeExplainer(model, BACKGROUND, model_output="probability")


def test_a_loss():
    model, y = fit(MACHINE, "binary"), TARGETS["binary"][:2]
    result = sq.explain(model, ROWS, BACKGROUND, output="log_loss", y=y)
    assert_allclose(result.outputs, -np.log(model.predict_proba(ROWS)[[0, 1], 1 * (y == "yes")]))


ADDITIVE = [
    en.StackingRegressor(named(TREE, "drop", scaled(TREES)), cv=2),
    Transformed(TREES, transformer=pp.StandardScaler()),
    Transformed(SVR(), transformer=make_pipeline(pp.RobustScaler(), pp.MinMaxScaler())),
    Transformed(TREE, func=lambda y: y / 1000, inverse_func=lambda y: y * 1000),
    Transformed(TREE),
]
BENT = [
    en.StackingRegressor(named(TREE, lm.Ridge(), lm.PoissonRegressor()), cv=2, passthrough=True),
    en.StackingRegressor(named(TREE, COUNTS), lm.PoissonRegressor(), cv=2),
    en.StackingRegressor(named(TREE, SVR()), lm.GammaRegressor(), cv=2),
    en.StackingRegressor(named(TREE, COUNTS), KNeighborsRegressor(), cv=2, passthrough=True),
    en.VotingRegressor(named(TREE, COUNTS, lm.PoissonRegressor())),
    en.BaggingRegressor(COUNTS, **SMALL),
    en.AdaBoostRegressor(n_estimators=9, random_state=0),
    en.AdaBoostRegressor(lm.Ridge(), **SMALL),
    Transformed(TREES, func=np.log, inverse_func=np.exp),
    Transformed(scaled(lm.Ridge()), func=np.log, inverse_func=np.exp),
    Transformed(XGBRegressor(n_jobs=1, **SMALL), func=np.log1p, inverse_func=np.expm1),
    Transformed(COUNTS, func=np.sqrt, inverse_func=np.square),
    Transformed(TREE, transformer=pp.PowerTransformer(copy=False)),
    Transformed(TREE, transformer=pp.QuantileTransformer(n_quantiles=20)),
]


@pytest.mark.parametrize("model", ADDITIVE + BENT, ids=name)
def test_regressors(model):
    check(clone(model).fit(FRAME, TARGETS["positive"].copy()))


@pytest.mark.parametrize("model", ADDITIVE, ids=name)
def test_an_affine_head_needs_no_background(model):
    model = fit(model, "positive")
    result = sq.explain(model, ROWS)
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(ROWS))


@pytest.mark.parametrize("transformer", [pp.StandardScaler(), pp.PowerTransformer()], ids=name)
def test_several_transformed_targets(transformer):
    check(fit(Transformed(TREE, transformer=transformer), "two reals"))


def test_the_raw_output_of_a_transformed_target():
    model = fit(Transformed(TREES, func=np.log, inverse_func=np.exp), "positive")
    assert_allclose(sq.explain(model, ROWS).values, sq.explain(model.regressor_, ROWS).values)


def test_missing_values_pass_through_to_the_final_estimator():
    frame = FRAME.mask(FRAME > 0.6)
    final = en.HistGradientBoostingRegressor(max_iter=9)
    model = fit(en.StackingRegressor(named(TREE), final, cv=2, passthrough=True), "real", frame)
    check(model, rows=frame[:4], background=frame[20:25])


def test_sparse_rows():
    rows = sparse.csr_array(FRAME.clip(lower=0).to_numpy())
    stack = en.StackingClassifier(named(FOREST, LOGISTIC), cv=2, passthrough=True)
    for model in (Calibrated(LOGISTIC, cv=2), Calibrated(LinearSVC(), ensemble=False), stack):
        model = fit(model, "binary", rows)
        result = sq.explain(model, rows[:3], rows[20:25], output="response")
        worth = twins.interventional_worth(
            own_function(model), rows[:3].toarray(), rows[20:25].toarray()
        )
        assert_allclose(result.values, twins.values(worth), atol=1e-9)


def test_later_edits_to_the_model_change_nothing():
    model = fit(CLASSIFIERS["stack under a forest"], "binary")
    explainer = sq.Explainer(model, BACKGROUND)
    before = explainer(ROWS).values
    model.final_estimator_.fit(np.zeros((2, 6)), [0, 1])
    model.estimators_[1].coef_ *= 2
    assert_allclose(explainer(ROWS).values, before)


def test_a_composite_of_models_with_different_columns():
    frequency = fit(COUNTS, "positive", FRAME[["c", "b b"]])
    severity = fit(scaled(lm.GammaRegressor()), "positive", FRAME[["a", "b b", "d"]])
    model = sq.Composite(np.multiply, frequency, severity)

    def premium(rows):
        return frequency.predict(rows[["c", "b b"]]) * severity.predict(rows[["a", "b b", "d"]])

    check(model, premium)
    assert_allclose(model.predict(pl.from_pandas(ROWS)), premium(ROWS))
    with pytest.raises(ValueError, match="needs a background"):
        sq.explain(model, ROWS)


def test_a_composite_of_a_classifier_a_file_and_a_composite(tmp_path):
    default, counts, tree = fit(LGBM, "binary"), fit(COUNTS, "positive"), fit(TREE, "real")
    counts.booster_.save_model(tmp_path / "counts.txt")
    inner = sq.Composite(np.maximum, tmp_path / "counts.txt", tree)
    model = sq.Composite(lambda p, size: p * size[:, None], default, inner)

    def function(rows):
        size = np.maximum(counts.predict(rows), tree.predict(rows))
        return default.predict_proba(rows) * size[:, None]

    check(model, function)
    assert_allclose(model.predict(ROWS), function(ROWS))


@pytest.mark.parametrize("loss", ["Poisson", "LogLinQuantile"])
def test_a_composite_takes_what_catboost_predicts(loss):
    options = {"depth": 2, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
    member = fit(CatBoostRegressor(3, loss_function=loss, **options), "positive")
    check(sq.Composite(np.negative, member), lambda rows: -member.predict(rows))


@pytest.mark.parametrize("function", [np.add, np.subtract, operator.sub])
def test_a_sum_or_difference_needs_no_background(function):
    first, second = fit(TREE, "real"), fit(TREES, "positive")
    expected = function(sq.explain(first, ROWS).values, sq.explain(second, ROWS).values)
    assert_allclose(sq.explain(sq.Composite(function, first, second), ROWS).values, expected)


def test_a_composite_of_forms_predicts_without_a_library():
    form = sq.ProductModel(np.zeros((1, 4)), [2.0])
    expected = 2 * np.exp(-(ROWS.to_numpy() ** 2).sum(axis=1))
    assert_allclose(sq.Composite(np.multiply, form, form).predict(ROWS), expected**2)


def test_bad_composites():
    tree, unnamed = fit(TREE, "real"), fit(TREE, "real", FRAME.to_numpy()[:, :2])
    for parts, message in [
        ((tree, tree), "function first"),
        ((np.add,), "at least one model"),
        ((np.multiply, tree, tree, tree), "takes 2 arrays"),
        ((np.multiply, tree, fit(LOGISTIC, "binary")), r"p\[:, 1\]"),
        ((np.sum, tree), "must return shape"),
        ((lambda a: a - a.mean(), tree), "other rows"),
        ((np.add, tree, unnamed), "Model 2 of this Composite has no column names"),
        ((np.add, tree, TREE), "not fitted"),
        ((np.negative, fit(SVC(), "binary")), "not numbers"),
        ((np.add, tree, fit(KNeighborsRegressor(), "real")), "no reader"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sq.read_model(sq.Composite(*parts))
