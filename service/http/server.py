"""The uvicorn server of one worker.

This module and the connection classes rely on private APIs, which is why uvicorn's version range is
narrow; tests/service/test_uvicorn_internals.py lists and checks them.
"""

import asyncio
import signal
import socket
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import cast

import uvicorn
from fastapi import FastAPI

from ctrserve.service.http.connection import Connection
from ctrserve.service.pipeline.request_handler import RequestHandler
from ctrserve.service.settings import Settings

_TICK_SECONDS = 0.5
_BACKLOG = 4096


class HttpServer:
    def __init__(self, app: FastAPI, settings: Settings) -> None:
        self._app = app
        self._config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            # uvicorn's timer ignores fast-path requests, so `enforce_timeouts` replaces it.
            timeout_keep_alive=10**9,
            timeout_lame_duck=settings.drain_seconds,  # type: ignore[arg-type]
            timeout_graceful_shutdown=settings.shutdown_seconds,  # type: ignore[arg-type]
        )
        self._config.load()

    def serve_socket(
        self,
        listener: socket.socket,
        on_listening: Callable[[], None],
        send_heartbeat: Callable[[], None],
    ) -> None:
        """Serve until SIGINT or SIGTERM. Call `send_heartbeat` at each tick while healthy."""
        coroutine = self._run_server(listener, on_listening, send_heartbeat)
        asyncio.run(coroutine, loop_factory=self._config.get_loop_factory())

    async def _run_server(
        self,
        listener: socket.socket,
        on_listening: Callable[[], None],
        send_heartbeat: Callable[[], None],
    ) -> None:
        server = uvicorn.Server(self._config)
        handler: RequestHandler = self._app.state.get_handler()

        def begin_shutdown(signal_number: int, _frame: FrameType | None) -> None:
            if not server.should_exit and signal_number == signal.SIGINT:
                self._config.timeout_lame_duck = 0
            server.should_exit = handler.draining = True

        serve_task = asyncio.create_task(server.serve([listener]))
        while not (server.started or serve_task.done()):
            await asyncio.sleep(0.001)
        if server.started:
            # Replace uvicorn's signal handlers, which abort requests at a second SIGINT:
            # Ctrl-C reaches a worker twice, from the terminal and from the supervisor.
            signal.signal(signal.SIGINT, begin_shutdown)
            signal.signal(signal.SIGTERM, begin_shutdown)
            on_listening()
        while not serve_task.done():
            now = monotonic()
            for connection in list(server.server_state.connections):
                cast(Connection, connection).enforce_timeouts(now)
            if handler.batcher.is_healthy():
                send_heartbeat()
            await asyncio.wait([serve_task], timeout=_TICK_SECONDS)
        await serve_task
