"""Compiled code is kept on disk, never outlives its sources, and can never break a call."""

import os
import py_compile
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from shapquad.jit import caching
from shapquad.jit.compiling import compiled

HELPER = """
from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import doubles_per_register, fma, load, store
@inlined
def step(values):
    store(values, 0, fma(load(values, 0, 4), 1.0, {}))
"""
LOOP = """
from shapquad.jit.compiling import compiled
from loops.helper import doubles_per_register, step
@compiled
def first(values):
    step(values)
    return values[:1][0]
assert doubles_per_register() in (4, 8)
"""
RUN = """
import numpy as np
from loops.loop import first
print(first(np.ones(4)), first(np.ones(4, "f4")), sum(first.stats.cache_hits.values()))
"""


def sources(increment):
    return {"__init__.py": "", "helper.py": HELPER.format(increment), "loop.py": LOOP}


def install(folder, increment):
    (folder / "loops").mkdir(exist_ok=True)
    for name, text in sources(increment).items():
        (folder / "loops" / name).write_text(text)


def run(folder, place=None, before=""):
    """Two variants' results, and how many of them came from the cache."""
    caches = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME"], str(folder / "cache"))
    code = f"import sys; sys.path.insert(0, {str(place or folder)!r})\n{before}\n{RUN}"
    command = [sys.executable, "-B", "-c", code]
    return subprocess.check_output(command, env={**os.environ, **caches}, text=True).strip()


def test_a_changed_helper_in_another_file_is_compiled_afresh(tmp_path):
    install(tmp_path, 1)
    assert [run(tmp_path), run(tmp_path)] == ["2.0 2.0 0", "2.0 2.0 2"]
    install(tmp_path, 5)
    assert [run(tmp_path), run(tmp_path)] == ["6.0 6.0 0", "6.0 6.0 2"]
    assert len(list(tmp_path.rglob("*.nbc"))) == 2  # the stale files were replaced


def test_a_zip_that_is_upgraded_in_place_runs_the_new_code(tmp_path):
    def run_zipped(increment):
        with zipfile.ZipFile(tmp_path / "loops.zip", "w") as archive:
            for name, text in sources(increment).items():
                archive.writestr(f"loops/{name}", text)
        return run(tmp_path, tmp_path / "loops.zip")

    assert run_zipped(1).startswith("2.0 2.0")
    assert [run_zipped(5), run_zipped(5)] == ["6.0 6.0 0", "6.0 6.0 2"]


def test_a_package_without_sources_runs_the_new_code(tmp_path):
    for increment in (1, 5):
        install(tmp_path, increment)
        for source in list((tmp_path / "loops").glob("*.py")):
            py_compile.compile(source, source.with_suffix(".pyc"))
            source.unlink()
        assert run(tmp_path) == f"{increment + 1.0} {increment + 1.0} 0"


def double(values):
    return 2 * values[0]


@pytest.fixture
def is_loaded(tmp_path, monkeypatch):
    """Calls `double` as a new process would, and tells whether its code came from the disk."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))

    def call(dtype=np.float64):
        loop = compiled(double)
        assert loop(np.array([21], dtype)) == 42
        return bool(loop.stats.cache_hits)

    return call


def flip_a_bit(content):
    at = len(content) // 4
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "harm",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(len(content)),
        flip_a_bit,
    ],
    ids=["empty", "cut", "zeros", "one bit"],
)
def test_a_damaged_file_is_compiled_again_and_healed(harm, is_loaded, tmp_path):
    assert [is_loaded(), is_loaded()] == [False, True]
    [file] = tmp_path.rglob("*.nbc")
    file.write_bytes(harm(file.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


def test_the_file_of_another_variant_is_not_run(is_loaded, tmp_path):
    is_loaded(np.int64)
    [other] = tmp_path.rglob("*.nbc")
    is_loaded()
    [own] = set(tmp_path.rglob("*.nbc")) - {other}
    other.replace(own)
    assert [is_loaded(), is_loaded()] == [False, True]


def test_a_write_that_breaks_off_leaves_nothing(is_loaded, tmp_path, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(caching.Path, "write_bytes", write_half)
        assert not is_loaded()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [is_loaded(), is_loaded()] == [False, True]


def test_a_read_only_cache_is_read_and_the_rest_goes_to_the_users(is_loaded, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    monkeypatch.setattr(caching.AppDirs, "user_cache_dir", str(tmp_path / "user"))
    monkeypatch.setitem(double.__globals__, "__file__", shutil.copy(__file__, tmp_path))
    assert not is_loaded()
    monkeypatch.setattr(os, "access", lambda path, mode: tmp_path / "user" in path.parents)
    assert [is_loaded(), is_loaded(np.int64), is_loaded(np.int64)] == [True, False, True]
    assert len(list((tmp_path / "user").rglob("*.nbc"))) == 1


# Each takes an internal from us as a new release would, once Numba itself has taken it.
REMOVALS = {
    "the cache's classes": "del core.caching.CompileResultCacheImpl, core.caching.FunctionCache",
    "the cache's module": "sys.modules['numba.core.caching'] = None",
    "the user's folder": "sys.modules['numba.misc.appdirs'] = None",
    "loading": "del core.caching.CompileResultCacheImpl.rebuild",
    "the dispatcher's cache": (
        "core.dispatcher.Dispatcher._cache = property("
        "lambda self: core.caching.NullCache(), lambda self, cache: None)"
    ),
    "the lock": "sys.modules['numba.core.compiler_lock'] = None",
    "the processor's features": "del core.codegen.get_host_cpu_features",
    "the options": "del core.cpu.CPUTargetOptions",
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_without_an_internal_of_numba_the_current_code_still_runs(removal, tmp_path):
    set_up = "from numba import core; core.registry.cpu_target.target_context.refresh()"
    before = f"{set_up}\n{REMOVALS[removal]}"
    for increment in (1, 1, 5):
        install(tmp_path, increment)
        assert run(tmp_path, before=before).split()[:2] == [f"{increment + 1.0}"] * 2


def test_users_own_numba_code_and_garbage_collector_are_left_as_they_were(tmp_path):
    install(tmp_path, 1)
    before = """
import gc, numba, numpy as np
from loops.loop import first
for switch, dtype in ((gc.disable, "f4"), (gc.enable, "f8")):
    switch()
    first(np.ones(4, dtype))
    assert gc.isenabled() == (switch is gc.enable)
@numba.njit
def own(x):  # it needs passes that our loops go without
    def shifted(y):
        return y + x[0]
    with numba.objmode(size="int64"):
        size = len(x)
    return shifted(size)
assert own(np.ones(3)) == 4
"""
    assert run(tmp_path, before=before) == "2.0 2.0 0"


def test_code_with_reference_counts_loads_in_a_process_that_compiles_nothing(tmp_path):
    install(tmp_path, 1)
    before = "from numba.core import cpu; del cpu.CPUTargetOptions.__base__._nrt"
    assert [run(tmp_path, before=before) for _ in range(2)] == ["2.0 2.0 0", "2.0 2.0 2"]
