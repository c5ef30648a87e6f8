"""One device process for each GPU, which a thread of the supervisor replaces if it exits or hangs."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection as Channel

from ctrserve.common.errors import UserError
from ctrserve.runtime.devices import VISIBLE_GPUS_VARIABLE, DeviceError, list_visible_gpus
from ctrserve.service.monitoring.logs import configure_logs, log_event, log_failure
from ctrserve.service.settings import Settings

# Polls are counted instead of seconds, so that a paused container is not taken for a hang.
_POLL_INTERVAL_SECONDS, _MAX_SILENT_POLLS = 1.0, 15
_RESTART_DELAY_SECONDS = 0.2

_spawn_context = multiprocessing.get_context("spawn")


def _run_device_process(
    gpu: str, cuda_graphs: bool | None, listener: socket.socket, parent: Channel
) -> None:
    os.environ[VISIBLE_GPUS_VARIABLE] = gpu  # with the others hidden, nothing can allocate on them
    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # it serves until the workers have drained
        signal.signal(stop_signal, signal.SIG_IGN)
    configure_logs()
    from ctrserve.runtime.session_factory import start_device
    from ctrserve.service.processes.device_server import DeviceServer

    def send_message(message: UserError | None = None) -> None:
        with suppress(OSError):
            parent.send(message)

    try:
        start_device("cuda")
        send_message()
        DeviceServer(listener, cuda_graphs).serve_workers(send_message)
    except UserError as error:
        send_message(error)
    except Exception as error:
        log_failure("a device process failed", error)
    logging.shutdown()
    os._exit(0)  # without waiting for a thread that is still loading


class _DeviceProcess:
    """Requests on `worker_socket` wait in the kernel while the process is being replaced."""

    def __init__(self, gpu: str, cuda_graphs: bool | None) -> None:
        self._gpu, self._cuda_graphs = gpu, cuda_graphs
        self.worker_socket, self._listener = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._stopped, self._start_lock = threading.Event(), threading.Lock()
        self._start_process()

    def wait_until_ready(self) -> None:
        if error := self._receive_message():
            raise error
        threading.Thread(target=self._supervise_process, name="device", daemon=True).start()

    def close(self) -> None:
        with self._start_lock:
            self._stopped.set()
            self._process.kill()
            self._process.join()
        self.worker_socket.close()
        self._listener.close()

    def _start_process(self) -> None:
        self._channel, child_channel = _spawn_context.Pipe()
        arguments = (self._gpu, self._cuda_graphs, self._listener, child_channel)
        self._process = _spawn_context.Process(target=_run_device_process, args=arguments)
        self._process.start()
        child_channel.close()
        log_event(
            logging.INFO, "starting a device process", gpu=self._gpu, process=self._process.pid
        )

    def _receive_message(self) -> UserError | None:
        """Wait for a heartbeat, or return the reason why there will be none."""
        try:
            error: UserError | None = self._channel.recv()
        except EOFError, OSError:
            return DeviceError(f"the device process of GPU {self._gpu} has exited")
        return error

    def _wait_for_failure(self) -> UserError:
        while any(self._channel.poll(_POLL_INTERVAL_SECONDS) for _ in range(_MAX_SILENT_POLLS)):
            if error := self._receive_message():
                return error
        return DeviceError(f"the device process of GPU {self._gpu} has stopped responding")

    def _supervise_process(self) -> None:
        error = self._wait_for_failure()
        while not self._stopped.wait(_RESTART_DELAY_SECONDS):
            with self._start_lock:
                if self._stopped.is_set():
                    return
                log_event(logging.ERROR, "replacing a device process", gpu=self._gpu, cause=error)
                self._process.kill()
                self._process.join()
                try:
                    self._start_process()
                except OSError as start_error:  # such as a lack of memory, which may pass
                    error = DeviceError(str(start_error))
                    continue
            error = self._receive_message() or self._wait_for_failure()


@contextmanager
def run_device_processes(settings: Settings) -> Iterator[list[socket.socket]]:
    """Yield the socket of each GPU's process, or none on the CPU. Raise if a GPU is unusable."""
    gpus = list_visible_gpus() if settings.device == "cuda" else []
    with ExitStack() as stack:
        processes = [
            stack.enter_context(closing(_DeviceProcess(gpu, settings.cuda_graphs)))
            for gpu in gpus[: settings.workers or None]
        ]
        for process in processes:
            process.wait_until_ready()
        yield [process.worker_socket for process in processes]
