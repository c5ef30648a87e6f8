"""A session whose graph runs in a device process, which holds one copy of the weights for all workers.

To open a bundle, a worker sends an `OpenRequest` on the device socket, with two file descriptors: a
connection and a block of shared memory. The reply on that connection is a `SessionInfo` or an error
message. For a batch, the worker writes the tensors to the shared memory and sends the row count.
The reply is `BATCH_SUCCEEDED` or an error message. Closing the connection releases the bundle.
"""

import ctypes
import mmap
import os
import socket
import threading
import weakref
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ctrserve.features.layout import Tensors
from ctrserve.runtime.devices import DeviceError
from ctrserve.runtime.session import Session
from ctrserve.runtime.store.bundle import read_manifest

MAX_MESSAGE_BYTES = 8192
BATCH_SUCCEEDED = b"\0"
_MFD_CLOEXEC = 1
_REOPEN_TIMEOUT_SECONDS = 25  # for a replacement device process to start and load the bundle

device_socket: socket.socket | None = None
"""Set in a worker of `serve`, whose CUDA sessions are then remote. It outlives a device process."""


class OpenRequest(msgspec.Struct):
    bundle: bytes  # the path of a verified copy
    digest: str


class SessionInfo(msgspec.Struct):
    provider: str
    capture_error: str | None
    batch_rows: int
    max_row_elements: int
    shares_context: bool
    id_width: int
    number_width: int


class SharedBatch(NamedTuple):
    """The arrays of one batch, in memory that a worker and a device process both map."""

    ids: NDArray[np.int64]
    numbers: NDArray[np.float32]
    logits: NDArray[np.float32]


def map_shared_batch(descriptor: int, info: SessionInfo) -> SharedBatch:
    fields = [
        ("ids", np.int64, (info.batch_rows, info.id_width)),
        ("numbers", np.float32, (info.batch_rows, info.number_width)),
        ("logits", np.float32, (info.batch_rows,)),
    ]
    dtype = np.dtype(fields)
    os.ftruncate(descriptor, dtype.itemsize)  # pages are allocated when they are first written
    record = np.frombuffer(mmap.mmap(descriptor, dtype.itemsize), dtype)
    return SharedBatch(*(record[name][0] for name in SharedBatch._fields))


def _create_memory_file() -> BinaryIO:
    """Unlike `/dev/shm`, it has no size limit in a container, and no name to clean up after a kill."""
    # Portable builds of Python lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ctrserve-batch", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "rb", buffering=0)


class _Connection:
    """One open bundle in one device process. Raises `ConnectionError` if that process exits."""

    def __init__(self, device: socket.socket, request: OpenRequest, timeout: float | None) -> None:
        # Its messages are atomic, so a process that stops or dies never leaves a partial one.
        self._socket, remote_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._socket.close)
        with _create_memory_file() as memory:
            with remote_socket:
                descriptors = [remote_socket.fileno(), memory.fileno()]
                socket.send_fds(device, [msgspec.msgpack.encode(request)], descriptors)
            self._socket.settimeout(timeout)
            reply = msgspec.msgpack.decode(self._receive_message(), type=SessionInfo | str)
            self._socket.settimeout(None)  # the supervisor kills a device process that hangs
            if isinstance(reply, str):
                raise DeviceError(reply)
            self.info: SessionInfo = reply
            self._batch = map_shared_batch(memory.fileno(), reply)

    def run_batch(self, tensors: Tensors) -> NDArray[np.float32]:
        row_count = len(tensors.ids)
        self._batch.ids[:row_count] = tensors.ids
        self._batch.numbers[:row_count] = tensors.numbers
        self._socket.send(row_count.to_bytes(4))
        if (reply := self._receive_message()) != BATCH_SUCCEEDED:
            raise RuntimeError(f"the batch failed in the device process: {reply.decode()}")
        return self._batch.logits[:row_count].copy()

    def _receive_message(self) -> bytes:
        if not (message := self._socket.recv(MAX_MESSAGE_BYTES)):
            raise ConnectionResetError("the device process has exited")
        return message


class RemoteSession(Session):
    """Thread-safe. If the device process exits, a load or a batch is retried once on the next one."""

    def __init__(self, bundle: Path, device: socket.socket) -> None:
        self._device, self._lock = device, threading.Lock()
        self._request = OpenRequest(os.fsencode(bundle.absolute()), read_manifest(bundle).digest)
        try:
            self._connection = _Connection(device, self._request, None)
        except ConnectionError:
            self._connection = _Connection(device, self._request, None)
        info = self._connection.info
        self.provider, self.capture_error = info.provider, info.capture_error
        self.batch_rows, self.max_row_elements = info.batch_rows, info.max_row_elements
        self.shares_context = info.shares_context

    def run(self, tensors: Tensors) -> NDArray[np.float32]:
        if not len(tensors.ids):
            return np.empty(0, np.float32)
        if len(tensors.ids) > self.batch_rows:
            chunks = tensors.iter_batches(self.batch_rows)
            return np.concatenate([self.run(chunk) for chunk in chunks])
        with self._lock:
            try:
                return self._connection.run_batch(tensors)
            except ConnectionError:
                self._connection = _Connection(self._device, self._request, _REOPEN_TIMEOUT_SECONDS)
                return self._connection.run_batch(tensors)
