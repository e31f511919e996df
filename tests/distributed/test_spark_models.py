"""Spark ML's own models, against Spark's `transform`."""

import pickle
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml import Pipeline, PipelineModel, classification, feature, regression
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import TrainValidationSplitModel
from pyspark.sql import SparkSession

import shapquad as sq
from shapquad.distributed import explain_spark
from tests import twins
from tests.others.tree_checks import X, Y, assert_exact

JOBS = np.array(["cook", "nurse", "pilot", "smith", "vet"])[np.digitize(X.b, [-1, -0.3, 0.3, 1])]
FRAME = pd.DataFrame(
    {
        "a": X.a,
        "job": JOBS,
        "size": (2 * X.c).round().astype("Int64").mask(X.d > 0.8) + 9,
        "branch": 7 + np.digitize(X.d, [-0.5, 0.5]),
    }
)
TARGET = Y + 3 * (JOBS == "pilot") + X.d.to_numpy()
SMALL = {"maxDepth": 4, "seed": 0}


@pytest.fixture(scope="module")
def spark():
    settings = {
        "spark.master": "local[1]",
        "spark.task.cpus": "1",  # the JVM keeps the settings of an earlier session
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",  # which warms up sooner
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        with SparkSession.builder.config(map=settings).getOrCreate() as session:
            yield session


def in_spark(rows):
    return SparkSession.active().createDataFrame(pa.Table.from_pandas(rows, preserve_index=False))


def predicted(model, column):
    def function(rows):
        return np.array(
            [row[0] for row in model.transform(in_spark(rows)).select(column).collect()]
        )

    return function


@pytest.fixture(scope="module")
def vectors(spark):
    """A frame with a vector of two numbers and a category, and those vectors as an array."""
    rows = FRAME.assign(c=X.c, real=TARGET, bit=1.0 * (TARGET > 0), weight=1 + abs(X.d))
    rows["grade"] = np.digitize(TARGET, [-0.5, 1])
    steps = [
        feature.StringIndexer(inputCol="job", outputCol="code"),
        feature.VectorAssembler(inputCols=["a", "code", "c"], outputCol="features"),
    ]
    frame = Pipeline(stages=steps).fit(in_spark(rows)).transform(in_spark(rows)).cache()
    return frame, np.array([row[0] for row in frame.select("features").collect()])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (regression.DecisionTreeRegressor, {"labelCol": "real"}),
        (regression.RandomForestRegressor, {"labelCol": "real", "numTrees": 3}),
        (regression.GBTRegressor, {"labelCol": "real", "maxIter": 2}),
        (classification.DecisionTreeClassifier, {"labelCol": "bit"}),
        (classification.RandomForestClassifier, {"labelCol": "grade", "numTrees": 3}),
        (classification.GBTClassifier, {"labelCol": "bit", "maxIter": 2}),
    ],
)
def test_tree_models(vectors, kind, options):
    frame, rows = vectors
    model = kind(weightCol="weight", **SMALL, **options).fit(frame)
    assert " in {" in model.toDebugString
    rows = rows[:24].copy()
    rows[1, 0], rows[2:9, 1] = np.nan, [1.5, np.nan, -1, 9, -0.5, 2.5, 0.5]

    def each(method):
        return lambda rows: np.array([method(Vectors.dense(row)) for row in rows])

    if kind is classification.GBTClassifier:
        assert_exact(model, each(lambda row: model.predictRaw(row)[1]), rows)
        positive = each(lambda row: model.predictProbability(row)[1])
        assert_exact(model, positive, rows, output="response", is_sum=False)
    else:
        assert_exact(model, each(getattr(model, "predictProbability", model.predict)), rows)
    if kind is regression.DecisionTreeRegressor:  # the covers are the weights
        mean = np.average(TARGET, weights=1 + abs(X.d))
        assert sq.Explainer(model).base_value == pytest.approx(mean)


@pytest.fixture(scope="module")
def pipeline(spark):
    keep = {"handleInvalid": "keep"}
    stages = [
        feature.StringIndexer(inputCol="outcome", outputCol="label"),
        feature.StringIndexer(inputCols=["job", "branch"], outputCols=["code", "site"], **keep),
        feature.OneHotEncoder(inputCol="site", outputCol="sites"),
        feature.Imputer(inputCol="size", outputCol="filled"),
        feature.VectorAssembler(inputCols=["a"], outputCol="numbers"),
        feature.StandardScaler(inputCol="numbers", outputCol="standard", withMean=True),
        feature.MinMaxScaler(inputCol="standard", outputCol="scaled"),
        feature.VectorAssembler(inputCols=["scaled", "code", "filled", "sites"], outputCol="all"),
        classification.RandomForestClassifier(featuresCol="all", numTrees=4, **SMALL),
        feature.IndexToString(inputCol="prediction", outputCol="named", labels=["a", "b"]),
    ]
    rows = FRAME.assign(outcome=np.where(TARGET > -1, "good", "bad"))
    return Pipeline(stages=stages).fit(in_spark(rows))


def test_a_pipeline(pipeline):
    rows = FRAME.copy()
    rows.loc[0, "job"], rows.loc[1, "job"], rows.loc[2, "branch"] = "spy", None, 3
    rows.loc[0, "size"] = None
    result = assert_exact(pipeline, predicted(pipeline, "probability"), rows)
    assert list(result.output_names) == ["good", "bad"]
    assert sq.Explainer(TrainValidationSplitModel(pipeline)).input_names == list(FRAME)
    with pytest.raises(ValueError, match=r"VectorAssembler makes no prediction.*column 'a'"):
        sq.explain(pipeline, FRAME.assign(a=np.nan))
    with pytest.raises(ValueError, match="fitted with labels such as"):
        sq.explain(pipeline, FRAME.assign(job=1))


def test_a_pipeline_on_the_cluster(pipeline):
    explainer = sq.Explainer(pipeline)
    found = explain_spark(explainer, in_spark(FRAME), output_name="bad").toArrow()
    values = np.column_stack([found[name] for name in FRAME])
    np.testing.assert_allclose(values, explainer(FRAME).values[..., 1], atol=1e-12)


def test_a_reloaded_pipeline_of_vectors_on_the_cluster(vectors, tmp_path):
    frame, rows = vectors
    stages = [
        feature.VectorIndexer(inputCol="features", outputCol="indexed", maxCategories=5),
        regression.GBTRegressor(featuresCol="indexed", labelCol="real", maxIter=2, **SMALL),
    ]
    Pipeline(stages=stages).fit(frame).save(str(tmp_path / "model"))
    model = PipelineModel.load(str(tmp_path / "model"))
    found = explain_spark(sq.Explainer(model), frame, keep="real").toArrow()
    values = np.column_stack([found[name] for name in ("a", "code", "c")])
    np.testing.assert_allclose(
        values[:3], twins.values(twins.path_dependent_worth(model, rows[:3]))
    )
    own = model.transform(frame).select("prediction").toArrow()["prediction"]
    np.testing.assert_allclose(found["output"], own)


def test_the_guard_asks_spark_before_the_job_starts(vectors):
    frame, _ = vectors
    reading = sq.read_model(regression.DecisionTreeRegressor(labelCol="real").fit(frame))
    reading.form.value += 1
    explainer = sq.Explainer(reading)
    assert b"py4j" not in pickle.dumps(explainer)
    with pytest.raises(sq.AdditivityError):
        explain_spark(explainer, frame)


def test_refusals(pipeline):
    with pytest.raises(ValueError, match="Pass what its fit method returns"):
        sq.Explainer(regression.GBTRegressor())
    forest = pipeline.stages[-2]
    for stage, reason in [
        (feature.SQLTransformer(statement="SELECT * FROM __THIS__"), "stage SQLTransformer"),
        (feature.Normalizer(inputCol="features", outputCol="all"), "stage Normalizer"),
        (feature.VectorAssembler(inputCols=["a", "features"], outputCol="all"), "widths"),
    ]:
        with pytest.raises(sq.UnsupportedModelError, match=f"{reason}.*last stage"):
            sq.Explainer(PipelineModel([stage, forest]))
