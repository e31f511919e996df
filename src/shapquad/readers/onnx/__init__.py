"""The reader of ONNX models."""

from shapquad.readers.onnx.graph import load
from shapquad.readers.onnx.reader import read
from shapquad.readers.onnx.running import runner_of

__all__ = ["load", "read", "runner_of"]
