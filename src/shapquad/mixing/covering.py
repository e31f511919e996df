"""A few coalitions that, between them, make every choice for every column's players."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Bools
from shapquad.core.pair_games import LANE_BITS, LANES, Mixtures
from shapquad.models.mixed import MixedForm

_UNDECIDED = -1


def covering(form: MixedForm, n_players: int) -> tuple[Bools, Mixtures]:
    """The coalitions beside the empty and the full one, and `Mixtures` without their columns.

    Each choice joins the first coalition that does not contradict it. Players whom no choice places
    go in and out by turns, so that the hybrids also test that no column depends on them.
    """
    of_column = [
        form.mixed.get(column, (one,)) for column, one in enumerate(form.of_column.tolist())
    ]
    sets = sorted(set(of_column), key=lambda players: (-len(players), players))
    members, hybrid_of = (np.zeros((len(sets), width), np.int64) for width in (LANE_BITS, LANES))
    coalitions = np.repeat([[0], [1]], n_players, axis=1)
    for number, players in enumerate(sets):
        members[number, : len(players)] = players
        for choice in range(1 << len(players)):
            wanted, own = choice >> np.arange(len(players)) & 1, coalitions[:, players]
            fitting = np.flatnonzero(((own == wanted) | (own == _UNDECIDED)).all(axis=1))
            if not len(fitting):
                fitting = np.array([len(coalitions)])
                coalitions = np.vstack([coalitions, np.full(n_players, _UNDECIDED)])
            hybrid_of[number, choice], coalitions[fitting[0], players] = fitting[0], wanted
    position = {players: number for number, players in enumerate(sets)}
    numbers, sizes = [position[players] for players in of_column], list(map(len, sets))
    layout = Mixtures(np.empty(0), np.array(numbers), np.array(sizes), members, hybrid_of)
    by_turns = np.indices(coalitions.shape).sum(axis=0) % 2
    return np.where(coalitions == _UNDECIDED, by_turns, coalitions)[2:] == 1, layout
