"""Show or change which versions of a model receive traffic. Running servers apply it.

--promote, --pin and --latest end a canary and a shadow, unless these are given again.
"""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path


def _parse_canary(text: str) -> tuple[int, float]:
    number_text, _, percent_text = text.partition("=")
    try:
        percent = float(percent_text.removesuffix("%"))
        if 0 <= percent <= 100:
            return int(number_text), percent
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected N=PERCENT, from 0 to 100, such as 4=10; got {text}")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="STORE/NAME", type=Path)
    live_group = parser.add_mutually_exclusive_group()
    live_group.add_argument(
        "--promote", type=int, metavar="N", help="make version N live until a later export"
    )
    live_group.add_argument(
        "--pin", type=int, metavar="N", help="keep version N live; also a rollback"
    )
    live_group.add_argument(
        "--latest", action="store_true", help="serve the newest version that is not held"
    )
    live_group.add_argument("--retire", action="store_true", help="stop serving the model")
    parser.add_argument(
        "--reject", type=int, metavar="N", help="never serve version N again; also a rollback"
    )
    parser.add_argument(
        "--canary",
        type=_parse_canary,
        metavar="N=PERCENT",
        help="send PERCENT of requests to version N; 0 ends it",
    )
    parser.add_argument(
        "--shadow", type=int, metavar="N", help="also score with N, for its metrics"
    )
    parser.add_argument(
        "--force", action="store_true", help="accept a version that needs different requests"
    )
    parser.add_argument("--json", action="store_true", help="print the roles as JSON")


def run_command(options: Namespace) -> None:
    from ctrserve.runtime.store.model_store import find_unused_entries
    from ctrserve.runtime.store.route_update import (
        change_route,
        check_has_versions,
        format_route_summary,
    )
    from ctrserve.runtime.store.stored_model import StoredModel

    changes = {
        name: value
        for name, value in vars(options).items()
        if name not in ("command", "model", "force", "json")
        and value is not None
        and value is not False
    }
    if changes:
        model = change_route(options.model, force=options.force, **changes)
    else:
        check_has_versions(options.model)
        model = StoredModel(options.model)
    roles = model.assign_roles()
    unused_entries = find_unused_entries(options.model, is_store=False)
    for error in (*model.collect_errors().values(), *unused_entries.errors.values()):
        print(f"warning: {error}", file=sys.stderr)
    if options.json:
        print(json.dumps({"live": roles.live, "versions": roles.map_versions()}))
    else:
        print(format_route_summary(model))
