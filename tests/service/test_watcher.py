"""Following a store, refreshed directly, with a fake clock and sessions that are stubs."""

import asyncio
import os
import random
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ctrserve.common.errors import UserError
from ctrserve.runtime.store.bundle import read_manifest
from ctrserve.runtime.store.route_update import change_route
from ctrserve.runtime.store.stored_model import StoredModel
from ctrserve.service.errors import NotFoundError
from ctrserve.service.settings import Settings
from ctrserve.service.versions import (
    model_manager,
    model_scanner,
    model_snapshot,
    shared_directory,
    version_loader,
)
from tests.support.servers import wait_until
from tests.support.stores import BUNDLE, RandomOperator, damage_bundle, export_bundle, write_bundle

EXTENDED_SCHEMA = replace(read_manifest(BUNDLE).schema, ignored=("trace",))


class StubVersion:
    def __init__(self, _name, number, scorer, _counters_directory, _worker_index):
        self.number, self.scorer = number, scorer

    def set_ignored_names(self, names):
        self.ignored_names = names


class Harness:
    """One worker of a server of `store/ads`, whose loads verify real copies."""

    def __init__(self, directory):
        self.directory, self.model_directory = directory, directory / "store" / "ads"
        self.now, self.load_attempts, self.load_error = 0.0, [], None
        self.server_count = 0

    def start_server(self, **settings):
        """Start with an empty shared directory, as a new replica does. Return the roles."""
        self.server_count += 1
        self.root, self.settings = self.directory / f"tmp-{self.server_count}", Settings(**settings)
        return self.start_worker()

    def start_worker(self):
        self.manager = model_manager.ModelManager(
            self.model_directory.parent,
            self.settings,
            shared_directory.SharedDirectory(self.root),
            0,
        )
        self.manager.open()
        return self.get_roles()

    def create_scorer(self, copy, **_options):
        self.load_attempts.append(int(copy.name))
        if self.load_error:
            raise self.load_error
        return SimpleNamespace(manifest=read_manifest(copy), niceness=os.nice(0))

    @property
    def watcher(self):
        return self.manager.get_watcher("ads")

    @property
    def failure_count(self):
        return self.manager.counters.load_failures[0]

    def get_roles(self):
        model = self.manager.get_models().get("ads")
        return model.roles if model else {}

    def poll_store(self):
        self.manager._refresh_models()
        return self.get_roles()

    def settle_store(self):
        """Poll, then poll again when the changes have settled. Return the roles."""
        self.poll_store()
        self.now += 2
        return self.poll_store()

    def export(self, **fields):
        return export_bundle(self.model_directory, **fields)

    def route(self, **options):
        change_route(self.model_directory, **options)

    def delete_version(self, number):
        shutil.rmtree(self.model_directory / str(number))


@pytest.fixture
def harness(tmp_path, monkeypatch):
    """A harness that serves version 1, which was copied by hand."""
    harness = Harness(tmp_path)
    for module in (model_manager, model_scanner, version_loader):
        monkeypatch.setattr(module, "monotonic", lambda: harness.now)
    monkeypatch.setattr(model_manager.ModelManager, "_poll_store", lambda m: m._has_polled.set())
    monkeypatch.setattr(version_loader, "Scorer", harness.create_scorer)
    monkeypatch.setattr(version_loader, "LoadedVersion", StubVersion)
    shutil.copytree(BUNDLE, harness.model_directory / "1")
    assert harness.start_server() == {1: "live"}
    return harness


@pytest.fixture(params=[{"pin": 1}, {"reject": 2}, {"promote": 1}], ids=lambda p: next(iter(p)))
def rolled_back(harness, request):
    """A harness rolled back from version 2. `backup` is the store before the rollback."""
    harness.export()
    assert harness.settle_store()[2] == "live"
    shutil.copytree(harness.model_directory.parent, harness.directory / "backup")
    harness.route(**request.param)
    assert harness.poll_store()[1] == "live"
    return harness


def test_refresh_of_unchanged_store_keeps_snapshot(harness):
    snapshot = harness.watcher.model
    harness.settle_store()
    assert harness.watcher.model is snapshot
    assert (harness.load_attempts, harness.failure_count) == ([1], 0)


def test_watcher_unloads_old_version_and_deletes_its_copy(harness):
    old_snapshot = harness.watcher.model
    harness.export()
    harness.export()
    assert harness.poll_store() == {2: "previous", 3: "live"}
    assert not (harness.root / "bundles" / "ads" / "1").exists()
    assert old_snapshot.select_version(None).number == 1
    with pytest.raises(NotFoundError, match="version 1 of ads is not loaded"):
        harness.watcher.model.select_version(1)


def test_watcher_retries_unchanged_bundle_after_delay(harness):
    harness.export()
    harness.load_error = OSError("no space left on device")
    for harness.now, expected_attempt_count in [(0, 1), (59.9, 1), (60, 2), (119.9, 2)]:
        assert harness.poll_store() == {1: "live"}
        assert harness.load_attempts.count(2) == expected_attempt_count
    assert harness.failure_count == 1  # a repeated error is reported once
    harness.now, harness.load_error = 120, None
    assert harness.poll_store() == {1: "previous", 2: "live"}
    assert harness.manager.count_store_errors() == 0


def test_bundle_that_is_being_copied_is_no_failure_and_is_copied_once(harness, monkeypatch):
    source, copies = write_bundle(harness.directory / "source"), []
    copy_bundle = shared_directory.copy_and_verify_bundle
    monkeypatch.setattr(
        shared_directory,
        "copy_and_verify_bundle",
        lambda *paths: copies.append(copy_bundle(*paths)),
    )
    (harness.model_directory / "2").mkdir()
    for path in sorted(source.iterdir()):
        for length in (100, 1000, None):
            (harness.model_directory / "2" / path.name).write_bytes(path.read_bytes()[:length])
            harness.now += 1
            assert harness.poll_store() == {1: "live"}
    assert harness.settle_store() == {1: "previous", 2: "live"}
    assert (harness.failure_count, len(copies)) == (0, 1)


@pytest.mark.parametrize("file_name", ["model.weights", "manifest.json"])
def test_incomplete_bundle_is_reported_until_it_is_completed(harness, tmp_path, file_name):
    path = write_bundle(harness.model_directory / "2") / file_name
    moved_path = path.rename(tmp_path / file_name)
    assert harness.settle_store() == {1: "live"}
    assert f"has no {file_name}" in harness.watcher.reporter.errors[2]
    moved_path.rename(path)
    assert harness.settle_store() == {1: "previous", 2: "live"}
    assert harness.manager.count_store_errors() == 0


@pytest.mark.parametrize(
    ("path", "is_symlink"),
    [
        ("lost", True),
        ("ads/2", True),
        ("ads/route.json", True),
        ("ads/v2", False),
        ("ads/02", False),
        ("my model", False),
        ("other", False),
    ],
)
def test_unusable_store_entry_is_logged_and_counted_once(harness, caplog, path, is_symlink):
    entry = harness.model_directory.parent / path
    if is_symlink:
        entry.symlink_to("nowhere")
    else:
        write_bundle(entry)
    harness.settle_store()
    assert harness.settle_store() == {1: "live"}
    assert harness.failure_count == harness.manager.count_store_errors() > 0
    assert any(path.split("/")[0] in record.fields.get("cause", "") for record in caplog.records)
    entry.unlink() if is_symlink else shutil.rmtree(entry)
    harness.settle_store()
    assert harness.manager.count_store_errors() == 0


def test_unreadable_model_directory_is_reported(harness, monkeypatch):
    unreadable, scan_directory = (
        write_bundle(harness.directory / "store/other/1").parent,
        os.scandir,
    )

    def deny_access(path):  # permission bits do not stop root
        if str(path) == str(unreadable):
            raise PermissionError(13, "Permission denied")
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    harness.settle_store()
    assert (harness.failure_count, list(harness.manager.get_models())) == (1, ["ads"])


def test_unused_file_is_logged_once_and_is_no_failure(harness, caplog):
    paths = [harness.model_directory.parent / "README", harness.model_directory / "2.tar"]
    for path in paths:
        path.touch()
    harness.settle_store()
    assert [r.fields["path"] for r in caplog.records if r.levelname == "WARNING"] == paths
    assert harness.failure_count == 0


def test_replicas_agree_on_overwritten_version_without_history(harness):
    expected_digest = read_manifest(write_bundle(harness.model_directory / "1")).digest
    for update_roles in (harness.settle_store, harness.start_server):
        assert update_roles() == {1: "live"}
        assert harness.watcher.model.live.scorer.manifest.digest == expected_digest


def test_replicas_reject_other_bundle_under_published_number(harness):
    harness.export()
    harness.settle_store()
    write_bundle(harness.model_directory / "2")
    for update_roles in (harness.settle_store, harness.start_server):
        assert update_roles() == {1: "live"}
        assert "is not the bundle that was published" in harness.watcher.reporter.errors[2]


@pytest.mark.parametrize("break_bundle", [shutil.rmtree, damage_bundle])
def test_broken_live_version_serves_until_another_can_be_live(harness, break_bundle):
    break_bundle(harness.model_directory / "1")
    assert harness.settle_store() == {1: "live"}
    assert harness.failure_count == 1
    write_bundle(harness.model_directory / "2", held=True)
    assert harness.settle_store() == {1: "live", 2: "held"}
    harness.export()
    assert harness.settle_store() == {2: "held", 3: "live"}


@pytest.mark.parametrize(("random_value", "expected_number"), [(0.099, 2), (0.101, 1)])
def test_canary_receives_its_percentage(harness, monkeypatch, random_value, expected_number):
    harness.export(held=True)
    harness.route(canary=(2, 10))
    assert harness.poll_store() == {1: "live", 2: "canary"}
    monkeypatch.setattr(model_snapshot.random, "random", lambda: random_value)
    assert harness.watcher.model.select_version(None).number == expected_number


def switch_to_backup(model_directory):
    store = model_directory.parent
    store.rename(store.with_name("unused"))
    store.symlink_to("backup")


def switch_to_backup_without_route(model_directory):
    switch_to_backup(model_directory)
    for path in model_directory.glob("*.json"):
        path.unlink()


@pytest.mark.parametrize(
    "break_store",
    [
        lambda directory: (directory / "route.json").write_text(""),
        lambda directory: (directory / "route.json").unlink(),
        lambda directory: shutil.rmtree(directory.parent),
        switch_to_backup,
        switch_to_backup_without_route,
    ],
    ids=["empty-route", "deleted-route", "unmounted", "backup", "backup-without-route"],
)
def test_rollback_survives_store_failure_even_in_replacement_worker(rolled_back, break_store):
    break_store(rolled_back.model_directory)
    assert rolled_back.settle_store()[1] == "live"
    assert rolled_back.manager.count_store_errors()
    assert rolled_back.start_worker()[1] == "live"
    assert rolled_back.settle_store()[1] == "live"


def test_starting_server_uses_copy_of_empty_route(rolled_back):
    expected_roles = rolled_back.get_roles()
    (rolled_back.model_directory / "route.json").write_text("")
    assert rolled_back.start_server() == expected_roles
    assert "is damaged" in rolled_back.watcher.reporter.errors["route.json"]


@pytest.mark.parametrize("lose_file", [os.unlink, lambda path: path.write_text("")])
def test_lost_route_that_history_lacks_is_kept(harness, lose_file):
    harness.export()
    harness.route(shadow=1)
    route_path = harness.model_directory / "route.json"
    route_path.write_text('{"pin": 1}')  # by release 0.1, or by hand
    assert harness.settle_store() == {1: "live"}
    lose_file(route_path)
    assert harness.settle_store() == {1: "live"}
    assert harness.start_worker() == {1: "live"}


def test_server_follows_command_on_restored_backup(rolled_back):
    switch_to_backup(rolled_back.model_directory)
    rolled_back.settle_store()
    rolled_back.route(latest=True)
    assert rolled_back.settle_store() == {1: "previous", 2: "live"}
    assert rolled_back.manager.count_store_errors() == 0


def test_deleting_rollback_target_does_not_undo_rollback(rolled_back):
    rolled_back.delete_version(1)
    assert rolled_back.settle_store()[1] == "live"
    with pytest.raises(UserError, match=r"nothing in .* can be served"):
        rolled_back.start_server()


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "starting"])
def test_rollback_survives_restore_file_by_file(rolled_back, is_running):
    model_directory = rolled_back.model_directory
    source = model_directory.rename(rolled_back.directory / "source")
    rolled_back.settle_store()
    paths = sorted(path for path in source.rglob("*") if path.is_file())
    assert paths[-1].name == "route.json"
    for path in paths:
        target = model_directory / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
        if is_running:
            assert rolled_back.settle_store()[1] == "live"
        elif path.parent.name != "1":
            assert rolled_back.start_server()[1] == "live"
    assert rolled_back.manager.count_store_errors() == 0


def test_server_started_during_restore_applies_each_marker(harness):
    harness.export()
    harness.export()
    harness.route(pin=1)
    source = harness.model_directory.rename(harness.directory / "source")
    for number in "12":
        shutil.copytree(source / number, harness.model_directory / number)
    assert harness.start_server() == {1: "live"}
    shutil.copytree(source / "3", harness.model_directory / "3")
    assert harness.settle_store() == {1: "live"}


def test_restore_of_store_without_route_keeps_newest_version(harness):
    write_bundle(harness.model_directory / "2")
    expected_roles = harness.settle_store()
    source = harness.model_directory.rename(harness.directory / "source")
    for number in "12":
        assert harness.settle_store() == expected_roles
        shutil.copytree(source / number, harness.model_directory / number)
    assert harness.settle_store() == expected_roles
    harness.delete_version(2)
    assert harness.settle_store() == {1: "live"}


@pytest.mark.parametrize("route_text", ["{", ""])
def test_server_serves_nothing_with_damaged_route(harness, route_text):
    harness.export()
    (harness.model_directory / "route.json").write_text(route_text)
    with pytest.raises(UserError, match=r"route\.json is damaged"):
        harness.start_server()


def test_retired_model_is_unloaded_and_its_name_can_be_reused(harness):
    harness.route(retire=True)
    assert harness.poll_store() == {}
    shutil.rmtree(harness.model_directory)
    assert (harness.settle_store(), harness.failure_count) == ({}, 0)
    shutil.copytree(BUNDLE, harness.model_directory / "1")
    assert harness.poll_store() == {1: "live"}


def test_deleted_model_can_be_retired(harness):
    shutil.rmtree(harness.model_directory)
    assert harness.settle_store() == {1: "live"}
    with pytest.raises(UserError, match="create it as an empty directory"):
        harness.route(retire=True)
    harness.model_directory.mkdir()
    harness.route(retire=True)
    assert harness.settle_store() == {}
    shutil.rmtree(harness.model_directory)
    assert (harness.settle_store(), harness.manager.count_store_errors()) == ({}, 0)


def test_promotion_unloads_older_held_versions(harness):
    for _ in range(4):
        harness.export(held=True)
    harness.route(promote=4)
    assert harness.poll_store() == {1: "previous", 4: "live", 5: "held"}


def test_version_over_memory_limit_is_refused_while_serving_continues(harness, monkeypatch):
    bundle_bytes = shared_directory.measure_file_bytes(BUNDLE)

    def check_limit(mapped_bytes, _private_bytes):
        if mapped_bytes > 2.5 * bundle_bytes:
            raise UserError("it would exceed the limit")

    monkeypatch.setattr(version_loader, "check_memory_limit", check_limit)
    harness.export(held=True)
    harness.poll_store()
    harness.export(held=True)
    assert harness.settle_store() == {1: "live", 2: "held"}
    assert "would exceed the limit" in harness.watcher.reporter.errors[3]
    harness.route(reject=2)
    assert harness.settle_store() == {1: "live", 3: "held"}


def test_server_keeps_serving_if_it_cannot_load_pinned_version(harness):
    harness.export()
    harness.export()
    harness.settle_store()
    harness.load_error = OSError("no space left on device")
    harness.route(pin=1)
    assert harness.settle_store()[3] == "live"
    assert "no space" in harness.watcher.reporter.errors[1]


def test_input_names_outlive_deleted_version(harness):
    harness.export(schema=EXTENDED_SCHEMA)
    harness.export()
    harness.delete_version(2)
    harness.start_server()
    assert "trace" in harness.watcher.model.live.ignored_names


def test_refresh_input_names_accepts_new_name_without_loading(harness):
    harness.export(schema=EXTENDED_SCHEMA)
    asyncio.run(harness.watcher.refresh_input_names())
    wait_until(lambda: "trace" in harness.watcher.model.live.ignored_names)
    assert harness.load_attempts == [1]


@pytest.mark.parametrize(("threads", "expected_increment"), [(1, 10), (2, 0)])
def test_session_with_thread_pool_is_created_at_normal_priority(
    harness, threads, expected_increment
):
    harness.start_server(threads=threads)
    harness.export()
    harness.poll_store()
    assert harness.watcher.model.live.scorer.niceness == min(19, os.nice(0) + expected_increment)


def test_removed_shared_directory_is_restored_for_replacement_worker(rolled_back):
    expected_roles = rolled_back.get_roles()
    shutil.rmtree(rolled_back.root)
    rolled_back.poll_store()
    shutil.rmtree(rolled_back.model_directory)
    assert rolled_back.start_worker() == expected_roles
    assert rolled_back.root.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("seed", range(4))
def test_running_and_restarted_servers_serve_stored_roles(harness, seed):
    rng = random.Random(seed)
    operator = RandomOperator(harness.model_directory, rng)
    for action in rng.choices(RandomOperator.ACTIONS, k=40):
        operator.apply_action(action)
        expected_roles = StoredModel(harness.model_directory).assign_roles().map_versions()
        assert harness.settle_store() == expected_roles
        assert not operator.rejected_numbers & expected_roles.keys()
        if rng.random() < 0.3:
            assert rng.choice([harness.start_server, harness.start_worker])() == expected_roles
