"""Backward compatibility of a new version's schema with the clients of earlier versions."""

from msgspec.structs import replace

from ctrserve.common.errors import UserError
from ctrserve.features.schema import Schema
from ctrserve.runtime.store.bundle import read_manifest
from ctrserve.runtime.store.compatibility import find_breaking_change
from ctrserve.runtime.store.stored_model import StoredModel


def build_compatible_schema(schema: Schema, model: StoredModel, *, hold: bool) -> Schema:
    """Return `schema` with every column optional that is optional in the live or latest version.

    A feature declared with `optional = false` stays required.
    Unless `hold` is set, raise `UserError` if it rejects a request that the live version accepts.
    """
    live_version = model.find_live_version()
    latest_version = max(
        (n for n, version in model.versions.items() if version.digest), default=None
    )
    old_schemas = [
        read_manifest(model.versions[number].path).schema
        for number in (live_version, latest_version)
        if number is not None
    ]
    optional_names = {c.name for old in old_schemas for c in old.get_columns() if c.optional}
    features = tuple(
        replace(feature, optional=True)
        if optional_names.intersection(feature.columns) and not feature.required
        else feature
        for feature in schema.features
    )
    schema = replace(schema, features=features)
    if live_version is None or hold:
        return schema
    if breaking_change := find_breaking_change(old_schemas[0], schema):
        raise UserError(
            f"this version would reject requests that the live version {live_version} accepts:"
            f" {breaking_change}. Export it with --hold, update the clients, then send it traffic"
            " with `ctrserve route`"
        )
    return schema
