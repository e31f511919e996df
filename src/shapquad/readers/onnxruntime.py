"""An ONNX Runtime session does not show its graph, and its file may have changed since."""

from __future__ import annotations

from typing import Any

from shapquad.models.reading import Reading
from shapquad.readers.common.refusals import unsupported


def read(session: Any) -> Reading:
    instead = "Pass the path of the .onnx file, or what onnx.load returns for it"
    raise unsupported(session, "it does not show its graph", instead, can_be_called=False)
