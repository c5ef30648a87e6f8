from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.servers import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-skips", action="store_true", help="fail a skipped test, unless it needs a GPU"
    )


def pytest_collection_modifyitems(config, items):
    """The real data cannot be redistributed, so a machine without it does not select its tests."""
    if config.getoption("--forbid-skips") and not SHARED_DIRECTORY.is_dir():
        config.hook.pytest_deselected(items=[i for i in items if "shared" in i.fixturenames])
        items[:] = [item for item in items if "shared" not in item.fixturenames]


def fail_if_skipped(node, report):
    if (
        report.skipped
        and node.config.getoption("--forbid-skips")
        and not node.get_closest_marker("gpu")
    ):
        report.outcome, report.longrepr = "failed", f"--forbid-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped(item, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped(collector, (yield))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from ctrserve.runtime.devices import DeviceError
        from ctrserve.runtime.session_factory import start_device

        try:
            start_device("cuda", cuda_graphs=False)
        except DeviceError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session")
def shared():
    """The directory of real click logs and checkpoints beside the checkout."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def ads_run():
    from tests.support.ads import make_ad_run

    return make_ad_run()


@pytest.fixture(scope="session")
def ads_store(ads_run, tmp_path_factory):
    """A store with `ads_run` as version 1 of `ads`. Copy it before changing it."""
    from ctrserve import export_run

    store = tmp_path_factory.mktemp("store")
    export_run(ads_run, store / "ads")
    return store


@pytest.fixture(scope="session")
def ads_server(ads_store):
    with Server(ads_store) as server:
        yield server
