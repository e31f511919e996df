"""Loops that read a caller's array, (n_rows, n_inputs), which is already on the device."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from shapquad.cuda.launching import DeviceArray
from shapquad.models.encoders import ColumnEncoder

_LARGEST = float(np.finfo(np.float64).max)


class Recipe(NamedTuple):
    """The fields of a `ColumnEncoder`, in the types that a loop takes.

    Attributes:
        narrows: Whether numbers are rounded to float32.
        least, most: The range of numbers that the model takes.
    """

    sources: DeviceArray
    zero_bands: DeviceArray
    truncates: DeviceArray
    narrows: bool
    allows_nan: bool
    least: float
    most: float
    marker: float
    floor: float

    @classmethod
    def of(cls, encoder: ColumnEncoder) -> Recipe:
        """The recipe with its arrays still on the host, so that it suits any card."""
        n_columns, dtype = len(encoder.sources), np.dtype(encoder.dtype)
        most = math.inf if encoder.allows_infinity else _LARGEST
        return cls(
            np.asarray(encoder.sources, np.int64),
            np.full(n_columns, -1.0 if encoder.zero_bands is None else encoder.zero_bands),
            np.full(n_columns, 0 if encoder.truncates is None else encoder.truncates, np.int8),
            narrows=dtype == np.float32,
            allows_nan=bool(encoder.allows_nan),
            least=-most if encoder.allows_negative else 0.0,
            most=most,
            marker=float(np.array(encoder.marker, dtype)),
            floor=encoder.floor,
        )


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
