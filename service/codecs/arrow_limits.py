"""Size checks before an Arrow stream is read: its expanded size can far exceed its encoded size."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrserve.common.errors import truncate_text
from ctrserve.service.errors import MalformedRequestError

FLAT_TYPE_IDS = {
    pa.type_for_alias(name).id
    for name in ("string", "large_string", "int32", "int64", "uint64", "float", "double", "bool")
}
"""Common types whose expanded size equals the size of their buffers."""

_OFFSET_BYTES = 8  # per value, once it is expanded to a string


def count_expansion_bytes(array: pa.Array) -> int:
    """Return the bytes that `array` needs beyond its buffers once every value is materialized."""
    data_type, types = array.type, pa.types
    if isinstance(data_type, pa.BaseExtensionType):
        return count_expansion_bytes(array.storage)
    if types.is_dictionary(data_type):
        value_type = data_type.value_type
        if types.is_nested(value_type) or isinstance(value_type, pa.BaseExtensionType):
            raise MalformedRequestError(
                "an Arrow dictionary's values must be strings or numbers,"
                f" got {truncate_text(str(value_type))}"
            )
        if types.is_null(value_type):  # a null array has no buffers, whatever its length
            return _OFFSET_BYTES * len(array.dictionary)
        referenced_bytes = pc.sum(_get_value_lengths(array.dictionary).take(array.indices)).as_py()
        return count_expansion_bytes(array.dictionary) + max(0, referenced_bytes or 0)
    if types.is_struct(data_type):
        return sum(count_expansion_bytes(array.field(i)) for i in range(data_type.num_fields))
    if types.is_union(data_type):
        raise MalformedRequestError("Arrow union types are not supported")
    if hasattr(array, "values"):
        return _OFFSET_BYTES * len(array.values) + count_expansion_bytes(array.values)
    return int(_get_view_lengths(array).sum(dtype=np.int64)) if _is_view_type(data_type) else 0


def _is_view_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_string_view(data_type) or pa.types.is_binary_view(data_type))


def _get_view_lengths(array: pa.Array) -> Any:
    return np.frombuffer(array.buffers()[1] or b"", np.uint32, count=4 * len(array))[::4]


def _get_value_lengths(values: pa.Array) -> pa.Array:
    if _is_view_type(values.type):
        return pa.array(_get_view_lengths(values))
    try:
        return pc.binary_length(values)
    except pa.ArrowNotImplementedError:  # not a string type, so small and of fixed width
        return pa.array(np.broadcast_to(np.int8(0), len(values)))
