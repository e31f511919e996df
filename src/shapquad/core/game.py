"""The interface behind which each kind of model hides its algorithm.

A game gives a value to every coalition of players: the model's expected output when only those
players take the explained row's values.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from shapquad.arrays import Floats, FloatType, Ints, Matrix
from shapquad.core.pair_games import PairCosts, PairGames, RowPairs
from shapquad.errors import UnsupportedModelError
from shapquad.indices import Index
from shapquad.quadrature import exact_node_count


@dataclass(frozen=True, eq=False)
class Background:
    """Encoded background rows, and their weights, which are positive and sum to 1.

    Only trees also take other weights, as `slopes` needs.
    """

    rows: Matrix
    weights: Floats


def background_shares(
    weights: ArrayLike | None,
    n_rows: int,
    name: str = "background_weights",
    owner: str = "the background",
) -> Floats:
    """The caller's weights for a background or other rows, checked and scaled to sum to 1."""
    if n_rows == 0:
        raise ValueError("The background has no rows. Give it some, or leave it out.")
    given = np.ones(n_rows) if weights is None else np.asarray(weights, np.float64)
    if given.shape != (n_rows,):
        raise ValueError(f"{name} has shape {given.shape}, but {owner} has {n_rows} rows.")
    if not (np.isfinite(given).all() and given.min() >= 0 and given.max() > 0):
        raise ValueError(f"{name} must be finite, not negative and not all zero.")
    scaled = given / given.max()  # so that the sum cannot overflow
    return scaled / scaled.sum()


@dataclass(frozen=True, eq=False)
class GameSpec:
    """All that makes a form into a game.

    Attributes:
        players: The player who owns each of the form's columns.
        tolerance: The quadrature error allowed in a value. None is below float64's rounding, and
            0 takes the exact number of nodes.
        is_guarded: Whether a device compares its first values with the CPU's.
        dtype: The precision that is enough for a solver's values. They come as float64 anyway.
    """

    players: Ints
    n_players: int
    background: Background | None = None
    tolerance: float | None = None
    device: str = "cpu"
    is_guarded: bool = True
    dtype: FloatType = np.float64


def size_class(n_rows: int) -> int:
    """The next power of two. Solvers are made for it, so that calls of a similar size share one."""
    return 1 << max(1, n_rows - 1).bit_length()


class SubsetList:
    """The subsets of one order that get values.

    Attributes:
        subsets: (n_subsets, order) players, each row ascending and the rows in lexical order.
            Subsets that the model's structure makes zero may be left out.
    """

    subsets: Ints


class Solver(SubsetList, ABC):
    """Computes one index at one order. Safe to call from several threads."""

    @abstractmethod
    def solve(self, rows: Matrix) -> Floats:
        """The index of each subset, (n_rows, n_subsets, n_outputs), with any strides."""

    def solve_weighted(self, rows: Matrix, pair_weights: Floats) -> Floats:
        """`solve` with (n_rows, n_background, n_outputs) weights in place of the background's."""
        raise TypeError("Only the solvers of a game that `weighs_pairs` can do this.")

    def error_bound(self, rows: Matrix) -> float:
        """A proven bound on the quadrature error in these rows' values; 0 for an exact rule."""
        return 0.0

    def count_kept_bytes(self) -> float:
        """At least the size of the tables that it has kept from its calls so far."""
        return 0.0


class Game(ABC):
    """A model's form with its players and, if there is one, its background.

    Attributes:
        name: "path-dependent", "interventional" or "factor-dropping".
        base_value: (n_outputs,) the value of the empty coalition.
        magnitude: (n_outputs,) a typical sum of the absolute terms that make up an output, which
            sets the size of rounding errors.
        longest_product: The most players in any one term of the model. None if it may be all.
        may_cancel: Whether a row's values can be so much larger than `magnitude` that their sum
            is lost in rounding.
        weighs_pairs: Whether its solvers have `solve_weighted`.
        has_clauses: Whether its `pair_games` take mixtures, and have exact `values`.
        calls_model: Whether each coalition goes through the user's code. It then has no solver.
        pair_costs: What its `pair_games` take, which decides whether to enumerate or to sample.
    """

    name: str
    base_value: Floats
    magnitude: Floats
    longest_product: int | None = None
    may_cancel = weighs_pairs = has_clauses = calls_model = False
    pair_costs = PairCosts(1000.0, 1.0, 10.0)

    @abstractmethod
    def predict(self, rows: Matrix) -> Floats:
        """The value of the full coalition, (n_rows, n_outputs)."""

    @abstractmethod
    def count_subsets(self, order: int) -> int:
        """At least the number of subsets that `solver` would list, found quickly."""

    @abstractmethod
    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        """The fastest way to explain `n_rows` rows, which then arrive in chunks."""

    @abstractmethod
    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        """The multilinear extension at `probabilities`, (n_rows, n_players), ends included.

        Returns its value, (n_rows, n_outputs), and gradient, (n_rows, n_players, n_outputs).
        """

    def count_curve_nodes(self, n_players: int) -> int:
        """How many Gauss nodes integrate any row's gradient to within rounding."""
        return exact_node_count(self.longest_product or n_players)

    def pair_games(self, pairs: RowPairs) -> PairGames:
        """The game of each pair, for scales that are not additive and columns that mix players."""
        raise UnsupportedModelError('This kind of model has only its raw scale. Use output="raw".')
