"""A data file as batches of the model's inputs and of the columns to keep."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shapquad.arrays import Floats
from shapquad.batches import rebatch, with_categories
from shapquad.cli.arrow_files import ArrowFiles, is_arrow_file
from shapquad.cli.csv_files import CsvFile
from shapquad.cli.parsers import CellError, LabelParser, NumberParser, as_text
from shapquad.data.columns import ColumnMatcher
from shapquad.models.encoders import ColumnEncoder
from shapquad.models.schemas import InputSchema

_EXAMPLE_ROWS = 1024  # enough to show the type of a column that is mostly empty
_MOST_COLUMNS = 2**16  # stands for an unknown width, so that the widest line counts
_WIDTH_ADVICE = "Give it just those it was fitted on; columns named with --keep do not count."


@dataclass(frozen=True)
class CsvOptions:
    """What the user says about CSV files. `text` names the columns to take just as they are."""

    encoding: str = "utf-8"
    decimal: str | None = None
    text: Sequence[str] = ()


class InputBatch(NamedTuple):
    kept: pa.Table
    inputs: pa.Table
    offset: Floats | None
    y: Any


class DataFile:
    """A data file or a folder of them, read for one model.

    A background need not have the kept columns, offsets or targets, and none of those are read.
    Targets are parsed as `classes` or, without any, as numbers.

    Attributes:
        kept_names: The file's own spelling of the columns to keep.
    """

    def __init__(
        self,
        path: Path,
        schema: InputSchema,
        options: CsvOptions,
        keep: Sequence[str],
        offset: str | None,
        target: str | None = None,
        classes: Sequence[Hashable] | None = None,
        is_background: bool = False,
    ) -> None:
        self._path, self._schema = path, schema
        with _errors_named(self._path):
            self.file = _open(path, schema, options.encoding)
            names = self.file.names
            header = ColumnMatcher(names, schema.spell_name, is_lenient=True)
            present = [name for name in keep if not is_background or header.matches(name)]
            self._kept = list(dict.fromkeys(map(header.find, present)))
            self._offset, self._target = (
                None if name is None or is_background else header.find(name)
                for name in (offset, target)
            )
            per_row = [
                c for name in (offset, target) if name is not None for c in header.matches(name)
            ]
            inputs = header.inputs(
                schema.count, schema.names, [*self._kept, *per_row], advice=_WIDTH_ADVICE
            )
            self._as_is = set(map(header.find, options.text))
        self.kept_names = tuple(names[column].strip() for column in self._kept)
        # Each input goes under the file's name for it, unless the model would not know that one.
        self._inputs = {column: names[column].strip() for column in inputs}
        for column, name in zip(inputs, schema.names or (), strict=False):
            is_exact = schema.spell_name(names[column]) == name
            self._inputs[column] = names[column] if is_exact else name
        self._columns = sorted({*self._kept, *self._inputs, *per_row})
        self._numbers = NumberParser(options.decimal, self.file.delimiter)
        self._labels = {
            inputs[position]: LabelParser(known, self._numbers)
            for position, known in schema.labels.items()
        }
        if self._target is not None and classes is not None:
            self._labels[self._target] = LabelParser(classes, self._numbers)
        used = {*schema.sources.tolist(), *(i for each in schema.combinations for i in each)}
        self._unused = {column for at, column in enumerate(inputs) if at not in used}

    def batches(self, n_rows: int) -> Generator[InputBatch, None, None]:
        """Batches of `n_rows` rows, but for the last. A file without rows gives one empty batch."""
        first_row = 0
        with _errors_named(self._path):
            for table in rebatch(self.file.batches(self._columns), n_rows):
                yield self._batch(table, first_row)
                first_row += len(table)
            if not first_row:
                yield self.no_rows()

    def no_rows(self) -> InputBatch:
        """The columns alone."""
        return self._batch(self.file.empty(self._columns), 0)

    def whole(self) -> InputBatch:
        """All rows."""
        [batch] = self.batches(sys.maxsize)
        return batch

    def _batch(self, table: pa.Table, first_row: int) -> InputBatch:
        columns = dict(zip(self._columns, table.columns, strict=True))
        kept = pa.table([columns[column] for column in self._kept], self.kept_names)
        columns |= self._parsed(columns, first_row)
        inputs = pa.table([columns[column] for column in self._inputs], [*self._inputs.values()])
        offset = None if self._offset is None else self._offsets(columns[self._offset], first_row)
        y = None if self._target is None else self._targets(columns[self._target], first_row)
        return InputBatch(kept, with_categories(inputs, self._schema), offset, y)

    def _targets(self, cells: pa.Array, first_row: int) -> Any:
        if (missing := np.flatnonzero(cells.is_null(nan_is_null=True))).size:
            raise ValueError(f"Data row {first_row + missing[0] + 1:,} has no target.")
        if pa.types.is_decimal(cells.type):
            cells = cells.cast(pa.float64())
        return np.array(cells.to_pylist())

    def _offsets(self, cells: pa.Array, first_row: int) -> Floats:
        if cells.type in (pa.string(), pa.large_string()) and len(cells):
            raise ValueError("The column of offsets holds text, not numbers.")
        offsets = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if (missing := np.flatnonzero(~np.isfinite(offsets))).size:
            raise ValueError(f"Data row {first_row + missing[0] + 1:,} has no finite offset.")
        return offsets

    def _parsed(self, columns: dict[int, pa.ChunkedArray], first_row: int) -> dict[int, pa.Array]:
        read = [*self._inputs, *(c for c in (self._offset, self._target) if c is not None)]
        untyped = [c for c in read if c in self.file.text_columns and c not in self._as_is]
        texts = {c: columns[c].combine_chunks() for c in untyped}
        self._numbers.learn(
            cells
            for c, cells in texts.items()
            if c not in self._labels or self._labels[c].are_numbers
        )
        parsed = {}
        for column, cells in texts.items():
            try:
                values = self._labels.get(column, self._numbers)(cells)
            except CellError as error:
                is_input_only = column not in (self._offset, self._target)
                if is_input_only and column in self._unused and column not in self._labels:
                    continue  # such as an id that the pipeline drops
                name = self.file.names[column]
                message = (
                    f"Data row {first_row + error.row + 1:,}, column {name!r} "
                    f"holds {cells[error.row].as_py()!r:.60}, {error}"
                )
                if error.is_text_if and is_input_only:
                    message += f" If {error.is_text_if}, add --text {shlex.quote(name)}"
                raise ValueError(message) from None
            # Text may be what the user's own step wants. Otherwise the model refuses it by name.
            parsed[column] = as_text(cells) if values is None else values
        return parsed


def first_rows(
    path: Path, options: CsvOptions, set_aside: Sequence[str], recorded: Sequence[str]
) -> Any:
    """Some rows from which a reader can learn a model's columns: all but those `set_aside`.

    They are a pandas frame if it is installed, as most code that takes frames was written for it.
    `recorded` are the names that the model says that it takes, which help to find the header.
    """

    def schema_of(count: int, names: Sequence[str] = ()) -> InputSchema:
        """Nothing is encoded with it."""
        sources = np.arange(count)
        return InputSchema(
            count=count, encode=ColumnEncoder(sources), sources=sources, names=(*names,) or None
        )

    def opened(count: int) -> CsvFile | ArrowFiles:
        return _open(path, schema_of(count, recorded), options.encoding)

    with _errors_named(path):
        width = len(opened(len(recorded) or _MOST_COLUMNS).names)
        file = opened(len(recorded) or max(1, width - 1))  # a saved row index has no name
        if file.names[0].strip() and not recorded:
            file = opened(width)
    header = ColumnMatcher(file.names, str, is_lenient=True)
    taken = {column for name in set_aside for column in header.matches(name)}
    spelled = {column: name for name in recorded for column in header.matches(name)}
    names = [
        spelled.get(column, name.strip())
        for column, name in enumerate(file.names)
        if column not in taken and not header.is_saved_index(name)
    ]
    schema = schema_of(len(names), names if file.has_header else ())
    source = DataFile(path, schema, options, set_aside, None, is_background=True)
    with closing(source.batches(_EXAMPLE_ROWS)) as batches:
        table = next(batches).inputs
    if not file.has_header:
        return np.column_stack([column.to_numpy() for column in table.columns])
    return table.to_pandas() if find_spec("pandas") else table


@contextmanager
def _errors_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OSError) as error:
        raise ValueError(f"{path}: {error}") from error


def _open(path: Path, schema: InputSchema, encoding: str) -> CsvFile | ArrowFiles:
    if path.is_dir() or is_arrow_file(path):
        return ArrowFiles(path)
    with path.open("rb") as file:
        head = file.read(4)
    if head == b"PK\x03\x04":
        raise ValueError("It is a workbook or a zip file. Save it as CSV or Parquet.")
    if head == b"FEA1":
        raise ValueError("It is in Feather's retired version 1. Save it as version 2 or Parquet.")
    return CsvFile(path, schema, encoding)
