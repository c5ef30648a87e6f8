"""The real `ctrserve` command, run as users run it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

CTRSERVE_COMMAND = [sys.executable, "-m", "ctrserve"]


def run_ctrserve(*arguments, **options):
    command = [*CTRSERVE_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s: {condition}"
        time.sleep(0.02)
    return result


class Server:
    """`ctrserve serve` on a free loopback port, as a context manager."""

    def __init__(self, store, *options, env=None, command=CTRSERVE_COMMAND):
        arguments = [store, "--port", 0, "--workers", 1, "--poll-seconds", 0.05]
        # The expected wait depends on the machine's load, which must not cause a 429.
        arguments += ["--max-queue-ms", 60_000, *options]
        self._command = [*command, "serve", *map(str, arguments)]
        self._env = os.environ | (env or {})

    def __enter__(self):
        self._log_file = tempfile.TemporaryFile()
        self.client = httpx.Client(timeout=60, trust_env=False)
        self.process = subprocess.Popen(self._command, stderr=self._log_file, env=self._env)
        try:
            wait_until(
                lambda: self.find_log_entries("listening") or self.process.poll() is not None, 180
            )
            assert self.process.poll() is None, self.read_log()
        except BaseException:
            self.__exit__()
            raise
        self.url = self.client.base_url = self.find_log_entries("listening")[0]["url"]
        self.port = urlsplit(self.url).port
        return self

    def __exit__(self, *_error):
        self.client.close()
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._log_file.close()

    def read_log(self):
        return os.pread(self._log_file.fileno(), 2**24, 0).decode()

    def find_log_entries(self, message):
        lines = [line for line in self.read_log().split("\n")[:-1] if line.startswith("{")]
        return [entry for entry in map(json.loads, lines) if entry["message"] == message]

    def list_workers(self):
        children = psutil.Process(self.process.pid).children()
        device_pids = self.list_device_pids()
        return [
            child
            for child in children
            if child.pid not in device_pids
            and child.status() != "zombie"
            and "spawn_main" in str(child.cmdline())
        ]

    def list_device_pids(self):
        """Return the id of every device process that has been started, the oldest first."""
        return [entry["process"] for entry in self.find_log_entries("starting a device process")]

    def post(self, model, body, version=None, **options):
        path = f"/v1/models/{model}" + (f"/versions/{version}" if version else "")
        content = body if isinstance(body, bytes) else json.dumps(body)
        return self.client.post(f"{path}/score", content=content, **options)

    def fetch_scores(self, model, body, version=None):
        response = self.post(model, body, version)
        assert response.status_code == 200, response.text
        return response.json()["scores"]

    def fetch_roles(self, model):
        versions = self.client.get(f"/v1/models/{model}").json().get("by_version", [])
        return {version["version"]: version["role"] for version in versions}

    def fetch_metric(self, name, **labels):
        """Return the sum of the samples of `ctrserve_NAME` that have these labels."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        expected_labels = {key: str(value) for key, value in labels.items()}.items()
        samples = [
            sample
            for family in families
            for sample in family.samples
            if sample.name == f"ctrserve_{name}"
        ]
        assert samples, f"no metric {name}"
        return sum(sample.value for sample in samples if expected_labels <= sample.labels.items())

    def post_simultaneously(self, model, bodies):
        """Return each body's status and response. The single worker reads them all at once."""
        (worker,) = self.list_workers()
        path = f"/v1/models/{model}/score"
        key_header = f"x-api-key: {self.client.headers.get('x-api-key')}"
        with ExitStack() as stack:
            connections = [stack.enter_context(self.connect()) for _ in bodies]
            streams = [stack.enter_context(connection.makefile("rb")) for connection in connections]
            for connection, stream in zip(connections, streams, strict=True):
                # A first request makes the worker accept the connection.
                connection.sendall(build_raw_request(path, {"rows": []}, key_header))
                read_response(stream)
            worker.suspend()
            try:
                wait_until(lambda: worker.status() == "stopped")
                for connection, body in zip(connections, bodies, strict=True):
                    connection.sendall(build_raw_request(path, body, key_header))
            finally:
                worker.resume()
            return [read_response(stream) for stream in streams]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)


def build_raw_request(path, body, *headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", "host: test", f"content-length: {len(content)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + content


def read_response(stream):
    """Return the status and JSON body of the next response in a socket's `makefile("rb")`."""
    status = int(stream.readline().split()[1])
    headers = dict(line.lower().split(b":", 1) for line in iter(stream.readline, b"\r\n"))
    return status, json.loads(stream.read(int(headers[b"content-length"])))
