"""The CPU and memory limits of this process."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")


def get_cpu_count() -> int:
    """A container's CPU quota counts, although every core of the host is visible in it."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for directory, is_v1 in _list_cgroup_directories("cpu"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
            quota, period = (int(field) for name in names for field in (directory / name).read_text().split())
            counts += [-(-quota // period)] if quota > 0 else []
    return min(counts)


def get_memory_limit() -> int | None:
    """Return the limit in bytes, or None if it is unknown."""
    if sys.platform == "win32":
        return None  # Windows does not overcommit, so an allocation fails with MemoryError
    import resource

    physical_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = (physical_memory, resource.getrlimit(resource.RLIMIT_AS)[0], *_read_cgroup_limits())
    return min(limit for limit in limits if limit > 0)


def _read_cgroup_limits() -> Iterator[int]:
    for directory, is_v1 in _list_cgroup_directories("memory"):
        with suppress(OSError, ValueError):  # no such file, or "max"
            yield int((directory / ("memory.limit_in_bytes" if is_v1 else "memory.max")).read_text())


def _list_cgroup_directories(controller: str) -> Iterator[tuple[Path, bool]]:
    """Containers and Slurm set limits there, and each ancestor's apply too. Also yield whether it is cgroup v1."""
    for line in PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else []:
        _, controllers, group = line.split(":", 2)
        is_v1, group_path = controller in controllers.split(","), Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents) if is_v1 or not controllers else ():
            yield CGROUP_ROOT / (controller if is_v1 else "") / directory, is_v1
