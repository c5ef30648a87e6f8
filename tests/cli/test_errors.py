"""A command-line error prints a short message and leaves existing files unchanged."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from ctrserve import openmp
from ctrserve.cli import main
from ctrserve.commands import evaluate
from ctrserve.common.errors import UserError
from ctrserve.common.filesystem import create_directory_atomically, create_file_atomically
from ctrserve.models.parity.reference import load_reference
from ctrserve.models.run import Run

CONFIG = 'label = "click"\n[training]\nepochs = 1\nbatch_size = 256\nrefit = false\n'
TRAIN_COMMAND = "train log.csv --config config.toml"


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch, ads_run, ads_store):
    monkeypatch.chdir(tmp_path)
    lines = (f"{n % 9},a{n % 5},{n % 7}.5,a,3,top,b,{n % 2}\n" for n in range(400))
    Path("log.csv").write_text("user,ad,price,interests,age,slot,tags,click\n" + "".join(lines))
    Path("header.csv").write_text("user,ad,price,interests,tags,click\n")
    Path("config.toml").write_text(CONFIG)
    Path("page.html").write_text("previous page")
    Path("bundle").symlink_to(ads_store / "ads")
    Path("dangling").symlink_to("nowhere")
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    ads_run.save("run")


def snapshot_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN_COMMAND} --out log.csv", "log.csv already exists"),
        (f"{TRAIN_COMMAND} --out dangling", "dangling already exists"),
        (f"{TRAIN_COMMAND} --out log.csv/run", "log.csv is not a directory"),
        (f"{TRAIN_COMMAND} --label= --out new", "label: expected str of length"),
        ("train absent/*.csv --label click --out new", "matches no data file"),
        ("shrink run absent.csv --valid log.csv --out log.csv/run", "log.csv is not a directory"),
        ("score bundle log.csv --out log.csv", "log.csv already exists"),
        ("score bundle log.csv --out dangling", "dangling already exists"),
        ("score bundle log.csv --out log.csv/scores.csv", "log.csv is not a directory"),
        ("score bundle /dev/null --out a/b/scores.csv", "is a pipe or a device"),
        ("export run --out run", "run is a run"),
        ("export run --out log.csv", "log.csv is a file"),
        ("export run --out store/ads --valid header.csv", "header.csv has no rows"),
        ("inspect bundle --html log.csv", "is not an .html file"),
        ("inspect absent --html page.html", "absent does not exist"),
        ("demo --out run", "run already exists"),
    ],
)
def test_command_rejects_invalid_path_without_side_effects(command, message, capsys):
    initial_files = snapshot_files()
    assert main(command.split()) == 1
    stdout, stderr = capsys.readouterr()
    assert message in stderr
    assert (stdout, stderr.count("\n"), snapshot_files()) == ("", 1, initial_files)


@pytest.mark.parametrize(
    ("command", "max_bytes", "message"),
    [
        (
            f"{TRAIN_COMMAND} --out a/b/run",
            2000,
            "cannot write a/b/run: File too large",
        ),  # the parsed log
        (f"{TRAIN_COMMAND} --out a/b/run", 50_000, "cannot write a/b/run: "),  # the weights
        ("score run log.csv --out scores.csv", 2000, "cannot write scores.csv: File too large"),
        ("score run log.csv", 2000, "tmp: File too large; free some space, or set TMPDIR"),
        (
            "inspect bundle --html page.html",
            2000,
            "tmp: File too large; free some space, or set TMPDIR",
        ),
    ],
)
def test_command_reports_full_disk_and_leaves_no_partial_output(
    command, max_bytes, message, capsys
):
    main(["evaluate", "run", "log.csv"])  # populate the Numba cache before limiting file sizes
    capsys.readouterr()
    initial_files = snapshot_files()
    with limit_file_size(max_bytes):
        assert main(command.split()) == 1
    stdout, stderr = capsys.readouterr()
    assert message in stderr.splitlines()[-1]
    assert (stdout, snapshot_files()) == ("", initial_files)


def test_failed_write_preserves_existing_file():
    with (
        limit_file_size(10),
        pytest.raises(OSError, match=r"page\.html"),
        create_file_atomically(Path("page.html"), replace=True) as file,
    ):
        file.write(b"page above the size limit")
    assert Path("page.html").read_text() == "previous page"


@pytest.mark.parametrize("create_output", [create_file_atomically, create_directory_atomically])
def test_atomic_create_preserves_concurrently_created_path(create_output):
    with pytest.raises(UserError, match="already exists"), create_output(Path("out")):
        Path("out").write_text("written concurrently")
    assert Path("out").read_text() == "written concurrently"


@pytest.mark.parametrize("output_directory", [".", "../link"])
def test_save_reuses_existing_empty_directory(output_directory, ads_run, monkeypatch):
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    monkeypatch.chdir("empty")
    ads_run.save(output_directory)
    assert sorted(Path().iterdir()) == sorted(Path(path.name) for path in Path("../run").iterdir())
    assert Run.load(".").sample == ads_run.sample


def send_sigint():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(5)


def wrap_interrupt_in_import_error(_options):
    try:
        send_sigint()
    except BaseException as error:
        raise ImportError("initialization failed") from error


def swallow_interrupt_in_finalizer(_options):
    type("Callback", (), {"__del__": lambda _: send_sigint()})()
    for _ in range(500):
        time.sleep(0.01)


def interrupt_directory_write(_options):
    with create_directory_atomically(Path("a/b/run")) as directory:
        (directory / "partial").touch()
        send_sigint()


@pytest.mark.parametrize(
    "run_command",
    [wrap_interrupt_in_import_error, swallow_interrupt_in_finalizer, interrupt_directory_write],
)
def test_sigint_stops_command_in_any_state(run_command, monkeypatch, capsys):
    monkeypatch.setattr(evaluate, "run_command", run_command)
    initial_files, original_handler = (
        snapshot_files(),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        assert main(["evaluate", "run", "log.csv"]) == 130
    finally:
        signal.signal(signal.SIGINT, original_handler)
    assert (capsys.readouterr().err, snapshot_files()) == ("ctrserve: interrupted\n", initial_files)


def test_command_ignores_broken_pipe_and_reports_full_stdout():
    def run_route(stdout):
        command = [sys.executable, "-m", "ctrserve", "route", "bundle"]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONUNBUFFERED": ""}
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=env)
        return result.returncode, result.stderr

    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe, Path("/dev/full").open("wb") as full_device:
        assert run_route(pipe) == (141, "")
        exit_code, message = run_route(full_device)
    assert (exit_code, message.count("\n")) == (1, 1)
    assert "No space left" in message


def test_train_logs_one_line_per_epoch(capsys):
    assert main([*TRAIN_COMMAND.split(), "--out", "new"]) == 0
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "epoch" in line)
    assert "auc=" in line


def test_score_warns_about_mostly_unknown_values(caplog):
    assert main(["evaluate", "bundle", "log.csv"]) == 0
    assert not caplog.text
    Path("log.csv").write_text(Path("log.csv").read_text().replace(",top,", ",TOP,"))
    assert main(["score", "bundle", "log.csv"]) == 0
    assert 'new to the model in "slot" (100%);' in caplog.text


@pytest.mark.parametrize(
    ("user_variables", "usable_cpu_count", "expected_defaults"),
    [
        ({}, 8, {"GOMP_SPINCOUNT": "10000"}),
        ({}, 2, {"GOMP_SPINCOUNT": "10000", "OMP_NUM_THREADS": "2"}),
        ({"OMP_WAIT_POLICY": "ACTIVE", "OMP_NUM_THREADS": "4"}, 2, {}),
    ],
)
def test_openmp_defaults_respect_cpu_quota_and_user_variables(
    user_variables, usable_cpu_count, expected_defaults, monkeypatch
):
    environment = dict(user_variables)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        patch.setattr(openmp, "count_allowed_cpus", lambda: 8)
        patch.setattr(openmp, "count_usable_cpus", lambda: usable_cpu_count)
        openmp.set_defaults()
    assert environment == user_variables | expected_defaults


def test_check_rejects_empty_file(ads_run):
    Path("expected.csv").write_text("score\n")
    with pytest.raises(UserError, match="has no rows"):
        load_reference(("header.csv", "expected.csv"), ads_run.encoder)
