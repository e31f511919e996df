"""The reader of optbinning's scorecards."""

from shapquad.readers.optbinning.scorecards import read

__all__ = ["read"]
