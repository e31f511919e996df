"""One read-only view of the caller's rows, whatever library holds them."""

from shapquad.data.convert import as_table, is_sparse
from shapquad.data.table import ArrayTable, FrameTable, SparseTable, Table

__all__ = ["ArrayTable", "FrameTable", "SparseTable", "Table", "as_table", "is_sparse"]
