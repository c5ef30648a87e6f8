"""Compilation of the codecs' kernels, so that no request waits for Numba."""

import pyarrow as pa

from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Column
from ctrserve.service.codecs.json_reader import JsonReader
from ctrserve.service.codecs.json_syntax import split_into_documents
from ctrserve.service.codecs.v2_envelope import extract_envelope
from ctrserve.service.codecs.v2_inputs import parse_inputs


def compile_kernels() -> None:
    parser = Parser([Column("x", "numeric", optional=True)])
    list(split_into_documents(b"{}", 1))
    JsonReader(parser).read_request(b'{"rows":[{}]}', max_rows=1)
    parser.parse_features(pa.record_batch({"x": [0]}))
    extract_envelope(b"{}", (), ())
    parse_inputs([], b"", 0, parser, max_rows=1)
