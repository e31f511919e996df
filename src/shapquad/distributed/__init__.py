"""Explain Dask and Spark data frames, lazily and one partition at a time."""

from shapquad.distributed.dask import explain_dask
from shapquad.distributed.spark import explain_spark

__all__ = ["explain_dask", "explain_spark"]
