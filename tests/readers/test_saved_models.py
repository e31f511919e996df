import json
import pickle
import re
import subprocess
import sys
import tracemalloc
from collections import Counter
from contextlib import suppress
from random import Random

import catboost
import joblib
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from hypothesis import given
from hypothesis import strategies as st

import shapquad as sq
from shapquad.data import as_table
from shapquad.errors import UnsupportedModelError
from shapquad.readers.xgboost import ubjson
from shapquad.releases import is_before
from tests import twins
from tests.readers.booster_checks import (
    assert_explained,
    assert_read,
    codes,
    labelled_data,
    numeric_data,
    target,
)

X, y = numeric_data()
FRAME, LABELS = labelled_data()
VECTOR_FORMATS = [] if is_before("xgboost", "3.2") else ["vector.json", "vector.ubj"]
FORMATS = ["json", "ubj", *VECTOR_FORMATS, "txt"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each format, a file and its model's raw output for FRAME[:20]."""
    folder, files = tmp_path_factory.mktemp("models"), {}
    options = {"n_estimators": 2, "max_depth": 2, "enable_categorical": True}
    scalar = xgb.XGBClassifier(**options).fit(FRAME, target("classes", LABELS))
    vector = xgb.XGBRegressor(**options, multi_strategy="multi_output_tree")
    vector.fit(codes(FRAME), target("two targets", LABELS))
    for name in FORMATS[:-1]:
        model, rows = (vector, codes(FRAME)) if "vector" in name else (scalar, FRAME)
        model.save_model(folder / f"model.{name}")
        files[name] = folder / f"model.{name}", model.predict(rows[:20], output_margin=True)
    model = lgb.LGBMRegressor(n_estimators=3, num_leaves=5, min_data_per_group=2, verbose=-1)
    model.fit(FRAME, LABELS).booster_.save_model(folder / "model.txt")
    files["txt"] = folder / "model.txt", model.predict(FRAME[:20])
    return files


def written(folder, content):
    (folder / "model").write_bytes(content)
    return folder / "model"


@pytest.mark.parametrize("name", FORMATS)
def test_file_is_recognised_by_content(saved, name, tmp_path, capfd):
    path, expected = saved[name]
    rows = codes(FRAME[:20]) if "vector" in name else FRAME[:20]
    assert_read(path, rows, expected)
    assert_read(str(written(tmp_path, path.read_bytes())), rows, expected)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["cbm", "json"])
def test_catboost_files(name, tmp_path):
    model = catboost.CatBoostRegressor(3, depth=2, verbose=0, allow_writing_files=False).fit(X, y)
    model.save_model(str(tmp_path / "model"), format=name)
    np.testing.assert_allclose(twins.predict(tmp_path / "model", X[:9]), model.predict(X[:9]))


def test_text_with_windows_line_ends(saved, tmp_path):
    path, expected = saved["txt"]
    assert_read(written(tmp_path, path.read_bytes().replace(b"\n", b"\r\n")), FRAME[:20], expected)


def test_files_need_no_library(saved):
    script = (
        "import sys; sys.modules.update(xgboost=None, lightgbm=None); import shapquad as sq\n"
        "for reading in map(sq.read_model, sys.argv[1:]):\n"
        "    assert reading.form.n_trees > 1 and reading.own_output is None"
    )
    subprocess.run([sys.executable, "-c", script, *(p for p, _ in saved.values())], check=True)


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize("name", ["json", "ubj"])
@pytest.mark.parametrize("options", [{}, {"booster": "dart", "rate_drop": 0.3}])
def test_early_stopping_follows_the_object_that_saved(name, options, tmp_path):
    model = xgb.XGBRegressor(n_estimators=30, early_stopping_rounds=2, learning_rate=1, **options)
    model.fit(X[:100], y[:100], eval_set=[(X[100:], y[100:])], verbose=False)
    booster, path = model.get_booster(), tmp_path / f"model.{name}"
    assert model.best_iteration + 1 < booster.num_boosted_rounds()
    model.save_model(path)
    assert_read(path, X[:20], model.predict(X[:20]))
    booster.save_model(path)
    assert_read(path, X[:20], booster.inplace_predict(X[:20]))


def test_pruned_trees_in_a_file(tmp_path):
    model = xgb.XGBRegressor(n_estimators=3, tree_method="exact", gamma=15).fit(X, y)
    model.save_model(tmp_path / "model.json")
    assert_read(tmp_path / "model.json", X[:20], model.predict(X[:20]))


def test_lockstep_parsing_equals_parsing_one_by_one():
    # Over 128 trees, so that their ids have two widths.
    model = xgb.XGBRegressor(n_estimators=140, max_depth=2, enable_categorical=True)
    export = bytes(model.fit(FRAME, LABELS).get_booster().save_raw("ubj"))
    fast, slow = (
        ubjson.loads(export, key)["learner"]["gradient_booster"]["model"]["trees"]
        for key in ("trees", "nothing")
    )
    slow = ubjson.as_fields(slow)
    assert fast.keys() == slow.keys()
    for field, column in fast.items():
        np.testing.assert_array_equal(column.values, slow[field].values)
        np.testing.assert_array_equal(column.counts, slow[field].counts)


def test_unlike_records_are_parsed_one_by_one():
    def key(text):
        return b"L" + len(text).to_bytes(8) + text

    records = b"{" + key(b"a") + b"i\x01}{" + key(b"a") + b"i\xff}"
    document = b"{" + key(b"trees") + b"[#i\x02" + records + b"i\x01z[TZU\xff]}"
    assert ubjson.loads(document, "trees") == {
        "trees": [{"a": 1}, {"a": -1}],
        "z": [True, None, 255],
    }


def test_pickles_are_refused_with_the_way_out(tmp_path):
    model = xgb.XGBRegressor(n_estimators=1).fit(X, y)
    joblib.dump(model, tmp_path / "packed", compress=3)
    contents = [pickle.dumps(model, protocol) for protocol in (0, 2, 5)]
    for content in [*contents, (tmp_path / "packed").read_bytes()]:
        with pytest.raises(ValueError, match=r"pickle.*load it yourself"):
            sq.read_model(written(tmp_path, content))


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b'{"a": 1}', b'[{"nodeid": 0}]', b"binf"])
def test_other_files_are_refused(content, tmp_path):
    with pytest.raises(ValueError, match="no format that shapquad reads"):
        sq.read_model(written(tmp_path, content))


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(ValueError, match="is missing"):
        sq.read_model(tmp_path / "absent")
    with pytest.raises(ValueError, match="not a regular file"):
        sq.read_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "known"), [("json", b"multi:softprob"), ("txt", b"regression"), ("json", b'"gbtree"')]
)
def test_unknown_objective_or_booster_is_refused_by_name(saved, name, known, tmp_path):
    content = saved[name][0].read_bytes().replace(known, re.sub(rb"[\w:]+", b"novel", known))
    with pytest.raises(UnsupportedModelError, match="'novel'"):
        sq.read_model(written(tmp_path, content))


@pytest.mark.parametrize(
    "content",
    [
        b'{"learner":' + b"[" * 100_000,
        b"{i\x01a" + b"[" * 100_000,
        b"{i\x01a" * 100_000,
        b"{i\x05trees[#i\x01" + (b"{L" + (1).to_bytes(8) + b"a") * 100_000,
        b"{i\x01a[$d#L" + (2**60).to_bytes(8),
        b"{i\x01a[#L" + (2**60).to_bytes(8) + b"ZZZ",
        b"{i\x05trees[#L" + (2**60).to_bytes(8) + b"{L" + bytes(8) + b"i\x01}",
        b"{i\x01a[$Z#L" + (2**60).to_bytes(8),
        b"{i\x01aSL" + (-9).to_bytes(8, signed=True),
    ],
    ids=range(9),
)
def test_deep_nesting_and_huge_counts(content, tmp_path):
    with pytest.raises(ValueError, match="corrupt"):
        sq.read_model(written(tmp_path, content))


@pytest.mark.parametrize(
    ("field", "node", "number", "fault"),
    [
        ("left_children", 1, 0, "cycle"),
        ("left_children", 1, 1, "more than one parent"),
        ("right_children", 0, 99, "out of range"),
        ("split_indices", 0, 3, "feature that does not exist"),
        ("parents", 2, 10**6, "parent does not exist"),
        ("sum_hessian", 1, -1.0, "cover"),
        ("default_left", 0, 7, "neither 0 nor 1"),
        ("categories", 0, -1, "Category codes"),
    ],
)
def test_faulty_nodes_are_named(saved, field, node, number, fault, tmp_path):
    document = json.loads(saved["json"][0].read_bytes())
    document["learner"]["gradient_booster"]["model"]["trees"][0][field][node] = number
    with pytest.raises(ValueError, match=fault):
        sq.read_model(written(tmp_path, json.dumps(document).encode()))


@given(st.sampled_from(FORMATS), st.floats(0, 1))
def test_truncated_files_are_refused(saved, tmp_path_factory, name, share):
    content = saved[name][0].read_bytes().rstrip()
    cut = content[: int(share * (len(content) - 1))]
    with pytest.raises(ValueError, match=r"corrupt|no format"):
        sq.read_model(written(tmp_path_factory.getbasetemp(), cut))


def with_other_statistics(document):
    for tree in document["learner"]["gradient_booster"]["model"]["trees"]:
        for field in ("loss_changes", "base_weights"):
            tree[field] = [7.5] * len(tree[field])
    return document


def backwards(pairs):
    return dict(pairs[::-1])


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("json", lambda c: json.dumps(json.loads(c), indent=2).encode()),
        ("json", lambda c: json.dumps(json.loads(c, object_pairs_hook=backwards)).encode()),
        ("json", lambda c: json.dumps(with_other_statistics(json.loads(c))).encode()),
        ("json", lambda c: c.replace(b'"tree_param":', b'"novel":[1,2],"tree_param":')),
        ("json", lambda c: c.replace(b'"attributes":{', b'"attributes":{"owner":"risk",')),
        ("ubj", lambda c: c[:-1] + b"L" + (5).to_bytes(8) + b"noveli\x01}"),
        ("txt", lambda c: re.sub(rb"(split_gain|internal_value|leaf_weight)=\S+", rb"\1=7.5", c)),
        ("txt", lambda c: re.sub(rb"tree_sizes=.*\n", b"novel=1\n", c)),
        ("txt", lambda c: c.replace(b"[learning_rate: 0.1]", b"[learning_rate: 9]")),
    ],
)
def test_harmless_edits_change_no_value(saved, name, edit, tmp_path):
    path, expected = saved[name]
    edited = written(tmp_path, edit(path.read_bytes()))
    assert edited.read_bytes() != path.read_bytes()
    assert_read(edited, FRAME[:20], expected)
    assert_explained(edited, FRAME[:20], sq.explain(path, FRAME[:20]).values)


def flip_bits(content, random):
    flipped = bytearray(content)
    for _ in range(random.randint(1, 3)):
        flipped[random.randrange(len(flipped))] ^= 1 << random.randrange(8)
    return bytes(flipped)


def replace_number(content, random):
    # XGBoost's parser wraps integers beyond 64 bits, so it would read another model.
    numbers = ["-2", "-1", "0", "1", "7", "0.5", "999999", "2147483647", "1e400", "9" * 18]
    found = random.choice(list(re.finditer(rb"-?\d[\d.E-]*", content.split(b"parameters:")[0])))
    return content[: found.start()] + random.choice(numbers).encode() + content[found.end() :]


def outcome(path, original):
    """What becomes of a damaged file: our own refusal, or a model that its library agrees with."""
    try:
        reading = sq.read_model(path)
    except ValueError as error:
        is_ours = re.match(r"The model file|Cannot explain this|This model comes from", str(error))
        return "refused" if is_ours else repr(error)
    rows = np.zeros((20, reading.n_inputs))
    rows[:, :3] = codes(FRAME[:20])[:, : reading.n_inputs]
    ours = twins.predict(reading, rows)
    with np.errstate(over="ignore"):
        scale = np.float32(abs(reading.form.value[reading.form.left < 0]).max())
    np.testing.assert_allclose(ours, reading.own_output(as_table(rows)), 1e-5, 1e-5 * max(scale, 1))
    with suppress(ValueError):  # damaged labels may be refused, but must not crash the library
        reading.own_output(as_table(FRAME[:20]))
    is_same = ours.shape == original.shape and np.allclose(ours, original, atol=1e-5)
    return "unchanged" if is_same else "changed"


@pytest.mark.parametrize(
    ("name", "damage"),
    [(name, flip_bits) for name in FORMATS]
    + [(name, replace_number) for name in FORMATS if not name.endswith("ubj")],
)
def test_damaged_files_are_refused_or_agree_with_their_library(saved, name, damage, tmp_path):
    (path, original), random = saved[name], Random(0)
    damaged = (written(tmp_path, damage(path.read_bytes(), random)) for _ in range(300))
    tracemalloc.start()
    try:
        outcomes = Counter(outcome(file, original) for file in damaged)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6
    assert set(outcomes) <= {"refused", "unchanged", "changed"}
    # Most bytes belong to keys, lengths and links, and the rest to statistics, bounds and leaves.
    is_flipped = damage is flip_bits
    assert outcomes["refused"] >= 75
    assert outcomes["unchanged"] >= (6 if is_flipped else 30)
    assert is_flipped or outcomes["changed"] >= 2
