"""Read a result from Parquet, or say why that file holds none."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shapquad.data import Table, as_table
from shapquad.data.columns import ColumnMatcher
from shapquad.data.label_order import require_same_order
from shapquad.results.result import Result
from shapquad.results.storage.cells import read_data, read_row_index
from shapquad.results.storage.numbers import StoredColumns, read_array
from shapquad.results.storage.record import KINDS, UnreadableError, fields_of, record_in

_MAGIC = b"PAR1"


def is_parquet(path: Path) -> bool:
    """Whether there is a regular file that starts as Parquet does."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


def load(path: str | os.PathLike[str], data: Any) -> Result:
    if (target := Path(path).expanduser()).is_dir():
        raise ValueError(
            f"{path} is a folder, and a result is one file. Load each file, and join the results "
            f"with sq.concat. What Dask and Spark write is a plain table, for pandas.read_parquet."
        )
    target.stat()  # which raises if there is no such file
    if not is_parquet(target):
        raise ValueError(
            f"{path} is not a Parquet file. sq.load reads what result.save wrote, or the "
            f"command line to a .parquet file, and never a pickle or CSV."
        )
    try:
        with pq.ParquetFile(target, page_checksum_verification=True) as file:
            record = record_in(file.metadata.metadata or {})
            fields = _fields(file, record)
    except UnreadableError as error:
        raise ValueError(f"{path} {error}.") from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OSError,
        pa.ArrowException,
    ) as error:
        if isinstance(error, MemoryError):
            raise
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip()
        raise ValueError(
            f"{path} is damaged, or was changed after it was written: {fault.rstrip('.')}."
        ) from error
    return KINDS[record["kind"]](
        **fields | ({} if data is None else _given_data(data, fields, record))
    )


def _fields(file: Any, record: dict[str, Any]) -> dict[str, Any]:
    fields, stored = fields_of(record), StoredColumns(file)
    if stored.n_rows != (n_rows := record["n_rows"]):
        raise ValueError(f"it has {stored.n_rows:,} rows, but was written with {n_rows:,}")
    arrays = {name: read_array(entry, stored) for name, entry in record["arrays"].items()}
    if record["relativities"]:
        arrays = _as_logarithms(arrays, fields["log_rate"] or 1.0)
    _require_shapes(arrays, fields, KINDS[record["kind"]])
    index = record["row_index"] and read_row_index(record["row_index"], stored)
    data = record["data"] and read_data(record["data"], stored, index)
    for _ in stored.in_groups(sorted(stored.unread)):  # so that every checksum is verified
        pass
    return fields | arrays | {"row_index": index, "data": data}


def _as_logarithms(factors: dict[str, Any], rate: float) -> dict[str, Any]:
    """The reverse of `Units.values` and `Units.errors`."""
    arrays = {name: np.log(factors[name]) / rate + 0.0 for name in ("values", "base_values")}
    if "standard_errors" in factors:
        arrays["standard_errors"] = factors["standard_errors"] / (abs(rate) * factors["values"])
    return arrays


def _require_shapes(arrays: dict[str, Any], fields: dict[str, Any], kind: Any) -> None:
    n_rows, *outputs = arrays["base_values"].shape
    n_features = len(fields["feature_names"])
    of_values = (n_rows, len(fields.get("subsets", fields["feature_names"])), *outputs)
    shapes = {
        **dict.fromkeys(("values", "standard_errors"), of_values),
        **dict.fromkeys(("base_values", "other_values"), (n_rows, *outputs)),
        "feature_values": (n_rows, n_features, *outputs),
        "row_origins": (n_rows,),
    }
    for name in {"values", *arrays}:
        if name not in kind.__dataclass_fields__ or arrays[name].shape != shapes[name]:
            raise ValueError(f"its {name} do not fit its features and outputs")


def _given_data(data: Any, fields: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """The caller's rows as the result's data. Columns go by name or, in an array, by position."""
    table, names, groups = as_table(data), fields["feature_names"], fields["feature_columns"]
    if fields["data"] is not None:
        raise ValueError("This file holds its own data. Leave data= out.")
    if table.n_rows != record["n_rows"]:
        raise ValueError(f"data has {table.n_rows:,} rows, but the file has {record['n_rows']:,}.")
    if fields["row_index"] is not None:
        _require_same_rows(data, table, fields["row_index"])
    groups = groups or [(at,) for at in range(len(names))]
    if table.names is not None:
        header = ColumnMatcher(table.names, str, is_lenient=True)
        singles = [at for at, own in enumerate(groups) if len(own) == 1]
        table = table.select(np.array([header.find(str(names[at])) for at in singles], np.intp))
        places = {feature: (column,) for column, feature in enumerate(singles)}
        groups = [places.get(feature, ()) for feature in range(len(names))]
    elif table.n_columns != (n_columns := sum(map(len, groups))):
        raise ValueError(f"data has {table.n_columns} columns, but {n_columns} were explained.")
    index = table.row_index if fields["row_index"] is None else fields["row_index"]
    columns = fields["feature_columns"] and groups
    return {"data": table.snapshot().native, "feature_columns": columns, "row_index": index}


def _require_same_rows(data: Any, table: Table, labels: Any) -> None:
    """Refuse rows whose pandas index, or whose column that the file kept, is in another order."""
    if table.row_index is not None and table.row_index.names == labels.names:
        require_same_order("data", data, labels, owner="the file's rows")
    for level, name in enumerate(labels.names):
        if name in (table.names or ()):
            # As text, which is what the command line keeps of a CSV file.
            given = list(map(str, table.column((table.names or ()).index(name)).tolist()))
            kept = list(map(str, labels.get_level_values(level).tolist()))
            if given != kept and sorted(given) == sorted(kept):
                raise ValueError(
                    f"The rows of data are in another order than the file's, as their column "
                    f"{name!r} shows. Pass them in the order in which they were explained."
                )
