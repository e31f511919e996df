"""Start-up, compiling, threads, memory and categories: `python -m benchmarks.overheads`."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from lightgbm import LGBMRegressor
from xgboost import XGBRegressor

import shapquad as sq
from benchmarks import workloads as w
from benchmarks.timing import number, print_header, print_machine, print_row, seconds

SCRIPT = """
import time, numpy, xgboost
model = xgboost.{kind}()
model.load_model("{kind}.ubj")
rows = numpy.load("rows.npy")[:{n_rows}]
start = time.perf_counter()
{work}
print(time.perf_counter() - start)
"""
# The requests that compile the most loops. They take the classifier, and few rows.
SLOWEST_TO_COMPILE = {
    "pairs with a background": "shapquad.Explainer(model, rows[:100]).interactions(rows[:300])",
    "sampled probabilities": "shapquad.explain(model, rows[:5], rows, output='response')",
}


def start_up():
    print_header("Seconds in a new process", "Import, build, explain", "The whole process")
    with tempfile.TemporaryDirectory() as folder:
        w.xgboost_model().save_model(Path(folder, "XGBRegressor.ubj"))
        w.xgboost_classifier().save_model(Path(folder, "XGBClassifier.ubj"))
        np.save(Path(folder, "rows.npy"), w.hie_rows(20_000))

        def run(library, n_rows, request=None, cache=None):
            kind = "XGBClassifier" if request else "XGBRegressor"
            request = request or f"{library}.TreeExplainer(model).shap_values(rows)"
            work = f"import {library}; {request}" if library else ""
            script = SCRIPT.format(kind=kind, work=work, n_rows=n_rows)
            command = [sys.executable, "-c", script]
            environment = {**os.environ, "NUMBA_CACHE_DIR": str(Path(folder, cache or str(n_rows)))}
            environment.pop("PYTHONDONTWRITEBYTECODE", None)
            whole, own = seconds(
                lambda: subprocess.check_output(command, cwd=folder, env=environment), repeats=1
            )
            return float(own), whole

        for n_rows in (100, 20_000):
            title = f"shapquad, {n_rows:,} rows, the first call ever"
            print_row(title, *map(number, run("shapquad", n_rows)))
        for name, request in SLOWEST_TO_COMPILE.items():
            title = f"shapquad, {name}, the first call ever"
            print_row(title, *map(number, run("shapquad", 5000, request, name)))
        own, theirs, neither = np.median(
            [[run(library, 100) for library in ("shapquad", "shap", None)] for _ in range(9)],
            axis=0,
        )
        print_row("shapquad, 100 rows, later", *map(number, own))
        print_row("shap, 100 rows", *map(number, theirs))
        print_row("The same script without an explainer", 0, number(neither[1]))
        print_row("Ratio", *(f"{ratio:.2f}x" for ratio in theirs / own))


def threads_and_memory():
    X, standard = w.hie()[0], w.standardised_hie()[0]
    cases = {
        "Model 1; 20,000 rows": (w.xgboost_model(), w.hie_rows(20_000), None),
        "Model 1; 1,000,000 rows": (w.xgboost_model(), w.hie_rows(10**6), None),
        "Model 3; 20,000 rows": (w.xgboost_model(100, 12), X[:20_000], None),
        "Model 4; 2,000 rows": (w.forest(), X[:2000], None),
        "Model 1, 10,000 background rows; 200,000 rows": (
            w.xgboost_model(),
            w.hie_rows(200_000),
            X[-10_000:],
        ),
        "Model 3, 1,000 background rows; 5,000 rows": (
            w.xgboost_model(100, 12),
            X[:5000],
            X[-1000:],
        ),
        "Model 4, 100 background rows; 1,000 rows": (w.forest(), X[:1000], X[-100:]),
        "Model 13; 5,000 rows": (w.hie_svr(), standard[:5000], None),
    }
    print_header(
        "Work",
        "Seconds on one thread",
        "Two threads over one",
        "With the explainer built",
        "Two separate calls",
        "Peak memory beyond the values, MB",
    )
    for title, (model, rows, background) in cases.items():
        one, *gains = thread_gains(model, rows, background)
        tracemalloc.start()  # NumPy reports to it, and the compiled loops allocate nothing
        found = sq.explain(model, rows, background, n_jobs=2, progress=False)
        extra = tracemalloc.get_traced_memory()[1] - found.values.nbytes - found.base_values.nbytes
        tracemalloc.stop()
        print_row(title, number(one), *(f"{gain:.2f}x" for gain in gains), round(extra / 2**20))


def thread_gains(model, rows, background):
    """Seconds on one thread, and the gain from a second: in all, once built, and at the most.

    The most that the machine gives is that of two one-thread calls at once. Other users of the
    machine only ever slow a run down, so the best of several, taken in turns, counts.
    """

    def build(threads):
        return sq.Explainer(model, background, n_jobs=threads, progress=False)

    alone, together = build(1), build(2)
    with ThreadPoolExecutor(2) as pool:
        calls = [
            lambda: build(1)(rows),
            lambda: build(2)(rows),
            lambda: alone(rows),
            lambda: together(rows),
            lambda: list(pool.map(alone, [rows, rows])),
        ]
        times = [[seconds(call, repeats=1)[0] for call in calls] for _ in range(7)]
    one, two, one_built, two_built, separate = np.min(times, axis=0)
    return one, one / two, one_built / two_built, 2 * one_built / separate


def categories():
    print_header("Nanoseconds a split and row", "Frame with categories and gaps", "Codes", "Ratio")
    models = {
        "XGBoost": lambda: XGBRegressor(n_estimators=300, enable_categorical=True),
        "LightGBM": lambda: LGBMRegressor(n_estimators=300, num_leaves=63, verbose=-1),
    }
    for data in (w.diamonds, w.flights):
        frame, y = (part[:50_000] for part in data())
        for name, make in models.items():
            times = []
            for X in (frame, w.as_codes(frame)):
                model = make().fit(X, y)
                n_splits = (sq.read_model(model).form.left >= 0).sum()
                sq.explain(model, X)
                elapsed, _ = seconds(lambda model=model, X=X: sq.explain(model, X, n_jobs=1))
                times.append(1e9 * elapsed / n_splits / len(X))
            print_row(f"{name}, {data.__name__}", *map(number, times), f"{times[0] / times[1]:.2f}")


def main():
    warnings.simplefilter("ignore")
    print_machine("shap")
    for part in (start_up, threads_and_memory, categories):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
