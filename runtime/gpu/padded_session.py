"""A CUDA session that pads batches to a few fixed shapes, and replays a CUDA graph for each."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrserve.common.errors import get_first_line
from ctrserve.features.layout import Layout, Tensors
from ctrserve.runtime.gpu import cuda
from ctrserve.runtime.gpu.io_binding import BoundBuffers, Shape
from ctrserve.runtime.gpu.loader_thread import LOADER_THREAD
from ctrserve.runtime.session import Session, onnxruntime

_BATCH_SIZES = (16, 64, 256, 512, 1024, 2048, 4096, 8192)
_MAX_TENSOR_ELEMENTS = 2**26  # batch sizes that exceed this are omitted, to bound device memory
# From this batch size, a second shape has fewer groups, so that context sharing still saves work.
_MIN_GROUPED_BATCH_SIZE, _ROWS_PER_GROUP = 512, 16


class PaddedSession(Session):
    """Thread-safe. Its device memory is freed when the session is deallocated.

    `capture_error` is the reason why it runs without CUDA graphs, or None if it uses them.
    """

    def __init__(self, graph_path: Path, layout: Layout, cuda_graphs: bool) -> None:
        self._lock = threading.Lock()
        LOADER_THREAD.start()
        LOADER_THREAD.call_function(self._load_graph, graph_path, layout, cuda_graphs)

    def __del__(self) -> None:
        attributes = dict(vars(self))
        vars(self).clear()
        LOADER_THREAD.submit(_free_attributes, attributes)

    def run(self, tensors: Tensors, shape: Shape | None = None) -> NDArray[np.float32]:
        """Pad the batch to `shape`, by default the smallest that fits, and return its logits."""
        row_count = len(tensors.ids)
        if not row_count:
            return np.empty(0, np.float32)
        if row_count > self.batch_rows:
            chunks = tensors.iter_batches(self.batch_rows)
            return np.concatenate([self.run(chunk) for chunk in chunks])
        LOADER_THREAD.check_not_forked()
        feed = self.build_feed(tensors)
        shape = shape or self._select_shape(row_count, len(feed.get("first_rows", ())))
        buffers = self._buffers[shape]
        with self._lock:
            buffers.write_inputs(feed)
            self._launchers[shape]()
            self._stream.synchronize()
            return buffers.read_logits(row_count)

    def _select_shape(self, row_count: int, group_count: int) -> Shape:
        for shape in self.shapes:
            if shape.row_count >= row_count and shape.group_count >= group_count:
                break
        return shape

    def _create_session(self, graph_path: Path, threads: int) -> onnxruntime.InferenceSession:
        self._stream = cuda.create_stream()
        return cuda.create_cuda_session(graph_path, self._stream)

    def _load_graph(self, graph_path: Path, layout: Layout, cuda_graphs: bool) -> None:
        super().__init__(graph_path, layout)
        sizes = [n for n in _BATCH_SIZES if n * self.max_row_elements <= _MAX_TENSOR_ELEMENTS]
        self.shapes: list[Shape] = []  # in ascending order of cost
        for size in sizes or _BATCH_SIZES[:1]:
            if self.shares_context and size >= _MIN_GROUPED_BATCH_SIZE:
                self.shapes.append(Shape(size, size // _ROWS_PER_GROUP))
            self.shapes.append(Shape(size, size))
        self.batch_rows = self.shapes[-1].row_count
        self._buffers = {s: BoundBuffers(self._session, self._stream, s) for s in self.shapes}
        self._launchers: dict[Shape, Callable[[], None]] = {}
        self.capture_error = self._capture_graphs() if cuda_graphs else "they are disabled"
        if self.capture_error:
            # ONNX Runtime keeps a cuBLAS handle for each thread that has ever run the session.
            executor = ThreadPoolExecutor(1, "uncaptured")
            for shape, buffers in self._buffers.items():
                self._launchers[shape] = partial(_call_on, executor, buffers.enqueue_batch)

    def _capture_graphs(self) -> str | None:
        """Capture every shape, or return the reason why that is not possible.

        The largest is first: ONNX Runtime moves some buffers to grow them, which would invalidate
        the addresses in an earlier capture.
        """
        try:
            cuda.check_graph_capture(self._session)
            for shape in reversed(self.shapes):
                enqueue_batch = self._buffers[shape].enqueue_batch
                self._launchers[shape] = self._stream.capture_graph(enqueue_batch)
        except Exception as error:
            return get_first_line(error)
        return None


def _call_on(executor: ThreadPoolExecutor, function: Callable[[], None]) -> None:
    executor.submit(function).result()


def _free_attributes(attributes: dict[str, Any]) -> None:
    stream = attributes.pop("_stream", None)
    attributes.clear()  # the ONNX Runtime session, which uses the stream until it is destroyed
    if stream is not None:
        stream.close()
