"""Spark's own predictions, for the guard."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats
from shapquad.data import Table
from shapquad.errors import ModelWasEdited
from shapquad.readers.common.containers import as_dense_numbers
from shapquad.readers.pyspark.columns import holds_integers, number_of_label


@dataclass(frozen=True, eq=False)
class SparkOutput:
    """Asks the model in the JVM. A pickled copy has no model, so the guard skips it.

    Attributes:
        vector: The frame's column of vectors, if the inputs are its entries.
        names, labels: Otherwise the inputs, and the labels of those that are indexed.
        stages: Copies of the stages that make the column `features` of the inputs.
    """

    vector: str | None
    names: tuple[str, ...]
    labels: Mapping[int, list[str]]
    stages: tuple[Any, ...] = ()
    features: str = ""
    model: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vector, self.names, self.labels)

    def __deepcopy__(self, memo: Any) -> SparkOutput:
        return self

    def __call__(self, table: Table) -> Floats:
        from pyspark import SparkContext
        from pyspark.ml.classification import ClassificationModel, GBTClassificationModel
        from pyspark.ml.linalg import Vectors

        model = self.model
        if model is None or SparkContext._active_spark_context is None:
            raise ModelWasEdited
        rows = (
            self._transformed(table) if self.stages else map(Vectors.dense, as_dense_numbers(table))
        )
        if isinstance(model, GBTClassificationModel):  # its raw prediction is (-margin, margin)
            return np.array([model.predictRaw(row).toArray()[1] for row in rows])
        if isinstance(model, ClassificationModel):
            return np.array([model.predictProbability(row).toArray() for row in rows])  # type: ignore[attr-defined]
        return np.array([model.predict(row) for row in rows])

    def _transformed(self, table: Table) -> list[Any]:
        import pyarrow as pa
        from pyspark.ml.functions import array_to_vector
        from pyspark.sql import SparkSession

        if self.vector is None:
            cells = {name: self._cells(table, column) for column, name in enumerate(self.names)}
        else:
            cells = {"entries": pa.array(as_dense_numbers(table).tolist())}
        # A small Arrow table stays on the driver, so this does not wait for the cluster.
        frame = SparkSession.active().createDataFrame(pa.table(cells))
        if self.vector is not None:
            frame = frame.select(array_to_vector(frame["entries"]).alias(self.vector))
        for stage in self.stages:
            frame = stage.transform(frame)
        return [row[self.features] for row in frame.collect()]

    def _cells(self, table: Table, column: int) -> Any:
        """An input with nulls where it is missing. Numeric labels get the type of training."""
        import pyarrow as pa

        if column not in self.labels:
            numbers = table.numbers(np.array([column]), np.float64)[:, 0]
            cells = pa.array(numbers, from_pandas=True)
            return cells.cast(pa.int64(), safe=False) if holds_integers(table, column) else cells
        positions, labels = table.labels(column)
        given = pa.array(labels, None if labels else pa.string())
        if not pa.types.is_string(given.type):
            are_whole = all(type(number_of_label(label)) is int for label in self.labels[column])
            given = given.cast(pa.int64() if are_whole else pa.float64())
        return given.take(pa.array(positions, mask=positions < 0))
