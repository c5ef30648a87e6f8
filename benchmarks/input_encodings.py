"""The same rows in each input format of the server and of `Scorer`."""

from http.client import HTTPConnection
from typing import Any, NamedTuple

import msgspec
import polars
import pyarrow as pa
import pyarrow.compute
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

from benchmarks.cases import Case
from benchmarks.launch import Endpoint
from benchmarks.work_directory import MODEL_NAME

_ARROW_HEADERS = {"Content-Type": "application/vnd.apache.arrow.stream"}


class HttpInput(NamedTuple):
    endpoint: Endpoint
    body: bytes

    def post(self, connection: HTTPConnection) -> None:
        self.endpoint.post(connection, self.body)


def encode_all_formats(case: Case, table: pa.Table, endpoint: Endpoint) -> dict[str, Any]:
    rows, lists = case.convert_to_rows(table), table.to_pydict()
    arrow_endpoint = Endpoint(endpoint.port, endpoint.path, _ARROW_HEADERS)
    return {
        "HTTP, rows": HttpInput(endpoint, msgspec.json.encode({"rows": rows})),
        "HTTP, columns": HttpInput(endpoint, msgspec.json.encode({"columns": lists})),
        "HTTP, Arrow": HttpInput(arrow_endpoint, _encode_arrow_stream(table)),
        "HTTP, /v2 JSON": _encode_v2_request(table, endpoint.port, is_binary=False),
        "HTTP, /v2 binary": _encode_v2_request(table, endpoint.port, is_binary=True),
        "Scorer, dicts": rows,
        "Scorer, lists": lists,
        "Scorer, NumPy": {name: table[name].to_numpy() for name in table.column_names},
        "Scorer, Arrow": table,
        "Scorer, pandas": table.to_pandas(),
        "Scorer, Polars": polars.from_arrow(table),
    }


def _encode_arrow_stream(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _encode_v2_request(table: pa.Table, port: int, *, is_binary: bool) -> HttpInput:
    inputs = []
    for name in table.column_names:
        column = table[name]
        if pa.types.is_list(column.type):
            column = pyarrow.compute.binary_join(column.cast(pa.list_(pa.string())), ",")
        array = (column.fill_null("") if pa.types.is_string(column.type) else column).to_numpy()
        tensor = triton.InferInput(name, [len(array)], np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_data_from_numpy(array, binary_data=is_binary))
    body, json_length = triton.InferenceServerClient.generate_request_body(inputs)
    headers = {"Inference-Header-Content-Length": str(json_length)} if json_length else {}
    return HttpInput(Endpoint(port, f"/v2/models/{MODEL_NAME}/infer", headers), body)
