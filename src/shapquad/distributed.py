"""Explain Dask and Spark data frames, lazily and one partition at a time."""

from __future__ import annotations

import copy
import hashlib
import pickle
import threading
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shapquad.batches import BatchExplainer, rebatch, side_by_side, with_categories
from shapquad.explainers.explainer import Explainer
from shapquad.explainers.workers import thread_count
from shapquad.indices import Index, Shapley
from shapquad.results.columns import Direction

_SHAPLEY = Shapley()
# Enough for a job that compares a few models, without holding on to every model it ever saw.
_EXPLAINERS_TO_KEEP = 4
_unpacked: dict[str, Explainer] = {}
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
    n_jobs: int = 1,
) -> Any:
    """A lazy Dask frame with the command line's columns, and `frame`'s index and partitions.

    Args:
        keep: Columns of `frame` to put first, such as an id.
        output_name: The class or target; by default all of them.
        reasons, direction: How many of each row's top reasons to add, and which.
        offset: The column of each row's `base_margin`, `init_score` or baseline, on the raw scale.
        n_jobs: The threads of each task. Dask already runs a task on each of a worker's threads.
    """
    import cloudpickle
    import dask.dataframe as dd
    from dask.dataframe.dispatch import make_meta
    from dask.delayed import delayed

    _require(frame, dd.DataFrame, "Dask")
    job = _job(explainer, index, keep, output_name, reasons, direction, offset)
    inputs, needed = job.needed(list(frame.columns))
    frame = frame[needed]
    meta = _explain_pandas(job, make_meta(frame), inputs)
    parcel = _Parcel(job, cloudpickle.dumps)
    # One node of the graph, which each worker fetches once. Scattered data would die with a worker.
    shared = delayed(parcel, name=f"explainer-{parcel.key}", traverse=False)
    return frame.map_partitions(_dask_task, shared, inputs, thread_count(n_jobs), meta=meta)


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
    n_jobs: int | None = None,
) -> Any:
    """A lazy Spark frame with the command line's columns. The options are `explain_dask`'s.

    Args:
        n_jobs: The threads of each task; by default `spark.task.cpus`.
    """
    from pyspark import cloudpickle
    from pyspark.sql import DataFrame
    from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

    _require(frame, DataFrame, "Spark")
    thread_count(n_jobs)
    job = _job(explainer, index, keep, output_name, reasons, direction, offset)
    names = frame.columns
    inputs, needed = job.needed(names)
    if repeated := [name for name in needed if names.count(name) > 1]:
        raise ValueError(f"The frame has several columns named {repeated[0]!r}. Drop the copies.")
    # Spark reads dots and backticks in a name as syntax, so columns travel under their positions.
    frame = frame.toDF(*_positions(len(names))).select([f"c{names.index(n)}" for n in needed])
    empty = _explain_arrow(job, to_arrow_schema(frame.schema).empty_table(), needed, inputs)
    schema = from_arrow_schema(empty.rename_columns(_positions(empty.num_columns)).schema)
    for field, kept in zip(schema.fields[: len(job.keep)], frame.schema.fields, strict=False):
        field.dataType = kept.dataType
    parcel = _Parcel(job, cloudpickle.dumps)

    # Spark broadcasts a stage's function, and with it the parcel, once to each executor.
    def task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        context: Any = TaskContext.get()
        job = parcel.unpack(n_jobs or max(1, int(context.cpus())))
        for table in rebatch(batches, job.batch_rows):
            result = _explain_arrow(job, table, needed, inputs)
            yield from result.rename_columns(_positions(result.num_columns)).to_batches()

    return frame.mapInArrow(task, schema).toDF(*empty.column_names)


class _Parcel:
    """A job on its way to the workers, which a scheduler can pass on without loading the model."""

    def __init__(self, job: BatchExplainer, dumps: Callable[[Any], bytes]) -> None:
        self._explainer = zlib.compress(dumps(job.explainer), level=1)
        self._job = replace(job, explainer=None)  # type: ignore[arg-type]
        self._digest = hashlib.sha256(self._explainer).hexdigest()
        self.key = hashlib.sha256(dumps((self._digest, self._job))).hexdigest()

    def unpack(self, n_jobs: int) -> BatchExplainer:
        """The job on `n_jobs` threads. Each process rebuilds an explainer only once."""
        with _lock:
            if self._digest not in _unpacked:
                if len(_unpacked) == _EXPLAINERS_TO_KEEP:
                    del _unpacked[next(iter(_unpacked))]
                _unpacked[self._digest] = pickle.loads(zlib.decompress(self._explainer))
                _ = _unpacked[self._digest].base_value  # builds the game, for all threads
            explainer = copy.copy(_unpacked[self._digest])
        explainer.n_jobs, explainer.progress = n_jobs, False
        return replace(self._job, explainer=explainer)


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
    return BatchExplainer(explainer, index, kept, *options)


def _dask_task(rows: Any, parcel: _Parcel, inputs: list[Hashable], n_jobs: int) -> Any:
    return _explain_pandas(parcel.unpack(n_jobs), rows, inputs)


def _explain_pandas(job: BatchExplainer, rows: Any, inputs: list[Hashable]) -> Any:
    offset = None if job.offset is None else rows[job.offset].to_numpy(float, na_value=float("nan"))
    result = job(rows[inputs], offset).to_pandas().set_axis(rows.index)
    for position, name in enumerate(job.keep):
        result.insert(position, name, rows[name].array)
    return result


def _explain_arrow(
    job: BatchExplainer, table: pa.Table, names: list[Hashable], inputs: list[Hashable]
) -> pa.Table:
    table = table.rename_columns(names)
    offset = None if job.offset is None else table[job.offset].to_numpy()
    values = job(with_categories(table.select(inputs), job.explainer.reading), offset)
    return side_by_side(table.select(job.keep), values)


def _positions(count: int) -> list[str]:
    return [f"c{position}" for position in range(count)]
