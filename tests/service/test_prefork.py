"""`create_app` under a server that forks its workers after loading the app."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.servers import wait_until

TESTS = Path(__file__).parents[1]
BUNDLE = TESTS / "format-1" / "fp32"
EXPECTED = json.loads((TESTS / "format-1" / "expected.json").read_bytes())


class Worker:
    def __init__(self, pid, port):
        self.process, self._url = psutil.Process(int(pid)), f"http://127.0.0.1:{port}"

    def send_request(self, method, path, **options):
        response = httpx.request(method, self._url + path, timeout=60, trust_env=False, **options)
        assert response.status_code == 200, response.text
        return response

    def fetch_serving_version(self):
        body = {"rows": EXPECTED["rows"]}
        response = self.send_request("POST", "/v1/models/ads/score", json=body).json()
        assert response["scores"] == pytest.approx(EXPECTED["fp32"], abs=1e-5)
        return response["version"]

    def wait_for_version(self, number):
        wait_until(lambda: self.fetch_serving_version() == number, timeout_seconds=30)

    def list_counter_files(self):
        paths = [mapping.path for mapping in self.process.memory_maps()]
        return {Path(path).name for path in paths if "/versions/ads/" in path}

    def has_exited(self):
        with suppress(psutil.NoSuchProcess):
            return self.process.status() == "zombie"
        return True

    def stop_process(self):
        self.process.terminate()
        wait_until(self.has_exited, timeout_seconds=30)


class PreforkServer:
    def __init__(self, process):
        self.process, self.workers = process, []

    def send_command(self, command):
        print(command, file=self.process.stdin, flush=True)

    def read_worker(self):
        self.workers.append(Worker(*self.process.stdout.readline().split()))
        return self.workers[-1]

    def fork_worker(self, command="fork"):
        self.send_command(command)
        return self.read_worker()


def publish_version(directory, number):
    model_directory = directory / "store" / "ads"
    shutil.copytree(BUNDLE, model_directory / ".staging").rename(model_directory / str(number))


@contextmanager
def start_server(directory, threads=1, poll_seconds=0.02):
    publish_version(directory, 1)
    script = TESTS / "support" / "prefork_server.py"
    with subprocess.Popen(
        [sys.executable, "-P", script, directory / "store", str(threads), str(poll_seconds)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(directory)},
    ) as process:
        server = PreforkServer(process)
        try:
            yield server
        finally:
            for worker in server.workers:
                with suppress(psutil.NoSuchProcess):
                    worker.process.kill()
            process.kill()


@pytest.mark.parametrize("threads", [1, 3])
def test_forked_workers_follow_store_and_exit(tmp_path, threads):
    with start_server(tmp_path, threads) as server:
        workers = [server.fork_worker(), server.fork_worker("fork-mounted")]
        for number in range(1, 4):  # version 3 unloads version 1, which the workers inherited
            if number > 1:
                publish_version(tmp_path, number)
            for worker in workers:
                worker.wait_for_version(number)
        for worker in [*workers, server.fork_worker("fork-mounted")]:
            worker.stop_process()


def test_first_request_to_mounted_app_uses_current_version(tmp_path):
    with start_server(tmp_path) as server:
        worker = server.fork_worker("fork-mounted")
        publish_version(tmp_path, 2)
        assert worker.fetch_serving_version() == 2


def test_fork_during_load_leaves_no_lock_held(tmp_path):
    with start_server(tmp_path) as server:
        server.send_command("fork-during-load")
        assert server.process.stdout.readline() == "waiting\n"
        publish_version(tmp_path, 2)
        worker = server.read_worker()
        publish_version(tmp_path, 3)
        worker.wait_for_version(3)


def test_forked_workers_write_separate_counter_files(tmp_path):
    # A fork during a poll inherits that thread's references, which keep the parent's file mapped.
    with start_server(tmp_path, poll_seconds=600) as server:
        for expected_index in "12":
            worker = server.fork_worker()
            worker.fetch_serving_version()
            assert worker.list_counter_files() == {expected_index}
        server.workers[0].stop_process()
        replacement = server.fork_worker()
        replacement.fetch_serving_version()
        assert replacement.list_counter_files() == {"1"}
        metrics = replacement.send_request("GET", "/metrics").text
        assert 'ctrserve_requests_total{code="200",model="ads",version="1"} 3.0' in metrics


def test_last_process_to_exit_removes_shared_directory(tmp_path):
    with start_server(tmp_path) as server:
        first, second = server.fork_worker(), server.fork_worker()
        assert first.fetch_serving_version() == second.fetch_serving_version() == 1
        (shared_directory,) = tmp_path.glob("ctrserve-server-*")
        first.stop_process()
        assert shared_directory.is_dir()
        server.process.stdin.close()
        assert server.process.wait(30) == 0
        assert shared_directory.is_dir()
        publish_version(tmp_path, 2)
        second.wait_for_version(2)
        second.stop_process()
        assert not shared_directory.exists()
