"""Check a run or an ONNX file, and publish it as a model's next version."""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from ctrserve.commands.data_options import add_check_options, add_file_options, bind_file_options
from ctrserve.common.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN|MODEL.onnx", help="what train, import or shrink wrote, or an ONNX file")
    add("--features", metavar="FILE", help="the TOML description of an ONNX file's features")
    add_check_options(parser)
    add("--out", required=True, metavar="STORE/NAME", help="the model's directory")
    add("--precision", choices=["fp32", "fp16", "int8"], default="fp32", help="(default: fp32)")
    add("--valid", metavar="DATA", help="validation rows, for the checks and the quality gate")
    add("--version", type=int, metavar="N", help="its number (default: the highest used plus 1)")
    add("--hold", action="store_true", help="serve it only by version number or through route")
    add("--force", action="store_true", help="publish it even if it fails the quality gate")
    budget = parser.add_argument_group(
        "accuracy budget",
        "the allowed loss: in fp16 and int8 from fp32, and in fp32 from the live version",
        argument_default=SUPPRESS,
    )
    budget.add_argument(
        "--max-auc-drop", type=float, metavar="AUC", help="(default in fp16 and int8: 0.0005)"
    )
    budget.add_argument(
        "--max-mean-shift",
        type=float,
        metavar="FRACTION",
        help="of the mean score (default in fp16 and int8: 0.005)",
    )
    add_file_options(parser)


def run_command(options: Namespace) -> None:
    import msgspec

    from ctrserve.export.inspection.formatting import describe_fp32_flops
    from ctrserve.export.pipeline import export_run
    from ctrserve.export.precision.accuracy import format_comparison
    from ctrserve.export.quality_gate import GateReport, format_report
    from ctrserve.export.user_bundle import export_bundle, has_bundle
    from ctrserve.runtime.store.bundle import read_manifest
    from ctrserve.runtime.store.routing import Route, read_route

    bind_file_options(options, "valid", "check")
    arguments = {name: value for name, value in vars(options).items() if name != "command"}
    source, features = Path(arguments.pop("run")), arguments.pop("features")
    check = arguments.pop("check")
    if features is not None:
        from ctrserve.export.onnx_files.pipeline import export_onnx

        bundle = export_onnx(source, features, check=check, **arguments)
    elif source.suffix == ".onnx" and not source.is_dir():
        raise UserError(f"{source} needs a description of its features; pass it with --features")
    elif check:
        raise UserError(f"--check applies to an ONNX file or an import, not to {source}")
    elif has_bundle(source):
        bundle = export_bundle(source, **arguments)
    else:
        bundle = export_run(source, **arguments)
    checks = read_manifest(bundle).checks
    messages = [
        f"checked {checks['parity']['rows']:,} rows against the original model in fp32:"
        f" scores differ by at most {checks['parity']['score_difference']:.1e}"
    ]
    if comparison := checks.get("predictions"):
        messages.append(
            f"{comparison['rows']:,} rows match your predictions,"
            f" within {comparison['score_difference']:.1e}"
        )
    if "precision" in checks:
        messages.append(format_comparison(checks["precision"], options.precision))
        messages.append(describe_fp32_flops(checks["precision"]["fp32_flops"]))
    if "gate" in checks:
        messages.append(format_report(msgspec.convert(checks["gate"], GateReport)))
    route = read_route(bundle.parent) or Route()
    if route.retired:
        messages.append("the model is retired; `ctrserve route --latest` serves it again")
    elif not options.hold and (pinned_version := route.pin) is not None:
        messages.append(
            f"version {pinned_version} is pinned and stays live; `ctrserve route --latest` unpins it"
        )
    print(*messages, sep="\n", file=sys.stderr)
    print(bundle)
