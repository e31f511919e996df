"""After Ctrl-C in the first call, which imports and sets up Numba, the next call works."""

import os
import subprocess
import sys

import pytest

from shapquad import lazy

SET_UP = """
import signal, sys, threading, numpy as np, shapquad as sq
stump = sq.TreeEnsemble(left=[1, -1, -1], right=[2, -1, -1], feature=[0] * 3, threshold=[0] * 3,
                        value=[0, 1, 5], cover=[2, 1, 1])
"""
# The signal is sent from within a chosen function, on whichever thread runs it.
INTERRUPTED = """
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(frame, event, argument):
    if event == "call" and (frame.f_globals.get("__name__"), frame.f_code.co_name) == {place!r}:
        sys.setprofile(None), threading.setprofile(None)
        signal.raise_signal(signal.SIGINT)
sys.setprofile(interrupt), threading.setprofile(interrupt)
try:
    sq.explain(stump, [1])
except KeyboardInterrupt:
    print("interrupted", sq.explain(stump, [1]).values, threading.active_count())
"""
WATCHED = """
seen = set()
def watch(frame, event, argument):
    module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    is_set_up = name in ("<module>", "refresh", "init_all", "compile", "__init__")
    if is_set_up and module.startswith(("numba.core.", "llvmlite.", "shapquad.jit.")):
        seen.add(module)
sys.setprofile(watch)
{call}
sys.setprofile(None)
print("numba" in sys.modules, [name for name in seen if not name.startswith("numba.core.typ")])
"""


def run(code, **environment):
    command = [sys.executable, "-c", SET_UP + code]
    return subprocess.check_output(command, env={**os.environ, **environment}, text=True).strip()


@pytest.mark.parametrize(
    ("place", "compiles"),
    [
        (("numba.core.types.containers", "<module>"), False),
        (("numba.core.dispatcher", "<module>"), False),
        (("shapquad.jit.vectors", "_define_comparison"), False),
        (("numba.core.compiler", "_rebuild"), False),
        (("numba.np.arrayobj", "<module>"), True),
        (("numba.core.base", "insert_func_defn"), True),
    ],
)
def test_the_call_after_an_interrupted_one_works(place, compiles, tmp_path):
    if not compiles:
        run("sq.explain(stump, [1])")
    environment = {"NUMBA_CACHE_DIR": str(tmp_path)} if compiles else {}
    assert run(INTERRUPTED.format(place=place), **environment) == "interrupted [[2.]] 1"


@pytest.mark.parametrize(
    "call",
    [
        "sq.explain(stump, [1])",
        "sq.explain(sq.ProductModel(np.eye(3), np.ones(3)), np.eye(3))",
        "sq.product_game([2, 3])",
        "from shapquad.trees import paths; paths.goes_left(stump, np.ones((1, 1)))",
    ],
)
def test_no_way_in_sets_numba_up_on_the_thread_that_gets_signals(call):
    assert run(WATCHED.format(call=call)) == "True []"


def test_the_work_is_done_even_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(lazy.threading.Thread, "start", refuse)
    assert lazy.uninterrupted(divmod, 7, 2) == (3, 1)
