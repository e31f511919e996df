"""Explain a file in constant memory, and write the batches to CSV or Parquet as they come."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from tqdm import tqdm

from shapquad.batches import BatchExplainer, side_by_side
from shapquad.cli.arrow_files import files_in
from shapquad.cli.sources import DataFile
from shapquad.core.progress import listener
from shapquad.files import whole_file
from shapquad.results.explanation import Explanation
from shapquad.results.storage.writing import StreamedFile

_TITLE = "Explaining"  # as in an explainer's own bar
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
PARQUET_SUFFIXES = (".parquet", ".pq")
SUFFIXES = (*PARQUET_SUFFIXES, *_DELIMITERS)
# Where a formula could start: a spreadsheet set to another delimiter also starts a cell after it.
_FORMULA = r"(^|[;\t\r\n])([\s\x22]*[=+@\-\x{ff1d}\x{ff0b}\x{ff20}\x{ff0d}])"
_NUMBER = r"^[+-]?\d+([.,]\d+)?$"


def explain_file(
    job: BatchExplainer, source: DataFile, output: Path, progress: bool | None, with_data: bool
) -> int:
    """Write the explanation of every row of `source`, in order, and return their number."""
    shows_bar = sys.stderr.isatty() if progress is None else progress
    total = source.file.count_rows() if shows_bar else None
    batches, n_rows = source.batches(job.batch_rows), 0
    job.explainer.progress = shows_bar

    def advance(title: str, n_in_batch: int) -> None:
        if title == _TITLE:  # and not the probing that comes first
            bar.update(max(0, n_rows + n_in_batch - bar.n))

    context = copy_context()
    context.run(listener.set, advance)
    with (
        whole_file(output) as draft,
        closing(_writer_for(job, draft, output.suffix.lower(), with_data)) as writer,
        closing(batches),
        ThreadPoolExecutor(1, "shapquad-reading") as reading,
        ThreadPoolExecutor(1, "shapquad-writing") as writing,
        tqdm(desc=_TITLE, total=total, unit=" rows", disable=not shows_bar) as bar,
    ):
        # A pool does not wait for a thread whose start was interrupted, so both start idle.
        for pool in (reading, writing):
            pool.submit(int).result()
        # One batch is read ahead and one is written behind. Only the writer holds the latter.
        read, written = reading.submit(next, batches, None), writing.submit(int)
        while (batch := read.result()) is not None:
            read = reading.submit(next, batches, None)
            values, explanation = context.run(job.explained, batch.inputs, batch.offset, batch.y)
            written.result()
            written = writing.submit(writer.write, side_by_side(batch.kept, values), explanation)
            advance(_TITLE, len(values))
            n_rows += len(values)
            del values, explanation
        written.result()
        bar.total = n_rows
    job.explainer.progress = False
    return n_rows


def require_not_an_input(output: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse an output that is one of the inputs or lies in one, by whatever name or link."""
    target = output.expanduser().resolve()
    places = [place for place in (target, *target.parents) if place.exists()]
    for path in filter(None, inputs):
        files = files_in(path) if path.is_dir() else [path]
        if target.is_file() and any(map(target.samefile, files)):
            raise ValueError(f"The output {output} would replace the input {path}.")
        folders = {path, *(file.parent for file in files)} if path.is_dir() else ()
        if any(place.samefile(folder) for place in places for folder in folders):
            raise ValueError(
                f"The output {output} would become a part of the input {path}. Write it elsewhere."
            )


def _writer_for(job: BatchExplainer, path: Path, suffix: str, with_data: bool) -> Any:
    if suffix in _DELIMITERS:
        return TextWriter(path, _DELIMITERS[suffix])
    return StreamedFile(path, len(job.keep), job.relativities, with_data)


class TextWriter:
    """A CSV or TSV file with the first table's columns."""

    def __init__(self, path: Path, delimiter: str) -> None:
        self._path = path
        self._writer: Any = None
        self._options = pyarrow.csv.WriteOptions(delimiter=delimiter, batch_size=2**13)

    def write(self, table: pa.Table, _: Explanation) -> None:
        names = _without_formulas(pa.array(table.column_names)).to_pylist()
        table = pa.table([_without_formulas(column) for column in table.columns], names)
        if self._writer is None:
            self._writer = pyarrow.csv.CSVWriter(
                self._path, table.schema, write_options=self._options
            )
        self._writer.write_table(table)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _without_formulas(cells: Any) -> Any:
    """Text with an apostrophe before whatever a spreadsheet would run. Other types as they are."""
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    is_primitive = pa.types.is_primitive(kind) and not pa.types.is_interval(kind)
    if is_primitive or pa.types.is_decimal(kind):
        return cells
    if kind not in (pa.string(), pa.large_string()):
        cells = pa.array(map(_as_text, cells.to_pylist()), pa.string())
    cells = cells.cast(pa.string())
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _NUMBER)
    )
    if not pc.any(is_formula).as_py():
        return cells
    return pc.if_else(is_formula, pc.replace_substring_regex(cells, _FORMULA, r"\1'\2"), cells)


def _as_text(value: Any) -> str | None:
    """A value that CSV has no form for: bytes in hexadecimal, and lists and records as JSON."""
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    if isinstance(value, list | tuple | dict):
        # Escaped, a semicolon starts no cell, so no apostrophe has to change the text after it.
        return json.dumps(value, ensure_ascii=False, default=_as_text).replace(";", r"\u003b")
    return None if value is None else str(value)
