"""The rows from which a reader learns the columns of a model that does not record them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from shapquad.data import Table, as_table


class Examples(NamedTuple):
    """What the explainer that is being built knows about the model's inputs.

    Attributes:
        rows: The background or the explained rows, as the caller gave them, or None.
        names: The `feature_names` that the caller gave, or None.
        may_call: Whether a model that cannot be read may be called instead, which needs a
            background.
        explained: The rows that will be explained, if those are known already.
    """

    rows: Any = None
    names: tuple[Hashable, ...] | None = None
    may_call: bool = False
    explained: Any = None

    def columns(self) -> tuple[Hashable, ...]:
        """The names in `rows`, if that is a data frame or a `Table`."""
        is_table = isinstance(self.rows, Table) or hasattr(self.rows, "columns")
        return (as_table(self.rows).names or ()) if is_table else ()


_NONE = Examples()
_current = ContextVar("examples", default=_NONE)
current_examples = _current.get


@contextmanager
def example_rows(
    rows: Any, names: tuple[Hashable, ...] | None, may_call: bool, explained: Any = None
) -> Iterator[None]:
    """Readers within the block see these. Without rows, those of an outer block remain."""
    outer = _current.get()
    explained = outer.explained if explained is None else explained
    token = _current.set(Examples(outer.rows if rows is None else rows, names, may_call, explained))
    try:
        yield
    finally:
        _current.reset(token)
