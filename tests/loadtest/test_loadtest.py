"""The load generator, against the real server and against stub servers that inject faults."""

import json
import os
import signal
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrserve import UserError, export_run, run_loadtest
from ctrserve.features.encoder import Encoder
from ctrserve.loadtest.formatting import format_text_report
from ctrserve.loadtest.generator import Load, Trace, generate_load, sample_arrival_times
from ctrserve.loadtest.html_report import render_html_report
from ctrserve.loadtest.payloads import build_bodies
from ctrserve.loadtest.results import summarize_step
from ctrserve.loadtest.runner import find_max_rate_step
from ctrserve.loadtest.server_metrics import compute_server_times
from ctrserve.loadtest.target import Address, Target
from tests.support.ads import CONTEXT, make_ad_rows, split_context
from tests.support.servers import Server, run_ctrserve, wait_until

SCORE_PATH, INFER_PATH = "/v1/models/ads/score", "/v2/models/ads/infer"
SHORT_RUN = {"duration": 0.3, "connections": 4}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", make_ad_rows(200))


@contextmanager
def run_stub_server(handle_request):
    """Run a server that calls `handle_request(handler, request_index)` for each request."""
    request_indices = iter(range(10**9))

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            handle_request(self, next(request_indices))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Address(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


def send_response(handler, status=200, body=b"{}", extra_headers=b""):
    header = b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n%b\r\n" % (status, len(body), extra_headers)
    handler.wfile.write(header + body)


def run_step_against_stub(handle_request, rate, seconds=0.4, connections=2, timeout=30):
    load = Load(rate=rate, seconds=seconds, connections=connections, timeout=timeout)
    with run_stub_server(handle_request) as address:
        return summarize_step(
            generate_load(address, [b"POST / HTTP/1.1\r\n\r\n"], load), load, 1, None
        )


def test_command_writes_json_and_html_reports(ads_server, data_path, tmp_path):
    options = ["--rate=50", "--rate=200", "--rows", 7, "--duration", 1, "--price-per-hour", 0.36]
    html_path = tmp_path / "new" / "report.html"
    env = os.environ | {"HOME": os.devnull}
    url = ads_server.url + SCORE_PATH
    before = ads_server.fetch_metric("rows_total")
    process = run_ctrserve(
        "loadtest", url, "--data", data_path, *options, "--json", "--html", html_path, env=env
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.splitlines() == [f"{r}.0 requests per second for 1 s" for r in (50, 200)]
    report = json.loads(process.stdout)
    assert [step["requests"] for step in report["steps"]] == [50, 200]
    assert ads_server.fetch_metric("rows_total") - before == 7 * (1 + 50 + 200)
    assert (report["errors"], report["rate"], report["version"]) == (0, 200, 1)
    assert 0 < report["p50_ms"] <= report["p99_ms"] <= report["p999_ms"] <= report["max_ms"]
    assert 0 < report["requests_per_second"] <= 200
    assert report["cost_per_million_scores"] == pytest.approx(100 / report["rows_per_second"])
    server = report["server"]
    assert server["requests"] == 200
    assert list(server["stage_ms"]) == ["decode", "queue", "encode", "inference", "total"]
    assert server["batch_rows"]["mean"] >= 7
    assert html_path.read_text().count("<svg") == 2
    assert list(html_path.parent.iterdir()) == [html_path]


@pytest.mark.parametrize(
    ("path", "body_format"),
    [(SCORE_PATH, "rows"), (SCORE_PATH, "columns"), (INFER_PATH, "json"), (INFER_PATH, "binary")],
)
def test_bodies_produce_same_scores_as_file_rows(ads_server, tmp_path, path, body_format):
    context, per_row_features = split_context(make_ad_rows(5))
    rows = [row | context for row in per_row_features] + make_ad_rows(5, seed=1)
    target = Target(ads_server.url + path, "")
    bodies = build_bodies(target, write_rows(tmp_path / "rows.jsonl", rows), 5, body_format)
    scores = []
    for body in bodies:
        response = ads_server.client.post(path, content=body.content, headers=body.headers)
        if body_format == "binary":
            scores += np.frombuffer(response.content[-20:], "<f4").tolist()
        else:
            scores += response.json().get("scores") or response.json()["outputs"][0]["data"]
    np.testing.assert_allclose(scores, ads_server.fetch_scores("ads", {"rows": rows}), atol=1e-6)
    if path == SCORE_PATH:
        assert [set(json.loads(body.content)["context"]) for body in bodies] == [
            set(CONTEXT),
            set(),
        ]


def test_closed_loop_repeats_file_shorter_than_one_request(ads_server, data_path):
    report = run_loadtest(
        ads_server.url + "/v1/models/ads/versions/1/score", data_path, rows=450, **SHORT_RUN
    )
    step = report.headline
    assert (step.rate, step.errors) == (None, 0)
    assert step.server.requests == step.requests >= 4
    assert step.rows_per_second == 450 * step.requests_per_second
    assert "full speed" in format_text_report(report)
    assert "\x1b" not in format_text_report(msgspec.structs.replace(report, kind="\x1b[2J"))


def test_unreachable_slo_reports_no_max_rate_or_cost(ads_server, data_path):
    options = {"slo_p99_ms": 1e-6, "price_per_hour": 1, "duration": 0.05, "rate": 100}
    report = run_loadtest(ads_server.url + SCORE_PATH, data_path, **options)
    assert (report.max_rate, report.cost_per_million_scores) == (None, None)
    assert "No rate tried" in format_text_report(report)


def test_server_stall_raises_p99_latency(ads_server, data_path):
    (worker,), before = ads_server.list_workers(), ads_server.fetch_metric("rows_total")

    def suspend_worker():
        wait_until(lambda: ads_server.fetch_metric("rows_total") > before + 5)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(0.5)
        worker.send_signal(signal.SIGCONT)

    stall_thread = threading.Thread(target=suspend_worker)
    stall_thread.start()
    # Measured from the send time, only two of these 600 requests would be slow.
    report = run_loadtest(
        ads_server.url + SCORE_PATH, data_path, rate=200, duration=3, connections=2
    )
    stall_thread.join()
    assert report.headline.p99_ms > 400
    assert report.headline.errors == 0
    assert any("connections busy" in warning for warning in report.collect_warnings())


def test_loadtest_accepts_api_key_and_headerless_file(ads_run, tmp_path):
    encoder = ads_run.encoder
    names = ("click", *(column.name for column in encoder.schema.get_columns()))
    schema = msgspec.structs.replace(encoder.schema, file_columns=names)
    run = type(ads_run)(Encoder(schema, encoder.vocabulary), ads_run.network, make_ad_rows(20))
    export_run(run, tmp_path / "store" / "ads")
    data_path = tmp_path / "rows.tsv"
    data_path.write_text("1\t7\tad-1\t3.5\ta,b\t30\ttop\tc\n")
    with Server(tmp_path / "store", "--api-key", "open") as server:
        with pytest.raises(UserError, match="CTRSERVE_API_KEY"):
            run_loadtest(server.url + SCORE_PATH, data_path)
        report = run_loadtest(
            server.url + SCORE_PATH, data_path, rate=30, api_key="open", **SHORT_RUN
        )
    assert (report.headline.requests, report.headline.errors) == (9, 0)
    assert "open" not in json.dumps(report.as_dict())
    assert b"<script" not in render_html_report(
        msgspec.structs.replace(report, url="<script>", kind="<script>")
    )


def test_invalid_arguments_raise_before_load_starts(ads_server, data_path, tmp_path):
    url = ads_server.url + SCORE_PATH
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        closed_port_url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}{SCORE_PATH}"
        for arguments, options, expected_message in [
            ((closed_port_url, data_path), {}, "is the server running"),
            ((url.removeprefix("http://"), data_path), {}, "is not a URL"),
            ((url.replace("//", "//me:secret@"), data_path), {}, "must not contain a user"),
            ((ads_server.url, data_path), {}, "must end in"),
            ((url.replace("ads", "adz"), data_path), {}, 'did you mean "ads"'),
            ((url.replace("/score", "/versions/9/score"), data_path), {}, "version 9 of ads"),
            ((url, write_rows(tmp_path / "few.jsonl", [{"user": 1}])), {}, 'no column "ad"'),
            ((url, data_path), {"rate": float("nan")}, "--rate must be above 0"),
            ((url, data_path), {"rows": 0}, "--rows must be above 0"),
            ((url, data_path), {"rows": 100_001}, "returned 413: .*100,?000"),
            ((url, data_path), {"format": "binary"}, "must be rows or columns"),
            ((url, data_path), {"api_key": "a\r\nb: c"}, "printable"),
        ]:
            with pytest.raises(UserError, match=expected_message):
                run_loadtest(*arguments, **options)
    original_content = data_path.read_bytes()
    assert (
        "already exists"
        in run_ctrserve("loadtest", url, "--data", data_path, "--html", data_path).stderr
    )
    assert data_path.read_bytes() == original_content


def test_generator_counts_rejections_and_reopens_lost_connections():
    def handle_request(handler, request_index):
        if request_index == 1:
            send_response(handler, 429, b'{"error": "too\\nbusy"}')
        elif request_index == 2:
            handler.close_connection = True
        elif request_index == 3:
            handler.wfile.write(b"not HTTP\r\n")
        else:
            send_response(handler, extra_headers=b"connection: close\r\n" * (request_index == 4))

    step = run_step_against_stub(handle_request, rate=10, seconds=1)
    assert step.errors_by_kind == {"connection": 2, "429": 1}
    assert (step.requests, step.errors, step.first_error) == (10, 3, "too busy")


def test_closed_loop_backs_off_after_429():
    step = run_step_against_stub(lambda handler, _: send_response(handler, 429), rate=None)
    assert (step.errors_by_kind, step.p99_ms) == ({"429": 2}, None)


def test_unresponsive_server_times_out_and_counts_in_percentiles():
    step = run_step_against_stub(lambda *_: None, rate=100, seconds=0.3, timeout=0.2)
    assert step.errors == step.requests == 30
    assert step.errors_by_kind.keys() == {"timeout", "unsent"}
    assert step.requests_per_second == 0
    assert step.p50_ms >= 200
    assert not step.meets_slo(1e9)


def test_generator_stall_is_reported_as_bottleneck(ads_server):
    class StallingRequests(list):
        def __getitem__(self, index):
            time.sleep(0.3 * (index == 20))
            return b"GET /healthz HTTP/1.1\r\nhost: test\r\n\r\n"

    load = Load(rate=100, seconds=1, connections=4, timeout=30)
    trace = generate_load(Address(ads_server.url), StallingRequests(range(100)), load)
    assert summarize_step(trace, load, 1, None).generator.was_the_limit


@pytest.mark.parametrize(
    ("rate", "cpu_utilization", "blocked_count", "expected_bottleneck"),
    [(None, 0.95, 0, True), (None, 0.5, 0, False), (100, 0.95, 0, False), (100, 0.95, 50, True)],
)
def test_step_summary_matches_expected_values(
    rate, cpu_utilization, blocked_count, expected_bottleneck
):
    due_times = np.arange(100) / 100
    latency, status = np.arange(1, 101) / 1e5, np.full(100, 200, np.int16)
    status[:9] = 429
    trace = Trace(
        due_times=due_times,
        end_times=due_times + latency,
        status=status,
        scheduling_delays=np.zeros(100),
        blocked_count=blocked_count,
        cpu_utilization=cpu_utilization,
        first_error="",
    )
    step = summarize_step(trace, Load(rate=rate, seconds=1, connections=1, timeout=1), 10, None)
    assert (step.p50_ms, step.p99_ms) == pytest.approx((0.55, 1))
    assert (step.requests_per_second, step.rows_per_second, step.errors) == (91, 910, 9)
    assert step.generator.was_the_limit == expected_bottleneck


def test_interarrival_times_are_exponential():
    intervals = np.diff(sample_arrival_times(1000, 50))
    assert (intervals.mean(), intervals.std()) == pytest.approx((0.001, 0.001), rel=0.03)
    assert (intervals > 0.001).mean() == pytest.approx(1 / np.e, abs=0.01)


@given(
    capacity=st.floats(130, 2000), initial_rates=st.sampled_from([[None], [1000], [50, 400, 1000]])
)
def test_rate_search_converges_below_capacity(capacity, initial_rates):
    def run_step(rate):
        return SimpleNamespace(
            rate=rate, requests_per_second=1000, meets_slo=lambda _: rate <= capacity
        )

    best_step = find_max_rate_step(list(map(run_step, initial_rates)), 10, run_step)
    assert 0.95 * min(capacity, 1000) <= best_step.rate <= min(capacity, 1000)


def test_server_times_use_histogram_deltas():
    def build_histograms(value_sum, *buckets):
        histogram = dict(zip([-1, 0.001, 0.002, np.inf], [value_sum, *buckets], strict=True))
        return {"total": histogram, "batch": histogram}

    before, after = build_histograms(1, 7, 7, 7), build_histograms(1.15, 32, 107, 107)
    total = compute_server_times(before, after).stage_ms["total"]
    assert (total.mean, total.p50, total.p99) == pytest.approx((1.5, 1 + 25 / 75, 1 + 74 / 75))
    assert compute_server_times(after, before) is None
    assert compute_server_times(after, after) is None
