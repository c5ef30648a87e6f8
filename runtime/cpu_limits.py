"""The CPU count available to this process. ONNX Runtime and `os.cpu_count` report the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def count_usable_cpus(root: Path = Path("/")) -> int:
    """Return the minimum of the affinity mask's size and the cgroup quotas, rounded down."""
    return max(1, math.floor(min([count_allowed_cpus(), *_read_cpu_quotas(root)])))


def count_allowed_cpus() -> int:
    """Return the size of the affinity mask, or the host's CPU count on a platform without one."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def iter_cgroup_directories(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield the directory of this process's cgroup and of each ancestor, and whether it is v1."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                yield root / "sys/fs/cgroup" / controllers / ancestor, bool(controllers)


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    """Yield each cgroup's quota, in CPUs."""
    for directory, is_v1 in iter_cgroup_directories("cpu", root):
        file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with suppress(OSError, ValueError):  # the file is missing, or the quota is "max"
            text = " ".join((directory / name).read_text() for name in file_names)
            quota, period = map(int, text.split())
            if quota > 0:
                yield quota / period
