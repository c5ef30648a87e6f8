"""Logs as one JSON object a line, on stderr. Nothing from a request's body is ever logged."""

import json
import logging
import os
import select
import threading
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from queue import SimpleQueue

logger = logging.getLogger("ctrserve")

_STDERR_DESCRIPTOR = 2
_MAX_QUEUED_LINES = 1000
_FLUSH_TIMEOUT_SECONDS = 0.5


def log_event(level: int, message: str, **fields: object) -> None:
    logger.log(level, message, extra={"fields": fields})


def log_failure(message: str, error: BaseException, **fields: object) -> None:
    """Log an error's type and traceback, but not its message, which may quote a client's values."""
    log_event(logging.ERROR, message, **fields, **_describe_exception(error))


def _describe_exception(error: BaseException) -> dict[str, object]:
    frames = traceback.extract_tb(error.__traceback__)
    return {"error": type(error).__name__, "at": [f"{f.filename}:{f.lineno}" for f in frames[-6:]]}


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
            "pid": record.process,
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[1]:
            entry |= _describe_exception(record.exc_info[1])
        return json.dumps(entry, default=str)


class NonBlockingHandler(logging.Handler):
    """Writes on its own thread, so that a full pipe or a hung disk blocks no caller.

    While its queue is full it drops lines, and afterwards logs their count.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.setFormatter(_JsonFormatter())
        self._descriptor, self._dropped_count = descriptor, 0
        self._queue: SimpleQueue[str | threading.Event] = SimpleQueue()
        threading.Thread(target=self._write_lines, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._queue.qsize() >= _MAX_QUEUED_LINES:
            self._dropped_count += 1
            return
        try:
            self._report_dropped_lines()
            self._queue.put(self.format(record))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self._report_dropped_lines()
        self._queue.put(is_written := threading.Event())
        is_written.wait(_FLUSH_TIMEOUT_SECONDS)

    def _report_dropped_lines(self) -> None:
        if self._dropped_count:
            fields, self._dropped_count = {"count": self._dropped_count}, 0
            record = {"levelname": "WARNING", "msg": "log lines were dropped", "fields": fields}
            self._queue.put(self.format(logging.makeLogRecord(record)))

    def _write_lines(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            data = f"{item}\n".encode()
            with suppress(OSError):
                while data:
                    select.select([], [self._descriptor], [])  # it may be in non-blocking mode
                    data = data[os.write(self._descriptor, data) :]


def configure_logs() -> None:
    """Call `logging.shutdown` before `os._exit`, or the last lines may be lost."""
    handler = NonBlockingHandler(_STDERR_DESCRIPTOR)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger.setLevel(logging.INFO)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # it warns once for each bad request
