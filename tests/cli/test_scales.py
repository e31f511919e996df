"""Probabilities, losses, points and relativities through the command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapquad as sq
from shapquad import batches
from shapquad.cli import run
from tests.cli.loans import FEATURES, explained, fitted, loans, saved, wide_classifier

BACKGROUND = "--background", "background.csv"


@pytest.fixture
def files():
    model, X, y = wide_classifier()
    model.booster_.save_model("model.txt")
    X[:4].assign(y=y[:4]).to_csv("data.csv", index=False)
    X[4:8].to_csv("background.csv", index=False)
    return "model.txt", "data.csv"


def test_sampled_and_exact_batches_have_the_same_columns(files, monkeypatch):
    model, X, _ = wide_classifier()
    monkeypatch.setattr(batches, "_MOST_ROWS", 1)
    rows = X.iloc[[4, 0, 4]]  # nothing matters for the background's own row
    rows.to_parquet("data.parquet")
    X[4:5].to_parquet("one.parquet")
    options = "--background", "one.parquet", "--scale", "response", "--relative-error", "0.05"
    result = explained(files[0], "data.parquet", *options, "--reasons", "1")
    expected = sq.explain(model, rows, X[4:5], output="response", relative_error=0.05)
    assert expected.standard_errors.any(axis=1).tolist() == [False, True, False]
    assert_allclose(result[list(X)], expected.values, atol=1e-12)
    assert_allclose(result[[f"{name}_standard_error" for name in X]], expected.standard_errors)
    assert_allclose(result["output"], model.predict_proba(rows)[:, 1])
    assert list(result)[-1] == "reason_1_standard_error"


def test_a_loss(files, refusal):
    model, X, y = wide_classifier()
    options = *files, *BACKGROUND, "--scale", "log_loss", "--relative-error", "0.2"
    assert "--target COLUMN" in refusal("explain", *options, "-o", "out.csv")
    expected = -np.log(model.predict_proba(X[:4])[range(4), y[:4]])
    for index in ("shapley", "banzhaf"):
        assert_allclose(explained(*options, "--target", "y", "--index", index)["output"], expected)
    assert run(["report", *options, "--target", "y", "--row", "0"]) == 0
    page = Path("report.html").read_text("utf-8")
    assert "Sampled, with standard errors" in page
    assert "Not computed. This scale is not additive" in page
    X[:2].assign(y=[1, None]).to_csv("data.csv")
    assert "row 2 has no target" in refusal("explain", *options, "--target", "y", "-o", "out.csv")


def test_refusals_name_the_commands_options(files, refusal):
    command = "explain", *files, "--scale", "response", "-o", "out.csv"
    line = refusal(*command)
    assert "--background FILE" in line
    assert "sq." not in line
    assert "--scale raw" in refusal(*command, *BACKGROUND, "--relativities")
    assert "--relative-error 0.01" in refusal(*command, *BACKGROUND, "--relative-error", "0")


def test_points_and_relativities(files):
    model, X, _ = wide_classifier()
    log_odds = model.predict(X[:4], raw_score=True)
    options = *files, "--times", "-28.85", "--plus", "600", "--scale-name", "=1+<b>"
    assert run(["explain", *options, "--index", "banzhaf", "-o", "out.csv"]) == 0
    result = pd.read_csv("out.csv")
    assert_allclose(result["output"], 600 - 28.85 * log_odds)
    assert set(result["scale"]) == {"'=1+<b>"}
    assert run(["report", *options, "--row", "0"]) == 0
    assert "=1+&lt;b&gt;" in Path("report.html").read_text("utf-8")
    factors = explained(*files, "--relativities").drop(columns="output")
    assert_allclose(factors.prod(axis=1), np.exp(log_odds))


@pytest.mark.parametrize("options", [(), ("--transformed",)])
def test_the_loss_of_classes_that_are_text(options):
    rows = loans()[:6].assign(truth=["bad", "fair", "good"] * 2)
    rows.to_csv("data.csv", index=False)
    files = saved("pipeline"), "data.csv", "--background", "data.csv"
    model = fitted("pipeline")
    result = explained(*files, "--scale", "log_loss", "--target", "truth", *options)
    chances = model.predict_proba(rows[FEATURES])[range(6), [0, 1, 2] * 2]
    assert_allclose(np.exp(-result["output"]), chances, atol=1e-9)
