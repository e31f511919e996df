"""Lays out the centres of a built-in kernel in blocks, with one centre in each vector lane."""

from typing import NamedTuple

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, Matrix, starts_of
from shapquad.data import is_sparse
from shapquad.data.convert import as_dense
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.jit.compiling import in_numpy, inlined
from shapquad.jit.vectors import Vector, doubles_per_register, load, store
from shapquad.models.products import Term
from shapquad.products.factors import KERNEL_CODES, add_distance
from shapquad.products.spec import ActivePlayers

# Centres in a block. With more than two registers for each vector, the loops run out of registers.
LANES = 2 * doubles_per_register()
# Sparse centres with a larger share of stored entries are faster as a dense array.
_DENSEST_SPARSE = 0.2
# Sparse centres of a multiclass model are sorted by length within runs of this many.
_SORTED_RUN = 8 * LANES
_FARTHEST = 1e300  # gives the factor 0 as infinity does, but can be multiplied by 0


@inlined
def get(vectors: Floats, position: int) -> Vector:
    """An entry of a flat array with `LANES` numbers to an entry."""
    return load(vectors, position * LANES, LANES)


@inlined
def put(vectors: Floats, position: int, vector: Vector) -> None:
    store(vectors, position * LANES, vector)


def zero_vectors(*counts: int) -> list[Floats]:
    """For each count, a flat array of that many zero vectors, which starts on a cache line."""
    memory, arrays = aligned_zeros(LANES * sum(counts)), []
    for count in counts:
        arrays.append(memory[: count * LANES])
        memory = memory[count * LANES :]
    return arrays


def lane_sums_fit(n_values: int) -> bool:
    """Whether a thread may keep a vector of partial sums for each of a row's values."""
    return n_values * 8 * LANES <= budgets.TASK_BYTES


class CsrRows(NamedTuple):
    """Row i has `values[starts[i]:starts[i + 1]]`, in the matching, ascending `columns`."""

    starts: Ints
    columns: Ints
    values: Floats

    def longest(self) -> int:
        return int((self.starts[1:] - self.starts[:-1]).max(initial=0))


def as_csr_rows(matrix: Matrix, skips_zeros: bool) -> CsrRows:
    """Rows list only their non-zeros if the centres are sparse, and otherwise every column."""
    n_rows, n_columns = matrix.shape
    if skips_zeros:
        from scipy.sparse import csr_array

        stored = csr_array(matrix)
        starts, columns = stored.indptr.astype(np.int64), stored.indices.astype(np.int64)
        return CsrRows(starts, columns, stored.data.copy())
    columns = np.tile(np.arange(n_columns), n_rows)
    return CsrRows(np.arange(n_rows + 1) * n_columns, columns, as_dense(matrix).flatten())


class CentreBlocks(NamedTuple):
    """One term of a model, in blocks of `LANES` centres.

    Attributes:
        kernel: One of `factors.KERNEL_CODES`.
        rates, players: Each column's gamma, and its active player.
        tiles: (n_blocks, n_columns, LANES) the centres, flattened. Empty if they are sparse.
        from_zero: For each stored entry of sparse centres, its distance from 0. Otherwise empty.
        offsets: A distance that each centre has from every row, on top of its columns' distances.
        output_starts: Block i adds to `outputs[output_starts[i]:output_starts[i + 1]]`.
        coefficients: (len(outputs), LANES), flattened.
    """

    kernel: int
    rates: Floats
    players: Ints
    tiles: Floats
    from_zero: Floats
    offsets: Floats
    output_starts: Ints
    outputs: Ints
    coefficients: Floats


def lay_out_centres(term: Term, players: ActivePlayers) -> tuple[CentreBlocks, CsrRows | None]:
    """The term's blocks and, if they stay sparse, its centres in the order of the blocks."""
    centres, rates = players.sort(term.centres), term.gamma[players.columns]
    (n_centres, n_columns), kernel = centres.shape, KERNEL_CODES[str(term.kernel)]
    if is_sparse(centres) and centres.nnz >= _DENSEST_SPARSE * n_centres * n_columns:
        centres = as_dense(centres)
    ordered = _similar_together(centres, rates, has_classes=not term.coefficients.all())
    padded = np.append(ordered, np.full(-n_centres % LANES, ordered[-1]))

    if is_sparse(centres):
        sparse, tiles = as_csr_rows(centres[padded], True), np.zeros(0)
        with np.errstate(all="ignore"):
            found = in_numpy(add_distance)(0.0, kernel, rates[sparse.columns], 0.0, sparse.values)
        from_zero = np.fmin(found, _FARTHEST)
    else:
        sparse, tiles, from_zero = None, in_blocks(centres[ordered]).ravel(), np.zeros(0)
    output_starts, outputs, coefficients = coefficients_in_blocks(term.coefficients[ordered])
    blocks = CentreBlocks(
        kernel=kernel,
        rates=rates,
        players=players.of_column,
        tiles=tiles,
        from_zero=from_zero,
        offsets=np.full(n_centres, -term.log_scales)[padded],
        output_starts=output_starts,
        outputs=outputs,
        coefficients=coefficients,
    )
    return blocks, sparse


def _similar_together(centres: Matrix, rates: Floats, has_classes: bool) -> Ints:
    """An order in which neighbours cost about the same, since a block pays for its worst lane.

    It also pays for each output that any lane adds to. A multiclass model lists its centres by
    class, and those of one class share their outputs, so they should stay together.
    """
    given = np.arange(centres.shape[0])
    if is_sparse(centres):
        return np.lexsort((np.diff(centres.indptr), given // _SORTED_RUN * has_classes))
    if has_classes:
        return given
    with np.errstate(all="ignore"):
        offsets = centres - centres.mean(axis=0)
        return np.argsort(np.einsum("cj,cj,j->c", offsets, offsets, np.abs(rates)), kind="stable")


def in_blocks(by_lane: Floats) -> Floats:
    """(n, columns) as (blocks, columns, LANES). The last line is repeated to fill its block."""
    n_blocks, n_columns = -(-len(by_lane) // LANES), by_lane.shape[1]
    lines = np.minimum(np.arange(n_blocks * LANES), len(by_lane) - 1)
    blocks = aligned_empty(n_blocks, n_columns, LANES)
    blocks[:] = by_lane[lines].reshape(n_blocks, LANES, n_columns).transpose(0, 2, 1)
    return blocks


def coefficients_in_blocks(coefficients: Floats) -> tuple[Ints, Ints, Floats]:
    """The last three fields of `CentreBlocks`, from (n_centres, n_outputs) coefficients."""
    by_block = in_blocks(np.pad(coefficients, ((0, -len(coefficients) % LANES), (0, 0))))
    is_used = by_block.any(axis=2)
    return starts_of(is_used.sum(axis=1)), np.nonzero(is_used)[1].copy(), by_block[is_used].ravel()
