import csv
import os
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import skops.io
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import VotingRegressor
from sklearn.feature_selection import SelectFromModel
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import shapquad as sq
from shapquad import batches, cli
from shapquad.cli import run
from tests.cli.loans import FEATURES, assert_matches_library, explained, fitted, loans, saved


@pytest.fixture(autouse=True)
def data(in_empty_folder):
    loans().to_parquet("data.parquet")


def test_options_reach_the_explainer():
    X = loans()[FEATURES]
    X[:20].to_csv("background.csv", index=False)
    result = explained(
        *(saved("pipeline"), "data.parquet", "--background", "background.csv", "--keep", "id"),
        *("--index", "beta:4,1", "--class", "fair", "--threads", "2"),
        *("--reasons", "1", "--direction", "up"),
    )
    model = fitted("pipeline")
    expected = sq.explain(model, X, X[:20], index=sq.BetaShapley(4, 1)).single_output("fair")
    assert list(result) == ["id", *FEATURES, "base_value", "output", "reason_1", "reason_1_value"]
    np.testing.assert_allclose(result[FEATURES], expected.values, atol=1e-12)
    np.testing.assert_allclose(result["output"], model.predict_proba(X)[:, 1], atol=1e-12)
    assert result["reason_1"].tolist() == expected.reasons(1, direction="up")["reason_1"].tolist()


@pytest.mark.parametrize("kind", ["xgboost", "pipeline"])
def test_row_groups_may_have_their_own_categories(kind, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 100)
    table = pq.read_table("data.parquet")
    with pq.ParquetWriter("groups.parquet", table.schema) as writer:
        for start in range(0, 240, 30):
            group = table[start : start + 30]
            jobs = group["Job"].cast(pa.string()).dictionary_encode().cast(group["Job"].type)
            writer.write_table(group.set_column(3, "Job", jobs))
    result = explained(saved(kind), "groups.parquet", "--keep", "Job")
    assert result.pop("Job").tolist() == loans()["Job"].tolist()
    assert_matches_library(result.rename(columns={"Job_": "Job"}), kind)


def test_response_scale_of_a_class_that_is_a_number(capsys):
    from xgboost import XGBClassifier

    X = loans()[FEATURES[:2]]
    model = XGBClassifier(n_estimators=3).fit(X, X["Age"] % 3)
    model.save_model("model.ubj")
    X[:5].to_parquet("background.parquet")
    options = "--scale", "response", "--class", "2", "--background", "background.parquet"
    result = explained("model.ubj", "data.parquet", *options)
    np.testing.assert_allclose(result["output"], model.predict_proba(X)[:, 2], atol=1e-6)
    assert "Not exact" not in capsys.readouterr().err


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_text_output_loses_nothing(name, delimiter):
    assert run(["explain", saved("xgboost"), "data.parquet", "-o", name]) == 0
    result = pd.read_csv(name, sep=delimiter)
    assert_matches_library(result, "xgboost")


def test_no_text_becomes_a_formula():
    from xgboost import XGBRegressor

    notes = ["=1+1", "+A1", "-A1", "@SUM(1)", " \t=1", "a;=1", "-5", "plain"]
    frame = pd.DataFrame({"=x": np.arange(8.0), "@note": pd.Categorical(notes)})
    frame.to_parquet("data.parquet")
    XGBRegressor(n_estimators=2).fit(frame[["=x"]], frame["=x"]).save_model("model.json")
    options = ["--keep", "@note", "--reasons", "1"]
    assert run(["explain", "model.json", "data.parquet", "-o", "out.csv", *options]) == 0
    with open("out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:2] == ["'@note", "'=x"]
    escaped = ["'=1+1", "'+A1", "'-A1", "'@SUM(1)", "' \t=1", "a;'=1", "-5", "plain"]
    assert [row[0] for row in rows] == escaped
    assert rows[0][4] == "'=x = 0"
    assert float(rows[0][1]) < 0


@pytest.mark.parametrize("command", ["explain", "report"])
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
@pytest.mark.parametrize("victim", ["model.csv", "data.parquet", "background.csv"])
def test_output_never_replaces_an_input(command, link, victim, refusal):
    Path(saved("xgboost")).rename("model.csv")
    loans().to_csv("background.csv")
    output, before = f"./{victim}", Path(victim).read_bytes()
    if link is not None:
        link(victim, output := "link.csv")
    arguments = ["model.csv", "data.parquet", "--background", "background.csv", "-o", output]
    assert "would replace the input" in refusal(command, *arguments)
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--output"),
        (["-o", "out.xlsx"], ".parquet"),
        (["-o", "nowhere/out.csv"], "does not exist"),
        (["-o", "out.csv", "--frobnicate"], "--frobnicate"),
        (["-o", "out.csv", "--index", "banzhaf:2"], "--index"),
        (["-o", "out.csv", "--index", "banzhaf", "--reasons", "1"], "--class"),
        (["-o", "out.csv", "--keep", "name"], "no column 'name'"),
        (["-o", "out.csv", "--class", "great"], "'bad', 'fair', 'good'"),
        (["-o", "out.csv", "--group", "Age,Job"], "NAME=COLUMN"),
        (["-o", "out.csv", "--offset", "Loan amount"], "no finite offset"),
        (["-o", "out.csv", "--offset", "id"], "text"),
        (["-o", "out.csv", "--background", "gone.csv"], "gone.csv is missing"),
        (["-o", "out.csv", "--background", os.devnull], "not a regular file"),
        (["-o", "out.csv", "--missing", "-999"], "XGBoost"),
    ],
)
def test_errors_are_one_line(options, cause, refusal):
    assert cause in refusal("explain", saved("pipeline"), "data.parquet", *options)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_pickle_needs_the_flag(refusal):
    Path("model.json").write_bytes(pickle.dumps(Touches()))
    assert "--allow-pickle" in refusal("explain", "model.json", "data.parquet", "-o", "out.csv")
    assert not Path("ran").exists()
    joblib.dump(fitted("pipeline"), "model.joblib", compress=3)
    assert_matches_library(explained("model.joblib", "data.parquet", "--allow-pickle"), "pipeline")


def test_other_skops_types_are_named(refusal):
    skops.io.dump(fitted("xgboost"), "model.skops")
    flags = refusal("explain", "model.skops", "data.parquet", "-o", "out.csv").split(" add ")[1]
    assert "--trust xgboost.sklearn.XGBRegressor" in flags
    assert_matches_library(explained("model.skops", "data.parquet", *flags.split()), "xgboost")


def test_trees_inside_a_transformer_need_trust(refusal):
    X = loans()[["Age", "Grade"]].astype(float)
    select = SelectFromModel(DecisionTreeRegressor(max_depth=2))
    inner = make_pipeline(select, DecisionTreeRegressor(max_depth=2))
    model = VotingRegressor([("inner", inner)]).fit(X, X["Age"])
    skops.io.dump(model, "model.skops")
    X.to_parquet("data.parquet")
    bunch = ["--trust", "sklearn.utils._bunch.Bunch"]
    line = refusal("explain", "model.skops", "data.parquet", "-o", "out.csv", *bunch)
    assert line.endswith("add --trust sklearn.tree._tree.Tree")
    result = explained("model.skops", "data.parquet", *bunch, *line.split()[-2:])
    np.testing.assert_allclose(result["output"], model.predict(X))


@pytest.mark.parametrize("index", ["shapley", "banzhaf"])
def test_the_negative_class_with_offsets_and_groups(index):
    from xgboost import XGBClassifier

    X = loans()[["Age", "Loan amount", "Grade"]].astype(float)
    margin = np.linspace(-1, 1, len(X))
    model = XGBClassifier(n_estimators=4).fit(X.to_numpy(), X["Age"] + 9 * X["Grade"] > 60)
    model.save_model("model.json")
    X.assign(margin=margin).to_csv("data.csv", index=False, sep=";", decimal=",")
    X[:5].to_parquet("background.parquet")
    result = explained(
        *("model.json", "data.csv", "--class", "0", "--scale", "response", "--index", index),
        *("--offset", "margin", "--group", "Loan=Loan amount,Grade"),
        *("--background", "background.parquet", "--relative-error", "0"),
    )
    assert list(result) == ["Age", "Loan", "base_value", "output"]
    expected = model.predict_proba(X.to_numpy(), base_margin=margin)[:, 0]
    np.testing.assert_allclose(result["output"], expected, atol=1e-6)
    explainer = sq.Explainer(model, X[:5], output="response", groups={"Loan": [1, 2]})
    positive = explainer(X, getattr(sq, index.title())(), offset=margin)
    np.testing.assert_allclose(result[["Age", "Loan"]], -positive.values, atol=1e-12)


def test_a_pipeline_that_mixes_columns(refusal):
    X = loans()[FEATURES]
    model = make_pipeline(clone(fitted("pipeline")[0]), PCA(2), DecisionTreeRegressor(max_depth=3))
    skops.io.dump(model.fit(X, X["Age"]), "model.skops")
    loans().to_csv("data.csv", index=False)
    line = refusal("explain", "model.skops", "data.csv", "-o", "out.csv")
    assert "--background" in line
    flag = [word.rstrip(".") for word in line.split() if word.startswith("--")][-1]
    expected = sq.explain(model, X, columns="transformed").to_frame()
    pd.testing.assert_frame_equal(explained("model.skops", "data.csv", flag), expected)


def test_the_bar_counts_all_rows(capsys, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 100)
    explained(saved("xgboost"), "data.parquet", "--progress")
    shown = capsys.readouterr().err
    assert "240/240" in shown
    assert "/100 " not in shown


def test_the_bar_moves_within_a_batch(monkeypatch):
    steps = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda bar, n_rows: steps.append(n_rows))
    monkeypatch.setattr("shapquad.budgets.CHUNK_BYTES", 4000)
    explained(saved("xgboost"), "data.parquet", "--progress")
    assert any(0 < n_rows < 240 for n_rows in steps)


def signalled(name, on_hangup):
    """Sends a signal to a command that is writing, and returns its messages and exit code."""
    Path("out.csv").write_text("old")
    script = f"""
import signal, sys
from shapquad import batches, cli
from shapquad.cli.writing import TextWriter

def write(self, *batch, write=TextWriter.write):
    write(self, *batch)
    signal.raise_signal(signal.{name})

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.{on_hangup})
batches._MOST_ROWS, TextWriter.write = 100, write
sys.exit(cli.main())
"""
    arguments = ["explain", saved("xgboost"), "data.parquet", "-o", "out.csv"]
    ended = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert sorted(os.listdir()) == ["data.parquet", "model.json", "out.csv"]
    return ended.stderr, ended.returncode


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interruption_leaves_the_old_file(name):
    assert signalled(name, "SIG_DFL") == (b"shapquad: interrupted.\n", 130)
    assert Path("out.csv").read_text() == "old"


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_under_nohup_a_hangup_changes_nothing():
    assert signalled("SIGHUP", "SIG_IGN")[1] == 0
    assert_matches_library(pd.read_csv("out.csv"), "xgboost")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_xgboosts_marker_for_missing_values(suffix):
    from xgboost import XGBRegressor

    X = loans()[FEATURES[:2]].fillna(-999)
    y = X["Loan amount"].replace(-999, 9e3) / 1e3
    model = XGBRegressor(n_estimators=5, missing=-999).fit(X, y)
    model.save_model("model.json")
    getattr(X, f"to_{suffix}")(data := f"data.{suffix}")
    result = explained("model.json", data, "--missing", "-999", "--background", data)
    np.testing.assert_allclose(result["output"], model.predict(X), atol=1e-5)
    np.testing.assert_allclose(result[list(X)], sq.explain(model, X, X).values, atol=1e-12)
    pages = []
    for rows, options in ((X, ["--missing", "-999"]), (X.replace(-999, np.nan), [])):
        getattr(rows, f"to_{suffix}")(data)
        assert run(["report", "model.json", data, "--row", "0", *options]) == 0
        pages.append(Path("report.html").read_text("utf-8").split("<h2")[0])
    assert pages[0] == pages[1]


def test_report():
    options = ["--class", "bad", "--title", "Loans & more", "--row", "3"]
    assert run(["report", saved("pipeline"), "data.parquet", *options]) == 0
    page = Path("report.html").read_text("utf-8")
    assert all(
        part in page for part in ("Loans &amp; more", "240 rows", "class bad", "model.skops")
    )


def test_the_demos_steps_add_up(capsys):
    assert run(["demo"]) == 0
    story = capsys.readouterr().out.split("exact share\n\n")[1].split("\n\n")[0]
    *steps, prediction = (float(line.split()[-1]) for line in story.splitlines())
    assert sum(steps) == pytest.approx(prediction, abs=0.4)
    assert "Body mass index" in Path("shapquad-demo.html").read_text("utf-8")


def test_without_the_extra_it_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setattr(cli.entry, "find_spec", lambda name: None)
    assert 'pip install "shapquad[cli]"' in refusal("demo")


def test_no_arguments_show_the_commands(capsys):
    assert run([]) == 0
    assert "demo" in capsys.readouterr().out
