"""Show what a run or a bundle costs to serve, and what it has learned.

Parameters, FLOPs, bytes and measured latency; the cross matrices' singular values; the strongest
feature interactions; and each expert's mean gate weight.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="RUN|BUNDLE", help="or STORE/NAME, for its latest version"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write an HTML report")


def run_command(options: argparse.Namespace) -> None:
    import msgspec

    from ctrserve.export.inspection.report import inspect_model
    from ctrserve.export.inspection.text_report import format_text_report
    from ctrserve.reporting.html import open_report_file

    with open_report_file(options.html) as html_file:
        report = inspect_model(options.model)
        if html_file:
            from ctrserve.export.inspection.html_report import render_html_report

            html_file.write(render_html_report(report))
    print(msgspec.json.encode(report).decode() if options.json else format_text_report(report))
