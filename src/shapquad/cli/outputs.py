"""Write tables to a CSV or Parquet file as they come."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from shapquad.cli.arrow_files import files_in

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (".parquet", ".pq", *_DELIMITERS)
# Where a formula could start: a spreadsheet set to another delimiter also starts a cell after it.
_FORMULA = r"(^|[;\t\r\n])([\s\x22]*[=+@\-\x{ff1d}\x{ff0b}\x{ff20}\x{ff0d}])"
_NUMBER = r"^[+-]?\d+([.,]\d+)?$"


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


class Writer:
    """A file in the format of `suffix`, with the first table's columns."""

    def __init__(self, path: Path, suffix: str) -> None:
        self._path, self._delimiter = path, _DELIMITERS.get(suffix)
        self._writer: Any = None

    def write(self, table: pa.Table) -> None:
        if self._delimiter is not None:
            names = _inert(pa.array(table.column_names)).to_pylist()
            table = pa.table([_inert(column) for column in table.columns], names)
        if self._writer is None:
            self._writer = self._open(table.schema)
        self._writer.write_table(table)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _open(self, schema: pa.Schema) -> Any:
        if self._delimiter is not None:
            options = pyarrow.csv.WriteOptions(delimiter=self._delimiter, batch_size=2**13)
            return pyarrow.csv.CSVWriter(self._path, schema, write_options=options)
        # Values hardly ever repeat or compress, and trying would take as long as computing them.
        others = [field.name for field in schema if not pa.types.is_floating(field.type)]
        return pq.ParquetWriter(
            self._path,
            schema,
            use_dictionary=others,
            write_statistics=others,
            compression=dict.fromkeys(others, "snappy") or "none",
        )


def _inert(cells: Any) -> Any:
    """Text with an apostrophe before whatever a spreadsheet would run. Other types as they are."""
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if (pa.types.is_primitive(kind) and not pa.types.is_interval(kind)) or pa.types.is_decimal(
        kind
    ):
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
