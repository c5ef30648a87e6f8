"""Three times the load that one worker can take, arriving at a fixed rate, and the second after."""

import argparse
import os
import threading
from http import HTTPStatus

import msgspec
import numpy as np

from benchmarks.launch import HOST, make_ctrserve_server, run_server, select_cores
from benchmarks.memory import list_workers
from benchmarks.reference import TRAFFIC
from benchmarks.report import describe_machine, print_table
from benchmarks.work_directory import add_work_option
from ctrserve.loadtest.generator import Load, Trace, generate_load
from ctrserve.loadtest.target import Address

_NORMAL, _OVERLOAD = 0.3, 3.0  # fractions of the capacity
_DISTINCT_ROWS = 16_000


def _format_row(
    name: str, trace: Trace, seconds: float, timeout_ms: float, capacity: float
) -> list[str]:
    times = 1000 * (trace.end_times - trace.due_times)
    scored = trace.status == HTTPStatus.OK
    rejected = trace.status == HTTPStatus.TOO_MANY_REQUESTS
    in_time = (scored & (times <= timeout_ms)).sum() / seconds
    return [
        name,
        f"{len(times) / seconds:,.0f}",
        f"{in_time:,.0f} ({in_time / capacity:.0%})",
        f"{np.quantile(times[scored], 0.99):.1f}",
        f"{rejected.sum():,}",
        f"{np.quantile(times[rejected], 0.99):.1f}" if rejected.any() else "",
        f"{(~scored & ~rejected).sum():,}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--rows", type=int, default=200, help="in each request")
    parser.add_argument("--timeout-ms", type=float, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of overload in each round")
    add_work_option(parser)
    options = parser.parse_args()
    requests = TRAFFIC.generate_requests(_DISTINCT_ROWS // options.rows, options.rows, seed=1)
    bodies = [msgspec.json.encode(r | {"timeout_ms": options.timeout_ms}) for r in requests]
    server = make_ctrserve_server(options.work.prepare_store(options.work.prepare_run("dcn-v2")))
    head = f"POST {server.endpoint.path} HTTP/1.1\r\nhost: {HOST}\r\ncontent-length: %d\r\n\r\n".encode()
    payload = [head % len(body) + body for body in bodies]
    address = Address(f"http://{HOST}:{server.endpoint.port}{server.endpoint.path}")
    server_core, client_core = select_cores()
    rows, memory, stop = [], [], threading.Event()

    with run_server(server, server_core, bodies[0]) as endpoint:
        os.sched_setaffinity(0, {client_core})
        (worker,) = list_workers(endpoint)

        def watch_memory() -> None:
            while not stop.wait(0.1):
                memory.append(worker.memory_info().rss / 1e6)

        def send_load(rate: float | None, seconds: float, connections: int) -> Trace:
            load = Load(rate=rate, seconds=seconds, connections=connections, timeout=10)
            return generate_load(address, payload, load)

        busy_connections = max(4, 2400 // options.rows)
        send_load(None, 1, busy_connections)
        threading.Thread(target=watch_memory, daemon=True).start()
        for _ in range(options.rounds):
            capacity = (send_load(None, 2, busy_connections).status == HTTPStatus.OK).sum() / 2
            load_steps = {
                "before": (_NORMAL, 1),
                f"3 times {capacity:,.0f}/s": (_OVERLOAD, options.seconds),
                "the second after": (_NORMAL, 1),
            }
            for name, (fraction, seconds) in load_steps.items():
                trace = send_load(fraction * capacity, seconds, connections=500)
                rows.append(_format_row(name, trace, seconds, options.timeout_ms, capacity))
        stop.set()
    header = ["load", "sent /s", "scored in time /s (of capacity)", "p99 ms of scored", "429s"]
    title = (
        f"{describe_machine()}. {options.rows} rows a request, timeout_ms {options.timeout_ms:g}."
    )
    print_table(title, [*header, "p99 ms of 429s", "other failures"], rows)
    print(f"The worker's RSS began at {memory[0]:.0f} MB and was at most {max(memory):.0f} MB.")


if __name__ == "__main__":
    main()
