"""Decoding takes little memory beside the body, whether or not the body is valid."""

import struct
import tracemalloc

import pyarrow as pa
import pytest

from ctrserve.common.errors import FeatureError
from ctrserve.service.codecs.arrow_codec import ArrowCodec
from ctrserve.service.codecs.arrow_messages import check_messages
from ctrserve.service.codecs.json_codec import JsonCodec
from ctrserve.service.codecs.v2_codec import V2Codec
from ctrserve.service.codecs.warm_up import compile_kernels
from ctrserve.service.errors import RequestError, RequestTooLargeError
from ctrserve.service.settings import Settings
from tests.support.object_path import PARSER

_FILLER_BYTES = 2**23
_ROW = b'{"id":1,"price":1}'
_PRICE = b'{"name":"price","shape":[1],"datatype":"FP32","data":[1]}'
_INPUTS = b'{"inputs":[%b,%b' % (_PRICE, _PRICE.replace(b"price", b"id"))


class _Version:
    parser = PARSER

    def get_or_create(self, factory):
        return factory(self)


def encode_arrow_with_context(context):
    table = pa.table({"id": [1], "price": [1]}, metadata={"context": context})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("api", "template", "filler", "expected"),
    [
        ("v1", b'{"rows":[%b0]}', b"0,", "rows[0]: expected object"),
        ("v1", b'{"rows":[%b{}]}', b"{},", "a request may have at most 100000 rows"),
        ("v1", b'{"columns":{"id":[%b0]}}', b"0,", "a request may have at most 100000 rows"),
        ("v1", b'{"context":{"tags":[%b0]},"rows":[' + _ROW + b"]}", b'"ab",', "1 row"),
        ("v1", b'{"rows":[{"id":1,"price":1,"click":[%b0]}]}', b"[],", "1 row"),
        ("v1", b'{"rows":[{"id":1,"price":1,"click":"\xf0\x9f\x98\x80%b"}]}', b"a", "1 row"),
        ("v1", b'{"rows":[{"id":1,"price":[%bNaN]}]}', b"{},", "rows[0].price: expected a number"),
        ("v1", b'{"rows":[{"id":"%b"}]}', b"\\n", "rows[0].id: a value may take at most"),
        ("v1", b'{"rows":[%b{"id":[]}]}', _ROW + b" " * 99 + b",", "rows[71089].id: expected a"),
        ("v1", b'{"rows":[{"click":[%b]}]}', b"0,", "the body is not valid JSON"),
        ("v1", b'{"rows":[],"top_k":[%b0]}', b"0,", "apart from its feature values"),
        ("v2", _INPUTS + b'],"unused":[%b0]}', b"{},", "1 row"),
        ("v2", _INPUTS + b",%b0]}", _PRICE + b",", "apart from its feature values"),
        ("v2", b'{"inputs":[{"shape":[%b0]}]}', b"999,", "apart from its feature values"),
        ("v2", _INPUTS.replace(b'"data":[', b'"data":[%b', 1) + b"]}", b"0.5,", "inputs.price: sh"),
        ("arrow", b'{"tags":[%b0]}', b'"ab",', "1 row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_memory_is_small_multiple_of_body(api, template, filler, expected):
    compile_kernels()
    body = template % (filler * (_FILLER_BYTES // len(filler)))
    body = encode_arrow_with_context(body) if api == "arrow" else body
    codec = {"v1": JsonCodec(), "v2": V2Codec(None), "arrow": ArrowCodec()}[api]
    tracemalloc.start()
    try:
        result = f"{len(codec.decode_request(body, _Version(), Settings()).parsed_values)} row"
    except (FeatureError, RequestError) as error:
        result = str(error)
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert result.startswith(expected)
    assert peak_bytes < 4 * len(body)  # including scratch memory that is never touched


def test_arrow_schema_whose_fields_share_one_long_name_is_rejected():
    fields = [("x" * 100_000, pa.int8())] + [(f"f{index}", pa.int8()) for index in range(100)]
    body = bytearray(pa.schema(fields).serialize())
    check_messages(bytes(body))
    vector = body.index(struct.pack("<i", len(fields))) + 4
    (first_offset,) = struct.unpack_from("<i", body, vector)
    for index in range(len(fields)):
        struct.pack_into("<i", body, vector + 4 * index, first_offset - 4 * index)
    with pytest.raises(RequestTooLargeError, match="strings expand to 10100000 bytes"):
        check_messages(bytes(body))
