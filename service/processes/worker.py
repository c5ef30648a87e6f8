"""One worker process: loads the store, then serves on its own socket until told to stop."""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection as Channel
from pathlib import Path

from ctrserve.common.errors import UserError
from ctrserve.service.http.app import build_app
from ctrserve.service.http.server import HttpServer
from ctrserve.service.pipeline.allocator import map_large_allocations
from ctrserve.service.processes.sockets import bind_worker_socket
from ctrserve.service.settings import Settings
from ctrserve.service.versions.model_manager import ModelManager
from ctrserve.service.versions.shared_directory import SharedDirectory


def run_worker(
    store: Path, settings: Settings, shared_directory: Path, index: int, supervisor: Channel
) -> None:
    model_manager = ModelManager(store, settings, SharedDirectory(shared_directory), index)
    try:
        model_manager.open()
    except UserError as error:
        supervisor.send(error)
        return
    map_large_allocations()
    server = HttpServer(build_app(model_manager, settings), settings)
    # Requests make many short-lived tuples and no cycles, so the collector has little to find.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
    sys.setswitchinterval(0.001)  # so that a loading or decoding thread holds up the loop less
    supervisor.send("loaded")
    supervisor.recv()  # the first workers open together, or one would get every early connection
    server.serve_socket(
        bind_worker_socket(settings.host, settings.port),
        on_listening=partial(supervisor.send, "listening"),
        send_heartbeat=create_heartbeat_sender(supervisor),
    )
    model_manager.close()  # otherwise a poll could rebuild the shared directory after its removal


def create_heartbeat_sender(supervisor: Channel) -> Callable[[], None]:
    """The sender never blocks: while the supervisor is stopped, it drops what the pipe cannot take."""
    os.set_blocking(supervisor.fileno(), False)

    def send_heartbeat() -> None:
        with suppress(OSError):
            supervisor.send("alive")

    return send_heartbeat
