from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn import ensemble as en
from sklearn import model_selection as ms
from sklearn import multioutput as mo
from sklearn.base import clone
from sklearn.feature_selection import RFE, RFECV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import PoissonRegressor, RANSACRegressor
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import SelfTrainingClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBRegressor

import shapquad as sq
from shapquad.errors import UnsupportedModelError
from shapquad.models.links import NoResponse
from shapquad.readers.common.combining import add_readings
from shapquad.releases import is_before
from tests import twins
from tests.readers.sklearn_checks import FRAME, TARGETS, X, check, flat

SMALL = {"n_estimators": 3, "random_state": 0}
TREE = DecisionTreeRegressor(max_depth=4, random_state=0)
TREE_CLASSIFIER = DecisionTreeClassifier(max_depth=4, random_state=0)
FOREST = en.RandomForestRegressor(max_depth=4, **SMALL)
FOREST_CLASSIFIER = en.RandomForestClassifier(max_depth=4, **SMALL)
BOOSTED_CLASSIFIER = en.GradientBoostingClassifier(**SMALL)
POISSON = en.HistGradientBoostingRegressor(loss="poisson", max_iter=3)
XGB = XGBRegressor(max_depth=3, n_jobs=1, **SMALL)
LGBM = LGBMRegressor(verbose=-1, n_jobs=1, **SMALL)
ROWS = FRAME[:12] + 0.05
REPEATING = {"bootstrap_features": True, **SMALL}


def fit(model, target, rows=FRAME):
    return clone(model).fit(rows, TARGETS[target])


def shapley(model, rows=ROWS[:2], players=None):
    return twins.values(twins.path_dependent_worth(model, rows, players))


@pytest.mark.parametrize(
    ("member", "target"),
    [(TREE, "real"), (TREE, "two reals"), (FOREST, "two reals"), (XGB, "real"), (LGBM, "real")],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
@pytest.mark.parametrize("options", [SMALL, REPEATING, {"max_features": 2, **SMALL}], ids=str)
def test_bagged_regression(member, target, options):
    model = fit(en.BaggingRegressor(member, **options), target)
    reading = check(model, ROWS, model.predict(ROWS), atol=1e-6)
    assert reading.input_names == tuple(FRAME)


@pytest.mark.parametrize("member", [TREE, FOREST], ids=str)
def test_a_repeated_column_is_one_player(member):
    model = fit(en.BaggingRegressor(member, **REPEATING), "real", X)
    assert any(len(set(columns)) < 4 for columns in model.estimators_features_)
    expected = np.zeros((2, 4))
    for estimator, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        values = shapley(estimator, X[:2, columns], columns)
        expected[:, : values.shape[1]] += values / 3
    np.testing.assert_allclose(shapley(model, X[:2]), expected, atol=1e-12)


def test_bagged_members_read_sparse_rows_by_their_own_rules():
    rows = sparse.csr_array(X.clip(0))
    model = fit(en.BaggingRegressor(XGB, **REPEATING), "real", rows)
    check(model, rows[:10], model.predict(rows[:10]), atol=1e-6)


@pytest.mark.parametrize("member", [TREE_CLASSIFIER, FOREST_CLASSIFIER], ids=str)
def test_bagged_members_that_missed_a_class(member):
    model = fit(en.BaggingClassifier(member, **SMALL), "three")
    # Bagging resamples by weight where it can, and members then keep every class.
    kept = TARGETS["three"] != "b"
    codes = np.searchsorted(model.classes_, TARGETS["three"])
    model.estimators_[1] = clone(member).fit(X[kept][:, model.estimators_features_[1]], codes[kept])
    reading = check(model, ROWS, model.predict_proba(ROWS), model.predict_proba(ROWS))
    assert reading.output_names == ("a", "b", "c")


@pytest.mark.parametrize("target", ["binary", "three"])
def test_bagged_boosters_are_read_on_their_decision_function(target):
    model = fit(en.BaggingClassifier(BOOSTED_CLASSIFIER, **REPEATING), target)
    assert isinstance(check(model, ROWS, model.decision_function(ROWS)).link, NoResponse)


def test_voting_over_four_libraries_and_a_pipeline():
    members = [
        ("lightgbm", LGBM),
        ("gone", "drop"),
        ("xgboost", XGB),
        ("catboost", CatBoostRegressor(3, depth=2, verbose=0, allow_writing_files=False)),
        ("pipeline", make_pipeline(StandardScaler(), FOREST)),
    ]
    model = fit(en.VotingRegressor(members, weights=[1, 9, 2, 3, 4]), "real")
    for rows in (ROWS, pl.from_pandas(ROWS), ROWS.to_numpy()):
        reading = check(model, rows, model.predict(ROWS), atol=1e-6)
    assert reading.precision == np.float32
    assert tuple(map(reading.inputs.spell_name, FRAME)) == reading.input_names
    expected = np.average([shapley(e) for e in model.estimators_], axis=0, weights=[1, 2, 3, 4])
    np.testing.assert_allclose(shapley(model), expected, atol=1e-12)


@pytest.mark.parametrize("target", ["binary", "three"])
def test_soft_voting(target):
    members = [("tree", TREE_CLASSIFIER), ("forest", FOREST_CLASSIFIER)]
    model = fit(en.VotingClassifier(members, voting="soft", weights=[0.5, 2]), target)
    reading = check(model, ROWS, model.predict_proba(ROWS), model.predict_proba(ROWS))
    assert reading.output_names == tuple(model.classes_)


@pytest.mark.skipif(is_before("xgboost", "3.1"), reason="XGBoost keeps no labels")
def test_members_keep_their_own_categories():
    frame = FRAME.assign(d=np.array(list("pqrs"))[TARGETS["three codes"]]).astype({"d": "category"})
    members = [
        ("histogram", en.HistGradientBoostingRegressor(max_iter=3)),
        ("xgboost", clone(XGB).set_params(enable_categorical=True)),
        ("lightgbm", LGBM),
    ]
    model = fit(en.VotingRegressor(members), "real", frame)
    check(model, pl.from_pandas(frame[:20]), model.predict(frame[:20]), atol=1e-6)


def test_multi_output_regression_keeps_scalar_leaves():
    model = fit(mo.MultiOutputRegressor(XGB), "two reals")
    reading = check(model, ROWS, model.predict(ROWS), model.predict(ROWS), atol=1e-6)
    assert reading.form.value.shape[1] == 1
    expected = np.stack([shapley(estimator) for estimator in model.estimators_], axis=-1)
    np.testing.assert_allclose(shapley(model), expected, atol=1e-12)


def test_multi_output_regression_keeps_the_link():
    model = mo.MultiOutputRegressor(POISSON).fit(FRAME, np.exp(TARGETS["two reals"] / 3))
    check(model, ROWS, np.log(model.predict(ROWS)), model.predict(ROWS))


def test_multi_output_forest_classifiers():
    model = fit(mo.MultiOutputClassifier(FOREST_CLASSIFIER), "two labels")
    reading = check(model, ROWS, model.predict_proba(ROWS), model.predict_proba(ROWS))
    assert reading.output_names == ("y0=0", "y0=1", "y0=2", "y1=0", "y1=1")


def test_multi_output_boosted_classifiers():
    model = fit(mo.MultiOutputClassifier(BOOSTED_CLASSIFIER), "two labels")
    raw = [estimator.decision_function(ROWS) for estimator in model.estimators_]
    reading = check(model, ROWS, raw)
    assert isinstance(reading.link, NoResponse)
    assert reading.output_names == ("y0=0", "y0=1", "y0=2", "y1=1")


@pytest.mark.filterwarnings("ignore:Label not")
@pytest.mark.parametrize("target", ["binary", "three", "tags"])
@pytest.mark.parametrize(
    "member",
    [FOREST_CLASSIFIER, BOOSTED_CLASSIFIER, LGBMClassifier(verbose=-1, n_jobs=1, **SMALL)],
    ids=lambda member: type(member).__name__,
)
def test_one_vs_rest(member, target):
    model = fit(OneVsRestClassifier(member), target)
    raw = (
        model.decision_function(ROWS)
        if member is BOOSTED_CLASSIFIER
        else twins.predict(model, ROWS)
    )
    probabilities = model.predict_proba(ROWS)
    if member is FOREST_CLASSIFIER and target == "three":
        reading = check(model, ROWS, [e.predict_proba(ROWS)[:, 1] for e in model.estimators_])
        assert isinstance(reading.link, NoResponse)
    else:
        reading = check(model, ROWS, raw, probabilities if raw.ndim == 2 else probabilities[:, 1])
    assert reading.output_names[-1] == model.classes_[-1]


@pytest.mark.parametrize(
    "model",
    [
        ms.GridSearchCV(TREE, {"max_depth": [1, 3]}, cv=2),
        ms.RandomizedSearchCV(XGB, {"max_depth": [1, 3]}, n_iter=2, cv=2),
        RFE(FOREST, n_features_to_select=2),
        RFECV(TREE, cv=2),
        RANSACRegressor(TREE, min_samples=50, max_trials=2, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_regressors_that_delegate(model):
    model = fit(model, "real", FRAME.iloc[:, ::-1])
    rows = ROWS.iloc[:, ::-1]
    for wrapper in (model, FrozenEstimator(model)):
        assert check(wrapper, rows, model.predict(rows), atol=1e-6).input_names == tuple(rows)


@pytest.mark.filterwarnings("ignore:y contains no unlabeled")
@pytest.mark.parametrize(
    "model",
    [
        ms.TunedThresholdClassifierCV(FOREST_CLASSIFIER, cv=2, thresholds=3),
        ms.FixedThresholdClassifier(FOREST_CLASSIFIER, threshold=0.2),
        SelfTrainingClassifier(FOREST_CLASSIFIER),
    ],
    ids=lambda model: type(model).__name__,
)
def test_classifiers_that_delegate(model):
    model = fit(model, "bit")
    check(model, ROWS, model.predict_proba(ROWS))


def test_a_fixed_threshold_needs_only_its_estimator_fitted():
    model = ms.FixedThresholdClassifier(fit(FOREST_CLASSIFIER, "bit"))
    check(model, ROWS, model.predict_proba(ROWS))


def test_members_that_combine_the_same_inputs_share_a_player():
    reading = sq.read_model(fit(DecisionTreeRegressor(max_depth=1), "real"))
    members = [
        replace(
            reading,
            inputs=replace(reading.inputs, sources=np.array([source]), combinations=combinations),
        )
        for source, combinations in [(4, ((0, 1),)), (5, ((2, 3), (0, 1))), (4, ((2, 3),))]
    ]
    total = add_readings(members, [np.ones((1, 1))] * 3, has_output_axis=False)
    assert total.inputs.combinations == ((0, 1), (2, 3))
    assert total.sources.tolist() == [4, 4, 5]


@pytest.mark.parametrize(
    ("model", "target", "reason"),
    [
        (
            OneVsRestClassifier(LGBMClassifier(objective="multiclass", num_class=2, verbose=-1)),
            "three",
            "binary objective",
        ),
        (mo.RegressorChain(TREE), "two reals", "earlier ones"),
        (OneVsOneClassifier(TREE_CLASSIFIER), "three", "votes"),
        (ms.GridSearchCV(TREE, {"max_depth": [1]}, cv=2, refit=False), "real", "refit=True"),
    ],
)
def test_refusals(model, target, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        sq.read_model(fit(model, target))


@pytest.mark.parametrize(
    "model",
    [
        en.BaggingRegressor(),
        en.VotingRegressor([("a", TREE)]),
        mo.MultiOutputRegressor(TREE),
        ms.GridSearchCV(TREE, {}),
        ms.FixedThresholdClassifier(TREE_CLASSIFIER),
        FrozenEstimator(TREE),
        RFE(TREE),
    ],
)
def test_unfitted_wrappers_are_refused(model):
    with pytest.raises(ValueError, match="not fitted yet"):
        sq.read_model(model)


@pytest.mark.filterwarnings("ignore:Label not")
@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (OneVsRestClassifier(BOOSTED_CLASSIFIER), TARGETS["three"]),
        (OneVsRestClassifier(BOOSTED_CLASSIFIER), TARGETS["tags"]),
        (mo.MultiOutputClassifier(BOOSTED_CLASSIFIER), TARGETS["tags"][:, :2]),
    ],
)
def test_responses_sum_to_the_probabilities_of_several_members(model, labels):
    model = clone(model).fit(FRAME, labels)
    expected = model.predict_proba(ROWS)
    expected = flat(expected)[:, 1::2] if isinstance(expected, list) else expected
    explanation = sq.explain(model, ROWS, FRAME[20:30], output="response")
    total = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(total, expected, atol=1e-9)


def test_a_selected_model_need_not_be_a_tree():
    model = fit(RFE(PoissonRegressor(), n_features_to_select=2), "positive")
    worth = twins.interventional_worth(model.predict, ROWS[:3], FRAME[20:30])
    values = sq.explain(model, ROWS[:3], FRAME[20:30], output="response").values
    np.testing.assert_allclose(values, twins.values(worth), atol=1e-11)
