"""The reader of LightGBM's models."""

from shapquad.readers.lightgbm.reader import read, read_saved, saved_by

__all__ = ["read", "read_saved", "saved_by"]
