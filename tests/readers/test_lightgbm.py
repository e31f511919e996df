import multiprocessing
import re

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.multioutput import MultiOutputRegressor

import shapquad as sq
from shapquad.data import as_table
from shapquad.errors import UnsupportedModelError
from shapquad.readers.lightgbm.nodes import ModelText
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

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

X, y = numeric_data()
ROWS = X[:25]
PARAMS = {"num_leaves": 7, "min_child_samples": 5, "verbose": -1, "n_jobs": 1}
SMALL = {**PARAMS, "n_estimators": 4}
FOREST = {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1}


def raw(model, rows):
    return model.predict(rows, raw_score=True)


def squared_error(prediction, data):
    return prediction - data.get_label(), np.ones(len(prediction))


@pytest.mark.parametrize(
    ("objective", "kind", "options"),
    [
        *[
            (name, "positive", {"reg_sqrt": root})
            for name in ("regression", "l1", "huber", "fair", "quantile", "mape")
            for root in (False, True)
        ],
        ("poisson", "positive", {}),
        ("poisson", "positive", {"reg_sqrt": True}),
        ("gamma", "positive", {}),
        ("tweedie", "positive", {}),
        ("binary", "binary", {}),
        ("binary", "binary", {"sigmoid": 0.7}),
        ("binary", "binary", FOREST),
        ("multiclass", "classes", {"num_class": 3}),
        ("multiclass", "classes", {"num_class": 3, **FOREST}),
        ("multiclassova", "classes", {"num_class": 3, "sigmoid": 2}),
        ("cross_entropy", "share", {}),
        ("cross_entropy_lambda", "share", {}),
        ("lambdarank", "classes", {}),
        ("rank_xendcg", "classes", {}),
        (squared_error, "real", {}),
    ],
)
def test_objective_has_its_link(objective, kind, options):
    data = lgb.Dataset(X, target(kind, y), group=[20] * 10)
    booster = lgb.train({"objective": objective, **PARAMS, **options}, data, 3)
    assert_read(booster, ROWS, raw(booster, ROWS) / (3 if "subsample" in options else 1))
    np.testing.assert_allclose(response(booster, ROWS), booster.predict(ROWS), atol=1e-12)


class Subclass(lgb.LGBMRegressor):
    pass


ENSEMBLES = {
    "regressor": (lgb.LGBMRegressor, "real", {}),
    "subclass": (Subclass, "real", {}),
    "binary": (lgb.LGBMClassifier, "binary", {}),
    "multiclass": (lgb.LGBMClassifier, "classes", {}),
    "dart": (lgb.LGBMClassifier, "classes", {"boosting_type": "dart", "drop_rate": 0.9}),
    "forest": (lgb.LGBMRegressor, "real", FOREST),
    "single leaves": (lgb.LGBMClassifier, "classes", {"min_split_gain": 1e9}),
    "some single leaves": (lgb.LGBMClassifier, "classes", {"min_split_gain": 25}),
    "zero as missing": (lgb.LGBMRegressor, "real", {"zero_as_missing": True}),
    "no missing values": (lgb.LGBMRegressor, "real", {"use_missing": False}),
}


@pytest.mark.parametrize("name", ENSEMBLES)
def test_ensemble_matches_predict_and_contributions(name):
    estimator, kind, options = ENSEMBLES[name]
    weights = np.linspace(0.5, 2, len(X))
    model = estimator(**SMALL, **options).fit(X, target(kind, y), sample_weight=weights)
    n_averaged = 4 if name == "forest" else 1
    assert_read(model, ROWS, raw(model, ROWS) / n_averaged)
    values = twins.values(twins.path_dependent_worth(model, ROWS[:4]))
    assert_explained(model, ROWS[:4], values)
    own = model.predict(ROWS[:4], pred_contrib=True).reshape(4, -1, 5)[..., :-1] / n_averaged
    np.testing.assert_allclose(values.reshape(4, 4, -1), own.transpose(0, 2, 1), atol=1e-12)


def test_ranker():
    model = lgb.LGBMRanker(**SMALL).fit(X, target("classes", y), group=[20] * 10)
    assert_read(model, ROWS, model.predict(ROWS))


def test_export_in_pieces_keeps_every_tree_in_order(monkeypatch):
    monkeypatch.setattr("shapquad.readers.lightgbm.reader._EXPORT_BYTES", 12_000)
    model = lgb.LGBMClassifier(**PARAMS, n_estimators=12).fit(X, target("classes", y))
    assert sq.read_model(model).form.n_trees == 36
    assert_read(model, ROWS, raw(model, ROWS))


@pytest.mark.parametrize("options", [{}, {"zero_as_missing": True}, {"use_missing": False}])
def test_rows_at_thresholds_and_around_zero(options):
    model = lgb.LGBMRegressor(**SMALL, **options).fit(X, y)
    band = float(np.float32(1e-35))
    special = [np.nan, np.inf, 0, 1e-40, band, np.nextafter(band, 1)]
    rows = [
        np.where(np.arange(4) == column, sign * x, X[row])
        for x in special
        for sign in (1, -1)
        for column in range(4)
        for row in range(3)
    ]
    rows = np.r_[rows_at_thresholds(model, X), rows]
    assert_read(model, rows, raw(model, rows))


def test_one_input_with_two_missing_rules():
    first = lgb.train({**PARAMS, "zero_as_missing": True}, lgb.Dataset(X, y), 2)
    booster = lgb.train(PARAMS, lgb.Dataset(X, y), 2, init_model=first)
    assert len(sq.read_model(booster).sources) > 4
    assert_read(booster, X[:60], raw(booster, X[:60]))
    assert_explained(booster, X[:60], booster.predict(X[:60], pred_contrib=True)[:, :-1])


def test_integers_are_rounded_to_float32_only_where_lightgbm_rounds_them():
    seconds = 1_700_000_000 + np.arange(200)[:, None]
    model = lgb.LGBMRegressor(**SMALL).fit(seconds.astype(float), np.sin(np.arange(200) / 9))
    assert not np.allclose(raw(model, seconds), raw(model, seconds.astype(float)))
    rows = seconds[::5]
    for table in (rows, rows.astype(object), pd.DataFrame(rows)):
        for reader in (model, model.booster_):
            assert_read(reader, table, raw(reader, table))
    for table in (pl.DataFrame(rows), pl.DataFrame(rows).to_arrow()):
        assert_read(model, table, raw(model, table))
        if not is_before("lightgbm", "4.7"):  # whose boosters take both
            assert_read(model.booster_, table, raw(model.booster_, table))


@pytest.mark.parametrize("zero_as_missing", [False, True])
def test_absent_sparse_entries_are_zero(zero_as_missing):
    data = scipy.sparse.csr_matrix(X)
    model = lgb.LGBMRegressor(**SMALL, zero_as_missing=zero_as_missing).fit(data, y)
    assert_read(model, data[:25], raw(model, data[:25]))


def test_early_stopping_follows_predict():
    train, valid = lgb.Dataset(X[:100], y[:100]), lgb.Dataset(X[100:], y[100:])
    booster = lgb.train(
        {**PARAMS, "learning_rate": 0.9, "early_stopping_round": 3},
        train,
        50,
        valid_sets=[valid],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.num_trees()
    assert_read(booster, ROWS, raw(booster, ROWS))


def test_names_and_classes():
    frame = pd.DataFrame(X, columns=["floor area", "b", "größe", "x=1"])
    model = lgb.LGBMClassifier(**SMALL).fit(frame, np.where(y > 0, "yes", "no"))
    reading = sq.read_model(model)
    assert reading.input_names == tuple(map(reading.inputs.spell_name, frame.columns))
    assert (reading.classes, reading.output_names) == (("no", "yes"), ("yes",))
    assert reading.outputs.replaced_by_offset == 0
    several = sq.read_model(lgb.LGBMClassifier(**SMALL).fit(X, target("classes", y) * 10))
    assert (several.input_names, several.output_names) == (None, (0, 10, 20))


def fit_labelled(frame, labels, **fit_options):
    model = lgb.LGBMRegressor(**SMALL, min_data_per_group=2, cat_smooth=1)
    return model.fit(frame, labels, **fit_options)


@pytest.mark.parametrize("is_town_ordered", [False, True])
@pytest.mark.parametrize("container", LABEL_CONTAINERS)
def test_categories_are_matched_by_label(container, is_town_ordered):
    frame, labels = labelled_data()
    if is_town_ordered:
        frame["town"] = frame["town"].cat.as_ordered()
    model = fit_labelled(frame, labels)
    assert_read(model, LABEL_CONTAINERS[container](frame[:25]), raw(model, frame[:25]))


def test_categorical_contributions_with_many_levels():
    frame, labels = labelled_data(towns=tuple(f"town {i}" for i in range(70)))
    model = fit_labelled(frame, labels)
    own = model.predict(frame[:8], pred_contrib=True)[:, :-1]
    values = twins.values(twins.path_dependent_worth(model, frame[:8]))
    np.testing.assert_allclose(values, own, atol=1e-12)
    assert_explained(model, frame[:8].iloc[:, ::-1], values[:, ::-1])


def test_unseen_labels_are_missing():
    frame, labels = labelled_data()
    model = fit_labelled(frame, labels)
    rows = frame[:3].assign(town=pd.Categorical(["fir", "ash", None]))
    assert_read(model, rows, raw(model, rows))
    assert_read(model, LABEL_CONTAINERS["polars text"](rows), raw(model, rows))


def test_plain_numbers_are_codes_where_lightgbm_says_so():
    frame, labels = labelled_data()
    model = fit_labelled(frame, labels)
    rows = codes(frame[:25])
    rows[:8, 1] = rows[8:16, 2] = [-1, -0.5, 0.5, 1.9, 7, 40, 2**24, np.nan]
    assert_read(model, rows, raw(model, rows))
    numbers = pl.DataFrame(np.where(rows == 40, 41, rows), schema=list(frame))  # 40 is a label
    assert_read(model, numbers, raw(model, numbers))


def test_numbers_that_could_be_labels_or_codes_are_refused():
    frame, labels = labelled_data(sizes=(1, 2, 3))
    model = fit_labelled(frame, labels)
    with pytest.raises(ValueError, match=r"'size'.*labels or their codes"):
        twins.predict(model, frame.astype({"size": int}))


def test_the_range_of_a_number_tells_that_it_was_no_category():
    frame, labels = labelled_data()
    model, rows = fit_labelled(frame, labels), frame[:25]
    assert_read(model, rows.astype({"floor area": "category"}), raw(model, rows))
    # As many columns hold text as were categories, but they are not the same ones.
    assert_label_refused(model, rows.astype({"floor area": str, "size": int}), "floor area")


def test_text_in_a_column_that_could_have_been_a_category_is_named():
    frame, labels = labelled_data()
    frame["flag"] = labels > 0
    rows = frame.astype({"town": object, "size": str, "flag": str})
    assert_label_refused(fit_labelled(frame, labels), rows, "flag")


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        ((101, 102, 103), ("101", "102", "103")),
        (("101", "102", "103"), (101, 102, 103)),
        (("1", "2", "3"), (1, 2, 3)),
        ((False, True), ("False", "True")),
        (("False", "True"), (False, True)),
    ],
)
def test_labels_of_another_type_are_refused(fitted, given, container):
    frame, labels = data_with(fitted)
    model = fit_labelled(CONTAINERS["category"](frame), labels)
    assert_label_refused(model, CONTAINERS[container](data_with(given)[0]))


@pytest.mark.parametrize("container", ["polars", "arrow"])
@pytest.mark.parametrize("has_constant", [False, True])
def test_labels_in_a_frame_of_numbers_are_not_taken_for_codes(container, has_constant):
    frame, labels = data_with((101, 102, 103))
    fitted = CONTAINERS["category"](frame)
    if has_constant:  # which hides from us which columns were categories
        frame["constant"], fitted["constant"] = 0, pd.Categorical([0] * len(frame))
    model = fit_labelled(fitted, labels)
    assert_label_refused(model, CONTAINERS[container](frame))
    assert_read(
        model, CONTAINERS[container](frame.assign(label=frame["label"] - 101)), raw(model, fitted)
    )
    assert_read(model, CONTAINERS["arrow dictionary"](fitted), raw(model, fitted))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize(
    ("fitted", "categorical"), [((101, 102, 103), [1]), ((101, 102, 103), []), ((False, True), [])]
)
def test_text_is_refused_by_a_model_that_kept_no_labels(fitted, categorical, is_array, container):
    frame, labels = data_with(fitted)
    data = frame.to_numpy(float) if is_array else frame
    model = fit_labelled(data, labels, categorical_feature=categorical)
    assert_label_refused(model, CONTAINERS[container](frame.astype({"label": str})))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("fitted", [(False, True), ("oak", None, "ash"), (1.5, 2.5, None)])
def test_labels_of_the_same_type_are_matched_in_every_container(fitted, container):
    frame, labels = data_with(fitted)
    if container in ("polars", "arrow") and fitted[0] == 1.5:
        container = "arrow dictionary"  # since a frame of plain numbers holds codes
    model = fit_labelled(CONTAINERS["category"](frame), labels)
    expected = raw(model, CONTAINERS["category"](frame))
    for part in (slice(30), slice(1, 2), slice(2, 3)):
        assert_read(model, CONTAINERS[container](frame)[part], expected[part])


@pytest.mark.parametrize("container", LABEL_CONTAINERS)
def test_guard_leaves_the_recoding_to_lightgbm(container, monkeypatch):
    frame, labels = labelled_data()
    model = fit_labelled(frame, labels)
    assert_wrong_codes_show(model, LABEL_CONTAINERS[container](frame[:25]), monkeypatch)


def test_model_without_labels_takes_a_frame_s_own_codes():
    frame, labels = labelled_data()
    model = fit_labelled(codes(frame), labels, categorical_feature=[1, 2])
    rows = LABEL_CONTAINERS["other level order"](frame[:25])
    assert_read(model, rows, raw(model, rows))


def test_reading_is_a_quiet_snapshot(capfd, recwarn):
    booster = lgb.Booster({**PARAMS, "verbose": 1}, lgb.Dataset(X, y))
    booster.update()
    before = raw(booster, ROWS)
    capfd.readouterr()
    reading = sq.read_model(booster)
    assert_read(reading, ROWS, before)
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list
    booster.update()
    assert_read(reading, ROWS, before)


def regrow(booster):
    booster.rollback_one_iter()
    booster.update(fobj=lambda score, data: (data.get_label(), np.ones(len(score))))


def move_thresholds(booster):
    """Other routes to the same leaves."""
    text = re.sub(r"\ntree_sizes=.*", "", booster.model_to_string())
    booster.model_from_string(re.sub(r"\nthreshold=\S+", r"\nthreshold=9", text))


CHANGES = {
    "set_leaf_output": lambda booster: [booster.set_leaf_output(1, leaf, 9) for leaf in range(7)],
    "update": lambda booster: booster.update(),
    "rollback_one_iter": lambda booster: booster.rollback_one_iter(),
    "rollback and update": regrow,
    "model_from_string": move_thresholds,
}


@pytest.mark.parametrize("change", CHANGES)
def test_kept_explainer_outlives_changes_to_the_booster(change):
    booster = lgb.train(PARAMS, lgb.Dataset(X, y), 4, keep_training_booster=True)
    assert_kept_through(lambda: CHANGES[change](booster), booster, X[:40])


def test_kept_explainer_outlives_a_shuffle():
    booster = lgb.train(PARAMS, lgb.Dataset(X, y), 8)
    booster.best_iteration = 2  # so that the order matters
    assert_kept_through(booster.shuffle_models, booster, X[:40])


def test_kept_explainer_outlives_refits_and_new_labels():
    frame, labels = labelled_data()
    model, rows = fit_labelled(frame, labels), frame[:40]
    assert_kept_through(model.booster_.pandas_categorical[0].reverse, model, rows)
    assert_kept_through(lambda: model.fit(frame, -labels, init_model=model.booster_), model, rows)
    explainer, expected = sq.Explainer(model), raw(model, rows)
    model.booster_.refit(frame, labels, decay_rate=0)
    np.testing.assert_allclose(explainer(rows).outputs, expected, atol=1e-12)


@pytest.mark.parametrize("name", ["regressor", "multiclass", "forest", "some single leaves"])
def test_only_a_kept_explainer_loads_a_booster_of_its_own(name, monkeypatch):
    estimator, kind, options = ENSEMBLES[name]
    model, loaded = estimator(**SMALL, **options).fit(X, target(kind, y)), []
    text = ModelText.for_prediction
    monkeypatch.setattr(ModelText, "for_prediction", lambda self: loaded.append(1) or text(self))
    explainer = sq.Explainer(model)
    explainer(X)
    assert not loaded
    for _ in range(12):
        explainer(X)
    assert loaded == [1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_guard_runs_after_a_fork():
    own_output = sq.read_model(lgb.LGBMRegressor(**SMALL | {"n_jobs": 2}).fit(X, y)).own_output
    child = multiprocessing.get_context("fork").Process(
        target=own_output, args=(as_table(X),), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_refusals():
    with pytest.raises(ValueError, match="not fitted"):
        sq.read_model(lgb.LGBMRegressor())
    with pytest.raises(UnsupportedModelError, match="pred_early_stop"):
        sq.read_model(lgb.LGBMClassifier(**SMALL, pred_early_stop=True).fit(X, y > 0))
    with pytest.raises(UnsupportedModelError, match="each fold"):
        sq.read_model(lgb.CVBooster())
    with pytest.raises(UnsupportedModelError, match="Dataset"):
        sq.read_model(lgb.Dataset(X))


def test_tiny_squared_targets_are_rescaled_alike_alone_and_side_by_side():
    targets = 1e-13 * np.c_[target("positive", y), target("share", y)]
    both = MultiOutputRegressor(lgb.LGBMRegressor(reg_sqrt=True, **SMALL)).fit(X, targets)
    found = sq.explain(both, ROWS, X[-9:], output="response")
    for column, member in enumerate(both.estimators_):
        alone = sq.explain(member, ROWS, X[-9:], output="response").values
        assert abs(alone).max() > 1e-15
        np.testing.assert_allclose(found.values[:, :, column], alone, atol=1e-24)
