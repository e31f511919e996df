"""The job that the driver checks, packs and sends to the workers of Dask or Spark."""

from __future__ import annotations

import copy
import hashlib
import pickle
import threading
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shapquad.batches import BatchExplainer
from shapquad.explainer import Explainer
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed

# Enough for a job that compares a few models, without holding on to every model it ever saw.
_EXPLAINERS_TO_KEEP = 4
# Spark Connect sends a task within one message, which may have 128 MiB by default.
_MOST_BYTES_IN_A_PLAN = 2**26
_unpacked = RecentlyUsed[str, Explainer](_EXPLAINERS_TO_KEEP)
_lock = threading.Lock()


def checked_job(explainer: Explainer, index: Index, keep: Any, *options: Any) -> BatchExplainer:
    if not isinstance(explainer, Explainer):
        raise TypeError(f"Expected sq.Explainer(model), not {type(explainer).__name__}.")
    kept = (keep,) if isinstance(keep, str) else tuple(dict.fromkeys(keep))
    job = BatchExplainer(explainer, index, kept, *options)
    if explainer.output == "log_loss" and job.y is None:
        raise ValueError("A loss needs each row's true target. Name its column with y=.")
    if not (job.y is None or isinstance(job.y, str | int | tuple)):
        raise TypeError(f"y must be the name of a column, not {type(job.y).__name__}.")
    return job


def require_frame(frame: object, kind: type, library: str) -> None:
    if not isinstance(frame, kind):
        raise TypeError(
            f"Expected a {library} DataFrame, not {type(frame).__module__}.{type(frame).__name__}. "
            f"For rows in memory, call the explainer itself."
        )


class PackedJob:
    """A job on its way to the workers, which a scheduler can pass on without loading the model."""

    def __init__(self, job: BatchExplainer, dumps: Callable[[Any], bytes]) -> None:
        self._explainer: bytes | None = zlib.compress(dumps(job.explainer), level=1)
        # As bytes, because a scheduler's own pickler may not take a lambda.
        self._job = dumps(replace(job, explainer=None))  # type: ignore[arg-type]
        self._digest = hashlib.sha256(self._explainer).hexdigest()
        self.key = hashlib.sha256(self._digest.encode() + self._job).hexdigest()

    def upload_if_large(self, session: Any) -> None:
        """Send a large explainer ahead as a file of the Spark Connect session."""
        if self._explainer is not None and len(self._explainer) > _MOST_BYTES_IN_A_PLAN:
            with TemporaryDirectory() as folder:
                path = Path(folder, f"shapquad-{self._digest}")
                path.write_bytes(self._explainer)
                session.addArtifacts(str(path), file=True)
            self._explainer = None

    def _load(self) -> Explainer:
        if (compressed := self._explainer) is None:
            from pyspark import SparkFiles

            compressed = Path(SparkFiles.get(f"shapquad-{self._digest}")).read_bytes()
        explainer = pickle.loads(zlib.decompress(compressed))
        if explainer.output != "log_loss":  # which has no one base value
            _ = explainer.base_value  # builds the game, which all threads then share
        return explainer

    def unpack(self, n_jobs: int) -> BatchExplainer:
        """The job on `n_jobs` threads. Each process rebuilds an explainer only once."""
        with _lock:
            explainer = copy.copy(_unpacked.get(self._digest, self._load))
        explainer.n_jobs, explainer.progress = n_jobs, False
        return replace(pickle.loads(self._job), explainer=explainer)
