"""What every kind of term is asked to compute."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.indices import Index
from shapquad.lazy import cached_property
from shapquad.products.ladders import ladder
from shapquad.products.layout import Ladder
from shapquad.products.roster import Roster
from shapquad.quadrature import exact_node_count


@dataclass(frozen=True, eq=False)
class Query:
    """An index for all subsets of `order` members. Order 0 is the mean of the product itself.

    Attributes:
        absence: `DROPPED`, `FROM_BACKGROUND` or `UNCHANGED`.
        index: None for the multilinear extension's derivatives at given probabilities.
        tolerance: The quadrature error allowed for each unit of coefficient.
    """

    roster: Roster
    absence: int
    order: int
    index: Index | None = None
    tolerance: float = 0.0

    @cached_property
    def subsets(self) -> Ints:
        return self.roster.subsets(self.order)

    @cached_property
    def ranks(self) -> Ints:
        return self.roster.ranks(self.order)

    def ladder(self, height: int) -> Ladder:
        most_nodes = exact_node_count(len(self.roster.members), self.order)
        return ladder(self.index, self.tolerance, most_nodes, height)


class TermGames(Protocol):
    """The product games of one term's centres."""

    def add(
        self,
        query: Query,
        rows: Matrix,
        pair_weights: Floats,
        probabilities: Floats | None,
        out: Floats,
    ) -> None:
        """Add the term's part to `out`, (n_rows, n_outputs, n_subsets).

        `pair_weights` is (n_rows or 1, n_background or 1, n_outputs), and `probabilities` is
        (n_rows, n_members). A row's numbers do not depend on the other rows.
        """
