"""Worker processes, signals and start-up failures of the real server."""

import json
import select
import signal
import socket
import sys
from contextlib import ExitStack

import httpx
import psutil

from tests.support.ads import make_ad_rows
from tests.support.servers import Server, build_raw_request, read_response, run_ctrserve, wait_until

REQUEST = build_raw_request("/v1/models/ads/score", {"rows": make_ad_rows(3)})
LIBRARIES = ["numba", "numpy", "onnxruntime", "pyarrow"]
SERVE_WITH_SHORT_HEARTBEAT_TIMEOUT = """
from ctrserve.cli import main
from ctrserve.service.processes import supervisor
supervisor._HEARTBEAT_TIMEOUT_SECONDS = 5
raise SystemExit(main())
"""


def ask(connection):
    connection.sendall(REQUEST)
    with connection.makefile("rb") as stream:
        return read_response(stream)[0]


def peer_ports(worker):
    return {c.raddr.port for c in worker.net_connections() if c.status == "ESTABLISHED"}


def has_ended(process):
    try:
        return process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def test_workers_share_connections_and_metrics_and_a_dead_one_is_replaced(ads_store):
    with Server(ads_store, "--workers", 2) as server, ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(100)]
        assert {ask(connection) for connection in connections} == {200}
        victim, survivor = server.list_workers()
        kept = peer_ports(survivor)
        assert 25 <= len(kept) <= 75
        copies = [
            {m.path for m in w.memory_maps() if "vocabulary" in m.path}
            for w in server.list_workers()
        ]
        assert copies[0] == copies[1] != set()
        victim.kill()
        assert {ask(c) for c in connections if c.getsockname()[1] in kept} == {200}
        wait_until(lambda: not victim.is_running())  # a zombie's threads may still hold its socket
        assert server.fetch_metric("requests_total", code=200) == 100 + len(kept)
        wait_until(lambda: server.fetch_metric("worker_starts_total") == 3)
        (replacement,) = set(server.list_workers()) - {survivor}
        wait_until(lambda: ask(stack.enter_context(server.connect())) and peer_ports(replacement))


def test_sigterm_fails_readiness_finishes_what_was_accepted_and_exits(ads_store):
    with Server(ads_store, "--drain-seconds", 2) as server, server.connect() as slow:
        slow.sendall(REQUEST[:-10])
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: httpx.get(f"{server.url}/readyz", trust_env=False).status_code == 503)
        assert server.post("ads", {"rows": []}).headers["connection"] == "close"
        wait_until(
            lambda: (
                not any(c.status == "LISTEN" for c in server.list_workers()[0].net_connections())
            )
        )
        slow.sendall(REQUEST[-10:])
        with slow.makefile("rb") as stream:
            assert read_response(stream)[0] == 200
        assert server.process.wait(30) == 0
        assert all(json.loads(line)["level"] == "info" for line in server.read_log().splitlines())


def test_shutdown_seconds_bounds_wait_for_accepted_request(ads_store):
    options = "--drain-seconds", 0, "--shutdown-seconds", 0.5, "--receive-seconds", 600
    with Server(ads_store, *options) as server, server.connect() as slow:
        assert ask(slow) == 200
        slow.sendall(REQUEST[:-10])
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(25) == 0


def test_ctrl_c_reaches_every_process_and_still_finishes_what_was_accepted(ads_store):
    with Server(ads_store) as server, server.connect() as slow, slow.makefile("rb") as stream:
        slow.sendall(REQUEST + REQUEST[:-10])
        assert read_response(stream)[0] == 200
        (worker,) = server.list_workers()
        worker.send_signal(signal.SIGINT)
        wait_until(lambda: not any(c.status == "LISTEN" for c in worker.net_connections()))
        server.process.send_signal(signal.SIGINT)
        assert not select.select([slow], [], [], 1)[0]
        slow.sendall(REQUEST[-10:])
        assert read_response(stream)[0] == 200
        assert server.process.wait(30) == 0


def test_a_port_in_use_is_named_even_if_another_ctrserve_has_it(ads_server, ads_store):
    with socket.create_server(("127.0.0.1", 0)) as other:
        for port in (ads_server.port, other.getsockname()[1]):
            done = run_ctrserve("serve", ads_store, "--port", port)
            assert done.returncode == 1
            assert done.stderr.startswith(f"ctrserve: cannot listen on 127.0.0.1:{port}: Address")


def test_hung_worker_is_replaced_and_nothing_outlives_killed_supervisor(ads_store, tmp_path):
    command = [sys.executable, "-c", SERVE_WITH_SHORT_HEARTBEAT_TIMEOUT]
    with Server(ads_store, env={"TMPDIR": str(tmp_path)}, command=command) as server:
        (hung,) = server.list_workers()
        hung.suspend()
        wait_until(lambda: not hung.is_running())
        assert server.find_log_entries("a worker has stopped scoring")[0]["worker"] == hung.pid
        wait_until(
            lambda: any(
                c.status == "LISTEN" for w in server.list_workers() for c in w.net_connections()
            )
        )
        assert server.post("ads", {"rows": make_ad_rows(1)}).status_code == 200
        children = psutil.Process(server.process.pid).children()
        assert list(tmp_path.glob("ctrserve-*"))
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)))
    assert not list(tmp_path.glob("ctrserve-*"))


def test_supervisor_maps_no_numerical_library(ads_server):
    def list_libraries(process):
        paths = " ".join(mapping.path for mapping in process.memory_maps())
        return [name for name in LIBRARIES if f"/{name}/" in paths]

    assert list_libraries(ads_server.list_workers()[0]) == LIBRARIES
    assert list_libraries(psutil.Process(ads_server.process.pid)) == []
