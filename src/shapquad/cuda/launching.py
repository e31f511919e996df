"""Allocates device memory and launches loops. All requests to the driver pass through here."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numba import cuda
from numpy.typing import ArrayLike, DTypeLike

from shapquad.arrays import Floats
from shapquad.data.device import WAY_OUT_OF_A_FULL_CARD, current_card
from shapquad.errors import TooLargeError

DeviceArray: TypeAlias = Any

THREADS_PER_BLOCK = 128
THREADS_TO_FILL = 2**18  # about what the largest cards run at once
# numba-cuda warns of smaller grids. Blocks without rows return at once.
LEAST_BLOCKS = 128
_ALWAYS_FITS = 2**20  # for arrays up to this many bytes, we do not ask the driver for free memory

# The largest stack that has run on each card. The driver keeps the memory for it.
_largest_stacks: dict[int, int] = {}


def free_bytes() -> float:
    """Free device memory, after releasing the dead arrays (up to 20%) that numba-cuda holds."""
    context = cuda.current_context()
    # The simulator and other memory managers, such as RMM's, may have no such queue.
    if dropped := getattr(getattr(context, "memory_manager", None), "deallocations", None):
        dropped.clear()
    return context.get_memory_info().free


def _require_room(n_bytes: int, what: str = "the next array") -> None:
    if n_bytes > _ALWAYS_FITS and n_bytes > (free := free_bytes()):
        raise TooLargeError(
            f"The GPU has {free / 10**6:,.0f} MB free, and {what} takes "
            f"{n_bytes / 10**6:,.0f} MB. {WAY_OUT_OF_A_FULL_CARD}"
        )


@contextmanager
def room_beside_stacks(stack_bytes: int) -> Iterator[float]:
    """The bytes that are free for arrays, while loops run whose threads take `stack_bytes` each.

    The first launch with a larger stack than before makes the driver reserve one for every thread
    that the card can hold, however few are launched.
    """
    card, reserved = current_card(), 0
    if stack_bytes > _largest_stacks.get(card, 0):
        device = cuda.current_context().device
        if hasattr(device, "MULTIPROCESSOR_COUNT"):  # the simulator has none, and reserves nothing
            n_threads = device.MULTIPROCESSOR_COUNT * device.MAX_THREADS_PER_MULTIPROCESSOR
            reserved = stack_bytes * n_threads
        _require_room(reserved, "the local memory for walking these trees")
    yield free_bytes() - reserved
    _largest_stacks[card] = max(stack_bytes, _largest_stacks.get(card, 0))


def upload(array: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
    """A C-ordered copy on the device."""
    contiguous = np.ascontiguousarray(array, dtype)
    _require_room(contiguous.nbytes)
    # An axis of length 1 may have any stride, but numba-cuda takes a stride of 0 for broadcasting.
    return cuda.to_device(contiguous.copy() if 0 in contiguous.strides else contiguous)


def allocate(*shape: int) -> DeviceArray:
    """An uninitialised float64 array on the device."""
    _require_room(8 * math.prod(shape))
    return cuda.device_array(shape, np.float64)


def count_parts(n_rows: int, n_items: int) -> int:
    """How many parts should share `n_items` pieces of work, to keep the device busy."""
    return max(1, min(n_items, THREADS_TO_FILL // max(n_rows, THREADS_PER_BLOCK)))


def launch(loop: Any, n_rows: int, n_parts: int, *arguments: Any) -> None:
    """Run a thread for each row and part, and wait. The loop must skip rows beyond the last."""
    n_blocks = max(-(-n_rows // THREADS_PER_BLOCK), -(-LEAST_BLOCKS // n_parts))
    loop[(n_blocks, n_parts), (THREADS_PER_BLOCK, 1)](*arguments)
    cuda.synchronize()


def zero_sums(n_parts: int, n_targets: int, n_rows: int) -> DeviceArray:
    sums = allocate(n_parts, n_targets, n_rows)
    launch(_clear, n_rows, n_parts, sums)
    return sums


def collect(sums: DeviceArray) -> Floats:
    """The total over the parts, (n_rows, n_targets), on the host."""
    _, n_targets, n_rows = sums.shape
    totals = allocate(n_rows, n_targets)
    launch(_add_parts, n_rows, count_parts(n_rows, n_targets), sums, totals)
    return totals.copy_to_host()


@cuda.jit
def _clear(sums: DeviceArray) -> None:
    row, part = cuda.grid(2)
    if row < sums.shape[2]:
        for target in range(sums.shape[1]):
            sums[part, target, row] = 0.0


@cuda.jit
def _add_parts(sums: DeviceArray, totals: DeviceArray) -> None:
    row, first_target = cuda.grid(2)
    if row < sums.shape[2]:
        for target in range(first_target, sums.shape[1], cuda.gridDim.y):
            total = 0.0
            for part in range(sums.shape[0]):
                total += sums[part, target, row]
            totals[row, target] = total
