"""`/docs` and `/openapi.json`, which show feature names and so need the API key."""

import asyncio
from functools import lru_cache
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from ctrserve.features.schema import Schema
from ctrserve.service.codecs.base import encode_json
from ctrserve.service.errors import UnauthorizedError
from ctrserve.service.http.api_schema import add_model_operations
from ctrserve.service.http.asgi_adapter import THROTTLE_DEPENDENCY, require_api_key
from ctrserve.service.versions.model_manager import ModelManager

STATIC_PATH = "/static-offline-docs"

_DOCUMENT_PATH = "/openapi.json"


class BrowserUnauthorizedError(UnauthorizedError):
    """Its response makes a browser ask for the key, and send it with the page's requests."""


async def _require_api_key_of_browser(request: Request) -> None:
    try:
        await require_api_key(request)
    except UnauthorizedError as error:
        raise BrowserUnauthorizedError(f"{error}, or in a browser as the password") from None


def add_documentation_routes(app: FastAPI, model_manager: ModelManager) -> None:
    """Replace FastAPI's route for the document, which is public and serializes it on every call."""
    app.router.routes[:] = [r for r in app.routes if getattr(r, "path", "") != _DOCUMENT_PATH]
    app.openapi = lambda: add_model_operations(FastAPI.openapi(app), model_manager.get_models())  # type: ignore[method-assign]
    options: dict[str, Any] = {
        "include_in_schema": False,
        "dependencies": [Depends(_require_api_key_of_browser), THROTTLE_DEPENDENCY],
    }

    @lru_cache(maxsize=4)
    def encode_document(root_path: str, _live_schemas: tuple[tuple[str, Schema], ...]) -> bytes:
        servers = {"servers": [{"url": root_path}]} if root_path else {}
        return encode_json(app.openapi() | servers)

    @app.get(_DOCUMENT_PATH, **options)
    async def get_document(request: Request) -> Response:
        live_schemas = tuple(
            (name, model.live.scorer.manifest.schema)
            for name, model in model_manager.get_models().items()
            if model.live is not None
        )
        document = await asyncio.to_thread(encode_document, _get_root_path(request), live_schemas)
        return Response(document, media_type="application/json")

    @app.get("/docs", **options)
    async def get_documentation_page(request: Request) -> Response:
        root_path = _get_root_path(request)
        return get_swagger_ui_html(
            # This goes into a JavaScript string. `fetch` rejects a relative URL if the page's
            # own URL has a password.
            openapi_url=f"' + location.origin + '{root_path}{_DOCUMENT_PATH}",
            title=f"{app.title} - Swagger UI",
            swagger_js_url=f"{root_path}{STATIC_PATH}/swagger-ui-bundle.js",
            swagger_css_url=f"{root_path}{STATIC_PATH}/swagger-ui.css",
            swagger_favicon_url=f"{root_path}{STATIC_PATH}/favicon.png",
            swagger_ui_parameters={"validatorUrl": None},
        )


def _get_root_path(request: Request) -> str:
    return str(request.scope.get("root_path", "")).rstrip("/")
