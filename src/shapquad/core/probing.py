"""Finds out which players a column depends on, by swapping inputs between rows.

A *claim* says that a column depends on no more than some players. Two hybrids of the same two rows
that agree on those players must then give it the same value. Where they do not, the one is turned
into the other a player at a time, which shows who is missing from the claim.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, Matrix, in_batches
from shapquad.core.threads import finish_step
from shapquad.data import Table, is_sparse
from shapquad.data.convert import as_dense
from shapquad.data.hybrids import Hybrids
from shapquad.memory import require_memory
from shapquad.models.encoders import EncodeFunction, encoding_hybrids

Claims: TypeAlias = dict[int, frozenset[int]]

_FEWEST_TRIALS, _MOST_TRIALS = 16, 256  # for each row, each with a donor of its own
_HYBRIDS_PER_CALL = 2048  # cost little more than one does, so a few rows get more trials
_MOST_DONORS = 512
_ROWS_TO_BEGIN_WITH = 64  # most dependencies show on these, where a round of trials is cheap
_MOST_RARE_ROWS = 128
_CASES_AT_ONCE = 32
_ROUNDING = 1e-12  # as a share of a number, by which it may differ in another batch


def encode_hybrids(encode: EncodeFunction, hybrids: Table) -> Matrix:
    token = encoding_hybrids.set(True)
    try:
        return encode(hybrids)
    except Exception as error:
        error.add_note(
            "This happened on a mixture of two rows, such as Shapley values are made of. If some "
            "columns make sense only together, put them in one group, with groups=."
        )
        raise
    finally:
        encoding_hybrids.reset(token)


class Prober:
    """Tests claims about the columns that `encode` makes.

    Attributes:
        varied: Whether each player has differed between a row and its donor in any trial.
    """

    def __init__(self, encode: EncodeFunction, of_input: Ints, n_columns: int) -> None:
        self._encode, self._of_input, self._n_players = encode, of_input, int(of_input.max()) + 1
        self._width, self._rng = n_columns + len(of_input), np.random.default_rng(0)
        self.varied = np.zeros(self._n_players, bool)

    def widen(self, claims: Claims, rows: Table, donors: Table, most_players: int) -> Claims:
        """The claims, with every player added that these rows show to be missing.

        A claim is not pursued once it has over `most_players`.
        """
        size = max(1, budgets.TASK_BYTES // (16 * _FEWEST_TRIALS * self._width))
        first = np.arange(min(rows.n_rows, _ROWS_TO_BEGIN_WITH, size))
        rest = in_batches(rows.n_rows - len(first), size)
        for batch in filter(len, [first, *(each + len(first) for each in rest)]):
            n_trials = min(max(_FEWEST_TRIALS, _HYBRIDS_PER_CALL // len(batch)), _MOST_TRIALS)
            claims = self._widen(claims, rows.rows(batch), donors, most_players, n_trials)
        return claims

    def widen_on_rare(self, claims: Claims, rows: Table, donors: Table, most: int) -> Claims:
        """`widen` with many trials for the rows that hold a rare value.

        A rule on such a value may show only with a few of the donors.
        """
        size = budgets.TASK_BYTES // (16 * _MOST_TRIALS * self._width)
        for batch in filter(len, in_batches(len(rare := _rare_rows(rows)), size)):
            claims = self._widen(claims, rows.rows(rare[batch]), donors, most, _MOST_TRIALS)
        return claims

    def _widen(
        self, claims: Claims, rows: Table, donors: Table, most: int, n_trials: int
    ) -> Claims:
        claims, chosen = dict(claims), self._rng.permutation(donors.n_rows)[:_MOST_DONORS]
        hybrids, sizes = (
            Hybrids(rows, donors.rows(chosen), self._of_input),
            (rows.n_rows, len(chosen)),
        )
        while open_claims := {column: own for column, own in claims.items() if len(own) <= most}:
            if not (missing := self._missing(open_claims, hybrids, *sizes, n_trials)):
                break
            claims |= {column: claims[column] | own for column, own in missing.items()}
            finish_step()
        return claims

    def sample(self, rows: Table, donors: Table) -> Table:
        """A random hybrid for each of the rows."""
        present = self._rng.random((rows.n_rows, self._n_players)) < 0.5
        chosen, each = self._rng.integers(donors.n_rows, size=rows.n_rows), np.arange(rows.n_rows)
        return Hybrids(rows, donors.rows(chosen), self._of_input).table(each, each, present)

    def _missing(
        self, claims: Claims, hybrids: Hybrids, n_rows: int, n_donors: int, n_trials: int
    ) -> Claims:
        """One round of trials. Each hybrid is compared with both ends, and some with a twin."""
        columns = np.array(list(claims))

        def made(table: Table) -> Floats:
            return np.ascontiguousarray(as_dense(encode_hybrids(self._encode, table)[:, columns]))

        halves, firsts, seconds = self._trials(claims, n_trials)
        coalitions = np.vstack([halves, firsts, seconds])
        donors = self._rng.integers(n_donors, size=(len(halves) + len(firsts), n_rows))
        donors = np.vstack([donors, donors[len(halves) :]])
        rows = np.tile(np.arange(n_rows), len(coalitions))
        # The rows and the donors go into the same call, whose fixed cost is most of a small one.
        is_row = np.repeat([True, False], [n_rows, n_donors])
        table = hybrids.table(
            np.concatenate([rows, np.arange(n_rows), np.zeros(n_donors, np.intp)]),
            np.concatenate([donors.ravel(), np.zeros(n_rows, np.intp), np.arange(n_donors)]),
            np.vstack(
                [np.repeat(coalitions, n_rows, axis=0), np.tile(is_row, (self._n_players, 1)).T]
            ),
        )
        outcomes, ends = np.split(made(table), [len(rows)])
        outcomes = outcomes.reshape(len(coalitions), n_rows, -1)
        if not self.varied.all():
            differs = hybrids.differences(rows, donors.ravel()).any(axis=0)
            self.varied[self._of_input[differs]] = True

        twins = np.arange(len(coalitions))
        twins[len(halves) : len(halves) + len(firsts)] += len(firsts)
        cases: dict[tuple[int, int, int], tuple[int, int, Bools, Bools]] = {}
        comparisons = [
            (np.ones_like(coalitions), ends[None, :n_rows]),
            (np.zeros_like(coalitions), ends[n_rows + donors]),
            (coalitions[twins], outcomes[twins]),
        ]
        for kind, (others, expected) in enumerate(comparisons):
            applies = ~_touches(coalitions != others, claims)
            is_broken = _differ(outcomes, expected, applies[:, None]).reshape(len(rows), -1)
            if not is_broken.any():
                continue
            for case in is_broken.argmax(axis=0)[is_broken.any(axis=0)].tolist():
                trial, row = divmod(case, n_rows)
                cases[kind, trial, row] = row, donors[trial, row], coalitions[trial], others[trial]
        if not cases:
            return {}
        case_bytes = 2 * 8 * self._n_players * self._width  # two hybrids for each player
        require_memory(3 * case_bytes, "Finding what these columns depend on", "Use groups=")
        n_cases = min(_CASES_AT_ONCE, 1 + budgets.TASK_BYTES // case_bytes)
        found = self._attribute(list(cases.values())[:n_cases], hybrids, made)
        missing = {c: own - claims[c] for c, own in zip(claims, found, strict=True)}
        if not any(missing.values()):  # the code is not repeatable, so it may depend on anyone
            return dict.fromkeys(claims, frozenset(range(self._n_players)))
        return {column: own for column, own in missing.items() if own}

    def _trials(self, claims: Claims, wanted: int) -> tuple[Bools, Bools, Bools]:
        """Halves that part any two players both ways, and twins that agree only on one claim."""
        n_players, rng = self._n_players, self._rng
        n_bits = max(1, (n_players - 1).bit_length())
        halves = np.vstack(
            [
                rng.permutation(n_players) >> np.arange(n_bits)[:, None] & 1 == 1,
                rng.random((max(0, wanted // 2 - n_bits), n_players)) < 0.5,
            ]
        )
        firsts, seconds = [np.zeros((0, n_players), bool)], [np.zeros((0, n_players), bool)]
        for players in sorted({tuple(sorted(own)) for own in claims.values() if len(own) > 1}):
            first = rng.random((2 + max(2, wanted // _FEWEST_TRIALS), n_players)) < 0.5
            first[:2], first[0, players] = True, False
            second = ~first
            second[:, players] = first[:, players]
            firsts, seconds = [*firsts, first], [*seconds, second]
        return np.vstack([halves, ~halves]), np.vstack(firsts), np.vstack(seconds)

    def _attribute(
        self,
        cases: list[tuple[int, int, Bools, Bools]],
        hybrids: Hybrids,
        made: Callable[[Table], Floats],
    ) -> list[frozenset[int]]:
        """For each column, the players whose swap changes it.

        Each case is walked from its start to its end. Each player is also swapped at the start
        alone, which shows at once all who must agree for a rule to fire there.
        """
        hybrid_rows, swapped, before = [], list[int](), list[int]()
        for row, donor, start, end in cases:
            players, first = np.flatnonzero(start != end), len(swapped)
            chain = np.tile(start, (len(players) + 1, 1))
            chain[1:, players] ^= np.tri(len(players), dtype=bool)
            both = np.vstack([chain, start ^ np.eye(len(start), dtype=bool)])
            hybrid_rows.append((np.full(len(both), row), np.full(len(both), donor), both))
            swapped += [0, *players.tolist(), *range(len(start))]
            before += [first, *range(first, first + len(players)), *[first] * len(start)]
        outcomes = made(hybrids.table(*map(np.concatenate, zip(*hybrid_rows, strict=True))))
        changes = _differ(outcomes, outcomes[before])
        return [frozenset(np.array(swapped)[changed].tolist()) for changed in changes.T]


def _differ(first: Floats, second: Floats, where: Bools | bool = True) -> Bools:
    differs = (first != second) & where
    if not differs.any():
        return differs
    first, second = (np.broadcast_to(each, differs.shape)[differs] for each in (first, second))
    differs[differs] = ~np.isclose(first, second, rtol=_ROUNDING, atol=0, equal_nan=True)
    return differs


def _rare_rows(table: Table) -> Ints:
    """For each column, a row with its rarest value, and those with its extremes if they are rare.

    A value is rare if fewer than one in `_FEWEST_TRIALS` rows hold it. Sparse tables have none.
    """
    found = []
    for column in range(0 if is_sparse(table.native) else table.n_columns):
        cells = table.column(column)
        is_numeric = cells.dtype.kind in "iuf"
        codes = cells if is_numeric else table.labels(column)[0]
        levels, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
        last = len(levels) - 1  # which is NaN, if there is any
        wanted = {0, last, last - int(levels[last] != levels[last])} if is_numeric else set()
        if not is_numeric or 2 * len(levels) < len(codes):  # or else most values are rare
            wanted.add(int(counts.argmin()))
        found += [firsts[level] for level in wanted if _FEWEST_TRIALS * counts[level] < len(codes)]
    rows, votes = np.unique(np.array(found, np.intp), return_counts=True)
    return rows[np.argsort(-votes, kind="stable")[:_MOST_RARE_ROWS]]


def _touches(players: Bools, claims: Mapping[int, frozenset[int]]) -> Bools:
    """(trials, claims): whether any of a trial's `players` is in the claim."""
    by_set = {own: players[:, list(own)].any(axis=1) for own in set(claims.values())}
    return np.column_stack([by_set[own] for own in claims.values()])
