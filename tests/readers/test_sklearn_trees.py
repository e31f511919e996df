import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import ensemble as en
from sklearn import tree as tr
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

import shapquad as sq
from shapquad.data import as_table
from shapquad.errors import AdditivityError, UnsupportedModelError
from shapquad.models.trees import used_columns
from tests import twins
from tests.readers.sklearn_checks import TARGETS, X, check

SMALL = {"n_estimators": 4, "random_state": 0}
FEW = {"max_iter": 4, "min_samples_leaf": 3, "max_leaf_nodes": 8, "random_state": 0}
HAS_CATEGORIES = "categorical_features" in tr.DecisionTreeRegressor().get_params()
REGRESSORS = [
    tr.DecisionTreeRegressor(random_state=0),
    tr.ExtraTreeRegressor(random_state=0),
    en.RandomForestRegressor(**SMALL),
    en.ExtraTreesRegressor(**SMALL),
]
CLASSIFIERS = [
    tr.DecisionTreeClassifier(random_state=0),
    tr.ExtraTreeClassifier(random_state=0),
    en.RandomForestClassifier(class_weight="balanced", **SMALL),
    en.ExtraTreesClassifier(**SMALL),
]
BOOSTED = [en.GradientBoostingRegressor(**SMALL), en.HistGradientBoostingRegressor(**FEW)]


def fit(model, target, rows=X):
    return clone(model).fit(rows, TARGETS[target])


def raw_output(model, rows):
    for method in ("decision_function", "predict_proba", "predict"):
        if hasattr(model, method):
            return getattr(model, method)(rows)


@pytest.mark.parametrize("target", ["real", "two reals"])
@pytest.mark.parametrize("model", REGRESSORS, ids=str)
def test_regression_trees_and_forests(model, target):
    model = fit(model, target)
    check(model, X[:20] + 0.1, model.predict(X[:20] + 0.1), model.predict(X[:20] + 0.1))


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("binary", ("no", "yes")),
        ("three", ("a", "b", "c")),
        ("two labels", ("y0=0", "y0=1", "y0=2", "y1=0", "y1=1")),
    ],
)
@pytest.mark.parametrize("model", CLASSIFIERS, ids=str)
def test_classification_trees_and_forests(model, target, names):
    model = fit(model, target)
    probabilities = model.predict_proba(X[:20] + 0.1)
    assert check(model, X[:20] + 0.1, probabilities, probabilities).output_names == names


@pytest.mark.parametrize(
    ("model", "target"),
    [
        *[
            (en.GradientBoostingRegressor(loss=loss, **SMALL), "real")
            for loss in ("squared_error", "absolute_error", "huber", "quantile")
        ],
        (en.GradientBoostingRegressor(init="zero", subsample=0.5, **SMALL), "real"),
        (en.GradientBoostingRegressor(init=DummyRegressor(strategy="median"), **SMALL), "real"),
        (en.GradientBoostingRegressor(n_iter_no_change=1, tol=0.05, random_state=0), "real"),
        (en.HistGradientBoostingRegressor(loss="quantile", quantile=0.8, **FEW), "real"),
        (en.HistGradientBoostingRegressor(early_stopping=True, n_iter_no_change=1, tol=1), "real"),
        (en.HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=1000), "real"),
    ],
    ids=str,
)
def test_boosted_regression(model, target):
    model = fit(model, target)
    check(model, X[:20], model.predict(X[:20]), model.predict(X[:20]))


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_log_links(loss):
    model = fit(en.HistGradientBoostingRegressor(loss=loss, **FEW), "positive")
    check(model, X[:20], np.log(model.predict(X[:20])), model.predict(X[:20]))


@pytest.mark.parametrize(
    ("model", "target"),
    [
        *[
            (model, target)
            for target in ("binary", "three")
            for model in (
                en.GradientBoostingClassifier(**SMALL),
                en.GradientBoostingClassifier(init="zero", **SMALL),
                en.GradientBoostingClassifier(init=DummyClassifier(strategy="uniform"), **SMALL),
                en.HistGradientBoostingClassifier(**FEW),
                en.AdaBoostClassifier(**SMALL),
                en.AdaBoostClassifier(tr.ExtraTreeClassifier(max_depth=3), **SMALL),
                en.AdaBoostClassifier(tr.DecisionTreeClassifier(), **SMALL),  # stops after one
            )
        ],
        (en.GradientBoostingClassifier(loss="exponential", **SMALL), "binary"),
    ],
    ids=str,
)
def test_boosted_classification(model, target):
    model = fit(model, target)
    probabilities = model.predict_proba(X[:20])
    response = probabilities[:, 1] if target == "binary" else probabilities
    reading = check(model, X[:20], model.decision_function(X[:20]), response)
    assert reading.classes == tuple(model.classes_)
    assert reading.output_names == (("yes",) if target == "binary" else ("a", "b", "c"))


@pytest.mark.parametrize(
    "options",
    [{}, {"max_features": 2, "contamination": 0.1}, {"max_samples": 2}, {"max_samples": 1}],
)
def test_isolation_forest(options):
    model = en.IsolationForest(**options, **SMALL).fit(X)
    rows = X[:20].copy()
    rows[0, :2], rows[1, 1:] = np.inf, np.nan
    check(model, rows, twins.predict(model, rows), model.decision_function(rows))
    with pytest.raises(ValueError, match="dense array"):  # releases differ on where these go
        twins.predict(model, sparse.csr_array(rows))


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (REGRESSORS[2], "two reals"),
        (CLASSIFIERS[2], "three"),
        *[(model, "real") for model in BOOSTED],
        (en.IsolationForest(max_features=3, **SMALL), "real"),
    ],
    ids=str,
)
def test_covers_give_the_values_of_shap(model, target):
    shap = pytest.importorskip("shap")
    model = clone(model).fit(X, TARGETS[target], sample_weight=1.0 + np.arange(len(X)) % 3)
    theirs = shap.TreeExplainer(model).shap_values(X[:3], check_additivity=False)
    ours = twins.values(twins.path_dependent_worth(model, X[:3]))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("shift", [0.0, 1.7e9])
@pytest.mark.parametrize("model", [*REGRESSORS[1:3], *BOOSTED], ids=str)
def test_rows_on_and_next_to_thresholds(model, shift):
    model = fit(model, "real", X * 1000 + shift)
    reading = sq.read_model(model)
    rows = []
    for node in np.flatnonzero(reading.form.left >= 0)[:10]:
        at = reading.form.threshold[node]
        for value in (at, np.float32(at)):
            for near in (np.nextafter(value, -np.inf), value, np.nextafter(value, np.inf)):
                rows.append(X[len(rows)] * 1000 + shift)
                rows[-1][reading.sources[reading.form.feature[node]]] = near
    check(model, np.array(rows), model.predict(rows))


@given(
    model=st.sampled_from([*REGRESSORS, BOOSTED[1]]),
    missing_share=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 1000),
)
def test_missing_values_seen_in_training_or_not(model, missing_share, seed):
    chance = np.random.default_rng(seed).random((2, 40, 4))
    rows = np.where(chance[0] < missing_share, np.nan, X[:40])
    model = clone(model).fit(rows, TARGETS["real"][:40] + 5 * np.isnan(rows[:, 0]))
    rows = np.where(chance[1] < 0.4, np.nan, X[40:80])[:10]
    check(model, rows, model.predict(rows))


CONTAINERS = {
    "array": lambda frame: frame.to_numpy(),
    "objects": lambda frame: frame.to_numpy(object),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "pyarrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}


def test_wide_sparse_rows_are_encoded_narrowly():
    rows = sparse.random_array((150, 50_000), density=0.001, format="csr", rng=0)
    model = fit(tr.DecisionTreeRegressor(max_depth=6), "real", rows)
    rows.indices, rows.indptr = rows.indices.astype(np.int64), rows.indptr.astype(np.int64)
    reading = check(model, rows[:5], model.predict(rows[:5].toarray()))
    assert reading.encode(as_table(rows)).shape[1] < 64


@given(st.lists(st.tuples(st.integers(0, 6) | st.just(2**31 - 1), st.booleans()), max_size=20))
def test_only_the_columns_that_splits_read_are_kept(nodes):
    feature, is_split = np.array(nodes, np.int32).reshape(-1, 2).T
    sources, renumbered = used_columns(feature, is_split == 1)
    assert sources.tolist() == sorted({column for column, splits in nodes if splits})
    assert (sources[renumbered[is_split == 1]] == feature[is_split == 1]).all()
    assert not renumbered[is_split == 0].any()
    own = feature.astype(np.int64)
    assert used_columns(own, is_split == 1, scratch=own)[1].tolist() == renumbered.tolist()


def labelled_rows(n_levels=40):
    rng = np.random.default_rng(1)
    level, size = rng.integers(n_levels, size=400), rng.integers(5, size=400)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=400),
            "town": pd.Categorical([f"t{i}" if i else None for i in level]),
            "z": rng.normal(size=400),
            "size": size * 7 - 10,
        }
    )
    return frame, frame["x"] + 3 * np.sin(level * 5) + 2 * (size % 2)


def with_categories(model):
    if not HAS_CATEGORIES and not isinstance(model, en.HistGradientBoostingRegressor):
        pytest.skip("scikit-learn's trees take categories from 1.10")
    return clone(model).set_params(categorical_features=[1, 3])


@pytest.mark.filterwarnings("ignore:X does not have valid")  # from fitting a forest
@pytest.mark.parametrize("container", [lambda frame: frame, *CONTAINERS.values()])
@pytest.mark.parametrize("model", [*REGRESSORS[::3], REGRESSORS[2], BOOSTED[1]], ids=str)
def test_labels_are_recoded_as_the_model_recodes_them(model, container):
    frame, y = labelled_rows()
    model = with_categories(model).fit(frame, y)
    rows = frame[:40].astype({"town": object})
    rows.loc[:3, "town"], rows.loc[2:6, "size"], rows.loc[8, "town"] = "unseen", -99, np.nan
    expected = model.predict(rows)
    levels = sorted(rows["town"].dropna().unique(), reverse=True)
    reading = check(model, container(rows.astype({"town": pd.CategoricalDtype(levels)})), expected)
    assert len(reading.form.categories.nodes)


@pytest.mark.filterwarnings("ignore:X does not have valid")
def test_hash_splits_take_more_labels_than_a_bit_set():
    frame, y = labelled_rows(n_levels=3000)
    model = with_categories(REGRESSORS[3]).fit(frame, y)
    assert frame["town"].nunique() > 256
    check(model, frame[:30], model.predict(frame[:30]))


def test_none_is_a_label_where_training_had_it():
    frame, y = labelled_rows(n_levels=6)
    rows = frame.to_numpy(object)
    rows[pd.isna(rows)] = None
    model = with_categories(BOOSTED[1]).fit(rows, y + 9 * frame["town"].isna())
    rows = rows[frame["town"].isna()][:10]
    rows[:5, 1] = np.nan
    check(model, rows, model.predict(rows))


def test_long_nullable_labels_are_rounded_as_the_model_rounds_them():
    codes = np.arange(90) % 3
    frame = pd.DataFrame({"id": pd.array(2**60 + 1 + 4096 * codes, "Int64")})
    frame.loc[::7, "id"] = pd.NA
    model = en.HistGradientBoostingRegressor(max_iter=3, categorical_features=[0])
    model.set_params(min_samples_leaf=2).fit(frame, codes)
    check(model, frame, model.predict(frame))


def test_adaboost_over_trees_with_categories():
    frame, y = labelled_rows()
    stump = with_categories(tr.DecisionTreeClassifier(max_depth=2))
    frame["town"] = frame["town"].cat.codes * 2
    model = en.AdaBoostClassifier(stump, **SMALL).fit(frame, y > 1)
    check(model, frame[:30], model.decision_function(frame[:30]))
    with pytest.raises(ValueError, match=r"missing values .* 'town'"):
        twins.predict(model, frame.assign(town=np.nan))


def test_codes_in_place_of_labels_are_refused():
    frame, y = labelled_rows()
    model = with_categories(BOOSTED[1]).fit(frame, y)
    with pytest.raises(ValueError, match="'town', which now holds numbers"):
        twins.predict(model, frame.assign(town=frame["town"].cat.codes))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e39])
@pytest.mark.parametrize(
    "model",
    [CLASSIFIERS[2], en.AdaBoostClassifier(**SMALL), en.GradientBoostingClassifier(**SMALL)],
    ids=str,
)
def test_rows_are_refused_where_the_library_refuses_them(model, value, container):
    rows = np.column_stack([X, np.zeros(len(X))])  # no tree reads the last column
    model = fit(model, "binary", rows)
    rows[-1, -1] = value
    rows = container(rows)
    if np.isnan(value) and container is np.array and isinstance(model, en.RandomForestClassifier):
        check(model, rows[-2:], model.predict_proba(rows[-2:]))
        return
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        model.predict(rows)
    with pytest.raises(ValueError, match=r"cannot predict for .*column 4"):
        sq.read_model(model).encode(as_table(rows))


def test_histogram_boosting_compares_infinity():
    model = fit(BOOSTED[1], "real")
    rows = np.where(np.abs(X[:20]) > 1, X[:20] * np.inf, X[:20])
    check(model, rows, model.predict(rows))


@pytest.mark.parametrize("warm_start", [False, True])
@pytest.mark.parametrize("model", [REGRESSORS[2], CLASSIFIERS[3], *BOOSTED], ids=str)
def test_a_reading_is_quiet_and_outlives_a_refit(model, warm_start, capfd):
    target = "binary" if is_classifier(model) else "real"
    model = fit(model, target)
    before = raw_output(model, X[:5])
    reading = sq.read_model(model.set_params(verbose=2))
    size = "max_iter" if "max_iter" in model.get_params() else "n_estimators"
    model.set_params(verbose=0, warm_start=warm_start, **{size: 7}).fit(X[::-1], TARGETS[target])
    check(reading, X[:5], before)
    assert capfd.readouterr() == ("", "")


class Doubled(en.RandomForestRegressor):
    def predict(self, X):
        return 2 * super().predict(X)


class Renamed(en.RandomForestRegressor):
    pass


class HomeMade(BaseEstimator):
    def fit(self, X, y):
        return self


def test_a_subclass_that_predicts_like_its_parent_is_read():
    model = fit(Renamed(**SMALL), "real")
    check(model, X[:5], model.predict(X[:5]))


@pytest.mark.parametrize(
    ("model", "target", "reason"),
    [
        (Doubled(**SMALL), "real", "replaces the predict method"),
        (HomeMade(), "real", "no reader"),
        (en.RandomTreesEmbedding(**SMALL), "real", "no reader"),
        (en.AdaBoostClassifier(LogisticRegression(), **SMALL), "binary", "each LogisticRegression"),
        (en.GradientBoostingRegressor(init=LinearRegression(), **SMALL), "real", "on the row"),
    ],
)
def test_refusals(model, target, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        sq.read_model(fit(model, target))


@pytest.mark.parametrize("model", [*REGRESSORS, *BOOSTED, en.IsolationForest()], ids=str)
def test_unfitted_models_are_refused(model):
    with pytest.raises(ValueError, match="not fitted yet"):
        sq.read_model(model)


def test_a_tree_of_depth_200_on_sparse_rows():
    rows = sparse.eye_array(220, format="csr")
    model = tr.DecisionTreeRegressor(random_state=0).fit(rows, np.arange(220.0))
    assert model.get_depth() >= 200
    check(model, rows[::20], model.predict(rows[::20]), atol=1e-9)


def test_a_refused_row_is_found_among_many():
    rows = np.tile(X, (20, 1))
    rows[1234, 2] = np.nan
    with pytest.raises(ValueError, match=r"missing values .* column 2"):
        sq.explain(fit(BOOSTED[0], "real"), rows)


def test_the_guard_catches_a_subclass_that_changes_its_input():
    class Shifted(en.RandomForestRegressor):
        def _validate_X_predict(self, X):
            return super()._validate_X_predict(X + 1)

    with pytest.raises(AdditivityError):
        sq.explain(fit(Shifted(**SMALL), "real"), X[:5])
