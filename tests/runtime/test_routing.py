"""The version policy, the `route` command, and counting CPUs."""

import os
import shutil

import pytest

from ctrserve.cli import main
from ctrserve.runtime.cpu_limits import count_usable_cpus
from ctrserve.runtime.store.roles import assign_roles
from ctrserve.runtime.store.routing import Route, read_route

HELD_BY_NUMBER = {1: False, 2: False, 3: False, 4: True}


@pytest.mark.parametrize(
    ("route", "unloadable_numbers", "expected_roles"),
    [
        (Route(), (), {2: "previous", 3: "live", 4: "held"}),
        (Route(), (3, 4), {1: "previous", 2: "live"}),
        (Route(), (1, 2, 3), {4: "held"}),
        (Route(pin=1, replaced=3), (), {1: "live", 3: "previous", 4: "held"}),
        (Route(pin=4, replaced=3), (4,), {2: "previous", 3: "live"}),
        (Route(pin=2), (2, 4), {1: "live"}),
        (Route(canary=4, shadow=1), (), {1: "shadow", 2: "previous", 3: "live", 4: "canary"}),
        (Route(pin=1, replaced=3), (1,), {4: "held"}),
        (Route(pin=2, replaced=3), (2,), {1: "live", 3: "previous", 4: "held"}),
        (Route(pin=4, replaced=1), (4,), {1: "live"}),
        (Route(promoted=(4,)), (), {3: "previous", 4: "live"}),
        (Route(promoted=(1,), skipped=(2, 3)), (), {1: "live", 4: "held"}),
        (Route(rejected=(3, 4), canary=4), (), {1: "previous", 2: "live"}),
        (Route(retired=True, pin=2), (), {}),
        (Route(canary=4, shadow=9), (4,), {2: "previous", 3: "live"}),
    ],
)
def test_assign_roles_follows_route(route, unloadable_numbers, expected_roles):
    assert (
        assign_roles(
            HELD_BY_NUMBER, route, lambda number: number not in unloadable_numbers
        ).map_versions()
        == expected_roles
    )


def test_assign_roles_does_not_load_old_versions():
    loaded_numbers = set()
    assign_roles(dict.fromkeys(range(100), False), Route(), lambda n: loaded_numbers.add(n) or True)
    assert loaded_numbers == {98, 99}


def test_route_command_validates_and_writes_route(ads_store, tmp_path, capsys):
    model = shutil.copytree(ads_store, tmp_path / "store") / "ads"
    for number in "23":
        shutil.copytree(model / "1", model / number)

    def run_route(*options):
        exit_code = main(["route", str(model), *options])
        captured = capsys.readouterr()
        return captured.err if exit_code else captured.out

    assert "version 3: canary (5% of requests)" in run_route("--pin", "2", "--canary", "3=5")
    assert "version 1: shadow" in run_route("--shadow", "1")
    expected_route = read_route(model)
    assert expected_route == Route(pin=2, replaced=3, canary=3, canary_percent=5, shadow=1)
    assert "has no version 7" in run_route("--pin", "7")
    assert "version 2 is live" in run_route("--canary", "2=50")
    (model / "1" / "sample.json").write_text("{}")
    assert "checksum" in run_route("--pin", "1")
    assert read_route(model) == expected_route
    (model / "route.json").write_text("{")
    assert "damaged" in run_route()
    assert (
        run_route("--latest")
        == "version 2: previous\nversion 3: live (the newest that is not held)\n"
    )


@pytest.mark.parametrize(
    ("cgroup", "files", "expected_count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "600000 100000"}, 3),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}, 2),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_cpu_count_follows_affinity_and_quota(cgroup, files, expected_count, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000", "../../../proc/self/cgroup": cgroup}
    for name, text in files.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert count_usable_cpus(tmp_path) == expected_count
