"""Validate each deployment file with the program that consumes it, if that is installed."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import yaml
from packaging.requirements import Requirement

from ctrserve.service.settings import Settings
from tests.support.ads import make_ad_rows
from tests.support.servers import Server, run_ctrserve, wait_until
from tests.support.stack import (
    DEPLOY,
    ROOT,
    fetch_status,
    find_free_port,
    require_program,
    run_prometheus,
    run_proxy,
)

API_KEY = "s3cret"
ENVIRONMENT_VARIABLES = {f"CTRSERVE_{name.upper()}" for name in Settings.model_fields} | {
    "CTRSERVE_STORE"
}


def run_command(*command, env=None, **options):
    environment = os.environ | (env or {})
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=environment, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def load_compose_services(*options, env=None):
    text = run_command(
        require_program("docker-compose"), *options, "config", "--format=json", env=env
    )
    return json.loads(text)["services"]


@contextmanager
def generate_traffic(url, client_count=4):
    """Send requests without retries, and yield a live counter of status codes and exceptions."""
    outcomes, stop_event, lock = Counter(), threading.Event(), threading.Lock()
    body = json.dumps({"rows": make_ad_rows(200)})

    def send_requests():
        with httpx.Client(trust_env=False, timeout=60, headers={"x-api-key": API_KEY}) as client:
            while not stop_event.wait(0.005):
                try:
                    outcome = client.post(f"{url}/v1/models/ads/score", content=body).status_code
                except httpx.TransportError as error:
                    outcome = repr(error)
                with lock:
                    outcomes[outcome] += 1

    with ThreadPoolExecutor(client_count) as pool:
        for _ in range(client_count):
            pool.submit(send_requests)
        try:
            yield outcomes
        finally:
            stop_event.set()


def test_restarting_or_killing_each_replica_under_load_loses_no_request(ads_store, tmp_path):
    require_program("haproxy")
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    drain_seconds = services["replica-1"]["environment"]["CTRSERVE_DRAIN_SECONDS"]
    with ExitStack() as stack:

        def start_replica(port):
            return stack.enter_context(
                Server(ads_store, "--port", port, "--drain-seconds", drain_seconds)
            )

        def wait_for_traffic(replica):
            wait_until(lambda: replica.fetch_metric("requests_total", code=200) > 20)

        replicas = [start_replica(0), start_replica(0)]
        url = stack.enter_context(run_proxy(tmp_path, [replica.port for replica in replicas]))
        assert fetch_status(f"{url}/metrics") == 404
        with generate_traffic(url) as outcomes:
            for index, replica in enumerate(replicas):
                wait_for_traffic(replica)
                replica.process.send_signal(signal.SIGTERM)
                assert replica.process.wait(30) == 0
                replicas[index] = start_replica(replica.port)
                wait_for_traffic(replicas[index])
            (worker,) = replicas[0].list_workers()
            worker.suspend()  # guarantees in-flight requests when it is killed
            initial_request_count = replicas[1].fetch_metric("requests_total", code=200)
            wait_until(
                lambda: (
                    replicas[1].fetch_metric("requests_total", code=200)
                    > initial_request_count + 10
                )
            )
            worker.kill()
        assert set(outcomes) == {200}


def test_dashboard_queries_and_rules_return_data(ads_store, ads_server, tmp_path):
    require_program("prometheus")
    dashboard = json.loads((DEPLOY / "grafana" / "dashboards" / "ctrserve.json").read_text())
    rules = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())["groups"][0]["rules"]
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += set(re.findall(r"ctrserve[_:][\w:]+", " ".join(rule["expr"] for rule in rules)))
    with (
        Server(ads_store, "--api-key", API_KEY) as second_server,
        run_prometheus(tmp_path, [ads_server.port, second_server.port], API_KEY) as url,
        generate_traffic(second_server.url, client_count=1),
    ):

        def query_values(query):
            query = query.replace("$model", ".+").replace("$__rate_interval", "20s")
            response = httpx.get(f"{url}/api/v1/query", params={"query": query}, trust_env=False)
            assert response.status_code == 200, response.text
            return [float(series["value"][1]) for series in response.json()["data"]["result"]]

        wait_until(
            lambda: query_values("up") == [1, 1] and query_values("ctrserve:mean_score:rate5m")
        )
        for query in queries:
            assert wait_until(lambda query=query: any(map(math.isfinite, query_values(query))), 20)


def test_alert_rules_pass_promtool_tests():
    run_command(require_program("promtool"), "check", "config", "deploy/prometheus/prometheus.yml")
    run_command(require_program("promtool"), "test", "rules", "deploy/prometheus/alerts.test.yml")
    rules, tests = (
        (DEPLOY / "prometheus" / f"alerts{suffix}.yml").read_text() for suffix in ("", ".test")
    )
    assert all(name in tests for name in re.findall(r"alert: (\w+)", rules))


def test_compose_services_use_valid_ports_mounts_and_targets():
    services = load_compose_services("--profile=*")
    assert set(services) - set(load_compose_services()) == {"replica-gpu", "loadtest"}
    targets = re.findall(r"^FROM runtime AS (\w+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        bind_sources = [
            volume["source"] for volume in service["volumes"] if volume["type"] == "bind"
        ]
        assert all((ROOT / source).exists() for source in bind_sources)
        if "build" in service:
            assert service["build"]["target"] in targets
            assert set(service.get("environment", [])) <= ENVIRONMENT_VARIABLES


def test_compose_grace_period_covers_shutdown_and_prometheus_gets_api_key():
    services = load_compose_services(env={"CTRSERVE_API_KEY": API_KEY})
    replica = services["replica-1"]
    drain_seconds = float(replica["environment"]["CTRSERVE_DRAIN_SECONDS"])
    grace_seconds = float(replica["stop_grace_period"].removesuffix("s"))
    assert grace_seconds > drain_seconds + Settings().shutdown_seconds + 1
    assert services["prometheus"]["environment"] == {"CTRSERVE_API_KEY": API_KEY}


def test_compose_override_mounts_custom_store(tmp_path):
    files = "--file=docker-compose.yml", "--file=deploy/compose.store.yml"
    services = load_compose_services(*files, env={"STORE": str(tmp_path)})
    assert "demo" not in services
    for replica in (services["replica-1"], services["replica-2"]):
        mounts = {volume["target"]: volume["source"] for volume in replica["volumes"]}
        assert mounts[replica["environment"]["CTRSERVE_STORE"]] == str(tmp_path)


def test_demo_job_preserves_existing_demo_store(tmp_path):
    (tmp_path / "store" / "demo" / "1").mkdir(parents=True)
    result = run_ctrserve("demo", "--out", tmp_path)
    assert (result.returncode, result.stdout.strip()) == (0, str(tmp_path / "store"))
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_kubernetes_manifests_match_schemas(tmp_path):
    manifest_path = tmp_path / "all.yaml"
    manifest_path.write_text(
        run_command(require_program("kustomize"), "build", "deploy/kubernetes")
    )
    report = run_command(require_program("kubernetes-validate"), "--strict", manifest_path)
    assert report.count("passed") == len(list((DEPLOY / "kubernetes").glob("*.yaml"))) - 1


def test_kubernetes_monitoring_matches_deployment(tmp_path):
    """Kubernetes has no PodMonitor schema, and Debian's promtool has no Kubernetes discovery."""
    deployment, monitor, config = (
        yaml.safe_load((DEPLOY / "kubernetes" / name).read_text())
        for name in (
            "deployment.yaml",
            "monitoring/pod-monitor.yaml",
            "monitoring/scrape-config.yml",
        )
    )
    template = deployment["spec"]["template"]
    labels, (container,) = template["metadata"]["labels"], template["spec"]["containers"]
    (variable,) = (entry for entry in container["env"] if entry["name"] == "CTRSERVE_API_KEY")
    secret, (port,) = variable["valueFrom"]["secretKeyRef"], container["ports"]
    prometheus = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    job_name = prometheus["scrape_configs"][0]["job_name"]

    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert monitor["spec"]["selector"] == {"matchLabels": labels}
    assert labels[monitor["spec"]["jobLabel"]] == job_name
    assert endpoint["port"] == port["name"]
    assert endpoint["authorization"]["credentials"] == {key: secret[key] for key in ("name", "key")}

    (job,) = config["scrape_configs"]
    (discovery,) = job.pop("kubernetes_sd_configs")
    assert [selector["label"] for selector in discovery["selectors"]] == [
        f"{name}={value}" for name, value in labels.items()
    ]
    assert job["job_name"] == job_name
    assert job["authorization"]["credentials_file"] == f"/etc/{secret['name']}/{secret['key']}"
    config_path = tmp_path / "prometheus.yml"
    config_path.write_text(yaml.safe_dump(config))
    run_command(require_program("promtool"), "check", "config", "--syntax-only", config_path)


def test_pod_spec_matches_server_settings_and_probes(ads_server):
    deployment = yaml.safe_load((DEPLOY / "kubernetes" / "deployment.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert set(variables) <= ENVIRONMENT_VARIABLES
    drain_seconds = float(variables["CTRSERVE_DRAIN_SECONDS"])
    assert pod["terminationGracePeriodSeconds"] > drain_seconds + Settings().shutdown_seconds + 1
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert fetch_status(ads_server.url + container[probe]["httpGet"]["path"]) == 200


@pytest.mark.parametrize("image", ["cpu", "cuda", "train"])
def test_lock_file_satisfies_requirements(image):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lock = (DEPLOY / "locks" / f"{image}.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", lock, re.MULTILINE))
    platform = {
        "sys_platform": "linux",
        "platform_machine": "x86_64" if image == "cuda" else "other",
    }
    for text in project["dependencies"] + project["optional-dependencies"].get(image, []):
        requirement = Requirement(text)
        if requirement.marker is None or requirement.marker.evaluate(platform):
            assert pins.get(requirement.name, "0") in requirement.specifier, (
                "run deploy/locks/update.sh"
            )
    assert any(re.search("nvidia|gpu|cuda", name) for name in pins) == (image == "cuda")
    assert ("torch" in pins) == (image == "train")


def test_cuda_image_searches_for_the_driver_where_gke_mounts_it():
    stage = (ROOT / "Dockerfile").read_text().partition(" AS cuda\n")[2].partition("\nFROM ")[0]
    (search_path,) = re.findall(r"^ENV .*\bLD_LIBRARY_PATH=(\S+)", stage, re.MULTILINE)
    assert "/usr/local/nvidia/lib64" in search_path.split(":")


def test_image_precompiles_every_server_kernel(ads_store, tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    run_command(sys.executable, "deploy/image/compile_kernels.py", env=cache)
    compiled = set(tmp_path.rglob("*.nbc"))
    assert compiled
    with Server(ads_store, env=cache) as server:
        server.fetch_scores("ads", {"rows": make_ad_rows(3)})
    assert set(tmp_path.rglob("*.nbc")) == compiled


def test_health_check_reports_server_availability(ads_server):
    command = [sys.executable, "-I", "-S", DEPLOY / "image" / "healthcheck.py"]
    for port, expected_exit_code in [(ads_server.port, 0), (find_free_port(), 1)]:
        result = subprocess.run(command, env={"CTRSERVE_PORT": str(port)}, capture_output=True)
        assert result.returncode == expected_exit_code
