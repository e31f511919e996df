"""Kernels that read a caller's array, (n_rows, n_inputs), which is already on the device."""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from shapquad.cuda.launching import DeviceArray


class Recipe(NamedTuple):
    """What an encoder does to plain numbers.

    Attributes:
        sources: The input behind each column.
        zero_bands: For each column, the size up to which a number counts as missing, or -1.
        truncates: For each column, whether only a number's whole part counts.
        narrows: Whether numbers are rounded to float32.
        allows_nan, least, most: What the model takes in any input, read or not.
        marker: The number that counts as missing, besides NaN.
        floor: What lower numbers are raised to.
    """

    sources: DeviceArray
    zero_bands: DeviceArray
    truncates: DeviceArray
    narrows: bool
    allows_nan: bool = True
    least: float = -math.inf
    most: float = math.inf
    marker: float = math.nan
    floor: float = -math.inf


@cuda.jit
def encode(inputs: DeviceArray, recipe: Recipe, columns: DeviceArray, refused: DeviceArray) -> None:
    """Fill `columns[column, row]`. Writes one of the rows that the model refuses to `refused`."""
    row, _ = cuda.grid(2)
    if row >= inputs.shape[0]:
        return
    for source in range(inputs.shape[1]):
        x: float = np.float64(inputs[row, source])
        x = np.float64(np.float32(x)) if recipe.narrows else x
        if x < recipe.least or x > recipe.most or (math.isnan(x) and not recipe.allows_nan):
            refused[0] = row
    for column in range(len(columns)):
        x = np.float64(inputs[row, recipe.sources[column]])
        x = np.float64(np.float32(x)) if recipe.narrows else x
        if x == recipe.marker or abs(x) <= recipe.zero_bands[column]:
            x = math.nan
        if x < recipe.floor:
            x = recipe.floor
        if recipe.truncates[column] and abs(x) < 2.0**53:  # larger numbers are whole
            x = np.float64(np.int64(x))
        columns[column, row] = x


@cuda.jit
def take_rows(inputs: DeviceArray, rows: DeviceArray, taken: DeviceArray) -> None:
    place, _ = cuda.grid(2)
    if place < len(rows):
        for source in range(inputs.shape[1]):
            taken[place, source] = inputs[rows[place], source]
