"""CatBoost's model files, whole and damaged."""

import json
import subprocess
import sys

import numpy as np
import pytest
from catboost import CatBoostClassifier

from shapquad.data import as_table
from shapquad.readers.catboost import read, read_file
from tests.readers.catboost_models import (
    LABELS,
    assert_close,
    assert_predicts,
    fit,
    labelled_data,
    labelled_rows,
)

X, y = labelled_data(200)
ROWS = labelled_rows()


def saved(folder, policy="SymmetricTree", format="cbm"):
    target = np.array(["low", "mid", "top"])[np.digitize(y, [0, 1.5])]
    params = {"grow_policy": policy, "max_ctr_complexity": 3, "nan_mode": "Max", "depth": 3}
    model = fit(X, target, CatBoostClassifier, cat_features=LABELS, model_size_reg=0, **params)
    model.set_scale_and_bias(0.5, [1, 2, 3])
    model.save_model(str(folder / "model"), format)
    return model, folder / "model"


@pytest.mark.parametrize("policy", ["SymmetricTree", "Lossguide"])
@pytest.mark.parametrize("format", ["cbm", "json"])
def test_a_file_reads_as_its_model(tmp_path, policy, format):
    model, path = saved(tmp_path, policy, format)
    from_file, live = read_file(path), read(model)
    assert_predicts(model, ROWS, read_from=from_file)
    assert_close(np.sort(from_file.form.cover), np.sort(live.form.cover))  # nodes may move
    assert from_file.inputs.combinations == live.inputs.combinations
    for field in ("input_names", "classes", "link", "inexact_reason"):
        assert getattr(from_file, field) == getattr(live, field)


def test_a_cbm_file_needs_no_catboost(tmp_path):
    model, path = saved(tmp_path)
    script = (
        "import sys, pathlib; sys.modules['catboost'] = None\n"
        "from shapquad.readers.catboost import read_file\n"
        "reading = read_file(pathlib.Path(sys.argv[1]))\n"
        "print(reading.form.n_trees, reading.own_output)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.split() == [str(model.tree_count_), "None"]


def test_truncated_cbm_files_are_refused(tmp_path):
    _, path = saved(tmp_path)
    data = path.read_bytes()
    for length in [*range(4, 16), *range(16, len(data), 97), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"corrupt.* cut short"):
            read_file(path)


@pytest.mark.parametrize("policy", ["SymmetricTree", "Lossguide"])
def test_damaged_cbm_files_are_refused_or_usable(tmp_path, policy):
    model, path = saved(tmp_path, policy)
    for key in ("params", "training", "output_options", "catboost_version_info"):
        del model.get_metadata()[key]  # so that the damage falls on the structure
    data, table = np.frombuffer(model._serialize_model(), np.uint8), as_table(ROWS)
    rng, n_refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = data.copy()
        damaged[rng.integers(4, len(data))] = rng.choice([0, 1, 127, 255, rng.integers(256)])
        path.write_bytes(damaged.tobytes())
        try:
            reading = read_file(path)
            if reading.n_inputs == table.n_columns:
                assert len(reading.encode(table)) == len(reading.own_output(table)) == len(ROWS)
        except ValueError:
            n_refused += 1
    assert 20 < n_refused < 280


def test_damaged_json_files_are_refused(tmp_path):
    _, path = saved(tmp_path, format="json")
    text = path.read_text()
    wild = json.loads(text)
    wild["oblivious_trees"][0]["splits"][0]["split_index"] = 2**30
    for damaged in (text[: len(text) // 2], json.dumps(wild)):
        path.write_text(damaged)
        with pytest.raises(ValueError, match=r"corrupt.* cut short"):
            read_file(path)


@pytest.mark.parametrize(
    ("target", "params"),
    [
        (np.column_stack([y, -y]), {"loss_function": "MultiRMSE"}),
        (y, {"simple_ctr": ["BinarizedTargetMeanValue:TargetBorderCount=3"]}),
        (y, {"simple_ctr": ["Borders:TargetBorderCount=3", "Borders:TargetBorderCount=1"]}),
    ],
)
def test_ctrs_that_json_does_not_keep_are_refused(tmp_path, target, params):
    model = fit(X, target, cat_features=LABELS, **params)
    assert_predicts(model, ROWS)
    model.save_model(str(tmp_path / "model"), "json")
    with pytest.raises(ValueError, match=r"CTRs do not survive.*\.cbm"):
        read_file(tmp_path / "model")


def test_a_model_without_leaf_weights_is_refused(tmp_path):
    _, path = saved(tmp_path, format="json")
    model = json.loads(path.read_text())
    for tree in model["oblivious_trees"]:
        del tree["leaf_weights"]
    path.write_text(json.dumps(model))
    with pytest.raises(ValueError, match="weights of its leaves"):
        read_file(path)
