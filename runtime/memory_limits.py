"""The memory limit of this process's container, at which the kernel would kill a worker."""

from contextlib import suppress
from pathlib import Path

from ctrserve.common.errors import UserError
from ctrserve.runtime.cpu_limits import iter_cgroup_directories

_RESERVED_BYTES = 32 * 2**20  # for a session's buffers


def check_memory_limit(mapped_bytes: int, private_bytes: int, root: Path = Path("/")) -> None:
    """Raise UserError unless each cgroup has room for `private_bytes` more than it has allocated.

    `mapped_bytes` is the size of all the model files to keep in memory. The kernel counts them as
    reclaimable cache, or as shared memory on tmpfs, but scoring stalls if they are paged out.
    """
    for directory, is_v1 in iter_cgroup_directories("memory", root):
        limit_file = "memory.limit_in_bytes" if is_v1 else "memory.max"
        keys = ("total_rss", "total_shmem") if is_v1 else ("anon", "shmem")
        with suppress(OSError, ValueError):  # the file is missing, or the limit is "max"
            limit_bytes = int((directory / limit_file).read_text())
            lines = (directory / "memory.stat").read_text().splitlines()
            statistics = {key: int(value) for key, value in map(str.split, lines)}
            anonymous_bytes, shared_bytes = (statistics.get(key, 0) for key in keys)
            required_bytes = (
                anonymous_bytes + max(shared_bytes, mapped_bytes) + private_bytes + _RESERVED_BYTES
            )
            if required_bytes > limit_bytes:
                raise UserError(
                    f"it would exceed the container's memory limit of {limit_bytes // 2**20:,} MiB"
                )
