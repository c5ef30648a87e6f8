"""Each reference model's graph alone, on one core, against its baseline export and the core's peak."""

import argparse
import os
from functools import partial

import msgspec
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.baseline_model import build_baseline_inputs
from benchmarks.peers.glue import Model
from benchmarks.reference import TRAFFIC, VARIANTS
from benchmarks.report import add_json_option, describe_machine, print_table, write_json
from benchmarks.timing import Call, cycle_arguments, pin_current_process, time_interleaved
from benchmarks.work_directory import MODEL_NAME, WorkDirectory, add_work_option
from ctrserve import Scorer
from ctrserve.runtime.store.bundle import Precision

_BATCH_ROWS = (1, 256)
_BATCHES = 128
_MATMUL_SHAPES = ((256, 256, 256), (256, 512, 512), (512, 1024, 1024))  # rows, inputs, outputs
_TYPES = {  # operator, input, weights, output
    "fp32": ("MatMul", np.float32, np.float32, TensorProto.FLOAT),
    "int8": ("MatMulInteger", np.uint8, np.int8, TensorProto.INT32),
}


class Timing(msgspec.Struct, kw_only=True):
    variant: str
    rows: int
    precision: str
    microseconds: float
    baseline_microseconds: float
    gflops: float  # of the exported graph's own arithmetic, counted as if no context were shared
    peak_gflops: float
    score_error: float  # the largest, against the baseline export


def _make_matmul_call(precision: str, rows: int, inputs: int, outputs: int) -> Call:
    """One matrix multiplication with constant weights, which ONNX Runtime packs ahead of time."""
    operator, input_type, weight_type, output_type = _TYPES[precision]
    random = np.random.default_rng(0)
    x = random.integers(0, 64, (rows, inputs)).astype(input_type)
    weights = random.integers(-64, 64, (inputs, outputs)).astype(weight_type)
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_tensor_value_info("y", output_type, (rows, outputs))],
        [numpy_helper.from_array(weights, "w")],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return partial(session.run, None, {"x": x})


def measure_graphs(
    variant: str, precisions: list[Precision], work: WorkDirectory, rounds: int
) -> list[Timing]:
    baseline = Model(work.prepare_baseline_model(variant))
    scorers = {
        p: Scorer(work.prepare_store(work.prepare_run(variant), p) / MODEL_NAME) for p in precisions
    }
    if not rounds:
        return []
    encoder = scorers[precisions[0]].encoder
    # The peak is timed in the same rounds, so that the fraction holds on a machine whose speed drifts.
    matmul_calls = {
        (p, shape): _make_matmul_call(p, *shape) for p in precisions for shape in _MATMUL_SHAPES
    }
    timings = []
    for rows in _BATCH_ROWS:
        requests = TRAFFIC.generate_requests(_BATCHES, rows, seed=1, context=bool(baseline.context))
        batches = [
            encoder.encode_features(request["rows"], request.get("context")) for request in requests
        ]
        feeds = [build_baseline_inputs(encoder.layout, batch) for batch in batches]
        calls: dict[object, Call] = {
            "plain": cycle_arguments(lambda feed: baseline.run(**feed), feeds)
        }
        calls.update(
            (p, cycle_arguments(scorer.compute_logits, batches)) for p, scorer in scorers.items()
        )
        calls.update(matmul_calls.items())
        seconds = time_interleaved(calls, rounds)
        expected = baseline.run(*feeds[0].values())  # type: ignore[arg-type]
        for precision, scorer in scorers.items():
            peak = max(2 * np.prod(shape) / seconds[precision, shape] for shape in _MATMUL_SHAPES)
            timing = Timing(
                variant=variant,
                rows=rows,
                precision=precision,
                microseconds=seconds[precision] * 1e6,
                baseline_microseconds=seconds["plain"] * 1e6,
                gflops=scorer.manifest.cost.flops_per_row * rows / seconds[precision] / 1e9,
                peak_gflops=float(peak) / 1e9,
                score_error=float(np.abs(scorer.score(**requests[0]) - expected).max()),
            )
            timings.append(timing)
    return timings


def _format_row(timing: Timing) -> list[str]:
    return [
        timing.variant,
        str(timing.rows),
        timing.precision,
        f"{timing.microseconds:,.0f}",
        f"{timing.baseline_microseconds:,.0f}",
        f"{timing.baseline_microseconds / timing.microseconds:.2f}",
        f"{timing.gflops:.0f}",
        f"{timing.peak_gflops:.0f}",
        f"{timing.gflops / timing.peak_gflops:.0%}",
        f"{timing.score_error:.1e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graphs", description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--precisions", nargs="+", choices=_TYPES, default=list(_TYPES))
    parser.add_argument("--rounds", type=int, default=25, help="0 only prepares the work directory")
    add_work_option(parser)
    add_json_option(parser)
    options = parser.parse_args()
    pin_current_process(min(os.sched_getaffinity(0)))

    timings = [
        timing
        for variant in options.variants
        for timing in measure_graphs(variant, options.precisions, options.work, options.rounds)
    ]
    header = ["model", "rows", "precision", "µs", "plain fp32 µs", "speed-up"]
    header += ["GFLOP/s", "peak GFLOP/s", "fraction of peak", "largest score error"]
    title = (
        f"{describe_machine()}. Medians of {options.rounds} rounds."
        " The peak is ONNX Runtime's MatMul"
        " at its best shape.\nArithmetic is counted for a lone row, so shared context can pass it."
    )
    print_table(title, header, map(_format_row, timings))
    write_json(options.json, timings=timings)


if __name__ == "__main__":
    main()
