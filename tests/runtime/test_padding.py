"""The loader thread, padding, buffers and batcher: on the CPU provider, and on a GPU if present."""

import asyncio
import gc
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from benchmarks.cuda_emulation import emulate_cuda
from ctrserve import Scorer, UserError, create_app
from ctrserve.cli import main
from ctrserve.runtime.devices import DeviceError
from ctrserve.runtime.gpu import padded_session
from ctrserve.runtime.gpu.io_binding import BoundBuffers, Shape
from ctrserve.runtime.gpu.loader_thread import LOADER_THREAD
from ctrserve.runtime.session_factory import start_device
from ctrserve.service.batching.batch import Batch
from tests.support.ads import make_ad_rows, split_context
from tests.support.servers import CTRSERVE_COMMAND, Server, run_ctrserve, wait_until

FORMAT_1 = Path(__file__).parents[1] / "format-1"
SHARED_CONTEXT_BUNDLE = FORMAT_1 / "fp32"
EMULATED_CUDA_COMMAND = [sys.executable, "-m", "benchmarks.emulated_cuda_cli"]


@pytest.fixture
def emulated_cuda():
    with emulate_cuda():
        yield


@pytest.fixture(
    params=[
        "emulated",
        pytest.param("no-graphs", marks=pytest.mark.gpu),
        pytest.param("graphs", marks=pytest.mark.gpu),
    ]
)
def cuda_mode(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated_cuda")
    return request.param


def make_grouped_rows(row_count, group_size):
    rows = make_ad_rows(row_count, seed=row_count)
    groups = (split_context(rows[i : i + group_size]) for i in range(0, row_count, group_size))
    return [row | context for context, group_rows in groups for row in group_rows]


def add_batch_hook(monkeypatch, hook):
    original = BoundBuffers.write_inputs

    def write_inputs(buffers, *arguments):
        hook(buffers)
        return original(buffers, *arguments)

    monkeypatch.setattr(BoundBuffers, "write_inputs", write_inputs)


def test_padding_preserves_logits(cuda_mode, ads_store):
    sizes = [(9000, 100), (0, 1), (1, 1), (16, 3), (17, 1), (512, 16), (512, 15), (600, 1), (2, 2)]
    for bundle in (ads_store / "ads", SHARED_CONTEXT_BUNDLE):
        cpu_scorer, scorer = (
            Scorer(bundle),
            Scorer(bundle, device="cuda", cuda_graphs=cuda_mode != "no-graphs"),
        )
        assert scorer.session.shares_context == (bundle == SHARED_CONTEXT_BUNDLE)
        tensors = [cpu_scorer.encoder.encode_features(make_grouped_rows(*size)) for size in sizes]
        # All batches run first, to detect a result that aliases a reused buffer.
        logits = [scorer.compute_logits(batch) for batch in tensors]
        for batch, actual in zip(tensors, logits, strict=True):
            expected = cpu_scorer.compute_logits(batch) if len(batch.ids) else []
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("row_count", "group_size", "shape"),
    [(1, 1, (16, 16)), (17, 17, (64, 64)), (512, 16, (512, 32)), (512, 15, (512, 512))],
)
@pytest.mark.usefixtures("emulated_cuda")
def test_batch_uses_smallest_sufficient_shape(row_count, group_size, shape, monkeypatch):
    scorer, used_buffers = Scorer(SHARED_CONTEXT_BUNDLE, device="cuda"), []
    add_batch_hook(monkeypatch, used_buffers.append)
    scorer.score(make_grouped_rows(row_count, group_size))
    assert used_buffers == [scorer.session._buffers[Shape(*shape)]]


@pytest.mark.usefixtures("emulated_cuda")
def test_wide_graph_omits_largest_batch_sizes(monkeypatch):
    cpu_scorer, rows = Scorer(SHARED_CONTEXT_BUNDLE), make_ad_rows(700)
    monkeypatch.setattr(
        padded_session, "_MAX_TENSOR_ELEMENTS", 300 * cpu_scorer.session.max_row_elements
    )
    scorer = Scorer(SHARED_CONTEXT_BUNDLE, device="cuda")
    assert scorer.session.batch_rows == 256
    np.testing.assert_allclose(scorer.score(rows), cpu_scorer.score(rows), atol=1e-6)


@pytest.mark.parametrize("fault", ["nan", "stale"])
@pytest.mark.usefixtures("emulated_cuda")
def test_wrong_output_at_one_batch_size_fails_load(fault, ads_store, monkeypatch):
    original, outputs = BoundBuffers.read_logits, []

    def read_faulty_logits(buffers, row_count):
        logits = original(buffers, row_count)
        if row_count != 2048:
            return logits
        outputs.append(logits)
        return outputs[0] if fault == "stale" else np.append(logits[:-1], np.float32("nan"))

    monkeypatch.setattr(BoundBuffers, "read_logits", read_faulty_logits)
    with pytest.raises(UserError, match=r"in a batch of 2,048 .* cannot be trusted"):
        Scorer(ads_store / "ads", device="cuda")


def test_threads_share_a_session_which_the_loader_thread_frees(cuda_mode):
    scorer = Scorer(SHARED_CONTEXT_BUNDLE, device="cuda", cuda_graphs=cuda_mode != "no-graphs")
    requests = [make_ad_rows(1 + n, n) for n in range(100)]
    with ThreadPoolExecutor(8) as pool:
        concurrent_scores = [scores.tolist() for scores in pool.map(scorer.score, requests)]
    assert concurrent_scores == [scorer.score(rows).tolist() for rows in requests]
    freeing_threads, resources = [], [scorer.session._session, *scorer.session._buffers.values()]
    resource_count = len(resources)
    while resources:
        weakref.finalize(
            resources.pop(), lambda: freeing_threads.append(threading.current_thread().name)
        )
    del scorer
    wait_until(lambda: len(freeing_threads) == resource_count, timeout_seconds=10)
    assert set(freeing_threads) == {"loader"}


def test_server_returns_correct_scores_for_each_request(cuda_mode, ads_store):
    options = ["--device", "cuda", *["--no-cuda-graphs"] * (cuda_mode == "no-graphs")]
    command = EMULATED_CUDA_COMMAND if cuda_mode == "emulated" else CTRSERVE_COMMAND
    scorer, requests = Scorer(ads_store / "ads"), [make_ad_rows(n, n) for n in (1, 200, 3, 40, 1)]
    bulk_rows = make_ad_rows(250) * 80  # three batches, of which two are in flight at a time
    overflowing_rows = [*bulk_rows[:9000], bulk_rows[0] | {"price": 1e25}, *bulk_rows[9001:]]
    with Server(ads_store, *options, command=command) as server:
        bodies = [{"rows": rows} for rows in ([overflowing_rows[9000]], *requests)]
        (status, _), *responses = server.post_simultaneously("ads", bodies)
        assert status == 422
        for rows, (_, response) in zip(requests, responses, strict=True):
            np.testing.assert_allclose(response["scores"], scorer.score(rows), atol=1e-5)
        assert "rows[9000].price" in server.post("ads", {"rows": overflowing_rows}).json()["error"]
        scores = server.fetch_scores("ads", {"rows": bulk_rows})
        np.testing.assert_allclose(scores, scorer.score(bulk_rows), atol=1e-5)
        assert server.fetch_metric("queue_rows") == 0


def test_scoring_continues_while_the_loader_thread_is_busy(cuda_mode, ads_store):
    scorer = Scorer(ads_store / "ads", device="cuda", cuda_graphs=cuda_mode != "no-graphs")
    resume_loader = threading.Event()
    load = LOADER_THREAD.submit(resume_loader.wait, 60)
    assert len(scorer.score(make_ad_rows(3))) == 3
    resume_loader.set()
    assert load.result()


async def post_rows(app, row_count):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        response = await client.post(
            "http://app/v1/models/ads/score", json={"rows": make_ad_rows(row_count)}
        )
    return response.json()["scores"]


@pytest.mark.usefixtures("emulated_cuda")
def test_batcher_encodes_next_batch_while_device_is_busy(ads_store, monkeypatch):
    app, encoded_sizes, resume_device = (
        create_app(ads_store, device="cuda"),
        [],
        threading.Event(),
    )
    encode = Batch.encode_rows
    monkeypatch.setattr(
        Batch, "encode_rows", lambda batch: (encode(batch), encoded_sizes.append(batch.row_count))
    )

    async def send_four_requests():
        responses, counters = [], app.state.get_handler().model_manager.counters
        for row_count, expected_state in enumerate(
            [([1], 0), ([1, 2], 0), ([1, 2], 3), ([1, 2], 7)], 1
        ):
            responses.append(asyncio.create_task(post_rows(app, row_count)))
            while (encoded_sizes, counters.queue_rows[0]) != expected_state:
                await asyncio.sleep(0.001)
        resume_device.set()
        return await asyncio.gather(*responses)

    add_batch_hook(monkeypatch, lambda _: resume_device.wait(60))
    assert list(map(len, asyncio.run(asyncio.wait_for(send_four_requests(), 60)))) == [1, 2, 3, 4]
    assert encoded_sizes == [1, 2, 7]


@pytest.mark.usefixtures("emulated_cuda")
def test_unloaded_version_is_freed_without_garbage_collection(ads_store, tmp_path):
    model_directory = shutil.copytree(ads_store, tmp_path / "store") / "ads"
    app = create_app(model_directory.parent, device="cuda", poll_seconds=0.02)

    async def score_and_reference_session():
        await post_rows(app, 2)
        live = app.state.get_handler().model_manager.get_watcher("ads").model.live
        return weakref.ref(live.scorer.session._session)

    gc.disable()  # as for the objects that a worker freezes at startup
    try:
        session = asyncio.run(score_and_reference_session())
        for version_number in (2, 3):
            shutil.copytree(model_directory / "1", model_directory / ".new").rename(
                model_directory / str(version_number)
            )
        wait_until(lambda: session() is None, timeout_seconds=20)
    finally:
        gc.enable()


FORK_SCRIPT = """
import os, signal, sys
from benchmarks.cuda_emulation import emulate_cuda
from ctrserve import Scorer, UserError

with emulate_cuda():
    scorer = Scorer(sys.argv[1], device="cuda")
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(30)  # terminates a deadlocked child
for use_device in (
    lambda: scorer.score(scorer.sample.rows),
    lambda: Scorer(scorer.path, device="cuda"),
):
    try:
        use_device()
    except UserError as error:
        print(error)
"""


def test_forked_process_gets_device_error_and_exits():
    command = [sys.executable, "-c", FORK_SCRIPT, SHARED_CONTEXT_BUNDLE]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("was forked from")) == (0, 2), result.stderr


def test_cuda_rejects_int8_bundle():
    with pytest.raises(UserError, match=r"int8, whose operations have no CUDA kernels.*fp16"):
        Scorer(FORMAT_1 / "int8", device="cuda")


def test_cuda_does_not_fall_back_to_cpu(ads_store):
    try:
        start_device("cuda")
    except DeviceError:
        result = run_ctrserve("serve", ads_store, "--port", 0, "--device", "cuda")
        assert result.returncode == 1
        assert "NVIDIA GPU" in result.stderr.splitlines()[-1]
        assert "Traceback" not in result.stderr
        with pytest.raises(DeviceError, match="NVIDIA GPU"):
            Scorer(ads_store / "ads", device="cuda")
    else:
        pytest.skip("this machine has a usable GPU")


@pytest.mark.parametrize("device", ["gpu", "cpu-padded"])
def test_unknown_device_is_rejected(device, ads_store, capsys):
    with pytest.raises(UserError, match=f'must be cpu or cuda, got "{device}"'):
        Scorer(ads_store / "ads", device=device)
    assert main(["serve", str(ads_store), "--device", device]) == 1
    assert "must be 'cpu' or 'cuda'" in capsys.readouterr().err


def test_cuda_graphs_require_cuda_device(ads_store, capsys):
    with pytest.raises(UserError, match="CUDA graphs need the device cuda, got cpu"):
        Scorer(ads_store / "ads", cuda_graphs=True)
    assert main(["serve", "--cuda-graphs", str(ads_store)]) == 1
    assert "CUDA graphs need the device cuda" in capsys.readouterr().err


def test_cuda_graphs_variable_must_be_boolean(ads_store, monkeypatch, capsys):
    monkeypatch.setenv("CTRSERVE_CUDA_GRAPHS", "maybe")
    assert main(["serve", str(ads_store)]) == 1
    assert "CTRSERVE_CUDA_GRAPHS: must be a valid boolean" in capsys.readouterr().err
