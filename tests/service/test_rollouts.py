"""Live updates of the real server, with clients sending requests throughout."""

import os
import shutil
import threading
from collections import Counter
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

from ctrserve import export_run
from ctrserve.features.schema import Categorical
from ctrserve.runtime.store.route_update import change_route
from tests.support.ads import FEATURES, make_ad_rows, make_ad_run
from tests.support.servers import Server, run_ctrserve, wait_until

EXTENDED_FEATURES = (*FEATURES, Categorical(name="page", size=5))
REDUCED_FEATURES = tuple(feature for feature in FEATURES if feature.name != "tags")
ROWS = make_ad_rows(5, features=EXTENDED_FEATURES)


def select_columns(features):
    return [{feature.column: row[feature.column] for feature in features} for row in ROWS]


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """Bundles by name, in order of export, each with its scores for `ROWS`."""
    directory, bundles_by_name = tmp_path_factory.mktemp("bundles"), {}
    features = {
        "a": FEATURES,
        "b": FEATURES,
        "extended": EXTENDED_FEATURES,
        "reduced": REDUCED_FEATURES,
    }
    for seed, name in enumerate(features):
        run = make_ad_run(seed, features[name], kind="dnn", embedding_dim=16)
        bundle = export_run(run, directory / name, hold=name == "extended")
        bundles_by_name[name] = bundle, run.score(select_columns(features[name]))
    return bundles_by_name


class Rollout:
    def __init__(self, store, bundles):
        self.model, self._bundles = store / "ads", bundles
        self.expected_scores, self.rows = {}, select_columns(FEATURES)

    def publish_bundle(self, name, number):
        bundle, self.expected_scores[number] = self._bundles[name]
        shutil.copytree(bundle, self.model / ".staged").rename(self.model / str(number))

    def fetch_serving_version(self, client):
        response = client.post("/v1/models/ads/score", json={"rows": self.rows})
        assert response.status_code == 200, response.text
        number = response.json()["version"]
        np.testing.assert_allclose(
            response.json()["scores"], self.expected_scores[number], atol=1e-5
        )
        return number

    @contextmanager
    def generate_load(self, server):
        """Check each response against its version's scores. Yield response counts by version."""
        response_counts, failures, stop = Counter(), [], threading.Event()

        def send_requests():
            try:
                with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client:
                    while not stop.wait(0.002):
                        response_counts[self.fetch_serving_version(client)] += 1
            except Exception as error:
                failures.append(error)

        threads = [threading.Thread(target=send_requests) for _ in range(3)]
        for thread in threads:
            thread.start()
        try:
            yield response_counts
        finally:
            stop.set()
            for thread in threads:
                thread.join()
            assert not failures


@pytest.fixture
def rollout(bundles, tmp_path):
    rollout = Rollout(tmp_path / "store", bundles)
    rollout.publish_bundle("a", 1)
    return rollout


def test_server_loads_new_versions_and_unloads_old_versions(rollout):
    with (
        Server(rollout.model.parent, "--workers", 2) as server,
        rollout.generate_load(server) as response_counts,
    ):
        for number in range(2, 7):
            rollout.publish_bundle("ab"[number % 2], number)
            wait_until(lambda number=number: response_counts[number])
        wait_until(
            lambda: (
                sum("6" in entry["versions"] for entry in server.find_log_entries("serving")) == 2
            )
        )
        assert server.fetch_roles("ads") == {5: "previous", 6: "live"}
        assert server.post("ads", {"rows": []}, version=4).status_code == 404
        for worker in server.list_workers():
            wait_until(
                lambda worker=worker: (
                    sum("vocabulary.npy" in mapping.path for mapping in worker.memory_maps()) == 2
                )
            )
        shutil.copytree(rollout.model, rollout.model.parent / "other")
        wait_until(lambda: server.post("other", {"rows": []}).status_code == 200)


def test_feature_rollout_rollback_and_removal_reject_no_request(rollout):
    with Server(rollout.model.parent) as server, rollout.generate_load(server) as response_counts:
        rollout.publish_bundle("extended", 2)
        change_route(rollout.model, canary=(2, 100), force=True)
        wait_until(lambda: server.fetch_roles("ads") == {1: "live", 2: "canary"})
        assert rollout.fetch_serving_version(server.client) == 1  # it lacks the canary's feature
        assert server.fetch_metric("canary_fallbacks_total", version=2) > 0
        rollout.rows = select_columns(EXTENDED_FEATURES)
        change_route(rollout.model, canary=(2, 30), force=True)
        wait_until(lambda: rollout.fetch_serving_version(server.client) == 1)
        canary_fraction = np.mean(
            [rollout.fetch_serving_version(server.client) == 2 for _ in range(300)]
        )
        assert 0.15 < canary_fraction < 0.45
        change_route(rollout.model, pin=2, force=True)
        wait_until(lambda: server.fetch_roles("ads") == {1: "previous", 2: "live"})
        change_route(rollout.model, pin=1, shadow=2)
        wait_until(
            lambda: server.fetch_metric("shadow_requests_total", version=2, outcome="scored")
        )
        assert rollout.fetch_serving_version(server.client) == 1
        rollout.publish_bundle("reduced", 3)
        change_route(rollout.model, latest=True)
        wait_until(lambda: response_counts[3])
        rollout.rows = select_columns(REDUCED_FEATURES)
        assert rollout.fetch_serving_version(server.client) == 3


def test_server_accepts_new_input_name_before_next_poll(rollout):
    with Server(rollout.model.parent, "--poll-seconds", 3600, "--ignore", "trace,x") as server:
        body = {"rows": [row | {"trace": 1} for row in ROWS]}
        assert server.post("ads", body).status_code == 422
        rollout.publish_bundle("extended", 2)
        assert server.post("ads", body).json()["version"] == 1


def test_invalid_version_does_not_replace_live_version(rollout, bundles):
    source, model = bundles["b"][0], rollout.model
    for number in "2345":
        shutil.copytree(source, model / number)
    (model / "2" / "model.weights").unlink()
    os.truncate(model / "3" / "vocabulary.npy", 200)
    manifest = (source / "manifest.json").read_text()
    (model / "4" / "manifest.json").write_text(manifest.replace('"format": 2', '"format": 3'))
    (model / "5" / "manifest.json").write_text(manifest.replace('"shift": 10', '"shift": 11'))
    (model / "6").mkdir()
    with Server(model.parent) as server, rollout.generate_load(server) as response_counts:
        causes = {
            entry["version"]: entry["cause"] for entry in server.find_log_entries("cannot load")
        }
        expected_causes = {
            2: "incomplete",
            3: "checksum",
            4: "upgrade",
            5: "has changed",
            6: "no manifest",
        }
        assert all(text in causes[number] for number, text in expected_causes.items())
        assert server.fetch_metric("load_failures_total") == 5
        assert server.fetch_roles("ads") == {1: "live"}
        rollout.expected_scores[2] = bundles["b"][1]
        shutil.copy(source / "model.weights", model / "2")  # completes a slow copy
        wait_until(lambda: response_counts[2])


def test_corrupting_live_bundle_changes_no_score_in_replacement_worker(rollout, bundles):
    live = rollout.model / "1"
    with Server(rollout.model.parent) as server:
        with rollout.generate_load(server) as response_counts:
            for corrupt_bundle in (
                lambda: shutil.copytree(bundles["b"][0], live, dirs_exist_ok=True),
                lambda: [os.truncate(path, 0) for path in live.iterdir()],
                lambda: shutil.rmtree(live),
            ):
                corrupt_bundle()
                wait_until(lambda min_count=response_counts[1] + 60: response_counts[1] > min_count)
        assert server.fetch_metric("worker_starts_total") == 1
        server.list_workers()[0].kill()
        wait_until(lambda: server.find_log_entries("serving")[1:] and is_ready(server))
        assert rollout.fetch_serving_version(server.client) == 1


def test_rollback_survives_corrupt_route_and_deleted_version_is_unloaded(rollout):
    rollout.publish_bundle("b", 2)
    change_route(rollout.model, pin=1)
    with Server(rollout.model.parent) as server:
        (rollout.model / "route.json").write_text('{"pin": 1,}')
        server.list_workers()[0].kill()
        wait_until(lambda: server.find_log_entries("serving")[1:] and is_ready(server))
        assert rollout.fetch_serving_version(server.client) == 1
        assert (
            "route.json is damaged"
            in run_ctrserve("serve", rollout.model.parent, "--port", 0).stderr
        )
        shutil.rmtree(rollout.model / "2")
        change_route(rollout.model, latest=True)
        wait_until(lambda: server.fetch_roles("ads") == {1: "live"})


def is_ready(server):
    try:
        return server.client.get("/readyz").status_code == 200
    except httpx.TransportError:
        return False


def test_server_waits_on_empty_store_and_rejects_invalid_store(bundles, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    with Server(store) as server:
        assert [server.client.get(path).status_code for path in ("/healthz", "/readyz")] == [
            200,
            503,
        ]
        Rollout(store, bundles).publish_bundle("a", 1)
        wait_until(lambda: is_ready(server))
    (store / "ads" / "1" / "model.onnx").write_text("")
    causes = {
        store: "checksum",
        store / "ads": "give the store itself",
        store / "no": "not a directory",
    }
    for path, cause in causes.items():
        result = run_ctrserve("serve", path, "--port", 0, "--workers", 1)
        assert result.returncode == 1
        assert cause in result.stderr.splitlines()[-1]
