"""The two kinds of job: one whose result goes to a client, and a copy for the shadow version."""

import asyncio
from time import perf_counter
from typing import Protocol

import msgspec

from ctrserve.common.errors import FeatureError
from ctrserve.features.base_scorer import Scores
from ctrserve.service.batching.batch import Job
from ctrserve.service.codecs.base import Codec, DecodedRequest, EncodedResponse
from ctrserve.service.errors import (
    ClientDisconnectedError,
    DeadlineExceededError,
    Outcome,
    RequestError,
    get_outcome,
)
from ctrserve.service.pipeline.memory_budget import Claim
from ctrserve.service.versions.loaded_version import LoadedVersion
from ctrserve.service.versions.watcher import ModelWatcher


class Client(Protocol):
    """The transport's side of one request. It receives at most one call of either method."""

    disconnected: bool

    def send_scores(self, encoded: EncodedResponse) -> None: ...

    def send_error(self, error: RequestError | FeatureError) -> None: ...


class RawRequest(msgspec.Struct, gc=False):
    """A completely received request that is not decoded yet."""

    watcher: ModelWatcher
    version: LoadedVersion
    is_unpinned: bool  # the client requested no specific version
    codec: Codec
    body: bytes
    client: Client
    received_at: float
    claim: Claim | None


class ClientJob(Job):
    """`_client` is None once the job has completed."""

    __slots__ = ("_claim", "_client", "_codec", "_received_at", "_timer")

    def __init__(self, raw: RawRequest, request: DecodedRequest) -> None:
        Job.__init__(self, raw.version, request, perf_counter())
        self._client: Client | None = raw.client
        self._codec, self._received_at, self._claim = raw.codec, raw.received_at, raw.claim
        self._timer = None
        if request.timeout_ms is not None:
            delay_seconds = request.timeout_ms / 1000 - (self.queued_at - raw.received_at)
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(delay_seconds, self._fail_with_timeout)

    def is_pending(self) -> bool:
        if self._client is not None and self._client.disconnected:
            self.fail(ClientDisconnectedError())
        elif self._timer is not None and self._is_past_deadline():
            self._fail_with_timeout()
        return self._client is not None

    def succeed(self, scores: Scores) -> None:
        if self._timer is not None and self._is_past_deadline():
            self._fail_with_timeout()
        elif (client := self._client) is not None:
            encoded = self._codec.encode_response(self.request, scores, self.version)
            self._mark_complete(Outcome.SCORED)
            client.send_scores(encoded)
            self.version.counters.request.observe(perf_counter() - self._received_at)

    def fail(self, error: RequestError | FeatureError) -> None:
        if (client := self._client) is not None:
            self._mark_complete(get_outcome(error))
            client.send_error(error)

    def _is_past_deadline(self) -> bool:
        """Compare with the clock, because the timer has a resolution of only 1 ms."""
        return 1000 * (perf_counter() - self._received_at) > (self.request.timeout_ms or 0)

    def _fail_with_timeout(self) -> None:
        message = f"timeout_ms: the request was not scored within {self.request.timeout_ms:g} ms"
        self.fail(DeadlineExceededError(message))

    def _mark_complete(self, outcome: Outcome) -> None:
        self._client = None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._claim is not None:
            self._claim.release()
        self.version.counters.outcomes[outcome] += 1


class ShadowJob(Job):
    """Its result goes only to the metrics."""

    __slots__ = ("_has_failed",)

    def __init__(self, version: LoadedVersion, request: DecodedRequest) -> None:
        super().__init__(version, request, perf_counter())
        self._has_failed = False

    def is_pending(self) -> bool:
        return not self._has_failed

    def succeed(self, scores: Scores) -> None:
        self.version.counters.count_shadow("scored")

    def fail(self, error: RequestError | FeatureError) -> None:
        if not self._has_failed:  # two slices of one job may be in flight on a device
            self._has_failed = True
            self.version.counters.count_shadow("refused")
