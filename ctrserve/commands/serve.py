"""Serve every model in a store over HTTP.

Each option is also a variable: --max-rows is CTRSERVE_MAX_ROWS.
"""

import os
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: ArgumentParser) -> None:
    from ctrserve.service.settings import BOOLEAN_TYPES, VARIABLE_PREFIX, Settings

    store = os.environ.get(f"{VARIABLE_PREFIX}STORE")
    parser.add_argument(
        "store",
        metavar="STORE",
        nargs="?" if store else None,
        default=store,
        help="a directory of models",
    )
    for name, field in Settings.model_fields.items():
        default_text = f" (default: {field.default})" if field.default else ""
        keywords: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if field.annotation in BOOLEAN_TYPES:
            keywords = {"action": BooleanOptionalAction}
        help_text = f"{field.description}{default_text}"
        parser.add_argument(_format_flag(name), default=SUPPRESS, help=help_text, **keywords)


def run_command(options: Namespace) -> None:
    from ctrserve.service.processes.supervisor import serve_store
    from ctrserve.service.settings import Settings, load_settings

    flags = {name: value for name, value in vars(options).items() if name in Settings.model_fields}
    serve_store(Path(options.store), load_settings(flags, _format_flag))
