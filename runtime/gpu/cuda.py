"""Create sessions on ONNX Runtime's CUDA provider, and reject any fallback to the CPU."""

import io
from contextlib import closing, redirect_stdout
from functools import cache
from pathlib import Path

from ctrserve.runtime.devices import CUDA_HINT, DeviceError, check_compute_capability
from ctrserve.runtime.gpu.stream import Stream
from ctrserve.runtime.session import LOG_FATAL_ONLY, create_session_options, onnxruntime

PROVIDER = "CUDAExecutionProvider"

_PROVIDER_OPTIONS = {
    "use_tf32": "0",  # TF32 would change scores by more than 1e-5
    "arena_extend_strategy": "kSameAsRequested",  # the default allocates up to twice a table's size
}
_CAPTURE_ERROR_TEXT = "cannot use the graph capture feature"
# Their kernels synchronize with the device to read the output shape.
_DATA_DEPENDENT_SHAPE_OPERATORS = {"Compress", "NonZero"}


@cache
def _load_libraries() -> None:
    if PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError(f"this build of ONNX Runtime has no CUDA provider; {CUDA_HINT}")
    check_compute_capability()
    onnxruntime.set_default_logger_severity(LOG_FATAL_ONLY)
    with redirect_stdout(io.StringIO()) as output:  # preload_dlls prints errors instead of raising
        onnxruntime.preload_dlls()
    if output.getvalue().startswith("Failed"):
        raise DeviceError(f"{output.getvalue().partition(':')[0]}; {CUDA_HINT}")


def create_stream() -> Stream:
    _load_libraries()
    return Stream()


def create_cuda_session(graph_path: Path, stream: Stream) -> onnxruntime.InferenceSession:
    """Return a session with no tensor data on the CPU. Run it with `create_run_options`.

    ONNX Runtime's own capture is enabled and never used, because it then rejects a graph that copies
    tensors to or from the CPU. `disable_cpu_ep_fallback` would also reject shape arithmetic, such as
    a module's `x.size(0) * 2`, which runs on the CPU by design and copies nothing.
    """
    if (session := _try_create_session(graph_path, stream, enable_capture=True)) is not None:
        # A CPU node that reads a graph input or writes a graph output has no copy node to reject.
        memory_infos = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        if all(memory_info.name == "Cuda" for memory_info in memory_infos):
            return session
    session = session or _try_create_session(graph_path, stream, enable_capture=False)
    operators = list_cpu_operators(session)
    cause = ", ".join(operators) or "a branch, a loop, or a data-dependent shape, as in x[x > 0]"
    raise DeviceError(
        f"part of the model would run on the CPU ({cause}); use operators that have CUDA kernels,"
        " or serve the model on the CPU"
    )


def check_graph_capture(session: onnxruntime.InferenceSession) -> None:
    """Name the operator that would fail a capture, which CUDA's own error does not."""
    subgraphs = session.get_provider_graph_assignment_info()
    operators = {node.op_type for subgraph in subgraphs for node in subgraph.get_nodes()}
    if unsupported := operators & _DATA_DEPENDENT_SHAPE_OPERATORS:
        raise DeviceError(
            f"the model has a data-dependent shape ({min(unsupported)}), which a CUDA graph cannot"
            " capture; use torch.where instead of a mask"
        )


def check_gpu() -> None:
    from onnxruntime.datasets import get_example  # after `session` has disabled telemetry

    with closing(create_stream()) as stream:
        create_cuda_session(Path(get_example("sigmoid.onnx")), stream)


def list_cpu_operators(session: onnxruntime.InferenceSession) -> list[str]:
    subgraphs = [s for s in session.get_provider_graph_assignment_info() if s.ep_name != PROVIDER]
    return sorted({node.op_type for subgraph in subgraphs for node in subgraph.get_nodes()})


def create_run_options() -> onnxruntime.RunOptions:
    """A run with these options only enqueues its kernels on the session's stream."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = LOG_FATAL_ONLY
    options.add_run_config_entry("gpu_graph_id", "-1")  # disables ONNX Runtime's own capture
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def _try_create_session(
    graph_path: Path, stream: Stream, *, enable_capture: bool
) -> onnxruntime.InferenceSession | None:
    """Return None if `enable_capture` is set and the graph does not support capture."""
    options = create_session_options(threads=1)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider_options = _PROVIDER_OPTIONS | {
        "enable_cuda_graph": str(int(enable_capture)),
        "user_compute_stream": str(stream.address),
    }
    providers = [(PROVIDER, provider_options)]
    try:
        session = onnxruntime.InferenceSession(
            graph_path, options, providers, enable_fallback=False
        )
    except Exception as error:
        if _CAPTURE_ERROR_TEXT in str(error):
            return None
        cause = " ".join(str(error).split())[-250:]  # omits source paths and C++ signatures
        raise DeviceError(f"CUDA initialization failed (...{cause}); {CUDA_HINT}") from error
    if session.get_providers()[0] != PROVIDER:  # ONNX Runtime falls back to the CPU silently
        raise DeviceError(f"ONNX Runtime could not load its CUDA provider; {CUDA_HINT}")
    return session
