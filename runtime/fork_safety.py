"""Keeping a forked process from freeing objects that own threads of its parent.

The destructor of a multi-threaded ONNX Runtime session joins its thread pool. In a forked process
those threads do not exist, and the destructor hangs.
"""

import ctypes
import os
from weakref import WeakSet

_THREAD_OWNERS: WeakSet[object] = WeakSet()


def leak_after_fork(thread_owner: object) -> None:
    """Make forked processes keep `thread_owner` allocated. This process frees it as usual."""
    _THREAD_OWNERS.add(thread_owner)


def _leak_thread_owners() -> None:
    for thread_owner in _THREAD_OWNERS:
        # A reference from a module would be released at interpreter shutdown.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thread_owner))


os.register_at_fork(after_in_child=_leak_thread_owners)
