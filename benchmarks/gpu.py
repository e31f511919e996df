"""The GPU table: `python -m benchmarks.gpu`. Needs a GPU, the cuda extra and XGBoost with CUDA."""

import copy
import json
import os
import sys
from dataclasses import replace

import numpy as np
import xgboost

from benchmarks import peers
from benchmarks import workloads as w
from benchmarks.timing import (
    Peer,
    Work,
    number,
    print_header,
    print_machine,
    print_row,
)
from shapquad.core.threads import thread_count
from shapquad.data.device import require_cuda

AGREEMENT_WITH_CPU = {np.float64: 1e-10, np.float32: 2e-6}


def beside_xgboost(model, n_rows, order=1):
    on_gpu = copy.deepcopy(model).set_params(device="cuda")
    peers.xgboost(on_gpu, 1)(w.hie_rows(1))  # starts CUDA, or falls back to the CPU
    settings = json.loads(on_gpu.get_booster().save_config())["learner"]["generic_param"]
    if not settings["device"].startswith("cuda"):
        sys.exit("XGBoost cannot use this GPU.")
    peer = Peer("XGBoost", lambda _, threads: peers.xgboost(on_gpu, threads, pairs=order == 2))
    return Work(model, w.hie_rows(n_rows), [peer], order=order)


def svr(n_rows, n_background=0):
    X = w.standardised_hie()[0]
    return Work(w.hie_svr(), X[-n_rows:], [], X[:n_background] if n_background else None)


ROWS = {
    "XGBoost, 300 trees, depth 6; 200,000 rows": lambda: beside_xgboost(w.xgboost_model(), 200_000),
    "XGBoost, 100 trees, depth 12; 200,000 rows": lambda: beside_xgboost(
        w.xgboost_model(100, 12), 200_000
    ),
    "Depth 6 in float32": lambda: replace(
        beside_xgboost(w.xgboost_model(), 200_000), dtype=np.float32
    ),
    "Depth 12 in float32": lambda: replace(
        beside_xgboost(w.xgboost_model(100, 12), 200_000), dtype=np.float32
    ),
    "Depth 6, all pairs; 50,000 rows": lambda: beside_xgboost(w.xgboost_model(), 50_000, 2),
    "Depth 6, 100 background rows; 200,000 rows": lambda: Work(
        w.xgboost_model(), w.hie_rows(200_000), [], w.hie()[0][-100:]
    ),
    "RBF SVR, 36 columns; 20,000 rows": lambda: svr(20_000),
    "The same, 20 background rows; 2,000 rows": lambda: svr(2000, 20),
    "RBF SVR, 751 columns; 252 rows": lambda: Work(w.speech_svr(), w.speech()[0]),
}


def require_gpu():
    """The card's name."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        sys.exit("The simulator's times mean nothing. Unset NUMBA_ENABLE_CUDASIM.")
    try:
        name = require_cuda().get_current_device().name
    except ValueError as error:
        sys.exit(str(error))
    if not xgboost.build_info()["USE_CUDA"]:
        sys.exit("This XGBoost has no CUDA. Replace the package xgboost-cpu with xgboost.")
    return name.decode() if isinstance(name, bytes) else name


def main():
    card, threads = require_gpu(), thread_count(None)
    print_machine("numba-cuda", "scikit-learn")
    print(f"xgboost {xgboost.__version__}; {card}; the CPU path has {threads} threads.")
    print("Times are microseconds a row, from the model and a NumPy array to a NumPy array.")
    print_header("Work", "shapquad", "XGBoost", "Ratio", "shapquad, CPU", "Ratio")
    for title, make in ROWS.items():
        work = make()
        on_cpu = Peer("CPU", work.ours, agreement=AGREEMENT_WITH_CPU[work.dtype])
        work.ours(work.model, threads)(work.X)  # compiles
        on_gpu = replace(work, peers=[*work.peers, on_cpu], device="cuda")
        own, theirs = on_gpu.compare(threads)
        micro, cells = 1e6 / len(work.X), []
        for elapsed in (theirs.get("XGBoost"), theirs["CPU"]):
            cells += [number(elapsed * micro), f"{number(elapsed / own)}x"] if elapsed else ["", ""]
        print_row(title, number(own * micro), *cells)


if __name__ == "__main__":
    main()
