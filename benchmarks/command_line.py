"""Time `shapquad explain`, Dask and Spark beside the library call, on a Parquet file.

Run it with `python benchmarks/command_line.py`; `--help` lists the options. Start-up is left out:
everything runs once before it is timed, and the command runs in this process.
"""

import argparse
import os
import pickle
import subprocess
import sys
import time
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from xgboost import XGBRegressor

import shapquad as sq
from shapquad import cli
from shapquad.distributed import explain_dask, explain_spark

NAMES = [f"x{column}" for column in range(36)]
ROWS_PER_GROUP = 250_000


def random_rows(n_rows, seed):
    return pa.table(list(np.random.default_rng(seed).normal(size=(len(NAMES), n_rows))), NAMES)


def write_model(path):
    X = random_rows(20_000, seed=0).to_pandas()
    y = np.sin(X.to_numpy() * np.roll(X.to_numpy(), 1, axis=1)).sum(axis=1) + X.sum(axis=1)
    XGBRegressor(n_estimators=300, max_depth=6).fit(X, y).save_model(path)


def write_rows(path, n_rows):
    with pq.ParquetWriter(path, random_rows(0, seed=0).schema) as writer:
        for start in range(0, n_rows, ROWS_PER_GROUP):
            writer.write_table(random_rows(min(ROWS_PER_GROUP, n_rows - start), seed=start + 1))


def cpu_seconds(has_workers=True):
    """Of this process and the workers that it started."""
    workers = psutil.Process().children(recursive=True) if has_workers else []
    return time.process_time() + sum(sum(process.cpu_times()[:4]) for process in workers)


def timed(work):
    wall, cpu = time.perf_counter(), cpu_seconds()
    work()
    return time.perf_counter() - wall, cpu_seconds() - cpu


def best(work, repeats):
    """The least wall and CPU seconds, after a run that warms up."""
    return np.min([timed(work) for _ in range(repeats + 1)][1:], axis=0)


def command(model, data, output, threads):
    return ["explain", str(model), str(data), "-o", str(output), "--threads", str(threads)]


def time_command(arguments, repeats):
    def work():
        assert cli.run([*arguments, "--no-progress"]) == 0

    return best(work, repeats)


def time_dask(explainer, data, threads, repeats):
    import dask.dataframe as dd
    from distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=threads, threads_per_worker=1, **local):
        frame = dd.read_parquet(data, split_row_groups=True)
        return best(lambda: explain_dask(explainer, frame)["output"].sum().compute(), repeats)


def local_spark(threads):
    from pyspark.sql import SparkSession

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
    settings["spark.ui.showConsoleProgress"] = "false"
    return SparkSession.builder.master(f"local[{threads}]").config(map=settings).getOrCreate()


def time_spark(explainer, data, threads, repeats):
    with local_spark(threads) as spark:
        frame = spark.read.parquet(str(data))
        return best(lambda: explain_spark(explainer, frame).agg({"output": "sum"}).first(), repeats)


def peak_megabytes(arguments):
    """The command's peak resident memory in a process of its own, on Linux."""
    script = (
        "import sys; from shapquad import cli; assert cli.run(sys.argv[1:]) == 0;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, *arguments])) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--also", nargs="*", default=[], choices=["csv", "dask", "spark"])
    parser.add_argument("--memory", action="store_true", help="measure only peak memory")
    options = parser.parse_args()
    threads, repeats = options.threads, options.repeats
    with TemporaryDirectory() as name:
        model, data, output = (Path(name, n) for n in ("model.ubj", "in.parquet", "out.parquet"))
        write_model(model)
        write_rows(data, options.rows)
        if options.memory:
            peak = peak_megabytes(command(model, data, output, threads))
            print(f"{options.rows:,} rows: peak resident memory {peak:,.0f} MB")
            return
        table = pq.read_table(data)
        times = {
            "Library call": best(lambda: sq.explain(model, table, n_jobs=threads), repeats),
            "Command, Parquet": time_command(command(model, data, output, threads), repeats),
        }
        if "csv" in options.also:
            pyarrow.csv.write_csv(table, text := data.with_suffix(".csv"))
            arguments = command(model, text, output.with_suffix(".csv"), threads)
            times["Command, CSV"] = time_command(arguments, repeats)
        explainer = sq.Explainer(model)
        for library, measure in (("dask", time_dask), ("spark", time_spark)):
            if library in options.also:
                times[f"explain_{library}"] = measure(explainer, data, threads, repeats)

        print(f"{options.rows:,} rows, {threads} threads\n")
        print("| Interface | Seconds | CPU seconds | Against the library |\n|---|---|---|---|")
        for interface, (wall, cpu) in times.items():
            print(
                f"| {interface} | {wall:.2f} | {cpu:.2f} | {wall / times['Library call'][0]:.2f}x |"
            )
        pickled = pickle.dumps(explainer)
        print(
            f"\nModel file {model.stat().st_size:,} bytes, pickled explainer {len(pickled):,}, "
            f"as shipped {len(zlib.compress(pickled, 1)):,}."
        )


if __name__ == "__main__":
    main()
