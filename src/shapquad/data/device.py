"""Arrays in a GPU's memory, such as CuPy's, which have the CUDA array interface, and their cards.

A card goes by its number among those that the process can see.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.errors import TooLargeError
from shapquad.lazy import load
from shapquad.memory import require_memory

_EXTRAS = '"shapquad[cuda13]" for CUDA 13, or "shapquad[cuda]" for CUDA 12'
WAY_OUT_OF_A_FULL_CARD = 'Free some of its memory, or use device="cpu".'


def is_on_device(data: object) -> bool:
    return hasattr(data, "__cuda_array_interface__")


def require_cuda() -> Any:
    """The module `numba.cuda`, if it can run here."""
    if find_spec("numba_cuda") is None:
        raise ValueError(f"Using a GPU needs an extra: pip install {_EXTRAS}.")
    cuda = load("numba.cuda")
    if not cuda.is_available():
        raise ValueError(
            f"No NVIDIA GPU, driver or CUDA compiler was found. Check that nvidia-smi lists a card "
            f'and that the extra for its driver is installed ({_EXTRAS}), or use device="cpu".'
        )
    return cuda


def current_card() -> int:
    """The card that this thread works on. Each thread has its own, and starts on card 0."""
    from numba import cuda

    return getattr(cuda.current_context().device, "id", 0)  # the simulator's has no number


@contextmanager
def on_card(card: int) -> Iterator[None]:
    """Work on this card, and then give the thread back the one that it had."""
    from numba import cuda

    try:
        with cuda.gpus[card]:
            yield
    except Exception as error:
        # Another process can take memory after we have counted it. Allocations and launches then
        # raise different libraries' errors, which have only the driver's name for it in common.
        if "CUDA_ERROR_OUT_OF_MEMORY" not in str(error):
            raise
        raise TooLargeError(f"The GPU ran out of memory. {WAY_OUT_OF_A_FULL_CARD}") from error


class DeviceView:
    """A view of the caller's GPU array, made after the work queued on that array has finished.

    It uses nothing of the array but its CUDA array interface.

    Attributes:
        array: numba-cuda's view, which only code that runs on `card` may be given.
    """

    def __init__(self, data: Any) -> None:
        cuda, interface = require_cuda(), data.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ValueError(
                "An array on the GPU cannot be masked. Pass a copy with NaN in the masked cells."
            )
        if any(stride < 0 for stride in interface.get("strides") or ()):
            raise ValueError("An array on the GPU cannot be a reversed view. Pass a copy of it.")
        self.shape, self.dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        self.card = _card_of(interface["data"][0]) if all(self.shape) else current_card()
        # An interface need not name the stream that writes the array, so we wait for the whole
        # card. The view gets no stream, since numba-cuda would copy on it and not wait for that.
        interface = {**interface, "stream": None}
        with on_card(self.card):
            cuda.synchronize()
            described = SimpleNamespace(__cuda_array_interface__=interface, owner=data)
            self.array = cuda.as_cuda_array(described)
        self.__cuda_array_interface__ = {**interface, "strides": self.array.strides}

    def __getitem__(self, rows: slice) -> DeviceView:
        """Works out the address, since numba-cuda's slices visit every row of a strided array."""
        interface, taken = self.__cuda_array_interface__, range(self.shape[0])[rows]
        (address, is_read_only), (stride, *strides) = interface["data"], interface["strides"]
        part = {
            "data": (address + taken.start * stride, is_read_only),
            "shape": (len(taken), *self.shape[1:]),
            "strides": (taken.step * stride, *strides),
        }
        return DeviceView(SimpleNamespace(__cuda_array_interface__=interface | part, owner=self))

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The bytes from the first number to the last, with the gaps between them."""
        steps = zip(self.shape, self.array.strides, strict=True)
        return self.n_bytes and self.dtype.itemsize + sum((n - 1) * stride for n, stride in steps)

    def copy_to_host(self) -> NDArray[Any]:
        """Copies the whole span."""
        require_room_on_host(self.span)
        with on_card(self.card):
            return self.array.copy_to_host()


def on_host(data: Any) -> Any:
    """`data`, copied if it is on a GPU, since CuPy and PyTorch do not let NumPy convert it."""
    return DeviceView(data).copy_to_host() if is_on_device(data) else data


def is_table_on_device(data: Any) -> bool:
    return is_on_device(data) and len(data.__cuda_array_interface__["shape"]) == 2


def require_room_on_host(n_bytes: int) -> None:
    require_memory(n_bytes, "The host's copy of this array on the GPU", "Pass fewer rows")


def _card_of(address: int) -> int:
    """The interface does not name the card, so the driver is asked."""
    from cuda.bindings.driver import CUpointer_attribute
    from numba.cuda.cudadrv.driver import driver

    ordinal = CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(driver.cuPointerGetAttribute(ordinal, address))
