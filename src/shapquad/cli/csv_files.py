"""The rows of a CSV file as text, from the line that names the model's columns on."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shapquad.cli.parsers import are_numbers
from shapquad.data.columns import ColumnMatcher
from shapquad.models.schemas import InputSchema

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 100  # that are searched for the header, as exports may start with a title
_BLOCK_BYTES = 2**21  # the longest row; Arrow reads up to 32 blocks ahead
_TOTALS = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt):?\s*", re.IGNORECASE)
_NOT_TEXT = "It is not {} text. Name its encoding, as in --encoding cp1252 or --encoding utf-16."


class _Line(NamedTuple):
    """Lines `start` to `stop` of the file: several, if a quoted cell holds line breaks."""

    start: int
    stop: int
    delimiter: str
    cells: list[str]


class CsvFile:
    """A delimited file, which may be compressed.

    Attributes:
        has_header: Whether a line names the columns.
        names: The header's cells, or "x0", "x1", ...
        text_columns: The columns without a type, which are all.
        n_empty: How many rows of nothing but delimiters have been left out so far.
    """

    def __init__(self, path: Path, schema: InputSchema, encoding: str) -> None:
        self._path, self._encoding, self.n_empty = path, codecs.lookup(encoding).name, 0
        self._labels = schema.labels.values()
        # A wrong delimiter makes one cell of a whole line, and an open quote of many lines.
        csv.field_size_limit(_MOST_TITLE_LINES * _BLOCK_BYTES)
        try:
            with self._text() as text:
                head = [line.lstrip("\ufeff") for line in islice(text, _MOST_TITLE_LINES)]
        except UnicodeError:
            raise ValueError(_NOT_TEXT.format(encoding)) from None
        lines = [
            _split(head, start, delimiter)
            for start, line in enumerate(head)
            for delimiter in _DELIMITERS
            if line.strip() and (delimiter in line or delimiter == ",")
        ]
        if not lines:
            raise ValueError("It is empty.")
        first = max(lines, key=lambda line: _score(line, schema))
        self.delimiter, self.has_header = first.delimiter, _is_header(first, schema)
        if not self.has_header:  # rows with empty cells may come before the first full one
            first = next(line for line in lines if _is_row_like(line, first, schema))
        self._start, self._skipped = first.start, first.stop if self.has_header else first.start
        self.names = first.cells if self.has_header else [f"x{i}" for i in range(len(first.cells))]
        self.text_columns = range(len(self.names))
        self._ends_at_header = self._skipped == len(head) < _MOST_TITLE_LINES
        if self._skipped > self._start + 1:
            self._require_closed_quotes()

    def count_rows(self) -> int:
        """About how many rows there are, for a progress bar."""
        with pa.input_stream(self._path) as stream:
            blocks = iter(lambda: stream.read(_BLOCK_BYTES), b"")
            return max(0, sum(block.count(b"\n") for block in blocks) - self._skipped)

    def empty(self, columns: list[int]) -> pa.Table:
        """These columns without rows."""
        return pa.schema([(str(column), pa.string()) for column in columns]).empty_table()

    def batches(self, columns: list[int]) -> Iterator[pa.RecordBatch]:
        """These columns, with nulls for empty cells."""
        if self._ends_at_header:  # which Arrow takes for an error
            return
        names = [str(position) for position in range(len(self.names))]
        ragged, last_start, has_line_breaks = [], None, False

        def on_ragged(row: Any) -> str:
            if row.text.replace(self.delimiter, "").strip():
                ragged.append(row)
                return "error"
            return "skip"

        try:
            with pyarrow.csv.open_csv(
                self._path,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=_BLOCK_BYTES,
                    skip_rows=self._skipped,
                    column_names=names,
                    encoding=self._encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ) as reader:
                for batch in filter(len, map(self._without_empty_rows, reader)):
                    last_start = batch[0][-1].as_py()
                    if not has_line_breaks and any(map(_has_line_break, batch.columns)):
                        has_line_breaks = True
                        self._require_closed_quotes()
                    yield batch.select(columns)
        except (pa.ArrowInvalid, UnicodeError) as error:
            if ragged:
                raise ValueError(
                    f"Line {ragged[0].number:,} has {ragged[0].actual_columns} cells, but the "
                    f"header has {len(names)}: {ragged[0].text[:80]!r}"
                ) from None
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise ValueError(_NOT_TEXT.format(self._encoding)) from None
            self._require_closed_quotes()  # the likeliest cause of a row longer than a block
            raise
        if _TOTALS.fullmatch(last_start or "") and not any(last_start in k for k in self._labels):
            raise ValueError(f"The last row starts with {last_start!r}. Remove this row of totals.")

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(pa.input_stream(self._path), self._encoding, newline="")

    def _require_closed_quotes(self) -> None:
        """An open quote makes one cell of all lines up to the next quote, and their rows are lost.

        Arrow allows that, so a row of several lines must also pass Python's slower, strict parser.
        """
        with self._text() as text:
            rows = csv.reader(
                islice(text, self._start, None), delimiter=self.delimiter, strict=True
            )
            while True:
                line = rows.line_num + 1
                try:
                    next(rows)
                except StopIteration:
                    return
                except csv.Error:
                    if rows.line_num > line:
                        raise ValueError(
                            f"Line {self._start + line:,} has a quote that does not end its cell."
                        ) from None

    def _without_empty_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not all(column.null_count for column in batch.columns):
            return batch
        kept = batch.filter(reduce(pc.or_, (column.is_valid() for column in batch.columns)))
        self.n_empty += len(batch) - len(kept)
        return kept


def _has_line_break(cells: pa.Array) -> bool:
    text = cells.buffers()[2].to_pybytes()  # all cells at once, which is far quicker than each
    return b"\n" in text or b"\r" in text


def _split(head: list[str], start: int, delimiter: str) -> _Line:
    reader = csv.reader(head[start:], delimiter=delimiter)
    cells = next(reader)
    return _Line(start, start + reader.line_num, delimiter, cells)


def _score(line: _Line, schema: InputSchema) -> tuple[int, bool]:
    """How well a line suits as the table's first: by the inputs it names, or else by its width."""
    if schema.names is None:
        n_filled = sum(bool(cell.strip()) for cell in line.cells)
        # Decimal commas also cut a line of data into enough pieces.
        return min(n_filled, schema.count), not _holds_delimiter(line)
    matcher = ColumnMatcher(line.cells, schema.spell_name, is_lenient=True)
    return sum(bool(matcher.matches(name)) for name in schema.names), True


def _is_header(line: _Line, schema: InputSchema) -> bool:
    """Whether the table's first line names the columns, as it must for a model with names."""
    numbered = [*map(str, range(schema.count))]  # pandas' default names
    if schema.names is not None or line.cells[-schema.count :] == numbered:
        return True
    are_values = _are_values(line, schema)
    if False in are_values and True in are_values and len(line.cells) == schema.count:
        raise ValueError(
            f"Line {line.start + 1} has both values and other text, so it may be a header or data. "
            f"Give the file a header in which no name is a number or one of its column's labels."
        )
    return False in are_values


def _is_row_like(line: _Line, row: _Line, schema: InputSchema) -> bool:
    """Whether a line has the shape of `row` and is not a title, which has text but no values."""
    if (line.delimiter, len(line.cells)) != (row.delimiter, len(row.cells)):
        return False
    are_values = _are_values(line, schema)
    return True in are_values or False not in are_values


def _are_values(line: _Line, schema: InputSchema) -> list[bool | None]:
    """Whether each cell is a number or a label that the model knows. None for a missing value."""
    are_values = are_numbers(line.cells)
    for position, known in schema.labels.items():
        # If the line has extra columns, any of them could be this input.
        columns = [position] if len(line.cells) == schema.count else range(len(line.cells))
        for column in columns:
            if are_values[column] is False:
                are_values[column] = line.cells[column].strip() in known
    return are_values


def _holds_delimiter(line: _Line) -> bool:
    return line.delimiter == "," and any(";" in cell or "\t" in cell for cell in line.cells)
