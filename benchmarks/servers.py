"""ctrserve beside a plain FastAPI service, Triton and Mosec: the same weights, rows and core.

The peers run the plain fp32 export, and those named `-int8` its static quantization. Those named
`-tensors` get rows that are already encoded, which is a smaller job, so they are listed but are not the
better peer of the ratios. Needs Linux and wrk.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.baseline_model import build_baseline_inputs
from benchmarks.launch import (
    BenchmarkError,
    Endpoint,
    make_named_server,
    make_other_server,
    run_server,
    select_cores,
)
from benchmarks.peers.glue import make_record_type
from benchmarks.reference import VARIANTS
from benchmarks.report import (
    add_json_option,
    describe_machine,
    log_progress,
    print_table,
    write_json,
)
from benchmarks.traffic import Row, split_into_requests
from benchmarks.trained_runs import KUAIRAND
from benchmarks.work_directory import PEER_PACKAGES, WorkDirectory, add_work_option
from benchmarks.workloads import SERVERS, WORKLOADS, Tuning, Workload, get_precision
from benchmarks.wrk import Round, run_round, write_bodies
from ctrserve.features.base_scorer import Scores
from ctrserve.models.run import Run

_TOLERANCES = {"fp32": 1e-5, "int8": 0.1}  # on any one score, against PyTorch

_DISTINCT_ROWS = 32_000
_CHECKED_ROWS = 1000
_WARM_UP_SECONDS = 1
_OTHER = "other-"  # prefixes the servers of --against


class Result(msgspec.Struct):
    tuning: dict[str, int]
    score_error: float
    rounds: list[Round] = []

    def compute_median(self, metric: str) -> float:
        median: float = statistics.median(
            getattr(result_round, metric) for result_round in self.rounds
        )
        return median


def measure_workload(
    workload: Workload,
    tunings: Mapping[str, Tuning],
    work: WorkDirectory,
    rounds: int,
    seconds: int,
    seed: int,
    other_checkout: Path | None = None,
) -> dict[str, Result]:
    """Start the servers, check their responses, then load one at a time in alternating order."""
    servers = {
        name: make_named_server(name, workload.get_variant(name), t, work)
        for name, t in tunings.items()
    }
    if other_checkout is not None:
        servers |= {
            _OTHER + name: make_other_server(name, workload.variant, other_checkout.resolve(), work)
            for name in tunings
            if name.startswith("ctrserve") and workload.get_variant(name) in VARIANTS
        }
    if not rounds:
        return {}
    variants = {workload.variant, *map(workload.get_variant, servers)}
    runs = {variant: Run.load(work.prepare_run(variant)) for variant in variants}
    run = runs[workload.variant]
    requests = split_into_requests(
        workload.generate_table(_DISTINCT_ROWS, seed),
        workload.rows,
        [f.name for f in run.encoder.schema.features if f.context and workload.sends_context],
    )
    checked_requests = requests[: _CHECKED_ROWS // workload.rows]
    expected_by_variant = {
        variant: [runs[variant].score(**request) for request in checked_requests]
        for variant in variants
    }
    raw = [msgspec.json.encode(request) for request in requests]
    encoded = _encode_tensor_bodies(run, requests) if any(map(_takes_tensors, servers)) else []
    bodies = {name: encoded if _takes_tensors(name) else raw for name in servers}
    server_core, client_core = select_cores()

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def apply_load(name: str, duration: int) -> Round:
            endpoint = servers[name].endpoint
            result = run_round(
                endpoint, directory / name, workload.connections, duration, client_core
            )
            endpoint.score(bodies[name][0])  # waits for the work that wrk left in its queue
            return result

        results = {}
        for name, server in servers.items():
            stack.enter_context(run_server(server, server_core, bodies[name][0]))
            expected = expected_by_variant[workload.get_variant(name)]
            error = _check_responses(name, server.endpoint, bodies[name], expected)
            results[name] = Result(tunings[name.removeprefix(_OTHER)]._asdict(), error)
            write_bodies(directory / name, bodies[name])
            apply_load(name, _WARM_UP_SECONDS)
        for index in range(rounds):
            for name in reversed(servers) if index % 2 else servers:
                result = apply_load(name, seconds)
                results[name].rounds.append(result)
                log_progress(
                    f"round {index + 1}, {name}: {result.rate:,.0f}/s, p50 {result.p50_ms} ms"
                )
    return results


def _takes_tensors(name: str) -> bool:
    return name.endswith("-tensors")


def _encode_tensor_bodies(run: Run, requests: Sequence[Row]) -> list[bytes]:
    rows = [row | request.get("context", {}) for request in requests for row in request["rows"]]
    layout = run.encoder.layout
    records = np.empty(len(rows), make_record_type(layout.id_width, layout.number_width))
    for name, tensor in build_baseline_inputs(layout, run.encoder.encode_features(rows)).items():
        records[name] = tensor
    return [chunk.tobytes() for chunk in records.reshape(len(requests), -1)]


def _check_responses(
    name: str, endpoint: Endpoint, bodies: Sequence[bytes], expected: Sequence[Scores]
) -> float:
    """The largest error. Requests are sent together, so that merged batches are checked too."""
    with ThreadPoolExecutor(16) as clients:
        responses = list(clients.map(endpoint.score, bodies[: len(expected)]))
    if list(map(len, responses)) != list(map(len, expected)):
        raise BenchmarkError(f"{name} gave the wrong number of scores")
    error = float(np.abs(np.concatenate(responses) - np.concatenate(expected)).max())
    tolerance = _TOLERANCES[get_precision(name)]
    if not error <= tolerance:
        raise BenchmarkError(f"{name} is {error:.2g} from PyTorch's scores, past {tolerance:g}")
    return error


def print_results(workload: Workload, results: Mapping[str, Result]) -> None:
    metric, best, label = ("p50_ms", min, "p50") if workload.is_latency else ("rate", max, "rate")

    def find_better_peer(suffix: str) -> str:
        peers = [name + suffix for name in PEER_PACKAGES if name + suffix in results]
        return best(peers, key=lambda name: results[name].compute_median(metric), default="")

    bases = {
        "better peer's": find_better_peer(""),
        "better int8 peer's": find_better_peer("-int8"),
        "plain's": "plain",
    }
    bases = {title: base for title, base in bases.items() if base in results}

    def format_ratio(name: str, base: str) -> str:
        """The median and quartiles of the rounds' ratios, in which the machine's drift cancels."""
        if base not in results:
            return ""
        pairs = zip(results[name].rounds, results[base].rounds, strict=True)
        ratios = [getattr(first, metric) / getattr(second, metric) for first, second in pairs]
        return "{1:.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(ratios, [0.25, 0.5, 0.75]))

    def format_row(name: str, result: Result) -> list[str]:
        return [
            name,
            f"{result.compute_median('rate'):,.0f}",
            f"{result.compute_median('p50_ms'):.3f}",
            f"{result.compute_median('p99_ms'):.2f}",
            *(format_ratio(name, base) for base in (*bases.values(), _OTHER + name)),
            f"{result.score_error:.1e}",
        ]

    header = ["server", "requests/s", "p50 ms", "p99 ms"]
    header += [f"{label} / {base}" for base in (*bases, "other checkout's")]
    rows = (format_row(*entry) for entry in results.items())
    print_table(f"### {workload.title}", [*header, "largest score error"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.servers", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--rounds", type=int, default=21, help="0 only prepares the work directory")
    parser.add_argument("--seconds", type=int, default=1, help="of each server in each round")
    parser.add_argument("--seed", type=int, default=1, help="of the request bodies")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="also run its ctrserve")
    add_work_option(parser)
    add_json_option(parser)
    options = parser.parse_args()
    if shutil.which("wrk") is None:
        sys.exit("wrk is not installed; on Debian or Ubuntu, run `apt install wrk`")

    print(f"{describe_machine()}. Medians of {options.rounds} rounds of {options.seconds} s.")
    print(
        "Scores must be within {fp32:g} of PyTorch's, or {int8:g} in int8.\n".format(**_TOLERANCES)
    )
    measured = {}
    for name in options.workloads:
        workload = WORKLOADS[name]
        if workload.variant == "kuairand" and not KUAIRAND.is_dir():
            log_progress(f"skipping {name}: {KUAIRAND} is not there")
            continue
        tunings = {s: tuning for s, tuning in workload.servers.items() if s in options.servers}
        try:
            results = measure_workload(
                workload,
                tunings,
                options.work,
                options.rounds,
                options.seconds,
                options.seed,
                options.against,
            )
        except BenchmarkError as error:
            sys.exit(f"{name}: {error}")
        if results:
            measured[name] = results
            print_results(workload, results)
            write_json(options.json, seconds=options.seconds, seed=options.seed, workloads=measured)


if __name__ == "__main__":
    main()
