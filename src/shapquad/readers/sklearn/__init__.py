"""The reader of scikit-learn's estimators."""

from shapquad.readers.sklearn.reader import read

__all__ = ["read"]
