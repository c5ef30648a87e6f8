"""Send a file's rows to a server, and report latency, throughput and cost.

With --rate, requests arrive as a Poisson process at that rate. With --slo-p99-ms, it searches for the
highest rate that meets the SLO. With neither, it sends as fast as the server responds.
"""

import json
import logging
import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ctrserve.commands.data_options import DATA_HELP, add_file_options, bind_file_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="SCORE_URL", help="ends in /score, or for /v2 in /infer")
    parser.add_argument("--data", type=Path, required=True, help=DATA_HELP)
    add_option = partial(parser.add_argument, default=SUPPRESS)  # `run_loadtest` has the defaults
    add_option(
        "--rate",
        type=float,
        action="append",
        metavar="RATE",
        help="requests per second; repeat for more steps",
    )
    add_option("--rows", type=int, metavar="N", help="rows per request (default: 1)")
    add_option("--duration", type=float, metavar="SECONDS", help="seconds per step (default: 10)")
    add_option(
        "--slo-p99-ms", type=float, metavar="MS", help="p99 latency SLO; --rate caps the search"
    )
    add_option(
        "--price-per-hour", type=float, metavar="PRICE", help="server price, to compute the cost"
    )
    add_option("--connections", type=int, metavar="N", help="max requests in flight (default: 64)")
    add_option("--timeout", type=float, metavar="SECONDS", help="response timeout (default: 10)")
    add_option(
        "--format", help="rows (the default) or columns; for /v2, binary (the default) or json"
    )
    add_option(
        "--metrics", action="append", metavar="URL", help="a replica's /metrics; repeat for each"
    )
    parser.add_argument(
        "--api-key",
        default=os.environ.get("CTRSERVE_API_KEY", ""),
        metavar="KEY",
        help="prefer the environment variable CTRSERVE_API_KEY",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write an HTML report")
    add_file_options(parser)


def run_command(options: Namespace) -> None:
    from ctrserve.loadtest.formatting import format_text_report
    from ctrserve.loadtest.runner import run_loadtest
    from ctrserve.reporting.html import open_report_file

    bind_file_options(options, "data")
    arguments = vars(options).copy()
    print_json, html_path, _ = map(arguments.pop, ("json", "html", "command"))
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    report = None
    try:
        with open_report_file(html_path) as html_file:  # an unwritable path fails before the test
            report = run_loadtest(**arguments)
            if html_file:
                from ctrserve.loadtest.html_report import render_html_report

                html_file.write(render_html_report(report))
    finally:  # the result is printed even if writing the HTML file fails
        if report:
            print(
                json.dumps(report.as_dict(), indent=2) if print_json else format_text_report(report)
            )
