import multiprocessing
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost as xgb
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad.data import as_table
from shapquad.errors import UnsupportedModelError
from shapquad.models.links import NoResponse
from shapquad.readers.xgboost import with_missing
from shapquad.readers.xgboost.objectives import OBJECTIVES
from shapquad.releases import is_before
from tests import twins
from tests.readers.booster_checks import (
    CONTAINERS,
    LABEL_CONTAINERS,
    assert_explained,
    assert_kept_through,
    assert_label_refused,
    assert_read,
    assert_wrong_codes_show,
    codes,
    data_with,
    labelled_data,
    numeric_data,
    response,
    rows_at_thresholds,
    target,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(not used|deprecated|dart|updater)")

X, y = numeric_data()
ROWS = X[:25]
SMALL = {"n_estimators": 4, "max_depth": 3, "n_jobs": 1}
IS_NEW = tuple(map(int, xgb.__version__.split(".")[:2])) >= (3, 4)


def margin(model, rows):
    return model.predict(rows, output_margin=True)


@pytest.mark.parametrize(
    ("objective", "kind", "options"),
    [
        ("reg:squarederror", "real", {}),
        ("reg:squarederror", "two targets", {}),
        ("reg:squaredlogerror", "positive", {}),
        ("reg:squaredlog1perror", "positive", {}),
        ("reg:normal", "real", {}),
        ("reg:pseudohubererror", "real", {}),
        ("reg:absoluteerror", "real", {}),
        ("reg:quantileerror", "real", {"quantile_alpha": 0.3}),
        ("reg:expectileerror", "real", {"expectile_alpha": 0.3}),
        ("reg:logistic", "share", {}),
        ("reg:gamma", "positive", {}),
        ("reg:tweedie", "positive", {}),
        ("count:poisson", "positive", {}),
        ("survival:cox", "positive", {}),
        ("survival:aft", "positive", {}),
        ("binary:logistic", "binary", {}),
        ("binary:logistic", "binary", {"base_score": 0.9999}),
        ("binary:logistic", "two labels", {}),
        ("binary:logitraw", "binary", {}),
        ("multi:softprob", "classes", {"num_class": 3}),
        ("multi:softprob", "binary", {"num_class": 2}),
        ("rank:pairwise", "classes", {}),
        ("rank:ndcg", "classes", {}),
        ("rank:map", "binary", {}),
    ],
)
def test_objective_has_its_base_score_and_link(objective, kind, options):
    if "expectile" in objective and not IS_NEW:
        pytest.skip("this XGBoost has no expectiles")
    if objective in ("reg:normal", "reg:squaredlog1perror") and is_before("xgboost", "3.5"):
        pytest.skip("this XGBoost lacks the objective")
    labels = target(kind, y)
    bounds = {"label_lower_bound": labels, "label_upper_bound": labels}
    data = xgb.DMatrix(X, labels, **(bounds if "aft" in objective else {}))
    booster = xgb.train({"objective": objective, "max_depth": 3, **options}, data, 3)
    assert_read(booster, ROWS, booster.inplace_predict(ROWS, predict_type="margin"))
    np.testing.assert_allclose(response(booster, ROWS), booster.inplace_predict(ROWS), 1e-5, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "binary:hinge"},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.5, 0.8]},
        {"objective": "reg:expectileerror", "expectile_alpha": [0.2, 0.5, 0.8]},
    ],
)
def test_objective_without_a_response_still_has_a_margin(options):
    if "expectile_alpha" in options and not IS_NEW:
        pytest.skip("this XGBoost has no expectiles")
    booster = xgb.train(options, xgb.DMatrix(X, y > 0), 3)
    assert_read(booster, ROWS, booster.inplace_predict(ROWS, predict_type="margin"))
    assert isinstance(sq.read_model(booster).link, NoResponse)


def test_every_objective_of_the_installed_release_is_known():
    with pytest.raises(xgb.core.XGBoostError) as refusal:
        xgb.train({"objective": "none"}, xgb.DMatrix(X, y), 1)
    offered = set(re.findall(r"candidate: (\S+)", str(refusal.value)))
    assert "reg:gamma" in offered
    assert offered <= set(OBJECTIVES)


@pytest.mark.skipif(is_before("xgboost", "3.5"), reason="XGBoost lacks the objective")
def test_normal_outputs_are_the_mean_and_the_log_variance():
    model = xgb.XGBRegressor(objective="reg:normal", n_estimators=0).fit(X, y)
    explanation = sq.explain(model, ROWS)
    assert list(explanation.output_names) == ["mean", "log variance"]
    np.testing.assert_allclose(explanation.base_values[0], [y.mean(), np.log(y.var())], 1e-5)


@pytest.mark.parametrize("kind", ["binary", "two labels"])
def test_logitraw_response_is_what_each_object_predicts(kind, tmp_path):
    model = xgb.XGBClassifier(**SMALL, objective="binary:logitraw").fit(X, target(kind, y))
    model.save_model(tmp_path / "model.json")
    expected = model.predict_proba(ROWS)[:, 1 if kind == "binary" else slice(None)]
    for given in (model, tmp_path / "model.json"):
        found = sq.Explainer(given, X[-9:], output="response").predict(ROWS)
        np.testing.assert_allclose(found, expected, atol=1e-6)
    booster = model.get_booster()
    np.testing.assert_allclose(response(booster, ROWS), booster.inplace_predict(ROWS), atol=1e-6)


@pytest.mark.parametrize("objective", ["count:poisson", "reg:tweedie"])
def test_counts_that_are_all_zero(objective):
    model = xgb.XGBRegressor(**SMALL, objective=objective).fit(X, np.zeros(len(X)))
    if np.isfinite(margin(model, ROWS)).all():
        assert_read(model, ROWS, margin(model, ROWS))
        return
    with pytest.raises(UnsupportedModelError, match=r"base score is 0.*positive base_score"):
        sq.read_model(model)
    model.set_params(base_score=0.5).fit(X, np.zeros(len(X)))
    assert_read(model, ROWS, margin(model, ROWS))


@pytest.mark.parametrize("objective", ["count:poisson", "reg:tweedie", "reg:gamma", "survival:cox"])
def test_tiny_base_score_is_raised_only_where_xgboost_raises_it(objective):
    model = xgb.XGBRegressor(n_estimators=0, objective=objective, base_score=1e-9)
    model.fit(X, target("positive", y))
    assert_read(model, ROWS, margin(model, ROWS))


@pytest.mark.skipif(is_before("xgboost", "3.2"), reason="XGBoost saves no covers")
@pytest.mark.parametrize("vector_rounds", [(1,), (0, 2)])
@pytest.mark.parametrize("has_labels", [False, True])
def test_rounds_of_scalar_and_of_vector_leaves(vector_rounds, has_labels, tmp_path):
    if has_labels and not IS_NEW:
        pytest.skip("this XGBoost has no categories in trees with vector leaves")
    rows, labels = labelled_data() if has_labels else (X, y)
    data = xgb.DMatrix(rows, target("classes", labels), enable_categorical=True)
    booster = None
    for position in range(3):
        strategy = "multi_output_tree" if position in vector_rounds else "one_output_per_tree"
        options = {"objective": "multi:softprob", "num_class": 3, "multi_strategy": strategy}
        booster = xgb.train(options | {"max_depth": 2 + position}, data, 1, xgb_model=booster)
    rows = rows[:25]
    expected = booster.inplace_predict(rows, predict_type="margin")
    assert_read(booster, rows, expected)
    for name in ("model.json", "model.ubj"):
        booster.save_model(tmp_path / name)
        assert_read(tmp_path / name, rows, expected)
    # Values add over rounds, and a round alone has leaves of one kind.
    plain = codes(rows) if has_labels else rows
    by_round = sum(sq.explain(booster[i : i + 1], plain).values for i in range(3))
    assert_explained(booster, rows, by_round)


@pytest.mark.skipif(is_before("xgboost", "3.5"), reason="XGBoost cannot drop such trees")
def test_dart_with_vector_leaves():
    options = {"booster": "dart", "rate_drop": 0.5, "multi_strategy": "multi_output_tree"}
    model = xgb.XGBRegressor(**SMALL, **options).fit(X, target("two targets", y))
    assert_read(model, ROWS, margin(model, ROWS))


class Subclass(xgb.XGBRegressor):
    pass


ENSEMBLES = {
    "regressor": (xgb.XGBRegressor, "real", {}),
    "subclass": (Subclass, "real", {}),
    "binary": (xgb.XGBClassifier, "binary", {}),
    "multiclass": (xgb.XGBClassifier, "classes", {}),
    "softmax": (xgb.XGBClassifier, "classes", {"objective": "multi:softmax"}),
    "dart": (xgb.XGBClassifier, "classes", {"booster": "dart", "rate_drop": 0.5}),
    "forest": (xgb.XGBRFRegressor, "real", {}),
    "forest of classes": (xgb.XGBRFClassifier, "classes", {}),
    "boosted forest": (xgb.XGBClassifier, "classes", {"num_parallel_tree": 2}),
    "pruned": (xgb.XGBRegressor, "real", {"tree_method": "exact", "gamma": 15}),
    "single leaves": (xgb.XGBRegressor, "real", {"gamma": 1e9}),
    "leaf-wise": (xgb.XGBRegressor, "real", {"grow_policy": "lossguide", "max_leaves": 6}),
    "vector targets": (xgb.XGBRegressor, "two targets", {"multi_strategy": "multi_output_tree"}),
    "vector classes": (xgb.XGBClassifier, "classes", {"multi_strategy": "multi_output_tree"}),
}


@pytest.mark.parametrize("name", ENSEMBLES)
def test_ensemble_matches_predict_and_contributions(name):
    estimator, kind, options = ENSEMBLES[name]
    model = estimator(**SMALL, **options).fit(X, target(kind, y))
    if "vector" in name and is_before("xgboost", "3.2"):
        with pytest.raises(UnsupportedModelError, match="saves no covers"):
            sq.read_model(model)
        return
    assert_read(model, ROWS, margin(model, ROWS))
    rows = ROWS[:4]
    values = twins.values(twins.path_dependent_worth(model, rows))
    assert_explained(model, rows, values)
    if "vector" not in name:
        own = model.get_booster().predict(xgb.DMatrix(rows), pred_contribs=True)
        np.testing.assert_allclose(values, np.moveaxis(own[..., :-1], -1, 1), atol=1e-5)
    if kind == "classes":
        np.testing.assert_allclose(response(model, rows), model.predict_proba(rows), atol=1e-6)


def test_ranker():
    model = xgb.XGBRanker(**SMALL).fit(X, target("classes", y), qid=np.arange(200) // 20)
    assert_read(model, ROWS, model.predict(ROWS))


def test_model_without_trees_is_its_base_score():
    model = xgb.XGBRegressor(n_estimators=0, base_score=3).fit(X, y)
    assert_read(model, ROWS, margin(model, ROWS))


@pytest.mark.parametrize("shift", [0, 1.7e9])
def test_rows_at_thresholds_take_the_model_s_branch(shift):
    data = X * 1000 + shift
    model = xgb.XGBRegressor(**SMALL).fit(data, y)
    rows = np.r_[rows_at_thresholds(model, data), np.full((3, 4), [[np.inf], [-np.inf], [np.nan]])]
    assert_read(model, rows, margin(model, rows))


def test_split_on_missingness_alone_routes_infinities():
    data = np.where(y > 1, np.nan, 1.0)[:, None]
    model = xgb.XGBRegressor(**SMALL).fit(data, y)
    rows = np.array([[-np.inf], [-3e38], [0], [1], [2], [np.inf], [np.nan]])
    assert_read(model, rows, margin(model, rows))


@pytest.mark.parametrize("missing", [-999, 0, 0.1])
def test_wrapper_s_missing_marker(missing):
    data = np.where(np.isnan(X), missing, X)
    model = xgb.XGBRegressor(**SMALL, missing=missing).fit(data, y)
    rows = np.r_[data[:25], ROWS]
    assert_read(model, rows, margin(model, rows))
    assert not np.allclose(margin(model, rows), model.get_booster().inplace_predict(rows))


@pytest.mark.parametrize("missing", [-999, 0, 0.1])
def test_marker_for_a_model_that_does_not_record_it(missing, tmp_path):
    data = np.where(np.isnan(X), missing, X)
    model = xgb.XGBRegressor(**SMALL, missing=missing).fit(data, y)
    model.save_model(tmp_path / "model.json")
    rows = np.r_[data[:25], ROWS]
    for given in (model, model.get_booster(), tmp_path / "model.json"):
        assert_read(with_missing(sq.read_model(given), missing), rows, margin(model, rows))
    plain = sq.read_model(model.get_booster())
    with_missing(plain, missing)
    assert_read(plain, rows, model.get_booster().inplace_predict(rows))


def test_marker_is_refused_where_it_contradicts_or_cannot_apply():
    model = xgb.XGBRegressor(**SMALL, missing=-999).fit(X, y)
    with pytest.raises(ValueError, match=r"takes -999 as a missing value.*the marker -1\."):
        with_missing(sq.read_model(model), -1)
    scaled = make_pipeline(StandardScaler(), xgb.XGBRegressor(**SMALL))
    for other in (scaled, DecisionTreeRegressor(max_depth=2)):
        with pytest.raises(ValueError, match="only to an XGBoost model"):
            with_missing(sq.read_model(other.fit(X, y)), -999)


def test_absent_sparse_entries_are_missing_and_stored_zeros_are_zero():
    data = scipy.sparse.csr_matrix(np.nan_to_num(X))
    data.data[::5] = 0
    model = xgb.XGBRegressor(**SMALL).fit(data, y)
    assert_read(model, data[:25], margin(model, data[:25]))
    assert not np.allclose(margin(model, data), margin(model, data.toarray()))


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool, np.float16, ">f8", object])
def test_array_types(dtype):
    model = xgb.XGBRegressor(**SMALL).fit(X, y)
    rows = np.abs(np.nan_to_num(ROWS)).astype(dtype)
    assert_read(model, rows, margin(model, rows.astype(float)))


@pytest.mark.parametrize("options", [{}, {"booster": "dart", "rate_drop": 0.3}])
def test_early_stopping_follows_each_object_s_predict(options):
    labels = target("classes", y)
    model = xgb.XGBClassifier(n_estimators=30, early_stopping_rounds=2, learning_rate=1, **options)
    model.fit(X[:100], labels[:100], eval_set=[(X[100:], labels[100:])], verbose=False)
    booster = model.get_booster()
    assert model.best_iteration + 1 < booster.num_boosted_rounds()
    assert_read(model, ROWS, margin(model, ROWS))
    assert_read(booster, ROWS, booster.inplace_predict(ROWS, predict_type="margin"))


def test_base_margin_replaces_the_base_value():
    model = xgb.XGBRegressor(**SMALL, objective="count:poisson").fit(X, target("positive", y))
    offset = np.linspace(-1, 1, len(ROWS))
    explanation = sq.Explainer(model)(ROWS, offset=offset)
    np.testing.assert_allclose(
        explanation.base_values + explanation.values.sum(axis=1),
        model.predict(ROWS, output_margin=True, base_margin=offset),
        atol=1e-6,
    )


def test_names_and_classes():
    frame = pd.DataFrame(X, columns=pd.MultiIndex.from_product([["a", "b"], [1, 2]]))
    binary = sq.read_model(xgb.XGBClassifier(**SMALL).fit(frame, target("binary", y)))
    assert binary.input_names == tuple(map(binary.inputs.spell_name, frame.columns))
    assert (binary.classes, binary.output_names, binary.is_classifier) == ((0, 1), (1,), True)
    several = sq.read_model(xgb.XGBClassifier(**SMALL).fit(X, target("classes", y)))
    assert (several.input_names, several.output_names) == (None, (0, 1, 2))
    labels = sq.read_model(xgb.XGBClassifier(**SMALL).fit(X, target("two labels", y)))
    assert (labels.classes, labels.output_names) == (None, (0, 1))


needs_labels = pytest.mark.skipif(is_before("xgboost", "3.1"), reason="XGBoost keeps no labels")


def fit_labelled(frame, labels, **options):
    return xgb.XGBRegressor(**SMALL, enable_categorical=True, **options).fit(frame, labels)


@needs_labels
@pytest.mark.parametrize("one_hot_limit", [1, 10])
@pytest.mark.parametrize("container", LABEL_CONTAINERS)
def test_categories_are_matched_by_label(container, one_hot_limit):
    frame, labels = labelled_data()
    model = fit_labelled(frame, labels, max_cat_to_onehot=one_hot_limit)
    assert_read(model, LABEL_CONTAINERS[container](frame[:25]), margin(model, frame[:25]))


def test_categorical_contributions_with_many_levels():
    frame, labels = labelled_data(towns=tuple(f"town {i}" for i in range(70)))
    model = fit_labelled(frame, labels)
    data = xgb.DMatrix(frame[:8], enable_categorical=True)
    own = model.get_booster().predict(data, pred_contribs=True)[:, :-1]
    values = twins.values(twins.path_dependent_worth(model, frame[:8]))
    np.testing.assert_allclose(values, own, atol=1e-5)
    assert_explained(model, frame[:8].iloc[:, ::-1], values[:, ::-1])


@needs_labels
def test_plain_numbers_are_codes_where_xgboost_says_so():
    frame, labels = labelled_data()
    model = fit_labelled(frame, labels)
    rows = codes(frame[:25])
    rows[:8, 1] = [-1, -0.5, 0.5, 1.9, 7, 40, 2**24, 1e30]
    assert_read(model, rows, margin(model, rows))
    with pytest.raises(ValueError, match=r"'town', which now holds numbers"):
        twins.predict(model, pd.DataFrame(rows, columns=frame.columns))


@needs_labels
def test_unseen_label_is_refused_as_xgboost_refuses_it():
    frame, labels = labelled_data()
    model = fit_labelled(frame, labels)
    with pytest.raises(ValueError, match=r"'fir' in column 'town'"):
        twins.predict(model, frame[:2].assign(town=pd.Categorical(["ash", "fir"])))


@needs_labels
def test_numbers_that_could_be_labels_or_codes_are_refused():
    frame, labels = labelled_data(sizes=(1, 2, 3))
    with pytest.raises(ValueError, match=r"'size'.*labels or their codes"):
        twins.predict(fit_labelled(frame, labels), frame.astype({"size": int}))


@pytest.mark.skipif(is_before("xgboost", "3.4"), reason="XGBoost cannot save such labels")
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_unsigned_labels_beyond_the_signed_range(dtype, tmp_path):
    codes = np.arange(60) % 3
    frame = pd.DataFrame({"zip": pd.Categorical(np.array([1, 2, -5]).astype(dtype)[codes])})
    model = fit_labelled(frame, codes)
    model.save_model(tmp_path / "model.json")
    for given in (model, tmp_path / "model.json"):
        assert_read(given, frame, margin(model, frame))


def test_model_without_labels_takes_a_frame_s_own_codes():
    frame, labels = labelled_data()
    model = fit_labelled(codes(frame), labels, feature_types=["q", "c", "c"])
    rows = LABEL_CONTAINERS["other level order"](frame[:25])
    assert_read(model, rows, margin(model, codes(rows)))
    with pytest.raises(ValueError, match="kept no labels"):
        twins.predict(model, LABEL_CONTAINERS["arrow"](rows))


def test_a_category_of_floats_stands_only_for_a_column_that_was_fitted_as_codes():
    frame = pd.DataFrame({"size": np.arange(60) % 3 * 10.0 + 5})
    rows = frame.astype("category")
    with pytest.raises(ValueError, match=r"'size', which is a category of floats"):
        sq.explain(xgb.XGBRegressor(**SMALL).fit(frame, frame["size"]), rows)
    model = fit_labelled(codes(rows), frame["size"], feature_types=["c"])
    assert_read(model, rows, margin(model, codes(rows)))


@needs_labels
def test_a_missing_marker_that_is_a_code_must_mark_the_level_of_training():
    frame, labels = labelled_data()
    model, rows = fit_labelled(frame, labels, missing=0), frame[:25]
    others_swapped = rows["town"].cat.reorder_categories(["yew", "ash", "elm", "oak"])
    for same in (rows, rows.assign(town=others_swapped), LABEL_CONTAINERS["text"](rows)):
        assert_read(model, same, margin(model, rows))
    reordered = rows.assign(town=rows["town"].cat.reorder_categories(["ash", "elm", "oak", "yew"]))
    assert not np.allclose(margin(model, reordered), margin(model, rows))
    with pytest.raises(ValueError, match=r"missing=0.*'town'.*levels of training"):
        twins.predict(model, reordered)


@needs_labels
@pytest.mark.parametrize("towns", [("c", "b", "éa"), ("Łódź", "Köln", "東京", "Oslo")])
def test_labels_outside_ascii_are_never_mismatched(towns):
    frame, labels = labelled_data(towns=towns)
    model, rows = fit_labelled(frame, labels), frame[:25]
    assert_read(model, rows, margin(model, rows))
    if IS_NEW:
        assert_read(model, LABEL_CONTAINERS["text"](rows), margin(model, rows))
    else:
        with pytest.raises(ValueError, match="outside ASCII"):
            twins.predict(model, LABEL_CONTAINERS["text"](rows))


@needs_labels
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        ((101, 102, 103), ("101", "102", "103")),
        (("101", "102", "103"), (101, 102, 103)),
        (("0", "1", "2"), (0, 1, 2)),
        (("False", "True"), (False, True)),
    ],
)
def test_labels_of_another_type_are_refused(fitted, given, container):
    frame, labels = data_with(fitted)
    model = fit_labelled(CONTAINERS["category"](frame), labels)
    assert_label_refused(model, CONTAINERS[container](data_with(given)[0]))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("fitted", "kind"), [((101, 102, 103), "c"), ((101, 102, 103), "q"), ((False, True), "q")]
)
def test_text_is_refused_by_a_model_that_kept_no_labels(fitted, kind, container):
    frame, labels = data_with(fitted)
    model = fit_labelled(frame.to_numpy(float), labels, feature_types=["q", kind])
    assert_label_refused(model, CONTAINERS[container](frame.astype({"label": str})))


@needs_labels
@pytest.mark.parametrize("container", LABEL_CONTAINERS)
def test_guard_leaves_the_recoding_to_xgboost(container, monkeypatch):
    frame, labels = labelled_data()
    model = fit_labelled(frame, labels)
    assert_wrong_codes_show(model, LABEL_CONTAINERS[container](frame[:25]), monkeypatch)


@needs_labels
@pytest.mark.parametrize("fitted_on", ["pandas", "polars", "arrow"])
def test_enums_and_dictionaries_go_to_xgboost_as_they_are(fitted_on, monkeypatch):
    frame, labels = data_with(["oak", "ash", None, "elm"])
    tables = {
        "pandas": CONTAINERS["category"](frame),
        "polars": pl.from_pandas(frame).cast({"label": pl.Enum(["elm", "oak", "ash"])}),
        "arrow": pa.table({"x": frame["x"], "label": pa.array(frame["label"]).dictionary_encode()}),
    }
    model = fit_labelled(tables[fitted_on], labels)
    expected = margin(model, tables[fitted_on])
    for table in tables.values():
        for part in (slice(40), slice(3, 40), slice(2, 3)):
            assert_read(model, table[part], expected[part])
    chunks = pa.concat_tables(
        [tables["arrow"][:9], pa.table(tables["pandas"])[9:].cast(tables["arrow"].schema)]
    )
    assert_read(model, chunks, expected)
    monkeypatch.setattr("shapquad.readers.common.boosters.relabelled_rows", None)
    for name in ("polars", "arrow"):
        assert_read(model, tables[name], expected)


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("change", ["update", "refresh", "set_param", "load_model", "fit"])
def test_kept_explainer_outlives_changes_to_the_model(change, has_labels):
    rows, labels = labelled_data() if has_labels else (X, y)
    model = fit_labelled(rows, labels, base_score=0.5)
    booster, data = model.get_booster(), xgb.DMatrix(rows, -labels, enable_categorical=True)

    def refresh():
        booster.set_param({"process_type": "update", "updater": "refresh"})
        for position in range(4):
            booster.update(data, position)

    changes = {
        "update": lambda: booster.update(data, 4),
        "refresh": refresh,
        "set_param": lambda: booster.set_param({"base_score": 9}),
        "load_model": lambda: booster.load_model(xgb.train({}, data, 4).save_raw()),
        "fit": lambda: model.fit(rows, -labels, xgb_model=booster),
    }
    assert_kept_through(changes[change], model, rows[:40])


@pytest.mark.parametrize("has_labels", [False, True])
def test_only_a_kept_explainer_loads_a_booster_of_its_own(has_labels, monkeypatch):
    rows, labels = labelled_data() if has_labels else (X, y)
    model, loaded, load = fit_labelled(rows, labels), [], xgb.Booster.load_model
    monkeypatch.setattr(xgb.Booster, "load_model", lambda *given: loaded.append(load(*given)))
    explainer = sq.Explainer(model)
    explainer(rows)
    assert not loaded
    for _ in range(12):
        explainer(rows)
    assert len(loaded) == 1


def test_kept_explainer_outlives_a_booster_of_other_columns():
    booster = xgb.train({}, xgb.DMatrix(X, y), 2)
    explainer, expected = sq.Explainer(booster), booster.inplace_predict(X)
    booster.load_model(xgb.train({}, xgb.DMatrix(np.c_[X, X], y), 2).save_raw())
    np.testing.assert_allclose(explainer(X).outputs, expected, atol=1e-5)


def test_reading_is_a_quiet_snapshot_that_leaves_the_model_alone(capfd, recwarn):
    data = xgb.DMatrix(X, y)
    booster = xgb.train({"nthread": 2}, data, 2)
    config, before = booster.save_config(), booster.inplace_predict(ROWS)
    reading = sq.read_model(booster)
    assert booster.save_config() == config
    booster.update(data, 2)
    assert_read(reading, ROWS, before)
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list


@pytest.mark.filterwarnings("ignore:.*fork")
def test_guard_runs_after_a_fork():
    model = xgb.XGBRegressor(n_estimators=3, n_jobs=2).fit(X, y)
    own_output = sq.read_model(model).own_output
    child = multiprocessing.get_context("fork").Process(
        target=own_output, args=(as_table(X),), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_refusals():
    for unfitted in (xgb.XGBRegressor(), xgb.Booster()):
        with pytest.raises(ValueError, match="not fitted"):
            sq.read_model(unfitted)
    with pytest.raises(UnsupportedModelError, match="gblinear"):
        sq.read_model(xgb.XGBRegressor(booster="gblinear", n_estimators=2).fit(X, y))
    with pytest.raises(UnsupportedModelError, match="DMatrix"):
        sq.read_model(xgb.DMatrix(X))


def test_rows_in_a_dmatrix_bring_their_marker():
    data = xgb.DMatrix(np.nan_to_num(X, nan=-999), y, missing=-999)
    booster = xgb.train({"max_depth": 3}, data, 4)
    np.testing.assert_allclose(sq.explain(booster, data).outputs, booster.predict(data), atol=1e-5)


def test_feature_names_cannot_contradict_the_models():
    model = xgb.XGBRegressor(**SMALL).fit(pd.DataFrame(X, columns=list("abcd")), y)
    assert sq.explain(model, ROWS, feature_names=list("abcd")).feature_names == list("abcd")
    with pytest.raises(ValueError, match="fitted with other names"):
        sq.explain(model, ROWS, feature_names=list("bacd"))
