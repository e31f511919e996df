"""Compiles each loop for the very types that the explainer launches it with. Needs no GPU.

Host arrays stand in for device arrays, and nothing runs. With `pytest -s`, it prints the registers
and local memory that each takes on an H100.
"""

import re
import subprocess
from contextlib import nullcontext
from importlib.metadata import files
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from numba.cuda import dispatcher
from sklearn.linear_model import PoissonRegressor

import shapquad as sq
from shapquad.cuda import launching, running
from shapquad.cuda import rows as inputs
from shapquad.data import device
from shapquad.trees.cuda.loops import walk_loop, walk_stack_bytes
from tests.random_trees import chain

H100 = (9, 0)


class HostArray(np.ndarray):
    def copy_to_host(self):
        return np.array(self)


class CallersArray:
    def __init__(self, array):
        self.array, self.shape = array, array.shape
        self.__cuda_array_interface__ = array.__array_interface__


def assemble(ptx, folder):
    """The report of the assembler that comes with the extra."""
    found = [file for file in files("nvidia-cuda-nvcc-cu12") if file.stem == "ptxas"]
    (folder / "loop.ptx").write_text(ptx)
    command = [found[0].locate(), "-v", "-arch=sm_90", "loop.ptx"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The names of the loops that have been launched, once for each specialisation."""
    names = {}

    def compile_instead(loop, n_rows, n_parts, *arguments):
        signature = tuple(loop.typeof_pyval(argument) for argument in arguments)
        if (loop, signature) in names:
            return
        ptx, _ = cuda.compile_ptx(loop.py_func, signature, cc=H100, abi="numba")
        assert ".entry" in ptx
        assert "atom." not in ptx
        report = assemble(ptx, tmp_path)
        registers, local, spilled = (
            int(re.search(rf"(\d+) {what}", report)[1])
            for what in ("registers", "bytes stack frame", "bytes spill stores")
        )
        fixed = [cell.cell_contents for cell in loop.py_func.__closure__ or ()]
        print(loop.py_func.__name__, *fixed, f"{registers} registers, {local} bytes local")
        assert spilled == 0
        if fixed:  # the budget for local memory is enough, and close
            dtype, _, n_levels, width = fixed
            assert 0.9 <= local / walk_stack_bytes(width, n_levels, dtype) <= 1
            # Only a threshold's comparison and a term's addition need the slow type.
            n_slow = len(re.findall(r"(?:fma|mul)\S*\.f64", ptx))
            assert (n_slow == 0) == (dtype == np.float32)
        else:
            assert local == 0
        assert registers * launching.THREADS_PER_BLOCK <= 2**16  # or else it cannot be launched
        names[loop, signature] = loop.py_func.__name__

    card = SimpleNamespace(compute_capability=H100)
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: card)
    monkeypatch.setattr(cuda, "is_available", lambda: True)
    monkeypatch.setattr(cuda, "to_device", lambda array: np.array(array).view(HostArray))
    monkeypatch.setattr(cuda, "device_array", lambda *spec: np.zeros(*spec).view(HostArray))
    monkeypatch.setattr(cuda, "as_cuda_array", lambda data: data.owner.array)
    monkeypatch.setattr(cuda, "synchronize", lambda: None)
    memory = SimpleNamespace(free=2**30)
    context = SimpleNamespace(device=card, get_memory_info=lambda: memory)
    monkeypatch.setattr(cuda, "current_context", lambda: context)
    monkeypatch.setattr(cuda, "gpus", [nullcontext()])
    monkeypatch.setattr(device, "_card_of", lambda address: 0)
    for module in (launching, running, inputs):
        monkeypatch.setattr(module, "launch", compile_instead)
    return names.values()


def explainer(model, background=None, **options):
    return sq.Explainer(model, background, device="cuda", check_additivity=False, **options)


def test_trees(compiled):
    for depth, n_features in [(2, 2), (4, 4), (6, 6), (8, 8), (70, 3), (600, 3)]:
        explainer(chain(depth, n_features)).interactions(np.ones((2, n_features)))
    explainer(chain(9)).interactions(np.ones((2, 9)))
    explainer(chain(8), dtype=np.float32).interactions(np.ones((2, 8)))
    explainer(chain(3), np.ones((2, 3)))(np.ones((2, 3)))
    assert set(compiled) == {"walk", "look_up", "add_leaves", "_clear", "_add_parts"}
    assert list(compiled).count("walk") == walk_loop.cache_info().currsize == 14


def test_kernel_models(compiled):
    model, rows = sq.ProductModel(np.eye(3), [1, 2, 3]), np.ones((2, 3))
    explainer(model)(rows)
    explainer(model, rows)(rows)
    explainer(model).predict(rows)
    assert sorted(compiled) == ["_add_parts", "_clear", "add_outputs", "add_values"]


def test_linear_models(compiled):
    rows = np.eye(3)
    model = PoissonRegressor().fit(rows, [1, 2, 3])
    explainer(model, rows)(rows)
    explainer(model, rows, output="response")(rows)
    assert sorted(compiled)[2:] == ["add_linear_values", "add_values"]


def test_device_arrays(compiled):
    encoder = sq.Explainer(chain(3)).reading.encode
    for dtype in (np.float32, np.float64):
        wide = np.ones((4, 6), dtype)
        for array in (wide[:, :3].copy(), np.asfortranarray(wide[:, :3]), wide[:, ::2]):
            table = inputs.DeviceTable(device.DeviceView(CallersArray(array)))
            table.rows(np.arange(2))
            table.encoded_by(encoder).columns()
    assert sorted(compiled) == ["encode"] * 6 + ["take_rows"] * 6
