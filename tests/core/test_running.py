"""Threads, processes, memory, progress and Ctrl-C."""

import _thread
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shapquad as sq
from shapquad import budgets
from shapquad.core import progress, threads
from shapquad.lazy import cached_property
from tests import twins
from tests.random_trees import chain, random_ensemble, random_rows

TREES, ROWS = random_ensemble(0, n_trees=20, depth=9, width=3), random_rows(0, 9001)


@pytest.mark.parametrize("background", [None, ROWS[:150]])
@pytest.mark.parametrize("n_rows", [77, 9001])
def test_any_number_of_threads_gives_the_same_bits(background, n_rows):
    one, *others = (sq.Explainer(TREES, background, n_jobs=n) for n in (1, 2, 7))
    for other in others:
        np.testing.assert_array_equal(other(ROWS[:n_rows]).values, one(ROWS[:n_rows]).values)
    np.testing.assert_array_equal(
        others[-1].interactions(ROWS[:n_rows]).values, one.interactions(ROWS[:n_rows]).values
    )


def test_one_explainer_serves_many_threads():
    sizes = [1, 40, 300, 3000, 9001] * 4
    expected = {n: sq.explain(TREES, ROWS[:n], ROWS[:9]).values for n in set(sizes)}
    explainer = sq.Explainer(TREES, ROWS[:9], n_jobs=2)
    with ThreadPoolExecutor(8) as pool:
        for n, found in zip(sizes, pool.map(lambda n: explainer(ROWS[:n]), sizes), strict=True):
            np.testing.assert_array_equal(found.values, expected[n])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_used_explainer_works_in_a_child_process(method):
    explainer = sq.Explainer(TREES, ROWS[:9], n_jobs=2)
    expected = explainer(ROWS).values
    with multiprocessing.get_context(method).Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(explainer, [ROWS]).get(120).values, expected)


def test_no_lock_is_held_while_an_attribute_is_computed():
    class Slow:
        def __init__(self, barrier):
            self.barrier = barrier

        @cached_property
        def arrival(self):
            return self.barrier.wait(10)

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda slow: (slow.arrival, slow.arrival), [Slow(both), Slow(both)])
        assert sorted(found) == [(0, 0), (1, 1)]


CAPPED_SCRIPT = """
import resource, scipy.sparse, shapquad as sq
from tests.random_trees import random_ensemble
explainer, rows = sq.Explainer(random_ensemble(1, 100_000), n_jobs=1), scipy.sparse.csr_array
explainer(rows((1, 100_000)))
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    explainer(rows((2**29 // 800_000, 100_000)))
except sq.TooLargeError:
    print("refused", explainer(rows((100, 100_000))).values.shape)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_that_is_in_use_counts_against_a_cap():
    assert run_python(CAPPED_SCRIPT).communicate()[0] == "refused (100, 100000)\n"


def test_a_pickle_holds_no_tables():
    explainer = sq.Explainer(TREES)
    explainer(ROWS)
    assert len(pickle.dumps(explainer)) < 1.2 * len(pickle.dumps(TREES))


def test_memory_beyond_the_result_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(budgets, "CHUNK_BYTES", 2**18)
    explainer, extra = sq.Explainer(random_ensemble(0), n_jobs=1), []
    for rows in (ROWS, ROWS, np.tile(ROWS, (20, 1))):
        tracemalloc.start()
        found = explainer(rows)
        held = found.values.nbytes + found.base_values.nbytes + found.data.nbytes
        extra.append(tracemalloc.get_traced_memory()[1] - held)
        tracemalloc.stop()
    assert extra[2] < extra[1] + len(rows)  # under a byte a row


def test_progress_is_shown_on_request_and_not_in_a_pipe(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_BAR", 0.0)
    sq.explain(TREES, ROWS)
    assert capsys.readouterr().err == ""
    sq.Explainer(TREES, progress=True).interactions(ROWS)
    assert "9001/9001" in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    sq.explain(TREES, ROWS)
    assert "9001/9001" in capsys.readouterr().err


def test_probing_has_a_bar_of_its_own(capsys):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    rows = np.random.default_rng(0).normal(size=(50, 3))
    model = make_pipeline(FunctionTransformer(lambda X: X**2), Ridge()).fit(rows, rows[:, 0])
    sq.explain(model, rows, rows[:5], progress=True)
    assert "Probing the steps: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_stops_the_work_and_its_threads(n_jobs, monkeypatch):
    done, advance, first_call = [], progress.Progress.add, threading.Lock()

    def interrupt_once(self, rows):
        done.append(rows)
        if first_call.acquire(blocking=False):
            _thread.interrupt_main()
        advance(self, rows)

    explainer = sq.Explainer(chain(200), n_jobs=n_jobs)
    monkeypatch.setattr(progress.Progress, "add", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        explainer(np.broadcast_to(np.ones(200), (500_000, 200)))
    assert sum(done) < 250_000
    # One that was interrupted while it was being started ends by itself, a moment later.
    for thread in [each for each in threading.enumerate() if each.name.startswith("shapquad")]:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("in_caller", [False, True])
def test_an_error_on_any_thread_is_raised_and_stops_the_others(in_caller):
    caller, both, started = threading.current_thread(), threading.Barrier(2), []

    def task(item):
        started.append(item)
        both.wait(10)
        if (threading.current_thread() is caller) == in_caller:
            raise KeyError(item)
        while True:
            threads.finish_step()

    with pytest.raises(KeyError), threads.working(2):
        threads.run_tasks(task, range(9))
    assert len(started) == 2


def test_a_small_call_starts_no_thread(monkeypatch):
    monkeypatch.delattr(threads, "ThreadPoolExecutor")
    trees, rows = random_ensemble(0, n_features=200), random_rows(0, 8, 200)
    found = sq.explain(trees, rows, n_jobs=8)
    np.testing.assert_allclose(found.totals, twins.predict(trees, rows), atol=1e-12)


def run_python(code, **environment):
    command, environment = [sys.executable, "-c", code], {**os.environ, **environment}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


SCRIPT = """
import sys, shapquad as sq
assert not {"numba", "scipy", "matplotlib"} & set(sys.modules)
stump = sq.TreeEnsemble(left=[1, -1, -1], right=[2, -1, -1], feature=[0] * 3, threshold=[0] * 3,
                        value=[0, 1, 5], cover=[2, 1, 1])
print(sq.explain(stump, [1]).values)
assert not {"sklearn", "xgboost", "lightgbm", "catboost", "pandas", "numba.cuda"} & set(sys.modules)
"""


def test_two_processes_compile_at_once_and_import_no_model_library(tmp_path):
    both = [run_python(SCRIPT, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [(child.communicate()[0], child.returncode) for child in both] == [("[[2.]]\n", 0)] * 2
    assert list(tmp_path.rglob("*.nbc"))


WARM_SCRIPT = """
import numpy as np, shapquad as sq
from tests.random_trees import random_ensemble, random_rows
rows, kernels = random_rows(0, 3000), sq.ProductModel(np.eye(5), np.ones(5))
for model, X in ((random_ensemble(0), rows), (kernels, np.eye(5))):
    for explainer in (sq.Explainer(model), sq.Explainer(model, X[:3])):
        results = explainer(X), explainer(X[0]), explainer.interactions(X), explainer.gradient(X)
        print([result.values.sum() for result in results], sq.product_game([2, 3]))
"""


def test_cached_code_runs_in_a_process_that_compiles_nothing():
    first, second = (run_python(WARM_SCRIPT).communicate()[0] for _ in range(2))
    assert first == second
    assert first.count("[2. 3.]") == 4


LATE_SCRIPT = """
import threading, shapquad as sq
from tests.random_trees import random_ensemble, random_rows
explainer, rows = sq.Explainer(random_ensemble(0), n_jobs=2), random_rows(0, 3000)
expected = explainer(rows).values
def serve():
    threading.main_thread().join()
    print((explainer(rows).values == expected).all())
threading.Thread(target=serve).start()
"""


def test_a_thread_can_explain_after_the_main_one_has_ended():
    assert run_python(LATE_SCRIPT).communicate()[0] == "True\n"


FORK_SCRIPT = """
import os, signal, threading, time
import shapquad as sq
from numba.core.compiler_lock import global_compiler_lock
import shapquad.jit.compiling
def compile_slowly():
    with global_compiler_lock:
        started.set()
        time.sleep(0.3)
started = threading.Event()
threading.Thread(target=compile_slowly).start()
started.wait()
if os.fork() == 0:
    signal.alarm(100)
    print(sq.product_game([2, 3]), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_compiles_can_compile():
    assert run_python(FORK_SCRIPT).communicate()[0] == "[2. 3.]\n"


def test_it_works_without_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()  # no directory can be made below a file, even by root
    child = run_python(
        SCRIPT,
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
    )
    assert (child.communicate()[0], child.returncode) == ("[[2.]]\n", 0)
