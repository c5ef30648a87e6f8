"""A file's rows as complete HTTP requests, encoded before the measurement starts."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ctrserve.common.errors import UserError, format_value
from ctrserve.data.files.json_values import format_scalar
from ctrserve.data.files.loader import open_table, read_rows
from ctrserve.data.files.source import Data
from ctrserve.features.readers.parser import Parser
from ctrserve.loadtest.target import Feature, Target

_DISTINCT_ROW_COUNT = 20_000  # more than the server's caches hold

Row = dict[str, Any]
_encode_json = msgspec.json.Encoder().encode


class Body(NamedTuple):
    content: bytes
    headers: dict[str, str] = {"Content-Type": "application/json"}  # noqa: RUF012


def build_bodies(target: Target, data: Data, row_count: int, body_format: str) -> list[Body]:
    """Split the file into bodies of `row_count` rows. A shorter file is repeated to fill one."""
    encoders = BODY_ENCODERS[target.api_version]
    if body_format not in encoders:
        choices = " or ".join(encoders)
        raise UserError(
            f"--format for a /{target.api_version} URL must be {choices},"
            f" got {format_value(body_format)}"
        )
    encode_body, features = encoders[body_format], target.model.features
    table = open_table(
        data,
        [f.name for f in features],
        target.file_columns,
        target.label,
        file_options=target.file_options,
    )
    parser = Parser([feature.to_column() for feature in features])
    rows = read_rows(table, parser, max(row_count, _DISTINCT_ROW_COUNT))
    rows *= -(-row_count // len(rows))
    offsets = range(0, len(rows) - row_count + 1, row_count)
    chunks = (rows[offset : offset + row_count] for offset in offsets)
    return [encode_body(features, _extract_context(features, chunk), chunk) for chunk in chunks]


def build_http_request(target: Target, body: Body) -> bytes:
    headers = {"Host": target.address.authority, "Content-Length": len(body.content)}
    lines = [
        f"{name}: {value}" for name, value in (headers | target.headers | body.headers).items()
    ]
    header = "\r\n".join([f"POST {target.address.path} HTTP/1.1", *lines, "", ""])
    return header.encode() + body.content


def _extract_context(features: Sequence[Feature], rows: list[Row]) -> Row:
    """Return the declared context features that are constant across `rows`."""
    names = [feature.name for feature in features if feature.context]
    context = {
        name: rows[0][name] for name in names if len({_encode_json(row[name]) for row in rows}) == 1
    }
    # At least one feature must stay per-row, because it determines the row count.
    return context if len(context) < len(features) else {}


def _encode_row_body(_features: Sequence[Feature], context: Row, rows: list[Row]) -> Body:
    if context:
        rows = [{name: value for name, value in row.items() if name not in context} for row in rows]
    return Body(_encode_json({"context": context, "rows": rows}))


def _encode_column_body(features: Sequence[Feature], context: Row, rows: list[Row]) -> Body:
    columns = {f.name: [row[f.name] for row in rows] for f in features if f.name not in context}
    return Body(_encode_json({"context": context, "columns": columns}))


def _build_tensors(features: Sequence[Feature], context: Row, rows: list[Row]) -> list[Row]:
    tensors = []
    for feature in features:
        values = [row[feature.name] for row in (rows[:1] if feature.name in context else rows)]
        is_numeric = feature.type == "numeric" and feature.parse_as != "time"
        if not is_numeric:
            values = [_format_tensor_element(value, feature.separator) for value in values]
        datatype = "FP64" if is_numeric else "BYTES"
        tensor = {"name": feature.name, "datatype": datatype, "shape": [len(values)]}
        tensors.append(tensor | {"data": values})
    return tensors


def _format_tensor_element(value: Any, separator: str) -> str:
    return (
        separator.join(map(format_scalar, value))
        if isinstance(value, list)
        else format_scalar(value)
    )


def _encode_json_tensor_body(features: Sequence[Feature], context: Row, rows: list[Row]) -> Body:
    return Body(_encode_json({"inputs": _build_tensors(features, context, rows)}))


def _encode_binary_tensor_body(features: Sequence[Feature], context: Row, rows: list[Row]) -> Body:
    tensors, buffers = _build_tensors(features, context, rows), []
    for tensor in tensors:
        values = tensor.pop("data")
        if tensor["datatype"] == "BYTES":
            encoded_values = map(str.encode, values)
            buffers.append(
                b"".join(struct.pack("<I", len(value)) + value for value in encoded_values)
            )
        else:
            buffers.append(np.array(values, "<f8").tobytes())
        tensor["parameters"] = {"binary_data_size": len(buffers[-1])}
    header = _encode_json({"inputs": tensors, "parameters": {"binary_data_output": True}})
    return Body(b"".join([header, *buffers]), {"Inference-Header-Content-Length": str(len(header))})


BODY_ENCODERS: dict[str, dict[str, Callable[[Sequence[Feature], Row, list[Row]], Body]]] = {
    "v1": {"rows": _encode_row_body, "columns": _encode_column_body},
    "v2": {"binary": _encode_binary_tensor_body, "json": _encode_json_tensor_body},
}
"""Encoders by API version and format. The first format of each API is its default."""
