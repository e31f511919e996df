"""Terms whose kernel is the user's function, which is called for their factors."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core.threads import (
    in_steps,
)
from shapquad.data.convert import as_dense
from shapquad.models.products import FeatureKernel, Term, finite_numbers
from shapquad.products.centres import lowest_rung
from shapquad.products.ladders import FIRST_HEIGHT
from shapquad.products.layout import FROM_BACKGROUND, UNCHANGED
from shapquad.products.product_game import game_values
from shapquad.products.query import Query
from shapquad.products.roster import Roster
from shapquad.quadrature import Rule, widen

_NUMBERS_AT_ONCE = 2**18  # factors or values in one array: 2 MB, which the caches hold


class CustomKernelGames:
    """Calls the kernel for one row and a run of centres at a time."""

    def __init__(
        self, term: Term, kernel: FeatureKernel, roster: Roster, background: Matrix | None
    ) -> None:
        self._term, self._kernel, self._roster, self._background = term, kernel, roster, background

    def add(
        self,
        query: Query,
        rows: Matrix,
        pair_weights: Floats,
        probabilities: Floats | None,
        out: Floats,
    ) -> None:
        """See `TermGames.add`."""
        n_centres, n_columns = self._term.centres.shape
        run = max(1, _NUMBERS_AT_ONCE // max(n_columns, len(query.subsets)))
        for start in in_steps(range(0, n_centres, run)):
            centres = as_dense(self._term.centres[start : start + run]).view()
            centres.flags.writeable = False
            coefficients = self._term.coefficients[start : start + run]
            for row in in_steps(range(len(out))):
                present = self._factors(rows, row, centres)
                for other, weights in enumerate(pair_weights[row % len(pair_weights)]):
                    if query.absence == FROM_BACKGROUND:
                        absent = self._factors(self._background, other, centres)
                    else:
                        absent = present if query.absence == UNCHANGED else np.ones_like(present)
                    o, z = present, absent
                    if probabilities is not None:  # the rule is t = 0, so start at b(p)
                        p = probabilities[row]
                        z = (1 - p) * absent + p * present
                        o = z + (present - absent)
                    rule = widen(_certified_rule(query, o, z))
                    values = game_values(o, z, rule, query.subsets)
                    out[row] += np.einsum("ck,cs->ks", coefficients * weights, values)

    def _factors(self, rows: Matrix, row: int, centres: Floats) -> Floats:
        """(n_centres, n_members): the product of each member's columns' factors."""
        x = np.array(as_dense(rows[row : row + 1])[0], np.float64)
        factors = finite_numbers("The kernel function's factors", self._kernel(x, centres))
        if factors.shape != centres.shape:
            raise ValueError(
                f"The kernel function must return one factor for each centre and feature, shape "
                f"{centres.shape}, but returned shape {factors.shape}."
            )
        factors = self._roster.sort(factors)
        if len(self._roster.members) == factors.shape[1]:
            return factors
        with np.errstate(over="ignore", invalid="ignore"):
            products = np.multiply.reduceat(factors, self._roster.member_starts, axis=1)
        return finite_numbers("The product of a group's kernel factors", products)


def _certified_rule(query: Query, present: Floats, absent: Floats) -> Rule:
    """The smallest rule that suffices for all of these games."""
    larger = np.maximum(np.maximum(np.abs(present), np.abs(absent)), np.finfo(float).tiny)
    spread = np.abs(present / larger - absent / larger).sum(axis=1).max()
    # Where a factor changes sign, each member of a subset contributes |o - z| <= 2 m, not m.
    log_scale = max(np.log(larger).sum(axis=1).max(), 0.0) + query.order * np.log(2)
    degree, height = present.shape[1] - query.order, FIRST_HEIGHT
    while (rung := lowest_rung.py_func(query.ladder(height), degree, spread, log_scale)) < 0:  # type: ignore[attr-defined]
        height += 1
    ladder = query.ladder(height)
    chosen = slice(*ladder.starts[rung : rung + 2])
    return Rule(ladder.nodes[chosen], ladder.weights[chosen])
