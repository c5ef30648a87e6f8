"""Passes scoring requests from FastAPI routes to the same `RequestHandler` as the fast path uses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Depends, Request, Response
from starlette.requests import ClientDisconnect

from ctrserve.common.errors import truncate_text
from ctrserve.service.errors import ClientDisconnectedError, NotFoundError, RequestError
from ctrserve.service.http.exchange import (
    ApiVersion,
    ScoringExchange,
    ScoringHead,
    ScoringRoute,
    parse_scoring_head,
)
from ctrserve.service.http.messages import (
    MAX_INTEGER_DIGITS,
    HttpResponse,
    build_error_response,
    check_api_key,
)
from ctrserve.service.pipeline.request_handler import RequestHandler


def get_handler(request: Request) -> RequestHandler:
    handler: RequestHandler = request.app.state.get_handler()
    return handler


async def require_api_key(request: Request) -> None:
    check_api_key(request.scope["headers"], get_handler(request).settings.api_key)


async def throttle_request(request: Request) -> AsyncIterator[None]:
    async with get_handler(request).throttle:
        yield


THROTTLE_DEPENDENCY = Depends(
    throttle_request, scope="function"
)  # ends before the response is sent
METADATA_DEPENDENCIES = [Depends(require_api_key), THROTTLE_DEPENDENCY]
"""For each route that is neither scoring nor a probe."""


def to_asgi_response(response: HttpResponse) -> Response:
    headers = {name.decode(): value.decode() for name, value in response.headers}
    return Response(response.body, response.status_code, headers)


def parse_version_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= MAX_INTEGER_DIGITS):
        raise NotFoundError(f"version must be a non-negative integer, got {truncate_text(text)}")
    return int(text)


class _AsgiExchange(ScoringExchange):
    def __init__(self, handler: RequestHandler, head: ScoringHead) -> None:
        super().__init__(handler, head)
        self._response: asyncio.Future[HttpResponse] = asyncio.get_running_loop().create_future()
        self._upload_timeout = asyncio.timeout(None)
        self._upload_error: RequestError | None = None

    def send_response(self, response: HttpResponse) -> None:
        if not self._response.done():
            self._response.set_result(response)

    def abort_upload(self, error: RequestError) -> None:
        self.discard_body()
        self._upload_error = error
        self._upload_timeout.reschedule(0)

    async def process_request(self, request: Request) -> HttpResponse:
        try:
            with suppress(TimeoutError):
                async with self._upload_timeout:
                    await self._receive_body(request)
            if self._upload_error is not None:
                raise self._upload_error
            self.submit_request()
        finally:
            self.discard_body()
        disconnect_task = asyncio.create_task(self._wait_for_disconnect(request))
        try:
            return await self._response
        finally:
            self.disconnected = True
            disconnect_task.cancel()

    async def _receive_body(self, request: Request) -> None:
        while (message := await request.receive())["type"] == "http.request":
            self.append_body(message.get("body", b""))
            if self._upload_error is not None or not message.get("more_body"):
                return
            is_granted = asyncio.Event()
            while not self.acquire_memory(is_granted.set):
                await is_granted.wait()
                is_granted.clear()
        raise ClientDisconnect

    async def _wait_for_disconnect(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.disconnected = True
        self.send_error(ClientDisconnectedError())


async def handle_scoring_request(
    request: Request, api_version: ApiVersion, model_name: str, version: str | None = None
) -> Response:
    handler, headers = get_handler(request), request.scope["headers"]
    try:
        check_api_key(headers, handler.settings.api_key)
        version_number = None if version is None else parse_version_number(version)
        route = ScoringRoute(api_version, model_name, version_number)
        head = parse_scoring_head(route, headers, handler.max_body_bytes)
        response = await _AsgiExchange(handler, head).process_request(request)
    except RequestError as error:
        handler.count_rejection(error)
        response = build_error_response(error)
    except ClientDisconnect:
        response = build_error_response(ClientDisconnectedError())
    return to_asgi_response(response)
