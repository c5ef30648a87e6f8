"""Node placement, graph capture and memory on the CUDA provider, with stub NVIDIA libraries."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from torch import nn

from ctrserve.export.folding.network import FoldedNetwork
from ctrserve.export.precision.fp16 import convert_to_fp16
from ctrserve.export.tracing import save_graph, simplify_graph, trace_module
from ctrserve.export.width_padding import pad_widths
from ctrserve.features.base_scorer import compute_probabilities
from ctrserve.models.architecture import ModelType
from ctrserve.models.run import compute_torch_logits
from ctrserve.runtime.session import Session
from ctrserve.runtime.store.bundle import read_manifest, write_manifest
from tests.export.test_fp16 import create_gpu_rounding_session
from tests.support import cuda_stub
from tests.support.ads import CONTEXT, FEATURES, make_ad_encoder, make_ad_rows, make_ad_run
from tests.support.servers import Server, run_ctrserve, wait_until

FORMAT_1 = Path(__file__).parents[1] / "format-1"
ARCHITECTURE_OVERRIDES = {
    "dcn": {"structure": "stacked-parallel"},
    "dcn-lowrank": {"activation": "dice"},
    "dcn-mix": {"activation": "prelu"},
    "cin": {"cin_activation": "relu", "cin_split_half": True},
}
# For each graph: its operators on the CPU and its capture error, or the error that rejects it.
LOAD_SCRIPT = """
import json, sys
from itertools import takewhile
from pathlib import Path
from ctrserve.runtime import session as session_module
from ctrserve.runtime.gpu import cuda, padded_session

padded_session._BATCH_SIZES = (16,)
session_module.ContextGroups = id  # no batch is encoded

def load_graph(directory):
    try:
        session = padded_session.PaddedSession(Path(directory, "model.onnx"), None, True)
    except cuda.DeviceError as error:
        return str(error)
    return cuda.list_cpu_operators(session._session), session.capture_error

print(json.dumps([load_graph(directory) for directory in sys.argv[1:]]))
"""
CAPTURED = [[], None]


@pytest.fixture(scope="module")
def library_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("libraries")
    cuda_stub.build_libraries(directory)
    return directory


@pytest.fixture
def stub(library_directory, tmp_path):
    return cuda_stub.CudaStub(library_directory, tmp_path / "calls.log")


def load_graphs(stub, *directories):
    command = [sys.executable, "-c", LOAD_SCRIPT, *directories]
    result = subprocess.run(command, env=stub.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def save_in_directory(graph, directory):
    directory.mkdir()
    save_graph(graph, directory)
    return directory


def count_captured_calls(stub):
    """Return the count of each call in each captured graph. All must be on the captured stream."""
    counters, calls = [], iter(stub.read_calls())
    for capture in (call for call in calls if call.name == "capture"):
        captured_calls = list(takewhile(lambda call: call.name != "end_capture", calls))
        assert {call.stream for call in captured_calls} == {capture.stream}
        counters.append(Counter(call.name for call in captured_calls))
    return counters


@pytest.fixture(scope="module")
def graphs_by_model_type(tmp_path_factory):
    """The run of each model type, and the directories of its fp32 and fp16 graphs."""
    features = [replace(f, size=70_000) if f.name == "ad" else f for f in FEATURES]
    sizes, graphs = {"embedding_dim": 24, "hidden": (64, 48), "rank": 24}, {}
    for model_type in get_args(ModelType):
        overrides = ARCHITECTURE_OVERRIDES.get(model_type, {})
        run = make_ad_run(features=features, kind=model_type, **sizes, **overrides)
        shared_features = () if model_type in ("lr", "fm", "cin", "dcn-lowrank") else CONTEXT
        network, layout = FoldedNetwork(run.network, shared_features).eval(), run.network.layout
        model = trace_module(network, layout, grouped=bool(shared_features))
        pad_widths(model.graph)
        simplify_graph(model)
        directory = tmp_path_factory.mktemp(model_type)
        fp32 = save_in_directory(model, directory / "fp32")
        convert_to_fp16(model, layout, run.encoder.encode_features(run.sample), directory)
        simplify_graph(model)
        assert any(value.dtype.name == "FLOAT16" for value in model.graph.initializers.values())
        fp16 = save_in_directory(model, directory / "fp16")
        graphs[model_type] = run, fp32, fp16, create_gpu_rounding_session(model, layout, directory)
    return graphs


def test_each_model_type_is_captured_with_few_nodes_launches_and_copies(graphs_by_model_type, stub):
    directories = [path for graphs in graphs_by_model_type.values() for path in graphs[1:3]]
    assert load_graphs(stub, *directories) == [CAPTURED] * len(directories)
    node_counts = [
        len(onnx.load(path / "model.onnx", load_external_data=False).graph.node)
        for path in directories
    ]
    for path, node_count, calls in zip(
        directories, node_counts, count_captured_calls(stub), strict=True
    ):
        assert (calls.pop("copy_to_device"), calls.pop("copy_to_host")) == (1, 1), path
        device_copy_count = calls.pop("copy_on_device", 0)  # a Gemm copies a full addend
        assert device_copy_count <= 0.1 * node_count, path
        assert 0.5 * node_count <= calls.pop("kernel") + device_copy_count <= 1.1 * node_count, path
        assert not calls, path
    assert max(np.divide(node_counts[1::2], node_counts[::2])) <= 1.3


@pytest.mark.parametrize("model_type", get_args(ModelType))
@pytest.mark.parametrize("price", [10, 1e6, -1e6])
def test_fp16_keeps_its_error_budget_with_a_huge_number(model_type, price, graphs_by_model_type):
    run, _, _, session = graphs_by_model_type[model_type]
    rows = [row | {"price": price} for row in make_ad_rows(100, seed=1)]
    scores = compute_probabilities(session.run(run.encoder.encode_features(rows)))
    np.testing.assert_allclose(scores, run.score(rows), rtol=0, atol=2e-3)


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, ids, numbers):
        return self.function(numbers)


def test_placement_check_allows_only_shape_arithmetic_on_cpu(stub, tmp_path):
    layout = make_ad_encoder().layout
    functions = {
        "first": lambda x: x.asinh().sum(1),
        "last": lambda x: x.sum(1).asinh(),
        "shapes": lambda x: x[:, :1].expand(x.shape[0], 3).sum(1) + torch.ones(x.shape[0], 2)[:, 0],
    }
    directories = [
        save_in_directory(trace_module(FunctionModule(function), layout), tmp_path / name)
        for name, function in functions.items()
    ]
    int8, fp32, *errors, shape_operators = load_graphs(
        stub, FORMAT_1 / "int8", FORMAT_1 / "fp32", *directories
    )
    assert "would run on the CPU (MatMulIntegerToFloat" in int8
    assert fp32 == CAPTURED
    assert all("would run on the CPU (Asinh)" in error for error in errors), errors
    assert "Concat" in shape_operators[0]


def test_data_dependent_shape_runs_without_capture(stub, tmp_path):
    def add_where_positive(x):
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        return x[:, 1].index_add(0, rows, x[rows, 0])

    directory = save_in_directory(
        trace_module(FunctionModule(add_where_positive), make_ad_encoder().layout),
        tmp_path / "graph",
    )
    ((_, capture_error),) = load_graphs(stub, directory)
    assert "data-dependent shape (NonZero)" in capture_error
    assert not stub.read_calls("capture")


def test_index_guard_runs_on_cuda(stub, tmp_path):
    table = torch.rand(5)
    module = FunctionModule(lambda x: table[x[:, 0].long()] + x.gather(1, x[:, :1].long())[:, 0])
    model = trace_module(module, make_ad_encoder().layout)
    assert len(model.graph.outputs) == 2
    assert load_graphs(stub, save_in_directory(model, tmp_path / "graph")) == [CAPTURED]


def test_concat_and_celu_rewrites_preserve_logits(stub, tmp_path):
    encoder = make_ad_encoder()
    module = FunctionModule(
        lambda x: torch.celu(torch.cat([x * n for n in range(2, 72)], 1)) @ weights
    )
    weights, tensors = torch.linspace(0, 1e-3, 140), encoder.encode_features(make_ad_rows(20))
    directory = save_in_directory(trace_module(module, encoder.layout), tmp_path / "graph")
    assert load_graphs(stub, directory) == [CAPTURED]
    logits = Session(directory / "model.onnx", encoder.layout).run(tensors)
    np.testing.assert_allclose(logits, compute_torch_logits(module, tensors), atol=1e-5)


def test_server_exits_if_device_returns_wrong_scores(stub, ads_store):
    result = run_ctrserve("serve", ads_store, "--port", 0, "--device", "cuda", env=stub.env)
    assert result.returncode == 1
    assert "in a batch of 8,192 on cuda" in result.stderr.splitlines()[-1]


def test_server_reports_no_visible_gpu(library_directory, ads_store, tmp_path):
    env = cuda_stub.CudaStub(library_directory, tmp_path / "calls.log", gpus="").env
    result = run_ctrserve("serve", ads_store, "--port", 0, "--device", "cuda", env=env)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "NVIDIA's driver finds no GPU" in result.stderr


@pytest.mark.parametrize("capability", ["7.0", "10.0"])
def test_server_names_a_gpu_without_kernels(capability, stub, ads_store):
    env = stub.env | {"CUDA_STUB_CAPABILITY": capability.replace(".", "")}
    result = run_ctrserve("serve", ads_store, "--port", 0, "--device", "cuda", env=env)
    assert result.returncode == 1
    message = result.stderr.splitlines()[-1]
    assert f"Stub 9000 has compute capability {capability}," in message
    assert "7.5, 8.0, 8.6, 8.9, 9.0, 12.0" in message


@pytest.fixture
def constant_score_store(ads_store, tmp_path):
    """A store whose sample scores are all 0.5, which is the stub's output."""
    store = shutil.copytree(ads_store, tmp_path / "store")
    bundle = store / "ads" / "1"
    sample = json.loads((bundle / "sample.json").read_text())
    sample["logits"] = [0.0] * len(sample["logits"])
    (bundle / "sample.json").write_text(json.dumps(sample))
    write_manifest(bundle, read_manifest(bundle))
    (bundle.parent / "history.json").unlink()  # it records the digest of the original bundle
    return store


def test_each_gpu_gets_a_device_process_and_a_failed_capture_is_reported(
    library_directory, constant_score_store, tmp_path
):
    stub = cuda_stub.CudaStub(library_directory, tmp_path / "calls.log", gpus="3,GPU-5f")
    env = stub.env | {"CUDA_STUB_FAIL_CAPTURE": "1"}
    with Server(constant_score_store, "--device", "cuda", "--workers", 2, env=env) as server:
        assert len(server.list_device_pids()) == 2
        assert server.fetch_scores("ads", {"rows": make_ad_rows(20)}) == [0.5] * 20
        metadata = server.client.get("/v1/models/ads").json()
        assert (metadata["device"], metadata["provider"]) == ("cuda", "CUDAExecutionProvider")
        assert metadata["cuda_graphs"] is False
        assert "cudaStreamEndCapture failed" in metadata["cuda_graphs_off_reason"]
        assert (
            "cudaStreamEndCapture failed" in server.find_log_entries("no CUDA graphs")[0]["cause"]
        )
        assert server.fetch_metric("version_info", provider="CUDAExecutionProvider") == 1
    assert {call.gpu for call in stub.read_calls("allocate")} == {"3", "GPU-5f"}
    assert not stub.read_calls("replay")


def test_workers_share_one_copy_whose_rollouts_do_not_affect_scoring(stub, constant_score_store):
    model_directory = constant_score_store / "ads"

    def publish_version(number):
        bundle = shutil.copytree(model_directory / "1", model_directory / ".new")
        write_manifest(
            bundle, replace(read_manifest(bundle), created=f"2100-01-0{number}T00:00:00Z")
        )
        bundle.rename(model_directory / str(number))
        wait_until(lambda: len(server.find_log_entries("serving")) == 2 * number)

    with Server(constant_score_store, "--device", "cuda", "--workers", 2, env=stub.env) as server:
        assert server.client.get("/v1/models/ads").json()["cuda_graphs"] is True
        assert len(stub.read_calls("capture")) == 8
        call_count = len(stub.read_calls())
        for row_count in (1, 17, 3000):
            scores = server.fetch_scores("ads", {"rows": make_ad_rows(row_count)})
            assert scores == [0.5] * row_count
        scoring_calls = stub.read_calls()[call_count:]
        initial_bytes = stub.count_allocated_bytes()
        for number in (2, 3, 4):
            publish_version(number)
        wait_until(lambda: stub.count_allocated_bytes() < 2.2 * initial_bytes)  # live and previous
        loading_calls = stub.read_calls("capture", "allocate", "free", "copy_to_device")
    assert len(stub.read_calls("capture")) == 4 * 8
    # A batch is one launch on a stream that does not wait for the null stream, which copies weights.
    assert [call.name for call in scoring_calls] == ["replay", "synchronize"] * 3
    assert {call.stream for call in scoring_calls} <= {c.stream for c in stub.read_calls("stream")}
    # One other thread loads, captures and frees in turn, in a mode that scoring cannot invalidate.
    (loader_thread,) = {call.thread for call in loading_calls}
    assert loader_thread not in {call.thread for call in scoring_calls}
    assert not stub.read_calls("global_capture", "blocking_stream")
