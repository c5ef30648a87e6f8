"""Run the compose file's proxy and Prometheus on loopback, with their deployed configuration."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.servers import wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def require_program(name):
    return shutil.which(name) or pytest.skip(f"needs the program {name}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch_status(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code


def _read_loopback_config(path, ports):
    text = path.read_text()
    for replica_number, port in enumerate(ports, 1):
        assert f"replica-{replica_number}:8000" in text
        text = text.replace(f"replica-{replica_number}:8000", f"127.0.0.1:{port}")
    return text


@contextmanager
def _run_process(command, readiness_url, env=None):
    with subprocess.Popen(list(map(str, command)), env=env) as process:
        try:
            wait_until(lambda: process.poll() is not None or fetch_status(readiness_url) == 200)
            assert process.poll() is None
            yield
        finally:
            process.kill()


@contextmanager
def run_proxy(directory, replica_ports):
    port, config = find_free_port(), directory / "haproxy.cfg"
    text = _read_loopback_config(DEPLOY / "haproxy" / "haproxy.cfg", replica_ports)
    assert "bind :8000" in text
    config.write_text(text.replace("bind :8000", f"bind 127.0.0.1:{port}"))
    url = f"http://127.0.0.1:{port}"
    with _run_process([require_program("haproxy"), "-f", config], f"{url}/readyz"):
        yield url


@contextmanager
def run_prometheus(directory, replica_ports, api_key):
    config = yaml.safe_load(
        _read_loopback_config(DEPLOY / "prometheus" / "prometheus.yml", replica_ports)
    )
    config["global"] = dict.fromkeys(config["global"], "1s")
    del config["scrape_configs"][0]["dns_sd_configs"]  # only Docker's DNS resolves the name
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    for name in ("alerts.yml", "start.sh"):
        shutil.copy(DEPLOY / "prometheus" / name, directory)
    address = f"127.0.0.1:{find_free_port()}"
    command = [
        "sh",
        directory / "start.sh",
        f"--storage.tsdb.path={directory / 'series'}",
        f"--web.listen-address={address}",
    ]
    env = os.environ | {"CTRSERVE_API_KEY": api_key, "TMPDIR": str(directory)}
    with _run_process(command, f"http://{address}/-/ready", env):
        yield f"http://{address}"
