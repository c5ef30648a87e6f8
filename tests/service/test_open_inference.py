"""The Open Inference Protocol, driven by NVIDIA's client and checked against /v1."""

import gzip
import json
import shutil
import zlib
from contextlib import closing

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.ads import CONTEXT, convert_to_columns, make_ad_rows, split_context
from tests.support.servers import Server

INFER_PATH = "/v2/models/ads/infer"
# A URL with a query string bypasses the fast path, so FastAPI reads the body.
WITH_EACH_PATH = pytest.mark.parametrize(
    "path", [INFER_PATH, INFER_PATH + "?routed"], ids=["fast path", "app"]
)
WITH_EACH_FORMAT = pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])


def create_triton_client(server):
    return closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}"))


@pytest.fixture
def client(ads_server):
    with create_triton_client(ads_server) as client:
        yield client


@pytest.fixture(scope="module")
def limited_server(ads_store, tmp_path_factory):
    store = shutil.copytree(ads_store, tmp_path_factory.mktemp("limited") / "store")
    shutil.copytree(store / "ads" / "1", store / "ads" / "2")
    with Server(store, "--max-rows", 50, "--max-body-mb", 0.1, "--api-key", "open") as server:
        server.client.headers["x-api-key"] = "open"
        yield server


def convert_to_arrays(rows):
    def format_text(value):
        return ",".join(value) if isinstance(value, list) else "" if value is None else str(value)

    return {
        name: np.array(values, float)
        if name in ("price", "age")
        else np.array([format_text(value) for value in values], object)
        for name, values in convert_to_columns(rows).items()
    }


def build_inputs(arrays, binary=True):
    return [
        triton.InferInput(
            name, list(array.shape), np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array, binary_data=binary)
        for name, array in arrays.items()
    ]


def fetch_scores(client, arrays, binary=True, **options):
    return client.infer("ads", build_inputs(arrays, binary), **options).as_numpy("scores")


def fetch_v1_scores(server, rows, context=None):
    return np.float32(server.fetch_scores("ads", {"rows": rows, "context": context}))


def build_request(row_count=3, binary=False):
    body, length = triton.InferenceServerClient.generate_request_body(
        build_inputs(convert_to_arrays(make_ad_rows(row_count)), binary),
        [triton.InferRequestedOutput("scores", False)],
    )
    return json.loads(body[:length]), body[length:] if length else b""


def post_inference(server, request, tensors=b"", path=INFER_PATH):
    text = json.dumps(request).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))} if tensors else {}
    return server.client.post(path, content=text + tensors, headers=headers)


def test_server_reports_health_metadata_and_config(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("ads")
    assert client.is_model_ready("ads", "1")
    assert not client.is_model_ready("ads", "2")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_repository_index() == [
        {"name": "ads", "version": "1", "state": "READY"}
    ]
    metadata, config = client.get_model_metadata("ads"), client.get_model_config("ads", "1")
    assert metadata["versions"] == ["1"]
    assert metadata["outputs"] == [{"name": "scores", "datatype": "FP32", "shape": [-1]}]
    expected_datatypes = {
        name: np_to_triton_dtype(array.dtype)
        for name, array in convert_to_arrays(make_ad_rows(1)).items()
    }
    assert {
        tensor["name"]: tensor["datatype"] for tensor in metadata["inputs"]
    } == expected_datatypes
    assert {tensor["name"] for tensor in config["input"] if tensor["optional"]} == {"age", "slot"}
    with pytest.raises(InferenceServerException, match='did you mean "ads"'):
        client.get_model_metadata("adz")


@WITH_EACH_FORMAT
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_scores_match_v1(ads_server, client, binary, compression):
    rows = make_ad_rows(300)
    assert any(row["price"] is None for row in rows)  # which the client writes as NaN, even in JSON
    result = client.infer(
        "ads",
        build_inputs(convert_to_arrays(rows), binary),
        outputs=[triton.InferRequestedOutput("scores", binary_data=binary)],
        request_id="é-7",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    np.testing.assert_allclose(
        result.as_numpy("scores"), fetch_v1_scores(ads_server, rows), atol=1e-6
    )
    assert ("data" in result.get_output("scores")) != binary
    response = result.get_response()
    assert (response["model_name"], response["model_version"], response["id"]) == (
        "ads",
        "1",
        "é-7",
    )


@given(
    seed=st.integers(0, 1000),
    row_count=st.integers(1, 6),
    context_names=st.sets(st.sampled_from([*CONTEXT, "price", "tags"])),
    as_json=st.sets(st.sampled_from([*CONTEXT, "ad", "price", "tags"])),
    as_matrix=st.sets(st.sampled_from([*CONTEXT, "ad", "price", "tags"])),
)
def test_mixed_context_formats_and_shapes_match_v1(
    ads_server, seed, row_count, context_names, as_json, as_matrix
):
    rows = make_ad_rows(row_count, seed)
    inputs = []
    for name, array in convert_to_arrays(rows).items():
        if name in as_matrix and name in ("tags", "interests"):
            array = np.array([[*row[name], "", "", "", ""][:4] for row in rows], object)
        elif name in as_matrix:
            array = array[:, None]
        inputs += build_inputs(
            {name: array[:1] if name in context_names else array}, name not in as_json
        )
    with create_triton_client(ads_server) as client:
        scores = client.infer("ads", inputs).as_numpy("scores")
    context, candidate_rows = split_context(rows, context_names)
    np.testing.assert_allclose(
        scores, fetch_v1_scores(ads_server, candidate_rows, context), atol=1e-6
    )


@WITH_EACH_FORMAT
@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
def test_id_has_same_score_in_every_datatype(ads_server, client, dtype, binary):
    if dtype[0] in "iu":
        ids = [np.iinfo(dtype).min, np.iinfo(dtype).max, 7, 100]
    else:
        ids = [True, False] * 2 if dtype == "?" else [-3.0, 0.1, 7.0, 2.0**23]
    rows = [row | {"ad": ad} for row, ad in zip(make_ad_rows(4), ids, strict=True)]
    scores = fetch_scores(client, convert_to_arrays(rows) | {"ad": np.array(ids, dtype)}, binary)
    np.testing.assert_allclose(scores, fetch_v1_scores(ads_server, rows), atol=1e-6)


@WITH_EACH_FORMAT
def test_absent_ignored_and_empty_inputs_are_accepted(ads_server, client, binary):
    rows = [row | {"slot": None, "tags": []} for row in make_ad_rows(3)]
    arrays = (
        {"click": np.zeros(3, np.float16)}
        | convert_to_arrays(rows)
        | {"tags": np.empty((3, 0), int)}
    )
    del arrays["slot"]
    np.testing.assert_allclose(
        fetch_scores(client, arrays, binary), fetch_v1_scores(ads_server, rows), atol=1e-6
    )
    empty_arrays = {name: array[: int(name in CONTEXT)] for name, array in arrays.items()}
    assert fetch_scores(client, empty_arrays, binary).shape == (0,)


def test_nested_json_data_matches_v1(ads_server):
    request, _ = build_request(2)
    request["inputs"][-1] |= {"shape": [2, 2], "data": [["a", "b"], ["c", None]]}
    rows = [
        row | {"tags": tags} for row, tags in zip(make_ad_rows(2), [["a", "b"], ["c"]], strict=True)
    ]
    scores = post_inference(ads_server, request).json()["outputs"][0]["data"]
    np.testing.assert_allclose(scores, fetch_v1_scores(ads_server, rows), atol=1e-6)


def test_top_k_and_timeout_parameters_are_applied(client):
    arrays = convert_to_arrays(make_ad_rows(20))
    scores = fetch_scores(client, arrays, timeout=60_000_000, priority=1)
    top_result = client.infer("ads", build_inputs(arrays), parameters={"top_k": 3})
    assert top_result.as_numpy("indices").tolist() == np.argsort(-scores)[:3].tolist()
    assert top_result.as_numpy("scores").tolist() == np.sort(scores)[::-1][:3].tolist()
    with pytest.raises(InferenceServerException, match=r"\[504\]"):
        fetch_scores(client, arrays, timeout=1)


@WITH_EACH_FORMAT
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"price": np.array(["1", "abc", "3"], object)},
            'inputs.price[1]: expected a number, got "abc"',
        ),
        ({"price": np.array([1, 2, np.inf])}, "inputs.price[2]: inf is too large"),
        ({"price": np.array([True] * 3)}, "inputs.price[0]: expected a number, got true"),
        ({"ad": np.float32([1, 2**24, 3])}, "inputs.ad[1]: 1.6777216e+07 is too large for its"),
        ({"tags": np.array([[1, 1], [1, 2.0**60], [1, 1]])}, "inputs.tags[1]: "),
        ({"ad": np.array(["a", "b"], object)}, "inputs.ad: has 2 rows, but user has 3"),
        ({"ad": np.ones((3, 2), int)}, "inputs.ad: the shape must be [rows] or [rows, 1]"),
        ({"prize": np.ones(3)}, 'inputs.prize: not a feature of this model; did you mean "price"'),
        ({"ad": None}, "inputs.ad: this feature is required"),
    ],
)
def test_invalid_feature_error_names_input(client, binary, change, message):
    valid_arrays = convert_to_arrays(make_ad_rows(3))
    arrays = {name: array for name, array in (valid_arrays | change).items() if array is not None}
    with pytest.raises(InferenceServerException) as error:
        fetch_scores(client, arrays, binary)
    assert error.value.status() == "422"
    assert error.value.message().startswith(message)
    assert len(fetch_scores(client, valid_arrays, binary)) == 3


@pytest.mark.parametrize(
    ("binary", "change", "message"),
    [
        (False, {"shape": [3], "data": ["1"]}, "inputs.user: shape requires 3 values"),
        (False, {"shape": [3, 1], "data": [["1"], [], ["2", "3"]]}, "inputs.user: each row of"),
        (False, {"data": None}, "inputs.user: set either data or"),
        (False, {"datatype": "FP16"}, "inputs.user: datatype must be one of BYTES, BOOL"),
        (False, {"shape": [-1]}, "not an inference request: Expected `int` >= 0"),
        (True, {"shape": [1]}, "inputs.user: binary_data_size does not match"),
        (True, {"datatype": "INT64"}, "inputs.user: binary_data_size does not match"),
        (
            True,
            {"parameters": {"binary_data_size": 10**6}},
            "inputs.user: binary_data_size 1000000 exceeds",
        ),
        (True, {"parameters": {"binary_data_size": 0}}, "the body has 17 bytes that belong to no"),
    ],
)
def test_malformed_tensor_error_names_input(ads_server, binary, change, message):
    request, tensors = build_request(binary=binary)
    request["inputs"][0] |= change
    response = post_inference(ads_server, request, tensors)
    assert response.status_code == 400
    assert response.json()["error"].startswith(message)


def test_malformed_requests_are_rejected(ads_server):
    request, _ = build_request()
    duplicate_response = post_inference(ads_server, request | {"inputs": request["inputs"] * 2})
    assert duplicate_response.json() == {"error": "inputs.user: duplicate input name"}
    for change in [
        {"inputs": []},
        {"outputs": [{"name": "logits"}]},
        {"outputs": [{"name": "scores", "parameters": {"classification": 2}}]},
        {"id": "\ud800", "unused": float("nan")},
    ]:
        assert post_inference(ads_server, request | change).status_code == 400
    text = json.dumps(request)
    for key in ("inputs", "data"):
        body = text.replace(f'"{key}":', f'"{key}": [], "{key}":')
        response = ads_server.client.post(INFER_PATH, content=body)
        assert response.json()["error"] == f"{key}: this key is repeated"
    for length in ("-1", "x", "9" * 30, "99999", "0"):
        headers = {"Inference-Header-Content-Length": length}
        assert ads_server.client.post(INFER_PATH, json=request, headers=headers).status_code == 400
    for body in (b"", b"\xffNaN", b'{"x":NaN,"y":' + b"[" * 100_000):
        assert ads_server.client.post(INFER_PATH, content=body).status_code == 400


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("binary_data_size"), inner),
    max_leaves=5,
)


@given(
    binary=st.booleans(),
    input_index=st.integers(0, 6),
    change=st.dictionaries(
        st.sampled_from(["name", "shape", "data", "parameters"]), _JSON, max_size=1
    ),
    byte_changes=st.dictionaries(st.integers(0, 150), st.integers(0, 255), max_size=3),
)
def test_corrupted_request_is_scored_or_rejected_with_short_error(
    ads_server, binary, input_index, change, byte_changes
):
    request, tensors = build_request(binary=binary)
    request["inputs"][input_index] |= change
    response = post_inference(
        ads_server, request, bytes(byte_changes.get(i, byte) for i, byte in enumerate(tensors))
    )
    if response.status_code != 200:
        assert response.status_code in (400, 413, 422)
        assert len(response.json()["error"]) < 400
        assert (
            "could not be decoded" not in response.text
        )  # the message for an unexpected exception


@WITH_EACH_PATH
def test_compressed_body_is_validated_and_size_limited(limited_server, path):
    def send_body(content, encoding="gzip"):
        headers = {"Content-Encoding": encoding, "Accept-Encoding": "gzip"}
        return limited_server.client.post(path, content=content, headers=headers)

    text = json.dumps(build_request()[0]).encode()
    compressed = gzip.compress(text)
    assert send_body(compressed).headers["content-encoding"] == "gzip"
    assert (
        send_body(iter([compressed[:5], compressed[5:]])).json()
        == send_body(text, "identity").json()
    )
    for content, encoding, expected_message in [
        (compressed[:-4], "gzip", "is truncated"),
        (compressed + b"more", "gzip", "trailing bytes"),
        (zlib.compress(text), "gzip", "is not gzip"),
        (compressed, "br", "gzip or deflate"),
    ]:
        response = send_body(content, encoding)
        assert (response.status_code, expected_message in response.text) == (400, True)
    padding_size = int(0.1 * 2**20) - len(text)
    assert send_body(gzip.compress(text + b" " * padding_size)).status_code == 200
    assert send_body(gzip.compress(text + b" " * (padding_size + 1))).status_code == 413


def test_limits_apply_before_data_is_parsed(limited_server):
    request, tensors = build_request(binary=True)
    request["inputs"][0]["shape"] = [2**39]
    assert "at most 50 rows" in post_inference(limited_server, request, tensors).text
    request, _ = build_request()
    request["inputs"][0]["shape"] = [51]
    assert post_inference(limited_server, request).status_code == 413


def test_api_key_protects_all_routes_but_health_and_version_is_selectable(limited_server):
    inputs, key = build_inputs(convert_to_arrays(make_ad_rows(2))), {"Authorization": "Bearer open"}
    with create_triton_client(limited_server) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert not client.is_model_ready("ads")
        for call in [
            client.get_server_metadata,
            client.get_model_repository_index,
            lambda: client.get_model_metadata("ads"),
            lambda: client.get_model_config("ads", "1"),
            lambda: client.infer("ads", inputs),
        ]:
            with pytest.raises(InferenceServerException, match=r"\[401\]"):
                call()
        assert client.get_model_metadata("ads", headers=key)["versions"] == ["1", "2"]
        for requested, expected in [("", "2"), ("1", "1")]:
            response = client.infer(
                "ads", inputs, model_version=requested, headers=key
            ).get_response()
            assert response["model_version"] == expected


def test_openapi_document_lists_v2_routes(ads_server):
    paths = ads_server.client.get("/openapi.json").json()["paths"]
    assert {"/v2/models/{name}/infer", "/v2/health/ready"} <= paths.keys()
