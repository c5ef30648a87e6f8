"""The time per row in every input format, for each model type and shape of input.

HTTP times are the server's CPU time, and `Scorer` times this process's. File times are for the
whole of `ctrserve score` on one core, start-up included. Needs Linux and two cores.
"""

import argparse
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil  # type: ignore[import-untyped]
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.cases import SECTIONS, Case
from benchmarks.input_encodings import HttpInput, encode_all_formats
from benchmarks.launch import (
    BenchmarkError,
    Endpoint,
    make_ctrserve_server,
    run_server,
    select_cores,
)
from benchmarks.report import (
    add_json_option,
    describe_machine,
    log_progress,
    print_table,
    write_json,
)
from benchmarks.timing import Call, cycle_arguments, pin_current_process, time_interleaved
from benchmarks.trained_runs import KUAIRAND
from benchmarks.work_directory import MODEL_NAME, WorkDirectory, add_work_option
from ctrserve import Scorer

_BASE_FORMAT = "Scorer, Arrow"
_SLICE_SECONDS = 0.05
_DISTINCT_ROWS, _MAX_BATCHES = 10_000, 100
_TOLERANCE = 1e-5

Clock = Callable[[], float]
Times = dict[str, dict[str, float]]  # microseconds a row, by case and by input format


def _make_cpu_clock(store: Path) -> Clock:
    """Return a function that reads the CPU seconds of all processes of the server of `store`."""
    (server,) = (child for child in psutil.Process().children() if str(store) in child.cmdline())
    # This is Linux's encoding of clock_getcpuclockid, which Python does not expose.
    clock_ids = [~process.pid << 3 | 2 for process in (server, *server.children(recursive=True))]
    return lambda: sum(map(time.clock_gettime, clock_ids))


def _make_calls(
    case: Case, size: int, scorer: Scorer, endpoint: Endpoint, stack: ExitStack
) -> dict[str, Call]:
    """A call for each input format, once it has given the same scores as the others."""
    count = min(max(_DISTINCT_ROWS // size, 1), _MAX_BATCHES)
    table = case.table(count * size)
    batches = [
        encode_all_formats(case, table.slice(index * size, size), endpoint)
        for index in range(count)
    ]
    expected = scorer.score(table.slice(0, size))
    connection = stack.enter_context(closing(endpoint.connect()))
    calls = {}
    for input_format, first in batches[0].items():
        function: Callable[[Any], object] = scorer.score
        if isinstance(first, HttpInput):
            scores = first.endpoint.score(first.body)
            function = methodcaller("post", connection)
        else:
            scores = scorer.score(first)
        if not np.abs(scores - expected).max() <= _TOLERANCE:
            raise BenchmarkError(
                f"{case.name}: {input_format} gives other scores than {_BASE_FORMAT}"
            )
        calls[input_format] = cycle_arguments(function, [batch[input_format] for batch in batches])
    return calls


def _measure_cpu_seconds(call: Call, clock: Clock) -> float:
    """Return the mean CPU seconds of `call` over a short time slice."""
    call()
    start, call_count = clock(), 0
    deadline = time.perf_counter() + _SLICE_SECONDS
    while time.perf_counter() < deadline:
        call()
        call_count += 1
    time.sleep(0.001)  # another process's clock is exact only while it is idle
    return (clock() - start) / call_count


def time_calls(
    stores: dict[Case, Path], sizes: Sequence[int], rounds: int, server_core: int
) -> dict[int, Times]:
    results: dict[int, Times] = {size: {} for size in sizes}
    for case, store in stores.items():
        log_progress(f"timing {case.name}")
        scorer, server = Scorer(store / MODEL_NAME), make_ctrserve_server(store)
        with run_server(server, server_core, b'{"rows": []}') as endpoint:
            server_clock = _make_cpu_clock(store)
            for size in sizes:
                with ExitStack() as stack:
                    calls = _make_calls(case, size, scorer, endpoint, stack)
                    gc.freeze()  # the collector would otherwise walk the benchmark's own data
                    samples: dict[str, list[float]] = {name: [] for name in calls}
                    for name in list(calls) * rounds:
                        clock = server_clock if name.startswith("HTTP") else time.process_time
                        samples[name].append(_measure_cpu_seconds(calls[name], clock))
                    gc.unfreeze()
                results[size][case.name] = {
                    name: statistics.median(seconds) / size * 1e6
                    for name, seconds in samples.items()
                }
    return results


def _write_table(table: pa.Table, path: Path) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        with path.open("wb") as file:
            for batch in table.to_batches(_DISTINCT_ROWS):
                file.write(msgspec.json.Encoder().encode_lines(batch.to_pylist()))


def time_files(case: Case, store: Path, rows: int, formats: Sequence[str]) -> dict[str, float]:
    table = case.table(rows)
    scorer = Scorer(store / MODEL_NAME)
    chunk = table.slice(0, _DISTINCT_ROWS)
    times = time_interleaved({_BASE_FORMAT: partial(scorer.score, chunk)}, 3)
    times[_BASE_FORMAT] *= 1e6 / len(chunk)
    for suffix in formats:
        log_progress(f"scoring {case.name} from {suffix}")
        with tempfile.TemporaryDirectory() as directory:
            data, out = Path(directory, f"rows.{suffix}"), Path(directory, "scores.csv")
            _write_table(table, data)
            command = [
                sys.executable,
                "-m",
                "ctrserve",
                "score",
                str(store / MODEL_NAME),
                str(data),
            ]
            start = time.perf_counter()
            subprocess.run([*command, "--out", out], check=True)
            times[f"score, {suffix}"] = (time.perf_counter() - start) / rows * 1e6
            scores = np.loadtxt(out, skiprows=1, ndmin=1)
        if (
            len(scores) != rows
            or not np.abs(scores[: len(chunk)] - scorer.score(chunk)).max() <= _TOLERANCE
        ):
            raise BenchmarkError(f"{case.name}: {suffix} gives other scores than {_BASE_FORMAT}")
    return times


def print_times(title: str, times: Times, *, against_first_case: bool) -> None:
    first_name, first = next(iter(times.items()))

    def format_cell(case_times: dict[str, float], input_format: str) -> str:
        if input_format not in case_times:
            return ""
        interface = input_format.partition(",")[0]
        fastest = min(value for name, value in case_times.items() if name.startswith(interface))
        ratio = case_times[input_format] / (first[input_format] if against_first_case else fastest)
        return f"{case_times[input_format]:.2f} ({ratio:.2f})"

    base = f"`{first_name}`" if against_first_case else "the interface's fastest format"
    rows = (
        [name, *(format_cell(case_times, input_format) for input_format in first)]
        for name, case_times in times.items()
    )
    print_table(f"### {title}: µs a row (and over that of {base})", ["", *first], rows)


def run_section(section: str, work: WorkDirectory, options: argparse.Namespace) -> dict[int, Times]:
    cases = SECTIONS[section]
    stores = {
        case: work.prepare_store(work.prepare_run(case.model, case.build_run)) for case in cases
    }
    if not options.rounds:
        return {}
    results = time_calls(stores, options.sizes, options.rounds, options.server_core)
    for size, times in results.items():
        comparable = section in ("inputs", "vocabulary")
        print_times(f"{section}, calls of {size:,}", times, against_first_case=comparable)
    if rows := options.file_rows:
        # How a file is read does not depend on the model, so few cases take every format.
        all_formats = cases[0] if section in ("inputs", "kuairand") else None
        results[rows] = {
            case.name: time_files(
                case,
                store,
                rows,
                ["parquet", "csv", "jsonl"] if case is all_formats else ["parquet"],
            )
            for case, store in stores.items()
        }
        print_times(f"{section}, a file of {rows:,}", results[rows], against_first_case=False)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.input_formats", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 200, 10_000], metavar="ROWS")
    parser.add_argument("--file-rows", type=int, default=1_000_000, help="0 skips the files")
    parser.add_argument("--rounds", type=int, default=5, help="0 only prepares the work directory")
    add_work_option(parser)
    add_json_option(parser)
    options = parser.parse_args()

    print(f"{describe_machine()}. Medians of {options.rounds} rounds; each file is scored once.\n")
    results = {}
    try:
        options.server_core, client_core = select_cores()
        pin_current_process(client_core)
        for section in options.sections:
            if section == "kuairand" and not KUAIRAND.is_dir():
                log_progress(f"skipping kuairand: {KUAIRAND} is not there")
                continue
            results[section] = run_section(section, options.work, options)
            write_json(options.json, microseconds_per_row=results)
    except BenchmarkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
