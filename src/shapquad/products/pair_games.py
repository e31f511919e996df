"""The pair games of linear, log-linear and kernel models."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, Matrix, starts_of
from shapquad.core.clauses import CLAUSE, ClausePairGames
from shapquad.core.pair_games import LANE_BITS, LANES, Blocks, Cube, Mixtures, PairGames
from shapquad.core.threads import finish_step
from shapquad.data.convert import as_dense
from shapquad.jit.compiling import compiled, in_numpy
from shapquad.jit.vectors import fma, load, select, splat, store
from shapquad.models.products import LinearModel, ProductModel, Term
from shapquad.products.factors import KERNEL_CODES, add_distance
from shapquad.products.spec import ActivePlayers

_add_distance = in_numpy(add_distance)


def _differences(rows: Matrix, others: Matrix) -> Floats:
    """(n_pairs, n_columns) each row less each background row."""
    return (as_dense(rows)[:, None] - as_dense(others)).reshape(-1, rows.shape[1])


def _players_who_differ(differs: Bools, players: ActivePlayers) -> Bools:
    pairs, columns = np.nonzero(differs)
    matters = np.zeros((len(differs), players.n_players), bool)
    matters[pairs, players.owners[columns]] = True
    return matters


def linear_pair_games(
    model: LinearModel, players: ActivePlayers, rows: Matrix, others: Matrix
) -> PairGames:
    """A column adds weight * (x - b) if its player is present, whoever else is."""
    gaps = _differences(rows, others)
    moves = (gaps != 0)[:, None] & (model.weights.T != 0)
    pairs, outputs, columns = np.nonzero(moves)
    clauses = np.zeros(len(pairs), CLAUSE)
    clauses["value"] = gaps[pairs, columns] * model.weights[columns, outputs]
    clauses["player"], clauses["output"] = players.owners[columns], outputs
    starts = starts_of(np.bincount(pairs, minlength=len(gaps)))
    matters = _players_who_differ(moves.any(axis=1), players)
    return ClausePairGames(clauses, starts, matters, model.n_outputs)


def mixed_linear_pair_games(model: LinearModel, n_players: int, mixtures: Mixtures) -> PairGames:
    """The columns of one set of players add up to a function of its choices.

    That is a sum of terms "all of T are present", whose factors are its Moebius coefficients. The
    clause of T asks for its last player, and hangs on that of the others.
    """
    n_hybrids, n_pairs, n_columns = mixtures.columns.shape
    columns, weights = mixtures.columns.reshape(-1, n_columns), model.weights
    blocks, parents, is_needed, n_clauses = [], [], [], 0
    for own in np.unique(mixtures.set_of_column).tolist():
        size, inside = mixtures.sizes[own], mixtures.set_of_column == own
        totals = (columns[:, inside, None] * weights[inside]).sum(axis=1)
        terms = totals.reshape(n_hybrids, n_pairs, -1)[mixtures.hybrid_of[own, : 1 << size]]
        for bit in range(size):
            halves = terms.reshape(-1, 2, 1 << bit, *terms.shape[1:])
            halves[:, 1] -= halves[:, 0]
        needed = terms != 0
        for choice in range(len(terms) - 1, 0, -1):
            needed[choice - (1 << choice.bit_length() - 1)] |= needed[choice]
        outputs = np.arange(model.n_outputs)
        for choice in range(1, len(terms)):
            last = choice.bit_length() - 1
            block, rest = np.zeros(terms.shape[1:], CLAUSE), choice - (1 << last)
            block["value"], block["output"] = terms[choice], outputs
            block["player"] = mixtures.members[own, last]
            blocks.append(block)
            is_needed.append(needed[choice])
            back = (choice - rest) * len(outputs)
            parents.append(n_clauses - back + outputs if rest else np.full(len(outputs), -1))
            n_clauses += len(outputs)
    clauses, kept, parent = (
        np.hstack(blocks).astype(CLAUSE),
        np.hstack(is_needed),
        np.hstack(parents),
    )
    clauses["branch"] = np.where(parent < 0, 0, 2 * np.cumsum(kept, axis=1)[:, parent] - 1) * kept
    matters = np.zeros((n_pairs, n_players), bool)
    matters[np.nonzero(kept)[0], clauses["player"][kept]] = True
    return ClausePairGames(clauses[kept], starts_of(kept.sum(axis=1)), matters, model.n_outputs)


class LogLinearPairGames(PairGames):
    """From the exponent's games, and `of_other`, the model's output for each pair's other row."""

    def __init__(self, exponent: PairGames, of_other: Floats) -> None:
        self._exponent, self._of_other, self.matters = exponent, of_other, exponent.matters

    def in_blocks(self, blocks: Blocks) -> Floats:
        return self._of_other[blocks.pairs] * np.expm1(self._exponent.in_blocks(blocks))

    def in_cube(self, cube: Cube) -> Floats:
        return self._of_other[cube.pairs] * np.expm1(self._exponent.in_cube(cube))


class KernelPairGames(PairGames):
    """Each centre adds its coefficient times a product, with one of two factors for each player."""

    def __init__(
        self, model: ProductModel, players: ActivePlayers, rows: Matrix, others: Matrix
    ) -> None:
        self._model, self._players = model, players.owners
        self._rows, self._others = as_dense(rows), as_dense(others)
        is_read = np.any([term.gamma > 0 for term in model.terms], axis=0)
        self._differs = (_differences(rows, others) != 0) & is_read
        self.matters = _players_who_differ(self._differs, players)

    def in_blocks(self, blocks: Blocks) -> Floats:
        out = np.zeros((self._model.n_outputs, len(blocks.pairs), LANES))
        for pair in np.unique(blocks.pairs).tolist():
            own = np.flatnonzero(blocks.pairs == pair)
            for weights, present, absent in self._products(pair, blocks.slots[pair]):
                _add_products(weights, present, absent, blocks.present, own, out)
                out[:, own] -= (absent.prod(axis=1) @ weights)[:, None, None]
        return out

    def in_cube(self, cube: Cube) -> Floats:
        """The products over each half of the slots are listed, and a matrix product joins them."""
        out, half = (
            np.zeros((self._model.n_outputs, len(cube.pairs), 1 << cube.n_free)),
            cube.n_free // 2,
        )
        for position, pair in enumerate(cube.pairs.tolist()):
            for weights, present, absent in self._products(pair, cube.slots[pair]):
                is_in = (cube.fixed >> np.arange(present.shape[1] - cube.n_free) & 1).astype(bool)
                fixed = np.where(is_in, present[:, cube.n_free :], absent[:, cube.n_free :])
                low = _all_products(present[:, :half], absent[:, :half]) * fixed.prod(axis=1)
                high = _all_products(present[:, half : cube.n_free], absent[:, half : cube.n_free])
                for output, weight in enumerate(weights.T):
                    joined = (high @ (low * weight).T).ravel()
                    out[output, position] += joined - absent.prod(axis=1) @ weight
        return out

    def _products(self, pair: int, slots: Ints) -> list[tuple[Floats, Floats, Floats]]:
        """For each term: (centres, outputs) weights, and (centres, slots) factors when in and out.

        The weights hold the factors of the columns in which the two rows agree.
        """
        row, other = self._rows[pair // len(self._others)], self._others[pair % len(self._others)]
        moving, products = np.flatnonzero(self._differs[pair]), []
        for term in self._model.terms:
            factors_of, common = _factors(term, other, moving)
            both = np.ones((2, max(LANE_BITS, slots.max() + 1), len(common)))
            for factors, x in zip(both, (row, other), strict=True):
                for slot, factor in zip(slots[self._players[moving]], factors_of(x).T, strict=True):
                    factors[slot] *= factor
            present, absent = np.ascontiguousarray(both.transpose(0, 2, 1))
            products.append((term.coefficients * common[:, None], present, absent))
        finish_step()
        return products


def _factors(term: Term, other: Floats, moving: Ints) -> tuple[Callable[[Floats], Floats], Floats]:
    """The function from a row to its `moving` columns' factors, and the others' product."""
    kernel = term.kernel
    if callable(kernel):
        centres = as_dense(term.centres)
        common = np.delete(kernel(other, centres), moving, axis=1).prod(axis=1)
        return lambda x: np.asarray(kernel(x, centres))[:, moving], common

    def distances(x: Floats | float, columns: Ints, centres: Floats) -> Floats:
        return _add_distance(0.0, KERNEL_CODES[kernel], term.gamma[columns], x, centres)

    is_still = np.ones(len(other), bool)
    is_still[moving] = False
    # Sparse centres are made dense only where one of the two rows is not 0.
    listed = np.flatnonzero(is_still & (isinstance(term.centres, np.ndarray) | (other != 0)))
    common = distances(other[listed], listed, as_dense(term.centres[:, listed])).sum(axis=1)
    if not isinstance(term.centres, np.ndarray):
        stored = term.centres.tocoo()
        counts = is_still[stored.col] & (other[stored.col] == 0)
        common += np.bincount(
            stored.row, counts * distances(0.0, stored.col, stored.data), len(common)
        )
    centres = as_dense(term.centres[:, moving])
    return lambda x: np.exp(-distances(x[moving], moving, centres)), np.exp(-common)


def _all_products(present: Floats, absent: Floats) -> Floats:
    """(coalitions, centres) for all coalitions of these slots, in binary order."""
    products = np.ones((1, len(present)))
    for inside, outside in zip(present.T, absent.T, strict=True):
        products = np.concatenate([products * outside, products * inside])
    return products


@compiled
def _add_products(
    weights: Floats, present: Floats, absent: Floats, lanes: Ints, blocks: Ints, out: Floats
) -> None:
    """Add every centre's product to these blocks. `lanes` is `Blocks.present`."""
    n_slots = min(present.shape[1], lanes.shape[1])
    for block in blocks:
        for centre in range(len(weights)):
            product = splat(1.0, LANES)
            for slot in range(n_slots):
                inside = splat(present[centre, slot], LANES)
                product *= select(lanes[block, slot], inside, absent[centre, slot])
            for output in range(len(out)):
                at = (output * out.shape[1] + block) * LANES
                store(out, at, fma(product, weights[centre, output], load(out, at, LANES)))
