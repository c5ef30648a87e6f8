"""An ONNX Runtime session that maps encoded tensors to logits.

A graph's inputs are a subset of `ids`, `numbers`, `first_rows` and `group`. Its output is `logit`.
"""

import math
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from llvmlite.binding import get_host_cpu_features
from numpy.typing import NDArray

from ctrserve.features.layout import Layout, Tensors
from ctrserve.runtime.context_groups import ContextGroups
from ctrserve.runtime.fork_safety import leak_after_fork
from ctrserve.runtime.store.bundle import WEIGHTS_FILE
from ctrserve.runtime.table_prefetch import TABLE_EXTENTS_KEY, TableExtent, map_table, prefetch_rows

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when the library loads
import onnxruntime as onnxruntime  # re-exported, so that no module imports it before that

MAX_ROW_ELEMENTS_KEY = "widest_value"
"""The graph metadata key for the per-row element count of the largest intermediate tensor."""

LOG_FATAL_ONLY = 4  # errors are raised as exceptions with the same message

_CPU_PROVIDER = "CPUExecutionProvider"
_BATCH_ROWS_PER_THREAD = 512  # a larger batch does not reduce the time per row
# A graph with large intermediate tensors runs in smaller chunks, which fit the CPU cache.
_MAX_CHUNK_ELEMENTS, _MIN_CHUNK_ROWS = 2**19, 16


class Session:
    """Runs on the CPU, on the calling thread, without padding."""

    capture_error: str | None = "the device is cpu"  # why it runs without CUDA graphs

    def __init__(self, graph_path: Path, layout: Layout, threads: int = 1) -> None:
        self._session = self._create_session(graph_path, threads)
        if threads > 1:
            leak_after_fork(self._session)
        self.provider: str = self._session.get_providers()[0]
        self.batch_rows = _BATCH_ROWS_PER_THREAD * threads
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.max_row_elements = int(metadata[MAX_ROW_ELEMENTS_KEY])
        rows_per_thread = max(_MAX_CHUNK_ELEMENTS // self.max_row_elements, _MIN_CHUNK_ROWS)
        self._max_chunk_rows = min(self.batch_rows, rows_per_thread * threads)
        input_names = {graph_input.name for graph_input in self._session.get_inputs()}
        self._tensor_indices = [
            (name, index) for index, name in enumerate(Tensors._fields) if name in input_names
        ]
        self.shares_context = "group" in input_names
        self._groups = ContextGroups(layout) if self.shares_context else None
        self._prefetched_tables = []
        if threads == 1 and self.provider == _CPU_PROVIDER:  # this thread gathers the rows
            extents = msgspec.json.decode(
                metadata.get(TABLE_EXTENTS_KEY, "[]"), type=list[TableExtent]
            )
            weights_path = graph_path.with_name(WEIGHTS_FILE)
            self._prefetched_tables = [map_table(weights_path, extent) for extent in extents]

    def run(self, tensors: Tensors) -> NDArray[np.float32]:
        """Return one logit for each row."""
        row_count = len(tensors.ids)
        if row_count <= self._max_chunk_rows:
            for table in self._prefetched_tables:
                prefetch_rows(table, tensors.ids)
            logits: NDArray[np.float32] = self._session.run(["logit"], self.build_feed(tensors))[0]
            return logits
        chunk_count = math.ceil(row_count / self._max_chunk_rows)
        chunks = tensors.iter_batches(math.ceil(row_count / chunk_count))
        return np.concatenate([self.run(chunk) for chunk in chunks])

    def compute_outputs(self, tensors: Tensors, output_names: list[str]) -> Any:
        return self._session.run(output_names, self.build_feed(tensors))

    def build_feed(self, tensors: Tensors) -> dict[str, NDArray[Any]]:
        feed: dict[str, NDArray[Any]] = {name: tensors[i] for name, i in self._tensor_indices}
        if self._groups is not None:
            feed |= self._groups.find_groups(tensors)
        return feed

    def _create_session(self, graph_path: Path, threads: int) -> onnxruntime.InferenceSession:
        options, providers = create_session_options(threads), [_CPU_PROVIDER]
        return onnxruntime.InferenceSession(graph_path, options, providers, enable_fallback=False)


def _has_vnni() -> bool:
    cpu_features = get_host_cpu_features()
    # On a CPU with AVX-512, ONNX Runtime selects the AVX-512 kernels even if it has AVX-VNNI.
    return bool(cpu_features.get("avx512vnni" if cpu_features.get("avx512bw") else "avxvnni"))


def create_session_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = LOG_FATAL_ONLY
    options.add_session_config_entry("session.force_spinning_stop", "1")  # no busy wait when idle
    # Format 1 has int8 weights above 64, which saturate x86's fast kernel without VNNI. This option
    # selects the slower exact kernel for the matmuls that have such weights.
    if not _has_vnni():
        options.add_session_config_entry("session.x64quantprecision", "1")
    return options
