"""Conversion of raw rows or columns, with their context, to parsed values."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import astuple

from ctrserve.common.errors import FeatureError, LimitError, format_value, truncate_text
from ctrserve.features.parse_plan import make_parse_plan
from ctrserve.features.parsed_values import (
    ABSENT,
    AMBIGUOUS_DATE,
    AMBIGUOUS_VERSION,
    DUPLICATE,
    INEXACT_ID,
    INVALID_TIME,
    MAX_TEXT_BYTES,
    REQUIRED,
    ROUNDED_ID,
    TOO_LARGE,
    TOO_LONG,
    TOO_LONG_TO_CROSS,
    WRONG_DATE_ORDER,
    WRONG_LENGTH,
    WRONG_TYPE,
    ParsedValues,
    ParsePlan,
    make_column_slots,
)
from ctrserve.features.readers.arrow import ArrowReader
from ctrserve.features.readers.context import fill_absent_values
from ctrserve.features.readers.input_names import InputNames
from ctrserve.features.readers.msgpack import pack_values, parse_packed_values
from ctrserve.features.schema import MAX_CROSSED_BYTES, Column

_BLOCK_ROWS = 256  # a block's Python objects stay in the CPU cache between passes
MAX_CACHED_SCHEMA_BYTES = 2**17
_MAX_SMALL_ARRAY_SIZE = 32  # a NumPy array this small parses faster as a list than through Arrow
_TYPE_DESCRIPTIONS = {
    "categorical": "a category (text, a number or a boolean)",
    "numeric": "a number",
    "list": "a list of categories",
}
_ERROR_TEMPLATES = {
    WRONG_TYPE: "expected {expected}, got {value}",
    WRONG_LENGTH: "expected {expected}, of which none is missing",
    TOO_LARGE: "{value} is too large for the model",
    INEXACT_ID: "{value} is too large for its floating-point type to hold an id exactly;"
    " use an integer or text",
    TOO_LONG: f"a value may take at most {MAX_TEXT_BYTES} bytes",
    TOO_LONG_TO_CROSS: f"a value that is crossed or hashed twice may take at most {MAX_CROSSED_BYTES}"
    " bytes",
    REQUIRED: "this feature is required; send null if its value is missing",
    DUPLICATE: "also given in the context; send it only once",
    ROUNDED_ID: "{value} is an id that a spreadsheet rounded; save the column as text",
    AMBIGUOUS_VERSION: "{value} is a number, but this feature distinguishes text such as"
    ' "1.1" from "1.10"; send it as text',
    AMBIGUOUS_DATE: "{value} could have the month or the day first; write it as YYYY-MM-DD,"
    " or train with the feature's date_order set",
    WRONG_DATE_ORDER: "{value} has the day and the month in the opposite order to the feature's"
    " date_order; write it as YYYY-MM-DD",
    INVALID_TIME: "expected a date or a time, as ISO 8601 text or epoch milliseconds, got {value}",
}


class Parser:
    """Parses `columns`, skips the `ignored` names, and rejects any other name.

    It keeps no state between calls, so it is thread-safe.
    """

    def __init__(self, columns: Sequence[Column], ignored: Iterable[str] = ()) -> None:
        self.columns = tuple(columns)
        self.names = InputNames([column.name for column in columns], ignored)
        self.slots = make_column_slots(columns)
        self.width = sum(column.max_length for column in columns)
        self._plan = make_parse_plan(columns)
        self._retains_text = any(column.retains_text for column in columns)
        self._normalizes_decimals = any(column.parse_as for column in columns)
        self._get_used_fields = itemgetter(slice(len(columns)))
        self._get_cached_reader = lru_cache(maxsize=16)(self._make_arrow_reader)
        self._empty_context = np.full((1, self.width), ABSENT, np.int64)
        self._default_row = self._parse_defaults()  # the plan points into this array

    @property
    def plan(self) -> ParsePlan:
        """The plan for one kernel call. It is a copy if the kernel writes retained text to it."""
        if self._retains_text:
            return np.frombuffer(bytearray(self._plan.tobytes()), self._plan.dtype)
        return self._plan

    def parse_features(self, data: Any, context: Mapping[str, Any] | None = None) -> ParsedValues:
        """Parse a list of dicts, a dict of lists or arrays, or a pandas, Polars or Arrow table."""
        if isinstance(data, Mapping):
            return self._parse_mapping(data, self._parse_context(context))
        if isinstance(data, pa.RecordBatch):
            reader = self.get_arrow_reader(data.schema)
            return self.parse_batches([data], reader, self._parse_context(context))
        if hasattr(
            data, "_iter_column_arrays"
        ):  # pandas: Arrow would reject a column of mixed Python types
            # `items` would build a Series for each column, which takes longer than scoring a row.
            columns = dict(zip(data.columns.tolist(), data._iter_column_arrays(), strict=True))
            return self._parse_mapping(columns, self._parse_context(context))
        if hasattr(data, "__arrow_c_stream__"):
            table = data if isinstance(data, pa.Table) else pa.table(data)
            return self.parse_features(combine_batches(table), context)
        rows = self._convert_input(data, list[self.names.row_type], "rows")  # type: ignore[name-defined]
        context_values = self._parse_context(context)
        return self.complete_rows(self._parse_rows(rows), context_values, "rows")

    def get_arrow_reader(self, schema: pa.Schema) -> ArrowReader:
        serialized_schema = schema.serialize().to_pybytes()
        is_cacheable = len(serialized_schema) <= MAX_CACHED_SCHEMA_BYTES
        return (self._get_cached_reader if is_cacheable else self._make_arrow_reader)(
            serialized_schema
        )

    def parse_batches(
        self, batches: Sequence[pa.RecordBatch], reader: ArrowReader, context: ParsedValues
    ) -> ParsedValues:
        """Parse record batches. Untrusted ones must have passed Arrow's full validation."""
        return self.complete_rows(self._read_batches(batches, reader), context, "columns")

    def complete_rows(
        self, parsed_values: ParsedValues, context: ParsedValues, input_field: str
    ) -> ParsedValues:
        """Fill the ABSENT values in place, from the one row of `context` or from defaults."""
        error_code, row_index, column_index = fill_absent_values(self._plan, parsed_values, context)
        if error_code:
            raise self.make_error(error_code, input_field, row_index, column_index, None)
        return parsed_values

    def _parse_context(self, context: Mapping[str, Any] | None) -> ParsedValues:
        if context is None:
            return self._empty_context
        row = self._convert_input(context, self.names.row_type | None, "context")
        return self._parse_rows([row], "context")

    def _parse_rows(self, rows: list[Any], input_field: str = "rows") -> ParsedValues:
        """Parse structs of type `names.row_type`. The values that they omit are ABSENT."""
        parsed_values = np.empty((len(rows), self.width), np.int64)
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = list(map(astuple, rows[start : start + _BLOCK_ROWS]))
            if len(block[0]) > len(self.columns):
                block = list(map(self._get_used_fields, block))
            error_code, row_index, column_index = parse_packed_values(
                pack_values(block, self._normalizes_decimals),
                False,
                self.plan,
                parsed_values[start:],
            )
            if error_code:
                value = block[row_index][column_index]
                raise self.make_error(
                    error_code, input_field, start + row_index, column_index, value
                )
        return parsed_values

    def _parse_defaults(self) -> ParsedValues | None:
        """Parse the columns' defaults as one row, and store their addresses in the plan."""
        defaults = [column.default for column in self.columns]
        has_default = np.array([default is not None for default in defaults])
        if not has_default.any():
            return None
        try:
            row = self._parse_rows([self.names.row_type(*defaults)])
        except FeatureError as error:
            raise FeatureError(f"features.{error.column}.default", error.reason) from None
        self._plan["default_address"] = (row.ctypes.data + self._plan["offset"]) * has_default
        return row

    def _parse_mapping(self, columns: Mapping[str, Any], context: ParsedValues) -> ParsedValues:
        lists: list[Any] = [None] * len(self.columns)
        arrays, lengths = {}, {}
        for name, values in columns.items():
            if (column_index := self.names.get_index(str(name), "columns")) < 0:
                continue
            column = (
                values if type(values) is list else _normalize_column(values, f"columns.{name}")
            )
            lengths[name] = len(column)
            if isinstance(column, list):
                lists[column_index] = column
            else:
                arrays[name] = column
        row_count = get_common_length(lengths) if lengths else _get_max_length(columns.values())
        if arrays:
            batch = pa.record_batch(arrays)
            parsed_values = self._read_batches([batch], self.get_arrow_reader(batch.schema))
        else:
            parsed_values = np.full((row_count, self.width), ABSENT, np.int64)
        error_code, row_index, column_index = parse_packed_values(
            pack_values(lists, self._normalizes_decimals), True, self.plan, parsed_values
        )
        if error_code:
            value = lists[column_index][row_index]
            raise self.make_error(error_code, "columns", row_index, column_index, value)
        return self.complete_rows(parsed_values, context, "columns")

    def _read_batches(self, batches: Sequence[pa.RecordBatch], reader: ArrowReader) -> ParsedValues:
        parsed_values, start = np.full((sum(map(len, batches)), self.width), ABSENT, np.int64), 0
        for batch in batches:
            try:
                error_code, row_index, column_index = reader.read_batch(
                    batch, self.plan, parsed_values[start:]
                )
            except pa.ArrowException as error:
                raise FeatureError("columns", truncate_text(str(error), 160)) from None
            if error_code:
                value = _get_display_value(batch.column(self.names.used[column_index])[row_index])
                raise self.make_error(error_code, "columns", start + row_index, column_index, value)
            start += len(batch)
        return parsed_values

    def _make_arrow_reader(self, serialized_schema: bytes) -> ArrowReader:
        schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))
        column_indices = [self.names.get_index(name, "columns") for name in schema.names]
        for name, column_index in zip(schema.names, column_indices, strict=True):
            if column_index >= 0 and column_indices.count(column_index) > 1:
                raise FeatureError(f"columns.{name}", "two columns have this name")
        return ArrowReader(schema, column_indices)

    def _convert_input(self, value: Any, target_type: Any, location: str) -> Any:
        try:
            return msgspec.convert(value, target_type)
        except msgspec.ValidationError as error:
            raise self.names.translate_error(error, location) from None

    def make_error(
        self, error_code: int, input_field: str, row_index: int, column_index: int, value: Any
    ) -> FeatureError:
        """Return the exception for a kernel's `error_code`. `input_field` may be "context"."""
        column = self.columns[column_index]
        display_value = format_value(value)
        if column.value_type == "list" and isinstance(value, list | tuple):
            is_type_error = error_code == WRONG_TYPE
            display_value = (
                "an item of another type"
                if column.is_vector and is_type_error
                else "an item that is not a category"
                if is_type_error
                else "one of its items"
            )
        expected = _TYPE_DESCRIPTIONS[column.value_type]
        if column.is_vector:
            expected = f"a vector of {column.max_length} numbers"
        reason = _ERROR_TEMPLATES[error_code].format(expected=expected, value=display_value)
        error_class = LimitError if error_code == TOO_LONG else FeatureError
        is_whole_column = input_field != "rows" and error_code in (REQUIRED, DUPLICATE)
        if input_field == "context" or is_whole_column:
            return error_class(f"{input_field}.{column.name}", reason, column=column.name)
        location = format_location(input_field, row_index, column.name)
        return error_class(location, reason, column=column.name, row=row_index)


def format_location(input_field: str, row_index: int, name: str) -> str:
    """Return the path of one value in a request. Any `input_field` but "rows" is column-major."""
    if input_field == "rows":
        return f"rows[{row_index}].{name}"
    return f"{input_field}.{name}[{row_index}]"


def combine_batches(table: pa.Table) -> pa.RecordBatch:
    batches = table.to_batches()
    if len(batches) == 1:
        return batches[0]
    return pa.record_batch(
        [column.combine_chunks() for column in table.columns], schema=table.schema
    )


def _normalize_column(values: Any, location: str) -> Any:
    """Convert `values` to a list or an Arrow array."""
    if type(values) is np.ndarray and values.ndim and values.size <= _MAX_SMALL_ARRAY_SIZE:
        if values.dtype.kind in "iubUO" or values.dtype == np.float64:
            return values.tolist()
        if values.dtype == np.float32:  # keep the dtype: it has a smaller range of exact ids
            return list(values)
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, list | pa.Array):
        return values
    if isinstance(values, tuple | range):
        return list(values)
    if getattr(values, "shape", ()) == ():
        raise FeatureError(location, f"expected a list or an array, got {format_value(values)}")
    if hasattr(values, "to_arrow"):  # a Polars series
        return _normalize_column(values.to_arrow(), location)
    # Arrow would infer one type for Python objects, and inferring float rounds large ids.
    if len(values.shape) > 1 or values.dtype == object:
        return list(values)
    return _normalize_column(pa.array(values), location)


def _get_display_value(scalar: pa.Scalar) -> Any:
    if pa.types.is_float16(scalar.type) or pa.types.is_struct(scalar.type):
        return scalar.type
    return [] if pa.types.is_nested(scalar.type) else scalar.as_py()


def get_common_length(lengths: dict[str, int]) -> int:
    first_name, row_count = next(iter(lengths.items()))
    for name, length in lengths.items():
        if length != row_count:
            reason = f"has {length} values, but {first_name} has {row_count}"
            raise FeatureError(f"columns.{name}", reason)
    return row_count


def _get_max_length(ignored_columns: Iterable[Any]) -> int:
    """Return the row count of an input whose features are all in the context."""
    sequences = [
        values for values in ignored_columns if isinstance(values, list) or np.ndim(values)
    ]
    return max(map(len, sequences), default=0)
