"""The record in a file's footer: all that a result holds beside its rows."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shapquad.indices import Index
from shapquad.results.explanation import Explanation
from shapquad.results.interactions import Interactions
from shapquad.results.origins import Origin
from shapquad.results.result import METHODS, Result
from shapquad.results.storage.labels import from_json, to_json

FORMAT_VERSION = 1
_KEY, _CHECKSUM_KEY = "shapquad", "shapquad.sha256"
KINDS = {"Explanation": Explanation, "Interactions": Interactions}
# The fields that are stored as they are. A kind of result has those that it knows.
_PLAIN_FIELDS = (
    *("game", "output", "scale", "is_scale_named", "log_rate"),
    *("feature_names", "output_names", "is_classifier", "class_total", "class_direction"),
    *("inexact_reason", "error_bound", "method", "calls_model", "order", "aggregated"),
)
_LISTS_OF_TUPLES = ("feature_columns", "subsets")


class UnreadableError(ValueError):
    """A file cannot be loaded, for another reason than damage. The text follows its name."""


def description_of(result: Result) -> dict[str, Any]:
    """The part of the record that says what the numbers are."""
    if (kind := type(result).__name__) not in KINDS:
        raise TypeError(f"Only an Explanation or Interactions can be saved, not a {kind}.")
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return {
        "format_version": FORMAT_VERSION,
        "shapquad_version": sys.modules["shapquad"].__version__,
        "kind": kind,
        "index": _index_record(result.index),
        "precision": result.precision,
        "exact": result.exact,
        "origins": [origin.facts() for origin in result.origins],
        **{name: to_json(fields[name]) for name in _PLAIN_FIELDS if name in fields},
        **{name: fields[name] for name in _LISTS_OF_TUPLES if name in fields},
        "classes": result.classes and to_json(list(result.classes)),
        "dependencies": result.dependencies
        and {name: to_json(list(own)) for name, own in result.dependencies.items()},
    }


def fields_of(record: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `description_of`."""
    known = KINDS[record["kind"]].__dataclass_fields__  # type: ignore[attr-defined]
    classes, dependencies = from_json(record["classes"]), record["dependencies"]
    if record["method"] not in METHODS:
        raise ValueError(f"it names the unknown method {record['method']!r}")
    return {
        "index": _index_from(**record["index"]),
        "origins": tuple(Origin(*map(own.get, Origin().facts())) for own in record["origins"]),
        **{name: from_json(record[name]) for name in _PLAIN_FIELDS if name in known},
        **{
            name: record[name] and list(map(tuple, record[name]))
            for name in _LISTS_OF_TUPLES
            if name in known
        },
        "classes": None if classes is None else tuple(classes),
        "dependencies": dependencies
        and {name: tuple(from_json(own)) for name, own in dependencies.items()},
    }


def footer_of(record: dict[str, Any]) -> dict[str, str]:
    """The entries of a Parquet footer. Parquet's own checksums cover only the columns."""
    text = json.dumps(record, allow_nan=False, default=to_json, separators=(",", ":"))
    return {_KEY: text, _CHECKSUM_KEY: hashlib.sha256(text.encode()).hexdigest()}


def record_in(footer: Mapping[bytes, bytes]) -> dict[str, Any]:
    """The reverse of `footer_of`."""
    text, checksum = footer.get(_KEY.encode()), footer.get(_CHECKSUM_KEY.encode())
    if text is None and checksum is None:
        raise UnreadableError(
            "is a Parquet file, but it has no record of a shapquad result. Only result.save and "
            "the command line write one, and other tools drop it when they rewrite a file. To "
            "read the columns alone, use pandas.read_parquet"
        )
    record = json.loads(text or b"")
    # First, since a later format may check itself in another way.
    if record["format_version"] > FORMAT_VERSION:
        raise UnreadableError(
            f"has format version {record['format_version']}, from shapquad "
            f"{record.get('shapquad_version')}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade shapquad"
        )
    if hashlib.sha256(text or b"").hexdigest().encode() != checksum:
        raise ValueError("its record does not match its checksum")
    return record


def _index_name(kind: type) -> str:
    is_ours = kind.__module__ == Index.__module__
    return kind.__name__ if is_ours else f"{kind.__module__}.{kind.__qualname__}"


def _index_record(index: Index) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    if dataclasses.is_dataclass(index):
        parameters = {f.name: getattr(index, f.name) for f in dataclasses.fields(index) if f.init}
    elif vars(index):
        raise TypeError(f"To be saved, the index {type(index).__name__} must be a dataclass.")
    return {
        "name": _index_name(type(index)),
        "parameters": {name: to_json(own) for name, own in parameters.items()},
    }


def _index_from(name: str, parameters: dict[str, Any]) -> Index:
    """Only a class that is already defined is used, so that a file can import nothing."""
    kinds = {_index_name(kind): kind for kind in _subclasses(Index)}
    if name not in kinds:
        way_out = "Import its class first" if "." in name else "Upgrade shapquad"
        raise UnreadableError(f"holds values of the index {name!r}, which is unknown. {way_out}")
    return kinds[name](**{key: from_json(own) for key, own in parameters.items()})


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
