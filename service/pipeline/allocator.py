"""Returning freed memory to the operating system, which glibc and Arrow otherwise keep."""

import ctypes
import sys

import pyarrow as pa

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from <malloc.h>
_MIN_MAPPED_BYTES = 2**21
_MAX_FREE_HEAP_BYTES = 2**23


def map_large_allocations() -> None:
    """Give each large buffer its own mapping, which grows without a copy and is unmapped when freed.

    By default glibc raises this threshold up to 32 MiB, and bodies then fragment the heap.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MIN_MAPPED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_FREE_HEAP_BYTES)


def release_free_memory() -> None:
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
