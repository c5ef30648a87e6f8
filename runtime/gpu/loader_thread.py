"""The single thread of a process that copies weights, captures graphs and frees device memory.

Freeing a session synchronizes the whole device, which would invalidate a capture in progress, so
these tasks run one at a time. Batches do not run here, and never wait for this thread.
"""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from ctrserve.runtime.devices import DeviceError


class _LoaderThread(Executor):
    """A FIFO executor. Unlike `ThreadPoolExecutor.submit`, its `submit` is safe in `__del__`."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._process_tasks, name="loader", daemon=True)
        self._start_lock = threading.Lock()

    def start(self) -> None:
        """Start the thread once. On Linux it inherits the calling thread's priority."""
        with self._start_lock:
            if self._thread.ident is None:
                self._thread.start()
                atexit.register(self._drain_tasks)
        self.check_not_forked()

    def submit[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        return future

    def call_function[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` on the loader thread, and block until it returns."""
        self.check_not_forked()
        if threading.get_ident() == self._thread.ident:
            return function(*arguments)
        return self.submit(function, *arguments).result()

    def check_not_forked(self) -> None:
        if not self._thread.is_alive():
            raise DeviceError(
                "this process was forked from one that had initialized the device, so it cannot"
                " use the device; load models after the fork, or start processes with `spawn`"
            )

    def _drain_tasks(self) -> None:
        """Wait for queued tasks, so that interpreter exit does not interrupt a deallocation."""
        if self._thread.is_alive():
            self.call_function(lambda: None)

    def _process_tasks(self) -> None:
        while True:
            _run_task(*self._tasks.get())  # no local variable references a task while idle


def _run_task[T](future: Future[T], task: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)
            # The traceback references this frame, and that cycle would keep the buffers alive.
            del future, task


LOADER_THREAD = _LoaderThread()
