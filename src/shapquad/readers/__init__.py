"""Readers turn a library's model into a `Reading`. Each is imported on first use.

Every module or package here is named after the library that it reads, except for `common`.
"""

from shapquad.readers.common.containers import read_rows
from shapquad.readers.common.dispatch import read_model, register_reader
from shapquad.readers.common.examples import current_examples, example_rows

__all__ = ["current_examples", "example_rows", "read_model", "read_rows", "register_reader"]
