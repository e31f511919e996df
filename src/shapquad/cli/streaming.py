"""Read, explain and write a file in constant memory, all three at the same time."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from shapquad.batches import BatchExplainer, side_by_side
from shapquad.cli.outputs import Writer
from shapquad.cli.sources import Source
from shapquad.files import whole_file


def explain_file(job: BatchExplainer, source: Source, output: Path, progress: bool | None) -> int:
    """Write the explanation of every row of `source`, in order, and return their number."""
    shows_bar = sys.stderr.isatty() if progress is None else progress
    total = source.file.count_rows() if shows_bar else None
    batches, n_rows = source.batches(job.batch_rows), 0
    # A file of one batch is left to the explainer's own bar, which moves within a call.
    is_short = total is not None and total <= job.batch_rows
    job.explainer.progress = is_short
    with (
        whole_file(output) as draft,
        closing(Writer(draft, output.suffix.lower())) as writer,
        closing(batches),
        ThreadPoolExecutor(2, "shapquad-files") as pool,
        tqdm(
            desc="Explaining", total=total, unit=" rows", disable=is_short or not shows_bar
        ) as bar,
    ):
        # One batch is read ahead and one is written behind, so at most three are held.
        reading, writing = pool.submit(next, batches, None), None
        while (batch := reading.result()) is not None:
            reading = pool.submit(next, batches, None)
            table = side_by_side(batch.kept, job(batch.inputs, batch.offset))
            if writing is not None:
                writing.result()
            writing = pool.submit(writer.write, table)
            n_rows += len(table)
            bar.update(len(table))
        if writing is not None:
            writing.result()
        bar.total = n_rows
    return n_rows
