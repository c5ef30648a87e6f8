"""Score a file's rows with a run or a bundle.

Writes CSV with one column, `score`, in the order of the rows.
"""

import argparse
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from ctrserve.common.errors import UserError
from ctrserve.common.filesystem import (
    RUN_RECORD_FILE,
    create_file_atomically,
    create_temporary_directory,
)

if TYPE_CHECKING:
    from ctrserve.features.base_scorer import RowScorer

from ctrserve.commands.data_options import DATA_HELP, add_file_options, bind_file_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_data_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="a new file (default: stdout)")


def add_model_and_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="RUN|BUNDLE", help="or STORE/NAME for its live version"
    )
    parser.add_argument("data", type=Path, metavar="DATA", help=DATA_HELP)
    add_file_options(parser)


def run_command(options: argparse.Namespace) -> None:
    from ctrserve.data.files.file_formats import NON_CSV_SUFFIXES

    bind_file_options(options, "data")
    output_path = options.out
    if output_path is not None and output_path.suffix.lower() in NON_CSV_SUFFIXES:
        raise UserError(
            f"scores are written as CSV, so --out must not end in {output_path.suffix}; use .csv"
        )
    if output_path is not None:
        with create_file_atomically(output_path) as file:
            _write_scores(options, file)
        return
    # Buffer the scores in a file, so that an invalid row leaves no partial output on stdout.
    with create_temporary_directory() as directory:
        with (directory / "scores").open("wb") as file:
            _write_scores(options, file)
        scores_file = (directory / "scores").open("rb")  # stays readable after it is unlinked
    with scores_file:
        shutil.copyfileobj(scores_file, sys.stdout.buffer)


def load_model(path: Path) -> RowScorer:
    """Load a run with PyTorch, or a bundle with ONNX Runtime on all usable CPUs."""
    if (path / RUN_RECORD_FILE).is_file():
        from ctrserve.models.run import Run

        return Run.load(path)
    from ctrserve.runtime.cpu_limits import count_usable_cpus
    from ctrserve.runtime.scorer import Scorer

    return Scorer(path, threads=count_usable_cpus())


def _write_scores(options: argparse.Namespace, file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.csv

    from ctrserve.data.batch_scoring import score_file

    file.write(b"score\n")
    write_options = pyarrow.csv.WriteOptions(include_header=False)
    for scores, _ in score_file(load_model(options.model), options.data):
        pyarrow.csv.write_csv(pa.table({"score": scores}), file, write_options)
