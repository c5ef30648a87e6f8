"""Overload, deadlines, limits and the API key, tested as a client of a server process."""

import asyncio
import json
import re
from collections import Counter
from email.utils import parsedate_to_datetime

import httpx
import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from ctrserve import Scorer, create_app
from tests.support.ads import convert_to_columns, make_ad_rows
from tests.support.browser import render_page
from tests.support.servers import Server, build_raw_request, read_response, wait_until

PATH = "/v1/models/ads/score"
AUTHORIZATION_HEADER = "authorization: Bearer s3cret"
SMALL_BODY = {"rows": make_ad_rows(2)}


@pytest.fixture(scope="module")
def server(ads_store):
    limits = ["--max-body-mb", 0.5, "--max-queue-rows", 3000, "--receive-seconds", 2]
    with Server(ads_store, *limits, env={"CTRSERVE_API_KEY": "s3cret"}) as server:
        server.client.headers["x-api-key"] = "s3cret"
        yield server


def send_raw_requests(server, data, response_count=1):
    with server.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(data)
        return [read_response(stream) for _ in range(response_count)]


def make_compact_body(row_count, **options):
    """Return a body with `row_count` rows that takes few bytes."""
    context = {name: value for name, value in SMALL_BODY["rows"][0].items() if name != "ad"}
    return {"context": context, "columns": {"ad": [0] * row_count}, **options}


def test_full_queue_rejects_excess_requests(server):
    responses = server.post_simultaneously("ads", [make_compact_body(1000)] * 10)
    assert Counter(status for status, _ in responses) == {200: 3, 429: 7}
    assert server.post("ads", make_compact_body(1000)).status_code == 200
    assert server.fetch_metric("queue_rows") == 0


def test_request_is_rejected_when_expected_wait_exceeds_timeout(server):
    bodies = [
        make_compact_body(16),
        *[SMALL_BODY | {"timeout_ms": 0.001}] * 2,
        SMALL_BODY | {"timeout_ms": 60_000},
    ]
    assert [status for status, _ in server.post_simultaneously("ads", bodies)] == [
        200,
        429,
        429,
        200,
    ]


def test_overload_response_has_retry_after_header(ads_store):
    async def send_burst():
        transport = httpx.ASGITransport(create_app(ads_store, max_queue_rows=1))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return await asyncio.gather(*(client.post(PATH, json=SMALL_BODY) for _ in range(2)))

    first, second = asyncio.run(send_burst())
    assert (first.status_code, second.status_code, second.headers["retry-after"]) == (200, 429, "1")


def test_bulk_request_does_not_delay_or_reject_small_request(ads_store):
    app, finished = create_app(ads_store, max_queue_ms=1000), []

    async def post_body(client, body):
        response = await client.post(PATH, json=body)
        finished.append((response.status_code, len(response.json().get("scores", ()))))

    async def send_both_requests():
        app.state.get_handler().model_manager.get_watcher("ads").model.live.seconds_per_row = 0.001
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://t"
        ) as client:
            await asyncio.gather(
                post_body(client, make_compact_body(20_000)), post_body(client, SMALL_BODY)
            )

    asyncio.run(send_both_requests())
    assert finished == [(200, 2), (200, 20_000)]


def test_expired_deadline_returns_504_without_scoring(server):
    rows_before = server.fetch_metric("rows_total")
    response = server.post("ads", make_compact_body(2000, timeout_ms=0.001))
    assert (response.status_code, response.json()["error"][:10]) == (504, "timeout_ms")
    assert server.fetch_metric("rows_total") == rows_before
    assert server.post("ads", SMALL_BODY | {"timeout_ms": 60_000}).status_code == 200


def test_disconnected_client_is_not_scored(server):
    before = server.fetch_metric("rows_total"), server.fetch_metric("requests_total", code=499)
    (worker,) = server.list_workers()
    worker.suspend()
    with server.connect() as connection:
        connection.sendall(build_raw_request(PATH, make_compact_body(20_000), AUTHORIZATION_HEADER))
    worker.resume()
    wait_until(lambda: server.fetch_metric("requests_total", code=499) > before[1])
    assert server.fetch_metric("rows_total") - before[0] < 2000


@pytest.mark.parametrize("path", [PATH, f"{PATH}?through=fastapi"])
def test_oversized_body_is_rejected_with_or_without_content_length(server, path):
    head = f"POST {path} HTTP/1.1\r\nhost: test\r\n{AUTHORIZATION_HEADER}\r\n".encode()
    declared = head + b"content-length: 9999999999\r\n\r\n"
    chunked = head + b"transfer-encoding: chunked\r\n\r\n" + b"400\r\n%1024b\r\n" % b"" * 600
    for data in (declared, chunked):
        assert send_raw_requests(server, data) == [
            (413, {"error": "the body exceeds the limit of 524288 bytes"})
        ]
    assert server.client.post(path, content=b" " * 5_000_000).status_code == 413


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /healthz HTTP/1.1\r\nbig: " + b"x" * 3_000_000, 413),
        (b"GET /healthz HTTP/1.1\r\n" + b"a: b\r\n" * 20_000 + b"\r\n", 413),
        (b"GET /" + b"x" * 70_000 + b" HTTP/1.1\r\n\r\n", 413),
        (b"\x16\x03\x01 this is not HTTP\r\n\r\n", 400),
        (build_raw_request(PATH, SMALL_BODY, AUTHORIZATION_HEADER, "content-encoding: gzip"), 400),
        (
            build_raw_request(f"{PATH}?a", b"", AUTHORIZATION_HEADER).replace(
                b": 0", b": " + b"0" * 5000
            ),
            400,
        ),
        (build_raw_request(PATH, SMALL_BODY, AUTHORIZATION_HEADER)[:20], 408),
        (build_raw_request(PATH, SMALL_BODY, AUTHORIZATION_HEADER)[:-1], 408),
        (build_raw_request(f"{PATH}?through=fastapi", SMALL_BODY, AUTHORIZATION_HEADER)[:-1], 408),
    ],
    ids=[
        "header",
        "headers",
        "url",
        "not http",
        "gzip",
        "zeros",
        "slow head",
        "slow body",
        "slow body, app",
    ],
)
def test_invalid_http_returns_json_error(server, data, status):
    ((code, response),) = send_raw_requests(server, data)
    assert (code, list(response)) == (status, ["error"])
    assert '"error"' not in server.read_log()


@pytest.mark.parametrize("path", [PATH, f"{PATH}?through=fastapi"])
def test_host_header_is_required_once_in_http_1_1_and_optional_in_http_1_0(server, path):
    request = build_raw_request(path, SMALL_BODY, AUTHORIZATION_HEADER)
    host_header = b"host: test\r\n"
    for host_count in (0, 2):
        data = request.replace(host_header, host_header.upper() * host_count)
        expected = {"error": f"a request must have exactly one Host header, got {host_count}"}
        assert send_raw_requests(server, data) == [(400, expected)]
    http_1_0_request = request.replace(host_header, b"").replace(b"HTTP/1.1", b"HTTP/1.0")
    assert send_raw_requests(server, http_1_0_request)[0][0] == 200


@pytest.mark.parametrize("api_key", ["s3cret", "wrong"])
def test_fast_path_and_app_send_same_headers(server, api_key):
    fast_path_headers, app_headers = (
        dict(server.client.post(path, json=SMALL_BODY, headers={"x-api-key": api_key}).headers)
        for path in (PATH, f"{PATH}?through=fastapi")
    )
    for headers in (fast_path_headers, app_headers):
        assert parsedate_to_datetime(headers.pop("date")).tzname() == "UTC"
        headers.pop("connection", None)  # the fast path closes without reading a rejected body
    assert fast_path_headers == app_headers
    assert app_headers.get("www-authenticate") == ("Bearer" if api_key == "wrong" else None)


def test_request_metric_has_one_code_label_per_outcome(server):
    codes = re.findall(
        r'ctrserve_requests_total{code="(\d+)",model=""', server.client.get("/metrics").text
    )
    assert " ".join(codes) == "200 400 401 404 408 413 422 429 499 503 504"


def test_pipelined_responses_keep_request_order(server):
    sizes = [700, 1, 0, 300, 2]
    requests = [
        build_raw_request(PATH, make_compact_body(size), AUTHORIZATION_HEADER) for size in sizes
    ]
    requests.insert(2, b"GET /healthz HTTP/1.1\r\nhost: test\r\n\r\n")
    bodies = [
        response for _, response in send_raw_requests(server, b"".join(requests), len(requests))
    ]
    assert bodies.pop(2) == {"status": "ok"}
    assert [len(response["scores"]) for response in bodies] == sizes


def test_server_accepts_upgrade_offer_http_1_0_chunking_and_expect_header(server):
    upgrade_headers = [
        "connection: Upgrade, HTTP2-Settings",
        "upgrade: h2c",
        "http2-settings: AAEAAEAA",
    ]
    (upgraded,) = send_raw_requests(
        server, build_raw_request(PATH, SMALL_BODY, AUTHORIZATION_HEADER, *upgrade_headers)
    )
    (http_1_0,) = send_raw_requests(
        server,
        build_raw_request(PATH, SMALL_BODY, AUTHORIZATION_HEADER).replace(b"HTTP/1.1", b"HTTP/1.0"),
    )
    body = json.dumps(SMALL_BODY).encode()
    chunked = server.client.post(PATH, content=(bytes([byte]) for byte in body))
    assert upgraded == http_1_0 == (200, chunked.json())
    with server.connect() as connection, connection.makefile("rb") as stream:
        connection.sendall(
            build_raw_request(PATH, body, AUTHORIZATION_HEADER, "expect: 100-continue")[
                : -len(body)
            ]
        )
        assert stream.readline() + stream.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert read_response(stream) == http_1_0


def test_api_key_protects_models_but_not_probes_and_is_not_logged(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        for headers in ({}, {"x-api-key": "s3cre"}, {"authorization": "s3cret"}):
            for path in (PATH, f"{PATH}?through=fastapi", "/v1/models/none/score"):
                assert client.post(path, json=SMALL_BODY, headers=headers).status_code == 401
        for path in ("/v1/models", "/v1/models/ads", "/metrics", "/docs", "/openapi.json"):
            assert client.get(path).status_code == 401
            assert client.get(path, auth=("s3cret", "wrong")).status_code == 401
            assert client.get(path, headers={"authorization": "Basic a"}).status_code == 401
            assert client.get(path, auth=("", "s3cret")).status_code == 200
            assert server.client.get(path).status_code == 200
        assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200] * 2
    assert (
        server.post("ads", {"rows": [SMALL_BODY["rows"][0] | {"price": "private"}]}).status_code
        == 422
    )
    assert "private" not in server.read_log()
    assert "s3cret" not in server.read_log()


def test_docs_page_renders_with_api_key_as_password(server, tmp_path):
    page = render_page(f"http://user:s3cret@127.0.0.1:{server.port}/docs", tmp_path)
    assert "Score with ads" in page


def test_public_metrics_setting_opens_only_metrics(ads_store):
    transport = httpx.ASGITransport(create_app(ads_store, api_key="s3cret", public_metrics=True))

    async def fetch_statuses():
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return [(await client.get(path)).status_code for path in ("/metrics", "/openapi.json")]

    assert asyncio.run(fetch_statuses()) == [200, 401]


def test_app_middleware_applies_to_scoring(ads_store, ads_run):
    app = create_app(ads_store, max_rows=10)

    @app.middleware("http")
    async def require_tenant(request, call_next):
        return await call_next(request) if "tenant" in request.headers else JSONResponse({}, 403)

    parent_app = FastAPI()
    parent_app.mount("/ctr", app)

    async def post_body(body, **headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(parent_app)) as client:
            return await client.post(f"http://test/ctr{PATH}", json=body, headers=headers)

    assert asyncio.run(post_body(SMALL_BODY)).status_code == 403
    assert asyncio.run(post_body(make_compact_body(11), tenant="a")).status_code == 413
    scores = asyncio.run(
        post_body({"columns": convert_to_columns(SMALL_BODY["rows"])}, tenant="a")
    ).json()["scores"]
    assert scores == pytest.approx(ads_run.score(SMALL_BODY["rows"]), abs=1e-5)


def test_health_check_fails_when_inference_fails(ads_store, monkeypatch):
    app = create_app(ads_store)

    async def fetch_statuses():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://t"
        ) as client:
            responses = [await client.post(PATH, json=SMALL_BODY)]
            responses += [await client.get(path) for path in ("/healthz", "/readyz")]
        return [response.status_code for response in responses]

    assert asyncio.run(fetch_statuses()) == [200] * 3
    monkeypatch.setattr(Scorer, "compute_logits", lambda *_: 1 / 0)
    assert asyncio.run(fetch_statuses()) == [503] * 3
