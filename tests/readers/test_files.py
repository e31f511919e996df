import json
import pickle
import re
import subprocess
import sys
import tracemalloc

import catboost
import joblib
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st

import shapquad as sq
from shapquad.errors import UnsupportedModelError
from shapquad.readers.xgboost import ubjson
from shapquad.releases import is_before
from shapquad.tables import as_table
from tests import twins
from tests.readers.booster_checks import assert_read, codes, labelled_data, numeric_data, target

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
    assert_read(path, FRAME[:20], expected)
    assert_read(str(written(tmp_path, path.read_bytes())), FRAME[:20], expected)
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
    slow = ubjson.as_columns(slow)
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


def read_or_refuse(path):
    """A damaged file is refused or else is a model, which its library runs without a crash."""
    tracemalloc.start()
    try:
        reading = sq.read_model(path)
        if reading.n_inputs == 3:
            for rows in (codes(FRAME[:20]), FRAME[:20]):
                assert len(reading.own_output(as_table(rows))) == 20
    except ValueError:
        pass
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 50e6


@settings(max_examples=300)
@given(st.sampled_from(FORMATS), st.randoms(use_true_random=True), st.integers(1, 3))
def test_flipped_bytes(saved, tmp_path_factory, name, random, n_flips):
    content = bytearray(saved[name][0].read_bytes())
    for _ in range(n_flips):
        content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    read_or_refuse(written(tmp_path_factory.getbasetemp(), content))


@settings(max_examples=300)
@given(
    st.sampled_from([name for name in FORMATS if not name.endswith("ubj")]),
    st.randoms(use_true_random=True),
    st.sampled_from(["-2", "-1", "0", "1", "7", "0.5", "999999", "2147483647", "1e400", "9" * 30]),
)
def test_replaced_numbers(saved, tmp_path_factory, name, random, number):
    text = saved[name][0].read_text()
    found = random.choice(list(re.finditer(r"-?\d[\d.E-]*", text.split("parameters:")[0])))
    content = text[: found.start()] + number + text[found.end() :]
    read_or_refuse(written(tmp_path_factory.getbasetemp(), content.encode()))
