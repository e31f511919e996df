import os
import socket
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.errors import PythonException
from pyspark.sql import SparkSession

import shapquad as sq
from shapquad import distributed
from shapquad.distributed import explain_spark
from tests.cli.loans import FEATURES, explained, fitted, loans, saved, wide_classifier
from tests.cli.own_code import KINDS, ROWS, model_of

MESSAGE_BYTES = 2**21  # in place of Spark Connect's 128 MiB


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        settings = {
            "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
            "spark.connect.grpc.binding.address": "127.0.0.1",
            "spark.connect.grpc.binding.port": str(port),
            "spark.connect.grpc.maxInboundMessageSize": str(MESSAGE_BYTES),
            "spark.sql.session.timeZone": "Europe/Paris",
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


def test_a_sampled_loss_in_its_own_units(spark):
    model, X, y = wide_classifier()
    frame = spark.createDataFrame(pa.table(X[:4].assign(y=y[:4], row=range(4)))).repartition(2)
    explainer = sq.Explainer(model, X[4:8], output="log_loss", relative_error=0.2)
    lazy = explain_spark(explainer, frame, keep="row", y="y", convert=lambda e: e / np.log(2))
    result = lazy.toArrow().sort_by("row").to_pandas().drop(columns="row")
    expected = (explainer(X[:4], y=y[:4]) / np.log(2)).to_frame()
    pd.testing.assert_frame_equal(result, expected, rtol=0, atol=1e-12)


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


@pytest.fixture(scope="module")
def connect(spark):
    """The same Spark, through Spark Connect."""
    pytest.importorskip("grpc")
    from pyspark.sql.connect.session import SparkSession as RemoteSession

    session = RemoteSession(f"sc://127.0.0.1:{spark.conf.get('spark.connect.grpc.binding.port')}")
    yield session
    session.client.close()


def test_a_model_in_spark_connect_is_refused(connect, monkeypatch):
    from pyspark.ml.feature import VectorAssembler
    from pyspark.ml.regression import DecisionTreeRegressor

    monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
    frame = connect.range(8).selectExpr("id", "id * 2 as label")
    vectors = VectorAssembler(inputCols=["id"], outputCol="features").transform(frame)
    with pytest.raises(sq.UnsupportedModelError, match="classic session"):
        sq.Explainer(DecisionTreeRegressor(maxDepth=1).fit(vectors))


def spark_loans(session, **types):
    rows = loans().astype({"Job": object, "Branch": object, "Grade": int} | types)
    return session.createDataFrame(pa.Table.from_pandas(rows)).coalesce(1)


@pytest.mark.parametrize("mode", ["spark", "connect"])
def test_kept_columns_keep_their_types_and_values(mode, request):
    kept = {
        "moment": "timestamp'2020-03-29 01:30:00.000001'",
        "clock": "timestamp_ntz'2020-03-29 02:30:00'",
        "day": "date'2020-01-02'",
        "span": "interval 3 hours",
        "record": "named_struct('at', timestamp'2020-01-01', 'sizes', array(Age, null))",
        "pairs": "map('k', Age)",
        "bytes": "x'7f00'",
        "money": "cast(Age / 7 as decimal(10, 2))",
        "nothing": "null",
        "variant": "parse_json('[1]')",
        "caseless": "collate(Job, 'UTF8_LCASE')",
    }
    frame = spark_loans(request.getfixturevalue(mode))
    frame = frame.selectExpr("*", *(f"{value} as {name}" for name, value in kept.items()))
    lazy = explain_spark(sq.Explainer(fitted("xgboost")), frame, keep=kept)
    assert lazy.dtypes[: len(kept)] == frame.dtypes[-len(kept) :]
    as_text = [f"cast({name} as string)" for name in kept]
    rows = lazy.selectExpr(*as_text, "output").collect()
    assert [row[:-1] for row in rows] == frame.selectExpr(*as_text).collect()
    expected = fitted("xgboost").predict(loans()[FEATURES])
    np.testing.assert_allclose([row[-1] for row in rows], expected, atol=1e-5)


def test_a_timestamp_as_an_input(spark):
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer
    from sklearn.tree import DecisionTreeRegressor

    X = pd.DataFrame({"at": pd.date_range("2020-01-01", periods=6, freq="h", tz="UTC")})
    hours = FunctionTransformer(lambda X: X["at"].dt.tz_convert("UTC").dt.hour.to_frame())
    model = make_pipeline(hours, DecisionTreeRegressor()).fit(X, np.arange(6.0))
    frame = spark.createDataFrame(pa.Table.from_pandas(X))
    np.testing.assert_allclose(
        explain_spark(sq.Explainer(model), frame).toArrow()["output"], range(6), atol=1e-12
    )


def test_an_explainer_larger_than_a_message_of_spark_connect(connect, monkeypatch):
    monkeypatch.setattr(distributed.jobs, "_MOST_BYTES_IN_A_PLAN", MESSAGE_BYTES // 2)
    explainer = sq.Explainer(fitted("xgboost"))
    explainer.ballast = np.random.default_rng(0).bytes(2 * MESSAGE_BYTES)
    for _ in range(2):  # the session has the file by the second time
        lazy = explain_spark(explainer, spark_loans(connect))
    expected = explainer(loans()[FEATURES]).to_frame()
    pd.testing.assert_frame_equal(lazy.toArrow().to_pandas(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "column", "wrong"), [("lightgbm", "Grade", str), ("pipeline", "Branch", float)]
)
def test_labels_of_another_type_are_refused_by_name(spark, kind, column, wrong):
    frame = spark_loans(spark, **{column: wrong})
    with pytest.raises((ValueError, PythonException), match=f"fitted with.*{column!r}"):
        explain_spark(sq.Explainer(fitted(kind)), frame).collect()


def test_a_model_that_needs_the_category_type_is_sent_to_dask(spark):
    import dask.dataframe as dd
    from lightgbm import LGBMRegressor

    X = loans()[["Grade"]].apply(lambda column: column.cat.as_ordered())
    model = LGBMRegressor(n_estimators=5, verbose=-1).fit(X, X["Grade"].cat.codes)
    with pytest.raises((ValueError, PythonException), match="explain_dask"):
        explain_spark(sq.Explainer(model), spark_loans(spark)).collect()
    lazy = distributed.explain_dask(sq.Explainer(model), dd.from_pandas(X, npartitions=2))
    np.testing.assert_allclose(lazy.compute(scheduler="sync")["output"], model.predict(X))


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_columns_and_called_models(spark, kind):
    explainer = sq.Explainer(model_of(kind)[0], ROWS[-6:])
    frame = spark.createDataFrame(ROWS[:8].assign(id=range(8)))
    result = explain_spark(explainer, frame, keep=["id"], reasons=1).toArrow().sort_by("id")
    result = result.to_pandas()
    expected = explainer(ROWS[:8])
    np.testing.assert_allclose(result[list(ROWS)], expected.values, atol=1e-12)
    assert list(result["reason_1"]) == list(expected.reasons(1)["reason_1"])
