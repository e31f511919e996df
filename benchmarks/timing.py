"""Timing us beside peers, and printing the result as Markdown."""

import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import combinations
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import shapquad as sq

# Short runs are repeated for this long, at most this often, and their median counts.
SECONDS_TO_REPEAT, MOST_REPEATS = 2.0, 9
# The gap allowed, as a share of the largest value: peers work in float32. KernelSHAP, which
# samples, and shap with a background or a rescaled probability are held to looser bounds.
AGREEMENT = 1e-4


def seconds(function, repeats=None):
    """The median wall time of `function`, and its result."""
    times = []
    while len(times) < (repeats or MOST_REPEATS) and (repeats or sum(times) < SECONDS_TO_REPEAT):
        result = None  # so that two results never compete for memory
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


@dataclass
class Peer:
    """`rows` limits a slow peer whose cost is linear. Its set-up is counted once, not scaled."""

    name: str
    build: Callable
    rows: int | None = None
    agreement: float = AGREEMENT
    compiles: bool = False


@dataclass
class Work:
    """From a fitted model and rows to the finished values, unless `one_row_a_call` is set."""

    model: object
    X: object
    peers: list[Peer] = field(default_factory=list)
    background: object = None
    order: int = 1
    one_row_a_call: bool = False
    sparse: bool = False
    device: str = "cpu"
    output: str = "raw"
    dtype: type = np.float64

    def ours(self, model, threads):
        options = {"n_jobs": threads, "device": self.device, "dtype": self.dtype, "progress": False}
        explainer = sq.Explainer(model, self.background, output=self.output, **options)
        if self.order == 1:
            return lambda X: explainer(X, sparse=self.sparse).values
        return lambda X: partial(_all_subsets, explainer.interactions(X, self.order))

    def time(self, build, threads, rows=None):
        """Seconds for all rows, and the values of those that were run.

        An explainer may return a function for its values, to keep our reshaping out of its time.
        """
        X, n_rows = self.X, self.X.shape[0]
        if self.one_row_a_call:
            explain = build(self.model, threads)
            explain(X[:1])
            elapsed, results = seconds(lambda: [explain(X[i : i + 1]) for i in range(n_rows)])
            return elapsed, np.concatenate([values_of(result) for result in results])
        elapsed, result = seconds(lambda: build(self.model, threads)(X[:rows]))
        if rows is not None and rows < n_rows:
            first, _ = seconds(lambda: build(self.model, threads)(X[:1]))
            elapsed = first + (elapsed - first) * (n_rows - 1) / (rows - 1)
        return elapsed, values_of(result)

    def compare(self, threads):
        """Our seconds, and each peer's, once it is seen to agree with us."""
        with threadpool_limits(threads):
            self.ours(self.model, threads)(self.X)  # compiles
            own, values = self.time(self.ours, threads)
            theirs = {}
            for peer in self.peers:
                if peer.compiles:
                    peer.build(self.model, threads)(self.X[:1])
                theirs[peer.name], expected = self.time(peer.build, threads, peer.rows)
                gap = abs(values[: expected.shape[0]] - expected).max() / abs(values).max()
                assert gap < peer.agreement, (
                    f"{peer.name} differs by {gap:.1e} of the largest value"
                )
        return own, theirs

    def listing(self, times, unit):
        """The peers' times for a table's cell."""
        n_rows = self.X.shape[0]
        return "; ".join(
            f"{peer.name} {number(times[peer.name] * unit)}"
            + "*" * ((peer.rows or n_rows) < n_rows)
            for peer in self.peers
        )


def values_of(result):
    return result() if callable(result) else result


def _all_subsets(found):
    every = combinations(range(len(found.feature_names)), found.order)
    place = {subset: column for column, subset in enumerate(every)}
    values = np.zeros((len(found), len(place)))
    values[:, [place[subset] for subset in found.subsets]] = found.values
    return values


def number(value):
    """Three significant digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def print_machine(*packages):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    print(f"{names[0] if names else platform.processor()}, Python {platform.python_version()}")
    print(", ".join(f"{name} {version(name)}" for name in ("numba", "numpy", *packages)))
