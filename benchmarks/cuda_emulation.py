"""Run the device `cuda` on ONNX Runtime's CPU provider, to test its code path without a GPU.

The padding, bound buffers, device processes, batcher and load checks are the real ones.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from ctrserve.runtime.gpu import cuda
from ctrserve.runtime.gpu.stream import Stream
from ctrserve.runtime.session import create_session_options, onnxruntime
from ctrserve.service.processes import device_process


class _HostStream(Stream):
    """Runs each operation at once in host memory. A captured graph repeats the captured calls."""

    memory_type = "cpu"

    def __init__(self) -> None:
        self._buffers: list[NDArray[np.uint8]] = []

    def allocate_pinned_buffer(self, byte_count: int) -> NDArray[np.uint8]:
        self._buffers.append(np.zeros(byte_count, np.uint8))
        return self._buffers[-1]

    def allocate_device_buffer(self, byte_count: int) -> int:
        return self.allocate_pinned_buffer(byte_count).ctypes.data

    def copy_bytes(self, destination: int, source: int, byte_count: int, direction: int) -> None:
        ctypes.memmove(destination, source, byte_count)

    def capture_graph(self, enqueue_work: Callable[[], None]) -> Callable[[], None]:
        return enqueue_work

    def synchronize(self) -> None:
        pass

    def close(self) -> None:
        self._buffers.clear()


@contextmanager
def emulate_cuda() -> Iterator[None]:
    """Applies to every thread of this process."""
    with (
        patch.object(cuda, "create_stream", _HostStream),
        patch.object(cuda, "create_cuda_session", _create_cpu_session),
        patch.object(device_process, "list_visible_gpus", lambda: ["0"]),
    ):
        yield


def _create_cpu_session(graph_path: Path, _stream: Stream) -> onnxruntime.InferenceSession:
    options = create_session_options(threads=1)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return onnxruntime.InferenceSession(graph_path, options, ["CPUExecutionProvider"])
