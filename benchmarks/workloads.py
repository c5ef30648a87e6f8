"""What the servers are asked to do, and each peer's best settings for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from benchmarks.reference import TRAFFIC
from benchmarks.trained_runs import sample_kuairand_table
from ctrserve.runtime.store.bundle import Precision


class Tuning(NamedTuple):
    batch_requests: int = 1  # 1 switches batching off
    wait_us: int = 0
    workers: int = 1


@dataclass(frozen=True, kw_only=True)
class Workload:
    title: str
    variant: str = "dcn-v2"
    ctrserve_variant: str | None = None  # if it differs from the peers' variant
    generate_table: Callable[[int, int], pa.Table] = TRAFFIC.generate_table  # row count and seed
    sends_context: bool = False
    rows: int
    connections: int
    servers: Mapping[str, Tuning]

    @property
    def is_latency(self) -> bool:
        return self.connections == 1

    def get_variant(self, server_name: str) -> str:
        return (self.ctrserve_variant if "ctrserve" in server_name else None) or self.variant


def get_precision(server_name: str) -> Precision:
    return "int8" if server_name.endswith("-int8") else "fp32"


_RAW = dict.fromkeys(["ctrserve", "plain", "triton", "mosec"], Tuning())
_LARGE_PEERS = dict.fromkeys(["triton", "mosec"], Tuning(4, 5000))
_LARGE = _RAW | _LARGE_PEERS
_INT8 = {f"{name}-int8": tuning for name, tuning in _LARGE.items() if name != "plain"}
_TENSORS = dict.fromkeys(["triton-tensors", "mosec-tensors"], Tuning())

WORKLOADS = {
    "rows": Workload(
        title="DCN-v2, 200 rows a request, 4 connections",
        rows=200,
        connections=4,
        servers=_LARGE | _INT8 | _TENSORS,
    ),
    "context": Workload(
        title="DCN-v2, 200 candidates with 20 of the 39 features as context, 4 connections",
        variant="dcn-v2-context",
        sends_context=True,
        rows=200,
        connections=4,
        servers=_LARGE,
    ),
    "crowd": Workload(
        title="DCN-v2, one row a request, 64 connections",
        rows=1,
        connections=64,
        servers=_RAW
        | {
            "triton": Tuning(64, 4000),
            "mosec": Tuning(64, 1000),
            "triton-tensors": Tuning(64, 4000),
            "mosec-tensors": Tuning(64, 1000),
        },
    ),
    "alone": Workload(
        title="DCN-v2, one row a request, one connection", rows=1, connections=1, servers=_RAW
    ),
    "kuairand": Workload(
        title="The default KuaiRand model, 200 rows of its log a request, 4 connections",
        variant="kuairand",
        generate_table=sample_kuairand_table,
        rows=200,
        connections=4,
        servers={"ctrserve": Tuning()} | _LARGE_PEERS,
    ),
    "kuairand-context": Workload(
        title="The default KuaiRand model, 200 candidates with a context, 4 connections",
        variant="kuairand",
        generate_table=sample_kuairand_table,
        sends_context=True,
        rows=200,
        connections=4,
        servers={"ctrserve": Tuning()} | _LARGE_PEERS,
    ),
    "shrunk": Workload(
        title="DCN-v2, shrunk for ctrserve only, 200 rows a request, 4 connections",
        ctrserve_variant="dcn-v2-shrunk",
        rows=200,
        connections=4,
        servers={"ctrserve": Tuning()} | _LARGE_PEERS,
    ),
    "xdeepfm": Workload(
        title="xDeepFM with no CIN activation, 200 rows a request, 4 connections",
        variant="xdeepfm",
        rows=200,
        connections=4,
        servers=_RAW,
    ),
}
SERVERS = tuple(WORKLOADS["rows"].servers)
