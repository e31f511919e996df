"""Reads Spark ML's trees, forests and boosting, on their own or at the end of a pipeline."""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.models.encoders import ColumnEncoder, EncodeFunction
from shapquad.models.links import Sigmoid
from shapquad.models.reading import Reading
from shapquad.models.schemas import PROBABILITIES, InputSchema, OutputSchema
from shapquad.readers.common.refusals import no_reader, unsupported
from shapquad.readers.pyspark.columns import StageEncoder, number_of_label, whole_only
from shapquad.readers.pyspark.nodes import read_trees
from shapquad.readers.pyspark.own_output import SparkOutput
from shapquad.readers.pyspark.stages import Lineage, class_labels

_TREE_MODELS = [
    f"{family}{task}Model"
    for family in ("DecisionTree", "RandomForest", "GBT")
    for task in ("Regression", "Classification")
]


def read(model: Any) -> Reading:
    from pyspark.ml import Estimator

    if isinstance(model, Estimator):
        name = type(model).__name__
        raise ValueError(f"This {name} is not a fitted model. Pass what its fit method returns.")
    stages = _flatten(model)
    while stages and type(stages[-1]).__name__ == "IndexToString":  # it only names the prediction
        stages.pop()
    final = stages.pop() if stages else model
    if (kind := type(final).__name__) not in _TREE_MODELS:
        if final is model:
            raise no_reader(model)
        raise unsupported(model, f"it ends in a {kind}, which is none of Spark ML's tree models")
    if not hasattr(final._java_obj, "getClass"):
        reason = "Spark Connect does not hand out a model's trees"
        instead = (
            "Save the model, and load it in a classic session, such as a local one. An explainer "
            "that is made there can be pickled, and used with Spark Connect"
        )
        raise unsupported(model, reason, instead, can_be_called=False)

    form, positions, categorical = read_trees(final, kind)
    lineage, features = Lineage(stages), final.getFeaturesCol()
    made = lineage.follow(features, len(stages), final.numFeatures)
    for position in categorical.tolist():
        made[position] = made[position].then(whole_only)
    read_columns = tuple(made[position] for position in positions.tolist())
    sources = np.array([column.source for column in read_columns], np.int64)
    encode: EncodeFunction = StageEncoder(read_columns, tuple(lineage.checked))
    if not (stages or len(categorical)):
        encode = ColumnEncoder(sources)
    vector, count = lineage.vector or (None, len(lineage.names))
    names, copies = tuple(lineage.names), tuple(stages[at].copy() for at in sorted(lineage.used))
    return Reading(
        form=form,
        inputs=InputSchema(
            count=count,
            encode=encode,
            sources=sources,
            names=names or None,
            labels={source: _as_given(labels) for source, labels in lineage.labels.items()},
        ),
        outputs=_outputs(final, kind, stages, form.n_outputs),
        own_output=SparkOutput(vector, names, lineage.labels, copies, features, final),
    )


def _flatten(model: Any) -> list[Any]:
    """The stages of a pipeline, of the best one of a search, or a lone model."""
    from pyspark.ml import PipelineModel
    from pyspark.ml.tuning import CrossValidatorModel, TrainValidationSplitModel

    if type(model) in (CrossValidatorModel, TrainValidationSplitModel):
        return _flatten(model.bestModel)
    if type(model) is PipelineModel:
        return [inner for stage in model.stages for inner in _flatten(stage)]
    return [model]


def _as_given(labels: list[str]) -> list[Any]:
    numbers = list(map(number_of_label, labels))
    return labels if None in numbers else numbers


def _outputs(final: Any, kind: str, stages: list[Any], n_outputs: int) -> OutputSchema:
    if kind.endswith("RegressionModel"):
        return OutputSchema()
    outputs = PROBABILITIES
    if kind.startswith("GBT"):
        outputs = OutputSchema.of_classifier("half log-odds", Sigmoid(2.0))
    classes = class_labels(stages, final.getLabelCol(), final.numClasses)
    return outputs.with_classes(classes, n_outputs)
