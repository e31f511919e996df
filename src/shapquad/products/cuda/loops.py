"""The GPU's loops for built-in kernels and linear models. `products.factors` has the formulas.

A thread has too little memory for a row's factors, so it works them out again in each pass. One of
a player's two scaled factors is 1, so b(t) >= min(t, 1 - t) > 0, and the product of the other
players is the whole product divided by b(t).
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from shapquad.cuda.launching import DeviceArray
from shapquad.cuda.porting import device_function, for_device
from shapquad.jit.vector_maths import LEAST_DECAY
from shapquad.products import factors, node_counts

add_distance = for_device(factors.add_distance)
scaled_factors = for_device(factors.scaled_factors)
common_factor = for_device(factors.common_factor)
expected_factor = for_device(factors.expected_factor)
smallest_rule = for_device(node_counts.smallest_rule)

_NODES_AT_ONCE = 12  # enough for most models in one pass, and few enough for registers


class DeviceTerm(NamedTuple):
    """One term of a model.

    Attributes:
        kernel: One of `factors.KERNEL_CODES`.
        points, coefficients: (n_centres, n_columns) and (n_centres, n_outputs).
        offsets: A distance that each centre has from every row, on top of its columns' distances.
        rates: Each column's gamma.
        player_starts: Player i has the columns `by_player[player_starts[i]:player_starts[i + 1]]`.
    """

    kernel: int
    points: DeviceArray
    coefficients: DeviceArray
    offsets: DeviceArray
    rates: DeviceArray
    by_player: DeviceArray
    player_starts: DeviceArray


@device_function
def _factors(
    term: DeviceTerm,
    centre: int,
    player: int,
    columns: DeviceArray,
    row: int,
    others: DeviceArray,
    other: int,
) -> Any:
    """`scaled_factors` for one player."""
    to_present = to_absent = 0.0
    for place in range(term.player_starts[player], term.player_starts[player + 1]):
        column = term.by_player[place]
        rate, point = term.rates[column], term.points[centre, column]
        to_present = add_distance(to_present, term.kernel, rate, columns[column, row], point)
        if len(others) > 0:
            to_absent = add_distance(to_absent, term.kernel, rate, others[other, column], point)
    return scaled_factors(to_present, to_absent)


@cuda.jit
def add_values(
    columns: DeviceArray,
    sums: DeviceArray,
    term: DeviceTerm,
    others: DeviceArray,
    weights: DeviceArray,
    rules: Any,
    first_game: int,
    end_game: int,
) -> None:
    """Add these games' values to `sums[part, player * n_outputs + output, row]`.

    Args:
        others: The background's rows. Without any, absent factors are dropped.
        weights: One for each of `others`, or a single 1.
        rules: For every game, one of them must suffice.
        first_game, end_game: Games count (background row, centre) in that order.
    """
    row, part = cuda.grid(2)
    if row >= columns.shape[1]:
        return
    nodes = cuda.local.array(_NODES_AT_ONCE, np.float64)
    products = cuda.local.array(_NODES_AT_ONCE, np.float64)
    n_players, n_outputs = len(term.player_starts) - 1, term.coefficients.shape[1]
    for game in range(first_game + part, end_game, len(sums)):
        other, centre = game // len(term.points), game % len(term.points)
        distance, spread = term.offsets[centre], 0.0
        for player in range(n_players):
            _, _, size, nearer = _factors(term, centre, player, columns, row, others, other)
            distance, spread = distance + nearer, spread + size
        # Any rule will do for a product that overflows.
        rule = smallest_rule(rules, n_players - 1, spread, -max(distance, LEAST_DECAY))
        scale, end = weights[other] * common_factor(distance), rules.starts[rule + 1]
        for first in range(rules.starts[rule], end, _NODES_AT_ONCE):
            n_nodes = end - first
            for i in range(_NODES_AT_ONCE):
                if i < n_nodes:
                    nodes[i], products[i] = rules.nodes[first + i], rules.weights[first + i]
            for player in range(n_players):
                absent, change, _, _ = _factors(term, centre, player, columns, row, others, other)
                for i in range(_NODES_AT_ONCE):
                    if i < n_nodes:
                        products[i] *= expected_factor(absent, change, nodes[i])
            for player in range(n_players):
                absent, change, _, _ = _factors(term, centre, player, columns, row, others, other)
                integral = 0.0
                for i in range(_NODES_AT_ONCE):
                    if i < n_nodes:
                        integral += products[i] / expected_factor(absent, change, nodes[i])
                for output in range(n_outputs):
                    value = scale * term.coefficients[centre, output] * change * integral
                    sums[part, player * n_outputs + output, row] += value


@cuda.jit
def add_outputs(
    columns: DeviceArray, sums: DeviceArray, term: DeviceTerm, first_centre: int, end_centre: int
) -> None:
    """Add these centres' part of the model's output to `sums[part, output, row]`."""
    row, part = cuda.grid(2)
    if row >= columns.shape[1]:
        return
    for centre in range(first_centre + part, end_centre, len(sums)):
        distance = term.offsets[centre]
        for column in range(len(columns)):
            rate, point = term.rates[column], term.points[centre, column]
            distance = add_distance(distance, term.kernel, rate, columns[column, row], point)
        similarity = common_factor(distance)
        for output in range(term.coefficients.shape[1]):
            sums[part, output, row] += term.coefficients[centre, output] * similarity


@cuda.jit
def add_linear_values(
    columns: DeviceArray,
    sums: DeviceArray,
    weights: DeviceArray,
    players: DeviceArray,
    mean: DeviceArray,
) -> None:
    """As `add_values`, for the game in which a column adds weight * (x - mean) to its player."""
    row, part = cuda.grid(2)
    if row >= columns.shape[1]:
        return
    n_outputs = weights.shape[1]
    for column in range(part, len(columns), len(sums)):
        gap = columns[column, row] - mean[column]
        for output in range(n_outputs):
            sums[part, players[column] * n_outputs + output, row] += weights[column, output] * gap
