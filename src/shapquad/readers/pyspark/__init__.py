"""The reader of Spark ML's tree models and their pipelines."""

from shapquad.readers.pyspark.reader import read

__all__ = ["read"]
