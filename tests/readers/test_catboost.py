"""CatBoost's trees, losses and refusals."""

import multiprocessing
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import catboost
import numpy as np
import pandas as pd
import pytest
from catboost import CatBoost, CatBoostClassifier, CatBoostRanker, Pool
from hypothesis import given, settings
from hypothesis import strategies as st

import shapquad as sq
from shapquad.data import as_table
from tests import twins
from tests.readers.booster_checks import assert_kept_through
from tests.readers.catboost_models import (
    POLICIES,
    assert_close,
    assert_explains,
    assert_predicts,
    enumerated_shap,
    fit,
    numeric_data,
    own_shap,
    raw,
    rows_at_borders,
)

X, y = numeric_data()
GRADE = np.digitize(y, [-0.5, 0.5])
PAIR = np.column_stack([y, X[:, 0]])


def response(model, rows):
    reading = sq.read_model(model)
    outputs = twins.predict(reading, rows)
    return reading.link(outputs.reshape(len(rows), -1)).reshape(outputs.shape)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("nan_mode", ["Min", "Max", "Forbidden"])
def test_rows_at_borders_and_missing_values(policy, nan_mode):
    gappy, target = X.copy(), y.copy()
    if nan_mode != "Forbidden":
        gappy[::3, 0] = gappy[1::4, 3] = np.nan
        target[::3] += 3
    model = fit(gappy, target, grow_policy=policy, nan_mode=nan_mode)
    assert_explains(model, rows_at_borders(model, gappy))


def test_timestamps_are_compared_as_float32():
    stamps = 1.7e9 + np.round(X * 300)
    model = fit(stamps, y)
    assert_predicts(model, rows_at_borders(model, stamps))
    assert_predicts(model, stamps.astype(np.int64))


@settings(max_examples=15)
@given(
    policy=st.sampled_from(POLICIES),
    depth=st.integers(1, 7),
    n_rows=st.integers(8, 60),
    seed=st.integers(0, 99),
)
def test_weighted_trees_with_empty_leaves_and_mixed_depths(policy, depth, n_rows, seed):
    rows, target = numeric_data(n_rows, seed)
    pool = Pool(rows.round(), target, weight=np.random.default_rng(seed).uniform(0.1, 3, n_rows))
    assert_explains(fit(pool, None, grow_policy=policy, depth=depth, iterations=4), X[:10])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("loss", "target"),
    [("MultiClass", GRADE), ("MultiRMSE", PAIR), ("Logloss", y > 0)],
)
def test_outputs_match_own_shap(policy, loss, target):
    assert_explains(fit(X, target, CatBoost, loss_function=loss, grow_policy=policy), X[:12])


def test_uncertainty_has_two_outputs_of_which_own_shap_gives_the_first():
    model = fit(X, y, loss_function="RMSEWithUncertainty")
    assert_predicts(model, X[:9])
    assert_close(enumerated_shap(model, X[:4])[0][..., :1], own_shap(model, X[:4])[0])
    assert sq.read_model(model).output_names == ("mean", "uncertainty")


@pytest.mark.parametrize(
    ("loss", "target", "bias"), [("RMSE", y, [5]), ("MultiRMSE", PAIR, [5, -1])]
)
def test_scale_and_bias(loss, target, bias):
    model = fit(X, target, loss_function=loss)
    unscaled, _ = own_shap(model, X[:5])
    model.set_scale_and_bias(-2.5, bias)
    assert_predicts(model, X[:20])
    assert_close(enumerated_shap(model, X[:5])[0], -2.5 * unscaled)


def test_early_stopped_shrunk_summed_and_noisy_models():
    noise = np.random.default_rng(0).normal(size=len(y))
    stopped = catboost.CatBoostRegressor(
        40, 0.8, 3, verbose=False, allow_writing_files=False, thread_count=1
    ).fit(X, y, eval_set=(X, y / 2 + noise), early_stopping_rounds=3)
    assert stopped.tree_count_ < 40
    shrunk = fit(X, y)
    shrunk.shrink(4, 2)
    summed = catboost.sum_models([stopped, shrunk], [0.3, -2])
    for model in (stopped, shrunk, summed, fit(X, y, depth=7, posterior_sampling=True)):
        assert_predicts(model, X[:20])


@pytest.mark.parametrize("policy", POLICIES[:2])
def test_trees_without_splits(policy):
    stumps = {"depth": 0} if policy == "SymmetricTree" else {"min_data_in_leaf": 1000}
    assert_predicts(fit(X, y, grow_policy=policy, **stumps), X[:3])


@pytest.mark.parametrize(
    ("loss", "target", "names"),
    [
        ("Logloss", np.where(y > 0, "good", "bad"), ("good",)),
        ("Logloss", y > 0, (True,)),
        ("CrossEntropy", 1 / (1 + np.exp(y)), (1,)),
        ("Focal:focal_alpha=0.3;focal_gamma=2", 3 + 4 * (y > 0), (7,)),
        ("MultiClass", np.array(["c", "a", "b"])[GRADE], ("a", "b", "c")),
        ("MultiClass", y > 0, (False, True)),
        ("MultiClass", GRADE.astype(float), (0.0, 1.0, 2.0)),
        ("MultiClassOneVsAll", GRADE + 0.5, (0.5, 1.5, 2.5)),
        ("MultiLogloss", (PAIR > 0).astype(int), (0, 1)),
        ("MultiCrossEntropy", 1 / (1 + np.exp(PAIR)), (0, 1)),
    ],
)
def test_probabilities_and_classes(loss, target, names):
    model = fit(X, target, CatBoostClassifier, loss_function=loss)
    reading, expected = sq.read_model(model), model.predict_proba(X[:9])
    assert_close(response(model, X[:9]), expected if len(names) > 1 else expected[:, 1])
    assert repr(reading.output_names) == repr(names)
    if target.ndim == 1:
        assert reading.is_classifier
        assert reading.classes == tuple(model.classes_)


def test_class_names_in_the_users_order():
    labels = np.where(y > 0, "good", "bad")
    model = fit(X, labels, CatBoostClassifier, class_names=["good", "bad"])
    assert sq.read_model(model).output_names == ("bad",)
    assert_close(response(model, X[:9]), model.predict_proba(X[:9])[:, 1])


@pytest.mark.parametrize(
    ("target", "params", "classes"),
    [
        (2 * GRADE, {"classes_count": 5}, (0, 2, 4)),
        (np.array(list("abc"))[GRADE], {"class_names": list("cxayb")}, ("c", "a", "b")),
    ],
)
def test_classes_that_training_never_met_are_left_out(target, params, classes):
    model = fit(X, target, CatBoostClassifier, loss_function="MultiClass", **params)
    reading = sq.read_model(model)
    assert reading.output_names == classes
    assert_close(reading.own_output(as_table(X[:9])), twins.predict(model, X[:9]))
    assert_close(response(model, X[:9]), model.predict_proba(X[:9])[:, ::2])


@pytest.mark.parametrize(
    ("loss", "target", "prediction_type"),
    [
        ("Poisson", np.abs(y), None),
        ("Tweedie:variance_power=1.5", np.abs(y), None),
        ("RMSEWithUncertainty", y, None),
        ("MultiQuantile:alpha=0.1,0.5,0.9", y, None),
        ("Huber:delta=1", y, None),
        ("MultiRMSEWithMissingValues", np.where(PAIR > 1.5, np.nan, PAIR), None),
        ("LogLinQuantile", np.abs(y), "Exponent"),
        ("Cox", y, "Exponent"),
        ("SurvivalAft", np.column_stack([np.abs(y), np.abs(y) + 1]), "Exponent"),
    ],
)
def test_regression_links(loss, target, prediction_type):
    model = fit(X, target, loss_function=loss, learning_rate=0.1)
    assert_predicts(model, X[:9])
    # CatBoost's exponential is a fast approximation.
    assert_close(response(model, X[:9]), model.predict(X[:9], prediction_type), 1e-6)
    assert not sq.read_model(model).is_classifier


@pytest.mark.parametrize("loss", ["YetiRank", "PairLogit", "QueryRMSE", "YetiRankPairwise"])
def test_rankers(loss):
    pool = Pool(X, GRADE, group_id=np.arange(len(X)) // 10)
    model = fit(pool, None, CatBoostRanker, loss_function=loss)
    assert_close(response(model, X[:9]), model.predict(X[:9]))
    assert_close(enumerated_shap(model, X[:4])[0], own_shap(model, X[:4])[0], 1e-10)
    assert sq.read_model(model).scale == "score"


def test_a_sum_of_classifiers_is_a_classifier():
    member = fit(X, y > 0, CatBoostClassifier)
    summed = catboost.sum_models([member, member], [0.5, 0.5])
    assert_close(response(summed, X[:9]), member.predict_proba(X[:9])[:, 1])


class OwnLoss:
    curvature = -0.25  # reading `self` keeps CatBoost from compiling the loss

    def calc_ders_range(self, outputs, targets, weights):
        return [
            (targets[i] - 1 / (1 + np.exp(-outputs[i])), self.curvature)
            for i in range(len(targets))
        ]


@pytest.mark.filterwarnings("ignore:.*self argument")
def test_a_loss_of_the_users_own(tmp_path):
    params = {"loss_function": OwnLoss(), "iterations": 2}
    model = fit(X, y > 0, CatBoostClassifier, eval_metric="AUC", **params)
    assert_close(response(model, X[:9]), model.predict_proba(X[:9])[:, 1])

    model = fit(X, np.where(y > 0, "a", "b"), CatBoostClassifier, eval_metric="Logloss", **params)
    model.save_model(str(tmp_path / "model.cbm"))
    assert_close(response(tmp_path / "model.cbm", X[:9]), model.predict_proba(X[:9])[:, 1])
    assert sq.read_model(tmp_path / "model.cbm").classes == ("a", "b")

    model = fit(X, y, eval_metric="RMSE", **params)
    assert_close(response(model, X[:9]), model.predict(X[:9]))


def test_a_classifier_that_met_one_label():
    model = fit(X, ["a"] * len(X), CatBoostClassifier, allow_const_label=True)
    assert_close(response(model, X[:3]), model.predict_proba(X[:3])[:, 1])
    assert sq.read_model(model).classes == ("a", None)


def test_names():
    frame = pd.DataFrame(X, columns=["a b", "größe", 7, "d"])
    assert sq.read_model(fit(frame, y)).input_names == ("a b", "größe", "7", "d")
    assert sq.read_model(fit(X, y)).input_names is None


def test_ignored_and_dropped_features():
    frame = pd.DataFrame(X[:20], columns=list("abcd"))
    model = fit(frame, y[:20], ignored_features=[1])
    assert_explains(model, frame)
    expected = raw(model, frame)
    model.drop_unused_features()
    reading = sq.read_model(model)
    assert reading.input_names == ("a", "c", "d")
    assert_close(twins.predict(reading, frame[["a", "c", "d"]]), expected)
    assert_close(reading.own_output(as_table(frame[["a", "c", "d"]])), expected)

    unnamed = fit(X, y, ignored_features=[1])
    unnamed.drop_unused_features()
    assert_predicts(unnamed, X[:9])


CHANGES = {
    "set_scale_and_bias": lambda model: model.set_scale_and_bias(2, [3]),
    "shrink": lambda model: model.shrink(2),
    "set_leaf_values": lambda model: model.set_leaf_values(-model.get_leaf_values()),
    "warm fit": lambda model: model.fit(X.copy(), -y, init_model=model.copy()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_kept_explainer_outlives_changes_to_the_model(change):
    model = fit(X, y)
    assert_kept_through(lambda: CHANGES[change](model), model, X[:40])


def test_own_output_is_quiet_and_outlives_a_refit(capfd):
    model = fit(X, y)
    rows = np.asfortranarray(X[:9], np.float32)
    expected, reading = raw(model, rows), sq.read_model(model)
    model.fit(X.copy(), -y)
    with ThreadPoolExecutor(4) as threads:
        for output in threads.map(reading.own_output, [as_table(rows)] * 40):
            assert_close(output, expected)
    assert_close(pickle.loads(pickle.dumps(reading)).own_output(as_table(rows)), expected)
    assert reading.own_output(as_table(rows[:0])).shape == (0,)
    assert reading.own_output(as_table(rows[:1])).shape == (1,)
    assert rows.flags.writeable
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_own_output_after_fork():
    model = fit(X, y, thread_count=2)
    expected = model.predict(X.copy(), thread_count=2)
    time.sleep(0.5)  # CatBoost's own predict hangs in a child forked before its threads are idle
    with multiprocessing.get_context("fork").Pool(1) as pool:
        job = pool.apply_async(sq.read_model(model).own_output, (as_table(X),))
        assert_close(job.get(timeout=60), expected)


def test_what_is_no_fitted_model_is_refused():
    with pytest.raises(ValueError, match="CatBoostClassifier is not fitted"):
        sq.read_model(CatBoostClassifier())
    with pytest.raises(sq.UnsupportedModelError, match="Pool"):
        sq.read_model(Pool(X.copy(), y))
