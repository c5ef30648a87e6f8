"""Evaluate a run or a bundle on a labeled file.

Prints AUC, log loss and calibration, which is the mean score divided by the click rate.
"""

import argparse
import json

from ctrserve.commands.data_options import bind_file_options
from ctrserve.commands.score import add_model_and_data_arguments, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_data_arguments(parser)
    parser.add_argument(
        "--label", metavar="COLUMN", help="the label column (default: the one used in training)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_command(options: argparse.Namespace) -> None:
    from ctrserve.data.batch_scoring import evaluate_file
    from ctrserve.reporting.text_table import format_table

    bind_file_options(options, "data")
    metrics = evaluate_file(load_model(options.model), options.data, options.label)
    if options.json:
        print(json.dumps(metrics._asdict()))
        return
    rows = [
        ("rows", str(metrics.rows)),
        ("auc", f"{metrics.auc:.4f}"),
        ("logloss", f"{metrics.logloss:.4f}"),
        ("calibration", f"{metrics.calibration:.3f}"),
    ]
    print(format_table((), rows))
