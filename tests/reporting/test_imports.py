"""Which commands import the reporting libraries, and the side effects of importing them."""

import os
import re

import pytest

from tests.support.ads import make_ad_rows
from tests.support.servers import Server, run_ctrserve

LIBRARIES = {"jinja2", "matplotlib", "tabulate"}
LOG_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}


def parse_imported_packages(stderr):
    packages = set(re.findall(r"^import time:.*\| +(\w+)", stderr, re.MULTILINE))
    assert "ctrserve" in packages
    return packages


def test_help_imports_no_reporting_library():
    process = run_ctrserve("--help", env=os.environ | LOG_IMPORTS)
    assert not parse_imported_packages(process.stderr) & LIBRARIES


def test_server_imports_no_reporting_library(ads_store):
    with Server(ads_store, env=LOG_IMPORTS) as server:
        server.fetch_scores("ads", {"rows": make_ad_rows(1)})
        assert not parse_imported_packages(server.read_log()) & LIBRARIES


def test_text_reports_do_not_import_matplotlib(ads_store, ads_server, tmp_path):
    data_path = tmp_path / "rows.csv"
    data_path.write_text("user,ad,price,interests,tags\n1,a,2,b,c\n")
    url = f"{ads_server.url}/v1/models/ads/score"
    for arguments in (
        ["inspect", ads_store / "ads"],
        ["loadtest", url, "--data", data_path, "--duration", 0.1],
    ):
        process = run_ctrserve(*arguments, env=os.environ | LOG_IMPORTS, check=True)
        assert "matplotlib" not in parse_imported_packages(process.stderr)


@pytest.mark.parametrize("home_exists", [True, False], ids=["read-only", "absent"])
def test_html_report_needs_no_writable_home_directory(ads_store, tmp_path, home_exists):
    home, html_path = tmp_path / "home", tmp_path / "report.html"
    if home_exists:
        home.mkdir(0o500)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG", "MPL"))}
    env["HOME"] = str(home)
    process = run_ctrserve("inspect", ads_store / "ads", "--html", html_path, env=env)
    assert (process.returncode, process.stderr) == (0, "")
    assert "<svg" in html_path.read_text()
    assert not list(home.glob("*"))
