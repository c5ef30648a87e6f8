"""Real servers that follow a store through commands, faults of the store and faults of a version."""

import asyncio
import json
import os
import random
import shutil
import signal
from contextlib import ExitStack

import httpx
import pytest

from ctrserve import create_app
from ctrserve.cli import main
from ctrserve.runtime.store.route_update import change_route
from tests.support.servers import Server, wait_until
from tests.support.stores import BUNDLE, RandomOperator, export_bundle

BODY = {"rows": json.loads((BUNDLE / "sample.json").read_text())["rows"][:1]}


@pytest.fixture
def model(tmp_path):
    export_bundle(tmp_path / "store" / "ads")
    return tmp_path / "store" / "ads"


def test_two_replicas_serve_what_route_prints(model, capsys):
    rng = random.Random(0)
    operator = RandomOperator(model, rng)
    actions = [*RandomOperator.ACTIONS, *RandomOperator.ACTIONS, "export", "hold", "restart"] * 2
    rng.shuffle(actions)
    with ExitStack() as first_stack, ExitStack() as second_stack:
        stacks = [first_stack, second_stack]
        replicas = [stack.enter_context(Server(model.parent)) for stack in stacks]
        for action in ["export", "hold", *actions]:
            if action == "restart":
                stacks[0].close()
                stacks, replicas = stacks[::-1], [replicas[1]]
                replicas.append(stacks[1].enter_context(Server(model.parent)))
            else:
                operator.apply_action(action)
            assert main(["route", str(model), "--json"]) == 0
            printed = json.loads(capsys.readouterr().out)
            roles = {int(number): role for number, role in printed["versions"].items()}
            for replica in replicas:
                wait_until(lambda r=replica, roles=roles: r.fetch_roles("ads") == roles)
                for _ in range(4):
                    number = replica.post("ads", BODY).json()["version"]
                    assert number == printed["live"] or roles[number] == "canary"
                for number in operator.rejected_numbers:
                    assert replica.post("ads", BODY, version=number).status_code == 404


def test_server_survives_removed_temporary_directory_and_hung_store(model, tmp_path):
    (tmp_path / "tmp").mkdir()
    with Server(model.parent, "--threads", 2, env={"TMPDIR": str(tmp_path / "tmp")}) as server:
        server.fetch_scores("ads", BODY)
        (directory,) = (tmp_path / "tmp").glob("ctrserve-server-*")
        directory.rename(tmp_path / "removed")
        shutil.rmtree(tmp_path / "removed")
        server.fetch_scores("ads", BODY)
        export_bundle(model)
        wait_until(lambda: server.fetch_roles("ads") == {1: "previous", 2: "live"})
        assert server.fetch_metric("requests_total", version=1, code=200) == 2
        (worker,) = server.list_workers()
        wait_until(lambda: list_thread_priorities(worker) == {worker.nice()})

        os.mkfifo(model / "fifo")
        (model / "fifo").replace(model / "route.json")  # a read blocks, as on a lost mount
        wait_until(lambda: server.fetch_metric("store_staleness_seconds") > 1)
        assert server.post("ads", {"rows": [{"unknown": 1}]}).status_code == 422
        assert server.post("ads", BODY).json()["version"] == 2
        assert server.client.get("/readyz").status_code == 200

        worker.kill()
        assert wait_until(lambda: try_fetch_version(server), 180) == 2
        assert server.fetch_metric("store_staleness_seconds") > 1
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
    assert not directory.exists()


def list_thread_priorities(process):
    try:
        return {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in process.threads()}
    except ProcessLookupError:  # a thread has exited
        return None


def try_fetch_version(server):
    try:
        return server.post("ads", BODY).json()["version"]
    except httpx.TransportError:
        return None


def test_only_versions_that_receive_traffic_decide_health(model):
    export_bundle(model, held=True)
    change_route(model, shadow=2)

    def fail_scoring(*_arguments):
        raise RuntimeError

    app = create_app(model.parent, poll_seconds=0.02)

    async def wait_for_response(client, path, condition):
        async with asyncio.timeout(60):
            while not condition(await client.get(path)):
                await asyncio.sleep(0.02)

    async def check_health():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://t"
        ) as client:
            manager = app.state.get_handler().model_manager
            manager.get_watcher("ads").model.shadow.scorer.compute_logits = fail_scoring
            assert (await client.post("/v1/models/ads/score", json=BODY)).status_code == 200
            await wait_for_response(
                client, "/metrics", lambda r: '"refused",version="2"} 1' in r.text
            )
            assert (await client.get("/healthz")).status_code == 200
            change_route(model, pin=2)
            await wait_for_response(client, "/healthz", lambda r: r.status_code == 503)
            change_route(model, reject=2)
            await wait_for_response(client, "/healthz", lambda r: r.status_code == 200)
            manager.close()

    asyncio.run(check_health())
