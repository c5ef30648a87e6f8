"""The body of a device process: it loads each bundle once, and runs the workers' batches together.

`runtime/gpu/remote_session.py` describes the protocol. The main thread runs batches, and another
loads bundles, so scoring continues during a rollout.
"""

import os
import selectors
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from ctrserve.common.errors import get_first_line
from ctrserve.features.layout import Tensors
from ctrserve.runtime.devices import DeviceError
from ctrserve.runtime.gpu.remote_session import (
    BATCH_SUCCEEDED,
    MAX_MESSAGE_BYTES,
    OpenRequest,
    SessionInfo,
    SharedBatch,
    map_shared_batch,
)
from ctrserve.runtime.scorer import Scorer
from ctrserve.runtime.store.bundle import BundleError

_HEARTBEAT_INTERVAL_SECONDS = 0.5
_MAX_ERROR_CHARACTERS = 1000


@dataclass(slots=True)
class _Client:
    """One worker's connection to one bundle, which stays loaded while it has a client."""

    connection: socket.socket
    scorer: Scorer
    batch: SharedBatch
    row_count: int = 0

    def get_tensors(self) -> Tensors:
        return Tensors(self.batch.ids[: self.row_count], self.batch.numbers[: self.row_count])


class DeviceServer:
    def __init__(self, listener: socket.socket, cuda_graphs: bool | None) -> None:
        self._listener, self._cuda_graphs = listener, cuda_graphs
        self._scorers: WeakValueDictionary[str, Scorer] = WeakValueDictionary()  # by digest
        self._executor = ThreadPoolExecutor(1, "open")
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._is_listening = True

    def serve_workers(self, send_heartbeat: Callable[[], None]) -> None:
        """Return when the supervisor and every worker have exited. Raise if the GPU fails."""
        next_heartbeat_at = 0.0
        while self._is_listening:
            self._handle_messages()
            if (now := time.monotonic()) >= next_heartbeat_at:
                next_heartbeat_at = now + _HEARTBEAT_INTERVAL_SECONDS
                send_heartbeat()

    def _handle_messages(self) -> None:
        """There is no timer: what arrives while the GPU runs one batch becomes the next."""
        waiting_clients = defaultdict(list)
        for key, _ in self._selector.select(_HEARTBEAT_INTERVAL_SECONDS):
            if (client := key.data) is None:
                self._accept_client()
            elif self._receive_row_count(client):
                waiting_clients[client.scorer].append(client)
        for scorer, clients in waiting_clients.items():
            for merged_clients in _pack_clients(clients, scorer.session.batch_rows):
                _run_batch(merged_clients)

    def _receive_row_count(self, client: _Client) -> int:
        client.row_count = 0
        with suppress(ConnectionError):
            client.row_count = int.from_bytes(client.connection.recv(MAX_MESSAGE_BYTES))
        if not client.row_count:  # the worker has unloaded the version, or exited
            self._selector.unregister(client.connection)
            client.connection.close()
        return client.row_count

    def _accept_client(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self._listener, MAX_MESSAGE_BYTES, 2)
        self._is_listening = bool(message)
        if message:
            request = msgspec.msgpack.decode(message, type=OpenRequest)
            connection = socket.socket(fileno=descriptors[0])
            self._executor.submit(self._open_client, request, connection, descriptors[1])

    def _open_client(self, request: OpenRequest, connection: socket.socket, memory: int) -> None:
        try:
            scorer = self._scorers.get(request.digest) or self._load_scorer(request)
            info = _describe_session(scorer)
            client = _Client(connection, scorer, map_shared_batch(memory, info))
        except Exception as error:  # no load error may affect the other versions
            with connection:
                _send_reply(connection, msgspec.msgpack.encode(str(error)[:_MAX_ERROR_CHARACTERS]))
        else:
            _send_reply(connection, msgspec.msgpack.encode(info))
            self._selector.register(connection, selectors.EVENT_READ, client)
        finally:
            os.close(memory)

    def _load_scorer(self, request: OpenRequest) -> Scorer:
        bundle = os.fsdecode(request.bundle)
        scorer = Scorer(bundle, device="cuda", cuda_graphs=self._cuda_graphs, verified_copy=True)
        if scorer.manifest.digest != request.digest:
            raise BundleError(f"{bundle} was replaced while it was being read")
        self._scorers[request.digest] = scorer
        return scorer


def _describe_session(scorer: Scorer) -> SessionInfo:
    session, layout = scorer.session, scorer.encoder.layout
    return SessionInfo(
        provider=session.provider,
        capture_error=session.capture_error,
        batch_rows=session.batch_rows,
        max_row_elements=session.max_row_elements,
        shares_context=session.shares_context,
        id_width=layout.id_width,
        number_width=layout.number_width,
    )


def _pack_clients(clients: list[_Client], max_rows: int) -> Iterator[list[_Client]]:
    """Yield lists of clients whose rows fit in one batch, the smallest requests first."""
    merged_clients: list[_Client] = []
    row_count = 0
    for client in sorted(clients, key=lambda client: client.row_count):
        if row_count + client.row_count > max_rows and merged_clients:
            yield merged_clients
            merged_clients, row_count = [], 0
        merged_clients.append(client)
        row_count += client.row_count
    yield merged_clients


def _run_batch(clients: list[_Client]) -> None:
    parts = [client.get_tensors() for client in clients]
    tensors = (
        parts[0] if len(parts) == 1 else Tensors(*map(np.concatenate, zip(*parts, strict=True)))
    )
    try:
        logits = clients[0].scorer.session.run(tensors)
    except DeviceError:
        raise  # a CUDA error persists until the process exits
    except Exception as error:
        if len(clients) == 1:
            _send_reply(clients[0].connection, repr(get_first_line(error)[:200]).encode())
        else:  # a custom module may raise on a value that only one worker sent
            for client in clients:
                _run_batch([client])
        return
    offset = 0
    for client in clients:
        client.batch.logits[: client.row_count] = logits[offset : offset + client.row_count]
        offset += client.row_count
        _send_reply(client.connection, BATCH_SUCCEEDED)


def _send_reply(connection: socket.socket, message: bytes) -> None:
    with suppress(ConnectionError):  # the worker has exited, which the next receive detects
        connection.send(message)
