"""One read-only view of the caller's rows, whatever library holds them."""

from shapquad.tables.convert import as_table, is_sparse
from shapquad.tables.frames import FrameTable
from shapquad.tables.matrices import ArrayTable, SparseTable
from shapquad.tables.table import Table

__all__ = ["ArrayTable", "FrameTable", "SparseTable", "Table", "as_table", "is_sparse"]
