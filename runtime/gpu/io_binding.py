"""Input and output buffers of one fixed shape, bound once and reused for every batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctrserve.runtime.gpu.cuda import create_run_options
from ctrserve.runtime.gpu.stream import DEVICE_TO_HOST, HOST_TO_DEVICE, Stream
from ctrserve.runtime.session import onnxruntime

Feed = Mapping[str, NDArray[Any]]

INVALID_INDEX_OUTPUT = "invalid_index"
"""An optional graph output, which is positive if an index in the batch is outside its table."""

_ALIGNMENT_BYTES = 256  # the same as cudaMalloc's
_DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


class Shape(NamedTuple):
    row_count: int
    group_count: int  # the length of `first_rows`, in a graph that shares its context


class _PackedTensors:
    """Tensors that are contiguous in pinned host memory and on the device, so one copy moves all."""

    def __init__(self, stream: Stream, arguments: list[Any], shape: Shape) -> None:
        lengths = {"first_rows": shape.group_count, INVALID_INDEX_OUTPUT: 1}
        self.byte_count, layouts = 0, {}
        for argument in arguments:
            sizes = (lengths.get(argument.name, shape.row_count), *argument.shape[1:])
            dtype = np.dtype(_DTYPES[argument.type])
            self.byte_count += -self.byte_count % _ALIGNMENT_BYTES
            layouts[argument.name] = sizes, dtype, self.byte_count
            self.byte_count += int(np.prod(sizes)) * dtype.itemsize
        host_buffer = stream.allocate_pinned_buffer(self.byte_count)
        self.host_address = host_buffer.ctypes.data
        self.device_address = stream.allocate_device_buffer(self.byte_count)
        self.views: dict[str, NDArray[Any]] = {
            name: np.ndarray(sizes, dtype, host_buffer, offset)
            for name, (sizes, dtype, offset) in layouts.items()
        }
        self.bind_arguments = [
            (name, stream.memory_type, 0, dtype.type, sizes, self.device_address + offset)
            for name, (sizes, dtype, offset) in layouts.items()
        ]


class BoundBuffers:
    """A batch takes one copy to the device, the graph's kernels, and one copy back."""

    def __init__(self, session: onnxruntime.InferenceSession, stream: Stream, shape: Shape) -> None:
        self._session, self._stream, self._run_options = session, stream, create_run_options()
        self._inputs = _PackedTensors(stream, session.get_inputs(), shape)
        self._outputs = _PackedTensors(stream, session.get_outputs(), shape)
        self._binding = session.io_binding()
        for arguments in self._inputs.bind_arguments:
            self._binding.bind_input(*arguments)
        for arguments in self._outputs.bind_arguments:
            self._binding.bind_output(*arguments)

    def enqueue_batch(self) -> None:
        inputs, outputs, copy_bytes = self._inputs, self._outputs, self._stream.copy_bytes
        copy_bytes(inputs.device_address, inputs.host_address, inputs.byte_count, HOST_TO_DEVICE)
        self._session.run_with_iobinding(self._binding, self._run_options)
        copy_bytes(outputs.host_address, outputs.device_address, outputs.byte_count, DEVICE_TO_HOST)

    def write_inputs(self, feed: Feed) -> None:
        for name, array in feed.items():
            view = self._inputs.views[name]
            view[: len(array)] = array
            # A copy of a real row is valid padding for any model; zeros or stale rows may not be.
            view[len(array) :] = array[-1]

    def read_logits(self, row_count: int) -> NDArray[np.float32]:
        views = self._outputs.views
        if INVALID_INDEX_OUTPUT in views and views[INVALID_INDEX_OUTPUT][0] > 0:
            raise IndexError("the model computed an index that is outside its table")
        return views["logit"][:row_count].copy()
