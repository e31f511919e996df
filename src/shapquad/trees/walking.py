"""Stages that walk their pieces for every row."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.core.game import Background
from shapquad.core.threads import (
    in_steps,
)
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.memory import require_memory
from shapquad.trees.forest import Pieces, Terms, count_terms
from shapquad.trees.pairs import LANES, allocate_scratch, walk_pairs
from shapquad.trees.predict import add_leaves
from shapquad.trees.routing import Bits
from shapquad.trees.rules import path_rule
from shapquad.trees.stages import NANOSECONDS_PER_TASK, Job, Stage, Task, to_blocks
from shapquad.trees.sweep import NODES_AT_ONCE, sweep
from shapquad.trees.walk import Partners, walk

# Each piece passes over all of a task's results, so those should stay in the second-level cache.
_CACHED_RESULT_BYTES = 2**19


class SoftWalk:
    """The compiled walk with all that it needs for some pieces, an index and an order."""

    def __init__(self, pieces: Pieces, terms: Terms, targets: Ints, index: Index) -> None:
        self._pieces, self._targets = pieces, targets
        order = terms.players.shape[1]
        self._partners = Partners(terms.starts, terms.levels) if order > 1 else None
        players, which = np.unique(pieces.most_players, return_inverse=True)
        rules = [path_rule(index, int(n_players), order) for n_players in players]
        counts = np.array([len(rule.nodes) for rule in rules])
        self._node_counts, self._most_nodes = counts[which], int(counts.max())
        self._rules = np.zeros((self._most_nodes + 1, 2, self._most_nodes + NODES_AT_ONCE))
        for count, rule in zip(counts, rules, strict=True):
            self._rules[count, :, :count] = rule
        self._largest = int(np.diff(pieces.starts).max())
        self._shares = np.ascontiguousarray(pieces.splits["share"])
        self._z = pieces.edge_shares(self._shares)

    def __call__(
        self,
        bits: Bits,
        out: Floats,
        shares: Floats | None = None,
        probabilities: Floats | None = None,
        run: slice = slice(0, None),
    ) -> None:
        """Add the pieces `run` to `out`.

        `shares` take the place of the covers' shares, and `probabilities` that of the nodes.
        """
        n_levels, slot = self._pieces.n_levels, (self._most_nodes, out.shape[2])
        require_memory(
            24 * n_levels * slot[0] * slot[1],
            f"Walking a tree of depth {n_levels - 1}",
            "Use fewer players with groups=, or sq.Banzhaf(), which needs a single node",
        )
        scratch = aligned_empty(3 * n_levels, *slot)
        walk(
            self._pieces.splits,
            self._pieces.starts[run.start :],
            self._shares if shares is None else shares,
            self._z if shares is None else self._pieces.edge_shares(shares),
            self._targets,
            self._partners,
            self._node_counts[run],
            self._rules,
            probabilities,
            bits,
            scratch[n_levels:],
            scratch[:n_levels],
            np.empty((3, n_levels), np.int64),
            np.empty((2, self._most_nodes, self._largest)),
            out,
        )

    def sweep(self, bits: Bits, lane: int, n_targets: int) -> Floats:
        """The values of one row of a block."""
        n_slots = 2 * self._pieces.n_levels
        scratch = aligned_zeros(n_slots + 2 * self._largest + n_targets, NODES_AT_ONCE)
        out = scratch[len(scratch) - n_targets :]
        sweep(
            self._pieces.splits,
            self._pieces.starts,
            self._z,
            self._targets,
            self._node_counts,
            self._rules,
            bits,
            lane,
            np.empty(n_slots, np.int64),
            scratch,
            scratch[n_slots:],
            out,
        )
        return out.sum(axis=1)


class PredictStage(Stage):
    """Adds up leaves."""

    def run(self, task: Task, prepared: None) -> None:
        reached = np.empty((2, self.pieces.n_levels), np.int64)
        add_leaves(self.pieces.splits, task.bits, reached, task.out)


class WalkStage(Stage):
    """Walks the soft tree: once with the covers' shares, or once for each background row.

    Against one background row, an absent player goes where that row goes. That is the
    path-dependent game with shares of 0 and 1.
    """

    @property
    def prepared_bytes(self) -> float:
        """Only the terms of interactions count: the rest is no larger than the trees."""
        order = self._job.order
        return 0 if order == 1 else 4 * (order + 1) * count_terms(self.pieces.splits, order).sum()

    def _prepare(self) -> SoftWalk:
        splits, forest = self.pieces.splits, self._job.forest
        terms = Terms.of(splits, self._job.order, forest.n_players)
        return SoftWalk(self.pieces, terms, forest.targets(splits, terms), self._job.index)

    def run(self, task: Task, prepared: SoftWalk) -> None:
        for part in self._parts(task):
            self._run(part, prepared, pair_weights=part.by_row)

    def _parts(self, task: Task) -> Iterator[Task]:
        _, n_targets, lanes = task.out.shape
        in_cache = max(2 * lanes, _CACHED_RESULT_BYTES // (8 * n_targets))
        return task.in_parts(min(in_cache, NANOSECONDS_PER_TASK / self.cost))

    def _run(
        self,
        task: Task,
        walk: SoftWalk,
        pair_weights: Floats | None = None,
        probabilities: Floats | None = None,
    ) -> None:
        background = self._job.background
        if background is None:
            walk(task.bits, task.out, probabilities=probabilities)
            return
        n_blocks, _, lanes = task.out.shape
        values = aligned_zeros(*task.out.shape)
        by_output = values.reshape(n_blocks, -1, self._job.forest.n_outputs, lanes)
        others = in_steps(range(len(background.weights)))
        for other, shares in zip(others, self._background_shares(background, lanes), strict=True):
            values.fill(0.0)
            walk(task.bits, values, shares, probabilities)
            if pair_weights is None:
                values *= background.weights[other]
            else:
                by_output *= to_blocks(pair_weights[:, other], lanes)[:, None]
            np.add(task.out, values, out=task.out)

    def _background_shares(self, background: Background, lanes: int) -> Iterator[Floats]:
        splits = self.pieces.splits
        for start in range(0, len(background.weights), lanes):
            rows = background.rows[start : start + lanes]
            bits = self.route(to_blocks(rows, lanes))[0, splits["condition"]]
            for lane in range(len(rows)):
                yield ((bits >> lane & 1) ^ splits["turned"]).astype(np.float64)


class SweepStage(WalkStage):
    """Takes the rows one at a time, which is faster for one or two, and needs little memory."""

    def run(self, task: Task, prepared: SoftWalk) -> None:
        _, n_targets, lanes = task.out.shape
        for row in in_steps(range(task.n_rows)):
            block, lane = divmod(row, lanes)
            task.out[block, :, lane] += prepared.sweep(task.bits[block], lane, n_targets)


class GradientStage(WalkStage):
    """The same walk at each row's own probabilities. F is added after the last player."""

    def run(self, task: Task, prepared: SoftWalk) -> None:
        for part in self._parts(task):
            self._run(part, prepared, probabilities=to_blocks(part.by_row, self._job.lanes))


class PairStage(Stage):
    """Follows each pair of an explained row and a background row to the leaves that it reaches."""

    fewest_rows = 2 * LANES

    def __init__(self, job: Job, pieces: Pieces, cost: float) -> None:
        super().__init__(job, pieces, cost)
        assert job.background is not None
        self._background = job.background
        terms = Terms.of(pieces.splits, 1, job.forest.n_players)
        self._targets = job.forest.targets(pieces.splits, terms)

    def run(self, task: Task, prepared: None) -> None:
        background, scratch = self._background, allocate_scratch(self.pieces.n_levels)
        lanes = self._job.lanes
        weights = np.empty((self._job.forest.n_outputs, lanes, lanes))
        for start in in_steps(range(0, len(background.weights), lanes)):
            others = slice(start, start + lanes)
            [other_bits] = self.route(to_blocks(background.rows[others], lanes))
            n_others = len(background.weights[others])
            weights[:, :n_others] = background.weights[others, None]
            for block, first in enumerate(in_steps(range(0, task.n_rows, lanes))):
                n_rows = min(lanes, task.n_rows - first)
                if task.by_row is not None:
                    weights[:, :n_others, :n_rows] = task.by_row[first : first + n_rows, others].T
                walk_pairs(
                    self.pieces.splits,
                    self.pieces.starts,
                    self._targets,
                    self._job.moments,
                    task.bits[block],
                    n_rows,
                    other_bits,
                    n_others,
                    weights.reshape(len(weights), -1),
                    scratch,
                    task.out[block],
                )
