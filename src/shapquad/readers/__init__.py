"""Readers turn a library's model into a `Reading`. Each is imported on first use."""

from shapquad.readers.dispatch import read_model, register_reader
from shapquad.readers.refusals import advice_for

__all__ = ["advice_for", "read_model", "register_reader"]
