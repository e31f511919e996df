"""The rows of a Parquet or Arrow IPC (Feather) file, or of a folder of them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from shapquad.batches import rows_per_batch
from shapquad.data.pyarrow import computable_type

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Such a table's folder also holds the rows of earlier versions, and only its log tells them apart.
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_IPC_READERS = {b"ARROW1": pa.ipc.open_file, b"\xff\xff\xff\xff": pa.ipc.open_stream}


class _ParquetPart:
    def __init__(self, path: Path) -> None:
        self.path = path
        with pq.ParquetFile(path) as file:
            self.schema, self._n_rows = file.schema_arrow, file.metadata.num_rows

    def count_rows(self) -> int:
        return self._n_rows

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        n_rows = rows_per_batch(len(names))
        # Without these, Arrow holds a whole row group, or all that it has read, in memory.
        with pq.ParquetFile(self.path, pre_buffer=False, buffer_size=2**18) as file:
            yield from file.iter_batches(n_rows, columns=names, use_threads=False)


class _IpcPart:
    def __init__(self, path: Path, magic: bytes) -> None:
        self.path, self._open = path, _IPC_READERS[magic]
        with pa.OSFile(str(path)) as file:
            self.schema = self._open(file).schema

    def count_rows(self) -> int:
        return sum(map(len, self.batches([])))

    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self.path)) as file:
            reader = self._open(file)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                reader = map(reader.get_batch, range(reader.num_record_batches))
            for whole in reader:
                batch = whole.select(names)
                batch.validate(full=True)  # Arrow follows a damaged file's offsets unchecked
                yield batch


def is_arrow_file(path: Path) -> bool:
    """Whether a file starts as Parquet or Arrow IPC does."""
    return _magic(path) is not None


def files_in(folder: Path) -> list[Path]:
    """A folder's data files in the order of their names, with part.2 before part.10."""
    import pyarrow.dataset

    # With a schema, Arrow only lists the files. It leaves out hidden ones and those like _SUCCESS.
    root = folder.resolve()
    found = pyarrow.dataset.dataset(root, pa.schema([]), "parquet").files
    names = sorted((Path(name).relative_to(root).as_posix() for name in found), key=_natural)
    return [folder / name for name in names]


class ArrowFiles:
    """One file or a folder of them, with the same interface as `CsvFile`.

    Attributes:
        text_columns: The columns that folders such as `year=2024` spell, which have no type.
    """

    has_header, n_empty, delimiter = True, 0, ","

    def __init__(self, path: Path) -> None:
        paths = _table_files(path) if path.is_dir() else [path]
        self._parts = [_part(file) for file in paths]
        self._keys = [_hive_keys(file.relative_to(path)) for file in paths]
        # Only a single file can tell columns of one name apart, by their positions.
        stored = [name for part in self._parts for name in part.schema.names]
        stored = stored if len(paths) == 1 else list(dict.fromkeys(stored))
        spelled = dict.fromkeys(name for keys in self._keys for name in keys if name not in stored)
        self.names: list[str] = [*stored, *spelled]
        self.text_columns = range(len(stored), len(self.names))

    def count_rows(self) -> int:
        return sum(part.count_rows() for part in self._parts)

    def empty(self, columns: list[int]) -> pa.Table:
        """These columns without rows, in types that hold the values of every file."""
        names, schemas = [self.names[column] for column in columns], []
        for part, keys in zip(self._parts, self._keys, strict=True):
            types = dict.fromkeys(keys, pa.string()) | {f.name: f.type for f in part.schema}
            if lacking := [name for name in names if name not in types]:
                raise ValueError(f"{part.path} lacks the column {lacking[0]!r} of the other files.")
            schemas.append(pa.schema([(name, computable_type(types[name])) for name in names]))
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").empty_table()
        except pa.ArrowTypeError as error:
            raise ValueError(f"Its files disagree on a column's type. {error}") from None

    def batches(self, columns: list[int]) -> Iterator[pa.RecordBatch]:
        # A dataset's own scanner reads far ahead of a slow consumer, so files are read one by one.
        schema = self.empty(columns).schema
        for part, keys in zip(self._parts, self._keys, strict=True):
            stored = dict.fromkeys(part.schema.names)
            for batch in part.batches([name for name in schema.names if name in stored]):
                cells = [
                    batch[name] if name in stored else pa.repeat(keys[name], len(batch))
                    for name in schema.names
                ]
                yield pa.record_batch(cells, schema.names).cast(schema)


def _table_files(folder: Path) -> list[Path]:
    for log, kind in _LOGS.items():
        if (folder / log).is_dir():
            raise ValueError(
                f"It is a {kind} table, whose files also hold deleted rows. Export it as Parquet."
            )
    if not (files := files_in(folder)):
        raise ValueError("The folder holds no Parquet or Feather files.")
    return files


def _magic(path: Path) -> bytes | None:
    with path.open("rb") as file:
        head = file.read(8)
    return next((magic for magic in (b"PAR1", *_IPC_READERS) if head.startswith(magic)), None)


def _part(path: Path) -> _ParquetPart | _IpcPart:
    if (magic := _magic(path)) is None:
        raise ValueError(f"A folder must hold only Parquet or Feather files, unlike {path}.")
    return _IpcPart(path, magic) if magic in _IPC_READERS else _ParquetPart(path)


def _natural(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d+)", name)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name


def _hive_keys(file: Path) -> dict[str, str | None]:
    """As text, because Arrow would guess the number 7 for the label 007."""
    pairs = (folder.split("=", 1) for folder in file.parts[:-1] if "=" in folder)
    return {unquote(name): None if text == _HIVE_NULL else unquote(text) for name, text in pairs}
