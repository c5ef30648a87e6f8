"""The memory of a running server."""

import psutil  # type: ignore[import-untyped]

from benchmarks.launch import Endpoint


def list_workers(endpoint: Endpoint) -> list[psutil.Process]:
    """This benchmark's processes that listen on the endpoint's port."""
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if any(
            connection.status == psutil.CONN_LISTEN and connection.laddr.port == endpoint.port
            for connection in process.net_connections()
        )
    ]


def measure_pss_mb(endpoint: Endpoint) -> float:
    """The workers' proportional set size, in which a page that they share counts once."""
    return float(sum(worker.memory_full_info().pss for worker in list_workers(endpoint))) / 1e6
