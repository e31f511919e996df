"""Explain Dask and Spark data frames, lazily and one partition at a time."""

from __future__ import annotations

import copy
import hashlib
import pickle
import threading
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapquad.batches import BatchExplainer, rebatch, side_by_side, with_categories
from shapquad.core.guard import ROWS_PER_CHECK
from shapquad.core.threads import thread_count
from shapquad.data import as_table
from shapquad.data.cells import is_missing
from shapquad.explainer import Explainer
from shapquad.indices import Index, Shapley
from shapquad.lazy import RecentlyUsed
from shapquad.readers.pyspark.own_output import SparkOutput
from shapquad.results.explanation import Direction, Explanation
from shapquad.results.selection import by_name

_SHAPLEY = Shapley()
# Enough for a job that compares a few models, without holding on to every model it ever saw.
_EXPLAINERS_TO_KEEP = 4
# Spark Connect sends a task within one message, which may have 128 MiB by default.
_MOST_BYTES_IN_A_PLAN = 2**26
_FLAGS = {"True": True, "False": False}
_KEEP_OBJECTS = (
    "Dask turns columns of objects into text. If it did so to {}, call "
    'dask.config.set({{"dataframe.convert-string": False}}) before you make the frame.'
)
_ROWS_TO_PROBE = 64
_ENTRIES = "shapquad entries"  # the column in which vectors travel, as arrays
_unpacked = RecentlyUsed[str, Explainer](_EXPLAINERS_TO_KEEP)
_lock = threading.Lock()


def explain_dask(
    explainer: Explainer,
    frame: Any,
    *,
    index: Index = _SHAPLEY,
    keep: Iterable[Hashable] = (),
    output_name: Hashable | None = None,
    reasons: int = 0,
    direction: Direction = "both",
    offset: Hashable | None = None,
    y: Hashable | None = None,
    convert: Callable[[Explanation], Explanation] | None = None,
    relativities: bool = False,
    n_jobs: int = 1,
) -> Any:
    """A lazy Dask frame with the command line's columns, and `frame`'s index and partitions.

    Args:
        keep: Columns of `frame` to put first, such as an id.
        output_name: The class or target; by default all of them.
        reasons, direction: How many of each row's top reasons to add, and which.
        offset: The column of each row's `base_margin`, `init_score` or baseline, on the raw scale.
        y: The column of each row's true target, for output="log_loss".
        convert: Arithmetic to apply to the explanation, such as `lambda e: 600 - 28.85 * e`.
        relativities: Whether the numbers of a log scale are given as factors, exp(value).
        n_jobs: The threads of each task. Dask already runs a task on each of a worker's threads.
    """
    import cloudpickle
    import dask
    import dask.dataframe as dd
    from dask.dataframe.dispatch import make_meta
    from dask.delayed import delayed

    _require(frame, dd.DataFrame, "Dask")
    options = output_name, reasons, direction, offset, y, convert, relativities
    job = _job(explainer, index, keep, *options)
    inputs, needed = job.needed(list(frame.columns))
    frame = frame[needed]
    converts = dask.config.get("dataframe.convert-string", None) is not False
    reader = _PartitionReader(make_meta(frame)[inputs], converts)
    meta = _explain_pandas(job, make_meta(frame), reader)
    packed = _PackedJob(job, cloudpickle.dumps)
    # One node of the graph, which each worker fetches once. Scattered data would die with a worker.
    shared = delayed(packed, name=f"explainer-{packed.key}", traverse=False)
    return frame.map_partitions(_dask_task, shared, reader, thread_count(n_jobs), meta=meta)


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

    _require(frame, DataFrame, "Spark")
    thread_count(n_jobs)
    options = output_name, reasons, direction, offset, y, convert, relativities
    job = _job(explainer, index, keep, *options)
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
    packed = _PackedJob(job, cloudpickle.dumps)
    if type(frame).__module__.startswith("pyspark.sql.connect."):
        packed.upload_if_large(frame.sparkSession)

    # Spark broadcasts a stage's function, and with it the packed job, once to each executor.
    def task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        context: Any = TaskContext.get()
        job = packed.unpack(n_jobs or max(1, int(context.cpus())))
        for table in rebatch(batches, job.batch_rows):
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


class _PackedJob:
    """A job on its way to the workers, which a scheduler can pass on without loading the model."""

    def __init__(self, job: BatchExplainer, dumps: Callable[[Any], bytes]) -> None:
        self._explainer: bytes | None = zlib.compress(dumps(job.explainer), level=1)
        # As bytes, because a scheduler's own pickler may not take a lambda.
        self._job = dumps(replace(job, explainer=None))  # type: ignore[arg-type]
        self._digest = hashlib.sha256(self._explainer).hexdigest()
        self.key = hashlib.sha256(self._digest.encode() + self._job).hexdigest()

    def upload_if_large(self, session: Any) -> None:
        """Send a large explainer ahead as a file of the Spark Connect session."""
        if self._explainer is not None and len(self._explainer) > _MOST_BYTES_IN_A_PLAN:
            with TemporaryDirectory() as folder:
                path = Path(folder, f"shapquad-{self._digest}")
                path.write_bytes(self._explainer)
                session.addArtifacts(str(path), file=True)
            self._explainer = None

    def _load(self) -> Explainer:
        if (compressed := self._explainer) is None:
            from pyspark import SparkFiles

            compressed = Path(SparkFiles.get(f"shapquad-{self._digest}")).read_bytes()
        explainer = pickle.loads(zlib.decompress(compressed))
        if explainer.output != "log_loss":  # which has no one base value
            _ = explainer.base_value  # builds the game, which all threads then share
        return explainer

    def unpack(self, n_jobs: int) -> BatchExplainer:
        """The job on `n_jobs` threads. Each process rebuilds an explainer only once."""
        with _lock:
            explainer = copy.copy(_unpacked.get(self._digest, self._load))
        explainer.n_jobs, explainer.progress = n_jobs, False
        return replace(pickle.loads(self._job), explainer=explainer)


@dataclass(frozen=True)
class _PartitionReader:
    """Restores the labels that Dask turns into text, or refuses them if that is ambiguous.

    Attributes:
        meta: The model's columns without rows, in the types that Dask promises.
        converts: Whether Dask turns objects into text, as it does by default.
    """

    meta: Any
    converts: bool

    @contextmanager
    def inputs(self, partition: Any, explainer: Explainer, y: Any) -> Iterator[Any]:
        """Yield the model's columns. A refusal of them also names Dask's way out."""
        rows, reading = partition[list(self.meta.columns)], explainer.reading
        labels = {} if reading is None else reading.inputs.labels
        suspects, uncertain = [], []
        for column, (name, promised) in enumerate(self.meta.dtypes.items()):
            cells, known = rows.iloc[:, column], labels.get(column, ())
            listed = list(known) if isinstance(known, Iterable) else []
            n_gaps = sum(map(is_missing, listed))
            if cells.dtype == object and promised == np.bool_:
                # Dask reads a Parquet file's gaps among truth values as None, whatever they were.
                rows = _with_column(rows, column, cells.astype("boolean"))
            elif self.converts and cells.dtype == "string" and _is_read(explainer, column):
                are_flags = cells.notna().any() and cells.dropna().isin(_FLAGS).all()
                if n_gaps > 1 and cells.hasnans:  # None and NaN were two labels, and are now one
                    uncertain.append(name)
                elif are_flags and not any(text in known for text in _FLAGS):
                    if _are_flags(listed):
                        rows = _with_column(rows, column, cells.map(_FLAGS).astype("boolean"))
                    else:
                        uncertain.append(name)
                elif not listed or not all(isinstance(k, str) or is_missing(k) for k in listed):
                    suspects.append(name)
        if uncertain:
            raise ValueError(
                f"It is unclear what the text in the column {uncertain[0]!r} stands for. "
                + _KEEP_OBJECTS.format("this one")
            )
        try:
            for column, (name, promised) in enumerate(self.meta.dtypes.items()):
                if column not in labels and _has_own_levels(rows.iloc[:, column], promised):
                    _require_no_codes(explainer, rows, column, name, y)
            yield rows
        except (ValueError, TypeError) as error:
            if suspects:
                error.add_note(_KEEP_OBJECTS.format(" or ".join(map(repr, suspects[:5]))))
            raise


def _with_column(rows: Any, column: int, cells: Any) -> Any:
    rows = rows.copy(deep=False)
    rows.isetitem(column, cells.array)
    return rows


def _is_read(explainer: Explainer, column: int) -> bool:
    if (reading := explainer.reading) is None:
        return True
    return column in reading.inputs.sources or any(
        column in each for each in reading.inputs.combinations
    )


def _are_flags(labels: list[Any]) -> bool:
    present = [label for label in labels if not is_missing(label)]
    return bool(present) and all(isinstance(label, bool | np.bool_) for label in present)


def _has_own_levels(cells: Any, promised: Any) -> bool:
    """Whether a partition has its own category codes, as it does if Dask's are unknown."""
    if cells.dtype != "category" or not cells.notna().any():
        return False
    return promised != "category" or list(cells.cat.categories) != list(promised.categories)


def _require_no_codes(explainer: Explainer, rows: Any, column: int, name: Hashable, y: Any) -> None:
    """Refuse a model that reads the same labels differently once they have other codes."""
    cells = rows.iloc[:, column]
    probed = np.flatnonzero(cells.notna() & ~cells.duplicated())[:_ROWS_TO_PROBE]
    rows, y = rows.iloc[probed], None if y is None else y[probed]
    levels = cells.cat.categories
    # A new first level shifts every code. It has the others' type, since a model may check that.
    first = [levels.max() + 1] if levels.dtype.kind in "iuf" else []
    first = [max(levels) + "_"] if levels.inferred_type == "string" else first
    moved = rows.iloc[:, column].cat.set_categories([*first, *levels] if first else levels[::-1])
    reading = explainer.reading
    before, after = (
        explainer.predict(each, y=y) if reading is None else reading.inputs.encode(as_table(each))
        for each in (rows, _with_column(rows, column, moved))
    )
    if not np.array_equal(before, after, equal_nan=True):
        raise ValueError(
            f"The model goes by the codes of the categories in the column {name!r}, and each "
            f"partition has codes of its own. With the levels of training in their order, set "
            f"frame[{name!r}] = frame[{name!r}].cat.set_categories(levels)"
        )


def _require(frame: object, kind: type, library: str) -> None:
    if not isinstance(frame, kind):
        raise TypeError(
            f"Expected a {library} DataFrame, not {type(frame).__module__}.{type(frame).__name__}. "
            f"For rows in memory, call the explainer itself."
        )


def _job(explainer: Explainer, index: Index, keep: Any, *options: Any) -> BatchExplainer:
    if not isinstance(explainer, Explainer):
        raise TypeError(f"Expected sq.Explainer(model), not {type(explainer).__name__}.")
    kept = (keep,) if isinstance(keep, str) else tuple(dict.fromkeys(keep))
    job = BatchExplainer(explainer, index, kept, *options)
    if explainer.output == "log_loss" and job.y is None:
        raise ValueError("A loss needs each row's true target. Name its column with y=.")
    if not (job.y is None or isinstance(job.y, str | int | tuple)):
        raise TypeError(f"y must be the name of a column, not {type(job.y).__name__}.")
    return job


def _dask_task(rows: Any, packed: _PackedJob, reader: _PartitionReader, n_jobs: int) -> Any:
    return _explain_pandas(packed.unpack(n_jobs), rows, reader)


def _explain_pandas(job: BatchExplainer, rows: Any, reader: _PartitionReader) -> Any:
    offset = None if job.offset is None else rows[job.offset].to_numpy(float, na_value=float("nan"))
    per_row = offset, None if job.y is None else rows[job.y].to_numpy()
    size = job.batch_rows
    batches = [slice(start, start + size) for start in range(0, max(1, len(rows)), size)]
    with reader.inputs(rows, job.explainer, per_row[1]) as inputs:
        values = [
            job(inputs.iloc[at], *(None if own is None else own[at] for own in per_row))
            for at in batches
        ]
    result = pa.concat_tables(values).to_pandas().set_axis(rows.index)
    for position, name in enumerate(job.keep):
        result.insert(position, name, rows[name].array)
    return result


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
