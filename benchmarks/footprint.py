"""Memory over a million requests, and with a table of 2.5 GB in one worker and in two."""

import argparse
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

import ctrserve
from benchmarks.launch import make_ctrserve_server, run_server, select_cores
from benchmarks.memory import list_workers, measure_pss_mb
from benchmarks.reference import TRAFFIC, VARIANTS, build_random_run, build_reference_features
from benchmarks.report import describe_machine, print_table
from benchmarks.work_directory import MODEL_NAME, WorkDirectory, add_work_option
from benchmarks.wrk import run_round, write_bodies
from ctrserve.features.schema import Categorical

_SOAK_REQUESTS, _SOAK_SECONDS = 1_000_000, 5
_LARGE_ROWS = 40_000_000  # of 16 floats
_TOUCHED_ROWS = 20_000  # a request; forty of them reach nearly every page of the table


def run_soak_test(work: WorkDirectory) -> None:
    bodies = [
        msgspec.json.encode(request) for request in TRAFFIC.generate_requests(32_000, 1, seed=1)
    ]
    server_core, client_core = select_cores()
    server, served, rows = (
        make_ctrserve_server(work.prepare_store(work.prepare_run("dcn-v2"))),
        0.0,
        [],
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server(server, server_core, bodies[0]) as endpoint,
    ):
        write_bodies(Path(directory, "bodies"), bodies)
        while served < _SOAK_REQUESTS:
            result = run_round(endpoint, Path(directory, "bodies"), 64, _SOAK_SECONDS, client_core)
            served += result.rate * _SOAK_SECONDS
            rows.append([f"{served:,.0f}", f"{measure_pss_mb(endpoint):.1f}"])
    print_table("### One row a request, 64 connections", ["requests so far", "PSS, MB"], rows)


def measure_large_table(work: WorkDirectory) -> None:
    large = Categorical(name=TRAFFIC.categorical_names[0], size=_LARGE_ROWS, hashed=True)
    run = build_random_run(
        VARIANTS["dcn-v2"], TRAFFIC, [large, *build_reference_features(TRAFFIC)[1:]]
    )
    context = {
        name: value for name, value in TRAFFIC.generate_rows(1, 1)[0].items() if name != large.name
    }
    ids = np.arange(40 * _TOUCHED_ROWS).reshape(40, -1).tolist()
    bodies = [msgspec.json.encode({"context": context, "columns": {large.name: i}}) for i in ids]
    expected = run.score({large.name: ids[0]}, context)
    with tempfile.TemporaryDirectory(dir=work.path) as directory:
        started = time.perf_counter()
        bundle = ctrserve.export_run(run, Path(directory, MODEL_NAME))
        seconds, size = time.perf_counter() - started, (bundle / "model.weights").stat().st_size
        del run
        rows = []
        for count in (1, 2):
            server = make_ctrserve_server(Path(directory))
            server = replace(server, command=[*server.command, "--workers", str(count)])
            with run_server(server, select_cores()[0], bodies[0]) as endpoint:
                for body in bodies * count:  # each on a new connection, so on either worker
                    with closing(endpoint.connect()) as connection:
                        endpoint.post(connection, body)
                error = np.abs(endpoint.score(bodies[0]) - expected).max()
                mapped = ", ".join(
                    f"{w.memory_info().rss / 1e6:,.0f}" for w in list_workers(endpoint)
                )
                rows.append(
                    [str(count), f"{measure_pss_mb(endpoint):,.0f}", mapped, f"{error:.1e}"]
                )
    title = f"### {size / 1e9:.2f} GB of weights, exported in {seconds:.0f} s"
    print_table(
        title, ["workers", "PSS of all, MB", "RSS of each, MB", "largest score error"], rows
    )


def main() -> None:
    sections = {"soak": run_soak_test, "large-table": measure_large_table}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    add_work_option(parser)
    options = parser.parse_args()
    options.work.path.mkdir(parents=True, exist_ok=True)
    print(f"{describe_machine()}.\n")
    for name in options.sections:
        sections[name](options.work)


if __name__ == "__main__":
    main()
