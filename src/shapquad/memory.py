"""Refusing at once what cannot fit in memory, before the operating system kills the process."""

import math
import os
from contextlib import suppress
from pathlib import Path

from shapquad.errors import TooLargeError

# Asking the operating system takes longer than a one-row explanation, so small requests skip it.
_ALWAYS_FITS = 64 * 2**20
# What a call takes beside its large arrays: chunks, tables, and the compiled code.
_WORKING_ROOM = 256 * 2**20
# Where a container's limit is written, under control groups version 2 and version 1.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Raise if `what`, which takes `n_bytes`, is more than this process can have."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (limit := _usable_bytes()):
        raise TooLargeError(
            f"{what} would take {_gigabytes(n_bytes)}, but only {_gigabytes(limit)} of memory "
            f"can be had. {way_out.rstrip('.')}."
        )


def _usable_bytes() -> float:
    """What is left under the lowest of the limits that this platform has."""
    limits, mapped, resident = [math.inf], 0, 0
    with suppress(OSError):
        pages = Path("/proc/self/statm").read_text().split()[:2]
        mapped, resident = (int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages)
    with suppress(AttributeError, ValueError):
        if (n_pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            limits.append(n_pages * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, IndexError):
        kilobytes = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        limits.append(1024 * int(kilobytes))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()) - resident)
    with suppress(ImportError):
        import resource

        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(cap - mapped)
    return max(0, min(limits) - _WORKING_ROOM)


def _gigabytes(n_bytes: float) -> str:
    # Counts of subsets are Python integers, which can be too large for a float.
    return f"{n_bytes / 10**9:,.1f} GB" if n_bytes < 10**21 else "over a trillion GB"
