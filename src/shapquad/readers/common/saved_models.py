"""Reads the model files of XGBoost, LightGBM, CatBoost and ONNX, told apart by content."""

from __future__ import annotations

import json
import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from shapquad.models.reading import Reading
from shapquad.readers import lightgbm, xgboost
from shapquad.readers.common.refusals import faults_reported
from shapquad.readers.xgboost import ubjson
from shapquad.releases import refuse_if_newer

HEAD_BYTES = 256  # enough to tell every format, so that no other file is read whole
_LIGHTGBM = re.compile(rb"tree\r?\n")
_CATBOOST = re.compile(rb"CBM1")
# The field `ir_version`, and the tag of one of the fields that may follow it.
_ONNX = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
_UBJSON = re.compile(rb"\{[iUIlL]")
_JSON = re.compile(rb'\s*\{\s*"')
# Protocols 2 to 5; protocols 0 and 1; and zlib, gzip, bzip2, xz and lz4, which joblib uses.
PICKLE = re.compile(
    rb'\x80[\x02-\x05]|c[\w.]+\n\w+\n|\x78[\x01\x5e\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ|\x04"M\x18'
)


def read(path: str | os.PathLike[str]) -> Reading:
    """Read a file written by the `save_model` of XGBoost, LightGBM or CatBoost, or an ONNX file."""
    file = Path(path).expanduser()
    subject = f"The model file {str(file)!r}"
    if not file.is_file():
        raise ValueError(f"{subject} {'is not a regular file' if file.exists() else 'is missing'}.")
    with file.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
    if _CATBOOST.match(head):
        return import_module("shapquad.readers.catboost").read_file(file)
    if _ONNX.match(head):
        return import_module("shapquad.readers.onnx").read(onnx_model_in(file))
    if _LIGHTGBM.match(head):
        release = lightgbm.saved_by(head)
        with faults_reported(subject, "lightgbm", release):
            return lightgbm.read_saved(file.read_bytes(), release)
    if _UBJSON.match(head) or _JSON.match(head):
        content = file.read_bytes()
        release = xgboost.saved_by(content)
        with faults_reported(subject, "xgboost", release):
            is_binary = _UBJSON.match(head)
            document = ubjson.loads(content, "trees") if is_binary else json.loads(content)
            if "learner" in document:
                return xgboost.read_saved(document, content)
        if "features_info" in document:
            return import_module("shapquad.readers.catboost").read_file(file)
        refuse_if_newer("xgboost", release, "it lacks 'learner'")
    if PICKLE.match(head):
        raise ValueError(
            f"{subject} is a pickle or a compressed file. Loading a pickle can run any code, so "
            f"shapquad does not. If you trust it, load it yourself (joblib.load or pickle.load) "
            f"and pass the model, or write a native file with the model's save_model."
        )
    raise ValueError(
        f"{subject} is in no format that shapquad reads: XGBoost's JSON or UBJSON, LightGBM's "
        f"text, CatBoost's .cbm or JSON, or ONNX. Write it with save_model (not dump_model, nor "
        f"XGBoost's old binary format), or load it yourself and pass the model."
    )


def onnx_model_in(path: str | os.PathLike[str]) -> Any:
    """The file's `ModelProto`, or None if it is no ONNX file."""
    file = Path(path).expanduser()
    if not file.is_file():
        return None
    with file.open("rb") as stream:
        if not _ONNX.match(head := stream.read(HEAD_BYTES)):
            return None
        content, subject = head + stream.read(), f"The model file {str(file)!r}"
    return import_module("shapquad.readers.onnx").load(content, subject)
