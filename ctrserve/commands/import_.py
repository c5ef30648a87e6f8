"""Convert a model from FuxiCTR, DeepCTR-Torch or torch-rechub to a run.

The library need not be installed, and no code from its files is executed. A FuxiCTR directory imports
as is. The other two need an import.toml, for which the first attempt writes a template.
"""

import argparse
from pathlib import Path

from ctrserve.commands.data_options import add_check_options, add_file_options, bind_file_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("library", choices=["fuxictr", "deepctr", "rechub"])
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="contains the model's files"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="a new directory")
    add_check_options(parser)
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="default: DIRECTORY/import.toml"
    )
    add_file_options(parser)


def run_command(options: argparse.Namespace) -> None:
    from ctrserve.models.importers.pipeline import import_checkpoint

    bind_file_options(options, "check")
    run = import_checkpoint(
        options.library, options.directory, options.out, check=options.check, config=options.config
    )
    model_type, columns = run.network.architecture.kind, run.encoder.parser.columns
    print(f"{options.out}: {model_type}, reading {len(columns)} columns")
    if check := run.metrics.get("check"):
        print(f"{check['rows']} rows match, within {check['score_difference']:.1e}")
