"""Write a result to Parquet, whole or one batch of rows at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shapquad import budgets
from shapquad.data import as_table
from shapquad.files import whole_file
from shapquad.results.concatenation import joint_description, merged_levels
from shapquad.results.explanation import Explanation
from shapquad.results.export import ERROR_ENDING, titles_by_output
from shapquad.results.feature_data import own_columns
from shapquad.results.interactions import Interactions
from shapquad.results.result import Result
from shapquad.results.storage.cells import write_data, write_row_index
from shapquad.results.storage.labels import from_json, to_json
from shapquad.results.storage.numbers import Entry, write_array
from shapquad.results.storage.record import description_of, footer_of
from shapquad.results.strengths import subset_title


def save(result: Result, path: str | os.PathLike[str]) -> None:
    record, columns = description_of(result), _Columns()
    with whole_file(path) as draft:
        arrays = {
            name: write_array(array, name, titles, columns.add)
            for name, array, titles in _arrays(result)
            if array is not None
        }
        record |= {"n_rows": len(result), "arrays": arrays, "relativities": False}
        record["outputs"] = arrays.pop("outputs", None)
        index = result.row_index
        record["row_index"] = None if index is None else write_row_index(index, columns.add)
        record["data"] = None if result.data is None else _write_data(result, columns)
        n_bytes = sum(cells.nbytes for cells in columns.by_name.values())
        size = max(1, len(result) * budgets.TASK_BYTES // max(1, n_bytes))
        with open_parquet(draft, columns.rows(slice(0)).schema) as writer:
            for first in range(0, max(1, len(result)), size):  # each is a row group
                writer.write_table(columns.rows(slice(first, first + size)))
            writer.add_key_value_metadata(footer_of(record))


def open_parquet(path: Path, schema: pa.Schema) -> Any:
    """A writer whose pages have checksums."""
    # Values hardly ever repeat or compress, and trying would take as long as computing them.
    others = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(
        path,
        schema,
        use_dictionary=others,
        write_statistics=others,
        compression=dict.fromkeys(others, "snappy") or "none",
        write_page_checksum=True,
    )


class StreamedFile:
    """A result in a table whose columns the caller lays out, written one batch at a time.

    Args:
        kept: The table's first columns, which become the row index. Those of `flat_columns` follow.
        relativities: Whether the table holds the numbers as factors.
        with_data: Whether to add the explained rows after the table's own columns.
    """

    def __init__(self, path: Path, kept: int, relativities: bool, with_data: bool) -> None:
        self._path, self._n_kept, self._with_data = path, kept, with_data
        self._record: Entry = {"n_rows": 0, "relativities": relativities, "data": None}
        self._writer: Any = None
        self._is_sampled = False
        self._worst: Explanation | None = None  # without rows, and as accurate as the worst one

    def write(self, table: pa.Table, batch: Explanation) -> None:
        """Append the table that was made from `batch`."""
        if self._worst is None:
            self._record |= self._layout(table, batch)
            self._worst = batch[:0]
        self._worst = replace(self._worst, **joint_description([self._worst, batch]))
        self._record["n_rows"] += len(table)
        self._is_sampled |= batch.method == "sampling" or bool(np.any(batch.standard_errors))
        if self._with_data:
            table = self._beside_data(table, batch)
        self._writer = self._writer or open_parquet(self._path, table.schema)
        try:
            table = table.cast(self._writer.schema) if self._with_data else table
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(
                f"Cannot store the data, as a column's type changes within the file: {error}"
            ) from None
        self._writer.write_table(table)

    def close(self) -> None:
        if self._writer is not None and self._worst is not None:
            if not self._is_sampled:  # their columns hold only zeros
                self._record["arrays"].pop("standard_errors", None)
            self._writer.add_key_value_metadata(
                footer_of(description_of(self._worst) | self._record)
            )
            self._writer.close()

    def _layout(self, table: pa.Table, batch: Explanation) -> Entry:
        names, arrays = iter(table.column_names[self._n_kept :]), {}
        totals = batch.base_values
        for name, array in [
            *[("values", batch.values), ("base_values", totals), ("outputs", totals)],
            *[("standard_errors", batch.standard_errors)] * (batch.standard_errors is not None),
        ]:
            columns = [next(names) for _ in range(math.prod(array.shape[1:]))]
            kind = np.dtype(table.field(columns[0]).type.to_pandas_dtype()).name
            arrays[name] = {"shape": array.shape[1:], "type": kind, "columns": columns}
        kept = list(table.schema)[: self._n_kept]
        labels = [field.name for field in kept if not pa.types.is_nested(field.type)]
        index = {"names": labels, "columns": [{"column": name} for name in labels]}
        outputs = arrays.pop("outputs")
        return {"arrays": arrays, "outputs": outputs, "row_index": index if labels else None}

    def _beside_data(self, table: pa.Table, batch: Explanation) -> pa.Table:
        columns, data = _Columns(table), batch.data
        if isinstance(data, pa.Table):
            # Whole numbers in one batch of a CSV file may be followed by fractions in the next.
            kinds = [pa.float64() if pa.types.is_integer(own) else own for own in data.schema.types]
            data = data.cast(pa.schema(zip(data.column_names, kinds, strict=True)), safe=False)
        entry = _write_data(replace(batch, data=data), columns)
        entry["library"] = None if entry["library"] == "pyarrow" else entry["library"]
        earlier = self._record["data"] or entry
        for own, before in zip(entry.get("columns", ()), earlier.get("columns", ()), strict=True):
            if "levels" in own and "levels" in before and own["levels"] != before["levels"]:
                both = [from_json(each["levels"]) for each in (before, own)]
                before["levels"] = to_json(merged_levels(both))
        self._record["data"] = earlier
        return columns.rows(slice(None))


class _Columns:
    """A file's columns, whose names differ even to engines that ignore letter case."""

    def __init__(self, table: pa.Table | None = None) -> None:
        self.by_name: dict[str, Any] = {}
        if table is not None:
            self.by_name = dict(zip(table.column_names, table.columns, strict=True))
        self._taken = {name.casefold() for name in self.by_name}

    def add(self, name: str, cells: Any) -> str:
        name = name.encode(errors="backslashreplace").decode()
        while not name or name.casefold() in self._taken:
            name += "_"
        self._taken.add(name.casefold())
        self.by_name[name] = cells
        return name

    def rows(self, rows: slice) -> pa.Table:
        return pa.table({name: cells[rows] for name, cells in self.by_name.items()})


def _arrays(result: Any) -> Iterator[tuple[str, Any, Iterable[str]]]:
    """Each array of a result, with the names that `to_frame` gives to its columns."""
    titles = partial(titles_by_output, result=result)
    is_subsets = isinstance(result, Interactions)
    names = list(map(subset_title, result.subset_names)) if is_subsets else result.feature_names
    yield "values", result.values, titles(names)
    yield "base_values", result.base_values, titles(["base_value"])
    if not is_subsets:
        yield "outputs", result.outputs, titles(["output"])
    yield "standard_errors", result.standard_errors, titles(names, ending=ERROR_ENDING)
    if is_subsets:
        yield "feature_values", result.feature_values, titles(result.feature_names)
    else:
        yield "other_values", result.other_values, titles(["other_features"])
    yield "row_origins", result.row_origins, ["origin"]


def _write_data(result: Result, columns: _Columns) -> Entry:
    titles: list[Hashable] = [f"x{at}" for at in range(as_table(result.data).n_columns)]
    for name, column in zip(result.feature_names, own_columns(result).tolist(), strict=True):
        if column >= 0:
            titles[column] = name
    return write_data(result.data, titles, columns.add)
