"""The reader of XGBoost's models."""

from shapquad.readers.xgboost.reader import read, read_saved, saved_by, with_missing

__all__ = ["read", "read_saved", "saved_by", "with_missing"]
