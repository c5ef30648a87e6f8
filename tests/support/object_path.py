"""The reference for the JSON kernels: decode a body to Python objects, and pass those to `Parser`."""

import json
from itertools import chain
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from ctrserve.common.errors import FeatureError, truncate_text
from ctrserve.common.validation import parse_validation_error
from ctrserve.features.readers.parser import Parser
from ctrserve.features.schema import Column
from ctrserve.service.codecs.json_reader import JsonReader
from ctrserve.service.codecs.request_schema import ScoreRequest
from ctrserve.service.codecs.v2_codec import V2Codec
from ctrserve.service.codecs.v2_tensors import TYPE_CODES
from ctrserve.service.errors import MalformedRequestError, RequestError

MAX_ROWS = 10_000
PARSER = Parser(
    [
        Column("id", "categorical", parse_as="text", trimmed=True),
        Column("price", "numeric"),
        Column("tags", "list", True, max_length=3, separator=",", parse_as="text", trimmed=True),
        Column("a long name/é😀", "list", True, max_length=2, separator="::", keep="last"),
        Column("verbatim", "categorical", True, default="none"),
        Column("vector", "list", True, max_length=2, separator=",", is_vector=True),
    ],
    ignored=["click"],
)
_TABLE_FIELDS = ("context", "rows", "columns")
_COLUMNS_TYPE = msgspec.defstruct(
    "Columns",
    [(f"f{i}", list | None if i < len(PARSER.columns) else Any, None) for i in range(7)],
    rename={f"f{i}": name for i, name in enumerate([*PARSER.names.used, "click"])},
    forbid_unknown_fields=True,
)
_REQUEST_TYPE = ScoreRequest[PARSER.names.row_type, PARSER.names.row_type, _COLUMNS_TYPE]
_SYNTAX_MESSAGES = ("the body is not valid JSON", "the body is nested too deeply")


class _Object(dict):
    def __init__(self, pairs):
        super().__init__(pairs)
        self.pairs = pairs

    def repeats_key(self, keys):
        found = [key for key, _ in self.pairs if key in keys]
        return len(found) > len(set(found))


def _load_document(body):
    """Raise ValueError unless `body` is UTF-8 JSON without an unpaired surrogate."""
    json.dumps(json.loads(body.decode(), object_pairs_hook=list), ensure_ascii=False).encode()
    return json.loads(body.decode(), object_pairs_hook=_Object)


def _list_objects(value):
    values = value if isinstance(value, list) else [value]
    return [item for item in values if isinstance(item, _Object)]


def _convert_request(fields):
    try:
        return msgspec.convert(fields, _REQUEST_TYPE)
    except msgspec.ValidationError as error:
        path, reason, unknown_name, *_ = parse_validation_error(error)
        reason = reason.replace("got _Object", "got object")
        if unknown_name is not None and path:
            raise PARSER.names.make_unknown_name_error(unknown_name, path) from None
        if unknown_name is not None:
            reason = f"{truncate_text(unknown_name)}: not a field of a request"
            raise MalformedRequestError(reason) from None
        if path.startswith("columns."):
            raise FeatureError(path, reason) from None
        raise MalformedRequestError(f"{path or 'body'}: {reason}") from None


def _parse_v1_objects(document):
    if not isinstance(document, dict):
        _convert_request(document)
    option_names = set(ScoreRequest.__struct_fields__) - set(_TABLE_FIELDS)
    _convert_request({key: value for key, value in document.items() if key not in option_names})
    request = _convert_request(document)
    if (request.rows is None) == (request.columns is None):
        raise MalformedRequestError("a request needs either rows or columns")
    table = document.get("rows")
    if table is None:
        columns = document["columns"]
        names = [name for name in PARSER.names.index_by_name if name in columns]
        table = {name: columns[name] for name in names if isinstance(columns[name], list)}
    return PARSER.parse_features(table, document.get("context")), request.timeout_ms, request.top_k


def _capture_outcome(function, *arguments):
    try:
        parsed_values, *options = function(*arguments)
    except (FeatureError, RequestError) as error:
        return type(error), str(error)
    return None, (parsed_values.tolist(), options)


def check_v1_body(body, reader=None):
    """Assert that both paths give the same values or the same error. Return the error's type."""

    def read_request():
        request = (reader or JsonReader(PARSER)).read_request(body, MAX_ROWS)
        return request.parsed_values, request.timeout_ms, request.top_k

    actual = error_type, message = _capture_outcome(read_request)
    try:
        document = _load_document(body)
    except ValueError:
        assert error_type is MalformedRequestError, (body, actual)
        assert message.startswith(_SYNTAX_MESSAGES), (body, actual)
        return error_type
    if isinstance(document, _Object):
        tables = chain.from_iterable(_list_objects(document.get(name)) for name in _TABLE_FIELDS)
        options = [value for key, value in document.items() if key not in _TABLE_FIELDS]
        # Python objects cannot represent a repeated key, and no option accepts NaN or Infinity.
        if (
            document.repeats_key(document)
            or any(table.repeats_key(PARSER.names.used) for table in tables)
            or any(isinstance(value, float) and not np.isfinite(value) for value in options)
        ):
            assert error_type is not None, body
            return error_type
    expected = _capture_outcome(_parse_v1_objects, document)
    assert actual == expected, (body, actual, expected)
    return error_type


def _get_tensor_rows(tensor):
    """Return one value for each row of a JSON tensor. Raise ValueError if it is malformed."""
    column = PARSER.columns[PARSER.names.get_index(tensor["name"], "inputs")]
    shape, values = tensor["shape"], tensor["data"]
    length, width = [*shape, 1, 1][:2]
    if len(shape) > 2 or (width != 1 and column.value_type != "list") or length > MAX_ROWS:
        raise ValueError(shape)
    if len(shape) == 2 and values and isinstance(values[0], list):
        if len(values) != length or any(type(r) is not list or len(r) != width for r in values):
            raise ValueError(values)
        values = list(chain.from_iterable(values))
    if len(values) != length * width or tensor["datatype"] not in TYPE_CODES:
        raise ValueError(values)

    def round_floats(value):
        if isinstance(value, list):
            return list(map(round_floats, value))
        return np.float32(value) if isinstance(value, float) else value

    if tensor["datatype"] == "FP32" and column.value_type != "numeric" and not column.is_vector:
        with np.errstate(over="ignore"):
            values = round_floats(values)
    return values if width == 1 else [values[i * width : (i + 1) * width] for i in range(length)]


def _parse_v2_objects(document):
    tensors = [tensor for tensor in document["inputs"] if tensor["name"] != "click"]
    columns = {tensor["name"]: _get_tensor_rows(tensor) for tensor in tensors}
    if len(columns) < len(tensors):
        raise ValueError("duplicate input name")
    context = {name: values[0] for name, values in columns.items() if len(values) == 1}
    table = {name: values for name, values in columns.items() if name not in context}
    return PARSER.parse_features(table or [{}], context)


def check_v2_body(body):
    """Assert that both paths accept the same tensors, with the same values."""
    version, settings = SimpleNamespace(parser=PARSER), SimpleNamespace(max_rows=MAX_ROWS)
    error_type, result = _capture_outcome(
        lambda: [V2Codec(None).decode_request(body, version, settings).parsed_values]
    )
    try:
        expected = _parse_v2_objects(_load_document(body)).tolist()
    except ValueError, LookupError, TypeError, FeatureError:
        assert error_type is not None, (body, result)
    else:  # the reference does not validate the envelope
        envelope_messages = ("not an inference", "unknown output", "only a feature's")
        is_envelope_error = error_type and (
            result.startswith(envelope_messages)
            or any(text in result for text in ("key is repeated", "binary_data_size"))
        )
        assert is_envelope_error or result == (expected, []), (body, result, expected)
    return error_type
