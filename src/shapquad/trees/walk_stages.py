"""Stages that walk the soft tree: once with the covers' shares, or once for each background row.

Against one background row, an absent player goes where that row goes. That is the path-dependent
game with shares of 0 and 1. The game of two rows is the same with the rows swapped and t turned
into 1 - t. So the walk is *mirrored* where the background has more rows to fill its lanes with.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from shapquad.arrays import Floats
from shapquad.budgets import CACHE_BYTES, STEP_NANOSECONDS
from shapquad.core.threads import in_steps
from shapquad.jit.aligned import aligned_zeros
from shapquad.trees.route import Bits, to_blocks
from shapquad.trees.stages import RoutedRows, Stage
from shapquad.trees.walk import PieceArrays, SoftWalk

# Adds the terms of some routed rows to an array.
_Add: TypeAlias = Callable[[Bits, PieceArrays, Floats], None]


class WalkStage(Stage):
    """Values and interactions. The rows' extra array, if any, holds the weights of their pairs."""

    def _prepare(self) -> SoftWalk:
        return SoftWalk(self.problem, self.pieces, self.branches, *self.terms())

    def run(self, rows: RoutedRows, prepared: SoftWalk) -> None:
        # Each piece passes over all of a part's results, so those get half of the cache.
        _, n_targets, lanes = rows.out.shape
        in_cache = max(2 * lanes, CACHE_BYTES // 2 // (8 * n_targets))
        at_once = min(in_cache, STEP_NANOSECONDS * max(1, self.problem.n_background) / self.cost)
        if self.problem.is_mirrored:
            size = lanes * max(1, int(at_once) // lanes)
            for first in in_steps(range(0, self.problem.n_background, size)):
                self._walk_background(rows, prepared, slice(first, first + size))
            return
        for part in rows.in_parts(at_once):
            add = self._adder(prepared, part.per_row)
            if self.problem.background is None:
                add(part.bits, prepared.arrays, part.out)
            else:
                self._walk_rows(part, prepared, add)

    def _adder(self, walk: SoftWalk, per_row: Floats | None) -> _Add:
        return walk.add_values

    def _weights(self, rows: RoutedRows) -> Floats:
        """(rows, background rows, outputs or 1) the weight of each pair."""
        if rows.per_row is not None:
            return rows.per_row
        assert self.problem.background is not None
        weights = self.problem.background.weights[:, None]
        return np.broadcast_to(weights, (rows.n_rows, *weights.shape))

    def _walk_rows(self, rows: RoutedRows, walk: SoftWalk, add: _Add) -> None:
        """The rows are the lanes, and each background row in turn gives the shares."""
        background, weights = self.problem.background, self._weights(rows)
        lanes = self.problem.lanes
        assert background is not None
        for other in in_steps(range(len(background.weights))):
            if (lane := other % lanes) == 0:
                bits = self.route(background.rows[other : other + lanes], lanes)[0]
            values = self._against(rows.bits, bits >> lane & 1, walk, add, rows.out.shape[1])
            values *= to_blocks(weights[:, other], lanes)[:, None]
            np.add(rows.out, values.reshape(rows.out.shape), out=rows.out)

    def _walk_background(self, rows: RoutedRows, walk: SoftWalk, others: slice) -> None:
        """Some background rows are the lanes, and each row in turn gives the shares."""
        assert self.problem.background is not None
        lanes = self.problem.lanes
        bits = self.route(self.problem.background.rows[others], lanes)
        weights = self._weights(rows)[:, others]
        for row in in_steps(range(rows.n_rows)):
            (block, lane), own = divmod(row, lanes), slice(row, row + 1)
            add = self._adder(walk, None if rows.per_row is None else rows.per_row[own])
            values = self._against(bits, rows.bits[block] >> lane & 1, walk, add, rows.out.shape[1])
            sums = np.einsum("bsol,bol->so", values, to_blocks(weights[row], lanes))
            rows.out[block, :, lane] += sums.ravel()

    def _against(
        self, bits: Bits, goes_left: Bits, walk: SoftWalk, add: _Add, n_targets: int
    ) -> Floats:
        """(blocks, subsets, outputs, lanes) against one row, with a 0 or 1 for each condition."""
        shares = goes_left[self.branches["bit"]] ^ self.branches["left_if_clear"]
        shares = shares.astype(np.float64)
        values = aligned_zeros(len(bits), n_targets, self.problem.lanes)
        add(bits, walk.arrays._replace(shares=shares, z=self.pieces.edge_shares(shares)), values)
        return values.reshape(len(bits), -1, self.problem.forest.n_outputs, self.problem.lanes)


class GradientStage(WalkStage):
    """The same walk at each row's own probabilities, which are the rows' extra array."""

    def _adder(self, walk: SoftWalk, per_row: Floats | None) -> _Add:
        assert per_row is not None
        lanes = self.problem.lanes
        if not self.problem.is_mirrored:
            return partial(walk.add_gradient, to_blocks(per_row, lanes))

        def add_mirrored(bits: Bits, arrays: PieceArrays, out: Floats) -> None:
            walk.add_gradient(to_blocks(np.tile(1 - per_row, (lanes, 1)), lanes), bits, arrays, out)
            out[:, : -self.problem.forest.n_outputs] *= -1  # the gradient, but not F itself

        return add_mirrored

    def _weights(self, rows: RoutedRows) -> Floats:
        return super()._weights(rows._replace(per_row=None))
