"""Defaults for the OpenMP threads of PyTorch, which reads them once, when it is imported."""

import os

from ctrserve.runtime.cpu_limits import count_allowed_cpus, count_usable_cpus

# GNU OpenMP's own 300,000 keep a thread spinning while the one it waits for has no core.
_SPIN_COUNT = "10000"


def set_defaults() -> None:
    """Set the OpenMP variables that the user has not set."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
    if (
        cpu_count := count_usable_cpus()
    ) < count_allowed_cpus():  # PyTorch does not see a container's quota
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count))
