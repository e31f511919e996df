"""The reader of scikit-learn's pipelines."""

from shapquad.readers.sklearn.pipelines.reader import read, split

__all__ = ["read", "split"]
