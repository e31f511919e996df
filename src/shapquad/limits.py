"""How many cores and how much memory this process may use.

psutil knows the machine on every platform, but not the control groups by which Docker, Kubernetes,
Slurm and systemd limit a process. joblib reads only the topmost group's CPU quota, and importing
it would add a third to the time of a first call. So the groups are read here.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from shapquad.lazy import load

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The lines of memory.stat, in versions 2 and 1, for what Linux cannot drop to make room.
_HELD = ("anon", "shmem"), ("total_rss", "total_shmem")


def usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota rounded up if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _other_cores()
    return math.ceil(min(cores, _cpu_quota()))


def usable_bytes() -> float:
    """What is left under the lowest of the limits that this platform has."""
    psutil = load("psutil")
    left, resident, mapped = [math.inf], 0, 0
    with suppress(OSError, psutil.Error):  # a sandbox may hide /proc
        left.append(psutil.virtual_memory().available)
        resident, mapped = psutil.Process().memory_info()[:2]
    for group in _groups("memory"):
        for limit in _numbers(group / "memory.max", group / "memory.limit_in_bytes"):
            words = _read(group / "memory.stat").split()
            counts = dict(zip(words[::2], words[1::2], strict=False))
            held = (sum(int(counts.get(name, 0)) for name in names) for names in _HELD)
            left.append(limit - max(resident, *held))
    with suppress(ImportError):
        import resource

        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            left.append(cap - mapped)
    return min(left)


@cache
def _other_cores() -> int:
    """The usable cores on Windows, whose affinity psutil knows, and on macOS, which has none."""
    psutil = load("psutil")
    with suppress(AttributeError, OSError, psutil.Error):
        return len(psutil.Process().cpu_affinity()) or os.cpu_count() or 1
    return os.cpu_count() or 1


@cache  # because reading the files takes longer than explaining a row
def _cpu_quota() -> float:
    quotas = [math.inf]
    for group in _groups("cpu"):
        files = (group / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        match _numbers(*files):
            case [quota, period] if quota and period:
                quotas.append(quota / period)
    return min(quotas)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's control group and of its ancestors, whose limits bind it too.

    In a container, the group's files may be in the top folder, and the listed path may not exist.
    """
    yield from (_GROUPS, _GROUPS / controller)
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            group = _GROUPS / controller if controllers else _GROUPS
            for name in filter(None, path.split("/")):
                yield (group := group / name)


def _numbers(*files: Path) -> list[int]:
    """The numbers in those files that exist, without "max" and -1, which stand for no limit."""
    return [int(word) for file in files for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    with suppress(OSError, UnicodeError):
        return file.read_text()
    return ""
