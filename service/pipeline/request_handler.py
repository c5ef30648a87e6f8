"""The life of a scoring request: select the version, admit, decode, enqueue and respond.

A request of the smallest size class is decoded on the event loop. A larger one waits for memory,
and is then decoded on its class's thread.
"""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter

from msgspec.structs import replace

from ctrserve.common.errors import FeatureError
from ctrserve.features.readers.input_names import UnknownNameError
from ctrserve.service.batching.device_batcher import create_batcher
from ctrserve.service.codecs.base import Codec, DecodedRequest
from ctrserve.service.errors import (
    ClientDisconnectedError,
    OverloadedError,
    RequestError,
    get_outcome,
)
from ctrserve.service.pipeline.allocator import release_free_memory
from ctrserve.service.pipeline.decoding import RequestDecoder, clear_tracebacks
from ctrserve.service.pipeline.jobs import Client, ClientJob, RawRequest, ShadowJob
from ctrserve.service.pipeline.memory_budget import (
    MAX_UNCLAIMED_BYTES,
    SIZE_CLASS_BYTES,
    Claim,
    MemoryBudget,
)
from ctrserve.service.pipeline.throttle import Throttle
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion
from ctrserve.service.versions.model_manager import ModelManager

_MAX_SHADOW_WAIT_SECONDS = 0.005  # with a longer queue, shadow requests are skipped
_SHEDDING_SECONDS = 1  # after a rejection, similar bodies are checked before they are decoded

type _DecodeResult = DecodedRequest | RequestError | FeatureError | None


class RequestHandler:
    """Belongs to the event loop on which it is created."""

    def __init__(self, model_manager: ModelManager, settings: Settings) -> None:
        self.model_manager, self.settings = model_manager, settings
        self.batcher = create_batcher(settings, model_manager.counters)
        self.budget = MemoryBudget(settings, release_free_memory)
        self.throttle = Throttle()
        self.max_body_bytes = settings.max_body_bytes
        self.draining = False
        self._loop = asyncio.get_running_loop()
        self._decoder = RequestDecoder(settings)
        self._decode_executors = [ThreadPoolExecutor(1, "decode") for _ in SIZE_CLASS_BYTES]
        self._name_scans: set[asyncio.Task[None]] = set()  # the loop references tasks weakly
        # The row count and time of the last rejection, by model and bit length of the body size.
        self._rejections: dict[tuple[str, int], tuple[int, float]] = {}

    def count_rejection(
        self, error: RequestError | FeatureError, version: LoadedVersion | None = None
    ) -> None:
        """Count a request that fails before it is enqueued, and free what its error refers to."""
        clear_tracebacks(error)
        (version or self.model_manager).counters.outcomes[get_outcome(error)] += 1

    def handle_request(
        self,
        model_name: str,
        version_number: int | None,
        codec: Codec,
        body: bytes,
        client: Client,
        claim: Claim | None = None,
    ) -> None:
        """Send scores or an error to `client`, immediately or later. Never raise.

        The handler takes over `claim`, which covers `body`.
        """
        received_at = perf_counter()
        try:
            watcher = self.model_manager.get_watcher(model_name)
            version = watcher.model.select_version(version_number)
        except RequestError as error:
            if claim is not None:
                claim.release()
            self.count_rejection(error)
            client.send_error(error)
            return
        is_unpinned = version_number is None
        raw = RawRequest(watcher, version, is_unpinned, codec, body, client, received_at, claim)
        try:
            if self._rejections and MAX_UNCLAIMED_BYTES < len(body) <= SIZE_CLASS_BYTES[0]:
                self._check_capacity_before_decoding(raw)
            if claim is not None and claim.size_class:
                self._reserve_memory(raw, claim.size_class)
            elif (request := self._decoder.decode_request(raw, 0)) is None:
                self._reserve_memory(raw, 1)
            else:
                self._enqueue_request(raw, request)
        except UnknownNameError as error:
            self._retry_with_new_names(raw, error)
        except (RequestError, FeatureError) as error:
            self._reject_request(raw, error)

    def _check_capacity_before_decoding(self, raw: RawRequest) -> None:
        """Reject cheaply under overload, assuming that bodies of a similar size share a lane."""
        key = raw.version.name, len(raw.body).bit_length()
        row_count, rejected_at = self._rejections.get(key, (0, -math.inf))
        if raw.received_at - rejected_at < _SHEDDING_SECONDS:
            timeout_ms = raw.codec.peek_timeout_ms(raw.body)
            self.batcher.queue.check_capacity(raw.version, row_count, timeout_ms)

    def _reserve_memory(self, raw: RawRequest, size_class: int) -> None:
        """Decode on a thread, once the budget has room for the class's largest result."""
        reject = partial(self._reject_request, raw)
        claim = raw.claim = raw.claim or self.budget.create_claim(0, reject)
        claim.on_revoked = reject
        claim.resize(max(len(raw.body), MAX_UNCLAIMED_BYTES), size_class)
        start_decoding = partial(self._start_decoding, raw, size_class)
        if claim.acquire(
            self._decoder.get_max_parsed_bytes(raw.version, size_class), start_decoding
        ):
            start_decoding()

    def _start_decoding(self, raw: RawRequest, size_class: int) -> None:
        executor = self._decode_executors[size_class - 1]
        future = self._loop.run_in_executor(executor, self._decode_on_thread, raw, size_class)
        future.add_done_callback(partial(self._finish_decoding, raw, size_class))

    def _decode_on_thread(self, raw: RawRequest, size_class: int) -> _DecodeResult:
        """Return an error rather than raise it, which would form a cycle with the future."""
        if raw.client.disconnected:
            return ClientDisconnectedError()
        try:
            return self._decoder.decode_request(raw, size_class)
        except (RequestError, FeatureError) as error:
            clear_tracebacks(error)
            return error

    def _finish_decoding(
        self, raw: RawRequest, size_class: int, future: asyncio.Future[_DecodeResult]
    ) -> None:
        try:
            match future.result():
                case None:
                    self._reserve_memory(raw, size_class + 1)
                case DecodedRequest() as request:
                    self._enqueue_request(raw, request)
                case UnknownNameError() as name_error:
                    self._retry_with_new_names(raw, name_error)
                case decoding_error:
                    self._reject_request(raw, decoding_error)
        except (RequestError, FeatureError) as error:
            self._reject_request(raw, error)

    def _retry_with_new_names(self, raw: RawRequest, error: UnknownNameError) -> None:
        """A version that has the input name may have been published since the last poll."""
        version, parser = raw.version, raw.version.parser

        def resume_request(task: asyncio.Task[None]) -> None:
            self._name_scans.discard(task)
            if version.parser is parser:
                self._reject_request(raw, error)
            else:
                number = None if raw.is_unpinned else version.number
                self.handle_request(
                    version.name, number, raw.codec, raw.body, raw.client, raw.claim
                )

        clear_tracebacks(error)
        task = self._loop.create_task(raw.watcher.refresh_input_names())
        self._name_scans.add(task)
        task.add_done_callback(resume_request)

    def _reject_request(self, raw: RawRequest, error: RequestError | FeatureError) -> None:
        raw.body = b""
        if raw.claim is not None:
            raw.claim.release()
        self.count_rejection(error, raw.version)
        raw.client.send_error(error)

    def _enqueue_request(self, raw: RawRequest, request: DecodedRequest) -> None:
        version, parsed_values = raw.version, request.parsed_values
        if self.batcher.queue.waiting_lanes:
            try:
                self.batcher.queue.check_capacity(version, len(parsed_values), request.timeout_ms)
            except OverloadedError:
                key = version.name, len(raw.body).bit_length()
                self._rejections[key] = len(parsed_values), raw.received_at
                raise
        if raw.claim is not None or parsed_values.nbytes > MAX_UNCLAIMED_BYTES:
            raw.claim = raw.claim or self.budget.create_claim(0, None)
            raw.claim.on_revoked = None  # it refers to the body
            raw.claim.resize(parsed_values.nbytes)
            raw.claim.check_limit()
        job = ClientJob(raw, request)
        version.counters.decode.observe(job.queued_at - raw.received_at)
        if not job.row_count:
            job.succeed(version.scorer.score_parsed_values(parsed_values))
            return
        self.batcher.submit(job)
        if raw.is_unpinned and (shadow_version := raw.watcher.model.shadow) is not None:
            copy = replace(raw, version=shadow_version, is_unpinned=False)
            self._loop.call_soon(self._enqueue_shadow_request, copy)

    def _enqueue_shadow_request(self, raw: RawRequest) -> None:
        counters = raw.version.counters
        is_large = raw.claim is not None and raw.claim.size_class > 0
        if is_large or self.batcher.queue.max_wait_seconds > _MAX_SHADOW_WAIT_SECONDS:
            counters.count_shadow("skipped")
            return
        try:
            request = self._decoder.decode_request(raw, 0)
        except (RequestError, FeatureError) as error:
            clear_tracebacks(error)
            counters.count_shadow("refused")
            return
        if request is None:
            counters.count_shadow("skipped")
        else:
            self.batcher.submit(ShadowJob(raw.version, request))
