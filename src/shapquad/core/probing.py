"""Finds out which players a column depends on, by swapping inputs between rows.

A *claim* says that a column depends on no more than some players. Two hybrids of the same two rows
that agree on those players must then give it the same value. Where they do not, the one is turned
into the other a player at a time, which shows who is missing from the claim.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import cache
from itertools import combinations, count
from typing import Any, TypeAlias

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, Matrix
from shapquad.core.threads import finish_step
from shapquad.data import Table, is_sparse
from shapquad.data.convert import as_dense
from shapquad.data.hybrids import Hybrids
from shapquad.memory import require_memory
from shapquad.models.encoders import EncodeFunction, encoding_hybrids

Claims: TypeAlias = dict[int, frozenset[int]]
# Whether a column's claim is still worth widening.
IsOpen: TypeAlias = Callable[[int, frozenset[int]], bool]

# Pairs of a row and a donor. They take about five hybrids each, and a hybrid under a microsecond.
_PAIRS_WITH_THE_BACKGROUND, _FEW_PAIRS = 100_000, 2048
_USUAL_WIDTH = 100  # inputs and columns together. Wider models get fewer pairs, in proportion.
_FEWEST_DONORS = 2  # for each row, however many rows there are
# So many hybrids cost little more than one does, and most dependencies show on the first of them.
_FEWEST_HYBRIDS, _HYBRIDS_TO_BEGIN_WITH = 1024, 4096
_MOST_VARIANTS = 64  # of the coalitions that the pairs of one batch are tried with
_RARE_SHARE = 1 / 16
_MOST_RARE_ROWS = _CASES_AT_ONCE = 128
_ROUNDING = 1e-12  # as a share of a number, by which it may differ elsewhere in its batch


def encode_with(flag: ContextVar[bool], encode: EncodeFunction, table: Table) -> Matrix:
    """Encode while the flag is set, which tells the encoders what the table is for."""
    token = flag.set(True)
    try:
        return encode(table)
    finally:
        flag.reset(token)


def encode_hybrids(encode: EncodeFunction, hybrids: Table) -> Matrix:
    try:
        return encode_with(encoding_hybrids, encode, hybrids)
    except Exception as error:
        error.add_note(
            "This happened on a mixture of two rows, such as Shapley values are made of. If some "
            "columns make sense only together, put them in one group, with groups=."
        )
        raise


class Prober:
    """Tests claims about the columns that `encode` makes.

    Attributes:
        varied: Whether each player has differed between a row and its donor in any trial.
        suspects: The players that the columns may depend on. Fewer take fewer trials to part.
    """

    def __init__(
        self, encode: EncodeFunction, of_input: Ints, n_columns: int, is_open: IsOpen
    ) -> None:
        self._encode, self._of_input, self._n_players = encode, of_input, int(of_input.max()) + 1
        self._width, self._rng = n_columns + len(of_input), np.random.default_rng(0)
        self._is_open, self.suspects = is_open, np.arange(self._n_players)
        self._telling_rows: list[int] = []
        self.varied = np.zeros(self._n_players, bool)

    def widen_thoroughly(
        self, claims: Claims, rows: Table, donors: Table, are_background: bool = True
    ) -> Claims:
        """`widen`, and once more for the rows and donors that are likeliest to show a further rule.

        Those hold a rare value, or have just broken a claim.
        """
        n_pairs = _PAIRS_WITH_THE_BACKGROUND if are_background else _FEW_PAIRS
        self._telling_rows = []
        claims = self.widen(claims, rows, donors, n_pairs)
        special = [*self._telling_rows[-_MOST_RARE_ROWS:], *_rows_of_each_kind(rows, _RARE_SHARE)]
        if chosen := list(dict.fromkeys(special))[: 2 * _MOST_RARE_ROWS]:
            claims = self.widen(claims, rows.rows(np.array(chosen)), donors, n_pairs // 4)
        if are_background and self._turns(rows, donors, n_pairs) < donors.n_rows:
            chosen = _rows_of_each_kind(donors, _RARE_SHARE)[:_MOST_RARE_ROWS]
            claims = self.widen(claims, donors.rows(np.array(chosen, int)), rows, n_pairs // 4)
        return claims

    def _turns(self, rows: Table, donors: Table, n_pairs: int) -> int:
        """How many donors each row meets."""
        n_pairs = n_pairs * _USUAL_WIDTH // max(_USUAL_WIDTH, self._width)
        return min(donors.n_rows, max(_FEWEST_DONORS, n_pairs // max(1, rows.n_rows)))

    def widen(self, claims: Claims, rows: Table, donors: Table, pairs: int = _FEW_PAIRS) -> Claims:
        """The claims, with every player added that about so many pairs show to be missing.

        In a *turn*, each row meets one donor. If there are fewer turns than donors, up to half go
        to donors that hold each kind of value. In the others, the rows go round all the donors.
        """
        n_turns, n_rows = self._turns(rows, donors, pairs), rows.n_rows
        has_room = _FEWEST_DONORS < n_turns < donors.n_rows
        kinds = _rows_of_each_kind(donors, 1.0)[: n_turns // 2] if has_room else []
        n_free, start = n_turns - len(kinds), 0
        order = np.concatenate([self._rng.permutation(donors.n_rows), np.array(kinds, int)])
        while start < n_rows * n_turns:
            if not (tried := {c: own for c, own in claims.items() if self._is_open(c, own)}):
                break
            # A claim of several players needs hybrids of its own, so it gets only the first turn.
            twinned = sorted({tuple(sorted(own)) for own in tried.values() if len(own) > 1})
            twinned = twinned if start < n_rows else []
            n_trials = _separating_codes(len(self.suspects)).shape[1] + 3 * len(twinned)
            n_hybrids = budgets.TASK_BYTES // (8 * self._width)
            size = max(
                1, min(n_hybrids, n_hybrids if start else _HYBRIDS_TO_BEGIN_WITH) // n_trials
            )
            end = min(start + size, n_rows if start and twinned else n_rows * n_turns)
            turn, row = np.divmod(np.arange(start, end), n_rows)
            place = (row * n_free + turn) % donors.n_rows
            donor = order[np.where(turn < n_free, place, donors.n_rows + turn - n_free)]
            n_slots = max(len(row), min(size, _FEWEST_HYBRIDS // n_trials))
            coalitions = self._coalitions(twinned, min(_MOST_VARIANTS, math.isqrt(4 * n_slots) - 1))
            n_variants = coalitions.shape[1]
            slots = np.resize(
                self._rng.permutation(len(row)), (n_variants, -(-n_slots // n_variants))
            )
            missing = self._missing(tried, rows, row[slots], donors, donor[slots], coalitions)
            claims = claims | {column: claims[column] | own for column, own in missing.items()}
            end = start if missing else end  # the same pairs try the wider claims
            finish_step((end - start) / (n_rows * n_turns - start))
            start = end
        return claims

    def sample(self, rows: Table, donors: Table) -> Table:
        """A random hybrid for each of the rows. The first stays whole, to be seen among others."""
        present = self._rng.random((rows.n_rows, self._n_players)) < 0.5
        present[0] = True
        chosen, each = self._rng.integers(donors.n_rows, size=rows.n_rows), np.arange(rows.n_rows)
        return Hybrids(rows, donors.rows(chosen), self._of_input).table(each, each, present)

    def _coalitions(self, twinned: list[tuple[int, ...]], n_variants: int) -> Bools:
        """(trials, variants, players). In a variant, each suspect is once in while another is out.

        Each `twinned` set adds a *twin* of the donor, of the row and of the first coalition: one
        that agrees with it on that set's players, and differs from it on all others.
        """
        shape, rng = (n_variants, self._n_players), self._rng
        codes, places = _separating_codes(len(self.suspects)), np.zeros(self._n_players, np.intp)
        places[self.suspects] = np.arange(len(self.suspects))
        codes = codes[rng.random((n_variants, len(codes))).argsort()[:, places]]
        parts = [np.moveaxis(codes, 2, 0) ^ (rng.random((n_variants, 1)) < 0.5)]
        for players in twinned:
            twins = ~np.stack([np.zeros(shape, bool), np.ones(shape, bool), parts[0][0]])
            twins[:, :, players] ^= True
            parts.append(twins)
        return np.concatenate(parts)

    def _missing(
        self, claims: Claims, rows: Table, row: Ints, donors: Table, donor: Ints, coalitions: Bools
    ) -> Claims:
        """Try the pairs of `row[i]` and `donor[i]`, which are arrays, with `coalitions[:, i]`."""
        columns, (n_trials, _, n_players) = np.array(list(claims)), coalitions.shape
        is_every_column = np.array_equal(columns, range(self._width - len(self._of_input)))

        def made(table: Table) -> Floats:
            encoded = encode_hybrids(self._encode, table).T
            return as_dense(encoded if is_every_column else encoded[columns])

        (own, row), (others, donor) = (np.unique(at, return_inverse=True) for at in (row, donor))
        hybrids = Hybrids(rows.rows(own), donors.rows(others), self._of_input)
        if not self.varied.all():
            differs = hybrids.differences(row.ravel(), donor.ravel()).any(axis=0)
            self.varied[self._of_input[differs]] = True
        # The rows and the donors go into the same call, whose fixed cost is most of a small one.
        ends = np.arange(len(own) + len(others))
        is_row = ends < len(own)
        present = [np.tile(is_row, (n_players, 1)), np.repeat(coalitions, row.shape[1], 1)]
        found = made(
            hybrids.table(
                np.concatenate([ends * is_row, np.tile(row.ravel(), n_trials)]),
                np.concatenate([(ends - len(own)).clip(0), np.tile(donor.ravel(), n_trials)]),
                np.concatenate([present[0].T, present[1].reshape(-1, n_players)]),
            )
        )
        at_ends = found.take(np.stack([len(own) + donor, row]), axis=1)
        outcomes = at_ends, found[:, len(ends) :].reshape(-1, n_trials, *row.shape)
        cases = [
            (row[variant, pair], donor[variant, pair], start, end)
            for variant, pair, start, end in breaches(outcomes, coalitions, list(claims.values()))
        ]
        if not cases:
            return {}
        case_bytes = 2 * 8 * n_players * self._width  # two hybrids for each player
        require_memory(3 * case_bytes, "Finding what these columns depend on", "Use groups=")
        cases = cases[: min(_CASES_AT_ONCE, 1 + budgets.TASK_BYTES // case_bytes)]
        self._telling_rows += [int(own[case[0]]) for case in cases]
        changers = _attribute(cases, hybrids, made)
        missing = {c: players - claims[c] for c, players in zip(claims, changers, strict=True)}
        if not any(missing.values()):  # the code is not repeatable, so it may depend on anyone
            missing = {c: frozenset(range(n_players)) - claims[c] for c in claims}
        return {column: players for column, players in missing.items() if players}


def breaches(
    outcomes: Sequence[Floats],
    coalitions: Bools,
    claims: Sequence[Collection[int]],
    rounding: float = _ROUNDING,
) -> list[tuple[int, int, Bools, Bools]]:
    """A variant, a pair and two coalitions that break it, for each claim that is broken.

    Args:
        outcomes: Side by side, (claims, 2 + trials, variants, pairs): each column for the donor,
            for the row, and for each of the (trials, variants, players) `coalitions`.
    """
    nobody = np.zeros_like(coalitions, shape=(1, *coalitions.shape[1:]))
    coalitions = np.concatenate([nobody, ~nobody, coalitions])
    sets = [tuple(sorted(own)) for own in claims]
    by_set = {players: _first_alike(coalitions[:, :, players]) for players in set(sets)}
    firsts = np.stack([by_set[players] for players in sets])
    found: dict[tuple[Any, ...], None] = {}
    size = max(1, budgets.CACHE_BYTES // sum(each[0].nbytes for each in outcomes))
    for start in range(0, len(sets), size):
        own = np.hstack([each[start : start + size] for each in outcomes])
        first, variants = firsts[start : start + size], np.arange(firsts.shape[2])
        expected = own[np.arange(len(own))[:, None, None], first, variants]
        is_broken = _differ(own, expected, rounding).reshape(len(own), -1)
        for column in np.flatnonzero(is_broken.any(axis=1)):
            trial, variant, pair = np.unravel_index(is_broken[column].argmax(), own.shape[1:])
            found[trial, variant, pair, first[column, trial, variant]] = None
    return [
        (int(variant), int(pair), coalitions[trial, variant], coalitions[first, variant])
        for trial, variant, pair, first in found
    ]


def _first_alike(choices: Bools) -> Ints:
    """For (trials, variants, players), the first trial of each variant with the same choice."""
    n_trials, n_variants, n_players = choices.shape
    if n_players < 2:  # the donor's and the row's, which come first
        return choices.sum(axis=2)
    numbers = np.indices((n_trials, n_variants, 1), np.uint8)[1]
    keys = np.concatenate([numbers, np.packbits(choices, axis=2)], axis=2)
    keys = np.ascontiguousarray(keys).view(f"V{keys.shape[2]}").ravel()
    _, firsts, copies = np.unique(keys, return_index=True, return_inverse=True)
    return (firsts // n_variants)[copies].reshape(n_trials, n_variants)


def _attribute(
    cases: list[tuple[int, int, Bools, Bools]], hybrids: Hybrids, made: Callable[[Table], Floats]
) -> list[frozenset[int]]:
    """For each column, the players whose swap changes it.

    Each case is walked from its start to its end. Each player is also swapped at the start alone,
    which shows at once all who must agree for a rule to fire there.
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
    changes, of_hybrid = _differ(outcomes, outcomes[:, before], _ROUNDING), np.array(swapped)
    return [frozenset(of_hybrid[changed].tolist()) for changed in changes]


def _differ(first: Floats, second: Floats, rounding: float) -> Bools:
    differs = first != second
    if differs.any():
        differs &= (first == first) | (second == second)  # two missing values are alike
        differs[differs] = ~np.isclose(first[differs], second[differs], rtol=rounding, atol=0)
    return differs


@cache
def _separating_codes(n_players: int) -> Bools:
    """At least a code for each player, of the fewest bits, none of whose bits are all in another's.

    By Sperner's theorem, those are the codes with half of their bits set.
    """
    n_bits = next(n for n in count(2) if math.comb(n, n // 2) >= n_players)
    ones = np.array(list(combinations(range(n_bits), n_bits // 2)))
    return (ones[:, :, None] == np.arange(n_bits)).any(axis=1)


def _rows_of_each_kind(table: Table, largest_share: float) -> list[int]:
    """Rows that hold each kind of value with up to this share of its column, the rarest first.

    Each value is a kind, the missing one included. Where that would be too many to try, numbers
    have only their extremes, and labels that mostly occur once have none. Sparse tables have none.
    """
    rows, counts = [np.zeros(0, int)], [np.zeros(0, int)]
    is_possible = largest_share * table.n_rows >= 1 and not is_sparse(table.native)
    for column in range(table.n_columns if is_possible else 0):
        cells = table.column(column)
        is_ordered = cells.dtype.kind in "iufmM"
        codes = cells if is_ordered else table.labels(column)[0]
        levels, sizes = np.unique(codes, return_counts=True)
        wanted = np.arange(len(levels))
        if len(levels) > (1 / _RARE_SHARE if is_ordered else max(1 / _RARE_SHARE, len(codes) / 2)):
            last = len(levels) - 1  # which is NaN, if there is any. A missing label comes first.
            wanted = np.unique([0, last - int(levels[last] != levels[last]), last])
        wanted = wanted[sizes[wanted] <= largest_share * len(codes)]
        wanted = wanted[np.argsort(sizes[wanted], kind="stable")[:_MOST_RARE_ROWS]]
        holds = (codes == level if level == level else codes != codes for level in levels[wanted])
        rows.append(np.array([each.argmax() for each in holds], int))
        counts.append(sizes[wanted])
    order = np.argsort(np.concatenate(counts), kind="stable")
    return list(dict.fromkeys(np.concatenate(rows)[order].tolist()))
