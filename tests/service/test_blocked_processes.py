"""A full pipe blocks no worker, and a port is exclusive from the moment that it is reserved."""

import json
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import pytest

from ctrserve import UserError
from ctrserve.service.monitoring.logs import NonBlockingHandler
from ctrserve.service.processes.sockets import bind_worker_socket, reserve_port
from ctrserve.service.processes.worker import create_heartbeat_sender


def test_port_is_exclusive_before_workers_listen():
    with reserve_port("127.0.0.1", 0) as reserved_socket:
        host, port = reserved_socket.getsockname()
        with pytest.raises(UserError, match="Address already in use"):
            reserve_port(host, port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((host, port))
        with bind_worker_socket(host, port) as listener:
            listener.listen()
            with socket.create_connection((host, port)):
                listener.accept()[0].close()  # leaves the port in TIME_WAIT
    reserve_port(host, port).close()


def test_unread_heartbeats_are_dropped_whole():
    supervisor, worker = Pipe()
    with ThreadPoolExecutor(1) as pool, supervisor, worker:
        send_heartbeat = create_heartbeat_sender(worker)
        pool.submit(lambda: [send_heartbeat() for _ in range(20_000)]).result(30)
        messages = []
        while supervisor.poll():
            messages.append(supervisor.recv())
    assert set(messages) == {"alive"}
    assert len(messages) < 20_000


def test_blocked_stderr_drops_lines_and_reports_their_count():
    read_descriptor, write_descriptor = os.pipe()
    handler = NonBlockingHandler(write_descriptor)
    record = logging.makeLogRecord({"levelname": "INFO", "msg": "x" * 1000})
    with ThreadPoolExecutor(1) as pool, os.fdopen(read_descriptor) as lines:
        pool.submit(lambda: [handler.handle(record) for _ in range(3000)]).result(30)
        handler.flush()
        accounted_count = written_count = 0
        while accounted_count < 3000:
            entry = json.loads(lines.readline())
            accounted_count += entry.get("count", 1)
            written_count += "count" not in entry
    os.close(write_descriptor)
    assert accounted_count == 3000
    assert 1000 <= written_count < 3000
