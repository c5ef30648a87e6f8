"""The Open Inference Protocol's routes, with Triton's extensions for configuration and the index."""

from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from ctrserve.features.schema import Column
from ctrserve.runtime.package_version import PACKAGE_VERSION
from ctrserve.service.codecs.v2_codec import SCORES_OUTPUT
from ctrserve.service.errors import UnavailableError
from ctrserve.service.http.api_schema import ERROR_RESPONSES, GENERIC_REQUEST_BODY
from ctrserve.service.http.asgi_adapter import (
    METADATA_DEPENDENCIES,
    get_handler,
    handle_scoring_request,
    parse_version_number,
    require_api_key,
)
from ctrserve.service.versions.loaded_version import LoadedVersion

_PLATFORM = "onnxruntime_onnx"
_AUTHENTICATION = [Depends(require_api_key)]


router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"], responses=ERROR_RESPONSES)


@router.post("/models/{name}/infer", openapi_extra=GENERIC_REQUEST_BODY)
async def infer_model(request: Request, name: str) -> Response:
    return await handle_scoring_request(request, "v2", name)


@router.post("/models/{name}/versions/{version}/infer", openapi_extra=GENERIC_REQUEST_BODY)
async def infer_model_version(request: Request, name: str, version: str) -> Response:
    return await handle_scoring_request(request, "v2", name, version)


@router.get("", dependencies=METADATA_DEPENDENCIES)
async def get_server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "ctrserve", "version": PACKAGE_VERSION, "extensions": extensions}


@router.post("/repository/index", dependencies=METADATA_DEPENDENCIES)
async def list_loaded_versions(request: Request) -> list[dict[str, str]]:
    return [
        {"name": name, "version": str(number), "state": "READY"}
        for name, model in get_handler(request).model_manager.get_models().items()
        for number in model.versions
    ]


@router.get("/models/{name}", dependencies=METADATA_DEPENDENCIES)
@router.get("/models/{name}/versions/{version}", dependencies=METADATA_DEPENDENCIES)
async def get_model_metadata(
    request: Request, name: str, version: str | None = None
) -> dict[str, Any]:
    columns = _get_version(request, name, version).parser.columns
    return {
        "name": name,
        "versions": list(
            map(str, get_handler(request).model_manager.get_watcher(name).model.versions)
        ),
        "platform": _PLATFORM,
        "inputs": [
            {"name": column.name, "datatype": _get_datatype(column), "shape": [-1]}
            for column in columns
        ],
        "outputs": [{"name": SCORES_OUTPUT, "datatype": "FP32", "shape": [-1]}],
    }


@router.get("/models/{name}/config", dependencies=METADATA_DEPENDENCIES)
@router.get("/models/{name}/versions/{version}/config", dependencies=METADATA_DEPENDENCIES)
async def get_model_config(
    request: Request, name: str, version: str | None = None
) -> dict[str, Any]:
    inputs = [
        {
            "name": column.name,
            "data_type": "TYPE_" + _get_datatype(column).replace("BYTES", "STRING"),
            "dims": [-1],
            "optional": column.optional,
        }
        for column in _get_version(request, name, version).parser.columns
    ]
    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": "onnxruntime",
        "max_batch_size": 0,  # a positive value would require equal row counts in all inputs
        "input": inputs,
        "output": [{"name": SCORES_OUTPUT, "data_type": "TYPE_FP32", "dims": [-1]}],
    }


@router.get("/models/{name}/ready", dependencies=_AUTHENTICATION)
@router.get("/models/{name}/versions/{version}/ready", dependencies=_AUTHENTICATION)
async def check_model_ready(
    request: Request, name: str, version: str | None = None
) -> dict[str, Any]:
    _get_version(request, name, version)
    if not get_handler(request).batcher.is_healthy():
        raise UnavailableError("scoring has stopped")
    return {"name": name, "ready": True}


def _get_version(request: Request, name: str, version: str | None) -> LoadedVersion:
    """Return the requested version, or else the live one. Unlike scoring, never select the canary."""
    model = get_handler(request).model_manager.get_watcher(name).model
    if version is None:
        return model.live or model.select_version(None)
    return model.select_version(parse_version_number(version))


def _get_datatype(column: Column) -> str:
    """Return the datatype that represents every value exactly. Requests may use any other too."""
    return "FP64" if column.value_type == "numeric" and column.parse_as != "time" else "BYTES"
