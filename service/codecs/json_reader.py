"""Decoding of a `/v1` request's JSON: the syntax check, the kernel, the options and the errors."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from ctrserve.common.errors import FeatureError, truncate_text
from ctrserve.common.validation import parse_validation_error
from ctrserve.features.parsed_values import ParsedValues
from ctrserve.features.readers.json_tokens import decode_value_prefix, make_name_table
from ctrserve.features.readers.parser import Parser, get_common_length
from ctrserve.service.codecs import json_kernel
from ctrserve.service.codecs.base import DecodedRequest, check_envelope_size, check_row_count
from ctrserve.service.codecs.json_kernel import COLUMNS, FIRST_OPTION, NO_INDEX, ROWS, STATE_DTYPE
from ctrserve.service.codecs.json_syntax import (
    NON_FINITE_MESSAGE,
    check_json_syntax,
    make_repeated_key_error,
)
from ctrserve.service.codecs.request_schema import ScoreRequest
from ctrserve.service.errors import MalformedRequestError
from ctrserve.service.versions.loaded_version import LoadedVersion

_FIELD_NAMES = ScoreRequest.__struct_fields__
_ROWS_BIT, _COLUMNS_BIT = 1 << ROWS, 1 << COLUMNS
_JSON_TYPE_NAMES: dict[type, str] = {dict: "object", list: "array", type(None): "null"}
_INT64, _UINT8 = np.dtype(np.int64), np.dtype(np.uint8)

_Options = ScoreRequest[None, None, None]
_NO_OPTIONS = _Options()
_options_decoder = msgspec.json.Decoder(_Options)


class JsonReader:
    """Reads requests for one parser. It keeps no state between calls, so it is thread-safe."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._fields = make_name_table({name: index for index, name in enumerate(_FIELD_NAMES)})
        self._names = make_name_table(parser.names.index_by_name)

    def read_request(
        self,
        body: bytes,
        max_rows: int,
        parse_table: Callable[[ParsedValues], ParsedValues] | None = None,
    ) -> DecodedRequest:
        """Decode `body`. If given, `parse_table(context)` supplies the rows, which `body` lacks."""
        check_json_syntax(body)
        parser = self._parser
        context = np.empty((1, parser.width), _INT64)
        column_lengths = np.empty(len(parser.columns), _INT64)
        scratch = np.empty(len(body) + 2, _UINT8)  # the kernel usually touches almost none of it
        # Every row is an object. If there is no such bound, the kernel counts the rows first.
        capacity = json_kernel.count_object_starts(body) - 1
        capacity = capacity if 0 < capacity <= max_rows else 0
        while True:
            parsed_values = np.empty((capacity, parser.width), _INT64)
            states = np.zeros(1, STATE_DTYPE)
            error_code, row_count, set_fields, options_length = json_kernel.read_request(
                body,
                self._fields,
                self._names,
                parser.plan,
                context,
                parsed_values,
                column_lengths,
                scratch,
                states,
            )
            if error_code != json_kernel.TOO_MANY_ROWS:
                break
            check_row_count(row_count, max_rows)
            capacity = row_count
        if error_code > 0:
            raise self._make_structure_error(body, states[0])
        has_options = set_fields >> FIRST_OPTION
        options = _decode_options(scratch[:options_length]) if has_options else _NO_OPTIONS
        has_rows, has_columns = bool(set_fields & _ROWS_BIT), bool(set_fields & _COLUMNS_BIT)
        if has_rows + has_columns + (parse_table is not None) != 1:
            raise MalformedRequestError("a request needs either rows or columns")
        input_field = "rows" if has_rows else "columns"
        if error_code and states[0]["error_row"] == NO_INDEX:
            raise self._make_value_error(body, states[0], "context")
        if has_columns and not set(column_lengths.tolist()) <= {row_count, *json_kernel.NO_LENGTHS}:
            lengths = zip(parser.names.used, column_lengths.tolist(), strict=True)
            get_common_length({name: length for name, length in lengths if length >= 0})
        if error_code:
            raise self._make_value_error(body, states[0], input_field)
        if parse_table is None:
            parsed_values = parser.complete_rows(parsed_values[:row_count], context, input_field)
        else:
            parsed_values = parse_table(context)
        return DecodedRequest(
            parsed_values, input_field, options.timeout_ms, options.top_k, context=context
        )

    def _make_value_error(self, body: bytes, state: Any, input_field: str) -> FeatureError:
        return self._parser.make_error(
            int(state["error_code"]),
            input_field,
            int(state["error_row"]),
            int(state["error_column"]),
            decode_value_prefix(body, state["error_address"]),
        )

    def _make_structure_error(self, body: bytes, state: Any) -> Exception:
        code, field, row_index = state["error_code"], state["field"], state["error_row"]
        token = decode_value_prefix(body, state["error_address"])
        location = "" if field == NO_INDEX else _FIELD_NAMES[field]
        location += "" if row_index == NO_INDEX else f"[{row_index}]"
        if code == json_kernel.REPEATED_KEY:
            return make_repeated_key_error(f"{location}.{token}".removeprefix("."))
        if code == json_kernel.UNKNOWN_KEY and location:
            return self._parser.names.make_unknown_name_error(token, location)
        if code == json_kernel.UNKNOWN_KEY:
            return MalformedRequestError(f"{truncate_text(token)}: not a field of a request")
        received = _JSON_TYPE_NAMES.get(type(token), type(token).__name__)
        if state["error_column"] != NO_INDEX:
            name = self._parser.names.used[state["error_column"]]
            reason = f"expected array | null, got {received}"
            return FeatureError(f"{location}.{name}", reason, column=name)
        expected = "array" if location == "rows" else "object"
        expected += " | null" if location in _FIELD_NAMES else ""
        return MalformedRequestError(f"{location or 'body'}: expected {expected}, got {received}")


def create_json_reader(version: LoadedVersion) -> JsonReader:
    return JsonReader(version.parser)


def _decode_options(text: Any) -> _Options:
    check_envelope_size(len(text))
    try:
        return _options_decoder.decode(text)
    except msgspec.ValidationError as error:
        details = parse_validation_error(error)
        raise MalformedRequestError(
            f"{truncate_text(details.path)}: {truncate_text(details.reason, 120)}"
        ) from None
    except msgspec.DecodeError:  # the text has passed the syntax check
        raise MalformedRequestError(NON_FINITE_MESSAGE) from None
