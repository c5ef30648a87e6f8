"""Generate a synthetic click log, train on it, export the model and serve it."""

import json
import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

MODEL_NAME = "demo"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--port",
        type=int,
        default=8000,
        metavar="PORT",
        help="the port to listen on (default: 8000)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIRECTORY",
        help="write the log, the run and the store to this new directory, and do not serve",
    )


def run_command(options: Namespace) -> None:
    from ctrserve.common.filesystem import create_directory_atomically, create_temporary_directory
    from ctrserve.service.processes.sockets import reserve_port
    from ctrserve.service.processes.supervisor import serve_store
    from ctrserve.service.settings import Settings

    if options.out is not None:
        if (options.out / "store" / MODEL_NAME).is_dir():  # a repeated `docker compose up`
            print(f"{options.out} already contains the demo; nothing was changed.", file=sys.stderr)
        else:
            with create_directory_atomically(options.out) as directory:
                _build_demo_store(directory)
        print(options.out / "store")
        return
    # Without the environment, where an API key would make the printed request fail.
    settings = Settings.model_construct(port=options.port, workers=1, drain_seconds=0)
    reserve_port(settings.host, settings.port).close()  # fail early if the port is in use
    with create_temporary_directory() as directory:
        _build_demo_store(directory)
        serve_store(directory / "store", settings, _print_usage)


def _build_demo_store(directory: Path) -> None:
    from ctrserve.data.synthetic_log import build_demo_config, write_demo_log
    from ctrserve.export.pipeline import export_run
    from ctrserve.models.training.pipeline import train

    print(
        "Generating a synthetic click log: its rows are random, not real traffic.", file=sys.stderr
    )
    write_demo_log(directory / "clicks.csv")
    run = train(directory / "clicks.csv", directory / "run", config=build_demo_config())
    print("Exporting to ONNX and checking against PyTorch.", file=sys.stderr)
    export_run(run, directory / "store" / MODEL_NAME)


def _print_usage(url: str) -> None:
    from ctrserve.data.synthetic_log import build_demo_request

    body = shlex.quote(json.dumps(build_demo_request()))
    print("\nServing a model trained on synthetic data. Score two ads from another terminal:\n")
    print(f"curl -s {url}/v1/models/{MODEL_NAME}/score -d {body}\n")
    print(f"The API is at {url}/docs and the metrics at {url}/metrics. Ctrl-C stops.", flush=True)
