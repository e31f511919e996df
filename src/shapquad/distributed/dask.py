"""Explain a Dask data frame, and undo what Dask does to the labels in its partitions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shapquad.batches import BatchExplainer
from shapquad.core.threads import thread_count
from shapquad.data import as_table
from shapquad.data.cells import is_missing
from shapquad.distributed.jobs import PackedJob, checked_job, require_frame
from shapquad.explainer import Explainer
from shapquad.indices import Index, Shapley
from shapquad.results.explanation import Direction, Explanation

_SHAPLEY = Shapley()
_FLAGS = {"True": True, "False": False}
_KEEP_OBJECTS = (
    "Dask turns columns of objects into text. If it did so to {}, call "
    'dask.config.set({{"dataframe.convert-string": False}}) before you make the frame.'
)
_ROWS_TO_PROBE = 64  # with distinct labels, of which any few show that codes matter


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

    require_frame(frame, dd.DataFrame, "Dask")
    options = output_name, reasons, direction, offset, y, convert, relativities
    job = checked_job(explainer, index, keep, *options)
    inputs, needed = job.needed(list(frame.columns))
    frame = frame[needed]
    converts = dask.config.get("dataframe.convert-string", None) is not False
    reader = _PartitionReader(make_meta(frame)[inputs], converts)
    meta = _explain_pandas(job, make_meta(frame), reader)
    packed = PackedJob(job, cloudpickle.dumps)
    # One node of the graph, which each worker fetches once. Scattered data would die with a worker.
    shared = delayed(packed, name=f"explainer-{packed.key}", traverse=False)
    return frame.map_partitions(_dask_task, shared, reader, thread_count(n_jobs), meta=meta)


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


def _dask_task(rows: Any, packed: PackedJob, reader: _PartitionReader, n_jobs: int) -> Any:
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
