"""Several workers and one device process: on the CPU provider, and on a GPU if present."""

import fcntl
import json
import os
import shutil
import signal
import socket
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from benchmarks.cuda_emulation import emulate_cuda
from ctrserve import Scorer, export_run
from ctrserve.runtime.devices import DeviceError
from ctrserve.runtime.gpu.padded_session import PaddedSession
from ctrserve.runtime.gpu.remote_session import RemoteSession
from ctrserve.runtime.store.bundle import read_manifest, write_manifest
from ctrserve.service.processes.device_server import DeviceServer
from tests.runtime.test_padding import EMULATED_CUDA_COMMAND
from tests.support.ads import make_ad_rows, make_ad_run
from tests.support.servers import CTRSERVE_COMMAND, Server, wait_until

WORKER_COUNT = 2
REQUESTS = [make_ad_rows(row_count, row_count) for row_count in (1, 7, 65, 300)]


@contextmanager
def send_load(server, scorers):
    """Yield a list that fills with each response's version, after checking its scores."""
    expected = [[scorer.score(rows) for rows in REQUESTS] for scorer in scorers]
    stopped, versions = threading.Event(), []

    def send_requests(index):
        body = json.dumps({"rows": REQUESTS[index]})
        with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
            while not stopped.wait(0.01):
                response = client.post("/v1/models/ads/score", content=body)
                assert response.status_code == 200, response.text
                version, scores = response.json()["version"], response.json()["scores"]
                np.testing.assert_allclose(scores, expected[(version - 1) % 2][index], atol=1e-5)
                versions.append(version)

    with ThreadPoolExecutor(len(REQUESTS)) as executor:
        clients = executor.map(send_requests, range(len(REQUESTS)))
        try:
            yield versions
        finally:
            stopped.set()
            list(clients)


@pytest.mark.parametrize(
    "command",
    [EMULATED_CUDA_COMMAND, pytest.param(CTRSERVE_COMMAND, marks=pytest.mark.gpu)],
    ids=["emulated", "gpu"],
)
def test_rollouts_and_killed_processes_lose_no_request(command, ads_store, tmp_path):
    model_directory = shutil.copytree(ads_store, tmp_path / "store") / "ads"
    bundles = [ads_store / "ads" / "1", export_run(make_ad_run(seed=1), tmp_path / "other")]
    scorers = list(map(Scorer, bundles))
    options = ["--device", "cuda", "--workers", WORKER_COUNT]
    with Server(model_directory.parent, *options, command=command) as server:
        with send_load(server, scorers) as versions:
            for number in range(2, 22):
                bundle = shutil.copytree(bundles[(number - 1) % 2], model_directory / ".new")
                created = f"2100-01-{number:02}T00:00:00Z"  # a new checksum, so it is loaded anew
                write_manifest(bundle, replace(read_manifest(bundle), created=created))
                bundle.rename(model_directory / str(number))
                wait_until(lambda number=number: number in versions)
            os.kill(server.list_device_pids()[0], signal.SIGKILL)
            response_count = len(versions) + 10 * len(REQUESTS)
            wait_until(lambda: len(versions) > response_count)
        _, device_pid = server.list_device_pids()
        assert not server.find_log_entries("replacing a worker")

        server.list_workers()[0].kill()
        wait_until(lambda: server.find_log_entries("replacing a worker"))
        wait_until(lambda: count_listening_workers(server) == WORKER_COUNT)
        with send_load(server, scorers) as versions:
            wait_until(lambda: len(versions) > 10 * len(REQUESTS))
        assert set(versions) == {21}
        assert server.list_device_pids()[-1] == device_pid
    assert not psutil.pid_exists(device_pid)


def count_listening_workers(server):
    connections = [c for worker in server.list_workers() for c in worker.net_connections()]
    return sum(connection.status == psutil.CONN_LISTEN for connection in connections)


@pytest.fixture
def device_socket():
    """The socket of a device server on a thread, which must return when the socket is closed."""
    worker_socket, listener = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with emulate_cuda(), listener, ThreadPoolExecutor(1) as executor:
        with worker_socket:
            server = executor.submit(DeviceServer(listener, None).serve_workers, lambda: None)
            yield worker_socket
        server.result(60)


def test_waiting_batches_are_merged_and_a_bad_one_fails_alone(
    device_socket, ads_store, monkeypatch
):
    scorer, bundle = Scorer(ads_store / "ads"), ads_store / "ads" / "1"
    sessions = [RemoteSession(bundle, device_socket) for _ in range(4)]
    batches = [scorer.encoder.encode_features(make_ad_rows(n, n)) for n in (1, 2, 4, 8)]
    batches[2].ids[0, 0] = 10**9
    calls, resume_device, run = [], threading.Event(), PaddedSession.run

    def run_when_resumed(session, tensors):
        calls.append((session, len(tensors.ids)))
        resume_device.wait(60)
        return run(session, tensors)

    monkeypatch.setattr(PaddedSession, "run", run_when_resumed)
    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(sessions[0].run, batches[0])]
        wait_until(lambda: calls)
        futures += [executor.submit(sessions[i].run, batches[i]) for i in (1, 2, 3)]
        wait_until(lambda: all(count_unread_bytes(session) for session in sessions[1:]))
        resume_device.set()
    assert [row_count for _, row_count in calls] == [1, 14, 2, 4, 8]
    assert len({session for session, _ in calls}) == 1
    assert "failed in the device process" in str(futures[2].exception())
    for index in (0, 1, 3):
        expected = scorer.compute_logits(batches[index])
        np.testing.assert_allclose(futures[index].result(), expected, atol=1e-5)


def count_unread_bytes(session):
    return int.from_bytes(fcntl.ioctl(session._connection._socket, termios.TIOCOUTQ, bytes(4)))


def test_load_error_reaches_the_worker_and_large_batches_are_split(
    device_socket, ads_store, tmp_path
):
    bundle = shutil.copytree(ads_store / "ads" / "1", tmp_path / "bundle")
    (bundle / "model.onnx").write_bytes(b"corrupt")
    with pytest.raises(DeviceError, match=r"model\.onnx"):
        RemoteSession(bundle, device_socket)
    scorer, session = Scorer(ads_store / "ads"), RemoteSession(ads_store / "ads/1", device_socket)
    tensors = scorer.encoder.encode_features(make_ad_rows(90) * 100)
    np.testing.assert_allclose(session.run(tensors), scorer.compute_logits(tensors), atol=1e-5)
