"""numba-cuda chooses between simulator and driver on import, so each runs in its own process."""

import os
import re
import subprocess
import sys
import tomllib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import shapquad as sq
from tests.random_trees import chain

needs_extra = pytest.mark.skipif(find_spec("numba_cuda") is None, reason="needs the cuda extra")


def python(*arguments, **variables):
    """Runs Python in the project's folder, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, "NUMBA_ENABLE_CUDASIM": "0", **variables},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_checks(name, **variables):
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/cuda/{name}.py", **variables)


@cache
def has_gpu():
    return "True" in python("-c", "from numba import cuda; print(cuda.is_available())")


@needs_extra
def test_the_simulator_agrees_with_the_cpu():
    run_checks("agreement", NUMBA_ENABLE_CUDASIM="1")


@needs_extra
def test_simulated_cards():
    run_checks("cards", NUMBA_ENABLE_CUDASIM="1")


@needs_extra
def test_the_simulator_needs_no_stand_ins_for_rows_on_the_host():
    script = """
import shapquad as sq
from shapquad.cuda import launching
launching.THREADS_PER_BLOCK = launching.LEAST_BLOCKS = 1
stump = sq.TreeEnsemble(
    left=[1, -1, -1], right=[2, -1, -1], feature=[0, 0, 0], threshold=[0.5, 0, 0],
    value=[0, 0, 4], cover=[2, 1, 1],
)
print(sq.explain(stump, [[1.0]], device="cuda").values.item())
"""
    assert float(python("-c", script, NUMBA_ENABLE_CUDASIM="1")) == pytest.approx(2)


@needs_extra
def test_the_gpu_agrees_with_the_cpu():
    if not has_gpu():
        pytest.skip("needs a GPU")
    run_checks("agreement")


@needs_extra
def test_every_loop_compiles():
    run_checks("compilation")


@needs_extra
def test_no_gpu_is_an_error():
    script = """
import pytest, shapquad as sq
model = sq.ProductModel([[0.0]], [3.0], gamma=1.0)
with pytest.raises(ValueError, match='No NVIDIA GPU.*cuda13.* use device="cpu"'):
    sq.Explainer(model, device="cuda")
assert sq.explain(model, [[0.0]], [[99.0]], device="cpu").values.item() == pytest.approx(3)
"""
    python("-c", script, CUDA_VISIBLE_DEVICES="")


def test_without_an_extra_the_advice_names_one_for_each_cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(ValueError, match="pip install") as refusal:
        sq.Explainer(chain(2), device="cuda")
    advice = dict(re.findall(r'"shapquad\[(\w+)\]" for CUDA (\d+)', str(refusal.value)))
    assert advice == {"cuda": "12", "cuda13": "13"}
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for extra, version in advice.items():
        assert project["optional-dependencies"][extra][0].startswith(f"numba-cuda[cu{version}]")


def test_an_unknown_device_is_an_error():
    with pytest.raises(ValueError, match='"cpu" or "cuda"'):
        sq.Explainer(chain(2), device="gpu")


def test_the_cpu_never_loads_cuda():
    script = """
import sys, shapquad as sq
from tests.random_trees import chain
sq.explain(chain(2), [[1, 1]])
print([name for name in sys.modules if name.startswith(("numba.cuda", "cuda."))])
"""
    assert python("-c", script).strip() == "[]"
