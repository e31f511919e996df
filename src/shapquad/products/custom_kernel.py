"""Terms whose kernel is the user's function, which is called for their factors."""

from __future__ import annotations

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Matrix
from shapquad.core.threads import in_steps
from shapquad.data.convert import as_dense
from shapquad.models.products import FeatureKernel, Term, finite_numbers
from shapquad.products.factor_loop import game_values
from shapquad.products.spec import FROM_BACKGROUND, UNCHANGED, ActivePlayers, ValueSpec
from shapquad.quadrature import Rule, widen


class CustomKernelTerm:
    """Calls the kernel for one row and a batch of centres at a time."""

    def __init__(
        self, term: Term, kernel: FeatureKernel, players: ActivePlayers, background: Matrix | None
    ) -> None:
        self._term, self._kernel, self._players, self._background = (
            term,
            kernel,
            players,
            background,
        )

    def add(
        self,
        spec: ValueSpec,
        rows: Matrix,
        weights: Floats,
        probabilities: Floats | None,
        out: Floats,
    ) -> None:
        """Add the term's values to `out`. The shapes are those of a built-in kernel's `add`."""
        n_centres, n_columns = self._term.centres.shape
        # The factors and the values of a batch should stay in the caches.
        size = max(1, 2 * budgets.CACHE_BYTES // (8 * max(n_columns, len(spec.subsets))))
        for start in in_steps(range(0, n_centres, size)):
            centres = as_dense(self._term.centres[start : start + size]).view()
            centres.flags.writeable = False
            coefficients = self._term.coefficients[start : start + size]
            for row in in_steps(range(len(out))):
                present = self._factors(rows, row, centres)
                for other, weight in enumerate(weights):
                    if spec.absence == FROM_BACKGROUND:
                        absent = self._factors(self._background, other, centres)
                    else:
                        absent = present if spec.absence == UNCHANGED else np.ones_like(present)
                    o, z = present, absent
                    if probabilities is not None:  # the rule is t = 0, so start at b(p)
                        p = probabilities[row]
                        z = (1 - p) * absent + p * present
                        o = z + (present - absent)
                    rule = widen(_certified_rule(spec, o, z))
                    values = game_values(o, z, rule, spec.subsets)
                    out[row] += np.einsum("ck,cs->ks", coefficients * weight, values)

    def _factors(self, rows: Matrix, row: int, centres: Floats) -> Floats:
        """(n_centres, n_active): the product of each active player's columns' factors."""
        x = np.array(as_dense(rows[row : row + 1])[0], np.float64)
        factors = finite_numbers("The kernel function's factors", self._kernel(x, centres))
        if factors.shape != centres.shape:
            raise ValueError(
                f"The kernel function must return one factor for each centre and feature, shape "
                f"{centres.shape}, but returned shape {factors.shape}."
            )
        factors = self._players.sort(factors)
        if self._players.count == factors.shape[1]:
            return factors
        with np.errstate(over="ignore", invalid="ignore"):
            products = np.multiply.reduceat(factors, self._players.starts, axis=1)
        return finite_numbers("The product of a group's kernel factors", products)


def _certified_rule(spec: ValueSpec, present: Floats, absent: Floats) -> Rule:
    """The smallest rule that suffices for all of these games."""
    larger = np.maximum(np.maximum(np.abs(present), np.abs(absent)), np.finfo(float).tiny)
    spread = np.abs(present / larger - absent / larger).sum(axis=1).max()
    # Where a factor changes sign, each player of a subset contributes |o - z| <= 2 m, not m.
    log_scale = max(np.log(larger).sum(axis=1).max(), 0.0) + spec.order * np.log(2)
    return spec.rules.rule_for(spread, log_scale)
