"""The command's Parquet output loads as a result."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import shapquad as sq
from shapquad import batches
from shapquad.cli import run
from tests.cli.loans import FEATURES, explained, fitted, loans, saved, wide_classifier


@pytest.fixture(autouse=True)
def data_in_several_batches(in_empty_folder, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 100)
    loans().to_parquet("data.parquet")
    loans().sort_values("Job").to_csv("data.csv", index=False)


@pytest.mark.parametrize("kind", ["xgboost", "pipeline"])
def test_the_output_is_the_librarys_result(kind):
    explained(saved(kind), "data.parquet", "--keep", "id", "--keep", "Age", "--reasons", "1")
    loaded, expected = (
        sq.load("out.parquet", data=loans()),
        sq.explain(fitted(kind), loans()[FEATURES]),
    )
    assert_allclose(loaded.values, expected.values, atol=1e-12)
    assert_allclose(loaded.base_values, expected.base_values)
    assert loaded.row_index.tolist() == list(zip(loans()["id"], loans()["Age"], strict=True))
    assert loaded.reasons()["reason_1"].tolist() == expected.reasons()["reason_1"].tolist()
    assert (loaded.scale, loaded.output_names) == (expected.scale, expected.output_names)
    assert loaded.model_name.startswith(saved(kind))
    assert loaded.model_fingerprint == expected.model_fingerprint


def test_with_data_adds_the_rows_after_the_usual_columns():
    usual = explained(saved("xgboost"), "data.csv", "--reasons", "1")
    more = explained(saved("xgboost"), "data.csv", "--reasons", "1", "--with-data")
    assert list(more) == [*usual, *(f"{name}_data" for name in FEATURES)]
    assert pq.read_metadata("out.parquet").num_row_groups == 3
    loaded = sq.load("out.parquet")
    assert isinstance(loaded.data, pd.DataFrame)
    assert loaded.reasons(1)["reason_1"].tolist() == usual["reason_1"].tolist()


def test_sampled_values_keep_their_errors_and_relativities_their_logarithms():
    model, X, _ = wide_classifier()
    model.booster_.save_model("model.txt")
    X[:2].to_parquet("two.parquet")
    X[2:5].to_parquet("three.parquet")
    explained("model.txt", "two.parquet", "--relativities")
    assert_allclose(sq.load("out.parquet").values, sq.explain(model, X[:2]).values, atol=1e-12)

    options = "--background", "three.parquet", "--scale", "response", "--relative-error", "0.2"
    table = explained("model.txt", "two.parquet", *options)
    loaded = sq.load("out.parquet")
    expected = sq.explain(model, X[:2], X[2:5], output="response", relative_error=0.2)
    assert (loaded.method, loaded.inexact_reason) == ("sampling", expected.inexact_reason)
    assert loaded.background_fingerprint == expected.background_fingerprint
    np.testing.assert_array_equal(loaded.standard_errors, table.filter(like="standard_error"))


def test_options_that_cannot_be_met_are_refused(refusal, monkeypatch):
    def no_card():
        raise ValueError('device="cuda" needs a GPU.')

    monkeypatch.setattr("shapquad.explainer.require_cuda", no_card)
    start = "explain", saved("xgboost"), "data.parquet", "-o", "out.csv"
    assert "--device cuda needs a GPU" in refusal(*start, "--device", "cuda")
    assert "needs a Parquet output" in refusal(*start, "--with-data")


def test_a_report_of_a_file_without_data_is_like_the_models():
    kept = "--keep", "Job", "--keep", "id"
    explained(saved("xgboost"), "data.csv", *kept)
    summaries = []
    for given in (["out.parquet"], [saved("xgboost"), "data.csv", *kept]):
        assert run(["report", *given, "--segments", "Job", "--weights", "id", "--row", "0"]) == 0
        page = Path("report.html").read_text("utf-8")
        assert ("--with-data" in page) == (given == ["out.parquet"])
        assert sq.load("out.parquet").model_fingerprint in page
        lines = page.split("<ul>")[1].split("</ul>")[0].split("<li>")
        summaries.append([line for line in lines if "interact" not in line])
    assert summaries[0] == summaries[1]
    assert "Segments by Job" in summaries[0][-1]


def test_a_stored_result_takes_no_options_of_a_model(refusal):
    explained(saved("xgboost"), "data.parquet")
    assert "--scale needs a model" in refusal("report", "out.parquet", "--scale", "response")
    assert "needs no DATA" in refusal("report", "out.parquet", "data.csv")
    assert "would replace" in refusal("report", "out.parquet", "-o", "out.parquet")
    assert "no record" in refusal("report", "data.parquet")
    assert "its DATA" in refusal("report", saved("xgboost"))


def test_data_in_another_order_is_refused():
    explained(saved("xgboost"), "data.parquet", "--keep", "id")
    with pytest.raises(ValueError, match="another order"):
        sq.load("out.parquet", data=loans()[::-1])
    bare = replace(sq.explain(fitted("xgboost"), loans()[FEATURES]), data=None).save("bare.parquet")
    with pytest.raises(ValueError, match="same order"):
        sq.load(bare, data=loans()[::-1])
