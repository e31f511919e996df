"""One read-only view of the caller's rows, whatever library holds them."""

from shapquad.data.convert import as_table, is_sparse
from shapquad.data.frames import FrameTable
from shapquad.data.matrices import ArrayTable, SparseTable
from shapquad.data.table import Table

__all__ = ["ArrayTable", "FrameTable", "SparseTable", "Table", "as_table", "is_sparse"]
