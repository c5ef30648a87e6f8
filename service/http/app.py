"""The FastAPI application."""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from ctrserve.runtime.store.model_store import check_store
from ctrserve.service.codecs.base import encode_json
from ctrserve.service.codecs.warm_up import compile_kernels
from ctrserve.service.errors import RequestError, UnavailableError
from ctrserve.service.http import v2_routes
from ctrserve.service.http.api_schema import (
    ERROR_RESPONSES,
    GENERIC_REQUEST_BODY,
    ScoreResponse,
    build_model_metadata,
)
from ctrserve.service.http.asgi_adapter import (
    METADATA_DEPENDENCIES,
    THROTTLE_DEPENDENCY,
    get_handler,
    handle_scoring_request,
    require_api_key,
    to_asgi_response,
)
from ctrserve.service.http.documentation import (
    STATIC_PATH,
    BrowserUnauthorizedError,
    add_documentation_routes,
)
from ctrserve.service.http.messages import HttpResponse, build_error_response
from ctrserve.service.http.metrics_collector import MetricsCollector
from ctrserve.service.pipeline.request_handler import RequestHandler
from ctrserve.service.settings import Settings, load_settings
from ctrserve.service.versions.model_manager import ModelManager
from ctrserve.service.versions.shared_directory import SharedDirectory
from ctrserve.service.versions.temporary_directory import create_shared_directory

_v1_router = APIRouter(prefix="/v1/models", responses=ERROR_RESPONSES)
_probe_router = APIRouter()


@_v1_router.post("/{name}/score", response_model=ScoreResponse, openapi_extra=GENERIC_REQUEST_BODY)
async def score_model(request: Request, name: str) -> Response:
    return await handle_scoring_request(request, "v1", name)


@_v1_router.post(
    "/{name}/versions/{version}/score",
    response_model=ScoreResponse,
    openapi_extra=GENERIC_REQUEST_BODY,
)
async def score_model_version(request: Request, name: str, version: str) -> Response:
    return await handle_scoring_request(request, "v1", name, version)


@_v1_router.get("", dependencies=METADATA_DEPENDENCIES)
async def list_models(request: Request) -> dict[str, Any]:
    models = map(build_model_metadata, get_handler(request).model_manager.get_models().values())
    return {
        "models": [
            {key: metadata[key] for key in ("name", "live", "versions")} for metadata in models
        ]
    }


@_v1_router.get("/{name}", dependencies=METADATA_DEPENDENCIES)
async def describe_model(request: Request, name: str) -> dict[str, Any]:
    return build_model_metadata(get_handler(request).model_manager.get_watcher(name).model)


@_probe_router.get("/v2/health/live", tags=v2_routes.router.tags)
@_probe_router.api_route("/healthz", methods=["HEAD"], include_in_schema=False)
@_probe_router.get("/healthz", responses={503: ERROR_RESPONSES[503]})
async def check_health(request: Request) -> dict[str, str]:
    if not get_handler(request).batcher.is_healthy():
        raise UnavailableError("scoring has stopped")
    return {"status": "ok"}


@_probe_router.get("/v2/health/ready", tags=v2_routes.router.tags)
@_probe_router.api_route("/readyz", methods=["HEAD"], include_in_schema=False)
@_probe_router.get("/readyz", responses={503: ERROR_RESPONSES[503]})
async def check_readiness(request: Request) -> dict[str, str]:
    handler = get_handler(request)
    if handler.draining:
        raise UnavailableError("the server is shutting down")
    if not handler.model_manager.get_models():
        raise UnavailableError("the store has no model yet")
    return await check_health(request)


async def _check_metrics_access(request: Request) -> None:
    if not get_handler(request).settings.public_metrics:
        await require_api_key(request)


@_probe_router.get(
    "/metrics",
    response_class=Response,
    dependencies=[Depends(_check_metrics_access), THROTTLE_DEPENDENCY],
)
async def get_metrics(request: Request) -> Response:
    text = await asyncio.to_thread(
        generate_latest, MetricsCollector(get_handler(request).model_manager)
    )
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _HandlerProvider:
    """Creates the `RequestHandler` of the running event loop on first use.

    A mounted app gets no lifespan events, and a test client may run each request on a new loop.
    """

    def __init__(self, model_manager: ModelManager, settings: Settings) -> None:
        self._model_manager, self._settings = model_manager, settings
        self._loop: asyncio.AbstractEventLoop | None = None

    def get_handler(self) -> RequestHandler:
        if self._loop is not asyncio.get_running_loop():
            self._model_manager.reopen_if_forked()  # a forked process always has a new loop
            self._loop = asyncio.get_running_loop()
            self._handler = RequestHandler(self._model_manager, self._settings)
        return self._handler


async def _handle_request_error(_request: Request, error: Any) -> Response:
    response = to_asgi_response(build_error_response(error))
    if isinstance(error, BrowserUnauthorizedError):
        response.headers.append("www-authenticate", 'Basic realm="ctrserve", charset="UTF-8"')
    return response


async def _handle_routing_error(_request: Request, error: Any) -> Response:
    response = to_asgi_response(
        HttpResponse(error.status_code, encode_json({"error": str(error.detail).lower()}))
    )
    response.headers.update(error.headers or {})
    return response


def build_app(model_manager: ModelManager, settings: Settings) -> FastAPI:
    provider = _HandlerProvider(model_manager, settings)
    compile_kernels()

    @asynccontextmanager
    async def run_lifespan(_app: FastAPI) -> AsyncIterator[dict[str, RequestHandler]]:
        yield {"handler": provider.get_handler()}

    app: FastAPI = FastAPIOffline(  # /docs then loads no script from another host
        title="ctrserve",
        summary="Click probabilities from raw features.",
        version="1",
        lifespan=run_lifespan,
        redoc_url=None,
        docs_url=None,
        static_url=STATIC_PATH,
        redirect_slashes=False,
        exception_handlers={
            RequestError: _handle_request_error,
            HTTPException: _handle_routing_error,
        },
    )
    app.state.get_handler = provider.get_handler
    app.include_router(_v1_router)
    app.include_router(v2_routes.router)
    app.include_router(_probe_router)
    add_documentation_routes(app, model_manager)
    return app


def create_app(store: str | Path, **settings: Any) -> FastAPI:
    """Return an app that serves `store`, with its models loaded. Keywords are `serve`'s options.

    Scoring is an ordinary route here, so added middleware covers it.
    """
    check_store(Path(store))
    options = load_settings(settings)
    with ExitStack() as resources:
        shared_directory = SharedDirectory(resources.enter_context(create_shared_directory()))
        model_manager = ModelManager(Path(store).absolute(), options, shared_directory)
        resources.callback(model_manager.close)
        model_manager.open()
        app = build_app(model_manager, options)
        weakref.finalize(app, resources.pop_all().close)
    return app
