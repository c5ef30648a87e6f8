"""The Makefile's choice of Python, and the rule that CI allows no skipped test."""

import shutil
import subprocess
import sys

import pytest

from tests.support.manual import CHECKOUT

VENV_TARGET = ".venv/has-python" + (CHECKOUT / ".python-version").read_text().strip()


@pytest.fixture
def project(tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(CHECKOUT / name, tmp_path)
    return tmp_path


def run_make(project, *arguments):
    return subprocess.run(["make", *arguments], cwd=project, capture_output=True, text=True)


@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_stops_with_instructions_if_no_python_has_the_required_version(project, target):
    result = run_make(project, target, "PYTHON=false no-such-python")
    assert result.returncode != 0
    assert "uv python install 3.14" in result.stderr
    assert not (project / ".venv").exists()


def test_make_replaces_an_environment_of_another_python_version(project):
    (project / ".venv/bin").mkdir(parents=True)
    (project / ".venv/bin/python").symlink_to(shutil.which("false"))
    assert run_make(project, VENV_TARGET, f"PYTHON=false {sys.executable}").returncode == 0
    version = subprocess.check_output([project / ".venv/bin/python", "--version"], text=True)
    assert version.startswith("Python 3.14.")


def test_forbid_skips_fails_every_skipped_test_that_does_not_need_a_gpu(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    (tmp_path / "test_items.py").write_text(
        "import pytest\n"
        "def test_needs_program(): pytest.skip('no program')\n"
        "@pytest.mark.gpu\n@pytest.mark.skip\ndef test_needs_gpu(): pass\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", tmp_path, "--forbid-skips"]
    result = subprocess.run(
        [*command, "--continue-on-collection-errors"], cwd=CHECKOUT, capture_output=True, text=True
    )
    assert "1 failed, 1 skipped" in result.stdout
    assert "1 error" in result.stdout
