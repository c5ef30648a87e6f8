"""Models and peers' environments, made on first use and kept outside the checkout."""

import argparse
import hashlib
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import onnxruntime
import pyarrow as pa

import ctrserve
from benchmarks import CHECKOUT
from benchmarks.peer_export import export_for_peers
from benchmarks.reference import TRAFFIC, build_reference_run
from benchmarks.report import log_progress
from benchmarks.trained_runs import TRAINED_RUNS, list_kuairand_categories
from ctrserve.common.filesystem import create_staging_directory
from ctrserve.models.run import Run
from ctrserve.runtime.store.bundle import Precision

MODEL_NAME = "model"
PEER_PYTHON = "python3.11"  # the newest for which the Triton wheel has a Python backend
PEER_PACKAGES = {
    # The wheel carries Triton 2.51, whose Python backend misreads arrays under NumPy 2.
    "triton": ["nvidia-pytriton==0.7.0", "numpy==1.26.4"],
    "mosec": ["mosec==0.9.8", "defspec==0.7.1", "msgspec==0.23.0", "numpy==2.4.6", "offapi==0.1.4"],
}

_REFERENCE_SOURCES = ("benchmarks/reference.py", "benchmarks/traffic.py")
_RUN_SOURCES = (*_REFERENCE_SOURCES, "features/**/*.py", "models/**/*.py")
# Training takes minutes, so a change to ctrserve does not repeat it. Deleting the entry does.
_TRAINED_RUN_SOURCES = (*_REFERENCE_SOURCES, "benchmarks/trained_runs.py", "examples/kuairand.toml")
_BASELINE_SOURCES = ("benchmarks/baseline_model.py", "benchmarks/peer_export.py")
_BUNDLE_SOURCES = ("export/**/*.py", "features/**/*.py", "models/**/*.py", "runtime/**/*.py")


def add_work_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work",
        type=lambda text: WorkDirectory(Path(text)),
        default="~/.cache/ctrserve-benchmarks",
        metavar="DIRECTORY",
        help="keeps models and environments between runs (default: %(default)s)",
    )


class WorkDirectory:
    """An entry is made again when the source files that it came from change."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()

    def prepare_run(self, name: str, build_run: Callable[[], Run] | None = None) -> Path:
        """The directory of a reference variant, of one of `TRAINED_RUNS`, or of `build_run()`."""
        sources = (*_RUN_SOURCES, "benchmarks/cases.py") if build_run else _RUN_SOURCES
        if name in TRAINED_RUNS:
            build_run, sources = TRAINED_RUNS[name], _TRAINED_RUN_SOURCES

        def write_entry(directory: Path) -> None:
            (build_run() if build_run else build_reference_run(name)).save(directory / "run")

        return self._prepare_entry(f"run-{name}", sources, write_entry) / "run"

    def prepare_store(self, run: Path, precision: Precision = "fp32") -> Path:
        """A store whose one model, `MODEL_NAME`, is the export of one of this directory's runs."""

        def write_entry(directory: Path) -> None:
            ctrserve.export_run(run, directory / "store" / MODEL_NAME, precision=precision)

        name, digest = run.parent.parent.name.removeprefix("run-"), run.parent.name
        return (
            self._prepare_entry(f"store-{name}-{precision}", _BUNDLE_SOURCES, write_entry, digest)
            / "store"
        )

    def prepare_other_store(self, checkout: Path, variant: str, precision: Precision) -> Path:
        """The same store as another checkout of ctrserve writes it."""

        def write_entry(directory: Path) -> None:
            run, model = directory / "run", directory / "store" / MODEL_NAME
            for arguments in (
                ["benchmarks.reference", variant, str(run)],
                ["ctrserve", "export", str(run), "--out", str(model), "--precision", precision],
            ):
                command = [sys.executable, "-m", *arguments]
                subprocess.run(command, cwd=checkout, stdout=sys.stderr, check=True)

        commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
        return (
            self._prepare_entry(f"other-{variant}-{precision}", (), write_entry, commit) / "store"
        )

    def prepare_baseline_model(self, variant: str) -> Path:
        """The directory that `peers.glue.Model` reads."""
        run_directory = self.prepare_run(variant)

        def write_entry(directory: Path) -> None:
            run = Run.load(run_directory)
            categories = (
                list_kuairand_categories(run)
                if variant == "kuairand"
                else {
                    name: pa.array(TRAFFIC.get_vocabulary(name).astype(str))
                    for name in TRAFFIC.categorical_names
                }
            )
            export_for_peers(run, categories, directory)

        run_digest = run_directory.parent.name
        return self._prepare_entry(f"plain-{variant}", _BASELINE_SOURCES, write_entry, run_digest)

    def prepare_peer_python(self, peer: str) -> Path:
        """The interpreter of a peer's environment, whose ONNX Runtime is the same version as ours."""
        packages = [*PEER_PACKAGES[peer], f"onnxruntime=={onnxruntime.__version__}"]
        packages.append(f"orjson=={version('orjson')}")
        directory = self.path / f"venv-{peer}"
        python, record = directory / "bin" / "python", directory / "installed.txt"
        expected_record = "\n".join([PEER_PYTHON, *packages])
        if not record.is_file() or record.read_text() != expected_record:
            log_progress(f"installing {peer}")
            # Outside the checkout, where pyenv would follow .python-version.
            subprocess.run([PEER_PYTHON, "-m", "venv", "--clear", directory], check=True, cwd="/")
            # The list is complete: other dependencies serve clients and tools that do not run here.
            install = ["install", "--quiet", "--disable-pip-version-check", "--no-deps"]
            subprocess.run([python, "-m", "pip", *install, *packages], check=True)
            record.write_text(expected_record)
        return python

    def _prepare_entry(
        self,
        name: str,
        sources: tuple[str, ...],
        write_entry: Callable[[Path], object],
        origin: str = "",
    ) -> Path:
        files = sorted(path for pattern in sources for path in CHECKOUT.glob(pattern))
        digest = hashlib.sha256(
            origin.encode() + b"".join(path.read_bytes() for path in files)
        ).hexdigest()
        directory = self.path / name / digest[:12]
        if not directory.is_dir():
            log_progress(f"making {name}")
            shutil.rmtree(directory.parent, ignore_errors=True)
            with create_staging_directory(directory.parent) as staged:
                write_entry(staged)
                staged.rename(directory)
        return directory
