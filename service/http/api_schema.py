"""Model metadata, and the per-model operations of the OpenAPI document.

Both derive from the feature schema alone, so they expose no training data.
"""

from functools import lru_cache
from typing import Annotated, Any

import msgspec
from pydantic import BaseModel, Field

from ctrserve.features.schema import Column, Schema
from ctrserve.service.codecs.request_schema import ScoreRequest
from ctrserve.service.errors import Outcome
from ctrserve.service.http.messages import ARROW_CONTENT_TYPE, HTTP_STATUSES
from ctrserve.service.versions.model_snapshot import ModelSnapshot

_CategoryValue = str | int | float | bool | None
_VALUE_TYPES: dict[str, Any] = {
    "categorical": _CategoryValue,
    "numeric": float | str | None,
    "list": list[_CategoryValue] | _CategoryValue,
}
_REFERENCE_PREFIX = "#/components/schemas/"
_EXAMPLE_TIME = "2026-03-14T09:30:00Z"
_EXAMPLE_VALUES = {"categorical": "a", "numeric": 1.0, "list": ["a", "b"]}


class ScoreResponse(BaseModel):
    model: str
    version: int
    scores: list[float] = Field(description="Click probabilities, in the order of the rows.")
    indices: list[int] = Field(default=[], description="With `top_k`, the row of each score.")


class ErrorResponse(BaseModel):
    error: str


GENERIC_REQUEST_BODY = {
    "requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}
}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status.code: {"model": ErrorResponse, "description": status.description}
    for outcome, status in HTTP_STATUSES.items()
    if outcome not in (Outcome.SCORED, Outcome.CLIENT_DISCONNECTED)
}


def build_model_metadata(model: ModelSnapshot) -> dict[str, Any]:
    """Return a model's metadata. The top level describes the live version, or else the newest."""
    version_metadata = {number: _build_version_metadata(model, number) for number in model.versions}
    default_number = model.live.number if model.live else max(model.versions)
    return {
        "name": model.name,
        "live": model.live and model.live.number,
        "versions": list(model.versions),
        "canary": model.canary
        and {"version": model.canary.number, "percent": model.canary_percent},
        "shadow": model.shadow and model.shadow.number,
        **version_metadata[default_number],
        "by_version": list(version_metadata.values()),
    }


def _build_version_metadata(model: ModelSnapshot, number: int) -> dict[str, Any]:
    scorer = model.versions[number].scorer
    manifest = scorer.manifest
    context = _get_context_names(manifest.schema)
    features = [
        {
            "name": column.name,
            "type": column.value_type,
            "context": column.name in context,
            "optional": column.optional,
        }
        | (
            {"separator": column.separator, "max_length": column.max_length}
            if column.value_type == "list"
            else {}
        )
        | ({"is_vector": True} if column.is_vector else {})
        | {
            option: value
            for option in ("default", "parse_as", "date_order")
            if (value := getattr(column, option)) is not None
        }
        for column in manifest.schema.get_columns()
    ]
    return {
        "version": number,
        "role": model.roles[number],
        "kind": manifest.kind,
        "created": manifest.created,
        "device": scorer.device,
        "provider": scorer.session.provider,
        "cuda_graphs": scorer.session.capture_error is None,
        "cuda_graphs_off_reason": scorer.session.capture_error,
        "precision": manifest.precision,
        "cost": msgspec.to_builtins(manifest.cost),
        "features": features,
        "label": manifest.schema.label,
        "file_columns": manifest.schema.file_columns,  # of a training file that had no header
        "file_options": msgspec.to_builtins(manifest.schema.file_options),
    }


def _get_context_names(schema: Schema) -> set[str]:
    return {name for feature in schema.features if feature.context for name in feature.columns}


def _describe_column(column: Column) -> str:
    text = {
        "categorical": "A category.",
        "numeric": "A number.",
        "list": f"Categories, of which {column.max_length} are used.",
    }[column.value_type]
    if column.is_vector:
        text = f"A vector of exactly {column.max_length} numbers."
    if column.parse_as == "time":
        text += " Send a date or a time as ISO 8601 text, or as epoch milliseconds."
    if column.weighted:
        text += ' An item may be "id:weight".'
    if not column.optional:
        return f"{text} Required, in the context or in the rows."
    absent_value = (
        "null" if column.default is None else msgspec.json.encode(column.default).decode()
    )
    return f"{text} If absent, it is {absent_value}."


def _create_features_type(type_name: str, schema: Schema, *, is_columnar: bool) -> Any:
    fields, feature_names = [], {}
    for index, column in enumerate(schema.get_columns()):
        value_type: Any = _VALUE_TYPES[column.value_type]
        field_type: Any = list[value_type] if is_columnar else value_type
        has_default = column.default is not None and not is_columnar
        metadata = msgspec.Meta(
            title=column.name,
            description=_describe_column(column),
            extra_json_schema={"default": column.default} if has_default else None,
        )
        fields.append((f"f{index}", Annotated[field_type, metadata], msgspec.UNSET))
        feature_names[f"f{index}"] = column.name
    return msgspec.defstruct(type_name, fields, rename=feature_names)


def _build_example_request(schema: Schema) -> dict[str, Any]:
    row = {
        column.name: _EXAMPLE_TIME
        if column.parse_as == "time"
        else [0.0] * column.max_length
        if column.is_vector
        else _EXAMPLE_VALUES[column.value_type]
        for column in schema.get_columns()
    }
    context_names = _get_context_names(schema)
    context = {name: row.pop(name) for name in list(row) if name in context_names}
    return {"context": context, "rows": [row]}


@lru_cache(maxsize=64)
def _build_request_schemas(model_name: str, schema: Schema) -> dict[str, Any]:
    """Return the JSON Schemas `MODEL-Request`, `MODEL-Row` and `MODEL-Columns` by name."""
    row_type = _create_features_type(f"{model_name}-Row", schema, is_columnar=False)
    columns_type = _create_features_type(f"{model_name}-Columns", schema, is_columnar=True)
    (reference,), schemas = msgspec.json.schema_components(
        [ScoreRequest[row_type, row_type, columns_type]],  # type: ignore[valid-type]
        ref_template=_REFERENCE_PREFIX + "{name}",
    )
    request_name = f"{model_name}-Request"
    request_schema = schemas.pop(reference["$ref"].removeprefix(_REFERENCE_PREFIX))
    request_schema |= {"title": request_name, "examples": [_build_example_request(schema)]}
    return schemas | {request_name: request_schema}


def add_model_operations(
    document: dict[str, Any], models: dict[str, ModelSnapshot]
) -> dict[str, Any]:
    """Return `document` plus a scoring operation for each live model, typed by its features."""
    generic_operation = document["paths"]["/v1/models/{name}/score"]["post"]
    paths, schemas = {}, dict(document["components"]["schemas"])
    for name, model in models.items():
        if model.live is None:
            continue
        schemas |= _build_request_schemas(name, model.live.scorer.manifest.schema)
        content = {
            "application/json": {"schema": {"$ref": f"{_REFERENCE_PREFIX}{name}-Request"}},
            ARROW_CONTENT_TYPE.decode(): {"schema": {"type": "string", "format": "binary"}},
        }
        operation = generic_operation | {
            "summary": f"Score with {name}",
            "operationId": f"score_{name}",
            "parameters": [],
            "requestBody": {"required": True, "content": content},
        }
        paths[f"/v1/models/{name}/score"] = {"post": operation}
    components = document["components"] | {"schemas": schemas}
    return document | {"paths": paths | document["paths"], "components": components}
