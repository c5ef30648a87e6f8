"""On a machine with a GPU: check every model type against PyTorch, then time the reference model.

A batch is timed from encoded rows in the host's memory to logits there, and then requests are timed
over HTTP, which needs wrk. It exits with 1 if any score is wrong.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from benchmarks.baseline_model import build_baseline_inputs, export_baseline
from benchmarks.cuda_emulation import emulate_cuda
from benchmarks.gpu_checks import MODES, TOLERANCES, Check, check_model_type
from benchmarks.gpu_http import HttpResult, count_cpu_workers, make_server, measure_servers
from benchmarks.launch import BenchmarkError
from benchmarks.reference import TRAFFIC, VARIANTS, build_reference_run
from benchmarks.report import (
    add_json_option,
    describe_machine,
    log_progress,
    print_table,
    write_json,
)
from benchmarks.timing import cycle_arguments, time_interleaved
from benchmarks.traffic import Traffic
from ctrserve import Scorer, UserError, export_run
from ctrserve.features.base_scorer import compute_probabilities
from ctrserve.features.layout import Tensors
from ctrserve.models.architecture import ModelType
from ctrserve.models.run import Run, compute_torch_logits
from ctrserve.runtime.cpu_limits import count_usable_cpus
from ctrserve.runtime.session import onnxruntime
from ctrserve.runtime.session_factory import start_device
from ctrserve.runtime.store.bundle import GRAPH_FILE, Precision

Times = dict[int, dict[str, float]]  # microseconds, by rows and engine

_BATCH_ROWS = (1, 8, 64, 200, 512, 2048, 8192)
_BATCHES, _ROWS_PER_REQUEST = 4, 200
_MAX_SMALL_BATCH_ROWS, _LARGE_BATCH_ROWS = 512, 8192
_BASELINES = ("baseline export", "baseline run of the bundle")


def _open_baseline_session(graph: Path, provider: str) -> onnxruntime.InferenceSession:
    """With ONNX Runtime's defaults, which include TF32."""
    session = onnxruntime.InferenceSession(graph, None, [provider], enable_fallback=False)
    if session.get_providers()[0] != provider:
        raise UserError(f"the baseline session is not on {provider}")
    return session


def _make_eager_function(run: Run, device: str) -> Callable[[Tensors], object]:
    network = copy.deepcopy(run.network).to(device)

    @torch.inference_mode()
    def compute_logits(tensors: Tensors) -> object:
        return network(*(torch.from_numpy(part).to(device) for part in tensors)).cpu()

    return compute_logits


def _generate_batches(run: Run, traffic: Traffic, rows: int) -> Iterator[Tensors]:
    """Of requests of up to 200 rows, which have a context each if the model has context features."""
    shared = any(feature.context for feature in run.encoder.schema.features)
    for seed in range(_BATCHES):
        count, size = -(-rows // _ROWS_PER_REQUEST), min(rows, _ROWS_PER_REQUEST)
        requests = traffic.generate_requests(count, size, seed, context=shared)
        merged = [row | r.get("context", {}) for r in requests for row in r["rows"]]
        yield run.encoder.encode_features(merged[:rows])


def measure_latencies(
    options: argparse.Namespace,
    run: Run,
    traffic: Traffic,
    bundles: dict[Precision, Path],
    store: Path,
) -> tuple[Times, dict[str, float]]:
    """Return the times, and the largest score error of each of the product's engines."""
    export_baseline(run.network, store / "plain.onnx")
    scorers = {
        f"{precision}, {mode}": Scorer(bundle, **keywords)
        for precision, bundle in bundles.items()
        for mode, keywords in MODES.items()
    }
    provider = next(iter(scorers.values())).session.provider
    baseline = _open_baseline_session(store / "plain.onnx", provider)
    unbound = _open_baseline_session(bundles["fp32"] / GRAPH_FILE, provider)
    cpu = Scorer(bundles["fp32"], threads=count_usable_cpus())
    torch_device = "cuda" if not options.no_gpu and torch.cuda.is_available() else "cpu"
    eager = _make_eager_function(run, torch_device)
    times, errors = {}, dict.fromkeys(scorers, 0.0)
    for rows in options.rows:
        batches = list(_generate_batches(run, traffic, rows))
        expected = compute_probabilities(compute_torch_logits(run.network, batches[0]))
        for name, scorer in scorers.items():
            scores = compute_probabilities(scorer.compute_logits(batches[0]))
            errors[name] = float(np.abs(scores - expected).max(initial=errors[name]))
        baseline_feeds = [build_baseline_inputs(run.encoder.layout, batch) for batch in batches]
        calls = {
            name: cycle_arguments(scorer.compute_logits, batches)
            for name, scorer in scorers.items()
        } | {
            _BASELINES[0]: cycle_arguments(lambda feed: baseline.run(None, feed), baseline_feeds),
            _BASELINES[1]: cycle_arguments(
                lambda batch: unbound.run(None, cpu.session.build_feed(batch)), batches
            ),
            f"eager PyTorch on {torch_device}": cycle_arguments(eager, batches),
            f"CPU, {count_usable_cpus()} threads": cycle_arguments(cpu.compute_logits, batches),
        }
        for call in calls.values():
            call()  # the first at a new size allocates
        times[rows] = {name: 1e6 * s for name, s in time_interleaved(calls, options.rounds).items()}
    return times, errors


def compare_with_targets(times: Times, http: dict[str, HttpResult]) -> Iterator[list[str]]:
    """Yield each target that was measured, with its speed-up at the size where that is least."""

    def compute_speed_ups(engine: str, baseline: str, sizes: Iterable[int]) -> list[float]:
        return [times[n][baseline] / times[n][engine] for n in sizes if n in times]

    fp32, fp16, baseline = "fp32, default", "fp16, default", _BASELINES[0]
    small, large = range(_MAX_SMALL_BATCH_ROWS + 1), [_LARGE_BATCH_ROWS]
    rates = [result.requests_per_second for result in http.values()]
    targets = [
        (
            f"fp32 against the {baseline}, 1 to 512 rows",
            2,
            compute_speed_ups(fp32, baseline, small),
        ),
        (f"fp32 against the {baseline}, 8,192 rows", 1, compute_speed_ups(fp32, baseline, large)),
        (f"fp16 against the {baseline}, 8,192 rows", 2, compute_speed_ups(fp16, baseline, large)),
        ("fp16 against fp32, every size", 1, compute_speed_ups(fp16, fp32, times)),
        ("HTTP against the CPU workers", 4, [rates[0] / rate for rate in rates[1:]]),
    ]
    for name, target, speed_ups in targets:
        if speed_ups:
            verdict = "met" if min(speed_ups) >= target else "missed"
            yield [name, f"{min(speed_ups):.2f}", str(target), verdict]


def measure_http(
    options: argparse.Namespace, run: Run, traffic: Traffic, bundle: Path, directory: Path
) -> dict[str, HttpResult]:
    worker_count = count_cpu_workers()
    servers = {
        "fp32, CUDA": make_server(bundle, ["--device=cuda"], emulated=options.no_gpu),
        f"fp32, {worker_count} CPU workers": make_server(bundle, [f"--workers={worker_count}"]),
    }
    results = measure_servers(servers, run, traffic, options.http_seconds, directory)
    lines = (
        [name, f"{r.requests_per_second:,.0f}", f"{r.loaded_p99_ms:.1f}", f"{r.lone_p50_ms:.2f}"]
        for name, r in results.items()
    )
    header = ["server", "requests a second", "p99 under load, ms", "p50 alone, ms"]
    print_table("JSON requests of 200 rows.", header, lines)
    return results


def _format_check(check: Check) -> list[str]:
    errors = (check.score_error, check.batch_spread, check.huge_logit_error)
    result = "passed" if check.passed else f"FAILED {check.load_error}".strip()
    return [check.kind, check.precision, check.mode, *(f"{e:.1e}" for e in errors), result]


def _describe_gpus() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return "; ".join(subprocess.check_output(query, text=True).splitlines())


def _parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--no-gpu", action="store_true", help="run the CUDA code path on the CPU provider")
    add(
        "--kinds",
        nargs="*",
        choices=get_args(ModelType),
        default=get_args(ModelType),
        help="to check",
    )
    add("--variant", choices=VARIANTS, default="dcn-v2", help="to time")
    add("--values", type=int, default=TRAFFIC.values, help="in each of its vocabularies")
    add("--rows", nargs="+", type=int, default=_BATCH_ROWS)
    add("--rounds", type=int, default=15)
    add("--http-seconds", type=int, default=5, help="of load on each server; 0 omits HTTP")
    add_json_option(parser)
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse_options(arguments)
    with emulate_cuda() if options.no_gpu else nullcontext():
        return _run_benchmark(options)


def _run_benchmark(options: argparse.Namespace) -> int:
    start_device("cuda")
    device = "No GPU: these are CPU provider times" if options.no_gpu else _describe_gpus()
    checks: list[Check] = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for kind in options.kinds:
            log_progress(f"checking {kind}")
            checks += check_model_type(kind, MODES, directory)
        header = ["kind", "precision", "mode", "score error", "between batches", "huge logit", ""]
        print_table(f"{describe_machine()}. {device}.", header, map(_format_check, checks))

        log_progress(f"timing {options.variant}")
        traffic = replace(TRAFFIC, values=options.values)
        run = build_reference_run(options.variant, traffic)
        bundles = {p: export_run(run, directory / p / "model", precision=p) for p in TOLERANCES}
        times, errors = measure_latencies(options, run, traffic, bundles, directory)
        title = f"{options.variant}, microseconds a batch. Medians of {options.rounds} rounds."
        lines = ([f"{n:,}", *(f"{t:,.0f}" for t in row.values())] for n, row in times.items())
        print_table(title, ["rows", *times[options.rows[0]]], lines)
        http = {}
        if options.http_seconds:
            http = measure_http(options, run, traffic, bundles["fp32"], directory)

    targets = list(compare_with_targets(times, http))
    print_table("Speed-ups.", ["", "measured", "target", ""], targets)
    errors |= {name: result.score_error for name, result in http.items()}
    wrong_engines = [
        name
        for precision, tolerance in TOLERANCES.items()
        for name, error in errors.items()
        if name.startswith(precision) and not error <= tolerance
    ]
    for name in wrong_engines:
        print(f"FAILED: {name} gave a score that is {errors[name]:.1e} from PyTorch's")
    results = {"microseconds": times, "http": http, "score_errors": errors, "targets": targets}
    write_json(options.json, device=device, checks=checks, **results)
    return int(bool(wrong_engines) or not all(check.passed for check in checks))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchmarkError, UserError) as error:
        sys.exit(f"benchmarks.gpu: {error}")
