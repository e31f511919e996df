"""Pair games that make each coalition's hybrid row, and call a function on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, in_batches, runs_within
from shapquad.core.pair_games import LANES, Blocks, Cube, PairGames
from shapquad.core.threads import finish_step
from shapquad.data.hybrids import Hybrids

_MOST_ROWS_PER_CALL = 8192  # enough to hide a model's cost for each call


def rows_per_call(width: int) -> int:
    """For rows of about so many numbers."""
    return max(1, min(_MOST_ROWS_PER_CALL, budgets.TASK_BYTES // (8 * max(1, width))))


@dataclass(eq=False)
class CalledPairGames(PairGames):
    """Pair i is the row `rows[i]` of the hybrids with the donor `donors[i]`.

    Attributes:
        players: The player of the hybrids that each column of `matters` stands for.
        starts, ends: (n_pairs, k) the outputs of the donor and of the row.
        predict: From hybrid rows in the caller's container to (n, k) outputs.
        batch_size: The most rows that it gets at once. By default it suits their width.
    """

    hybrids: Hybrids
    rows: Ints
    donors: Ints
    players: Ints
    matters: Bools
    starts: Floats
    ends: Floats
    predict: Callable[[Any], Floats]
    batch_size: int | None = None

    def outputs(self, pairs: Ints, present: Bools) -> Floats:
        """(n, k) for coalitions of these pairs. No hybrid is predicted twice, and no end again."""
        packed, matters = np.packbits(present, axis=1), np.packbits(self.matters, axis=1)[pairs]
        packed &= matters
        is_empty: Any = ~packed.any(axis=1)
        outputs = np.where(is_empty[:, None], self.starts[pairs], self.ends[pairs])
        inner = np.flatnonzero(~is_empty & (packed != matters).any(axis=1))
        firsts, copies = _distinct(pairs[inner], packed[inner])
        distinct, found = inner[firsts], np.empty((len(firsts), outputs.shape[1]))
        size = self.batch_size or rows_per_call(max(self.hybrids.width, len(self.players)))
        for batch in in_batches(len(distinct), size) if len(distinct) else []:
            own = pairs[distinct[batch]]
            chosen = present[distinct[batch]] & self.matters[own]
            mixed = self.hybrids.mix(self.rows[own], self.donors[own], self.players, chosen)
            found[batch] = self.predict(mixed)
            finish_step()
        outputs[inner] = found[copies]
        return outputs

    def in_blocks(self, blocks: Blocks) -> Floats:
        """Lanes in which nobody is present cost nothing."""
        gains = np.zeros((self.starts.shape[1], len(blocks.pairs), LANES))
        used = np.bitwise_or.reduce(blocks.present, axis=1).astype("<i8")
        is_used = np.unpackbits(used[:, None].view(np.uint8), axis=1, bitorder="little")
        costs = (is_used.sum(axis=1) + 16) * len(self.players)
        for run in runs_within(costs, budgets.TASK_BYTES):
            words = np.take_along_axis(blocks.present[run], blocks.slots[blocks.pairs[run]], axis=1)
            octets = words.astype("<i8")[:, :, None].view(np.uint8).swapaxes(1, 2).copy()
            block, lane = np.nonzero(is_used[run])
            present = octets[block, lane >> 3] & (1 << (lane & 7)).astype(np.uint8)[:, None] != 0
            pairs = blocks.pairs[run][block]
            gains[:, run.start + block, lane] = (
                self.outputs(pairs, present) - self.starts[pairs]
            ).T
        return gains

    def in_cube(self, cube: Cube) -> Floats:
        """Slots beyond a pair's players change nothing, so their coalitions are copies."""
        size = 1 << min(cube.n_free, int(self.matters[cube.pairs].sum(axis=1).max()))
        gains = np.empty((self.starts.shape[1], len(cube.pairs) * size))
        for batch in in_batches(gains.shape[1], budgets.TASK_BYTES // (8 * len(self.players))):
            pairs, coalitions = cube.pairs[batch // size], batch % size | cube.fixed << cube.n_free
            present = coalitions[:, None] >> cube.slots[pairs].clip(0) & 1 == 1
            gains[:, batch] = (self.outputs(pairs, present) - self.starts[pairs]).T
        return np.tile(gains.reshape(len(gains), -1, size), (1 << cube.n_free) // size)


def _distinct(pairs: Ints, packed: Ints) -> tuple[Ints, Ints]:
    """The first position of each distinct pair and packed coalition, and each one's number."""
    keys = np.zeros((len(pairs), max(8, 4 + packed.shape[1])), np.uint8)
    keys[:, :4], keys[:, 4 : 4 + packed.shape[1]] = (
        pairs.astype(">u4")[:, None].view(np.uint8),
        packed,
    )
    # Numbers sort many times faster than strings of bytes.
    items = (
        keys.view(">u8").astype(np.uint64) if keys.shape[1] == 8 else keys.view(f"V{keys.shape[1]}")
    )
    _, firsts, copies = np.unique(items[:, 0], True, True)
    return firsts, copies
