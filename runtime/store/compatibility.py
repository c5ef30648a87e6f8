"""Whether the clients of one version can switch to another."""

from ctrserve.common.errors import format_value
from ctrserve.features.schema import Schema

# For each column type, the types that accept all of its values.
_COMPATIBLE_TYPES = {
    "numeric": ("numeric", "categorical", "list"),
    "categorical": ("categorical", "list"),
    "list": ("list",),
}


def find_breaking_change(old_schema: Schema, new_schema: Schema) -> str | None:
    """Describe why `new_schema` rejects or misreads a request that `old_schema` accepts, if so."""
    old_columns = {column.name: column for column in old_schema.get_columns()}
    for column in new_schema.get_columns():
        name, old_column = format_value(column.name), old_columns.get(column.name)
        if old_column is None:
            if not column.optional:
                return f"it requires the new feature {name}"
        elif column.value_type not in _COMPATIBLE_TYPES[old_column.value_type]:
            return f"{name} changes from {old_column.value_type} to {column.value_type}"
        elif (old_column.is_vector and old_column.max_length) != (
            column.is_vector and column.max_length
        ):
            return f"{name} changes its vector size, or from or to a vector"
        elif old_column.value_type == "list" and old_column.separator != column.separator:
            return (
                f"the separator of {name} changes from {format_value(old_column.separator)} to"
                f" {format_value(column.separator)}"
            )
        elif old_column.optional and not column.optional:
            return f"it requires the optional feature {name}"
        elif old_column.default is not None and column.default is None:
            return f"{name} loses its default, so an absent key becomes a missing value"
    return None
