"""Results as Markdown on stdout and as JSON, with progress on stderr."""

import argparse
import os
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import onnxruntime


def log_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def describe_machine() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{match[1] if match else platform.machine()}, {os.cpu_count()} cores,"
        f" Python {platform.python_version()}, ONNX Runtime {onnxruntime.__version__}"
    )


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [
        "| " + " | ".join(columns) + " |" for columns in [header, ["---"] * len(header), *rows]
    ]
    print(title, "", *lines, "", sep="\n", flush=True)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def write_json(path: Path | None, **results: object) -> None:
    if path is not None:
        path.write_bytes(
            msgspec.json.format(msgspec.json.encode({"machine": describe_machine(), **results}))
        )
