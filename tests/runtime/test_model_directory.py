"""The commands that change a model's directory, and what its readers then see."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from ctrserve import Scorer, export_run
from ctrserve.cli import main
from ctrserve.common.errors import UserError
from ctrserve.features.schema import Categorical, CategoryList, Schema
from ctrserve.runtime.memory_limits import check_memory_limit
from ctrserve.runtime.store.publishing import publish_version
from ctrserve.runtime.store.route_update import change_route
from ctrserve.runtime.store.stored_model import find_bundle
from tests.support.stores import BUNDLE, damage_bundle, export_bundle, write_bundle

TAGS = CategoryList(name="tags", size=5, max_length=2)


@pytest.fixture
def model(tmp_path):
    """A model's directory with the versions 1, 2 and 3."""
    for _ in range(3):
        export_bundle(tmp_path / "ads")
    return tmp_path / "ads"


@pytest.fixture
def run_route(model, capsys):
    """Return a function that returns the output of `route --json`, or its error message."""

    def run_route(options=""):
        exit_code = main(["route", str(model), "--json", *options.split()])
        captured = capsys.readouterr()
        return captured.err if exit_code else json.loads(captured.out)

    return run_route


def test_route_prints_roles_as_json(model, run_route):
    export_bundle(model, held=True)
    assert run_route() == {"live": 3, "versions": {"2": "previous", "3": "live", "4": "held"}}


@pytest.mark.parametrize(
    ("steps", "expected_live"),
    [
        ("--reject 3; --latest", 2),
        ("--pin 2; --reject 3; --latest", 2),
        ("--reject 3; export", 4),
        ("--reject 2", 3),
        ("--pin 2; --reject 2", 1),
        ("hold; --promote 4", 4),
        ("hold; --promote 4; --latest", 4),
        ("hold; --promote 4; export", 5),
        ("hold; --promote 4; export; --reject 5", 4),
        ("hold; --pin 4; hold; --promote 5; --reject 5", 4),
        ("--promote 1", 1),
        ("--promote 1; --latest", 3),
        ("--promote 1; export; --reject 4", 1),
        ("--pin 1; hold; --promote 4; --reject 4", 1),
        ("--pin 1; --reject 1 --promote 3", 3),
        ("--retire; export", None),
        ("--retire; --latest", 3),
        ("--retire; --reject 3; --latest", 2),
    ],
)
def test_commands_select_live_version(model, run_route, steps, expected_live):
    for step in steps.split("; "):
        if step.startswith("--"):
            assert "live" in run_route(step).keys()  # noqa: SIM118  (an error is a string)
        else:
            export_bundle(model, held=step == "hold")
    assert run_route()["live"] == expected_live


def test_reject_needs_no_live_version(model, run_route):
    shutil.rmtree(model)
    export_bundle(model, held=True)
    assert run_route("--reject 1") == {"live": None, "versions": {}}


def test_retire_rejects_store_root(model):
    with pytest.raises(UserError, match="has no versions"):
        change_route(model.parent, retire=True)


def test_rejection_is_permanent_and_ends_canary(model, run_route):
    assert run_route("--pin 2 --canary 3=10")["versions"]["3"] == "canary"
    assert "3" not in run_route("--reject 3")["versions"]
    for options in ("--pin 3", "--promote 3 --force", "--canary 3=1", "--shadow 3"):
        assert "version 3 is rejected" in run_route(options)
    (model / "route.json").write_text("")
    assert run_route()["live"] == 2
    (model / "route.json").write_text("{")
    assert "damaged" in run_route()
    assert run_route("--latest")["live"] == 2
    (model / "route.json").write_text("{}")  # as release 0.1 writes it
    assert run_route("--reject 2")["live"] == 1
    assert "add --promote N or --retire" in run_route("--reject 1")
    assert "has no version 9" in run_route("--reject 9")


@pytest.mark.parametrize("options", ["--pin 5", "--promote 5", "--canary 5=10"])
@pytest.mark.parametrize(
    ("features", "expected_message"),
    [
        ((TAGS, Categorical(name="page", size=5)), 'requires the new feature "page"'),
        ((replace(TAGS, separator="|"),), 'separator of "tags" changes from "," to "|"'),
    ],
)
def test_route_rejects_version_that_clients_cannot_use(
    model, run_route, options, features, expected_message
):
    export_bundle(model, schema=Schema(features=(TAGS,)))
    export_bundle(model, schema=Schema(features=features), held=True)
    assert expected_message in run_route(options)
    assert run_route()["versions"]["5"] == "held"
    assert run_route(f"{options} --force")["versions"]["5"] != "held"


def test_model_directory_stands_for_live_version(model, run_route, caplog):
    export_bundle(model, held=True)
    run_route("--pin 2")
    assert Scorer(model).path == model / "2"
    damage_bundle(model / "2")
    assert find_bundle(model) == model / "1"
    assert "checksum does not match" in caplog.text
    run_route("--retire")
    with pytest.raises(UserError, match="no live version: it is retired"):
        Scorer(model)
    assert find_bundle(model / "3") == model / "3"


def test_rollback_holds_in_copy_of_version_directories(model, run_route, tmp_path):
    run_route("--pin 1")
    export_bundle(model)
    copy = shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns("[rh]*.json"))
    assert find_bundle(copy).name == "1"
    shutil.copytree(model / "3", copy / "7")
    assert find_bundle(copy).name == "7"


@pytest.mark.parametrize(
    ("route_text", "expected_versions"),
    [
        (None, {"2": "held", "3": "previous", "4": "live"}),
        ('{"pin":1,"replaced":4}', {"1": "live", "2": "held", "4": "previous"}),
        (
            '{"pin":2,"replaced":1,"canary":4,"canary_percent":5.0,"shadow":3}',
            {"1": "previous", "2": "live", "3": "shadow", "4": "canary"},
        ),
    ],
)
def test_store_of_release_0_1_keeps_its_roles(model, run_route, route_text, expected_versions):
    shutil.rmtree(model)
    for number in "134":
        shutil.copytree(BUNDLE, model / number)
    write_bundle(model / "2", held=True)
    if route_text:
        (model / "route.json").write_text(route_text)
    assert run_route()["versions"] == expected_versions


def test_version_number_is_never_reused(model):
    shutil.rmtree(model / "3")
    assert export_bundle(model) == 4
    assert export_bundle(model, version=20260101) == 20260101
    for path in model.glob("[0-9]*"):
        shutil.rmtree(path)
    assert export_bundle(model) == 20260102


def test_concurrent_commands_lose_no_update(model, run_route):
    bundles = [write_bundle(model / f".new-{index}") for index in range(4)]
    with ThreadPoolExecutor(6) as executor:
        futures = [executor.submit(publish_version, bundle, model) for bundle in bundles]
        futures += [executor.submit(change_route, model, reject=number) for number in (2, 3)]
    assert all(future.result() for future in futures)
    history = json.loads((model / "history.json").read_text())
    assert (len(history["digests"]), history["route"]["rejected"]) == (7, [2, 3])


def test_export_publishes_requested_version(ads_run, tmp_path, capsys):
    ads_run.save(tmp_path / "run")
    model = tmp_path / "store" / "ads"
    assert main(["export", str(tmp_path / "run"), "--out", str(model), "--version", "7"]) == 0
    assert capsys.readouterr().out == f"{model / '7'}\n"
    shutil.rmtree(model / "7")
    for version in (7, 5, 0, -1, 10**18, True, "8"):
        with pytest.raises(UserError, match="version must be"):
            export_run(ads_run, model, version=version)


@pytest.mark.parametrize(
    ("cgroup", "limit_path", "statistics"),
    [
        ("0::/a/b", "a/memory.max", "anon {}\nshmem 0\nfile 999999999"),
        ("4:memory:/a", "memory/a/memory.limit_in_bytes", "rss 1\ntotal_rss {}\ntotal_shmem 0"),
    ],
)
def test_memory_check_follows_cgroup_limit(tmp_path, cgroup, limit_path, statistics):
    mib, path = 2**20, tmp_path / "sys/fs/cgroup" / limit_path
    for directory in (path.parent, tmp_path / "proc/self"):
        directory.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(cgroup)
    path.write_text(str(1000 * mib))
    path.with_name("memory.stat").write_text(statistics.format(400 * mib))
    check_memory_limit(500 * mib, 50 * mib, tmp_path)
    with pytest.raises(UserError, match="memory limit of 1,000 MiB"):
        check_memory_limit(500 * mib, 100 * mib, tmp_path)
    path.write_text("max")
    check_memory_limit(5000 * mib, 0, tmp_path)
