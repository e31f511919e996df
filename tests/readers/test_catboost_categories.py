"""CatBoost's one-hot and CTR splits."""

import json
import pickle
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from catboost import CatBoost, Pool
from scipy import sparse

import shapquad as sq
from shapquad.data import as_table
from shapquad.readers.catboost.cbm import CbmField, CbmModel
from shapquad.readers.catboost.hashing import hash_texts
from shapquad.readers.catboost.model_features import read_features
from tests import twins
from tests.readers.booster_checks import CONTAINERS, assert_label_refused, data_with
from tests.readers.catboost_models import (
    LABELS,
    POLICIES,
    assert_close,
    assert_explains,
    assert_predicts,
    fit,
    labelled_data,
    labelled_rows,
    raw,
)

X, y = labelled_data()
ROWS = labelled_rows()
GRADE = np.digitize(y, [0, 1, 2])


@cache
def combining_model(nan_mode="Min"):
    params = {"nan_mode": nan_mode, "model_size_reg": 0}
    return fit(X, y, cat_features=LABELS, max_ctr_complexity=3, iterations=30, **params)


def ctrs_of(model):
    return read_features(CbmModel.parse(model._serialize_model())).ctrs


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("one_hot_max_size", [1, 2, 10])
def test_splits_on_single_columns_are_exact(policy, one_hot_max_size):
    params = {"grow_policy": policy, "one_hot_max_size": one_hot_max_size}
    model = fit(X, y, cat_features=LABELS, max_ctr_complexity=1, **params)
    assert_explains(model, ROWS)
    reading = sq.read_model(model)
    assert (reading.inputs.combinations, reading.inexact_reason) == ((), None)


@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
def test_combinations_follow_catboosts_rule(nan_mode):
    model = combining_model(nan_mode)
    assert_explains(model, ROWS)
    assert_predicts(model, labelled_rows(150))  # more rows than combinations of labels
    reading = sq.read_model(model)
    assert reading.inputs.combinations == ((0, 2),)
    assert "'city', 'size', 'shop'" in reading.inexact_reason


def nested(tree, depth, leaf=0):
    """An oblivious tree in the layout of Depthwise and Lossguide trees."""
    if depth == 0:
        return {"value": tree["leaf_values"][leaf], "weight": tree["leaf_weights"][leaf]}
    left, right = (nested(tree, depth - 1, 2 * leaf + bit) for bit in (0, 1))
    return {"split": tree["splits"][depth - 1], "left": left, "right": right}


def test_combinations_in_non_symmetric_trees(tmp_path):
    """CatBoost searches for combinations only in symmetric trees, but its files allow them here."""
    symmetric, path = combining_model("Max"), tmp_path / "model.json"
    symmetric.save_model(path, "json")
    saved = json.loads(path.read_text(encoding="utf-8"))
    saved["trees"] = [nested(tree, len(tree["splits"])) for tree in saved.pop("oblivious_trees")]
    path.write_text(json.dumps(saved))
    model = CatBoost().load_model(path, "json")
    assert len(CbmModel.parse(model._serialize_model()).vector(CbmField.STEPS, "<u4"))
    assert sq.read_model(model).inputs.combinations == ((0, 2),)
    assert_explains(model, ROWS)
    assert_close(sq.explain(model, ROWS).values, sq.explain(symmetric, ROWS).values)


def test_the_tested_combinations_have_every_kind_of_member():
    projections = [ctr.projection for ctr in ctrs_of(combining_model(nan_mode="Max"))]
    assert any(p.above for p in projections)
    assert any(p.equal for p in projections)


def test_a_label_combined_with_a_number_is_inexact():
    params = {"max_ctr_complexity": 2, "model_size_reg": 0, "iterations": 20}
    reading = sq.read_model(fit(X[["city", "size"]], y, cat_features=["city"], **params))
    assert reading.inputs.combinations == ()
    assert "max_ctr_complexity=1" in reading.inexact_reason


def test_allowing_combinations_is_not_using_them():
    model = fit(X, y, cat_features=LABELS, max_ctr_complexity=4, depth=1)
    assert sq.read_model(model).inexact_reason is None


@pytest.mark.parametrize(
    "ctr",
    [
        "Borders:TargetBorderCount=3:Prior=0.3:Prior=-2",
        "Buckets:TargetBorderCount=2",
        "BinarizedTargetMeanValue:TargetBorderCount=4:Prior=2",
        "Counter:CtrBorderCount=200",
    ],
)
def test_kinds_of_ctr(ctr):
    params = {"simple_ctr": [ctr], "combinations_ctr": [ctr], "max_ctr_complexity": 2}
    model = fit(X, y, cat_features=LABELS, **params)
    assert ctrs_of(model)
    assert_predicts(model, labelled_rows(80))


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("Logloss", y > 1),
        ("MultiClass", GRADE),
        ("MultiRMSE", np.column_stack([y, X["shop"] / 1e3])),
    ],
)
def test_ctrs_of_classes_and_of_several_targets(loss, target):
    params = {"loss_function": loss, "max_ctr_complexity": 2, "iterations": 12}
    assert_explains(fit(X, target, CatBoost, cat_features=LABELS, **params), ROWS)


def test_labels_of_every_length():
    """Each label gets a value of its own, so one wrong hash shows."""
    rng = np.random.default_rng(0)
    lengths = [*range(70), 127, 128, 129, 192, 193, 1000]
    texts = ["".join(map(chr, rng.integers(33, 127, n))) for n in lengths for _ in range(2)]
    labels = list(dict.fromkeys([*texts, "é", "ÿÿ", "東京", "🙂" * 20]))
    rows = np.array(labels, object)[:, None]
    counts = np.arange(1, len(labels) + 1)
    pool = Pool(rows.repeat(counts, axis=0), counts.repeat(counts), cat_features=[0])
    reading = sq.read_model(fit(pool, None, simple_ctr=["Counter:Prior=0"], iterations=1))
    shares = reading.encode(as_table(rows))[:, 0]
    assert_close(shares / shares[0], counts, 1e-6)


def test_many_labels():
    rng = np.random.default_rng(0)
    rows = rng.integers([1500, 40], size=(3000, 2))
    model = fit(rows, np.sin(rows).sum(axis=1), cat_features=[0, 1], max_ctr_complexity=2)
    assert_predicts(model, rng.integers([1600, 45], size=(300, 2)))


TABLES = {
    "integers as text": lambda rows: rows.astype({"shop": str}),
    "bytes": lambda rows: rows.assign(city=[city.encode() for city in rows["city"]]),
    "polars categories": lambda rows: pl.from_pandas(rows).cast({"city": pl.Categorical}),
    "pyarrow dictionaries": lambda rows: pa.table(rows.astype(dict.fromkeys(LABELS, "category"))),
}


@pytest.mark.parametrize("kind", TABLES)
def test_other_spellings_of_labels(kind):
    reading = pickle.loads(pickle.dumps(sq.read_model(combining_model())))
    table, expected = as_table(TABLES[kind](ROWS)), raw(combining_model(), ROWS)
    assert_close(twins.predict(reading, table), expected)
    assert_close(reading.own_output(table), expected)
    assert_close(twins.predict(reading, table.rows(slice(1))), expected[:1])
    assert_close(sq.explain(reading, TABLES[kind](ROWS)).values, sq.explain(reading, ROWS).values)
    assert reading.encode(table.rows(slice(0))).shape == (0, reading.form.n_features)


@cache
def model_with(labels, one_hot_max_size):
    return fit(*data_with(labels), cat_features=["label"], one_hot_max_size=one_hot_max_size)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("one_hot_max_size", [1, 10])
@pytest.mark.parametrize(
    ("plain", "text"),
    [
        ((False, True), ("False", "True")),
        ((7, 8, -9), ("7.0", "8.0", "-9.0")),
        ((7, 8, 90), ("007", "008", "090")),
    ],
)
def test_labels_of_another_type_are_refused(plain, text, one_hot_max_size, container):
    for fitted, given in ((plain, text), (text, plain)):
        model, frame = model_with(fitted, one_hot_max_size), data_with(fitted)[0]
        assert_label_refused(model, CONTAINERS[container](data_with(given)[0]))
        assert_close(sq.explain(model, CONTAINERS[container](frame)).outputs, raw(model, frame))


@pytest.mark.parametrize("one_hot_max_size", [1, 10])
def test_new_labels_that_look_like_numbers_are_only_unseen(one_hot_max_size):
    model = model_with((7, 8, -9), one_hot_max_size)
    assert_predicts(model, data_with(("7", "6.0", "7.5", "True", "06", 1))[0])


def test_an_accident_of_hashing_among_many_labels_is_no_refusal():
    ids = np.arange(200_000)
    hashes = hash_texts([b"%d" % number for number in ids])
    as_floats = hash_texts([b"%d.0" % number for number in ids + 10**6])
    _, met, new = np.intersect1d(hashes, as_floats, return_indices=True)
    labels = np.r_[met[0], np.arange(9000)].repeat(2)[:, None]
    model = fit(labels, np.sin(labels[:, 0]), cat_features=[0])
    assert f"{new[0] + 10**6}.0" in sq.read_model(model).inputs.labels[0]
    assert_predicts(model, new[:1, None] + 10**6)


def test_integer_labels_beside_floats_in_dictionaries():
    model, rows = fit(X[["shop", "age"]], y, cat_features=["shop"]), ROWS[["shop", "age"]]
    assert_close(twins.predict(model, rows.to_dict("records")), raw(model, rows))
    assert_close(twins.predict(model, rows.to_dict("records")[0]), raw(model, rows[:1]))


def test_unsigned_labels_beyond_the_signed_range():
    codes = np.arange(60) % 3
    frame = pd.DataFrame({"id": np.array([1, 2, 2**64 - 5], np.uint64)[codes]})
    assert_predicts(fit(frame, codes, cat_features=["id"]), frame)


def test_boolean_and_sparse_labels():
    rows = np.column_stack([X["shop"], X["sex"] == "f"])
    model = fit(rows, y, cat_features=[0, 1])
    assert_predicts(model, sparse.csr_matrix(rows[:30]))
    assert_predicts(model, pd.DataFrame(rows[:30]).astype({1: bool}))


@pytest.mark.parametrize(
    ("column", "label", "message"),
    [("city", None, "no missing values.*'city'"), ("shop", 0.5, "integers.*'shop'.*0.5")],
)
def test_labels_that_catboost_refuses(column, label, message):
    rows = ROWS.astype({column: object})
    rows.loc[4, column] = label
    with pytest.raises(ValueError, match=message):
        twins.predict(combining_model(), rows)
