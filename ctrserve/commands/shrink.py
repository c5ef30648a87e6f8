"""Find the fastest smaller model within an AUC budget, and save it as a run.

Cross matrices are factorized by SVD and MLPs are pruned. Each candidate is distilled from the original
and timed in ONNX Runtime. Half of the validation rows select a candidate; the other half verify it.
The bundle of a module or an ONNX file has its weight matrices factorized, and the result is a bundle.
"""

import argparse
from pathlib import Path

from ctrserve.commands.data_options import add_file_options, bind_file_options
from ctrserve.common.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=Path, metavar="MODEL", help="a run, or the fp32 bundle of your own model"
    )
    parser.add_argument("data", type=Path, metavar="DATA", help="rows to fine-tune on")
    parser.add_argument(
        "--valid", type=Path, metavar="DATA", required=True, help="labeled validation rows"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIRECTORY",
        required=True,
        help="a new directory; for a bundle, STORE/NAME",
    )
    parser.add_argument(
        "--max-auc-drop", type=float, metavar="DROP", default=0.001, help="default: %(default)s"
    )
    parser.add_argument("--label", metavar="COLUMN", help="default: the model's label column")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_file_options(parser)


def run_command(options: argparse.Namespace) -> None:
    import msgspec

    from ctrserve.export.compression.search import shrink_run

    bind_file_options(options, "data", "valid")
    report = shrink_run(
        options.run,
        options.data,
        options.out,
        valid=options.valid,
        max_auc_drop=options.max_auc_drop,
        label=options.label,
    )
    print(
        msgspec.json.encode(report).decode() if options.json else report.format_table(), flush=True
    )
    if not report.saved:
        raise UserError(report.format_summary())
    if not options.json:
        print(f"Saved {options.out}: {report.format_summary()}")
