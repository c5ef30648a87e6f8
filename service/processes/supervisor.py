"""The parent process: starts the workers, restarts any that exits or hangs, and stops them."""

import logging
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection as Channel
from multiprocessing.connection import wait
from pathlib import Path

from ctrserve.common.errors import UserError
from ctrserve.runtime.cpu_limits import count_usable_cpus
from ctrserve.runtime.store.model_store import check_store
from ctrserve.service.monitoring.logs import configure_logs, log_event
from ctrserve.service.processes.device_process import run_device_processes
from ctrserve.service.processes.sockets import reserve_port
from ctrserve.service.settings import Settings
from ctrserve.service.versions.temporary_directory import create_shared_directory

_HEARTBEAT_TIMEOUT_SECONDS = 20  # a healthy worker sends a heartbeat twice a second
_MIN_RESTART_INTERVAL_SECONDS = (
    1  # for one worker index, so that a crash does not cause a busy loop
)
_ORPHAN_TIMEOUT_SECONDS = 3
_POLL_INTERVAL_SECONDS = 0.05
_MAX_OPEN_FILES = 65_536

_spawn_context = multiprocessing.get_context("spawn")


def _run_worker_process(
    store: Path,
    settings: Settings,
    shared_directory: Path,
    gpus: list[socket.socket],
    index: int,
    parent: Channel,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until it serves, Ctrl-C is the supervisor's
    threading.Thread(target=_exit_with_parent, args=(shared_directory,), daemon=True).start()
    configure_logs()
    from ctrserve.runtime.gpu import remote_session
    from ctrserve.service.processes.worker import run_worker

    remote_session.device_socket = gpus[index % len(gpus)] if gpus else None
    with suppress(EOFError, BrokenPipeError):
        run_worker(store, settings, shared_directory, index, parent)
    logging.shutdown()
    if not _is_parent_alive():
        shutil.rmtree(shared_directory, ignore_errors=True)
    os._exit(0)  # without waiting for a thread that is still loading or scoring


def _is_parent_alive() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive()


def _exit_with_parent(shared_directory: Path) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(_ORPHAN_TIMEOUT_SECONDS)
        shutil.rmtree(shared_directory, ignore_errors=True)
        os._exit(1)


class _Worker:
    def __init__(
        self,
        store: Path,
        settings: Settings,
        shared_directory: Path,
        gpus: list[socket.socket],
        index: int,
    ) -> None:
        self.channel, child_channel = _spawn_context.Pipe()
        arguments = (store, settings, shared_directory, gpus, index, child_channel)
        self.process = _spawn_context.Process(target=_run_worker_process, args=arguments)
        self.process.start()
        child_channel.close()
        self.state = "loading"  # then "loaded", "opening", "listening", "dead"
        self.started_at = self.last_message_at = time.monotonic()
        self.error: UserError | None = None

    def read_message(self) -> None:
        try:
            message = self.channel.recv()
        except EOFError, OSError:
            self.process.kill()
            self.process.join()
            self.channel.close()
            self.state = "dead"
            return
        self.last_message_at = time.monotonic()
        if isinstance(message, UserError):
            self.error = message
        elif message != "alive":
            self.state = message

    def open_port(self) -> None:
        self.state = "opening"
        with suppress(OSError):
            self.channel.send("open")


class _Supervisor:
    def __init__(
        self, store: Path, settings: Settings, shared_directory: Path, gpus: list[socket.socket]
    ) -> None:
        self._start_worker = partial(_Worker, store, settings, shared_directory, gpus)
        self._settings = settings
        self._workers: list[_Worker] = []
        self._stop_signal: int | None = None
        self._last_check_at = time.monotonic()

    def supervise_workers(self, on_ready: Callable[[], None]) -> None:
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, lambda number, _: setattr(self, "_stop_signal", number))
        try:
            self._workers += map(self._start_worker, range(self._settings.workers))
            if self._wait_for_state("loaded"):
                for worker in self._workers:
                    worker.open_port()
                if self._wait_for_state("listening"):
                    on_ready()
            while self._stop_signal is None:
                self._restart_failed_workers()
                self._read_messages()
        finally:
            self._stop_workers()

    def _read_messages(self) -> None:
        by_channel = {w.channel: w for w in self._workers if w.state != "dead"}
        for channel in wait(by_channel, _POLL_INTERVAL_SECONDS):
            by_channel[channel].read_message()  # type: ignore[index]

    def _wait_for_state(self, state: str) -> bool:
        while self._stop_signal is None and any(w.state != state for w in self._workers):
            self._read_messages()
            for worker in self._workers:
                if worker.state == "dead" and self._stop_signal is None:
                    code = worker.process.exitcode
                    raise worker.error or UserError(
                        f"a worker exited during start-up with code {code}"
                    )
        return self._stop_signal is None

    def _restart_failed_workers(self) -> None:
        now = time.monotonic()
        pause_seconds, self._last_check_at = now - self._last_check_at, now
        for index, worker in enumerate(self._workers):
            if (
                pause_seconds > _HEARTBEAT_TIMEOUT_SECONDS / 2
            ):  # as by `docker pause`, which paused the workers too
                worker.last_message_at = now
            if worker.state == "loaded":
                worker.open_port()
            elif (
                worker.state == "listening"
                and now - worker.last_message_at > _HEARTBEAT_TIMEOUT_SECONDS
            ):
                log_event(logging.ERROR, "a worker has stopped scoring", worker=worker.process.pid)
                worker.last_message_at = now
                worker.process.kill()
            elif worker.state == "dead" and now - worker.started_at > _MIN_RESTART_INTERVAL_SECONDS:
                cause = worker.error or f"exit {worker.process.exitcode}"
                log_event(
                    logging.ERROR, "replacing a worker", worker=worker.process.pid, cause=cause
                )
                self._workers[index] = self._start_worker(index)

    def _stop_workers(self) -> None:
        for worker in self._workers:
            if worker.state != "listening":
                worker.process.kill()
            elif worker.process.pid is not None and worker.process.is_alive():
                os.kill(worker.process.pid, self._stop_signal or signal.SIGINT)
        timeout_seconds = self._settings.drain_seconds + self._settings.shutdown_seconds + 1
        deadline = time.monotonic() + timeout_seconds
        for worker in self._workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.process.join()


def serve_store(
    store: Path, settings: Settings, on_ready: Callable[[str], None] = lambda _: None
) -> None:
    """Serve until SIGTERM or SIGINT. `on_ready` gets the base URL once every worker is listening."""
    check_store(store)
    configure_logs()
    _raise_open_file_limit()
    with (
        reserve_port(settings.host, settings.port) as reserved_socket,
        create_shared_directory() as shared_directory,
        run_device_processes(settings) as gpus,
    ):
        workers = max(1, len(gpus), count_usable_cpus() // settings.threads)
        port = reserved_socket.getsockname()[1]
        settings = settings.model_copy(
            update={"port": port, "workers": settings.workers or workers}
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{port}"

        def announce_url() -> None:
            log_event(
                logging.INFO, "listening", url=url, workers=settings.workers, device=settings.device
            )
            on_ready(url)

        _Supervisor(store.absolute(), settings, shared_directory, gpus).supervise_workers(
            announce_url
        )


def _raise_open_file_limit() -> None:
    """Each connection takes a file descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    requested_limit = (
        _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(_MAX_OPEN_FILES, hard)
    )
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, requested_limit), hard))
