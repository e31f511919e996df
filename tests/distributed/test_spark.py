import os
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import SparkSession

import shapquad as sq
from shapquad.distributed import explain_spark
from tests.cli.loans import FEATURES, explained, fitted, loans, saved


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        settings = {
            "spark.master": "local[2]",
            "spark.task.cpus": "2",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.execution.arrow.maxRecordsPerBatch": "25",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        }
        with SparkSession.builder.config(map=settings).getOrCreate() as session:
            yield session


def test_it_matches_the_command_line(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loans().to_parquet("data.parquet")
    expected = explained(saved("xgboost"), "data.parquet", "--keep", "id", "--reasons", "2")
    frame = spark.read.parquet(str(tmp_path / "data.parquet")).repartition(3)
    lazy = explain_spark(sq.Explainer(fitted("xgboost")), frame, keep=["id"], reasons=2)
    result = lazy.toArrow().sort_by("id").to_pandas()
    pd.testing.assert_frame_equal(result, expected, rtol=0, atol=1e-12)


def test_odd_names_one_class_and_one_unpacking(spark, tmp_path):
    from sklearn.ensemble import RandomForestClassifier

    log = tmp_path / "unpacked"

    def note_unpacking():
        with log.open("a") as file:
            print(os.getpid(), file=file)

    class Witness:
        def __reduce__(self):
            return note_unpacking, ()

    names = ["a.b", "c`d", "output"]
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=names)
    model = RandomForestClassifier(3, random_state=0).fit(X, X.to_numpy().argmax(axis=1))
    explainer = sq.Explainer(model)
    explainer.witness = Witness()
    X.assign(row=range(60)).to_parquet(tmp_path / "data.parquet")
    frame = spark.read.parquet(str(tmp_path / "data.parquet")).repartition(4)
    lazy = explain_spark(explainer, frame, keep="row", output_name=2)
    assert lazy.columns == ["row", *names, "base_value", "output_"]
    assert not log.exists()
    result = lazy.toArrow().sort_by("row").to_pandas()
    np.testing.assert_allclose(result[names], explainer(X).values[:, :, 2], atol=1e-12)
    np.testing.assert_allclose(result["output_"], model.predict_proba(X)[:, 2], atol=1e-12)
    processes = log.read_text().split()
    assert len(processes) == len(set(processes)) < 4


def test_offsets_come_from_a_column(spark):
    rows = loans().assign(margin=np.arange(240.0))
    frame = spark.createDataFrame(
        pa.Table.from_pandas(rows.astype({"Job": object, "Branch": object, "Grade": int}))
    )
    lazy = explain_spark(sq.Explainer(fitted("xgboost")), frame, keep="id", offset="margin")
    expected = fitted("xgboost").predict(rows[FEATURES], base_margin=rows["margin"])
    np.testing.assert_allclose(lazy.toArrow().sort_by("id")["output"], expected, atol=1e-4)


def test_it_checks_at_once(spark):
    frame = spark.range(3).toDF(FEATURES[0])
    with pytest.raises(ValueError, match=r"missing columns.*'Job'"):
        explain_spark(sq.Explainer(fitted("xgboost")), frame)
    with pytest.raises(TypeError, match=r"sq\.Explainer"):
        explain_spark(fitted("xgboost"), frame)
