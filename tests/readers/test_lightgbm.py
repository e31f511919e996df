import multiprocessing

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.multioutput import MultiOutputRegressor

import shapquad as sq
from shapquad.errors import UnsupportedModelError
from shapquad.releases import is_before
from shapquad.tables import as_table
from tests import twins
from tests.readers.booster_checks import (
    LABEL_CONTAINERS,
    assert_explained,
    assert_read,
    codes,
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
    monkeypatch.setattr("shapquad.readers.lightgbm._EXPORT_BYTES", 12_000)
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
    assert reading.input_names == tuple(map(reading.spell_name, frame.columns))
    assert (reading.classes, reading.output_names) == (("no", "yes"), ("yes",))
    assert not reading.offset_replaces_base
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
    numbers = pl.DataFrame(rows, schema=list(frame))
    assert_read(model, numbers, raw(model, numbers))


def test_numbers_that_could_be_labels_or_codes_are_refused():
    frame, labels = labelled_data(sizes=(1, 2, 3))
    model = fit_labelled(frame, labels)
    with pytest.raises(ValueError, match=r"'size'.*labels or their codes"):
        twins.predict(model, frame.astype({"size": int}))
    with pytest.raises(ValueError, match="2 category columns"):
        twins.predict(model, frame.astype({"floor area": "category"}))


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
    with pytest.raises(UnsupportedModelError, match="linear_tree"):
        sq.read_model(lgb.LGBMRegressor(**SMALL, linear_tree=True).fit(X, y))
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
