"""Names, labels and other single values as JSON, in a way that keeps their types.

Text, finite numbers, truth values and None are themselves, and a list is an array. Any other value
is an object of one entry, such as {"tuple": ["a", 1]} or {"date": "2024-03-01"}.
"""

from __future__ import annotations

import datetime as dt
import math
import sys
from collections.abc import Callable
from decimal import Decimal
from importlib import import_module
from typing import Any
from uuid import UUID

import numpy as np


def _pandas() -> Any:
    return import_module("pandas")


_READERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "bytes": bytes.fromhex,
    "decimal": Decimal,
    "uuid": UUID,
    "date": dt.date.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
    "time": dt.time.fromisoformat,
    "timedelta": lambda parts: dt.timedelta(*parts),
    "datetime64": lambda parts: np.datetime64(*parts),
    "timedelta64": lambda parts: np.timedelta64(*parts),
    "Timestamp": lambda parts: _pandas().Timestamp(parts[0], tz=parts[1] and "UTC"),
    "Timedelta": lambda ticks: _pandas().Timedelta(ticks),
    "Interval": lambda parts: _pandas().Interval(*parts),
    "Period": lambda parts: _pandas().Period(ordinal=parts[0], freq=parts[1]),
    "missing": lambda name: {"NA": _pandas().NA, "NaT": _pandas().NaT}[name],
}


def to_json(value: Any) -> Any:
    """What `json.dumps` takes for this value."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        unit, step = np.datetime_data(value.dtype)
        ticks = "NaT" if np.isnat(value) else int(value.astype(np.int64)) * step
        return {type(value).__name__: [ticks, unit]}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | np.ndarray):
        return list(map(to_json, value))
    tag, content = _of_pandas(value) or _of_python(value)
    return {tag: to_json(content)}


def from_json(stored: Any) -> Any:
    """The reverse of `to_json`."""
    if isinstance(stored, list):
        return list(map(from_json, stored))
    if not isinstance(stored, dict):
        return stored
    [(tag, content)] = stored.items()
    value = _READERS[tag](content := from_json(content))
    return value.tz_convert(content[1]) if tag == "Timestamp" and content[1] else value


def _of_pandas(value: Any) -> tuple[str, Any] | None:
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    if value is pandas.NA or value is pandas.NaT:
        return "missing", "NA" if value is pandas.NA else "NaT"
    if isinstance(value, pandas.Timestamp):
        return "Timestamp", [value.to_datetime64(), value.tz and str(value.tz)]
    if isinstance(value, pandas.Timedelta):
        return "Timedelta", value.to_timedelta64()
    if isinstance(value, pandas.Interval):
        return "Interval", [value.left, value.right, value.closed]
    return ("Period", [value.ordinal, value.freqstr]) if isinstance(value, pandas.Period) else None


def _of_python(value: Any) -> tuple[str, Any]:
    if isinstance(value, tuple):
        return "tuple", list(value)
    if isinstance(value, dict):
        return "dict", list(map(list, value.items()))
    if isinstance(value, bytes):
        return "bytes", value.hex()
    if isinstance(value, Decimal | UUID):
        return "decimal" if isinstance(value, Decimal) else "uuid", str(value)
    if isinstance(value, dt.timedelta):
        return "timedelta", [value.days, value.seconds, value.microseconds]
    for kind in (dt.datetime, dt.date, dt.time):
        if isinstance(value, kind):
            return kind.__name__, value.isoformat()
    raise TypeError(
        f"Cannot store {value!r:.60}, which is a {type(value).__name__}. Names, labels and data "
        f"must be text, numbers, dates or tuples of those. Convert it, or leave the data out with "
        f"dataclasses.replace(result, data=None)."
    )
