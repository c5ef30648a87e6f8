"""The `/v1` API, tested against a server process."""

import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrserve.service.codecs.json_codec import JsonCodec
from ctrserve.service.codecs.request_schema import OPTION_NAMES
from tests.support.ads import CONTEXT, convert_to_columns, make_ad_rows, split_context
from tests.support.browser import render_page

ROW = make_ad_rows(1)[0]
PATH = "/v1/models/ads/score"
ARROW_HEADERS = {"content-type": "application/vnd.apache.arrow.stream"}


def assert_scores_close(scores, expected):
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)


def pad_body(body):
    return (body if isinstance(body, bytes) else json.dumps(body).encode()) + b" " * 2**20


def encode_arrow_body(table, compression=None, chunk_rows=None, **options):
    table = table.replace_schema_metadata(
        {key: json.dumps(value) for key, value in options.items()}
    )
    sink, write_options = io.BytesIO(), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=write_options) as writer:
        writer.write_table(table, chunk_rows)
    return sink.getvalue()


@pytest.mark.parametrize("row_count", [1, 2, 256, 257, 12_000])
def test_all_request_formats_return_trained_scores(ads_server, ads_run, row_count):
    rows = make_ad_rows(row_count, seed=row_count)
    expected = ads_run.score(rows)
    assert_scores_close(ads_server.fetch_scores("ads", {"rows": rows}), expected)
    assert_scores_close(
        ads_server.fetch_scores("ads", {"columns": convert_to_columns(rows)}, version=1), expected
    )
    body = encode_arrow_body(pa.table(convert_to_columns(rows)), chunk_rows=100)
    assert_scores_close(
        ads_server.post("ads", body, headers=ARROW_HEADERS).json()["scores"], expected
    )


@pytest.mark.parametrize("names", [CONTEXT, ("user",), ("price", "tags")])
def test_context_accepts_any_feature(ads_server, ads_run, names):
    context, candidate_rows = split_context(make_ad_rows(9), names)
    expected = ads_run.score([row | context for row in candidate_rows])
    assert_scores_close(
        ads_server.fetch_scores("ads", {"context": context, "rows": candidate_rows}), expected
    )
    assert_scores_close(
        ads_server.fetch_scores(
            "ads", {"context": context, "columns": convert_to_columns(candidate_rows)}
        ),
        expected,
    )
    body = encode_arrow_body(pa.table(convert_to_columns(candidate_rows)), context=context)
    assert_scores_close(
        ads_server.post("ads", body, headers=ARROW_HEADERS).json()["scores"], expected
    )


def test_ignored_columns_set_row_count_when_all_features_are_context(ads_server):
    row_scores = ads_server.fetch_scores("ads", {"context": ROW, "rows": [{"click": 0}] * 3})
    assert (
        ads_server.fetch_scores("ads", {"context": ROW, "columns": {"click": [0] * 3}})
        == row_scores
    )


def test_empty_request_returns_version_and_no_scores(ads_server):
    for body in ({"rows": []}, {"columns": {}}, {"columns": {"ad": []}}):
        assert ads_server.post("ads", body).json() == {"model": "ads", "version": 1, "scores": []}


@pytest.mark.parametrize("top_k", [1, 5, 10**30])
def test_top_k_returns_descending_scores_with_indices(ads_server, top_k):
    rows = make_ad_rows(20)
    scores = ads_server.fetch_scores("ads", {"rows": rows})
    response = ads_server.post("ads", {"rows": rows, "top_k": top_k}).json()
    assert response["scores"] == sorted(scores, reverse=True)[:top_k]
    assert [scores[index] for index in response["indices"]] == response["scores"]


def test_optional_features_and_ignored_columns_do_not_change_scores(ads_server):
    row_without_slot = {name: value for name, value in ROW.items() if name != "slot"}
    row_with_extra_columns = row_without_slot | {"click": 1, "request_id": {"any": ["thing"]}}
    scores = ads_server.fetch_scores(
        "ads", {"rows": [ROW | {"slot": None}, row_without_slot, row_with_extra_columns]}
    )
    assert_scores_close(scores, [scores[0]] * 3)


BAD_REQUESTS = [
    ({"rows": [ROW, ROW | {"price": "abc"}]}, 422, 'rows[1].price: expected a number, got "abc"'),
    (
        {"rows": [*[ROW] * 600, ROW | {"age": "x"}]},
        422,
        'rows[600].age: expected a number, got "x"',
    ),
    ({"rows": [ROW | {"age": "x"}, *[ROW] * 300, 7]}, 400, "rows[301]: expected object"),
    (
        {"columns": convert_to_columns([ROW]) | {"age": [10**400]}},
        422,
        "columns.age[0]: expected a number, got 1",
    ),
    ({"rows": [{}] * 300, "context": ROW | {"age": "x"}}, 422, "context.age: expected a number"),
    ({"rows": [ROW | {"price": 1e39}]}, 422, "rows[0].price: 1e+39 is too large"),
    ({"rows": [*[ROW] * 300, ROW | {"price": 1e25}]}, 422, "rows[300].price: this number is so"),
    ({"rows": [ROW | {"user": 2.0**53}]}, 422, "rows[0].user: 9007199254740992.0 is too large"),
    ({"rows": [ROW | {"user": [1]}]}, 422, "rows[0].user: expected a category"),
    ({"rows": [ROW | {"tags": [["a"]]}]}, 422, "rows[0].tags: expected a list"),
    (
        {"rows": [ROW | {"prise": 1}]},
        422,
        "rows[0].prise: not a feature of this model; did you mean",
    ),
    ({"rows": [ROW | {"x" * 99_999: 1}]}, 422, "rows[0].xxx"),
    ({"rows": [{"user": 1}]}, 422, "rows[0].ad: this feature is required"),
    ({"rows": [ROW], "context": {"user": None}}, 422, "rows[0].user: also given in the context"),
    ({"rows": [], "context": {"age": {}}}, 422, "context.age: expected a number, got an object"),
    (
        {"columns": convert_to_columns([ROW]) | {"age": [True]}},
        422,
        "columns.age[0]: expected a number",
    ),
    ({"columns": convert_to_columns([ROW]) | {"age": [1, 2]}}, 422, "columns.age: has 2 values"),
    ({"columns": {"user": 7}}, 422, "columns.user: expected array"),
    ({"columns": {"user": [7]}}, 422, "columns.ad: this feature is required"),
    (b'{"rows": [{"price": 1e999}]}', 422, "rows[0].price: inf is too large"),
    ({"rows": [ROW | {"ad": "x" * 70_000}]}, 413, "rows[0].ad: a value may take at most"),
    ({"rows": [{}] * 100_001}, 413, "a request may have at most 100000 rows"),
    ({"rows": [{}] * 1_000_000}, 413, "a request may have at most 100000 rows, got 1000000"),
    ({"rows": [], "top_k": [0] * 2**19}, 413, "apart from its feature values, a request may"),
    (
        {"rows": [{"ad": 1}], "context": {"user": 1, "price": 1e25, "interests": [], "tags": []}},
        422,
        "context.price: this number is so large",
    ),
    ({}, 400, "a request needs either rows or columns"),
    ({"rows": [], "columns": {}}, 400, "a request needs either rows or columns"),
    ({"rows": [7]}, 400, "rows[0]: expected object"),
    ({"row": []}, 400, "row: not a field of a request"),
    ({"rows": [], "top_k": 0}, 400, "top_k: expected int >= 1"),
    ([], 400, "body: expected object"),
    (b"", 400, "the body is not valid JSON"),
    (b'{"rows": [], "top_k": NaN}', 400, "only a feature's value may be NaN"),
    (b'\xef\xbb\xbf{"rows": []}', 400, "the body is not valid JSON: it has a byte-order mark"),
    (b'{"rows": [{"ad": "\xff"}]}', 400, "the body is not valid JSON"),
    (b'{"rows": [{"ad": ' + b"[" * 900_000, 400, "the body is nested too deeply"),
]


@pytest.mark.parametrize(("body", "status", "prefix"), BAD_REQUESTS, ids=range(len(BAD_REQUESTS)))
@pytest.mark.parametrize("variant", ["fast path", "app", "large"])
def test_invalid_request_returns_short_error_with_path(ads_server, variant, body, status, prefix):
    params = {"through": "fastapi"} if variant == "app" else None
    response = ads_server.post("ads", pad_body(body) if variant == "large" else body, params=params)
    assert (response.status_code, response.json()["error"][: len(prefix)]) == (status, prefix)
    assert len(response.content) < 300


def test_large_body_returns_same_response_as_small_body(ads_server):
    context, rows = split_context(make_ad_rows(300), CONTEXT)
    rows[7]["ad"] = 2**70
    for table in ({"rows": rows}, {"columns": convert_to_columns(rows)}, {"rows": []}):
        body = {"context": context, "top_k": 200} | table
        response = ads_server.post("ads", pad_body(body)).raise_for_status()
        assert response.json() == ads_server.post("ads", body).json()


def test_unknown_model_version_or_route_returns_json_404(ads_server):
    assert 'did you mean "ads"' in ads_server.post("adz", {"rows": []}).json()["error"]
    for path in ("ads/versions/2/score", "ads/versions/x/score", "%ff/score", "ads/nothing"):
        response = ads_server.client.post(f"/v1/models/{path}", json={"rows": []})
        assert (response.status_code, list(response.json())) == (404, ["error"])
    assert ads_server.client.get(PATH).status_code == 405


def test_concurrent_requests_are_batched_and_fail_independently(ads_server, ads_run):
    rng = random.Random(0)
    requests = [make_ad_rows(rng.choice([1, 1, 2, 7, 40, 300]), seed) for seed in range(64)]
    invalid_prices = {index: rng.choice(["abc", 1e25]) for index in range(0, 64, 5)}
    for index, value in invalid_prices.items():
        requests[index][-1]["price"] = value
    batches_before = ads_server.fetch_metric("batch_rows_count")
    responses = ads_server.post_simultaneously("ads", [{"rows": rows} for rows in requests])
    for index, ((status, response), rows) in enumerate(zip(responses, requests, strict=True)):
        if index in invalid_prices:
            assert (status, response["error"].partition(":")[0]) == (
                422,
                f"rows[{len(rows) - 1}].price",
            )
        else:
            assert_scores_close(response["scores"], ads_run.score(rows))
    assert ads_server.fetch_metric("batch_rows_count") - batches_before < len(requests) - len(
        invalid_prices
    )


def test_concurrent_clients_receive_their_own_scores(ads_server, ads_run):
    requests = [make_ad_rows(1 + seed**2, seed) for seed in range(60)]
    with ThreadPoolExecutor(12) as pool:
        all_scores = list(
            pool.map(lambda rows: ads_server.fetch_scores("ads", {"rows": rows}), requests)
        )
    for rows, scores in zip(requests, all_scores, strict=True):
        assert_scores_close(scores, ads_run.score(rows))


def test_metrics_count_requests_rows_scores_and_unknown_values(ads_server):
    def read_metrics():
        return np.array(
            [
                ads_server.fetch_metric("requests_total", code=200, model="ads", version=1),
                ads_server.fetch_metric("requests_total", code=422),
                ads_server.fetch_metric("request_duration_seconds_bucket", le="+Inf"),
                ads_server.fetch_metric("stage_duration_seconds_count", stage="inference"),
                ads_server.fetch_metric("rows_total"),
                ads_server.fetch_metric("unknown_values_total", feature="user"),
                ads_server.fetch_metric("missing_values_total", feature="price"),
                ads_server.fetch_metric("score_sum"),
                ads_server.fetch_metric("score_bucket", le=0.5),
            ]
        )

    before = read_metrics()
    rows = [ROW | {"user": "new", "price": ""}, ROW | {"user": 1, "price": None}] * 2
    scores = ads_server.fetch_scores("ads", {"rows": rows})
    ads_server.post("ads", {"rows": [{}]})
    low_score_count = sum(score <= 0.5 for score in scores)
    np.testing.assert_allclose(
        read_metrics() - before, [1, 1, 1, 1, 4, 2, 4, sum(scores), low_score_count]
    )
    assert ads_server.fetch_metric("queue_rows") == 0


def test_metadata_and_openapi_describe_model_features(ads_server):
    get = ads_server.client.get
    assert get("/v1/models").json() == {"models": [{"name": "ads", "live": 1, "versions": [1]}]}
    model = get("/v1/models/ads").json()
    assert (model["device"], model["precision"]) == ("cpu", "fp32")
    assert model["cost"]["flops_per_row"] > 0
    assert {"name": "age", "type": "numeric", "context": True, "optional": True} in model[
        "features"
    ]
    document = get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert PATH in document["paths"]
    assert list(schemas["ads-Row"]["properties"]) == list(ROW)
    assert len(ads_server.fetch_scores("ads", schemas["ads-Request"]["examples"][0])) == 1
    assert "://" not in get("/docs").text
    assert [get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]


@pytest.mark.parametrize("name", [name for name in OPTION_NAMES if name != "context"])
def test_json_and_arrow_enforce_bounds_of_openapi_document(ads_server, name):
    schemas = ads_server.client.get("/openapi.json").json()["components"]["schemas"]
    value_schema, _null_schema = schemas["ads-Request"]["properties"][name]["anyOf"]
    cases = {"minimum": (0, -1), "exclusiveMinimum": (60_000, 0), "maximum": (0, 1)}
    bounds = cases.keys() & value_schema.keys()
    assert bounds >= {"timeout_ms": {"exclusiveMinimum", "maximum"}, "top_k": {"minimum"}}.get(
        name, set()
    )
    table = pa.table(convert_to_columns([ROW]))
    for bound in bounds:
        for offset, expected_status in zip(cases[bound], (200, 400), strict=True):
            option = {name: value_schema[bound] + offset}
            json_response = ads_server.post("ads", {"rows": [ROW]} | option)
            body = encode_arrow_body(table, **option)
            arrow_response = ads_server.post("ads", body, headers=ARROW_HEADERS)
            assert json_response.status_code == expected_status
            assert arrow_response.json() == json_response.json()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"timeout_ms": 20, "rows": [ROW]}, 20),
        ({"top_k": 3, "context": None, "timeout_ms": 2.5, "rows": [ROW]}, 2.5),
        ({"rows": [ROW], "timeout_ms": 20, "top_k": 3, "context": None}, 20),
        ({"rows": [ROW | {"timeout_ms": 20}]}, None),
        ({"rows": [], "context": {"user": 1, "timeout_ms": 20}}, None),
    ],
)
def test_peek_finds_only_top_level_timeout_beside_any_scalar_field(body, expected):
    assert JsonCodec().peek_timeout_ms(json.dumps(body).encode()) == expected


def test_docs_page_renders_offline(ads_server, tmp_path):
    page = render_page(f"{ads_server.url}/docs", tmp_path)
    assert "Score with ads" in page
    assert "ads-row" in page.lower()


def test_server_does_not_load_torch(ads_server):
    (worker,) = ads_server.list_workers()
    libraries = " ".join(mapping.path for mapping in worker.memory_maps())
    assert "onnxruntime" in libraries
    assert "libtorch" not in libraries


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
_CHANGES = st.dictionaries(st.sampled_from([*ROW, "other"]), _JSON, max_size=2)


def assert_scored_or_rejected(server, response):
    assert response.status_code in (200, 400, 413, 422)
    assert "could not be decoded" not in response.text, server.read_log()
    assert all(0 <= score <= 1 for score in response.json().get("scores", []))


@settings(max_examples=300)
@given(
    st.lists(_CHANGES, max_size=3),
    st.dictionaries(st.sampled_from(["context", "top_k", "columns"]), _JSON | _CHANGES, max_size=1),
)
def test_arbitrary_json_is_scored_or_rejected(ads_server, changes, other_fields):
    assert_scored_or_rejected(
        ads_server,
        ads_server.post("ads", {"rows": [ROW | change for change in changes]} | other_fields),
    )


def test_corrupted_arrow_stream_is_scored_or_rejected(ads_server):
    table = pa.table(convert_to_columns(make_ad_rows(5)))
    table = table.set_column(1, "ad", table["ad"].dictionary_encode())
    table = table.set_column(5, "slot", table["slot"].cast(pa.string_view()))
    valid_body, rng = encode_arrow_body(table, top_k=3), random.Random(0)
    assert ads_server.post("ads", valid_body, headers=ARROW_HEADERS).status_code == 200
    for _ in range(1000):
        body = bytearray(
            valid_body[: rng.choice([len(valid_body)] * 9 + [rng.randrange(len(valid_body))]) or 1]
        )
        for _ in range(rng.randint(1, 3)):
            body[rng.randrange(len(body))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        assert_scored_or_rejected(
            ads_server, ads_server.post("ads", bytes(body), headers=ARROW_HEADERS)
        )


def test_bytes_after_arrow_stream_are_rejected(ads_server):
    body = encode_arrow_body(pa.table(convert_to_columns([ROW])))
    end_marker_bytes = 8
    for content in (body + body, body[:-end_marker_bytes] + body, body + b"x"):
        response = ads_server.post("ads", content, headers=ARROW_HEADERS)
        assert (response.status_code, "one stream" in response.text) == (400, True)


def test_arrow_stream_with_unbounded_expansion_is_rejected(ads_server):
    compressed = encode_arrow_body(pa.table(convert_to_columns([ROW])), compression="zstd")
    assert "compress" in ads_server.post("ads", compressed, headers=ARROW_HEADERS).json()["error"]
    repeated = pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int8), ["x" * 60_000])
    nulls = pa.ListArray.from_arrays([0, 2**24], pa.Array.from_buffers(pa.null(), 2**24, [None]))
    views = pa.array(["x" * 60_000], pa.string_view())
    views = pa.Array.from_buffers(
        views.type,
        5000,
        [None, pa.py_buffer(views.buffers()[1].to_pybytes() * 5000), views.buffers()[2]],
    )
    wrapped = pa.ExtensionArray.from_storage(pa.json_(views.type), views)
    for table in (pa.table({"tags": column}) for column in (repeated, nulls, views, wrapped)):
        assert (
            ads_server.post("ads", encode_arrow_body(table), headers=ARROW_HEADERS).status_code
            == 413
        )
