"""The reader of CatBoost's models."""

from shapquad.readers.catboost.reader import read, read_file

__all__ = ["read", "read_file"]
