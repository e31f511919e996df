"""The cores and the memory that a process may use, in containers and on other platforms."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from sklearn.ensemble import RandomForestRegressor

import shapquad as sq
from shapquad import budgets, limits, memory
from shapquad.core.threads import thread_count
from tests.random_trees import random_ensemble, random_rows

GB = 10**9
NO_LIMIT = 2**63 - 4096  # as version 1 writes it


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """96 cores, 64 GB free and 1 GB in this process, under the control groups that it is given."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: (GB, 2 * GB))
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    for name in ("_cpu_quota", "_other_cores"):
        monkeypatch.setattr(limits, name, getattr(limits, name).__wrapped__)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


GROUPS = {
    "a pod": ({"memberships": "0::/", "cpu.max": "150000 100000", "memory.max": 4 * GB}, 2, 3),
    "no limits": ({"memberships": "0::/", "cpu.max": "max 100000", "memory.max": "max"}, 96, 64),
    "a step of a job, beside others that hold memory": (
        {
            "memberships": "0::/slurm/job:7/step",
            "slurm/cpu.max": "800000 100000",
            "slurm/job:7/cpu.max": "300000 100000",
            "slurm/job:7/memory.max": 8 * GB,
            "slurm/job:7/memory.stat": f"anon {2 * GB}\nfile {5 * GB}\nshmem {GB}",
            "slurm/job:7/step/cpu.max": "max 100000",
            "slurm/job:7/step/memory.max": 7 * GB,
            "slurm/job:8/memory.max": GB,
        },
        3,
        5,
    ),
    "a service under version 1": (
        {
            "memberships": "5:cpuset:/other\n4:memory:/system/app\n2:cpu,cpuacct:/system/app\n0::/",
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/other/cpu.cfs_quota_us": 100000,
            "cpu/other/cpu.cfs_period_us": 100000,
            "cpu/system/app/cpu.cfs_quota_us": 200000,
            "cpu/system/app/cpu.cfs_period_us": 50000,
            "memory/system/memory.limit_in_bytes": 9 * GB,
            "memory/system/memory.stat": f"rss 0\ntotal_rss {3 * GB}\ntotal_cache {GB}",
            "memory/system/app/memory.limit_in_bytes": NO_LIMIT,
        },
        4,
        6,
    ),
    "a container that is told the host's path": (
        {
            "memberships": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f",
            "cpu/cpu.cfs_quota_us": 50000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 3 * GB,
        },
        1,
        2,
    ),
}


@pytest.mark.parametrize("case", GROUPS)
def test_the_tightest_control_group_sets_the_limits(case, machine):
    files, cores, gigabytes = GROUPS[case]
    machine(files)
    assert (thread_count(None), limits.usable_bytes()) == (cores, gigabytes * GB)
    assert (thread_count(-2), thread_count(200)) == (max(1, cores - 1), 200)


def test_windows_has_limits_too(machine, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(os, "sysconf", raising=False)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 2, 4], raising=False)
    assert thread_count(None) == 3
    memory.require_memory(60 * GB, "This", "Ask for less")
    with pytest.raises(sq.TooLargeError, match=r"take 70\.0 GB, but only 63\.7 GB"):
        memory.require_memory(70 * GB, "This", "Ask for less")


def test_macos_may_use_every_core(machine, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    assert thread_count(None) == 10


def test_trees_that_cannot_fit_are_refused_before_they_are_copied(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(200, 5))
    forest = RandomForestRegressor(3, random_state=0).fit(rows, rows)
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 10_000)
    monkeypatch.setattr(memory, "usable_bytes", lambda: budgets.WORKING_BYTES + 10_000)
    with pytest.raises(sq.TooLargeError, match="Reading these trees"):
        sq.Explainer(forest)
    with pytest.raises(sq.TooLargeError, match="Laying out these trees"):
        sq.Explainer(random_ensemble(0, n_trees=20))


@pytest.mark.parametrize("step", ["forest.flatten_trees", "game.plan_stages", "stages.to_blocks"])
def test_an_allocation_that_fails_all_the_same_is_a_refusal(step, monkeypatch):
    monkeypatch.setattr(f"shapquad.trees.{step}", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(sq.TooLargeError, match="more memory than can be had"):
        sq.explain(random_ensemble(0), random_rows(0, 3))
