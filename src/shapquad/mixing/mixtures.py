"""For pairs of rows, each column's value under every choice of its players."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Protocol, runtime_checkable

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.core.pair_games import LANE_BITS, LANES, Mixtures
from shapquad.core.probing import encode_hybrids
from shapquad.data import Table, as_table
from shapquad.data.convert import as_dense
from shapquad.data.hybrids import Hybrids
from shapquad.data.stacking import stack
from shapquad.models.mixed import InputRows, MixedForm

_UNDECIDED = -1


@runtime_checkable
class ColumnMixer(Protocol):
    """An encoder that can make one column from the inputs of different rows, as CatBoost's can."""

    def mixed_columns(
        self, table: Table, columns: Collection[int], rows_of: Callable[[int, int], Ints]
    ) -> Iterator[tuple[int, Floats]]:
        """Each column and its values, where `rows_of(column, input)` supply each of its inputs."""


class MixtureMaker:
    """Takes a few whole hybrids of each pair through the encoder, unless that is a `ColumnMixer`.

    Attributes:
        n_hybrids: In the `Mixtures`, with the two rows themselves.
    """

    def __init__(self, form: MixedForm, n_players: int) -> None:
        self._form = form
        self._coalitions: Bools | None = None
        of_column = [form.mixed.get(at, (one,)) for at, one in enumerate(form.of_column.tolist())]
        sets = sorted(set(of_column), key=lambda players: (-len(players), players))
        hybrid_of: Ints
        members, hybrid_of = (
            np.zeros((len(sets), width), np.int64) for width in (LANE_BITS, LANES)
        )
        for number, players in enumerate(sets):
            members[number, : len(players)] = players
            # A `ColumnMixer` gives the choices in order, after those of nobody and of all.
            hybrid_of[number, : 1 << len(players)] = [0, *range(2, 1 << len(players)), 1]
        if not isinstance(form.encode, ColumnMixer):
            self._coalitions, hybrid_of = _covering(sets, n_players)
        position = {players: number for number, players in enumerate(sets)}
        numbers, sizes = [position[players] for players in of_column], list(map(len, sets))
        self._layout = np.array(numbers), np.array(sizes), members, hybrid_of
        self.n_hybrids = int(hybrid_of.max()) + 1

    def __call__(self, rows: InputRows, others: InputRows) -> Mixtures:
        form, coalitions = self._form, self._coalitions
        row, other = np.indices((rows.shape[0], others.shape[0])).reshape(2, -1)
        ends = as_dense(others.columns)[other], as_dense(rows.columns)[row]
        if coalitions is None:
            columns = np.zeros((form.n_features, self.n_hybrids, len(row)), ends[0].dtype)
            columns[:, 0], columns[:, 1] = ends[0].T, ends[1].T
            pool = as_table(stack(rows.table, others.table))
            for column, own in self._inner_choices(pool, row, other + rows.shape[0]):
                columns[column, 2 : 2 + len(own)] = own
            return Mixtures(np.moveaxis(columns, 0, 2), *self._layout)
        count, present = len(coalitions), np.repeat(coalitions, len(row), axis=0)
        hybrids = Hybrids(rows.table, others.table, form.of_input)
        table = hybrids.table(np.tile(row, count), np.tile(other, count), present)
        columns = np.concatenate([*ends, as_dense(encode_hybrids(form.encode, table))])
        columns = columns.reshape(self.n_hybrids, len(row), -1)
        form.check_pairs(rows.table, others.table, columns, coalitions)
        return Mixtures(columns, *self._layout)

    def _inner_choices(self, pool: Table, row: Ints, other: Ints) -> Iterator[tuple[int, Floats]]:
        """Each mixed column's (choices, pairs) values, without the choices of nobody and of all."""
        form = self._form
        assert isinstance(form.encode, ColumnMixer)

        @cache
        def suppliers(n_members: int, member: int) -> Ints:
            choices = np.arange(1, (1 << n_members) - 1)[:, None]
            return np.where(choices >> member & 1, row, other).ravel()

        def rows_of(column: int, source: int) -> Ints:
            players = form.mixed[column]
            return suppliers(len(players), players.index(form.of_input[source]))

        for column, values in form.encode.mixed_columns(pool, form.mixed, rows_of):
            yield column, values.reshape(-1, len(row))


def _covering(sets: list[tuple[int, ...]], n_players: int) -> tuple[Bools, Ints]:
    """Coalitions that, beside the empty and the full one, make every choice. Also `hybrid_of`.

    Each choice joins the first coalition that does not contradict it. Players whom no choice places
    go in and out by turns, so that the hybrids also test that no column depends on them.
    """
    coalitions = np.repeat([[0], [1]], n_players, axis=1)
    hybrid_of = np.zeros((len(sets), LANES), np.int64)
    for number, players in enumerate(sets):
        for choice in range(1 << len(players)):
            wanted, own = choice >> np.arange(len(players)) & 1, coalitions[:, players]
            fitting = np.flatnonzero(((own == wanted) | (own == _UNDECIDED)).all(axis=1))
            if not len(fitting):
                fitting = np.array([len(coalitions)])
                coalitions = np.vstack([coalitions, np.full(n_players, _UNDECIDED)])
            hybrid_of[number, choice], coalitions[fitting[0], players] = fitting[0], wanted
    by_turns = np.indices(coalitions.shape).sum(axis=0) % 2
    return np.where(coalitions == _UNDECIDED, by_turns, coalitions)[2:] == 1, hybrid_of
