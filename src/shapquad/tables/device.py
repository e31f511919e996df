"""Arrays in a GPU's memory, such as CuPy's, which have the CUDA array interface."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import numpy as np


def is_on_device(data: object) -> bool:
    return hasattr(data, "__cuda_array_interface__")


def require_cuda() -> Any:
    """The module `numba.cuda`, if it can run here."""
    if find_spec("numba_cuda") is None:
        raise ValueError('Using a GPU needs the cuda extra: pip install "shapquad[cuda]".')
    from numba import cuda

    if not cuda.is_available():
        raise ValueError(
            "No NVIDIA GPU, driver or CUDA compiler was found. Check that nvidia-smi lists a card "
            'and that "shapquad[cuda]" is installed, or use device="cpu".'
        )
    return cuda


def device_view(data: Any) -> Any:
    """numba-cuda's view of the same memory, once the work queued on `data` is done."""
    interface = data.__cuda_array_interface__
    if interface.get("mask") is not None or np.any(np.less(interface.get("strides") or 0, 0)):
        raise ValueError("An array on the GPU cannot be masked or reversed. Pass a plain copy.")
    return require_cuda().as_cuda_array(data)
