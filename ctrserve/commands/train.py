"""Train a model on a click log, and save it as a run.

With only --label, the features are inferred, printed, and saved in the run's config.toml.
"""

import argparse
from pathlib import Path

from ctrserve.commands.data_options import DATA_HELP, add_file_options, bind_file_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="RUN",
        required=True,
        help="the output directory, which must be new or empty",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="a training config in TOML")
    parser.add_argument("--label", metavar="COLUMN", help="the label column (click or no click)")
    parser.add_argument(
        "--model",
        metavar="TYPE",
        help="lr, fm, dnn, deepfm, dcn, dcn-v2 (the default), dcn-lowrank, dcn-mix, cin or xdeepfm",
    )
    parser.add_argument(
        "--valid",
        type=Path,
        metavar="DATA",
        help="validation rows for early stopping (default: a random split of DATA)",
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add_file_options(parser)


def run_command(options: argparse.Namespace) -> None:
    from ctrserve.models.training.pipeline import train

    bind_file_options(options, "data", "valid")
    metrics = train(
        options.data,
        options.out,
        config=options.config,
        label=options.label,
        model=options.model,
        valid=options.valid,
        device=options.device,
    ).metrics
    minority_class = "clicks" if metrics["click_rate"] <= 0.5 else "rows with no click"
    summary = f"too few {minority_class} for a validation split, so quality is not measured"
    if validation_metrics := metrics.get("validation"):
        summary = "AUC {auc:.4f} and log loss {logloss:.4f} on {rows} validation rows".format(
            **validation_metrics
        )
    print(f"Saved {options.out}, trained on {metrics['rows']} rows: {summary}")
