"""Compiled code is kept on disk, and never outlives its sources."""

import os
import subprocess
import sys

HELPER = """
from shapquad.backends.compiling import inlined
@inlined
def step(x):
    return x + {}
"""
LOOP = """
import numpy as np
from helper import step
from shapquad.backends.compiling import compiled
@compiled
def first(values):
    return step(values[0])
print(first(np.ones(1)), first(np.ones(1, int)), sum(first.stats.cache_hits.values()))
"""


def test_a_changed_helper_in_another_file_is_compiled_afresh(tmp_path):
    def run(increment):
        (tmp_path / "helper.py").write_text(HELPER.format(increment))
        (tmp_path / "loop.py").write_text(LOOP)
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", str(tmp_path / "loop.py")]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert run(1) == ["2.0", "2", "0"]
    assert run(1) == ["2.0", "2", "2"]
    assert run(5) == ["6.0", "6", "0"]
