"""Explain a Spark data frame, whose rows reach the workers as Arrow batches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shapquad.batches import BatchExplainer, rebatch, side_by_side, with_categories
from shapquad.core.guard import ROWS_PER_CHECK
from shapquad.core.threads import thread_count
from shapquad.distributed.jobs import PackedJob, checked_job, require_frame
from shapquad.explainer import Explainer
from shapquad.indices import Index, Shapley
from shapquad.readers.pyspark.own_output import SparkOutput
from shapquad.results.explanation import Direction, Explanation
from shapquad.results.selection import by_name

_SHAPLEY = Shapley()
_ENTRIES = "shapquad entries"  # the column in which vectors travel, as arrays
_FIRST_ROWS = 512  # of a partition, so that `show` answers soon even if a row takes milliseconds


def explain_spark(
    explainer: Explainer,
    frame: Any,
    *,
    index: Index = _SHAPLEY,
    keep: Iterable[str] = (),
    output_name: Hashable | None = None,
    reasons: int = 0,
    direction: Direction = "both",
    offset: Hashable | None = None,
    y: Hashable | None = None,
    convert: Callable[[Explanation], Explanation] | None = None,
    relativities: bool = False,
    n_jobs: int | None = None,
) -> Any:
    """A lazy Spark frame with the command line's columns. The options are `explain_dask`'s.

    Args:
        n_jobs: The threads of each task; by default `spark.task.cpus`.
    """
    from pyspark import cloudpickle
    from pyspark.sql import DataFrame
    from pyspark.sql.pandas.types import from_arrow_schema
    from pyspark.sql.types import StructField, StructType

    require_frame(frame, DataFrame, "Spark")
    thread_count(n_jobs)
    options = output_name, reasons, direction, offset, y, convert, relativities
    job = checked_job(explainer, index, keep, *options)
    own_output = explainer.reading and explainer.reading.own_output
    spark_model = own_output if isinstance(own_output, SparkOutput) else None
    inputs: list[Hashable]
    if spark_model and spark_model.vector in frame.columns:
        by_name([*job.keep, *job.per_row], frame.columns, "column")
        frame, inputs = _with_entries(frame, str(spark_model.vector), explainer)
        needed = list(dict.fromkeys([*job.keep, *job.per_row, _ENTRIES]))
    else:
        inputs, needed = job.needed(frame.columns)
    names = frame.columns
    if repeated := [name for name in needed if names.count(name) > 1]:
        raise ValueError(f"The frame has several columns named {repeated[0]!r}. Drop the copies.")
    # Spark reads dots and backticks in a name as syntax, so columns travel under their positions.
    frame = frame.toDF(*_positions(len(names))).select([f"c{names.index(n)}" for n in needed])
    # Kept columns keep Spark's types, some of which Arrow cannot tell apart.
    n_kept, read = len(job.keep), {*job.per_row, *([_ENTRIES] if _ENTRIES in needed else inputs)}
    given = StructType([f for f, name in zip(frame.schema, needed, strict=True) if name in read])
    if spark_model and spark_model.model is not None:
        # The workers cannot ask Spark's model, so the guard sees the first rows here.
        first_rows = frame.select(given.names).limit(ROWS_PER_CHECK).toArrow()
    else:
        first_rows = frame.sparkSession.createDataFrame([], given).limit(0).toArrow()
    empty = _arrow_values(job, first_rows.rename_columns([n for n in needed if n in read]), inputs)
    types = [field.dataType for field in frame.schema[:n_kept]]
    types += [field.dataType for field in from_arrow_schema(empty.schema)]
    schema = StructType(list(map(StructField, _positions(len(types)), types)))
    packed = PackedJob(job, cloudpickle.dumps)
    if type(frame).__module__.startswith("pyspark.sql.connect."):
        packed.upload_if_large(frame.sparkSession)

    # Spark broadcasts a stage's function, and with it the packed job, once to each executor.
    def task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        context: Any = TaskContext.get()
        job = packed.unpack(n_jobs or max(1, int(context.cpus())))
        for table in rebatch(batches, job.batch_rows, _FIRST_ROWS):
            table = table.rename_columns(needed)
            result = side_by_side(table.select(job.keep), _arrow_values(job, table, inputs))
            yield from result.rename_columns(_positions(result.num_columns)).to_batches()

    return frame.mapInArrow(task, schema).toDF(*job.keep, *empty.column_names)


def _with_entries(frame: Any, vector: str, explainer: Explainer) -> tuple[Any, list[Hashable]]:
    """The frame with its column of vectors as arrays, and the names of their entries."""
    from pyspark.ml.functions import vector_to_array

    assert explainer.reading is not None
    count, field = explainer.reading.inputs.count, frame.schema[vector]
    attributes = field.metadata.get("ml_attr", {}).get("attrs", {}).values()
    recorded = {own["idx"]: own.get("name") for kind in attributes for own in kind}
    numbered: list[Hashable] = [f"x{position}" for position in range(count)]
    names = next(
        names
        for names in (explainer.feature_names, [recorded.get(at) for at in range(count)], None)
        if names is None or (len(set(names) - {None}) == count and names != numbered)
    )
    entries = frame["`" + vector.replace("`", "``") + "`"]
    entries = entries if field.dataType.typeName() == "array" else vector_to_array(entries)
    return frame.withColumn(_ENTRIES, entries), names or numbered


def _spread_entries(arrays: Any, names: list[Hashable]) -> pa.Table:
    """A column for each entry of the arrays."""
    lengths = pc.list_value_length(arrays)
    if lengths.null_count or pc.any(pc.not_equal(lengths, len(names))).as_py():
        raise ValueError(f"The model takes vectors of {len(names)} numbers, but some rows differ.")
    numbers = pc.list_flatten(arrays).to_numpy().reshape(len(arrays), len(names))
    return pa.table(list(numbers.T), list(map(str, names)))


def _arrow_values(job: BatchExplainer, table: pa.Table, inputs: list[Hashable]) -> pa.Table:
    per_row = [None if name is None else table[name].to_numpy() for name in (job.offset, job.y)]
    reading, has_entries = job.explainer.reading, _ENTRIES in table.column_names
    rows = _spread_entries(table[_ENTRIES], inputs) if has_entries else table.select(inputs)
    try:
        return job(rows if reading is None else with_categories(rows, reading.inputs), *per_row)
    except ValueError as error:
        if "category type" in str(error) or "category column" in str(error):
            error.add_note("Spark has no category type. pandas and explain_dask have one.")
        raise


def _positions(count: int) -> list[str]:
    return [f"c{position}" for position in range(count)]
