"""A CUDA stream with its buffers and captured graphs, through the CUDA runtime library.

ONNX Runtime can capture graphs itself, but without the copies to and from the host, only for the
calling thread, and in a mode in which a CUDA call on any other thread invalidates the capture.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from ctrserve.runtime.devices import DeviceError

_STREAM_NON_BLOCKING = 1  # does not wait for the null stream, on which ONNX Runtime copies weights
_CAPTURE_MODE_RELAXED = 2
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2


@cache
def _load_runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libcudart.so.13")  # already loaded for ONNX Runtime's provider


def _call_runtime(function_name: str, *arguments: object) -> None:
    if status := getattr(_load_runtime(), function_name)(*arguments):
        _load_runtime().cudaGetLastError()  # resets it, or the next kernel launch would report it
        raise DeviceError(f"{function_name} failed with CUDA error {status}")


class Stream:
    """Operations are asynchronous until `synchronize`. `close` frees what the stream allocated."""

    memory_type = "cuda"

    def __init__(self) -> None:
        self._resources: list[tuple[str, c_void_p]] = []  # with the function that frees each
        self._handle = self._create_resource(
            "cudaStreamCreateWithFlags", "cudaStreamDestroy", _STREAM_NON_BLOCKING
        )
        self.address = self._handle.value

    def allocate_pinned_buffer(self, byte_count: int) -> NDArray[np.uint8]:
        pointer = self._create_resource("cudaMallocHost", "cudaFreeHost", c_size_t(byte_count))
        buffer = np.frombuffer((ctypes.c_uint8 * byte_count).from_address(pointer.value or 0), "B")
        buffer.fill(0)
        return buffer

    def allocate_device_buffer(self, byte_count: int) -> int:
        return self._create_resource("cudaMalloc", "cudaFree", c_size_t(byte_count)).value or 0

    def copy_bytes(self, destination: int, source: int, byte_count: int, direction: int) -> None:
        arguments = c_void_p(destination), c_void_p(source), c_size_t(byte_count), direction
        _call_runtime("cudaMemcpyAsync", *arguments, self._handle)

    def capture_graph(self, enqueue_work: Callable[[], None]) -> Callable[[], None]:
        """Return a function that enqueues the operations of `enqueue_work` in one launch."""
        for _ in range(2):  # ONNX Runtime plans its memory in one run, and allocates it in the next
            enqueue_work()
            self.synchronize()
        graph = c_void_p()
        _call_runtime("cudaStreamBeginCapture", self._handle, _CAPTURE_MODE_RELAXED)
        try:
            enqueue_work()
        finally:
            _call_runtime("cudaStreamEndCapture", self._handle, byref(graph))
            self._resources.append(("cudaGraphDestroy", graph))
        executable = self._create_resource(
            "cudaGraphInstantiate", "cudaGraphExecDestroy", graph, c_uint64(0)
        )
        return partial(_call_runtime, "cudaGraphLaunch", executable, self._handle)

    def synchronize(self) -> None:
        _call_runtime("cudaStreamSynchronize", self._handle)

    def close(self) -> None:
        while self._resources:
            with suppress(DeviceError):
                _call_runtime(*self._resources.pop())

    def _create_resource(self, constructor: str, destructor: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        _call_runtime(constructor, byref(handle), *arguments)
        self._resources.append((destructor, handle))
        return handle
