import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shapquad as sq
from shapquad import batches
from shapquad.cli.parsers import NumberParser
from tests.cli.loans import FEATURES, assert_matches_library, explained, inputs_for, loans, saved

KINDS = ["xgboost", "lightgbm", "catboost", "histogram", "pipeline"]


def text(frame=None, **options):
    return (loans() if frame is None else frame).to_csv(index=False, lineterminator="\n", **options)


def with_cell(column, cell, row=200, **options):
    frame = loans().astype({column: object})
    frame.loc[row, column] = cell
    Path("data.csv").write_text(text(frame, **options))


def with_thousands(marks):
    frame = loans()
    spelled = frame["Loan amount"].map(lambda x: f"{x:,.2f}".translate(str.maketrans(",.", marks)))
    return frame.assign(**{"Loan amount": spelled})


SPELLINGS = {
    "semicolons and decimal commas": lambda: text(sep=";", decimal=","),
    "quoted decimal commas": lambda: text(decimal=","),
    "tabs": lambda: text(sep="\t"),
    "byte-order mark": lambda: "\ufeff" + text(loans().iloc[:, 1:], quoting=csv.QUOTE_ALL),
    "windows lines": lambda: text().replace("\n", "\r\n"),
    "title rows": lambda: 'sep=;\n"Loans; Age, Job"\n\n;;;;;\n' + text(sep=";"),
    "empty rows": lambda: text().replace("\n00007", "\n\n,,,,,\n  \n,,\n00007") + ",,,,,\n",
    "header case": lambda: text(loans().rename(columns=lambda name: f" {name.upper()} ")),
    "column order": lambda: text(loans().iloc[:, ::-1]),
    "a null byte in a note": lambda: text(loans().assign(note="a?")).replace("?", "\0"),
    "padded cells": lambda: text().replace(",", " , "),
    "missing spelled out": lambda: text(na_rep="#N/A"),
    "thousands": lambda: text(with_thousands(",.")),
    "german thousands": lambda: text(with_thousands(".,"), sep=";"),
    "whole labels as floats": lambda: text(loans().astype({"Grade": float})),
    "a line break in a name": lambda: text(loans().assign(**{"long\nnote": "a"})),
    "an open quote in the title": lambda: '"Loans\n' + text(),
    "a line break and text after a quote": lambda: text(
        loans().assign(note="a\nb").assign(size=lambda f: np.where(np.arange(len(f)) % 2, "?", ""))
    ).replace('"a\nb",?', 'c,"Big" box'),
    "a line break in a cell": lambda: text(loans().assign(note='a\n"b", c')),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_files_give_the_librarys_values(kind, suffix):
    frame = loans() if suffix == "csv" else loans().assign(**inputs_for(kind))
    getattr(frame, f"to_{suffix}")(f"data.{suffix}", index=False)
    assert_matches_library(explained(saved(kind), f"data.{suffix}"), kind)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spreadsheet_spellings_change_nothing(spelling):
    Path("data.csv").write_bytes(SPELLINGS[spelling]().encode())
    assert_matches_library(explained(saved("xgboost"), "data.csv"), "xgboost")


def test_compressed_file():
    Path("data.csv.gz").write_bytes(gzip.compress(text().encode()))
    assert_matches_library(explained(saved("xgboost"), "data.csv.gz"), "xgboost")


def test_ids_keep_their_zeros_and_order_across_batches(monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 50)
    with_cell("Age", 33.5)  # the column's first fraction
    result = explained(saved("xgboost"), "data.csv", "--keep", "ID")
    assert result.pop("id").tolist() == loans()["id"].tolist()
    X = loans()[FEATURES].astype({"Age": float})
    X.loc[200, "Age"] = 33.5
    assert_matches_library(result, "xgboost", X)


@pytest.mark.parametrize(
    ("kind", "column", "cell", "cause"),
    [
        ("xgboost", "Age", "forty", "no number"),
        ("xgboost", "Loan amount", "12,5", "decimal mark"),
        ("lightgbm", "Branch", "7", "knows '007'"),
        ("catboost", "Branch", "7", "knows '007'"),
        ("pipeline", "Branch", "1", "knows '1.0'"),
        ("histogram", "Job", "Fixed", "knows 'fixed'"),
        ("pipeline", "Job", "fixed.", "knows 'fixed'"),
        ("lightgbm", "Grade", "A", "no number"),
    ],
)
def test_a_late_bad_cell_is_named(kind, column, cell, cause, refusal, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 64)
    with_cell(column, cell)
    line = refusal("explain", saved(kind), "data.csv", "-o", "out.csv")
    assert f"row 201, column {column!r} holds {cell!r}" in line
    assert cause in line
    assert len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("kind", ["lightgbm", "pipeline"])
def test_flags_accents_and_ordered_labels(kind):
    import joblib
    from lightgbm import LGBMRegressor
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    rng = np.random.default_rng(0)
    risk = pd.Categorical.from_codes(rng.integers(0, 3, 90), ["none", "low", "high"], ordered=True)
    X = pd.DataFrame({"owns": rng.random(90) < 0.5, "risk": risk})
    y = X["owns"] + risk.codes
    model = LGBMRegressor(n_estimators=5, min_child_samples=2, verbose=-1)
    if kind == "pipeline":
        X["risk"] = risk.rename_categories({"high": "élevé"})
        encode = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        model = make_pipeline(make_column_transformer((encode, ["owns", "risk"])), model)
    joblib.dump(model.fit(X, y), "model.joblib")
    Path("data.csv").write_text(text(X).replace("True", "TRUE").replace("é", "e\u0301"), "utf-8")
    result = explained("model.joblib", "data.csv", "--allow-pickle")
    np.testing.assert_allclose(result[list(X)], sq.explain(model, X).values, atol=1e-12)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("Age,Job\n1,fixed\n", "'Loan amount', 'Branch', 'Grade'"),
        ("Age,Age,Loan amount,Job,Branch,Grade\n", "both named 'Age'"),
        ("Age,Loan amount,Job,Branch,Grade\n1,2,fixed,12,5\n1,2,5,fixed,12,5\n", "Line 3 has 6"),
        ("id,Age,Loan amount,Job,Branch,Grade\n1,2,3,,,\nTotal,2,3,,,\n,,,,,\n", "row of totals"),
        ("Age,Loan amount,Job,Branch,Grade\n30,12 EUR,fixed,12,5\n", "'12 EUR'"),
        (
            'Age,Loan amount,Job,Branch,Grade,note\n1,2,,,,\n1,2,,,,"a\n3,4,,,,\n',
            "Line 3 has a quote",
        ),
        (
            'Age,note,Loan amount,Job,Branch,Grade\n1,"a,2,,,\n3,"b",4,,,\n5,c,6,,,\n',
            "Line 2 has a quote",
        ),
        ('Loans\nAge,Loan amount,Job,Branch,Grade,"note\n1,2,,,,\n', "Line 2 has a quote"),
        pytest.param(
            'Age,Loan amount,Job,Branch,Grade,note\n1,2,,,,"a\n' + "3,4,,,,\n" * 600_000,
            "Line 2 has a quote",
            id="an open quote in a large file",
        ),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_broken_files(content, cause, refusal):
    Path("data.csv").write_text(content)
    assert cause in refusal("explain", saved("xgboost"), "data.csv", "-o", "out.csv")


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_header_alone_gives_columns_without_rows(ending):
    Path("data.csv").write_text(",".join(FEATURES) + ending)
    result = explained(saved("xgboost"), "data.csv")
    assert (len(result), list(result)) == (0, [*FEATURES, "base_value", "output"])


def test_a_model_without_names_goes_by_position(refusal):
    from xgboost import XGBRegressor

    X = np.random.default_rng(0).normal(size=(50, 3))
    model = XGBRegressor(n_estimators=3).fit(X, X[:, 0] - X[:, 2])
    model.save_model("model.json")
    expected = sq.explain(model, X).values
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    np.savetxt("bare.csv", X, delimiter=",")
    frame.to_csv("indexed.csv")
    pd.DataFrame(X).to_csv("numbered.csv", index=False)
    Path("titled.csv").write_text("Title\n" + text(frame, sep=";", decimal=","))
    for name in ("bare.csv", "indexed.csv", "numbered.csv", "titled.csv"):
        np.testing.assert_allclose(explained("model.json", name).iloc[:, :3], expected, atol=1e-12)
    frame.assign(id=7).to_csv("extra.csv", index=False)
    assert "by position" in refusal("explain", "model.json", "extra.csv", "-o", "out.csv")
    result = explained("model.json", "extra.csv", "--keep", "id", "--background", "indexed.csv")
    np.testing.assert_allclose(result[["a", "b", "c"]], sq.explain(model, X, X).values, atol=1e-12)


@pytest.mark.parametrize(
    ("line", "row"),
    [
        ("1.5,NA,3", [1.5, np.nan, 3]),
        ("1.5,,", [1.5, np.nan, np.nan]),
        ("?;2,5;", [np.nan, 2.5, np.nan]),
        ("TRUE,\u22122,1 234.5", [1, -2, 1234.5]),
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(line, row, capsys, refusal):
    from xgboost import XGBRegressor

    X = np.random.default_rng(0).normal(size=(50, 3))
    model = XGBRegressor(n_estimators=3).fit(X, X.sum(axis=1))
    model.save_model("model.json")
    Path("data.csv").write_text(f"{line}\n{(';' if ';' in line else ',').join('456')}\n", "utf-8")
    expected = sq.explain(model, np.array([row, [4, 5, 6]])).values
    np.testing.assert_allclose(
        explained("model.json", "data.csv").iloc[:, :3], expected, atol=1e-12
    )
    assert "no header" in capsys.readouterr().err
    Path("data.csv").write_text("age,2019,2020\n4,5,6\n")
    assert "header or data" in refusal("explain", "model.json", "data.csv", "-o", "out.csv")


def test_a_first_row_with_labels_is_no_header(refusal):
    import joblib
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeRegressor

    X = np.array([["red", "big"], ["blue", "big"], ["red", "small"]], object)
    model = make_pipeline(OneHotEncoder(), DecisionTreeRegressor()).fit(X, [1, 2, 4])
    joblib.dump(model, "model.joblib")
    for header in (False, ["colour", "size"], ["big", "red"]):
        pd.DataFrame(X).to_csv("data.csv", index=False, header=header)
        result = explained("model.joblib", "data.csv", "--allow-pickle")
        np.testing.assert_allclose(result["output"], [1, 2, 4])
    Path("data.csv").write_text("green,big\nred,big\n")
    arguments = "explain", "model.joblib", "data.csv", "-o", "out.csv", "--allow-pickle"
    assert "header or data" in refusal(*arguments)


@pytest.mark.parametrize(
    "head", ["", "Loans\n", "Loans,,,\n", "2024,,,\nx0,a,b,c\n", "x0,a;b,b,c\n"]
)
def test_first_rows_with_gaps_are_told_from_titles(head):
    from xgboost import XGBRegressor

    X = np.random.default_rng(0).normal(size=(50, 3))
    model = XGBRegressor(n_estimators=3).fit(X, X.sum(axis=1))
    model.save_model("model.json")
    Path("data.csv").write_text(f"{head}first,,,-1\n8,1,2,3\n")
    expected = sq.explain(model, [[np.nan, np.nan, -1], [1, 2, 3]]).outputs
    result = explained("model.json", "data.csv", "--keep", "x0")
    np.testing.assert_allclose(result["output"], expected)


def test_long_lines_with_semicolons():
    Path("data.csv").write_text(text(loans()[:3].assign(note="a" * 150_000), sep=";"))
    result = explained(saved("xgboost"), "data.csv")
    assert_matches_library(result, "xgboost", inputs_for("xgboost")[:3])


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.sampled_from(".,"))
def test_every_float_comes_back_to_the_bit(values, mark):
    cells = pa.array([f" {value!r} ".replace(".", mark) for value in [*values, 0.5]])
    numbers = NumberParser(None, ";")
    numbers.learn([cells])
    assert numbers(cells).to_pylist() == [*values, 0.5]
