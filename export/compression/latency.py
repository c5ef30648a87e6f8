"""Latency comparison of networks in ONNX Runtime, each folded and traced as in an export."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ctrserve.common.filesystem import create_temporary_directory
from ctrserve.export.flops import count_flops_per_row
from ctrserve.export.folding.network import fold_network
from ctrserve.export.latency import build_request_tensors, measure_latencies_ms
from ctrserve.export.tracing import save_graph, trace_module
from ctrserve.features.layout import PADDING_ID, Layout, Tensors
from ctrserve.features.schema import NO_ROW, Categorical, CategoryList
from ctrserve.models.network import Network
from ctrserve.runtime.session import Session
from ctrserve.runtime.store.bundle import GRAPH_FILE

REQUEST_ROWS = 200
SECONDS_PER_GRAPH = 0.25
_MAX_TABLE_ROWS = 1024  # per feature: more than a request reads, and avoids copying large tables


class Timing(NamedTuple):
    ms: float
    flops_per_row: int


def time_networks(networks: Sequence[Network], sample: Tensors) -> list[Timing]:
    """Measure each network's latency for `REQUEST_ROWS` rows with equal context features."""
    tensors = build_request_tensors(networks[0].layout, sample, REQUEST_ROWS, one_context=True)
    layout, tensors = _truncate_tables(networks[0].layout, tensors)
    sessions, flops = [], []
    with create_temporary_directory() as temporary_directory:
        for index, network in enumerate(networks):
            truncated = Network(layout, network.architecture).eval()
            weights = network.state_dict()
            for name, tensor in truncated.state_dict().items():
                tensor.copy_(
                    weights[name][: len(tensor)] if name.endswith(".table") else weights[name]
                )
            folded = fold_network(truncated)
            graph_directory = temporary_directory / str(index)
            graph_directory.mkdir()
            save_graph(trace_module(folded, layout, grouped=folded.shares_context), graph_directory)
            sessions.append(Session(graph_directory / GRAPH_FILE, layout))
            flops.append(count_flops_per_row(folded, layout, grouped=folded.shares_context))
        latencies_ms = measure_latencies_ms(
            [(session, tensors) for session in sessions], SECONDS_PER_GRAPH * len(sessions)
        )
    return list(map(Timing, latencies_ms, flops, strict=True))


def _truncate_tables(layout: Layout, tensors: Tensors) -> tuple[Layout, Tensors]:
    features = []
    for feature in layout.schema.features:
        if isinstance(feature, Categorical | CategoryList) and feature.size > _MAX_TABLE_ROWS:
            feature = replace(feature, size=_MAX_TABLE_ROWS, unknown_row=0, missing_row=1)
            if isinstance(feature, CategoryList):
                feature = replace(feature, padding_row=NO_ROW)
        features.append(feature)
    truncated_layout = Layout(replace(layout.schema, features=tuple(features)))
    ids = tensors.ids.copy()
    for name, slots in layout.id_slots.items():
        table_rows = truncated_layout.table_rows[name]
        ids[:, slots] = table_rows.start + ids[:, slots] % (table_rows.stop - table_rows.start)
    ids[tensors.ids == PADDING_ID] = PADDING_ID
    return truncated_layout, Tensors(ids, tensors.numbers)
