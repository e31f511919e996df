import datetime
import json
import os
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shapquad import batches
from shapquad.cli import run
from tests.cli.loans import FEATURES, assert_matches_library, explained, loans, saved


def arrow_loans():
    return pa.Table.from_pandas(loans())


def write_parts(*tables):
    Path("parts").mkdir()
    for number, table in enumerate(tables):
        pq.write_table(table, f"parts/part.{number}.parquet")


def write_stream(path):
    with pa.ipc.new_stream(path, arrow_loans().schema) as writer:
        writer.write_table(arrow_loans(), 70)


WRITERS = {
    "pandas": lambda path: loans().to_feather(path, chunksize=70),
    "polars": lambda path: pl.from_pandas(loans()).write_ipc(path),
    "stream": write_stream,
}


@pytest.mark.parametrize("kind", ["xgboost", "pipeline"])
@pytest.mark.parametrize("writer", WRITERS)
def test_feather_files(writer, kind):
    WRITERS[writer]("data")
    result = explained(saved(kind), "data", "--keep", "id", "--progress")
    assert result.pop("id").tolist() == loans()["id"].tolist()
    assert_matches_library(result, kind)


def test_a_folder_is_read_in_the_order_of_its_numbers(monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 50)
    write_parts(*(arrow_loans()[start : start + 20] for start in range(0, 240, 20)))
    for name in ("_SUCCESS", ".part.0.parquet.crc"):
        Path("parts", name).write_text("no rows")
    assert_matches_library(explained(saved("xgboost"), "parts"), "xgboost")


@pytest.mark.parametrize("kind", ["lightgbm", "pipeline"])
@pytest.mark.parametrize("writer", ["pyarrow", "polars"])
def test_hive_folders_hold_labels_numbers_and_gaps(kind, writer):
    rows = loans().astype({"Job": object, "Branch": object, "Grade": int}).assign(place="a/b c")
    keys = ["place", "Branch", "Grade", "Job"]
    if writer == "polars":  # which also stores the keys in the files
        pl.from_pandas(rows).write_parquet("parts", partition_by=keys)
    else:
        pq.write_to_dataset(pa.Table.from_pandas(rows), "parts", keys)
    result = explained(saved(kind), "parts", "--keep", "id", "--keep", "place")
    assert set(result.pop("place")) == {"a/b c"}
    order = result.pop("id").astype(int)
    assert sorted(order) == list(range(240))
    assert rows["Branch"][order].astype(float).is_monotonic_increasing
    assert_matches_library(result, kind, loans()[FEATURES].iloc[order])


def test_parts_may_differ_in_width_and_in_having_only_gaps():
    rows = loans().astype({"Job": object, "Age": float})
    rows.loc[:99, "Job"], rows.loc[200, "Age"] = np.nan, 33.5
    first = pa.Table.from_pandas(rows[:100].astype({"Age": "int8"}))
    write_parts(first, pa.Table.from_pandas(rows[100:]))
    assert pa.types.is_null(first["Job"].type)
    assert_matches_library(explained(saved("pipeline"), "parts"), "pipeline", rows[FEATURES])


def test_a_dask_folder_for_a_model_without_names():
    import dask.dataframe as dd
    from xgboost import XGBRegressor

    X = loans()[FEATURES[:2]]
    model = XGBRegressor(n_estimators=3).fit(X.to_numpy(), X["Age"])
    model.save_model("model.json")
    dd.from_pandas(X, npartitions=12).to_parquet("parts")
    result = explained("model.json", "parts", "--background", "parts")
    np.testing.assert_allclose(result["output"], model.predict(X.to_numpy()), rtol=1e-6)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda: pq.write_table(arrow_loans().drop(["Age"]), "parts/z"),
            "z lacks the column 'Age'",
        ),
        (lambda: loans().astype({"Age": str}).to_parquet("parts/z"), "Age has incompatible types"),
        (lambda: Path("parts/notes.txt").write_text("a,b"), "notes.txt"),
        (lambda: Path("parts/_delta_log").mkdir(), "Delta table"),
        (lambda: Path("parts/part.0.parquet").unlink(), "holds no Parquet"),
    ],
)
def test_folders_that_are_no_table(spoil, cause, refusal):
    write_parts(arrow_loans())
    spoil()
    assert cause in refusal("explain", saved("xgboost"), "parts", "-o", "out.csv")


@pytest.mark.parametrize("role", [["parts"], ["data.parquet", "--background", "parts"]])
@pytest.mark.parametrize("output", ["parts/new.csv", "link/new.csv", "same.parquet"])
def test_the_output_stays_out_of_an_input_folder(role, output, refusal):
    write_parts(arrow_loans())
    loans().to_parquet("data.parquet")
    os.symlink("parts", "link")
    os.link("parts/part.0.parquet", "same.parquet")
    assert "the input parts" in refusal("explain", saved("xgboost"), *role, "-o", output)
    assert os.listdir("parts") == ["part.0.parquet"]


@pytest.mark.parametrize("width", ["decimal32", "decimal64", "decimal128", "decimal256"])
def test_decimals_are_numbers(width):
    if not hasattr(pa, width):
        pytest.skip(f"This PyArrow has no {width}.")
    amounts = [None if x != x else Decimal(f"{x:.2f}") for x in loans()["Loan amount"]]
    column = pa.array(amounts, getattr(pa, width)(9, 2))
    pq.write_table(arrow_loans().set_column(2, "Loan amount", column), "data.parquet")
    result = explained(saved("xgboost"), "data.parquet", "--keep", "Loan amount")
    assert result.pop("Loan amount").tolist() == amounts
    assert_matches_library(result.rename(columns={"Loan amount_": "Loan amount"}), "xgboost")


def test_kept_columns_that_csv_has_no_form_for():
    key, record = uuid.UUID(int=7), {"note": 'a;=1,"é"\n=2', "sizes": [-1, None]}
    kept = {
        "bytes": (pa.array([b"=\xff\x00", None]), "0x3dff00"),
        "uuid": (pa.array([key.bytes, None], pa.uuid()), str(key)),
        "list": (pa.array([[0.1, -2.0], None]), "[0.1, -2.0]"),
        "map": (
            pa.array([[("k", b"\1")], None], pa.map_(pa.string(), pa.binary())),
            '[["k", "0x01"]]',
        ),
        "dates": (pa.array([[datetime.date(2020, 1, 2)], None]), '["2020-01-02"]'),
        "view": (pa.array(["=1", None], pa.string_view()), "'=1"),
        "record": (pa.array([record, None]), None),
    }
    table = arrow_loans()[:2]
    for name, (cells, _) in kept.items():
        table = table.append_column(name, cells)
    pq.write_table(table, "data.parquet")
    arguments = [saved("xgboost"), "data.parquet", *(f"--keep={name}" for name in kept)]
    assert run(["explain", *arguments, "-o", "out.csv"]) == 0
    result = pd.read_csv("out.csv", dtype=str)[list(kept)]
    assert result.iloc[0].tolist()[:-1] == [text for _, text in kept.values()][:-1]
    assert json.loads(result["record"][0]) == record
    assert ";" not in result["record"][0]
    assert result.iloc[1].isna().all()
    assert run(["explain", *arguments, "-o", "out.parquet"]) == 0
    assert (
        pq.read_table("out.parquet", columns=[*kept]).to_pylist()
        == table.select([*kept]).to_pylist()
    )


@pytest.mark.parametrize("kind", ["xgboost", "lightgbm", "histogram", "pipeline"])
@pytest.mark.parametrize(("column", "wrong"), [("Grade", str), ("Branch", float)])
def test_labels_of_another_type_are_refused_by_name(kind, column, wrong, refusal):
    loans().astype({column: wrong}).to_parquet("data.parquet")
    assert repr(column) in refusal("explain", saved(kind), "data.parquet", "-o", "out.csv")
