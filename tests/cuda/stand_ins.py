"""What the simulator lacks: arrays with the CUDA array interface, several cards, and their memory.

Host memory plays the cards' memory. A loop that is given an array of another card fails.
"""

import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from numba import cuda
from numpy.lib.array_utils import byte_bounds

from shapquad.cuda import launching

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"


class BareArray:
    """Has the interface, and cannot be sliced or turned into a NumPy array."""

    def __init__(self, owner, interface):
        self.owner, self.__cuda_array_interface__ = owner, interface


def on_device(array, view=lambda whole: whole):
    """A copy of `array` on this thread's card, seen through a view that NumPy can make."""
    whole = np.array(array, order="K")
    part, held = view(whole), cuda.to_device(whole)
    interface = held.__array_interface__ if IS_SIMULATED else held.__cuda_array_interface__
    address = interface["data"][0] + part.ctypes.data - whole.ctypes.data
    return BareArray(held, {**part.__array_interface__, "data": (address, False)})


class Card:
    """Holds 1,000 threads.

    Attributes:
        launches: The name and the arguments of each loop that has run here.
    """

    MULTIPROCESSOR_COUNT, MAX_THREADS_PER_MULTIPROCESSOR = 10, 100

    def __init__(self, number):
        self.id, self.device, self.free, self.launches = number, self, 10**9, []

    def get_memory_info(self):
        return SimpleNamespace(free=self.free)


class Machine(threading.local):
    """Two cards. As with the driver, each thread has a current one, and starts on card 0."""

    def __init__(self, cards, arrays):
        self.cards, self.arrays, self.current = cards, arrays, cards[0]

    @contextmanager
    def __getitem__(self, number):
        before, self.current = self.current, self.cards[number]
        try:
            yield
        finally:
            self.current = before

    def own(self, array):
        """The array is kept, so that its addresses are never used again."""
        self.arrays.append((range(*byte_bounds(array._ary)), self.current.id, array))
        return array

    def card_of(self, address):
        return next(card for addresses, card, _ in reversed(self.arrays) if address in addresses)

    def require_own(self, arguments):
        for each in arguments:
            if isinstance(each, tuple):
                self.require_own(each)
            elif hasattr(each, "shape") and each.ndim and each.size:
                assert self.card_of(each.ctypes.data) == self.current.id, "not on this card"


def simulate(patch):
    """Puts a `Machine` in the driver's place, and returns it."""
    from numba.cuda.cudadrv.driver import driver
    from numba.cuda.simulator.kernel import FakeCUDAKernel

    machine = Machine([Card(0), Card(1)], [])
    to_device, device_array, run = cuda.to_device, cuda.device_array, FakeCUDAKernel.__call__

    def as_cuda_array(data):
        host = SimpleNamespace(__array_interface__=data.__cuda_array_interface__, owner=data)
        return cuda.devicearray.FakeCUDAArray(np.asarray(host))

    def checked_run(loop, *arguments):
        if not loop._device:
            machine.require_own(arguments)
            machine.current.launches.append((loop.fn.__name__, arguments))
        return run(loop, *arguments)

    patch.setattr(FakeCUDAKernel, "__call__", checked_run)
    patch.setattr(cuda, "gpus", machine)
    patch.setattr(cuda, "current_context", lambda: machine.current)
    patch.setattr(cuda, "to_device", lambda array: machine.own(to_device(array)))
    patch.setattr(cuda, "device_array", lambda *spec: machine.own(device_array(*spec)))
    patch.setattr(cuda, "as_cuda_array", as_cuda_array, raising=False)
    patch.setattr(driver, "cuPointerGetAttribute", lambda _, at: machine.card_of(at), raising=False)
    patch.setattr(launching, "_largest_stacks", {})
    # A simulated thread is a thread of Python's, so there must be few.
    patch.setattr(launching, "THREADS_PER_BLOCK", 2)
    patch.setattr(launching, "THREADS_TO_FILL", 12)
    patch.setattr(launching, "LEAST_BLOCKS", 1)
    return machine
